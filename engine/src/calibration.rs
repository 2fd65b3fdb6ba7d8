//! Converts pleat's own token counts into estimates of the provider's counts.

use pleat_strategies::Tokens;
use serde::{Deserialize, Serialize};

/// A prompt's size by the provider's count and by pleat's.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Anchor {
    pub billed: Tokens,
    pub counted: Tokens,
}

pub(crate) struct Calibration {
    pub ratio: f64,
    /// The provider's own count for a prefix of the prompt that is being sent.
    pub anchor: Option<Anchor>,
}

impl Calibration {
    pub fn scaled(&self, counted: Tokens) -> Tokens {
        (counted as f64 * self.ratio).round() as Tokens
    }

    pub fn unscaled(&self, billed: Tokens) -> Tokens {
        (billed as f64 / self.ratio) as Tokens
    }

    /// Estimates the provider's count. With an anchor, only the tokens added since then are estimated.
    pub fn estimate(&self, counted: Tokens) -> Tokens {
        match self.anchor {
            Some(anchor) => (anchor.billed + self.scaled(counted)).saturating_sub(self.scaled(anchor.counted)),
            None => self.scaled(counted),
        }
    }
}
