//! The way of a client's request to a model and back.

use std::sync::Arc;
use std::time::Duration;

use http::Response;
use hyper::body::Incoming;

use super::body::{self, Body};
use super::call::Call;
use super::error::Rejection;
use super::trip::{Errand, Trip};
use super::{Proxy, needs, response};
use crate::engine::{Extras, Outgoing};
use crate::runtime::survive;
use crate::wire::Api;

/// Each halves the guess at a window at least, which is enough to get from the largest to the smallest.
const MOST_RETRIES: usize = 8;
/// How long the opening events of a stream are held back, in case an overflow follows them.
const PRELUDE_HOLD: Duration = Duration::from_secs(2);
/// A smaller body cannot overflow any window, so nothing of its reply is held.
const SMALLEST_OVERFLOW_BYTES: usize = 2048;

pub async fn run(
    proxy: &Arc<Proxy>,
    mut call: Call,
    api: Api,
    incoming: Incoming,
) -> Result<Response<Body>, Rejection> {
    // Read the body.
    let received = body::read(proxy, &call, incoming).await?;
    call.ask_for_plain_replies();

    // Find its conversation and the cut in force.
    let opened = needs::open(proxy, &call, api, &received, false).await;
    if let (Some(recorder), Ok(compaction)) = (&proxy.recorder, &opened) {
        recorder.save(&compaction.situation().conversation, &compaction.situation().received);
    }
    let errand = opened.map_or_else(Errand::Unread, Errand::Compacted);

    // Reserve what it could cost.
    let mut trip = Trip::begin(proxy, call, api, errand, Some(received)).await?;

    // Cut if that is due, and send. Decide again for each refusal that teaches something.
    let mut next = Some(first_request(&mut trip).await);
    while let Some(outgoing) = next {
        let hold = if outgoing.len() < SMALLEST_OVERFLOW_BYTES { Duration::ZERO } else { PRELUDE_HOLD };
        if let Err(rejection) = trip.attempt(outgoing, hold).await {
            trip.finish().await;
            return Err(rejection);
        }
        next = retry(&mut trip).await;
    }

    // Relay the reply, and record it.
    response::relay(trip).await
}

async fn first_request(trip: &mut Trip) -> Outgoing {
    if let Some(compaction) = trip.compaction() {
        compaction.decide();
    }
    prepare(trip).await.unwrap_or_else(|| trip.untouched())
}

/// A different request to try, after a refusal that the client has not seen.
async fn retry(trip: &mut Trip) -> Option<Outgoing> {
    let has_output = trip.relay()?.reader.reply.output_bytes > 0;
    if has_output || trip.record().recovered.len() == MOST_RETRIES {
        return None;
    }
    trip.learn_from_refusal().then_some(())?;
    prepare(trip).await.filter(|next| !trip.has_sent(next))
}

/// Lets the engine come to its decision, and writes the body.
async fn prepare(trip: &mut Trip) -> Option<Outgoing> {
    let proxy = trip.proxy.clone();
    let call = trip.call.clone();
    let compaction = trip.compaction()?;
    needs::meet_all(&proxy, &call, compaction).await;
    let config = &call.settings.config;
    let extras = Extras { stream_usage: config.stream_usage, cache_marks: config.cache_marks };
    survive(|| Outgoing::new(compaction.situation(), extras))
}
