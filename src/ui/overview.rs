//! `/`: what was spent, on whom, why it jumped, and what would lower it.

use std::ops::Range;

use minijinja::{Value, context};

use super::chart::{Bar, Chart};
use super::{Sources, render, totals};
use crate::runtime::{DAY, HOUR, Millis, now, timestamp};
use crate::spend::report::{self, ALL_TIME, Group};
use crate::spend::{Dimension, Figure, RoundTrip, Totals, grouped};
use crate::store::{self, Connection};

/// A name, how far back it reaches, and the time that one bar stands for.
const RANGES: [(&str, Millis, Millis); 4] =
    [("24h", DAY, HOUR), ("7d", 7 * DAY, 3 * HOUR), ("30d", 30 * DAY, DAY), ("1y", 364 * DAY, 7 * DAY)];
const ROWS: usize = 6;
const CONVERSATIONS: usize = 12;
/// The latest conversations are looked for among this many round-trips.
const LATEST_TRIPS: usize = 2000;

pub(super) async fn page(sources: &Sources<'_>, range: Option<&str>, origin: &str) -> anyhow::Result<String> {
    let (name, length, step) = RANGES.into_iter().find(|(name, ..)| Some(*name) == range).unwrap_or(RANGES[0]);
    let end = (now() / step + 1) * step;
    let during = end - length..end;
    let mut connection = sources.store.connect().await?;
    let is_empty = report::total(&mut connection, &ALL_TIME).await?[Figure::RoundTrips] == 0;
    let over_time = report::over_time(&mut connection, &during, step).await?;
    let tables = tables(&mut connection, &during).await?;
    let mut total = Totals::default();
    over_time.iter().for_each(|(_, totals)| total += *totals);
    let chart = spend_chart(&over_time, &during, step, total.is_unpriced()).render()?;
    let ranges = RANGES.map(|(name, ..)| name);
    render(
        "overview.html",
        context! { is_empty, origin, notes => sources.notes.said().into_iter().rev().take(ROWS).collect::<Vec<_>>(), range => name, ranges, chart, total => totals(&total), is_unpriced => total.is_unpriced(), ..tables },
    )
}

async fn tables(connection: &mut Connection<'_>, during: &Range<Millis>) -> store::Result<Value> {
    let mut spenders = Vec::new();
    for (title, by) in [("Model", Dimension::Model), ("Harness", Dimension::Harness), ("Client", Dimension::Client)] {
        spenders.push((title, top(report::groups(connection, by, during).await?)));
    }
    let misses = top(report::groups(connection, Dimension::Miss, during).await?);
    let mut tools = report::groups(connection, Dimension::Tool, during).await?;
    tools.retain(|tool| tool.totals[Figure::Calls] == 0);

    let mut latest: Vec<RoundTrip> = report::latest(connection, during, LATEST_TRIPS).await?;
    let mut seen = std::collections::HashSet::new();
    latest.retain(|trip| seen.len() < CONVERSATIONS && seen.insert(trip.conversation.clone()));
    let mut conversations = Vec::new();
    for trip in latest {
        let total = report::conversation_total(connection, &trip.conversation).await?;
        conversations.push(context! { last => trip, ..totals(&total) });
    }
    Ok(context! { spenders, misses, unused => top(tools), conversations })
}

fn top(groups: Vec<Group>) -> Vec<Value> {
    groups.into_iter().take(ROWS).map(|group| context! { name => group.name, ..totals(&group.totals) }).collect()
}

/// Where nothing has a price, it shows tokens.
fn spend_chart(over_time: &[(Millis, Totals)], during: &Range<Millis>, step: Millis, is_unpriced: bool) -> Chart {
    let label = |at: Millis| timestamp(at).strftime(if step < DAY { "%b %-d, %H:%M" } else { "%b %-d" }).to_string();
    let bars = during.clone().step_by(step as usize).map(|at| {
        let totals = over_time.iter().find(|(start, _)| *start == at).map(|(_, totals)| *totals).unwrap_or_default();
        let cost = totals.money(Figure::Cost).usd();
        let missed = totals.money(Figure::MissCost).usd();
        Bar {
            values: if is_unpriced {
                vec![totals.prompt() as f64]
            } else {
                vec![(cost - missed).max(0.0), missed.min(cost)]
            },
            title: format!(
                "{}: {}, {} round-trips",
                label(at),
                totals.cost_text(),
                grouped(totals.count(Figure::RoundTrips))
            ),
            mark: None,
        }
    });
    Chart {
        title: "Spend over time".to_owned(),
        series: vec!["spend", "missed"],
        bars: bars.collect(),
        is_money: !is_unpriced,
        ends: [label(during.start), "now (UTC)".to_owned()],
        ..Chart::default()
    }
}
