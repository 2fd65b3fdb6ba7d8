//! Responses that a provider finishes in the background. Each gets a pending record at once, and a final one when
//! pleat or the client first sees it ended. The store takes the final one once, whoever writes it.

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
use pleat_wire::encoding::LARGEST_BODY;
use pleat_wire::json::Json;
use pleat_wire::time::{DAY, Millis};
use pleat_wire::{Api, Mount, Reply, Usage};

const FIRST_PAUSE: Duration = Duration::from_millis(500);
const CORRECTION_WAIT: Duration = Duration::from_secs(2);
const STORE_RETRY: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// After this long, or this many refusals in a row, the estimate is assumed.
const LONGEST_WATCH: Millis = DAY;
const MOST_REFUSALS: usize = 5;
/// A response beyond this many is not polled, and is settled only when its client fetches it.
const MOST_WATCHED: usize = 10_000;

pub struct BackgroundResponses {
    accounting: Arc<Accounting>,
    models: Arc<Registry>,
    objects: Arc<Objects>,
    pub polls: Tasks,
    /// The round-trips that this process has yet to show in its metrics and its log.
    unannounced: Mutex<HashMap<String, ParentSpan>>,
}

/// Asks the provider for a response. It holds the caller's key, and so is never stored.
struct Poller {
    upstream: Arc<Upstream>,
    mount: Mount,
    headers: HeaderMap,
    query: Option<String>,
}

impl Poller {
    fn like(call: &Call) -> Self {
        let mut call = call.clone();
        call.ask_for_plain_replies();
        Self { upstream: call.upstream, mount: call.mount, headers: call.headers, query: call.query }
    }

    /// A held key is taken afresh, as it may be short-lived.
    async fn ask(&mut self, path: &str) -> Option<reqwest::Response> {
        let Self { upstream, mount, headers, query } = self;
        upstream.adopt(mount, path, headers).await.ok()?;
        upstream.get(upstream.url(mount, path, query.as_deref(), headers), headers).await
    }
}

impl BackgroundResponses {
    pub fn new(accounting: Arc<Accounting>, models: Arc<Registry>, objects: Arc<Objects>) -> Self {
        Self { accounting, models, objects, polls: Tasks::default(), unannounced: Mutex::default() }
    }

    /// Asks for the response until it has ended.
    pub fn watch(self: &Arc<Self>, call: &Call, unsettled: PendingResponse) {
        let mut unannounced = self.unannounced.lock();
        if unannounced.len() < MOST_WATCHED {
            unannounced.insert(unsettled.trip.id.clone(), ParentSpan::of(&call.headers));
            self.polls.spawn(self.clone().poll(Poller::like(call), unsettled));
        }
    }

    /// Takes up what an earlier process left pending. Without a held key there is no way to ask for it.
    pub async fn resume(self: Arc<Self>, is_run: bool) {
        let started = now();
        // The journal may hold responses that the store does not know yet, or does not know to be settled.
        let left = loop {
            if self.accounting.ledger.flush().await.is_ok()
                && let Ok(left) = self.objects.unsettled(MOST_WATCHED).await
            {
                break left;
            }
            tokio::time::sleep(STORE_RETRY).await;
        };
        let config = self.accounting.config();
        for unsettled in left {
            let trip = &unsettled.trip;
            // A run leaves a server's responses to the server, which has the keys to ask for them.
            let belongs_to_server = is_run && trip.run.is_none() && started - trip.at < LONGEST_WATCH;
            if belongs_to_server || trip.at >= started {
                continue;
            }
            let is_its_own = |it: &&Arc<Upstream>| it.name == trip.upstream && it.address == trip.upstream_address;
            let Some(upstream) = config.upstreams.iter().find(is_its_own).filter(|it| it.holds_key()) else {
                self.give_up(&unsettled).await;
                continue;
            };
            let poller =
                Poller { upstream: upstream.clone(), mount: Mount::V1, headers: HeaderMap::new(), query: None };
            self.polls.spawn(self.clone().poll(poller, unsettled));
        }
    }

