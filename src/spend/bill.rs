//! Works out what a round-trip is billed for, and estimates the usage where the reply lacks it.

use std::sync::Arc;

use pleat_strategies::Tokens;

use super::cost_split::PromptParts;
use super::price_list::TokenPrices;
use super::{Miss, Outcome, PriceList, RoundTrip, ToolUse, UsageForecast, WorkTimes};
use pleat_engine::ReplyAnalysis;
use pleat_wire::prices::Money;
use pleat_wire::{Charge, Reply, Usage};

const OUTPUT_BYTES_PER_TOKEN: usize = 4;
const MAX_TOOLS: usize = 512;
const MAX_TOOL_NAME: usize = 100;

pub struct Bill<'a> {
    /// `None` if the provider did not accept the request.
    pub reply: Option<&'a Reply>,
    /// The charges for earlier attempts.
    pub wasted: Vec<Charge>,
    pub forecast: &'a UsageForecast,
    pub times: WorkTimes,
    pub analysis: &'a ReplyAnalysis,
}

impl Bill<'_> {
    /// Fills in the record's sizes and cost, and returns what each tool cost.
    pub fn fill_in(self, record: &mut RoundTrip, prices: &PriceList<'_>) -> Vec<ToolUse> {
        let analysis = self.analysis;
        record.received = analysis.received;
        record.sections = analysis.sections;
        record.prompt_parts = Some(PromptParts { fixed: analysis.fixed, repeated: analysis.repeated });
        record.window = analysis.window;
        record.set_alternatives(analysis.alternatives);
        record.miss = analysis.miss.map(|(reason, tokens)| Miss { reason, tokens, cost: Money(0) });
        record.pause_ms = analysis.pause;
        record.tool_changes.clone_from(&analysis.tool_changes);
        let mut charges = self.reply.map(|reply| self.charges(record, reply)).unwrap_or_default();
        charges.extend(self.wasted);
        charges.iter_mut().for_each(|it| it.terms.has_regional_endpoint = self.forecast.terms.has_regional_endpoint);
        record.set_charges(charges);
        let quote = prices.price(record);
        let Some(reply) = self.reply else { return Vec::new() };
        let tools = analysis.tools.iter().take(MAX_TOOLS);
        tools.map(|(name, tokens)| tool_use(name, *tokens, reply, &record.usage, quote.as_ref())).collect()
    }

    fn charges(&self, record: &mut RoundTrip, reply: &Reply) -> Vec<Charge> {
        record.set_reply_ids(reply);
        let usage = self.usage(record, reply);
        let is_complete = (reply.finished && !reply.is_pending) || reply.error.is_some();
        record.estimated = !is_complete || reply.usage != Some(usage);
        let mut charges = reply.charges(usage);
        if reply.usage.is_none() {
            charges.iter_mut().for_each(|charge| charge.terms = self.forecast.terms.clone());
        }
        charges
    }

    /// The reported usage, completed with estimates if the reply ended early.
    fn usage(&self, record: &RoundTrip, reply: &Reply) -> Usage {
        let seen = reply.output_bytes.div_ceil(OUTPUT_BYTES_PER_TOKEN) as Tokens;
        // In these cases the model has kept writing after the last output that pleat saw.
        let has_unseen_output =
            record.is_pending() || matches!(record.outcome, Outcome::Abandoned | Outcome::Unreachable);
        let output = if has_unseen_output { seen.max(self.forecast.unseen_output(self.times)) } else { seen };
        let cache_read = self.analysis.likely_cached;
        match reply.usage {
            Some(usage) if reply.finished && !reply.is_pending => usage,
            Some(mut usage) => {
                if !reply.reports_cache && !usage.touches_cache() {
                    usage.cache_read = cache_read.min(usage.input);
                    usage.input -= usage.cache_read;
                }
                Usage { output: output.max(usage.output), ..usage }
            }
            None => {
                Usage { input: self.forecast.prompt.saturating_sub(cache_read), cache_read, output, ..Usage::default() }
            }
        }
    }
}

/// Prices one tool's definition. Tools come first in a prompt, so they are the first tokens to be read from the cache
/// or written to it.
fn tool_use(name: &Arc<str>, tokens: Tokens, reply: &Reply, usage: &Usage, quote: Option<&TokenPrices>) -> ToolUse {
    let billed_as = match usage {
        Usage { cache_read: 1.., .. } => Usage { cache_read: tokens, ..Usage::default() },
        Usage { cache_write: 1.., .. } => Usage { cache_write: tokens, ..Usage::default() },
        _ => Usage { input: tokens, ..Usage::default() },
    };
    let calls = reply.calls.iter().filter(|called| **called == **name).count() as u64;
    let short = || name[..name.floor_char_boundary(MAX_TOOL_NAME)].into();
    let name = if name.len() > MAX_TOOL_NAME { short() } else { name.clone() };
    ToolUse(name, tokens, quote.map(|quote| quote.cost(&billed_as)).unwrap_or_default(), calls)
}
