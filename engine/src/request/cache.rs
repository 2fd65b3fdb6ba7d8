//! Whether the provider's cache is likely to still hold a request's history.

use std::sync::atomic::Ordering::Relaxed;

use pleat_wire::time::{Millis, SECOND};

use super::RequestState;
use crate::MissReason;
use crate::memory::Predecessor;
use crate::state::ConversationState;

impl RequestState {
    /// Returns what the harness has changed since `previous` that invalidates the whole cache, if anything.
    pub(crate) fn harness_change(&self, previous: &ConversationState) -> Option<MissReason> {
        let changes = [
            (previous.scope != self.scope as u64, MissReason::ModelChanged),
            (previous.tools != self.sent.fixed_digest(true), MissReason::ToolsChanged),
            (previous.system != self.sent.fixed_digest(false), MissReason::SystemChanged),
        ];
        changes.into_iter().find_map(|(has_changed, reason)| has_changed.then_some(reason))
    }

    /// Whether the provider's cache holds little or none of this history, although it has been sent before.
    pub(crate) fn is_cache_cold(&self) -> bool {
        let has_changed = |previous: &ConversationState| {
            let is_warm =
                previous.setups.sent_at(self.setup()).is_some_and(|at| self.context.now - at <= self.cache_lifetime());
            previous.sent_tokens > 0 && self.harness_change(previous).is_some() && !is_warm
        };
        self.was_never_sent_whole
            || self.cache_has_expired()
            || self.previous_state().is_some_and(has_changed)
            || self.predecessor.as_ref().is_some_and(Predecessor::is_mostly_rewritten)
    }

    pub(crate) fn cache_has_expired(&self) -> bool {
        self.previous_at_same_model().is_some() && self.idle_time() > self.cache_lifetime()
    }

    /// Whether the cache would have expired without pings.
    pub(crate) fn was_kept_warm(&self) -> bool {
        !self.cache_has_expired()
            && self
                .previous_at_same_model()
                .is_some_and(|previous| self.context.now - previous.at > self.cache_lifetime())
    }

    /// The time since the previous request, or since its last ping.
    pub(crate) fn idle_time(&self) -> Millis {
        self.predecessor.as_ref().map_or(0, |predecessor| {
            self.context.now - predecessor.state().at.max(predecessor.cached.warmed_at.load(Relaxed))
        })
    }

    pub fn cache_lifetime(&self) -> Millis {
        let asked = self.received.options.cache_lifetime_secs.max(self.received.load().cache_lifetime_secs);
        let bills_writes = self.facts.prices("", 0).is_some_and(|prices| prices.bills_cache_writes());
        let usual = self.received.api.profile().cache_lifetime(self.context.needs_cache_marks, bills_writes);
        asked.map_or(usual, |secs| secs.min(u32::MAX.into()) as Millis * SECOND)
    }
}
