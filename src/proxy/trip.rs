//! One round-trip in progress: it reserves, makes its attempts, and is recorded exactly once.

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::Method;
use hyper::body::Incoming;
use pleat_strategies::Trigger;

use super::attempt::{Attempt, Progress, Relay};
use super::call::{BodyAuthor, Call};
use super::ended_trip::EndedTrip;
use super::error::Rejection;
use super::hop;
use super::objects::StoredObject;
use super::payload::Payload;
use super::request_body::{BodyReader, ReceivedBody};
use super::services::TripServices;
use super::socket_turn::SocketTurn;
use crate::runtime::{blocking, now};
use crate::spend::{Bill, BudgetStatus, Denial, Finality, JournalLine, Outcome, Reservation, RoundTrip, SpendRequest};
use pleat_engine::{Compaction, OutgoingBody, RequestState};
use pleat_wire::objects::path_of;
use pleat_wire::panics::catch_panic;
use pleat_wire::prices::Money;
use pleat_wire::{Charge, PlanReading, Refusal, Reply, ReplyReader, request_id};

/// How often the estimate for a reply that is still arriving is rewritten.
const ESTIMATE_INTERVAL: Duration = Duration::from_secs(1);

pub struct Trip {
    services: Arc<TripServices>,
    pub call: Arc<Call>,
    record: RoundTrip,
    /// `None` once the trip has ended.
    payload: Option<Payload>,
    attempt: Attempt,
    /// The charges for earlier attempts that the provider billed but did not complete.
    wasted: Vec<Charge>,
    reservation: Option<Reservation>,
    received: Option<ReceivedBody>,
    /// Set if the request is sent over a socket instead of HTTP.
    turn: Option<SocketTurn>,
    last_estimate: Option<WrittenEstimate>,
}

/// An estimate that was written while the reply was arriving.
struct WrittenEstimate {
    at: Instant,
    /// The provider had already reported the prompt's usage.
    has_usage: bool,
}

impl Trip {
    /// Begins a round-trip and reserves its cost. If the client's limits deny the request, no round-trip is recorded.
    pub async fn begin(
        services: &Arc<TripServices>,
        call: Call,
        payload: Payload,
        received: Option<ReceivedBody>,
    ) -> Result<Self, Denial> {
        Self::begin_by(services, call, payload, received, None).await
    }

    /// Like [`Self::begin`], but over a socket if there is a `turn`. A response that is already under way there is
    /// never denied.
    pub async fn begin_by(
        services: &Arc<TripServices>,
        call: Call,
        payload: Payload,
        received: Option<ReceivedBody>,
        turn: Option<SocketTurn>,
    ) -> Result<Self, Denial> {
        let record = payload.describe(&call, initial_record(&call));
        let is_limited = call.client.has_limits() && !turn.as_ref().is_some_and(SocketTurn::is_under_way);
        let highest_cost = is_limited.then(|| payload.highest_cost(&call, &record.model)).transpose();
        if let Err(Denial::UnpricedModel(model)) = &highest_cost {
            services.models.note_missing_price(&call.settings.config, &call.upstream.address, model);
        }
        let highest_cost = highest_cost?;
        let mut trip = Self {
            services: services.clone(),
            call: Arc::new(call),
            record,
            payload: Some(payload),
            attempt: Attempt::default(),
            wasted: Vec::new(),
            reservation: None,
            received,
            turn,
            last_estimate: None,
        };
        if let Some(highest_cost) = highest_cost {
            let reservation = reserve(services, &trip.call, &trip.record, highest_cost).await;
            // Clear the payload on a denial, so that dropping the trip does not record it.
            trip.reservation = Some(reservation.inspect_err(|_| trip.payload = None)?);
        }
        Ok(trip)
    }

    /// Fails if the client's limits have no money left. Nothing is reserved.
    pub async fn check_limits(services: &TripServices, call: &Call, payload: &Payload) -> Result<(), Denial> {
        reserve(services, call, &payload.describe(call, initial_record(call)), Money(0)).await.map(drop)
    }

    pub fn record(&self) -> &RoundTrip {
        &self.record
    }

    /// The client's limit that has the least money left.
    pub fn tightest_limit(&self) -> Option<BudgetStatus> {
        self.reservation.as_ref()?.tightest()
    }

    pub fn compaction(&mut self) -> Option<&mut Compaction> {
        if let Some(Payload::Compacted(compaction)) = &mut self.payload { Some(compaction) } else { None }
    }

    pub fn relay(&mut self) -> Option<&mut Relay> {
        self.attempt.relay()
    }

    pub fn refusal(&self) -> Option<Refusal> {
        self.attempt.refusal(self.call.settings.config.overflow_pattern.as_ref())
    }

    /// The client's body, unchanged.
    pub fn untouched(&self) -> OutgoingBody {
        OutgoingBody::untouched(self.received.as_ref().map(|received| received.wire.clone()).unwrap_or_default())
    }

