//! Reads Harbor's results: a folder for each trial, with `result.json` and the agent's trajectory.

use std::path::Path;

use anyhow::Context;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Map, Value};

use super::trial::Trial;
use crate::files;

const RESULT_FILE: &str = "result.json";
/// Harbor's own agents use the trial's name with this suffix as their session id.
const SESSION_ENDING: &str = "__agent";

#[derive(Deserialize)]
struct TrialResult {
    task_name: String,
    trial_name: String,
    verifier_result: Option<VerifierResult>,
    exception_info: Option<IgnoredAny>,
    step_results: Option<Vec<TaskStepResult>>,
}

#[derive(Deserialize)]
struct VerifierResult {
    rewards: Option<Map<String, Value>>,
}

#[derive(Deserialize)]
struct TaskStepResult {
    exception_info: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct Trajectory {
    session_id: String,
}

/// Whether this is a trial's folder. A job's folder has a result file too, but without a trial's name in it.
pub(super) fn is_trial(folder: &Path) -> bool {
    // The files of an interrupted trial can be missing or incomplete.
    let names_a_trial = |name: &str| {
        let text = files::read_text(&folder.join(name)).unwrap_or_default();
        match serde_json::from_str::<Map<String, Value>>(&text) {
            Ok(fields) => fields.contains_key("trial_name"),
            Err(_) => text.contains("\"task_name\"") && !text.contains("\"n_total_trials\""),
        }
    };
    folder.join("trial.log").is_file() || [RESULT_FILE, "config.json"].into_iter().any(names_a_trial)
}

/// If `file` is a result file, returns the folder of its trial or job.
pub(super) fn folder_of(file: &Path) -> Option<&Path> {
    let folder = file.parent().filter(|_| file.ends_with(RESULT_FILE))?;
    Some(if folder.as_os_str().is_empty() { Path::new(".") } else { folder })
}

pub(super) fn read(folder: &Path) -> anyhow::Result<Trial> {
    let path = folder.join(RESULT_FILE);
    anyhow::ensure!(path.exists(), "it has no {RESULT_FILE}, so it has not ended");
    let result: TrialResult =
        serde_json::from_str(&files::read_text(&path)?).with_context(|| format!("its {RESULT_FILE} is damaged"))?;
    let rewards = result.verifier_result.and_then(|it| it.rewards).unwrap_or_default();
    let mut scores: Vec<_> = rewards.into_iter().filter_map(|(name, value)| Some((name, value.as_f64()?))).collect();
    scores.sort_by_key(|(name, _)| name != "reward");
    let has_failed_step = result.step_results.iter().flatten().any(|step| step.exception_info.is_some());
    let mut sessions = vec![result.trial_name.clone() + SESSION_ENDING, result.trial_name];
    sessions.extend(sessions_in_trajectories(folder));
    Ok(Trial {
        place: folder.display().to_string(),
        task: result.task_name,
        scores,
        has_error: result.exception_info.is_some() || has_failed_step,
        sessions,
        ..Trial::default()
    })
}

/// Returns the trial's session for a session that is a part of it. Terminus appends to the id after it summarises its
/// history.
pub(super) fn whole_session(session: &str) -> Option<&str> {
    session.rfind(&format!("{SESSION_ENDING}-")).map(|start| &session[..start + SESSION_ENDING.len()])
}

/// Reads the session ids from the trajectories. An installed agent, such as Claude Code, chooses its own id. A task
/// with several steps has a folder for each.
fn sessions_in_trajectories(folder: &Path) -> impl Iterator<Item = String> {
    let entries = walkdir::WalkDir::new(folder).max_depth(4).sort_by_file_name().into_iter().flatten();
    entries.filter(|entry| entry.path().ends_with("agent/trajectory.json")).filter_map(|entry| {
        let trajectory: Trajectory = serde_json::from_str(&files::read_text(entry.path()).ok()?).ok()?;
        Some(trajectory.session_id)
    })
}
