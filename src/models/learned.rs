//! What an upstream has said and shown about one model. It is stored as JSON, so new fields need defaults.

use std::collections::BTreeMap;

use pleat_strategies::Tokens;
use serde::{Deserialize, Serialize};

use crate::dialect::listing::Server;
use crate::prices::Prices;
use crate::runtime::{DAY, Millis};

const LESSON_LIFETIME: Millis = DAY;
/// Clients choose the beta headers, so the number of sets is bounded.
const MOST_BETA_SETS: usize = 16;
const SMALLEST_GUESS: Tokens = 1024;
/// In a smaller request, framing that pleat does not know would swamp the ratio.
const SMALLEST_SAMPLE: Tokens = 512;
const RATIOS: std::ops::RangeInclusive<f64> = 0.5..=3.0;
/// A figure this far under pleat's count is not a count of the whole prompt.
const IMPLAUSIBLE_RATIO: f64 = 0.4;
/// The weight of the newest request in the ratio.
const RATIO_STEP: f64 = 0.3;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Learned {
    pub listed: Listed,
    /// By the set of beta headers, which can change a model's window.
    pub windows: BTreeMap<String, WindowLesson>,
    /// The provider's count over pleat's, and the counter that gave pleat's.
    pub ratio: Option<(f64, u64)>,
    pub reasoning_is_bound: bool,
    pub most_bytes: Option<Lesson<u64>>,
    pub most_images: Option<Lesson<u64>>,
    pub refuses_usage_option: Option<Lesson<()>>,
    pub refuses_cache_marks: Option<Lesson<()>>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Listed {
    pub server: Server,
    pub window: Option<Tokens>,
    pub max_output: Option<Tokens>,
    pub prices: Option<Prices>,
    pub repository: Option<String>,
}

/// Something that a refusal taught. It lapses, since providers change.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Lesson<T> {
    pub value: T,
    pub at: Millis,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct WindowLesson {
    pub window: Option<Lesson<Tokens>>,
    pub largest_accepted: Tokens,
}

impl<T: Copy> Lesson<T> {
    pub fn current(lesson: Option<Self>, now: Millis) -> Option<T> {
        lesson.filter(|lesson| now - lesson.at < LESSON_LIFETIME).map(|lesson| lesson.value)
    }

    fn keep_newer(ours: &mut Option<Self>, theirs: Option<Self>) {
        if theirs.map(|lesson| lesson.at) > ours.map(|lesson| lesson.at) {
            *ours = theirs;
        }
    }
}

pub fn is_plausible(billed: Tokens, counted: Tokens) -> bool {
    billed as f64 >= counted as f64 * IMPLAUSIBLE_RATIO
}

/// The ratio that one request shows, if it shows any.
pub fn ratio_of(billed: Tokens, counted: Tokens) -> Option<f64> {
    (counted >= SMALLEST_SAMPLE && is_plausible(billed, counted))
        .then(|| (billed as f64 / counted as f64).clamp(*RATIOS.start(), *RATIOS.end()))
}

impl Learned {
    pub fn window(&self, betas: &str, now: Millis) -> Option<Tokens> {
        Lesson::current(self.windows.get(betas)?.window, now)
    }

    pub fn ratio_for(&self, counter: u64) -> Option<f64> {
        self.ratio.filter(|(_, of)| *of == counter).map(|(ratio, _)| ratio.clamp(*RATIOS.start(), *RATIOS.end()))
    }

    pub fn observe_ratio(&mut self, seen: f64, counter: u64) {
        let ratio = self.ratio_for(counter).map_or(seen, |ratio| ratio + RATIO_STEP * (seen - ratio));
        self.ratio = Some((ratio, counter));
    }

    pub fn accepted(&mut self, betas: &str, prompt: Tokens) {
        let lesson = self.lesson(betas);
        lesson.largest_accepted = lesson.largest_accepted.max(prompt);
    }

    pub fn told_window(&mut self, betas: &str, window: Tokens, now: Millis) {
        self.lesson(betas).window = Some(Lesson { value: window, at: now });
    }

    /// A refusal without numbers halves the guess, but not below a size that was accepted.
    pub fn refused(&mut self, betas: &str, size: Tokens, now: Millis) {
        let guess = self.window(betas, now).map_or(size, |window| window.min(size));
        let lesson = self.lesson(betas);
        if lesson.largest_accepted >= guess {
            lesson.largest_accepted = 0;
        }
        lesson.window = Some(Lesson { value: (guess / 2).max(lesson.largest_accepted).max(SMALLEST_GUESS), at: now });
    }

    /// A list that has changed describes another server, of which the old refusals say nothing.
    pub fn relist(&mut self, listed: Listed) {
        if listed.window != self.listed.window {
            self.windows.clear();
        }
        self.listed = listed;
    }

    /// Takes in what another process has learned.
    pub fn merge(&mut self, theirs: Self) {
        for (betas, their) in
            theirs.windows.into_iter().filter(|_| theirs.listed.window == self.listed.window).collect::<Vec<_>>()
        {
            let ours = self.lesson(&betas);
            if their.window.map(|lesson| lesson.at) > ours.window.map(|lesson| lesson.at) {
                *ours = their;
            }
        }
        self.ratio = self.ratio.or(theirs.ratio);
        self.reasoning_is_bound |= theirs.reasoning_is_bound;
        Lesson::keep_newer(&mut self.most_bytes, theirs.most_bytes);
        Lesson::keep_newer(&mut self.most_images, theirs.most_images);
        Lesson::keep_newer(&mut self.refuses_usage_option, theirs.refuses_usage_option);
        Lesson::keep_newer(&mut self.refuses_cache_marks, theirs.refuses_cache_marks);
    }

    fn lesson(&mut self, betas: &str) -> &mut WindowLesson {
        if self.windows.len() >= MOST_BETA_SETS && !self.windows.contains_key(betas) {
            self.windows.pop_first();
        }
        self.windows.entry(betas.to_owned()).or_default()
    }
}
