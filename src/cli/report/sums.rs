//! Formats a report's totals as a table, JSON or CSV.

use pleat_wire::numbers::{counted, for_count, grouped};
use serde_json::json;

use super::{ReportArguments, explain_empty_result};
use crate::calendar::{ALL_TIME, Zone};
use crate::cli::table::{columns, percent};
use crate::spend::report::{Group, Report, ReportQuery};
use crate::spend::{AT_API_PRICES, Dimension, Figure, Selection, Totals, export};
use crate::store::Connection;

pub async fn text(
    connection: &mut Connection<'_>,
    selection: &Selection,
    zone: &Zone,
    arguments: &ReportArguments,
) -> anyhow::Result<String> {
    let by = &arguments.by[..];
    let mut report = ReportQuery::new(selection, zone, by).ask(connection).await?;
    // Rows for tools and for cache misses do not add up to the bill, so the total needs its own query.
    let total = match by.contains(&Dimension::Tool) || by.contains(&Dimension::Miss) {
        true => ReportQuery::new(selection, zone, &[]).ask(connection).await?.total(),
        false => report.total(),
    };
    report.keep_only_events(by);
    let Report { groups, mut notes, .. } = report;
    notes.extend(explain_empty_result(selection).filter(|_| total[Figure::RoundTrips] + total[Figure::Denied] == 0));
    let names: Vec<&str> = by.iter().map(|dimension| dimension.name()).collect();
    if arguments.json {
        let edge = |at, open| (at != open).then(|| zone.rfc_3339(at));
        let document = json!({
            "total": export::json_figures(&total),
            "by": names.join(","),
            "rows": groups.iter().map(|group| export::json_row(by, group)).collect::<Vec<_>>(),
            "since": edge(selection.during.start, ALL_TIME.start),
            "until": edge(selection.during.end, ALL_TIME.end),
            "time_zone": zone.name(),
            "notes": notes,
        });
        Ok(format!("{document:#}\n"))
    } else if arguments.csv {
        notes.iter().for_each(|note| eprintln!("note: {note}"));
        export::sums_csv(by, &groups)
    } else {
        let depends_on_zone = selection.during != ALL_TIME || by.iter().any(|dimension| dimension.unit().is_some());
        notes.extend(depends_on_zone.then(|| format!("Time zone: {}.", zone.name())));
        let is_of_tools = by.contains(&Dimension::Tool) || selection.filters.contains_key(&Dimension::Tool);
        Ok(table(by, is_of_tools, &groups, &total) + &notes.iter().map(|note| format!("{note}\n")).collect::<String>())
    }
}

