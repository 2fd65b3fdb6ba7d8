//! The headers in which a harness says what kind of request it is sending.

use http::HeaderMap;
use serde::{Deserialize, Serialize};

/// With this variable set to 1, Claude Code names the kind of each request.
pub const CLAUDE_CODE_HINTS: &str = "CLAUDE_CODE_GATEWAY_HINT_HEADERS";
/// In this header, Codex describes each request in JSON.
pub const CODEX_TURN_METADATA: &str = "x-codex-turn-metadata";

/// The kind of a request. These names appear in records and reports.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr, strum::EnumString)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
pub enum RequestKind {
    Main,
    Subagent,
    Workflow,
    /// The harness is having its own history summarized.
    Compaction,
    /// A side request, such as for a title, a suggestion or a safety check of a command.
    Auxiliary,
    /// A kind that this release does not know.
    #[serde(other)]
    Other,
}

#[derive(Debug, Clone, Default)]
pub struct Hints {
    pub kind: Option<RequestKind>,
    /// The id of the subagent, within its session.
    pub agent: Option<String>,
}

impl RequestKind {
    /// Whether the conversation will continue without this request's newest items and its reply.
    pub fn is_side_job(self) -> bool {
        matches!(self, Self::Compaction | Self::Auxiliary)
    }
}

impl Hints {
    pub fn of(headers: &HeaderMap) -> Self {
        let text = |name: &str| Some(headers.get(name)?.to_str().ok()?.trim()).filter(|text| !text.is_empty());
        let agent = text("x-claude-code-agent-id").map(str::to_owned);
        let named = text("x-claude-code-request-class").map(|name| name.parse().unwrap_or(RequestKind::Other));
        let of_codex = crate::json::Json::new(text(CODEX_TURN_METADATA).unwrap_or_default().as_bytes());
        let named = named.or((of_codex.get("request_kind").text() == "compaction").then_some(RequestKind::Compaction));
        // A subagent sends its id even when the other hints are turned off.
        Self { kind: named.or(agent.as_ref().map(|_| RequestKind::Subagent)), agent }
    }
}
