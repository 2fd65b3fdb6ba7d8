//! One model at one upstream, and everything that pleat knows or assumes about it.

use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use pleat_strategies::{AttachmentLoad, Reasoning, Tokens};

use super::catalogue::Catalogued;
use super::catalogue_row::CatalogueRow;
use super::learned::{Learned, Listed};
use super::lessons::{Lesson, LessonScope, Requester, Subject};
use pleat_wire::listing::Server;
use pleat_wire::model_versions::claude_version;
use pleat_wire::prices::Prices;
use pleat_wire::tariff::{OwnPrices, Tariff};
use pleat_wire::time::Millis;
use pleat_wire::tokens::{Counter, OpenModel};
use pleat_wire::{Api, SignedReasoning};

/// A guessed window below this is ignored. A guess that is too large costs one context-length error, but nothing would
/// ever correct one that is too small.
const MIN_GUESSED_WINDOW: Tokens = 128_000;

pub struct Model {
    pub name: String,
    /// The upstream's address and the name: the model's key in the store.
    pub key: String,
    pub settings: ModelSettings,
    catalogued: Option<Catalogued>,
    /// The prices from the settings and the catalogue, which apply if the upstream lists none.
    hosted_pricing: Option<Pricing>,
    /// This is shared with the model's successor when the settings or the catalogue change, so nothing learned is lost.
    state: Arc<Mutex<ModelState>>,
}

/// The operator's settings for the model.
#[derive(Debug, Clone, Default)]
pub struct ModelSettings {
    pub window: Option<Tokens>,
    pub max_output: Option<Tokens>,
    pub prices: OwnPrices,
    pub tokenizer: Option<String>,
    pub chat_template: Option<PathBuf>,
}

struct ModelState {
    learned: Learned,
    /// Something has been learned that should be stored now, and not only when the model is next listed.
    has_unsaved_changes: bool,
    counters: [Counter; Api::ALL.len()],
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Source {
    Config,
    Request,
    Refusal,
    ModelList,
    Catalogue,
    /// The catalogue's row for another model of the same family.
    Relative,
}

#[derive(Clone)]
pub struct Pricing {
    pub tariff: Arc<Tariff>,
    pub source: Source,
}

/// A snapshot of the facts about a model, which one request uses throughout.
#[derive(Clone)]
pub struct ModelFacts {
    pub window: Option<(Tokens, Source)>,
    /// The window according to the request, the settings, the model list or the catalogue, ignoring lessons and
    /// guesses.
    pub stated_window: Option<Tokens>,
    pub max_output: Option<(Tokens, Source)>,
    /// The prices at the time of the request.
    pub pricing: Option<Pricing>,
    /// The upstream is a hosted provider, so the catalogue applies to it.
    pub is_hosted: bool,
    pub counter: Counter,
    /// The provider's token count divided by the counter's.
    pub ratio: f64,
    pub reasoning: Reasoning,
    pub attachment_limit: AttachmentLoad,
    pub max_bytes: Option<u64>,
    pub accepts_usage_option: bool,
    pub accepts_cache_marks: bool,
}

/// What one round-trip has revealed about the model.
pub struct Observation<'a> {
    pub requester: Requester<'a>,
    pub conversation: &'a str,
    pub lessons: &'a [Lesson],
    /// The tokens, bytes, images and options that the upstream accepted, each of which disproves a lower limit.
    pub accepted: &'a [(Subject, u64)],
    /// The provider's token count divided by this counter's.
    pub ratio: Option<(f64, &'a Counter)>,
}

impl Model {
    pub fn key_of(name: &str, address: &str) -> String {
        format!("{address} {name}")
    }

    pub fn new(name: &str, address: &str, settings: ModelSettings, catalogued: Option<Catalogued>) -> Self {
        let counters = Api::ALL.map(|api| Counter::for_model(api, name));
        let state =
            Arc::new(Mutex::new(ModelState { learned: Learned::default(), has_unsaved_changes: false, counters }));
        let base = catalogued.as_ref().and_then(|it| Some((it.row.tariff.as_ref()?, it.source())));
        let hosted_pricing = Pricing::new(&settings.prices, base);
        Self { name: name.to_owned(), key: Self::key_of(name, address), settings, catalogued, hosted_pricing, state }
    }

    /// Returns this model, sharing everything that has been learned about `earlier`.
    pub fn with_state_of(self, earlier: &Self) -> Self {
        Self { state: earlier.state.clone(), ..self }
    }

    pub fn catalogued_as(&self) -> Option<&str> {
        self.catalogued.as_ref().map(|it| it.row.name.as_str())
    }

    pub fn pricing(&self) -> Option<Pricing> {
        self.pricing_under(&self.state.lock().learned.listed)
    }

    /// Whether the upstream is a hosted provider, to which the catalogue applies.
    pub fn is_hosted(&self) -> bool {
        self.server() == Server::Hosted
    }

