//! The figures that the ledger sums up.

use std::ops::{AddAssign, Index, IndexMut, Neg};

use strum::{EnumCount, VariantArray};

use super::{AT_API_PRICES, Outcome, Purpose, RoundTrip, ToolUse};
use crate::store::Row;
use pleat_wire::prices::Money;

const NOTABLE_SHARE: f64 = 0.02;

/// The last columns of the table `sums`, in order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, EnumCount, VariantArray, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Figure {
    RoundTrips,
    Failed,
    Unpriced,
    Estimated,
    Cuts,
    Summaries,
    Input,
    CacheRead,
    CacheWrite,
    Output,
    /// The prompts' tokens as the harness sent them, before any cut.
    Received,
    Cost,
    Saved,
    /// Round-trips that fitted the window only because pleat had shortened them.
    BeyondWindow,
    BeyondWindowCost,
    /// What cache misses cost beyond what hits would have.
    MissCost,
    /// The tool calls in the model's replies.
    Calls,
    /// What the cost trigger would have saved.
    CouldSave,
    /// Calls that only kept the provider's cache warm.
    Pings,
    /// Cuts that `truncate` made because the strategy failed.
    Fallbacks,
    /// Conversations that began under another conversation's cut.
    InheritedCuts,
    /// Round-trips that a subscription covers. `PlanCost` is their cost at API prices.
    PlanRoundTrips,
    PlanCost,
    /// Requests that pleat itself turned away. They are not round-trips.
    Denied,
    /// This and the next three, with `MissCost`, are the parts of `Cost`.
    HistoryCost,
    SystemCost,
    NewInputCost,
    OutputCost,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Totals([i64; Figure::COUNT]);

impl Figure {
    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn is_money(self) -> bool {
        matches!(self, Self::Saved | Self::CouldSave) || self.name().ends_with("cost")
    }

    /// Whether the table `totals` of earlier releases has a column for it.
    pub(super) fn is_in_old_totals(self) -> bool {
        self as usize <= Self::Fallbacks as usize
    }

    /// Builds a comma-separated SQL list by applying `expression` to the name of each column.
    pub(super) fn list(expression: impl Fn(&str) -> String) -> String {
        Self::VARIANTS.iter().map(|figure| expression(figure.name())).collect::<Vec<_>>().join(", ")
    }
}

impl Totals {
    pub fn of(trip: &RoundTrip) -> Self {
        let (cost, split) = (trip.cost.unwrap_or_default().0, trip.split.unwrap_or_default());
        Self(std::array::from_fn(|index| match Figure::VARIANTS[index] {
            Figure::RoundTrips => 1,
            Figure::Failed => (trip.outcome != Outcome::Completed).into(),
            Figure::Unpriced => trip.cost.is_none().into(),
            Figure::Estimated => trip.cost_is_estimated().into(),
            Figure::Cuts => trip.cut.is_some().into(),
            Figure::Summaries => (trip.purpose == Purpose::Summary).into(),
            Figure::Input => trip.usage.input as i64,
            Figure::CacheRead => trip.usage.cache_read as i64,
            Figure::CacheWrite => trip.usage.cache_write as i64,
            Figure::Output => trip.usage.output as i64,
            Figure::Received => trip.received as i64,
            Figure::Cost => cost,
            Figure::Saved => trip.saved.0,
            Figure::BeyondWindow => trip.beyond_window.into(),
            Figure::BeyondWindowCost => cost * i64::from(trip.beyond_window),
            Figure::MissCost => trip.miss.map_or(0, |miss| miss.cost.0),
            Figure::Calls => trip.calls as i64,
            Figure::CouldSave => trip.could_save.0,
            Figure::Pings => (trip.purpose == Purpose::Warming).into(),
            Figure::Fallbacks => trip.cut.as_ref().is_some_and(|cut| cut.fallback.is_some()).into(),
            Figure::InheritedCuts => trip.inherited_cut.is_some().into(),
            Figure::Denied => 0,
            Figure::HistoryCost => split.history.0,
            Figure::SystemCost => split.system.0,
            Figure::NewInputCost => split.new_input.0,
            Figure::OutputCost => split.output.0,
            Figure::PlanRoundTrips => trip.is_under_plan().into(),
            Figure::PlanCost => cost * i64::from(trip.is_under_plan()),
        }))
    }

    /// The totals for sending one tool's definition in one round-trip.
    pub(super) fn of_tool(trip: &RoundTrip, ToolUse(_, tokens, cost, calls): &ToolUse) -> Self {
        let mut share = Self::default();
        share[Figure::RoundTrips] = 1;
        share[Figure::Unpriced] = trip.cost.is_none().into();
        share[Figure::Estimated] = trip.cost_is_estimated().into();
        share[Figure::Input] = *tokens as i64;
        share[Figure::Cost] = cost.0;
        share[Figure::PlanRoundTrips] = trip.is_under_plan().into();
        share[Figure::PlanCost] = cost.0 * i64::from(trip.is_under_plan());
        share[Figure::Calls] = *calls as i64;
        share
    }

