//! Relays a round-trip's reply to the client. The round-trip is recorded before the end of the reply is sent.

use std::io;

use bytes::Bytes;
use futures_util::stream;
use http::{HeaderMap, HeaderValue, Response, header};

use super::attempt::End;
use super::body::{self, Body};
use super::error::Rejection;
use super::trip::Trip;
use super::{hop, limit_headers};
use crate::upstream::remove_hop_by_hop;
use pleat_wire::panics::catch_panic;

/// How much of a reply has arrived when its headers are sent on.
enum Arrival {
    Nothing(Rejection),
    Part,
    Whole(Bytes),
}

pub async fn relay(mut trip: Trip) -> Result<Response<Body>, Rejection> {
    let own_headers = own_headers(&mut trip);
    let call = trip.call.clone();
    let Some(relay) = trip.relay() else { return Err(call.no_answer("it was not asked")) };
    let has_nothing = !relay.reader.has_content && !relay.reader.saw_last;
    let status = relay.reader.status;
    let mut headers = std::mem::take(&mut relay.headers);
    let arrival = match relay.end {
        Some(End::Silent) if has_nothing => Arrival::Nothing(call.silence()),
        Some(End::Broken) if has_nothing => Arrival::Nothing(call.no_answer("its reply broke off")),
        Some(End::Clean) => Arrival::Whole(relay.reader.take().unwrap_or_default()),
        _ => Arrival::Part,
    };
    remove_hop_by_hop(&mut headers);
    headers.remove(header::CONTENT_LENGTH);
    headers.extend(own_headers);
    trip.tightest_limit().inspect(|budget| limit_headers::add(budget, &mut headers));
    let mut response = Response::new(match arrival {
        Arrival::Nothing(rejection) => {
            trip.finish().await;
            return Err(rejection);
        }
        Arrival::Part => body::streamed(stream::try_unfold(trip, next_chunk)),
        Arrival::Whole(bytes) if status.is_success() && !bytes.is_empty() => {
            headers.insert(header::CONTENT_LENGTH, bytes.len().into());
            body::streamed(stream::once(record_then_release(trip, bytes)))
        }
        // A client may act on an error status without reading the body, so record before sending the headers.
        Arrival::Whole(bytes) => {
            trip.finish().await;
            body::whole(bytes)
        }
    });
    *response.status_mut() = status;
    *response.headers_mut() = headers;
    Ok(response)
}

fn own_headers(trip: &mut Trip) -> HeaderMap {
    let mut headers = HeaderMap::new();
    let request = trip.compaction().map(|compaction| compaction.request());
    if let Some((received, sent)) = request.and_then(|it| catch_panic(|| (it.received_size(), it.size()))) {
        headers.insert("x-pleat-tokens-received", received.into());
        headers.insert("x-pleat-tokens-sent", sent.into());
    }
    if let Ok(conversation) = HeaderValue::from_str(&trip.record().conversation) {
        headers.insert("x-pleat-conversation", conversation);
    }
    hop::name_record(trip.record(), &mut headers);
    if let Some(reason) = trip.record().bypass {
        headers.insert("x-pleat-bypass", HeaderValue::from_static(reason.into()));
    }
    headers
}

/// Sends the headers first, so that the client parses them while the round-trip is recorded.
async fn record_then_release(mut trip: Trip, bytes: Bytes) -> io::Result<Bytes> {
    tokio::task::yield_now().await;
    trip.finish().await;
    Ok(bytes)
}

async fn next_chunk(mut trip: Trip) -> io::Result<Option<(Bytes, Trip)>> {
    while let Some(relay) = trip.relay() {
        let chunk = relay.reader.take();
        if chunk.is_none() && relay.end.is_none() {
            // Everything that has arrived is already on its way to the client, so this does not delay it.
            trip.refresh_estimate();
            if let Some(relay) = trip.relay() {
                relay.pump().await;
            }
            continue;
        }
        let has_ended_well = relay.reader.saw_last || relay.end == Some(End::Clean);
        if relay.is_over() {
            trip.finish().await;
        }
        trip.claim_background_reply().await;
        if chunk.is_some() || has_ended_well {
            return Ok(chunk.map(|chunk| (chunk, trip)));
        }
        // Let the earlier chunks go out before the error breaks the connection.
        tokio::task::yield_now().await;
        return Err(io::Error::other("the upstream's reply broke off"));
    }
    Ok(None)
}
