//! Where a conversation may be cut.

use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::{Conversation, Kind, Role};

/// A run of user messages longer than this is a feed, not one turn, and may be cut within.
const MAX_USER_TURN: usize = 8;

/// A call and a result that are more steps apart than this do not make all between them one step.
const MAX_WAIT: usize = 4;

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

/// The step that the tool loop in progress starts with, if that has reasoning. The loop starts after the last user
/// turn that carries no results.
pub(super) fn leading_reasoning(conversation: &Conversation<'_>, steps: &[Step]) -> Option<usize> {
    let items = &conversation.items;
    let turn = items.iter().rposition(|item| item.role == Role::User && !item.has(Kind::Result)).unwrap_or(0);
    let lead = steps.partition_point(|step| step.items.start <= turn);
    (items[steps.get(lead)?.items.start].reasoning > 0).then_some(lead)
}

/// A step starts where the model takes the turn, unless a call of the last few steps gets a result after that. Also
/// returns the items that must stay: calls that are still open, and those whose result came late, with that result.
fn starts(conversation: &Conversation<'_>) -> (Vec<usize>, FxHashSet<usize>) {
    // By id: the item of the call, and whether a result has closed it.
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
                        own if starts.len() - own <= MAX_WAIT => starts.truncate(own),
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
