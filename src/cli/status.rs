//! `pleat status`: one line about the current session, for a status bar.

use std::io::IsTerminal;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use jiff::fmt::friendly::{Spacing, SpanPrinter};
use jiff::{RoundMode, SignedDuration, Span, SpanRound, Unit};
use pleat_strategies::Tokens;

use super::table::plain;
use super::team_status::TeamServer;
use super::{block_on, print, run_folder};
use crate::config::{File, FileFlags};
use crate::enable::Enablement;
use crate::enable::probe::{self, NoAnswer};
use crate::harness::base_url_of_parent;
use crate::proxy::ME_PATH;
use crate::proxy::about::STATUS_PATH;
use crate::runtime::now;
use crate::spend::status::{LastCut, PlanWindowStatus, SessionReport, Status};
use crate::spend::{AT_API_PRICES, BudgetFigures};
use crate::upstream::{BaseUrl, leads_to};
use pleat_wire::prices::Money;
use pleat_wire::time::{DAY, HOUR, MINUTE, Millis};

/// How long to wait for JSON on standard input. Claude Code writes it at once, but other callers may leave it open and
/// write nothing.
const INPUT_WAIT: Duration = Duration::from_millis(500);
const NO_RUN: &str = "not running";
const NOT_THROUGH_PLEAT: &str = "off; this session does not pass through pleat";

#[derive(Args)]
pub struct StatusArguments {
    /// Print JSON, which is null where there are no figures to show
    #[arg(long)]
    json: bool,
    /// Show your limits on this team server, using the key in PLEAT_KEY [default: the server that your harness
    /// uses, such as ANTHROPIC_BASE_URL]
    #[arg(long, env = "PLEAT_SERVER", value_name = "URL")]
    server: Option<String>,
    #[command(flatten)]
    places: FileFlags,
}

/// The status, or the reason why there is none.
type StatusOrReason = Result<Status, &'static str>;

pub fn run(arguments: &StatusArguments) -> anyhow::Result<()> {
    let session = session_id_from_stdin();
    let named = arguments.server.as_deref().map(TeamServer::at).transpose()?;
    // Under `pleat run`, the harness's variables point at the run's own proxy, not at a team's server.
    let server =
        named.or_else(|| TeamServer::of_environment().filter(|_| std::env::var_os(run_folder::VARIABLE).is_none()));
    let own = own_status(arguments, session.clone())?.map_err(str::to_owned);
    let session = session.as_deref().filter(|session| !session.is_empty());
    let answer = match (own, server.map(|server| block_on(async { server.status(session).await }))) {
        // A local pleat forwards to the team's server, so show the local figures with the team's limit.
        (Ok(own), Some(Ok(of_team))) if own.round_trips > 0 && !leads_to(&of_team.url, &own.url) => {
            Ok(Status { limit: of_team.limit, ..own })
        }
        // The local pleat may be the team's server itself, and its figures would then include other clients' calls.
        (_, Some(Ok(of_team))) => Ok(of_team),
        // A script needs to see a failure. A status bar only shows standard output, so it gets the error there.
        (_, Some(Err(error))) if arguments.server.is_some() && session.is_none() => return Err(error),
        (Err(_), Some(Err(error))) => Err(format!("{error:#}")),
        (own, _) => own,
    };
    print(&match answer {
        answer if arguments.json => serde_json::to_string(&answer.ok())? + "\n",
        Ok(status) => format!("pleat: {}\n", line(&status, now())),
        Err(reason) => format!("pleat: {reason}\n"),
    })
}

