//! Turns pleat's own counts into the provider's, and says how much room there is.

use pleat_strategies::{Budget, Pressure, Tokens};
use serde::{Deserialize, Serialize};

use super::Compaction;
use crate::models::ratio_of;
use crate::runtime::{Millis, SECOND};

/// The reply's share of the window when the request has no cap.
const USUAL_REPLY: Tokens = 4096;
/// With less room than this, the system prompt and tools have filled the window by themselves.
const SMALLEST_ROOM: Tokens = 64;
/// Bytes on the wire per token of history, on the safe side.
const WIRE_BYTES_PER_TOKEN: u64 = 6;
/// Caches that must be asked for last five minutes. The automatic ones promise little, but are gone after an hour.
const MARKED_CACHE_SECS: u64 = 300;
const AUTOMATIC_CACHE_SECS: u64 = 3600;

/// A prompt's size by the provider's count and by pleat's.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Anchor {
    pub billed: Tokens,
    pub counted: Tokens,
}

pub(super) struct Sizing {
    pub ratio: f64,
    /// The truth about a prefix of what is being sent.
    pub anchor: Option<Anchor>,
}

impl Sizing {
    pub fn new(ratio: f64) -> Self {
        Self { ratio, anchor: None }
    }

    pub fn scaled(&self, counted: Tokens) -> Tokens {
        (counted as f64 * self.ratio).round() as Tokens
    }

    pub fn unscaled(&self, billed: Tokens) -> Tokens {
        (billed as f64 / self.ratio) as Tokens
    }

    /// Only what was added since the anchor is estimated.
    pub fn estimate(&self, counted: Tokens) -> Tokens {
        match self.anchor {
            Some(anchor) => (anchor.billed + self.scaled(counted)).saturating_sub(self.scaled(anchor.counted)),
            None => self.scaled(counted),
        }
    }
}

impl Compaction {
    /// Takes the last reported size for the truth, as long as what is sent still begins with what it measured.
    pub(super) fn reanchor(&mut self) {
        let Some((tip, anchor)) = self.tip().and_then(|tip| Some((tip, tip.anchor?))) else { return };
        let holds = tip.is_extended_by(&self.sent);
        self.sizing.anchor = holds.then_some(anchor);
        self.sizing.ratio = ratio_of(anchor.billed, anchor.counted).unwrap_or(self.sizing.ratio);
    }

    /// The size of what would be sent now, by the provider's count.
    pub fn size(&self) -> Tokens {
        self.sizing.estimate(self.sent.tokens())
    }

    pub fn received_size(&self) -> Tokens {
        (self.size() + self.sizing.scaled(self.received.tokens()))
            .saturating_sub(self.sizing.scaled(self.sent.tokens()))
    }

    pub(super) fn size_at_most(&self) -> Tokens {
        self.sizing.estimate(self.sent.tokens_at_most())
    }

    pub(super) fn fixed_size(&self) -> Tokens {
        self.sizing.scaled(self.received.fixed_tokens())
    }

    /// For a prompt of this size.
    pub(super) fn pressure(&self, size: Tokens) -> Pressure {
        let mut pressure = Pressure::default();
        pressure.history = size.saturating_sub(self.fixed_size());
        pressure.thresholds = self.context.thresholds;
        pressure.room = self.room(|reserve| reserve);
        pressure.carried = self.tip().filter(|tip| tip.is_extended_by(&self.sent)).map_or(0, |tip| tip.carried);
        pressure.cache = self.facts.prices("", size).and_then(|prices| prices.cache_terms()).unwrap_or_default();
        pressure.cache_expired = self.tip().is_some_and(|tip| self.context.now - tip.at > self.cache_lifetime());
        pressure
    }

    /// The trigger's budget with the true limit. Without a cap the reserve is only a guess, and not worth the user's
    /// words. Where nothing can fit, they are left alone, too, and the provider has the last word.
    pub(super) fn with_limit(&self, budget: Budget) -> Budget {
        let has_cap = self.received.options.cap.is_some();
        match self.room(|reserve| if has_cap { reserve } else { reserve / 4 }) {
            Some(room) if room >= SMALLEST_ROOM => Budget::new(budget.target, room - room / 100),
            _ => Budget::new(budget.target, Tokens::from(u32::MAX)),
        }
    }

    fn room(&self, reserved: impl Fn(Tokens) -> Tokens) -> Option<Tokens> {
        let fixed = self.fixed_size();
        let in_window = self.facts.window().map(|window| {
            let free = window.saturating_sub(fixed);
            let cap = self.received.options.cap.as_ref().map_or(USUAL_REPLY, |cap| cap.tokens);
            free - reserved(cap.min(window / 4).min(free / 2))
        });
        let others = [self.context.budget, self.facts.most_bytes.map(|bytes| bytes / WIRE_BYTES_PER_TOKEN)];
        others.into_iter().flatten().map(|tokens| tokens.saturating_sub(fixed)).chain(in_window).min()
    }

    pub(super) fn caches_on_request(&self) -> bool {
        self.received.api.dialect().caches_on_request(&self.context.model.name, &self.context.host)
    }

    pub(super) fn cache_lifetime(&self) -> Millis {
        let asked = self.received.options.cache_lifetime_secs.max(self.received.load().cache_lifetime_secs);
        let usual = if self.caches_on_request() { MARKED_CACHE_SECS } else { AUTOMATIC_CACHE_SECS };
        asked.unwrap_or(usual).min(u32::MAX.into()) as Millis * SECOND
    }
}
