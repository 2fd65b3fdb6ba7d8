//! Routes each request to its handler.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use http::{Method, Request, Response, StatusCode, header};
use hyper::body::Incoming;
use parking_lot::Mutex;
use pleat_strategies::Trigger;

use super::admission::api_for_errors;
use super::body::Body;
use super::error::Rejection;
use super::headers::text;
use super::peer::Peer;
use super::socket_handshake::Socket;
use super::{Proxy, admin, hop, me, passthrough, request_body};
use pleat_wire::Route;

/// The state that the requests of one connection share.
pub struct ClientConnection {
    pub peer: Peer,
    /// The connection is within `--max-connections`.
    pub has_room: bool,
    pub has_sent_request: AtomicBool,
    /// The WebSocket that the connection becomes, once a request has upgraded it.
    pub socket: Mutex<Option<Socket>>,
}

pub async fn respond(
    proxy: Arc<Proxy>,
    connection: Arc<ClientConnection>,
    mut request: Request<Incoming>,
) -> Response<Body> {
    connection.has_sent_request.store(true, Relaxed);
    let (has_room, uri) = (connection.has_room, request.uri().clone());
    // HTTP/2 names the host in the URI.
    if let Some(host) = uri.authority().and_then(|host| header::HeaderValue::from_str(host.as_str()).ok()) {
        request.headers_mut().entry(header::HOST).or_insert(host);
    }
    // Only a rejected call to a model counts as a denial. Harnesses and browsers also probe optional paths, but with
    // GET.
    let is_call = (request.method() == Method::POST || wants_socket(&request))
        && !admin::serves(uri.path())
        && uri.path() != me::ME_PATH;
    let is_anthropic = request.headers().contains_key("anthropic-version");
    let outcome = if has_room { route(&proxy, &connection, request).await } else { Err(full(request.into_body())) };
    let mut response = outcome.unwrap_or_else(|rejection| {
        proxy.admission().report(&rejection, is_call);
        rejection.into_response(api_for_errors(&proxy.settings().config, uri.path(), is_anthropic))
    });
    hop::name_store(proxy.accounting.store(), response.headers_mut());
    if !has_room {
        response.headers_mut().insert(header::CONNECTION, header::HeaderValue::from_static("close"));
    }
    response
}

fn full(incoming: Incoming) -> Rejection {
    request_body::discard(incoming);
    Rejection::new(
        StatusCode::SERVICE_UNAVAILABLE,
        "overloaded",
        "too many connections are open; try again, or raise --max-connections",
    )
}

fn wants_socket(request: &Request<Incoming>) -> bool {
    text(request.headers(), "upgrade").eq_ignore_ascii_case("websocket")
}

async fn route(
    proxy: &Proxy,
    connection: &ClientConnection,
    request: Request<Incoming>,
) -> Result<Response<Body>, Rejection> {
    let (peer, wants_socket) = (&connection.peer, wants_socket(&request));
    let (request, incoming) = request.into_parts();
    if admin::serves(request.uri.path()) {
        return proxy.admin.respond(&proxy.settings(), peer, request, incoming).await;
    }
    if request.uri.path() == me::ME_PATH {
        return Box::pin(me::respond(&proxy.admin, proxy.admission(), peer, request, incoming)).await;
    }
    if wants_socket {
        let (socket, response) = Socket::open(proxy.admission(), peer, request).await?;
        *connection.socket.lock() = socket;
        return Ok(response);
    }
    let method = request.method.clone();
    let mut call = match proxy.admission().admit(peer, request).await {
        Ok(call) => call,
        Err(rejection) => {
            request_body::discard(incoming);
            return Err(rejection);
        }
    };
    let (exchange, client) = (&proxy.exchange, call.client.clone());
    let outcome = match Route::of(&method, &call.path) {
        Route::Model(api) => exchange.run(call, api, incoming).await,
        Route::ServerCompaction(api) => {
            call.trigger = Trigger::Off;
            exchange.run(call, api, incoming).await
        }
        Route::Plain(api) => exchange.run_plain(call, api, incoming).await,
        Route::Unmetered => exchange.run_unmetered(call, incoming).await,
        Route::Count(api) => passthrough::count(&exchange.compactor, &exchange.bodies, call, api, incoming).await,
        Route::Free => passthrough::relay(&exchange.services, &exchange.bodies, call, method, incoming).await,
    };
    outcome.map_err(|rejection| rejection.with_client(&client.name))
}
