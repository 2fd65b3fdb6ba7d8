//! Sentences that explain a round-trip's cache miss or cut.

use pleat_engine::{CutReason, Fallback, MissReason, ToolChanges};
use pleat_wire::numbers::{counted, for_count, grouped};
use pleat_wire::time::{DAY, HOUR, MINUTE, Millis};

use crate::config::Config;
use crate::spend::{MissAdvice, RoundTrip};

/// Why the cache missed, and what to do about it.
pub(super) fn on_miss(trip: &RoundTrip, config: &Config) -> Option<String> {
    let miss = trip.miss.filter(|miss| miss.reason != MissReason::Cut)?;
    let MissAdvice { cause, remedy } = MissAdvice::on(miss.reason, config, trip.is_under_plan());
    let of_pause = trip.pause_ms.map(|pause| format!("it expired during a pause of {}", length_of(pause)));
    let cause = of_pause.or_else(|| trip.tool_changes.as_ref().and_then(of_tools)).unwrap_or_else(|| cause.to_owned());
    let size = if miss.tokens > 0 { format!(" on {}", counted(miss.tokens, "token")) } else { String::new() };
    Some(format!("The cache missed{size}, because {cause}{}.", remedy.map(|it| format!("; {it}")).unwrap_or_default()))
}

fn length_of(pause: Millis) -> String {
    let in_units = |unit: Millis, name: &str| counted(((pause + unit / 2) / unit).unsigned_abs(), name);
    match pause {
        _ if pause < 2 * HOUR => in_units(MINUTE, "minute"),
        _ if pause < 2 * DAY => in_units(HOUR, "hour"),
        _ => in_units(DAY, "day"),
    }
}

fn of_tools(ToolChanges { added, removed, rewritten, unnamed }: &ToolChanges) -> Option<String> {
    let clause = |(names, verb): (&Vec<String>, &str)| {
        let (tools, were) = for_count(names.len() as u64, "tool was", "tools were").split_once(' ')?;
        (!names.is_empty()).then(|| format!("the {tools} {} {were} {verb}", names.join(", ")))
    };
    let named = [(added, "added"), (removed, "removed"), (rewritten, "changed")].into_iter().filter_map(clause);
    let clauses: Vec<String> = named.chain((*unnamed > 0).then(|| format!("{unnamed} more changed"))).collect();
    (!clauses.is_empty()).then(|| clauses.join(", and "))
}

/// Says which strategy made the round-trip's cut, how deep it was, and why it was made.
pub(super) fn on_cut(trip: &RoundTrip) -> Option<String> {
    let cut = trip.cut?;
    let why = match cut.reason {
        CutReason::Window => ", because it neared the model's window",
        CutReason::Cost => ", because cutting had become cheaper than sending the whole history again",
        CutReason::Attachments => ", because it had too many attachments",
        CutReason::Refusal => ", because the provider had refused it",
        CutReason::Reasoning => ", because the provider had refused its reasoning",
        CutReason::ModelChanged => ", because the harness had rewritten it for another model",
        CutReason::HistoryRewritten => ", because the harness rewrote messages under the previous cut",
        CutReason::Unknown => "",
    };
    let (before, after) = (grouped(cut.before), grouped(cut.after));
    let stand_in = failure_of_strategy(trip).map(|failure| format!(" It replaced {}, {failure}.", trip.strategy));
    Some(format!(
        "The prompt was cut by {} from {before} to {after} tokens{why}.{}",
        maker_of_cut(trip),
        stand_in.unwrap_or_default()
    ))
}

/// The strategy that really made the round-trip's cut.
pub(super) fn maker_of_cut(trip: &RoundTrip) -> &str {
    match trip.cut.and_then(|cut| cut.fallback) {
        None if trip.strategy.is_empty() => "pleat",
        None => &trip.strategy,
        Some(Fallback::Refused) => "drop",
        Some(_) => "truncate",
    }
}

fn failure_of_strategy(trip: &RoundTrip) -> Option<&'static str> {
    Some(match trip.cut?.fallback.filter(|_| maker_of_cut(trip) != trip.strategy)? {
        Fallback::StrategyFailed | Fallback::Unknown => "which failed",
        Fallback::InvalidPlan => "whose plan was invalid",
        Fallback::TooLarge => "whose plan was too large",
        Fallback::SummaryFailed => "whose summary failed",
        Fallback::SummaryLate => "whose summary came too late",
        Fallback::SummaryBlank => "whose summary was empty",
        Fallback::SummaryUnpriced => "whose summary model has no price",
        Fallback::Refused => "whose cut the provider refused",
    })
}
