//! What a named client may reach with a key that pleat holds: the models, and the objects that it made through pleat.

use http::{Method, StatusCode};

use super::Proxy;
use super::body::Received;
use super::call::Call;
use super::error::Rejection;
use crate::config::Outage;
use crate::wire::Route;
use crate::wire::objects::{HeldHistory, files_named_in, holders};

pub async fn check_path(proxy: &Proxy, call: &Call, method: &Method) -> Result<(), Rejection> {
    let path = &call.path;
    let is_for_everyone = Route::is_for_everyone(&call.mount, method, path);
    if !call.shares_held_key() || is_for_everyone || call.client.is_granted(method, path) {
        return Ok(());
    }
    let found = proxy.objects.find(&call.upstream.address, &holders(path)).await;
    if found.objects.iter().flatten().any(|object| object.client == call.client.name) {
        Ok(())
    } else if found.is_incomplete {
        Err(store_down())
    } else {
        Err(refusal(call, path))
    }
}

/// Refuses a body that names another client's object. One that pleat has never seen passes, so that a history which
/// began without pleat can go on.
pub async fn check_body(
    proxy: &Proxy,
    call: &Call,
    received: &Received,
    held: Option<&HeldHistory>,
) -> Result<(), Rejection> {
    if !call.shares_held_key() {
        return Ok(());
    }
    let mut paths = files_named_in(received.decoded.as_ref().unwrap_or(&received.wire));
    paths.extend(held.map(|held| held.path.clone()));
    paths.retain(|path| !call.client.is_granted(&Method::GET, path));
    let found = proxy.objects.find(&call.upstream.address, &paths).await;
    if found.is_incomplete && call.settings.config.store_outage == Outage::Refuse {
        return Err(store_down());
    }
    let mut named = paths.iter().zip(found.objects);
    match named.find(|(_, object)| object.as_ref().is_some_and(|object| object.client != call.client.name)) {
        Some((path, _)) => {
            let message = format!("the request names {}, which another client has made", path.escape_debug());
            Err(Rejection::new(StatusCode::FORBIDDEN, "forbidden_object", message))
        }
        None => Ok(()),
    }
}

fn store_down() -> Rejection {
    let message = "the store that knows whose object this is, is down; try again later";
    Rejection::new(StatusCode::SERVICE_UNAVAILABLE, "store_down", message)
}

fn refusal(call: &Call, path: &str) -> Rejection {
    let name = &call.client.name;
    let collection = path.split('/').nth(1).unwrap_or_default().escape_debug();
    let message = format!(
        "with the shared key, the client {name} reaches only the models and what it made through pleat, and nothing else \
         under /v1/{collection:.100}; the operator can grant that with `paths` under [clients.{name}]"
    );
    Rejection::new(StatusCode::FORBIDDEN, "forbidden_path", message)
}
