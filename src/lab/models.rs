//! The models, prices and conventions that all runs share.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use pleat_strategies::{Conventions, Tokens};
use pleat_wire::time::Millis;

use super::actors::PRICES;
use pleat_engine::models::{Model, ModelFacts, Requester};
use pleat_wire::prices::{Money, Prices, Rate};
use pleat_wire::tariff::Tariff;
use pleat_wire::{Api, Terms, Usage};

type Describe = Box<dyn Fn(&str) -> Model + Send + Sync>;

pub struct ReplayModels {
    /// The model given with `--model`, which replaces those in the files.
    pub(super) named_model: Option<String>,
    pub(super) conventions: Arc<Conventions>,
    describe: Describe,
    known: Mutex<BTreeMap<String, Arc<PricedModel>>>,
}

pub(super) struct PricedModel {
    pub name: String,
    pub facts: ModelFacts,
    /// The model's tariff, or the lab's default if its prices are unknown.
    pub tariff: Arc<Tariff>,
}

impl ReplayModels {
    /// `describe` looks up a model in the config and the catalogue.
    pub fn new(named_model: Option<String>, conventions: Arc<Conventions>, describe: Describe) -> anyhow::Result<Self> {
        let bench = Self { named_model, conventions, describe, known: Mutex::default() };
        if let Some(name) = bench.named_model.as_ref().filter(|name| bench.model(name).facts.pricing.is_none()) {
            anyhow::bail!("invalid value '{name}' for --model: it has no price; set one under [models]");
        }
        Ok(bench)
    }

    /// Looks up a model. The empty name always has the default prices, whatever the config sets for all models.
    pub(super) fn model(&self, name: &str) -> Arc<PricedModel> {
        let describe = || {
            let model = (self.describe)(name);
            let facts = model.facts(Api::Chat, Requester::default());
            let own = model.pricing().filter(|_| !name.is_empty()).map(|pricing| pricing.tariff);
            Arc::new(PricedModel { name: name.to_owned(), tariff: own.unwrap_or_else(usual_tariff), facts })
        };
        self.known.lock().entry(name.to_owned()).or_insert_with(describe).clone()
    }

    /// The models that were used and have no price.
    pub fn unpriced_models(&self) -> Vec<String> {
        self.models_where(|facts| facts.pricing.is_none())
    }

    /// Whether a conversation that names no model has been given the default prices.
    pub fn has_priced_unnamed_model(&self) -> bool {
        self.named_model.is_none() && self.known.lock().contains_key("")
    }

    /// The models that are priced like another of their family.
    pub fn guessed_models(&self) -> Vec<String> {
        self.models_where(|facts| facts.pricing.as_ref().is_some_and(|pricing| pricing.is_estimate()))
    }

    fn models_where(&self, holds: impl Fn(&ModelFacts) -> bool) -> Vec<String> {
        let known = self.known.lock();
        known.values().filter(|it| !it.name.is_empty() && holds(&it.facts)).map(|it| it.name.clone()).collect()
    }
}

impl PricedModel {
    /// The cost of a step at the prices in force at the time `at`.
    pub fn cost(&self, at: Millis, terms: &Terms, usage: &Usage) -> Money {
        self.tariff.at(at).token_cost(terms, usage.prompt(), usage)
    }

    /// Whether the model caches only marked prompts. A file does not say which host served it, so this goes by the
    /// name.
    pub fn needs_cache_marks(&self) -> bool {
        self.name.contains("claude")
    }

    /// How long the provider caches a request that names no lifetime.
    pub fn cache_lifetime(&self, api: Api) -> Millis {
        api.profile().cache_lifetime(self.needs_cache_marks(), self.tariff.prices("", 0).bills_cache_writes())
    }

    pub fn window(&self) -> Option<Tokens> {
        self.facts.window()
    }
}

fn usual_tariff() -> Arc<Tariff> {
    let rates = std::array::from_fn(|part| PRICES.get(part).copied().map(Rate::per_million));
    Arc::new(Tariff::flat(Prices::from_parts(rates).unwrap_or_default()))
}
