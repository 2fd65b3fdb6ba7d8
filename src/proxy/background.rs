//! Responses that a provider finishes in the background. Each gets a provisional record at once, and a final one when
//! pleat or the client first sees it ended. The store takes the final one once, whoever writes it.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, StatusCode};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Proxy;
use super::objects::Object;
use super::tasks::Tasks;
use crate::runtime::{DAY, Millis, now};
use crate::spend::{JournalLine, Outcome, PriceList, RoundTrip};
use crate::upstream::{Upstream, read_body};
use crate::wire::encoding::LARGEST_BODY;
use crate::wire::json::Json;
use crate::wire::{Api, Reply};

const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// After this long, or this many refusals in a row, the estimate stands.
const LONGEST_WATCH: Millis = DAY;
const MOST_REFUSALS: usize = 5;
/// Further ones are settled when their client fetches them.
const MOST_WATCHED: usize = 10_000;

#[derive(Default)]
pub struct Watchers {
    pub tasks: Tasks,
    /// The round-trips that this process has yet to show in its metrics and its log.
    unannounced: Mutex<HashSet<String>>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Unsettled {
    pub path: String,
    pub trip: RoundTrip,
    pub accounts: Vec<String>,
}

/// `headers` hold the caller's key, which stays in memory only.
pub fn watch(proxy: &Arc<Proxy>, upstream: Arc<Upstream>, headers: HeaderMap, unsettled: Unsettled) {
    let mut unannounced = proxy.watchers.unannounced.lock();
    if unannounced.len() < MOST_WATCHED {
        unannounced.insert(unsettled.trip.id.clone());
        proxy.watchers.tasks.spawn(poll(proxy.clone(), upstream, headers, unsettled));
    }
}

/// Takes up what an earlier process left unsettled, where pleat holds the key to ask for it.
pub async fn resume(proxy: Arc<Proxy>) {
    let settings = proxy.settings();
    for unsettled in proxy.objects.unsettled(MOST_WATCHED).await.unwrap_or_default() {
        let is_its_own =
            |it: &&Arc<Upstream>| it.name == unsettled.trip.upstream && it.address == unsettled.trip.upstream_address;
        let Some(upstream) = settings.config.upstreams.iter().find(is_its_own).filter(|it| it.holds_key()) else {
            continue;
        };
        let mut headers = HeaderMap::new();
        upstream.adopt(&unsettled.path, &mut headers);
        proxy.watchers.tasks.spawn(poll(proxy.clone(), upstream.clone(), headers, unsettled));
    }
}

/// Settles it if `document` shows that it has ended. Returns whether it did.
pub async fn take_in(proxy: &Proxy, unsettled: &Unsettled, document: &[u8]) -> bool {
    let mut reply = Reply::default();
    Api::Responses.dialect().read_document(Json::new(document), &mut reply);
    let has_ended = !reply.id.is_empty() && !reply.is_pending;
    if has_ended {
        settle(proxy, unsettled, &reply).await;
    }
    has_ended
}

async fn poll(proxy: Arc<Proxy>, upstream: Arc<Upstream>, headers: HeaderMap, unsettled: Unsettled) {
    let mut pause = FIRST_PAUSE;
    let mut refusals = 0;
    loop {
        tokio::time::sleep(pause).await;
        pause = (pause * 3 / 2).min(LONGEST_PAUSE);
        let object = proxy.objects.find_one(&upstream.address, &unsettled.path).await;
        let is_settled = object.is_some_and(|object| object.unsettled.is_none());
        if is_settled && !proxy.watchers.unannounced.lock().contains(&unsettled.trip.id) {
            return;
        }
        match upstream.get(upstream.url(&unsettled.path, None, &headers), &headers).await {
            Some(answer) if answer.status().is_success() => {
                refusals = 0;
                let document = read_body(answer, LARGEST_BODY).await.unwrap_or_default();
                let has_ended = take_in(&proxy, &unsettled, &document).await;
                if has_ended {
                    return;
                }
            }
            Some(answer) if answer.status().is_client_error() && answer.status() != StatusCode::TOO_MANY_REQUESTS => {
                refusals += 1
            }
            _ => {}
        }
        if refusals == MOST_REFUSALS || now() - unsettled.trip.at > LONGEST_WATCH {
            return settle(&proxy, &unsettled, &Reply::default()).await;
        }
    }
}

/// Without usage the estimate stands, unless the response has failed.
async fn settle(proxy: &Proxy, unsettled: &Unsettled, reply: &Reply) {
    let mut trip = unsettled.trip.clone();
    trip.is_provisional = false;
    trip.latency_ms = (now() - trip.at).max(0).unsigned_abs();
    if reply.error.is_some() {
        trip.outcome = Outcome::Error;
    }
    if reply.usage.is_some() || reply.error.is_some() {
        trip.name_reply(reply);
        trip.estimated = false;
        trip.set_charges(reply.usage.map(|usage| reply.charges(usage)).unwrap_or_default());
    }
    let config = proxy.settings().config.clone();
    let address = &unsettled.trip.upstream_address;
    let model = proxy.models.get_stored(&config, address, &trip.model).await;
    let of_model = |name: &str| model.is_hosted().then(|| proxy.models.pricing(&config, address, name)).flatten();
    PriceList { requested: model.pricing(), of_model: &of_model }.price(&mut trip);
    proxy.objects.keep(address, &unsettled.path, Object::of_reply(&trip));
    let line = JournalLine { trip, accounts: unsettled.accounts.clone(), ..JournalLine::default() };
    let is_unannounced = proxy.watchers.unannounced.lock().remove(&line.trip.id);
    if is_unannounced {
        proxy.announce(&line);
    }
    proxy.ledger.append(line);
    proxy.objects.save().await;
}
