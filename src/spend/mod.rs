//! What each round-trip cost. One record is made of it, and the ledger, metrics, log line and pages derive from that.

mod budgets;
mod journal;
mod ledger;
mod metrics;
mod record;
pub mod report;
mod totals;

pub use budgets::{Budgets, Denial, Hold};
pub use ledger::Ledger;
pub use metrics::Metrics;
pub use record::{Entry, Miss, Outcome, Purpose, RoundTrip, ToolUse, grouped};
pub use totals::{Dimension, Figure, Totals};
