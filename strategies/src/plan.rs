//! The outcome of a cut. Plans are stored, so they point into the history by offsets and hold none of its text.

use serde::{Deserialize, Serialize};

use crate::{At, Conversation, Kind, Tokens};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Plan {
    /// In order, with a kept item between any two.
    pub gaps: Vec<Gap>,
    /// In order, at most one to a part.
    pub edits: Vec<Edit>,
}

/// Removes `items[from..to]` and has the assistant say `note` in their place.
///
/// System items inside a gap stay. If `items[to]` is a user turn that opens with results, those go with their calls.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Gap {
    pub from: usize,
    pub to: usize,
    pub note: Vec<Piece>,
}

/// Replaces the text of one part.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Edit {
    pub item: usize,
    pub part: usize,
    pub text: Vec<Piece>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged, expecting = "a string, or an object with item, part, start and end")]
pub enum Piece {
    Literal(String),
    /// Bytes `start..end` of a part's UTF-8 text.
    Quote {
        item: usize,
        part: usize,
        start: usize,
        end: usize,
    },
}

impl Plan {
    /// How many leading items the plan depends on.
    pub fn covers(&self) -> usize {
        let gaps = self.gaps.iter().map(|gap| gap.to);
        let quotes = self.gaps.iter().flat_map(|gap| &gap.note).filter_map(|piece| Some(piece.source()?.item));
        gaps.chain(quotes).chain(self.edits.iter().map(|edit| edit.item)).max().map_or(0, |last| last + 1)
    }

    /// The first item that the two plans send differently.
    pub fn first_difference(&self, other: &Self) -> Option<usize> {
        fn first<T: PartialEq>(ours: &[T], theirs: &[T], position: fn(&T) -> usize) -> Option<usize> {
            let shared = ours.iter().zip(theirs).take_while(|(a, b)| a == b).count();
            ours.get(shared).into_iter().chain(theirs.get(shared)).map(position).min()
        }
        let gap = first(&self.gaps, &other.gaps, |gap| gap.from);
        gap.into_iter().chain(first(&self.edits, &other.edits, |edit| edit.item)).min()
    }

    /// Whether a gap takes this part away.
    pub fn removes(&self, conversation: &Conversation<'_>, at: At) -> bool {
        let next = self.gaps.partition_point(|gap| gap.to < at.item);
        self.gaps.get(next).is_some_and(|gap| {
            let Some(item) = conversation.items.get(at.item) else { return false };
            if at.item == gap.to {
                item.role == crate::Role::User && conversation.part(at).is_some_and(|part| part.call.is_some())
            } else {
                at.item >= gap.from && item.role != crate::Role::System
            }
        })
    }

    pub fn edit(&self, at: At) -> Option<&Edit> {
        self.edits.binary_search_by_key(&at, Edit::at).ok().map(|index| &self.edits[index])
    }
}

impl Edit {
    pub fn at(&self) -> At {
        At { item: self.item, part: self.part }
    }
}

impl Piece {
    pub fn quote(at: At, bytes: std::ops::Range<usize>) -> Self {
        Self::Quote { item: at.item, part: at.part, start: bytes.start, end: bytes.end }
    }

    /// The text that a list of pieces stands for.
    pub fn join(pieces: &[Self], conversation: &Conversation<'_>) -> String {
        pieces.iter().filter_map(|piece| piece.text(conversation)).collect()
    }

    pub(crate) fn source(&self) -> Option<At> {
        match *self {
            Self::Literal(_) => None,
            Self::Quote { item, part, .. } => Some(At { item, part }),
        }
    }

    /// `None` if the piece points outside the conversation or into the middle of a character.
    pub(crate) fn text<'a>(&'a self, conversation: &Conversation<'a>) -> Option<&'a str> {
        match *self {
            Self::Literal(ref text) => Some(text),
            Self::Quote { item, part, start, end } => conversation.part(At { item, part })?.text.get(start..end),
        }
    }

    /// An estimate: the proxy counts the rendered request before it accepts a plan.
    pub(crate) fn tokens(pieces: &[Self], conversation: &Conversation<'_>) -> Tokens {
        let tokens = |piece: &Self| match (piece, piece.source().and_then(|at| conversation.part(at))) {
            (Self::Quote { start, end, .. }, Some(part)) if !matches!(part.kind, Kind::Call | Kind::Attachment) => {
                part.tokens_in(end.saturating_sub(*start))
            }
            _ => prose_tokens(piece.text(conversation).unwrap_or_default()),
        };
        pieces.iter().map(tokens).sum()
    }
}

/// Markers and notes are dense with numbers and brackets: about 3.5 bytes to a token.
pub(crate) fn prose_tokens(text: &str) -> Tokens {
    (text.len() as u64 * 2).div_ceil(7)
}

impl From<&str> for Piece {
    fn from(text: &str) -> Self {
        Self::Literal(text.to_owned())
    }
}

impl From<String> for Piece {
    fn from(text: String) -> Self {
        Self::Literal(text)
    }
}