    /// Settles it if `document` shows that it has ended. Returns whether it did.
    pub async fn take_in(&self, unsettled: &PendingResponse, document: &[u8]) -> bool {
        let mut reply = Reply::default();
        Api::Responses.dialect().read_document(Json::new(document), &mut reply);
        if reply.id.is_empty() || reply.is_pending {
            return false;
        }
        let mut trip = ended(&unsettled.trip, &reply);
        let config = self.accounting.config();
        let address = &unsettled.trip.upstream_address;
        let model = self.models.get_stored(&config, address, &trip.model).await;
        let of_model = |name: &str| model.is_hosted().then(|| self.models.pricing(&config, address, name)).flatten();
        PriceList { requested: model.pricing(), of_model: &of_model }.price(&mut trip);
        for path in reply.made_objects.iter().chain(&reply.items) {
            self.objects.keep(address, path, StoredObject::of_reply(&trip));
        }
        self.book(PendingResponse { trip, ..unsettled.clone() }).await;
        // The estimate may have closed an account that the client's next request should find open.
        if unsettled.trip.finality == Finality::Assumed {
            let _ = tokio::time::timeout(CORRECTION_WAIT, self.accounting.ledger.flush()).await;
        }
        true
    }

    /// Fetches a response once more before `call` deletes it, to learn its cost.
    pub async fn ask_a_last_time(&self, call: &Call, unsettled: &PendingResponse) {
        if let Some(answer) = Poller::like(call).ask(&unsettled.path).await {
            self.take_in(unsettled, &read_body(answer, LARGEST_BODY).await.unwrap_or_default()).await;
        }
    }

    async fn poll(self: Arc<Self>, mut poller: Poller, unsettled: PendingResponse) {
        let mut pause = FIRST_PAUSE;
        let mut refusals = 0;
        loop {
            tokio::time::sleep(pause).await;
            pause = (pause * 3 / 2).min(LONGEST_PAUSE);
            let object = self.objects.find_one(&poller.upstream.address, &unsettled.path).await;
            let is_settled = object.is_some_and(|object| object.unsettled.is_none());
            if is_settled && !self.unannounced.lock().contains_key(&unsettled.trip.id) {
                return;
            }
            let is_refusal = |status: StatusCode| status.is_client_error() && status != StatusCode::TOO_MANY_REQUESTS;
            match poller.ask(&unsettled.path).await {
                Some(answer) if answer.status().is_success() => {
                    refusals = 0;
                    let document = read_body(answer, LARGEST_BODY).await.unwrap_or_default();
                    // The process that made the call may have failed to store the upstream's prices.
                    let Poller { upstream, mount, headers, .. } = &poller;
                    self.models.get(&self.accounting.config(), upstream, mount, &unsettled.trip.model, headers).await;
                    let has_ended = self.take_in(&unsettled, &document).await;
                    if has_ended {
                        return;
                    }
                }
                Some(answer) if is_refusal(answer.status()) => refusals += 1,
                _ => {}
            }
            if refusals == MOST_REFUSALS || now() - unsettled.trip.at > LONGEST_WATCH {
                return self.give_up(&unsettled).await;
            }
        }
    }

    /// The client's fetch can still correct the estimate.
    async fn give_up(&self, unsettled: &PendingResponse) {
        let mut assumed = unsettled.clone();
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

/// The final record, still at the old cost.
fn ended(pending: &RoundTrip, reply: &Reply) -> RoundTrip {
    let mut trip = pending.clone();
    trip.finality = Finality::Final;
    trip.latency_ms = (now() - trip.at).max(0).unsigned_abs();
    trip.outcome = if reply.error.is_some() { Outcome::Error } else { Outcome::Completed };
    trip.name_reply(reply);
    trip.estimated = reply.usage.is_none() && reply.error.is_none() && !reply.reports_no_tokens;
    // One that was cancelled may not say what it had used by then.
    let output = trip.usage.output.min(UsageForecast::output_within(trip.latency_ms));
    let usage = reply.usage.or(trip.estimated.then_some(Usage { output, ..trip.usage }));
    let mut charges = usage.map(|usage| reply.charges(usage)).unwrap_or_default();
    let has_regional_endpoint = pending.charges.iter().flatten().any(|charge| charge.terms.has_regional_endpoint);
    charges.iter_mut().for_each(|charge| charge.terms.has_regional_endpoint = has_regional_endpoint);
    trip.set_charges(charges);
    trip
}
