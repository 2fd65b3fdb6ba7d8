//! The overview's chart of spend over time. Each bar links to its own period.

use std::ops::Range;

use super::chart::{Bar, Chart, MAX_LABELS};
use super::view::View;
use crate::calendar::{ALL_TIME, QUARTER_HOUR, Unit};
use crate::runtime::now;
use crate::spend::report::Group;
use crate::spend::{Dimension, Figure, Totals};
use pleat_wire::numbers::counted;
use pleat_wire::time::{DAY, HOUR, Millis, SECOND};

/// The period of one bar, and the longest time range for which it is used.
const UNITS: [(Unit, Millis); 4] =
    [(Unit::QuarterHour, 3 * HOUR), (Unit::Hour, 8 * DAY), (Unit::Day, 100 * DAY), (Unit::Week, 800 * DAY)];

pub(super) struct Timeline<'a> {
    view: &'a View<'a>,
    /// The selection's range, without the future or the time before the ledger began.
    during: Range<Millis>,
    pub unit: Unit,
}

impl<'a> Timeline<'a> {
    pub fn new(view: &'a View<'a>, ledger_start: Millis) -> Self {
        let Range { start, end } = view.selection.during;
        let start = if start == ALL_TIME.start { ledger_start } else { start };
        let during = start..end.min(view.zone.stretch(Unit::QuarterHour, now()).end);
        let fitting = UNITS.into_iter().find(|(_, longest)| during.end - during.start <= *longest);
        Self { view, during, unit: fitting.map_or(Unit::Month, |(unit, _)| unit) }
    }

    /// Builds the chart from `groups`, which are summed by [`Self::unit`]. If nothing has a price, it shows tokens
    /// instead of money.
    pub fn chart(&self, groups: &[Group], total: &Totals) -> Chart {
        let stretch = |at| self.view.zone.stretch(self.unit, at);
        let stretches = std::iter::successors(Some(stretch(self.during.start)), |last| Some(stretch(last.end)));
        let stretches: Vec<_> = stretches.take_while(|stretch| stretch.start < self.during.end).collect();
        let bars = stretches.iter().enumerate().map(|(index, stretch)| {
            let sums = groups.iter().find(|group| group.start == stretch.start).map(|group| group.totals);
            let totals = sums.unwrap_or_default();
            let cost = totals.money_text(Figure::Cost, total.digits());
            let trips = counted(totals.count(Figure::RoundTrips), "round-trip");
            Bar {
                values: if total.is_unpriced() { vec![totals.prompt() as f64] } else { Bar::spend_of(&totals) },
                title: format!("{}: {cost}, {trips}", self.label(stretch.start)),
                link: sums.and_then(|_| self.link(stretch)),
                label: self.axis_label(stretch.start, index, stretches.len()),
                marks: Vec::new(),
            }
        });
        Chart {
            title: "Spend over time".to_owned(),
            series: Bar::SPEND_SERIES.to_vec(),
            bars: bars.collect(),
            is_money: !total.is_unpriced(),
            ..Chart::default()
        }
    }

    /// The link to the chart's figures as CSV.
    pub fn csv_link(&self) -> String {
        let by = match self.unit {
            Unit::QuarterHour | Unit::Hour => Dimension::Hour,
            Unit::Day => Dimension::Day,
            Unit::Week => Dimension::Week,
            Unit::Month => Dimension::Month,
        };
        self.view.link_to_csv(by.name())
    }

    fn label(&self, at: Millis) -> String {
        match self.unit {
            Unit::QuarterHour | Unit::Hour => self.view.minute_text(at),
            Unit::Day | Unit::Week => self.view.time_text(at, ""),
            Unit::Month => self.view.zone.format(at, "%b %Y"),
        }
    }

    /// The label under bar number `index` of `bars`, if it gets one. Only round times of day are labelled, and midnight
    /// is labelled with its date.
    fn axis_label(&self, at: Millis, index: usize, bars: usize) -> Option<String> {
        const ROUND_HOURS: [Millis; 8] = [1, 2, 3, 4, 6, 12, 24, 48];
        let length = match self.unit {
            Unit::QuarterHour => QUARTER_HOUR,
            Unit::Hour => HOUR,
            Unit::Day | Unit::Week | Unit::Month => {
                return index.is_multiple_of(bars.div_ceil(MAX_LABELS - 2)).then(|| self.label(at));
            }
        };
        let least = bars.max(MAX_LABELS + 1) as Millis * length / MAX_LABELS as Millis;
        let step =
            [2 * QUARTER_HOUR].into_iter().chain(ROUND_HOURS.map(|hours| hours * HOUR)).find(|&it| it >= least)?;
        let on_the_clock = at + Millis::from(self.view.zone.offset_secs(at)) * SECOND;
        let text =
            || if on_the_clock % DAY == 0 { self.view.time_text(at, "") } else { self.view.zone.format(at, "%R") };
        (on_the_clock % step == 0 || bars == 1).then(text)
    }

    /// The link of a bar. A bar at either end links only to the part of its period that is selected. The narrowest view
    /// links to its conversations, except for a tool, whose costs are not kept by conversation.
    fn link(&self, stretch: &Range<Millis>) -> Option<String> {
        let selection = &self.view.selection;
        let part = stretch.start.max(selection.during.start)..stretch.end.min(selection.during.end);
        if part == selection.during {
            let has_conversations =
                selection.check(&[Dimension::Conversation]).is_ok() && self.view.own_client.is_none();
            has_conversations.then(|| format!("ui/conversations{}", self.view.link(&[("sort", "spend")])))
        } else if part == *stretch && matches!(self.unit, Unit::Day | Unit::Week | Unit::Month) {
            Some(self.view.link(&[("range", &self.view.zone.label(self.unit, stretch.start))]))
        } else {
            Some(self.view.link_to_time(&part))
        }
    }
}
