//! A span of one part's text, which a plan can refer to without storing it.

use std::ops::Range;

use crate::{At, Part, Piece};

pub(crate) const FENCE_END: &str = "</pleat_record>";

#[derive(Debug, Clone, Copy)]
pub(crate) struct Quote<'a> {
    pub at: At,
    pub start: usize,
    pub text: &'a str,
}

impl<'a> Quote<'a> {
    pub fn whole(at: At, part: &'a Part) -> Self {
        Self { at, start: 0, text: &part.text }
    }

    /// A sub-span of this quote. `bytes` are relative to its start.
    pub fn slice(self, bytes: Range<usize>) -> Self {
        Self { at: self.at, start: self.start + bytes.start, text: self.text.get(bytes).unwrap_or_default() }
    }

    pub fn trimmed(self) -> Self {
        let start = self.text.len() - self.text.trim_start().len();
        self.slice(start..start + self.text.trim().len())
    }

    /// The first line that has any text, cut to at most `bytes`.
    pub fn first_line(self, bytes: usize) -> Self {
        let rest = self.trimmed();
        let line = rest.text.lines().next().unwrap_or_default();
        rest.slice(0..line.floor_char_boundary(bytes)).trimmed()
    }

    pub fn end(self) -> usize {
        self.start + self.text.len()
    }

    /// Quotes the text for the record, stopping before anything in it that would close the record's tag.
    pub fn in_record(self) -> Piece {
        self.slice(0..self.text.find(FENCE_END.trim_end_matches('>')).unwrap_or(self.text.len())).piece()
    }

    pub fn piece(self) -> Piece {
        Piece::quote(self.at, self.start..self.end())
    }
}
