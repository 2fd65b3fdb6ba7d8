//! What pleat has learned about one model from its upstream: the listing, the lessons and the token ratios. It is
//! stored as JSON, so new fields need defaults.

use pleat_strategies::Tokens;
use serde::{Deserialize, Serialize};

use super::lessons::Lessons;
use super::ratios::Ratios;
use pleat_wire::listing::Server;
use pleat_wire::prices::Prices;
use pleat_wire::time::Millis;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Learned {
    pub listed: Listed,
    pub lessons: Lessons,
    pub ratios: Ratios,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Listed {
    pub server: Server,
    pub window: Option<Tokens>,
    pub max_output: Option<Tokens>,
    pub prices: Option<Prices>,
    pub repository: Option<String>,
}

impl Learned {
    /// Merges in what another process has learned.
    pub fn merge(&mut self, theirs: Self, now: Millis) {
        self.lessons.merge(theirs.lessons, now);
        self.ratios.merge(theirs.ratios);
    }
}
