//! A provider: where its endpoints are, and how to call it on a client's behalf.

mod aws;
mod key;

use std::str::FromStr;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::Context;
use http::Method;
use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use parking_lot::RwLock;
use reqwest::Url;

pub use aws::{AwsKey, ClientSignature, Scope};
pub use key::{HeldKey, KeyCommand};

use pleat_wire::{Api, KeyHeader, Location, Mount};

const PRESETS: [(&str, &str); 13] = [
    ("anthropic", "https://api.anthropic.com"),
    ("deepseek", "https://api.deepseek.com"),
    ("fireworks", "https://api.fireworks.ai/inference/v1"),
    ("gemini", "https://generativelanguage.googleapis.com/v1beta/openai"),
    ("groq", "https://api.groq.com/openai/v1"),
    ("llamacpp", "http://127.0.0.1:8080"),
    ("lmstudio", "http://127.0.0.1:1234"),
    ("mistral", "https://api.mistral.ai/v1"),
    ("ollama", "http://127.0.0.1:11434"),
    ("openai", "https://api.openai.com/v1"),
    ("openrouter", "https://openrouter.ai/api/v1"),
    ("vllm", "http://127.0.0.1:8000"),
    ("xai", "https://api.x.ai/v1"),
];

/// The headers in which clients send a key.
pub const CREDENTIALS: [&str; 4] = ["authorization", "x-api-key", "api-key", "x-goog-api-key"];
/// Every reply from a pleat has its store's id in this header.
pub const STORE_HEADER: &str = "x-pleat-store";
const HOP_BY_HOP: [&str; 9] = [
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];
/// These are removed from the end of a base URL when a cloud's client already has them in its own path.
const ROOTS: [&str; 3] = ["/v1", "/openai", "/v1beta"];
const FETCH_WAIT: Duration = Duration::from_secs(20);
const CONNECT_WAIT: Duration = Duration::from_secs(15);

/// A base URL in the form that an SDK expects, or the name of a preset.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BaseUrl(Url);

pub struct Upstream {
    pub name: String,
    pub base: BaseUrl,
    /// The provider's key, if pleat holds it on the clients' behalf.
    key: Option<HeldKey>,
    aws_key: Option<AwsKey>,
    /// Identifies this upstream in the store and in logs. It contains no credential.
    pub address: String,
    /// If the upstream's latest reply came from another pleat: the id of that pleat's store.
    pleat_store: RwLock<Option<HeaderValue>>,
}

impl FromStr for BaseUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if text.contains("${") {
            return Err("it names a variable that is not set; write its value out".to_owned());
        }
        let preset = PRESETS.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
        let url = Url::parse(preset.map_or(text, |(_, url)| url)).ok();
        let Some(mut url) = url.filter(|url| matches!(url.scheme(), "http" | "https") && url.has_host()) else {
            let presets = PRESETS.map(|(name, _)| name).join(", ");
            return Err(format!("use a URL that starts with http:// or https://, or one of: {presets}"));
        };
        // People also paste the URL of a whole endpoint, so strip the API's path.
        let path = url.path().trim_end_matches('/');
        let path = Api::ALL.iter().find_map(|api| path.strip_suffix(api.profile().path)).unwrap_or(path).to_owned();
        url.set_path(&path);
        url.set_fragment(None);
        Ok(Self(url))
    }
}

impl BaseUrl {
    /// The URL without any credential, for records and messages.
    pub fn address(&self) -> String {
        format!("{}{}", self.0.origin().ascii_serialization(), self.path())
    }

    pub fn host(&self) -> &str {
        self.0.host_str().unwrap_or_default()
    }

    pub fn is_loopback(&self) -> bool {
        let address = self.host().trim_matches(['[', ']']).parse::<std::net::IpAddr>();
        self.host() == "localhost" || address.is_ok_and(|address| address.is_loopback())
    }

