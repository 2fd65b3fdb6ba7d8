use crate::{Budget, Conversation, Draft, Failure, Plan, Strategy, Tokens};

/// What an old result is shortened to, where the budget is ample.
const OLD_PART_TOKENS: Tokens = 200;

/// `truncate`: shortens old results, oldest first, then drops steps.
///
/// It is also what other strategies fall back to, so it carries a summary on if there is one.
#[derive(Debug, Clone, Copy)]
pub struct Truncate;

impl Strategy for Truncate {
    fn plan(&self, conversation: &Conversation<'_>, budget: Budget) -> Result<Plan, Failure> {
        let mut draft = Draft::new(conversation, budget);
        draft.use_summary();
        let keep = OLD_PART_TOKENS.min(budget.target / 10);
        for step in draft.old_steps() {
            for (at, _) in draft.parts(step) {
                if draft.is_over() {
                    draft.shorten(at, keep);
                }
            }
        }
        draft.drop_oldest();
        Ok(draft.finish())
    }
}
