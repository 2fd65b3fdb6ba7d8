use crate::{Budget, Conversation, Draft, Failure, Plan, Strategy};

/// `truncate`: shortens old results, oldest first, then drops steps.
///
/// Other strategies fall back to this one, so it keeps using a summary if there is one.
#[derive(Debug, Clone, Copy)]
pub struct Truncate;

impl Strategy for Truncate {
    fn plan(&self, conversation: &Conversation<'_>, budget: Budget) -> Result<Plan, Failure> {
        let mut draft = Draft::new(conversation, budget);
        draft.use_summary();
        let keep = conversation.tuning.old_result.min(budget.target / 10);
        for step in draft.old_steps() {
            for (at, _) in draft.parts(step) {
                if draft.is_over() {
                    draft.shorten(at, keep);
                }
            }
        }
        draft.drop_oldest();
        draft.finish_valid()
    }
}
