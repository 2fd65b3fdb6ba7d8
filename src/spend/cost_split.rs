//! Splits a round-trip's cost into history, system prompt, new input and output.

use pleat_strategies::Tokens;
use pleat_wire::Usage;
use pleat_wire::prices::Money;
use serde::{Deserialize, Serialize};

/// The parts of a cost, apart from the extra cost of a cache miss. Any remainder is fees, and tokens that are not text.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct CostSplit {
    /// Re-reading the history. Tokens that missed the cache count here at the price of a hit.
    pub history: Money,
    /// Re-reading the system prompt and the tools, priced in the same way.
    pub system: Money,
    /// Input that no earlier request has sent.
    pub new_input: Money,
    pub output: Money,
}

/// How a prompt's tokens relate to the conversation's earlier requests.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PromptParts {
    /// The tokens of the system prompt and the tools, which come first.
    pub fixed: Tokens,
    /// The number of tokens at the start of the prompt that the previous request also had.
    pub repeated: Tokens,
}

impl CostSplit {
    /// Splits `cost`, after subtracting the extra cost of a cache miss on `missed` tokens. `price` prices a part of the
    /// usage.
    pub(super) fn of(
        cost: Money,
        usage: &Usage,
        parts: PromptParts,
        (missed, miss_cost): (Tokens, Money),
        price: impl Fn(&Usage) -> Money,
    ) -> Self {
        let as_hit = (usage.cache_read + missed).min(usage.prompt());
        // Without a cache, the history is read at the price of new input.
        let uncached = parts.repeated.saturating_sub(as_hit).min(usage.input);
        let of_first = |tokens: Tokens| {
            let cache_read = tokens.min(as_hit);
            price(&Usage { cache_read, input: (tokens - cache_read).min(uncached), ..Usage::default() })
        };
        let (system, old) = (of_first(parts.fixed), of_first(usage.prompt()));
        let output = price(&Usage { output: usage.output, ..Usage::default() });
        let new_input = price(usage) - output - old - miss_cost;
        // A cost that the provider reported can be less than the sum of these parts, so cap them.
        let mut left = cost - miss_cost;
        let [output, system, history, new_input] = [output, system, old - system, new_input].map(|part| {
            let part = part.min(left).max(Money(0));
            left = left - part;
            part
        });
        Self { history, system, new_input, output }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// History, system, new input and output, where a token costs 10, or 1 from the cache, or 50 as output.
    fn split(usage: Usage, repeated: Tokens, missed: Tokens) -> [i64; 4] {
        let price = |usage: &Usage| Money((usage.input * 10 + usage.cache_read + usage.output * 50) as i64);
        let miss = (missed, Money(9 * missed as i64));
        let CostSplit { history, system, new_input, output } =
            CostSplit::of(price(&usage), &usage, PromptParts { fixed: 100, repeated }, miss, price);
        [history.0, system.0, new_input.0, output.0]
    }

    #[test]
    fn a_hit_a_miss_no_cache_and_a_first_request_each_add_up() {
        let uncached = Usage { input: 1020, output: 2, ..Usage::default() };
        assert_eq!(split(Usage { input: 20, cache_read: 1000, ..uncached }, 1000, 0), [900, 100, 200, 100]);
        assert_eq!(split(uncached, 1000, 1000), [900, 100, 200, 100]);
        assert_eq!(split(uncached, 1000, 0), [9000, 1000, 200, 100]);
        assert_eq!(split(uncached, 0, 0), [0, 0, 10_200, 100]);
    }
}
