//! Fills the budget greedily with the passages that cover the most need per token. A term counts only until some kept
//! passage shows it, so repeats and superseded copies lose their value without special handling.
//!
//! Markers are limited in number and priced like tokens, so whole steps and long runs of lines win over fragments.

use std::collections::BinaryHeap;
use std::ops::Range;

use super::index::{Index, Origin, Passage};
use super::terms::Class;
use crate::actions::Effect;
use crate::excerpt::MARKER_TOKENS;
use crate::outline::Rank;
use crate::{At, Draft, Piece, Tokens};

/// A cut may have one marker per this many tokens, if that is more than its tuning allows.
const TOKENS_PER_MARKER: Tokens = 1000;
/// The cost to the reader of one more gap, in tokens.
const PRICE_OF_A_GAP: i64 = 60;
/// Recent text has some value even without any needed term, because it carries the thread of the work.
const WORTH_OF_A_RECENT_TOKEN: f32 = 0.0001;
/// A reply that closes a request has extra value, because it is the model's own summary of the work.
const WORTH_OF_A_CLOSING_TOKEN: f32 = 0.00003;
/// The lengths of the runs that are tried, in passages.
const RUN_LENGTHS: [usize; 6] = [1, 2, 4, 8, 16, 32];
/// The value of a token in a result that shows a topic, by who named the topic.
const WORTH_OF_A_TOPICAL_TOKEN: [(Origin, f32); 2] = [(Origin::User, 0.02), (Origin::Prose, 0.0005)];
const TOPIC_STEPS: usize = 4;

/// A run of passages that could be shown. Showing it restores its step if that was dropped.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    step: Option<usize>,
    first: usize,
    end: usize,
}

#[derive(Default)]
struct Price {
    tokens: i64,
    markers: i64,
}

/// A part that is replaced by a marker until some of its passages are chosen.
struct Shortened {
    at: At,
    passages: Range<usize>,
    /// The number of runs of its passages that are not shown.
    holes: i64,
}

pub(super) struct FoldSelection<'s, 'a> {
    draft: &'s mut Draft<'a>,
    index: &'s Index<'a>,
    /// How much each term is needed, which becomes 0 once it is shown.
    need: Vec<f32>,
    /// For each term, the number of the last rating that counted it, so that a rating counts it only once.
    counted_in: Vec<u32>,
    ratings: u32,
    /// For each passage, whether it is shown when its step is kept. The next two fields hold its size and its value
    /// apart from its terms.
    is_kept: Vec<bool>,
    tokens: Vec<Tokens>,
    own_worth: Vec<f32>,
    /// The shortened parts, in history order.
    shortened: Vec<Shortened>,
    /// The tokens and markers that are left to spend.
    left: Price,
    /// The candidates, by their value per token when last rated. The value is stored as bits, which order positive
    /// floats correctly.
    queue: BinaryHeap<(u32, Candidate)>,
}

impl<'s, 'a> FoldSelection<'s, 'a> {
    /// Starts from the smallest draft that is worth sending.
    pub fn new(draft: &'s mut Draft<'a>, index: &'s Index<'a>, need: Vec<f32>) -> Self {
        strip(draft, index.first_item);
        let size = |it: &Passage| draft.conversation.part(it.at).map_or(0, |part| part.tokens_in(it.bytes.len()));
        let mut selection = Self {
            counted_in: vec![0; need.len()],
            ratings: 0,
            need,
            is_kept: index.passages.iter().map(|passage| !draft.is_shortened(passage.at)).collect(),
            tokens: index.passages.iter().map(size).collect(),
            own_worth: Vec::new(),
            shortened: Vec::new(),
            left: Price {
                tokens: (draft.goal() - draft.goal() / 100) as i64 - draft.size() as i64,
                markers: draft.conversation.tuning.markers.max(draft.goal() / TOKENS_PER_MARKER) as i64
                    - draft.clone().finish().markers() as i64,
            },
            queue: BinaryHeap::new(),
            draft,
            index,
        };
        let worths = index.passages.iter().zip(&selection.tokens);
        selection.own_worth = worths.map(|(it, &tokens)| selection.worth_per_token(it) * tokens as f32).collect();
        let mut first = 0;
        for part in index.passages.chunk_by(|a, b| a.at == b.at) {
            let at = part[0].at;
            let passages = first..first + part.len();
            first = passages.end;
            if selection.draft.is_shortened(at) {
                selection.shortened.push(Shortened { at, passages, holes: 1 });
            } else if selection.is_sent(&part[0]) {
                part.iter().for_each(|passage| selection.show(&passage.terms));
            }
        }
        selection.show(&index.terms_in(&Piece::join(&selection.draft.longest_list, selection.draft.conversation)));
        selection
    }

