//! Tracks the cost of responses that a provider finishes in the background (the Responses API's `background: true`).
//!
//! Each gets a pending record with an estimated cost at once. pleat then polls the provider, and writes the final
//! record when a poll or the client's own fetch shows that the response has ended. Writing the final record twice is
//! harmless.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, StatusCode};
use parking_lot::Mutex;

use super::call::Call;
use super::objects::{Objects, PendingResponse, StoredObject};
use crate::registry::Registry;
use crate::runtime::{Tasks, now};
use crate::spend::{Accounting, Finality, JournalLine, Outcome, ParentSpan, PriceList, RoundTrip, UsageForecast};
use crate::upstream::{Upstream, read_body};
use pleat_wire::encoding::MAX_BODY;
use pleat_wire::json::Json;
use pleat_wire::time::{DAY, Millis};
use pleat_wire::{Api, Mount, Reply, Usage};

const FIRST_POLL_INTERVAL: Duration = Duration::from_millis(500);
const CORRECTION_WAIT: Duration = Duration::from_secs(2);
const STORE_RETRY: Duration = Duration::from_secs(2);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(30);
/// After this long, or after `MAX_CLIENT_ERRORS` 4xx replies in a row, polling stops and the estimated cost is
/// recorded.
const MAX_POLL_AGE: Millis = DAY;
const MAX_CLIENT_ERRORS: usize = 5;
/// Beyond this many responses, no more are polled. Their cost is recorded only when their client fetches them.
const MAX_WATCHED: usize = 10_000;

pub struct BackgroundResponses {
    accounting: Arc<Accounting>,
    models: Arc<Registry>,
    objects: Arc<Objects>,
    pub polls: Tasks,
    /// The round-trips that this process will report in its metrics and its log once they are final.
    unannounced: Mutex<HashMap<String, ParentSpan>>,
}

/// Fetches a response from the provider. A poller holds the caller's API key, and so is never stored.
struct Poller {
    upstream: Arc<Upstream>,
    mount: Mount,
    headers: HeaderMap,
    query: Option<String>,
}

impl Poller {
    fn of(call: &Call) -> Self {
        let mut call = call.clone();
        call.ask_for_uncompressed_replies();
        Self { upstream: call.upstream, mount: call.mount, headers: call.headers, query: call.query }
    }

    /// Sends one poll. A key that pleat holds is read again each time, because it may expire.
    async fn fetch(&mut self, path: &str) -> Option<reqwest::Response> {
        let Self { upstream, mount, headers, query } = self;
        upstream.prepare_headers(mount, path, headers).await.ok()?;
        upstream.get(upstream.url(mount, path, query.as_deref(), headers), headers).await
    }
}

impl BackgroundResponses {
    pub fn new(accounting: Arc<Accounting>, models: Arc<Registry>, objects: Arc<Objects>) -> Self {
        Self { accounting, models, objects, polls: Tasks::default(), unannounced: Mutex::default() }
    }

    /// Starts polling the response until it has ended.
    pub fn watch(self: &Arc<Self>, call: &Call, pending: PendingResponse) {
        let mut unannounced = self.unannounced.lock();
        if unannounced.len() < MAX_WATCHED {
            unannounced.insert(pending.trip.id.clone(), ParentSpan::of(&call.headers));
            self.polls.spawn(self.clone().poll(Poller::of(call), pending));
        }
    }

    /// Resumes polling the responses that an earlier process left pending. That needs a key which pleat holds for the
    /// upstream; without one, the estimate is recorded.
    pub async fn resume(self: Arc<Self>, is_pleat_run: bool) {
        let started = now();
        // Flush first, because the journal may have newer records than the store.
        let left = loop {
            if self.accounting.ledger.flush().await.is_ok()
                && let Ok(left) = self.objects.unsettled(MAX_WATCHED).await
            {
                break left;
            }
            tokio::time::sleep(STORE_RETRY).await;
        };
        let config = self.accounting.config();
        for pending in left {
            let trip = &pending.trip;
            // `pleat run` skips responses that `pleat serve` started, because the server has the keys to poll them.
            let belongs_to_server = is_pleat_run && trip.run.is_none() && started - trip.at < MAX_POLL_AGE;
            if belongs_to_server || trip.at >= started {
                continue;
            }
            let is_its_own = |it: &&Arc<Upstream>| it.name == trip.upstream && it.address == trip.upstream_address;
            let Some(upstream) = config.upstreams.iter().find(is_its_own).filter(|it| it.holds_key()) else {
                self.give_up(&pending).await;
                continue;
            };
            let poller =
                Poller { upstream: upstream.clone(), mount: Mount::V1, headers: HeaderMap::new(), query: None };
            self.polls.spawn(self.clone().poll(poller, pending));
        }
    }

