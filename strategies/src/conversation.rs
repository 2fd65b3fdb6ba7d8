//! A history as strategies see it, whichever API carried it.

use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::Conventions;
use crate::Failure;

/// A number of tokens, by pleat's own count.
pub type Tokens = u64;

/// The history after the leading system prompt, oldest first.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Conversation<'a> {
    pub items: Vec<&'a Item>,
    pub reasoning: Reasoning,
    /// The newest summary of this history, if one was written.
    pub summary: Option<&'a Summary>,
    pub conventions: &'a Conventions,
    pub tuning: crate::Tuning,
    /// The names and values that the user has set for a strategy of their own. See [`Conversation::parameter`].
    pub parameters: &'a [(String, String)],
}

/// One message.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Item {
    pub role: Role,
    pub parts: Vec<Part>,
    /// The chat markers around the message.
    pub framing: Tokens,
    /// Reasoning is no part: it is never edited, and harnesses remove it at will, which would move the parts.
    pub reasoning: Tokens,
    /// The provider needs this item, so its step stays. Of such system items, which change a setting, the newest does.
    pub pinned: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// Never edited. In mid-history it is a note, and goes when a newer one replaces it.
    System,
    /// May open with tool results, in APIs that carry them in the user's turn.
    User,
    Assistant,
    /// Holds nothing but results.
    Tool,
}

/// The smallest thing that a plan can rewrite.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Part {
    pub kind: Kind,
    pub text: Arc<str>,
    /// The id of the tool call that this part makes, belongs to or answers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub call: Option<Arc<str>>,
    pub tokens: Tokens,
    /// The size on the wire of an attachment; 0 for other kinds.
    #[serde(skip)]
    pub bytes: u64,
    /// The name of an argument's field.
    #[serde(skip)]
    pub field: Option<Arc<str>>,
    /// The harness has marked this result as a failure.
    #[serde(skip)]
    pub is_error: bool,
    /// The model knows of a deferred tool only through this opaque block.
    #[serde(skip)]
    pub loads_tools: bool,
    /// The API marks this result as one that more will follow.
    #[serde(skip)]
    pub is_open: bool,
    /// A call's numbers and flags, which are no parts, as in `session_id=7 wait=true`.
    #[serde(skip)]
    pub settings: Option<Arc<str>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Kind {
    Text,
    /// A tool call; the text is the tool's name. An edit replaces all of its arguments.
    Call,
    /// One string among the arguments of the call before it, so an edit leaves them valid JSON.
    Argument,
    Result,
    /// An image, file or sound; the text says which. An edit replaces it with words.
    Attachment,
    /// A block that pleat does not understand. It stays or goes with its item.
    Opaque,
}

/// Where a part is: `conversation.items[item].parts[part]`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct At {
    pub item: usize,
    pub part: usize,
}

/// What the provider demands of reasoning when the history changes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reasoning {
    /// It stays or goes with its step.
    #[default]
    Free,
    /// The tool loop in progress must still open with its reasoning.
    LeadsOpenTurn,
    /// It is signed together with all before it, so the proxy removes what follows an edit.
    BoundToPrefix,
}

/// A model's account of `items[..covers]`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    pub covers: usize,
    pub text: String,
}

impl<'a> Conversation<'a> {
    pub fn new(items: impl IntoIterator<Item = &'a Item>) -> Self {
        Self { items: items.into_iter().collect(), ..Self::default() }
    }

    /// The value of a parameter, as in `--set lines=5` or `--strategy mine:lines=5`. `None` if it is not set.
    pub fn parameter<T: FromStr>(&self, name: &str) -> Result<Option<T>, Failure> {
        let value = self.parameters.iter().find(|(own, _)| own == name).map(|(_, value)| value);
        value
            .map(|value| value.parse().map_err(|_| format!("'{value}' is no valid value for {name}").into()))
            .transpose()
    }

    pub fn part(&self, at: At) -> Option<&'a Part> {
        self.items.get(at.item)?.parts.get(at.part)
    }

    /// The parts of a run of items, in order.
    pub fn parts(&self, items: std::ops::Range<usize>) -> impl Iterator<Item = (At, &'a Part)> {
        let start = items.start;
        self.items.get(items).unwrap_or_default().iter().zip(start..).flat_map(|(&holder, item)| {
            holder.parts.iter().enumerate().map(move |(part, content)| (At { item, part }, content))
        })
    }
}

impl Item {
    pub fn new(role: Role, parts: Vec<Part>) -> Self {
        Self { role, parts, framing: 0, reasoning: 0, pinned: false }
    }

    pub fn tokens(&self) -> Tokens {
        self.framing + self.reasoning + self.parts.iter().map(|part| part.tokens).sum::<Tokens>()
    }

    /// The prose of the message, without its calls, results and attachments.
    pub fn texts(&self) -> impl Iterator<Item = &Part> {
        self.parts.iter().filter(|part| part.kind == Kind::Text)
    }

    pub(crate) fn has(&self, kind: Kind) -> bool {
        self.parts.iter().any(|part| part.kind == kind)
    }

    pub(crate) fn text_tokens(&self) -> Tokens {
        self.texts().map(|part| part.tokens).sum()
    }
}

impl Part {
    pub fn new(kind: Kind, text: impl Into<Arc<str>>, tokens: Tokens) -> Self {
        Self {
            kind,
            text: text.into(),
            call: None,
            tokens,
            bytes: 0,
            field: None,
            is_error: false,
            loads_tools: false,
            is_open: false,
            settings: None,
        }
    }

    /// The share of this part's tokens that `bytes` of its text stand for.
    pub(crate) fn tokens_in(&self, bytes: usize) -> Tokens {
        if bytes >= self.text.len() {
            self.tokens
        } else {
            (self.tokens * bytes as u64).div_ceil(self.text.len() as u64)
        }
    }

    /// About how many bytes of this part's text make `tokens`.
    pub(crate) fn bytes_in(&self, tokens: Tokens) -> usize {
        (self.text.len() as u64 * tokens.min(self.tokens) / self.tokens.max(1)) as usize
    }
}
