//! Joins a benchmark's results to the ledger, to show what a solved task cost. pleat does not run benchmarks itself.
//!
//! [`Results::read`] gives the trials, [`join`] finds the round-trips of each, and [`Study`] compares the arms.

mod comparison;
mod harbor;
mod inspect;
mod joining;
mod results;
mod spreadsheet;
mod study;
mod trial;

pub use joining::{ArmKey, join};
pub use results::Results;
pub use study::{ArmFigures, Study};
