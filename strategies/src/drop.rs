use crate::{Budget, Conversation, Draft, Failure, Plan, Strategy};

/// `drop`: removes the oldest whole steps.
#[derive(Debug, Clone, Copy)]
pub struct DropOldest;

impl Strategy for DropOldest {
    fn plan(&self, conversation: &Conversation<'_>, budget: Budget) -> Result<Plan, Failure> {
        let mut draft = Draft::new(conversation, budget);
        draft.drop_oldest();
        draft.finish_valid()
    }
}
