//! A stacked bar chart. The bars are SVG that stretches to any width, and the labels are HTML so that they stay
//! readable.

use std::fmt::Write;

use minijinja::{Value, context};
use pleat_wire::numbers::grouped;
use serde::Serialize;
use strum::VariantArray;

use crate::spend::{Figure, Totals};
use pleat_wire::tokens::{Section, Sections};

const HEIGHT: f64 = 1000.0;
/// The chart has room for at least this many bars, so that a few bars do not stretch across its whole width.
const MIN_SLOTS: usize = 12;
/// The highest labels under the axis. A narrow screen shows every other one.
pub(super) const MAX_LABELS: usize = 8;

#[derive(Default)]
pub(super) struct Chart {
    pub title: String,
    /// The CSS class of each series, bottom first.
    pub series: Vec<&'static str>,
    pub bars: Vec<Bar>,
    /// The height and label of a dashed line.
    pub limit: Option<(f64, &'static str)>,
    /// The minimum height and number of bars, for charts that share a scale.
    pub scale: (f64, usize),
    pub is_money: bool,
}

#[derive(Default)]
pub(super) struct Bar {
    pub values: Vec<f64>,
    /// The text shown on hover.
    pub title: String,
    pub link: Option<String>,
    /// The text under the bar. Only a few bars have one.
    pub label: Option<String>,
    /// The CSS class of each mark on the bar.
    pub marks: Vec<&'static str>,
}

#[derive(Serialize)]
struct Placed<'a> {
    percent: f64,
    text: &'a str,
}

impl Bar {
    pub const SPEND_SERIES: [&str; 2] = ["spend", "missed"];

    /// The values for [`Self::SPEND_SERIES`].
    pub fn spend_of(totals: &Totals) -> Vec<f64> {
        let cost = totals.money(Figure::Cost).usd();
        let missed = totals.money(Figure::MissCost).usd().min(cost);
        vec![cost - missed, missed]
    }

    pub fn of_sections(sections: &Sections) -> Self {
        Self { values: sections.iter().map(|(_, tokens)| tokens as f64).collect(), ..Self::default() }
    }
}

impl Chart {
    /// A chart of prompts by section, with one bar for each round-trip, numbered from `first`.
    pub fn by_section(title: &str, mut bars: Vec<Bar>, first: usize, window: Option<u64>) -> Self {
        let steps = (0..9).flat_map(|power| [1, 2, 5].map(|factor| factor * 10usize.pow(power)));
        let step = steps.into_iter().find(|step| step * MAX_LABELS >= bars.len().max(MIN_SLOTS)).unwrap_or(1);
        for (number, bar) in (first..).zip(&mut bars) {
            bar.label = (number % step == 0 || (number == 1 && step > 2)).then(|| format!("#{number}"));
        }
        Self {
            title: title.to_owned(),
            series: Section::VARIANTS.iter().map(|section| section.name()).collect(),
            bars,
            limit: window.map(|window| (window as f64, "window")),
            ..Self::default()
        }
    }

    pub fn share_scale(charts: &mut [Self]) {
        let height = charts.iter().map(Self::height).fold(0.0, f64::max);
        let bars = charts.iter().map(|chart| chart.bars.len()).max().unwrap_or(0);
        charts.iter_mut().for_each(|chart| chart.scale = (height, bars));
    }

    /// The value that the chart must reach: its tallest bar, or its limit.
    fn height(&self) -> f64 {
        let tallest = self.bars.iter().map(|bar| bar.values.iter().sum()).fold(0.0, f64::max);
        // A limit far above the bars is left out, because it would flatten them.
        let near_limit = self.limit.map(|(limit, _)| limit).filter(|limit| *limit <= 4.0 * tallest);
        near_limit.map_or(tallest, |limit| limit.max(tallest))
    }

