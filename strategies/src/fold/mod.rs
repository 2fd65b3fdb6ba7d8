//! The default strategy, `fold`.

pub mod fitting;
mod index;
mod need;
mod places;
mod selection;
mod terms;
mod weights;

use crate::{Budget, Conversation, Draft, Failure, Plan, Strategy};
use index::Index;
use selection::FoldSelection;

/// `fold`: keeps the last steps whole, and spends the rest of the budget on the steps and the runs of lines that the
/// agent is most likely to need again, each in its place. It calls no model.
#[derive(Debug, Clone, Copy)]
pub struct Fold;

impl Strategy for Fold {
    fn plan(&self, conversation: &Conversation<'_>, budget: Budget) -> Result<Plan, Failure> {
        let mut draft = Draft::new(conversation, budget);
        if draft.is_over() {
            let index = Index::new(&draft);
            FoldSelection::new(&mut draft, &index, need::needs(&index)).fill();
        }
        draft.finish_valid()
    }
}
