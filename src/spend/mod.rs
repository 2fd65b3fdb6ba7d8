//! Accounting. Each round-trip produces one record, from which the ledger, the metrics, the log line and the pages all
//! derive.

mod accounting;
mod accounts;
mod balances;
mod bill;
mod booking;
pub mod budgets;
mod cells;
pub mod conversations;
mod cost_split;
mod denials;
mod dimension;
pub mod export;
mod forecast;
mod hops;
mod in_flight;
mod journal;
mod ledger;
mod limits;
mod metrics;
mod miss_advice;
mod plan_use;
mod price_list;
mod record;
pub mod report;
mod reprice;
mod reservations;
mod retention;
mod salvage;
mod selection;
mod spans;
pub mod status;
mod tally;
mod totals;
pub mod trips;
mod upgrade;
mod warnings;

pub use accounting::Accounting;
pub use accounts::{Period, zone_of_accounts};
pub use bill::Bill;
pub use budgets::{BudgetFigures, BudgetStatus};
pub use denials::recent_denials;
pub use dimension::Dimension;
pub use forecast::{UsageForecast, WorkTimes};
pub use journal::LostRecords;
pub use ledger::{Ledger, LedgerRole};
pub use limits::{Denial, Reservation, SpendLimits, SpendRequest};
pub use metrics::Metrics;
pub use miss_advice::MissAdvice;
pub use plan_use::{PlanUse, WindowKey, WindowUse};
pub use price_list::PriceList;
pub use record::{
    AT_API_PRICES, Bypass, DenialCount, Finality, JournalLine, Miss, Outcome, Purpose, RoundTrip, ToolUse,
};
pub use reprice::{Correction, Corrections, Repricing};
pub use selection::Selection;
pub use spans::{ParentSpan, Spans};
pub use tally::Tally;
pub use totals::{Figure, Totals};
