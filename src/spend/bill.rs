//! Prices a round-trip.

use std::sync::Arc;

use pleat_strategies::Tokens;

use super::{Miss, Purpose, RoundTrip, ToolUse};
use crate::engine::{MissReason, Settlement};
use crate::models::Facts;
use crate::prices::{Money, Prices};
use crate::wire::{Reply, Usage};

const OUTPUT_BYTES_PER_TOKEN: usize = 4;
const MOST_TOOLS: usize = 512;
const LONGEST_TOOL_NAME: usize = 100;

pub struct Bill<'a> {
    /// `None` if the provider did not take the request.
    pub reply: Option<&'a Reply>,
    /// What was billed for earlier attempts.
    pub wasted: &'a [Usage],
    pub facts: Option<&'a Facts>,
    /// The size of the prompt, in case the reply does not say.
    pub prompt: Tokens,
    pub settlement: &'a Settlement,
}

impl Bill<'_> {
    /// Fills in the record's sizes and money, and returns what each tool cost.
    pub fn fill_in(&self, record: &mut RoundTrip) -> Vec<ToolUse> {
        record.received = self.settlement.received;
        record.sections = self.settlement.sections;
        record.window = self.settlement.window;
        record.cost = Some(Money(0));
        let tools = self.reply.map(|reply| self.price(record, reply)).unwrap_or_default();
        for wasted in self.wasted {
            let cost = self.prices("", wasted).map(|prices| prices.cost(wasted));
            record.usage += *wasted;
            record.cost = record.cost.map(|own| Money(own.0 + cost.unwrap_or_default().0));
        }
        tools
    }

    fn price(&self, record: &mut RoundTrip, reply: &Reply) -> Vec<ToolUse> {
        let (usage, is_estimate) = self.usage(reply);
        let prices = self.prices(&reply.service_tier, &usage);
        let cost_of = |usage: &Usage| Some(self.prices(&reply.service_tier, usage)?.cost(usage));
        record.usage = usage;
        record.estimated = is_estimate;
        record.cost = reply.cost_usd.map(|usd| Money::from_usd(usd).for_one_trip()).or(cost_of(&usage));
        record.beyond_window = self.settlement.is_beyond_window;
        record.saved = match self.settlement.without_pleat.as_ref().and_then(cost_of).zip(cost_of(&usage)) {
            _ if record.purpose != Purpose::Call => Money(-record.cost.unwrap_or_default().0),
            Some((without, with)) if !record.beyond_window => Money(without.0 - with.0),
            _ => Money(0),
        };
        record.miss = self.settlement.miss.map(|(reason, tokens)| miss(reason, tokens, &usage, prices));
        let tools = self.settlement.tools.iter().take(MOST_TOOLS);
        tools.map(|(name, tokens)| tool_use(name, *tokens, reply, &usage, prices)).collect()
    }

    fn prices(&self, service_tier: &str, usage: &Usage) -> Option<Prices> {
        self.facts?.prices(service_tier, usage.prompt())
    }

    /// The reported usage, filled in by estimates where the reply ended without it. Also tells whether it was.
    fn usage(&self, reply: &Reply) -> (Usage, bool) {
        let output = reply.output_bytes.div_ceil(OUTPUT_BYTES_PER_TOKEN) as Tokens;
        let cache_read = self.settlement.likely_cached;
        match reply.usage {
            Some(usage) if reply.finished || usage.output >= output => {
                (usage, !reply.finished && reply.error.is_none())
            }
            Some(usage) => (Usage { output, ..usage }, true),
            None => {
                (Usage { input: self.prompt.saturating_sub(cache_read), cache_read, output, ..Usage::default() }, true)
            }
        }
    }
}

fn miss(reason: MissReason, tokens: Tokens, usage: &Usage, prices: Option<Prices>) -> Miss {
    let written = tokens.min(usage.cache_write);
    let paid = Usage { input: tokens - written, cache_write: written, ..Usage::default() };
    let if_hit = Usage { cache_read: tokens, ..Usage::default() };
    Miss {
        reason,
        tokens,
        cost: Money(prices.map_or(0, |prices| prices.cost(&paid).0 - prices.cost(&if_hit).0).max(0)),
    }
}

/// Tools stand first in a prompt, so they are the first to be read from the cache, or written to it.
fn tool_use(name: &Arc<str>, tokens: Tokens, reply: &Reply, usage: &Usage, prices: Option<Prices>) -> ToolUse {
    let carried = match usage {
        Usage { cache_read: 1.., .. } => Usage { cache_read: tokens, ..Usage::default() },
        Usage { cache_write: 1.., .. } => Usage { cache_write: tokens, ..Usage::default() },
        _ => Usage { input: tokens, ..Usage::default() },
    };
    let calls = reply.calls.iter().filter(|called| **called == **name).count() as u64;
    let short = || name[..name.floor_char_boundary(LONGEST_TOOL_NAME)].into();
    let name = if name.len() > LONGEST_TOOL_NAME { short() } else { name.clone() };
    ToolUse(name, tokens, prices.map(|prices| prices.cost(&carried)).unwrap_or_default(), calls)
}