fn table(by: &[Dimension], is_of_tools: bool, groups: &[Group], total: &Totals) -> String {
    type Column = fn(&Totals, usize) -> String;
    let trips: Column = |it, _| grouped(it.count(Figure::RoundTrips));
    let cost: Column = |it, digits| it.money_text(Figure::Cost, digits);
    let denied: Column = |it, _| grouped(it.count(Figure::Denied));
    let [is_of_misses, is_of_denials] = [Dimension::Miss, Dimension::Denial].map(|it| by.contains(&it));
    let mut shown: Vec<(&str, Column)> = if is_of_tools {
        vec![
            ("offered", trips),
            ("called", |it, _| grouped(it.count(Figure::Calls))),
            ("tokens", |it, _| grouped(it.prompt())),
            ("cost", cost),
        ]
    } else if is_of_denials {
        vec![("denied", denied)]
    } else if is_of_misses {
        vec![("round-trips", trips), ("extra cost", |it, digits| it.money_text(Figure::MissCost, digits))]
    } else {
        vec![
            ("round-trips", trips),
            ("tokens in", |it, _| grouped(it.prompt())),
            ("cached", |it, _| percent(it.cache_share())),
            ("tokens out", |it, _| grouped(it.count(Figure::Output))),
            ("cuts", |it, _| grouped(it.count(Figure::Cuts))),
            ("cost", cost),
            ("saved (est.)", |it, digits| it.money_text(Figure::Saved, digits)),
        ]
    };
    let is_of_round_trips = !is_of_tools && !is_of_misses && !is_of_denials;
    if is_of_round_trips && total.has_plan_cost() && total[Figure::PlanCost] != total[Figure::Cost] {
        shown.push(("under a plan", |it, digits| it.money_text(Figure::PlanCost, digits)));
    }
    // A denied request has no model or the like. A column that could not add up is left to the footnote.
    let denied_in_rows: i64 = groups.iter().map(|group| group.totals[Figure::Denied]).sum();
    if is_of_round_trips && total[Figure::Denied] > 0 && denied_in_rows == total[Figure::Denied] {
        shown.push(("denied", denied));
    }
    if is_of_round_trips && total[Figure::InheritedCuts] > 0 {
        shown.push(("inherited cuts", |it, _| grouped(it.count(Figure::InheritedCuts))));
    }
    if is_of_round_trips && total[Figure::Fallbacks] > 0 {
        shown.push(("fallbacks", |it, _| grouped(it.count(Figure::Fallbacks))));
    }
    let could_save = is_of_round_trips && groups.iter().any(|group| group.totals.advice_on_trigger().is_some());
    if could_save {
        shown.push(("could save (est.)", |it, digits| match it.has_plan_cost() {
            true => format!("{}%", it.percent_of_cost(it.money(Figure::CouldSave))),
            false => it.money_text(Figure::CouldSave, digits),
        }));
    }
    if groups.is_empty() && !is_of_round_trips {
        let kinds = [(is_of_tools, "tools"), (is_of_denials, "denied requests")];
        let kind = kinds.into_iter().find_map(|(applies, kind)| applies.then_some(kind)).unwrap_or("cache misses");
        return format!("There were no {kind} in this range.\n");
    }
    let row = |mut names: Vec<String>, totals: &Totals| {
        names.resize(by.len(), String::new());
        names.into_iter().chain(shown.iter().map(|(_, cell)| cell(totals, total.digits()))).collect()
    };
    let titles = by.iter().map(|dimension| dimension.name()).chain(shown.iter().map(|(title, _)| *title));
    let mut rows: Vec<Vec<String>> = vec![titles.map(str::to_owned).collect()];
    let shown_name = |name: &String| Selection::shown(name).to_owned();
    rows.extend(groups.iter().map(|group| row(group.names.iter().map(shown_name).collect(), &group.totals)));
    rows.extend(is_of_round_trips.then(|| row(vec!["total".to_owned()], total)));
    let legend = "\"Could save\" is what --trigger cost would save, allowing for text that the agent would have to read again.\n";
    let split = if is_of_round_trips { split_text(total) } else { String::new() };
    columns(&rows, |column| column >= by.len())
        + &split
        + &footnotes(total, is_of_round_trips, is_of_denials)
        + if could_save { legend } else { "" }
}

fn split_text(total: &Totals) -> String {
    let shares = total.split().into_iter().map(|(_, words, amount)| (words, total.percent_of_cost(amount)));
    let parts: Vec<String> =
        shares.filter(|&(_, share)| share > 0).map(|(words, share)| format!("{words} {share}%")).collect();
    if parts.is_empty() { String::new() } else { format!("The cost by cause: {}.\n", parts.join(", ")) }
}

fn footnotes(total: &Totals, shows_savings: bool, is_of_denials: bool) -> String {
    let note = |figure: Figure, noun: &str, sentence: &dyn Fn(String, u64) -> String| match total.count(figure) {
        0 => String::new(),
        // A table of denials shows no cost, and so needs no notes on it.
        _ if is_of_denials && figure != Figure::Denied => String::new(),
        count => sentence(counted(count, noun), count) + "\n",
    };
    let beyond_cost = total.money(Figure::BeyondWindowCost).text(total.digits());
    let beyond_window = note(Figure::BeyondWindow, "request", &|requests, count| {
        let them = for_count(count, "it", "them");
        format!("{requests} ({beyond_cost}) fitted only because pleat shortened {them}. \"Saved\" leaves {them} out.")
    });
    [
        note(Figure::Unpriced, "unpriced round-trip", &|trips, _| {
            format!("The cost leaves out {trips}. To price a model, add it under [models] and run this with --reprice.")
        }),
        note(Figure::PlanRoundTrips, "round-trip", &|trips, count| {
            let (cost, their) = (total.money_text(Figure::PlanCost, total.digits()), for_count(count, "Its", "Their"));
            format!("A plan covers {trips}. {their} cost of {cost} is {AT_API_PRICES}, and nobody charges it.")
        }),
        note(Figure::Estimated, "round-trip", &|trips, _| {
            format!("The cost of {trips} is an estimate (~): the usage or a part of the price was not known.")
        }),
        if shows_savings { beyond_window } else { String::new() },
        note(Figure::Denied, "request", &|requests, _| {
            let pointer =
                if is_of_denials { "" } else { "; `pleat report --by client,denial` shows who was denied and why" };
            format!("pleat denied {requests}{pointer}.")
        }),
        note(Figure::Fallbacks, "cut", &|cuts, _| {
            format!("The strategy failed and fell back to `truncate` in {cuts}.")
        }),
    ]
    .concat()
}
