//! Fills the budget, greedily, with whatever covers the most need per token. A term counts only until something
//! that is kept shows it, so repeats and superseded copies lose their worth by themselves.

use std::collections::BinaryHeap;
use std::ops::Range;

use super::index::{Index, Passage, Source};
use super::terms::Class;
use crate::note::{NOTE_TOKENS, trace};
use crate::outline::Rank;
use crate::{At, Draft, Kind, Piece, Tokens};

const WHOLE_STEPS: usize = 3;
/// The shares of the budget for the last whole steps, and for the traces of the latest steps before them.
const WHOLE_PERCENT: Tokens = 15;
const TRACE_PERCENT: Tokens = 4;
/// The marker that a passage in the middle of a hole adds.
const HOLE_TOKENS: Tokens = 8;
/// Recent text is worth something even without a term in it: the thread of the work is there.
const WORTH_OF_A_RECENT_TOKEN: f32 = 0.0002;
/// "Yes, do the second" means nothing without the reply that it answers.
const WORTH_OF_AN_ANSWERED_TOKEN: f32 = 0.0005;
/// By who has named what the passage holds.
const WORTH_OF_A_TOPICAL_TOKEN: [(Source, f32); 2] = [(Source::User, 0.02), (Source::Prose, 0.0005)];
const TOPIC_STEPS: usize = 4;
/// A reply this short is kept whole. A marker would save little, and teach the model to write markers.
const SHORT_REPLY: Tokens = 45;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Candidate {
    Trace(usize),
    Passage(usize),
}

pub(super) struct Selection<'s, 'a> {
    draft: &'s mut Draft<'a>,
    index: &'s Index<'a>,
    /// By term; 0 once it is shown.
    need: Vec<f32>,
    /// By passage: whether it is shown as long as its step is.
    is_kept: Vec<bool>,
    steps: Vec<Step>,
    latest_instruction: Option<usize>,
    /// By worth per token, as it was when last looked at. Positive floats are ordered as their bits are.
    queue: BinaryHeap<(u32, Candidate)>,
}

#[derive(Default)]
struct Step {
    passages: Range<usize>,
    /// The terms that restoring the step shows, and those that its trace shows.
    terms: Vec<u32>,
    trace_terms: Vec<u32>,
    trace_tokens: Tokens,
    is_traced: bool,
}

impl<'s, 'a> Selection<'s, 'a> {
    /// Starts from the least that is worth sending.
    pub fn new(draft: &'s mut Draft<'a>, index: &'s Index<'a>, need: Vec<f32>) -> Self {
        let steps = draft.old_steps().map(|step| {
            let line = trace(draft.conversation, draft.outline.steps[step].items.clone());
            let bound = |step: usize| index.passages.partition_point(|passage| passage.step < Some(step));
            let trace_terms = index.terms_in(&Piece::join(&line, draft.conversation));
            Step {
                passages: bound(step)..bound(step + 1),
                trace_terms,
                trace_tokens: Piece::tokens(&line, draft.conversation),
                ..Step::default()
            }
        });
        let (steps, is_kept) = (steps.collect(), vec![false; index.passages.len()]);
        let latest_instruction = draft.outline.speech.iter().rposition(|&rank| rank == Rank::Essential);
        let mut selection = Self { latest_instruction, draft, index, need, is_kept, steps, queue: BinaryHeap::new() };
        selection.strip();
        selection.trace_latest();
        selection
    }

    fn strip(&mut self) {
        let (draft, old) = (&mut *self.draft, self.steps.len());
        // Beside a huge newest result little is free, and whole steps may not take all of that.
        let spare = (draft.goal().saturating_sub(draft.floor()) / 2).min(draft.goal() * WHOLE_PERCENT / 100);
        let sums = (0..old).rev().take(WHOLE_STEPS).scan(0, |sum, step| {
            *sum += draft.removable(step);
            Some(*sum)
        });
        let first_whole = old - sums.take_while(|&sum| sum <= spare).count();
        let end = draft.outline.steps.get(first_whole).map_or(draft.conversation.items.len(), |step| step.items.start);
        (0..first_whole).for_each(|step| draft.drop_step(step));
        let yielding: Vec<At> = draft.ranked(0..end, Rank::Ordinary).into_iter().map(|(at, _)| at).collect();
        yielding.iter().for_each(|&at| draft.keep_only(at, &[]));

        let index = self.index;
        for (number, passage) in index.passages.iter().enumerate() {
            if yielding.binary_search(&passage.at).is_err() || !self.draft.is_edited(passage.at) {
                self.is_kept[number] = true;
            } else if self.is_heading(passage) {
                self.keep(number);
            }
            match self.closed_step(passage) {
                _ if !self.is_kept[number] => {}
                Some(step) => self.steps[step].terms.extend(&passage.terms),
                None => self.show(&passage.terms),
            }
        }
    }

    fn trace_latest(&mut self) {
        let mut allowance = self.draft.goal() * TRACE_PERCENT / 100;
        for step in (0..self.steps.len()).rev() {
            let tokens = self.steps[step].trace_tokens;
            if tokens > allowance.min(self.room()) {
                return;
            } else if self.draft.is_dropped(step) {
                allowance -= tokens;
                self.take(Candidate::Trace(step));
            }
        }
    }

    pub fn fill(mut self) {
        (0..self.steps.len()).for_each(|step| self.offer(Candidate::Trace(step)));
        (0..self.index.passages.len()).for_each(|number| self.offer(Candidate::Passage(number)));
        while let Some((then, candidate)) = self.queue.pop() {
            match self.rate(candidate) {
                Some(now) if now >= then => self.take(candidate),
                Some(now) => self.queue.push((now, candidate)),
                None => {}
            }
        }
    }

