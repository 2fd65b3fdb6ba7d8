//! The paths at which the clouds serve the APIs. A client's path is split into a mount and the path that the API's own
//! provider uses below `/v1`, so that the rest of pleat deals only with the latter.

use crate::{Api, Options};

const MESSAGES_COUNT: &str = "/messages/count_tokens";
pub(crate) const GEMINI_COUNT: &str = "/countTokens";
/// The pseudo-model that Vertex uses for counting tokens.
const VERTEX_COUNTER: &str = "count-tokens";
const INVOKE: [&str; 2] = ["invoke", "invoke-with-response-stream"];
const CONVERSE: [&str; 2] = ["converse", "converse-stream"];
const PREDICT: [&str; 2] = ["rawPredict", "streamRawPredict"];
const GENERATE: [&str; 2] = ["generateContent", "streamGenerateContent"];
const OLLAMA_ROUTES: [&str; 14] = [
    "version",
    "blobs",
    "chat",
    "copy",
    "create",
    "delete",
    "embed",
    "embeddings",
    "generate",
    "ps",
    "pull",
    "push",
    "show",
    "tags",
];
const GOOGLE_VERSIONS: [&str; 3] = ["v1alpha", "v1beta", "v1beta1"];
const BEDROCK_LISTS: [&str; 2] = ["foundation-models", "inference-profiles"];

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Mount {
    #[default]
    V1,
    /// Azure OpenAI. `root` is `/openai` or `/openai/v1`, or empty if the client's base URL already included it.
    Azure {
        root: &'static str,
        deployment: Option<String>,
    },
    /// Claude on Vertex. `publisher` is the path before `/models`.
    Vertex {
        publisher: String,
        model: String,
        streams: bool,
    },
    /// A model call on Bedrock. The API's path distinguishes InvokeModel from Converse.
    Bedrock {
        model: String,
        streams: bool,
    },
    /// Any other Bedrock path, forwarded as it came.
    BedrockRoot,
    Ollama,
    /// A Gemini model call. `root` is the path from the version up to `/models`.
    Gemini {
        root: String,
        model: String,
        streams: bool,
    },
    /// Any other path below one of Google's own versions.
    Google {
        root: String,
    },
}

/// A path at the upstream.
pub enum Location {
    BelowV1(String),
    FromRoot(String),
}

