//! Requests that are relayed but not recorded as round-trips: token counts, and other calls that cost nothing.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderValue, Method, Response, header};
use hyper::body::Incoming;

use super::body::{self, Body};
use super::call::{BodyAuthor, Call};
use super::compactor::Compactor;
use super::error::Rejection;
use super::objects::{Objects, StoredObject};
use super::payload::Payload;
use super::request_body::BodyReader;
use super::services::TripServices;
use super::{allow_lists, held_key};
use crate::runtime::{blocking, now};
use crate::upstream::{read_body, remove_hop_by_hop};
use pleat_wire::encoding::MAX_BODY;
use pleat_wire::listing::{filter_list, lists_models};
use pleat_wire::objects::{id_in, path_of, response_at};
use pleat_wire::time::{DAY, Millis};
use pleat_wire::{Api, JSON_TYPE, Route, has_type, named_models};

/// Relays a free call. Its reply is read only if it may finish a background response or name an object that the client
/// has just created.
pub async fn relay(
    TripServices { objects, background, .. }: &TripServices,
    bodies: &BodyReader,
    mut call: Call,
    method: Method,
    incoming: Incoming,
) -> Result<Response<Body>, Rejection> {
    if call.client.has_model_list() {
        if method == Method::GET && lists_models(&call.path) {
            return allowed_models(bodies, call, incoming).await;
        }
        named_models::in_path(&call.mount, &call.path)
            .map_or(Ok(()), |it| allow_lists::check_model(&call.client, &it))?;
    }
    let fetched = match response_at(&call.path) {
        Some(path) => objects.find_one(&call.upstream.address, path).await,
        None => None,
    };
    let unsettled = fetched.as_ref().and_then(|object| object.unsettled.as_ref());
    if let Some(unsettled) = unsettled.filter(|_| method == Method::DELETE) {
        background.fetch_before_delete(&call, unsettled).await;
    }
    let unsettled = unsettled.filter(|_| method != Method::DELETE);
    let makes_object = method == Method::POST && call.shares_held_key() && Route::makes_object(&call.path);
    let is_read = unsettled.is_some() || makes_object;
    if is_read {
        call.ask_for_uncompressed_replies();
    }
    let idle_timeout = call.settings.config.idle_timeout;
    // An upload is streamed. Any other body is checked first, because items that are added to a conversation can refer
    // to files.
    let mut answer = if makes_object && (has_type(&call.headers, JSON_TYPE) || !Route::takes_only_uploads(&call.path)) {
        let received = bodies.read(&call.settings.config, &call.headers, incoming).await?;
        held_key::check_body(objects, &call, &received, None).await?;
        call.post(std::slice::from_ref(&received.wire), BodyAuthor::Client).await?
    } else {
        call.forward(bodies, method.clone(), incoming).await?
    };
    if method == Method::DELETE && answer.status().is_success() {
        retire(objects, &call).await;
    }
    if !is_read || !answer.status().is_success() || !has_type(answer.headers(), JSON_TYPE) {
        return Ok(stream_through(answer, idle_timeout));
    }
    let head = head_of(&mut answer);
    let document = read_whole(&call, answer).await?;
    match unsettled {
        Some(unsettled) => _ = background.settle_if_ended(unsettled, &document).await,
        None => claim(objects, &call, &id_in(&document)).await,
    }
    Ok(head.map(|()| body::whole(document)))
}

/// The upstream's list of models, without those that the client may not use.
async fn allowed_models(bodies: &BodyReader, mut call: Call, incoming: Incoming) -> Result<Response<Body>, Rejection> {
    call.ask_for_uncompressed_replies();
    // The client's allow list can change while the upstream's list does not, so its cached copy may be stale.
    call.headers.remove(header::IF_NONE_MATCH);
    let mut answer = call.forward(bodies, Method::GET, incoming).await?;
    if !answer.status().is_success() {
        return Ok(stream_through(answer, call.settings.config.idle_timeout));
    }
    let mut head = head_of(&mut answer);
    head.headers_mut().remove(header::CONTENT_LENGTH);
    head.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    let list = read_whole(&call, answer).await?;
    let is_allowed = |model: &str| call.client.rules().all(|(_, rules)| rules.allows_model(model));
    let list =
        blocking(|| filter_list(&list, is_allowed)).ok_or_else(|| call.no_answer("its list of models is not JSON"))?;
    Ok(head.map(|()| body::whole(list)))
}

async fn read_whole(call: &Call, answer: reqwest::Response) -> Result<Vec<u8>, Rejection> {
    let read = tokio::time::timeout(call.settings.config.idle_timeout, read_body(answer, MAX_BODY));
    read.await.map_err(|_| call.silence())?.map_err(|error| call.no_answer(&error.to_string()))
}

/// Asks the provider to count the prompt that pleat would really send. A cut that is due is applied but not stored.
pub async fn count(
    compactor: &Compactor,
    bodies: &BodyReader,
    call: Call,
    api: Api,
    incoming: Incoming,
) -> Result<Response<Body>, Rejection> {
    let received = bodies.read(&call.settings.config, &call.headers, incoming).await?;
    let mut cut = None;
    if let Payload::Compacted(mut compaction) = compactor.open(&call, api, &received, true).await? {
        compaction.decide();
        compactor.advance(&call, &mut compaction).await;
        let request = compaction.request();
        cut = (!Arc::ptr_eq(&request.sent, &request.received)).then(|| request.sent.body.clone());
    }
    let author = if cut.is_none() { BodyAuthor::Client } else { BodyAuthor::Shortened };
    let answer = call.post(&[cut.unwrap_or(received.wire)], author).await?;
    Ok(stream_through(answer, call.settings.config.idle_timeout))
}

async fn claim(objects: &Objects, call: &Call, id: &str) {
    if !id.is_empty() {
        let object = StoredObject { client: call.client.name.clone(), expires: Millis::MAX, ..StoredObject::default() };
        objects.keep(&call.upstream.address, &path_of(&call.path, id), object);
        objects.save().await;
    }
}

/// Lets a deleted object's record expire in a day. Until then its owner gets the provider's own "not found".
async fn retire(objects: &Objects, call: &Call) {
    if let Some(object) = objects.find_one(&call.upstream.address, &call.path).await {
        objects.keep(
            &call.upstream.address,
            &call.path,
            StoredObject { expires: now() + DAY, ..StoredObject::clone(&object) },
        );
    }
}

pub fn stream_through(mut answer: reqwest::Response, idle_timeout: Duration) -> Response<Body> {
    let head = head_of(&mut answer);
    let chunks = futures_util::stream::try_unfold(answer, move |mut answer| async move {
        let chunk = tokio::time::timeout(idle_timeout, answer.chunk()).await?.map_err(io::Error::other)?;
        Ok(chunk.map(|chunk| (chunk, answer)))
    });
    head.map(|()| body::streamed(chunks))
}

pub fn head_of(answer: &mut reqwest::Response) -> Response<()> {
    let mut head = Response::new(());
    *head.status_mut() = answer.status();
    *head.headers_mut() = std::mem::take(answer.headers_mut());
    remove_hop_by_hop(head.headers_mut());
    head
}
