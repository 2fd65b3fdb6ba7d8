//! The models that a proxy has seen. Each is kept up to date with its upstream's list and with the store.

pub mod catalogue_file;
mod current_catalogue;
pub mod hub;
mod listing;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use http::HeaderMap;
use parking_lot::Mutex;
use pleat_strategies::Tokens;
use tokio::sync::{OnceCell, watch};

use crate::config::Config;
use crate::notes::Notes;
use crate::runtime::{blocking, now};
use crate::store::Store;
use crate::upstream::Upstream;
use current_catalogue::CurrentCatalogue;
use listing::ListingRoute;
use pleat_engine::models::{Catalogue, Listed, Model, PRICE_REMEDY, Pricing};
use pleat_wire::Mount;
use pleat_wire::cache::{self, Cache};
use pleat_wire::listing::Server;
use pleat_wire::time::{MINUTE, Millis, SECOND};
use pleat_wire::tokens::OpenModel;

/// Clients choose the model names, so the number of models is bounded. Tokenizers are bounded because they are large.
const MAX_MODELS: u64 = 1024;
const MAX_TOKENIZERS: u64 = 8;
const MAX_NAME_BYTES: usize = 200;
/// How long a request waits for the model list, which gives its window.
const LIST_WAIT: Duration = Duration::from_secs(2);

pub struct Registry {
    data_dir: PathBuf,
    store: Arc<Store>,
    catalogue: Arc<CurrentCatalogue>,
    notes: Arc<Notes>,
    /// The key is the upstream's address and the model's name.
    tracked: Cache<(String, String), Arc<Tracked>>,
    /// Each upstream's list of models, by its address.
    lists: Cache<String, Arc<listing::List>>,
    /// The window with which Ollama loaded each model, by the model's key.
    loadings: Cache<String, Arc<OnceCell<Option<Tokens>>>>,
    open_models: Cache<String, Arc<OnceCell<Option<Arc<OpenModel>>>>>,
}

/// A model, with the settings and the catalogue that it was built from.
struct Described {
    model: Arc<Model>,
    config: Arc<Config>,
    catalogue: Arc<Catalogue>,
}

struct Tracked {
    described: Mutex<Described>,
    is_loaded: OnceCell<()>,
    list_again_at: AtomicI64,
    refresh_again_at: AtomicI64,
    times_listed: AtomicI64,
    /// The warning that was logged about the model's missing price, if any.
    note: Mutex<Option<String>>,
    /// False while a request should wait for the list.
    is_listed: watch::Sender<bool>,
}

impl Registry {
    pub fn new(data_dir: PathBuf, store: Arc<Store>, notes: Arc<Notes>) -> Self {
        Self {
            catalogue: Arc::new(CurrentCatalogue::new(data_dir.clone())),
            data_dir,
            notes,
            store,
            tracked: cache::of_count(MAX_MODELS),
            lists: cache::of_count(MAX_MODELS),
            loadings: cache::of_count(MAX_MODELS),
            open_models: cache::of_count(MAX_TOKENIZERS),
        }
    }

    /// Returns the model with this name at an upstream. `headers` come from the caller's request, so that the model
    /// list is fetched with the caller's key.
    pub async fn get(
        self: &Arc<Self>,
        config: &Arc<Config>,
        upstream: &Arc<Upstream>,
        mount: &Mount,
        name: &str,
        headers: &HeaderMap,
    ) -> Arc<Model> {
        let (tracked, model) = self.load(config, &upstream.address, name).await;
        let due = tracked.list_again_at.load(Relaxed);
        let has_turn =
            now() >= due && tracked.list_again_at.compare_exchange(due, Millis::MAX, Relaxed, Relaxed).is_ok();
        if has_turn {
            // The previous request has probably made the server load the model, so this one waits for the new list.
            if tracked.is_waiting_for_load(&model) {
                tracked.is_listed.send_replace(false);
            }
            let caller =
                ListingRoute { upstream: upstream.clone(), mount: mount.for_listing(), headers: headers.clone() };
            tokio::spawn(self.clone().list(tracked.clone(), model.clone(), caller));
        }
        if !*tracked.is_listed.borrow() {
            let _ =
                tokio::time::timeout(LIST_WAIT, tracked.is_listed.subscribe().wait_for(|&is_listed| is_listed)).await;
            tracked.is_listed.send_replace(true);
        }
        // Refresh the lessons: the operator may have run `pleat models forget`, or another replica may have disproved
        // one.
        if now() >= tracked.refresh_again_at.load(Relaxed) {
            tracked.refresh_again_at.store(now() + SECOND, Relaxed);
            if !model.lessons(now()).is_empty() {
                let _ = self.store.refresh_model(&model, now()).await;
            }
        }
        if model.lacks_own_price() {
            self.catalogue.look_for_newer(config.catalogue_source.as_deref());
        }
        model
    }

