//! `pleat outcomes`: joins a benchmark's results to the ledger, and compares its arms.

use std::path::PathBuf;
use std::sync::Arc;

use clap::Args;
use pleat_wire::numbers::{counted, grouped};

use super::ledger::{self, TimeFlags};
use super::table::{columns, percent, plain};
use crate::benchmark::{self, ArmFigures, ArmKey, Results, Study};
use crate::config::{Config, FileFlags};

pub const EXAMPLES: &str = "\
Examples:
  pleat outcomes results.csv                         Columns: session, task, solved
  pleat outcomes logs/ --html outcomes.html          Inspect's logs, with a chart
  pleat outcomes jobs/first jobs/second --by model   Two of Harbor's jobs";

const MAX_UNJOINED_SHOWN: usize = 20;

#[derive(Args)]
pub struct OutcomesArguments {
    /// CSV files, Inspect's logs or their folder, or Harbor's job folders
    #[arg(required = true, value_name = "FILE")]
    paths: Vec<PathBuf>,
    /// Group the trials into arms by: strategy, model, tag, harness, upstream, client, team, project, file, or a column
    /// of the CSV file; separate several with commas
    #[arg(long, default_value = "strategy", value_delimiter = ',', value_name = "WHAT")]
    by: Vec<String>,
    /// The arm that the others are compared with [default: the first trial's arm]
    #[arg(long, value_name = "ARM")]
    against: Option<String>,
    /// The scorer or reward that tells whether a task is solved [default: the first]
    #[arg(long, value_name = "NAME")]
    score: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Also write a self-contained web page with a chart
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[command(flatten)]
    time: TimeFlags,
    #[command(flatten)]
    places: FileFlags,
}

pub fn run(arguments: &OutcomesArguments) -> anyhow::Result<()> {
    super::log_only_warnings();
    let config = Arc::new(Config::for_reading(arguments.places.clone())?);
    let selection = arguments.time.selection(&config)?;
    let results = Results::read(&arguments.paths, arguments.score.as_deref())?;
    let by = arguments.by.iter().map(|word| ArmKey::new(word, &results)).collect::<anyhow::Result<Vec<_>>>()?;
    let joined = ledger::read(&config, async |store| {
        benchmark::join(&mut store.connect().await?, &selection, &results, &by).await
    })?;
    let study = Study::new(joined, arguments.against.as_deref())?;
    // Write the page even if printing fails, as it does when a reader closes the pipe early.
    let printed = super::print(&if arguments.json {
        serde_json::to_string_pretty(&study)? + "\n"
    } else {
        text(&study, arguments)
    });
    if let Some(path) = &arguments.html {
        crate::files::write_whole(path, crate::ui::outcomes_page(&study)?.as_bytes())?;
        eprintln!("wrote {}", path.display());
    }
    printed
}

fn text(study: &Study, arguments: &OutcomesArguments) -> String {
    let verdicts = study.arms.iter().filter_map(|arm| Some(&arm.paired.as_ref()?.verdict));
    let sentences: String = verdicts.chain(&study.notes).map(|sentence| plain(sentence) + "\n").collect();
    let parts = [arms(study, &arguments.by.join(" / ")), differences(study), sentences, unjoined(study)];
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n")
}

fn arms(study: &Study, title: &str) -> String {
    let titles = [title, "tasks", "solved", "share", "cost", "per solved task", "steps", "cuts"].map(str::to_owned);
    let row = |(arm, [cost, per_solved]): (&ArmFigures, [String; 2])| {
        let solved = format!("{} of {}", grouped(arm.solved as u64), grouped(arm.trials as u64));
        let [tasks, steps, cuts] = [arm.tasks as u64, arm.steps, arm.cuts].map(grouped);
        vec![arm.name.clone(), tasks, solved, percent(arm.solved_share()), cost, per_solved, steps, cuts]
    };
    let rows = study.arms.iter().zip(study.amounts()).map(row);
    columns(&[titles.to_vec()].into_iter().chain(rows).collect::<Vec<_>>(), |column| column > 0)
}

fn differences(study: &Study) -> String {
    let [first, others @ ..] = &study.arms[..] else { return String::new() };
    let titles = [&format!("against {}", first.name), "tasks", "solved (95% interval)", "cost", "per solved task"];
    let row = |arm: &ArmFigures| {
        let paired = arm.paired.as_ref()?;
        let cells = paired.figures().map(|(difference, unit)| match difference {
            Some(it) => {
                let interval = it.interval_text(100.0, 1).map(|interval| format!(" ({interval})"));
                format!("{}{unit}{}", it.text(100.0, 1), interval.unwrap_or_default())
            }
            None => "-".to_owned(),
        });
        Some([arm.name.clone(), grouped(paired.tasks as u64)].into_iter().chain(cells).collect())
    };
    let rows: Vec<Vec<String>> =
        [titles.map(str::to_owned).to_vec()].into_iter().chain(others.iter().filter_map(row)).collect();
    if others.is_empty() { String::new() } else { columns(&rows, |column| column > 0) }
}

fn unjoined(study: &Study) -> String {
    let all = &study.unjoined;
    if all.is_empty() {
        return String::new();
    }
    let mut text = format!("{} could not be matched to the ledger:\n", counted(all.len(), "trial"));
    for trial in all.iter().take(MAX_UNJOINED_SHOWN) {
        text += &(plain(&format!("  {}: {}", trial.place, trial.reason)) + "\n");
    }
    if all.len() > MAX_UNJOINED_SHOWN {
        text += &format!("  and {} more, which --json lists\n", all.len() - MAX_UNJOINED_SHOWN);
    }
    text
}
