//! An engine with all that it needs around it.

use std::collections::HashMap;
use std::sync::Arc;

use pleat_engine::models::{Model, ModelSettings};
use pleat_engine::{
    Additions, Answer, Compaction, Context, Cut, CutRow, Engine, Fallback, Lookup, NamedStrategy, Need, OutgoingBody,
    Stored, hex,
};
use pleat_strategies::{Tokens, Trigger};
use pleat_testkit::turns::size;
use pleat_wire::time::Millis;
use pleat_wire::{Api, Overflow, Refusal, Reply, Usage};
use serde_json::Value;

const MEMORY_BYTES: u64 = 1 << 22;

pub struct World {
    pub engine: Arc<Engine>,
    stated_window: Tokens,
    models: HashMap<String, Arc<Model>>,
    pub session: Option<String>,
    strategy: &'static str,
    cuts: Vec<CutRow>,
    states: HashMap<String, String>,
    /// The last request's state, if it has not reached the store yet. It arrives while a lookup waits.
    states_in_transit: HashMap<String, String>,
    has_peers: bool,
    pub now: Millis,
}

pub struct Sent {
    pub body: Value,
    pub has_cut: bool,
    pub conversation: String,
    pub refusals: usize,
}

impl World {
    pub fn new(strategy: &'static str, stated_window: Tokens) -> Self {
        let engine = Arc::new(Engine::new(MEMORY_BYTES, false));
        let (models, cuts, states, states_in_transit) = Default::default();
        Self {
            engine,
            stated_window,
            models,
            session: None,
            strategy,
            cuts,
            states,
            states_in_transit,
            has_peers: false,
            now: 1 << 40,
        }
    }

    /// The next request comes to a process that has only the store.
    pub fn restart(&mut self) {
        self.engine = Arc::new(Engine::new(MEMORY_BYTES, false));
    }

    /// The next request comes to another replica, before the last one's state is in the store.
    pub fn hurry_to_another_replica(&mut self) {
        self.has_peers = true;
        self.engine = Arc::new(Engine::new(MEMORY_BYTES, true));
    }

    pub fn model(&mut self, name: &str) -> Arc<Model> {
        let settings = ModelSettings { window: Some(self.stated_window), ..ModelSettings::default() };
        self.models.entry(name.to_owned()).or_insert_with(|| Arc::new(Model::new(name, "", settings, None))).clone()
    }

    /// To a provider that takes `window` tokens.
    pub fn send(&mut self, client: &str, api: Api, request: &Value, window: Tokens) -> Sent {
        self.now += 1;
        let strategy = NamedStrategy::all_built_in().into_iter().find(|it| &*it.name == self.strategy).unwrap();
        let context = Context {
            client: client.to_owned(),
            default_id: self.now.to_string(),
            session: self.session.clone(),
            now: self.now,
            ..Context::offline(self.model(request["model"].as_str().unwrap()), strategy, Trigger::Window)
        };
        let received = self.engine.read(api, request.to_string().into(), &context).unwrap();
        let mut compaction = Compaction::new(&self.engine, received, context);
        compaction.advance_with(|need| self.meet(need));
        compaction.decide();
        let mut refusals = 0;
        loop {
            compaction.advance_with(|need| self.meet(need));
            let outgoing =
                OutgoingBody::new(compaction.request(), Additions { stream_usage: false, cache_marks: false });
            let body: Value = serde_json::from_slice(&outgoing.pieces.concat()).unwrap();
            let prompt = size(&body);
            if prompt + outgoing.cap.unwrap_or(0) > window {
                let overflow = Overflow { limit: Some(window), prompt: Some(prompt), total: None };
                refusals += 1;
                assert!(compaction.handle_refusal(Refusal::Overflow(overflow), &outgoing) && refusals < 4);
                continue;
            }
            let made = compaction.made();
            assert_ne!(made.and_then(|made| made.fallback), Some(Fallback::InvalidPlan));
            let reply = Reply { usage: Some(Usage { input: prompt, ..Usage::default() }), ..Reply::default() };
            let (keys, state) = compaction.observe(&outgoing, Some(&reply)).state.unwrap();
            self.states.extend(self.states_in_transit.drain());
            let saved = if self.has_peers { &mut self.states_in_transit } else { &mut self.states };
            saved.extend(keys.into_iter().map(|key| (key, state.clone())));
            let conversation = compaction.request().conversation.clone();
            return Sent { body, conversation, has_cut: made.is_some(), refusals };
        }
    }

    fn meet(&mut self, need: Need) -> Answer {
        match need {
            Need::Lookup(lookup) => {
                if !lookup.delay.is_zero() {
                    self.states.extend(self.states_in_transit.drain());
                }
                let cuts_at = |&key| {
                    let rows = self.cuts.iter().filter(|row| row.prefix == key && row.ceiling >= Some(lookup.ceiling));
                    let mut rows: Vec<&CutRow> = rows.collect();
                    rows.sort_by_key(|row| -row.generation);
                    rows.into_iter().map(|row| Cut::parse(&row.body).unwrap())
                };
                let states = lookup.state_keys.iter().zip(Lookup::MAX_STATES).flat_map(|(keys, most)| {
                    keys.iter().rev().filter_map(|&key| self.states.get(&hex(key))).take(most)
                });
                Answer::Stored(Box::new(Stored {
                    cuts: lookup.cut_keys.iter().rev().flat_map(cuts_at).take(Lookup::MAX_CUTS).collect(),
                    states: states.map(|body| serde_json::from_str(body).unwrap()).collect(),
                }))
            }
            Need::Save(row) => {
                let first = self.cuts.iter().position(|it| (it.origin, it.generation) == (row.origin, row.generation));
                let place = first.unwrap_or(self.cuts.len());
                self.cuts.extend(first.is_none().then_some(row));
                Answer::Saved(self.cuts[place].body.clone())
            }
            other => other.meet_offline(),
        }
    }
}