    /// The body to send for a request that does not go through the engine.
    pub fn as_prepared(&self) -> OutgoingBody {
        if let Some(Payload::Plain(request)) = &self.payload { request.outgoing.clone() } else { self.untouched() }
    }

    /// Whether the last attempt sent exactly this body.
    pub fn has_sent(&self, outgoing: &OutgoingBody) -> bool {
        self.attempt.outgoing.is_same_as(outgoing)
    }

    /// Sends `outgoing`, and reads enough of the reply to see whether it is a refusal. Nothing is held back for longer
    /// than `hold`. If an earlier attempt was refused, the record notes that pleat recovered from it.
    pub async fn attempt(&mut self, outgoing: OutgoingBody, hold: Duration) -> Result<(), Rejection> {
        if let Some(refusal) = self.refusal() {
            self.record.recovered.push(refusal.into());
            let billed = self.attempt.take_billed_reply().filter(|reply| reply.error.is_none());
            self.wasted.extend(billed.and_then(|reply| Some(reply.charges(reply.usage?))).unwrap_or_default());
        }
        self.attempt = Attempt::new(outgoing, self.payload.as_ref().and_then(Payload::api));
        self.last_estimate = None;
        // An upstream pleat gives each attempt a new record, so forget the id that the last one adopted.
        (self.record.id, self.record.depth) = (self.call.id.clone(), 0);
        // Count the new items and write the cost estimate while the provider works.
        let count = async {
            tokio::task::yield_now().await;
            self.payload.iter().for_each(Payload::count);
            self.note_estimate();
        };
        let outgoing = &self.attempt.outgoing;
        let original = self.received.as_ref().filter(|_| outgoing.is_untouched).map(|received| [received.wire.clone()]);
        let pieces = original.as_ref().map_or(&outgoing.pieces[..], |wire| wire);
        let request = self.payload.as_ref().and_then(Payload::request);
        let author = match request.and_then(RequestState::plan) {
            _ if original.is_some() => BodyAuthor::Client,
            Some(_) => BodyAuthor::Shortened,
            None => BodyAuthor::Rewritten,
        };
        let send = async {
            match &self.turn {
                Some(turn) => turn.send(&self.call, pieces, author, request).await,
                None => self.call.post(pieces, author).await,
            }
        };
        let (answer, _) = tokio::join!(biased; send, count);
        self.open(answer, hold).await
    }

    /// Sends a call that pleat makes itself, without retries, and reads its reply to the end.
    pub async fn send_internal(&mut self) -> Option<&ReplyReader> {
        self.attempt(self.as_prepared(), Duration::ZERO).await.ok()?;
        let relay = self.relay()?;
        while !relay.is_over() {
            relay.reader.take();
            relay.pump().await;
        }
        Some(&relay.reader)
    }

    /// Streams a body to the upstream without reading it.
    pub async fn forward(&mut self, bodies: &BodyReader, incoming: Incoming) -> Result<(), Rejection> {
        self.attempt = Attempt::new(OutgoingBody::default(), None);
        self.note_estimate();
        let answer = self.call.forward(bodies, Method::POST, incoming).await;
        self.open(answer, Duration::ZERO).await
    }

    async fn open(&mut self, answer: Result<reqwest::Response, Rejection>, hold: Duration) -> Result<(), Rejection> {
        let answer = answer.inspect_err(|rejection| self.attempt.progress = Progress::Unanswered(rejection.status))?;
        self.record.request_id = request_id(answer.headers());
        self.record.billing = Some(self.call.billing(Some(answer.headers())));
        let account = self.payload.as_ref().and_then(Payload::options).and_then(|it| it.account.as_deref());
        self.record.plan_reading = PlanReading::of(&self.call.headers, account, answer.headers(), now());
        let has_new_id = hop::adopt_record(answer.headers(), &mut self.record);
        let reader = match self.payload.as_ref().and_then(Payload::api) {
            Some(api) => ReplyReader::new(api, answer.status(), answer.headers(), self.attempt.outgoing.hides_usage),
            None => ReplyReader::of_any_kind(answer.status(), answer.headers()),
        };
        self.attempt.answer(answer, reader, self.call.settings.config.idle_timeout);
        if has_new_id {
            self.note_estimate();
        }
        if let Some(relay) = self.relay() {
            relay.open(hold).await;
        }
        Ok(())
    }

    /// Updates the cost estimate while a reply is still arriving. The provider's usage goes in at once, because a long
    /// silence may follow it.
    pub fn refresh_estimate(&mut self) {
        let has_usage = self.attempt.reply().is_some_and(|reply| reply.usage.is_some());
        let is_outdated =
            |last: &WrittenEstimate| last.has_usage != has_usage || last.at.elapsed() >= ESTIMATE_INTERVAL;
        let is_due = self.last_estimate.as_ref().is_none_or(is_outdated);
        if is_due && self.relay().is_some_and(|relay| !relay.is_over()) {
            self.note_estimate();
            self.last_estimate = Some(WrittenEstimate { at: Instant::now(), has_usage });
        }
    }

