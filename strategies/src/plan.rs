//! A [`Plan`] describes a cut: which items to remove, which parts to rewrite and which notes to add. Plans are stored,
//! so they refer to the history by offsets and hold none of its text.

use serde::{Deserialize, Serialize};

use crate::{At, Conversation, Kind, Tokens};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Plan {
    /// The runs of items to remove, in order, with a kept item between any two.
    pub gaps: Vec<Gap>,
    /// The parts to rewrite, in order, with at most one edit for each part.
    pub edits: Vec<Edit>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub summary: Option<SummaryTurn>,
}

/// A summary that is inserted as an assistant message after a gap's note.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct SummaryTurn {
    /// The gap that the summary follows, identified by its [`Gap::from`].
    pub gap: usize,
    pub text: String,
    /// The user message that closes the summary. If this is empty, the summary is prepended to the next reply instead.
    pub fence: String,
}

/// Removes `items[from..to]`. The `note`, which can be empty, is appended to the user turn or result before the gap.
/// User turns that the gap leaves adjacent are merged.
///
/// System items inside a gap are kept, unless an edit removes them. If `items[to]` is a user turn that starts with
/// results, those are removed together with their calls.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Gap {
    pub from: usize,
    pub to: usize,
    pub note: Vec<Piece>,
}

/// Replaces the text of one part. An edit with no text removes its part.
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
        let edit = first(&self.edits, &other.edits, |edit| edit.item);
        let summary = first(self.summary.as_slice(), other.summary.as_slice(), |summary| summary.gap);
        [gap, edit, summary].into_iter().flatten().min()
    }

    /// Whether a gap removes this part.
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

    /// The number of places where pleat adds words of its own: each note, and each hole in a part.
    pub fn markers(&self) -> usize {
        let is_worded = |piece: &&Piece| matches!(piece, Piece::Literal(text) if text.contains(char::is_alphabetic));
        let notes = self.gaps.iter().filter(|gap| gap.note.iter().any(|piece| is_worded(&piece))).count();
        // An attachment's marker is two literals around its name, and counts once.
        let opens = |piece: &&Piece| !matches!(piece, Piece::Literal(text) if text.starts_with(' '));
        let holes = self.edits.iter().flat_map(|edit| &edit.text).filter(is_worded).filter(opens).count();
        notes + holes + usize::from(self.summary.as_ref().is_some_and(|summary| !summary.fence.is_empty()))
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

    /// The piece's text. `None` if the piece points outside the conversation or into the middle of a character.
    pub(crate) fn text<'a>(&'a self, conversation: &Conversation<'a>) -> Option<&'a str> {
        match *self {
            Self::Literal(ref text) => Some(text),
            Self::Quote { item, part, start, end } => conversation.part(At { item, part })?.text.get(start..end),
        }
    }

    /// Estimates the size of the pieces. The proxy counts the rendered request exactly before it accepts a plan.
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

/// Estimates the size of pleat's own text. Markers and notes are dense with numbers and brackets, at about 3.5 bytes
/// per token.
pub(crate) fn prose_tokens(text: &str) -> Tokens {
    (text.len() as u64 * 2).div_ceil(7)
}

/// Joins neighbouring literals, which keeps a stored plan small.
pub(crate) fn merge_literals(pieces: Vec<Piece>) -> Vec<Piece> {
    let mut merged: Vec<Piece> = Vec::with_capacity(pieces.len());
    for piece in pieces {
        match (merged.last_mut(), piece) {
            (Some(Piece::Literal(text)), Piece::Literal(more)) => text.push_str(&more),
            (_, piece) => merged.push(piece),
        }
    }
    merged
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