    /// Reads a row whose figures start at `first_column`.
    pub(super) fn read(row: &Row, first_column: usize) -> crate::store::Result<Self> {
        let mut totals = Self::default();
        for (index, sum) in totals.0.iter_mut().enumerate() {
            *sum = row.sum(first_column + index)?;
        }
        Ok(totals)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Figure, i64)> + use<> {
        Figure::VARIANTS.iter().copied().zip(self.0)
    }

    pub fn money(&self, figure: Figure) -> Money {
        Money(self[figure])
    }

    pub fn count(&self, figure: Figure) -> u64 {
        self[figure].unsigned_abs()
    }

    pub fn prompt(&self) -> u64 {
        [Figure::Input, Figure::CacheRead, Figure::CacheWrite].map(|figure| self.count(figure)).iter().sum()
    }

    pub fn cache_share(&self) -> f64 {
        self[Figure::CacheRead] as f64 / self.prompt().max(1) as f64
    }

    /// Whether no round-trip here has a price, so that the cost is unknown rather than zero.
    pub fn is_unpriced(&self) -> bool {
        self[Figure::Unpriced] > 0 && self[Figure::Cost] == 0
    }

    /// Splits the cost into parts, each with its name, its description and its amount. It is empty if the split is not
    /// known.
    pub fn split(&self) -> Vec<(&'static str, &'static str, Money)> {
        let parts = [
            (Figure::HistoryCost, "reading the history"),
            (Figure::SystemCost, "reading the system prompt and tools"),
            (Figure::NewInputCost, "new input"),
            (Figure::MissCost, "cache misses"),
            (Figure::OutputCost, "output"),
        ];
        let mut split = Vec::from(parts.map(|(figure, words)| (figure.name(), words, self.money(figure))));
        let known: Money = split.iter().map(|&(.., amount)| amount).sum();
        // Records from earlier releases have the cost of their miss, but no other part.
        if known == self.money(Figure::MissCost) {
            return Vec::new();
        }
        let rest = self.money(Figure::Cost) - known;
        split.extend((self.percent_of_cost(rest) > 0).then_some((
            "other_cost",
            "sound, images, fees or unknown",
            rest,
        )));
        split
    }

    pub fn has_plan_cost(&self) -> bool {
        self[Figure::PlanCost] != 0
    }

    /// The phrase that must follow the cost if a subscription covers any of it.
    pub fn plan_note(&self, digits: usize) -> Option<String> {
        let part = || format!("of which a plan covers {} {AT_API_PRICES}", self.money_text(Figure::PlanCost, digits));
        let is_whole = self[Figure::PlanCost] == self[Figure::Cost];
        self.has_plan_cost().then(|| if is_whole { AT_API_PRICES.to_owned() } else { part() })
    }

    /// Whether an amount is a large enough share of the cost to be worth mentioning.
    pub fn is_notable(&self, amount: Money) -> bool {
        amount > self.money(Figure::Cost).times(NOTABLE_SHARE)
    }

    /// Says what `--trigger cost` would have saved, as the rest of a sentence whose subject the caller supplies. A
    /// subscriber is told a share of their usage, since they would save no money.
    pub fn advice_on_trigger(&self) -> Option<String> {
        let amount = Some(self.money(Figure::CouldSave)).filter(|&amount| self.is_notable(amount))?;
        let percent = self.percent_of_cost(amount);
        let gain = match self.has_plan_cost() {
            true => format!("used about {percent}% less {AT_API_PRICES}"),
            false => format!("saved about {}, or {percent}%", amount.text(self.digits())),
        };
        Some(format!("could have {gain}, after allowing for what the agent would read again."))
    }

    pub fn percent_of_cost(&self, amount: Money) -> i64 {
        (amount.usd() * 100.0 / self.money(Figure::Cost).max(amount).usd()).round() as i64
    }

    pub fn cost_text(&self) -> String {
        self.money_text(Figure::Cost, self.digits())
    }

    /// The number of decimals for every amount in a table or on a page that has this total.
    pub fn digits(&self) -> usize {
        self.money(Figure::Cost).digits()
    }

    /// Formats an amount, or returns "unpriced" if nothing here has a price.
    pub fn money_text(&self, figure: Figure, digits: usize) -> String {
        let is_estimate = match figure {
            Figure::Cost | Figure::BeyondWindowCost | Figure::PlanCost => self[Figure::Estimated] > 0,
            _ => self[figure] != 0,
        };
        if self.is_unpriced() { "unpriced".to_owned() } else { self.money(figure).marked_text(digits, is_estimate) }
    }
}

impl std::iter::Sum for Totals {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        let mut sum = Self::default();
        parts.for_each(|part| sum += part);
        sum
    }
}

impl Index<Figure> for Totals {
    type Output = i64;

    fn index(&self, figure: Figure) -> &i64 {
        &self.0[figure as usize]
    }
}

impl IndexMut<Figure> for Totals {
    fn index_mut(&mut self, figure: Figure) -> &mut i64 {
        &mut self.0[figure as usize]
    }
}

impl AddAssign for Totals {
    fn add_assign(&mut self, other: Self) {
        self.0.iter_mut().zip(other.0).for_each(|(ours, theirs)| *ours = ours.saturating_add(theirs));
    }
}

impl Neg for Totals {
    type Output = Self;

    fn neg(self) -> Self {
        Self(self.0.map(i64::saturating_neg))
    }
}
