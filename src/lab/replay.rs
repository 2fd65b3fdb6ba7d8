//! Replays one conversation under one setting, one round-trip at a time.

use std::collections::HashMap;
use std::sync::Arc;

use super::evidence::Missing;
use pleat_engine::rereading;
use pleat_strategies::{Plan, Tokens, Trigger};
use pleat_wire::prices::Money;

use super::cache::SimulatedCache;
use super::evidence::VisibleText;
use super::live::{LiveSample, Probe};
use super::reading::Reading;
use super::script::ScriptStep;
use super::{ReplayModels, Score, Script, Setting, StepOutcome, StepStatus};
use pleat_engine::harness_compaction::HarnessCompaction;
use pleat_engine::models::{Model, ModelSettings};
use pleat_engine::{Answer, Compaction, Context, Engine, Fallback, Need, RequestState, SummaryNeed};
use pleat_wire::numbers::grouped;
use pleat_wire::prompt::Prompt;
use pleat_wire::tariff::OwnPrices;
use pleat_wire::time::SECOND;
use pleat_wire::{Reply, Usage};

const MEMORY_BYTES: u64 = 128 << 20;

#[derive(Default)]
pub struct Run {
    pub score: Score,
    pub window: Option<Tokens>,
    pub steps: Vec<StepOutcome>,
    pub cuts: Vec<CutAt>,
    /// Why the first step that failed did not fit.
    first_failure: Option<String>,
}

pub struct CutAt {
    /// The number of the step that made the cut.
    pub step: usize,
    /// How many items the history had.
    pub items: usize,
    /// The size of the harness's request. `after` is its size under this cut.
    pub received: Tokens,
    pub after: Tokens,
    /// The reason why `truncate` made the cut instead of the strategy, if it did.
    pub fallback: Option<Fallback>,
    /// Whether the request still did not fit after the cut.
    pub has_failed: bool,
    pub plan: Plan,
}

struct Replay<'a> {
    script: &'a Script,
    setting: &'a Setting,
    bench: &'a ReplayModels,
    probe: Option<Probe<'a>>,
    harness_compaction: Option<HarnessCompaction>,
    engine: Arc<Engine>,
    /// Each run has its own models, so that their lessons do not affect another run.
    models: HashMap<&'a str, Arc<Model>>,
    cache: SimulatedCache,
    shown: VisibleText,
    is_under_fallback: bool,
    run: Run,
}

impl Run {
    /// Sentences that explain why steps failed or ran under a fallback.
    pub fn fault_reasons(&self) -> impl Iterator<Item = String> {
        let fallback = self.cuts.iter().find_map(|cut| {
            let cause = match cut.fallback? {
                Fallback::StrategyFailed => "the strategy failed",
                Fallback::InvalidPlan => "the strategy's plan broke a rule",
                Fallback::TooLarge => "the strategy's plan was too large",
                Fallback::SummaryFailed
                | Fallback::SummaryLate
                | Fallback::SummaryBlank
                | Fallback::SummaryUnpriced => "there was no summary",
                Fallback::Refused | Fallback::Unknown => "the cut could not be used",
            };
            Some(format!("At step {}, {cause}, and truncate took over.", cut.step))
        });
        self.first_failure.clone().into_iter().chain(fallback)
    }
}

impl Script {
    /// Replays the conversation under one setting. With a `probe`, a real model writes the summaries, and steps after
    /// cuts are offered to it.
    pub fn replay(&self, setting: &Setting, bench: &ReplayModels, probe: Option<Probe<'_>>) -> anyhow::Result<Run> {
        let recording = self.recording.as_ref().filter(|_| setting.window.prefers_recorded);
        let mut replay = Replay {
            script: self,
            setting,
            bench,
            probe,
            harness_compaction: recording.and_then(|it| it.harness_compaction),
            engine: Arc::new(Engine::sharing(&self.memo, MEMORY_BYTES)),
            models: HashMap::new(),
            cache: SimulatedCache::default(),
            shown: VisibleText::default(),
            is_under_fallback: false,
            run: Run { window: recording.map_or(setting.window.tokens, |it| it.window), ..Run::default() },
        };
        let lifetime = self.recording.as_ref().and_then(|it| it.cache_lifetime).map(|time| (time / SECOND) as u64);
        for (index, step) in self.steps.iter().enumerate() {
            let mut received = self.whole.earlier(step.entries).with_unrecorded(self.unrecorded);
            received.options.cache_lifetime_secs = received.options.cache_lifetime_secs.max(lifetime);
            replay.play(index, step, Arc::new(received))?;
        }
        Ok(replay.run)
    }
}

