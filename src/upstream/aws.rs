//! Signs requests for AWS. A signature covers the host and the body, so a request that passes through pleat has to be
//! signed again.

use std::time::SystemTime;

use anyhow::Context;
use aws_credential_types::Credentials;
use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings, sign};
use aws_sigv4::sign::v4;
use http::{HeaderMap, HeaderName, HeaderValue, Method, header};
use serde::Deserialize;

use super::key::KeyCommand;

const SCHEME: &str = "AWS4-HMAC-SHA256 Credential=";
/// The headers that belong to the client's signature.
pub(super) const SIGNATURE_HEADERS: [&str; 3] = ["x-amz-date", "x-amz-security-token", "x-amz-content-sha256"];

pub enum AwsKey {
    Environment(Credentials),
    /// A command that prints credentials in the format of AWS's `credential_process`.
    Command(KeyCommand),
}

/// The region and the service that a signature is for.
#[derive(Clone)]
pub struct Scope {
    region: String,
    service: String,
}

/// The fields of a client's own signature.
pub struct ClientSignature {
    pub key_id: String,
    pub scope: Scope,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Printed {
    access_key_id: String,
    secret_access_key: String,
    session_token: Option<String>,
}

impl ClientSignature {
    pub fn of(headers: &HeaderMap) -> Option<Self> {
        let credential = headers.get(header::AUTHORIZATION)?.to_str().ok()?.strip_prefix(SCHEME)?;
        let [key_id, _date, region, service] = credential.split('/').take(4).collect::<Vec<_>>().try_into().ok()?;
        Some(Self {
            key_id: key_id.to_owned(),
            scope: Scope { region: region.to_owned(), service: service.to_owned() },
        })
    }
}

impl Scope {
    /// The scope for a client that did not sign, read from a host such as `bedrock-runtime.us-east-1.amazonaws.com`.
    pub(super) fn of_bedrock(host: &str) -> Option<Self> {
        let in_host =
            host.strip_suffix(".amazonaws.com").and_then(|rest| rest.trim_end_matches(".vpce").rsplit('.').next());
        let region = in_host.map(str::to_owned).or_else(|| variable("AWS_REGION"))?;
        Some(Self { region, service: "bedrock".to_owned() })
    }
}

impl AwsKey {
    pub fn from_environment() -> Option<Self> {
        let id = variable("AWS_ACCESS_KEY_ID")?;
        let secret = variable("AWS_SECRET_ACCESS_KEY")?;
        Some(Self::Environment(Credentials::new(id, secret, variable("AWS_SESSION_TOKEN"), None, "environment")))
    }

    pub(super) async fn sign(
        &self,
        scope: &Scope,
        method: &Method,
        url: &reqwest::Url,
        body: &[u8],
        headers: &mut HeaderMap,
    ) -> anyhow::Result<()> {
        let identity = self.credentials().await?.into();
        let parameters = v4::SigningParams::builder().identity(&identity).region(&scope.region).name(&scope.service);
        let parameters = parameters.time(SystemTime::now()).settings(SigningSettings::default()).build()?.into();
        // AWS requires the host and its own headers to be signed. Other headers are optional.
        let own = headers.iter().filter(|(name, _)| name.as_str().starts_with("x-amz"));
        let own = own.filter_map(|(name, value)| Some((name.as_str(), value.to_str().ok()?)));
        let request = SignableRequest::new(method.as_str(), url.as_str(), own, SignableBody::Bytes(body))?;
        let (signature, _) =
            crate::runtime::blocking_if(body.len() > 1 << 20, || sign(request, &parameters))?.into_parts();
        for (name, value) in signature.headers() {
            let mut value = HeaderValue::try_from(value)?;
            value.set_sensitive(true);
            headers.insert(HeaderName::try_from(name)?, value);
        }
        Ok(())
    }

    async fn credentials(&self) -> anyhow::Result<Credentials> {
        let command = match self {
            Self::Environment(credentials) => return Ok(credentials.clone()),
            Self::Command(command) => command,
        };
        // The parser's own message is not used, because it could quote the secret.
        let printed: Option<Printed> = serde_json::from_str(&command.output().await?).ok();
        let printed = printed.context("its aws_command must print JSON with AccessKeyId and SecretAccessKey")?;
        Ok(Credentials::new(printed.access_key_id, printed.secret_access_key, printed.session_token, None, "command"))
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}