    /// Whether the model's price is missing or guessed, so that a newer catalogue might supply it.
    pub fn lacks_own_price(&self) -> bool {
        self.is_hosted() && self.pricing().is_none_or(|pricing| pricing.is_estimate())
    }

    pub fn facts(&self, api: Api, requester: Requester<'_>) -> ModelFacts {
        let state = self.state.lock();
        let learned = &state.learned;
        let counter = state.counters[api as usize].clone();
        // A window in the request outranks the listed one, which only reflects whoever last loaded the model.
        let asked = requester.window.filter(|&asked| self.settings.window.is_none_or(|configured| asked < configured));
        let stated = asked.map(|window| (window, Source::Request)).or(self.stated_window(&learned.listed));
        let stated_window = stated.map(|(window, _)| window);
        let limit = |subject| learned.lessons.limit(subject, requester, stated_window);
        let has_lesson = |subject| limit(subject).is_some();
        let taught = limit(Subject::Window).filter(|&taught| stated_window.is_none_or(|stated| taught < stated));
        let catalogued = |figure: fn(&CatalogueRow) -> Option<Tokens>| {
            self.catalogued(&learned.listed).and_then(|it| Some((figure(&it.row)?, it.source())))
        };
        let guessed_window = catalogued(|row| row.window).filter(|(window, _)| *window >= MIN_GUESSED_WINDOW);
        let usual = (api.profile().attachment_limit)(stated_window.or(guessed_window.map(|(window, _)| window)));
        let max_bytes = limit(Subject::Bytes);
        ModelFacts {
            window: taught.map(|window| (window, Source::Refusal)).or(stated).or(guessed_window),
            stated_window,
            max_output: first_stated(
                self.settings.max_output,
                learned.listed.max_output,
                catalogued(|row| row.max_output),
            ),
            pricing: self.pricing_under(&learned.listed).map(|pricing| pricing.at(requester.now)),
            is_hosted: learned.listed.server == Server::Hosted,
            ratio: learned.ratios.get(requester.client, counter.id()),
            counter,
            reasoning: self.reasoning(api, has_lesson(Subject::BoundReasoning)),
            attachment_limit: AttachmentLoad {
                count: limit(Subject::Images).unwrap_or(usual.count),
                bytes: max_bytes.map_or(usual.bytes, |bytes| (bytes / 10 * 9).min(usual.bytes)),
            },
            max_bytes,
            accepts_usage_option: !has_lesson(Subject::UsageOption),
            accepts_cache_marks: !has_lesson(Subject::CacheMarks),
        }
    }

    /// Learns from a round-trip. Everything that replies reveal about a model comes in through this method.
    pub fn observe(&self, observation: &Observation<'_>) {
        let Requester { client, betas, now, .. } = observation.requester;
        let mut state = self.state.lock();
        let ModelState { learned, has_unsaved_changes, .. } = &mut *state;
        for &(subject, amount) in observation.accepted {
            *has_unsaved_changes |= learned.lessons.accept(subject, betas, amount, now);
        }
        for lesson in observation.lessons {
            learned.lessons.add(lesson.clone());
            *has_unsaved_changes = true;
        }
        if let Some((ratio, counter)) = observation.ratio {
            let before = learned.ratios.get(client, counter.id());
            learned.ratios.add(client, observation.conversation, counter.id(), ratio);
            *has_unsaved_changes |= (learned.ratios.get(client, counter.id()) / before - 1.0).abs() > 0.1;
        }
    }

    pub fn largest_accepted(&self, subject: Subject, requester: Requester<'_>) -> u64 {
        self.state.lock().learned.lessons.largest_accepted(subject, requester.betas, requester.now)
    }

    /// The current lessons, oldest first, each with the scope in which it applies.
    pub fn lessons(&self, now: Millis) -> Vec<(Lesson, LessonScope)> {
        let Learned { listed, lessons, .. } = &self.state.lock().learned;
        let stated_window = self.stated_window(listed).map(|(window, _)| window);
        lessons.current(stated_window, now).map(|lesson| (lesson.clone(), lessons.reach(lesson, now))).collect()
    }

    /// Each client's token ratio for this counter.
    pub fn ratios(&self, counter: &Counter) -> Vec<(String, f64)> {
        let ratios = &self.state.lock().learned.ratios;
        ratios.clients().map(|client| (client.to_owned(), ratios.get(client, counter.id()))).collect()
    }

    pub fn forget(&self, subject: Subject, now: Millis) {
        self.state.lock().learned.lessons.forget(subject, now);
    }

    pub fn has_unsaved_changes(&self) -> bool {
        self.state.lock().has_unsaved_changes
    }

    /// Records that `stored` has been saved. `has_unsaved_changes` stays true if something was learned in the meantime.
    pub fn mark_stored(&self, stored: &Learned) {
        let mut state = self.state.lock();
        state.has_unsaved_changes &= state.learned != *stored;
    }

