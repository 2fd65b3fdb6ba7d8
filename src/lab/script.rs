//! A conversation prepared for replay, with everything about its steps that does not depend on the setting.

use std::sync::Arc;

use pleat_strategies::Tokens;

use super::cache::SimulatedCache;
use super::evidence::UsedText;
use super::metering::{self, Counts, Meter};
use super::models::PricedModel;
use super::recorded_cuts::RecordedCuts;
use super::steps::{self, TranscriptStep};
use super::{ReplayModels, SavedConversation};
use pleat_engine::harness_compaction::HarnessCompaction;
use pleat_wire::prices::Money;
use pleat_wire::prompt::{Digest, Memo, Prompt};
use pleat_wire::time::{HOUR, Millis};
use pleat_wire::transcript::Transcript;
use pleat_wire::{Terms, Usage};

const MEMO_BYTES: u64 = 512 << 20;

pub struct Script {
    pub name: String,
    pub whole: Arc<Prompt>,
    pub(super) memo: Memo,
    /// The size of the system prompt and the tools, where the transcript leaves them out.
    pub(super) unrecorded: Tokens,
    pub(super) steps: Vec<ScriptStep>,
    pub(super) evidence: UsedText,
    /// The conditions of the recording, or `None` for a file without usage.
    pub(super) recording: Option<RecordedConditions>,
    /// For a conversation recorded behind pleat, the number of final steps that are left out. Without pleat, the
    /// harness would have had to compact before them.
    pub steps_owed_to_pleat: Option<usize>,
}

/// The conditions under which a conversation ran, inferred from its recorded usage.
pub(super) struct RecordedConditions {
    pub meter: Meter,
    pub window: Option<Tokens>,
    pub harness_compaction: Option<HarnessCompaction>,
    /// The cache's lifetime, if the harness paid for a longer one than usual.
    pub cache_lifetime: Option<Millis>,
    cuts: Option<RecordedCuts>,
    /// The largest prompt that the harness could have sent without pleat.
    largest_possible: Option<Tokens>,
}

pub(super) struct ScriptStep {
    pub key: Digest,
    /// Whether the step counts here. A step shared with another conversation is replayed in both, but counts in only
    /// one.
    pub is_own: bool,
    /// How many entries the request has.
    pub entries: usize,
    pub reply_entries: usize,
    pub at: Millis,
    pub model: Arc<PricedModel>,
    terms: Terms,
    /// The usage that the step would have with no proxy and no window.
    pub uncut: Usage,
    pub recorded_cost: Option<Money>,
}

impl Script {
    pub fn new(saved: &SavedConversation, bench: &ReplayModels) -> anyhow::Result<Self> {
        let transcript = saved.transcript()?;
        let memo = Memo::new(MEMO_BYTES);
        let replies = transcript.replies.iter().flatten().filter(|_| saved.has_usage());
        let recorded_model = replies.map(|reply| &*reply.model).rfind(|name| !name.is_empty()).unwrap_or_default();
        let main_model = bench.model(bench.named_model.as_deref().unwrap_or(recorded_model));
        let (whole, steps) = steps::split(&transcript, &memo, &main_model.name)?;
        let counts = metering::count(&whole, &steps);
        let recording = Meter::fit(&steps, &counts)
            .map(|meter| RecordedConditions::new(meter, &transcript, &steps, &counts, &main_model, bench));
        let times = times(&steps, recording.is_some());
        let usages = match &recording {
            Some(recording) => recording.usages(main_model.cache_lifetime(whole.api), &steps, &counts, &times),
            None => simulated_usages(&whole, &steps, &counts),
        };
        let with_cuts = recording.as_ref().filter(|it| it.cuts.is_some());
        let largest_possible = with_cuts.and_then(|it| it.largest_possible).unwrap_or(Tokens::MAX);
        let possible = usages.iter().take_while(|usage| usage.prompt() <= largest_possible).count();
        let script_step = |(index, step): (usize, &TranscriptStep)| {
            let own_name = Some(&*step.recorded.model).filter(|name| !name.is_empty() && saved.has_usage());
            let own_model = || bench.model(own_name.unwrap_or(recorded_model));
            let cost = |usage: Usage| own_model().cost(times[index], &step.recorded.terms, &usage);
            ScriptStep {
                key: saved.keys[index],
                is_own: saved.owns[index],
                entries: step.reply.start,
                reply_entries: step.reply.len(),
                at: times[index],
                model: if bench.named_model.is_some() { main_model.clone() } else { own_model() },
                terms: step.recorded.terms.clone(),
                uncut: usages[index],
                recorded_cost: step.recorded.usage.map(cost),
            }
        };
        Ok(Self {
            name: saved.name.clone(),
            unrecorded: recording.as_ref().map_or(0, |it| it.meter.unrecorded_counted()),
            evidence: UsedText::new(&whole, &steps, &bench.conventions)?,
            steps: steps.iter().enumerate().take(possible).map(script_step).collect(),
            steps_owed_to_pleat: with_cuts.map(|_| saved.owns[possible..].iter().filter(|owns| **owns).count()),
            whole,
            memo,
            recording,
        })
    }

