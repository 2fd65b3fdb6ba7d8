//! What each round-trip cost. One record is made of it, and the ledger, metrics, log line and pages derive from that.

mod bill;
mod journal;
mod ledger;
mod limits;
mod metrics;
mod record;
pub mod report;
mod totals;

pub use bill::Bill;
pub use ledger::Ledger;
pub use limits::{Denial, Queueing, Reservation, SpendLimits};
pub use metrics::Metrics;
pub use record::{Bypass, JournalLine, Miss, Outcome, Purpose, RoundTrip, ToolUse, grouped};
pub use totals::{Dimension, Figure, Totals};
