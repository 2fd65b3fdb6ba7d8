//! A strategy's decisions as plain data, for strategies that do not use a [`Draft`].

use crate::quote::FENCE_END;
use crate::survey::is_editable;
use crate::{Budget, Conversation, Draft, Edit, InvalidPlan, Piece, Plan};

/// The steps to drop and the parts to rewrite. pleat adds the notes and the record.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Choices {
    /// The steps to drop, as indexes into [`steps`](crate::steps).
    pub drop: Vec<usize>,
    pub edits: Vec<Edit>,
    /// Text to add to the record.
    pub note: Vec<Piece>,
}

impl Choices {
    pub fn into_plan(self, conversation: &Conversation<'_>, budget: Budget) -> Result<Plan, InvalidPlan> {
        let mut draft = Draft::new(conversation, budget);
        // The strategy decides for itself how close to the target to come, so only the limit is enforced.
        draft.goal = budget.limit;
        for edit in self.edits {
            if !is_editable(&draft.outline, edit.at()) {
                return Err(InvalidPlan::NotOffered(edit.item, edit.part));
            }
            if Piece::join(&edit.text, conversation).trim().is_empty() {
                return Err(InvalidPlan::Blank(edit.item));
            }
            draft.edit(edit.at(), Some(edit.text));
        }
        for step in self.drop {
            if !draft.outline.steps.get(step).is_some_and(|shape| shape.is_droppable()) {
                return Err(InvalidPlan::NotDroppable(step));
            }
            draft.drop_step(step);
        }
        if Piece::join(&self.note, conversation).contains(FENCE_END) {
            return Err(InvalidPlan::ClosesRecord);
        }
        draft.own_note = self.note;
        Ok(draft.finish())
    }
}
