//! One conversation, round-trip by round-trip.

use std::sync::Arc;

use anyhow::ensure;
use bytes::Bytes;
use pleat_strategies::{Conventions, Role, Tokens};

use super::cache::Cache;
use super::evidence::{Evidence, Instruction, is_text, readable};
use super::reading::Reading;
use super::{CutAt, Run, Setting, Transcript};
use crate::engine::{Context, Engine};
use crate::models::{Model, ModelSettings};
use crate::prices::OwnPrices;
use crate::prices::Prices;
use crate::prompt::{Memo, Prompt};
use crate::tokens::Counter;
use crate::wire::json::Json;
use crate::wire::{Api, Reply, Splice};

/// For a request that has no cap, as transcripts have not.
const USUAL_CAP: Tokens = 1024;
const MEMO_BYTES: u64 = 512 << 20;

/// What is the same for all runs: the simulated provider's model, and the conventions.
pub struct Bench {
    pub model: String,
    pub prices: Prices,
    pub conventions: Arc<Conventions>,
}

/// A conversation, split into its steps.
pub struct Script {
    pub name: String,
    pub whole: Arc<Prompt>,
    steps: Vec<ReplayStep>,
    instructions: Vec<Instruction>,
}

struct ReplayStep {
    /// How many entries the request has.
    entries: usize,
    output: Tokens,
    evidence: Evidence,
}

impl Script {
    pub fn new(transcript: Transcript, bench: &Bench) -> anyhow::Result<Self> {
        let memo = Memo::new(0);
        let api = transcript.api;
        let mut scan = memo.scan(api, transcript.body.clone())?;
        ensure!(!scan.options.server_holds_history(), "the server held its history");
        if scan.options.cap.is_none() {
            let cap = Splice::set(Json::new(&transcript.body), api.dialect().cap_field(), &USUAL_CAP.to_string());
            scan = memo.scan(api, Splice::apply(&transcript.body, vec![cap]))?;
        }
        let whole = memo.read(scan, &Counter::for_model(api, &bench.model));
        let mut held = readable(whole.preamble.iter().map(|decoded| &decoded.message), is_text);
        let mut steps = Vec::new();
        let mut entries = 0;
        let is_reply = |entry: &crate::prompt::Entry| entry.decoded.message.role == Role::Assistant;
        for run in whole.entries.chunk_by(|a, b| is_reply(a) == is_reply(b)) {
            let messages: Vec<_> = run.iter().map(|entry| &entry.decoded.message).collect();
            if entries > whole.lead && is_reply(&run[0]) {
                // In Chat, a second assistant message in a row is no part of the same reply.
                let reply = if matches!(api, Api::Chat | Api::Ollama) { 1 } else { run.len() };
                let output = run[..reply].iter().map(|entry| entry.decoded.counted(&whole.counter).item.tokens()).sum();
                steps.push(ReplayStep { entries, output, evidence: Evidence::new(&messages[..reply], &held) });
            }
            held += &readable(messages.into_iter(), is_text);
            entries += run.len();
        }
        ensure!(!steps.is_empty(), "it has no reply of a model to replay");
        let mut conversation = whole.conversation();
        conversation.conventions = &bench.conventions;
        let instructions = Instruction::all_in(&conversation);
        Ok(Self { name: transcript.name, whole, steps, instructions })
    }

    pub fn replay(&self, setting: &Setting, bench: &Bench) -> anyhow::Result<Run> {
        let engine = Arc::new(Engine::new(MEMO_BYTES, false));
        let settings = ModelSettings {
            window: setting.window,
            prices: OwnPrices::exactly(bench.prices),
            ..ModelSettings::default()
        };
        let model = Arc::new(Model::new(&bench.model, "", settings, None));
        let mut run = Run::default();
        let mut cache = Cache::default();
        let mut unlimited = Cache::default();
        for (number, step) in self.steps.iter().enumerate() {
            let context = Context {
                thresholds: setting.thresholds,
                conventions: bench.conventions.clone(),
                prompt_limit: setting.budget,
                ..Context::offline(model.clone(), setting.strategy.clone(), setting.trigger)
            };
            let (mut compaction, outgoing) = super::decide(&engine, self.whole.api, self.request(step), context)?;
            let received = compaction.situation().received.clone();
            let sent = compaction.situation().sent.clone();
            let score = &mut run.score;
            score.steps += 1;
            score.unlimited_cost.0 += bench.prices.cost(&unlimited.bill(&received, step.output)).0;
            run.prompts.push(sent.sections());
            if let Some((made, plan)) = compaction.made().zip(compaction.situation().plan()) {
                score.cuts += 1;
                score.fallbacks += u64::from(made.fallback.is_some());
                score.reading = score.reading + Reading::of(&received, &sent);
                score.markers.push(plan.markers());
                run.cuts.push(CutAt {
                    step: number,
                    items: received.items().len(),
                    before: made.before,
                    after: made.after,
                    plan: plan.clone(),
                });
            }
            if setting.window.is_some_and(|window| sent.tokens() + outgoing.cap.unwrap_or(0) > window) {
                score.failed += 1;
                compaction.observe(&outgoing, None);
                continue;
            }
            let usage = cache.bill(&sent, step.output);
            compaction.observe(&outgoing, Some(&Reply { usage: Some(usage), ..Reply::default() }));
            score.cost.0 += bench.prices.cost(&usage).0;
            score.prompt_tokens += usage.prompt();
            score.cached_tokens += usage.cache_read;
            let (starved, misquoted) =
                if Arc::ptr_eq(&received, &sent) { (false, false) } else { step.evidence.judge(&sent) };
            score.starved += u64::from(starved);
            score.misquoted += u64::from(misquoted);
            let (typed, kept) = Instruction::count(&self.instructions, &received, &sent);
            score.instructions += typed;
            score.instructions_kept += kept;
        }
        Ok(run)
    }

    /// The whole request without the entries from this step on.
    fn request(&self, step: &ReplayStep) -> Bytes {
        let end = |entries: usize| self.whole.span(&self.whole.entries[entries - 1]).end;
        Splice::apply(&self.whole.body, vec![Splice::new(end(step.entries)..end(self.whole.entries.len()), "")])
    }
}
