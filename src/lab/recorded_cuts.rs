//! Recognises a transcript that was recorded behind pleat, and works out what its usage would have been without pleat's
//! cuts.
//!
//! The harness saves its whole history, but the provider billed the shortened one. At each cut, the billed tokens
//! therefore fall short of the text in the file.

use pleat_strategies::Tokens;
use pleat_wire::Usage;

use super::metering::{Counts, Meter};
use super::steps::TranscriptStep;

/// The shortfall that marks a cut as pleat's. Harnesses also remove text without recording it, but in 36 public
/// transcripts the shortfall was at most 24% of a long history and at most 19,000 tokens of a short one.
const MIN_SHARE_MISSING: f64 = 1.0 / 3.0;
const CERTAIN_SHORTFALL: Tokens = 20_000;
/// A step counts as a cut if its shortfall grows by at least this many tokens and by this share of the history.
const MIN_CUT: Tokens = 500;
const MIN_SHARE_CUT: f64 = 0.15;
/// A harness that clears old results by itself leaves more history than this, while pleat's cut for cost leaves less.
const MIN_LEFT_BY_TRIMMING: Tokens = 30_000;

/// The number of tokens that were cut at each step, which is 0 for most steps.
pub(super) struct RecordedCuts {
    removed: Vec<Tokens>,
    unrecorded: Tokens,
    provider_caches: bool,
}

impl RecordedCuts {
    /// Finds the cuts. Returns `None` if the bills match the file, as they do without a proxy.
    pub fn find(meter: Meter, steps: &[TranscriptStep], counts: &[Counts], harness_trims: bool) -> Option<Self> {
        let unrecorded = meter.billed(0);
        let mut removed = vec![0; steps.len()];
        let (mut shortfall_before, mut deep_cuts, mut is_certain) = (0.0, 0, false);
        for (index, (step, counts)) in steps.iter().zip(counts).enumerate() {
            let Some(usage) = step.recorded.usage else { continue };
            let expected = meter.billed(counts.prompt);
            let (history, shortfall) = ((expected - unrecorded) as f64, expected as f64 - usage.prompt() as f64);
            let gone = shortfall - shortfall_before;
            let is_cut = gone >= MIN_CUT as f64 && gone >= (history - shortfall_before) * MIN_SHARE_CUT;
            let is_harness_trim = harness_trims && usage.prompt() > unrecorded + MIN_LEFT_BY_TRIMMING;
            shortfall_before = shortfall;
            // No cut touches the system prompt and the tools, so they are still billed, and often still cached.
            if is_cut && !is_harness_trim && usage.prompt() >= unrecorded {
                removed[index] = gone as Tokens;
                if shortfall >= history * MIN_SHARE_MISSING {
                    deep_cuts += 1;
                    is_certain |= shortfall >= CERTAIN_SHORTFALL as f64 || usage.cache_read * 5 >= unrecorded * 4;
                }
            }
        }
        let provider_caches = steps.iter().filter_map(|step| step.recorded.usage).any(|usage| usage.cache_read > 0);
        (is_certain || deep_cuts > 1).then_some(Self { removed, unrecorded, provider_caches })
    }

    /// The usage that a step would have had without any cut. `before` is the uncut usage of the previous step.
    pub fn undo(&self, index: usize, billed: Usage, before: Usage, has_cache_expired: bool) -> Usage {
        let removed: Tokens = self.removed[..=index].iter().sum();
        let prompt = billed.prompt() + removed;
        let billed_before = before.prompt().saturating_sub(removed);
        let cache_read = match self.removed[index] {
            0 if billed.cache_read * 2 > self.unrecorded + billed_before => billed.cache_read + removed,
            1.. if self.provider_caches && !has_cache_expired => before.prompt().min(prompt),
            _ => billed.cache_read,
        };
        let fresh = prompt - cache_read;
        let input = if billed.cache_write > 0 { billed.input.min(fresh) } else { fresh };
        let cache_write = fresh - input;
        let cache_write_long = if billed.cache_write_long * 2 > billed.cache_write { cache_write } else { 0 };
        if removed == 0 { billed } else { Usage { input, cache_read, cache_write, cache_write_long, ..billed } }
    }
}