    /// Records the final cost if `document` shows that the response has ended. Returns true if it has.
    pub async fn settle_if_ended(&self, pending: &PendingResponse, document: &[u8]) -> bool {
        let mut reply = Reply::default();
        Api::Responses.dialect().read_document(Json::new(document), &mut reply);
        if reply.id.is_empty() || reply.is_pending {
            return false;
        }
        let mut trip = final_record(&pending.trip, &reply);
        let config = self.accounting.config();
        let address = &pending.trip.upstream_address;
        let model = self.models.get_stored(&config, address, &trip.model).await;
        let of_model = |name: &str| model.is_hosted().then(|| self.models.pricing(&config, address, name)).flatten();
        PriceList { requested: model.pricing(), of_model: &of_model }.price(&mut trip);
        for path in reply.made_objects.iter().chain(&reply.items) {
            self.objects.keep(address, path, StoredObject::of_reply(&trip));
        }
        self.book(PendingResponse { trip, ..pending.clone() }).await;
        // The estimate may have used up the client's limit. Flush, so that its next request is checked against the real
        // cost.
        if pending.trip.finality == Finality::Assumed {
            let _ = tokio::time::timeout(CORRECTION_WAIT, self.accounting.ledger.flush()).await;
        }
        true
    }

    /// Fetches a response one last time, to learn its cost before `call` deletes it.
    pub async fn fetch_before_delete(&self, call: &Call, pending: &PendingResponse) {
        if let Some(answer) = Poller::of(call).fetch(&pending.path).await {
            self.settle_if_ended(pending, &read_body(answer, MAX_BODY).await.unwrap_or_default()).await;
        }
    }

    async fn poll(self: Arc<Self>, mut poller: Poller, pending: PendingResponse) {
        let mut interval = FIRST_POLL_INTERVAL;
        let mut client_errors = 0;
        loop {
            tokio::time::sleep(interval).await;
            interval = (interval * 3 / 2).min(MAX_POLL_INTERVAL);
            let object = self.objects.find_one(&poller.upstream.address, &pending.path).await;
            let is_settled = object.is_some_and(|object| object.unsettled.is_none());
            if is_settled && !self.unannounced.lock().contains_key(&pending.trip.id) {
                return;
            }
            let is_client_error =
                |status: StatusCode| status.is_client_error() && status != StatusCode::TOO_MANY_REQUESTS;
            match poller.fetch(&pending.path).await {
                Some(answer) if answer.status().is_success() => {
                    client_errors = 0;
                    let document = read_body(answer, MAX_BODY).await.unwrap_or_default();
                    // Load the model's prices, in case the process that made the call failed to store them.
                    let Poller { upstream, mount, headers, .. } = &poller;
                    self.models.get(&self.accounting.config(), upstream, mount, &pending.trip.model, headers).await;
                    let has_ended = self.settle_if_ended(&pending, &document).await;
                    if has_ended {
                        return;
                    }
                }
                Some(answer) if is_client_error(answer.status()) => client_errors += 1,
                _ => {}
            }
            if client_errors == MAX_CLIENT_ERRORS || now() - pending.trip.at > MAX_POLL_AGE {
                return self.give_up(&pending).await;
            }
        }
    }

    /// Records the estimated cost after polling has stopped. A later fetch by the client can still correct it.
    async fn give_up(&self, pending: &PendingResponse) {
        let mut assumed = pending.clone();
        assumed.trip.finality = Finality::Assumed;
        self.book(assumed).await;
    }

    async fn book(&self, outcome: PendingResponse) {
        let object = self.objects.keep_response(&outcome);
        let unannounced = self.unannounced.lock().remove(&outcome.trip.id);
        let line = JournalLine { object: Some(object), ..JournalLine::of(outcome.trip) };
        if let Some(parent) = unannounced {
            self.accounting.announce(&line, || parent);
        }
        self.accounting.ledger.append(line);
        self.objects.save().await;
    }
}

/// Builds the final record from the pending one. The caller must price it again.
fn final_record(pending: &RoundTrip, reply: &Reply) -> RoundTrip {
    let mut trip = pending.clone();
    trip.finality = Finality::Final;
    trip.latency_ms = (now() - trip.at).max(0).unsigned_abs();
    trip.outcome = if reply.error.is_some() { Outcome::Error } else { Outcome::Completed };
    trip.set_reply_ids(reply);
    trip.estimated = reply.usage.is_none() && reply.error.is_none() && !reply.reports_no_tokens;
    // A cancelled response may report no usage, so its output is estimated from the time that it ran.
    let output = trip.usage.output.min(UsageForecast::output_within(trip.latency_ms));
    let usage = reply.usage.or(trip.estimated.then_some(Usage { output, ..trip.usage }));
    let mut charges = usage.map(|usage| reply.charges(usage)).unwrap_or_default();
    let has_regional_endpoint = pending.charges.iter().flatten().any(|charge| charge.terms.has_regional_endpoint);
    charges.iter_mut().for_each(|charge| charge.terms.has_regional_endpoint = has_regional_endpoint);
    trip.set_charges(charges);
    trip
}
