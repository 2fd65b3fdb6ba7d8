//! The reasons for cuts, fallbacks and cache misses. Their names appear in records, metrics and logs. `Unknown` stands
//! for a reason that a newer release has recorded.

use pleat_strategies::Tokens;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CutMade {
    pub reason: CutReason,
    pub before: Tokens,
    pub after: Tokens,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fallback: Option<Fallback>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum CutReason {
    Window,
    Cost,
    Attachments,
    Refusal,
    Reasoning,
    /// The harness rewrote its history for another model, so the previous cut no longer matched and was made again.
    ModelChanged,
    /// The harness rewrote items that the previous cut depended on, so that cut was made again.
    HistoryRewritten,
    #[default]
    #[serde(other)]
    Unknown,
}

/// Why a simpler strategy took over from the configured one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Fallback {
    StrategyFailed,
    InvalidPlan,
    TooLarge,
    SummaryFailed,
    SummaryLate,
    SummaryBlank,
    SummaryUnpriced,
    /// The provider refused the cut, but accepted a simpler one.
    Refused,
    #[serde(other)]
    Unknown,
}

/// Why the provider's cache missed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, strum::IntoStaticStr, strum::EnumString)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum MissReason {
    ModelChanged,
    ToolsChanged,
    SystemChanged,
    HistoryRewritten,
    Cut,
    Expired,
    #[serde(other)]
    Unexplained,
}
