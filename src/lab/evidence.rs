//! Finds the names and lines that each recorded reply took from the history, and checks whether a cut prompt still
//! shows them. This approximates the information that a cut loses.
//!
//! It shares no code with `fold`, because it is the measure that `fold` is scored by.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::LazyLock;

use aho_corasick::{AhoCorasick, AhoCorasickKind};
use pleat_strategies::{At, Conventions, Conversation, Kind, Role, user_words};
use regex::Regex;
use serde::Serialize;

use super::steps::TranscriptStep;
use pleat_wire::Message;
use pleat_wire::prompt::{Prompt, StablePrefix};

const MIN_QUOTE: usize = 25;
/// A user message longer than this counts as pasted material and not as an instruction, unless it is the first.
const MAX_INSTRUCTION: usize = 4000;

pub(super) static WORD: LazyLock<Option<Regex>> = LazyLock::new(|| Regex::new(r"[A-Za-z_][\w./-]{4,}\w").ok());
static NAME: LazyLock<Option<Regex>> = LazyLock::new(|| Regex::new(r"[_./\d]|[a-z][A-Z]").ok());

/// Every text that the replies of one conversation used, and everything that the user said. A history is searched for
/// all of them at once, so that a replay reads each message only once between two cuts.
pub(super) struct UsedText {
    texts: Vec<String>,
    searcher: AhoCorasick,
    /// The texts that each step's reply needed from the history.
    needs: Vec<Needs>,
    instructions: Vec<Instruction>,
}

/// An index into [`UsedText::texts`].
type TextId = usize;

/// The names and lines that one reply used and that its history contained.
struct Needs {
    names: Vec<TextId>,
    lines: Vec<TextId>,
}

/// The names and lines that a reply needed but that the cut prompt did not show.
#[derive(Default, Serialize)]
pub struct Missing {
    pub names: Vec<String>,
    pub lines: Vec<String>,
}

/// Something that the user said.
struct Instruction {
    /// The length of the history, in items, once it includes this instruction.
    items: usize,
    text: TextId,
    is_in_result: bool,
}

/// Tracks which of the texts a prompt shows, from one prompt to the next.
#[derive(Default)]
pub(super) struct VisibleText {
    places: Vec<Occurrences>,
    /// The number of entries read so far, and the prefix that identifies them.
    read: (usize, Option<StablePrefix>),
}

#[derive(Clone, Copy, Default)]
struct Occurrences {
    anywhere: bool,
    in_user_turn: bool,
    in_result: bool,
}

/// Interns texts, so that each has one id.
#[derive(Default)]
struct Texts(HashMap<String, TextId>);

pub(super) fn readable<'a>(messages: impl Iterator<Item = &'a Message>, wanted: impl Fn(Role, Kind) -> bool) -> String {
    let texts = messages.flat_map(|message| message.blocks.iter().map(move |block| (message.role, block)));
    texts.filter(|(role, block)| wanted(*role, block.kind)).flat_map(|(_, block)| [&*block.text, "\n"]).collect()
}

pub(super) fn is_text(_: Role, kind: Kind) -> bool {
    matches!(kind, Kind::Text | Kind::Argument | Kind::Result)
}

impl UsedText {
    pub fn new(whole: &Prompt, steps: &[TranscriptStep], conventions: &Conventions) -> anyhow::Result<Self> {
        let mut texts = Texts::default();
        let mut needs: Vec<Needs> = steps.iter().map(|step| Needs::of_reply(whole, step, &mut texts)).collect();
        let mut conversation = whole.conversation();
        conversation.conventions = conventions;
        let instructions = Instruction::all_in(&conversation, &mut texts);
        let texts = texts.in_order();
        // An NFA is used because a DFA would take a kilobyte for each byte of a long instruction.
        let searcher = AhoCorasick::builder().kind(Some(AhoCorasickKind::ContiguousNFA)).build(&texts)?;
        let evidence = Self { texts, searcher, needs: Vec::new(), instructions };
        let mut held = VisibleText::default();
        for (step, needs) in steps.iter().zip(&mut needs) {
            held.follow(&evidence, whole, step.reply.start);
            needs.names.retain(|&text| held.places[text].anywhere);
            needs.lines.retain(|&text| held.places[text].anywhere);
        }
        Ok(Self { needs, ..evidence })
    }

    pub fn missing(&self, step: usize, shown: &VisibleText) -> Missing {
        let unseen = |needed: &[TextId]| {
            needed.iter().filter(|&&text| !shown.places[text].anywhere).map(|&text| self.texts[text].clone()).collect()
        };
        Missing { names: unseen(&self.needs[step].names), lines: unseen(&self.needs[step].lines) }
    }

