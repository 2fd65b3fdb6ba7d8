//! Formats a comparison as tables and notes.

use super::live::LiveFindings;
use super::{Comparison, Findings};
use crate::cli::table::{columns, percent, plain};
use crate::lab::live::LiveFigures;
use crate::lab::{Figures, Setting, Spread, Total};
use pleat_wire::numbers::counted;
use pleat_wire::numbers::grouped;
use pleat_wire::prices::Money;

const LEGEND: &str = "\
cost ratio        The bill divided by the bill without any cuts
starved steps     Steps whose recorded action used a name or a line that had been cut
with rereading    The cost ratio if the agent spent one more round-trip on each starved step
interval          The 95% confidence interval of the column to its left, if there are enough conversations
failed steps      Steps that did not fit the window
fallbacks         Cuts that `truncate` made because the strategy failed
quote lost        Steps whose action quoted a line that had been cut
changes lost      The share of the agent's last 20 edits and commits that a cut leaves no trace of
question lost     Cuts that removed the model's message to which the user last replied
altered           Calls or replies that are no longer shown as the model wrote them
";
const LIVE_LEGEND: &str = "\
The model agrees if it takes the same action after the cut as with the whole history.
A cut shows no harm if the model agrees as often as it agrees with itself on the whole history.
";
const NOTHING: &str = "-";
const DEFAULT_PRICES: &str = "$3.00 for input and $15.00 for output per million tokens";

pub(super) fn results(findings: &Findings<'_>) -> String {
    let rows = || findings.comparison.settings.iter().zip(&findings.totals);
    let mut tables = vec![table(
        "strategy|trigger|window|bill|cost ratio|interval|with rereading|starved steps|interval|failed steps|fallbacks",
        rows().map(|(setting, total)| cost_and_loss(setting, total)),
    )];
    tables.extend((findings.totals.len() > 1).then(|| {
        table(
            "against the first row|trigger|window|change in cost ratio|interval|change in starved steps|interval",
            rows().filter_map(|(setting, total)| differences(setting, total)),
        )
    }));
    tables.push(table(
        "effects of cuts|trigger|window|cuts|cached|user's words kept|quote lost|changes lost|question lost|calls altered|replies altered",
        rows().map(|(setting, total)| details(setting, &total.figures)),
    ));
    tables.extend(findings.live.as_ref().map(|live| {
        table(
            "a real model|trigger|window|answered|agrees|interval|with itself|interval|reads again|also uncut|copies a marker",
            rows().zip(&live.figures).map(|((setting, total), live)| answers(setting, &total.figures, live)),
        )
    }));
    let faults = rows().enumerate().filter_map(|(index, (setting, total))| {
        let first = findings.replayed.iter().find_map(|it| Some((&it.saved.name, it.fault_reasons[index].first()?)));
        let reason = first
            .map(|(name, reason)| format!(" The first is in the conversation '{name}'. {reason}"))
            .unwrap_or_default();
        Some(format!("! {}: {}.{reason}", setting.name(), total.figures.faults()?))
    });
    let notes: String = faults.chain(notes(findings)).map(|note| plain(&note) + "\n").collect();
    format!("{}\n{notes}\n{LEGEND}{}", tables.join("\n"), if findings.live.is_some() { LIVE_LEGEND } else { "" })
}

/// The caveats and totals that are printed below the tables.
pub(super) fn notes(findings: &Findings<'_>) -> Vec<String> {
    let Comparison { corpus, bench, .. } = findings.comparison;
    let Some(Total { figures, spread, .. }) = findings.totals.first() else { return Vec::new() };
    let conversations = corpus.conversations.len();
    let with_usage = corpus.conversations.iter().filter(|it| it.has_usage()).count();
    let uncut = Money::from_usd(figures.uncut_usd);
    let bills = match figures.recorded_usd.map(Money::from_usd) {
        None => format!(
            "Without cuts they cost {uncut} at API prices. The files record no usage, so the replay assumes a cache that never expires."
        ),
        Some(recorded) if with_usage == conversations => {
            format!("Without cuts they cost {uncut} at API prices; the recorded bill is {recorded}.")
        }
        Some(recorded) => {
            format!(
                "Without cuts they cost {uncut} at API prices; for the {with_usage} with usage, the recorded bill is {recorded}."
            )
        }
    };
    let has_faults = findings.totals.iter().any(|total| total.figures.faults().is_some());
    let listed = |models: Vec<String>| (!models.is_empty()).then(|| models.join(", "));
    let notes = [
        has_faults.then(|| {
            "Steps that did not fit, or that fell back to `truncate`, are billed as if uncut and are not counted in \
             the losses."
                .to_owned()
        }),
        Some(format!(
            "{} in {}. {bills}",
            counted(figures.steps as usize, "step"),
            counted(conversations, "conversation")
        )),
        bench.has_priced_unnamed_model().then(|| {
            format!("A file that records no token usage is priced at {DEFAULT_PRICES}. For a model's own prices, pass --model.")
        }),
        (conversations > 1 && spread.cost.shown_interval().is_none())
            .then(|| format!("With only {conversations} conversations, a setting's own figures get no interval.")),
        (conversations > 1 && findings.totals.len() > 1)
            .then(|| "To tell two settings apart, use the interval of their difference.".to_owned()),
        note_on_recorded_cuts(findings),
        (!has_faults && findings.totals.iter().all(|total| total.figures.cuts == 0))
            .then(|| "No setting made a cut. To see what one does, try a smaller --window.".to_owned()),
        (corpus.repeated_steps > 0).then(|| {
            format!(
                "Left out: {} repeated by a fork, a resumed session or a log.",
                counted(corpus.repeated_steps, "step")
            )
        }),
        (!corpus.skipped.is_empty()).then(|| format!("Skipped: {}.", counted(corpus.skipped.len(), "file"))),
        listed(bench.unpriced_models()).map(|names| {
            format!("No price is known for {names}, so this assumes {DEFAULT_PRICES}; set a price under [models].")
        }),
        listed(bench.guessed_models())
            .map(|names| format!("No price is listed for {names}, so this uses a related model's price.")),
    ];
    notes.into_iter().flatten().chain(findings.live.iter().flat_map(|live| live_notes(live, has_faults))).collect()
}

