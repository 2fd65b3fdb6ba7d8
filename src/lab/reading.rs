//! How a fresh cut reads to the model: whether its own past is true, and whether it can tell what it has done.
//!
//! Like the evidence, it shares no code with the strategies.

use std::collections::HashSet;
use std::ops::Add;
use std::sync::LazyLock;

use pleat_strategies::{Kind, Role};
use regex::Regex;

use super::evidence::{WORD, contains, is_text, readable};
use crate::prompt::Prompt;
use crate::wire::json::Json;
use crate::wire::{Detail, Message};

const RECENT_CHANGES: usize = 20;
const LONGEST_ANSWERED: usize = 4000;

static WRITING_TOOL: LazyLock<Option<Regex>> =
    LazyLock::new(|| Regex::new(r"(?i)^(edit|write)$|^(update|modify|cancel|exchange)_").ok());
static WRITING_COMMAND: LazyLock<Option<Regex>> = LazyLock::new(|| {
    let programs = "git (?:commit|push|stash|checkout|reset|rebase|merge)|rm|mv|sed -i|pip install";
    Regex::new(&format!(r"\A(?:cd \S+ && )?(?<start>(?:{programs})\b.{{0,12}})")).ok()
});

/// `docs/lab.md` explains each.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Reading {
    pub forged: Faults,
    pub voiced: Faults,
    pub untraced: Faults,
    pub unanswered: Faults,
}

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Faults {
    found: u64,
    checked: u64,
}

impl Reading {
    pub fn of(received: &Prompt, sent: &Prompt) -> Self {
        let held = messages(received);
        let shown = messages(sent);
        let prose = |messages: &[&Message]| {
            readable(messages.iter().copied(), |role, kind| role == Role::Assistant && kind == Kind::Text)
        };
        let spoken = prose(&held);
        let all_shown = readable(shown.iter().copied(), is_text);
        let made: HashSet<(&str, &str)> = calls(&held).collect();
        let changes: Vec<String> = calls(&held).filter_map(sign_of_change).collect();
        let replies = shown.chunk_by(|a, b| a.role == b.role).filter(|run| run[0].role == Role::Assistant);
        // Without tool results, each reply is answered by a command's output.
        let has_results = held.iter().flat_map(|message| &message.blocks).any(|block| block.kind == Kind::Result);
        let is_answered = |pair: &&[&Message]| {
            let is_only_words = pair[1].blocks.iter().all(|block| block.call.is_none());
            has_results && (pair[0].role, pair[1].role) == (Role::Assistant, Role::User) && is_only_words
        };
        let answered = held.windows(2).rfind(is_answered).map(|pair| prose(&pair[..1]));
        let answered = answered.filter(|reply| reply.chars().count() <= LONGEST_ANSWERED);
        Self {
            forged: calls(&shown).map(|call| !made.contains(&call)).collect(),
            voiced: replies.map(|reply| prose(reply).lines().any(|line| !contains(&spoken, line))).collect(),
            untraced: changes.iter().rev().take(RECENT_CHANGES).map(|sign| !contains(&all_shown, sign)).collect(),
            unanswered: answered.iter().map(|reply| !contains(&all_shown, reply.trim())).collect(),
        }
    }
}

fn messages(view: &Prompt) -> Vec<&Message> {
    view.items().iter().map(|entry| &entry.decoded.message).collect()
}

/// Each tool's name, and the arguments as they were written.
fn calls<'a>(messages: &[&'a Message]) -> impl Iterator<Item = (&'a str, &'a str)> {
    messages.iter().flat_map(|message| &message.blocks).filter_map(|block| match &block.detail {
        Detail::Arguments(written, _) => Some((&*block.text, written.as_str())),
        _ => None,
    })
}

/// The words by which a trace of a call that changed something can be told: a file's name, or a command's start.
fn sign_of_change((tool, arguments): (&str, &str)) -> Option<String> {
    let fields = Json::new(arguments.as_bytes()).object().fields;
    let strings: Vec<_> =
        fields.iter().filter(|field| field.value.is_string()).map(|field| field.value.text()).collect();
    let text = strings.join("\n");
    let sign = match WORD.as_ref()?.find(&text).filter(|_| WRITING_TOOL.iter().any(|it| it.is_match(tool))) {
        Some(target) => target.as_str().rsplit('/').next()?,
        None => WRITING_COMMAND.as_ref()?.captures(&text)?.name("start")?.as_str().trim(),
    };
    Some(sign.to_owned())
}

impl Faults {
    pub fn share(self) -> f64 {
        self.found as f64 / self.checked.max(1) as f64
    }
}

impl FromIterator<bool> for Faults {
    fn from_iter<I: IntoIterator<Item = bool>>(checks: I) -> Self {
        checks.into_iter().map(|is_fault| Self { found: is_fault.into(), checked: 1 }).fold(Self::default(), Add::add)
    }
}

impl Add for Faults {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { found: self.found + other.found, checked: self.checked + other.checked }
    }
}

impl Add for Reading {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            forged: self.forged + other.forged,
            voiced: self.voiced + other.voiced,
            untraced: self.untraced + other.untraced,
            unanswered: self.unanswered + other.unanswered,
        }
    }
}
