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
    /// The tokens of the chat markers around the message.
    pub framing: Tokens,
    /// The tokens of the item's reasoning. It is not a part, because it is never edited, and because harnesses remove
    /// it freely, which would renumber the parts.
    pub reasoning: Tokens,
    /// Whether the provider needs this item, so that its step cannot be dropped. Among pinned system items, which
    /// change a setting, only the newest is kept.
    pub pinned: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// A system message is never edited. In mid-history it counts as a note, and is removed when a newer one replaces
    /// it.
    System,
    /// A user turn may start with tool results, in APIs that carry them there.
    User,
    Assistant,
    /// A turn that holds only tool results.
    Tool,
}

/// The smallest unit that a plan can rewrite.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Part {
    pub kind: Kind,
    pub text: Arc<str>,
    /// The id of the tool call that this part makes, belongs to or answers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub call: Option<Arc<str>>,
    pub tokens: Tokens,
    /// An attachment's size on the wire. It is 0 for other kinds.
    #[serde(skip)]
    pub bytes: u64,
    /// The name of an argument's field.
    #[serde(skip)]
    pub field: Option<Arc<str>>,
    /// Whether the harness has marked this result as a failure.
    #[serde(skip)]
    pub is_error: bool,
    /// Whether this opaque block is the model's only source for a deferred tool's definition.
    #[serde(skip)]
    pub loads_tools: bool,
    /// Whether the API marks this result as partial, with more to follow.
    #[serde(skip)]
    pub is_open: bool,
    /// A call's numbers and flags, as in `session_id=7 wait=true`. They are not parts of their own.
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
    /// One string argument of the preceding call. Editing it leaves the arguments valid JSON.
    Argument,
    Result,
    /// An image, file or sound; the text says which. An edit replaces it with words.
    Attachment,
    /// A block that pleat does not understand. It is kept or dropped with its item.
    Opaque,
}

/// The address of a part: `conversation.items[item].parts[part]`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct At {
    pub item: usize,
    pub part: usize,
}

/// The provider's rule for reasoning blocks when the history changes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reasoning {
    /// Reasoning is kept or dropped with its step.
    #[default]
    Free,
    /// The tool loop in progress must still open with its reasoning.
    LeadsOpenTurn,
    /// Reasoning is signed together with everything before it, so the proxy removes any that follows an edit.
    BoundToPrefix,
}

/// A model's summary of `items[..covers]`.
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
            .map(|value| value.parse().map_err(|_| format!("'{value}' is not a valid value for {name}").into()))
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

    /// Estimates the tokens in `bytes` bytes of this part's text.
    pub(crate) fn tokens_in(&self, bytes: usize) -> Tokens {
        if bytes >= self.text.len() {
            self.tokens
        } else {
            (self.tokens * bytes as u64).div_ceil(self.text.len() as u64)
        }
    }

    /// Estimates how many bytes of this part's text make `tokens` tokens.
    pub(crate) fn bytes_in(&self, tokens: Tokens) -> usize {
        (self.text.len() as u64 * tokens.min(self.tokens) / self.tokens.max(1)) as usize
    }
}
