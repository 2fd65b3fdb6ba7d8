//! Handles a client's WebSocket handshake by opening a socket to the provider.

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

/// Codex gives up on a handshake after 15 seconds, so it must be told to use HTTP before then.
const OPENING_WAIT: Duration = Duration::from_secs(10);

/// A socket whose handshake the provider has accepted.
pub struct Socket {
    pub client: OnUpgrade,
    pub upstream: reqwest::Upgraded,
    pub is_upstream_pleat: bool,
    pub request: request::Parts,
    /// The handshake as an admitted call, with its client and upstream.
    pub opening: Call,
}

impl Socket {
    /// Relays the provider's answer to a client's handshake. The socket is `None` if the provider refused.
    pub async fn open(
        admission: Admission<'_>,
        peer: &Peer,
        mut request: request::Parts,
    ) -> Result<(Option<Self>, Response<Body>), Rejection> {
        let client = request.extensions.remove::<OnUpgrade>();
        let client =
            client.filter(|_| request.uri.path().trim_end_matches('/').ends_with(Api::Responses.profile().path));
        let client = client.ok_or_else(|| use_http("only the Responses API is relayed over WebSocket"))?;
        // A socket has the same permissions as a POST to its path.
        request.method = Method::POST;
        let opening = admission.admit(peer, request.clone()).await?;
        if Route::of(&Method::POST, &opening.path) != Route::Model(Api::Responses) || opening.signing.is_some() {
            return Err(use_http("this route is not relayed over WebSocket"));
        }
        let answer = tokio::time::timeout(OPENING_WAIT, opening.ask_for_socket()).await;
        let answer = answer.map_err(|_| use_http("the upstream did not answer the WebSocket handshake"))?;
        let mut answer = answer.map_err(|fault| use_http(&fault.message))?;
        match answer.status() {
            StatusCode::SWITCHING_PROTOCOLS => {}
            // Relay these as they are: the client renews its login or waits, and then tries a socket again.
            StatusCode::UNAUTHORIZED | StatusCode::TOO_MANY_REQUESTS => {
                return Ok((None, passthrough::stream_through(answer, opening.settings.config.idle_timeout)));
            }
            status => {
                return Err(use_http(&format!("the upstream answered the WebSocket handshake with {status}")));
            }
        }
        let mut head = passthrough::head_of(&mut answer);
        let upstream = answer
            .upgrade()
            .await
            .map_err(|_| use_http("the upstream closed the connection during the WebSocket handshake"))?;
        let is_upstream_pleat = head.headers().contains_key(STORE_HEADER);
        head.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
        head.headers_mut().insert(header::UPGRADE, HeaderValue::from_static("websocket"));
        strip_handshake_headers(&mut request.headers);
        Ok((Some(Self { client, upstream, is_upstream_pleat, request, opening }), head.map(|()| body::whole(""))))
    }
}

/// Turns a handshake's headers into those of a plain HTTP request, which pleat needs for summaries.
fn strip_handshake_headers(headers: &mut HeaderMap) {
    let is_of_handshake = |(name, value): &(&header::HeaderName, &HeaderValue)| {
        name.as_str().starts_with("sec-websocket-")
            || *name == CODEX_TURN_METADATA
            || (*name == "openai-beta" && value.as_bytes().starts_with(b"responses_websockets"))
    };
    let names: Vec<_> = headers.iter().filter(is_of_handshake).map(|(name, _)| name.clone()).collect();
    names.into_iter().for_each(|name| _ = headers.remove(name));
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(JSON_TYPE));
}

/// Tells the client to use HTTP. Codex does so at once after a 426, but after any other status only when its retries
/// run out.
fn use_http(cause: &str) -> Rejection {
    Rejection::new(StatusCode::UPGRADE_REQUIRED, "websocket", format!("{cause}; use HTTP"))
}
