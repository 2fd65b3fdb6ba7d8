//! The summary that is printed when a run ends: what it cost, what pleat saved, and what else could be saved.

use std::path::Path;

use super::table::plain;
use crate::config::Config;
use crate::notes::Notes;
use crate::spend::{AT_API_PRICES, Accounting, Figure, MissAdvice, Outcome, Tally, Totals};
use pleat_wire::numbers::grouped;
use pleat_wire::numbers::{counted, for_count};
use pleat_wire::prices::Money;
use pleat_wire::tokens::Section;

/// The summary shows only this many notes. The log has all of them.
const MAX_NOTES: usize = 3;
const MAX_NAMES: usize = 3;
/// A shorter run does not show which tools are needed.
const MIN_TRIPS_TO_JUDGE_TOOLS: u64 = 10;
const NO_ROUND_TRIPS: &str = "If the command did call a model, it bypassed pleat, because its own settings or code name the \
                              provider's address. Start `pleat serve`, and put pleat's address there instead.";

pub fn of(accounting: &Accounting, notes: &Notes, log: Option<&Path>) -> String {
    let tally = accounting.tally.borrow();
    let totals = &tally.totals;
    let config = &accounting.config();
    let see_log = log.map_or(".".to_owned(), |log| format!("; see {}", log.display()));
    let mut lines = vec![bill(totals)];
    if totals.prompt() > 0 {
        lines.push(tokens(&tally));
    } else if totals[Figure::RoundTrips] == 0 && tally.denied == 0 {
        lines.push(NO_ROUND_TRIPS.to_owned());
    }
    lines.extend(denials(&tally));
    lines.extend(failures(&tally).map(|failures| failures + &see_log));
    lines.extend(saving(totals));
    lines.extend(totals.advice_on_trigger().map(|advice| format!("--trigger cost {advice}")));
    lines.extend(avoidable(&tally, config));
    lines.extend(notes.said().iter().take(MAX_NOTES).map(|note| format!("Note: {note}.")));
    lines.extend(accounting.store().migration_notice().map(|notice| format!("Note: pleat {notice}.")));
    if accounting.store().faults() > 0 {
        lines.push(format!("The store failed during this run{see_log}"));
    }
    format!("\n{}\n", lines.join("\n"))
}

fn bill(totals: &Totals) -> String {
    let trips = counted(totals.count(Figure::RoundTrips), "round-trip");
    let mut parts = vec![trips, counted(totals.count(Figure::Cuts), "cut")];
    if totals[Figure::Pings] > 0 {
        parts.push(counted(totals.count(Figure::Pings), "ping"));
    }
    if totals[Figure::RoundTrips] > 0 {
        parts.push(if totals.is_unpriced() { "unpriced".to_owned() } else { format!("cost {}", totals.cost_text()) });
    }
    let plan_note = totals.plan_note(totals.digits()).map(|note| format!(" {note}")).unwrap_or_default();
    let unpriced = match totals.count(Figure::Unpriced) {
        unpriced if unpriced > 0 && !totals.is_unpriced() => format!(" and {unpriced} unpriced"),
        _ => String::new(),
    };
    format!("pleat: {}{plan_note}{unpriced}", parts.join(", "))
}

fn tokens(tally: &Tally) -> String {
    let Tally { totals, sections, .. } = tally;
    // Leave out these two sections, whose names mean nothing to a reader who has not seen `pleat count`.
    let is_plain = |section| !matches!(section, Section::Framing | Section::Newest);
    let percents = sections.iter().map(|(section, tokens)| (section, tokens * 100 / sections.total().max(1)));
    let mut largest: Vec<_> = percents.filter(|&(section, percent)| percent > 0 && is_plain(section)).collect();
    largest.sort_by_key(|(_, percent)| std::cmp::Reverse(*percent));
    let shares = largest.iter().take(MAX_NAMES).map(|(section, percent)| format!(", {percent}% {}", section.label()));
    let about = if totals[Figure::Estimated] > 0 { "~" } else { "" };
    format!(
        "{about}{} in ({:.0}% cached{}), {about}{} out",
        counted(totals.prompt(), "token"),
        totals.cache_share() * 100.0,
        shares.collect::<String>().replacen(',', ";", 1),
        grouped(totals.count(Figure::Output))
    )
}

fn denials(tally: &Tally) -> Option<String> {
    let reason = plain(tally.latest_denial.as_ref()?);
    Some(format!("pleat denied {}: {reason}.", counted(tally.denied, "request")))
}

fn failures(tally: &Tally) -> Option<String> {
    let how = match tally.latest_failure? {
        (status @ 400.., Outcome::Error) => format!("failed with status {status}"),
        (_, Outcome::Unreachable) => "got no answer".to_owned(),
        _ => "broke off".to_owned(),
    };
    Some(match tally.failed {
        1 => format!("1 request {how}"),
        count => format!("{} did not complete. The last one {how}", counted(count, "request")),
    })
}

fn saving(totals: &Totals) -> Option<String> {
    let saved = totals.money(Figure::Saved);
    let amount = Money(saved.0.saturating_abs());
    let in_words = if totals.has_plan_cost() { format!("{amount} {AT_API_PRICES}") } else { amount.to_string() };
    let is_by_marks = totals.count(Figure::Received) <= totals.prompt() && totals[Figure::Pings] == 0;
    let money = totals.is_notable(amount).then(|| match saved.0 > 0 {
        true if is_by_marks => format!("saved about {in_words} by adding cache marks"),
        true => format!("saved about {in_words}"),
        false => format!("added about {in_words}, mostly by rewriting the cache"),
    });
    let count = totals.count(Figure::BeyondWindow);
    let beyond = format!(
        "{} fitted only because pleat shortened {}.",
        counted(count, "request"),
        for_count(count, "it", "them")
    );
    match (count > 0, money) {
        (true, Some(money)) => Some(format!("{beyond} On those that would have fitted anyway, pleat {money}.")),
        (true, None) => Some(beyond),
        (false, money) => money.map(|money| format!("pleat {money}.")),
    }
}

/// Describes the largest cost that the user can avoid. A subscriber is told its share of their usage, because they
/// would save no money.
fn avoidable(tally: &Tally, config: &Config) -> Option<String> {
    let totals = &tally.totals;
    let misses = tally.miss_costs.iter().filter_map(|(&reason, &cost)| {
        let MissAdvice { cause, remedy } = MissAdvice::on(reason, config, totals.has_plan_cost());
        Some((cost, format!("in cache misses, because {cause}; {}", remedy?)))
    });
    let (cost, cause) = misses.chain(unused_tools(tally)).max().filter(|&(cost, _)| totals.is_notable(cost))?;
    Some(match totals.has_plan_cost() {
        true => format!("Avoidable: {}% of the usage, {AT_API_PRICES}, {cause}.", totals.percent_of_cost(cost)),
        false => format!("Avoidable: {cost} {cause}."),
    })
}

fn unused_tools(tally: &Tally) -> Option<(Money, String)> {
    let unused = tally.unused_tools();
    if unused.is_empty() || tally.totals.count(Figure::RoundTrips) < MIN_TRIPS_TO_JUDGE_TOOLS {
        return None;
    }
    let cost = Money(unused.iter().map(|(_, cost)| cost.0).sum());
    let names: Vec<String> = unused.iter().take(MAX_NAMES).map(|(name, _)| plain(name)).collect();
    let more = if unused.len() > MAX_NAMES { ", ..." } else { "" };
    let tools = counted(unused.len() as u64, "unused tool");
    Some((cost, format!("for sending {tools} ({}{more}); turn off what you never need", names.join(", "))))
}
