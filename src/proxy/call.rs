//! A client's request without its body: who sent it, where it goes, and what its headers ask of pleat.

use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, StatusCode, header, request};
use hyper::body::{Body as _, Incoming};
use pleat_strategies::Trigger;

use super::access::Caller;
use super::body::Pieces;
use super::error::Rejection;
use super::headers::{label, text};
use super::peer::Peer;
use super::request_body::BodyReader;
use super::settings::Settings;
use super::{harness_name, login};
use crate::config::{Client, Secret};
use crate::registry::Registry;
use crate::runtime::random;
use crate::upstream::{ClientSignature, Scope, Upstream, describe};
use pleat_engine::NamedStrategy;
use pleat_engine::harness_compaction::HarnessCompaction;
use pleat_engine::models::Model;
use pleat_wire::hints::Hints;
use pleat_wire::{Billing, Mount};

const SESSION_HEADERS: [&str; 6] =
    ["x-pleat-session", "x-claude-code-session-id", "session-id", "session_id", "x-session-id", "x-session-affinity"];

/// Labels that `pleat run` adds to each of its requests, where the headers do not give them.
pub struct RunLabels {
    pub id: String,
    pub harness: String,
    pub project: Option<String>,
    pub tag: Option<String>,
}

pub struct Destination {
    pub upstream: Arc<Upstream>,
    pub mount: Mount,
    pub path: String,
    pub query: Option<String>,
}

/// Who wrote the body that is sent to the upstream.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum BodyAuthor {
    Client,
    /// pleat wrote or edited the body, but left out none of the client's history.
    Rewritten,
    /// pleat wrote the body with a cut in force.
    Shortened,
}

#[derive(Clone)]
pub struct Call {
    /// The call's record has the same id, unless the upstream is another pleat.
    pub id: String,
    /// If pleat makes this call itself: the id of the client's call that it is made for.
    pub on_behalf_of: Option<String>,
    /// A snapshot of the settings from when the request arrived.
    pub settings: Arc<Settings>,
    pub upstream: Arc<Upstream>,
    pub mount: Mount,
    /// The path after `/v1`, as the API's own provider would have it.
    pub path: String,
    pub query: Option<String>,
    /// The headers as they go to the provider.
    pub headers: HeaderMap,
    /// The region and service to sign the request for, if pleat signs it with its own AWS credentials.
    pub signing: Option<Scope>,
    pub client: Arc<Client>,
    /// The key with which the client authenticated to pleat.
    pub key: Option<Secret>,
    /// False for a caller who is not the owner and uses their own provider key. pleat's keys then pay for no summary.
    pub may_use_held_keys: bool,
    /// The id of the `pleat run` that relays it.
    pub run: Option<String>,
    pub harness: String,
    pub session: Option<String>,
    pub hints: Hints,
    pub tag: Option<String>,
    pub project: Option<String>,
    /// For the user's own service: the name of the harness's working folder. It is the project if nothing else names
    /// one.
    pub folder_name: Option<String>,
    pub strategy: NamedStrategy,
    pub chose_strategy: bool,
    pub trigger: Trigger,
    /// The request came over a WebSocket, where the provider keeps a response in memory even if it does not store it.
    pub is_on_socket: bool,
    pub arrived: Instant,
}

