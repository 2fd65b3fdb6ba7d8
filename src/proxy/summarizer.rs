//! Asks a model for a summary, in the background. Each call is recorded as its own round-trip.

use std::sync::Arc;
use std::time::Duration;

use http::header;
use pleat_strategies::{SummaryRequest, Tokens};

use super::call::Call;
use super::payload::{Payload, PlainRequest};
use super::services::TripServices;
use super::trip::Trip;
use crate::runtime::{Tasks, blocking, now};
use crate::spend::{Denial, Purpose, UsageForecast};
use pleat_engine::models::{ModelFacts, Requester};
use pleat_engine::{Fallback, OutgoingBody, PendingSummary, RequestState, SummaryDraft, SummaryPrompt};
use pleat_wire::{Api, Mount, Options, Refusal};

const DEFAULT_WAIT: Duration = Duration::from_secs(30);
const MAX_JOB_TIME: Duration = Duration::from_mins(5);

struct SummaryJob {
    services: Arc<TripServices>,
    call: Call,
    api: Api,
    model: String,
    template: Options,
    conversation: String,
    /// The window that the conversation has learned, if its own model writes the summary.
    window: Option<Tokens>,
}

enum SummaryError {
    /// The prompt was too long. The value is the window that the refusal gave, if any.
    Overflow(Option<Tokens>),
    Final(Fallback),
}

const FAILED: SummaryError = SummaryError::Final(Fallback::SummaryFailed);

/// How long a request waits for a summary when it does not fit without one.
pub fn max_wait(call: &Call, request: &RequestState) -> Duration {
    let usual = if request.context.must_wait_for_summary { MAX_JOB_TIME } else { DEFAULT_WAIT };
    call.settings.config.summary_wait.unwrap_or(usual)
}

/// Starts a task that finishes `pending` with the summary, or with the reason why there is none.
pub fn start(
    services: &Arc<TripServices>,
    tasks: &Tasks,
    call: &Call,
    request: &RequestState,
    wanted: SummaryRequest,
    pending: Arc<PendingSummary>,
) {
    let config = &call.settings.config;
    let is_own_model = config.summary_model.is_none() && config.summary_upstream.is_none();
    let window = request.facts.window().filter(|_| is_own_model);
    let mut call = call.clone();
    let mut api = request.received.api;
    call.session.clone_from(&request.context.session);
    call.headers.remove("idempotency-key");
    if let Some(upstream) = config.summary_upstream.clone().filter(|other| other.name != call.upstream.name) {
        if upstream.holds_key() && !call.may_use_held_keys {
            return pending.finish(Err(Fallback::SummaryFailed));
        }
        // None of the caller's headers go to another provider, least of all the key. Nearly all providers speak Chat.
        call.headers =
            [(header::CONTENT_TYPE, header::HeaderValue::from_static("application/json"))].into_iter().collect();
        call.query = None;
        api = Api::Chat;
        call.mount = Mount::V1;
        call.signing = None;
        call.upstream = upstream;
    }
    api.profile().path.clone_into(&mut call.path);
    let model = config.summary_model.clone().unwrap_or_else(|| request.context.model.name.clone());
    call.mount = call.mount.for_model(&model);
    let template = if api == request.received.api { request.received.options.clone() } else { Options::default() };
    let mut job = SummaryJob {
        services: services.clone(),
        call,
        api,
        model,
        template,
        conversation: request.conversation.clone(),
        window,
    };
    let deadline = MAX_JOB_TIME.max(config.summary_wait.unwrap_or_default());
    tasks.spawn(async move {
        // A request that stops waiting finishes the summary as late, which cancels the call.
        tokio::select! {
            written = tokio::time::timeout(deadline, job.write(wanted)) => {
                pending.finish(written.unwrap_or(Err(Fallback::SummaryLate)));
            }
            () = pending.finished() => {}
        }
    });
}

impl SummaryJob {
    async fn write(&mut self, request: SummaryRequest) -> Result<String, Fallback> {
        let Call { upstream, mount, path, headers, .. } = &mut self.call;
        upstream.prepare_headers(mount, path, headers).await.map_err(|_| Fallback::SummaryFailed)?;
        let model = self.call.model(&self.services.models, &self.model).await;
        let mut draft = SummaryDraft::new(request, self.window);
        let (client, betas) = (&self.call.client.name, &self.call.betas());
        loop {
            let requester = Requester { client, betas, window: self.template.window, own_lessons: &[], now: now() };
            let facts = model.facts(self.api, requester);
            let Some(question) = blocking(|| draft.next_prompt(&facts)) else { return draft.finish() };
            match self.ask(&question, facts).await {
                Ok(answer) => draft.handle_answer(&question, &answer)?,
                Err(SummaryError::Overflow(window)) => draft.handle_overflow(question, window)?,
                Err(SummaryError::Final(reason)) => return Err(reason),
            }
        }
    }

    async fn ask(&self, question: &SummaryPrompt, facts: ModelFacts) -> Result<String, SummaryError> {
        let own = PlainRequest {
            purpose: Purpose::Summary,
            api: self.api,
            api_name: self.api.name(),
            model: self.model.clone(),
            conversation: self.conversation.clone(),
            forecast: UsageForecast::of_one_reply(blocking(|| question.tokens(&facts)), question.cap),
            outgoing: OutgoingBody::untouched(question.body(self.api, &self.model, &self.template)),
            facts,
        };
        let mut trip =
            match Trip::begin(&self.services, self.call.on_its_behalf(), Payload::Plain(Box::new(own)), None).await {
                Ok(trip) => trip,
                Err(Denial::UnpricedModel(_)) => return Err(SummaryError::Final(Fallback::SummaryUnpriced)),
                Err(_) => return Err(FAILED),
            };
        let text = read_text(&mut trip).await;
        trip.finish().await;
        text
    }
}

async fn read_text(trip: &mut Trip) -> Result<String, SummaryError> {
    trip.send_internal().await.ok_or(FAILED)?;
    if let Some(Refusal::Overflow(overflow)) = trip.refusal() {
        return Err(SummaryError::Overflow(overflow.limit));
    }
    let reply = &trip.relay().ok_or(FAILED)?.reader.reply;
    if reply.error.is_none() && reply.finished { Ok(reply.text.clone()) } else { Err(FAILED) }
}