impl<'a> Replay<'a> {
    fn play(&mut self, index: usize, step: &'a ScriptStep, received: Arc<Prompt>) -> anyhow::Result<()> {
        let context = self.context(step);
        let mut summaries = Ok(Usage::default());
        let (mut compaction, outgoing) =
            Compaction::decide_offline(&self.engine, received, context, |need| self.meet(need, &mut summaries));
        let summary_cost = step.cost(&summaries?);
        let usage = self.bill(step, &compaction);
        let cap = outgoing.cap.unwrap_or(0);
        let fits = self.run.window.is_none_or(|window| usage.prompt() + cap <= window);
        self.note_cut(index, step, &compaction, fits);
        if !fits && step.is_own {
            self.note_failure(index, compaction.request(), usage, cap);
        }
        let fate = match (fits, self.is_under_fallback) {
            (false, _) => StepStatus::Failed,
            (true, true) => StepStatus::Fallback,
            (true, false) => StepStatus::Served,
        };
        if step.is_own {
            let mut outcome = self.judge(index, step, &compaction, usage, fate);
            outcome.cost.0 += summary_cost.0;
            self.run.score.add_step(&outcome);
            self.run.steps.push(outcome);
            self.offer_sample(step, compaction.request(), fate);
        }
        // If the recorded prompt shrank, the harness changed something that the file does not show. The engine must not
        // mistake that for truncation by the provider.
        let has_shrunk = index.checked_sub(1).is_some_and(|before| {
            self.script.recording.is_some() && step.uncut.prompt() <= self.script.steps[before].uncut.prompt()
        });
        let reply = Reply { usage: Some(usage), prompt_was_changed: has_shrunk, ..Reply::default() };
        compaction.observe(&outgoing, fits.then_some(&reply));
        Ok(())
    }

    fn context(&mut self, step: &'a ScriptStep) -> Context {
        let name = &step.model.name;
        let model = self.models.entry(name).or_insert_with(|| {
            let prices = OwnPrices::exactly(step.model.tariff.prices("", 0));
            let settings = ModelSettings { window: self.run.window, prices, ..ModelSettings::default() };
            Arc::new(Model::new(name, "", settings, None))
        });
        Context {
            default_id: self.script.name.clone(),
            thresholds: self.setting.thresholds,
            conventions: self.bench.conventions.clone(),
            budget: self.setting.budget,
            harness_compaction: self.harness_compaction,
            needs_cache_marks: step.model.needs_cache_marks(),
            must_wait_for_summary: self.probe.is_some(),
            now: step.at,
            ..Context::offline(model.clone(), self.setting.strategy.clone(), self.setting.trigger)
        }
    }

    /// Fulfils a need of the engine, and adds the usage of any summary to `summaries`.
    fn meet(&self, need: Need, summaries: &mut anyhow::Result<Usage>) -> Answer {
        match (need, self.probe, summaries.as_mut()) {
            (Need::Summary(SummaryNeed { pending, request: Some(request), .. }), Some(probe), Ok(usage)) => {
                match probe.summarize(self.script, request, usage) {
                    Ok(summary) => pending.finish(summary),
                    Err(error) => *summaries = Err(error),
                }
                Answer::Nothing
            }
            (need, ..) => need.meet_offline(),
        }
    }

