//! The page of one conversation, `/ui/conversation?id=A`. With `&id=B`, it shows two side by side on one scale.

use std::cmp::Reverse;
use std::collections::VecDeque;

use minijinja::{Value, context};
use pleat_wire::hints::RequestKind;

use super::chart::{Bar, Chart};
use super::view::{CSV_PARAMETER, View, query_of};
use super::{PageSources, history, render, section_rows, totals, trip};
use crate::config::Config;
use crate::spend::report::ReportQuery;
use crate::spend::trips::TripCursor;
use crate::spend::{Figure, Outcome, Purpose, RoundTrip, Selection, Totals};
use crate::store::{self, Connection};
use pleat_engine::MissReason;
use pleat_wire::tokens::Sections;

const TRIPS_PER_PAGE: usize = 1000;
const COSTLIEST: usize = 5;
/// How many of the latest failures and cache misses are listed.
const MAX_TROUBLES: usize = 20;

/// The data of one conversation for its page. Round-trips are numbered from 1, counting only those that retention has
/// kept.
#[derive(Default)]
struct Shown<'a> {
    id: &'a str,
    total: Totals,
    /// How many of its round-trips the ledger still has.
    kept: usize,
    sections: Sections,
    /// The round-trips on this page, with their numbers.
    trips: VecDeque<(usize, RoundTrip)>,
    /// The costliest round-trips within the time range and filters that the reader came from.
    costliest: Vec<(usize, RoundTrip)>,
    failed: VecDeque<(usize, RoundTrip)>,
    missed: VecDeque<(usize, RoundTrip)>,
    last_cut: Option<(usize, RoundTrip)>,
    last_call: Option<RoundTrip>,
    /// The conversation that this one inherited a cut from.
    inherited_cut: Option<String>,
}

pub(super) async fn page(sources: &PageSources<'_>, view: &View<'_>) -> anyhow::Result<String> {
    let last_number = view.number("to")?.unwrap_or(usize::MAX);
    let mut connection = sources.store.connect().await?;
    let mut shown = Vec::new();
    for id in view.all("id").take(2) {
        shown.push(Shown::read(&mut connection, view, id, last_number).await?);
    }
    drop(connection);
    // When the page refreshes its figures, it asks for them without the history.
    let history = match &shown[..] {
        [Shown { last_call: Some(last), .. }] if view.get("only").is_none() => {
            Some(history::of(sources, view, last).await)
        }
        _ => None,
    };
    let mut prompt_charts: Vec<Chart> = shown.iter().map(Shown::prompt_chart).collect();
    let mut cost_charts: Vec<Chart> = shown.iter().map(Shown::cost_chart).collect();
    Chart::share_scale(&mut prompt_charts);
    Chart::share_scale(&mut cost_charts);
    let digits = shown.iter().map(|it| it.total).sum::<Totals>().digits();
    let conversations = shown.iter().zip(prompt_charts.iter().zip(&cost_charts)).map(|(it, (prompts, costs))| {
        Ok(context! { prompts => prompts.render()?, costs => costs.render()?, ..it.values(view, sources.config, digits) })
    });
    let values = context! {
        history,
        conversations => conversations.collect::<anyhow::Result<Vec<Value>>>()?,
        passed_over => view.all("id").count() - shown.len(),
        is_narrowed => view.is_narrowed(),
        back => view.link(&[]),
        zone => view.zone.name(),
    };
    render("conversation.html", values)
}

impl<'a> Shown<'a> {
    /// Reads a conversation, with the page of round-trips that ends with `last_number`.
    async fn read(
        connection: &mut Connection<'_>,
        view: &View<'_>,
        id: &'a str,
        last_number: usize,
    ) -> store::Result<Self> {
        let selection = Selection::of_conversation(id);
        let total = ReportQuery::new(&selection, view.zone, &[]).ask(connection).await?.total();
        let mut shown = Self { id, total, ..Self::default() };
        let mut cursor = TripCursor::new(&selection);
        while let Some(trips) = cursor.next(connection).await? {
            let numbered: Vec<(usize, RoundTrip)> = (shown.kept + 1..).zip(trips).collect();
            shown.kept += numbered.len();
            numbered.iter().for_each(|(_, trip)| shown.sections += trip.sections);
            let calls = numbered.iter().map(|(_, trip)| trip).filter(|trip| trip.purpose == Purpose::Call);
            let is_side_job = |trip: &RoundTrip| trip.kind.is_some_and(RequestKind::is_side_job);
            shown.last_call = shown.last_call.iter().chain(calls).max_by_key(|trip| !is_side_job(trip)).cloned();
            shown.inherited_cut =
                shown.inherited_cut.or_else(|| numbered.iter().find_map(|(_, it)| it.inherited_cut.clone()));
            let made_cut = numbered.iter().rfind(|(_, trip)| trip.cut.is_some());
            shown.last_cut = made_cut.cloned().or(shown.last_cut);
            shown.failed.extend(numbered.iter().filter(|(_, trip)| has_failed(trip)).cloned());
            shown.missed.extend(numbered.iter().filter(|(_, trip)| has_missed(trip)).cloned());
            for latest in [&mut shown.failed, &mut shown.missed] {
                latest.drain(..latest.len().saturating_sub(MAX_TROUBLES));
            }
            let is_in_view = |(_, trip): &&(usize, RoundTrip)| !view.is_narrowed() || view.selection.takes(trip);
            shown.costliest.extend(numbered.iter().filter(is_in_view).cloned());
            shown.costliest.sort_by_key(|(_, trip)| Reverse((trip.cost, trip.usage.prompt())));
            shown.costliest.truncate(COSTLIEST);
            shown.trips.extend(numbered.into_iter().filter(|(number, _)| *number <= last_number));
            shown.trips.drain(..shown.trips.len().saturating_sub(TRIPS_PER_PAGE));
        }
        Ok(shown)
    }

