//! Classifies a path below `/v1` by its purpose. `mount.rs` converts the clouds' paths into this form.

use http::Method;

use crate::mount::GEMINI_COUNT;
use crate::{Api, Mount, PlainApi, is_below};

/// Paths whose calls store nothing at the provider.
const STATELESS: [&str; 12] = [
    "/api/embed",
    "/api/embeddings",
    "/api/generate",
    "/api/show",
    "/audio/speech",
    "/audio/transcriptions",
    "/audio/translations",
    "/images/edits",
    "/images/generations",
    "/images/variations",
    "/moderations",
    "/rerank",
];
const GOOGLE_ACTIONS: [&str; 2] = [":embedContent", ":batchEmbedContents"];
/// Paths at which a `POST` creates an object that costs nothing.
const FREE_OBJECTS: [&str; 2] = ["/conversations", "/files"];
const UPLOAD_ROOTS: [&str; 4] = ["/api/blobs", "/files", "/skills", "/uploads"];
const FREE_ROOTS: [&str; 9] = [
    "/api/blobs",
    "/api/copy",
    "/api/create",
    "/api/pull",
    "/api/push",
    "/api/show",
    "/moderations",
    "/skills",
    "/uploads",
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Route {
    Model(Api),
    Count(Api),
    /// The provider summarises the history, and bills for it.
    ServerCompaction(Api),
    /// A call that has a price but no history: embeddings and legacy completions.
    Plain(PlainApi),
    /// A call that may cost money, but whose cost pleat cannot tell.
    Unmetered,
    Free,
}

impl Route {
    pub fn of(method: &Method, path: &str) -> Self {
        let is_free = FREE_OBJECTS.iter().chain(&FREE_ROOTS).any(|root| is_below(path, root))
            || path.ends_with("/cancel")
            || path.ends_with("/count-tokens")
            || path.ends_with(":countTokens");
        match Self::with_prompt(path) {
            _ if method != Method::POST || is_free => Self::Free,
            route => route.unwrap_or(Self::Unmetered),
        }
    }

    /// Whether the path certainly belongs to an API, even if the base URL lacks its `/v1`.
    pub fn is_known_api_path(path: &str) -> bool {
        Self::with_prompt(path).is_some()
            || ["/models", Api::Responses.profile().path].iter().any(|root| is_below(path, root))
    }

    /// Whether the call neither shows nor changes anything that another user of the provider's key has stored.
    pub fn is_safe_with_shared_key(mount: &Mount, method: &Method, path: &str) -> bool {
        match *method {
            Method::POST if GOOGLE_ACTIONS.iter().any(|action| path.ends_with(action)) => true,
            Method::POST if *mount == Mount::BedrockRoot => is_below(path, "/model"),
            Method::POST => {
                Self::with_prompt(path).is_some() || STATELESS.contains(&path) || FREE_OBJECTS.contains(&path)
            }
            Method::GET | Method::HEAD => {
                is_below(path, "/models") || matches!(mount, Mount::BedrockRoot | Mount::Ollama)
            }
            _ => false,
        }
    }

    /// The call to suggest instead of a path that takes a conversation which pleat cannot read.
    pub fn supported_alternative(path: &str) -> Option<&'static str> {
        match path.rsplit('/').next()? {
            "generate" if path.starts_with("/api/") => Some("/api/chat"),
            "interactions" => Some("generateContent"),
            "runs" if path.starts_with("/threads") => Some("/v1/responses"),
            _ => None,
        }
    }

    /// Whether a body that is not JSON can only be an upload at this path, and so cannot name a stored object.
    pub fn takes_only_uploads(path: &str) -> bool {
        STATELESS.contains(&path) || UPLOAD_ROOTS.iter().any(|root| is_below(path, root))
    }

    /// Whether a `POST` to this path may return a new object.
    pub fn makes_object(path: &str) -> bool {
        !STATELESS.contains(&path) && !path.ends_with("/cancel")
    }

    fn with_prompt(path: &str) -> Option<Self> {
        match path {
            "/messages/count_tokens" => Some(Self::Count(Api::Messages)),
            GEMINI_COUNT => Some(Self::Count(Api::Gemini)),
            "/responses/input_tokens" => Some(Self::Count(Api::Responses)),
            "/responses/compact" => Some(Self::ServerCompaction(Api::Responses)),
            "/embeddings" => Some(Self::Plain(PlainApi::Embeddings)),
            "/completions" => Some(Self::Plain(PlainApi::Completions)),
            _ => Api::ALL.into_iter().find(|api| api.profile().path == path).map(Self::Model),
        }
    }
}