    /// Whether the URL has a user name or password, or a key in its query as some gateways require.
    pub fn has_credential(&self) -> bool {
        const ENDINGS_OF_NAMES: [&str; 6] = ["key", "token", "secret", "password", "code", "sig"];
        let is_key = |name: &str| ENDINGS_OF_NAMES.iter().any(|ending| name.to_ascii_lowercase().ends_with(ending));
        self.0.password().is_some() || !self.0.username().is_empty() || self.0.query_pairs().any(|(it, _)| is_key(&it))
    }

    /// Whether this may be the user's own server. Hosted providers are always reached over TLS.
    pub fn may_be_self_hosted(&self) -> bool {
        self.0.scheme() == "http" || self.is_loopback()
    }

    fn path(&self) -> &str {
        self.0.path().trim_end_matches('/')
    }
}

impl Upstream {
    pub fn new(name: &str, base: BaseUrl, key: Option<HeldKey>, aws_key: Option<AwsKey>) -> Self {
        Self { name: name.to_owned(), address: base.address(), base, key, aws_key, pleat_store: RwLock::default() }
    }

    /// Whether pleat adds its own key to every call. AWS credentials from the environment do not count, because only
    /// some calls are signed with them.
    pub fn holds_key(&self) -> bool {
        self.key.is_some() || self.base.has_credential() || matches!(self.aws_key, Some(AwsKey::Command(_)))
    }

    /// Returns the scope for which pleat must sign a call, or `None` if it need not. The client's key for pleat has
    /// already been removed from `headers`.
    pub fn signing_scope(
        &self,
        mount: &Mount,
        signature: Option<ClientSignature>,
        headers: &HeaderMap,
    ) -> Option<Scope> {
        let is_meant_to_sign = match self.aws_key {
            Some(AwsKey::Command(_)) => true,
            Some(AwsKey::Environment(_)) => {
                self.base.host().ends_with(".amazonaws.com") && !headers.contains_key(header::AUTHORIZATION)
            }
            None => false,
        };
        let own_scope = || Scope::of_bedrock(self.base.host()).filter(|_| is_meant_to_sign && mount.is_bedrock());
        signature.map(|signature| signature.scope).or_else(own_scope).filter(|_| self.key.is_none())
    }

    pub async fn sign(
        &self,
        scope: &Scope,
        method: &Method,
        url: &Url,
        body: &[u8],
        headers: &mut HeaderMap,
    ) -> anyhow::Result<()> {
        let key = self.aws_key.as_ref().context(
            "a request that is signed for AWS has to be signed again; start pleat with AWS_ACCESS_KEY_ID and \
             AWS_SECRET_ACCESS_KEY, or set aws_command under [upstreams]",
        )?;
        remove_credentials(headers);
        key.sign(scope, method, url, body, headers).await
    }

    /// Discards the cached output of key commands, because the provider has refused a call's credentials.
    pub fn forget_short_lived_keys(&self) {
        if let Some(HeldKey::Command(command)) = &self.key {
            command.forget();
        }
        if let Some(AwsKey::Command(command)) = &self.aws_key {
            command.forget();
        }
    }

    /// Returns the URL for an API's `path`. OpenAI's SDK expects a base URL that includes the version, whatever its
    /// name, but Anthropic's SDK appends `/v1` itself.
    pub fn url(&self, mount: &Mount, path: &str, query: Option<&str>, headers: &HeaderMap) -> Url {
        let base = self.base.path();
        let lacks_version = base.is_empty() || (is_anthropic_style(path, headers) && !base.ends_with("/v1"));
        let mut url = self.base.0.clone();
        url.set_path(&match mount.locate(path) {
            Location::BelowV1(path) => format!("{base}{}{path}", if lacks_version { "/v1" } else { "" }),
            Location::FromRoot(path) => {
                format!("{}{path}", ROOTS.iter().fold(base, |base, root| base.trim_end_matches(root)))
            }
        });
        let is_overridden = |pair: &&str| {
            let name = pair.split('=').next();
            query.is_some_and(|query| query.split('&').any(|theirs| theirs.split('=').next() == name))
        };
        let own =
            self.base.0.query().into_iter().flat_map(|query| query.split('&')).filter(|pair| !is_overridden(pair));
        let pairs: Vec<&str> = own.chain(query).collect();
        url.set_query(Some(pairs.join("&").as_str()).filter(|query| !query.is_empty()));
        url
    }

