//! The state that a request leaves for the next one of its conversation.

use pleat_strategies::Tokens;
use serde::{Deserialize, Serialize};

use crate::cache_use::{MarkHistory, RecentSetups};
use crate::calibration::Anchor;
use crate::models::Lesson;
use crate::stall::UsageStall;
use crate::tail::{Rewrites, TailHashes};
use pleat_wire::Usage;
use pleat_wire::prompt::{Digest, Prompt, digest};
use pleat_wire::time::Millis;

/// What a conversation's next request needs to know about the previous one. It is stored as JSON, so new fields need
/// defaults.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ConversationState {
    pub conversation: String,
    /// The hash of the harness's session, or 0 for none. It is `None` in states from the first release.
    pub session: Option<u64>,
    /// The hash of the subagent's id, or 0 for none.
    pub agent: u64,
    /// The time of the conversation's first request, and its number of items.
    pub started_at: Millis,
    pub first_items: usize,
    /// The hash of the reply, if it was the conversation's first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first_reply: Option<u64>,
    /// The request was the first of its run.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_opening: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_side_job: bool,
    /// The provider refused the request, or did not answer.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub was_not_taken: bool,
    pub scope: u64,
    pub at: Millis,
    /// The number of consecutive requests that each followed the previous one.
    pub streak: u32,
    pub items: usize,
    pub tail: TailHashes,
    /// The hashes of the history's first item and of its replies.
    pub first_item: u32,
    pub replies: u32,
    /// The hash of the history's last two replies, for a harness that changes the start of its history.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recent_replies: Option<u32>,
    pub rewrites: Rewrites,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cut: Option<CutKey>,
    /// The conversation from which this one inherited a cut at its first request.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub inherited_from: Option<String>,
    #[serde(skip_serializing_if = "MarkHistory::is_blank")]
    pub marks: MarkHistory,
    pub setups: RecentSetups,
    pub system: u64,
    pub tools: u64,
    /// The number of items that were sent, and their hash.
    pub sent: (usize, u64),
    /// How many of those items had reasoning, which their hash ignores.
    pub reasoned_items: usize,
    /// The prompt's size as sent and as received, by the provider's count.
    pub sent_tokens: Tokens,
    pub received_tokens: Tokens,
    pub anchor: Option<Anchor>,
    pub stall: UsageStall,
    pub carried: Tokens,
    /// See [`Pressure::stays`](pleat_strategies::Pressure::stays).
    pub stays: Tokens,
    /// The tokens that the harness's own compactions would have removed by now without pleat.
    pub compacted: Tokens,
    #[serde(rename = "shadow", skip_serializing_if = "CostSimulation::is_blank")]
    pub simulation: CostSimulation,
    #[serde(rename = "futile_at")]
    pub size_at_discarded_cut: Option<Tokens>,
    /// The provider has read from its cache in this conversation, or written to it.
    pub is_cached: bool,
    /// The lessons that this conversation has learned, and the scope of the model that they are about.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub lessons: Vec<Lesson>,
    pub lessons_scope: u64,
}

/// Identifies the cut that was in force, so that even a request to another model can find it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct CutKey {
    pub(crate) id: Digest,
    pub(crate) scope: Digest,
    pub(crate) covers: usize,
    #[serde(default)]
    pub(crate) is_for_size: bool,
    #[serde(default)]
    pub(crate) is_carried_over: bool,
}

/// The first round-trip of a run without a session. It is stored as JSON, so new fields need defaults.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Opening {
    pub(crate) conversation: String,
    pub(crate) at: Millis,
    /// The hashes of the tools and of the system prompt.
    pub(crate) harness: [u64; 2],
    /// The hash of the id of the reply's first tool call, or else of its text. The run's next request contains that
    /// reply.
    pub(crate) reply: u64,
    pub(crate) has_gone_on: bool,
}

/// The state of a conversation's simulation under the cost trigger.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct CostSimulation {
    /// The tokens that the simulated cuts would have removed from the received prompt. It is negative if the harness's
    /// own compaction has removed more than they would have.
    pub(crate) removed: i64,
    pub(crate) carried: Tokens,
    pub(crate) stays: Tokens,
}

impl CostSimulation {
    pub fn is_blank(&self) -> bool {
        *self == Self::default()
    }
}

/// A request near the harness's own limit whose reply has no tool call. If the session continues with a short history,
/// that reply was the harness's summary.
#[derive(Clone, Copy)]
pub(crate) struct PossibleSummary {
    pub received: Tokens,
    /// This field and those below are simulated values under the cost trigger.
    pub size: Tokens,
    pub repeated: Tokens,
    pub usage: Usage,
    pub simulation: CostSimulation,
}

/// The hash of a session's or an agent's name, or 0 for none.
pub(crate) fn name_digest(name: Option<&str>) -> Digest {
    name.map_or(0, |name| digest(blake3::hash(name.as_bytes())))
}

impl ConversationState {
    pub fn is_of_session(&self, session: Option<&str>) -> bool {
        self.session.is_none_or(|own| own == name_digest(session) as u64)
    }

    /// Whether `sent` starts with everything that was sent last time.
    pub fn is_extended_by(&self, sent: &Prompt) -> bool {
        sent.chain(self.sent.0).is_some_and(|chain| chain as u64 == self.sent.1)
    }
}
