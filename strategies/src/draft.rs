//! A plan under construction. Whatever a strategy does to a draft, the plan is valid, keeps the standing context, and
//! leaves the model's own past turns true.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use crate::excerpt::{MARKER_TOKENS, STUB_TOKENS, excerpt, head_and_tail};
use crate::exchanges::{UserExchange, exchanges};
use crate::outline::{ABRIDGED_TOKENS, Outline, Rank};
use crate::plan::prose_tokens;
use crate::record_size::{NOTE_TOKENS, longest_record};
use crate::{At, Budget, Conversation, Edit, Kind, Part, Piece, Plan, Reasoning, Role, Summary, Tokens};

/// A call part is editable only above this size. Its name and punctuation are not worth an edit, but a table of numbers
/// in its arguments is.
const BULKY_CALL: Tokens = 200;

/// A draft starts as the whole conversation, minus the harness notes that newer ones replace. Shrink it until
/// [`Draft::is_over`] is false, then call [`Draft::finish`].
#[derive(Clone)]
pub struct Draft<'a> {
    pub(crate) conversation: &'a Conversation<'a>,
    pub(crate) outline: Arc<Outline<'a>>,
    pub(crate) budget: Budget,
    /// The record's list as it would be if all old steps were dropped. `record_tokens` is the size of that record.
    pub(crate) longest_list: Vec<Piece>,
    record_tokens: Tokens,
    /// Text that the strategy adds to the record.
    pub(crate) own_note: Vec<Piece>,
    pub(crate) summary: Option<&'a Summary>,
    pub(crate) shortened_replies: usize,
    steps: Vec<StepState>,
    exchanges: Vec<UserExchange<'a>>,
    edits: BTreeMap<At, (Vec<Piece>, Tokens)>,
    /// The size of the draft without the record. `dropped_tokens` is how much dropping steps has removed.
    sent_tokens: Tokens,
    dropped_tokens: Tokens,
    pub(crate) goal: Tokens,
}

#[derive(Clone)]
struct StepState {
    exchange: usize,
    /// The tokens that dropping the step would save.
    removable: Tokens,
    is_dropped: bool,
}

impl<'a> Draft<'a> {
    pub fn new(conversation: &'a Conversation<'a>, budget: Budget) -> Self {
        let mut draft = Self::whole(conversation, budget);
        draft.goal = draft.make_room();
        draft
    }

    pub(crate) fn whole(conversation: &'a Conversation<'a>, budget: Budget) -> Self {
        let outline = Arc::new(Outline::new(conversation, budget));
        let (exchanges, by_step) = exchanges(&outline);
        let (longest_list, record_tokens) = longest_record(&outline, budget);
        let mut draft = Self {
            conversation,
            outline: outline.clone(),
            budget,
            longest_list,
            record_tokens,
            own_note: Vec::new(),
            summary: None,
            shortened_replies: 0,
            steps: by_step
                .into_iter()
                .map(|exchange| StepState { exchange, removable: 0, is_dropped: false })
                .collect(),
            exchanges,
            edits: BTreeMap::new(),
            sent_tokens: 0,
            dropped_tokens: 0,
            goal: budget.target,
        };
        (0..conversation.items.len()).for_each(|item| draft.count(item));
        outline.without_old_notes.keys().for_each(|&at| draft.restore(at));
        for &step in &outline.abridged_steps {
            let own = draft.ranked(outline.steps[step].items.clone(), Rank::Own);
            own.into_iter().for_each(|(at, _)| draft.shorten_up_to(Rank::Own, at, ABRIDGED_TOKENS));
        }
        draft
    }

    /// The estimated size of the history as drafted.
    pub fn size(&self) -> Tokens {
        self.sent_tokens + self.record_tokens.min(self.dropped_tokens)
    }

    /// The size to shrink to. This is the budget's target, or more if the content that must be kept leaves little room.
    pub fn goal(&self) -> Tokens {
        self.goal
    }

    pub fn is_over(&self) -> bool {
        self.size() > self.goal
    }

