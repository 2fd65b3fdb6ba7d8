//! Estimates Claude's token count, because its tokenizer is not public. The text is split into OpenAI's tokens, and
//! each is weighted by its shape.
//!
//! The weights are fitted to billed text; see `docs/counting.md`.

use std::sync::LazyLock;

use pleat_strategies::Tokens;

use super::vocabulary::O200K;

/// OpenAI ranks its tokens by frequency, and this many of the commonest are in any vocabulary.
const COMMON_TOKENS: f64 = 1000.0;
const SHORT_WORD: usize = 3;

/// How many of Claude's tokens one OpenAI token of each shape stands for. The weights from `joined` on are added to
/// that of a word or of punctuation.
struct Weights {
    word: f64,
    number: f64,
    punctuation: f64,
    line_break: f64,
    tabs: f64,
    spaces: f64,
    emoji: f64,
    /// The weight of other scripts. The billed text has few, so this is little more than a guess.
    foreign: f64,

    /// Punctuation before a word, as in `_name`.
    joined: f64,
    /// The cost of each letter after the first, in a word in capitals.
    capital: f64,
    capitalised: f64,
    /// The cost of each letter by which a capitalised word exceeds a short one.
    capitalised_letter: f64,
    /// The cost of each doubling of a word's rank.
    rarity: f64,
    /// The cost of each change of character within punctuation.
    mixed: f64,
    ends_line: f64,
}

/// The weights before Claude 4.7. They are also fitted to short requests, because there is little long text for this
/// vocabulary.
const CLASSIC: Weights = Weights {
    word: 1.007,
    number: 1.39,
    punctuation: 1.007,
    line_break: 1.34,
    tabs: 0.15,
    spaces: 0.79,
    emoji: 2.8,
    foreign: 1.15,
    joined: 0.7,
    capital: 0.32,
    capitalised: 0.036,
    capitalised_letter: 0.043,
    rarity: 0.012,
    mixed: 0.0,
    ends_line: 1.88,
};

const DENSE: Weights = Weights {
    word: 1.11,
    number: 1.17,
    punctuation: 1.18,
    line_break: 1.46,
    tabs: 0.33,
    spaces: 0.88,
    emoji: 3.18,
    foreign: 1.5,
    joined: 0.45,
    capital: 0.68,
    capitalised: 0.43,
    capitalised_letter: 0.175,
    rarity: 0.199,
    mixed: 0.25,
    ends_line: 0.9,
};

/// Each token's weight in thousandths, by rank, for the classic vocabulary and for the dense one.
static THOUSANDTHS: LazyLock<Vec<[u32; 2]>> = LazyLock::new(|| {
    let of_token =
        |rank, token: &[u8]| [CLASSIC, DENSE].map(|weights| (weights.of(token, rank) * 1000.0).round() as u32);
    O200K.tokens().map(|(rank, token)| of_token(rank, &token)).collect()
});

pub(super) fn load() {
    LazyLock::force(&THOUSANDTHS);
}

pub(super) fn estimate(text: &str, dense: bool) -> Tokens {
    let weights = O200K.ranks(text).filter_map(|rank| THOUSANDTHS.get(rank as usize));
    let thousandths: Tokens = weights.map(|both| Tokens::from(both[usize::from(dense)])).sum();
    (thousandths + 500) / 1000
}

impl Weights {
    fn of(&self, token: &[u8], rank: u32) -> f64 {
        let core = token.trim_ascii();
        match core {
            [] if token.contains(&b'\n') || token.contains(&b'\r') => self.line_break,
            [] if token.contains(&b'\t') => self.tabs,
            [] => self.spaces,
            _ if core.iter().any(|&byte| byte >= 0xf0) => self.emoji,
            _ if !core.is_ascii() => self.foreign,
            [.., last] if last.is_ascii_alphabetic() => self.of_word(token, rank),
            _ if core.iter().all(u8::is_ascii_digit) => self.number,
            _ => {
                let changes = core.windows(2).filter(|pair| pair[0] != pair[1]).count();
                self.punctuation
                    + self.mixed * changes as f64
                    + if token.ends_with(b"\n") { self.ends_line } else { 0.0 }
            }
        }
    }

    fn of_word(&self, token: &[u8], rank: u32) -> f64 {
        let letters = token.iter().filter(|byte| byte.is_ascii_alphabetic()).count();
        let capitals = token.iter().filter(|byte| byte.is_ascii_uppercase()).count();
        let is_joined = token.first().is_some_and(|first| !first.is_ascii_alphabetic() && *first != b' ');
        let word = self.word + if is_joined { self.joined } else { 0.0 };
        if capitals == letters && letters > 1 {
            return word + self.capital * (letters - 1) as f64;
        }
        let capitalised = self.capitalised + self.capitalised_letter * letters.saturating_sub(SHORT_WORD) as f64;
        let doublings = (f64::from(rank + 1) / COMMON_TOKENS).log2().max(0.0);
        word + if capitals > 0 { capitalised } else { 0.0 }
            + if letters >= SHORT_WORD { self.rarity * doublings } else { 0.0 }
    }
}
