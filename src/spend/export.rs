//! Sums, round-trips and budgets as CSV and JSON, for `pleat report` and the pages alike.

use pleat_wire::prices::Money;
use serde::ser::{Serialize, Serializer};
use serde_json::{Map, Value, json};

use super::report::Group;
use super::{BudgetStatus, Dimension, Figure, RoundTrip, Totals};
use crate::calendar::Zone;

enum ExportValue<'a> {
    Text(&'a str),
    Count(u64),
    Dollars(Money),
    Flag(bool),
    Missing,
}

pub fn json_row(dimensions: &[Dimension], group: &Group) -> Map<String, Value> {
    let mut row = Map::from_iter([("name".to_owned(), json!(group.names.join(" / ")))]);
    row.extend(dimensions.iter().zip(&group.names).map(|(dimension, name)| (dimension.name().to_owned(), json!(name))));
    row.extend(json_figures(&group.totals));
    row
}

pub fn json_figures(totals: &Totals) -> Map<String, Value> {
    let field = |(figure, sum): (Figure, i64)| match figure {
        _ if figure.is_money() => (format!("{}_usd", figure.name()), json!(totals.money(figure).usd())),
        Figure::Input | Figure::CacheRead | Figure::CacheWrite | Figure::Output | Figure::Received => {
            (format!("{}_tokens", figure.name()), json!(sum))
        }
        _ => (figure.name().to_owned(), json!(sum)),
    };
    totals.iter().map(field).collect()
}

pub fn sums_csv(dimensions: &[Dimension], groups: &[Group]) -> anyhow::Result<String> {
    let titles = dimensions
        .iter()
        .map(|it| it.name().to_owned())
        .chain(json_figures(&Totals::default()).into_iter().map(|it| it.0));
    let rows = groups.iter().map(|Group { names, totals, .. }| {
        let cell = |(figure, sum): (Figure, i64)| {
            if figure.is_money() { format!("{:.9}", totals.money(figure).usd()) } else { sum.to_string() }
        };
        names.iter().map(|name| escape_formula(name)).chain(totals.iter().map(cell)).collect()
    });
    csv([titles.collect::<Vec<_>>()].into_iter().chain(rows))
}

pub fn budgets_csv(budgets: &[BudgetStatus], zone: &Zone) -> anyhow::Result<String> {
    let titles = ["client", "team", "period", "limit_usd", "spent_usd", "left_usd", "resets_at"].map(str::to_owned);
    let rows = budgets.iter().map(|budget| {
        let account = &budget.account;
        let [client, team] =
            [&account.client, &account.team].map(|name| escape_formula(name.as_deref().unwrap_or_default()));
        let [limit, spent, left] =
            [account.limit, budget.spent, budget.left()].map(|it| ExportValue::Dollars(it).cell());
        let resets = account.resets.map(|at| zone.rfc_3339(at)).unwrap_or_default();
        [client, team, budget.period().to_owned(), limit, spent, left, resets]
    });
    csv([titles].into_iter().chain(rows))
}

/// The header line for [`trips_csv`].
pub fn trips_header() -> anyhow::Result<String> {
    csv([columns(&RoundTrip::default(), "").map(|(name, _)| name)].into_iter())
}

pub fn trips_csv(trips: &[RoundTrip], zone: &Zone) -> anyhow::Result<String> {
    csv(trips.iter().map(|trip| columns(trip, &zone.rfc_3339(trip.at)).map(|(_, field)| field.cell())))
}

pub fn trips_json_lines(trips: &[RoundTrip], zone: &Zone) -> anyhow::Result<String> {
    let mut text = Vec::new();
    for trip in trips {
        serde_json::Serializer::new(&mut text).collect_map(columns(trip, &zone.rfc_3339(trip.at)))?;
        text.push(b'\n');
    }
    Ok(String::from_utf8(text)?)
}

