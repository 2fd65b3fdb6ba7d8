//! Estimates the usage of a simulated prompt from the usage of the prompt that was really sent.

use pleat_strategies::Tokens;
use pleat_wire::Usage;
use pleat_wire::prompt::Prompt;

use crate::RequestState;
use crate::lineage::opening_items;

/// Counts the history before the model's first reply. Neither a cut nor a harness's compaction removes that part.
pub(super) fn opening_tokens(prompt: &Prompt) -> Tokens {
    prompt.tokens_from(0).saturating_sub(prompt.tokens_from(opening_items(prompt)))
}

/// Whether a prompt that extended the previous request would have found that request in the provider's cache.
pub(super) fn would_hit(request: &RequestState, usage: Usage) -> bool {
    request.previous_at_same_model().is_some_and(|last| {
        let rewritten = last.received_tokens.saturating_sub(request.repeated_size());
        let did_hit = usage.cache_read * 2 + rewritten >= last.sent_tokens || request.previous_if_same_cut().is_none();
        let is_cached = usage.touches_cache() || last.is_cached;
        is_cached && did_hit && !request.cache_has_expired() && request.harness_change(last).is_none()
    })
}

/// Returns `usage` as it would be for a prompt of `size` tokens. That prompt reads `repeated` tokens from the cache or,
/// if that is `None`, as many as the real prompt did.
pub(super) fn resized(request: &RequestState, usage: Usage, size: Tokens, repeated: Option<Tokens>) -> Usage {
    let prompt = (usage.prompt() + size).saturating_sub(request.size());
    let cache_read = repeated.unwrap_or(usage.cache_read).min(prompt);
    let cache_write = if usage.cache_write > 0 { prompt - cache_read } else { 0 };
    let cache_write_long = if usage.cache_write_long > 0 { cache_write } else { 0 };
    Usage { input: prompt - cache_read - cache_write, cache_read, cache_write, cache_write_long, ..usage }
}
