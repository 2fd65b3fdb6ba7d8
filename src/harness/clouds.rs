//! Azure, Bedrock, Vertex and Gemini, as harnesses and SDKs address them.

use super::{Launch, variable};
use crate::upstream::AwsKey;

/// Where a cloud's calls go.
pub(super) struct Endpoint {
    pub name: &'static str,
    pub variable: &'static str,
    /// What follows the proxy's base URL in that variable.
    pub suffix: &'static str,
}

pub(super) const BEDROCK: Endpoint = Endpoint { name: "bedrock", variable: "ANTHROPIC_BEDROCK_BASE_URL", suffix: "" };
pub(super) const VERTEX: Endpoint = Endpoint { name: "vertex", variable: "ANTHROPIC_VERTEX_BASE_URL", suffix: "/v1" };
pub(super) const GEMINI: Endpoint = Endpoint { name: "gemini", variable: "GOOGLE_GEMINI_BASE_URL", suffix: "" };
pub(super) const GEMINI_URL: &str = "https://generativelanguage.googleapis.com";
const AZURE: Endpoint = Endpoint { name: "azure", variable: "AZURE_OPENAI_ENDPOINT", suffix: "" };

pub(super) const CANNOT_SIGN: &str = "pleat has no AWS credentials to sign its calls with; export AWS_ACCESS_KEY_ID and \
    AWS_SECRET_ACCESS_KEY or AWS_BEARER_TOKEN_BEDROCK, or pass an --upstream that has an aws_command";

/// A program can name its region in code, so only an endpoint that the environment names is known.
pub(super) fn point_sdks(launch: &mut Launch) {
    let has_gemini_key = variable("GEMINI_API_KEY").is_some();
    for endpoint in [AZURE, BEDROCK, VERTEX, GEMINI] {
        let usual =
            (endpoint.name == GEMINI.name && has_gemini_key && !launch.has_upstream).then(|| GEMINI_URL.to_owned());
        let Some(url) = variable(endpoint.variable).or(usual) else { continue };
        if launch.has_upstream {
            // That cloud's key must not go to the one upstream.
            launch.warnings.push(format!("calls to {} do not go to --upstream, or through pleat", endpoint.variable));
        } else if endpoint.name == BEDROCK.name && !can_reach_bedrock(variable) {
            launch.bypasses.push(format!("{} is set, and {CANNOT_SIGN}", endpoint.variable));
        } else {
            let base = launch.route(endpoint.name, &url) + endpoint.suffix;
            launch.environment.insert(endpoint.variable, base);
        }
    }
}

/// Whether a call needs no signature, or pleat has the very credentials that the harness would sign with.
pub(super) fn can_reach_bedrock(setting: impl Fn(&str) -> Option<String>) -> bool {
    let is_unsigned = setting("AWS_BEARER_TOKEN_BEDROCK")
        .or(setting("CLAUDE_CODE_SKIP_BEDROCK_AUTH").filter(|it| it != "0"))
        .is_some();
    let has_same_key =
        AwsKey::from_environment().is_some() && setting("AWS_ACCESS_KEY_ID") == variable("AWS_ACCESS_KEY_ID");
    is_unsigned || (has_same_key && setting("AWS_PROFILE").is_none())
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

/// It becomes part of a host's name.
pub(super) fn is_region(name: &str) -> bool {
    name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}
