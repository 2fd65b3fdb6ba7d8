//! `pleat run`

use std::ffi::OsString;
use std::fmt::Write;
use std::process::{ExitCode, ExitStatus};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use clap::{ArgMatches, Args};

use super::signals::Forwarder;
use super::{serve, table};
use crate::config::{Config, Flags};
use crate::harness::Launch;
use crate::proxy::{self, Proxy};
use crate::spend::{Figure, grouped};
use crate::strategy::Strategies;

const LOG_NAME: &str = "run.log";
const LONGEST_LOG: u64 = 10 << 20;
/// The log has them all.
const MOST_NOTES: usize = 3;
/// Once the command has ended, nobody waits for its replies.
const DRAIN: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct Arguments {
    /// The harness and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
    #[command(flatten)]
    serve: serve::Arguments,
}

pub fn run(mut arguments: Arguments, matches: &ArgMatches, strategies: Strategies) -> anyhow::Result<ExitCode> {
    let mut file = crate::config::File::find(arguments.serve.places.config.as_deref(), false)?;
    if arguments.serve.places.config.is_none() {
        // These describe the user's server, and not the way that this harness should go.
        file.flags = Flags { upstream: None, listen: None, admin_token: None, ..file.flags };
        file.clients.clear();
    }
    serve::overlay(&mut file, matches)?;
    file.flags.drain_timeout.get_or_insert(DRAIN);
    super::block_on(async {
        let listener = proxy::bind(*file.flags.listen.get_or_insert(([127, 0, 0, 1], 0).into()))?;
        let program = arguments.command.remove(0);
        let origin = serve::origin(listener.local_addr()?);
        let launch = Launch::new(program, arguments.command, origin, file.upstream_address())?;
        launch.routes.iter().for_each(|(name, url)| file.add_upstream(name, url));
        file.flags.harness_window = file.flags.harness_window.or(launch.window);
        let config = Config::resolve(arguments.serve.places, file)?;
        let has_limit = config.clients.iter().any(|client| client.has_limits());
        if let Some(reason) = launch.bypasses.first().filter(|_| has_limit) {
            anyhow::bail!("a spending limit is set, but calls would not pass through pleat: {reason}");
        }
        // The terminal belongs to the command.
        let log = open_log(&config);
        super::start_logging(if log.is_some() { "info" } else { "off" }, log);
        let mut proxy = Proxy::new(config, strategies)?;
        proxy.harness = Some(launch.name.clone());
        let proxy = Arc::new(proxy);
        proxy.open_store().await?;
        launch.bypasses.iter().for_each(|reason| eprintln!("pleat: calls will not pass through pleat: {reason}"));
        launch.warnings.iter().for_each(|warning| eprintln!("pleat: {warning}"));

        let (ended, stop) = tokio::sync::oneshot::channel::<()>();
        let server =
            tokio::spawn(proxy::serve(proxy.clone(), listener, async { drop(stop.await) }, std::future::pending()));
        let status = supervise(&launch).await;
        drop(ended);
        server.await?;
        match status {
            Ok(status) => {
                let _ = std::io::Write::write_all(&mut std::io::stderr(), summary(&proxy).as_bytes());
                Ok(exit_code(status))
            }
            Err(error) => {
                eprintln!("error: {error:#}");
                Ok(ExitCode::from(127))
            }
        }
    })
}

async fn supervise(launch: &Launch) -> anyhow::Result<ExitStatus> {
    let mut signals = Forwarder::listen()?;
    let child = tokio::process::Command::new(&launch.program).args(&launch.arguments).envs(&launch.environment).spawn();
    let mut child = child.with_context(|| {
        format!("cannot start {}; check that it is installed and on the PATH", launch.program.display())
    })?;
    let id = child.id();
    tokio::select! {
        status = child.wait() => Ok(status?),
        never = signals.forward_to(id) => match never {},
    }
}

/// As a shell gives it.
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
    if path.metadata().is_ok_and(|log| log.len() > LONGEST_LOG) {
        let _ = std::fs::rename(&path, path.with_extension("log.old"));
    }
    std::fs::File::options().create(true).append(true).open(path).ok()
}

pub(super) fn summary(proxy: &Proxy) -> String {
    let (totals, sections) = *proxy.tally.lock();
    let counted = |figure, noun: &str| {
        format!("{} {noun}{}", grouped(totals.count(figure)), if totals[figure] == 1 { "" } else { "s" })
    };
    let mut text = format!("\npleat: {}, {}", counted(Figure::RoundTrips, "round-trip"), counted(Figure::Cuts, "cut"));
    if totals[Figure::RoundTrips] == 0 {
        return text
            + "\nIf the command did call a model, it took the address from its own settings or code. Start `pleat serve`, \
               and give it that address there.\n";
    }
    let _ = write!(text, ", cost {}", totals.cost_text());
    if totals[Figure::Unpriced] > 0 && !totals.is_unpriced() {
        let _ = write!(text, " and {} unpriced", totals[Figure::Unpriced]);
    }
    let prompt = grouped(totals.prompt());
    let output = grouped(totals.count(Figure::Output));
    let _ = writeln!(text, "\n{prompt} tokens in ({:.0}% cached), {output} out", totals.cache_share() * 100.0);
    text += &table::sections(&sections);
    text.extend(proxy.notes.said().iter().take(MOST_NOTES).map(|note| format!("Note: {note}.\n")));
    if proxy.store_faults() > 0 {
        let _ = writeln!(
            text,
            "The store failed during this run; see {}",
            proxy.settings().config.data_dir.join(LOG_NAME).display()
        );
    }
    text
}
