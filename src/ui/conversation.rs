//! `/ui/conversation?id=A`, and with `&id=B` two side by side on one scale.

use minijinja::{Value, context};

use super::chart::{Bar, Chart};
use super::{Sources, history, render, totals};
use crate::engine::MissReason;
use crate::spend::{Purpose, RoundTrip, Totals, report};
use crate::tokens::Sections;

const MOST_TRIPS: usize = 1000;

struct Shown<'a> {
    id: &'a str,
    total: Totals,
    trips: Vec<RoundTrip>,
    /// The number of the first one shown.
    first: usize,
}

impl Shown<'_> {
    fn last_call(&self) -> Option<&RoundTrip> {
        self.trips.iter().rfind(|trip| trip.purpose == Purpose::Call)
    }
}

/// The page updates its figures by itself, and asks for those without the history.
pub(super) async fn page(sources: &Sources<'_>, ids: &[String], with_history: bool) -> anyhow::Result<String> {
    let mut connection = sources.store.connect().await?;
    let mut shown = Vec::new();
    for id in ids.iter().take(2) {
        let total = report::conversation_total(&mut connection, id).await?;
        let trips = report::conversation(&mut connection, id, MOST_TRIPS).await?;
        let first = (total.count(crate::spend::Figure::RoundTrips) as usize).saturating_sub(trips.len()) + 1;
        shown.push(Shown { id, total, trips, first });
    }
    drop(connection);
    let history = match shown.first().and_then(Shown::last_call).filter(|_| with_history && shown.len() == 1) {
        Some(last) => Some(history::of(sources, last).await),
        None => None,
    };
    let mut charts: Vec<[Chart; 2]> = shown.iter().map(|it| [prompt_chart(it), cost_chart(it)]).collect();
    for kind in 0..2 {
        let scale = charts
            .iter()
            .fold((0.0, 0), |(height, bars), pair| (pair[kind].tallest().max(height), pair[kind].bars.len().max(bars)));
        charts.iter_mut().for_each(|pair| pair[kind].scale = scale);
    }
    let conversations = shown.iter().zip(&charts).map(|(it, [prompts, costs])| {
        let mut sections = Sections::default();
        it.trips.iter().for_each(|trip| sections += trip.sections);
        let last = it.last_call();
        let rows: Vec<(&str, u64)> = sections.iter().map(|(section, tokens)| (section.name(), tokens)).collect();
        let charts = context! { prompts => prompts.render()?, costs => costs.render()? };
        Ok(context! { id => it.id, last, trips => it.trips, first => it.first, sections => rows, sent => sections.total(), total => totals(&it.total), ..charts })
    });
    render(
        "conversations.html",
        context! { history, conversations => conversations.collect::<anyhow::Result<Vec<Value>>>()? },
    )
}

fn title(number: usize, trip: &RoundTrip) -> String {
    let line = trip.to_string();
    format!("#{number}: {}", line.split_once(": ").map_or(&*line, |(_, figures)| figures))
}

fn prompt_chart(shown: &Shown<'_>) -> Chart {
    let bars = shown.trips.iter().zip(shown.first..).map(|(trip, number)| {
        let miss = trip.miss.filter(|miss| miss.reason != MissReason::Cut).map(|_| "miss");
        Bar {
            title: title(number, trip),
            mark: trip.cut.as_ref().map(|_| "cut").or(miss),
            ..Bar::of_sections(&trip.sections)
        }
    });
    let window = shown.last_call().and_then(|trip| trip.window);
    Chart::by_section("The prompt of each round-trip, by section", bars.collect(), shown.first, window)
}

fn cost_chart(shown: &Shown<'_>) -> Chart {
    let bars = shown.trips.iter().zip(shown.first..).map(|(trip, number)| {
        let cost = trip.cost.unwrap_or_default().usd();
        let missed = trip.miss.map_or(0.0, |miss| miss.cost.usd()).min(cost);
        Bar { values: vec![cost - missed, missed], title: title(number, trip), mark: None }
    });
    let frame = Chart::by_section("The cost of each round-trip", bars.collect(), shown.first, None);
    Chart { series: vec!["spend", "missed"], is_money: true, ..frame }
}
