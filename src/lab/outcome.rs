//! What became of one step of a replay.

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
    /// `None` where time stands still.
    pub at: Option<Millis>,
    pub model: String,
    pub fate: StepStatus,
    pub makes_cut: bool,
    /// The items of the recorded reply.
    pub reply: Range<usize>,
    /// The size of the harness's request.
    pub received: Tokens,
    /// The sections of the prompt as it was sent. `usage` is about that prompt too.
    pub sections: Sections,
    pub usage: Usage,
    /// A step that was not served by the strategy itself costs as if uncut, so that failing never looks cheap.
    pub cost: Money,
    pub uncut_cost: Money,
    /// What one more round-trip would cost, if the step is starved.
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
    /// It did not fit the window.
    Failed,
    /// The cut in force was made by `truncate` in the strategy's place.
    Fallback,
}