    fn first_number(&self) -> usize {
        self.trips.front().map_or(1, |(number, _)| *number)
    }

    fn values(&self, view: &View<'_>, config: &Config, digits: usize) -> Value {
        let row = |(number, it): &(usize, RoundTrip)| context! { number, ..trip::shown(view, config, it) };
        let link_to = |last_number: usize| view.link(&[("id", self.id), ("to", &last_number.to_string())]);
        let first = self.first_number();
        let last = first + self.trips.len() - 1;
        context! {
            id => self.id,
            last_call => self.last_call.as_ref().map(|call| trip::shown(view, config, call)),
            inherited_cut => self.inherited_cut.as_ref().map(|id| context! { id, link => view.link(&[("id", id)]) }),
            total => totals(&self.total, digits),
            sections => section_rows(&self.sections),
            trips => self.trips.iter().map(row).collect::<Vec<_>>(),
            costliest => self.costliest.iter().map(row).collect::<Vec<_>>(),
            failed => self.failed.iter().map(row).collect::<Vec<_>>(),
            missed => self.missed.iter().map(row).collect::<Vec<_>>(),
            last_cut => self.last_cut.as_ref().map(row),
            link => view.link(&[("id", self.id)]),
            csv_link => query_of([("conversation", self.id), (CSV_PARAMETER, "trips")]),
            most_troubles => MAX_TROUBLES,
            first,
            last,
            kept => self.kept,
            gone => (self.total.count(Figure::RoundTrips) as usize).saturating_sub(self.kept),
            earlier => (first > 1).then(|| link_to(first - 1)),
            later => (last < self.kept).then(|| link_to(last + TRIPS_PER_PAGE)),
        }
    }

    fn bars(&self, values_and_mark: impl Fn(&RoundTrip) -> Bar) -> Vec<Bar> {
        let bar = |(number, it): &(usize, RoundTrip)| {
            let line = it.to_string();
            let title = format!("#{number}: {}", line.split_once(": ").map_or(&*line, |(_, figures)| figures));
            Bar { title, link: Some(trip::link(it)), ..values_and_mark(it) }
        };
        self.trips.iter().map(bar).collect()
    }

    fn prompt_chart(&self) -> Chart {
        let bars = self.bars(|trip| {
            let marks = [(trip.cut.is_some(), "cut"), (has_missed(trip), "miss"), (has_failed(trip), "failed")];
            let first = marks.into_iter().find_map(|(applies, mark)| applies.then_some(mark));
            Bar { marks: Vec::from_iter(first), ..Bar::of_sections(&trip.sections) }
        });
        let window = self.last_call.as_ref().and_then(|trip| trip.window);
        Chart::by_section("The prompt of each round-trip, by section", bars, self.first_number(), window)
    }

    fn cost_chart(&self) -> Chart {
        let bars = self.bars(|trip| Bar { values: Bar::spend_of(&Totals::of(trip)), ..Bar::default() });
        let frame = Chart::by_section("The cost of each round-trip", bars, self.first_number(), None);
        Chart { series: Bar::SPEND_SERIES.to_vec(), is_money: true, ..frame }
    }
}

fn has_failed(trip: &RoundTrip) -> bool {
    trip.outcome != Outcome::Completed
}

/// Whether the round-trip missed the cache for a reason other than a cut, which has its own mark.
fn has_missed(trip: &RoundTrip) -> bool {
    trip.miss.is_some_and(|miss| miss.reason != MissReason::Cut)
}
