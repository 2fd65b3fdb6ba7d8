//! `pleat run`: starts a temporary proxy, runs a harness through it, and prints what that cost.

use std::convert::Infallible;
use std::ffi::OsString;
use std::process::{ExitCode, ExitStatus};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use clap::{ArgMatches, Args};
use tokio::sync::watch;

use super::run_folder::{self, RunFolder};
use super::serve;
use super::signals::Forwarder;
use super::summary;
use super::watchdog::Watchdog;
use crate::config::{Config, File};
use crate::enable::Enablement;
use crate::harness::{Launch, SettingsCopy};
use crate::proxy::{self, Proxy, RunLabels};
use crate::runtime::{blocking, short_id};
use crate::spend::status::Status;
use crate::spend::{Figure, Spans, Tally};
use crate::strategy::Strategies;

pub const EXAMPLES: &str = "\
Examples:
  pleat run -- claude                                  Shorten the history when it is nearly full
  pleat run --trigger cost --keep-warm on -- claude    Spend less
  pleat run --session-usd 5 -- codex exec 'fix it'     Stop a runaway loop
  pleat run --upstream ollama -- python my_agent.py    Use a local model";

pub const HARNESSES: &str = "\
pleat knows claude, codex, opencode, gemini, qwen, copilot, pi, cline and aider. Any other command gets the base URL \
variables of the OpenAI, Anthropic, Azure, Google and Ollama SDKs, and of LiteLLM.

`pleat status` prints a one-line summary of the run, for a status bar.";

const LOG_NAME: &str = "run.log";
const MAX_LOG_BYTES: u64 = 10 << 20;
/// Replies in flight get only this long to finish, because the command that waited for them has ended.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);
/// The minimum time between two writes of the status file.
const STATUS_INTERVAL: Duration = Duration::from_millis(100);
const SETTINGS_SYNC_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct RunArguments {
    /// The harness and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
    /// A label for this run, for `pleat report --by tag`
    #[arg(long, env = "PLEAT_TAG", value_name = "TEXT")]
    tag: Option<String>,
    #[command(flatten)]
    serve: serve::ServeArguments,
}

pub fn run(mut arguments: RunArguments, matches: &ArgMatches, strategies: Strategies) -> anyhow::Result<ExitCode> {
    let enablement = Enablement::read()?;
    let mut file = match (&arguments.serve.places.config, &enablement) {
        (Some(path), _) => File::find(Some(path))?,
        (None, enablement) => {
            let mut file = File::find_and_warn(enablement.as_ref().and_then(Enablement::config_file))?;
            file.drop_server_settings();
            enablement.iter().try_for_each(|enablement| enablement.overlay(&mut file))?;
            file
        }
    };
    let typed_flags = typed_flags(matches, arguments.command.len());
    serve::overlay(&mut file, matches)?;
    serve::refuse_tls(matches)?;
    file.is_personal = true;
    file.drop_unused_upstreams();
    file.flags.drain_timeout.get_or_insert(DRAIN_TIMEOUT);
    super::block_on(async {
        let listener = proxy::bind(*file.flags.listen.get_or_insert(([127, 0, 0, 1], 0).into()))?;
        let program = arguments.command.remove(0);
        let origin = serve::origin(listener.local_addr()?);
        let redirects = enablement.as_ref().map(Enablement::redirects_from_here).unwrap_or_default();
        let mut launch = Launch::new(program, arguments.command, origin.clone(), file.upstream_address(), redirects)?;
        if file.flags.recall == Some(true) {
            launch.add_recall_tool()?;
        }
        launch.routes.iter().for_each(|(name, url)| file.add_upstream(name, url));
        file.flags.harness_window = file.flags.harness_window.or(launch.window);
        let config = Config::resolve(arguments.serve.places, file)?;
        if let Some(reason) = launch.bypasses.first().filter(|_| config.has_limits()) {
            anyhow::bail!("a spending limit is set, but calls would not pass through pleat: {reason}");
        }
        // Log to a file, because the harness is using the terminal.
        let log = open_log(&config);
        super::start_logging(if log.is_some() { "info" } else { "off" }, config.log_format, log);
        serve::warn_of_exposed_secrets(matches);
        let folder = RunFolder::create(&config.data_dir)
            .inspect_err(|error| {
                tracing::warn!("cannot create the run's folder, so `pleat status` will not work: {error}")
            })
            .ok();
        let run = RunLabels { id: short_id(), harness: launch.name.clone(), project: project(), tag: arguments.tag };
        if config.retention.is_some_and(|retention| retention.days.is_some()) {
            eprintln!(
                "pleat: from now on, this store deletes the old records of every run, and not only of this one. A \
                 retention set by `pleat serve` takes priority. To keep everything again, pass --retention-days off"
            );
        }
        let proxy = Arc::new(Proxy::new(config, strategies, Some(run), blocking(Spans::from_environment))?);
        proxy.open_store().await?;
        if !launch.calls_no_model {
            launch.bypasses.iter().for_each(|reason| eprintln!("pleat: calls will not pass through pleat: {reason}"));
            launch.warnings.iter().for_each(|warning| eprintln!("pleat: {warning}"));
            eprintln!("pleat: watch this run at {} or with `pleat status`", proxy.page_address(&origin, "/", &[]));
        }

        let mut tally = proxy.accounting.tally.subscribe();
        let status_of = |tally: &Tally| Status { url: origin.clone(), notes: proxy.notes.said(), ..Status::of(tally) };
        if let Some(folder) = &folder {
            let _ = folder.write_status(&status_of(&tally.borrow()));
            launch.environment.insert(run_folder::VARIABLE, folder.path().display().to_string());
        }
        let (ended, stop) = tokio::sync::oneshot::channel::<()>();
        let server =
            tokio::spawn(proxy::serve(proxy.clone(), listener, async { drop(stop.await) }, std::future::pending()));
        let mut settings_copy = launch.settings_copy.take();
        let status = tokio::select! {
            status = supervise(&launch) => status,
            never = keep_status(folder.as_ref(), &mut tally, status_of) => match never {},
            never = keep_syncing_settings(settings_copy.as_mut()) => match never {},
        };
        if let Some(Err(error)) = settings_copy.map(SettingsCopy::finish) {
            eprintln!("pleat: {error:#}");
        }
        drop(ended);
        let lost_records = server.await?;
        let has_called = tally.borrow().totals[Figure::RoundTrips] > 0 || tally.borrow().denied > 0;
        match status {
            Ok(status) if launch.calls_no_model && !has_called => Ok(exit_code(status)),
            Ok(status) => {
                let mut summary = summary::of(
                    &proxy.accounting,
                    &proxy.notes,
                    Some(&proxy.settings().config.data_dir.join(LOG_NAME)),
                );
                summary.extend(lost_records.map(|lost_records| format!("{lost_records}.\n")));
                let resuming = tally.borrow().latest_session.as_deref().and_then(|session| launch.resuming(session));
                summary.extend(resuming.and_then(|words| how_to_resume(&typed_flags, &words)));
                let _ = std::io::Write::write_all(&mut std::io::stderr(), summary.as_bytes());
                Ok(exit_code(status))
            }
            Err(error) => {
                eprintln!("error: {error:#}");
                Ok(ExitCode::from(127))
            }
        }
    })
}