impl Call {
    pub async fn new(
        run: Option<&RunLabels>,
        settings: Arc<Settings>,
        destination: Destination,
        peer: &Peer,
        request: request::Parts,
    ) -> Result<Self, Rejection> {
        let mut headers = request.headers;
        let Destination { upstream, mount, path, query } = destination;
        let config = &settings.config;
        let signature = ClientSignature::of(&headers);
        let mut caller = Caller { peer, version: request.version, headers: &mut headers };
        let (client, key) = caller.client(&settings)?;
        let signing = upstream.signing_scope(&mount, signature, caller.headers);
        let needs_held_key = upstream.holds_key() || signing.is_some();
        let could_use_held_key = needs_held_key || config.summary_upstream.iter().any(|other| other.holds_key());
        let permission = if !client.is_named && could_use_held_key { caller.check_held_key(&settings) } else { Ok(()) };
        let may_use_held_keys = permission.is_ok();
        if needs_held_key {
            permission?;
        }
        if !client.is_named && !needs_held_key && upstream.base.is_loopback() {
            caller.mark_if_stranger(&settings);
        }
        login::remove_cookies(&mut headers);
        let invalid = |name: &str, fix: String| {
            let message =
                format!("invalid value '{}' for {name}: {fix}", label(text(&headers, name)).unwrap_or_default());
            Rejection::new(StatusCode::BAD_REQUEST, "invalid_request_error", message).with_client(&client.name)
        };
        let strategy = match text(&headers, "x-pleat-strategy") {
            "" => Some(&settings.default_strategy),
            name => settings.strategies.get(name),
        };
        let strategy = strategy
            .cloned()
            .ok_or_else(|| invalid("x-pleat-strategy", format!("use {}", settings.strategies.names())))?;
        let trigger = match text(&headers, "x-pleat-trigger") {
            "" => settings.config.trigger,
            name => crate::config::values::trigger(name).map_err(|fix| invalid("x-pleat-trigger", fix))?,
        };
        let session = SESSION_HEADERS.iter().find_map(|name| label(text(&headers, name)));
        let hints = Hints::of(&headers);
        let harness = harness_name::of(&headers, run.map(|run| &*run.harness));
        let own_or = |name, of_run: Option<&String>| label(text(&headers, name)).or_else(|| label(of_run?));
        let tag = own_or("x-pleat-tag", run.and_then(|run| run.tag.as_ref()));
        let project = own_or("x-pleat-project", run.and_then(|run| run.project.as_ref()));
        let folder_name = config.service.as_ref().and_then(|_| label(peer.process()?.folder_name.as_ref()?));
        let chose_strategy = !text(&headers, "x-pleat-strategy").is_empty();
        upstream
            .prepare_headers(&mount, &path, &mut headers)
            .await
            .map_err(|error| no_key(&upstream, &error).with_client(&client.name))?;
        Ok(Self {
            id: new_id(),
            on_behalf_of: None,
            settings,
            upstream,
            mount,
            path,
            query,
            headers,
            signing,
            client,
            key,
            may_use_held_keys,
            run: run.map(|run| run.id.clone()),
            harness,
            session,
            hints,
            tag,
            project,
            folder_name,
            strategy,
            chose_strategy,
            trigger,
            is_on_socket: false,
            arrived: Instant::now(),
        })
    }

    /// Returns a new call that pleat makes for this one, such as for a summary.
    pub fn on_its_behalf(&self) -> Self {
        Self { on_behalf_of: Some(self.id.clone()), ..self.once_more() }
    }

    /// A new call of the same client, with the same headers.
    pub fn once_more(&self) -> Self {
        Self { id: new_id(), arrived: Instant::now(), ..self.clone() }
    }

    /// Whether this client shares pleat's key with other clients, so that the provider cannot tell them apart.
    pub fn shares_held_key(&self) -> bool {
        self.client.is_named && (self.upstream.holds_key() || self.signing.is_some())
    }

    /// How the call is billed. The settings decide first, then the headers of its `reply`, then its own headers.
    pub fn billing(&self, reply: Option<&HeaderMap>) -> Billing {
        let stated = self.settings.config.billing_at(&self.upstream.address).or_else(|| Billing::of_reply(reply?));
        stated.unwrap_or_else(|| Billing::of_request(&self.headers, &self.upstream.address))
    }

    pub fn has_regional_endpoint(&self) -> bool {
        self.mount.is_regional(&self.upstream.address, &self.path)
    }

    /// Whether the request names an Azure deployment instead of a model.
    pub fn names_deployment(&self) -> bool {
        matches!(self.mount, Mount::Azure { .. }) || self.upstream.base.host().ends_with(".azure.com")
    }

    pub async fn model(&self, models: &Arc<Registry>, name: &str) -> Arc<Model> {
        models.get(&self.settings.config, &self.upstream, &self.mount, name, &self.headers).await
    }

    /// How the harness would compact a conversation with this model by itself.
    pub fn harness_compaction(&self, model: &str) -> Option<HarnessCompaction> {
        let betas = text(&self.headers, "anthropic-beta");
        HarnessCompaction::of(&self.harness, model, betas, self.settings.config.window_of_harness(&self.harness))
    }

    /// A hash of the request's beta flags, which can change a model's window. It is empty if there are none.
    pub fn betas(&self) -> String {
        let values = self.headers.get_all("anthropic-beta").iter().filter_map(|value| value.to_str().ok());
        let flags: std::collections::BTreeSet<&str> = values.flat_map(|list| list.split(',')).map(str::trim).collect();
        if flags.is_empty() {
            String::new()
        } else {
            format!("{:.16}", blake3::hash(format!("{flags:?}").as_bytes()).to_hex())
        }
    }

    /// Asks for uncompressed replies, because pleat has to read them.
    pub fn ask_for_uncompressed_replies(&mut self) {
        self.headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    }

