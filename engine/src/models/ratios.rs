//! The ratio of the provider's token count to pleat's, for a conversation that has not yet had a reply.
//!
//! Each client has its own ratio. It is the median over the client's latest conversations, so one outlier cannot move
//! it.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use pleat_strategies::Tokens;
use serde::{Deserialize, Serialize};

/// In a smaller request, the provider's unknown formatting tokens would distort the ratio.
const MIN_SAMPLE_TOKENS: Tokens = 512;
const RATIOS: RangeInclusive<f64> = 0.5..=3.0;
/// A reported size below this fraction of pleat's count cannot be a count of the whole prompt.
const IMPLAUSIBLE_RATIO: f64 = 0.4;
const MAX_SAMPLES: usize = 5;
/// With fewer samples than this, the missing ones count as a ratio of 1.
const MIN_SAMPLES: usize = 3;

/// The ratios that each client's conversations have shown, oldest first.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Ratios(BTreeMap<String, Vec<RatioSample>>);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct RatioSample {
    conversation: String,
    /// The id of the counter that produced pleat's count.
    counter: u64,
    ratio: f64,
}

pub fn is_plausible(billed: Tokens, counted: Tokens) -> bool {
    billed as f64 >= counted as f64 * IMPLAUSIBLE_RATIO
}

/// Returns the ratio for one request, or `None` if the request is too small or the provider's count is implausible.
pub fn ratio_of(billed: Tokens, counted: Tokens) -> Option<f64> {
    (counted >= MIN_SAMPLE_TOKENS && is_plausible(billed, counted))
        .then(|| within_bounds(billed as f64 / counted as f64))
}

fn within_bounds(ratio: f64) -> f64 {
    ratio.clamp(*RATIOS.start(), *RATIOS.end())
}

impl Ratios {
    pub fn get(&self, client: &str, counter: u64) -> f64 {
        let samples = self.0.get(client).into_iter().flatten().filter(|sample| sample.counter == counter);
        let mut ratios: Vec<f64> = samples.map(|sample| sample.ratio).collect();
        ratios.resize(ratios.len().max(MIN_SAMPLES), 1.0);
        ratios.sort_by(f64::total_cmp);
        within_bounds(ratios[(ratios.len() - 1) / 2])
    }

    pub fn add(&mut self, client: &str, conversation: &str, counter: u64, ratio: f64) {
        let samples = self.0.entry(client.to_owned()).or_default();
        samples.retain(|sample| sample.conversation != conversation);
        samples.push(RatioSample { conversation: conversation.to_owned(), counter, ratio });
        samples.drain(..samples.len().saturating_sub(MAX_SAMPLES));
    }

    pub fn clients(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// Adds the clients that only another process has seen.
    pub fn merge(&mut self, theirs: Self) {
        for (client, samples) in theirs.0 {
            self.0.entry(client).or_insert(samples);
        }
    }
}
