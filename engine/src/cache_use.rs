//! Tracks whether the cache entries that pleat's own marks created were ever read, so that it can stop paying for ones
//! that are not.

use pleat_strategies::Tokens;
use pleat_wire::Usage;
use pleat_wire::prompt::Digest;
use pleat_wire::time::Millis;
use serde::{Deserialize, Serialize};

/// After `MAX_UNREAD` cache writes in a row that were never read, pleat adds no marks to the next `PAUSE_REQUESTS`
/// requests. Then it tries again.
const MAX_UNREAD: u8 = 3;
const PAUSE_REQUESTS: u8 = 30;
/// A mask of the last four requests. A cache write costs 25% more than plain input and a read saves 90%, so marks pay
/// if one request in four reads the cache.
const LAST_FOUR: u8 = 0b1111;
const MAX_SETUPS: usize = 3;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct CacheWrites {
    /// The tokens that the previous request left in the cache.
    cached: Tokens,
    unread: u8,
    unmarked: u8,
}

/// How well caching has worked for a conversation's history.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct MarkHistory {
    /// One bit for each recent request, with the newest in the lowest bit. It is set if that request could have read
    /// what the request before it cached.
    reusable: u8,
    pub(crate) writes: CacheWrites,
}

/// The last few setups with which a history was sent, newest last. A setup is a model with its tools and system prompt.
/// A harness may alternate between setups, and each has its own entry in the provider's cache.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct RecentSetups(Vec<Setup>);

/// A setup's hash, the time it was last sent, and whether it has been sent more than once.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
struct Setup(u32, Millis, bool);

/// How well caching has worked for a system prompt and tools, in requests whose history had no mark.
#[derive(Clone, Copy, Default)]
pub(crate) struct PreambleUse {
    pub seen_at: Option<Millis>,
    pub writes: CacheWrites,
    /// The number of replies seen so far. It shows which requests ran concurrently, and so could not read each other's
    /// cache writes.
    pub replies: u64,
}

/// How much of a request is worth caching.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum MarkedPart {
    #[default]
    Nothing,
    Tools,
    Preamble,
    History,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct MarkPlan {
    pub part: MarkedPart,
    /// The conversation's [`MarkHistory`], updated for this request but not yet for its reply.
    pub history: MarkHistory,
    /// The key and the record of the request's preamble or, failing that, of its tools. It is set only if they were
    /// seen within the cache's lifetime.
    pub preamble: Option<(Digest, PreambleUse)>,
}

impl CacheWrites {
    pub(crate) fn are_worth_trying(self) -> bool {
        self.unread < MAX_UNREAD || self.unmarked >= PAUSE_REQUESTS
    }

    /// Updates the record with the `usage` of a request that had marks. If `was_readable`, that request should have
    /// read what the previous one cached.
    pub(crate) fn after_marked(self, usage: Usage, was_readable: bool) -> Self {
        let unread = match self.cached {
            1.. if was_readable && usage.cache_read * 4 >= self.cached => 0,
            1.. if was_readable => self.unread.saturating_add(1),
            // When marks resume after a pause, a single unread write pauses them again.
            _ => self.unread.min(MAX_UNREAD - 1),
        };
        Self { cached: usage.cache_read + usage.cache_write, unread, unmarked: 0 }
    }

    pub(crate) fn after_unmarked(self) -> Self {
        Self { cached: 0, unmarked: if self.unread < MAX_UNREAD { 0 } else { self.unmarked.saturating_add(1) }, ..self }
    }
}

impl RecentSetups {
    pub(crate) fn push(&mut self, hash: u32, at: Millis) {
        let has_recurred = self.sent_at(hash).is_some();
        self.0.retain(|setup| setup.0 != hash);
        self.0.push(Setup(hash, at, has_recurred));
        self.0.drain(..self.0.len().saturating_sub(MAX_SETUPS));
    }

    pub(crate) fn sent_at(&self, hash: u32) -> Option<Millis> {
        self.0.iter().find(|setup| setup.0 == hash).map(|setup| setup.1)
    }

    /// Whether this setup will probably not be sent again: it is new, and an earlier new setup never recurred.
    pub(crate) fn is_likely_one_off(&self, hash: u32) -> bool {
        self.sent_at(hash).is_none() && self.0.iter().any(|setup| !setup.2)
    }
}

impl MarkHistory {
    pub fn is_blank(&self) -> bool {
        *self == Self::default()
    }

    pub(crate) fn with_request(self, is_reusable: bool) -> Self {
        Self { reusable: (self.reusable << 1 | u8::from(is_reusable)) & LAST_FOUR, ..self }
    }

    pub(crate) fn was_last_reusable(self) -> bool {
        self.reusable & 1 == 1
    }

    pub(crate) fn is_worth_marking(self) -> bool {
        self.reusable != 0 && self.writes.are_worth_trying()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Which of so many requests are marked, if the provider's cache works from the one with this number on.
    fn marked(requests: usize, works_from: usize) -> Vec<usize> {
        let mut writes = CacheWrites::default();
        let is_marked = |&request: &usize| {
            let cache_read = if request >= works_from { writes.cached } else { 0 };
            let usage = Usage { cache_read, cache_write: 5000 - cache_read, ..Usage::default() };
            let is_marked = writes.are_worth_trying();
            writes = if is_marked { writes.after_marked(usage, true) } else { writes.after_unmarked() };
            is_marked
        };
        (0..requests).filter(is_marked).collect()
    }

    #[test]
    fn writes_that_are_not_read_stop_and_are_tried_again_later() {
        assert_eq!(marked(70, usize::MAX), [0, 1, 2, 3, 34, 35, 66, 67]);
        assert_eq!(marked(40, 20), [0, 1, 2, 3, 34, 35, 36, 37, 38, 39]);
    }
}
