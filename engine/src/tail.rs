//! Hashes of the end of a history, from which a later request can tell how many items the harness has rewritten.

use pleat_wire::prompt::Prompt;
use serde::{Deserialize, Serialize};

/// The distances from the end, in items, at which the history's hash is kept. Stored states depend on this list.
const DISTANCES: [usize; 20] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 32, 48, 64, 256, 1024];
const REMEMBERED_REWRITES: usize = 8;
/// A rewrite of up to `SHALLOW_REWRITE` items is expected to happen again. A deeper one is expected again only once it
/// has recurred. Beyond `MAX_EXPECTED_REWRITE`, as when a harness clears old results, a cut could not avoid it anyway.
const SHALLOW_REWRITE: usize = 16;
const MAX_EXPECTED_REWRITE: usize = 64;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct TailHashes(Vec<u32>);

/// How many of its predecessor's items each of the last few requests rewrote, newest last.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Rewrites(Vec<usize>);

impl TailHashes {
    pub fn of(prompt: &Prompt) -> Self {
        let hash = |distance: usize| Some(prompt.chain(prompt.items().len().checked_sub(distance)?)? as u32);
        Self(DISTANCES.into_iter().map_while(hash).collect())
    }

    /// Returns a lower bound on how many of the history's `items` the prompt starts with. A state without hashes was
    /// found by the key of its whole history, so all of it is shared.
    pub fn shared_with(&self, items: usize, prompt: &Prompt) -> usize {
        let lengths = DISTANCES.into_iter().map_while(|distance| items.checked_sub(distance));
        let mut known = lengths.zip(&self.0);
        let shared = known.find(|&(length, &hash)| prompt.chain(length).is_some_and(|chain| chain as u32 == hash));
        shared.map_or(if self.0.is_empty() { items.min(prompt.items().len()) } else { 0 }, |(length, _)| length)
    }
}

impl Rewrites {
    pub fn push(&mut self, depth: usize) {
        self.0.push(depth);
        self.0.drain(..self.0.len().saturating_sub(REMEMBERED_REWRITES));
    }

    /// The number of items at the end of the history that the next request is likely to rewrite.
    pub fn depth(&self) -> usize {
        let recurs = |depth: usize| {
            self.0.iter().filter(|&&other| other > SHALLOW_REWRITE).count() > 1 && depth <= MAX_EXPECTED_REWRITE
        };
        self.0.iter().copied().filter(|&depth| depth <= SHALLOW_REWRITE || recurs(depth)).max().unwrap_or(0)
    }

    /// Whether the harness rewrites the end so often that caching a whole request does not pay.
    pub fn are_frequent(&self) -> bool {
        self.0.iter().filter(|&&depth| depth == 0).count() * 4 < self.0.len()
    }
}
