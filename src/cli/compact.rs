//! `pleat compact`: cuts one saved request, and prints the result.

use std::io::IsTerminal;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{bail, ensure};
use clap::Args;
use pleat_strategies::{Tokens, Trigger};
use pleat_wire::numbers::grouped;

use super::request_file::{self, RequestFile};
use crate::config::{Config, FileFlags, Origins, ThresholdFlags, values};
use crate::registry::catalogue_file;
use crate::strategy::Strategies;
use pleat_engine::{Compaction, Context, Engine, NamedStrategy, Need};
use pleat_wire::Api;

pub const EXAMPLES: &str = "\
Examples:
  pleat compact request.json --window 32k                  Print the request as pleat would send it
  pleat compact request.json --budget 8k --strategy drop   The same with another strategy";

const MEMORY_BYTES: u64 = 512 << 20;

// A single request has no earlier ones to compare with, so the cost trigger's flags do not apply.
#[derive(Args)]
#[command(mut_arg("keep", |flag| flag.hide(true)), mut_arg("patience", |flag| flag.hide(true)))]
pub struct CompactArguments {
    /// A request as JSON, or a transcript, of which the last request is used; - reads standard input
    #[arg(default_value = "-")]
    file: PathBuf,
    /// fold, truncate, mask, drop, a name from the config, or exec:COMMAND [default: as for `serve`]
    #[arg(long, env = "PLEAT_STRATEGY", value_name = "NAME")]
    strategy: Option<String>,
    /// The model's window in tokens [default: from the config or the catalogue]
    #[arg(long, env = "PLEAT_WINDOW", value_name = "N", value_parser = values::tokens)]
    window: Option<Tokens>,
    /// Keep the prompt under this many tokens, whatever the window
    #[arg(long, env = "PLEAT_BUDGET", value_name = "N", value_parser = values::tokens)]
    budget: Option<Tokens>,
    /// The request's API [default: detected]
    #[arg(long, ignore_case = true)]
    api: Option<Api>,
    /// Use this model instead of the one that the request names
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// How long an exec: strategy may take to make a plan [default: 10s]
    #[arg(long, env = "PLEAT_STRATEGY_TIMEOUT", value_name = "TIME", value_parser = values::duration)]
    strategy_timeout: Option<std::time::Duration>,
    #[command(flatten)]
    places: FileFlags,
    #[command(flatten)]
    thresholds: ThresholdFlags,
}

pub fn run(arguments: &CompactArguments, strategies: Strategies) -> anyhow::Result<()> {
    super::log_only_warnings();
    let config = Config::for_reading(arguments.places.clone())?;
    let strategy = strategy(arguments, &config, strategies)?;
    let thresholds = arguments.thresholds.over(config.thresholds, &Origins::default())?;
    let engine = Arc::new(Engine::new(MEMORY_BYTES, false));
    let RequestFile { scan, unrecorded, .. } = request_file::read(&arguments.file, arguments.api, &engine.memo)?;

    let name = arguments.model.as_ref().unwrap_or(&scan.options.model);
    let mut model = config.model(name, "", &catalogue_file::load(&config.data_dir));
    model.settings.window = arguments.window.or(model.settings.window);
    let counter = model.counter(scan.api);
    let context = Context {
        default_id: arguments.file.display().to_string(),
        window: scan.options.window,
        budget: arguments.budget.or(config.budget),
        thresholds,
        conventions: config.conventions.clone(),
        ..Context::offline(Arc::new(model), strategy, Trigger::Window)
    };
    let received = engine.memo.read(scan, &counter);
    request_file::check_roles(&arguments.file, &received)?;

    let (compaction, outgoing) = Compaction::decide_offline(&engine, received, context, Need::meet_offline);
    let line_end = if std::io::stdout().is_terminal() { "\n" } else { "" };
    super::print(&(String::from_utf8_lossy(&outgoing.pieces.concat()) + line_end))?;
    if unrecorded > 0 {
        eprintln!("note: the transcript lacks the system prompt or the tools, so the real request would be larger");
    }
    eprintln!("{}", outcome(&compaction)?);
    Ok(())
}

fn strategy(
    arguments: &CompactArguments,
    config: &Config,
    mut strategies: Strategies,
) -> anyhow::Result<NamedStrategy> {
    let timeout = arguments.strategy_timeout.unwrap_or(config.strategy_timeout);
    let (name, setting) = match &arguments.strategy {
        Some(name) => (name, "--strategy".to_owned()),
        None => (&config.strategy, config.origins.name("strategy")),
    };
    strategies.configure(&config.strategies, timeout)?;
    let strategy = strategies.resolve(name, &setting, timeout)?;
    ensure!(
        !strategy.needs_a_model(),
        "summarize needs a model, but `pleat compact` never calls one; choose another --strategy"
    );
    Ok(strategy)
}

/// Describes what was done to the request. It fails if the request still does not fit.
fn outcome(compaction: &Compaction) -> anyhow::Result<String> {
    let request = compaction.request();
    let size = grouped(request.size());
    let done = match compaction.made() {
        Some(made) => format!("cut from about {} to {size} tokens", grouped(made.before)),
        None => format!("not cut: about {size} tokens"),
    };
    match request.ceiling() {
        None => Ok(format!("{done}, and the model's window is not known; set --window or --budget")),
        Some(ceiling) if request.size() > ceiling => {
            bail!(
                "{done}, which is over the limit of {}; raise --window or --budget, or shorten the system prompt or the tools",
                grouped(ceiling)
            )
        }
        Some(ceiling) => Ok(format!("{done} (the limit is {})", grouped(ceiling))),
    }
}
