//! Replays saved conversations offline, through the server's own engine and a simulated provider.
//!
//! [`Corpus`] reads the files, [`Script`] splits a conversation into steps, and [`Script::replay`] gives a [`Run`] for
//! each [`Setting`].

pub mod actors;
mod cache;
mod corpus;
mod evidence;
#[cfg(test)]
mod fuzz;
pub mod live;
mod metering;
mod models;
mod outcome;
mod reading;
mod recorded_cuts;
mod replay;
mod score;
mod script;
mod setting;
pub mod sources;
mod spread;
mod steps;
pub mod week;

pub use corpus::{Corpus, SavedConversation};
pub use metering::LastRequest;
pub use models::ReplayModels;
pub use outcome::{StepOutcome, StepStatus};
pub use replay::{CutAt, Run};
pub use score::{Figures, Score, Total};
pub use script::Script;
pub use setting::{Setting, Window};
pub use spread::Spread;
