//! Sums the steps under one setting into a score.

use serde::Serialize;

use super::reading::Reading;
use super::spread::{Share, Spread};
use super::{StepOutcome, StepStatus};
use crate::paired::{Difference, Estimate};
use pleat_wire::prices::Money;

#[derive(Debug, Clone, Default)]
pub struct Score {
    steps: u64,
    failed: u64,
    cuts: u64,
    fallbacks: u64,
    fallback_steps: u64,
    /// The bill as a share of the uncut bill, both in the unit of [`Money`].
    cost: Share,
    /// Like `cost`, with one more round-trip for each starved step.
    cost_with_rereading: Share,
    recorded_cost: Option<Money>,
    cached: Share,
    starved: Share,
    misquoted: Share,
    instructions: Share,
    reading: Reading,
    /// The number of markers in each cut.
    markers: Vec<usize>,
}

/// A score as it is reported; `docs/lab.md` explains each figure.
#[derive(Serialize)]
pub struct Figures {
    pub steps: u64,
    pub failed: u64,
    pub cuts: u64,
    pub fallbacks: u64,
    pub fallback_steps: u64,
    pub usd: f64,
    pub uncut_usd: f64,
    pub recorded_usd: Option<f64>,
    pub cost: f64,
    pub cost_with_rereading: f64,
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

/// The score of one setting over all conversations.
#[derive(Serialize)]
pub struct Total {
    #[serde(flatten)]
    pub figures: Figures,
    pub spread: Spreads,
    /// The differences from the first setting, which has `None` here.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub paired: Option<PairedFigures>,
}

/// A setting's figures minus those of the first setting. The intervals come from pairing the two runs of each
/// conversation.
#[derive(Clone, Copy, Serialize)]
pub struct PairedFigures {
    pub cost: Difference,
    starved: Difference,
    #[serde(skip)]
    both_show_loss: bool,
}

#[derive(Serialize)]
pub struct Spreads {
    pub cost: Spread,
    pub cached: Spread,
    pub starved: Spread,
    pub misquoted: Spread,
    pub instructions: Spread,
}

impl Score {
    pub(super) fn add_step(&mut self, step: &StepOutcome) {
        self.steps += 1;
        self.failed += u64::from(step.fate == StepStatus::Failed);
        self.fallback_steps += u64::from(step.fate == StepStatus::Fallback);
        self.cost.add(step.cost.0.unsigned_abs(), step.uncut_cost.0.unsigned_abs());
        self.cost_with_rereading
            .add(step.cost.0.unsigned_abs() + step.rereading_cost.0.unsigned_abs(), step.uncut_cost.0.unsigned_abs());
        self.add_recorded(step.recorded_cost);
        if step.fate == StepStatus::Served {
            self.cached.add(step.usage.cache_read, step.usage.prompt());
            self.starved.count(!step.missing.is_empty());
            self.misquoted.count(!step.missing.lines.is_empty());
            self.instructions.add((step.instructions - step.lost_instructions) as u64, step.instructions as u64);
        }
    }

    pub(super) fn add_own_cut(&mut self, reading: Reading, markers: usize) {
        self.cuts += 1;
        self.reading += reading;
        self.markers.push(markers);
    }

    pub(super) fn add_fallback(&mut self) {
        self.cuts += 1;
        self.fallbacks += 1;
    }

    fn add_recorded(&mut self, cost: Option<Money>) {
        self.recorded_cost = self.recorded_cost.into_iter().chain(cost).reduce(|a, b| Money(a.0.saturating_add(b.0)));
    }

    fn add(&mut self, other: &Self) {
        self.steps += other.steps;
        self.failed += other.failed;
        self.cuts += other.cuts;
        self.fallbacks += other.fallbacks;
        self.fallback_steps += other.fallback_steps;
        self.cost += other.cost;
        self.cost_with_rereading += other.cost_with_rereading;
        self.add_recorded(other.recorded_cost);
        self.cached += other.cached;
        self.starved += other.starved;
        self.misquoted += other.misquoted;
        self.instructions += other.instructions;
        self.reading += other.reading;
        self.markers.extend(&other.markers);
    }