fn note_on_recorded_cuts(findings: &Findings<'_>) -> Option<String> {
    let owed: Vec<usize> = findings.replayed.iter().filter_map(|it| it.steps_owed_to_pleat).collect();
    let left_out = Some(owed.iter().sum::<usize>()).filter(|&steps| steps > 0).map(|steps| {
        format!(
            " The figures leave out {} that only those cuts made possible: without them, the harness would have compacted its history.",
            counted(steps, "step")
        )
    });
    (!owed.is_empty()).then(|| {
        format!(
            "The bills of {} show that the history was already cut, probably by pleat, so the cost without cuts is an \
             estimate.{}",
            counted(owed.len(), "conversation"),
            left_out.unwrap_or_default()
        )
    })
}

fn live_notes(
    LiveFindings { address, account, figures }: &LiveFindings,
    has_faults: bool,
) -> impl Iterator<Item = String> {
    let calls = counted(account.calls, "call");
    let notes = [
        Some(format!(
            "{calls} to {address} cost {}, and {} came from the cache.",
            account.cost,
            counted(account.cached, "answer")
        )),
        account.is_out_of_money.then(|| {
            "The calls stopped at --max-usd, and each missing summary counts as a fallback. Raise --max-usd to \
             continue."
                .to_owned()
        }),
        (account.blanks > 0).then(|| {
            format!(
                "Left out: {}. A model that reasons may need more --live-tokens.",
                counted(account.blanks, "empty answer")
            )
        }),
        account.first_refusal.as_ref().map(|said| {
            format!("The server refused {}. The first error was: {said}", counted(account.refusals, "call"))
        }),
        (figures.iter().all(|it| it.sampled == 0) && !has_faults).then(|| {
            "No step has both a cut and a whole history that fits the model; try a smaller --window.".to_owned()
        }),
    ];
    notes.into_iter().flatten()
}

/// Formats a table. `titles` has the column titles, separated by `|`.
fn table(titles: &str, rows: impl Iterator<Item = Vec<String>>) -> String {
    let titles = titles.split('|').map(str::to_owned).collect();
    columns(&[titles].into_iter().chain(rows).collect::<Vec<_>>(), |column| column > 2)
}

/// One row of the table, with a mark if the setting has faults.
fn row(setting: &Setting, figures: &Figures, cells: impl IntoIterator<Item = String>) -> Vec<String> {
    let name = format!("{}{}", setting.strategy.name, if figures.faults().is_some() { " !" } else { "" });
    [name, setting.trigger.name().to_owned(), setting.limits()].into_iter().chain(cells).collect()
}

fn cost_and_loss(setting: &Setting, Total { figures, spread, .. }: &Total) -> Vec<String> {
    let ratio = |ratio: f64| format!("{ratio:.3}");
    let cells = [
        Money::from_usd(figures.usd).to_string(),
        ratio(figures.cost),
        spread.cost.shown_interval().map_or(NOTHING.to_owned(), |[low, high]| format!("{low:.2} to {high:.2}")),
        loss(figures, ratio(figures.cost_with_rereading)),
        loss(figures, percent(figures.starved)),
        loss(figures, interval(&spread.starved)),
        grouped(figures.failed),
        grouped(figures.fallbacks),
    ];
    row(setting, figures, cells)
}

fn differences(setting: &Setting, total: &Total) -> Option<Vec<String>> {
    let (cost, starved) = (total.paired?.cost, total.paired?.shown_starved());
    let cells = [
        Some(cost.text(1.0, 3)),
        cost.interval_text(1.0, 3),
        starved.map(|it| it.text(100.0, 1) + " points"),
        starved.and_then(|it| it.interval_text(100.0, 1)),
    ];
    Some(row(setting, &total.figures, cells.map(|cell| cell.unwrap_or(NOTHING.to_owned()))))
}

fn details(setting: &Setting, figures: &Figures) -> Vec<String> {
    let Figures { cached, instructions, misquoted, untraced, unanswered, forged, voiced, .. } = *figures;
    let shares = [cached, instructions, misquoted, untraced, unanswered, forged, voiced];
    row(setting, figures, [grouped(figures.cuts)].into_iter().chain(shares.map(|share| loss(figures, percent(share)))))
}

fn loss(figures: &Figures, cell: String) -> String {
    if figures.shows_loss() { cell } else { NOTHING.to_owned() }
}

fn answers(setting: &Setting, figures: &Figures, live: &LiveFigures) -> Vec<String> {
    let cells = [
        format!("{} of {}", live.answered, live.sampled),
        share(live.agreement),
        interval(&live.spread.agreement),
        share(live.self_agreement),
        interval(&live.spread.self_agreement),
        share(live.reads_again),
        share(live.reads_again_uncut),
        share(live.copies_marker),
    ];
    row(setting, figures, cells)
}

fn share(share: Option<f64>) -> String {
    share.map_or(NOTHING.to_owned(), percent)
}

fn interval(spread: &Spread) -> String {
    spread.shown_interval().map_or(NOTHING.to_owned(), |[low, high]| format!("{:.1} to {}", low * 100.0, percent(high)))
}