    pub fn render(&self) -> anyhow::Result<Value> {
        let (top, ticks) = axis(self.height().max(self.scale.0));
        let limit = self.limit.filter(|(limit, _)| *limit <= top);
        let slots = self.bars.len().max(self.scale.1).max(MIN_SLOTS);
        let width = if slots > 150 { 10 } else { 8 };
        let mut paths = vec![String::new(); self.series.len()];
        for (index, bar) in self.bars.iter().enumerate() {
            let mut sum = 0.0;
            for (path, value) in paths.iter_mut().zip(&bar.values) {
                let [bottom, ceiling] = [sum, sum + value].map(|sum| (HEIGHT * (1.0 - sum / top)).round());
                if ceiling < bottom {
                    let _ = write!(path, "M{} {bottom}V{ceiling}h{width}V{bottom}z", index * 10 + (10 - width) / 2);
                }
                sum += value;
            }
        }
        let labels: Vec<String> =
            if self.is_money { dollars(&ticks) } else { ticks.iter().copied().map(tokens).collect() };
        let placed = || self.bars.iter().zip((0..).map(|index| (f64::from(index) + 0.5) * 100.0 / slots as f64));
        let marks = placed().flat_map(|(bar, percent)| {
            bar.marks.iter().map(move |name| context! { percent, name, link => bar.link, title => bar.title })
        });
        let under = placed().filter_map(|(bar, percent)| Some(Placed { percent, text: bar.label.as_deref()? }));
        let values = context! {
            title => self.title,
            width => slots * 10,
            paths => self.series.iter().zip(&paths).filter(|(_, path)| !path.is_empty()).collect::<Vec<_>>(),
            bars => self.bars.iter().map(|bar| (&bar.title, &bar.link)).collect::<Vec<_>>(),
            ticks => ticks.iter().zip(&labels).map(|(tick, text)| Placed { percent: tick / top * 100.0, text }).collect::<Vec<_>>(),
            limit => limit.map(|(limit, name)| context! { percent => limit / top * 100.0, text => format!("{name} {}", grouped(limit as u64)) }),
            marks => marks.collect::<Vec<_>>(),
            under => under.collect::<Vec<_>>(),
        };
        super::render("chart.html", values).map(Value::from_safe_string)
    }
}

/// A round maximum for an axis that must reach `highest`, and its ticks from zero.
pub(super) fn axis(highest: f64) -> (f64, Vec<f64>) {
    let rough = if highest > 0.0 { highest / 4.0 } else { 0.25 };
    let power = 10f64.powf(rough.log10().floor());
    let step = [1.0, 2.0, 2.5, 5.0]
        .into_iter()
        .map(|factor| factor * power)
        .find(|&step| step >= rough)
        .unwrap_or(10.0 * power);
    let steps = (highest / step).ceil().max(1.0) as u32;
    (step * f64::from(steps), (0..=steps).map(|index| step * f64::from(index)).collect())
}

pub(super) fn trimmed(number: f64) -> String {
    format!("{number:.6}").trim_end_matches('0').trim_end_matches('.').to_owned()
}

/// Formats the amounts with the same number of decimals, as many as the highest precise one needs.
pub(super) fn dollars(amounts: &[f64]) -> Vec<String> {
    let digits_of = |amount: &f64| trimmed(*amount).split_once('.').map_or(0, |(_, fraction)| fraction.len().max(2));
    let digits = amounts.iter().map(digits_of).max().unwrap_or(0);
    amounts.iter().map(|amount| format!("${amount:.digits$}")).collect()
}

pub(super) fn percents(shares: &[f64]) -> Vec<String> {
    shares.iter().map(|share| trimmed(share * 100.0) + "%").collect()
}

fn tokens(count: f64) -> String {
    let (unit, size) = [("M", 1e6), ("k", 1e3)].into_iter().find(|(_, size)| count >= *size).unwrap_or(("", 1.0));
    format!("{}{unit}", trimmed(count / size))
}
