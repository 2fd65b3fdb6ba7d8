//! `pleat compare`

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use pleat_strategies::{Thresholds, Tokens, Trigger};
use rayon::prelude::*;
use serde_json::{Value, json};

use super::table::{columns, percent};
use crate::config::{Config, Places, flags};
use crate::lab::{self, Bench, Run, Score, Script, Setting};
use crate::models::{Catalogue, Viewpoint};
use crate::prices::{Money, Prices, Rate};
use crate::spend::grouped;
use crate::strategy::Strategies;
use crate::ui::LabReport;

/// Input, output, cache read and cache write, in dollars per million tokens, when no model is named.
const USUAL_PRICES: [f64; 4] = [3.0, 15.0, 0.3, 3.75];
const USUAL_WINDOW: Tokens = 32_768;

#[derive(Args)]
pub struct Arguments {
    /// Requests, recordings, and transcripts of Claude Code or Codex; files or folders, plain or gzip
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// The strategies to try: names, separated by commas, or one exec:COMMAND each time
    #[arg(long, value_name = "NAME", default_value = "fold,truncate,mask,drop")]
    strategy: Vec<String>,
    /// The triggers to try
    #[arg(long, value_name = "window|cost|off", value_delimiter = ',', value_parser = flags::trigger, default_value = "window")]
    trigger: Vec<Trigger>,
    /// The windows to try, or `none` [default: 32768; none with --trigger cost or --budget]
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = window)]
    window: Vec<Window>,
    /// The budgets to try
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = flags::tokens)]
    budget: Vec<Tokens>,
    /// What a cut for cost keeps [default: as for `serve`]
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = flags::tokens)]
    keep: Vec<Tokens>,
    /// The share of the room at which a cut for the window is due [default: as for `serve`]
    #[arg(long, value_name = "PERCENT", value_delimiter = ',', value_parser = flags::percent)]
    cut_at: Vec<u64>,
    /// The share of the room that it keeps [default: as for `serve`]
    #[arg(long, value_name = "PERCENT", value_delimiter = ',', value_parser = flags::percent)]
    cut_to: Vec<u64>,
    /// Count and price as this model [default: o200k_base at $3 in, $15 out, $0.30 to read and $3.75 to write]
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// The time that an exec: strategy has for a plan [default: 10s]
    #[arg(long, env = "PLEAT_STRATEGY_TIMEOUT", value_name = "TIME", value_parser = flags::duration)]
    strategy_timeout: Option<std::time::Duration>,
    /// Print JSON, with the figures of each conversation
    #[arg(long)]
    json: bool,
    /// Also write one self-contained page. It holds the text of the conversations
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[command(flatten)]
    places: Places,
}

#[derive(Clone, Copy)]
struct Window(Option<Tokens>);

/// One conversation, with a run for each setting.
struct Replayed {
    name: String,
    scores: Vec<Score>,
    page: Option<crate::ui::LabConversation>,
}

fn window(text: &str) -> Result<Window, String> {
    if text.trim().eq_ignore_ascii_case("none") { Ok(Window(None)) } else { flags::tokens(text).map(Some).map(Window) }
}

pub fn run(arguments: &Arguments, strategies: Strategies) -> anyhow::Result<()> {
    super::start_warning();
    let config = Config::for_reading(arguments.places.clone())?;
    let settings = settings(arguments, &config, strategies)?;
    let bench = bench(arguments, &config)?;
    let files = lab::find(&arguments.paths)?;
    let progress = ProgressBar::new((files.len() * settings.len()) as u64);
    progress.set_style(ProgressStyle::with_template("replaying {bar:40} {percent}%, {eta} left")?);
    let replay = |path: &PathBuf| {
        let replayed = replay_file(path, &settings, &bench, arguments.html.is_some());
        progress.inc(settings.len() as u64);
        replayed.inspect_err(|error| progress.suspend(|| eprintln!("skipped {}: {error:#}", path.display())))
    };
    let outcomes: Vec<_> = files.par_iter().with_max_len(1).map(replay).collect();
    progress.finish_and_clear();
    let failures = files.iter().zip(&outcomes).filter_map(|(path, outcome)| Some((path, outcome.as_ref().err()?)));
    let skipped: Value = failures
        .map(|(path, error)| json!({"path": path.display().to_string(), "error": format!("{error:#}")}))
        .collect();
    let replayed: Vec<Replayed> = outcomes.into_iter().flatten().flatten().collect();
    ensure!(
        !replayed.is_empty(),
        "there is no conversation to replay; name .json or .jsonl files, or folders with them"
    );

    let totals: Vec<Score> =
        (0..settings.len()).map(|setting| replayed.iter().map(|it| &it.scores[setting]).sum()).collect();
    let text = if arguments.json {
        as_json(&settings, &totals, &replayed, &skipped)
    } else {
        table(&settings, &totals, replayed.len())
    };
    super::print(&text)?;
    arguments.html.as_ref().map_or(Ok(()), |path| {
        let conversations = replayed.into_iter().filter_map(|it| it.page).collect();
        crate::files::write_whole(
            path,
            LabReport { settings: &settings, totals: &totals, conversations }.render()?.as_bytes(),
        )
    })
}