    /// Makes Ollama load the model. It reports a window only for a loaded model, and silently truncates beyond it. The
    /// request would have to wait for the load anyway.
    pub async fn load_for_window(&self, model: &Model, upstream: &Upstream, headers: &HeaderMap) {
        if model.server() != Server::Ollama || model.settings.window.is_some() || model.listed().window.is_some() {
            return;
        }
        // Some models never show as loaded, so each is tried once.
        let attempt = self.loadings.get_with(model.key.clone(), Arc::default);
        if let Some(window) = attempt.get_or_init(|| listing::load(upstream, headers, &model.name)).await {
            model.relist(Listed { window: Some(*window), ..model.listed() });
        }
    }

    /// Returns a model from what is stored, for a request that an earlier process may have sent. The upstream is not
    /// asked.
    pub async fn get_stored(&self, config: &Arc<Config>, address: &str, name: &str) -> Arc<Model> {
        self.load(config, address, name).await.1
    }

    /// Returns the prices of a model that a reply names. The upstream is not asked.
    pub fn pricing(&self, config: &Arc<Config>, address: &str, name: &str) -> Option<Pricing> {
        let (tracked, model) = self.track(config, address, name);
        if tracked.times_listed.load(Relaxed) == 0
            && let Some(listed) = self.lists.get(address).and_then(|list| list.recall(name))
        {
            model.relist(listed);
        }
        model.pricing()
    }

    /// Warns, once for each model, that its cost is estimated or unknown.
    pub fn note_missing_price(&self, config: &Arc<Config>, address: &str, name: &str) {
        let (tracked, model) = self.track(config, address, name);
        let mut said = tracked.note.lock();
        if said.is_some() || !model.lacks_own_price() {
            return;
        }
        let effect = match model.catalogued_as().filter(|_| model.pricing().is_some()) {
            Some(relative) => format!("its cost is estimated from the price of {relative}"),
            None => "its cost is unknown".to_owned(),
        };
        let note = format!("the catalogue has no price for {}, so {effect}; {PRICE_REMEDY}", name.escape_debug());
        self.notes.say(said.insert(note).clone());
    }

    /// Retracts the warning for each model that has since got a price from the settings, the catalogue or its upstream.
    pub fn review_notes(&self, config: &Arc<Config>) {
        let noted: Vec<_> =
            self.tracked.iter().filter(|(_, it)| it.note.lock().is_some()).map(|(key, _)| key).collect();
        if !noted.is_empty() {
            self.catalogue.look_for_newer(None);
        }
        for (address, name) in noted.iter().map(|key| &**key) {
            let (tracked, model) = self.track(config, address, name);
            let outdated = tracked.note.lock().take_if(|_| !model.lacks_own_price());
            outdated.iter().for_each(|note| self.notes.retract(note));
        }
    }

    /// Loads a model's stored facts, once. If the store is down, the facts in memory apply, and a later call tries
    /// again unless the upstream's list has been fetched by then.
    async fn load(&self, config: &Arc<Config>, address: &str, name: &str) -> (Arc<Tracked>, Arc<Model>) {
        let (tracked, model) = self.track(config, address, name);
        if !tracked.is_loaded.initialized() && tracked.times_listed.load(Relaxed) == 0 {
            let _ = tracked.is_loaded.get_or_try_init(|| self.store.load_model(&model, now())).await;
        }
        (tracked, model)
    }

