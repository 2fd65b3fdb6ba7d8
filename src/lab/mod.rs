//! Replays saved conversations offline, through the server's own engine and a simulated provider.

pub mod actors;
mod cache;
mod evidence;
mod reading;
mod replay;
mod sources;
pub mod week;

use std::sync::Arc;

use anyhow::Context as _;
use bytes::Bytes;
use pleat_strategies::{Plan, Thresholds, Tokens, Trigger};
use serde::Serialize;

use reading::Reading;
pub use replay::{Bench, Script};
#[cfg(test)]
pub use sources::parse;
pub use sources::{Transcript, find, read};

use crate::engine::{Compaction, Context, Engine, Extras, Need, Outgoing};
use crate::prices::Money;
use crate::strategy::NamedStrategy;
use crate::tokens::Sections;
use crate::wire::Api;

/// One combination to try.
#[derive(Clone)]
pub struct Setting {
    /// As the user wrote it.
    pub label: String,
    pub strategy: NamedStrategy,
    pub trigger: Trigger,
    pub thresholds: Thresholds,
    pub window: Option<Tokens>,
    pub budget: Option<Tokens>,
}

/// One conversation under one setting.
#[derive(Default)]
pub struct Run {
    pub score: Score,
    /// The prompt of each step.
    pub prompts: Vec<Sections>,
    pub cuts: Vec<CutAt>,
}

#[derive(Serialize)]
pub struct CutAt {
    pub step: usize,
    /// How many items the history had.
    pub items: usize,
    pub before: Tokens,
    pub after: Tokens,
    pub plan: Plan,
}

#[derive(Debug, Clone, Default)]
pub struct Score {
    steps: u64,
    failed: u64,
    cuts: u64,
    fallbacks: u64,
    cost: Money,
    unlimited_cost: Money,
    prompt_tokens: Tokens,
    cached_tokens: Tokens,
    starved: u64,
    misquoted: u64,
    instructions: u64,
    instructions_kept: u64,
    reading: Reading,
    /// Of each cut.
    markers: Vec<usize>,
}

/// A score as it is reported; `docs/lab.md` explains each figure.
#[derive(Serialize)]
pub struct Figures {
    pub steps: u64,
    pub failed: u64,
    pub cuts: u64,
    pub fallbacks: u64,
    pub usd: f64,
    pub cost: f64,
    pub cached: f64,
    pub starved: f64,
    pub misquoted: f64,
    pub instructions: f64,
    pub forged: f64,
    pub voiced: f64,
    pub untraced: f64,
    pub unanswered: f64,
    pub markers: usize,
}

impl Score {
    pub fn figures(&self) -> Figures {
        let share =
            |part: u64, whole: u64, of_nothing: f64| if whole == 0 { of_nothing } else { part as f64 / whole as f64 };
        let served = self.steps - self.failed;
        let mut markers = self.markers.clone();
        markers.sort_unstable();
        Figures {
            steps: self.steps,
            failed: self.failed,
            cuts: self.cuts,
            fallbacks: self.fallbacks,
            usd: self.cost.usd(),
            cost: share(self.cost.0.unsigned_abs(), self.unlimited_cost.0.unsigned_abs(), 1.0),
            cached: share(self.cached_tokens, self.prompt_tokens, 0.0),
            starved: share(self.starved, served, 0.0),
            misquoted: share(self.misquoted, served, 0.0),
            instructions: share(self.instructions_kept, self.instructions, 1.0),
            forged: self.reading.forged.share(),
            voiced: self.reading.voiced.share(),
            untraced: self.reading.untraced.share(),
            unanswered: self.reading.unanswered.share(),
            markers: markers.get(markers.len() / 2).copied().unwrap_or(0),
        }
    }
}

impl<'a> std::iter::Sum<&'a Self> for Score {
    fn sum<I: Iterator<Item = &'a Self>>(scores: I) -> Self {
        scores.fold(Self::default(), |a, b| Self {
            steps: a.steps + b.steps,
            failed: a.failed + b.failed,
            cuts: a.cuts + b.cuts,
            fallbacks: a.fallbacks + b.fallbacks,
            cost: Money(a.cost.0 + b.cost.0),
            unlimited_cost: Money(a.unlimited_cost.0 + b.unlimited_cost.0),
            prompt_tokens: a.prompt_tokens + b.prompt_tokens,
            cached_tokens: a.cached_tokens + b.cached_tokens,
            starved: a.starved + b.starved,
            misquoted: a.misquoted + b.misquoted,
            instructions: a.instructions + b.instructions,
            instructions_kept: a.instructions_kept + b.instructions_kept,
            reading: a.reading + b.reading,
            markers: a.markers.into_iter().chain(b.markers.iter().copied()).collect(),
        })
    }
}

impl Setting {
    pub fn name(&self) -> String {
        let limits = [("window", self.window), ("budget", self.budget)].into_iter();
        let limits = limits.filter_map(|(name, tokens)| Some(format!(", {name} {}", crate::spend::grouped(tokens?))));
        let trigger =
            if self.trigger == Trigger::Window { String::new() } else { format!(", trigger {}", self.trigger.name()) };
        format!("{}{trigger}{}{}", self.label, limits.collect::<String>(), self.own_thresholds())
    }

    /// Those that are not the default, each after a comma.
    pub fn own_thresholds(&self) -> String {
        let own = self.thresholds;
        let usual = Thresholds::default();
        let all = [
            (own.keep != usual.keep, format!(", keep {}", crate::spend::grouped(own.keep))),
            (own.cut_at != usual.cut_at, format!(", cut at {}%", own.cut_at)),
            (own.cut_to != usual.cut_to, format!(", cut to {}%", own.cut_to)),
        ];
        all.into_iter().filter_map(|(differs, text)| differs.then_some(text)).collect()
    }
}

/// Takes a request through the engine, with neither a store nor a model, up to what would be sent.
fn decide(engine: &Arc<Engine>, api: Api, body: Bytes, context: Context) -> anyhow::Result<(Compaction, Outgoing)> {
    let scan = engine.memo.scan(api, body).context("a step cannot be read")?;
    let mut compaction = Compaction::new(engine, scan, context);
    compaction.advance_with(Need::meet_alone);
    compaction.decide();
    compaction.advance_with(Need::meet_alone);
    let outgoing = Outgoing::new(compaction.situation(), Extras { stream_usage: false, cache_marks: false });
    Ok((compaction, outgoing))
}
