//! Invariants 2 to 5 and 10 over generated conversations, on the engine alone: the store is a map, and the clock a
//! number.
#![allow(clippy::unwrap_used)]

use std::collections::HashMap;
use std::sync::Arc;

use pleat_strategies::{Tokens, Trigger};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::{Value, json};

use super::{Answer, Compaction, Context, Cut, CutRow, Engine, Extras, Fallback, Need, Outgoing, Stored, hex};
use crate::models::{Model, ModelSettings};
use crate::runtime::{MINUTE, Millis};
use crate::strategy::Strategies;
use crate::support::agent::{APIS, Agent, TASK, words};
use crate::support::turns::{defect, said_by, size, turns};
use crate::wire::{Api, Overflow, Refusal, Reply, Usage};

const WINDOW: Tokens = 2400;
const MEMORY_BYTES: u64 = 1 << 22;
const CASES_PER_STRATEGY: u32 = 75;

#[derive(Debug, Clone)]
enum Move {
    /// The tokens of each call's argument and result.
    Calls(Vec<(usize, usize)>),
    Talk(usize),
    /// The user speaks in the middle of a tool loop.
    Interrupt,
    /// The next request comes to a process that has only the store.
    Restart,
    Pause(Millis),
}

struct World {
    engine: Arc<Engine>,
    model: Arc<Model>,
    strategy: &'static str,
    cuts: Vec<CutRow>,
    states: HashMap<String, String>,
    now: Millis,
}

struct Sent {
    body: Value,
    has_cut: bool,
    refusals: usize,
}

impl World {
    fn new(strategy: &'static str, stated_window: Tokens) -> Self {
        let settings = ModelSettings { window: Some(stated_window), ..ModelSettings::default() };
        let model = Arc::new(Model::new("m", "", settings, None));
        let engine = Arc::new(Engine::new(MEMORY_BYTES, false));
        Self { engine, model, strategy, cuts: Vec::new(), states: HashMap::new(), now: 1 << 40 }
    }

    /// To a provider that takes `window` tokens.
    fn send(&mut self, client: &str, api: Api, request: &Value, window: Tokens) -> Sent {
        self.now += 1;
        let strategy = Strategies::default().get(self.strategy).unwrap().clone();
        let context = Context {
            client: client.to_owned(),
            fresh_id: self.now.to_string(),
            now: self.now,
            ..Context::offline(self.model.clone(), strategy, Trigger::Window)
        };
        let scan = self.engine.memo.scan(api, request.to_string().into()).unwrap();
        let mut compaction = Compaction::new(&self.engine, scan, context);
        compaction.advance_with(|need| self.meet(need));
        compaction.decide();
        let mut refusals = 0;
        loop {
            compaction.advance_with(|need| self.meet(need));
            let outgoing = Outgoing::new(compaction.situation(), Extras { stream_usage: false, cache_marks: false });
            let body: Value = serde_json::from_slice(&outgoing.pieces.concat()).unwrap();
            let prompt = size(&body);
            if prompt + outgoing.cap.unwrap_or(0) > window {
                let overflow = Overflow { limit: Some(window), prompt: Some(prompt), total: None };
                refusals += 1;
                assert!(compaction.take_refusal(Refusal::Overflow(overflow), &outgoing) && refusals < 4);
                continue;
            }
            let made = compaction.made();
            assert_ne!(made.and_then(|made| made.fallback), Some(Fallback::InvalidPlan));
            let reply = Reply { usage: Some(Usage { input: prompt, ..Usage::default() }), ..Reply::default() };
            self.states.extend(compaction.observe(&outgoing, Some(&reply)).state);
            return Sent { body, has_cut: made.is_some(), refusals };
        }
    }

    fn meet(&mut self, need: Need) -> Answer {
        match need {
            Need::Lookup(lookup) => {
                let cut_at = |key| {
                    let rows = self.cuts.iter().filter(|row| row.prefix == key && row.ceiling >= Some(lookup.ceiling));
                    Cut::parse(&rows.max_by_key(|row| row.generation)?.body)
                };
                let state = lookup.state_keys.iter().rev().find_map(|&key| self.states.get(&hex(key)));
                Answer::Stored(Box::new(Stored {
                    cut: lookup.cut_keys.iter().rev().copied().find_map(cut_at),
                    state: state.map(|body| serde_json::from_str(body).unwrap()),
                }))
            }
            Need::Save(row) => {
                let first = self.cuts.iter().position(|it| (it.origin, it.generation) == (row.origin, row.generation));
                let place = first.unwrap_or(self.cuts.len());
                self.cuts.extend(first.is_none().then_some(row));
                Answer::Saved(self.cuts[place].body.clone())
            }
            other => other.meet_alone(),
        }
    }
}

fn moves() -> impl Strategy<Value = Vec<Move>> {
    let tokens = || prop_oneof![2 => Just(0), 14 => 1..250usize, 1 => 1000..3000usize];
    let one = prop_oneof![
        8 => prop::collection::vec((tokens(), tokens()), 1..3).prop_map(Move::Calls),
        2 => tokens().prop_map(Move::Talk),
        1 => Just(Move::Interrupt),
        2 => Just(Move::Restart),
        1 => (1..60 as Millis).prop_map(|minutes| Move::Pause(minutes * MINUTE)),
    ];
    prop::collection::vec(one, 8..18)
}