    /// Posts a body. A body that pleat wrote is sent uncompressed, even if the client's was compressed.
    pub async fn post(&self, pieces: &[Bytes], author: BodyAuthor) -> Result<reqwest::Response, Rejection> {
        let mut headers = self.headers.clone();
        if author == BodyAuthor::Shortened && self.upstream.is_pleat() {
            // The next pleat must not cut again: it would mistake this cut's notes for the user's own words.
            headers.insert("x-pleat-trigger", HeaderValue::from_static("off"));
        }
        headers.insert(header::CONTENT_LENGTH, pieces.iter().map(|piece| piece.len()).sum::<usize>().into());
        if author != BodyAuthor::Client {
            headers.remove(header::CONTENT_ENCODING);
        }
        self.send_whole(Method::POST, headers, pieces).await
    }

    /// Sends the client's body as it arrives, unless it has to be signed.
    pub async fn forward(
        &self,
        bodies: &BodyReader,
        method: Method,
        incoming: Incoming,
    ) -> Result<reqwest::Response, Rejection> {
        if self.signing.is_some() {
            let received = bodies.read(&self.settings.config, &self.headers, incoming).await?;
            return self.send_whole(method, self.headers.clone(), std::slice::from_ref(&received.wire)).await;
        }
        let body = (!incoming.is_end_stream()).then(|| reqwest::Body::wrap(incoming));
        self.send(method, self.headers.clone(), body).await
    }

    /// Asks the upstream to upgrade to a WebSocket, with the client's own handshake headers.
    pub async fn ask_for_socket(&self) -> Result<reqwest::Response, Rejection> {
        let mut headers = self.headers.clone();
        // pleat has to read the frames, so it does not offer compression.
        for name in [header::SEC_WEBSOCKET_EXTENSIONS, header::CONTENT_LENGTH] {
            headers.remove(name);
        }
        headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
        self.send(Method::GET, headers, None).await
    }

    /// The URL of an API's `path` at this call's upstream.
    pub fn url(&self, path: &str) -> reqwest::Url {
        self.upstream.url(&self.mount, path, self.query.as_deref(), &self.headers)
    }

    async fn send_whole(
        &self,
        method: Method,
        mut headers: HeaderMap,
        pieces: &[Bytes],
    ) -> Result<reqwest::Response, Rejection> {
        if let Some(scope) = &self.signing {
            let signed =
                self.upstream.sign(scope, &method, &self.url(&self.path), &pieces.concat(), &mut headers).await;
            signed.map_err(|error| no_key(&self.upstream, &error))?;
        }
        let body = match pieces {
            [whole] => whole.clone().into(),
            _ => reqwest::Body::wrap(Pieces(pieces.iter().cloned().collect())),
        };
        self.send(method, headers, Some(body)).await
    }

    async fn send(
        &self,
        method: Method,
        headers: HeaderMap,
        body: Option<reqwest::Body>,
    ) -> Result<reqwest::Response, Rejection> {
        let timeout = self.settings.config.idle_timeout;
        let client = self.upstream.client().map_err(|cause| self.no_answer(&cause))?;
        let request = client.request(method, self.url(&self.path)).headers(headers);
        let request = if let Some(body) = body { request.body(body) } else { request };
        let answer = tokio::time::timeout(timeout, request.send()).await.map_err(|_| self.silence())?;
        let answer = answer.map_err(|error| self.no_answer(&describe(error)))?;
        self.upstream.note_reply(answer.headers());
        if matches!(answer.status(), StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
            self.upstream.forget_short_lived_keys();
        }
        Ok(answer)
    }

    pub fn no_answer(&self, cause: &str) -> Rejection {
        let message = format!("no answer from the upstream {}: {cause}", self.upstream.address);
        Rejection::new(StatusCode::BAD_GATEWAY, Rejection::NO_ANSWER, message)
    }

    pub fn silence(&self) -> Rejection {
        let timeout = self.settings.config.idle_timeout;
        let message = format!("the upstream {} was silent for {timeout:?}; see --idle-timeout", self.upstream.address);
        Rejection::new(StatusCode::GATEWAY_TIMEOUT, Rejection::TIMEOUT, message)
    }
}

fn no_key(upstream: &Upstream, error: &anyhow::Error) -> Rejection {
    Rejection::new(StatusCode::BAD_GATEWAY, "no_key", format!("no key for the upstream {}: {error:#}", upstream.name))
}

/// Returns an id that sorts by time, which orders round-trips within the same millisecond.
fn new_id() -> String {
    format!("{:016x}{:012x}", jiff::Timestamp::now().as_nanosecond(), random() >> 16)
}