    pub fn fill(mut self) {
        self.offer_step(None);
        let first_in_reach = self.draft.outline.step_of(self.index.first_item).unwrap_or(0);
        self.draft.old_steps().skip(first_in_reach).for_each(|step| self.offer_step(Some(step)));
        while let Some((then, candidate)) = self.queue.pop() {
            match self.rate(candidate) {
                Some(now) if now >= then => self.take(candidate),
                Some(now) => self.queue.push((now, candidate)),
                None => {}
            }
        }
        for part in &self.shortened {
            let kept = part.passages.clone().filter(|&number| self.is_kept[number]);
            let kept: Vec<Range<usize>> = kept.map(|number| self.index.passages[number].bytes.clone()).collect();
            self.draft.keep_only(part.at, &kept);
        }
    }

    /// Queues the candidates of a step: the step with stubs for its results, the whole step, and the runs within each
    /// result.
    fn offer_step(&mut self, step: Option<usize>) {
        if step.is_some_and(|step| self.shows_only_stale_views(step)) {
            return;
        }
        let all = self.passages_of(step);
        // A read is not offered with only a stub, because the record already names the file.
        if step.is_some_and(|step| self.draft.outline.actions_of(step).iter().any(|it| it.effect != Effect::Reads)) {
            self.offer(step, all.start..all.start);
        }
        self.offer(step, all.clone());
        for part in self.parts_in(&all) {
            let passages = self.shortened[part].passages.clone();
            self.offer(step, passages.clone());
            for length in RUN_LENGTHS.into_iter().filter(|&length| length < passages.len()) {
                for first in passages.clone().step_by(length.div_ceil(2)) {
                    self.offer(step, first..passages.end.min(first + length));
                }
            }
        }
    }

    /// Whether the step shows only outdated views of files. A cut keeps only the newest view of each file.
    fn shows_only_stale_views(&self, step: usize) -> bool {
        let outline = &self.draft.outline;
        let first = outline.actions.partition_point(|action| action.step < step);
        let are_stale = &self.index.files.is_stale[first..first + outline.actions_of(step).len()];
        !are_stale.is_empty() && are_stale.iter().all(|&is_stale| is_stale)
    }

    /// Queues the runs next to one that was just taken, which need no marker of their own.
    fn offer_neighbours(&mut self, taken: Candidate) {
        for part in self.parts_in(&(taken.first..taken.end)) {
            let passages = self.shortened[part].passages.clone();
            for length in RUN_LENGTHS.into_iter().chain([passages.len()]) {
                self.offer(taken.step, taken.first.saturating_sub(length).max(passages.start)..taken.first);
                self.offer(taken.step, taken.end..passages.end.min(taken.end + length));
            }
        }
    }

    fn offer(&mut self, step: Option<usize>, passages: Range<usize>) {
        let candidate = Candidate { step, first: passages.start, end: passages.end.max(passages.start) };
        let rate = self.rate(candidate);
        self.queue.extend(rate.map(|rate| (rate, candidate)));
    }

