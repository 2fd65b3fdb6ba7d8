//! Where a conversation may be cut.

use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::{Conversation, Kind, Role};

/// A run of user messages longer than this is a feed, not one turn, and may be cut within.
const LONGEST_USER_TURN: usize = 8;

/// One reply of the model, with its results and whatever the user said next.
#[derive(Debug)]
pub(crate) struct Step {
    pub items: Range<usize>,
    /// Dropping the step removes `items.start..gap_end`. The user's words start there.
    pub gap_end: usize,
    /// The first item at which a gap may end, as every call has its result by then.
    pub settled: usize,
    /// The request is not valid without it.
    pub is_needed: bool,
    /// It carries standing context, or something else that is favoured.
    pub is_held: bool,
    pub has_results: bool,
}

impl Step {
    pub fn is_droppable(&self) -> bool {
        !self.is_needed && !self.is_held
    }

    pub fn keeps_user_turn(&self) -> bool {
        self.gap_end < self.items.end
    }
}

/// The steps, before anything in them is held. The items before the first are the opening, which no gap can take.
pub(super) fn steps(conversation: &Conversation<'_>) -> Vec<Step> {
    let all = &conversation.items;
    let is_work = |&i: &usize| all[i].role == Role::Assistant || all[i].parts.iter().any(|part| part.call.is_some());
    let step = |items: Range<usize>| {
        let last_work = items.clone().rfind(is_work);
        let settled = match last_work {
            Some(last) if all[last].role == Role::User => last,
            Some(last) => last + 1,
            None => items.start,
        };
        let is_pinned = items.clone().any(|i| all[i].pinned && all[i].role != Role::System);
        Step {
            gap_end: items.end,
            settled,
            is_needed: is_pinned || items.end == all.len(),
            is_held: false,
            has_results: last_work.is_some_and(|last| all[last].role != Role::Assistant),
            items,
        }
    };
    let starts = starts(conversation);
    let ends = starts.iter().skip(1).copied().chain([all.len()]);
    starts.iter().zip(ends).map(|(&start, end)| step(start..end)).collect()
}

/// The step that the tool loop in progress starts with, if that has reasoning. The loop starts after the last user
/// turn that carries no results.
pub(super) fn leading_reasoning(conversation: &Conversation<'_>, steps: &[Step]) -> Option<usize> {
    let items = &conversation.items;
    let turn = items.iter().rposition(|item| item.role == Role::User && !item.has(Kind::Result)).unwrap_or(0);
    let lead = steps.partition_point(|step| step.items.start <= turn);
    (items[steps.get(lead)?.items.start].reasoning > 0).then_some(lead)
}

/// A step starts where the model takes the turn and no earlier call still waits for its result.
fn starts(conversation: &Conversation<'_>) -> Vec<usize> {
    let mut made_at: FxHashMap<&str, usize> = FxHashMap::default();
    let mut starts: Vec<usize> = Vec::new();
    let mut previous = None;
    let mut run = 0;
    for (index, item) in conversation.items.iter().enumerate().filter(|(_, item)| item.role != Role::System) {
        run = if previous == Some(item.role) { run + 1 } else { 0 };
        let takes_turn = item.role == Role::Assistant && run == 0 && previous.is_some();
        if takes_turn || (item.role == Role::User && run >= LONGEST_USER_TURN) {
            starts.push(index);
        }
        previous = Some(item.role);
        for part in &item.parts {
            let Some(id) = part.call.as_deref() else { continue };
            match made_at.get(id) {
                // Some models give every call the same id, so a result belongs to the latest one.
                Some(&call) if part.kind != Kind::Call => starts.truncate(starts.partition_point(|&s| s <= call)),
                _ => drop(made_at.insert(id, index)),
            }
        }
    }
    starts
}
