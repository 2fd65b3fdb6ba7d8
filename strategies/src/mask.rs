use crate::{Budget, Conversation, Draft, Failure, Kind, Plan, Strategy};

/// `mask`: turns old tool results into one-line stubs, oldest first, then drops steps.
#[derive(Debug, Clone, Copy)]
pub struct Mask;

impl Strategy for Mask {
    fn plan(&self, conversation: &Conversation<'_>, budget: Budget) -> Result<Plan, Failure> {
        let mut draft = Draft::new(conversation, budget);
        for step in draft.old_steps() {
            for (at, part) in draft.parts(step) {
                if draft.is_over() && (draft.is_output(at) || part.kind == Kind::Attachment) {
                    draft.shorten(at, 0);
                }
            }
        }
        draft.drop_oldest();
        draft.finish_valid()
    }
}
