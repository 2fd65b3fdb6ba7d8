//! What each recorded action needed from the history. It stands in for the information that a cut loses.
//!
//! This is the measure, so it shares no code with `fold`, which is measured by it.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::LazyLock;

use memchr::memmem;
use pleat_strategies::{At, Conversation, Kind, Role, user_words};
use regex::Regex;

use crate::prompt::Prompt;
use crate::wire::Message;

const SHORTEST_QUOTE: usize = 25;
/// A longer user message after the first is taken for pasted material.
const LONGEST_INSTRUCTION: usize = 4000;

pub(super) static WORD: LazyLock<Option<Regex>> = LazyLock::new(|| Regex::new(r"[A-Za-z_][\w./-]{4,}\w").ok());
static NAME: LazyLock<Option<Regex>> = LazyLock::new(|| Regex::new(r"[_./\d]|[a-z][A-Z]").ok());

/// What one reply used that the history held.
pub(super) struct Evidence {
    names: Vec<String>,
    lines: Vec<String>,
}

pub(super) fn readable<'a>(messages: impl Iterator<Item = &'a Message>, wanted: impl Fn(Role, Kind) -> bool) -> String {
    let texts = messages.flat_map(|message| message.blocks.iter().map(move |block| (message.role, block)));
    texts.filter(|(role, block)| wanted(*role, block.kind)).flat_map(|(_, block)| [&*block.text, "\n"]).collect()
}

pub(super) fn is_text(_: Role, kind: Kind) -> bool {
    matches!(kind, Kind::Text | Kind::Argument | Kind::Result)
}

impl Evidence {
    pub fn new(reply: &[&Message], held: &str) -> Self {
        let of = |wanted: Kind| readable(reply.iter().copied(), |_, kind| kind == wanted);
        let action =
            Some(of(Kind::Argument)).filter(|arguments| !arguments.is_empty()).unwrap_or_else(|| of(Kind::Text));
        let words = WORD.iter().flat_map(|word| word.find_iter(&action)).map(|word| word.as_str());
        let names = words.filter(|word| NAME.as_ref().is_some_and(|name| name.is_match(word)));
        let lines = action.lines().map(str::trim).filter(|line| line.chars().count() >= SHORTEST_QUOTE);
        let those_held =
            |texts: BTreeSet<&str>| texts.into_iter().filter(|text| contains(held, text)).map(str::to_owned).collect();
        Self { names: those_held(names.collect()), lines: those_held(lines.collect()) }
    }

    /// Whether anything was missing from what the model was shown, and whether a quoted line was.
    pub fn judge(&self, sent: &Prompt) -> (bool, bool) {
        let shown = readable(sent.all().map(|known| &known.message), is_text);
        let lacks = |texts: &[String]| texts.iter().any(|text| !contains(&shown, text));
        let is_misquoted = lacks(&self.lines);
        (is_misquoted || lacks(&self.names), is_misquoted)
    }
}

/// Something that the user said.
pub(super) struct Instruction {
    /// How many items the history has once it holds this.
    items: usize,
    text: String,
    is_in_result: bool,
}

impl Instruction {
    pub fn all_in(conversation: &Conversation<'_>) -> Vec<Self> {
        let has_results = conversation.parts(0..conversation.items.len()).any(|(_, part)| part.kind == Kind::Result);
        let instruction = |(number, (at, bytes)): (usize, (At, Range<usize>))| {
            let part = conversation.part(at).filter(|part| is_text(Role::User, part.kind))?;
            let text = part.text.get(bytes)?.trim();
            // Without tool results, the user's later turns are often another agent's or a command's.
            let counts = number == 0 || (has_results && text.chars().count() <= LONGEST_INSTRUCTION);
            counts.then(|| Self { items: at.item + 1, text: text.to_owned(), is_in_result: part.kind == Kind::Result })
        };
        user_words(conversation).into_iter().enumerate().filter_map(instruction).collect()
    }

    /// How many of them `received` holds, and how many of those were sent word for word and in the same kind of place.
    pub fn count(all: &[Self], received: &Prompt, sent: &Prompt) -> (u64, u64) {
        let held = &all[..all.partition_point(|instruction| instruction.items <= received.items().len())];
        if std::ptr::eq(received, sent) {
            return (held.len() as u64, held.len() as u64);
        }
        let messages = || sent.all().map(|known| &known.message);
        let turns = readable(messages(), |role, kind| role == Role::User && kind == Kind::Text);
        let results = readable(messages(), |_, kind| kind == Kind::Result);
        let is_kept = |it: &&Self| contains(if it.is_in_result { &results } else { &turns }, &it.text);
        (held.len() as u64, held.iter().filter(is_kept).count() as u64)
    }
}

pub(super) fn contains(text: &str, part: &str) -> bool {
    memmem::find(text.as_bytes(), part.as_bytes()).is_some()
}
