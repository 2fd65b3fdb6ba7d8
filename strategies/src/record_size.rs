//! How much room pleat's own notes and its record take in a cut.

use crate::outline::Outline;
use crate::{Budget, Piece, Tokens, changes};

/// The approximate size of a note. `RECORD_TOKENS` is that of the record without its list.
pub(crate) const NOTE_TOKENS: Tokens = 20;
const RECORD_TOKENS: Tokens = 45;
const LIST_PERCENT: Tokens = 14;
const MAX_LIST: Tokens = 6000;
/// The smallest allowance for the list, so that even a small cut says what was done last.
const MIN_LIST: Tokens = 60;

/// The longest record that a draft can end up with.
pub(crate) fn longest_record(outline: &Outline<'_>, budget: Budget) -> (Vec<Piece>, Tokens) {
    let list = changes::list(outline, 0..outline.steps.len().saturating_sub(1), list_allowance(budget));
    let tokens = RECORD_TOKENS + Piece::tokens(&list, outline.conversation);
    (list, tokens)
}

pub(crate) fn list_allowance(budget: Budget) -> Tokens {
    (budget.target * LIST_PERCENT / 100).clamp(MIN_LIST, MAX_LIST).min(budget.limit / 8)
}