    /// Returns the URL for a route outside `/v1`.
    pub fn root_url(&self, path: &str) -> Url {
        let mut url = self.base.0.clone();
        url.set_path(&format!("{}{path}", self.base.path().trim_end_matches("/v1")));
        url
    }

    /// Turns the client's headers into the provider's: removes pleat's own, and adds the key that pleat holds.
    pub async fn prepare_headers(&self, mount: &Mount, path: &str, headers: &mut HeaderMap) -> anyhow::Result<()> {
        remove_hop_by_hop(headers);
        let own = headers.keys().filter(|name| name.as_str().starts_with("x-pleat-")).cloned().collect::<Vec<_>>();
        for name in own.into_iter().chain([header::HOST, header::EXPECT]) {
            headers.remove(name);
        }
        let Some(key) = &self.key else { return Ok(()) };
        let key = key.get().await?;
        remove_credentials(headers);
        let (name, value) = match self.key_header(mount, path, headers, &key) {
            KeyHeader::Bearer => ("authorization", format!("Bearer {key}")),
            KeyHeader::Named(name) => (name, key),
        };
        let mut value = HeaderValue::try_from(value).ok().context("its key is not one line of printable ASCII")?;
        value.set_sensitive(true);
        headers.insert(HeaderName::from_static(name), value);
        Ok(())
    }

    /// Returns the header that carries the key. That is the API's usual one, unless the provider uses one header for
    /// all its APIs.
    fn key_header(&self, mount: &Mount, path: &str, headers: &HeaderMap, key: &str) -> KeyHeader {
        let is_azure = self.base.host().ends_with(".azure.com") || matches!(mount, Mount::Azure { .. });
        if mount.takes_google_key() {
            Api::Gemini.profile().key_header
        } else if is_azure {
            // Microsoft Entra's tokens are JWTs, and are sent as bearer tokens.
            if key.starts_with("eyJ") { KeyHeader::Bearer } else { KeyHeader::Named("api-key") }
        } else if *mount != Mount::V1 || self.base.host() == "openrouter.ai" {
            KeyHeader::Bearer
        } else if is_anthropic_style(path, headers) {
            Api::Messages.profile().key_header
        } else {
            let profiles = Api::ALL.map(Api::profile);
            profiles.iter().find(|profile| profile.path == path).map_or(KeyHeader::Bearer, |profile| profile.key_header)
        }
    }

    /// Sends a GET for pleat itself, with the key from a caller's `headers`. Returns `None` if there is no answer.
    pub async fn get(&self, url: Url, headers: &HeaderMap) -> Option<reqwest::Response> {
        let mut headers = headers.clone();
        for name in [header::CONTENT_LENGTH, header::CONTENT_TYPE, header::CONTENT_ENCODING, header::ACCEPT] {
            headers.remove(name);
        }
        let answer = self.client().ok()?.get(url).headers(headers).timeout(FETCH_WAIT).send().await;
        answer.ok().inspect(|answer| self.note_reply(answer.headers()))
    }

    /// Learns from a reply's headers whether the upstream is another pleat.
    pub fn note_reply(&self, headers: &HeaderMap) {
        let store = headers.get(STORE_HEADER);
        if self.pleat_store.read().as_ref() != store {
            *self.pleat_store.write() = store.cloned();
        }
    }

    pub fn is_pleat(&self) -> bool {
        self.pleat_store.read().is_some()
    }

    pub fn is_pleat_on(&self, store_id: &str) -> bool {
        self.pleat_store.read().as_ref().is_some_and(|known| known == store_id)
    }

    pub fn client(&self) -> Result<&'static reqwest::Client, String> {
        client(self.base.0.scheme() == "https", self.base.is_loopback())
    }
}

