//! The placeholder that the recall tool returns and the proxy replaces. Harnesses wrap a tool's result and escape it as
//! JSON, so the placeholder uses no character that they would change.

use std::sync::LazyLock;

use pleat_strategies::{At, Piece};
use regex::Regex;

use super::Handle;

const START: &str = "[pleat-recall ";
/// The user sees this text in the harness. The model sees it only if no proxy has replaced the placeholder.
const END: &str = " - for the model, pleat puts the text here. That needs --recall on, and a trigger that is not off]";
const MAX_QUERY_BYTES: usize = 400;

static PATTERN: LazyLock<Option<Regex>> = LazyLock::new(|| {
    Regex::new(&format!(r"{}((?:handle|words)=[A-Za-z0-9*._+%-]*){}", regex::escape(START), regex::escape(END))).ok()
});

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Query {
    Handle(String),
    Words(String),
}

impl Query {
    pub fn placeholder(&self) -> String {
        let (key, value) = match self {
            Self::Handle(handle) => ("handle", handle),
            Self::Words(words) => ("words", words),
        };
        let value = &value[..value.floor_char_boundary(MAX_QUERY_BYTES)];
        format!("{START}{key}={}{END}", form_urlencoded::byte_serialize(value.as_bytes()).collect::<String>())
    }

    /// Whether the query asks for an image. Its placeholder then comes with a blank image, so that the harness leaves a
    /// place for the real one.
    pub fn is_for_image(&self) -> bool {
        matches!(self, Self::Handle(handle) if matches!(Handle::parse(handle), Some(Handle::Image { .. })))
    }
}

pub(super) fn is_in(text: &str) -> bool {
    all_in(text).next().is_some()
}

/// Each placeholder in the text, with its byte range.
pub(super) fn all_in(text: &str) -> impl Iterator<Item = (std::ops::Range<usize>, Query)> {
    PATTERN.iter().flat_map(|pattern| pattern.captures_iter(text)).filter_map(|groups| {
        let (key, value) = form_urlencoded::parse(groups.get(1)?.as_str().as_bytes()).next()?;
        let query = if key == "handle" { Query::Handle(value.into()) } else { Query::Words(value.into()) };
        Some((groups.get(0)?.range(), query))
    })
}

/// Returns the text of the part at `at`, with each placeholder replaced by its answer.
pub(super) fn replace(at: At, text: &str, mut answer: impl FnMut(Query) -> Vec<Piece>) -> Vec<Piece> {
    let mut pieces = Vec::new();
    let mut position = 0;
    for (bytes, query) in all_in(text) {
        pieces.extend((position < bytes.start).then(|| Piece::quote(at, position..bytes.start)));
        pieces.extend(answer(query));
        position = bytes.end;
    }
    pieces.extend((position < text.len()).then(|| Piece::quote(at, position..text.len())));
    pieces
}
