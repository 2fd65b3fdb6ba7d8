//! A simulation of a provider's prefix cache, in which nothing expires.

use std::collections::HashSet;

use pleat_strategies::Tokens;

use pleat_wire::Usage;
use pleat_wire::prompt::Prompt;

const MIN_CACHED_TOKENS: Tokens = 1024;

#[derive(Default)]
pub(super) struct SimulatedCache {
    prompts: HashSet<(u64, u128)>,
}

impl SimulatedCache {
    /// Bills a request and caches its prompt. A cache that `uses_marks` stores only the whole prompt, and any other
    /// also stores each of its prefixes.
    pub fn bill(&mut self, request: &Prompt, output: Tokens, uses_marks: bool) -> Usage {
        let prompt = request.tokens();
        let items = request.items();
        let fixed = request.fixed_digest(true) ^ request.fixed_digest(false);
        let hit = items.iter().rposition(|entry| self.prompts.contains(&(fixed, entry.chain)));
        let cache_read = hit.map_or(0, |hit| prompt.saturating_sub(request.tokens_from(hit + 1)));
        let cache_read = if cache_read < MIN_CACHED_TOKENS { 0 } else { cache_read };
        if prompt < MIN_CACHED_TOKENS {
            return Usage { input: prompt, output, ..Usage::default() };
        }
        let first_stored = if uses_marks { items.len().saturating_sub(1) } else { hit.unwrap_or(0) };
        self.prompts.extend(items[first_stored..].iter().map(|entry| (fixed, entry.chain)));
        Usage { cache_read, cache_write: prompt - cache_read, output, ..Usage::default() }
    }
}
