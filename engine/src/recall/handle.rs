//! Handles: the short names by which a model asks for omitted content.

use std::fmt;

use pleat_strategies::{At, Part};

const STEPS: &str = "steps";
const IMAGE: &str = "img-";
pub(super) const IN_MARKER: &str = "; recall ";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Handle {
    /// A part's text, from this byte on.
    Text {
        name: Name,
        offset: usize,
    },
    Image {
        name: Name,
    },
    /// The list of omitted parts, after skipping its first entries.
    Steps {
        skipped: usize,
    },
}

/// The name of a part. It hashes the text as well as the position, so that it cannot fetch something else after the
/// harness has rewritten its history. Stored cuts contain names, so this hash must never change.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Name(u32);

impl Name {
    pub(super) fn of(at: At, part: &Part) -> Self {
        let mut hasher = blake3::Hasher::new();
        hasher.update(format!("{} {} {} ", at.item, at.part, part.call.as_deref().unwrap_or_default()).as_bytes());
        let [first, second, third, ..] = *hasher.update(part.text.as_bytes()).finalize().as_bytes();
        Self(u32::from_be_bytes([0, first, second, third]))
    }

    fn parse(text: &str) -> Option<Self> {
        u32::from_str_radix(text, 16).ok().filter(|_| text.len() == 6).map(Self)
    }
}

impl Handle {
    /// Parses a handle, ignoring the words and punctuation that models copy along with it.
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.to_ascii_lowercase();
        let handle = text.split_whitespace().last()?.trim_matches(|letter: char| !letter.is_ascii_alphanumeric());
        let (name, number) = handle.split_once('+').unwrap_or((handle, "0"));
        let number = number.parse().ok()?;
        Some(match name.strip_prefix(IMAGE) {
            Some(name) => Self::Image { name: Name::parse(name)? },
            None if name == STEPS => Self::Steps { skipped: number },
            None => Self::Text { name: Name::parse(name)?, offset: number },
        })
    }

    /// The text with which a marker gives this handle.
    pub(super) fn in_marker(self) -> String {
        format!("{IN_MARKER}{self}")
    }
}

impl fmt::Display for Handle {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, number) = match *self {
            Self::Text { name: Name(name), offset } => (format!("{name:06x}"), offset),
            Self::Image { name: Name(name) } => (format!("{IMAGE}{name:06x}"), 0),
            Self::Steps { skipped } => (STEPS.to_owned(), skipped),
        };
        if number == 0 { out.write_str(&name) } else { write!(out, "{name}+{number}") }
    }
}
