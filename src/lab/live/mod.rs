//! Asks a real model what it would do next, once with the whole history and once with a cut.
//!
//! A replay offers its steps after cuts to a [`Probe`], which keeps a sample of them. [`Live::ask`] then sends the
//! sample to the model. The endpoint starts by only quoting prices, so that everything can run once to find the cost.

mod action;
mod answers;
mod endpoint;

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use pleat_strategies::{Piece, Plan, SummaryRequest, Tokens};
use serde::Serialize;

use action::NextAction;
pub use endpoint::{LiveEndpoint, LiveSpend};
use endpoint::{LiveOutcome, LiveRequest};

use super::models::PricedModel;
use super::spread::{Share, Spread};
use super::{ReplayModels, Script};
use pleat_engine::{Fallback, SummaryDraft};
use pleat_wire::prompt::{Digest, Prompt};
use pleat_wire::{Api, Message, Options, Usage, as_chat};

/// The shortest text of a strategy that counts as a marker. A shorter one could appear in an answer by chance.
const MIN_MARKER: usize = 12;

pub struct Sampling {
    /// The model to ask, or `None` for each conversation's own.
    pub model: Option<String>,
    /// How many steps are sampled for each setting.
    pub steps: usize,
    pub answer_cap: Tokens,
}

pub struct Live<'a> {
    pub endpoint: LiveEndpoint,
    bench: &'a ReplayModels,
    sampling: Sampling,
    /// For each setting, the steps with the lowest keys. The settings therefore sample mostly the same steps, and share
    /// their answers.
    samples: Vec<Mutex<BTreeMap<Digest, LiveSample>>>,
}

/// A handle through which the replay of one setting offers samples to a [`Live`].
#[derive(Clone, Copy)]
pub struct Probe<'a> {
    live: &'a Live<'a>,
    setting: usize,
}

pub(super) struct LiveSample {
    whole: Arc<Prompt>,
    /// How many entries of the whole history the harness sent at this step.
    entries: usize,
    cut: Arc<Prompt>,
    /// The texts that the strategy itself wrote into the cut prompt.
    markers: Vec<String>,
}

/// The sums over the samples of one conversation.
#[derive(Clone, Copy, Default)]
struct SampleCounts {
    agreement: Share,
    self_agreement: Share,
    reads_again: Share,
    reads_again_uncut: Share,
    copies_marker: Share,
}

/// How a real model behaved after cuts; `docs/lab.md` explains each figure. The shares are `None` if nothing was
/// answered.
#[derive(Serialize)]
pub struct LiveFigures {
    pub sampled: usize,
    pub answered: u64,
    pub agreement: Option<f64>,
    pub self_agreement: Option<f64>,
    pub reads_again: Option<f64>,
    pub reads_again_uncut: Option<f64>,
    pub copies_marker: Option<f64>,
    pub spread: LiveSpreads,
}

#[derive(Serialize)]
pub struct LiveSpreads {
    pub agreement: Spread,
    pub self_agreement: Spread,
}

impl<'a> Live<'a> {
    pub fn new(endpoint: LiveEndpoint, bench: &'a ReplayModels, sampling: Sampling, settings: usize) -> Self {
        Self { endpoint, bench, sampling, samples: (0..settings).map(|_| Mutex::default()).collect() }
    }

    pub fn probe(&'a self, setting: usize) -> Probe<'a> {
        Probe { live: self, setting }
    }

    /// Clears the samples before another replay.
    pub fn forget_samples(&self) {
        self.samples.iter().for_each(|samples| samples.lock().clear());
    }

    /// Asks about every sample, and returns the figures of each setting. The settings take turns, so that each has some
    /// answers if the money runs out.
    pub fn ask(&self) -> anyhow::Result<Vec<LiveFigures>> {
        let samples: Vec<_> = self.samples.iter().map(Mutex::lock).collect();
        let mut in_turn: Vec<_> = samples
            .iter()
            .enumerate()
            .flat_map(|(setting, own)| own.values().enumerate().map(move |(rank, sample)| (rank, setting, sample)))
            .collect();
        in_turn.sort_by_key(|(rank, ..)| *rank);
        let mut tallies: Vec<BTreeMap<Digest, SampleCounts>> = vec![BTreeMap::new(); samples.len()];
        for (_, setting, sample) in in_turn {
            let conversation = sample.whole.entries().last().map_or(0, |entry| entry.chain);
            self.ask_about(sample, tallies[setting].entry(conversation).or_default())?;
        }
        Ok(samples.iter().zip(tallies).map(|(own, tallies)| LiveFigures::new(own.len(), &tallies)).collect())
    }

    fn ask_about(&self, sample: &LiveSample, tally: &mut SampleCounts) -> anyhow::Result<()> {
        let history = Arc::new(sample.whole.earlier(sample.entries));
        let model = self.model_for(&sample.whole);
        let tools = as_chat::tools(messages(&sample.whole));
        let cap = self.sampling.answer_cap;
        let mut actions = Vec::new();
        for (prompt, attempt) in [(&history, 0), (&history, 1), (&sample.cut, 0)] {
            let body = as_chat::request(&model.name, messages(prompt), &tools, cap).to_string().into();
            match self.endpoint.ask(&LiveRequest { model: &model, body, cap, attempt })? {
                LiveOutcome::Answered(answer) => actions.push(NextAction::of(&answer)),
                LiveOutcome::Quoted => {}
                LiveOutcome::Refused(_) | LiveOutcome::OutOfMoney => break,
            }
        }
        if let [first, second, after_cut] = &actions[..] {
            let earlier: Vec<NextAction> = messages(&history).map(NextAction::of).collect();
            tally.self_agreement.count(first.agrees_with(second));
            tally.reads_again.count(after_cut.repeats_any(&earlier));
            tally.copies_marker.count(after_cut.copies_any(&sample.markers));
            for uncut in [first, second] {
                tally.agreement.count(after_cut.agrees_with(uncut));
                tally.reads_again_uncut.count(uncut.repeats_any(&earlier));
            }
        }
        Ok(())
    }

    fn model_for(&self, conversation: &Prompt) -> Arc<PricedModel> {
        self.bench.model(self.sampling.model.as_ref().unwrap_or(&conversation.options.model))
    }
}

impl Probe<'_> {
    /// Whether the whole `history` fits the model's window. It is assumed to if the window is unknown.
    pub(super) fn can_ask_about(self, script: &Script, history: &Prompt) -> bool {
        let on_file = history.tokens().saturating_sub(script.unrecorded());
        self.live
            .model_for(&script.whole)
            .window()
            .is_none_or(|window| on_file + self.live.sampling.answer_cap <= window)
    }