fn replay_file(path: &Path, settings: &[Setting], bench: &Bench, for_page: bool) -> anyhow::Result<Vec<Replayed>> {
    let (scripts, faults): (Vec<_>, Vec<_>) =
        lab::read(path)?.into_iter().map(|it| Script::new(it, bench)).partition(Result::is_ok);
    // After a harness's own compaction, the last history can be too short to replay.
    let scripts = if scripts.is_empty() { faults } else { scripts };
    let replay = |script: anyhow::Result<Script>| {
        let script = script?;
        let runs: Vec<Run> =
            settings.par_iter().map(|setting| script.replay(setting, bench)).collect::<Result<_, _>>()?;
        let page = for_page.then(|| crate::ui::LabConversation::new(&script, settings, &runs)).transpose()?;
        Ok(Replayed { name: script.name, scores: runs.into_iter().map(|run| run.score).collect(), page })
    };
    scripts.into_iter().map(replay).collect()
}

fn settings(arguments: &Arguments, config: &Config, mut strategies: Strategies) -> anyhow::Result<Vec<Setting>> {
    let timeout = arguments.strategy_timeout.unwrap_or(config.strategy_timeout);
    // A stranger's file must not make `fold` mean a command. A name of its own runs only if the user asks for it.
    let is_usurper = |(name, _): &(String, String)| config.is_from_working_folder && strategies.get(name).is_some();
    let (usurpers, entries): (Vec<_>, Vec<_>) = config.strategies.iter().cloned().partition(is_usurper);
    for (name, _) in usurpers {
        tracing::warn!(
            "the pleat.toml in this folder may not redefine {name:?}; if it is yours, pass --config pleat.toml"
        );
    }
    strategies.configure(&entries, timeout)?;
    let labels = arguments
        .strategy
        .iter()
        .flat_map(|list| if list.starts_with("exec:") { vec![&**list] } else { list.split(',').collect() });
    let mut limits = Vec::new();
    for &trigger in &arguments.trigger {
        for budget in each_or_none(&arguments.budget) {
            let usual = [Window(Some(USUAL_WINDOW).filter(|_| trigger == Trigger::Window && budget.is_none()))];
            let windows = if arguments.window.is_empty() { &usual[..] } else { &arguments.window };
            limits.extend(windows.iter().map(|&Window(window)| (trigger, budget, window)));
        }
    }
    let all_thresholds = thresholds(arguments, config)?;
    let mut settings = Vec::new();
    for label in labels {
        let strategy = strategies.resolve(label, timeout)?;
        ensure!(!strategy.needs_a_model(), "summarize cannot be replayed, as no model is there to write its summaries");
        for &(trigger, budget, window) in &limits {
            settings.extend(all_thresholds.iter().map(|&thresholds| Setting {
                label: label.trim().to_owned(),
                strategy: strategy.clone(),
                trigger,
                thresholds,
                window,
                budget,
            }));
        }
    }
    Ok(settings)
}

fn thresholds(arguments: &Arguments, config: &Config) -> anyhow::Result<Vec<Thresholds>> {
    let set = config.thresholds;
    let mut all = Vec::new();
    for keep in each_or_none(&arguments.keep) {
        for cut_at in each_or_none(&arguments.cut_at) {
            for cut_to in each_or_none(&arguments.cut_to) {
                let cut_to = cut_to.or(cut_at.is_none().then_some(set.cut_to));
                all.push(flags::thresholds(keep.or(Some(set.keep)), cut_at.or(Some(set.cut_at)), cut_to)?);
            }
        }
    }
    Ok(all)
}

