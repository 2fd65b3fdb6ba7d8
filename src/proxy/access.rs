//! Who may spend, and who may read the ledger.

use std::net::IpAddr;
use std::sync::Arc;

use base64::Engine;
use http::{HeaderMap, StatusCode, header};

use super::error::Rejection;
use crate::config::{Client, Config, Secret};
use crate::upstream::{CREDENTIALS, ClientSignature};

/// For a client that also sends its own key for the provider.
const KEY_HEADER: &str = "x-pleat-key";

/// Names the client, and takes its key for pleat out of the headers.
pub fn client(config: &Config, headers: &mut HeaderMap) -> Result<Arc<Client>, Rejection> {
    if let Some(anyone) = config.clients.iter().find(|client| client.key.is_none()) {
        return Ok(anyone.clone());
    }
    // An AWS SDK has no other place for it.
    let key_id = ClientSignature::of(headers).map(|signature| Secret::of(signature.key_id.as_bytes()));
    let mut named = config.clients.iter().find(|client| client.key == key_id).cloned();
    for name in [KEY_HEADER].into_iter().chain(CREDENTIALS) {
        let offered = headers.get(name).map(|value| Secret::of(without_scheme(value.as_bytes(), "bearer ")));
        if let Some(client) = config.clients.iter().find(|client| client.key == offered) {
            headers.remove(name);
            named = named.or(Some(client.clone()));
        }
    }
    let message = "this proxy needs a client key from its pleat.toml, sent as the API key or in x-pleat-key";
    named.ok_or_else(|| Rejection::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message))
}

/// Without client keys, only this machine's own programs may spend a key that pleat holds.
pub fn check_unnamed_spender(config: &Config, headers: &HeaderMap) -> Result<(), Rejection> {
    if !config.listen.ip().is_loopback() {
        let message =
            "on this address pleat signs for AWS only for named clients; give each a key under [clients.NAME]";
        return Err(Rejection::new(StatusCode::FORBIDDEN, "unnamed_client", message));
    }
    refuse_web_pages(headers, true)
}

/// Guards the pages and the metrics. A browser sends the token as the password of HTTP's basic scheme.
pub fn admin(config: &Config, headers: &HeaderMap) -> Result<(), Rejection> {
    let refuse = |message| Err(Rejection::new(StatusCode::UNAUTHORIZED, "admin_token", message));
    let Some(token) = &config.admin_token else {
        return match config.listen.ip().is_loopback() {
            true => refuse_web_pages(headers, false),
            false => refuse("on this address the pages and metrics need a token; start pleat with PLEAT_ADMIN_TOKEN"),
        };
    };
    let offered = headers.get(header::AUTHORIZATION).map_or(&[][..], |value| value.as_bytes());
    let basic = base64::prelude::BASE64_STANDARD.decode(without_scheme(offered, "basic ")).unwrap_or_default();
    let password = basic.splitn(2, |&byte| byte == b':').nth(1);
    if Secret::of(password.unwrap_or(without_scheme(offered, "bearer "))) != *token {
        return refuse("send the admin token as a bearer token, or as the password with any user name");
    }
    refuse_other_origins(headers)
}

fn without_scheme<'a>(value: &'a [u8], scheme: &str) -> &'a [u8] {
    let split = value.split_at_checked(scheme.len()).filter(|(start, _)| start.eq_ignore_ascii_case(scheme.as_bytes()));
    split.map_or(value, |(_, rest)| rest).trim_ascii()
}

/// Any page that the user opens can send requests to loopback, and by rebinding its own name even read the answers.
/// Following a link to pleat's pages is harmless, but nothing that `spends` is.
fn refuse_web_pages(headers: &HeaderMap, spends: bool) -> Result<(), Rejection> {
    let authority = text(headers, "host").parse::<http::uri::Authority>().ok();
    let host = authority.as_ref().map_or("", |authority| authority.host()).trim_matches(['[', ']']);
    let is_local = host.eq_ignore_ascii_case("localhost")
        || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback() || ip.is_unspecified());
    if headers.contains_key(header::HOST) && !is_local {
        let message =
            "this must be addressed as localhost or 127.0.0.1; for another name, set client keys and an admin token";
        return Err(Rejection::new(StatusCode::FORBIDDEN, "foreign_host", message));
    }
    if spends && matches!(text(headers, "sec-fetch-site"), "cross-site" | "same-site") {
        return Err(foreign_origin());
    }
    refuse_other_origins(headers)
}

fn refuse_other_origins(headers: &HeaderMap) -> Result<(), Rejection> {
    let is_own = text(headers, "origin").split_once("://").is_some_and(|(_, host)| host == text(headers, "host"));
    if is_own || !headers.contains_key(header::ORIGIN) { Ok(()) } else { Err(foreign_origin()) }
}

fn foreign_origin() -> Rejection {
    Rejection::new(StatusCode::FORBIDDEN, "foreign_origin", "a web page from another origin may not use this")
}

pub fn text<'a>(headers: &'a HeaderMap, name: &str) -> &'a str {
    headers.get(name).and_then(|value| std::str::from_utf8(value.as_bytes()).ok()).unwrap_or_default().trim()
}