/// Gets the status from a run or from the service on this machine.
fn own_status(arguments: &StatusArguments, session: Option<String>) -> anyhow::Result<StatusOrReason> {
    let enablement = Enablement::read().ok().flatten();
    let service = enablement.as_ref().map(Enablement::origin);
    let own_run = std::env::var_os(run_folder::VARIABLE).filter(|folder| !folder.is_empty()).map(PathBuf::from);
    let runs = || -> anyhow::Result<Vec<Status>> {
        let folders = match &own_run {
            Some(own) => vec![own.clone()],
            None => {
                let mut file = File::find_and_warn(arguments.places.config.as_deref())?;
                enablement.iter().try_for_each(|enablement| enablement.overlay(&mut file))?;
                run_folder::live(&arguments.places.data_dir_or(&file.places)?)
            }
        };
        Ok(folders.iter().filter_map(|folder| run_folder::read_status(folder)).collect())
    };
    Ok(match (session, base_url_of_parent()) {
        (Some(session), _) if session.is_empty() => Err("no figures, because the input has no session_id"),
        (Some(session), Some(base_url)) => {
            let own = own_run.iter().filter_map(|folder| run_folder::read_status::<Status>(folder)).map(|run| run.url);
            let known: Vec<String> = own.chain(service).collect();
            block_on(async { Ok(of_session_at(&base_url, &session, &known).await) })?
        }
        (Some(session), None) => {
            let origins: Vec<String> = runs()?.into_iter().map(|run| run.url).chain(service).collect();
            block_on(async { Ok(of_session_at_any(&origins, &session).await) })?
        }
        (None, _) => {
            let run = runs()?.into_iter().next();
            match service.filter(|_| own_run.is_none()) {
                Some(origin) => block_on(async { Ok(latest_of(run, &origin).await) })?,
                None => run.ok_or(NO_RUN),
            }
        }
    })
}

/// Reads the session's id from the JSON that Claude Code passes to its status line command. The id is empty if that
/// JSON has none.
fn session_id_from_stdin() -> Option<String> {
    if std::io::stdin().is_terminal() {
        return None;
    }
    let (sender, receiver) = std::sync::mpsc::channel();
    let read = move || sender.send(serde_json::Deserializer::from_reader(std::io::stdin()).into_iter().next());
    std::thread::Builder::new().spawn(read).ok()?;
    let input: serde_json::Value = receiver.recv_timeout(INPUT_WAIT).ok()??.ok()?;
    Some(input["session_id"].as_str().unwrap_or_default().trim().to_owned())
}

/// Gets the status of a session that sends its calls to `base_url`. `known` are the origins where a pleat should be
/// running.
async fn of_session_at(base_url: &str, session: &str, known: &[String]) -> StatusOrReason {
    let is_local = base_url.parse::<BaseUrl>().is_ok_and(|url| url.is_loopback());
    let url = reqwest::Url::parse(base_url).ok().filter(|_| is_local).ok_or(NOT_THROUGH_PLEAT)?;
    match ask(&url.origin().ascii_serialization(), Some(session)).await {
        Ok(report) => Ok(report.status),
        Err(failure) if known.iter().any(|origin| leads_to(base_url, origin)) => Err(failure_message(&failure)),
        Err(_) => Err(NOT_THROUGH_PLEAT),
    }
}

async fn of_session_at_any(origins: &[String], session: &str) -> StatusOrReason {
    for origin in origins {
        if let Some(report) = ask(origin, Some(session)).await.ok().filter(|report| report.is_relayed_here) {
            return Ok(report.status);
        }
    }
    Err(NOT_THROUGH_PLEAT)
}

/// Returns the status of whichever was active last: the run, or a session of the service at `origin`.
async fn latest_of(run: Option<Status>, origin: &str) -> StatusOrReason {
    let served = ask(origin, None).await.map(|report| report.status).map_err(|failure| failure_message(&failure));
    let is_later =
        |run: &Status| served.as_ref().map_or(true, |it| run.last_round_trip_at_ms >= it.last_round_trip_at_ms);
    run.filter(is_later).map_or(served, Ok)
}

async fn ask(origin: &str, session: Option<&str>) -> Result<SessionReport, NoAnswer> {
    let query =
        form_urlencoded::Serializer::new(String::new()).extend_pairs(session.map(|id| ("session", id))).finish();
    let mut report: SessionReport = probe::ask(&format!("{origin}{STATUS_PATH}?{query}")).await?;
    origin.clone_into(&mut report.status.url);
    Ok(report)
}

fn failure_message(failure: &NoAnswer) -> &'static str {
    match failure {
        NoAnswer::NothingListens => "not running; see `pleat doctor`",
        NoAnswer::Failing => "no figures, because its store or service is failing; see `pleat doctor`",
        NoAnswer::NotPleat => "another program is using its port; see `pleat doctor`",
    }
}

