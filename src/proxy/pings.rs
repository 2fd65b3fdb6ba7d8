//! `--keep-warm`: reads a paused conversation's prompt just before the provider's cache would let it go. Each ping is a
//! round-trip of its own in the ledger.

use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use tokio::task::JoinSet;

use super::pauses::Ping;
use super::payload::Payload;
use super::services::TripServices;
use super::settings::LiveSettings;
use super::trip::Trip;
use crate::runtime::{blocking, now};
use crate::spend::{Purpose, trips};
use crate::store::Store;

const TICK: Duration = Duration::from_millis(500);

#[derive(PartialEq)]
enum PingError {
    /// Another such ping would be refused too.
    Refused,
    Failed,
}

/// Sends the pings as they fall due, until it is dropped.
pub async fn keep_up(services: Arc<TripServices>, settings: Arc<LiveSettings>) {
    let mut pings = JoinSet::new();
    loop {
        tokio::time::sleep(TICK).await;
        while pings.try_join_next().is_some() {}
        for (ping, wait) in services.pauses.take_due_pings(now()) {
            let (services, settings) = (services.clone(), settings.clone());
            pings.spawn(async move {
                let Err(error) = send(&services, &settings, &ping).await else { return };
                wait.lock().stop_pinging();
                if error == PingError::Refused {
                    wait.lock().leave_agent_alone(now());
                    let harness = ping.call.harness.escape_debug();
                    let note =
                        format!("the provider refused a ping for {harness}, so --keep-warm sends it no more for a day");
                    services.notes.say(note);
                }
            });
        }
    }
}

/// A ping has succeeded only if it read from the cache and wrote nothing.
async fn send(services: &Arc<TripServices>, settings: &LiveSettings, ping: &Ping) -> Result<(), PingError> {
    // A reload may have revoked its client, or lowered a limit.
    let settings = settings.get();
    let is_outdated = !Arc::ptr_eq(&ping.call.settings.config, &settings.config);
    if is_outdated || has_gone_on_elsewhere(services.accounting.store(), ping).await {
        return Err(PingError::Failed);
    }
    let mut call = ping.call.on_its_behalf();
    if let Some(key) = &call.key {
        // The key may have expired or been revoked, or the client have moved to a team with other lists.
        let client = settings.client_with(key).and_then(Result::ok);
        call.client = client.filter(|it| it.team_name() == call.client.team_name()).ok_or(PingError::Failed)?;
    }
    call.headers.remove("idempotency-key");
    call.upstream.adopt(&call.mount, &call.path, &mut call.headers).await.map_err(|_| PingError::Failed)?;
    let payload = Payload::Plain(Box::new(blocking(|| ping.request())));
    let mut trip = Trip::begin(services, call, payload, None).await.map_err(|_| PingError::Failed)?;
    let began = trip.record().at;
    let answer = trip.send_internal().await.map(|reader| (reader.status, reader.reply.usage));
    let outcome = match answer {
        Some((StatusCode::BAD_REQUEST | StatusCode::UNPROCESSABLE_ENTITY, _)) => Err(PingError::Refused),
        Some((StatusCode::OK, Some(usage))) if usage.cache_read > 0 && usage.cache_write == 0 => {
            ping.cached_prompt.renew(began);
            Ok(())
        }
        _ => Err(PingError::Failed),
    };
    trip.finish().await;
    outcome
}

/// Whether another replica has served the conversation's next request.
async fn has_gone_on_elsewhere(store: &Store, ping: &Ping) -> bool {
    if !store.is_shared() {
        return false;
    }
    let Ok(mut connection) = store.connect().await else { return false };
    let latest = trips::latest_of(&mut connection, &ping.conversation).await.unwrap_or_default();
    latest.iter().any(|trip| trip.purpose == Purpose::Call && trip.id != ping.call.id && trip.at > ping.sent_at)
}