impl Mount {
    /// Splits a path into its mount and the API's own path. `segments` exclude any leading `v1`.
    pub fn of(segments: &[&str], is_below_v1: bool) -> (Self, String) {
        let path_of = |segments: &[&str]| format!("/{}", segments.join("/"));
        let messages = || Api::Messages.profile().path.to_owned();
        let azure = |root, rest: &[&str]| match rest {
            ["deployments", name, rest @ ..] if !rest.is_empty() => {
                (Self::Azure { root, deployment: Some((*name).to_owned()) }, path_of(rest))
            }
            _ => (Self::Azure { root, deployment: None }, path_of(rest)),
        };
        match segments {
            ["openai", "v1", rest @ ..] if !is_below_v1 => azure("/openai/v1", rest),
            ["openai", rest @ ..] if !is_below_v1 && !rest.is_empty() => azure("/openai", rest),
            ["deployments", _, "chat" | "completions" | "embeddings" | "images" | "audio", ..] => azure("", segments),
            ["model", model @ .., action] if !is_below_v1 && !model.is_empty() && INVOKE.contains(action) => {
                (Self::Bedrock { model: model.join("/"), streams: *action == INVOKE[1] }, messages())
            }
            ["model", model @ .., action] if !is_below_v1 && !model.is_empty() && CONVERSE.contains(action) => {
                let path = Api::Converse.profile().path.to_owned();
                (Self::Bedrock { model: model.join("/"), streams: *action == CONVERSE[1] }, path)
            }
            ["model", _, .., "count-tokens"] if !is_below_v1 => (Self::BedrockRoot, path_of(segments)),
            ["api", route, ..] if !is_below_v1 && OLLAMA_ROUTES.contains(route) => (Self::Ollama, path_of(segments)),
            [list, ..] if !is_below_v1 && BEDROCK_LISTS.contains(list) => (Self::BedrockRoot, path_of(segments)),
            [before @ .., "models", last]
                if let Some((model, streams)) = called(last, GENERATE).or_else(|| counted(last))
                    && (is_below_v1 || before.first().is_some_and(|version| GOOGLE_VERSIONS.contains(version))) =>
            {
                let version = is_below_v1.then_some("v1");
                let root = path_of(&version.iter().chain(before).copied().collect::<Vec<_>>());
                let path = if counted(last).is_some() { GEMINI_COUNT } else { Api::Gemini.profile().path };
                (Self::Gemini { root, model, streams }, path.to_owned())
            }
            [version, "openai", rest @ ..] | ["upload" | "download", version, rest @ ..]
                if !is_below_v1 && GOOGLE_VERSIONS.contains(version) =>
            {
                (Self::Google { root: path_of(&segments[..2]) }, path_of(rest))
            }
            [version, rest @ ..] if !is_below_v1 && GOOGLE_VERSIONS.contains(version) => {
                (Self::Google { root: format!("/{version}") }, path_of(rest))
            }
            ["projects", _, "locations", _, "publishers", "anthropic", "models", last] => {
                let Some((model, streams)) = called(last, PREDICT) else { return (Self::V1, path_of(segments)) };
                let path = if model == VERTEX_COUNTER { MESSAGES_COUNT.to_owned() } else { messages() };
                (Self::Vertex { publisher: path_of(&segments[..6]), model, streams }, path)
            }
            _ => (Self::V1, path_of(segments)),
        }
    }

    /// The location of the API's `path` at the upstream.
    pub fn locate(&self, path: &str) -> Location {
        match self {
            Self::V1 => Location::BelowV1(path.to_owned()),
            Self::Azure { root, deployment } => {
                let deployment = deployment.as_ref().map(|name| format!("/deployments/{name}")).unwrap_or_default();
                let whole = format!("{root}{deployment}{path}");
                if root.is_empty() { Location::BelowV1(whole) } else { Location::FromRoot(whole) }
            }
            Self::Vertex { publisher, model, streams } => {
                Location::BelowV1(format!("{publisher}/models/{model}:{}", PREDICT[usize::from(*streams)]))
            }
            Self::Bedrock { model, streams } => {
                let actions = if path == Api::Converse.profile().path { CONVERSE } else { INVOKE };
                Location::FromRoot(format!("/model/{model}/{}", actions[usize::from(*streams)]))
            }
            Self::BedrockRoot | Self::Ollama => Location::FromRoot(path.to_owned()),
            Self::Gemini { root, model, streams } => {
                let action = if *streams { GENERATE[1] } else { path.trim_start_matches('/') };
                Location::FromRoot(format!("{root}/models/{model}:{action}"))
            }
            Self::Google { root } => Location::FromRoot(format!("{root}{path}")),
        }
    }

    /// The model that the path names, which overrides the one in the body.
    pub fn model(&self) -> Option<String> {
        let encoded = match self {
            Self::Azure { deployment, .. } => deployment.as_ref()?,
            Self::Vertex { model, .. } | Self::Bedrock { model, .. } | Self::Gemini { model, .. }
                if model != VERTEX_COUNTER =>
            {
                model
            }
            _ => return None,
        };
        Some(percent_encoding::percent_decode_str(encoded).decode_utf8_lossy().into_owned())
    }

    /// Adds the model and the streaming flag from the path to a request's options.
    pub fn apply_to(&self, options: &mut Options) {
        if let Some(model) = self.model() {
            options.model = model;
        }
        options.stream |= self.streams();
    }