    /// The indexes of all steps but the newest, oldest first. A step is a reply of the model and what answered it.
    pub fn old_steps(&self) -> Range<usize> {
        0..self.steps.len().saturating_sub(1)
    }

    /// The parts of a step that the strategy may shorten. These never include the model's own words and calls.
    pub fn parts(&self, step: usize) -> Vec<(At, &'a Part)> {
        let items = self.outline.steps.get(step).map_or(0..0, |step| step.items.clone());
        self.ranked(items, Rank::Ordinary)
    }

    /// Whether this part is a tool's output, including output that the harness sends as a user turn.
    pub fn is_output(&self, at: At) -> bool {
        self.conversation.part(at).is_some_and(|part| part.kind == Kind::Result || self.outline.is_output[at.item])
    }

    /// Keeps about `tokens` of a part, from its start and its end. Does nothing to a part that is smaller already.
    pub fn shorten(&mut self, at: At, tokens: Tokens) {
        if let Some(part) = self.conversation.part(at).filter(|_| self.tokens(at) > tokens) {
            self.keep_only(at, &head_and_tail(part, 0..part.text.len(), tokens));
        }
    }

    /// Keeps only these byte ranges of a part's original text, and marks the holes between them. Standing context, an
    /// error's cause and a test run's verdict are kept too. The part stays whole if it is the model's own or if little
    /// would be saved.
    pub fn keep_only(&mut self, at: At, kept: &[Range<usize>]) {
        self.keep_only_up_to(Rank::Current, at, &[kept, &self.outline.key_lines(at)].concat());
    }

    /// Removes a step, except for the user's words in it. If the step cannot be removed, its results are replaced with
    /// markers.
    pub fn drop_step(&mut self, step: usize) {
        let Some(goes) = self.outline.steps.get(step).map(|shape| shape.is_droppable()) else { return };
        for (at, part) in self.parts(step) {
            if !goes || self.outline.outlasts_step(at, part) {
                self.shorten(at, 0);
            }
        }
        self.update(step, |state| state.is_dropped = goes);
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
        if self.dropped_tokens <= self.record_tokens && self.summary.is_none() {
            self.old_steps().for_each(|step| self.restore_step(step));
        }
        self.restore_bridges();
        let (gaps, summary) = self.gaps();
        let mut plan = Plan { gaps, edits: Vec::new(), summary };
        for (at, part) in self.conversation.parts(0..self.conversation.items.len()) {
            let text = match self.edits.get(&at) {
                _ if plan.removes(self.conversation, at) => continue,
                _ if !self.is_sent(at, part) => Vec::new(),
                Some((text, _)) => text.clone(),
                None => continue,
            };
            plan.edits.push(Edit { item: at.item, part: at.part, text });
        }
        plan
    }

    pub(crate) fn restore_step(&mut self, step: usize) {
        self.update(step, |state| state.is_dropped = false);
    }

    /// The tokens that [`Draft::restore_step`] would add, and whether this would be the first step of its exchange to
    /// be restored.
    pub(crate) fn cost_to_restore(&self, step: usize) -> (Tokens, bool) {
        let exchange = &self.exchanges[self.steps[step].exchange];
        let is_first = exchange.kept_steps == 0;
        let bridge = exchange.bridge.filter(|&bridge| self.is_dropped(bridge));
        let tokens = match bridge {
            Some(bridge) if bridge == step && !is_first => exchange.saving,
            Some(bridge) if bridge != step && is_first => {
                self.removable(step) + self.removable(bridge) - exchange.saving
            }
            _ => self.removable(step),
        };
        (tokens + if is_first { NOTE_TOKENS } else { 0 }, is_first)
    }

    pub(crate) fn is_dropped(&self, step: usize) -> bool {
        self.steps[step].is_dropped
    }

    /// Whether a marker has replaced some of the part's text.
    pub(crate) fn is_shortened(&self, at: At) -> bool {
        self.edits.get(&at).is_some_and(|(text, _)| text.iter().any(|piece| piece.source().is_none()))
    }

    pub(crate) fn removable(&self, step: usize) -> Tokens {
        self.steps[step].removable
    }

