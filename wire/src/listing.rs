//! Reads the facts that servers give about their models, in their model lists and on their status routes.

use pleat_strategies::Tokens;

use crate::json::Json;

/// The routes on which a self-hosted server reports the window that it really serves.
pub const STATUS_ROUTES: [&str; 3] = ["/props", "/api/ps", "/api/v1/models"];

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Server {
    /// A provider or a gateway. Any server that is none of those below is taken for one.
    #[default]
    #[serde(rename = "other")]
    Hosted,
    LlamaCpp,
    Ollama,
    LmStudio,
    Vllm,
}

#[derive(Debug, Clone, Default)]
pub struct ListedModel {
    pub id: String,
    pub server: Server,
    /// Whether the list names a company as the model's owner, as the lists of providers and gateways do.
    pub is_hosted: bool,
    pub window: Option<Tokens>,
    pub max_output: Option<Tokens>,
    /// Dollars per token: input, output, cache read, cache write, long-lived cache write.
    pub prices: [Option<f64>; 5],
    /// The Hugging Face repository that the server loaded.
    pub repository: Option<String>,
}

/// Reads `/v1/models`.
pub fn read_list(list: Json<'_>) -> Vec<ListedModel> {
    let entries = list.get("data").or(list.get("models")).or(list).elements().into_iter().map(Json::object);
    let read = |model: crate::json::Object<'_>| {
        let meta = model.get("meta");
        let provider = model.get("top_provider");
        let pricing = model.get("pricing").object();
        // `meta.n_ctx_train` is not used, because it is the model's maximum and not the window that is served.
        let windows = [
            "max_model_len",
            "context_length",
            "context_window",
            "max_input_tokens",
            "max_context_length",
            "inputTokenLimit",
        ];
        let window = windows.into_iter().map(|name| model.get(name)).fold(meta.get("n_ctx"), Json::or);
        let max_output = provider
            .get("max_completion_tokens")
            .or(model.get("max_completion_tokens"))
            .or(model.get("outputTokenLimit"));
        let (id, owner) = (model.get("id").or(model.get("name")).text().into_owned(), model.get("owned_by").text());
        let server = match &*owner {
            "library" | "ollama" => Server::Ollama,
            "organization_owner" => Server::LmStudio,
            owner if owner == "llamacpp" || meta.get("n_ctx").or(meta.get("n_ctx_train")).is_present() => {
                Server::LlamaCpp
            }
            "vllm" | "sglang" => Server::Vllm,
            _ => Server::Hosted,
        };
        let prices = ["prompt", "completion", "input_cache_read", "input_cache_write", "input_cache_write_1h"];
        ListedModel {
            // Ollama gives a model's namespace as its owner, and ends its name with a tag.
            is_hosted: server == Server::Hosted && !owner.is_empty() && !id.contains(':'),
            id,
            server,
            window: positive(window.or(provider.get("context_length"))),
            max_output: positive(max_output.or(model.get("max_tokens"))),
            prices: prices.map(|name| pricing.get(name).number()),
            repository: (server == Server::Vllm).then(|| model.get("root").or(model.get("id")).text().into_owned()),
        }
    };
    entries.map(read).collect()
}

/// Reads the answer from any of [`STATUS_ROUTES`]. Returns the kind of server, and the window of `model` if it is
/// loaded.
pub fn read_status(status: Json<'_>, model: &str) -> Option<(Server, Option<Tokens>)> {
    let status = status.object();
    if let Some(window) = positive(status.get("default_generation_settings").get("n_ctx")) {
        return Some((Server::LlamaCpp, Some(window)));
    }
    let models: Vec<_> = status.get("models").elements().into_iter().map(Json::object).collect();
    let is_asked = |name: Json<'_>| same_model(&name.text(), model);
    if models.iter().any(|entry| entry.get("loaded_instances").is_array()) {
        let instances = models.iter().flat_map(|entry| {
            let instances = entry.get("loaded_instances").elements().into_iter();
            instances.filter(|instance| is_asked(entry.get("key")) || is_asked(instance.get("id")))
        });
        let window = instances.filter_map(|instance| positive(instance.get("config").get("context_length"))).min();
        return Some((Server::LmStudio, window));
    }
    let loaded = models.iter().find(|entry| is_asked(entry.get("name")) || is_asked(entry.get("model")));
    status.get("models").is_array().then(|| (Server::Ollama, loaded.and_then(|it| positive(it.get("context_length")))))
}

pub fn same_model(listed: &str, asked: &str) -> bool {
    bare_model_name(listed) == bare_model_name(asked)
}

/// Normalises a model's name. Ollama appends `:latest` to it, and Gemini prefixes `models/`.
pub fn bare_model_name(name: &str) -> String {
    name.trim_end_matches(":latest").trim_start_matches("models/").to_ascii_lowercase()
}

/// Whether a `GET` of this path returns a list of models.
pub fn lists_models(path: &str) -> bool {
    ["/models", "/api/tags", "/api/ps", "/foundation-models", "/inference-profiles"].contains(&path)
}

/// Filters a list of models, in any API's format, to those that are `kept`. Returns `None` if it is not JSON.
pub fn filter_list(list: &[u8], kept: impl Fn(&str) -> bool) -> Option<Vec<u8>> {
    const LISTS: [&str; 4] = ["data", "models", "modelSummaries", "inferenceProfileSummaries"];
    const NAMES: [&str; 7] = ["id", "slug", "modelId", "inferenceProfileId", "model", "name", "key"];
    let filter = |entries: &mut serde_json::Value| {
        let is_kept = |entry: &serde_json::Value| NAMES.iter().find_map(|name| entry[name].as_str()).is_some_and(&kept);
        entries.as_array_mut().into_iter().for_each(|entries| entries.retain(is_kept));
    };
    let mut document: serde_json::Value = serde_json::from_slice(list).ok()?;
    filter(&mut document);
    LISTS.iter().for_each(|name| document.get_mut(name).into_iter().for_each(filter));
    serde_json::to_vec(&document).ok()
}

fn positive(value: Json<'_>) -> Option<Tokens> {
    value.count().filter(|&tokens| tokens > 0)
}

impl Server {
    /// Whether the server silently truncates a prompt that is too long.
    pub fn cuts_silently(self) -> bool {
        matches!(self, Self::Ollama | Self::LmStudio)
    }
}