fn each_or_none(values: &[u64]) -> Vec<Option<u64>> {
    if values.is_empty() { vec![None] } else { values.iter().copied().map(Some).collect() }
}

fn bench(arguments: &Arguments, config: &Config) -> anyhow::Result<Bench> {
    let model = arguments.model.clone().unwrap_or_default();
    let prices = match &arguments.model {
        None => Prices::from_parts(std::array::from_fn(|part| USUAL_PRICES.get(part).copied().map(Rate::per_million))),
        Some(name) => {
            let known = config.model(name, "", &Catalogue::load(&config.data_dir));
            known.facts(crate::wire::Api::Chat, Viewpoint::default()).prices("", 0)
        }
    };
    let prices = prices
        .with_context(|| format!("invalid value '{model}' for --model: it has no price; set one under [models]"))?;
    Ok(Bench { model, prices, conventions: config.conventions.clone() })
}

fn as_json(settings: &[Setting], totals: &[Score], replayed: &[Replayed], skipped: &Value) -> String {
    let with = |mut head: Value, score: &Score| {
        if let (Some(head), Value::Object(figures)) = (head.as_object_mut(), json!(score.figures())) {
            head.extend(figures);
        }
        head
    };
    let results = settings.iter().zip(totals).enumerate().map(|(index, (setting, total))| {
        let head = json!({
            "strategy": setting.label,
            "trigger": setting.trigger.name(),
            "window": setting.window,
            "budget": setting.budget,
            "keep": setting.thresholds.keep,
            "cut_at": setting.thresholds.cut_at,
            "cut_to": setting.thresholds.cut_to,
        });
        let mut result = with(head, total);
        result["conversations"] = replayed.iter().map(|it| with(json!({"name": it.name}), &it.scores[index])).collect();
        result
    });
    format!("{:#}\n", json!({"results": results.collect::<Value>(), "skipped": skipped}))
}

fn table(settings: &[Setting], totals: &[Score], conversations: usize) -> String {
    let titles = [
        "strategy",
        "trigger",
        "window",
        "bill",
        "cost",
        "cached",
        "cuts",
        "starved",
        "misquoted",
        "instructions",
        "failed",
    ];
    let mut rows = vec![titles.map(str::to_owned).to_vec()];
    let mut readings =
        vec![["each cut", "markers", "forged", "voiced", "untraced", "unanswered"].map(str::to_owned).to_vec()];
    let mut notes = String::new();
    for (setting, figures) in settings.iter().zip(totals.iter().map(Score::figures)) {
        let window = setting.window.map_or("none".to_owned(), grouped)
            + &setting.budget.map(|it| format!(", budget {}", grouped(it))).unwrap_or_default()
            + &setting.own_thresholds();
        let head = [
            setting.label.clone(),
            setting.trigger.name().to_owned(),
            window,
            Money::from_usd(figures.usd).to_string(),
            format!("{:.3}", figures.cost),
        ];
        let loss = [figures.starved, figures.misquoted, figures.instructions].map(percent);
        rows.push(
            [&head[..], &[percent(figures.cached), grouped(figures.cuts)], &loss, &[grouped(figures.failed)]].concat(),
        );
        let faults = [figures.forged, figures.voiced, figures.untraced, figures.unanswered].map(percent);
        readings.push([&[setting.name(), figures.markers.to_string()], &faults[..]].concat());
        if figures.fallbacks > 0 {
            notes += &format!("{}: truncate had to take over {} of the cuts.\n", setting.name(), figures.fallbacks);
        }
    }
    let steps = grouped(totals.first().map_or(0, |total| total.figures().steps));
    let legend = "cost: the bill over that with no proxy and no window. starved: steps whose next action used something that was cut.\n\
        markers: pleat's notes in the median cut. forged: calls not shown as made. voiced: replies with words not the model's.\n\
        untraced: recent changes of which nothing shows. unanswered: cuts without the reply that the user last answered.";
    format!(
        "{}\n{}\n{notes}{steps} steps in {conversations} conversation{}.\n{legend}\n",
        columns(&rows, |column| column > 1),
        columns(&readings, |column| column > 0),
        if conversations == 1 { "" } else { "s" }
    )
}
