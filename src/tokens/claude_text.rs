//! Claude's tokenizer is not public, so its counts are estimated from OpenAI's.

use pleat_strategies::Tokens;

pub(super) fn estimate(text: &str, dense: bool) -> Tokens {
    let tokens = bpe_openai::o200k_base().count(text) as f64 * 1.08;
    (tokens * if dense { 1.3 } else { 1.0 }).round() as Tokens
}