    pub(super) fn offer(self, key: Digest, sample: impl FnOnce() -> LiveSample) {
        let mut samples = self.live.samples[self.setting].lock();
        if samples.len() < self.live.sampling.steps || samples.last_key_value().is_some_and(|(last, _)| key < *last) {
            samples.insert(key, sample());
        }
        if samples.len() > self.live.sampling.steps {
            samples.pop_last();
        }
    }

    /// Has the model write a summary, and adds the tokens used to `usage`. The outer error means that the endpoint
    /// cannot be used at all.
    pub(super) fn summarize(
        self,
        script: &Script,
        request: SummaryRequest,
        usage: &mut Usage,
    ) -> anyhow::Result<Result<String, Fallback>> {
        let model = self.live.model_for(&script.whole);
        // While quoting, a stand-in of the right size is needed to price the later cuts.
        let stand_in = "notes ".repeat(request.tokens as usize);
        let mut draft = SummaryDraft::new(request, None);
        while let Some(question) = draft.next_prompt(&model.facts) {
            let body = question.body(Api::Chat, &model.name, &Options::default());
            let answer =
                match self.live.endpoint.ask(&LiveRequest { model: &model, body, cap: question.cap, attempt: 0 })? {
                    LiveOutcome::Answered(answer) => NextAction::of(&answer).said,
                    LiveOutcome::Quoted => stand_in.clone(),
                    LiveOutcome::Refused(Some(overflow)) => match draft.handle_overflow(question, overflow.limit) {
                        Ok(()) => continue,
                        Err(fallback) => return Ok(Err(fallback)),
                    },
                    LiveOutcome::Refused(None) | LiveOutcome::OutOfMoney => return Ok(Err(Fallback::SummaryFailed)),
                };
            usage.input += question.tokens(&model.facts);
            usage.output += model.facts.counter.text(&answer);
            if let Err(fallback) = draft.handle_answer(&question, &answer) {
                return Ok(Err(fallback));
            }
        }
        Ok(draft.finish())
    }
}

impl LiveSample {
    pub(super) fn new(script: &Script, entries: usize, cut: Arc<Prompt>, plan: &Plan) -> Self {
        let texts = plan.gaps.iter().map(|gap| &gap.note).chain(plan.edits.iter().map(|edit| &edit.text));
        let own_words = texts.flatten().filter_map(|piece| match piece {
            Piece::Literal(text) => Some(text.trim()),
            Piece::Quote { .. } => None,
        });
        let markers = own_words.filter(|text| text.len() >= MIN_MARKER).chain(["[pleat", "pleat_record"]);
        Self { whole: script.whole.clone(), entries, cut, markers: markers.map(str::to_owned).collect() }
    }
}

impl LiveFigures {
    fn new(sampled: usize, by_conversation: &BTreeMap<Digest, SampleCounts>) -> Self {
        let each = |share: fn(&SampleCounts) -> Share| by_conversation.values().map(share);
        let pooled = |share| each(share).sum::<Share>();
        Self {
            sampled,
            answered: pooled(|it| it.self_agreement).whole,
            agreement: pooled(|it| it.agreement).value(),
            self_agreement: pooled(|it| it.self_agreement).value(),
            reads_again: pooled(|it| it.reads_again).value(),
            reads_again_uncut: pooled(|it| it.reads_again_uncut).value(),
            copies_marker: pooled(|it| it.copies_marker).value(),
            spread: LiveSpreads {
                agreement: Spread::of(each(|it| it.agreement)),
                self_agreement: Spread::of(each(|it| it.self_agreement)),
            },
        }
    }
}

fn messages(prompt: &Prompt) -> impl Iterator<Item = &Message> {
    prompt.all().map(|decoded| &decoded.message)
}
