//! The outcome of one step of a replay.

use std::ops::Range;

use pleat_strategies::Tokens;
use pleat_wire::Usage;
use pleat_wire::prices::Money;
use pleat_wire::time::Millis;
use pleat_wire::tokens::Sections;
use serde::Serialize;

use super::evidence::Missing;

pub struct StepOutcome {
    /// Steps are numbered from 1, including those that count in another conversation.
    pub number: usize,
    /// The time of the step, or `None` if the file records no times.
    pub at: Option<Millis>,
    pub model: String,
    pub fate: StepStatus,
    pub makes_cut: bool,
    /// The items of the recorded reply.
    pub reply: Range<usize>,
    /// The size of the harness's request.
    pub received: Tokens,
    /// The sections of the prompt as it was sent. `usage` describes the same prompt.
    pub sections: Sections,
    pub usage: Usage,
    /// The cost of the step. If the strategy itself did not serve it, this is the uncut cost, so that failing never
    /// looks cheap.
    pub cost: Money,
    pub uncut_cost: Money,
    /// The cost of one more round-trip if the step is starved, and otherwise zero.
    pub rereading_cost: Money,
    pub recorded_cost: Option<Money>,
    pub missing: Missing,
    pub instructions: usize,
    pub lost_instructions: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum StepStatus {
    Served,
    /// The request did not fit the window.
    Failed,
    /// The strategy failed, so the cut in force was made by `truncate`.
    Fallback,
}
