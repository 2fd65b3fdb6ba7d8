//! Asks a team's server what is left of the user's limits, for `pleat status`.

use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use reqwest::Url;

use crate::config::is_client_key;
use crate::proxy::{ME_PATH, OwnStatus};
use crate::spend::status::Status;
use crate::upstream::{BaseUrl, client_builder, describe, read_body};

const KEY_VARIABLE: &str = "PLEAT_KEY";
/// Each harness's base URL variable, with the variables for the key that it sends there.
const HARNESS_VARIABLES: [(&str, &[&str]); 3] = [
    ("ANTHROPIC_BASE_URL", &["ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_API_KEY"]),
    ("OPENAI_BASE_URL", &["OPENAI_API_KEY"]),
    ("GOOGLE_GEMINI_BASE_URL", &["GEMINI_API_KEY"]),
];
const WAIT: Duration = Duration::from_secs(5);
const MAX_ANSWER_BYTES: usize = 1 << 20;

pub struct TeamServer {
    /// The URL of the server's `/me`.
    url: Url,
    key: String,
}

impl TeamServer {
    /// The server at `address`. Only a pleat key is ever sent there, never a provider's.
    pub fn at(address: &str) -> anyhow::Result<Self> {
        let address = address.trim().trim_end_matches('/').trim_end_matches("/v1").trim_end_matches(ME_PATH);
        let url = Url::parse(&format!("{address}{ME_PATH}")).ok().filter(|url| url.scheme().starts_with("http"));
        let url = url.context("invalid value for --server: use a URL such as https://pleat.example.com")?;
        let of_harness = || HARNESS_VARIABLES.iter().find_map(|(_, keys)| client_key_in(keys));
        let key = variable(KEY_VARIABLE).or_else(of_harness);
        Ok(Self { url, key: key.with_context(|| format!("--server needs your key for it; set {KEY_VARIABLE}"))? })
    }

    /// The server in this environment's base URL variables, if the key that goes with it is from `pleat keys`.
    pub fn of_environment() -> Option<Self> {
        HARNESS_VARIABLES.iter().find_map(|(base_url, keys)| {
            Some(Self { url: Url::parse(&variable(base_url)?).ok()?.join(ME_PATH).ok()?, key: client_key_in(keys)? })
        })
    }

    /// Fetches the status. Given a `session`, it includes that session's figures.
    pub async fn status(&self, session: Option<&str>) -> anyhow::Result<Status> {
        let origin = self.url.origin().ascii_serialization();
        let mut url = self.url.clone();
        url.query_pairs_mut().append_pair("only", "status").extend_pairs(session.map(|id| ("session", id)));
        let mut builder = client_builder().timeout(WAIT).redirect(reqwest::redirect::Policy::none());
        if origin.parse::<BaseUrl>().is_ok_and(|origin| origin.is_loopback()) {
            builder = builder.no_proxy();
        }
        let request = builder.build()?.get(url).header("accept", "application/json").bearer_auth(&self.key);
        let answer = request.send().await.map_err(|error| anyhow!("no answer from {origin}: {}", describe(error)))?;
        let (status, body) = (answer.status(), read_body(answer, MAX_ANSWER_BYTES).await?);
        if let Ok(own) = serde_json::from_slice::<OwnStatus>(&body) {
            return Ok(Status { url: self.url.to_string(), ..own.status });
        }
        let error: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
        let text = String::from_utf8_lossy(&body);
        match error["error"]["message"].as_str().unwrap_or(text.trim()).strip_prefix("pleat: ") {
            Some(message) if status != http::StatusCode::NOT_FOUND => bail!("{}", super::table::plain(message)),
            _ => bail!("{origin} answered {status} for {}; use the address of pleat's own pages", self.url.path()),
        }
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn client_key_in(variables: &[&str]) -> Option<String> {
    variables.iter().filter_map(|name| variable(name)).find(|key| is_client_key(key.as_bytes()))
}
