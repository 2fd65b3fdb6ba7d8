//! Scores how a new cut reads to the model: whether the model's own past turns are unaltered, and whether it can still
//! tell what it has done.
//!
//! Like the `evidence` module, this shares no code with the strategies that it measures.

use std::collections::HashSet;
use std::ops::AddAssign;
use std::sync::LazyLock;

use memchr::memmem;
use pleat_strategies::{Kind, Role};
use regex::Regex;

use super::evidence::{WORD, is_text, readable};
use super::spread::Share;
use pleat_wire::json::Json;
use pleat_wire::prompt::Prompt;
use pleat_wire::{Block, Message};

const RECENT_CHANGES: usize = 20;
const MAX_ANSWERED: usize = 4000;

static WRITING_TOOL: LazyLock<Option<Regex>> =
    LazyLock::new(|| Regex::new(r"(?i)^(edit|write)$|^(update|modify|cancel|exchange)_").ok());
static WRITING_COMMAND: LazyLock<Option<Regex>> = LazyLock::new(|| {
    let programs = "git (?:commit|push|stash|checkout|reset|rebase|merge)|rm|mv|sed -i|pip install";
    Regex::new(&format!(r"\A(?:cd \S+ && )?(?<start>(?:{programs})\b.{{0,12}})")).ok()
});

/// How a cut reads to the model; `docs/lab.md` explains each figure.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Reading {
    pub forged: Share,
    pub voiced: Share,
    pub untraced: Share,
    pub unanswered: Share,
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
        let recent_changes = calls(&held).rev().filter_map(sign_of_change).take(RECENT_CHANGES);
        let replies = shown.chunk_by(|a, b| a.role == b.role).filter(|run| run[0].role == Role::Assistant);
        // In a conversation without tool results, the user turns are a command's output and not answers.
        let has_results = held.iter().flat_map(|message| &message.blocks).any(|block| block.kind == Kind::Result);
        let is_answered = |pair: &&[&Message]| {
            let is_only_words = pair[1].blocks.iter().all(|block| block.call.is_none());
            has_results && (pair[0].role, pair[1].role) == (Role::Assistant, Role::User) && is_only_words
        };
        let answered = held.windows(2).rfind(is_answered).map(|pair| prose(&pair[..1]));
        let answered = answered.filter(|reply| reply.chars().count() <= MAX_ANSWERED);
        Self {
            forged: calls(&shown).map(|call| !made.contains(&call)).collect(),
            voiced: replies.map(|reply| prose(reply).lines().any(|line| !contains(&spoken, line))).collect(),
            untraced: recent_changes.map(|sign| !contains(&all_shown, &sign)).collect(),
            unanswered: answered.iter().map(|reply| !contains(&all_shown, reply.trim())).collect(),
        }
    }
}

fn messages(view: &Prompt) -> Vec<&Message> {
    view.items().iter().map(|entry| view.message(entry)).collect()
}

/// The tool name and raw arguments of each call.
fn calls<'a>(messages: &[&'a Message]) -> impl DoubleEndedIterator<Item = (&'a str, &'a str)> {
    let blocks = messages.iter().flat_map(|message| &message.blocks);
    blocks.filter_map(Block::as_call).map(|call| (call.tool, call.arguments))
}

fn contains(text: &str, part: &str) -> bool {
    memmem::find(text.as_bytes(), part.as_bytes()).is_some()
}

/// For a call that changed something, the text that shows it is still mentioned: the file's name, or the start of the
/// command.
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

impl AddAssign for Reading {
    fn add_assign(&mut self, other: Self) {
        self.forged += other.forged;
        self.voiced += other.voiced;
        self.untraced += other.untraced;
        self.unanswered += other.unanswered;
    }
}

#[cfg(test)]
mod tests {
    use pleat_wire::Api;
    use pleat_wire::prompt::Memo;
    use pleat_wire::tokens::Counter;
    use serde_json::{Value, json};

    use super::*;

    fn prompt(messages: &[Value]) -> std::sync::Arc<Prompt> {
        let memo = Memo::new(1 << 20);
        let scan = memo.scan(Api::Chat, json!({"model": "m", "messages": messages}).to_string().into()).unwrap();
        memo.read(scan, &Counter::for_model(Api::Chat, "m"))
    }

    fn edit_of(path: &str) -> Value {
        let function = json!({"name": "edit", "arguments": json!({"path": path}).to_string()});
        json!({"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": function}]})
    }

    #[test]
    fn a_cut_that_rewrites_the_model_s_past_scores_on_every_count() {
        let turn = |role: &str, text: &str| json!({"role": role, "content": text});
        let result = json!({"role": "tool", "tool_call_id": "1", "content": "Saved."});
        let (task, answer) = (turn("user", "Fix it."), turn("user", "Yes."));
        let question = turn("assistant", "Shall I read on?");
        let received = prompt(&[task.clone(), edit_of("src/main.rs"), result.clone(), question, answer.clone()]);
        let sent = prompt(&[task, edit_of("[omitted]"), result, turn("assistant", "[1 step omitted]"), answer]);
        let shares = |it: Reading| [it.forged, it.voiced, it.untraced, it.unanswered].map(Share::value);
        assert_eq!(shares(Reading::of(&received, &received)), [Some(0.0); 4]);
        assert_eq!(shares(Reading::of(&received, &sent)), [Some(1.0), Some(0.5), Some(1.0), Some(1.0)]);
    }
}