fn line(status: &Status, now: Millis) -> String {
    let denied = (status.denied > 0).then(|| format!("{} denied by the spending limit", status.denied));
    let left = status.limit.as_ref().map(what_is_left);
    if status.round_trips == 0 {
        let is_unlimited = status.session.is_none() && status.url.ends_with(ME_PATH);
        return denied
            .or(left)
            .unwrap_or(if is_unlimited { "no limit applies" } else { "no round-trips yet" }.to_owned());
    }
    let cost = status.cost_usd.map(Money::from_usd);
    let cost = cost.map_or("unpriced".to_owned(), |cost| cost.marked_text(cost.digits(), status.cost_is_estimated));
    let window = status.window.map(|window| format!("/{}", short(window))).unwrap_or_default();
    let cut = |cut: &LastCut| format!("cut {} to {} {}", short(cut.before), short(cut.after), ago(now - cut.at_ms));
    // Show the subscription's fullest window, which is the one that will stop the work first.
    let current = status.plan_windows.iter().filter(|window| window.resets_at_ms > now);
    let fullest = current.max_by(|one, other| one.used.total_cmp(&other.used));
    let parts = [
        Some(if status.cost_is_at_api_prices { format!("{cost} {AT_API_PRICES}") } else { cost }),
        left,
        fullest.map(|window| plan_window(window, now)),
        status.prompt_tokens.map(|tokens| format!("{}{window} tokens", short(tokens))),
        Some(format!("{:.0}% cached", status.cache_share * 100.0)),
        // Skip a cut that barely changed the size, such as one that only removed old reasoning.
        status.last_cut.as_ref().filter(|cut| cut.after < cut.before - cut.before / 20).map(cut),
        (status.failed > 0).then(|| format!("{} failed", status.failed)),
        denied,
        (!status.notes.is_empty()).then(|| format!("see the note at {}", status.url)),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(" | ")
}

fn what_is_left(limit: &BudgetFigures) -> String {
    let whose = if limit.client.is_none() { "the team's" } else { "your" };
    let [left, whole] = [limit.left_usd, limit.limit_usd].map(Money::from_usd);
    let [left, whole] = [left, whole].map(|amount| amount.text(whole.digits_of_limit()));
    format!("{left} left of {whose} {} {whole}", plain(&limit.period))
}

fn plan_window(window: &PlanWindowStatus, now: Millis) -> String {
    let own = window
        .used_by_session
        .filter(|&share| share >= 0.005)
        .map(|it| format!(" (~{:.0}% by this session)", it * 100.0));
    let left = window.resets_at_ms - now;
    let left = duration(left, if left < DAY { Unit::Minute } else { Unit::Hour }, RoundMode::Ceil);
    format!("{} {:.0}% used{}, resets in {left}", window.name, window.used * 100.0, own.unwrap_or_default())
}

fn short(tokens: Tokens) -> String {
    match tokens {
        ..1000 => tokens.to_string(),
        1000..999_500 => format!("{}k", (tokens + 500) / 1000),
        _ => format!("{:.1}M", tokens as f64 / 1e6),
    }
}

fn ago(age: Millis) -> String {
    match age {
        ..MINUTE => "just now".to_owned(),
        _ => duration(age, if age < HOUR { Unit::Minute } else { Unit::Hour }, RoundMode::Trunc) + " ago",
    }
}

/// Formats a duration such as `1h10m`, rounded to the `smallest` unit.
fn duration(length: Millis, smallest: Unit, mode: RoundMode) -> String {
    let rounding = SpanRound::new().largest(Unit::Day).smallest(smallest).mode(mode).days_are_24_hours();
    let span = Span::try_from(SignedDuration::from_millis(length)).and_then(|span| span.round(rounding));
    span.map_or_else(|_| "ages".to_owned(), |span| SpanPrinter::new().spacing(Spacing::None).span_to_string(&span))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_age_is_rounded_down_and_a_wait_up() {
        let ages = [-HOUR, MINUTE - 1, 5 * MINUTE - 1, 2 * HOUR - 1, 26 * HOUR];
        assert_eq!(ages.map(ago), ["just now", "just now", "4m ago", "1h ago", "1d2h ago"]);
        let waits = [1, 70 * MINUTE - 1, DAY - 1].map(|wait| duration(wait, Unit::Minute, RoundMode::Ceil));
        assert_eq!(waits, ["1m", "1h10m", "1d"]);
    }
}
