//! Shares, and their spread across conversations.

use std::ops::AddAssign;

use serde::Serialize;

const RESAMPLES: usize = 2000;
/// The seed is fixed, so that the same files give the same interval.
const SEED: u64 = 1;
/// With fewer conversations, resampling them gives an interval that is much too narrow.
const ENOUGH_CONVERSATIONS: usize = 10;

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Share {
    pub part: u64,
    pub whole: u64,
}

/// How one figure varies between conversations.
#[derive(Serialize)]
pub struct Spread {
    /// The 95% bootstrap interval of the pooled figure, or `None` for fewer than two conversations.
    pub interval: Option<[f64; 2]>,
    /// The median of the conversations' own figures.
    pub median: Option<f64>,
    /// There are too few conversations for the interval to be shown as one of 95%.
    too_few: bool,
}

impl Share {
    /// The share from 0 to 1, or `None` if the whole is 0.
    pub fn value(self) -> Option<f64> {
        (self.whole > 0).then(|| self.part as f64 / self.whole as f64)
    }

    pub fn add(&mut self, part: u64, whole: u64) {
        *self += Self { part, whole };
    }

    pub fn count(&mut self, is_part: bool) {
        self.add(is_part.into(), 1);
    }
}

impl AddAssign for Share {
    fn add_assign(&mut self, other: Self) {
        self.part = self.part.saturating_add(other.part);
        self.whole = self.whole.saturating_add(other.whole);
    }
}

impl std::iter::Sum for Share {
    fn sum<I: Iterator<Item = Self>>(shares: I) -> Self {
        let mut sum = Self::default();
        shares.for_each(|share| sum += share);
        sum
    }
}

impl FromIterator<bool> for Share {
    fn from_iter<I: IntoIterator<Item = bool>>(checks: I) -> Self {
        checks.into_iter().map(|is_part| Self { part: is_part.into(), whole: 1 }).sum()
    }
}

impl Spread {
    /// Computes the spread from each conversation's share. Whole conversations are resampled, because the steps of one
    /// conversation are not independent.
    pub(super) fn of(shares: impl Iterator<Item = Share>) -> Self {
        let shares: Vec<Share> = shares.filter(|share| share.whole > 0).collect();
        let mut random = fastrand::Rng::with_seed(SEED);
        let mut resample = || shares.iter().map(|_| shares[random.usize(..shares.len())]).sum::<Share>();
        let pooled = sorted((0..RESAMPLES).map(|_| resample()));
        let interval = quantile(&pooled, 0.025).zip(quantile(&pooled, 0.975)).map(<[f64; 2]>::from);
        let conversations = shares.len();
        let median = quantile(&sorted(shares.into_iter()), 0.5);
        Self { interval: interval.filter(|_| conversations > 1), median, too_few: conversations < ENOUGH_CONVERSATIONS }
    }

    pub fn shown_interval(&self) -> Option<[f64; 2]> {
        self.interval.filter(|_| !self.too_few)
    }
}

fn sorted(shares: impl Iterator<Item = Share>) -> Vec<f64> {
    let mut values: Vec<f64> = shares.filter_map(Share::value).collect();
    values.sort_by(f64::total_cmp);
    values
}

fn quantile(sorted: &[f64], share: f64) -> Option<f64> {
    let position = sorted.len().checked_sub(1)? as f64 * share;
    let (below, above) = (sorted[position.floor() as usize], sorted[position.ceil() as usize]);
    Some(below + (above - below) * position.fract())
}
