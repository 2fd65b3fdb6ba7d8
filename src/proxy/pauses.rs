//! `--keep-warm`: tracks how long each conversation has been idle, and decides when a ping is due. A ping is a minimal
//! request that keeps the prompt in the provider's cache. `pings.rs` sends them.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;

use super::call::Call;
use super::payload::PlainRequest;
use crate::spend::{Purpose, UsageForecast};
use crate::upstream::is_subscription;
use pleat_engine::models::ModelFacts;
use pleat_engine::{CachedPrompt, OutgoingBody, Pause, PauseHistory, RequestState};
use pleat_wire::cache::{self, Cache, LargeValues};
use pleat_wire::json::Json;
use pleat_wire::time::{DAY, Millis};
use pleat_wire::{Api, Options, Splice};

const MAX_AGENTS: u64 = 4096;
/// The memory that one entry takes besides its request body.
const ENTRY_OVERHEAD_BYTES: usize = 8192;
/// The lifetime of an entry. It is only a backstop, since pauses are dropped much sooner.
const ENTRY_LIFETIME: Duration = Duration::from_hours(24);
const MAX_PING_OUTPUT_TOKENS: u64 = 16;
/// A request for one output token that is smaller than this only tests the key or the model. A larger one is a
/// harness's own ping.
const MIN_PING_BYTES: usize = 4096;

pub struct Pauses {
    /// The current pause of each conversation, by the conversation's id.
    by_conversation: LargeValues<String, Arc<Mutex<WatchedPause>>>,
    agents: Cache<AgentKey, Arc<Mutex<PingedAgent>>>,
}

/// Identifies an agent: the client, the harness, the model at its upstream, and the hash of the tools, which tells
/// subagents apart.
type AgentKey = (String, String, String, u64);

#[derive(Default)]
struct PingedAgent {
    history: PauseHistory,
    /// Pings are suspended until this time, because the agent sends its own or its provider has refused one.
    suspended_until: Millis,
}

/// A pause in progress. It is tracked even after its last ping, to learn how long such pauses last.
pub struct WatchedPause {
    pause: Pause,
    agent: Arc<Mutex<PingedAgent>>,
    /// This is the only place where a caller's key outlives its request.
    ping: Option<Arc<Ping>>,
}

/// Everything that is needed to repeat a request as a ping.
pub struct Ping {
    pub call: Arc<Call>,
    api: Api,
    options: Options,
    model: String,
    pub conversation: String,
    facts: ModelFacts,
    forecast: UsageForecast,
    /// The body that the provider has cached.
    pieces: Vec<Bytes>,
    pub sent_at: Millis,
    pub cached_prompt: CachedPrompt,
}

impl Pauses {
    pub fn new(bytes: u64) -> Self {
        Self { by_conversation: LargeValues::new(bytes, ENTRY_LIFETIME), agents: cache::of_count(MAX_AGENTS) }
    }

    /// Ends the conversation's pause, because a new request has arrived.
    pub fn end(&self, call: &Call, request: &RequestState) {
        if !request.context.keeps_warm {
            return;
        }
        if let Some(watched) = self.by_conversation.take_if(&request.conversation, |_| true) {
            watched.lock().end(request.context.now);
        }
        if request.received.options.is_ping && request.received.body.len() >= MIN_PING_BYTES {
            self.agent(call, request).lock().suspended_until = request.context.now + DAY;
        }
    }

    /// Starts tracking a pause after the provider has answered `outgoing`. Returns a warning if pings are impossible
    /// for a reason that the user can fix.
    pub fn begin(
        &self,
        call: &Arc<Call>,
        request: &RequestState,
        outgoing: &OutgoingBody,
        cached_prompt: CachedPrompt,
    ) -> Option<String> {
        let RequestState { received, context, conversation, facts, .. } = request;
        if is_subscription(&call.headers) {
            return Some("--keep-warm sends no pings with a subscription's login, only with an API key".to_owned());
        } else if let Err(reason) = received.api.dialect().can_ping(&received.options, context.needs_cache_marks) {
            return Some(format!("--keep-warm sends no pings for {}: {reason}", call.harness.escape_debug()));
        }
        let pause = cached_prompt.pause;
        let ping = Ping {
            call: call.clone(),
            api: received.api,
            options: received.options.clone(),
            model: context.model.name.clone(),
            conversation: conversation.clone(),
            facts: facts.clone(),
            forecast: UsageForecast::of_one_reply(request.size(), MAX_PING_OUTPUT_TOKENS),
            pieces: outgoing.pieces.clone(),
            sent_at: context.now,
            cached_prompt,
        };
        let watched = WatchedPause { pause, agent: self.agent(call, request), ping: Some(Arc::new(ping)) };
        self.by_conversation.insert(
            conversation.clone(),
            Arc::new(Mutex::new(watched)),
            ENTRY_OVERHEAD_BYTES + outgoing.bytes(),
        );
        None
    }

    /// Drops the pauses that have lasted too long to keep warm, and returns the pings that are due.
    pub fn take_due_pings(&self, now: Millis) -> Vec<(Arc<Ping>, Arc<Mutex<WatchedPause>>)> {
        let mut due = Vec::new();
        for (conversation, shared) in self.by_conversation.iter() {
            if shared.lock().pause.is_over_at(now) {
                // A request may have ended this pause and begun another in the meantime.
                if let Some(watched) = self.by_conversation.take_if(&conversation, |held| Arc::ptr_eq(held, &shared)) {
                    watched.lock().end(now);
                }
            } else if let Some(ping) = shared.lock().take_due_ping(now) {
                due.push((ping, shared.clone()));
            }
        }
        due
    }

    fn agent(&self, call: &Call, request: &RequestState) -> Arc<Mutex<PingedAgent>> {
        let tools = request.received.fixed_digest(true);
        let key = (call.client.name.clone(), call.harness.clone(), request.context.model.key.clone(), tools);
        self.agents.get_with(key, Arc::default)
    }
}

impl WatchedPause {
    pub fn stop_pinging(&mut self) {
        self.ping = None;
    }

    /// Suspends this agent's pings for a day.
    pub fn suspend_pings(&self, now: Millis) {
        self.agent.lock().suspended_until = now + DAY;
    }

    fn end(&mut self, now: Millis) {
        self.ping = None;
        self.pause.end(now, &mut self.agent.lock().history);
    }

    /// Returns the ping if one is due. Once there will be no more pings, it frees the request's body and key.
    fn take_due_ping(&mut self, now: Millis) -> Option<Arc<Ping>> {
        if self.ping.is_none() || now < self.pause.next_ping_at() {
            return None;
        }
        let agent = self.agent.lock();
        // The cache may have expired already, if the machine slept or the reply took very long.
        let is_in_time = now < self.pause.expires_at();
        let is_wanted = is_in_time && now >= agent.suspended_until && self.pause.take_ping(&agent.history);
        self.ping = self.ping.take().filter(|_| is_wanted);
        self.ping.clone()
    }
}

impl Ping {
    pub fn request(&self) -> PlainRequest {
        let body = Bytes::from(self.pieces.concat());
        let splices = self.api.dialect().as_ping(Json::new(&body), &self.options);
        PlainRequest {
            purpose: Purpose::Warming,
            api: self.api,
            api_name: self.api.name(),
            model: self.model.clone(),
            conversation: self.conversation.clone(),
            facts: self.facts.clone(),
            forecast: self.forecast.clone(),
            outgoing: OutgoingBody { pieces: Splice::pieces(&body, splices), ..OutgoingBody::default() },
        }
    }
}
