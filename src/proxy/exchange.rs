//! Takes a client's request through its phases: read, open, reserve, decide, attempt, relay and record.

use std::sync::Arc;
use std::time::Duration;

use http::Response;
use hyper::body::Incoming;
use pleat_engine::{Additions, OutgoingBody};
use pleat_wire::panics::catch_panic;
use pleat_wire::{Api, PlainApi, Refusal, Route, has_type};

use super::body::Body;
use super::call::Call;
use super::compactor::Compactor;
use super::error::Rejection;
use super::payload::Payload;
use super::recorder::Recorder;
use super::request_body::{self, BodyReader, ReceivedBody};
use super::services::TripServices;
use super::socket_turn::SocketTurn;
use super::trip::Trip;
use super::{allow_lists, held_key, response};
use crate::runtime::blocking_if;

/// Each retry at least halves a guessed window, so this many get from the largest window to the smallest.
const MAX_RETRIES: usize = 8;
/// How long the first events of a stream are held back, in case an overflow error follows them.
const PRELUDE_HOLD: Duration = Duration::from_secs(2);
/// A smaller body cannot overflow any window, so its reply is never held back.
const MIN_OVERFLOW_BYTES: usize = 2048;

pub struct Exchange {
    pub bodies: BodyReader,
    /// Accounts for the histories that sockets hold between requests. They have their own memory limit.
    pub socket_histories: BodyReader,
    pub compactor: Compactor,
    pub recorder: Option<Recorder>,
    pub services: Arc<TripServices>,
}

impl Exchange {
    /// Serves a request that has a history.
    pub async fn run(&self, call: Call, api: Api, incoming: Incoming) -> Result<Response<Body>, Rejection> {
        let received = self.bodies.read(&call.settings.config, &call.headers, incoming).await?;
        self.run_received(call, api, received, None).await
    }

    /// Like [`Self::run`], for a body that has already been read. On a socket, `turn` replaces the HTTP call.
    pub async fn run_received(
        &self,
        mut call: Call,
        api: Api,
        received: ReceivedBody,
        turn: Option<SocketTurn>,
    ) -> Result<Response<Body>, Rejection> {
        call.ask_for_uncompressed_replies();

        // Find the request's conversation and the cut in force.
        let payload = self.compactor.open(&call, api, &received, false).await?;
        if !turn.as_ref().is_some_and(SocketTurn::is_under_way) {
            allow_lists::check_call(&call, &payload, &received).await?;
        }
        if let Some(request) = payload.request().filter(|request| !request.is_side_job()) {
            self.services.pauses.end(&call, request);
            self.recorder.iter().for_each(|recorder| recorder.save(&request.conversation, &request.received));
        }
        if call.project.is_none() && call.settings.config.service.is_some() {
            let request = payload.request().zip(received.decoded.as_ref());
            call.project =
                request.and_then(|(request, body)| self.services.projects.of(request.context.session.as_deref(), body));
        }

        // Reserve the most that the request could cost.
        let trip = Trip::begin_by(&self.services, call, payload, Some(received), turn).await?;
        self.complete(trip).await
    }

    /// Fails if the client's spending limits would deny this request.
    pub async fn check_limits(&self, call: &Call, api: Api, received: &ReceivedBody) -> Result<(), Rejection> {
        if call.client.has_limits() {
            let payload = self.compactor.open(call, api, received, true).await?;
            Trip::check_limits(&self.services, call, &payload).await?;
        }
        Ok(())
    }

    /// Serves a request that has a price but no history, such as one for embeddings.
    pub async fn run_plain(
        &self,
        mut call: Call,
        api: PlainApi,
        incoming: Incoming,
    ) -> Result<Response<Body>, Rejection> {
        let received = self.bodies.read(&call.settings.config, &call.headers, incoming).await?;
        call.ask_for_uncompressed_replies();
        let payload = Payload::of_plain_api(&self.services.models, &call, api, &received).await;
        allow_lists::check_call(&call, &payload, &received).await?;
        self.complete(Trip::begin(&self.services, call, payload, Some(received)).await?).await
    }

    /// Serves a request that pleat cannot price. Its body can be a large upload, so it is buffered only if it has to be
    /// checked.
    pub async fn run_unmetered(&self, mut call: Call, incoming: Incoming) -> Result<Response<Body>, Rejection> {
        call.ask_for_uncompressed_replies();
        let is_upload = has_type(&call.headers, "multipart/") && Route::takes_only_uploads(&call.path);
        if (call.shares_held_key() && !is_upload) || call.client.has_model_list() {
            let received = self.bodies.read(&call.settings.config, &call.headers, incoming).await?;
            held_key::check_body(&self.services.objects, &call, &received, None).await?;
            allow_lists::check_call(&call, &Payload::Unmetered, &received).await?;
            return self.complete(Trip::begin(&self.services, call, Payload::Unmetered, Some(received)).await?).await;
        }
        let mut trip = match Trip::begin(&self.services, call, Payload::Unmetered, None).await {
            Ok(trip) => trip,
            Err(denial) => {
                request_body::discard(incoming);
                return Err(denial.into());
            }
        };
        if let Err(rejection) = trip.forward(&self.bodies, incoming).await {
            trip.finish().await;
            return Err(rejection);
        }
        response::relay(trip).await
    }

    async fn complete(&self, mut trip: Trip) -> Result<Response<Body>, Rejection> {
        // Cut if that is due, and send. After each refusal that teaches something, decide again and retry.
        let mut next = Some(self.first_request(&mut trip).await);
        while let Some(outgoing) = next {
            let hold = if outgoing.bytes() < MIN_OVERFLOW_BYTES { Duration::ZERO } else { PRELUDE_HOLD };
            if let Err(rejection) = trip.attempt(outgoing, hold).await {
                trip.finish().await;
                return Err(rejection);
            }
            next = self.retry(&mut trip).await;
        }

        // Relay the reply, and record it.
        response::relay(trip).await
    }

    async fn first_request(&self, trip: &mut Trip) -> OutgoingBody {
        if let Some(compaction) = trip.compaction() {
            compaction.decide();
        }
        self.prepare(trip).await.unwrap_or_else(|| trip.as_prepared())
    }

    /// Returns a different request to try after a refusal, as long as none of the reply has reached the client.
    async fn retry(&self, trip: &mut Trip) -> Option<OutgoingBody> {
        let has_output = trip.relay()?.reader.reply.output_bytes > 0;
        if has_output || trip.record().recovered.len() == MAX_RETRIES {
            return None;
        }
        let can_decide_again = trip.learn_from_refusal();
        let next = match trip.refusal()? {
            _ if can_decide_again => self.prepare(trip).await,
            Refusal::UsageOption | Refusal::Unknown if trip.compaction().is_none() => Some(trip.untouched()),
            _ => None,
        };
        next.filter(|next| !trip.has_sent(next))
    }

    /// Runs the engine until it has decided what to send, and renders the body.
    async fn prepare(&self, trip: &mut Trip) -> Option<OutgoingBody> {
        let call = trip.call.clone();
        let compaction = trip.compaction()?;
        self.compactor.advance(&call, compaction).await;
        let config = &call.settings.config;
        let extras = Additions { stream_usage: config.stream_usage, cache_marks: config.cache_marks };
        let request = compaction.request();
        // Checking that the output cap fits the window may need a token count.
        catch_panic(|| blocking_if(request.sent.is_slow_to_count(), || OutgoingBody::new(request, extras)))
    }
}