    fn offer(&mut self, candidate: Candidate) {
        self.queue.extend(self.rate(candidate).map(|rate| (rate, candidate)));
    }

    /// `None` for what is shown already, or does not fit.
    fn rate(&self, candidate: Candidate) -> Option<u32> {
        let need = |terms: &[u32]| terms.iter().map(|&term| self.need[term as usize]).sum::<f32>();
        let (worth, tokens) = match candidate {
            Candidate::Trace(step) if self.steps[step].is_traced || !self.draft.is_dropped(step) => return None,
            Candidate::Trace(step) => (need(&self.steps[step].trace_terms), self.steps[step].trace_tokens),
            Candidate::Passage(number) => {
                let passage = &self.index.passages[number];
                let own = self.draft.conversation.part(passage.at)?.tokens_in(passage.bytes.len());
                let worth = need(&passage.terms) + self.worth_per_token(passage) * own as f32;
                let is_alone = !self.neighbours(number).any(|neighbour| self.is_kept[neighbour]);
                let own = (!self.is_kept[number]).then_some((worth, own + if is_alone { HOLE_TOKENS } else { 0 }));
                match self.closed_step(passage) {
                    None => own?,
                    Some(step) => {
                        let (worth, tokens) = own.unwrap_or_default();
                        (worth + need(&self.steps[step].terms), tokens + self.draft.removable(step) + NOTE_TOKENS / 2)
                    }
                }
            }
        };
        (tokens + NOTE_TOKENS / 2 <= self.room() && worth > 0.0).then(|| (worth / tokens.max(1) as f32).to_bits())
    }

    fn worth_per_token(&self, passage: &Passage) -> f32 {
        if passage.source == Source::Prose && Some(passage.at.item + 1) == self.latest_instruction {
            return WORTH_OF_AN_ANSWERED_TOKEN;
        }
        for (speaker, worth) in WORTH_OF_A_TOPICAL_TOKEN.into_iter().filter(|_| passage.source == Source::Output) {
            if passage.terms.iter().any(|&term| self.is_topic(term, speaker)) {
                return worth;
            }
        }
        WORTH_OF_A_RECENT_TOKEN / (1 + self.index.newest_step - passage.step.unwrap_or(0)) as f32
    }

    /// A name that was just spoken of, and that few results have shown: the agent is about to work on that place.
    fn is_topic(&self, term: u32, speaker: Source) -> bool {
        let usage = &self.index.terms[term as usize];
        let said = usage.by(speaker);
        let is_spoken_of = said.times > 0 && said.last + TOPIC_STEPS >= self.index.newest_step;
        usage.term.class == Class::Name && is_spoken_of && usage.by(Source::Output).times <= 2 && usage.passages <= 6
    }

    fn take(&mut self, candidate: Candidate) {
        match candidate {
            Candidate::Trace(step) => {
                self.draft.trace(step);
                self.steps[step].is_traced = true;
                self.show(&self.steps[step].trace_terms.clone());
            }
            Candidate::Passage(number) => {
                let passage = &self.index.passages[number];
                let mut cheaper: Vec<usize> = self.neighbours(number).collect();
                if let Some(step) = self.closed_step(passage) {
                    self.draft.restore_step(step);
                    self.show(&self.steps[step].terms.clone());
                    cheaper = self.steps[step].passages.clone().collect();
                }
                self.keep(number);
                self.show(&passage.terms);
                cheaper.into_iter().for_each(|number| self.offer(Candidate::Passage(number)));
            }
        }
    }

    fn keep(&mut self, number: usize) {
        let (passages, at) = (&self.index.passages, self.index.passages[number].at);
        if !std::mem::replace(&mut self.is_kept[number], true) {
            let part = passages.partition_point(|it| it.at < at)..passages.partition_point(|it| it.at <= at);
            let kept: Vec<Range<usize>> =
                part.filter(|&it| self.is_kept[it]).map(|it| passages[it].bytes.clone()).collect();
            self.draft.keep_only(at, &kept);
        }
    }

    fn show(&mut self, terms: &[u32]) {
        terms.iter().for_each(|&term| self.need[term as usize] = 0.0);
    }

    fn neighbours(&self, number: usize) -> impl Iterator<Item = usize> + use<'s, 'a> {
        let (passages, at) = (&self.index.passages, self.index.passages[number].at);
        [number.wrapping_sub(1), number + 1]
            .into_iter()
            .filter(move |&it| passages.get(it).is_some_and(|it| it.at == at))
    }

    /// The dropped step that has to come back for this passage to be shown.
    fn closed_step(&self, passage: &Passage) -> Option<usize> {
        passage.step.filter(|_| {
            self.draft.conversation.part(passage.at).is_some_and(|part| !self.draft.is_sent(passage.at, part))
        })
    }

    /// A kept result has to stand under a call that says what it was: the path, the command, or a short remark.
    fn is_heading(&self, passage: &Passage) -> bool {
        self.draft.conversation.part(passage.at).is_some_and(|part| match (passage.source, part.kind) {
            (Source::Action, Kind::Text) => passage.bytes.end == part.text.len(),
            (Source::Action, _) => passage.bytes.len() == part.text.len() && !part.text.contains('\n'),
            (source, _) => source == Source::Prose && part.tokens <= SHORT_REPLY,
        })
    }

    fn room(&self) -> Tokens {
        self.draft.goal().saturating_sub(self.draft.size())
    }
}
