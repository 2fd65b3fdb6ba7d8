//! Restricts clients that share a provider key which pleat holds. Each may call the models, but may reach only the
//! files, responses and other objects that it created through pleat.

use http::{Method, StatusCode};

use super::call::Call;
use super::error::Rejection;
use super::objects::Objects;
use super::request_body::ReceivedBody;
use crate::config::Outage;
use crate::runtime::blocking;
use pleat_wire::Route;
use pleat_wire::objects::{StoredHistory, holders, is_history, named_by_form_field, named_in};

pub async fn check_path(objects: &Objects, call: &Call, method: &Method) -> Result<(), Rejection> {
    let path = &call.path;
    let is_safe_with_shared_key = Route::is_safe_with_shared_key(&call.mount, method, path);
    if !call.shares_held_key() || is_safe_with_shared_key || call.client.may_reach(method, path) {
        return Ok(());
    }
    let found = objects.find(&call.upstream.address, &holders(path)).await;
    if found.objects.iter().flatten().any(|object| object.client == call.client.name) {
        Ok(())
    } else if found.is_incomplete {
        Err(store_down())
    } else {
        Err(forbidden_path(call, method, path))
    }
}

/// Rejects a body that refers to an object which is not the client's. A stored history that pleat has never seen is
/// allowed, so that a conversation which began without pleat can continue.
pub async fn check_body(
    objects: &Objects,
    call: &Call,
    received: &ReceivedBody,
    held: Option<&StoredHistory>,
) -> Result<(), Rejection> {
    if !call.shares_held_key() {
        return Ok(());
    }
    let Some(body) = &received.decoded else {
        let message = "pleat has to read a body before it adds its own key for the provider; send the body uncompressed, or as \
             gzip or zstd";
        return Err(Rejection::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "unreadable_body", message));
    };
    let fields = received.form_fields(&call.headers).await?;
    let in_form = fields.iter().filter_map(|(name, value)| named_by_form_field(name, value));
    let named = blocking(|| named_in(body)).into_iter().chain(in_form).chain(held.map(|held| held.path.clone()));
    let paths: Vec<String> = named.filter(|path| !call.client.may_reach(&Method::GET, path)).collect();
    let found = objects.find(&call.upstream.address, &paths).await;
    let refuses_in_outage = call.settings.config.store_outage == Outage::Refuse;
    for (path, object) in paths.iter().zip(found.objects) {
        let reason = match object {
            Some(object) if object.client == call.client.name => continue,
            Some(_) => "belongs to another client",
            None if found.is_incomplete && (!is_history(path) || refuses_in_outage) => return Err(store_down()),
            None if is_history(path) => continue,
            None => "this client did not create through pleat",
        };
        let message = format!(
            "the request refers to /v1{}, which {reason}; an operator can allow it with `paths` under [clients.{}]",
            path.escape_debug(),
            call.client.name
        );
        return Err(Rejection::new(StatusCode::FORBIDDEN, "forbidden_object", message));
    }
    Ok(())
}

fn store_down() -> Rejection {
    let message = "pleat cannot check who owns this object, because its store is down; try again later";
    Rejection::new(StatusCode::SERVICE_UNAVAILABLE, "store_down", message)
}

fn forbidden_path(call: &Call, method: &Method, path: &str) -> Rejection {
    let name = &call.client.name;
    let collection = path.split('/').nth(1).unwrap_or_default().escape_debug();
    let message = format!(
        "client '{name}' may not call {method} /v1{:.200}. An operator can allow it with \"/v1/{collection:.100}\" in \
         `paths` under [clients.{name}]",
        path.escape_debug().to_string()
    );
    Rejection::new(StatusCode::FORBIDDEN, "forbidden_path", message)
}
