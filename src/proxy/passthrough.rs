//! Requests that are relayed but are no round-trips: token counts, and all other paths.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use http::{Method, Response};
use hyper::body::{Body as _, Incoming};

use super::body::{self, Body};
use super::call::Call;
use super::error::Rejection;
use super::{Proxy, needs};
use crate::spend::Denial;
use crate::upstream::remove_hop_by_hop;
use crate::wire::Api;

pub async fn relay(call: &Call, method: Method, incoming: Incoming) -> Result<Response<Body>, Rejection> {
    // Embeddings, images and batches cost money that pleat does not meter.
    if method == Method::POST && call.client.has_limits() {
        body::discard(incoming);
        return Err(Denial::Unmetered.into());
    }
    let body = (!incoming.is_end_stream()).then(|| reqwest::Body::wrap(incoming));
    Ok(as_it_comes(call.send(method, call.headers.clone(), body).await?, call.settings.config.idle_timeout))
}

/// Has the provider count what would really be sent, without making a cut.
pub async fn count(proxy: &Arc<Proxy>, call: Call, api: Api, incoming: Incoming) -> Result<Response<Body>, Rejection> {
    let received = body::read(proxy, &call, incoming).await?;
    let mut cut = None;
    if let Ok(mut compaction) = needs::open(proxy, &call, api, &received, true).await {
        compaction.decide();
        needs::meet_all(proxy, &call, &mut compaction).await;
        let situation = compaction.situation();
        cut = (!Arc::ptr_eq(&situation.sent, &situation.received)).then(|| situation.sent.body.clone());
    }
    let is_original = cut.is_none();
    let answer = call.post(&[cut.unwrap_or(received.wire)], is_original).await?;
    Ok(as_it_comes(answer, call.settings.config.idle_timeout))
}

fn as_it_comes(mut answer: reqwest::Response, patience: Duration) -> Response<Body> {
    let status = answer.status();
    let mut headers = std::mem::take(answer.headers_mut());
    remove_hop_by_hop(&mut headers);
    let chunks = futures_util::stream::try_unfold(answer, move |mut answer| async move {
        let chunk = tokio::time::timeout(patience, answer.chunk()).await?.map_err(io::Error::other)?;
        Ok(chunk.map(|chunk| (chunk, answer)))
    });
    let mut response = Response::new(body::streamed(chunks));
    *response.status_mut() = status;
    *response.headers_mut() = headers;
    response
}
