//! One round-trip in progress: it reserves, makes its attempts, and is recorded exactly once.

use std::sync::Arc;
use std::time::Duration;

use pleat_strategies::Tokens;

use super::Proxy;
use super::attempt::{Attempt, Progress, Relay};
use super::body::Received;
use super::call::Call;
use super::ended_trip::EndedTrip;
use super::error::Rejection;
use crate::engine::{Compaction, Outgoing};
use crate::models::Facts;
use crate::prices::Money;
use crate::runtime::{now, random, short_id, survive};
use crate::spend::{Bypass, Denial, Purpose, Queueing, Reservation, RoundTrip};
use crate::wire::{Api, Refusal, Usage};

/// What is reserved for a reply that has no known limit.
const LONG_REPLY: Tokens = 32_768;

/// What a round-trip is for.
pub enum Errand {
    /// A client's request, on its way through the engine.
    Compacted(Box<Compaction>),
    /// A client's request that goes as it came.
    Unread(Bypass),
    /// A request that pleat writes itself. Each kind has its own [`Purpose`].
    Own(Box<OwnRequest>),
}

pub struct OwnRequest {
    pub purpose: Purpose,
    pub model: String,
    pub conversation: String,
    pub facts: Facts,
    pub prompt: Tokens,
    pub cap: Tokens,
}

pub struct Trip {
    pub proxy: Arc<Proxy>,
    pub call: Arc<Call>,
    api: Api,
    record: RoundTrip,
    /// `None` once the trip has ended.
    errand: Option<Errand>,
    attempt: Attempt,
    /// The engine has seen the refusal of this attempt.
    has_learned: bool,
    /// What the provider billed for attempts that it then gave up on.
    wasted: Vec<Usage>,
    reservation: Option<Reservation>,
    received: Option<Received>,
}

impl Errand {
    pub fn facts(&self) -> Option<&Facts> {
        match self {
            Self::Compacted(compaction) => Some(&compaction.situation().facts),
            Self::Unread(_) => None,
            Self::Own(request) => Some(&request.facts),
        }
    }

    /// The most that it could cost.
    fn highest_cost(&self, model: &str) -> Result<Money, Denial> {
        let (facts, prompt, cap) = match self {
            Self::Compacted(compaction) => {
                let situation = compaction.situation();
                (&situation.facts, situation.size(), situation.received.options.cap.as_ref().map(|cap| cap.tokens))
            }
            Self::Unread(_) => return Err(Denial::Unmetered),
            Self::Own(request) => (&request.facts, request.prompt, Some(request.cap)),
        };
        let prompt = prompt.min(facts.window().unwrap_or(Tokens::MAX));
        let prices = facts.prices("", prompt).ok_or_else(|| Denial::UnpricedModel(model.to_owned()))?;
        let output = cap.or(facts.max_output.map(|(tokens, _)| tokens)).unwrap_or(LONG_REPLY);
        let reply = Usage { output, ..Usage::default() };
        Ok(prices.cost(&Usage { input: prompt, ..reply }).max(prices.cost(&Usage { cache_write: prompt, ..reply })))
    }
}

impl Trip {
    /// A request that the client's limits turn away is no round-trip.
    pub async fn begin(
        proxy: &Arc<Proxy>,
        call: Call,
        api: Api,
        errand: Errand,
        received: Option<Received>,
    ) -> Result<Self, Denial> {
        let record = opening_record(&call, api, &errand);
        let highest_cost = call.client.has_limits().then(|| errand.highest_cost(&record.model)).transpose()?;
        // A summary ignores reservations, or it would wait for the request that waits for it.
        let queueing = if let Errand::Own(_) = errand { Queueing::AtOnce } else { Queueing::InLine };
        let mut trip = Self {
            proxy: proxy.clone(),
            call: Arc::new(call),
            api,
            record,
            errand: Some(errand),
            attempt: Attempt::default(),
            has_learned: false,
            wasted: Vec::new(),
            reservation: None,
            received,
        };
        if let Some(highest_cost) = highest_cost {
            let reserved = proxy.limits.reserve(&trip.call.client, &trip.record, highest_cost, queueing).await;
            trip.reservation = Some(reserved.inspect_err(|_| trip.errand = None)?);
        }
        Ok(trip)
    }

    pub fn record(&self) -> &RoundTrip {
        &self.record
    }

    pub fn compaction(&mut self) -> Option<&mut Compaction> {
        if let Some(Errand::Compacted(compaction)) = &mut self.errand { Some(compaction) } else { None }
    }

    pub fn relay(&mut self) -> Option<&mut Relay> {
        self.attempt.relay()
    }

    pub fn refusal(&mut self) -> Option<Refusal> {
        self.attempt.relay()?.reader.refusal(self.call.settings.config.overflow_pattern.as_ref())
    }

    /// The client's body as it came.
    pub fn untouched(&self) -> Outgoing {
        Outgoing::untouched(self.received.as_ref().map(|received| received.wire.clone()).unwrap_or_default())
    }

