//! A plan in the making. Whatever a strategy does to it, the outcome is valid and keeps what must be kept.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::excerpt::{excerpt, head_and_tail};
use crate::note::{NOTE_TOKENS, Note, trace};
use crate::outline::{Outline, Rank};
use crate::plan::prose_tokens;
use crate::{At, Budget, Conversation, Edit, Gap, Kind, Part, Piece, Plan, Reasoning, Role, Summary, Tokens};

/// A call's name and punctuation are not worth an edit; a table of numbers among its arguments is.
const BULKY_CALL: Tokens = 200;

/// Starts as the whole conversation. Shrink it until [`Draft::is_over`] is false, then call [`Draft::finish`].
pub struct Draft<'a> {
    pub(crate) conversation: &'a Conversation<'a>,
    pub(crate) outline: Outline,
    pub(crate) budget: Budget,
    steps: Vec<StepState>,
    edits: BTreeMap<At, (Vec<Piece>, Tokens)>,
    summary: Option<&'a Summary>,
    size: Tokens,
    goal: Tokens,
}

#[derive(Default)]
struct StepState {
    /// The tokens that go when the step is dropped.
    removable: Tokens,
    dropped: bool,
    trace: Vec<Piece>,
    trace_tokens: Tokens,
}

impl<'a> Draft<'a> {
    pub fn new(conversation: &'a Conversation<'a>, budget: Budget) -> Self {
        let mut draft = Self::whole(conversation, budget);
        draft.goal = draft.make_room();
        draft
    }

    pub(crate) fn whole(conversation: &'a Conversation<'a>, budget: Budget) -> Self {
        let outline = Outline::new(conversation, budget);
        let mut steps: Vec<StepState> = outline.steps.iter().map(|_| StepState::default()).collect();
        let mut size = 0;
        for (index, item) in conversation.items.iter().enumerate() {
            let voided = if conversation.reasoning == Reasoning::BoundToPrefix { item.reasoning } else { 0 };
            size += item.tokens() - voided;
            let Some(step) = outline.step_of(index).filter(|_| item.role != Role::System) else { continue };
            steps[step].removable += if index < outline.steps[step].gap_end {
                item.tokens() - voided
            } else {
                item.parts.iter().filter(|part| part.call.is_some()).map(|part| part.tokens).sum()
            };
        }
        Self { conversation, outline, budget, steps, edits: BTreeMap::new(), summary: None, size, goal: budget.target }
    }

    /// The estimated size of the history as drafted.
    pub fn size(&self) -> Tokens {
        self.size
    }

    /// The budget's target, or more if what must be kept leaves little of it.
    pub fn goal(&self) -> Tokens {
        self.goal
    }

    pub fn is_over(&self) -> bool {
        self.size > self.goal
    }

    /// The indexes of all steps but the newest, oldest first. A step is a reply of the model and what answered it.
    pub fn old_steps(&self) -> Range<usize> {
        0..self.steps.len().saturating_sub(1)
    }

    /// The parts of a step that are the strategy's to shorten.
    pub fn parts(&self, step: usize) -> Vec<(At, &'a Part)> {
        let items = self.outline.steps.get(step).map_or(0..0, |step| step.items.clone());
        self.ranked(items, Rank::Ordinary)
    }

    /// Whether this is a tool's result, also one that the harness sends as the user.
    pub fn is_output(&self, at: At) -> bool {
        self.conversation.part(at).is_some_and(|part| part.kind == Kind::Result || self.outline.is_output[at.item])
    }

    /// Keeps about `tokens` of a part, from its start and its end. Does nothing to a part that is smaller already.
    pub fn shorten(&mut self, at: At, tokens: Tokens) {
        if let Some(part) = self.conversation.part(at).filter(|_| self.tokens(at) > tokens) {
            self.keep_only(at, &head_and_tail(part, tokens));
        }
    }

    /// Keeps these byte ranges of a part's original text, given in order, and marks the holes between them.
    /// The part stays whole if that is no longer.
    pub fn keep_only(&mut self, at: At, kept: &[Range<usize>]) {
        let Some(part) = self.conversation.part(at).filter(|part| is_editable(part)) else { return };
        let pieces = excerpt(at, part, self.is_output(at), kept);
        let (before, after) = (self.tokens(at), Piece::tokens(&pieces, self.conversation).min(part.tokens));
        if after < part.tokens {
            self.edits.insert(at, (pieces, after));
        } else {
            self.edits.remove(&at);
        }
        let role = self.conversation.items[at.item].role;
        match self.outline.step_of(at.item).filter(|_| !self.outline.outlasts_step(role, at, part)) {
            Some(step) => self.update(step, |state| state.removable = state.removable + after - before),
            None => self.size = self.size + after - before,
        }
    }

    /// Removes a step, except for the user's words in it. A step that has to stay is left with markers alone.
    pub fn drop_step(&mut self, step: usize) {
        let Some(shape) = self.outline.steps.get(step) else { return };
        let stands_alone = shape.gap_end < shape.items.end && !self.gap_runs_into(step);
        let goes = shape.droppable && !(stands_alone && self.steps[step].removable <= NOTE_TOKENS);
        for (at, part) in self.parts(step) {
            if !goes || self.outline.outlasts_step(self.conversation.items[at.item].role, at, part) {
                self.shorten(at, 0);
            }
        }
        self.update(step, |state| state.dropped = goes);
    }

    /// Drops steps, oldest first, until the draft is small enough.
    pub fn drop_oldest(&mut self) {
        for step in self.old_steps() {
            if !self.is_over() {
                return;
            }
            self.drop_step(step);
        }
    }

