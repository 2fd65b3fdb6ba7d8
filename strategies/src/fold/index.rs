//! Splits the history into passages of a few lines, and indexes where and when each term appears.
//!
//! A term is a name, a line or a word. The `fold` strategy uses this index to estimate which terms the agent will need
//! again, and so which passages of the old history are worth keeping.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::terms::{Class, Term, each_term};
use crate::lines::without_gutter;
use crate::outline::{Files, Outline};
use crate::{At, Draft, Kind, Part, Role};

/// A passage ends at the first blank line after `MIN_PASSAGE` bytes, or else at the last line break within
/// `PASSAGE_BYTES`.
const MIN_PASSAGE: usize = 200;
const PASSAGE_BYTES: usize = 440;
const MAX_LINE: usize = 2000;
/// Only the newest part of a long history is indexed, which bounds the work of one cut. Older text can only be dropped.
/// The reach is at least twice what the cut can keep.
const REACH_BYTES_PER_TOKEN: usize = 8;
const MIN_REACH: usize = 512 << 10;
const MAX_REACH: usize = 4 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Origin {
    /// The arguments that the agent passed to a tool.
    Action,
    Prose,
    Output,
    User,
}

pub(super) struct Passage {
    pub at: At,
    pub bytes: Range<usize>,
    pub source: Origin,
    /// The passage's step, or `None` before the first step.
    pub step: Option<usize>,
    /// The size of the whole part, in bytes.
    pub part_bytes: usize,
    /// The passage's terms, as distinct indexes into [`Index::terms`].
    pub terms: Vec<u32>,
}

/// In how many steps one origin has used a term, and the last step in which it did.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Seen {
    pub times: u32,
    pub last: usize,
}

pub(super) struct TermUse<'a> {
    pub term: Term<'a>,
    /// How often each [`Origin`] has named the term.
    pub seen: [Seen; 4],
    pub first_source: Origin,
    pub passages: u32,
    pub last_passage: usize,
}

pub(super) struct Index<'a> {
    pub outline: Arc<Outline<'a>>,
    pub files: Files<'a>,
    pub passages: Vec<Passage>,
    pub terms: Vec<TermUse<'a>>,
    pub newest_step: usize,
    /// The step of the user's latest message, which is the request that the agent is working on.
    pub step_of_request: usize,
    /// The oldest item that is indexed.
    pub first_item: usize,
    ids: FxHashMap<u64, u32>,
}

impl<'a> Index<'a> {
    pub fn new(draft: &Draft<'a>) -> Self {
        let items = &draft.conversation.items;
        let sizes = items.iter().rev().scan(0, |sum, item| {
            *sum += item.parts.iter().map(|part| part.text.len()).sum::<usize>();
            Some(*sum)
        });
        let reach = (draft.goal() as usize).saturating_mul(REACH_BYTES_PER_TOKEN).clamp(MIN_REACH, MAX_REACH);
        let first_item = items.len() - sizes.take_while(|&sum| sum <= reach).count();
        let mut index = Self {
            outline: draft.outline.clone(),
            files: Files::of(&draft.outline),
            passages: Vec::new(),
            terms: Vec::new(),
            newest_step: draft.old_steps().end,
            step_of_request: draft
                .outline
                .user_words()
                .last()
                .and_then(|(at, _)| draft.outline.step_of(at.item))
                .unwrap_or(0),
            first_item,
            ids: FxHashMap::default(),
        };
        for (at, part) in draft.conversation.parts(first_item..items.len()) {
            let source = match (items[at.item].role, part.kind) {
                (Role::System, _) | (_, Kind::Call | Kind::Attachment | Kind::Opaque) => continue,
                (_, Kind::Argument) => Origin::Action,
                // In a harness without tool calls, the reply itself is the command.
                (Role::Assistant, _) if draft.outline.is_output.get(at.item + 1) == Some(&true) => Origin::Action,
                (Role::Assistant, _) => Origin::Prose,
                _ if draft.is_output(at) => Origin::Output,
                _ => Origin::User,
            };
            index.add(at, part, source, draft.outline.step_of(at.item));
        }
        index
    }

    /// The ids of the indexed terms that occur in a text.
    pub fn terms_in(&self, text: &str) -> Vec<u32> {
        let mut terms = Vec::new();
        text.lines().for_each(|line| each_term(line, |term| terms.extend(self.ids.get(&term.key()))));
        terms.sort_unstable();
        terms.dedup();
        terms
    }

    pub fn name(&self, text: &str) -> Option<&TermUse<'a>> {
        self.ids.get(&Term { text, class: Class::Name }.key()).map(|&id| &self.terms[id as usize])
    }

    fn add(&mut self, at: At, part: &'a Part, source: Origin, step: Option<usize>) {
        for bytes in passages(&part.text) {
            let number = self.passages.len();
            let mut terms = Vec::new();
            let mut found = |term: Term<'a>| {
                let id = *self.ids.entry(term.key()).or_insert_with(|| {
                    self.terms.push(TermUse {
                        term,
                        seen: Default::default(),
                        first_source: source,
                        passages: 0,
                        last_passage: usize::MAX,
                    });
                    self.terms.len() as u32 - 1
                });
                let usage = &mut self.terms[id as usize];
                if usage.last_passage != number {
                    usage.last_passage = number;
                    let seen = &mut usage.seen[source as usize];
                    let step = step.unwrap_or(0);
                    *seen = Seen { times: seen.times + u32::from(seen.times == 0 || seen.last != step), last: step };
                    usage.passages += 1;
                    terms.push(id);
                }
            };
            part.text[bytes.clone()].lines().for_each(|line| each_term(line, &mut found));
            self.passages.push(Passage { at, bytes, source, step, part_bytes: part.text.len(), terms });
        }
    }
}

impl Seen {
    /// How recently the term was seen: 1 for the newest step, falling towards 0, and 0 for never.
    pub fn recency(self, newest_step: usize) -> f32 {
        if self.times == 0 { 0.0 } else { 1.0 / (1.0 + (newest_step - self.last) as f32 / 20.0) }
    }
}

impl TermUse<'_> {
    pub fn by(&self, source: Origin) -> Seen {
        self.seen[source as usize]
    }

    /// Whether the agent may need this exact text. A plain word only hints at what a passage is about.
    pub fn is_needed_itself(&self) -> bool {
        self.term.class != Class::Word
    }
}

/// Splits a text into runs of whole lines. Only a very long line, such as minified JSON, is split, after a comma or a
/// space.
fn passages(text: &str) -> impl Iterator<Item = Range<usize>> {
    let mut start = 0;
    let mut is_in_long_line = false;
    std::iter::from_fn(move || {
        let reach = if is_in_long_line { 2 * PASSAGE_BYTES } else { MAX_LINE };
        let reach = &text[start..text.floor_char_boundary(start + reach)];
        let mut length = 0;
        for line in reach.split_inclusive('\n') {
            if length > 0 && length + line.len() > PASSAGE_BYTES {
                break;
            }
            length += line.len();
            if length >= MIN_PASSAGE && without_gutter(line).is_empty() {
                break;
            }
        }
        is_in_long_line = start + length < text.len() && !reach[..length].ends_with('\n');
        if is_in_long_line {
            let head = &reach[..reach.floor_char_boundary(PASSAGE_BYTES)];
            length = head.rfind([',', ' ']).filter(|&at| at > PASSAGE_BYTES / 2).map_or(head.len(), |at| at + 1);
        }
        start += length;
        (length > 0).then(|| start - length..start)
    })
}
