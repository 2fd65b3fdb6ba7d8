//! Shortens one part to runs of whole lines, with a marker for each hole.

use std::ops::Range;

use crate::ranges::{complement, union};
use crate::{At, Kind, Part, Piece, Tokens};

/// The approximate size of a marker.
pub(crate) const MARKER_TOKENS: Tokens = 10;
/// A part of this size is not worth shortening, so this is also about the largest size of a fully shortened part.
pub(crate) const STUB_TOKENS: Tokens = 36;

/// Selects about `tokens` from the range `within` a part: its start, and its end, where errors and totals appear.
pub(crate) fn head_and_tail(part: &Part, within: Range<usize>, tokens: Tokens) -> Vec<Range<usize>> {
    let text = &part.text[within.clone()];
    if part.tokens_in(text.len()) <= tokens {
        return vec![within];
    }
    let share = part.bytes_in(tokens.saturating_sub(MARKER_TOKENS)).min(text.len());
    let head = text.floor_char_boundary(share * 2 / 3);
    let tail = text.ceil_char_boundary(text.len() - share / 3);
    let whole_head = text[..head].rfind('\n').map_or(0, |end| end + 1);
    let whole_tail = text[tail..].find('\n').map_or(text.len(), |end| tail + end + 1);
    // A line is split only if whole lines would leave most of a large allowance unused, as in minified JSON.
    let is_one_long_line = tokens > 2 * STUB_TOKENS && (whole_head + text.len() - whole_tail) * 4 < share;
    let (head, tail) = if is_one_long_line { (head, tail) } else { (whole_head, whole_tail) };
    vec![within.start..within.start + head, within.start + tail..within.end]
}

/// Selects about `tokens` of whole lines, starting a little before the line at `offset`.
pub(crate) fn lines_around(part: &Part, offset: usize, tokens: Tokens) -> Range<usize> {
    let text = &*part.text;
    let share = part.bytes_in(tokens);
    if part.tokens <= tokens + STUB_TOKENS {
        return 0..text.len();
    }
    let earliest = text.floor_char_boundary(offset.saturating_sub(share / 4).min(text.len() - share));
    let start = match earliest {
        0 => 0,
        _ => text[earliest..offset].find('\n').map_or(offset, |end| earliest + end + 1),
    };
    let reach = text.floor_char_boundary(start + share).max(offset);
    let last_line_end = text[offset..reach].rfind('\n').filter(|_| reach < text.len());
    start..last_line_end.map_or(reach, |end| offset + end + 1)
}

/// The part's text with only the `kept` byte ranges and a marker for each hole. A final hole shares the previous
/// marker.
pub(crate) fn excerpt(at: At, part: &Part, kept: &[Range<usize>]) -> Vec<Piece> {
    match part.kind {
        Kind::Call => return vec!["[pleat: arguments omitted; the call was made in full]".into()],
        Kind::Attachment => return vec!["[pleat: ".into(), Piece::quote(at, 0..part.text.len()), " omitted]".into()],
        _ => {}
    }
    let text = &*part.text;
    let mut holes =
        complement(&union(kept.iter().filter(|bytes| text.get((*bytes).clone()).is_some()).cloned()), text.len());
    holes.retain(|hole| !text[hole.clone()].trim().is_empty());
    let has_several = holes.len() > 1;
    let at_end = holes.pop_if(|last| has_several && last.end == text.len());
    let mut pieces = Vec::new();
    let mut position = 0;
    for (number, hole) in holes.iter().enumerate() {
        pieces.extend((position < hole.start).then(|| Piece::quote(at, position..hole.start)));
        let open = if hole.start == 0 || text[..hole.start].ends_with('\n') { "" } else { "\n" };
        let close = if hole.end == text.len() { "" } else { "\n" };
        let more = match at_end.clone().filter(|_| number + 1 == holes.len()) {
            Some(end) => format!(" here, and {} at the end", extent(&text[end])),
            None if part.kind == Kind::Argument => "; the call was made in full".to_owned(),
            None => String::new(),
        };
        pieces.push(format!("{open}[pleat: {} omitted{more}]{close}", extent(&text[hole.clone()])).into());
        position = hole.end;
    }
    let end = at_end.map_or(text.len(), |hole| hole.start);
    pieces.extend((position < end).then(|| Piece::quote(at, position..end)));
    pieces
}

fn extent(hole: &str) -> String {
    match hole.lines().count() {
        ..=1 => format!("{} characters", hole.chars().count()),
        lines => format!("{lines} lines"),
    }
}
