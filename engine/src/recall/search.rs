//! Searches omitted text by words. Passages that contain rarer words rank higher.

use std::ops::Range;

use pleat_strategies::{Kind, Tokens};
use regex::{RegexSet, RegexSetBuilder};

use super::answer::{RecallAnswer, TITLE_TOKENS};
use super::sources::{RecallSource, RecallSources, whole_lines};

const PASSAGE_BYTES: usize = 500;
const MAX_PASSAGES: usize = 8;
/// This many words, and the pairs of adjacent words, need one bit each in a `u32`.
const MAX_WORDS: usize = 16;
/// A word in a tool call, such as a file name, counts for every passage of the call's result, with this weight.
const WEIGHT_IN_CALL: f64 = 0.5;
/// A passage that scores below this fraction of the best one matches only the common words, and is dropped.
const MIN_SHARE_OF_BEST: f64 = 0.5;
const MAX_CALL_BYTES: usize = 1000;

struct SearchHit<'a> {
    source: &'a RecallSource<'a>,
    bytes: Range<usize>,
    /// One bit for each word or pair that was found in the passage's text, and in its call.
    in_text: u32,
    in_call: u32,
}

pub(super) fn answer(sources: &RecallSources<'_>, words: &str, allowance: Tokens) -> RecallAnswer {
    let mut found = matcher(words).map(|words| best_passages(sources, &words)).unwrap_or_default();
    let mut left = allowance;
    found.retain_mut(|passage| {
        let has_room = left > TITLE_TOKENS;
        passage.bytes = passage.source.start_of(passage.bytes.clone(), left.saturating_sub(TITLE_TOKENS));
        left = left.saturating_sub(TITLE_TOKENS + passage.source.tokens_in(&passage.bytes));
        has_room
    });
    if found.is_empty() {
        return RecallAnswer::plain("[pleat: no omitted text has any of those words]");
    }
    found.sort_by_key(|passage| (passage.source.at, passage.bytes.start));
    let are_joined = |one: &SearchHit<'_>, next: &SearchHit<'_>| {
        one.source.at == next.source.at && one.bytes.end == next.bytes.start
    };
    let mut answer = RecallAnswer::default();
    for run in found.chunk_by(are_joined) {
        let source = run[0].source;
        let bytes = run[0].bytes.start..run[run.len() - 1].bytes.end;
        answer.introduce(sources, source, bytes.start, &source.handle(bytes.start).in_marker());
        if source.part.kind != Kind::Attachment {
            answer.quote(source, bytes);
        }
    }
    answer
}

/// Builds a matcher for each word and each adjacent pair, so that a phrase scores more than its separate words.
fn matcher(words: &str) -> Option<RegexSet> {
    let bare =
        words.split([' ', '\n', '\t', '|', ',']).map(|word| word.trim_matches(|letter| "\"'`,;:.?()".contains(letter)));
    // A word may match inside a longer name, but the number 3 must not match 73.
    let pattern = |word: &str| match word.bytes().all(|byte| byte.is_ascii_digit()) {
        true => format!(r"(?-u:\b){word}(?-u:\b)"),
        false => regex::escape(word),
    };
    let singles: Vec<String> = bare.filter(|word| !word.is_empty()).take(MAX_WORDS).map(pattern).collect();
    let pairs = singles.windows(2).map(|pair| pair.join("[[:space:][:punct:]]+"));
    RegexSetBuilder::new(singles.iter().cloned().chain(pairs)).case_insensitive(true).build().ok()
}

/// Returns the best passages, best first. Ties go to the newest part, and within it to the earliest passage.
fn best_passages<'a>(sources: &'a RecallSources<'a>, words: &RegexSet) -> Vec<SearchHit<'a>> {
    let omitted = sources.all.iter().rev().filter(|source| !sources.is_from_recall(source));
    let passages: Vec<SearchHit<'_>> = omitted.flat_map(|source| passages_of(sources, source, words)).collect();
    let rarity = |word: usize| {
        let having = passages.iter().filter(|passage| has(passage.in_text | passage.in_call, word)).count();
        (1.0 + passages.len() as f64 / having.max(1) as f64).ln()
    };
    let rarities: Vec<f64> = (0..words.len()).map(rarity).collect();
    let weight = |passage: &SearchHit<'_>, word: usize| match has(passage.in_text, word) {
        true => 1.0,
        false => WEIGHT_IN_CALL * f64::from(has(passage.in_call, word)),
    };
    let score = |passage: &SearchHit<'_>| (0..words.len()).map(|word| rarities[word] * weight(passage, word)).sum();
    let mut scored: Vec<(f64, SearchHit<'_>)> =
        passages.into_iter().map(|passage| (score(&passage), passage)).collect();
    scored.sort_by(|(one, _), (other, _)| other.total_cmp(one));
    let lowest = scored.first().map_or(0.0, |(best, _)| best * MIN_SHARE_OF_BEST);
    let good = scored.into_iter().take_while(|(score, _)| *score > 0.0 && *score >= lowest);
    good.take(MAX_PASSAGES).map(|(_, passage)| passage).collect()
}

fn passages_of<'a>(sources: &RecallSources<'_>, source: &'a RecallSource<'a>, words: &RegexSet) -> Vec<SearchHit<'a>> {
    let found_in = |text: &str| words.matches(text).iter().fold(0, |bits, word| bits | 1 << word);
    let text = &source.part.text;
    let call = sources.call_of(source).filter(|_| source.part.kind != Kind::Argument);
    let in_call =
        call.map_or(0, |(_, arguments)| found_in(&arguments[..arguments.floor_char_boundary(MAX_CALL_BYTES)]));
    // Skip a one-line argument such as a path, which already appears in the title of its result.
    let is_in_title = source.part.kind == Kind::Argument && text.len() < PASSAGE_BYTES && !text.contains('\n');
    let mut passages = Vec::new();
    for mut rest in sources.omitted(source).into_iter().filter(|_| !is_in_title) {
        while !rest.is_empty() {
            let bytes = whole_lines(text, rest.clone(), PASSAGE_BYTES);
            rest.start = bytes.end;
            passages.push(SearchHit { source, in_text: found_in(&text[bytes.clone()]), in_call, bytes });
        }
    }
    passages
}

fn has(bits: u32, word: usize) -> bool {
    bits & 1 << word != 0
}
