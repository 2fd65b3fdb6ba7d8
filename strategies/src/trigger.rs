//! Decides when to cut and how deeply. Cached tokens cost a tenth of fresh ones, so cuts are rare and deep.

use serde::Serialize;

use crate::Tokens;

/// The size that a cut should leave the history at.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Budget {
    /// The size to aim for.
    pub target: Tokens,
    /// The size that must not be exceeded. The newest step and the user's words are shortened only to stay within this.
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
    /// Also cut when that is cheaper than resending the history.
    Cost,
    /// Only observe.
    Off,
}

/// When a cut is due, and what it keeps.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Thresholds {
    /// The percentage of the room at which a cut for the window is due. `cut_to` is the percentage that it keeps.
    pub cut_at: u64,
    pub cut_to: u64,
    /// The most that a cut for the window keeps, however large the room.
    pub most_kept: Option<Tokens>,
    /// The tokens that a cut for cost keeps, if the window allows.
    pub keep: Tokens,
    /// A cut for cost waits until resending the excess has cost this percentage of rewriting the cache.
    pub patience: u64,
}

impl Default for Thresholds {
    /// Harnesses start their own compaction at about 90% of the window.
    fn default() -> Self {
        Self { cut_at: 80, cut_to: 40, most_kept: Some(40_000), keep: 19_000, patience: 420 }
    }
}

/// The inputs to a trigger's decision.
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct Pressure {
    /// The size of the history as it would be sent now.
    pub history: Tokens,
    /// The window minus the system prompt, the tools and the reply, or `None` while the window is unknown.
    pub room: Option<Tokens>,
    /// The sum of [`Pressure::excess`] over the requests since the last cut.
    pub carried: Tokens,
    /// The tokens of older steps that the last cut for cost kept, or would have kept. The user's words can make this
    /// far more than the target.
    pub stays: Tokens,
    pub cache: CacheTerms,
    /// Whether the provider's cache has expired, so that the next request pays for the whole history anyway.
    pub cache_expired: bool,
    pub thresholds: Thresholds,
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
        let nears_window = pressure.room.is_some_and(|room| pressure.history > room * pressure.thresholds.cut_at / 100);
        let is_due = match self {
            Self::Window => nears_window,
            Self::Cost => nears_window || pressure.cut_pays(),
            Self::Off => false,
        };
        is_due.then(|| self.budget(pressure))
    }

    /// The budget that a cut would have now, due or not.
    pub fn budget(self, pressure: &Pressure) -> Budget {
        let Thresholds { cut_to, most_kept, keep, .. } = pressure.thresholds;
        let for_window = pressure.room.map_or(keep, |room| room * cut_to / 100);
        let target =
            if self == Self::Cost { for_window.min(keep) } else { for_window.min(most_kept.unwrap_or(for_window)) };
        Budget::new(target, pressure.room.unwrap_or(Tokens::from(u32::MAX)))
    }
}

impl Pressure {
    /// The tokens that a cut for cost would save on this request.
    pub fn excess(&self) -> Tokens {
        self.history.saturating_sub(self.kept())
    }

    /// Corrects the pressure once a plan has shown how much a cut keeps. A history grows about evenly, so the tokens
    /// carried scale with the square of the excess.
    #[must_use]
    pub fn knowing_what_stays(self, stays: Tokens) -> Self {
        let known = Self { stays, ..self };
        let share = (known.excess() as f64 / self.excess().max(1) as f64).min(1.0);
        let carried =
            if known.kept() > self.kept() { self.carried as f64 * share * share } else { self.carried as f64 };
        Self { carried: carried as Tokens, ..known }
    }

    fn kept(&self) -> Tokens {
        self.thresholds.keep.max(self.stays)
    }

    /// Whether a cut is cheaper. This is the rent-or-buy problem: the conversation's length is unknown, but cutting
    /// once the rent has matched the price of a rewrite is never much worse than the best choice.
    fn cut_pays(&self) -> bool {
        let rent = (self.carried + self.excess()) as f64 * self.cache.read;
        let rewrite = self.kept() as f64 * (self.cache.write - self.cache.read).max(0.0);
        let patience = self.thresholds.patience as f64 / 100.0;
        self.excess() >= self.thresholds.keep / 2 && (self.cache_expired || rent >= patience * rewrite)
    }
}
