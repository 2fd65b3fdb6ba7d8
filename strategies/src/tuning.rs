//! The settings of the built-in strategies.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tuning {
    /// How many of the last steps `fold` keeps whole. `whole_percent` is the share of the budget that they may take.
    pub whole_steps: u64,
    pub whole_percent: u64,
    /// How many markers a cut of `fold` may have. A large budget allows more.
    pub markers: u64,
    /// The cost that `fold` assigns to a marker, in tokens.
    pub marker_price: u64,
    /// The size to which `truncate` shortens an old result, in tokens, if the budget is large enough.
    pub old_result: u64,
    /// The longest summary that `summarize` asks for, in tokens.
    pub summary: u64,
}

impl Default for Tuning {
    fn default() -> Self {
        Self { whole_steps: 3, whole_percent: 15, markers: 24, marker_price: 120, old_result: 200, summary: 2000 }
    }
}
