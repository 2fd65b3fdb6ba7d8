//! Records a round-trip that has ended: in the engine, the ledger, the metrics and the log.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::advice;
use super::attempt::Attempt;
use super::call::Call;
use super::objects::{PendingResponse, StoredObject, history_path};
use super::payload::Payload;
use super::services::TripServices;
use crate::runtime::{blocking, now};
use crate::spend::{Bill, Finality, JournalLine, Outcome, ParentSpan, Reservation, RoundTrip, ToolUse, WorkTimes};
use crate::store::ObjectRow;
use pleat_engine::ReplyAnalysis;
use pleat_wire::hints::RequestKind;
use pleat_wire::objects::path_of;
use pleat_wire::panics::catch_panic;
use pleat_wire::{Charge, Refusal, Reply, Route};

/// How long pleat waits for the usage when a client leaves at what looks like the end of its reply.
pub const USAGE_WAIT: Duration = Duration::from_secs(3);

pub struct EndedTrip {
    pub services: Arc<TripServices>,
    pub call: Arc<Call>,
    /// The record so far. Its outcome, sizes and cost are still to be filled in.
    pub record: RoundTrip,
    /// The upstream is another pleat that books this call in the same store, so this process must not.
    pub is_booked_upstream: bool,
    pub payload: Payload,
    /// The last attempt.
    pub attempt: Attempt,
    /// The charges for the earlier attempts.
    pub wasted: Vec<Charge>,
    pub reservation: Option<Reservation>,
}

impl EndedTrip {
    /// Records a trip whose client has left, after waiting a moment for the usage.
    pub async fn wait_for_usage_and_record(mut self) {
        if let Some(relay) = self.attempt.relay() {
            let _ = tokio::time::timeout(USAGE_WAIT, relay.read_on_for_usage()).await;
        }
        self.record().await;
    }

    /// Records the round-trip. The record reaches the journal before the first `await`, so cancelling this loses
    /// nothing. Returns the attempt, because the client has yet to receive the end of its reply.
    pub async fn record(mut self) -> Attempt {
        let services = self.services.clone();
        let TripServices { accounting, objects, pauses, notes, .. } = &*services;
        let refusal = self.attempt.refusal(self.call.settings.config.overflow_pattern.as_ref());
        self.note_outcome(refusal);
        if self.record.project.is_none() {
            // A session's first request can be a side job, and side jobs and some harnesses' prompts name no folder.
            let of_session = self.record.session.as_ref().and_then(|session| services.projects.of_session(session));
            self.record.project = of_session.or_else(|| self.call.folder_name.clone());
        }
        let times = self.attempt.times();
        let is_no_reply = self.attempt.relay().is_some_and(|relay| relay.reader.is_no_reply);
        // `reply` is `None` if the provider did not accept the request.
        let reply = self.attempt.take_billed_reply();
        let reply = reply.as_ref();
        if self.continues_in_background(reply) {
            self.record.finality = Finality::Pending;
            self.record.outcome = Outcome::Completed;
        }
        let mut analysis = self.settle(refusal, reply);
        let tools = self.bill(reply, times, &analysis);
        let advice = catch_panic(|| advice::on(&self.call, &self.payload, &self.record)).flatten();
        let paused = self.payload.request().zip(analysis.cached_prompt.take());
        let cannot_ping = paused.and_then(|(request, cached_prompt)| {
            pauses.begin(&self.call, request, &self.attempt.outgoing, cached_prompt)
        });
        let on_reply = is_no_reply.then(|| advice::on_no_reply(&self.call));
        advice
            .into_iter()
            .chain(cannot_ping)
            .chain(on_reply)
            .chain(advice::on_login(&self.call))
            .for_each(|note| notes.say(note));
        let has_kept_object = self.keep_objects(reply);
        let object = self.watch_in_background();
        let held = self.reservation.as_ref().filter(|_| self.record.is_pending()).map(|it| it.amount);
        let ReplyAnalysis { state, opening, .. } = analysis;
        let (mut state_aliases, body) = state.unwrap_or_default();
        let state = state_aliases.pop().map(|key| (key, body));
        let reserved_as = Some(self.call.id.clone()).filter(|id| *id != self.record.id);
        let line = JournalLine {
            trip: self.record,
            state,
            state_aliases,
            opening,
            tools,
            held,
            object,
            reserved_as,
            denials: None,
        };
        let is_pending = line.trip.is_pending();
        if !is_pending {
            accounting.announce(&line, || ParentSpan::of(&self.call.headers));
        }
        if !self.is_booked_upstream {
            accounting.ledger.append(line);
        }
        accounting.ledger.end_in_flight(&self.call.id);
        // Save now only if access or another replica depends on the object. Otherwise it only groups a chain of
        // responses, and the periodic save is soon enough.
        if is_pending || (has_kept_object && (self.call.shares_held_key() || accounting.store().is_shared())) {
            objects.save().await;
        }
        if let Some(model) =
            self.payload.request().map(|it| &it.context.model).filter(|model| model.has_unsaved_changes())
        {
            let _ = accounting.store().sync_model(model, now()).await;
        }
        self.attempt
    }

