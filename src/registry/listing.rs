//! Asks an upstream about its models.

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::{HeaderMap, header};
use pleat_strategies::Tokens;

use crate::upstream::{Upstream, read_body};
use pleat_engine::models::Listed;
use pleat_wire::json::Json;
use pleat_wire::listing::{ListedModel, STATUS_ROUTES, Server, read_list, read_status, same_model};
use pleat_wire::prices::{Prices, Rate};
use pleat_wire::{Mount, ollama};

const LOADING_WAIT: Duration = Duration::from_mins(5);
const MAX_LIST_BYTES: usize = 32 << 20;
/// A fetched list is reused for this long, so that several new models cause only one fetch.
const SHARED_FOR: Duration = Duration::from_secs(10);

/// `None` if the upstream had no list to give.
type ListedModels = Option<Arc<Vec<ListedModel>>>;

/// How to fetch a model list: by the same route, and with the same key, as the caller's request.
pub(super) struct ListingRoute {
    pub upstream: Arc<Upstream>,
    pub mount: Mount,
    pub headers: HeaderMap,
}

/// An upstream's last model list, and when it was fetched.
#[derive(Default)]
pub(super) struct List(tokio::sync::Mutex<Option<(Instant, ListedModels)>>);

impl List {
    /// Returns what the upstream says about a model. Returns `None` if it did not answer at all, so that its earlier
    /// answer stays in force.
    pub async fn describe(&self, caller: &ListingRoute, model: &str) -> Option<Listed> {
        let ListingRoute { upstream, headers, .. } = caller;
        let entries = self.entries(caller).await;
        let entry = entries.as_deref().and_then(|all| find(all, model));
        let mut listed = entry.map(listed).unwrap_or_default();
        let mut has_answered = entries.is_some();
        let may_have_status = listed.server != Server::Hosted || upstream.base.may_be_self_hosted();
        if listed.window.is_none()
            && may_have_status
            && let Some((server, window)) = status(upstream, headers, model).await
            // Some gateways answer Ollama's routes too, but that only describes their local models.
            && (window.is_some() || !entry.is_some_and(|entry| entry.is_hosted))
        {
            listed.server = server;
            listed.window = window;
            has_answered = true;
        }
        has_answered.then_some(listed)
    }

    /// Returns the model's entry in the last list, however old that is.
    pub fn recall(&self, model: &str) -> Option<Listed> {
        find(self.0.try_lock().ok()?.as_ref()?.1.as_deref()?, model).map(listed)
    }

    async fn entries(&self, caller: &ListingRoute) -> ListedModels {
        let ListingRoute { upstream, mount, headers } = caller;
        let mut last = self.0.lock().await;
        if let Some((_, entries)) = last.as_ref().filter(|(at, _)| at.elapsed() < SHARED_FOR) {
            return entries.clone();
        }
        // These lists come in short pages unless more is asked for.
        let query = match mount {
            Mount::Google { .. } => Some("pageSize=1000"),
            _ => Some("limit=1000").filter(|_| upstream.base.host() == "api.anthropic.com"),
        };
        let body = get(upstream, upstream.url(mount, "/models", query, headers), headers).await;
        let entries = body.map(|body| Arc::new(crate::runtime::blocking(|| read_list(Json::new(&body)))));
        last.insert((Instant::now(), entries)).1.clone()
    }
}

/// Asks Ollama to load a model, and returns its window.
pub(super) async fn load(upstream: &Upstream, headers: &HeaderMap, model: &str) -> Option<Tokens> {
    let (route, body) = ollama::loading(model);
    let key = headers
        .iter()
        .filter(|(name, _)| *name == header::AUTHORIZATION)
        .map(|(name, key)| (name.clone(), key.clone()));
    let request = upstream.client().ok()?.post(upstream.root_url(route)).headers(key.collect()).body(body);
    read_body(request.timeout(LOADING_WAIT).send().await.ok()?, MAX_LIST_BYTES).await.ok()?;
    status(upstream, headers, model).await?.1
}

/// Asks a self-hosted server what kind it is and which window it serves.
async fn status(upstream: &Upstream, headers: &HeaderMap, model: &str) -> Option<(Server, Option<Tokens>)> {
    let ask =
        |route| async move { read_status(Json::new(&get(upstream, upstream.root_url(route), headers).await?), model) };
    let answers = futures_util::future::join_all(STATUS_ROUTES.map(ask)).await;
    answers.into_iter().flatten().max_by_key(|(_, window)| window.is_some())
}

fn find<'a>(all: &'a [ListedModel], model: &str) -> Option<&'a ListedModel> {
    all.iter().find(|entry| same_model(&entry.id, model)).or(match all {
        // llama.cpp serves its one model under any name.
        [only] if only.server == Server::LlamaCpp => Some(only),
        // Anthropic lists names with a date, but also accepts them without it.
        _ => all.iter().find(|entry| entry.id.strip_prefix(model).is_some_and(is_date_suffix)),
    })
}

fn is_date_suffix(rest: &str) -> bool {
    rest.strip_prefix('-').is_some_and(|date| date.len() == 8 && date.bytes().all(|byte| byte.is_ascii_digit()))
}

fn listed(entry: &ListedModel) -> Listed {
    Listed {
        server: entry.server,
        window: entry.window,
        max_output: entry.max_output,
        prices: Prices::from_parts(entry.prices.map(|price| price.map(Rate::per_token))),
        repository: entry.repository.clone(),
    }
}

async fn get(upstream: &Upstream, url: reqwest::Url, headers: &HeaderMap) -> Option<Vec<u8>> {
    read_body(upstream.get(url, headers).await?.error_for_status().ok()?, MAX_LIST_BYTES).await.ok()
}