    /// The tokens of each prompt that the file omits.
    pub(super) fn unrecorded(&self) -> Tokens {
        self.recording.as_ref().map_or(0, |it| it.meter.unrecorded_counted())
    }
}

impl ScriptStep {
    pub fn cost(&self, usage: &Usage) -> Money {
        self.model.cost(self.at, &self.terms, usage)
    }
}

impl RecordedConditions {
    fn new(
        meter: Meter,
        transcript: &Transcript,
        steps: &[TranscriptStep],
        counts: &[Counts],
        model: &PricedModel,
        bench: &ReplayModels,
    ) -> Self {
        let usages = || steps.iter().filter_map(|step| step.recorded.usage);
        let largest = usages().map(|usage| usage.prompt()).max().unwrap_or(0);
        // A limit that the recording exceeded cannot have been in force.
        let held = |limit: &Tokens| largest <= *limit;
        let own_window = transcript.window.or(model.window()).filter(held);
        let harness_compaction = HarnessCompaction::of(transcript.harness, &model.name, "", None)
            .filter(|own| own.limit.as_ref().is_none_or(held));
        Self {
            meter,
            cuts: RecordedCuts::find(meter, steps, counts, transcript.trims_at.is_some()),
            largest_possible: [own_window, harness_compaction.and_then(|it| it.limit), transcript.trims_at]
                .into_iter()
                .flatten()
                .min(),
            window: if bench.named_model.is_some() { model.window() } else { own_window },
            harness_compaction,
            cache_lifetime: usages().any(|usage| usage.cache_write_long > 0).then_some(HOUR),
        }
    }

    /// The usage of each step with no proxy, as recorded or else estimated.
    fn usages(
        &self,
        usual_lifetime: Millis,
        steps: &[TranscriptStep],
        counts: &[Counts],
        times: &[Millis],
    ) -> Vec<Usage> {
        let lifetime = self.cache_lifetime.unwrap_or(usual_lifetime);
        let mut usages: Vec<Usage> = Vec::new();
        for (index, step) in steps.iter().enumerate() {
            let pause = times[index] - times[index.saturating_sub(1)];
            let before = usages.last().copied().unwrap_or_default();
            usages.push(match (step.recorded.usage, &self.cuts) {
                (None, _) => self.meter.estimate(counts[index], before, pause, lifetime),
                (Some(billed), Some(cuts)) => cuts.undo(index, billed, before, pause > lifetime),
                (Some(billed), None) => billed,
            });
        }
        usages
    }
}

/// The time of each step, never decreasing. In a file without usage, all steps have the time 0.
fn times(steps: &[TranscriptStep], has_usage: bool) -> Vec<Millis> {
    let recorded = |step: &TranscriptStep| step.recorded.at.filter(|_| has_usage);
    let mut now = steps.iter().find_map(recorded).unwrap_or(0);
    let advance = |step: &TranscriptStep| {
        now = now.max(recorded(step).unwrap_or(now));
        now
    };
    steps.iter().map(advance).collect()
}

fn simulated_usages(whole: &Prompt, steps: &[TranscriptStep], counts: &[Counts]) -> Vec<Usage> {
    // Each prompt extends the one before, so the kind of cache makes no difference.
    let mut cache = SimulatedCache::default();
    let bill =
        |(step, counts): (&TranscriptStep, &Counts)| cache.bill(&whole.earlier(step.reply.start), counts.output, true);
    steps.iter().zip(counts).map(bill).collect()
}
