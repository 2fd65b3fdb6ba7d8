//! The record of one round-trip. It is stored as JSON, so new fields need defaults. It holds no prompt text.

use std::fmt;
use std::sync::Arc;

use pleat_strategies::Tokens;
use pleat_wire::numbers::grouped;
use serde::{Deserialize, Serialize};

use super::cost_split::{CostSplit, PromptParts};
use crate::store::ObjectRow;
use pleat_engine::{Alternatives, CutMade, MissReason, ToolChanges};
use pleat_wire::hints::RequestKind;
use pleat_wire::prices::Money;
use pleat_wire::prompt::Unreadable;
use pleat_wire::time::Millis;
use pleat_wire::tokens::Sections;
use pleat_wire::{Billing, Charge, PlanReading, RefusalKind, Reply, Usage};

/// The phrase that follows every amount which a subscription covers.
pub const AT_API_PRICES: &str = "at API prices";

/// One line of the journal: a record, with everything that must reach the store in the same transaction.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct JournalLine {
    #[serde(skip_serializing_if = "RoundTrip::is_blank")]
    pub trip: RoundTrip,
    /// The key and the JSON of the conversation's new state.
    #[serde(rename = "tip")]
    pub state: Option<(String, String)>,
    /// The state's other keys.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub state_aliases: Vec<String>,
    /// The key and the JSON of the run's opening.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub opening: Option<(String, String)>,
    pub tools: Vec<ToolUse>,
    /// For a pending record: the amount that stays reserved in its accounts, if that differs from its estimate.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub held: Option<Money>,
    /// For a background response: what a later process needs to settle it, or to know that it is settled.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub object: Option<ObjectRow>,
    /// The id of the reservation, if the record has adopted the id of another pleat's record.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reserved_as: Option<String>,
    /// If this is set, the line is a count of denials and has no round-trip.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub denials: Option<DenialCount>,
}

impl JournalLine {
    pub fn of(trip: RoundTrip) -> Self {
        Self { trip, ..Self::default() }
    }

    pub(super) fn of_denials(denials: DenialCount) -> Self {
        Self { denials: Some(denials), ..Self::default() }
    }

    /// The amount that stays reserved while the record is pending.
    pub fn hold(&self) -> Money {
        self.held.or(self.trip.cost).unwrap_or_default()
    }
}

/// How many requests one process has denied in one quarter hour, for one client and one reason.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct DenialCount {
    pub(super) id: String,
    /// Empty if the caller is not known.
    pub client: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub team: String,
    pub reason: String,
    pub count: u64,
    /// The time and the error message of the latest denial.
    pub latest: Millis,
    pub message: String,
}