    /// Replaces the steps that the conversation's summary covers with that summary.
    pub(crate) fn use_summary(&mut self) {
        let Some(summary) = self.conversation.summary else { return };
        let tokens = prose_tokens(&summary.text) + 2 * NOTE_TOKENS;
        for step in self.old_steps().take(self.outline.steps.partition_point(|step| step.items.end <= summary.covers)) {
            self.drop_step(step);
        }
        if self.floor() + tokens <= self.budget.limit {
            self.sent_tokens += tokens;
            self.summary = Some(summary);
        }
    }

    /// The editable parts of one rank.
    pub(crate) fn ranked(&self, items: Range<usize>, rank: Rank) -> Vec<(At, &'a Part)> {
        let parts = self.conversation.parts(items);
        parts.filter(|&(at, part)| is_editable(part) && self.outline.rank(at, part) == rank).collect()
    }

    pub(crate) fn is_sent(&self, at: At, part: &Part) -> bool {
        let is_dropped = self.outline.step_of(at.item).is_some_and(|step| self.is_dropped(step));
        !is_dropped || self.outline.outlasts_step(at, part)
    }

    pub(crate) fn tokens(&self, at: At) -> Tokens {
        match self.edits.get(&at) {
            Some((_, tokens)) => *tokens,
            None => self.conversation.part(at).map_or(0, |part| part.tokens),
        }
    }

    /// The smallest size that the draft can reach by removing only ordinary content.
    pub(crate) fn floor(&self) -> Tokens {
        let mut bare = self.clone();
        bare.goal = 0;
        bare.drop_oldest();
        bare.squeeze(Rank::Ordinary..=Rank::Ordinary, 0);
        bare.size()
    }

    /// Like [`Draft::shorten`], but content of any rank up to `yielding` may be cut, and key lines count towards
    /// `tokens`.
    pub(crate) fn shorten_up_to(&mut self, yielding: Rank, at: At, tokens: Tokens) {
        if let Some(part) = self.conversation.part(at).filter(|_| self.tokens(at) > tokens) {
            let mut kept = self.outline.key_lines(at);
            let of_lines: Tokens = kept.iter().map(|line| part.tokens_in(line.len()) + MARKER_TOKENS).sum();
            let left = tokens.checked_sub(of_lines).filter(|&left| left >= MARKER_TOKENS);
            kept.truncate(if left.is_some() { kept.len() } else { 0 });
            kept.extend(head_and_tail(part, 0..part.text.len(), left.unwrap_or(tokens)));
            self.keep_only_up_to(yielding, at, &kept);
        }
    }

    fn keep_only_up_to(&mut self, yielding: Rank, at: At, kept: &[Range<usize>]) {
        let may_yield = |part: &&Part| is_editable(part) && self.outline.rank(at, part) <= yielding;
        let Some(part) = self.conversation.part(at).filter(may_yield) else { return };
        // Favoured content was granted from spare room, so it is always kept.
        let hold = self.outline.holds.get(&at).filter(|hold| hold.rank > yielding || hold.rank == Rank::Favoured);
        let kept: Vec<Range<usize>> = kept.iter().chain(hold.iter().flat_map(|hold| &hold.bytes)).cloned().collect();
        let text = excerpt(at, part, &kept);
        self.restore(at);
        let is_worth_a_marker = Piece::tokens(&text, self.conversation) + STUB_TOKENS - MARKER_TOKENS < self.tokens(at);
        if is_worth_a_marker {
            self.edit(at, Some(text));
        }
    }

    /// Restores a part's text, except for its outdated harness notes.
    fn restore(&mut self, at: At) {
        let left = self.outline.without_old_notes.get(&at);
        self.edit(at, left.map(|left| left.iter().map(|bytes| Piece::quote(at, bytes.clone())).collect()));
    }

