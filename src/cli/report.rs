//! `pleat report`

use std::ops::Range;
use std::sync::Arc;

use clap::Args;
use serde_json::{Map, Value, json};

use super::table::{columns, percent};
use crate::config::{Config, Places};
use crate::runtime::{DAY, HOUR, Millis, midnight, now};
use crate::spend::report::{self, ALL_TIME, Group};
use crate::spend::{Dimension, Figure, Ledger, Totals, grouped};
use crate::store::Store;

#[derive(Args)]
pub struct Arguments {
    /// What to sum by
    #[arg(long, default_value = "day", ignore_case = true, value_name = "WHAT")]
    by: Dimension,
    /// From this UTC date (2026-12-01), time (2026-12-01T09:00Z) or age (24h, 7d), to the hour
    #[arg(long, value_name = "WHEN", value_parser = |text: &str| moment(text, 0))]
    since: Option<Millis>,
    /// Up to the end of this date, or to this time or age
    #[arg(long, value_name = "WHEN", value_parser = |text: &str| moment(text, DAY))]
    until: Option<Millis>,
    /// Print JSON
    #[arg(long, conflicts_with = "csv")]
    json: bool,
    /// Print CSV
    #[arg(long)]
    csv: bool,
    /// Show what today's prices would make of past round-trips, of all models or of this one
    #[arg(long, value_name = "MODEL", num_args = 0..=1, conflicts_with_all = ["json", "csv", "by"])]
    reprice: Option<Option<String>>,
    /// Write what --reprice shows to the ledger and the budgets
    #[arg(long, requires = "reprice")]
    apply: bool,
    #[command(flatten)]
    places: Places,
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    super::start_warning();
    let config = Config::for_reading(arguments.places.clone())?;
    let during = arguments.since.unwrap_or(ALL_TIME.start)..arguments.until.unwrap_or(ALL_TIME.end);
    anyhow::ensure!(!during.is_empty(), "--since must come before --until");
    let store = Arc::new(config.store()?);
    // A mistyped folder must not pass for one in which nothing was spent.
    anyhow::ensure!(
        store.is_shared() || config.data_dir.is_dir(),
        "there is no ledger in {}; run `pleat serve` first, or pass its --data-dir",
        config.data_dir.display()
    );
    super::print(&super::block_on(async {
        Ledger::new(store.clone(), &config).flush_all().await?;
        match &arguments.reprice {
            Some(model) => super::reprice::run(&config, &store, during, model.as_deref(), !arguments.apply).await,
            None => sums(&arguments, &store, &during).await,
        }
    })?)
}

async fn sums(arguments: &Arguments, store: &Store, during: &Range<Millis>) -> anyhow::Result<String> {
    let mut connection = store.connect().await?;
    let total = report::total(&mut connection, during).await?;
    let groups = report::groups(&mut connection, arguments.by, during).await?;
    let by: &str = arguments.by.into();
    if arguments.json {
        let row = |group: &Group| {
            Map::from_iter([("name".to_owned(), json!(group.name))].into_iter().chain(fields(&group.totals)))
        };
        let rows: Vec<_> = groups.iter().map(row).collect();
        Ok(format!("{:#}\n", json!({"total": fields(&total), "by": by, "rows": rows})))
    } else if arguments.csv {
        csv(by, &groups)
    } else {
        Ok(table(arguments.by, &groups, &total))
    }
}

fn moment(text: &str, into_day: Millis) -> Result<Millis, String> {
    let text = text.trim();
    let age = [('h', HOUR), ('d', DAY), ('w', 7 * DAY)]
        .into_iter()
        .find_map(|(unit, length)| Some(now() - Millis::from(text.strip_suffix(unit)?.parse::<u16>().ok()?) * length));
    let time = || [text.to_owned(), format!("{text}Z")].iter().find_map(|text| text.parse::<jiff::Timestamp>().ok());
    let date = || text.parse().ok().map(|date| midnight(date) + into_day);
    let fix = "use a date (2026-12-01), a time (2026-12-01T09:00Z) or an age (24h, 7d, 2w)";
    age.or_else(|| Some(time()?.as_millisecond())).or_else(date).ok_or_else(|| fix.to_owned())
}

