//! The engine decides what is sent for a request, and what is remembered from its reply.
//!
//! It has no I/O, no async runtime and no clock. The caller passes in the time, and the engine returns what it needs
//! from outside as a [`Need`]. That lets the server, the lab and the tests run the same code. `compaction/mod.rs` lists
//! the steps in order. This crate is internal to pleat, and its items are not a public API.

mod alternatives;
mod analysis;
mod cache_use;
mod cached_prompt;
mod calibration;
mod compaction;
mod context;
mod cut;
mod cutting;
mod engine;
mod filling;
pub mod harness_compaction;
mod history;
mod identity;
mod lineage;
mod lost_cut;
mod marks;
mod memory;
pub mod models;
mod named_strategy;
mod need;
mod outgoing;
mod pause;
mod pending_summary;
mod reasons;
pub mod recall;
mod refusals;
mod render;
mod request;
mod retrospect;
mod sliding;
mod stall;
mod state;
mod summaries;
mod summary_draft;
mod tail;
mod tool_changes;

pub use alternatives::{Alternatives, rereading};
pub use analysis::ReplyAnalysis;
pub use cached_prompt::CachedPrompt;
pub use compaction::{Compaction, StepResult};
pub use context::Context;
pub use cut::{Cut, CutRow, hex};
pub use engine::Engine;
pub use identity::{MAX_OPENINGS, arm_key, lookup_in_arm};
pub use named_strategy::NamedStrategy;
pub use need::{Answer, Lookup, Need, Stored};
pub use outgoing::{Additions, OutgoingBody};
pub use pause::{Pause, PauseHistory};
pub use pending_summary::{PendingSummary, SummaryNeed};
pub use reasons::{CutMade, CutReason, Fallback, MissReason};
pub use request::RequestState;
pub use retrospect::RecordedConversation;
pub use state::Opening;
pub use summary_draft::{SummaryDraft, SummaryPrompt};
pub use tool_changes::ToolChanges;
