//! Shortens one part, with a marker at each hole that says what was there and how to get it again.

use std::ops::Range;

use crate::{At, Kind, Part, Piece, Tokens};

/// About what a part costs when only its marker is left.
pub(crate) const MARKER_TOKENS: Tokens = 20;

/// The byte ranges of about `tokens` of the text: its start and, since errors and totals come last, its end.
pub(crate) fn head_and_tail(part: &Part, tokens: Tokens) -> Vec<Range<usize>> {
    let text = &*part.text;
    let bytes = (text.len() as u64 * tokens.saturating_sub(MARKER_TOKENS) / part.tokens.max(1)) as usize;
    let bytes = bytes.min(text.len());
    let head = text.floor_char_boundary(bytes * 2 / 3);
    let tail = text.ceil_char_boundary(text.len() - bytes / 3);
    // Whole lines read better, unless that gives up more than half of the share.
    let head = text[..head].rfind('\n').map(|at| at + 1).filter(|at| at * 2 >= head).unwrap_or(head);
    let tail = text[tail..].find('\n').filter(|at| at * 2 <= text.len() - tail).map_or(tail, |at| tail + at + 1);
    vec![0..head, tail..text.len()]
}

/// The part with only the `kept` byte ranges left, which must be in order.
pub(crate) fn excerpt(at: At, part: &Part, is_output: bool, kept: &[Range<usize>]) -> Vec<Piece> {
    let remedy = match part.kind {
        Kind::Argument | Kind::Call => "; the call was made in full",
        _ if is_output || part.call.is_some() => "; rerun to see",
        _ => "; ask if needed",
    };
    match part.kind {
        Kind::Call => return vec![format!("[pleat: arguments omitted{remedy}]").into()],
        Kind::Attachment => {
            return vec!["[pleat: ".into(), Piece::quote(at, 0..part.text.len()), format!(" omitted{remedy}]").into()];
        }
        _ => {}
    }
    let text = &*part.text;
    let mut pieces = Vec::new();
    let (mut position, mut explained) = (0, false);
    let end = text.len()..text.len();
    for range in kept.iter().filter(|range| !range.is_empty()).chain([&end]) {
        if let Some(hole) = text.get(position..range.start).filter(|hole| !hole.is_empty()) {
            let open = if position == 0 || text[..position].ends_with('\n') { "" } else { "\n" };
            let close = if range.is_empty() { "" } else { "\n" };
            let (who, remedy) = if explained { ("", "") } else { ("pleat: ", remedy) };
            pieces.push(format!("{open}[{who}{} omitted{remedy}]{close}", extent(hole)).into());
            explained = true;
        }
        match pieces.last_mut() {
            _ if range.is_empty() => {}
            Some(Piece::Quote { end, .. }) => *end = range.end,
            _ => pieces.push(Piece::quote(at, range.clone())),
        }
        position = range.end;
    }
    pieces
}

fn extent(hole: &str) -> String {
    match hole.lines().count() {
        ..=1 => format!("{} characters", hole.chars().count()),
        lines => format!("{lines} lines"),
    }
}