    /// Whether a call to this `path` goes to a regional endpoint. `base` is the upstream's URL.
    pub fn is_regional(&self, base: &str, path: &str) -> bool {
        const OPENAI_REGION: &str = ".api.openai.com";
        let own = match self {
            Self::Vertex { publisher: root, .. } | Self::Gemini { root, .. } | Self::Google { root } => root,
            _ => "",
        };
        let location = [base, own, path].into_iter().find_map(|it| it.split_once("/locations/")?.1.split('/').next());
        location.is_some_and(|name| name != "global") || base.contains(OPENAI_REGION)
    }

    /// Whether the path asks for a stream.
    pub fn streams(&self) -> bool {
        matches!(
            self,
            Self::Vertex { streams: true, .. }
                | Self::Bedrock { streams: true, .. }
                | Self::Gemini { streams: true, .. }
        )
    }

    /// The mount for one of pleat's own calls to this model, which is not streamed.
    pub fn for_model(&self, name: &str) -> Self {
        const UNSAFE: &percent_encoding::AsciiSet = &percent_encoding::CONTROLS.add(b'/').add(b'?').add(b'#').add(b'%');
        let model = percent_encoding::utf8_percent_encode(name, UNSAFE).to_string();
        match self.clone() {
            Self::Azure { root, deployment: Some(_) } => Self::Azure { root, deployment: Some(model) },
            Self::Vertex { publisher, .. } => Self::Vertex { publisher, model, streams: false },
            Self::Bedrock { .. } => Self::Bedrock { model, streams: false },
            Self::Gemini { root, .. } => Self::Gemini { root, model, streams: false },
            other => other,
        }
    }

    /// The mount under which the upstream has its list of models.
    pub fn for_listing(&self) -> Self {
        match self {
            Self::Gemini { root, .. } if self.takes_google_key() => Self::Google { root: root.clone() },
            _ => Self::V1,
        }
    }

    /// Whether the mount takes a Google API key. Within a project, and for its OpenAI-compatible API, Google takes
    /// bearer tokens instead.
    pub fn takes_google_key(&self) -> bool {
        matches!(self, Self::Gemini { root, .. } | Self::Google { root } if !root.contains("/projects/") && !root.ends_with("/openai"))
    }

    /// The API that a client of this mount expects its errors in, where that is known.
    pub fn api(&self, path: &str) -> Option<Api> {
        match self {
            Self::Bedrock { .. } if path == Api::Converse.profile().path => Some(Api::Converse),
            Self::Vertex { .. } | Self::Bedrock { .. } | Self::BedrockRoot => Some(Api::Messages),
            Self::Google { root } if root.ends_with("/openai") => Some(Api::Chat),
            Self::Gemini { .. } | Self::Google { .. } => Some(Api::Gemini),
            Self::Ollama => Some(Api::Ollama),
            Self::V1 | Self::Azure { .. } => None,
        }
    }

    /// Whether this is a file upload or download. Google's SDK sends those to the host of its base URL, dropping the
    /// URL's path.
    pub fn is_google_transfer(&self) -> bool {
        matches!(self, Self::Google { root } if root.starts_with("/upload/") || root.starts_with("/download/"))
    }

    pub fn is_google(&self) -> bool {
        matches!(self, Self::Gemini { .. } | Self::Google { .. })
    }

    pub fn is_bedrock(&self) -> bool {
        matches!(self, Self::Bedrock { .. } | Self::BedrockRoot)
    }
}

/// Parses `MODEL:ACTION` into the model and whether it streams. The second of `actions` is the streaming one.
fn called(segment: &str, actions: [&str; 2]) -> Option<(String, bool)> {
    let (model, action) = segment.rsplit_once(':').filter(|(_, action)| actions.contains(action))?;
    Some((model.to_owned(), action == actions[1]))
}

fn counted(segment: &str) -> Option<(String, bool)> {
    Some((segment.strip_suffix(":countTokens")?.to_owned(), false))
}
