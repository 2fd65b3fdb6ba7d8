//! Browser logins: the admin token or a client's key is shown once, and a cookie then stands in for it.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use cookie::time::Duration;
use cookie::{Cookie, SameSite};
use http::{HeaderMap, HeaderValue, header};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;

use super::headers::text;
use crate::config::{Config, Roster, Secret};

/// The token's field in the login form, and in the address that pleat prints.
pub const TOKEN_FIELD: &str = "token";
const COOKIE_PREFIX: &str = "pleat-login-";
const CLIENT_COOKIE: &str = "pleat-login-client";
const MAX_FORM_BYTES: usize = 16 * 1024;
const LIFETIME: Duration = Duration::days(365);

/// Splits a query or a form into its token, if it has one, and the other fields.
pub fn split_off_token(fields: &str) -> (Option<String>, String) {
    let token = form_urlencoded::parse(fields.as_bytes()).find(|(name, _)| name == TOKEN_FIELD);
    let others: Vec<&str> = fields.split('&').filter(|field| field.split('=').next() != Some(TOKEN_FIELD)).collect();
    (token.map(|(_, token)| token.trim().to_owned()), others.join("&"))
}

pub async fn token_in_form(config: &Config, incoming: Incoming) -> Option<String> {
    let form = tokio::time::timeout(config.client_timeout, Limited::new(incoming, MAX_FORM_BYTES).collect());
    split_off_token(&String::from_utf8_lossy(&form.await.ok()?.ok()?.to_bytes())).0
}

/// Whether the browser connected over TLS, either to pleat or to a reverse proxy.
pub fn is_secure(config: &Config, request: &HeaderMap) -> bool {
    config.tls.is_some() || text(request, "x-forwarded-proto") == "https"
}

/// Returns the `Set-Cookie` value that logs a browser in with the admin token.
pub fn admin_cookie(config: &Config, request: &HeaderMap, admin_token: &Secret) -> Option<HeaderValue> {
    set_cookie(config, request, Cookie::new(cookie_name(admin_token), cookie_value(admin_token)))
}

/// Returns the `Set-Cookie` value that logs a browser in with a client's key or, given `None`, logs it out.
pub fn client_cookie(config: &Config, request: &HeaderMap, login: Option<(&str, &Secret)>) -> Option<HeaderValue> {
    let value = login.map(|(client, key)| format!("{}.{}", cookie_value(key), BASE64_URL_SAFE_NO_PAD.encode(client)));
    set_cookie(config, request, Cookie::new(CLIENT_COOKIE, value.unwrap_or_default()))
}

/// Returns the key with which this browser logged in, even if that has since expired or been revoked.
pub fn key_of_cookie(request: &HeaderMap, roster: &Roster) -> Option<Secret> {
    let cookie = cookies(request).find(|cookie| cookie.name() == CLIENT_COOKIE)?;
    let (proof, client) = cookie.value().split_once('.')?;
    let client = String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(client).ok()?).ok()?;
    roster
        .keys_of(&client)
        .find(|key| Secret::of(cookie_value(key).as_bytes()) == Secret::of(proof.as_bytes()))
        .cloned()
}

fn set_cookie(config: &Config, request: &HeaderMap, cookie: Cookie<'_>) -> Option<HeaderValue> {
    let lifetime = if cookie.value().is_empty() { Duration::ZERO } else { LIFETIME };
    let cookie = Cookie::build(cookie).path("/").http_only(true).same_site(SameSite::Lax);
    HeaderValue::try_from(cookie.secure(is_secure(config, request)).max_age(lifetime).to_string()).ok()
}

pub fn has_cookie(request: &HeaderMap, admin_token: &Secret) -> bool {
    let right = Secret::of(cookie_value(admin_token).as_bytes());
    cookies(request).any(|cookie| Secret::of(cookie.value().as_bytes()) == right)
}

/// Removes pleat's cookies from a request. A browser also sends them to the API's paths, and they must not reach a
/// provider.
pub fn remove_cookies(request: &mut HeaderMap) {
    let (own, others): (Vec<_>, Vec<_>) = cookies(request).partition(|cookie| cookie.name().starts_with(COOKIE_PREFIX));
    if own.is_empty() {
        return;
    }
    let others: Vec<String> = others.iter().map(Cookie::to_string).collect();
    request.remove(header::COOKIE);
    if let Some(value) = HeaderValue::try_from(others.join("; ")).ok().filter(|value| !value.is_empty()) {
        request.insert(header::COOKIE, value);
    }
}

fn cookies(request: &HeaderMap) -> impl Iterator<Item = Cookie<'_>> {
    let lines = request.get_all(header::COOKIE).iter().map(|line| String::from_utf8_lossy(line.as_bytes()));
    lines.flat_map(Cookie::split_parse).flatten()
}

/// Browsers share cookies between the ports of a host, so each token gets its own cookie name.
fn cookie_name(admin_token: &Secret) -> String {
    format!("{COOKIE_PREFIX}{:.8}", admin_token.derive("pleat 2026 name of the login cookie"))
}

/// The login cookie's value. It gives access to the pages but, unlike the token or key behind it, cannot spend.
fn cookie_value(secret: &Secret) -> String {
    secret.derive("pleat 2026 value of the login cookie")
}
