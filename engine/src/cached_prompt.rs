//! A prompt that a request has left in the provider's cache, and that pings can keep there.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use pleat_strategies::Tokens;

use crate::RequestState;
use crate::memory::CachedState;
use crate::pause::{Awaited, Pause, PingValue};
use pleat_wire::Reply;
use pleat_wire::time::Millis;

pub struct CachedPrompt {
    pub pause: Pause,
    remembered: Arc<CachedState>,
}

impl CachedPrompt {
    /// Returns the prompt that the request left in the cache, or `None` if pinging it cannot pay. A first request
    /// without tools is treated as a side job, such as writing a title, which no later request continues.
    pub(crate) fn of(request: &RequestState, reply: &Reply, remembered: &Arc<CachedState>) -> Option<Self> {
        let usage = reply.usage?;
        let may_go_on = request.continues || remembered.state.tools != 0;
        if !request.context.keeps_warm || !may_go_on || request.is_side_job() || !usage.touches_cache() {
            return None;
        }
        let prices = request.facts.prices(&request.received.options.terms.service, usage.prompt())?;
        let value = PingValue::new(&prices, usage, size_after_expiry(request));
        let awaited = if reply.calls.is_empty() { Awaited::User } else { Awaited::Tool };
        let pause = Pause::new(request.context.now, request.cache_lifetime(), awaited, value)?;
        Some(Self { pause, remembered: remembered.clone() })
    }

    /// Notes that a ping sent at the time `at` found the prompt still cached.
    pub fn renew(&self, at: Millis) {
        self.remembered.warmed_at.store(at, Relaxed);
    }
}

/// Estimates the next request's size if the cache has expired by then. The trigger may use that moment to cut.
fn size_after_expiry(request: &RequestState) -> Tokens {
    let mut pressure = request.pressure(request.size());
    pressure.cache_expired = true;
    request.context.trigger.due(&pressure).map_or(request.size(), |budget| request.fixed_size() + budget.target)
}
