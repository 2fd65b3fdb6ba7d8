//! `--keep-warm`: re-sends a paused conversation's prompt just before it would expire from the provider's cache. Each
//! ping is recorded as its own round-trip.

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
    /// The provider rejected the ping, and would reject another.
    Refused,
    Failed,
}

/// Sends each ping when it is due. It runs until it is dropped.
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
                    wait.lock().suspend_pings(now());
                    let harness = ping.call.harness.escape_debug();
                    let note = format!(
                        "the provider refused a ping for {harness}, so --keep-warm sends none for it in the next \
                             24 hours"
                    );
                    services.notes.say(note);
                }
            });
        }
    }
}

/// Sends one ping. It has succeeded only if it read from the cache and wrote nothing to it.
async fn send(services: &Arc<TripServices>, settings: &LiveSettings, ping: &Ping) -> Result<(), PingError> {
    // Send no ping after a reload, which may have removed the client or lowered a limit.
    let settings = settings.get();
    let is_outdated = !Arc::ptr_eq(&ping.call.settings.config, &settings.config);
    if is_outdated || has_resumed_elsewhere(services.accounting.store(), ping).await {
        return Err(PingError::Failed);
    }
    let mut call = ping.call.on_its_behalf();
    if let Some(key) = &call.key {
        // The key may have expired or been revoked, or the client may have moved to a team with other rules.
        let client = settings.client_with(key).and_then(Result::ok);
        call.client = client.filter(|it| it.team_name() == call.client.team_name()).ok_or(PingError::Failed)?;
    }
    call.headers.remove("idempotency-key");
    call.upstream.prepare_headers(&call.mount, &call.path, &mut call.headers).await.map_err(|_| PingError::Failed)?;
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
async fn has_resumed_elsewhere(store: &Store, ping: &Ping) -> bool {
    if !store.is_shared() {
        return false;
    }
    let Ok(mut connection) = store.connect().await else { return false };
    let latest = trips::latest_of(&mut connection, &ping.conversation).await.unwrap_or_default();
    latest.iter().any(|trip| trip.purpose == Purpose::Call && trip.id != ping.call.id && trip.at > ping.sent_at)
}
