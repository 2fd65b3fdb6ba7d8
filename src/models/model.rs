//! One model at one upstream, and what pleat believes about it.

use std::sync::Arc;

use parking_lot::Mutex;
use pleat_strategies::{AttachmentLoad, Reasoning, Tokens};

use super::catalogue::Row;
use super::learned::{Learned, Lesson, Listed};
use crate::config::ModelSettings;
use crate::dialect::Api;
use crate::dialect::listing::Server;
use crate::prices::{Prices, Tariff};
use crate::runtime::Millis;
use crate::store::Store;
use crate::tokens::{Counter, OpenModel, claude_version};

pub struct Model {
    pub name: String,
    /// The upstream's address and the name: the model's key in the store.
    pub key: String,
    pub(super) settings: ModelSettings,
    catalogued: Option<Row>,
    store: Option<Arc<Store>>,
    state: Mutex<State>,
}

struct State {
    learned: Learned,
    /// The ratio when it was last stored.
    saved_ratio: Option<f64>,
    counters: [Counter; 3],
    tariff: Option<(Arc<Tariff>, Source)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Source {
    Config,
    Refusal,
    ModelList,
    Catalogue,
}

/// The beliefs that one request goes by.
#[derive(Clone)]
pub struct Facts {
    pub window: Option<(Tokens, Source)>,
    pub max_output: Option<(Tokens, Source)>,
    pub tariff: Option<(Arc<Tariff>, Source)>,
    pub counter: Counter,
    /// The provider's count over the counter's.
    pub ratio: f64,
    pub reasoning: Reasoning,
    pub attachment_limit: AttachmentLoad,
    pub most_bytes: Option<u64>,
    pub takes_usage_option: bool,
    pub takes_cache_marks: bool,
}

impl Model {
    pub fn new(
        name: &str,
        address: &str,
        settings: ModelSettings,
        catalogued: Option<Row>,
        store: Option<Arc<Store>>,
    ) -> Self {
        let counters = Api::ALL.map(|api| Counter::for_model(api, name));
        let state = Mutex::new(State { learned: Learned::default(), saved_ratio: None, counters, tariff: None });
        let model =
            Self { name: name.to_owned(), key: format!("{address} {name}"), settings, catalogued, store, state };
        let stored = model.stored().unwrap_or_default();
        model.update(|learned| *learned = stored);
        model
    }

    pub fn catalogued_as(&self) -> Option<&str> {
        self.catalogued.as_ref().map(|row| row.name.as_str())
    }

    pub fn facts(&self, api: Api, betas: &str, now: Millis) -> Facts {
        let state = self.state.lock();
        let (learned, counter) = (&state.learned, state.counters[api as usize].clone());
        let row = self.row(&learned.listed);
        let first = |configured: Option<Tokens>, listed: Option<Tokens>, catalogued: Option<Tokens>| {
            let sources = [(configured, Source::Config), (listed, Source::ModelList), (catalogued, Source::Catalogue)];
            sources.into_iter().find_map(|(tokens, source)| Some((tokens?, source)))
        };
        // A refusal outranks even the config when it shows that less fits.
        let taught = learned.window(betas, now).filter(|&taught| self.settings.window.is_none_or(|set| taught < set));
        let stated = first(self.settings.window, learned.listed.window, row.and_then(|row| row.window));
        let (usual, most_bytes) = (api.dialect().attachment_limit(), Lesson::current(learned.most_bytes, now));
        Facts {
            window: taught.map(|window| (window, Source::Refusal)).or(stated),
            max_output: first(self.settings.max_output, learned.listed.max_output, row.and_then(|row| row.max_output)),
            tariff: state.tariff.clone(),
            ratio: learned.ratio_for(counter.id()).unwrap_or(1.0),
            counter,
            reasoning: self.reasoning(api, learned),
            attachment_limit: AttachmentLoad {
                count: Lesson::current(learned.most_images, now).unwrap_or(usual.count),
                bytes: most_bytes.map_or(usual.bytes, |bytes| (bytes / 10 * 9).min(usual.bytes)),
            },
            most_bytes,
            takes_usage_option: Lesson::current(learned.refuses_usage_option, now).is_none(),
            takes_cache_marks: Lesson::current(learned.refuses_cache_marks, now).is_none(),
        }
    }