    /// Whether the last attempt sent just this.
    pub fn has_sent(&self, outgoing: &Outgoing) -> bool {
        self.attempt.outgoing.is_same_as(outgoing)
    }

    /// Sends `outgoing`, and reads the reply far enough to see whether it is a refusal, but holds back nothing for
    /// longer than `hold`. An attempt before it counts as recovered from.
    pub async fn attempt(&mut self, outgoing: Outgoing, hold: Duration) -> Result<(), Rejection> {
        if let Some(refusal) = self.refusal() {
            self.record.recovered.push(refusal.into());
            self.wasted
                .extend(self.attempt.take_billed_reply().filter(|it| it.error.is_none()).and_then(|it| it.usage));
        }
        self.attempt = Attempt { outgoing, progress: Progress::Sent };
        self.has_learned = false;
        let prompts = self.compaction().map(|it| [it.situation().sent.clone(), it.situation().received.clone()]);
        // What is new is counted while the provider works.
        let count = async move {
            tokio::task::yield_now().await;
            survive(|| prompts.iter().flatten().map(|prompt| prompt.tokens()).sum::<Tokens>())
        };
        let outgoing = &self.attempt.outgoing;
        let original = self.received.as_ref().filter(|_| outgoing.is_untouched).map(|received| [received.wire.clone()]);
        let pieces = original.as_ref().map_or(&outgoing.pieces[..], |wire| wire);
        let (answer, _) = tokio::join!(biased; self.call.post(pieces, original.is_some()), count);
        let answer = answer.inspect_err(|rejection| self.attempt.progress = Progress::Unanswered(rejection.status))?;
        let patience = self.call.settings.config.idle_timeout;
        let relay = Relay::new(self.api, answer, patience, self.attempt.outgoing.hides_usage);
        self.attempt.progress = Progress::Answered(Box::new(relay));
        if let Some(relay) = self.relay() {
            relay.open(hold).await;
        }
        Ok(())
    }

    /// Shows the engine the refusal of the last attempt, once. Returns whether that can lead to another request.
    pub fn learn_from_refusal(&mut self) -> bool {
        let refusal = self.refusal().filter(|_| !self.has_learned);
        let (Some(refusal), Some(Errand::Compacted(compaction))) = (refusal, &mut self.errand) else { return false };
        self.has_learned = true;
        survive(|| compaction.take_refusal(refusal, &self.attempt.outgoing)).unwrap_or(false)
    }

    /// Records the trip. A second call does nothing.
    pub async fn finish(&mut self) {
        if let Some(ended) = self.end() {
            ended.record(&self.proxy).await;
        }
    }

    /// Gathers what the record is made of.
    fn end(&mut self) -> Option<EndedTrip> {
        let errand = self.errand.take()?;
        let refusal = self.refusal();
        let since_arrival = |at: std::time::Instant| (at - self.call.arrived).as_millis() as u64;
        let record = RoundTrip {
            status: self.attempt.status().map_or(0, |status| status.as_u16()),
            outcome: self.attempt.outcome(),
            latency_ms: since_arrival(std::time::Instant::now()),
            first_token_ms: self.attempt.relay().and_then(|relay| relay.first_content).map(since_arrival),
            refusal: refusal.map(Refusal::into),
            ..std::mem::take(&mut self.record)
        };
        Some(EndedTrip {
            record,
            errand,
            late_refusal: refusal.filter(|_| !self.has_learned),
            reply: self.attempt.take_billed_reply(),
            outgoing: std::mem::take(&mut self.attempt.outgoing),
            wasted: std::mem::take(&mut self.wasted),
            client: self.call.client.clone(),
            _reservation: self.reservation.take(),
        })
    }
}

impl Drop for Trip {
    /// The client has hung up, or the proxy is stopping. The work of recording is left to a task.
    fn drop(&mut self) {
        if let Some(ended) = self.end() {
            let proxy = self.proxy.clone();
            self.proxy.late_records.spawn(async move { ended.record(&proxy).await });
        }
    }
}

fn opening_record(call: &Call, api: Api, errand: &Errand) -> RoundTrip {
    let record = RoundTrip {
        // Round-trips of the same millisecond are put in order by their ids.
        id: format!("{:016x}{:012x}", jiff::Timestamp::now().as_nanosecond(), random() >> 16),
        at: now(),
        client: call.client.name.clone(),
        upstream: call.upstream.name.clone(),
        api: api.name().to_owned(),
        harness: call.harness.clone(),
        session: call.session.clone(),
        tag: call.tag.clone(),
        strategy: call.strategy.name.to_string(),
        ..RoundTrip::default()
    };
    match errand {
        Errand::Compacted(compaction) => RoundTrip {
            model: compaction.situation().context.model.name.clone(),
            conversation: compaction.situation().conversation.clone(),
            session: compaction.situation().context.session.clone(),
            ..record
        },
        Errand::Unread(reason) => RoundTrip { bypass: Some(*reason), conversation: short_id(), ..record },
        Errand::Own(own) => RoundTrip {
            purpose: own.purpose,
            model: own.model.clone(),
            conversation: own.conversation.clone(),
            ..record
        },
    }
}
