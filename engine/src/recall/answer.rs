//! Builds the text that replaces a recall placeholder which asks for a handle.

use std::ops::Range;

use pleat_strategies::{At, Kind, Piece, Tokens};

use super::ImageSlot;
use super::handle::{Handle, Name};
use super::sources::{RecallSource, RecallSources, opening};

/// The approximate size of a marker with a title, or of one entry in the list of steps.
pub(super) const TITLE_TOKENS: Tokens = 35;

#[derive(Default)]
pub(super) struct RecallAnswer {
    pub pieces: Vec<Piece>,
    pub tokens: Tokens,
    pub images: Vec<ImageSlot>,
}

impl RecallAnswer {
    pub fn plain(text: &str) -> Self {
        Self { pieces: vec![text.into()], ..Self::default() }
    }

    pub fn unknown_handle() -> Self {
        Self::plain(
            "[pleat: nothing in this conversation has that handle. Copy one from a marker, or search by words.]",
        )
    }

    pub fn say(&mut self, words: impl Into<Piece>) {
        self.pieces.push(words.into());
    }

    /// Appends a quote from the history, and a newline if it lacks one.
    pub fn quote(&mut self, source: &RecallSource<'_>, bytes: Range<usize>) {
        self.tokens += source.tokens_in(&bytes);
        let ends_line = source.part.text[bytes.clone()].ends_with('\n');
        self.pieces.push(Piece::quote(source.at, bytes));
        self.pieces.extend((!ends_line).then(|| "\n".into()));
    }

    /// Appends a line that says where the next quote comes from.
    pub fn introduce(&mut self, sources: &RecallSources<'_>, source: &RecallSource<'_>, start: usize, more: &str) {
        let line = source.part.text[..start].matches('\n').count() + 1;
        self.say(format!("[pleat: from line {line} of "));
        self.pieces.extend(sources.title(source));
        self.say(format!(", as it was then{more}]\n"));
        self.tokens += TITLE_TOKENS;
    }
}

/// Recalls a part's text from `offset` to the end of the omitted range there, within `allowance` tokens.
pub(super) fn text(sources: &RecallSources<'_>, name: Name, offset: usize, allowance: Tokens) -> RecallAnswer {
    let is_text = |source: &&RecallSource<'_>| source.part.kind != Kind::Attachment && offset < source.part.text.len();
    let Some(source) = sources.named(name).filter(is_text) else { return RecallAnswer::unknown_handle() };
    let text = &source.part.text;
    let start = text.floor_char_boundary(offset);
    let holes = sources.omitted(source);
    // A later cut may have restored this text. It is recalled anyway.
    let end = holes.iter().find(|hole| hole.contains(&start)).map_or(text.len(), |hole| hole.end);
    let given = source.start_of(start..end, allowance.saturating_sub(2 * TITLE_TOKENS));
    let next_hole = holes.iter().find(|hole| hole.start >= end).map(|hole| hole.start);
    let next = if given.end < end { Some(given.end) } else { next_hole };
    let mut answer = RecallAnswer::default();
    answer.introduce(sources, source, start, "");
    answer.quote(source, given);
    answer.say(match next {
        Some(next) => format!("[pleat: there is more{}]", source.handle(next).in_marker()),
        None => "[pleat: end of the omitted text]".to_owned(),
    });
    answer
}

pub(super) fn image(sources: &RecallSources<'_>, name: Name, slot: Option<At>, allowance: Tokens) -> RecallAnswer {
    let Some(source) = sources.named(name).filter(|source| source.part.kind == Kind::Attachment) else {
        return RecallAnswer::unknown_handle();
    };
    let Some(at) = slot else {
        return RecallAnswer::plain(
            "[pleat: the tool's image was not passed on with this result, so none can be shown]",
        );
    };
    if source.part.tokens > allowance {
        return RecallAnswer::plain("[pleat: there is no room for that image]");
    }
    let mut answer = RecallAnswer::plain("[pleat: recalled: ");
    answer.pieces.extend(sources.title(source));
    answer.say("]");
    RecallAnswer { tokens: source.part.tokens, images: vec![ImageSlot { at, source: Some(source.at) }], ..answer }
}

/// Lists the parts that are omitted or shortened, newest first.
pub(super) fn steps(sources: &RecallSources<'_>, skipped: usize, allowance: Tokens) -> RecallAnswer {
    let is_listed = |source: &&RecallSource<'_>| {
        let has_content = source.part.kind != Kind::Argument && !source.part.text.trim().is_empty();
        has_content && !sources.omitted(source).is_empty() && !sources.is_from_recall(source)
    };
    let gone: Vec<&RecallSource<'_>> = sources.all.iter().rev().filter(is_listed).skip(skipped).collect();
    if gone.is_empty() {
        return RecallAnswer::plain("[pleat: nothing more is omitted]");
    }
    let listed = gone.len().min((allowance / TITLE_TOKENS).max(1) as usize);
    let mut answer = RecallAnswer::plain("[pleat: omitted or shortened, newest first, each with its handle]\n");
    for source in &gone[..listed] {
        let first_hole = sources.omitted(source).first().map_or(0, |hole| hole.start);
        answer.say(format!("{}: ", source.handle(first_hole)));
        answer.pieces.extend(sources.title(source));
        if source.part.kind == Kind::Text {
            answer.pieces.extend([" `".into(), opening(source.at, source.part), "`".into()]);
        }
        answer.say("\n");
        answer.tokens += TITLE_TOKENS;
    }
    if listed < gone.len() {
        let next = Handle::Steps { skipped: skipped + listed };
        answer.say(format!("[pleat: {} more{}]", gone.len() - listed, next.in_marker()));
    }
    answer
}