    /// Changes what is known, and stores it at once.
    pub fn learn(&self, change: impl FnOnce(&mut Learned), now: Millis) {
        self.update(change);
        self.sync(now);
    }

    /// Takes in the size of an accepted prompt. It is stored only when the ratio has moved, which is rare.
    pub fn observe(&self, betas: &str, prompt: Tokens, ratio: Option<f64>, counter: &Counter, now: Millis) {
        let mut state = self.state.lock();
        state.learned.accepted(betas, prompt);
        let Some(seen) = ratio else { return };
        state.learned.observe_ratio(seen, counter.id());
        let ratio = state.learned.ratio_for(counter.id()).unwrap_or(1.0);
        if (ratio / state.saved_ratio.unwrap_or(1.0) - 1.0).abs() > 0.1 {
            drop(state);
            self.sync(now);
        }
    }

    pub fn use_open_model(&self, open_model: &Arc<OpenModel>) {
        let counter = Counter::for_open_model(open_model.clone());
        self.state.lock().counters = Api::ALL.map(|_| counter.clone());
    }

    /// The set of beta headers under which a window was last learned.
    pub fn latest_betas(&self) -> String {
        let state = self.state.lock();
        let latest = state.learned.windows.iter().max_by_key(|(_, lesson)| lesson.window.map(|window| window.at));
        latest.map(|(betas, _)| betas.clone()).unwrap_or_default()
    }

    pub fn server(&self) -> Server {
        self.state.lock().learned.listed.server
    }

    pub(super) fn listed(&self) -> Listed {
        self.state.lock().learned.listed.clone()
    }

    /// Exchanges lessons with the store. Without it, what is in memory still holds.
    pub(super) fn sync(&self, now: Millis) {
        let Some(store) = &self.store else { return };
        let theirs = self.stored();
        let mut state = self.state.lock();
        state.learned.merge(theirs.clone().unwrap_or_default());
        state.saved_ratio = state.learned.ratio.map(|(ratio, _)| ratio);
        let body = serde_json::to_string(&state.learned).ok().filter(|_| theirs.as_ref() != Some(&state.learned));
        drop(state);
        let _ = body.map(|body| store.save_facts(&self.key, body, now));
    }

    fn stored(&self) -> Option<Learned> {
        serde_json::from_str(&self.store.as_ref()?.facts(&self.key).ok()??).ok()
    }

    fn update(&self, change: impl FnOnce(&mut Learned)) {
        let mut state = self.state.lock();
        change(&mut state.learned);
        let listed = &state.learned.listed;
        let flat = |prices: Option<Prices>, source| Some((Arc::new(Tariff::flat(prices?)), source));
        let catalogued = self.row(listed).filter(|row| !row.tariff.0.is_empty());
        state.tariff = flat(self.settings.prices, Source::Config)
            .or_else(|| flat(listed.prices, Source::ModelList))
            .or_else(|| catalogued.map(|row| (Arc::new(row.tariff.clone()), Source::Catalogue)));
    }

    /// A self-hosted model has neither the window nor the price of a hosted one with the same name.
    fn row(&self, listed: &Listed) -> Option<&Row> {
        self.catalogued.as_ref().filter(|_| listed.server == Server::Other)
    }

    fn reasoning(&self, api: Api, learned: &Learned) -> Reasoning {
        let is_flagship = self.name.contains("fable") || self.name.contains("mythos");
        match claude_version(&self.name) {
            _ if api == Api::Responses => Reasoning::Free,
            _ if learned.reasoning_is_bound => Reasoning::BoundToPrefix,
            Some(version) if version >= if is_flagship { (5, 1) } else { (5, 5) } => Reasoning::BoundToPrefix,
            None if api == Api::Chat => Reasoning::Free,
            _ => Reasoning::LeadsOpenTurn,
        }
    }
}

impl Facts {
    pub fn window(&self) -> Option<Tokens> {
        self.window.map(|(window, _)| window)
    }

    pub fn prices(&self, service: &str, prompt: Tokens) -> Option<Prices> {
        self.tariff.as_ref().map(|(tariff, _)| tariff.prices(service, prompt))
    }
}