    /// Returns the model, rebuilding it if the settings or the catalogue have changed. What has been learned about it
    /// is kept.
    fn track(&self, config: &Arc<Config>, address: &str, name: &str) -> (Arc<Tracked>, Arc<Model>) {
        let name = &name[..name.floor_char_boundary(MAX_NAME_BYTES)];
        let catalogue = self.catalogue.get();
        let describe = || config.model(name, address, &catalogue);
        let with_sources =
            |model| Described { model: Arc::new(model), config: config.clone(), catalogue: catalogue.clone() };
        let key = (address.to_owned(), name.to_owned());
        let tracked = self.tracked.get(&key).unwrap_or_else(|| {
            let met = Arc::new(Tracked::new(with_sources(blocking(describe))));
            self.tracked.get_with(key, || met)
        });
        let mut described = tracked.described.lock();
        if !Arc::ptr_eq(&described.config, config) || !Arc::ptr_eq(&described.catalogue, &catalogue) {
            *described = with_sources(describe().with_state_of(&described.model));
        }
        let model = described.model.clone();
        drop(described);
        (tracked, model)
    }

    async fn list(self: Arc<Self>, tracked: Arc<Tracked>, model: Arc<Model>, caller: ListingRoute) {
        let list = self.lists.get_with(caller.upstream.address.clone(), Arc::default);
        let listed = list.describe(&caller, &model.name).await;
        let has_answered = listed.is_some();
        if let Some(mut listed) = listed {
            // A model that was unloaded will most likely come back with the same window.
            if listed.server != Server::Hosted {
                listed.window = listed.window.or(model.listed().window);
            }
            model.relist(listed);
        }
        let _ = self.store.sync_model(&model, now()).await;
        tracked.times_listed.fetch_add(1, Relaxed);
        let pause = match model.listed().server {
            _ if tracked.is_waiting_for_load(&model) => 0,
            Server::Hosted if has_answered && !self.store.is_shared() => 10 * MINUTE,
            Server::Hosted => MINUTE,
            // People restart their own servers with a different window, so those are asked more often.
            _ => 30 * SECOND,
        };
        tracked.list_again_at.store(now() + pause, Relaxed);
        tracked.is_listed.send_replace(true);
        self.load_tokenizer(&model, &caller.upstream).await;
    }

    async fn load_tokenizer(&self, model: &Model, upstream: &Upstream) {
        let listed = model.listed();
        let served = listed.repository.as_deref().filter(|name| hub::is_repository(name)).unwrap_or(&model.name);
        let served = served.split(':').next().unwrap_or(served).trim_end_matches("-GGUF");
        let is_self_hosted = listed.server != Server::Hosted;
        let guess = Some(served).filter(|name| is_self_hosted && hub::is_repository(name));
        let Some(name) = model.settings.tokenizer.as_deref().or(guess) else { return };
        let template = model.settings.chat_template.as_deref();
        let slot = self.open_models.get_with(format!("{name} {template:?}"), Arc::default);
        let load = || async {
            let opened = hub::open(name, template, &self.data_dir).await;
            match &opened {
                Ok(_) => tracing::info!("counting {} at {} with the tokenizer {name}", model.name, upstream.address),
                Err(error) => tracing::warn!("counts for {} are estimates: {error:#}", model.name),
            }
            opened.ok().map(Arc::new)
        };
        if let Some(open_model) = slot.get_or_init(load).await {
            blocking(|| model.use_open_model(open_model));
        }
    }
}

impl Tracked {
    fn new(described: Described) -> Self {
        Self {
            described: Mutex::new(described),
            is_loaded: OnceCell::new(),
            list_again_at: AtomicI64::new(0),
            refresh_again_at: AtomicI64::new(0),
            times_listed: AtomicI64::new(0),
            note: Mutex::default(),
            is_listed: watch::Sender::new(false),
        }
    }

    /// Whether a request should wait until the server has loaded the model. Some models never show as loaded, so
    /// requests wait for that only a few times.
    fn is_waiting_for_load(&self, model: &Model) -> bool {
        let listed = model.listed();
        listed.server.cuts_silently() && listed.window.is_none() && self.times_listed.load(Relaxed) < 4
    }
}
