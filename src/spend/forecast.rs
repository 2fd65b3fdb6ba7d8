//! Estimates a request's usage and cost before its reply, for reservations and for replies that never finish.

use std::time::Duration;

use pleat_strategies::Tokens;

use pleat_engine::models::ModelFacts;
use pleat_wire::prices::Money;
use pleat_wire::{Options, Terms, Usage};

/// The output tokens that are reserved for a reply with no known limit. Few replies are longer, whatever their cap.
const LONG_REPLY_TOKENS: Tokens = 32_768;
/// The output tokens that are booked for a reply that had no cap and was never received.
const TYPICAL_REPLY_TOKENS: Tokens = 4096;
/// The assumed speed of a model that reasons without streaming anything.
const TOKENS_PER_SECOND: Tokens = 100;
/// Substrings of the names of models that never reason, so that their silence costs nothing.
const WITHOUT_REASONING: [&str; 3] = ["gpt-3.5", "gpt-4", "gemini-2.0-flash"];
/// The longest cache lifetime that is billed at the ordinary price of a write.
const SHORT_CACHE_SECS: u64 = 30 * 60;

#[derive(Clone, Default)]
pub struct UsageForecast {
    pub prompt: Tokens,
    pub terms: Terms,
    has_cap: bool,
    longest_reply: Tokens,
    choices: u64,
    is_streamed: bool,
    never_reasons: bool,
    buys_long_cache: bool,
}

/// How long the provider has worked on a request.
#[derive(Clone, Copy, Default)]
pub struct WorkTimes {
    pub whole: Duration,
    /// The part of that time in which the model may have been reasoning. Any other silence in a stream is not billed.
    pub reasoning: Duration,
}

impl UsageForecast {
    /// `cache_secs` is the longest cache lifetime that any part of the request asks for.
    pub fn new(prompt: Tokens, options: &Options, cache_secs: Option<u64>, facts: &ModelFacts) -> Self {
        let cap = options.cap.as_ref().map(|cap| cap.tokens);
        Self {
            prompt,
            terms: options.terms.clone(),
            has_cap: cap.is_some(),
            longest_reply: cap.or(facts.max_output.map(|(tokens, _)| tokens)).unwrap_or(LONG_REPLY_TOKENS),
            choices: options.more_choices + 1,
            is_streamed: options.stream && !options.is_background,
            never_reasons: WITHOUT_REASONING.iter().any(|name| options.model.contains(name)),
            buys_long_cache: cache_secs.is_some_and(|secs| secs > SHORT_CACHE_SECS),
        }
    }

    /// The forecast for a request that pleat writes itself.
    pub fn of_one_reply(prompt: Tokens, cap: Tokens) -> Self {
        Self { prompt, has_cap: true, longest_reply: cap, choices: 1, ..Self::default() }
    }

    #[must_use]
    pub fn at_regional_endpoint(self, has_regional_endpoint: bool) -> Self {
        Self { terms: Terms { has_regional_endpoint, ..self.terms }, ..self }
    }

    pub fn without_output(self) -> Self {
        Self { choices: 0, ..self }
    }

    /// The most that the request can cost, or `None` if the model has no price.
    pub fn highest_cost(&self, facts: &ModelFacts) -> Option<Money> {
        let tariff = &facts.pricing.as_ref()?.tariff;
        let reply = Usage { output: self.longest_reply.saturating_mul(self.choices), ..Usage::default() };
        let cache_write_long = if self.buys_long_cache { self.prompt } else { 0 };
        let usages =
            [Usage { input: self.prompt, ..reply }, Usage { cache_write: self.prompt, cache_write_long, ..reply }];
        // A request for a cheaper service tier may be served at the standard one.
        let standard = Terms { service: String::new(), ..self.terms.clone() };
        let costs = |terms| usages.map(|usage| tariff.token_cost(terms, self.prompt, &usage));
        [&self.terms, &standard].into_iter().flat_map(costs).max().map(Money::capped)
    }

    /// The most tokens that a model is assumed to write in this time.
    pub fn output_within(millis: u64) -> Tokens {
        millis / 1000 * TOKENS_PER_SECOND
    }

    /// A cautious estimate of the output of an abandoned reply. A provider stops a stream that nobody reads, but may
    /// write any other reply to its end.
    pub fn unseen_output(&self, times: WorkTimes) -> Tokens {
        let whole_reply = if self.has_cap { LONG_REPLY_TOKENS } else { TYPICAL_REPLY_TOKENS };
        let each = match self.is_streamed {
            true if self.never_reasons => 0,
            true => Self::output_within(times.reasoning.as_millis() as u64),
            false => Self::output_within(times.whole.as_millis() as u64).max(whole_reply),
        };
        each.min(self.longest_reply).saturating_mul(self.choices).min(u32::MAX.into())
    }
}
