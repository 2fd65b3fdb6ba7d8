//! Generates the last seven days of two imaginary teams, for `pleat demo`. Their agents run through the real engine
//! with the clock set back.

use std::sync::Arc;

use pleat_strategies::Trigger;

use super::actors::{DemoAgent, MODEL, PRICES, WINDOW, reply_to};
use super::cache::SimulatedCache;
use crate::runtime::short_id;
use crate::spend::{Bill, JournalLine, Outcome, PriceList, RoundTrip, UsageForecast, WorkTimes};
use pleat_engine::NamedStrategy;
use pleat_engine::models::{Model, ModelSettings};
use pleat_engine::{Compaction, Context, Engine, Need};
use pleat_wire::prices::Rate;
use pleat_wire::tariff::OwnPrices;
use pleat_wire::time::{DAY, HOUR, MINUTE, Millis, SECOND};
use pleat_wire::{Api, Reply};

const LARGE_MODEL: &str = "demo-large";
const LARGE_WINDOW: u64 = 200_000;
const LARGE_PRICE_FACTOR: f64 = 5.0 / 3.0;
const STEP_TIME: Millis = 50 * SECOND;
/// A pause that is long enough for the cache to expire.
const COFFEE_BREAK: Millis = 25 * MINUTE;
/// The `--keep` of the member who cuts for cost, whose window is small.
const FRUGAL_KEEP: u64 = 10_000;
const STEPS_BETWEEN_BREAKS: usize = 32;
/// On this many days ago, the backend's system prompt included the time, which breaks its cache.
const DAY_OF_THE_CLOCK: i64 = 2;
const TRIPS_PER_FAILURE: usize = 97;

struct Member {
    client: &'static str,
    team: &'static str,
    harness: &'static str,
    project: &'static str,
    model: &'static str,
    trigger: Trigger,
    starts_at_hour: i64,
    /// How many steps the agent takes on a usual day.
    steps: usize,
    takes_breaks: bool,
}

const MEMBERS: [Member; 4] = [
    Member {
        client: "ci",
        team: "platform",
        project: "compiler",
        harness: "nightly-agent",
        model: MODEL,
        trigger: Trigger::Cost,
        starts_at_hour: 2,
        steps: 170,
        takes_breaks: false,
    },
    Member {
        client: "frontend",
        team: "product",
        project: "playground",
        harness: "editor-agent",
        model: MODEL,
        trigger: Trigger::Window,
        starts_at_hour: 8,
        steps: 60,
        takes_breaks: true,
    },
    Member {
        client: "backend",
        team: "platform",
        project: "compiler",
        harness: "terminal-agent",
        model: LARGE_MODEL,
        trigger: Trigger::Window,
        starts_at_hour: 11,
        steps: 90,
        takes_breaks: true,
    },
    Member {
        client: "docs",
        team: "product",
        project: "handbook",
        harness: "editor-agent",
        model: MODEL,
        trigger: Trigger::Window,
        starts_at_hour: 16,
        steps: 25,
        takes_breaks: false,
    },
];

/// One agent's work on one task.
struct Shift<'a> {
    member: &'a Member,
    strategy: &'a NamedStrategy,
    engine: &'a Arc<Engine>,
    model: Arc<Model>,
    agent: DemoAgent,
    cache: SimulatedCache,
}

/// Each client with its team.
pub fn members() -> impl Iterator<Item = (&'static str, &'static str)> {
    MEMBERS.iter().map(|member| (member.client, member.team))
}