/// A tool's name, the tokens of its definition, what sending them cost, and how often the reply called it.
#[derive(Clone, Serialize, Deserialize)]
pub struct ToolUse(pub Arc<str>, pub Tokens, pub Money, pub u64);

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RoundTrip {
    pub id: String,
    pub at: Millis,
    pub purpose: Purpose,
    pub client: String,
    /// The team that the client was in at the time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub team: Option<String>,
    pub upstream: String,
    pub upstream_address: String,
    /// `None` in the records of earlier releases.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub billing: Option<Billing>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub plan_reading: Option<PlanReading>,
    pub api: String,
    pub model: String,
    pub harness: String,
    pub session: Option<String>,
    pub tag: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub project: Option<String>,
    pub conversation: String,
    /// What the request is for, if the harness has said or pleat has recognised a side job.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kind: Option<RequestKind>,
    /// The id of the `pleat run` that relayed it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run: Option<String>,
    /// The strategy whose cut is in force, or else the one that would cut. It is empty if the trigger is off.
    pub strategy: String,
    /// Why the body was forwarded unread.
    pub bypass: Option<Bypass>,

    /// The provider's ids, and the model that its reply names if that differs from the request's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub response_id: Option<String>,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub reply_model: String,
    /// `model` is the name of an Azure deployment, which its owner chose freely.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub names_deployment: bool,

    pub status: u16,
    pub outcome: Outcome,
    /// The refusals that pleat recovered from, and the one that reached the client.
    pub recovered: Vec<RefusalKind>,
    pub refusal: Option<RefusalKind>,
    pub latency_ms: u64,
    pub first_token_ms: Option<u64>,

    /// The size of the prompt as it was received, and of each section as it was sent.
    pub received: Tokens,
    pub sections: Sections,
    /// The provider holds the history, so `sections` lacks most of the prompt. Only the log needs this.
    #[serde(skip)]
    pub server_holds_history: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_parts: Option<PromptParts>,
    pub window: Option<Tokens>,
    pub cut: Option<CutMade>,
    /// On a conversation's first request: the other conversation whose cut it inherited.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub inherited_cut: Option<String>,
    /// The sum of the charges.
    pub usage: Usage,
    /// `None` in a record of the first release.
    pub charges: Option<Vec<Charge>>,
    /// These four are the usages of [`Alternatives`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub without_pleat: Option<Usage>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub spared_summary: Option<Usage>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub under_cost_trigger: Option<Usage>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub needless_summary: Option<Usage>,
    /// The provider did not report all of the usage.
    pub estimated: bool,
    /// The cost uses another model's price, or a part of the bill has no price.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub price_is_estimated: bool,
    #[serde(skip_serializing_if = "Finality::is_final")]
    pub finality: Finality,
    /// `None` means unpriced.
    pub cost: Option<Money>,
    /// `None` in the records of earlier releases, and where the tokens have no price.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub split: Option<CostSplit>,
    /// The estimated cost without pleat, minus the real cost.
    pub saved: Money,
    /// The real cost, minus the estimated cost under the cost trigger.
    pub could_save: Money,
    /// Without pleat the request would have been refused, so no saving is counted for it.
    pub beyond_window: bool,
    pub miss: Option<Miss>,
    /// The pause before the request, and the tools that changed. Each is set only if it explains the cache miss.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pause_ms: Option<Millis>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool_changes: Option<ToolChanges>,
    /// How often the reply called the request's tools. It is filled in when the record is booked.
    #[serde(skip_serializing_if = "is_zero")]
    pub calls: u64,

    /// The number of further pleats between this one and the provider.
    #[serde(skip_serializing_if = "is_zero")]
    pub depth: u8,
    /// If several pleats have recorded the call in this store: each one's own record. See [`super::hops`].
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub hops: Vec<RoundTrip>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Purpose {
    #[default]
    Call,
    Summary,
    /// A ping that keeps the cache warm.
    Warming,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Outcome {
    Completed,
    /// The provider answered with an error, in the status or in the reply.
    Error,
    /// The reply broke off, or ended without its last event.
    Interrupted,
    /// The client hung up.
    #[default]
    Abandoned,
    /// The provider did not answer.
    Unreachable,
}

/// How final a record is. A record is replaced by one with the same id and a later variant.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Finality {
    /// pleat died while the call was in flight. The cost is an estimate, and counts as spent.
    InFlight,
    /// The provider is still working in the background. The cost is an estimate, and is only reserved.
    Pending,
    /// pleat cannot find out how a background response ended, so the estimate counts as spent.
    Assumed,
    #[default]
    Final,
}

impl Finality {
    pub fn is_final(&self) -> bool {
        *self == Self::Final
    }
}

/// Why a body was forwarded unread.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Bypass {
    NotJson,
    NoHistory,
    TooComplex,
    Encoding,
    #[serde(other)]
    InternalError,
}

impl From<Unreadable> for Bypass {
    fn from(cause: Unreadable) -> Self {
        match cause {
            Unreadable::NotJson(_) => Self::NotJson,
            Unreadable::NoHistory(_) => Self::NoHistory,
            Unreadable::TooComplex => Self::TooComplex,
        }
    }
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Miss {
    pub reason: MissReason,
    pub tokens: Tokens,
    /// What the tokens cost beyond the price of reading them from the cache.
    pub cost: Money,
}

impl RoundTrip {
    /// The `api` of a call to an unknown path that may cost money.
    pub const UNMETERED_API: &str = "other";

    pub(super) fn is_blank(&self) -> bool {
        self.id.is_empty()
    }