    /// A candidate's value per token, or `None` if it adds nothing or does not fit.
    fn rate(&mut self, candidate: Candidate) -> Option<u32> {
        let price = self.price(candidate);
        if price.tokens > self.left.tokens || price.markers > self.left.markers.max(0) {
            return None;
        }
        self.ratings += 1;
        let mut worth = 0.0;
        for number in self.newly_shown(candidate) {
            worth += self.own_worth[number];
            for &term in &self.index.passages[number].terms {
                if self.counted_in[term as usize] != self.ratings {
                    self.counted_in[term as usize] = self.ratings;
                    worth += self.need[term as usize];
                }
            }
        }
        let stands_alone = |&step: &usize| self.neighbour_steps(step).all(|it| self.draft.is_dropped(it));
        let new_gaps = self.dropped_step(candidate).filter(stands_alone).map_or(0, |_| 1);
        let marker_price = self.draft.conversation.tuning.marker_price as i64;
        let weight = price.tokens + price.markers.max(0) * marker_price + new_gaps * PRICE_OF_A_GAP;
        (worth > 0.0).then(|| (worth / weight.max(1) as f32).to_bits())
    }

    fn price(&self, candidate: Candidate) -> Price {
        let run = candidate.first..candidate.end;
        let mut price = Price::default();
        if let Some(step) = self.dropped_step(candidate) {
            let (tokens, needs_note) = self.draft.cost_to_restore(step);
            let stubs = self.parts_in(&self.passages_of(Some(step))).len();
            price = Price { tokens: tokens as i64, markers: stubs as i64 + i64::from(needs_note) };
        }
        for part in &self.shortened[self.parts_in(&run)] {
            let ends_in_hole = !self.is_kept[part.passages.end - 1];
            let after = markers(self.holes_with(part, &run), ends_in_hole && run.end < part.passages.end);
            let added = after - markers(part.holes, ends_in_hole);
            price.markers += added;
            price.tokens += added * MARKER_TOKENS as i64 + if after > 0 { MARKER_TOKENS as i64 / 2 } else { 0 };
        }
        price.tokens +=
            run.filter(|&number| !self.is_kept[number]).map(|number| self.tokens[number] as i64).sum::<i64>();
        price
    }

    fn take(&mut self, candidate: Candidate) {
        let price = self.price(candidate);
        let run = candidate.first..candidate.end;
        self.left.tokens -= price.tokens;
        self.left.markers -= price.markers;
        let index = self.index;
        self.newly_shown(candidate).into_iter().for_each(|number| self.show(&index.passages[number].terms));
        for part in self.parts_in(&run) {
            self.shortened[part].holes = self.holes_with(&self.shortened[part], &run);
        }
        self.is_kept[run].fill(true);
        if let Some(step) = self.dropped_step(candidate) {
            self.draft.restore_step(step);
            self.offer_step(Some(step));
            for neighbour in self.neighbour_steps(step).filter(|&it| self.draft.is_dropped(it)).collect::<Vec<_>>() {
                self.offer_step(Some(neighbour));
            }
        }
        self.offer_neighbours(candidate);
    }

    /// How many holes a part has once `run` is shown.
    fn holes_with(&self, part: &Shortened, run: &Range<usize>) -> i64 {
        let run = run.start.max(part.passages.start)..run.end.min(part.passages.end);
        let around = run.start.saturating_sub(1).max(part.passages.start)..part.passages.end.min(run.end + 1);
        let before = self.is_kept[around.clone()].chunk_by(|a, b| a == b).filter(|same| !same[0]).count();
        let after = around.filter(|number| !run.contains(number) && !self.is_kept[*number]).count();
        part.holes + after as i64 - before as i64
    }

    fn newly_shown(&self, candidate: Candidate) -> Vec<usize> {
        let with_step = self.dropped_step(candidate).map_or(0..0, |step| self.passages_of(Some(step)));
        let with_step = with_step.filter(|&number| self.is_kept[number] && !self.is_sent(&self.index.passages[number]));
        with_step.chain((candidate.first..candidate.end).filter(|&number| !self.is_kept[number])).collect()
    }