/// Whether `url` points to the server at `origin`, which is on loopback.
pub fn leads_to(url: &str, origin: &str) -> bool {
    let port_on_loopback = |text: &str| text.parse().ok().filter(BaseUrl::is_loopback)?.0.port_or_known_default();
    port_on_loopback(url).is_some_and(|port| Some(port) == port_on_loopback(origin))
}

fn is_anthropic_style(path: &str, headers: &HeaderMap) -> bool {
    path.starts_with(Api::Messages.profile().path) || headers.contains_key("anthropic-version")
}

/// Whether the caller uses a subscription's login. The terms of those allow no other program to use it.
pub fn is_subscription(headers: &HeaderMap) -> bool {
    /// The prefixes of the tokens of Claude, ChatGPT and GitHub Copilot.
    const LOGIN_STARTS: [&str; 5] = ["sk-ant-oat", "eyJ", "gho_", "ghu_", "tid="];
    let values = |name: &'static str| headers.get_all(name).iter().filter_map(|value| value.to_str().ok());
    let mut keys = values("authorization").chain(values("x-api-key")).filter_map(|value| value.split(' ').next_back());
    keys.any(|key| LOGIN_STARTS.iter().any(|start| key.starts_with(start)))
        || values("anthropic-beta").any(|flags| flags.contains("oauth-"))
        || headers.contains_key("chatgpt-account-id")
}

fn remove_credentials(headers: &mut HeaderMap) {
    for name in CREDENTIALS.into_iter().chain(aws::SIGNATURE_HEADERS) {
        headers.remove(name);
    }
}

pub fn remove_hop_by_hop(headers: &mut HeaderMap) {
    let named = headers.get_all(header::CONNECTION).iter().filter_map(|value| value.to_str().ok());
    let named: Vec<String> = named.flat_map(|list| list.split(',')).map(|name| name.trim().to_owned()).collect();
    for name in named.iter().map(String::as_str).chain(HOP_BY_HOP) {
        headers.remove(name);
    }
}

/// Returns a shared HTTP client, so that connections are reused. Plain HTTP has its own, because loading the system's
/// certificates is slow and can fail. So has loopback, to which `HTTP_PROXY` does not apply.
fn client(uses_tls: bool, is_loopback: bool) -> Result<&'static reqwest::Client, String> {
    static CLIENTS: [OnceLock<Result<reqwest::Client, String>>; 4] = [const { OnceLock::new() }; 4];
    let slot = &CLIENTS[usize::from(uses_tls) * 2 + usize::from(is_loopback)];
    let build = || {
        // Follow no redirect, because it could carry the key to another host.
        let builder = client_builder().redirect(reqwest::redirect::Policy::none());
        // Over HTTP/2, all calls would share one connection and silently queue at the provider's limit on streams.
        let builder = builder.http1_only();
        let builder = if uses_tls { builder } else { builder.tls_certs_only([]) };
        let builder = if is_loopback { builder.no_proxy() } else { builder };
        builder.build().map_err(describe)
    };
    crate::runtime::blocking_if(slot.get().is_none(), || slot.get_or_init(build)).as_ref().map_err(String::clone)
}

pub fn client_builder() -> reqwest::ClientBuilder {
    reqwest::Client::builder().connect_timeout(CONNECT_WAIT).tcp_keepalive(Duration::from_secs(30))
}

/// Describes why a call failed. The URL is left out, because it can contain a key.
pub fn describe(error: reqwest::Error) -> String {
    let error = anyhow::Error::from(error.without_url());
    error.root_cause().to_string()
}

/// Reads a reply's body, unless it is longer than `limit`.
pub async fn read_body(mut response: reqwest::Response, limit: usize) -> anyhow::Result<Vec<u8>> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(|error| anyhow::anyhow!(describe(error)))? {
        anyhow::ensure!(body.len() + chunk.len() <= limit, "the reply is over {} MiB", limit >> 20);
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}
