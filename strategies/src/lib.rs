//! Strategies that decide what to keep of a conversation that has outgrown its budget.
//!
//! A [`Conversation`] and a [`Budget`] go into a [`Strategy`], and a [`Plan`] comes out. This crate has no I/O, clock,
//! async or JSON dialect. To write a strategy, start from a [`Draft`], which keeps all the rules for you.

mod actions;
mod attachments;
mod changes;
mod choices;
mod conventions;
mod conversation;
mod draft;
mod drop;
mod excerpt;
mod exchanges;
mod fold;
mod gaps;
mod lines;
mod mask;
mod outline;
mod pattern;
mod plan;
mod quote;
mod ranges;
mod record_size;
mod squeeze;
mod summarize;
mod survey;
mod task_list;
mod trigger;
mod truncate;
mod tuning;
mod validate;

#[doc(hidden)]
pub use actions::command_of;
pub use attachments::{AttachmentLoad, shed_attachments};
pub use choices::Choices;
pub use conventions::{Conventions, InvalidConvention};
pub use conversation::{At, Conversation, Item, Kind, Part, Reasoning, Role, Summary, Tokens};
pub use draft::Draft;
pub use drop::DropOldest;
pub use fold::Fold;
#[doc(hidden)]
pub use fold::fitting;
pub use mask::Mask;
pub use plan::{Edit, Gap, Piece, Plan, SummaryTurn};
pub use summarize::{Summarize, SummaryRequest};
pub use survey::{ItemTerms, StepBounds, has_output_in_user_turns, item_terms, protected_items, steps, user_words};
pub use trigger::{Budget, CacheTerms, Pressure, Thresholds, Trigger};
pub use truncate::Truncate;
pub use tuning::Tuning;
pub use validate::{InvalidPlan, validate};

/// The reason why a strategy has no plan. The proxy logs it and falls back to a simpler strategy.
pub type Failure = Box<dyn std::error::Error + Send + Sync>;

/// A way to choose what a cut keeps.
pub trait Strategy: Send + Sync {
    /// Plans a cut of the whole original history. Earlier cuts are ignored, so content that one of them removed can
    /// come back.
    fn plan(&self, conversation: &Conversation<'_>, budget: Budget) -> Result<Plan, Failure>;

    /// The summary that this strategy would like to find in [`Conversation::summary`] when the cut is due.
    fn wants_summary(&self, _conversation: &Conversation<'_>, _budget: Budget) -> Option<SummaryRequest> {
        None
    }
}