    fn worth_per_token(&self, passage: &Passage) -> f32 {
        let for_age = WORTH_OF_A_RECENT_TOKEN / (1 + self.index.newest_step - passage.step.unwrap_or(0)) as f32;
        if passage.source == Origin::Prose && passage.step.is_some_and(|step| self.draft.outline.is_closing(step)) {
            return for_age + WORTH_OF_A_CLOSING_TOKEN;
        }
        for (speaker, worth) in WORTH_OF_A_TOPICAL_TOKEN.into_iter().filter(|_| passage.source == Origin::Output) {
            if passage.terms.iter().any(|&term| self.is_topic(term, speaker)) {
                return worth;
            }
        }
        for_age
    }

    /// Whether the term is a topic: a name that was just mentioned or is in the user's latest message, and that few
    /// results have shown. The agent is likely to work on it next.
    fn is_topic(&self, term: u32, speaker: Origin) -> bool {
        let usage = &self.index.terms[term as usize];
        let said = usage.by(speaker);
        let is_in_request = speaker == Origin::User && said.last == self.index.step_of_request;
        let is_spoken_of = said.times > 0 && (is_in_request || said.last + TOPIC_STEPS >= self.index.newest_step);
        usage.term.class == Class::Name && is_spoken_of && usage.by(Origin::Output).times <= 2 && usage.passages <= 6
    }

    fn show(&mut self, terms: &[u32]) {
        terms.iter().for_each(|&term| self.need[term as usize] = 0.0);
    }

    fn is_sent(&self, passage: &Passage) -> bool {
        self.draft.conversation.part(passage.at).is_some_and(|part| self.draft.is_sent(passage.at, part))
    }

    fn dropped_step(&self, candidate: Candidate) -> Option<usize> {
        candidate.step.filter(|&step| self.draft.is_dropped(step))
    }

    fn neighbour_steps(&self, step: usize) -> impl Iterator<Item = usize> + use<> {
        step.checked_sub(1).into_iter().chain([step + 1])
    }

    fn passages_of(&self, step: Option<usize>) -> Range<usize> {
        let passages = &self.index.passages;
        passages.partition_point(|it| it.step < step)..passages.partition_point(|it| it.step <= step)
    }

    /// The indexes of the shortened parts that have any of these passages.
    fn parts_in(&self, passages: &Range<usize>) -> Range<usize> {
        let first = self.shortened.partition_point(|part| part.passages.end <= passages.start);
        let end = self.shortened.partition_point(|part| part.passages.start < passages.end);
        first..if passages.is_empty() { first } else { end.max(first) }
    }
}

/// Keeps the last steps whole, drops all others, and replaces with stubs the results that stay or could be restored.
fn strip(draft: &mut Draft<'_>, first_in_reach: usize) {
    let old = draft.old_steps().end;
    let tuning = draft.conversation.tuning;
    // A huge newest result leaves little room, and whole steps may take only half of it.
    let spare = (draft.goal().saturating_sub(draft.floor()) / 2).min(draft.goal() * tuning.whole_percent / 100);
    let sums = (0..old).rev().take(tuning.whole_steps as usize).scan(0, |sum, step| {
        *sum += draft.removable(step);
        Some(*sum)
    });
    let first_whole = old - sums.take_while(|&sum| sum <= spare).count();
    let end = draft.outline.steps.get(first_whole).map_or(draft.conversation.items.len(), |step| step.items.start);
    (0..first_whole).for_each(|step| draft.drop_step(step));
    for (at, part) in draft.ranked(0..end, Rank::Ordinary) {
        if at.item >= first_in_reach || draft.is_sent(at, part) {
            draft.keep_only(at, &[]);
        }
    }
}

/// The number of markers for this many holes. A hole at the end of a part shares the previous marker.
fn markers(holes: i64, ends_in_hole: bool) -> i64 {
    holes - i64::from(ends_in_hole && holes > 1)
}