    fn note_outcome(&mut self, refusal: Option<Refusal>) {
        let since_arrival = |at: Instant| (at - self.call.arrived).as_millis() as u64;
        self.record.status = self.attempt.status().map_or(0, |status| status.as_u16());
        self.record.outcome = self.attempt.outcome();
        self.record.latency_ms = since_arrival(Instant::now());
        self.record.first_token_ms = self.attempt.relay().and_then(|relay| relay.first_content).map(since_arrival);
        self.record.refusal = refusal.map(Refusal::into);
    }

    fn continues_in_background(&self, reply: Option<&Reply>) -> bool {
        let is_unfinished =
            |reply: &Reply| !reply.id.is_empty() && reply.error.is_none() && (reply.is_pending || !reply.finished);
        self.payload.options().is_some_and(|options| options.is_background) && reply.is_some_and(is_unfinished)
    }

    /// Passes the reply to the engine, and returns its analysis.
    fn settle(&mut self, refusal: Option<Refusal>, reply: Option<&Reply>) -> ReplyAnalysis {
        self.payload.count();
        let Payload::Compacted(compaction) = &mut self.payload else { return self.payload.sizes() };
        // A refusal that came too late for pleat to retry can still help when the harness retries.
        if let Some(refusal) = refusal.filter(|_| !self.attempt.is_refusal_known) {
            catch_panic(|| blocking(|| compaction.handle_refusal(refusal, &self.attempt.outgoing)));
        }
        let analysis = catch_panic(|| compaction.observe(&self.attempt.outgoing, reply));
        let request = compaction.request();
        if request.is_side_job() {
            self.record.kind.get_or_insert(RequestKind::Auxiliary);
        }
        // Book the request under the strategy whose cut it was sent with. An arm of a split, or a request that chose
        // its strategy, uses only its own cuts.
        if let Some(strategy) = request.strategy_in_force().filter(|_| request.context.experiment.is_none()) {
            strategy.clone_into(&mut self.record.strategy);
        }
        self.payload.describe_cut(&mut self.record);
        analysis.unwrap_or_default()
    }

    fn bill(&mut self, reply: Option<&Reply>, times: WorkTimes, analysis: &ReplyAnalysis) -> Vec<ToolUse> {
        let forecast = catch_panic(|| self.payload.forecast(&self.call)).unwrap_or_default();
        let wasted = std::mem::take(&mut self.wasted);
        let bill = Bill { reply, wasted, times, forecast: &forecast, analysis };
        self.record.server_holds_history = self.payload.options().is_some_and(|it| it.server_holds_history());
        let tools = self.payload.price(&self.services.models, &self.call, bill, &mut self.record);
        if self.payload.facts().is_some() && (self.record.cost.is_none() || self.record.price_is_estimated) {
            let Call { settings, upstream, .. } = &*self.call;
            self.services.models.note_missing_price(&settings.config, &upstream.address, &self.record.model);
        }
        tools
    }

    /// Remembers the objects that this call created at the provider. Returns true if any must be stored.
    fn keep_objects(&self, reply: Option<&Reply>) -> bool {
        let Call { upstream, path, .. } = &*self.call;
        let options = self.payload.options();
        let is_stored = match &self.payload {
            Payload::Compacted(_) => options.is_some_and(|options| options.is_stored),
            Payload::Unparsed(..) | Payload::Unmetered => self.call.shares_held_key() && Route::makes_object(path),
            Payload::Plain(_) => false,
        };
        let mut beside_reply = Vec::new();
        if let Some(reply) = reply.filter(|_| self.call.shares_held_key()) {
            beside_reply.extend_from_slice(&reply.made_objects);
            beside_reply.extend_from_slice(if is_stored { &reply.items } else { &[] });
        }
        let growing =
            options.and_then(|it| it.stored_history.as_ref()).filter(|history| history.grows && reply.is_some());
        beside_reply.extend(growing.map(history_path));
        beside_reply
            .iter()
            .for_each(|path| self.services.objects.keep(&upstream.address, path, StoredObject::of_reply(&self.record)));
        let Some(id) = self.record.response_id.as_ref().filter(|_| is_stored || self.call.is_on_socket) else {
            return !beside_reply.is_empty();
        };
        let (path, object) = (path_of(path, id), StoredObject::of_reply(&self.record));
        match is_stored {
            true => self.services.objects.keep(&upstream.address, &path, object),
            false => self.services.objects.keep_in_memory(&upstream.address, &path, object),
        }
        is_stored || !beside_reply.is_empty()
    }

    fn watch_in_background(&self) -> Option<ObjectRow> {
        let id = self.record.response_id.as_ref().filter(|_| self.record.is_pending())?;
        let unsettled = PendingResponse { path: path_of(&self.call.path, id), trip: self.record.clone() };
        let row = self.services.objects.keep_response(&unsettled);
        self.services.background.watch(&self.call, unsettled);
        Some(row)
    }
}
