//! Calibrates pleat's counts against a transcript's recorded usage, to find how much of the prompt the file omits and
//! what a cut prompt would have been billed.

use std::ops::RangeInclusive;

use bytes::Bytes;
use pleat_strategies::Tokens;

use super::steps::{self, TranscriptStep};
use pleat_wire::prompt::{Memo, Prompt};
use pleat_wire::time::Millis;
use pleat_wire::transcript::Transcript;
use pleat_wire::{Api, Usage};

/// The plausible ratios of billed to counted growth. Outside them, something was added or removed that the file does
/// not show.
const TOKENIZER_RATIOS: RangeInclusive<f64> = 0.5..=3.0;

/// How pleat's counts of one conversation relate to its bills.
#[derive(Clone, Copy)]
pub(super) struct Meter {
    /// The provider's token count divided by pleat's.
    ratio: f64,
    /// The size of the system prompt and tools that the file omits, by the provider's count.
    unrecorded_billed: Tokens,
}

/// The sizes of a step's request and reply, by pleat's count of the text in the file.
#[derive(Clone, Copy)]
pub(super) struct Counts {
    pub prompt: Tokens,
    pub output: Tokens,
}

/// The last request of a transcript, rebuilt from it.
pub struct LastRequest {
    pub api: Api,
    pub body: Bytes,
    /// The tokens that the transcript leaves out, by pleat's count.
    pub unrecorded: Tokens,
    pub billed: Option<Tokens>,
}

pub(super) fn count(whole: &Prompt, steps: &[TranscriptStep]) -> Vec<Counts> {
    let count_step = |step: &TranscriptStep| {
        let output = whole.entries()[step.reply.clone()].iter().map(|entry| whole.counted(entry).item.tokens()).sum();
        Counts { prompt: whole.earlier(step.reply.start).tokens(), output }
    };
    steps.iter().map(count_step).collect()
}

impl Meter {
    /// Fits pleat's counts to the recorded usage. `None` if no step has usage.
    pub fn fit(steps: &[TranscriptStep], counts: &[Counts]) -> Option<Self> {
        let sizes = |(step, counts): (&TranscriptStep, &Counts)| {
            Some((step.recorded.usage?.prompt() as f64, counts.prompt as f64))
        };
        let sizes: Vec<(f64, f64)> = steps.iter().zip(counts).filter_map(sizes).collect();
        let growths = sizes.windows(2).map(|pair| (pair[1].0 - pair[0].0, pair[1].1 - pair[0].1));
        let plausible =
            growths.filter(|(billed, counted)| *counted > 0.0 && TOKENIZER_RATIOS.contains(&(billed / counted)));
        let ratio = plausible.reduce(|a, b| (a.0 + b.0, a.1 + b.1)).map_or(1.0, |(billed, counted)| billed / counted);
        let (billed, counted) = sizes.first()?;
        Some(Self { ratio, unrecorded_billed: (billed - ratio * counted) as Tokens })
    }

    /// The tokens that the transcript leaves out, by pleat's count.
    pub fn unrecorded_counted(self) -> Tokens {
        (self.unrecorded_billed as f64 / self.ratio) as Tokens
    }

    /// The tokens that the provider would bill for a prompt whose recorded part has `counted` tokens.
    pub fn billed(self, counted: Tokens) -> Tokens {
        self.unrecorded_billed + self.scaled(counted)
    }

    /// Estimates the usage of a step that has none recorded. The previous prompt, `before`, counts as cached unless the
    /// cache has expired.
    pub fn estimate(self, counts: Counts, before: Usage, pause: Millis, cache_lifetime: Millis) -> Usage {
        let prompt = self.billed(counts.prompt);
        let cache_read = if pause > cache_lifetime { 0 } else { before.prompt().min(prompt) };
        Usage { cache_read, cache_write: prompt - cache_read, output: self.scaled(counts.output), ..Usage::default() }
    }

    /// The usage that a step billed as `uncut` would have had if `sent` had replaced `received`.
    ///
    /// Tokens that were uncached in the recording stay uncached, so a pause or a cache miss keeps its cost. After a new
    /// cut, only the system prompt and the tools are cached.
    pub fn under_cut(self, uncut: Usage, received: &Prompt, sent: &Prompt, is_new_cut: bool) -> Usage {
        let recorded_part = |tokens: Tokens| tokens.saturating_sub(self.unrecorded_counted()) as f64;
        // Billed tokens that the count does not explain are assumed to be spread evenly over the history.
        let own_ratio =
            uncut.prompt().saturating_sub(self.unrecorded_billed) as f64 / recorded_part(received.tokens()).max(1.0);
        let billed = |tokens| {
            (self.unrecorded_billed + (recorded_part(tokens) * own_ratio.max(self.ratio)) as Tokens).min(uncut.prompt())
        };
        let prompt = billed(sent.tokens());
        let max_fresh = prompt.saturating_sub(billed(sent.fixed_tokens()).min(uncut.cache_read));
        let fresh = if is_new_cut { max_fresh } else { max_fresh.min(uncut.input + uncut.cache_write) };
        let input = uncut.input.min(fresh);
        let cache_write = fresh - input;
        let cache_write_long = cache_write * uncut.cache_write_long / uncut.cache_write.max(1);
        Usage { input, cache_read: prompt - fresh, cache_write, cache_write_long, output: uncut.output }
    }

    fn scaled(self, counted: Tokens) -> Tokens {
        (counted as f64 * self.ratio) as Tokens
    }
}

impl LastRequest {
    /// The main agent's last request. `None` if the model never replied.
    pub fn of(transcripts: &[Transcript]) -> Option<Self> {
        let of_agents =
            |are_subagents: bool| transcripts.iter().rev().filter(move |it| it.is_subagent == are_subagents);
        of_agents(false).chain(of_agents(true)).find_map(Self::of_one)
    }

    fn of_one(transcript: &Transcript) -> Option<Self> {
        let whole = Self { api: transcript.api, body: transcript.body.clone(), unrecorded: 0, billed: None };
        let Some(replies) = &transcript.replies else { return Some(whole) };
        let (history, steps) = steps::split(transcript, &Memo::new(0), &replies.last()?.model).ok()?;
        let last = steps.iter().rfind(|step| step.recorded.usage.is_some()).or(steps.last())?;
        Some(Self {
            body: history.earlier(last.reply.start).to_bytes(),
            unrecorded: Meter::fit(&steps, &count(&history, &steps)).map_or(0, Meter::unrecorded_counted),
            billed: last.recorded.usage.map(|usage| usage.prompt()),
            ..whole
        })
    }
}
