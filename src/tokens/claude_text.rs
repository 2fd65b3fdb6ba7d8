//! Claude's tokenizer is not public. Its count is estimated from OpenAI's tokens, some of which it splits further.

use pleat_strategies::Tokens;

use super::framing::ClaudeText;
use super::pieces::PieceCounts;

/// Longer words are the first that a smaller vocabulary splits.
const SHORT_WORD: usize = 7;

pub(super) fn estimate(text: &str, dense: bool) -> Tokens {
    static HUNDREDTHS: [PieceCounts; 2] = [const { PieceCounts::new() }; 2];
    let encoding = bpe_openai::o200k_base();
    let weights = if dense { ClaudeText::DENSE } else { ClaudeText::CLASSIC };
    let hundredths = HUNDREDTHS[usize::from(dense)].sum(encoding, text, |piece| {
        let tokens = encoding.bpe.encode_via_backtracking(piece).into_iter();
        let estimates = tokens.map(|token| 1.0 + extra(encoding.bpe.token_bytes(token), &weights));
        (estimates.sum::<f64>() * weights.scale * 100.0).round() as u64
    });
    (hundredths + 50) / 100
}

fn extra(token: &[u8], weights: &ClaudeText) -> f64 {
    let word = token.trim_ascii();
    let letters = word.iter().filter(|byte| byte.is_ascii_alphabetic()).count();
    match word {
        [] => 0.0,
        _ if word.iter().any(|&byte| byte >= 0xf0) => weights.emoji,
        _ if !word.is_ascii() => weights.foreign,
        [first, .., last] | [first @ last] if last.is_ascii_alphabetic() => {
            let capitals = if word.iter().any(u8::is_ascii_lowercase) { 0 } else { letters.saturating_sub(2) };
            let joined = if first.is_ascii_alphabetic() { 0.0 } else { weights.joined };
            joined
                + weights.long_word_letter * letters.saturating_sub(SHORT_WORD) as f64
                + weights.capital * capitals as f64
        }
        _ if word.iter().all(u8::is_ascii_digit) => weights.number,
        _ if token.ends_with(b"\n") => weights.joined,
        _ => 0.0,
    }
}
