//! The in-memory caches of conversations, which let most requests do without the store.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use pleat_strategies::Tokens;

use crate::Opening;
use crate::PendingSummary;
use crate::cache_use::PreambleUse;
use crate::cut::Cut;
use crate::state::{ConversationState, PossibleSummary};
use pleat_wire::Api;
use pleat_wire::cache::{self, Cache, LargeValues};
use pleat_wire::prompt::Digest;
use pleat_wire::time::{HOUR, Millis};
use pleat_wire::tokens::Counter;

const STATE_BYTES: u64 = 1400;
/// Each request leaves a state. Those that are evicted can still be found in the store.
const MAX_STATES: u64 = 32_768;
/// Request bodies are kept only for the web pages, and take a lot of memory.
const MAX_TEXT_BYTES: u64 = 64 << 20;
const TEXT_LIFETIME: Duration = Duration::from_hours(7 * 24);
const MAX_OPENINGS: u64 = 4096;
const MAX_PREAMBLES: u64 = 16_384;
const MAX_TWINS: usize = 64;
const TWIN_LIFETIME: Millis = HOUR;
const MAX_SUMMARIES: u64 = 1024;

type ToolSet = Arc<[(Arc<str>, Tokens)]>;

pub(crate) struct Memory {
    /// The state after each recent request, under the keys that `lineage.rs` defines.
    pub states: Cache<Digest, Arc<CachedState>>,
    /// The latest state for each conversation root. A history that was rewritten far back can still be found here.
    pub latest: Cache<Digest, Arc<CachedState>>,
    /// The runs that began with the same request, oldest first, keyed by the client and that request.
    pub openings: Cache<Digest, Arc<Mutex<Vec<Opening>>>>,
    pub cuts: Cache<Digest, Arc<Cut>>,
    /// The summary that was last requested for each conversation root, until a later request uses it.
    pub unused_summaries: Cache<Digest, Arc<PendingSummary>>,
    /// The latest reply for each model and sender, if it may be the harness's own summary.
    pub possible_summaries: Cache<Digest, PossibleSummary>,
    /// The name and token count of each tool in a set of tools, keyed by the client and the set's hash.
    pub tool_sets: Cache<Digest, ToolSet>,
    /// How caching has worked for each set of tools, with and without its system prompt, where pleat adds the cache
    /// marks.
    pub preambles: Cache<Digest, Arc<Mutex<PreambleUse>>>,
    /// The latest request of each client and conversation. It is kept only if the pages show prompt text.
    pub texts: LargeValues<(String, String), LatestRequest>,
}

#[derive(Clone)]
pub(crate) struct LatestRequest {
    pub api: Api,
    pub body: Bytes,
    pub counter: Counter,
    pub cut: Option<Arc<Cut>>,
}

/// A conversation's state, with the parts that exist only in this process.
#[derive(Default)]
pub(crate) struct CachedState {
    pub state: ConversationState,
    pub summary: Option<Arc<PendingSummary>>,
    /// The time at which a keep-warm ping last found the prompt in the cache, or 0.
    pub warmed_at: AtomicI64,
    /// This process has seen the request's reply, but no later request that follows it.
    pub awaits_next: AtomicBool,
    /// Other runs without a session that have reached this same history and still await their next request.
    pub twins: Mutex<Vec<Arc<CachedState>>>,
}

/// The earlier request that the current request follows.
#[derive(Clone)]
pub(crate) struct Predecessor {
    pub cached: Arc<CachedState>,
    /// The number of leading items that the two requests have in common.
    pub shared: usize,
    /// How many of the current request's items stand for the earlier history. This exceeds `shared` if the harness has
    /// changed an item but kept later replies: with item 3 changed and the last reply at item 9, these are 2 and 9.
    pub corresponding: usize,
    /// The current request moves the conversation forward. It is not a repeat or a rewind.
    pub advances: bool,
    /// The current request contains all of the earlier one's replies, so the two are on the same branch.
    pub is_ancestor: bool,
}

impl CachedState {
    pub fn is_awaiting(&self) -> bool {
        self.awaits_next.load(Relaxed)
    }

    /// Call this when this state replaces `older` under the same key. It keeps the other runs that still wait there.
    pub fn keep_twins_of(&self, older: &Arc<Self>) {
        let mut twins = std::mem::take(&mut *older.twins.lock());
        twins.push(older.clone());
        let is_recent = |twin: &Self| self.state.at - twin.state.at < TWIN_LIFETIME;
        twins
            .retain(|twin| twin.is_awaiting() && is_recent(twin) && twin.state.conversation != self.state.conversation);
        twins.drain(..twins.len().saturating_sub(MAX_TWINS));
        *self.twins.lock() = twins;
    }

    /// Returns this state if it awaits its next request, or else a twin that does.
    pub fn or_awaiting_twin(self: Arc<Self>) -> Arc<Self> {
        let twin = self.twins.lock().iter().rfind(|twin| twin.is_awaiting()).cloned();
        twin.filter(|_| !self.is_awaiting()).unwrap_or(self)
    }
}

impl Predecessor {
    pub fn state(&self) -> &ConversationState {
        &self.cached.state
    }

    /// Whether the current request begins with all of this one's items.
    pub fn is_extended(&self) -> bool {
        self.shared == self.state().items
    }

    /// Whether the current request moves on from this one, but has changed or removed some of its items.
    pub fn is_rewritten(&self) -> bool {
        self.advances && !self.is_extended()
    }

    /// Whether the harness has rewritten most of the history, so that little of it can be in the provider's cache.
    pub fn is_mostly_rewritten(&self) -> bool {
        self.advances && self.shared * 2 < self.corresponding
    }
}

impl Memory {
    pub fn new(bytes: u64) -> Self {
        Self {
            states: cache::of_count((bytes / 8 / STATE_BYTES).min(MAX_STATES)),
            latest: cache::of_count((bytes / 8 / STATE_BYTES).min(MAX_STATES)),
            openings: cache::of_count(MAX_OPENINGS),
            cuts: cache::of_bytes(bytes / 2, |cut| cut.memory_bytes()),
            unused_summaries: cache::of_count(MAX_SUMMARIES),
            possible_summaries: cache::of_count(MAX_SUMMARIES),
            tool_sets: cache::of_bytes(bytes / 64, |tools| {
                tools.iter().map(|(name, _)| name.len() + 64).sum::<usize>() + 64
            }),
            preambles: cache::of_count(MAX_PREAMBLES),
            texts: LargeValues::new((bytes / 4).min(MAX_TEXT_BYTES), TEXT_LIFETIME),
        }
    }
}
