//! The command line. Each subcommand has its own file or folder.

mod check;
mod compact;
mod compare;
mod count;
mod demo;
mod disable;
mod doctor;
mod enable;
mod help;
mod keys;
mod ledger;
mod mcp;
mod models;
mod outcomes;
mod report;
mod request_file;
mod run;
mod run_folder;
mod serve;
mod signals;
mod status;
mod summary;
mod table;
mod team_status;
mod watchdog;

use std::io::IsTerminal;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand};
use pleat_strategies::Strategy;
use tracing_subscriber::EnvFilter;
use tracing_subscriber::fmt::writer::BoxMakeWriter;

use crate::config::LogFormat;
use crate::strategy::Strategies;

/// The `pleat` command, to which a program can add strategies before it runs.
#[derive(Default)]
pub struct Program {
    strategies: Strategies,
}

/// Keeps an AI agent's history inside the model's window, and shows the cost of each request.
#[derive(Parser)]
#[command(name = "pleat", version, max_term_width = 110, before_help = help::EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the proxy
    #[command(before_help = serve::EXAMPLES)]
    Serve(serve::ServerArguments),
    /// Check the settings as `serve` would, without listening
    Check(serve::ServeArguments),
    /// Manage client keys, or raise a spending limit for today
    #[command(before_help = keys::EXAMPLES)]
    Keys(keys::KeysArguments),
    /// Run a harness through a temporary proxy
    #[command(before_help = run::EXAMPLES, after_help = run::HARNESSES)]
    Run(run::RunArguments),
    /// Send your harnesses through pleat from now on
    #[command(before_help = enable::EXAMPLES)]
    Enable(enable::EnableArguments),
    /// Undo what `enable` has changed
    Disable,
    /// Check the service, the store and each harness's settings
    Doctor(doctor::DoctorArguments),
    /// Print a one-line summary of the current session, for a status bar
    Status(status::StatusArguments),
    /// Show where the tokens of a request go
    #[command(before_help = count::EXAMPLES)]
    Count(count::CountArguments),
    /// Print a request as pleat would send it to the model, after any cut
    #[command(before_help = compact::EXAMPLES)]
    Compact(compact::CompactArguments),
    /// Replay saved conversations to see what each strategy costs and what it leaves out
    #[command(before_help = compare::EXAMPLES)]
    Compare(Box<compare::CompareArguments>),
    /// Show each strategy's cost per solved task on a benchmark
    #[command(before_help = outcomes::EXAMPLES)]
    Outcomes(Box<outcomes::OutcomesArguments>),
    /// Show what was spent, by day, model, client and more
    #[command(before_help = report::EXAMPLES, after_help = report::FILTERS)]
    Report(Box<report::ReportArguments>),
    /// Show a model's window and prices, or update the catalogue
    Models(models::ModelsArguments),
    /// Try pleat without a key, on made-up data
    Demo(demo::DemoArguments),
    /// Run the MCP server that lets a model ask for text that pleat has cut (see --recall)
    Mcp,
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
}

impl Program {
    /// Makes `strategy` available under `name`, in `--strategy` and in the header `x-pleat-strategy`.
    #[must_use]
    pub fn with_strategy(mut self, name: &str, strategy: impl Strategy + 'static) -> Self {
        self.strategies.add(name, Arc::new(strategy));
        self
    }

    /// Runs what the process's arguments ask for.
    pub fn run(self) -> ExitCode {
        if watchdog::is_this_process() {
            watchdog::run();
            return ExitCode::SUCCESS;
        }
        let matches = help::arrange(Cli::command(), std::env::args_os().any(|word| word == "-h")).get_matches();
        let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
        let own = matches.subcommand().map_or(&matches, |(_, own)| own);
        self.dispatch(cli.command, own).unwrap_or_else(|error| {
            // A closed pipe, as in `pleat report | head`, is not an error.
            if error
                .downcast_ref::<std::io::Error>()
                .is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe)
            {
                return ExitCode::SUCCESS;
            }
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        })
    }

    fn dispatch(self, command: Command, matches: &ArgMatches) -> anyhow::Result<ExitCode> {
        match command {
            Command::Serve(arguments) => serve::run(arguments, matches, self.strategies),
            Command::Check(arguments) => check::run(&arguments, matches, self.strategies),
            Command::Keys(arguments) => keys::run(arguments),
            Command::Run(arguments) => return run::run(arguments, matches, self.strategies),
            Command::Enable(arguments) => enable::run(&arguments, matches, self.strategies),
            Command::Disable => disable::run(),
            Command::Doctor(arguments) => return doctor::run(&arguments),
            Command::Status(arguments) => status::run(&arguments),
            Command::Count(arguments) => count::run(arguments),
            Command::Compact(arguments) => compact::run(&arguments, self.strategies),
            Command::Compare(arguments) => compare::run(&arguments, self.strategies),
            Command::Demo(arguments) => demo::run(&arguments, self.strategies),
            Command::Outcomes(arguments) => outcomes::run(&arguments),
            Command::Report(arguments) => report::run(&arguments),
            Command::Models(arguments) => models::run(arguments),
            Command::Mcp => mcp::run(),
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "pleat", &mut script);
                print(&String::from_utf8_lossy(&script))
            }
        }?;
        Ok(ExitCode::SUCCESS)
    }
}

/// Unlike `print!`, this does not panic on a closed pipe.
fn print(text: &str) -> anyhow::Result<()> {
    Ok(std::io::Write::write_all(&mut std::io::stdout().lock(), text.as_bytes())?)
}

/// Sets up logging for a subcommand that logs only warnings.
fn log_only_warnings() {
    start_logging("warn", LogFormat::Text, None);
}

/// Logs to `file`, or else to standard error. `PLEAT_LOG` sets the level, but only for pleat's own lines, because
/// libraries would log headers and bodies.
fn start_logging(usual_level: &str, format: LogFormat, file: Option<std::fs::File>) {
    let level =
        std::env::var("PLEAT_LOG").ok().filter(|level| level.parse::<tracing::level_filters::LevelFilter>().is_ok());
    let level = level.as_deref().unwrap_or(usual_level);
    let filter = EnvFilter::new(format!("pleat_proxy={level},pleat_engine={level}"));
    let has_colours = file.is_none() && std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    let writer = file.map_or(BoxMakeWriter::new(std::io::stderr), BoxMakeWriter::new);
    let log = tracing_subscriber::fmt().with_target(false).log_internal_errors(false);
    let log = log.with_env_filter(filter).with_writer(writer);
    let _ = match format {
        LogFormat::Text => log.with_ansi(has_colours).try_init(),
        LogFormat::Json => log.json().flatten_event(true).try_init(),
    };
}

fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    // There is one I/O thread; see `proxy/runtimes.rs`. Only the multi-threaded scheduler can move slow work off it.
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let outcome = runtime.block_on(work);
    // A strategy may still be running for a client that has left, so do not wait long.
    runtime.shutdown_timeout(Duration::from_secs(1));
    outcome
}