/// Generates the records of all the teams' round-trips before `now`.
pub fn records(engine: &Arc<Engine>, strategy: &NamedStrategy, now: Millis) -> anyhow::Result<Vec<JournalLine>> {
    let mut records = Vec::new();
    for days_ago in (0..7).rev() {
        for (number, member) in MEMBERS.iter().enumerate() {
            let ticket = 170 - days_ago as usize * MEMBERS.len() + number;
            let task = format!("Close ticket {ticket} of the compiler, and never skip a test.");
            let has_clock = days_ago == DAY_OF_THE_CLOCK && member.model == LARGE_MODEL;
            let agent = DemoAgent::new(member.model, &task, has_clock);
            let mut shift =
                Shift { member, strategy, engine, model: member.model(), agent, cache: SimulatedCache::default() };
            let mut at = (now / DAY - days_ago) * DAY + member.starts_at_hour * HOUR;
            let percent_of_usual = if has_clock { 150 } else { 60 + ticket * 37 % 80 };
            for step in 1..=member.steps * percent_of_usual / 100 {
                at += STEP_TIME;
                if member.takes_breaks && step % STEPS_BETWEEN_BREAKS == 0 {
                    at += COFFEE_BREAK;
                    shift.cache = SimulatedCache::default();
                }
                if at < now {
                    records.push(shift.step(at, (records.len() + 1) % TRIPS_PER_FAILURE == 0)?);
                }
            }
        }
    }
    Ok(records)
}

impl Member {
    fn model(&self) -> Arc<Model> {
        let (window, factor) =
            if self.model == LARGE_MODEL { (LARGE_WINDOW, LARGE_PRICE_FACTOR) } else { (WINDOW, 1.0) };
        let [input, output, read, write] = PRICES.map(|usd| Some(Rate::per_million(usd * factor)));
        let prices = OwnPrices { rates: [input, output, read, write, None], discount: 0.0 };
        let settings = ModelSettings { window: Some(window), prices, ..ModelSettings::default() };
        Arc::new(Model::new(self.model, "", settings, None))
    }
}

impl Shift<'_> {
    fn step(&mut self, at: Millis, is_overloaded: bool) -> anyhow::Result<JournalLine> {
        let Member { client, harness, model, trigger, .. } = *self.member;
        let mut context = Context {
            client: client.to_owned(),
            default_id: short_id(),
            needs_cache_marks: true,
            keeps_text: true,
            now: at,
            ..Context::offline(self.model.clone(), self.strategy.clone(), trigger)
        };
        if trigger == Trigger::Cost {
            context.thresholds.keep = FRUGAL_KEEP;
        }
        let request = self.engine.read(Api::Chat, self.agent.step(), &context)?;
        let (mut compaction, outgoing) = Compaction::decide_offline(self.engine, request, context, Need::meet_offline);
        let reply = (!is_overloaded).then(|| {
            let (usage, tool) = reply_to(&compaction.request().sent, &mut self.cache);
            Reply {
                usage: Some(usage),
                calls: vec![tool.to_owned()],
                finished: true,
                reports_cache: true,
                ..Reply::default()
            }
        });
        let analysis = compaction.observe(&outgoing, reply.as_ref());
        let request = compaction.request();
        let mut trip = RoundTrip {
            id: short_id(),
            at,
            client: client.to_owned(),
            team: Some(self.member.team.to_owned()),
            upstream: "default".to_owned(),
            billing: Some(pleat_wire::Billing::Api),
            api: Api::Chat.name().to_owned(),
            model: model.to_owned(),
            harness: harness.to_owned(),
            project: Some(self.member.project.to_owned()),
            conversation: request.conversation.clone(),
            strategy: self.strategy.name.to_string(),
            status: if is_overloaded { 529 } else { 200 },
            outcome: if is_overloaded { Outcome::Error } else { Outcome::Completed },
            latency_ms: 2000 + request.size() / 20,
            cut: compaction.made(),
            ..RoundTrip::default()
        };
        let bill = Bill {
            reply: reply.as_ref(),
            wasted: Vec::new(),
            forecast: &UsageForecast::default(),
            times: WorkTimes::default(),
            analysis: &analysis,
        };
        let tools =
            bill.fill_in(&mut trip, &PriceList { requested: request.facts.pricing.clone(), of_model: &|_| None });
        Ok(JournalLine { trip, tools, ..JournalLine::default() })
    }
}