    pub fn counter(&self, api: Api) -> Counter {
        self.state.lock().counters[api as usize].clone()
    }

    pub fn use_open_model(&self, open_model: &Arc<OpenModel>) {
        let counter = Counter::for_open_model(open_model.clone());
        self.state.lock().counters = Api::ALL.map(|_| counter.clone());
    }

    pub fn server(&self) -> Server {
        self.state.lock().learned.listed.server
    }

    pub fn listed(&self) -> Listed {
        self.state.lock().learned.listed.clone()
    }

    /// Merges in the stored facts, and returns the result, which should be stored in their place.
    pub fn merge(&self, stored: Learned, now: Millis) -> Learned {
        let mut state = self.state.lock();
        state.learned.merge(stored, now);
        state.learned.clone()
    }

    pub fn relist(&self, listed: Listed) {
        self.state.lock().learned.listed = listed;
    }

    fn pricing_under(&self, listed: &Listed) -> Option<Pricing> {
        match listed.prices {
            Some(prices) => Pricing::new(&self.settings.prices, Some((&Tariff::flat(prices), Source::ModelList))),
            None if listed.server == Server::Hosted => self.hosted_pricing.clone(),
            None => Pricing::new(&self.settings.prices, None),
        }
    }

    /// The window from the settings, the model list or the model's own catalogue row. A relative's window is only a
    /// guess, and so must not be able to contradict a lesson.
    fn stated_window(&self, listed: &Listed) -> Option<(Tokens, Source)> {
        let own_row = self.catalogued(listed).filter(|it| !it.is_relative);
        first_stated(self.settings.window, listed.window, own_row.and_then(|it| Some((it.row.window?, it.source()))))
    }

    /// The catalogue's row, unless the model is self-hosted. Such a model has neither the window nor the price of a
    /// hosted one with the same name.
    fn catalogued(&self, listed: &Listed) -> Option<&Catalogued> {
        self.catalogued.as_ref().filter(|_| listed.server == Server::Hosted)
    }

    fn reasoning(&self, api: Api, has_learned_binding: bool) -> Reasoning {
        let is_flagship = self.name.contains("fable") || self.name.contains("mythos");
        let version = claude_version(&self.name);
        let is_bound = has_learned_binding || version >= Some(if is_flagship { (5, 1) } else { (5, 5) });
        match api.profile().signed_reasoning {
            SignedReasoning::Never => Reasoning::Free,
            SignedReasoning::OfClaude | SignedReasoning::Always if is_bound => Reasoning::BoundToPrefix,
            SignedReasoning::OfClaude if version.is_none() => Reasoning::Free,
            SignedReasoning::OfClaude | SignedReasoning::Always => Reasoning::LeadsOpenTurn,
        }
    }
}

fn first_stated(
    configured: Option<Tokens>,
    listed: Option<Tokens>,
    catalogued: Option<(Tokens, Source)>,
) -> Option<(Tokens, Source)> {
    let sources = [(configured, Source::Config), (listed, Source::ModelList)];
    sources.into_iter().find_map(|(tokens, source)| Some((tokens?, source))).or(catalogued)
}

impl Catalogued {
    fn source(&self) -> Source {
        if self.is_relative { Source::Relative } else { Source::Catalogue }
    }
}

impl Pricing {
    fn new(own: &OwnPrices, base: Option<(&Tariff, Source)>) -> Option<Self> {
        let source = match base {
            Some((_, Source::Relative)) if !own.are_enough() => Source::Relative,
            Some((_, source)) if !own.has_rates() => source,
            _ => Source::Config,
        };
        Some(Self { tariff: Arc::new(own.applied_to(base.map(|(tariff, _)| tariff))?), source })
    }

    /// The prices that are in force at this time.
    #[must_use]
    pub fn at(self, time: Millis) -> Self {
        if self.tariff.changes_over_time() { Self { tariff: Arc::new(self.tariff.at(time)), ..self } } else { self }
    }

    pub fn is_estimate(&self) -> bool {
        self.source == Source::Relative
    }
}

impl ModelFacts {
    /// The tokens that a reply may use on top of the window, for models whose catalogued window limits only the prompt.
    pub fn room_for_reply(&self) -> Tokens {
        // OpenAI splits windows of these sizes into input and output, and the catalogue lists the two parts.
        const DIVIDED_WINDOWS: [Tokens; 2] = [400_000, 1_050_000];
        match (self.window, self.max_output) {
            (Some((input, Source::Catalogue)), Some((output, Source::Catalogue)))
                if DIVIDED_WINDOWS.contains(&(input + output)) =>
            {
                output
            }
            _ => 0,
        }
    }

    pub fn window(&self) -> Option<Tokens> {
        self.window.map(|(window, _)| window)
    }

    pub fn prices(&self, service: &str, prompt: Tokens) -> Option<Prices> {
        self.pricing.as_ref().map(|pricing| pricing.tariff.prices(service, prompt))
    }
}