    /// Sets or removes a part's edit, and updates the draft's size.
    pub(crate) fn edit(&mut self, at: At, text: Option<Vec<Piece>>) {
        let Some(part) = self.conversation.part(at) else { return };
        let before = self.tokens(at);
        match text.map(|text| (Piece::tokens(&text, self.conversation), text)) {
            Some((tokens, text)) => drop(self.edits.insert(at, (text, tokens))),
            None => drop(self.edits.remove(&at)),
        }
        let after = self.tokens(at);
        match self.outline.step_of(at.item).filter(|_| !self.outline.outlasts_step(at, part)) {
            Some(step) => self.update(step, |state| state.removable = state.removable + after - before),
            None => self.sent_tokens = self.sent_tokens + after - before,
        }
    }

    /// Adds an item's tokens to the draft's size and to its step's removable tokens.
    fn count(&mut self, index: usize) {
        let item = self.conversation.items[index];
        let voided = if self.conversation.reasoning == Reasoning::BoundToPrefix { item.reasoning } else { 0 };
        let tokens = item.tokens() - voided;
        self.sent_tokens += tokens;
        let Some(step) = self.outline.step_of(index) else { return };
        let parts = self.conversation.parts(index..index + 1);
        let (staying, going): (Vec<_>, Vec<_>) = parts.partition(|&(at, part)| self.outline.outlasts_step(at, part));
        let stays = !staying.is_empty() || (item.role == Role::System && self.outline.is_fixed(index));
        self.steps[step].removable += if stays { going.iter().map(|(_, part)| part.tokens).sum() } else { tokens };
    }

    /// Changes a step and updates the draft's size, including the note and the bridge of the step's exchange.
    fn update(&mut self, step: usize, change: impl FnOnce(&mut StepState)) {
        let (sent_before, dropped_before) = self.weigh(step);
        let was_dropped = self.is_dropped(step);
        change(&mut self.steps[step]);
        let is_dropped = self.is_dropped(step);
        let exchange = &mut self.exchanges[self.steps[step].exchange];
        exchange.dropped_steps = exchange.dropped_steps + usize::from(is_dropped) - usize::from(was_dropped);
        exchange.kept_steps = exchange.kept_steps + usize::from(was_dropped) - usize::from(is_dropped);
        let (sent, dropped) = self.weigh(step);
        self.sent_tokens = self.sent_tokens + sent - sent_before;
        self.dropped_tokens = self.dropped_tokens + dropped - dropped_before;
    }

    /// The tokens that a step and its exchange add to the draft, and the tokens that dropping the step has removed.
    fn weigh(&self, step: usize) -> (Tokens, Tokens) {
        let exchange = &self.exchanges[self.steps[step].exchange];
        let note = if exchange.kept_steps > 0 && exchange.dropped_steps > 0 { NOTE_TOKENS } else { 0 };
        let bridge = self.needed_bridge(exchange).map_or(0, |bridge| self.removable(bridge) - exchange.saving);
        match self.is_dropped(step) {
            true => (note + bridge, self.removable(step)),
            false => (note + bridge + self.removable(step), 0),
        }
    }

    fn needed_bridge(&self, exchange: &UserExchange<'_>) -> Option<usize> {
        exchange.bridge.filter(|&bridge| self.is_dropped(bridge) && exchange.kept_steps > 0)
    }

    /// Restores the closing replies that kept steps need, cut to their opening lines. Only the record explains that
    /// cut, so they stay whole if there is no gap.
    fn restore_bridges(&mut self) {
        let bridged = self.exchanges.iter().filter_map(|it| Some((self.needed_bridge(it)?, it.openings.clone())));
        let (bridges, openings): (Vec<usize>, Vec<_>) = bridged.unzip();
        bridges.into_iter().for_each(|bridge| self.restore_step(bridge));
        let has_gap = self.steps.iter().any(|step| step.is_dropped);
        for opening in openings.into_iter().flatten().filter(|_| has_gap) {
            let text = self.conversation.part(opening.at).map_or("", |part| part.text.trim());
            if opening.text.len() < text.len() {
                self.edits.insert(opening.at, (vec![opening.piece()], 0));
                self.shortened_replies += 1;
            }
        }
    }
}

fn is_editable(part: &Part) -> bool {
    match part.kind {
        Kind::Opaque => false,
        Kind::Call => part.tokens > BULKY_CALL,
        _ => true,
    }
}