    pub fn figures(&self) -> Figures {
        let or_zero = |share: Share| share.value().unwrap_or(0.0);
        let usd = |amount: u64| Money(i64::try_from(amount).unwrap_or(i64::MAX)).usd();
        let mut markers = self.markers.clone();
        markers.sort_unstable();
        Figures {
            steps: self.steps,
            failed: self.failed,
            cuts: self.cuts,
            fallbacks: self.fallbacks,
            fallback_steps: self.fallback_steps,
            usd: usd(self.cost.part),
            uncut_usd: usd(self.cost.whole),
            recorded_usd: self.recorded_cost.map(Money::usd),
            cost: self.cost.value().unwrap_or(1.0),
            cost_with_rereading: self.cost_with_rereading.value().unwrap_or(1.0),
            cached: or_zero(self.cached),
            starved: or_zero(self.starved),
            misquoted: or_zero(self.misquoted),
            instructions: self.instructions.value().unwrap_or(1.0),
            forged: or_zero(self.reading.forged),
            voiced: or_zero(self.reading.voiced),
            untraced: or_zero(self.reading.untraced),
            unanswered: or_zero(self.reading.unanswered),
            markers: markers.get(markers.len() / 2).copied().unwrap_or(0),
        }
    }
}

impl Figures {
    /// Describes the failures and fallbacks that qualify these figures, if there are any.
    pub fn faults(&self) -> Option<String> {
        let counts = [(self.failed, "failed"), (self.fallback_steps, "under a fallback")];
        let faults = counts.into_iter().filter(|(steps, _)| *steps > 0);
        let faults = faults.map(|(steps, what)| format!("{steps} of {} steps {what}", self.steps));
        faults.reduce(|a, b| format!("{a}, {b}"))
    }

    /// Whether the loss figures mean anything. They do not if faults left no step under the strategy's own cuts,
    /// because the uncut steps alone would look perfect.
    pub fn shows_loss(&self) -> bool {
        let has_served = self.failed + self.fallback_steps < self.steps;
        self.faults().is_none() || (has_served && self.cuts > self.fallbacks)
    }
}

impl PairedFigures {
    /// The difference in starved steps, unless faults have made it meaningless.
    pub fn shown_starved(self) -> Option<Difference> {
        self.both_show_loss.then_some(self.starved)
    }
}

impl Total {
    /// The total of each setting, from its score in each conversation.
    pub fn of_each(settings: &[Vec<&Score>]) -> Vec<Self> {
        let mut totals: Vec<Self> = settings.iter().map(|scores| Self::of(scores)).collect();
        for index in 1..settings.len() {
            let (own, first) = (&totals[index].figures, &totals[0].figures);
            let difference = |share: fn(&Score) -> Share, pooled: f64| {
                let columns = |(own, first): (&&Score, &&Score)| {
                    [share(own).part, share(own).whole, share(first).part, share(first).whole].map(|sum| sum as f64)
                };
                let cases: Vec<[f64; 4]> = settings[index].iter().zip(&settings[0]).map(columns).collect();
                let estimate = Estimate::of(&cases, |[part, whole, first_part, first_whole]| {
                    part / whole - first_part / first_whole
                });
                estimate.map_or(Difference { difference: pooled, low: None, high: None }, Estimate::difference)
            };
            totals[index].paired = Some(PairedFigures {
                cost: difference(|score| score.cost, own.cost - first.cost),
                starved: difference(|score| score.starved, own.starved - first.starved).map(|it| it.clamp(-1.0, 1.0)),
                both_show_loss: own.shows_loss() && first.shows_loss(),
            });
        }
        totals
    }

    fn of(conversations: &[&Score]) -> Self {
        let mut sum = Score::default();
        conversations.iter().for_each(|score| sum.add(score));
        let spread = |share: fn(&Score) -> Share| Spread::of(conversations.iter().map(|score| share(score)));
        let spread = Spreads {
            cost: spread(|score| score.cost),
            cached: spread(|score| score.cached),
            starved: spread(|score| score.starved),
            misquoted: spread(|score| score.misquoted),
            instructions: spread(|score| score.instructions),
        };
        Self { figures: sum.figures(), spread, paired: None }
    }

    /// Whether this setting is on the Pareto frontier of cost and loss, among the settings without faults.
    pub fn is_on_frontier(&self, all: &[Self]) -> bool {
        let own = (self.figures.cost, self.figures.starved);
        let mut rivals = all.iter().map(|other| &other.figures).filter(|other| other.faults().is_none());
        let is_beaten = rivals.any(|it| it.cost <= own.0 && it.starved <= own.1 && (it.cost, it.starved) != own);
        self.figures.faults().is_none() && !is_beaten
    }
}
