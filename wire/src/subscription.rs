//! Decides whether a call is billed by the token or covered by a subscription.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use http::HeaderMap;
use serde::{Deserialize, Serialize};

use crate::json::Json;

pub(crate) const CHATGPT_ACCOUNT: &str = "chatgpt-account-id";
/// The prefixes of the login tokens of Claude's plans and of GitHub Copilot.
const PLAN_LOGINS: [&str; 2] = ["sk-ant-oat", "tid="];
/// Parts of the URLs that serve only plans: ChatGPT's, Copilot's, Gemini Code Assist's, and the coding plans of Z.ai,
/// Kimi and Alibaba.
const PLAN_ADDRESSES: [&str; 7] = [
    "://chatgpt.com",
    ".githubcopilot.com",
    "://cloudcode-pa.googleapis.com",
    "://api.z.ai/api/coding",
    "://api.kimi.com/coding",
    "://coding.dashscope.",
    "://coding-intl.dashscope.",
];

/// How a call is billed. These names appear in records and reports.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr, strum::EnumString)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
pub enum Billing {
    Api,
    Plan,
}

impl Billing {
    /// Infers the billing from the headers that go to the upstream at `address`.
    pub fn of_request(headers: &HeaderMap, address: &str) -> Self {
        let keys =
            ["authorization", "x-api-key"].map(|name| text(headers, name).rsplit(' ').next().unwrap_or_default());
        let is_plan = keys.iter().any(|key| PLAN_LOGINS.iter().any(|start| key.starts_with(start)))
            || has_chatgpt_login(headers)
            || PLAN_ADDRESSES.iter().any(|part| address.contains(part));
        if is_plan { Self::Plan } else { Self::Api }
    }

    /// Infers the billing from a reply's headers, if they name a plan's usage windows. Once a window is spent, Claude
    /// can continue on extra usage, which is billed by the token.
    pub fn of_reply(headers: &HeaderMap) -> Option<Self> {
        let is_extra_usage = text(headers, "anthropic-ratelimit-unified-status") == "rejected"
            && text(headers, "anthropic-ratelimit-unified-overage-status").starts_with("allowed");
        let windows = ["anthropic-ratelimit-unified-5h-utilization", "x-codex-primary-used-percent"];
        let has_window = windows.iter().any(|name| headers.contains_key(*name));
        is_extra_usage.then_some(Self::Api).or(has_window.then_some(Self::Plan))
    }
}

/// Whether Codex has sent this request with a login to ChatGPT, and not with an API key.
pub fn has_chatgpt_login(headers: &HeaderMap) -> bool {
    headers.contains_key(CHATGPT_ACCOUNT)
}

/// What to tell a user of Codex whose login [`may_have_regional_routing`].
pub const LOST_ROUTING: &str = "behind any proxy, Codex does not follow a ChatGPT workspace's regional routing. If your \
                                workspace has data residency, use Codex without pleat";

/// Whether this ChatGPT login token may belong to a workspace that keeps its calls in one region. Codex asks the server
/// about that, so only a personal plan's token rules it out.
pub fn may_have_regional_routing(token: &str) -> bool {
    let claims =
        token.split('.').nth(1).and_then(|claims| BASE64_URL_SAFE_NO_PAD.decode(claims).ok()).unwrap_or_default();
    let account = Json::new(&claims).get("https://api.openai.com/auth").object();
    let is_personal = matches!(&*account.get("chatgpt_plan_type").text(), "free" | "go" | "plus" | "prolite" | "pro");
    !is_personal || !matches!(&*account.get("chatgpt_compute_residency").text(), "" | "no_constraint")
}

pub(crate) fn text<'a>(headers: &'a HeaderMap, name: &str) -> &'a str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default().trim()
}
