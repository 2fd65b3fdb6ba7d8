//! The variables and URLs by which harnesses and SDKs reach Azure, Bedrock, Vertex, Gemini and Ollama.

use super::{Launch, variable};
use crate::upstream::AwsKey;

/// A cloud's endpoint, and the environment variable that redirects it.
pub(super) struct Endpoint {
    pub name: &'static str,
    pub variable: &'static str,
    /// The suffix to add to pleat's base URL in that variable.
    pub suffix: &'static str,
    /// A substring that identifies the cloud's URLs.
    pub sign: &'static str,
}

pub(super) const BEDROCK: Endpoint =
    Endpoint { name: "bedrock", variable: "ANTHROPIC_BEDROCK_BASE_URL", suffix: "", sign: "bedrock-runtime" };
pub(super) const VERTEX: Endpoint =
    Endpoint { name: "vertex", variable: "ANTHROPIC_VERTEX_BASE_URL", suffix: "/v1", sign: "aiplatform." };
pub(super) const GEMINI: Endpoint =
    Endpoint { name: "gemini", variable: "GOOGLE_GEMINI_BASE_URL", suffix: "", sign: "generativelanguage." };
pub(super) const GEMINI_URL: &str = "https://generativelanguage.googleapis.com";
const GEMINI_ON_VERTEX: Endpoint =
    Endpoint { name: "gemini-on-vertex", variable: "GOOGLE_VERTEX_BASE_URL", suffix: "", ..VERTEX };
const BEDROCK_IN_AWS_SDKS: Endpoint =
    Endpoint { name: "bedrock-runtime", variable: "AWS_ENDPOINT_URL_BEDROCK_RUNTIME", ..BEDROCK };
const AZURE: Endpoint = Endpoint { name: "azure", variable: "AZURE_OPENAI_ENDPOINT", suffix: "", sign: ".azure.com" };
const OLLAMA: Endpoint = Endpoint { name: "ollama", variable: "OLLAMA_HOST", suffix: "", sign: ":11434" };
const ENDPOINTS: [Endpoint; 7] = [AZURE, BEDROCK, BEDROCK_IN_AWS_SDKS, VERTEX, GEMINI, GEMINI_ON_VERTEX, OLLAMA];

pub(super) const CANNOT_SIGN: &str = "pleat has no AWS credentials to sign its calls with; export AWS_ACCESS_KEY_ID and \
    AWS_SECRET_ACCESS_KEY or AWS_BEARER_TOKEN_BEDROCK, or pass an --upstream that has an aws_command";

/// The variables that point the SDKs of the cloud at `address` to the proxy at `base`.
fn variables_for(address: &str, base: &str) -> Vec<(&'static str, String)> {
    let its_own = ENDPOINTS.into_iter().filter(|endpoint| address.contains(endpoint.sign));
    its_own.map(|endpoint| (endpoint.variable, format!("{base}{}", endpoint.suffix))).collect()
}

/// The shell command that points SDKs at `base`, which forwards to the upstream at `address`.
pub fn export_line(address: &str, base: &str) -> String {
    // Keys pass through pleat, so one vendor's SDK must not be pointed at the other vendor.
    let openai = (!address.starts_with(super::ANTHROPIC)).then(|| ("OPENAI_BASE_URL", format!("{base}/v1")));
    let anthropic = (!address.starts_with(super::OPENAI)).then(|| ("ANTHROPIC_BASE_URL", base.to_owned()));
    let variables = variables_for(address, base).into_iter().chain(openai).chain(anthropic);
    format!("export{}", variables.map(|(name, url)| format!(" {name}={url}")).collect::<String>())
}

