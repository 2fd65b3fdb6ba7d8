//! Opens a socket to the provider for a client's handshake.

use std::time::Duration;

use http::{HeaderMap, HeaderValue, Method, Response, StatusCode, header, request};
use hyper::upgrade::OnUpgrade;
use pleat_wire::hints::CODEX_TURN_METADATA;
use pleat_wire::{Api, JSON_TYPE, Route};

use super::admission::Admission;
use super::body::{self, Body};
use super::call::Call;
use super::error::Rejection;
use super::passthrough;
use super::peer::Peer;
use crate::upstream::STORE_HEADER;

/// Codex gives up on a socket after 15 seconds, and should have heard by then that there is none.
const OPENING_WAIT: Duration = Duration::from_secs(10);

/// A socket whose handshake the provider has accepted.
pub struct Socket {
    pub client: OnUpgrade,
    pub upstream: reqwest::Upgraded,
    pub is_upstream_pleat: bool,
    pub request: request::Parts,
    pub opening: Call,
}

impl Socket {
    /// Answers a client's handshake with the provider's answer to it. There is no socket if that is a refusal.
    pub async fn open(
        admission: Admission<'_>,
        peer: &Peer,
        mut request: request::Parts,
    ) -> Result<(Option<Self>, Response<Body>), Rejection> {
        let client = request.extensions.remove::<OnUpgrade>();
        let client =
            client.filter(|_| request.uri.path().trim_end_matches('/').ends_with(Api::Responses.profile().path));
        let client = client.ok_or_else(|| use_http("only the Responses API is relayed over WebSocket"))?;
        // A socket may do what a POST to its path may.
        request.method = Method::POST;
        let opening = admission.admit(peer, request.clone()).await?;
        if Route::of(&Method::POST, &opening.path) != Route::Model(Api::Responses) || opening.signing.is_some() {
            return Err(use_http("this route is not relayed over WebSocket"));
        }
        let answer = tokio::time::timeout(OPENING_WAIT, opening.ask_for_socket()).await;
        let answer = answer.map_err(|_| use_http("the upstream has not answered the handshake of a WebSocket"))?;
        let mut answer = answer.map_err(|fault| use_http(&fault.message))?;
        match answer.status() {
            StatusCode::SWITCHING_PROTOCOLS => {}
            // The client renews its login or waits, and then tries a socket again.
            StatusCode::UNAUTHORIZED | StatusCode::TOO_MANY_REQUESTS => {
                return Ok((None, passthrough::as_it_comes(answer, opening.settings.config.idle_timeout)));
            }
            status => {
                return Err(use_http(&format!("the upstream has answered the handshake of a WebSocket with {status}")));
            }
        }
        let mut head = passthrough::head_of(&mut answer);
        let upstream = answer.upgrade().await.map_err(|_| use_http("the upstream has broken off the handshake"))?;
        let is_upstream_pleat = head.headers().contains_key(STORE_HEADER);
        head.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
        head.headers_mut().insert(header::UPGRADE, HeaderValue::from_static("websocket"));
        as_for_http(&mut request.headers);
        Ok((Some(Self { client, upstream, is_upstream_pleat, request, opening }), head.map(|()| body::whole(""))))
    }
}

/// Turns the headers of a handshake into those of a request over HTTP, such as one for a summary.
fn as_for_http(headers: &mut HeaderMap) {
    let is_of_handshake = |(name, value): &(&header::HeaderName, &HeaderValue)| {
        name.as_str().starts_with("sec-websocket-")
            || *name == CODEX_TURN_METADATA
            || (*name == "openai-beta" && value.as_bytes().starts_with(b"responses_websockets"))
    };
    let names: Vec<_> = headers.iter().filter(is_of_handshake).map(|(name, _)| name.clone()).collect();
    names.into_iter().for_each(|name| _ = headers.remove(name));
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(JSON_TYPE));
}

/// Codex turns to HTTP at once after this status, and after any other only when it has used up its retries.
fn use_http(cause: &str) -> Rejection {
    Rejection::new(StatusCode::UPGRADE_REQUIRED, "websocket", format!("{cause}; use HTTP"))
}