    fn note_failure(&mut self, index: usize, request: &RequestState, usage: Usage, cap: Tokens) {
        let fixed = request.sent.fixed_tokens();
        let [prompt, cap, window] = [usage.prompt(), cap, self.run.window.unwrap_or(0)].map(grouped);
        let cause = match self.setting.trigger {
            Trigger::Off => " The trigger is off.".to_owned(),
            _ if fixed * 2 > usage.prompt() => {
                format!(" The system prompt and the tools, which are never cut, take {}.", grouped(fixed))
            }
            _ => String::new(),
        };
        self.run.first_failure.get_or_insert(format!(
            "At step {}, a prompt of {prompt} tokens and a reply of up to {cap} did not fit the window of {window}.{cause}",
            index + 1
        ));
    }

    fn note_cut(&mut self, index: usize, step: &ScriptStep, compaction: &Compaction, fits: bool) {
        let RequestState { received, sent, .. } = compaction.request();
        let Some((made, plan)) = compaction.made().zip(compaction.request().plan()) else { return };
        let fallback = made.fallback.filter(|_| !self.setting.strategy.is_the_fallback());
        self.is_under_fallback = fallback.is_some();
        if !step.is_own {
            return;
        }
        if fallback.is_some() {
            self.run.score.add_fallback();
        } else {
            self.run.score.add_own_cut(Reading::of(received, sent), plan.markers());
        }
        let (items, plan) = (received.items().len(), plan.clone());
        self.run.cuts.push(CutAt {
            step: index + 1,
            items,
            received: step.uncut.prompt(),
            after: made.after,
            fallback,
            has_failed: !fits,
            plan,
        });
    }

    fn bill(&mut self, step: &ScriptStep, compaction: &Compaction) -> Usage {
        let RequestState { received, sent, .. } = compaction.request();
        match &self.script.recording {
            Some(_) if Arc::ptr_eq(received, sent) => step.uncut,
            Some(recording) => recording.meter.under_cut(step.uncut, received, sent, compaction.made().is_some()),
            None => self.cache.bill(sent, step.uncut.output, step.model.needs_cache_marks()),
        }
    }

    fn judge(
        &mut self,
        index: usize,
        step: &ScriptStep,
        compaction: &Compaction,
        usage: Usage,
        fate: StepStatus,
    ) -> StepOutcome {
        let RequestState { received, sent, .. } = compaction.request();
        let evidence = &self.script.evidence;
        let items = received.items().len();
        let (missing, lost_instructions): (Missing, usize) = if Arc::ptr_eq(received, sent) {
            Default::default()
        } else {
            self.shown.follow(evidence, sent, sent.entries().len());
            (evidence.missing(index, &self.shown), evidence.lost_instructions(items, &self.shown))
        };
        StepOutcome {
            number: index + 1,
            at: (step.at != 0).then_some(step.at),
            model: step.model.name.clone(),
            fate,
            makes_cut: compaction.made().is_some(),
            reply: items..items + step.reply_entries,
            received: step.uncut.prompt(),
            sections: sent.sections().scaled_to(usage.prompt()),
            usage,
            cost: step.cost(if fate == StepStatus::Served { &usage } else { &step.uncut }),
            uncut_cost: step.cost(&step.uncut),
            rereading_cost: if missing.is_empty() || fate != StepStatus::Served {
                Money::default()
            } else {
                step.cost(&rereading(usage))
            },
            recorded_cost: step.recorded_cost,
            missing,
            instructions: evidence.instructions(items),
            lost_instructions,
        }
    }

    fn offer_sample(&self, step: &ScriptStep, request: &RequestState, fate: StepStatus) {
        let Some((probe, plan)) = self.probe.zip(request.plan()).filter(|_| fate == StepStatus::Served) else { return };
        if probe.can_ask_about(self.script, &request.received) {
            probe.offer(step.key, || LiveSample::new(self.script, step.entries, request.sent.clone(), plan));
        }
    }
}