    /// Tells the ledger what to book if this process dies now. The estimate is the same as if the client had left.
    fn note_estimate(&self) {
        let Some(payload) = self.payload.as_ref().filter(|_| !self.is_booked_upstream()) else { return };
        let mut estimate = RoundTrip {
            status: self.attempt.status().map_or(0, |status| status.as_u16()),
            outcome: Outcome::Abandoned,
            latency_ms: self.call.arrived.elapsed().as_millis() as u64,
            finality: Finality::InFlight,
            ..self.record.clone()
        };
        let Some((forecast, analysis)) = catch_panic(|| (payload.forecast(&self.call), payload.sizes())) else {
            return;
        };
        let no_reply = Reply::default();
        let reply = Some(self.attempt.reply().unwrap_or(&no_reply));
        let bill = Bill {
            reply,
            wasted: self.wasted.clone(),
            times: self.attempt.times(),
            forecast: &forecast,
            analysis: &analysis,
        };
        payload.price(&self.services.models, &self.call, bill, &mut estimate);
        payload.describe_cut(&mut estimate);
        estimate.outcome = Outcome::Interrupted;
        self.services.accounting.ledger.note_in_flight(&self.call.id, &JournalLine::of(estimate));
    }

    /// Whether the call went to a pleat that books it in this same store, under an id that its reply has not yet
    /// revealed.
    fn is_booked_upstream(&self) -> bool {
        matches!(self.attempt.progress, Progress::Sent)
            && hop::shares_store(&self.call.upstream, self.services.accounting.store())
    }

    /// Records the client as the owner of a background response as soon as its id is known, because it can be cancelled
    /// or fetched while it streams.
    pub async fn claim_background_reply(&mut self) {
        let is_background =
            self.payload.as_ref().and_then(Payload::options).is_some_and(|options| options.is_background);
        let id = self.attempt.relay().map(|relay| &relay.reader.reply.id).filter(|id| !id.is_empty());
        let Some(id) = id.filter(|_| is_background && self.record.response_id.is_none()) else { return };
        self.record.response_id = Some(id.clone());
        self.services.objects.keep(
            &self.call.upstream.address,
            &path_of(&self.call.path, id),
            StoredObject::of_reply(&self.record),
        );
        self.services.objects.save().await;
    }

    /// Passes the last attempt's refusal to the engine, once. Returns true if a retry may differ from that attempt.
    pub fn learn_from_refusal(&mut self) -> bool {
        let refusal = self.refusal().filter(|_| !self.attempt.is_refusal_known);
        let (Some(refusal), Some(Payload::Compacted(compaction))) = (refusal, &mut self.payload) else { return false };
        self.attempt.is_refusal_known = true;
        catch_panic(|| blocking(|| compaction.handle_refusal(refusal, &self.attempt.outgoing))).unwrap_or(false)
    }

    /// Records the trip. A second call does nothing.
    pub async fn finish(&mut self) {
        if let Some(ended) = self.end() {
            self.attempt = ended.record().await;
        }
    }

    /// Moves out everything that is needed to record the trip. Returns `None` if it has already ended.
    fn end(&mut self) -> Option<EndedTrip> {
        Some(EndedTrip {
            payload: self.payload.take()?,
            services: self.services.clone(),
            call: self.call.clone(),
            is_booked_upstream: self.is_booked_upstream(),
            record: std::mem::take(&mut self.record),
            attempt: std::mem::take(&mut self.attempt),
            wasted: std::mem::take(&mut self.wasted),
            reservation: self.reservation.take(),
        })
    }
}

impl Drop for Trip {
    /// Records the trip in a task, because the client has hung up or the proxy is stopping.
    fn drop(&mut self) {
        if let Some(ended) = self.end() {
            self.services.late_records.spawn(ended.wait_for_usage_and_record());
        }
    }
}

async fn reserve(
    services: &TripServices,
    call: &Call,
    trip: &RoundTrip,
    highest_cost: Money,
) -> Result<Reservation, Denial> {
    let Call { client, on_behalf_of, settings, .. } = call;
    let (on_behalf_of, config) = (on_behalf_of.as_deref(), &settings.config);
    services.accounting.limits.reserve(SpendRequest { client, trip, highest_cost, on_behalf_of, config }).await
}

fn initial_record(call: &Call) -> RoundTrip {
    RoundTrip {
        id: call.id.clone(),
        at: now(),
        run: call.run.clone(),
        client: call.client.name.clone(),
        team: call.client.team_name().map(str::to_owned),
        upstream: call.upstream.name.clone(),
        upstream_address: call.upstream.address.clone(),
        billing: Some(call.billing(None)),
        names_deployment: call.names_deployment(),
        harness: call.harness.clone(),
        session: call.session.clone(),
        kind: call.hints.kind,
        tag: call.tag.clone(),
        project: call.project.clone(),
        strategy: if call.trigger == Trigger::Off { String::new() } else { call.strategy.name.to_string() },
        ..RoundTrip::default()
    }
}