/// Points the cloud SDKs at pleat. A program can choose its region in code, so pleat can redirect only the endpoints
/// that the user or the environment names.
pub(super) fn point_sdks(launch: &mut Launch) {
    launch.environment.extend(launch.upstream.iter().flat_map(|address| variables_for(address, &launch.origin)));
    for endpoint in ENDPOINTS {
        let usual = Some(GEMINI_URL.to_owned()).filter(|_| endpoint.name == GEMINI.name && !launch.has_upstream());
        let own = if endpoint.name == OLLAMA.name { ollama_url() } else { variable(endpoint.variable) };
        let url = own.or(usual.filter(|_| variable("GEMINI_API_KEY").is_some()));
        let Some(url) = url.filter(|_| !launch.environment.contains_key(endpoint.variable)) else { continue };
        if launch.has_upstream() {
            // This cloud's key must not be sent to the single upstream.
            launch.warnings.push(format!(
                "calls to {} bypass pleat, because --upstream names another provider",
                endpoint.variable
            ));
        } else if endpoint.sign == BEDROCK.sign && !can_reach_bedrock(variable) {
            launch.bypasses.push(format!("{} is set, and {CANNOT_SIGN}", endpoint.variable));
        } else {
            let base = launch.route(endpoint.name, &url) + endpoint.suffix;
            launch.environment.insert(endpoint.variable, base);
        }
    }
}

/// Redirects a harness that calls Bedrock through an AWS SDK, in the region that the environment names.
pub(super) fn point_aws_sdk(launch: &mut Launch) {
    let Endpoint { name, variable: endpoint, .. } = BEDROCK_IN_AWS_SDKS;
    match variable("AWS_REGION").or(variable("AWS_DEFAULT_REGION")).filter(|region| is_region(region)) {
        None => launch.bypasses.push("the harness uses Bedrock, and AWS_REGION names no region; export it".to_owned()),
        Some(_) if !launch.has_upstream() && !can_reach_bedrock(variable) => {
            launch.bypasses.push(format!("the harness uses Bedrock, and {CANNOT_SIGN}"));
        }
        Some(region) => {
            let base = launch.route(name, &variable(endpoint).unwrap_or_else(|| bedrock_url(&region)));
            launch.environment.insert(endpoint, base);
        }
    }
}

/// The URL in `OLLAMA_HOST`, where the scheme and the port are optional. The variable also tells a server where to
/// listen, so a wildcard address is ignored.
fn ollama_url() -> Option<String> {
    let host = variable(OLLAMA.variable)?.trim().to_owned();
    let has_scheme = host.contains("://");
    let mut url = reqwest::Url::parse(&if has_scheme { host.clone() } else { format!("http://{host}") }).ok()?;
    if !has_scheme && url.port().is_none() && !host.ends_with(":80") {
        url.set_port(Some(11434)).ok()?;
    }
    (!matches!(url.host_str()?, "0.0.0.0" | "[::]")).then(|| url.into())
}

/// Whether pleat can forward calls to Bedrock: either they need no signature, or pleat has the same credentials as the
/// harness.
pub(super) fn can_reach_bedrock(setting: impl Fn(&str) -> Option<String>) -> bool {
    let has_same_key =
        AwsKey::from_environment().is_some() && setting("AWS_ACCESS_KEY_ID") == variable("AWS_ACCESS_KEY_ID");
    is_unsigned(&setting) || (has_same_key && setting("AWS_PROFILE").is_none())
}

pub(super) fn is_unsigned(setting: impl Fn(&str) -> Option<String>) -> bool {
    setting("AWS_BEARER_TOKEN_BEDROCK").or(setting("CLAUDE_CODE_SKIP_BEDROCK_AUTH").filter(|it| it != "0")).is_some()
}

pub(super) fn bedrock_url(region: &str) -> String {
    format!("https://bedrock-runtime.{region}.amazonaws.com")
}

pub(super) fn vertex_url(region: &str) -> String {
    match region {
        "global" => "https://aiplatform.googleapis.com/v1".to_owned(),
        "us" | "eu" => format!("https://aiplatform.{region}.rep.googleapis.com/v1"),
        _ => format!("https://{region}-aiplatform.googleapis.com/v1"),
    }
}

/// Whether the text is a valid region name. The name becomes part of a host name, so no other characters are allowed.
pub(super) fn is_region(name: &str) -> bool {
    name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}
