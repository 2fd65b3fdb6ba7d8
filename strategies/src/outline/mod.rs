//! The structure of a conversation: where it may be cut, and what must yield last.

mod speech;

use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::{At, Budget, Conversation, Kind, Part, Reasoning, Role};

/// A run of user messages longer than this is a feed, not one turn, and may be cut within.
const LONGEST_USER_TURN: usize = 8;

/// How firmly a part holds its place. Lower ranks yield first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Rank {
    /// The strategy's to keep or cut.
    Ordinary,
    /// The newest step, and files that the harness has just supplied.
    Current,
    /// Something that the user typed.
    Instruction,
    /// The first and the latest thing that the user typed.
    Essential,
    /// System text and opaque blocks.
    Fixed,
}

/// One reply of the model, with its results and whatever the user said next.
#[derive(Debug)]
pub(crate) struct Step {
    pub items: Range<usize>,
    /// Dropping the step removes `items.start..gap_end`. The user's words start there.
    pub gap_end: usize,
    /// The first item at which a gap may end, as every call has its result by then.
    pub settled: usize,
    pub droppable: bool,
}

pub(crate) struct Outline {
    /// The items before the first step are the opening, which no gap can take.
    pub steps: Vec<Step>,
    /// By item: the rank of what the user put there.
    pub speech: Vec<Rank>,
    /// By item: whether the harness speaks there as the user, to report a command's output.
    pub is_output: Vec<bool>,
}

impl Outline {
    pub fn new(conversation: &Conversation<'_>, budget: Budget) -> Self {
        let is_output = speech::outputs(&conversation.items);
        let speech = speech::ranks(&conversation.items, &is_output, budget);
        let starts = step_starts(conversation);
        let ends = starts.iter().skip(1).copied().chain([conversation.items.len()]);
        let steps = starts.iter().zip(ends).map(|(&start, end)| Step::new(conversation, &speech, start..end));
        let mut outline = Self { steps: steps.collect(), speech, is_output };
        if let Some(newest) = outline.steps.last_mut() {
            newest.droppable = false;
        }
        if conversation.reasoning == Reasoning::LeadsOpenTurn {
            outline.pin_leading_reasoning(conversation);
        }
        outline
    }

    pub fn step_of(&self, item: usize) -> Option<usize> {
        self.steps.partition_point(|step| step.items.start <= item).checked_sub(1)
    }

    pub fn rank(&self, role: Role, at: At, part: &Part) -> Rank {
        if role == Role::System || part.kind == Kind::Opaque {
            return Rank::Fixed;
        }
        let is_newest = self.steps.last().is_some_and(|step| at.item >= step.items.start);
        let by_age = if is_newest { Rank::Current } else { Rank::Ordinary };
        match self.speech[at.item] {
            _ if part.call.is_some() => by_age,
            // Old screenshots are not worth what the words beside them are.
            Rank::Instruction if part.kind == Kind::Attachment => by_age,
            spoken => spoken.max(by_age),
        }
    }

    /// Whether the part is still sent when its step is dropped.
    pub fn outlasts_step(&self, role: Role, at: At, part: &Part) -> bool {
        let Some(step) = self.step_of(at.item).map(|step| &self.steps[step]) else { return true };
        role == Role::System || (at.item >= step.gap_end && part.call.is_none())
    }

    /// The open turn must start with reasoning. It starts after the last user turn that carries no results, and
    /// dropping a step strips the results from the user turn that ends it.
    fn pin_leading_reasoning(&mut self, conversation: &Conversation<'_>) {
        let items = &conversation.items;
        let turn = items.iter().rposition(|item| item.role == Role::User && !item.has(Kind::Result)).unwrap_or(0);
        let lead = self.steps.partition_point(|step| step.items.start <= turn);
        let reasons = |item: usize| items.get(item).is_some_and(|item| item.reasoning > 0);
        let Some((lead, rest)) = self.steps[lead..].split_first_mut() else { return };
        if reasons(lead.items.start) {
            lead.droppable = false;
            for step in rest.iter_mut().filter(|step| step.gap_end < step.items.end) {
                step.droppable = false;
            }
        }
    }
}

impl Step {
    fn new(conversation: &Conversation<'_>, speech: &[Rank], items: Range<usize>) -> Self {
        let all = &conversation.items;
        let is_work = |&i: &usize| all[i].role == Role::Assistant || all[i].parts.iter().any(|p| p.call.is_some());
        let settled = match items.clone().rfind(is_work) {
            Some(last) if all[last].role == Role::User => last,
            Some(last) => last + 1,
            None => items.start,
        };
        let gap_end = items.clone().find(|&i| speech[i] > Rank::Ordinary).unwrap_or(items.end);
        let pinned = items.clone().any(|i| all[i].pinned);
        Self { droppable: !pinned && gap_end >= settled && gap_end > items.start, items, gap_end, settled }
    }
}

/// A step starts where the model takes the turn and no earlier call still waits for its result.
fn step_starts(conversation: &Conversation<'_>) -> Vec<usize> {
    let mut made_at: FxHashMap<&str, usize> = FxHashMap::default();
    let mut starts: Vec<usize> = Vec::new();
    let (mut previous, mut run) = (None, 0);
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
