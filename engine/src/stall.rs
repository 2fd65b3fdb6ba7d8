//! Detects a server that silently truncates prompts: the usage that it reports stops growing while the history grows.

use pleat_strategies::Tokens;
use serde::{Deserialize, Serialize};

use crate::models::is_plausible;

/// A history that has grown by fewer tokens than this proves nothing.
const MIN_GROWTH: Tokens = 32;
/// No model has a smaller window, so a smaller figure is never learned.
pub(crate) const MIN_WINDOW: Tokens = 1024;
/// A server that truncates keeps the prompt close to its window. If the usage falls below this percentage of its peak,
/// the server has compacted the history instead, or counts in another way.
const DEEPEST_FALL_PERCENT: Tokens = 60;

/// One prompt's size, as billed and as counted by pleat.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Measurement {
    pub billed: Tokens,
    /// pleat's count without reasoning and attachments, which a provider may leave out or count in its own way.
    pub text: Tokens,
    /// The reasoning since the user last spoke. Most providers bill only that part of the reasoning.
    pub open_reasoning: Tokens,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct UsageStall {
    #[serde(flatten)]
    last: Measurement,
    peak: Tokens,
    times: u32,
    lost: Tokens,
    /// The usage has been seen to grow with the history, so it really is a count of the prompt.
    has_tracked: bool,
}

impl UsageStall {
    pub fn after(self, next: Measurement) -> Self {
        let afresh = Self { last: next, peak: next.billed, ..Self::default() };
        if self.peak == 0 || next.billed * 100 < self.peak * DEEPEST_FALL_PERCENT {
            return afresh;
        }
        if next.open_reasoning < self.last.open_reasoning {
            return Self { has_tracked: self.has_tracked, ..afresh };
        }
        let grown = next.text.saturating_sub(self.last.text);
        let gained = next.billed.saturating_sub(self.last.billed);
        let has_grown = grown >= MIN_GROWTH;
        if has_grown && gained * 4 < grown {
            let lost = self.lost + (grown + self.last.billed).saturating_sub(next.billed);
            return Self { last: next, peak: self.peak.max(next.billed), times: self.times + 1, lost, ..self };
        }
        if self.times > 0 && next.billed <= self.peak + self.peak / 10 {
            return Self { last: next, ..self };
        }
        Self { has_tracked: is_plausible(next.billed, next.text) && (has_grown || self.has_tracked), ..afresh }
    }

    pub fn has_just_stalled(self, before: Self) -> bool {
        self.times > before.times
    }

    /// The window to which the server seems to truncate. This needs at least two stalls.
    pub fn window(self, is_known_to_cut: bool) -> Option<Tokens> {
        let is_clear = self.times >= 2 && self.lost >= (self.peak / 10).max(256);
        (is_clear && self.peak >= MIN_WINDOW && (self.has_tracked || is_known_to_cut)).then_some(self.peak)
    }
}