/// Escapes a name that starts like a formula, which a spreadsheet would otherwise run.
fn escape_formula(name: &str) -> String {
    let guard = if name.trim_start_matches(' ').starts_with(['=', '+', '-', '@', '\t', '\r']) { "'" } else { "" };
    format!("{guard}{name}")
}

fn csv(rows: impl Iterator<Item = impl IntoIterator<Item = impl AsRef<[u8]>>>) -> anyhow::Result<String> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    for row in rows {
        writer.write_record(row)?;
    }
    Ok(String::from_utf8(writer.into_inner()?)?)
}

type Columns<'a> = [(&'static str, ExportValue<'a>); 37];

fn columns<'a>(trip: &'a RoundTrip, time: &'a str) -> Columns<'a> {
    let text = |text: &'a str| if text.is_empty() { ExportValue::Missing } else { ExportValue::Text(text) };
    let named = |dimension: Dimension| (dimension.name(), text(dimension.name_in(trip)));
    let count = |count: Option<u64>| count.map_or(ExportValue::Missing, ExportValue::Count);
    let if_priced = |amount: Money| trip.cost.map_or(ExportValue::Missing, |_| ExportValue::Dollars(amount));
    [
        ("time", text(time)),
        ("id", text(&trip.id)),
        named(Dimension::Client),
        named(Dimension::Project),
        named(Dimension::Tag),
        named(Dimension::Harness),
        named(Dimension::Session),
        named(Dimension::Conversation),
        named(Dimension::Upstream),
        ("api", text(&trip.api)),
        named(Dimension::Model),
        ("reply_model", text(&trip.reply_model)),
        ("request_id", text(trip.request_id.as_deref().unwrap_or_default())),
        ("response_id", text(trip.response_id.as_deref().unwrap_or_default())),
        ("purpose", text(trip.purpose.into())),
        ("status", ExportValue::Count(trip.status.into())),
        ("outcome", text(trip.outcome.into())),
        ("input_tokens", ExportValue::Count(trip.usage.input)),
        ("cache_read_tokens", ExportValue::Count(trip.usage.cache_read)),
        ("cache_write_tokens", ExportValue::Count(trip.usage.cache_write)),
        ("output_tokens", ExportValue::Count(trip.usage.output)),
        ("received_tokens", ExportValue::Count(trip.received)),
        ("cost_usd", trip.cost.map_or(ExportValue::Missing, ExportValue::Dollars)),
        ("estimated", ExportValue::Flag(trip.cost_is_estimated())),
        ("saved_usd", if_priced(trip.saved)),
        named(Dimension::Miss),
        ("miss_cost_usd", if_priced(trip.miss.map(|miss| miss.cost).unwrap_or_default())),
        named(Dimension::Strategy),
        ("cut", text(trip.cut.map_or("", |cut| cut.reason.into()))),
        ("cut_from_tokens", count(trip.cut.map(|cut| cut.before))),
        ("cut_to_tokens", count(trip.cut.map(|cut| cut.after))),
        ("latency_ms", ExportValue::Count(trip.latency_ms)),
        ("first_token_ms", count(trip.first_token_ms)),
        named(Dimension::Kind),
        ("inherited_cut", text(trip.inherited_cut.as_deref().unwrap_or_default())),
        named(Dimension::Billing),
        named(Dimension::Team),
    ]
}

impl ExportValue<'_> {
    fn cell(&self) -> String {
        match self {
            Self::Text(text) => escape_formula(text),
            Self::Count(count) => count.to_string(),
            Self::Dollars(amount) => format!("{:.9}", amount.usd()),
            Self::Flag(flag) => flag.to_string(),
            Self::Missing => String::new(),
        }
    }
}

impl Serialize for ExportValue<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match *self {
            Self::Text(text) => out.serialize_str(text),
            Self::Count(count) => out.serialize_u64(count),
            Self::Dollars(amount) => out.serialize_f64(amount.usd()),
            Self::Flag(flag) => out.serialize_bool(flag),
            Self::Missing => out.serialize_none(),
        }
    }
}
