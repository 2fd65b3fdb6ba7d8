//! Works out where a request goes, and whether its sender may go there.

use std::sync::Arc;

use http::{HeaderMap, HeaderValue, StatusCode, request};
use pleat_wire::{Api, Mount, Route};

use super::access::offered_keys;
use super::call::{Call, Destination, RunLabels};
use super::error::Rejection;
use super::objects::Objects;
use super::peer::Peer;
use super::settings::LiveSettings;
use super::stored_keys::KeyFollower;
use super::{allow_lists, held_key};
use crate::config::Config;
use crate::notes::Notes;
use crate::spend::Accounting;
use crate::upstream::Upstream;

/// The parts of the proxy that are needed to admit or reject a request.
#[derive(Clone, Copy)]
pub struct Admission<'a> {
    pub settings: &'a LiveSettings,
    pub keys: &'a KeyFollower,
    pub run: Option<&'a RunLabels>,
    pub objects: &'a Objects,
    pub accounting: &'a Accounting,
    pub notes: &'a Notes,
}

impl Admission<'_> {
    pub async fn admit(self, peer: &Peer, mut request: request::Parts) -> Result<Call, Rejection> {
        let mut destination = destination(&self.settings.get().config, request.uri.path())?;
        destination.query = match request.uri.query() {
            Some(query) if destination.mount.is_google() => move_key_to_header(query, &mut request.headers),
            query => query.map(str::to_owned),
        };
        let settings = self.keys.settings_for(&offered_keys(&request.headers)).await?;
        destination.upstream = settings.config.upstream_by_login(destination.upstream, &request.headers);
        if let Some(other) = upstream_by_variable(&settings.config, &destination.upstream, peer)? {
            destination.upstream = Arc::new(other);
        }
        let method = request.method.clone();
        let call = Call::new(self.run, settings, destination, peer, request).await?;
        allow_lists::check_upstream(&call.client, &call.upstream.name)?;
        held_key::check_path(self.objects, &call, &method).await.map_err(|it| it.with_client(&call.client.name))?;
        Ok(call)
    }

    /// Reports a rejection in the log and the metrics. If the request was a call to a model, it is also counted in the
    /// ledger as a denial.
    pub fn report(self, rejection: &Rejection, is_call: bool) {
        rejection.report(self.accounting, self.run.map(|_| self.notes));
        if is_call {
            rejection.count_as_denial(self.accounting);
        }
    }
}

/// Guesses the API in whose shape to send an error, since a request can be rejected before its route is known.
pub fn api_for_errors(config: &Config, path: &str, has_anthropic_header: bool) -> Api {
    let PathParts { mount, rest, .. } = PathParts::of(config, path);
    let is_anthropic = has_anthropic_header || rest.contains(Api::Messages.profile().path);
    mount.api(&rest).unwrap_or(if is_anthropic { Api::Messages } else { Api::Chat })
}

/// For the user's own service: returns the upstream that the harness's base URL variable names, if that differs from
/// the route's upstream.
fn upstream_by_variable(config: &Config, route: &Upstream, peer: &Peer) -> Result<Option<Upstream>, Rejection> {
    let variable = config.service.as_ref().and_then(|service| service.outranked.get(&route.name));
    let Some(variable) = variable else { return Ok(None) };
    let origin = format!("http://{}", config.listen);
    let Some(url) = variable.other_upstream(&origin, |name| peer.process()?.base_url(name)) else { return Ok(None) };
    let base = url.parse().map_err(|fix| {
        let message = format!("the harness was started with an invalid {}: {fix}", variable.name);
        Rejection::new(StatusCode::BAD_REQUEST, "invalid_request_error", message)
    })?;
    Ok(Some(Upstream::new(&route.name, base, None, None)))
}

/// The parts of a request's path.
struct PathParts<'a> {
    named: Option<&'a Arc<Upstream>>,
    has_version: bool,
    mount: Mount,
    rest: String,
}

impl<'a> PathParts<'a> {
    /// Splits a path. A base URL with one `/v1` too few or too many works as well.
    fn of(config: &'a Config, path: &str) -> Self {
        let mut segments: Vec<&str> = path.split('/').filter(|segment| !segment.is_empty()).collect();
        let is_first = |upstream: &&Arc<Upstream>| {
            segments.first().is_some_and(|first| first.eq_ignore_ascii_case(&upstream.name))
        };
        let named = config.upstreams.iter().find(is_first);
        segments.drain(..usize::from(named.is_some()));
        let versions = segments.iter().take_while(|&&segment| segment == "v1").count();
        let (mount, rest) = Mount::of(&segments[versions..], versions > 0);
        Self { named, has_version: versions > 0, mount, rest }
    }
}

fn destination(config: &Config, path: &str) -> Result<Destination, Rejection> {
    let PathParts { named, has_version, mount, rest } = PathParts::of(config, path);
    // The URL parser or the upstream would resolve `..` and backslashes, which could escape the base URL or reach
    // another client's object.
    let decoded = path.to_ascii_lowercase().replace("%2e", ".").replace("%2f", "/").replace("%5c", "\\");
    let climbs = decoded.contains('\\') || decoded.split(['/', ';']).any(|segment| matches!(segment, "." | ".."));
    let is_api = !climbs && (has_version || mount != Mount::V1 || Route::is_known_api_path(&rest));
    let for_transfer = || config.gemini_upstream().filter(|_| mount.is_google_transfer());
    let upstream = named.or_else(for_transfer).or(config.default_upstream.as_ref()).filter(|_| is_api);
    upstream.map(|upstream| Destination { upstream: upstream.clone(), mount, path: rest, query: None }).ok_or_else(
        || {
            let named = config.upstreams.iter().map(|upstream| format!("/{}/v1", upstream.name));
            let bases: Vec<String> = config.default_upstream.iter().map(|_| "/v1".to_owned()).chain(named).collect();
            Rejection::new(
                StatusCode::NOT_FOUND,
                "not_found",
                format!("there is no such route; the APIs are under {}", bases.join(", ")),
            )
        },
    )
}

/// Moves Google's `key` query parameter into a header, where pleat looks for keys. Returns the rest of the query.
fn move_key_to_header(query: &str, headers: &mut HeaderMap) -> Option<String> {
    let key = form_urlencoded::parse(query.as_bytes()).find(|(name, _)| name == "key");
    let Some(mut key) = key.and_then(|(_, key)| HeaderValue::from_str(&key).ok()) else {
        return Some(query.to_owned());
    };
    key.set_sensitive(true);
    headers.entry("x-goog-api-key").or_insert(key);
    let rest: Vec<&str> = query.split('&').filter(|pair| !pair.starts_with("key=")).collect();
    (!rest.is_empty()).then(|| rest.join("&"))
}