fn fields(totals: &Totals) -> Map<String, Value> {
    let field = |(figure, sum): (Figure, i64)| match figure {
        _ if figure.is_money() => (format!("{}_usd", figure.name()), json!(totals.money(figure).usd())),
        Figure::Input | Figure::CacheRead | Figure::CacheWrite | Figure::Output | Figure::Received => {
            (format!("{}_tokens", figure.name()), json!(sum))
        }
        _ => (figure.name().to_owned(), json!(sum)),
    };
    totals.iter().map(field).collect()
}

fn csv(by: &str, groups: &[Group]) -> anyhow::Result<String> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record([by].into_iter().chain(fields(&Totals::default()).keys().map(String::as_str)))?;
    for Group { name, totals } in groups {
        // A spreadsheet would run a name that starts like a formula.
        let guard = if name.trim_start_matches(' ').starts_with(['=', '+', '-', '@', '\t', '\r']) { "'" } else { "" };
        let cell = |(figure, sum): (Figure, i64)| {
            if figure.is_money() { format!("{:.9}", totals.money(figure).usd()) } else { sum.to_string() }
        };
        writer.write_record([format!("{guard}{name}")].into_iter().chain(totals.iter().map(cell)))?;
    }
    Ok(String::from_utf8(writer.into_inner()?)?)
}

fn table(by: Dimension, groups: &[Group], total: &Totals) -> String {
    type Column = (&'static str, fn(&Totals) -> String);
    let trips: fn(&Totals) -> String = |it| grouped(it.count(Figure::RoundTrips));
    let mut shown: Vec<Column> = match by {
        Dimension::Tool => vec![
            ("offered", trips),
            ("called", |it| grouped(it.count(Figure::Calls))),
            ("tokens", |it| grouped(it.prompt())),
            ("cost", Totals::cost_text),
        ],
        Dimension::Miss => vec![("round-trips", trips), ("extra cost", |it| it.money_text(Figure::MissCost))],
        _ => vec![
            ("round-trips", trips),
            ("tokens in", |it| grouped(it.prompt())),
            ("cached", |it| percent(it.cache_share())),
            ("tokens out", |it| grouped(it.count(Figure::Output))),
            ("cuts", |it| grouped(it.count(Figure::Cuts))),
            ("cost", Totals::cost_text),
            ("saved (est.)", |it| it.money_text(Figure::Saved)),
        ],
    };
    let is_of_round_trips = !matches!(by, Dimension::Tool | Dimension::Miss);
    let could_save = is_of_round_trips && groups.iter().any(|group| group.totals[Figure::CouldSave] != 0);
    if could_save {
        shown.push(("could save (est.)", |it| it.money_text(Figure::CouldSave)));
    }
    let row = |name: &str, totals: &Totals| {
        let name = if name.is_empty() { "(none)" } else { name };
        [name.to_owned()].into_iter().chain(shown.iter().map(|(_, cell)| cell(totals))).collect()
    };
    let mut rows: Vec<Vec<String>> =
        vec![[by.into()].into_iter().chain(shown.iter().map(|(title, _)| *title)).map(str::to_owned).collect()];
    rows.extend(groups.iter().map(|group| row(&group.name, &group.totals)));
    rows.extend(is_of_round_trips.then(|| row("total", total)));
    let beyond = format!(
        "Beyond the window without pleat, at a cost of {} that counts toward no saving",
        total.money(Figure::BeyondWindowCost)
    );
    let notes = [
        (
            Figure::Unpriced,
            "Unpriced, and missing from the cost (for a model, set a price under [models] and see --reprice)",
        ),
        (Figure::Estimated, "Estimated (~), as the provider reported no usage or the price is a related model's"),
        (Figure::BeyondWindow, &beyond),
    ];
    let notes = notes.into_iter().filter(|(figure, _)| total[*figure] > 0);
    let notes = notes.map(|(figure, note)| format!("{note}: {} of the round-trips.\n", grouped(total.count(figure))));
    let legend = "Could save: what --trigger cost would take off, without what the agent would then read again.\n";
    columns(&rows, |column| column > 0) + &notes.collect::<String>() + if could_save { legend } else { "" }
}
