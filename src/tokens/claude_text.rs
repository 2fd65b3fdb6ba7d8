//! Claude's tokenizer is not public. Its count is estimated from OpenAI's tokens, some of which it splits further.

use pleat_strategies::Tokens;

use super::framing::ClaudeText;

/// Longer words are the first that a smaller vocabulary splits.
const SHORT_WORD: usize = 7;

pub(super) fn estimate(text: &str, dense: bool) -> Tokens {
    let (encoding, weights) = (bpe_openai::o200k_base(), if dense { ClaudeText::DENSE } else { ClaudeText::CLASSIC });
    let tokens = encoding.encode(text).into_iter().map(|token| 1.0 + extra(encoding.bpe.token_bytes(token), &weights));
    (tokens.sum::<f64>() * weights.scale).round() as Tokens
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
