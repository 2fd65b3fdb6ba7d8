//! The page of `pleat compare --html`, which plots cost against loss for all settings and shows one conversation at a
//! time.

mod conversation;

use std::sync::Arc;

use minijinja::{Value, context};

pub use conversation::LabConversation;

use super::chart::{percents, trimmed};
use super::scatter::{COLOURS, Dot, Scatter};
use crate::lab::live::LiveFigures;
use crate::lab::{Setting, Total};
use crate::paired::Difference;
use pleat_wire::prices::Money;

const SCRIPT: &str = include_str!("../assets/lab.js");

pub struct LabReport<'a> {
    pub settings: &'a [Setting],
    pub totals: &'a [Total],
    pub live: Option<&'a [LiveFigures]>,
    pub notes: Vec<String>,
    pub conversations: Vec<&'a LabConversation>,
}

impl LabReport<'_> {
    pub fn render(self) -> anyhow::Result<String> {
        // The settings of one strategy have one colour.
        let mut strategies: Vec<_> = self.settings.iter().map(|it| &it.strategy.strategy).collect();
        strategies.dedup_by(|one, other| Arc::ptr_eq(one, other));
        let colour = |setting: &Setting| {
            strategies.iter().position(|it| Arc::ptr_eq(it, &setting.strategy.strategy)).unwrap_or(0) % COLOURS
        };
        let all = || self.settings.iter().zip(self.totals).enumerate();
        let dot = |(index, (setting, total)): (usize, (&Setting, &Total))| {
            let faults = total.figures.faults();
            let intervals = total.spread.cost.shown_interval().zip(total.spread.starved.shown_interval());
            total.figures.shows_loss().then(|| Dot {
                number: index + 1,
                title: faults.as_ref().map_or(setting.name(), |faults| format!("{}: {faults}", setting.name())),
                colour: colour(setting),
                is_faulty: faults.is_some(),
                is_on_frontier: total.is_on_frontier(self.totals),
                position: [total.figures.cost, total.figures.starved],
                intervals: intervals.filter(|_| faults.is_none()).map(Into::into),
            })
        };
        let chart = Scatter {
            title: "Starved steps against cost",
            dots: all().filter_map(dot).collect(),
            tick_texts: [|ratios| ratios.iter().copied().map(trimmed).collect(), percents],
        };
        let row = |(index, (setting, total)): (usize, (&Setting, &Total))| {
            let shown = |difference: Option<Difference>, scale: f64, digits: usize| {
                difference
                    .map(|it| context! { text => it.text(scale, digits), interval => it.interval_text(scale, digits) })
            };
            context! {
                name => setting.name(),
                bill => Money::from_usd(total.figures.usd).to_string(),
                figures => total.figures,
                spread => total.spread,
                cost_difference => shown(total.paired.map(|it| it.cost), 1.0, 3),
                starved_difference => shown(total.paired.and_then(|it| it.shown_starved()), 100.0, 1),
                live => self.live.map(|all| &all[index]),
                faults => total.figures.faults(),
                shows_loss => total.figures.shows_loss(),
                is_on_frontier => total.is_on_frontier(self.totals),
                colour => colour(setting),
            }
        };
        // The page opens on a cut, if any setting has made one.
        let first = self.conversations.iter().position(|it| it.cuts.iter().all(|&cuts| cuts > 0));
        let first =
            first.or(self.conversations.iter().position(|it| it.cuts.iter().any(|&cuts| cuts > 0))).unwrap_or(0);
        let values = context! {
            chart => chart.render()?,
            rows => all().map(row).collect::<Vec<_>>(),
            notes => self.notes,
            first,
            first_setting => self.conversations.get(first).and_then(|it| it.cuts.iter().position(|&cuts| cuts > 0)),
            conversations => self.conversations,
            script => Value::from_safe_string(SCRIPT.to_owned()),
        };
        super::render("lab.html", values)
    }
}