/// Returns pleat's own arguments, for the hint on how to resume. `command_words` is the length of the harness's
/// command. If an argument holds a secret, only `run` is returned.
fn typed_flags(matches: &ArgMatches, command_words: usize) -> Vec<String> {
    let mut words: Vec<String> = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
    let has_secret = serve::exposed_secrets(matches).next().is_some();
    words.truncate(if has_secret { 1 } else { words.len().saturating_sub(command_words) });
    words.pop_if(|word| word == "--");
    words
}

/// Builds the command that resumes the session. The harness's own hint would bypass pleat.
fn how_to_resume(typed_flags: &[String], command: &[String]) -> Option<String> {
    let words = ["pleat"].into_iter().chain(typed_flags.iter().map(String::as_str)).chain(["--"]);
    let line = shlex::try_join(words.chain(command.iter().map(String::as_str))).ok()?;
    Some(format!("To resume through pleat: {}\n", super::table::plain(&line)))
}

/// The working folder's name.
fn project() -> Option<String> {
    Some(std::env::current_dir().ok()?.file_name()?.to_string_lossy().into_owned())
}

async fn supervise(launch: &Launch) -> anyhow::Result<ExitStatus> {
    let mut signals = Forwarder::listen()?;
    let mut watchdog =
        Watchdog::start().context("cannot start the watchdog, which stops the command if pleat is killed")?;
    let mut command = tokio::process::Command::new(&launch.program);
    let child = command.args(&launch.arguments).envs(&launch.environment).envs([watchdog.mark()]).spawn();
    let mut child = child.with_context(|| {
        format!("cannot start {}; check that it is installed and on the PATH", launch.program.display())
    })?;
    let id = child.id();
    if let Some(Err(error)) = id.map(|id| watchdog.watch(id)) {
        tracing::warn!("the watchdog failed, so the command will keep running if pleat is killed: {error}");
    }
    let status = tokio::select! {
        status = child.wait() => status?,
        never = signals.forward_to(id) => match never {},
    };
    watchdog.dismiss();
    Ok(status)
}

/// Periodically copies the changes that the harness makes in its temporary settings back to the user's own. Errors are
/// ignored until the run ends, because the file may be half written.
async fn keep_syncing_settings(mut copy: Option<&mut SettingsCopy>) -> Infallible {
    while let Some(copy) = &mut copy {
        tokio::time::sleep(SETTINGS_SYNC_INTERVAL).await;
        let _ = copy.copy_changes_back();
    }
    std::future::pending().await
}

/// Writes the status after each round-trip.
async fn keep_status(
    folder: Option<&RunFolder>,
    tally: &mut watch::Receiver<Tally>,
    status_of: impl Fn(&Tally) -> Status,
) -> Infallible {
    while let (Some(folder), Ok(())) = (folder, tally.changed().await) {
        let status = status_of(&tally.borrow_and_update());
        let _ = folder.write_status(&status);
        tokio::time::sleep(STATUS_INTERVAL).await;
    }
    std::future::pending().await
}

/// The exit code that a shell would report for this status.
fn exit_code(status: ExitStatus) -> ExitCode {
    #[cfg(unix)]
    if let Some(signal) = std::os::unix::process::ExitStatusExt::signal(&status) {
        return ExitCode::from((128 + signal) as u8);
    }
    ExitCode::from(status.code().unwrap_or(1) as u8)
}

fn open_log(config: &Config) -> Option<std::fs::File> {
    let path = config.data_dir.join(LOG_NAME);
    crate::files::create_private_folder(&config.data_dir).ok()?;
    if path.metadata().is_ok_and(|log| log.len() > MAX_LOG_BYTES) {
        let _ = std::fs::rename(&path, path.with_extension("log.old"));
    }
    for existing in [path.clone(), path.with_extension("log.old")] {
        crate::files::make_private(&existing);
    }
    crate::files::private_options().create(true).append(true).open(path).ok()
}
