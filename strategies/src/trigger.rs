//! When to cut, and how deep. Cached tokens cost a tenth of fresh ones, so cuts are rare and deep.

use serde::Serialize;

use crate::Tokens;

/// Harnesses start their own compaction at about 90% of the window.
const CUT_AT_PERCENT: Tokens = 80;
const CUT_TO_PERCENT: Tokens = 40;
/// What a cut for cost keeps, where the window allows it.
const COST_TARGET: Tokens = 19_000;
/// A cut for cost waits until carrying the excess has cost this many rewrites.
const REWRITES_OF_RENT: f64 = 1.6;

/// The size that a cut should leave the history at.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Budget {
    /// What to aim for.
    pub target: Tokens,
    /// What must not be passed. The newest step and the user's words yield only to this.
    pub limit: Tokens,
}

impl Budget {
    pub fn new(target: Tokens, limit: Tokens) -> Self {
        Self { target: target.min(limit), limit }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Trigger {
    /// Cut when the history nears the window.
    Window,
    /// Also cut when that is cheaper than carrying the history on.
    Cost,
    /// Only observe.
    Off,
}

/// What a trigger goes by.
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct Pressure {
    /// The history as it would be sent now.
    pub history: Tokens,
    /// The window less the system prompt, the tools and the reply; `None` while the window is unknown.
    pub room: Option<Tokens>,
    /// The sum of [`Pressure::excess`] over the requests since the last cut.
    pub carried: Tokens,
    pub cache: CacheTerms,
    /// The provider no longer holds this history, so the next request pays for all of it anyway.
    pub cache_expired: bool,
}

/// The prices of a cached and of a newly cached token, as multiples of the input price.
#[derive(Debug, Clone, Copy)]
pub struct CacheTerms {
    pub read: f64,
    pub write: f64,
}

impl Default for CacheTerms {
    fn default() -> Self {
        Self { read: 0.1, write: 1.25 }
    }
}

impl Trigger {
    pub fn name(self) -> &'static str {
        match self {
            Self::Window => "window",
            Self::Cost => "cost",
            Self::Off => "off",
        }
    }

    /// The budget for a cut, if one is due.
    pub fn due(self, pressure: &Pressure) -> Option<Budget> {
        let nears_window = pressure.room.is_some_and(|room| pressure.history > room * CUT_AT_PERCENT / 100);
        let is_due = match self {
            Self::Window => nears_window,
            Self::Cost => nears_window || pressure.cut_pays(),
            Self::Off => false,
        };
        is_due.then(|| self.budget(pressure))
    }

    /// The budget that a cut would have now, due or not.
    pub fn budget(self, pressure: &Pressure) -> Budget {
        let for_window = pressure.room.map_or(COST_TARGET, |room| room * CUT_TO_PERCENT / 100);
        let target = if self == Self::Cost { for_window.min(COST_TARGET) } else { for_window };
        Budget::new(target, pressure.room.unwrap_or(Tokens::from(u32::MAX)))
    }
}

impl Pressure {
    /// The tokens that a cut for cost would save on this request.
    pub fn excess(&self) -> Tokens {
        self.history.saturating_sub(COST_TARGET)
    }

    /// Rent or buy: nobody knows how long the conversation will go on, but cutting once the rent has matched the
    /// price of a rewrite is never much worse than knowing.
    fn cut_pays(&self) -> bool {
        let rent = (self.carried + self.excess()) as f64 * self.cache.read;
        let rewrite = COST_TARGET as f64 * (self.cache.write - self.cache.read).max(0.0);
        self.excess() >= COST_TARGET / 2 && (self.cache_expired || rent >= REWRITES_OF_RENT * rewrite)
    }
}
