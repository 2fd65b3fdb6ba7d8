//! `pleat compare`: replays saved conversations under several strategies, and compares their cost and loss.

mod json;
mod live;
mod settings;
mod text;

use std::path::PathBuf;

use anyhow::ensure;
use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use rayon::prelude::*;

use super::table::plain;
use crate::config::{Config, FileFlags};
use crate::lab::live::Live;
use crate::lab::{Corpus, ReplayModels, Run, SavedConversation, Score, Script, Setting, Total};
use crate::registry::catalogue_file;
use crate::strategy::Strategies;
use crate::ui::{LabConversation, LabReport};

pub const EXAMPLES: &str = "Examples:
  pleat compare ~/.claude/projects
  pleat compare ~/.codex/sessions
  pleat compare saved/ --window 32k --strategy fold --set whole-steps=1,3,8 --html lab.html
  pleat compare saved/ --window 32k --strategy fold,summarize --live llamacpp --max-usd 2";

#[derive(Args)]
pub struct CompareArguments {
    /// Transcripts, saved requests or recordings: files or folders, plain, gzip or zstd
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Count and price as this model [default: the one that the file's usage names; for a file without usage, o200k_base
    /// at $3.00 input, $15.00 output, $0.30 cache read and $3.75 cache write per million tokens]
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// Print JSON, with the figures of each conversation
    #[arg(long)]
    json: bool,
    /// Also write a web page, which includes the conversations' text
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Also write one line of JSON for each step and setting, with the text that the model was missing
    #[arg(long, value_name = "FILE")]
    steps: Option<PathBuf>,
    #[command(flatten)]
    places: FileFlags,
    #[command(flatten)]
    sweep: settings::Sweep,
    #[command(flatten)]
    live: live::LiveFlags,
}

struct Comparison<'a> {
    arguments: &'a CompareArguments,
    corpus: &'a Corpus,
    settings: &'a [Setting],
    bench: &'a ReplayModels,
}

/// One conversation, with a score for each setting.
struct Replayed<'a> {
    saved: &'a SavedConversation,
    scores: Vec<Score>,
    /// For each setting, the reasons why steps failed or needed a fallback.
    fault_reasons: Vec<Vec<String>>,
    /// See [`Script::steps_owed_to_pleat`].
    steps_owed_to_pleat: Option<usize>,
    step_lines: String,
    page: Option<LabConversation>,
}

/// Everything that the comparison reports.
struct Findings<'a> {
    comparison: &'a Comparison<'a>,
    replayed: Vec<Replayed<'a>>,
    /// The total of each setting.
    totals: Vec<Total>,
    live: Option<live::LiveFindings>,
}

pub fn run(arguments: &CompareArguments, strategies: Strategies) -> anyhow::Result<()> {
    super::log_only_warnings();
    let config = Config::for_reading(arguments.places.clone())?;
    let strategies = arguments.sweep.strategies(&config, strategies, arguments.live.is_on())?;
    let thresholds = arguments.sweep.thresholds(&config)?;
    let endpoint = arguments.live.endpoint(&config)?;
    let catalogue = catalogue_file::load(&config.data_dir);
    let conventions = config.conventions.clone();
    let bench = ReplayModels::new(
        arguments.model.clone(),
        conventions,
        Box::new(move |name| config.model(name, "", &catalogue)),
    )?;
    let corpus = read_corpus(&arguments.paths)?;
    let settings = arguments.sweep.settings(&strategies, &thresholds, &corpus);

    let comparison = Comparison { arguments, corpus: &corpus, settings: &settings, bench: &bench };
    let (replayed, live) = match endpoint {
        Some(endpoint) => live::compare(&comparison, endpoint).map(|(replayed, live)| (replayed, Some(live)))?,
        None => (comparison.replay(None)?, None),
    };
    let scores = |setting: usize| replayed.iter().map(|it| &it.scores[setting]).collect();
    let totals = Total::of_each(&(0..settings.len()).map(scores).collect::<Vec<_>>());
    let findings = Findings { comparison: &comparison, replayed, totals, live };
    // Write the files even if printing fails, as it does when a reader closes the pipe early.
    let printed = super::print(&if arguments.json { json::results(&findings) } else { text::results(&findings) });
    findings.write_files().and(printed)
}

fn read_corpus(paths: &[PathBuf]) -> anyhow::Result<Corpus> {
    let corpus = Corpus::read(paths)?;
    for skipped in &corpus.skipped {
        eprintln!("{}", plain(&format!("skipped {}: {}", skipped.path, skipped.error)));
    }
    corpus.torn.iter().for_each(|torn| super::request_file::warn_of_torn_lines(&torn.path, &torn.lines));
    ensure!(
        !corpus.conversations.is_empty(),
        "there is no conversation to replay; name transcripts or saved requests, or folders with them"
    );
    Ok(corpus)
}

fn progress_bar(doing: &str, length: usize) -> anyhow::Result<ProgressBar> {
    let style = ProgressStyle::with_template(&format!("{doing} {{bar:40}} {{percent}}%, {{eta}} left"))?;
    Ok(ProgressBar::new(length as u64).with_style(style))
}

impl<'a> Comparison<'a> {
    fn replay(&self, live: Option<&Live<'_>>) -> anyhow::Result<Vec<Replayed<'a>>> {
        let conversations = &self.corpus.conversations;
        let progress = progress_bar("replaying", conversations.iter().map(SavedConversation::steps).sum())?;
        let replay = |saved| self.replay_one(saved, live).inspect(|_| progress.inc(saved.steps() as u64));
        let replayed = conversations.par_iter().with_max_len(1).map(replay).collect();
        progress.finish_and_clear();
        replayed
    }

    fn replay_one(&self, saved: &'a SavedConversation, live: Option<&Live<'_>>) -> anyhow::Result<Replayed<'a>> {
        let script = Script::new(saved, self.bench)?;
        let replay = |(index, setting)| script.replay(setting, self.bench, live.map(|live| live.probe(index)));
        let runs: Vec<Run> = self.settings.par_iter().enumerate().map(replay).collect::<Result<_, _>>()?;
        let with_lines = self.settings.iter().zip(&runs).filter(|_| self.arguments.steps.is_some());
        Ok(Replayed {
            saved,
            steps_owed_to_pleat: script.steps_owed_to_pleat,
            step_lines: with_lines.map(|(setting, run)| json::step_lines(saved, setting, run)).collect(),
            page: self.arguments.html.is_some().then(|| LabConversation::new(&script, &runs)).transpose()?,
            fault_reasons: runs.iter().map(|run| run.fault_reasons().collect()).collect(),
            scores: runs.into_iter().map(|run| run.score).collect(),
        })
    }
}

impl Findings<'_> {
    fn write_files(self) -> anyhow::Result<()> {
        let Comparison { arguments, settings, .. } = self.comparison;
        if let Some(path) = &arguments.steps {
            let lines: String = self.replayed.iter().map(|it| &*it.step_lines).collect();
            crate::files::write_whole(path, lines.as_bytes())?;
        }
        if let Some(path) = &arguments.html {
            let report = LabReport {
                settings,
                totals: &self.totals,
                notes: text::notes(&self),
                live: self.live.as_ref().map(|live| &live.figures[..]),
                conversations: self.replayed.iter().filter_map(|it| it.page.as_ref()).collect(),
            };
            crate::files::write_whole(path, report.render()?.as_bytes())?;
            eprintln!("wrote {}", path.display());
        }
        Ok(())
    }
}