/// Returns how many cuts were made. With a `stated_window` that is too large, the true one has to be learned.
fn play(strategy: &'static str, api: usize, stated_window: Tokens, moves: &[Move]) -> Result<usize, TestCaseError> {
    let mut world = World::new(strategy, stated_window);
    let mut agent = Agent::new(APIS[api]);
    let bystander = Agent::after(APIS[api], 8, 400).request();
    let api = Api::detect(crate::wire::json::Json::new(bystander.to_string().as_bytes())).unwrap();
    let mut said = vec![TASK.to_owned()];
    let (mut before, mut cuts, mut refusals) = (Vec::new(), 0, 0);
    for (step, next) in moves.iter().enumerate() {
        let text = |tokens: usize| format!("\"quoted\" \\ 日本語 🙂\r\n{}", words(step, tokens)).repeat(tokens.min(1));
        let call = |&(argument, result): &(usize, usize)| (json!({"text": text(argument)}), text(result).into());
        match next {
            Move::Calls(calls) => _ = agent.calls(&calls.iter().map(call).collect::<Vec<_>>()),
            Move::Talk(tokens) => _ = agent.say(&text(tokens + 1)),
            Move::Interrupt => _ = agent.step(50),
            Move::Restart => world.engine = Arc::new(Engine::new(MEMORY_BYTES, false)),
            Move::Pause(millis) => world.now += millis,
        }
        if matches!(next, Move::Talk(_) | Move::Interrupt) {
            said.push(format!("Instruction {step}: mind the \"gap\"."));
            agent.user(said.last().unwrap());
        }
        let sent = world.send("anna", api, &agent.request(), WINDOW);
        let now = turns(&sent.body);
        prop_assert_eq!(defect(&sent.body, &now), None);
        let by_user = said_by("user", &sent.body);
        let places: Vec<Option<usize>> = said.iter().map(|text| by_user.find(text)).collect();
        prop_assert!(places.is_sorted() && places[0] == Some(0), "the user's words are not all there, in order");
        prop_assert!(sent.has_cut || now.starts_with(&before), "the prefix moved without a cut");
        before = now;
        cuts += usize::from(sent.has_cut);
        refusals += sent.refusals;
    }
    prop_assert!(refusals <= usize::from(stated_window > WINDOW), "{refusals} refusals");
    if refusals > 0 {
        prop_assert_eq!(world.send("ben", api, &bystander, stated_window).body, bystander);
    }
    Ok(cuts)
}

fn check(strategy: &'static str) {
    let rng_seed = RngSeed::Fixed(strategy.bytes().map(u64::from).sum());
    let config = Config {
        cases: CASES_PER_STRATEGY,
        rng_seed,
        failure_persistence: None,
        max_shrink_iters: 40,
        ..Config::default()
    };
    let cuts = std::cell::Cell::new(0);
    let cases = (0..APIS.len(), prop::sample::select(vec![WINDOW, 50 * WINDOW]), moves());
    let outcome = TestRunner::new(config).run(&cases, |(api, stated_window, moves)| {
        cuts.set(cuts.get() + play(strategy, api, stated_window, &moves)?);
        Ok(())
    });
    outcome.unwrap();
    assert!(cuts.get() >= CASES_PER_STRATEGY as usize, "only {} cuts", cuts.get());
}

#[test]
fn drop_keeps_the_invariants() {
    check("drop");
}

#[test]
fn truncate_keeps_the_invariants() {
    check("truncate");
}

#[test]
fn mask_keeps_the_invariants() {
    check("mask");
}

#[test]
fn fold_keeps_the_invariants() {
    check("fold");
}

#[test]
fn a_strategy_that_panics_gives_way_to_truncate() {
    struct Broken;
    impl pleat_strategies::Strategy for Broken {
        fn plan(
            &self,
            conversation: &pleat_strategies::Conversation<'_>,
            _: pleat_strategies::Budget,
        ) -> Result<pleat_strategies::Plan, pleat_strategies::Failure> {
            Err(format!("{:?}", conversation.items[usize::MAX].role).into())
        }
    }
    let mut strategies = Strategies::default();
    strategies.add("broken", Arc::new(Broken));
    let world = World::new("broken", WINDOW);
    let context = Context::offline(world.model, strategies.get("broken").unwrap().clone(), Trigger::Window);
    let request = Agent::after(APIS[0], 20, 300).request();
    let scan = world.engine.memo.scan(Api::Chat, request.to_string().into()).unwrap();
    let mut compaction = Compaction::new(&world.engine, scan, context);
    compaction.decide();
    compaction.advance_with(Need::meet_alone);
    let made = compaction.made().unwrap();
    assert!(made.fallback == Some(Fallback::StrategyFailed) && made.after < WINDOW);
}
