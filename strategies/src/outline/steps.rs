//! Splits a conversation into steps, which are the units that a cut can drop.

use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::{Conversation, Kind, Role};

/// A longer run of user messages is treated as a feed rather than one turn, and is split into steps.
const MAX_USER_TURN: usize = 8;

/// A call and its result are merged into one step only if they are at most this many steps apart.
const MAX_STEPS_TO_RESULT: usize = 4;

/// One reply of the model, with its results and whatever the user said next.
#[derive(Debug)]
pub(crate) struct Step {
    pub items: Range<usize>,
    /// The end of the range that dropping the step removes, `items.start..gap_end`. Any words of the user start here.
    pub gap_end: usize,
    /// The first item at which a gap may end, because every call of the step has its result by then.
    pub settled: usize,
    /// Whether the request would be invalid without this step.
    pub is_needed: bool,
    /// Whether the step carries standing context or favoured content.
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

/// Splits the conversation into steps, none of them held yet. The items before the first step are the opening, which is
/// never dropped.
pub(super) fn steps(conversation: &Conversation<'_>) -> Vec<Step> {
    let all = &conversation.items;
    let is_work = |&i: &usize| all[i].role == Role::Assistant || all[i].parts.iter().any(|part| part.call.is_some());
    let (starts, waiting) = starts(conversation);
    let step = |items: Range<usize>| {
        let last_work = items.clone().rfind(is_work);
        let settled = match last_work {
            Some(last) if all[last].role == Role::User => last,
            Some(last) => last + 1,
            None => items.start,
        };
        let is_pinned = items.clone().any(|i| (all[i].pinned && all[i].role != Role::System) || waiting.contains(&i));
        Step {
            gap_end: items.end,
            settled,
            is_needed: is_pinned || items.end == all.len(),
            is_held: false,
            has_results: last_work.is_some_and(|last| all[last].role != Role::Assistant),
            items,
        }
    };
    let ends = starts.iter().skip(1).copied().chain([all.len()]);
    starts.iter().zip(ends).map(|(&start, end)| step(start..end)).collect()
}

/// The first step of the tool loop in progress, if it has reasoning. The loop starts after the last user turn without
/// results.
pub(super) fn leading_reasoning(conversation: &Conversation<'_>, steps: &[Step]) -> Option<usize> {
    let items = &conversation.items;
    let turn = items.iter().rposition(|item| item.role == Role::User && !item.has(Kind::Result)).unwrap_or(0);
    let lead = steps.partition_point(|step| step.items.start <= turn);
    (items[steps.get(lead)?.items.start].reasoning > 0).then_some(lead)
}

/// Finds the first item of each step. A step starts where the model takes the turn, unless a recent call gets its
/// result after that point.
///
/// Also returns the items that must be kept: calls that are still open, and calls whose result came late, together with
/// that result.
fn starts(conversation: &Conversation<'_>) -> (Vec<usize>, FxHashSet<usize>) {
    // For each call id, the call's item and whether a result has closed it.
    let mut calls: FxHashMap<&str, (usize, bool)> = FxHashMap::default();
    let mut waiting = FxHashSet::default();
    let mut starts: Vec<usize> = Vec::new();
    let mut previous = None;
    let mut run = 0;
    for (index, item) in conversation.items.iter().enumerate().filter(|(_, item)| item.role != Role::System) {
        run = if previous == Some(item.role) { run + 1 } else { 0 };
        let takes_turn = item.role == Role::Assistant && run == 0 && previous.is_some();
        if takes_turn || (item.role == Role::User && run >= MAX_USER_TURN) {
            starts.push(index);
        }
        previous = Some(item.role);
        for part in &item.parts {
            let Some(id) = part.call.as_deref() else { continue };
            match calls.get_mut(id) {
                // Some models give every call the same id, so a result belongs to the latest one.
                Some((call, is_closed)) if part.kind != Kind::Call => {
                    *is_closed = if part.kind == Kind::Argument { *is_closed } else { !part.is_open };
                    match starts.partition_point(|start| start <= call) {
                        own if starts.len() - own <= MAX_STEPS_TO_RESULT => starts.truncate(own),
                        _ => waiting.extend([*call, index]),
                    }
                }
                _ => drop(calls.insert(id, (index, part.kind != Kind::Call))),
            }
        }
    }
    waiting.extend(calls.into_values().filter(|(_, is_closed)| !is_closed).map(|(call, _)| call));
    (starts, waiting)
}
