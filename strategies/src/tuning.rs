//! The settings of the built-in strategies.

use crate::Tokens;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tuning {
    /// How many of the last steps `fold` keeps whole, and the share of the budget for them, in percent.
    pub whole_steps: u64,
    pub whole_percent: u64,
    /// How many markers a cut of `fold` may have. A large budget allows more.
    pub markers: u64,
    /// What `fold` takes a marker to cost a reader.
    pub marker_price: Tokens,
    /// What `truncate` shortens an old result to, where the budget is ample.
    pub old_result: Tokens,
    /// The longest summary that `summarize` asks for.
    pub summary: Tokens,
}

impl Default for Tuning {
    fn default() -> Self {
        Self { whole_steps: 3, whole_percent: 15, markers: 24, marker_price: 120, old_result: 200, summary: 2000 }
    }
}