    pub fn finish(mut self) -> Plan {
        self.squeeze(Rank::Ordinary..=Rank::Ordinary, self.goal);
        let mut plan = Plan { gaps: self.gaps(), edits: Vec::new() };
        let edits = self.edits.into_iter().filter(|(at, _)| !plan.removes(self.conversation, *at));
        plan.edits = edits.map(|(at, (text, _))| Edit { item: at.item, part: at.part, text }).collect();
        plan
    }

    pub(crate) fn restore_step(&mut self, step: usize) {
        self.update(step, |state| state.dropped = false);
    }

    pub(crate) fn is_dropped(&self, step: usize) -> bool {
        self.steps[step].dropped
    }

    pub(crate) fn is_edited(&self, at: At) -> bool {
        self.edits.contains_key(&at)
    }

    pub(crate) fn removable(&self, step: usize) -> Tokens {
        self.steps[step].removable
    }

    /// Gives the step a line in its gap's note, for as long as it is dropped.
    pub(crate) fn trace(&mut self, step: usize) {
        let line = trace(self.conversation, self.outline.steps[step].items.clone());
        let tokens = Piece::tokens(&line, self.conversation);
        self.update(step, |state| (state.trace, state.trace_tokens) = (line, tokens));
    }

    /// Drops the steps that the conversation's summary covers, and puts it in their place.
    pub(crate) fn use_summary(&mut self) {
        let Some(summary) = self.conversation.summary else { return };
        let tokens = prose_tokens(&summary.text) + NOTE_TOKENS;
        for step in self.old_steps().take(self.outline.steps.partition_point(|step| step.items.end <= summary.covers)) {
            self.drop_step(step);
        }
        if self.floor() + tokens <= self.budget.limit {
            self.size += tokens;
            self.summary = Some(summary);
        }
    }

    /// The editable parts of one rank that are still sent.
    pub(crate) fn ranked(&self, items: Range<usize>, rank: Rank) -> Vec<(At, &'a Part)> {
        let has_rank = |at: At, part: &Part| self.outline.rank(self.conversation.items[at.item].role, at, part) == rank;
        self.conversation.parts(items).filter(|&(at, part)| is_editable(part) && has_rank(at, part)).collect()
    }

    pub(crate) fn is_sent(&self, at: At, part: &Part) -> bool {
        let dropped = self.outline.step_of(at.item).is_some_and(|step| self.steps[step].dropped);
        !dropped || self.outline.outlasts_step(self.conversation.items[at.item].role, at, part)
    }

    pub(crate) fn tokens(&self, at: At) -> Tokens {
        match self.edits.get(&at) {
            Some((_, tokens)) => *tokens,
            None => self.conversation.part(at).map_or(0, |part| part.tokens),
        }
    }

    /// The size with everything ordinary gone, and the rest as it stands in this draft.
    pub(crate) fn floor(&self) -> Tokens {
        let mut bare = Self::whole(self.conversation, self.budget);
        bare.goal = 0;
        bare.drop_oldest();
        bare.squeeze(Rank::Ordinary..=Rank::Ordinary, 0);
        let saved =
            self.edits.iter().filter(|(at, _)| !bare.edits.contains_key(at)).filter_map(|(&at, (_, tokens))| {
                self.conversation.part(at).filter(|part| bare.is_sent(at, part)).map(|part| part.tokens - tokens)
            });
        bare.size.saturating_sub(saved.sum())
    }

    /// Changes a step and keeps the size right, which the next step's note is also part of.
    fn update(&mut self, step: usize, change: impl FnOnce(&mut StepState)) {
        let cost = |draft: &Self| (step..draft.steps.len()).take(2).map(|step| draft.cost(step)).sum::<Tokens>();
        let before = cost(self);
        change(&mut self.steps[step]);
        self.size = self.size + cost(self) - before;
    }

    fn cost(&self, step: usize) -> Tokens {
        match &self.steps[step] {
            state if !state.dropped => state.removable,
            state if self.gap_runs_into(step) => state.trace_tokens,
            state => state.trace_tokens + NOTE_TOKENS,
        }
    }

    fn gap_runs_into(&self, step: usize) -> bool {
        step.checked_sub(1).is_some_and(|before| {
            self.steps[before].dropped && self.outline.steps[before].gap_end == self.outline.steps[before].items.end
        })
    }

    fn gaps(&self) -> Vec<Gap> {
        let mut notes: Vec<Note<'_>> = Vec::new();
        for (step, state) in self.steps.iter().enumerate().filter(|(_, state)| state.dropped) {
            let shape = &self.outline.steps[step];
            if !self.gap_runs_into(step) {
                notes.push(Note { items: shape.items.clone(), steps: 0, traces: Vec::new(), summary: None });
            }
            if let Some(note) = notes.last_mut() {
                note.items.end = shape.gap_end;
                note.steps += 1;
                note.traces.extend_from_slice(&state.trace);
            }
        }
        if let Some(last) = notes.iter_mut().rfind(|note| self.summary.is_some_and(|it| note.items.start < it.covers)) {
            last.summary = self.summary;
        }
        let gap =
            |note: Note<'_>| Gap { from: note.items.start, to: note.items.end, note: note.pieces(self.conversation) };
        notes.into_iter().map(gap).collect()
    }
}

fn is_editable(part: &Part) -> bool {
    match part.kind {
        Kind::Opaque => false,
        Kind::Call => part.tokens > BULKY_CALL,
        _ => true,
    }
}
