//! What a file's usage shows: how much of the prompt the file leaves out, and what a cut prompt would have been billed.

use std::ops::RangeInclusive;

use bytes::Bytes;
use pleat_strategies::Tokens;

use super::steps::{self, TranscriptStep};
use pleat_wire::prompt::{Memo, Prompt};
use pleat_wire::time::Millis;
use pleat_wire::transcript::Transcript;
use pleat_wire::{Api, Usage};

/// A step whose bill grew by another share of its count had something added or removed that the file does not show.
const TOKENIZER_RATIOS: RangeInclusive<f64> = 0.5..=3.0;

/// How pleat's counts of one conversation relate to its bills.
#[derive(Clone, Copy)]
pub(super) struct Meter {
    /// The provider's count over pleat's.
    ratio: f64,
    /// The system prompt and the tools that the file leaves out, by the provider's count.
    unrecorded: Tokens,
}

/// A step's request and reply, by pleat's count of what the file holds.
#[derive(Clone, Copy)]
pub(super) struct Counts {
    pub prompt: Tokens,
    pub output: Tokens,
}

/// The last request that a transcript stands for.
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
        let plain =
            growths.filter(|(billed, counted)| *counted > 0.0 && TOKENIZER_RATIOS.contains(&(billed / counted)));
        let ratio = plain.reduce(|a, b| (a.0 + b.0, a.1 + b.1)).map_or(1.0, |(billed, counted)| billed / counted);
        let (billed, counted) = sizes.first()?;
        Some(Self { ratio, unrecorded: (billed - ratio * counted) as Tokens })
    }

    /// The tokens that the transcript leaves out, by pleat's count.
    pub fn unrecorded(self) -> Tokens {
        (self.unrecorded as f64 / self.ratio) as Tokens
    }

    /// What the provider would bill for a prompt of which the file holds this much.
    pub fn billed(self, counted: Tokens) -> Tokens {
        self.unrecorded + self.scaled(counted)
    }

    /// Estimates a step's usage where the file lacks it. The cache holds the prompt `before`, unless it has expired.
    pub fn estimate(self, counts: Counts, before: Usage, pause: Millis, cache_lifetime: Millis) -> Usage {
        let prompt = self.billed(counts.prompt);
        let cache_read = if pause > cache_lifetime { 0 } else { before.prompt().min(prompt) };
        Usage { cache_read, cache_write: prompt - cache_read, output: self.scaled(counts.output), ..Usage::default() }
    }

    /// The usage of a step that was billed `uncut`, had `sent` gone in the place of `received`.
    ///
    /// What the provider read afresh then it reads afresh now, so a pause or a miss costs as it did. A new cut leaves
    /// only the system prompt and the tools in the cache.
    pub fn under_cut(self, uncut: Usage, received: &Prompt, sent: &Prompt, is_new_cut: bool) -> Usage {
        let on_file = |tokens: Tokens| tokens.saturating_sub(self.unrecorded()) as f64;
        // What the bill has beyond the count is taken to be spread over the history, so some of it stays.
        let own_ratio = uncut.prompt().saturating_sub(self.unrecorded) as f64 / on_file(received.tokens()).max(1.0);
        let billed =
            |tokens| (self.unrecorded + (on_file(tokens) * own_ratio.max(self.ratio)) as Tokens).min(uncut.prompt());
        let prompt = billed(sent.tokens());
        let most_fresh = prompt.saturating_sub(billed(sent.fixed_tokens()).min(uncut.cache_read));
        let fresh = if is_new_cut { most_fresh } else { most_fresh.min(uncut.input + uncut.cache_write) };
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
            unrecorded: Meter::fit(&steps, &count(&history, &steps)).map_or(0, Meter::unrecorded),
            billed: last.recorded.usage.map(|usage| usage.prompt()),
            ..whole
        })
    }
}
