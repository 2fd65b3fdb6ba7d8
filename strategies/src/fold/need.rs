//! Estimates how likely the agent is to need each term again, from simple features of the history, called signs.

use super::index::{Index, Origin, Passage, Seen, TermUse};
use super::places::{Place, places};
use super::terms::Class;
use super::weights::WEIGHTS;

/// The context from which a term's signs are computed.
pub(super) struct Signs<'a> {
    pub usage: &'a TermUse<'a>,
    /// The last passage that contained the term.
    passage: &'a Passage,
    place: Place,
    /// The last place where the term appeared as part of a file.
    in_file: Option<Place>,
    newest_step: usize,
}

/// The harm of losing a name, and of losing a line. A name can often be guessed, but an edit that misquotes a line
/// fails.
const HARM: [f32; 2] = [1.0, 2.5];

type Sign = (&'static str, fn(&Signs<'_>) -> f32);

/// The signs. A term's need is the exponential of their weighted sum, and `scripts/fit_fold.py` fits the weights.
pub(super) const SIGNS: &[Sign] = &[
    ("constant", |_| 1.0),
    // These say who used the term, how often and how recently.
    ("times in calls", |it| log(it.usage.by(Origin::Action).times)),
    ("lately in a call", |it| it.lately(it.usage.by(Origin::Action))),
    ("times in results", |it| log(it.usage.by(Origin::Output).times)),
    ("lately in a result", |it| it.lately(it.usage.by(Origin::Output))),
    ("lately in prose", |it| it.lately(it.usage.by(Origin::Prose))),
    ("said by the user", |it| flag(it.usage.by(Origin::User).times > 0)),
    ("in any call", |it| flag(it.usage.by(Origin::Action).times > 0)),
    ("first in a call", |it| flag(it.usage.first_source == Origin::Action)),
    ("passages", |it| log(it.usage.passages)),
    // These describe where it last appeared.
    ("age", |it| log((it.newest_step - it.passage.step.unwrap_or(0)) as u32)),
    ("size of the part", |it| log(it.passage.part_bytes as u32 / 100)),
    ("last in a call", |it| flag(it.passage.source == Origin::Action)),
    ("last in prose", |it| flag(it.passage.source == Origin::Prose)),
    ("beside an error", |it| flag(it.place.has_error)),
    ("relevance of the passage", |it| it.place.relevance[0]),
    ("relevance around it", |it| it.place.relevance[1]),
    ("relevance of the part", |it| it.place.relevance[2]),
    ("replaced by an edit", |it| flag(it.place.is_replaced)),
    ("written by an edit", |it| flag(it.place.is_written)),
    ("in the open request", |it| flag(it.place.is_in_open_request)),
    ("in a command's output", |it| flag(it.place.is_from_command)),
    // These describe the file that it came from.
    ("in a file", |it| flag(it.file().is_some())),
    ("file touched lately", |it| it.file().map_or(0.0, |place| place.file.touched)),
    ("file edited lately", |it| it.file().map_or(0.0, |place| place.file.edited)),
    ("file spoken of lately", |it| it.file().map_or(0.0, |place| place.file.spoken_of)),
    ("file named lately", |it| it.file().map_or(0.0, |place| place.file.named)),
    ("reads of the file", |it| it.file().map_or(0.0, |place| log(place.file.reads))),
    ("edits of the file", |it| it.file().map_or(0.0, |place| log(place.file.writes))),
    ("read and not yet edited", |it| it.file().map_or(0.0, |place| place.file.touched * flag(place.file.awaits_edit))),
    ("size of the view", |it| it.file().map_or(0.0, |place| log(place.part_bytes as u32 / 100))),
    ("top of the view", |it| it.file().map_or(0.0, |place| flag(place.is_at_top))),
    ("lines that calls have quoted nearby", |it| it.place.quoted_nearby),
    // These describe its spelling.
    ("length", |it| log(it.usage.term.text.len() as u32)),
    ("digits", |it| it.share(|byte| byte.is_ascii_digit())),
    ("spaces", |it| it.share(|byte| byte == b' ')),
    ("a slash", |it| flag(it.usage.term.text.contains('/'))),
    ("a file's name", |it| flag(it.usage.term.is_file())),
    ("opens a block", |it| flag(it.usage.term.text.ends_with(['{', ':', '(']))),
];

const _: () = assert!(SIGNS.len() == WEIGHTS.len(), "each sign needs its weights");

/// The expected harm of losing each term.
pub(super) fn needs(index: &Index<'_>) -> Vec<f32> {
    let need = |signs: Signs<'_>| {
        let column = usize::from(signs.usage.term.class == Class::Line);
        let sum = || signs.values().zip(WEIGHTS).map(|(value, weights)| value * weights[column]).sum::<f32>();
        if signs.usage.is_needed_itself() { sum().exp().min(1.0) * HARM[column] } else { 0.0 }
    };
    all_signs(index).map(need).collect()
}

pub(super) fn all_signs<'a>(index: &'a Index<'a>) -> impl Iterator<Item = Signs<'a>> {
    let places = places(index);
    let mut in_file = vec![None; index.terms.len()];
    for (number, passage) in index.passages.iter().enumerate().filter(|(number, _)| places[*number].is_of_file) {
        passage.terms.iter().for_each(|&term| in_file[term as usize] = Some(number));
    }
    index.terms.iter().zip(in_file).map(move |(usage, in_file)| Signs {
        usage,
        passage: &index.passages[usage.last_passage],
        place: places[usage.last_passage],
        in_file: in_file.map(|number| places[number]),
        newest_step: index.newest_step,
    })
}

impl Signs<'_> {
    pub fn values(&self) -> impl Iterator<Item = f32> {
        SIGNS.iter().map(|(_, sign)| sign(self))
    }

    fn file(&self) -> Option<&Place> {
        self.in_file.as_ref()
    }

    fn lately(&self, seen: Seen) -> f32 {
        seen.recency(self.newest_step)
    }

    fn share(&self, is_counted: fn(u8) -> bool) -> f32 {
        let text = self.usage.term.text;
        text.bytes().filter(|&byte| is_counted(byte)).count() as f32 / text.len() as f32
    }
}

fn log(count: u32) -> f32 {
    (count as f32).ln_1p()
}

fn flag(holds: bool) -> f32 {
    u8::from(holds).into()
}
