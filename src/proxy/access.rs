//! Access control: who may spend a key that pleat holds, and who may read the ledger.
//!
//! Every account on the machine can connect to loopback. So the pages and the keys that pleat holds are available only
//! to the owner (the user who started pleat), to the admin token, and to a client's key.

use std::net::IpAddr;
use std::sync::Arc;

use base64::Engine;
use http::{HeaderMap, HeaderValue, StatusCode, Version, header};

use super::error::Rejection;
use super::headers::{label, text};
use super::peer::Peer;
use super::settings::Settings;
use super::{harness_name, login};
use crate::config::{Client, InvalidKey, Secret, is_client_key};
use crate::upstream::{CREDENTIALS, ClientSignature};

/// Carries the key for pleat when the usual header holds the client's own key for the provider.
const KEY_HEADER: &str = "x-pleat-key";
/// Reverse proxies and tunnels add one of these.
const FORWARDING_HEADERS: [&str; 6] =
    ["forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip"];

/// The sender of a request, before it has been authenticated.
pub struct Caller<'a> {
    pub peer: &'a Peer,
    pub version: Version,
    pub headers: &'a mut HeaderMap,
}

impl Caller<'_> {
    /// Identifies the client by its key, and removes that key from the headers. Returns the client and the key.
    pub fn client(&mut self, settings: &Settings) -> Result<(Arc<Client>, Option<Secret>), Rejection> {
        match self.named_client(settings)? {
            Some((client, key)) => Ok((client, Some(key))),
            None => settings.roster.anyone.clone().map(|anyone| (anyone, None)).ok_or_else(|| self.lacks_key()),
        }
    }

    /// Like [`Self::client`], but only for a client with a key. Returns `None` if the headers have no known key.
    pub fn named_client(&mut self, settings: &Settings) -> Result<Option<(Arc<Client>, Secret)>, Rejection> {
        if !settings.roster.has_named_clients() {
            return Ok(None);
        }
        let valid = self.take_key(|key| Some((settings.client_with(key)?.ok()?, key.clone())));
        // An expired or revoked key is removed too, so that it never reaches the provider.
        match self.take_key(|key| settings.client_with(key)?.err()) {
            Some(invalid) if valid.is_none() => Err(self.invalid_key(invalid)),
            _ => Ok(valid),
        }
    }

    pub fn invalid_key(&self, InvalidKey { client, reason }: InvalidKey) -> Rejection {
        self.unauthorized("invalid_api_key", reason).with_client(&client)
    }

    pub fn lacks_key(&self) -> Rejection {
        if !offered_keys(self.headers).is_empty() {
            return self.unknown_key();
        }
        self.unauthorized(
            "invalid_api_key",
            "this proxy needs a client key from its operator. Send it as the API key or in x-pleat-key; if you did \
             send one, check that it was copied in full",
        )
    }

    pub fn unknown_key(&self) -> Rejection {
        self.unauthorized(
            "invalid_api_key",
            "this proxy does not know that client key; check that it is meant for this server",
        )
    }

    /// Checks that the caller may spend a key that pleat holds. Without a named client, only the owner and the admin
    /// token may.
    pub fn check_held_key(&mut self, settings: &Settings) -> Result<(), Rejection> {
        if self.take_key(|key| (*key == settings.admin_token).then_some(())).is_some() {
            return Ok(());
        }
        // Any page that the owner opens in a browser can send requests to loopback.
        if matches!(text(self.headers, "sec-fetch-site"), "cross-site" | "same-site") {
            return Err(foreign_origin());
        }
        self.check_origin()?;
        if self.is_direct(settings) && self.peer.is_owner() {
            return Ok(());
        }
        Err(self.unauthorized(
            "not_the_owner",
            "this proxy holds the key for this upstream, and spends it only for the user who started it. From another \
             account or through another proxy, send the admin token or a key from `pleat keys add` as the API key",
        ))
    }

    /// Marks a request from anyone but the owner as forwarded. pleat's own connections belong to the owner, so without
    /// the mark another pleat on this machine would spend its held key on a stranger's request.
    pub fn mark_if_stranger(&mut self, settings: &Settings) {
        if !(self.is_direct(settings) && self.peer.is_owner()) {
            self.headers.append(header::VIA, HeaderValue::from_static("1.1 pleat"));
        }
    }

    /// Checks that the caller may see the pages. `is_open_to_owner` is false if the operator requires the token from
    /// everyone.
    pub fn check_pages(&self, settings: &Settings, is_open_to_owner: bool) -> Result<(), Rejection> {
        let is_admitted = self.has_admin_token(settings)
            || login::has_cookie(self.headers, &settings.admin_token)
            || (is_open_to_owner && self.is_direct(settings) && self.peer.is_owner());
        if is_admitted { self.check_origin() } else { Err(self.lacks_admin_token()) }
    }

    /// Checks that the caller may read the metrics. Until clients are named, the metrics identify nobody, so a scraper
    /// in another account on the machine may read them.
    pub fn check_metrics(&self, settings: &Settings, is_open_to_owner: bool) -> Result<(), Rejection> {
        let is_open = settings.config.admin_token.is_none() && !settings.roster.has_named_clients();
        if is_open && self.is_direct(settings) {
            return self.check_origin();
        }
        self.check_pages(settings, is_open_to_owner)
    }

    fn lacks_admin_token(&self) -> Rejection {
        self.unauthorized(
            Rejection::NEEDS_ADMIN_TOKEN,
            "this needs the admin token, as a bearer token. Unless the operator has set one, it is in the address that \
             pleat printed when it started",
        )
    }

    /// Whether the request has the admin token, as a bearer token or as the password of HTTP's basic scheme.
    fn has_admin_token(&self, settings: &Settings) -> bool {
        let offered = self.headers.get(header::AUTHORIZATION).map_or(&[][..], |value| value.as_bytes());
        let basic = base64::prelude::BASE64_STANDARD.decode(without_scheme(offered, "basic ")).unwrap_or_default();
        let password = basic.splitn(2, |&byte| byte == b':').nth(1);
        Secret::of(password.unwrap_or(without_scheme(offered, "bearer "))) == settings.admin_token
    }

    /// Returns the first result of `recognize` over the request's keys, and removes every header whose key it
    /// recognises.
    fn take_key<T>(&mut self, recognize: impl Fn(&Secret) -> Option<T>) -> Option<T> {
        // An AWS SDK can send a key only as the access key id in its signature.
        let mut first = ClientSignature::of(self.headers).and_then(|it| recognize(&Secret::of(it.key_id.as_bytes())));
        for name in [KEY_HEADER].into_iter().chain(CREDENTIALS) {
            let offered = self.headers.get(name).map(|value| Secret::of(without_scheme(value.as_bytes(), "bearer ")));
            if let Some(known) = offered.as_ref().and_then(&recognize) {
                self.headers.remove(name);
                first.get_or_insert(known);
            }
        }
        first
    }

    /// Whether a program on this machine sent the request directly. The connection alone cannot tell, because a reverse
    /// proxy may run in the owner's account, and a web page can rebind its own domain to loopback.
    fn is_direct(&self, settings: &Settings) -> bool {
        let authority = text(self.headers, "host").parse::<http::uri::Authority>().ok();
        let host = authority.as_ref().map_or("", |authority| authority.host()).trim_matches(['[', ']']);
        let names_this_machine = !self.headers.contains_key(header::HOST)
            || host.eq_ignore_ascii_case("localhost")
            || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback() || ip.is_unspecified());
        // By default, nginx adds no forwarding header but speaks HTTP/1.0.
        let is_forwarded =
            self.version == Version::HTTP_10 || FORWARDING_HEADERS.iter().any(|&name| self.headers.contains_key(name));
        settings.config.listen.ip().is_loopback() && names_this_machine && !is_forwarded
    }

    pub fn check_origin(&self) -> Result<(), Rejection> {
        let origin = text(self.headers, "origin").split_once("://");
        let is_own = origin.is_some_and(|(_, host)| host == text(self.headers, "host"));
        if is_own || !self.headers.contains_key(header::ORIGIN) { Ok(()) } else { Err(foreign_origin()) }
    }

    /// Builds a 401 whose log line identifies the caller.
    fn unauthorized(&self, code: &'static str, message: impl Into<String>) -> Rejection {
        let mut caller = format!("{} at {}", harness_name::of(self.headers, None).escape_debug(), self.peer);
        if let Some(origin) = ["x-forwarded-for", "x-real-ip"].into_iter().find_map(|it| label(text(self.headers, it)))
        {
            caller += &format!(", forwarded for {}", origin.escape_debug());
        }
        Rejection::new(StatusCode::UNAUTHORIZED, code, message).with_caller(caller)
    }
}

/// Returns the keys in these headers that look like those of `pleat keys add`.
pub fn offered_keys(headers: &HeaderMap) -> Vec<Secret> {
    let signature = ClientSignature::of(headers);
    let values = [KEY_HEADER].into_iter().chain(CREDENTIALS).filter_map(|name| headers.get(name));
    let keys = values.map(|value| without_scheme(value.as_bytes(), "bearer "));
    keys.chain(signature.iter().map(|it| it.key_id.as_bytes()))
        .filter(|key| is_client_key(key))
        .map(Secret::of)
        .collect()
}

fn without_scheme<'a>(value: &'a [u8], scheme: &str) -> &'a [u8] {
    let split = value.split_at_checked(scheme.len()).filter(|(start, _)| start.eq_ignore_ascii_case(scheme.as_bytes()));
    split.map_or(value, |(_, rest)| rest).trim_ascii()
}

fn foreign_origin() -> Rejection {
    Rejection::new(StatusCode::FORBIDDEN, "foreign_origin", "a web page from another origin may not use this")
}
