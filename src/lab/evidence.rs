//! What each recorded action needed from the history. It stands in for the information that a cut loses.
//!
//! This is the measure, so it shares no code with `fold`, which is measured by it.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use memchr::memmem;
use pleat_strategies::{Kind, Role};
use regex::Regex;

use crate::compaction::View;
use crate::dialect::Message;

const SHORTEST_QUOTE: usize = 25;
/// A longer user message after the first is taken for pasted material.
const LONGEST_INSTRUCTION: usize = 4000;

static WORD: LazyLock<Option<Regex>> = LazyLock::new(|| Regex::new(r"[A-Za-z_][\w./-]{4,}\w").ok());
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
    pub fn judge(&self, sent: &View) -> (bool, bool) {
        let shown = readable(sent.all().map(|known| &known.message), is_text);
        let lacks = |texts: &[String]| texts.iter().any(|text| !contains(&shown, text));
        let is_misquoted = lacks(&self.lines);
        (is_misquoted || lacks(&self.names), is_misquoted)
    }
}

/// How many instructions the history has, and how many of them were sent word for word in a user turn.
pub(super) fn instructions(received: &View, sent: &View) -> (u64, u64) {
    let is_said = |role, kind| role == Role::User && kind == Kind::Text;
    let messages = || received.all().map(|known| &known.message);
    // A harness without tool results sends command output as the user, so only its first message is a person's.
    let has_tools = messages().any(|message| message.blocks.iter().any(|block| block.kind == Kind::Result));
    let typed = messages().flat_map(|message| message.blocks.iter().filter(|block| is_said(message.role, block.kind)));
    let is_instruction =
        |(index, text): &(usize, &str)| *index == 0 || (has_tools && text.chars().count() <= LONGEST_INSTRUCTION);
    let typed: Vec<&str> =
        typed.map(|block| block.text.trim()).enumerate().filter(is_instruction).map(|(_, text)| text).collect();
    let said = readable(sent.all().map(|known| &known.message), is_said);
    (typed.len() as u64, typed.iter().filter(|text| contains(&said, text)).count() as u64)
}

fn contains(text: &str, part: &str) -> bool {
    memmem::find(text.as_bytes(), part.as_bytes()).is_some()
}
