//! Reads Inspect's logs: either an `.eval` file, which is a zip archive with an entry for each sample, or one JSON
//! document.

use std::io::{BufReader, Read};
use std::path::Path;
use std::sync::LazyLock;

use anyhow::Context;
use regex::Regex;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Map, Value};
use zip::ZipArchive;

use super::trial::{Caveat, LoggedCall, Trial, score_of};
use crate::files;

/// The log of an unfinished run has only the second of these entries.
const HEADER_ENTRIES: [&str; 2] = ["header.json", "_journal/start.json"];
const SESSION_HEADER: &str = "x-pleat-session";

#[derive(Deserialize)]
struct EvalLog {
    eval: EvalSpec,
    status: Option<String>,
    samples: Option<Vec<EvalSample>>,
}

#[derive(Deserialize)]
struct EvalSpec {
    task: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct EvalSample {
    id: Value,
    epoch: u64,
    scores: Option<Map<String, Value>>,
    error: Option<IgnoredAny>,
    events: Vec<EvalEvent>,
    /// The earlier attempts, which ended in an error.
    error_retries: Option<Vec<EvalSample>>,
}

/// The fields that pleat needs from any kind of event. They are untyped, because their types differ between kinds.
#[derive(Default, Deserialize)]
#[serde(default)]
struct EvalEvent {
    event: String,
    #[serde(rename = "type")]
    span_type: Value,
    timestamp: Value,
    cache: Value,
    config: Value,
    output: Value,
    call: Value,
}

/// Whether this text is one of Inspect's logs, even an incomplete one.
pub(super) fn is_log(text: &str) -> bool {
    let mut after_keys = text.split("\"eval\"").skip(1).filter_map(|rest| rest.trim_start().strip_prefix(':'));
    after_keys.any(|value| value.trim_start().starts_with('{'))
}

pub(super) fn read_json(file: &str, text: &str) -> anyhow::Result<Vec<Trial>> {
    let log: EvalLog = parse(text).context("it is JSON, but not a complete Inspect log")?;
    Ok(log.samples.iter().flatten().map(|sample| sample.trial(file, &log)).collect())
}

pub(super) fn read_archive(file: &str, path: &Path) -> anyhow::Result<Vec<Trial>> {
    let mut archive = ZipArchive::new(BufReader::new(std::fs::File::open(path)?))?;
    let header = HEADER_ENTRIES.iter().find_map(|name| archive.index_for_name(name));
    let header = header.context("it is a zip archive, but not an Inspect log; save a spreadsheet as CSV")?;
    let mut log: EvalLog = read_entry(archive.by_index(header)?)?;
    if archive.index_for_name(HEADER_ENTRIES[0]).is_none() {
        log.status = Some("started".to_owned());
    }
    let mut trials = Vec::new();
    for index in 0..archive.len() {
        let entry = archive.by_index(index)?;
        let name = String::from_utf8_lossy(entry.name_raw()).into_owned();
        if name.starts_with("samples/") && name.ends_with(".json") {
            let sample: EvalSample = read_entry(entry).with_context(|| format!("its entry {name} is damaged"))?;
            trials.push(sample.trial(file, &log));
        }
    }
    Ok(trials)
}

fn read_entry<T: DeserializeOwned>(entry: impl Read) -> anyhow::Result<T> {
    parse(&files::text_of(&files::unpack(entry, "zip")?)?)
}

/// Parses JSON after replacing `NaN` and `Infinity`, which Python writes for values such as a missing score.
fn parse<T: DeserializeOwned>(text: &str) -> anyhow::Result<T> {
    static NON_NUMBER: LazyLock<Result<Regex, regex::Error>> =
        LazyLock::new(|| Regex::new(r"([:,\[]\s*)(?:NaN|-?Infinity)(?-u:\b)"));
    Ok(serde_json::from_str(&NON_NUMBER.as_ref().map_err(Clone::clone)?.replace_all(text, "${1}null"))?)
}

impl EvalSample {
    fn trial(&self, file: &str, log: &EvalLog) -> Trial {
        let id = self.id.as_str().map_or_else(|| self.id.to_string(), str::to_owned);
        let attempts = || self.error_retries.iter().flatten().chain([self]);
        let calls = || attempts().flat_map(Self::agent_calls);
        let caveats = [
            (attempts().count() > 1).then_some(Caveat::Retried),
            log.status.as_ref().filter(|status| *status != "success").map(|_| Caveat::OfUnfinishedRun),
        ];
        Trial {
            caveats: caveats.into_iter().flatten().collect(),
            place: format!("{file}, sample {id}, epoch {}", self.epoch),
            task: format!("{}/{id}", log.eval.task),
            scores: self.scores.iter().flatten().flat_map(|(name, score)| scores_in(name, &score["value"])).collect(),
            has_error: self.error.is_some(),
            sessions: calls().filter_map(EvalEvent::session).collect(),
            calls: calls().filter_map(EvalEvent::logged_call).collect(),
            ..Trial::default()
        }
    }

    /// The calls that reached a model before scoring began. A grader's cost is not part of the task's cost.
    fn agent_calls(&self) -> impl Iterator<Item = &EvalEvent> {
        let before_scoring = self.events.iter().take_while(|event| event.span_type != "scorers");
        before_scoring.filter(|event| event.event == "model" && event.cache != "read")
    }
}

impl EvalEvent {
    fn session(&self) -> Option<String> {
        let mut headers = self.config["extra_headers"].as_object()?.iter();
        headers.find(|(name, _)| name.eq_ignore_ascii_case(SESSION_HEADER))?.1.as_str().map(str::to_owned)
    }

    fn logged_call(&self) -> Option<LoggedCall> {
        let at = self.timestamp.as_str().and_then(|text| text.parse::<jiff::Timestamp>().ok());
        // Older versions of Inspect keep the id only in the raw response.
        let id = self.output["response_id"].as_str().or(self.call["response"]["id"].as_str());
        Some(LoggedCall {
            response_id: id?.to_owned(),
            at: at.map(|at| at.as_millisecond()),
            total_tokens: self.output["usage"]["total_tokens"].as_u64(),
        })
    }
}

/// Reads a score. A scorer that returns several values yields one score for each, named `scorer/key`.
fn scores_in(name: &str, value: &Value) -> Vec<(String, f64)> {
    let score = match value {
        Value::Object(values) => {
            return values.iter().flat_map(|(key, value)| scores_in(&format!("{name}/{key}"), value)).collect();
        }
        Value::String(text) => score_of(text),
        Value::Bool(is_solved) => Some(u8::from(*is_solved).into()),
        other => other.as_f64(),
    };
    score.map(|score| (name.to_owned(), score)).into_iter().collect()
}