    pub fn is_pending(&self) -> bool {
        self.finality == Finality::Pending
    }

    /// Whether a subscription covers the round-trip, so that its cost is not charged.
    pub fn is_under_plan(&self) -> bool {
        self.billing == Some(Billing::Plan)
    }

    pub fn cost_is_estimated(&self) -> bool {
        self.estimated || self.price_is_estimated
    }

    pub fn set_charges(&mut self, charges: Vec<Charge>) {
        self.usage = charges.iter().map(|charge| charge.usage).sum();
        self.charges = Some(charges);
    }

    pub fn set_alternatives(&mut self, alternatives: Alternatives) {
        let Alternatives { without_pleat, spared_summary, is_beyond_window, under_cost_trigger, needless_summary } =
            alternatives;
        (self.without_pleat, self.spared_summary, self.beyond_window) =
            (without_pleat, spared_summary, is_beyond_window);
        (self.under_cost_trigger, self.needless_summary) = (under_cost_trigger, needless_summary);
    }

    pub fn set_reply_ids(&mut self, reply: &Reply) {
        self.response_id = Some(reply.id.clone()).filter(|id| !id.is_empty());
        if reply.model != self.model {
            self.reply_model.clone_from(&reply.model);
        }
    }
}

/// The log line.
impl fmt::Display for RoundTrip {
    fn fmt(&self, line: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Usage { cache_read, cache_write, output, .. } = self.usage;
        let about = if self.estimated { "~" } else { "" };
        let purpose = self.purpose;
        write!(line, "{} {} {}", self.conversation, self.model.escape_debug(), self.status)?;
        if purpose != Purpose::Call {
            write!(line, " {}", <&str>::from(purpose))?;
        }
        if let Some(kind) = self.kind.filter(|&kind| kind != RequestKind::Main) {
            write!(line, " {}", <&str>::from(kind))?;
        }
        if self.outcome != Outcome::Completed {
            write!(line, " {}", <&str>::from(self.outcome))?;
        }
        write!(line, ": {about}{} in ({} cached", grouped(self.usage.prompt()), grouped(cache_read))?;
        if cache_write > 0 {
            write!(line, ", {} written", grouped(cache_write))?;
        }
        write!(line, "), {about}{} out, ", grouped(output))?;
        match self.cost {
            Some(cost) => line.write_str(&cost.marked_text(cost.digits(), self.cost_is_estimated()))?,
            None => line.write_str("unpriced")?,
        }
        if self.is_under_plan() && self.cost.is_some() {
            write!(line, " {AT_API_PRICES}")?;
        }
        write!(line, ", {:.1} s", self.latency_ms as f64 / 1000.0)?;
        if let Some(window) = self.window {
            let prompt = if self.server_holds_history { self.usage.prompt() } else { self.sections.total() };
            write!(line, ", {}% of the window", prompt * 100 / window.max(1))?;
        }
        match &self.cut {
            Some(cut) => {
                let by = cut.fallback.as_ref().map_or(self.strategy.clone(), |cause| format!("fallback after {cause}"));
                write!(line, "; cut {} to {} ({by}, {})", grouped(cut.before), grouped(cut.after), cut.reason)?;
            }
            None if self.received > self.sections.total() => write!(line, "; {} received", grouped(self.received))?,
            None => {}
        }
        let miss = self.miss.filter(|miss| miss.reason != MissReason::Cut).map(|miss| miss.reason.into());
        let notes = [
            ("inherited a cut from", self.inherited_cut.as_deref()),
            ("cache miss", miss),
            ("refused", self.refusal.map(Into::into)),
            ("bypassed", self.bypass.map(Into::into)),
            ("the provider's id", self.request_id.as_deref().filter(|_| self.outcome != Outcome::Completed)),
        ];
        let recovered = self
            .recovered
            .iter()
            .map(|kind| (if self.refusal.is_some() { "retried after" } else { "recovered" }, Some(<&str>::from(kind))));
        recovered
            .chain(notes)
            .try_for_each(|(label, note)| note.map_or(Ok(()), |note| write!(line, "; {label}: {note}")))
    }
}

fn is_zero<T: Default + PartialEq>(number: &T) -> bool {
    *number == T::default()
}
