//! Finds the trials in the user's files and folders, and decides whether each was solved.

use std::collections::{BTreeSet, HashMap};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};

use super::trial::{Caveat, FILE_LABEL, Trial, Unjoined};
use super::{harbor, inspect, spreadsheet};
use crate::files;

#[derive(Default)]
pub struct Results {
    pub(super) trials: Vec<Trial>,
    pub(super) unjoined: Vec<Unjoined>,
    /// Caveats to print below the table.
    pub(super) notes: Vec<String>,
}

#[derive(Default)]
struct TrialFinder {
    trials: Vec<Trial>,
    unreadable: Vec<Unjoined>,
}

impl Results {
    /// Reads the trials, and judges each by the named `score` or else by the first score in its file.
    pub fn read(paths: &[PathBuf], score: Option<&str>) -> anyhow::Result<Self> {
        let mut finder = TrialFinder::default();
        for path in paths {
            let before = finder.trials.len();
            match harbor::folder_of(path).filter(|_| path.exists()).or(path.is_dir().then_some(path)) {
                Some(folder) => finder.add_folder(folder)?,
                None => finder.add(path, read_file(path)?),
            }
            let cause = finder.unreadable.last().map(|it| format!("; {}: {}", it.place, it.reason));
            ensure!(
                finder.trials.len() > before,
                "{} has no trials{}",
                path.display(),
                cause
                    .as_deref()
                    .unwrap_or("; name a CSV file, a Harbor job folder, or an Inspect log with its samples")
            );
        }
        let mut results = Self { unjoined: finder.unreadable, ..Self::default() };
        results.judge(Self::without_copies(finder.trials), score)?;
        Ok(results)
    }

    /// The names of the trials' labels.
    pub fn labels(&self) -> BTreeSet<&str> {
        self.trials.iter().flat_map(|trial| trial.labels.keys()).map(String::as_str).collect()
    }

    /// Removes duplicate trials. A file can be named twice, and Inspect copies finished samples into the log of a
    /// retry.
    fn without_copies(trials: Vec<Trial>) -> Vec<Trial> {
        let (mut distinct, mut places) = (Vec::new(), HashMap::new());
        for trial in trials {
            let scores: Vec<u64> = trial.scores.iter().map(|(_, score)| score.to_bits()).collect();
            let key = (trial.task.clone(), trial.sessions.clone(), trial.calls.clone(), scores);
            let place = *places.entry(key).or_insert(distinct.len());
            match distinct.get_mut(place).filter(|_| !trial.sessions.is_empty() || !trial.calls.is_empty()) {
                Some(Trial { caveats, .. }) => caveats.push(Caveat::ListedAgain),
                None => distinct.push(trial),
            }
        }
        distinct
    }

    fn judge(&mut self, trials: Vec<Trial>, wanted: Option<&str>) -> anyhow::Result<()> {
        // A trial that lacks its file's first score must not be judged by another score.
        let mut names: Vec<String> = Vec::new();
        let mut first_of_file = HashMap::new();
        for trial in &trials {
            let own = || trial.scores.iter().map(|(name, _)| name);
            let new: Vec<String> = own().filter(|name| !names.contains(name)).cloned().collect();
            names.extend(new);
            let best = first_of_file.entry(trial.labels.get(FILE_LABEL).cloned()).or_insert(usize::MAX);
            *best = own().filter_map(|name| names.iter().position(|it| it == name)).fold(*best, usize::min);
        }
        if let Some(wanted) = wanted {
            ensure!(names.iter().any(|it| it == wanted), "no trial has the score {wanted}; use {}", names.join(", "));
        } else if let Some((first, _)) = trials.iter().find(|it| it.scores.len() > 1).and_then(|it| it.scores.first()) {
            let others =
                names.iter().filter(|name| *name != first).map(String::as_str).collect::<Vec<_>>().join(" or ");
            self.notes.push(format!("Trials are judged by the score {first}. To use {others} instead, pass --score."));
        }
        for mut trial in trials {
            let usual = || names.get(*first_of_file.get(&trial.labels.get(FILE_LABEL).cloned())?).map(String::as_str);
            let name = wanted.or_else(usual);
            match trial.scores.iter().find(|(own, _)| Some(own.as_str()) == name).map(|(_, score)| *score) {
                _ if trial.task.is_empty() => self.unjoined.push(trial.left_out("it names no task")),
                None if !trial.has_error => self.unjoined.push(trial.left_out("it has no score")),
                Some(score) if score > 1.0 => anyhow::bail!(
                    "{} has the score {score}, but a solved task has 1; name another score with --score, or use a CSV file",
                    trial.place
                ),
                score => {
                    let is_partial = score.is_some_and(|score| score > 0.0 && score < 1.0);
                    trial.caveats.extend(score.is_none().then_some(Caveat::ErrorWithoutScore));
                    trial.caveats.extend(is_partial.then_some(Caveat::PartialScore));
                    self.trials.push(Trial { is_solved: score == Some(1.0), ..trial });
                }
            }
        }
        Ok(())
    }
}

impl TrialFinder {
    fn add(&mut self, file: &Path, trials: Vec<Trial>) {
        for mut trial in trials {
            trial.labels.entry(FILE_LABEL.to_owned()).or_insert_with(|| file.display().to_string());
            self.trials.push(trial);
        }
    }

    /// Adds the Harbor trials and Inspect logs in a folder. A damaged one is reported, and the others are still read.
    fn add_folder(&mut self, folder: &Path) -> anyhow::Result<()> {
        let mut entries = walkdir::WalkDir::new(folder).follow_links(true).sort_by_file_name().into_iter();
        while let Some(entry) = entries.next() {
            let entry = entry.with_context(|| format!("cannot read {}", folder.display()))?;
            let path = entry.path();
            let has_ending = |ending: &str| path.extension().is_some_and(|own| own.eq_ignore_ascii_case(ending));
            let (file, trials) = if entry.file_type().is_dir() && harbor::is_trial(path) {
                entries.skip_current_dir();
                (path.parent().unwrap_or(path), harbor::read(path).map(|trial| vec![trial]))
            } else if has_ending("eval") {
                (path, read_file(path))
            } else if has_ending("json")
                && let Some(text) = files::read_text(path).ok().filter(|text| inspect::is_log(text))
            {
                (path, inspect::read_json(&path.display().to_string(), &text))
            } else {
                continue;
            };
            match trials {
                Ok(trials) => self.add(file, trials),
                Err(error) => self.unreadable.push(Unjoined {
                    place: path.display().to_string(),
                    task: String::new(),
                    reason: format!("{error:#}"),
                }),
            }
        }
        Ok(())
    }
}

/// Reads an Inspect log or a CSV file, whatever its extension.
fn read_file(path: &Path) -> anyhow::Result<Vec<Trial>> {
    let name = path.display().to_string();
    let trials = if is_archive(path) {
        inspect::read_archive(&name, path)
    } else {
        let text = files::read_text(path)?;
        if text.trim_start().starts_with('{') {
            inspect::read_json(&name, &text)
        } else {
            spreadsheet::read(&name, &text)
        }
    };
    trials.with_context(|| format!("cannot read {name}"))
}

/// Whether the file is a zip archive. A pipe is not checked, since reading its start would consume it.
fn is_archive(path: &Path) -> bool {
    let mut start = [0; 4];
    path.is_file()
        && std::fs::File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
        && start == *b"PK\x03\x04"
}
