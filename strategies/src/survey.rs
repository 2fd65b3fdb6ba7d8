//! Facts about a conversation, for strategies that do not use a [`Draft`](crate::Draft) and for tools that score
//! strategies.

use std::ops::Range;

use crate::outline::{Outline, Rank};
use crate::{At, Budget, Conversation, Role};

/// The bounds of a step, which is a reply of the model and what answered it.
#[derive(Debug, Clone, Copy, serde::Serialize)]
#[non_exhaustive]
pub struct StepBounds {
    /// The step's first item, where a gap can start.
    pub from: usize,
    /// The item at which a gap can end: the end of the step, or the start of the user's words in it.
    pub gap_to: usize,
    pub to: usize,
    pub droppable: bool,
}

/// What a strategy may do with an item.
#[derive(Debug, Clone, serde::Serialize)]
#[non_exhaustive]
pub struct ItemTerms {
    /// Whether the item is a user turn with words that must be kept.
    pub protected: bool,
    /// Whether the item is a user turn in which the harness reports a command's output.
    pub output: bool,
    /// The indexes of the parts that [`Choices`](crate::Choices) can edit.
    pub editable: Vec<usize>,
}

pub fn steps(conversation: &Conversation<'_>, budget: Budget) -> Vec<StepBounds> {
    let outline = Outline::new(conversation, budget);
    let bounds = outline.steps.iter().map(|step| StepBounds {
        from: step.items.start,
        gap_to: step.gap_end,
        to: step.items.end,
        droppable: step.is_droppable(),
    });
    bounds.collect()
}

/// What a strategy may do with each item.
pub fn item_terms(conversation: &Conversation<'_>, budget: Budget) -> Vec<ItemTerms> {
    let outline = Outline::new(conversation, budget);
    let terms = (0..conversation.items.len()).map(|item| {
        let parts = || conversation.parts(item..item + 1);
        let is_held = parts().any(|(at, _)| outline.holds.contains_key(&at) && !outline.is_result(at));
        ItemTerms {
            protected: is_held && conversation.items[item].role == Role::User,
            output: outline.is_output[item],
            editable: parts().filter(|&(at, _)| is_editable(&outline, at)).map(|(at, _)| at.part).collect(),
        }
    });
    terms.collect()
}

/// For each item, whether it holds words of the user that a plan for this budget must keep.
pub fn protected_items(conversation: &Conversation<'_>, budget: Budget) -> Vec<bool> {
    item_terms(conversation, budget).into_iter().map(|terms| terms.protected).collect()
}

/// Everything that the user said, in user turns and in results, in order. Each entry is a part and a byte range of its
/// text.
pub fn user_words(conversation: &Conversation<'_>) -> Vec<(At, Range<usize>)> {
    Outline::with_nothing_held(conversation).user_words()
}

/// Whether a strategy may replace this part with any text.
pub(crate) fn is_editable(outline: &Outline<'_>, at: At) -> bool {
    let is_ordinary = outline.conversation.part(at).is_some_and(|part| outline.rank(at, part) == Rank::Ordinary);
    is_ordinary && !outline.holds.contains_key(&at)
}

/// Whether a harness without tool calls sends the output of commands in the user's turns among these items.
pub fn has_output_in_user_turns(items: &[&crate::Item]) -> bool {
    crate::outline::outputs(items).contains(&true)
}