    /// The number of instructions in a history of `items` items.
    pub fn instructions(&self, items: usize) -> usize {
        self.instructions.partition_point(|instruction| instruction.items <= items)
    }

    /// The number of those instructions that are not shown word for word and in the same role.
    pub fn lost_instructions(&self, items: usize, shown: &VisibleText) -> usize {
        let is_lost = |instruction: &&Instruction| {
            let places = shown.places[instruction.text];
            !if instruction.is_in_result { places.in_result } else { places.in_user_turn }
        };
        self.instructions[..self.instructions(items)].iter().filter(is_lost).count()
    }
}

impl Needs {
    /// Collects everything that a step's reply may have taken from the history.
    fn of_reply(whole: &Prompt, step: &TranscriptStep, texts: &mut Texts) -> Self {
        let reply = || whole.entries()[step.reply.clone()].iter().map(|entry| whole.message(entry));
        let of = |wanted: Kind| readable(reply(), |_, kind| kind == wanted);
        let action =
            Some(of(Kind::Argument)).filter(|arguments| !arguments.is_empty()).unwrap_or_else(|| of(Kind::Text));
        let words = WORD.iter().flat_map(|word| word.find_iter(&action)).map(|word| word.as_str());
        let names = words.filter(|word| NAME.as_ref().is_some_and(|name| name.is_match(word)));
        let lines = action.lines().map(str::trim).filter(|line| line.chars().count() >= MIN_QUOTE);
        let mut ids = |distinct: BTreeSet<&str>| distinct.into_iter().map(|text| texts.id(text)).collect();
        Self { names: ids(names.collect()), lines: ids(lines.collect()) }
    }
}

impl Missing {
    pub fn is_empty(&self) -> bool {
        self.names.is_empty() && self.lines.is_empty()
    }
}

impl Instruction {
    fn all_in(conversation: &Conversation<'_>, texts: &mut Texts) -> Vec<Self> {
        let has_results = conversation.parts(0..conversation.items.len()).any(|(_, part)| part.kind == Kind::Result);
        let instruction = |(number, (at, bytes)): (usize, (At, Range<usize>))| {
            let part = conversation.part(at).filter(|part| is_text(Role::User, part.kind))?;
            let text = Some(part.text.get(bytes)?.trim()).filter(|text| !text.is_empty())?;
            // In a conversation without tool results, later user turns often come from another agent or a command.
            let counts = number == 0 || (has_results && text.chars().count() <= MAX_INSTRUCTION);
            counts.then(|| Self { items: at.item + 1, text: texts.id(text), is_in_result: part.kind == Kind::Result })
        };
        user_words(conversation).into_iter().enumerate().filter_map(instruction).collect()
    }
}

impl VisibleText {
    /// Searches the first `entries` entries of `prompt`, skipping those that it has already searched.
    pub fn follow(&mut self, evidence: &UsedText, prompt: &Prompt, entries: usize) {
        if self.read.0 > entries || self.read.1.is_none_or(|prefix| prompt.end_of(prefix).is_none()) {
            *self = Self { places: vec![Occurrences::default(); evidence.texts.len()], read: (0, None) };
            prompt.preamble.iter().for_each(|decoded| self.read_message(evidence, &decoded.message));
        }
        for entry in &prompt.entries()[self.read.0..entries] {
            self.read_message(evidence, prompt.message(entry));
        }
        self.read = (entries, prompt.prefix(entries));
    }

    fn read_message(&mut self, evidence: &UsedText, message: &Message) {
        for block in message.blocks.iter().filter(|block| is_text(message.role, block.kind)) {
            for found in evidence.searcher.find_overlapping_iter(&*block.text) {
                let places = &mut self.places[found.pattern().as_usize()];
                places.anywhere = true;
                places.in_user_turn |= message.role == Role::User && block.kind == Kind::Text;
                places.in_result |= block.kind == Kind::Result;
            }
        }
    }
}

impl Texts {
    fn id(&mut self, text: &str) -> TextId {
        let next = self.0.len();
        *self.0.entry(text.to_owned()).or_insert(next)
    }

    fn in_order(self) -> Vec<String> {
        let mut texts: Vec<_> = self.0.into_iter().collect();
        texts.sort_unstable_by_key(|(_, id)| *id);
        texts.into_iter().map(|(text, _)| text).collect()
    }
}
