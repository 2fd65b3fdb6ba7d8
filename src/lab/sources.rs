//! Finds conversations in what users have: requests, recordings and the harnesses' transcripts.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use bytes::Bytes;

use crate::wire::json::{Cursor, Json};
use crate::wire::{Api, transcript};

/// A conversation's last request, with or without the reply to it.
pub struct Transcript {
    pub name: String,
    pub api: Api,
    pub body: Bytes,
}

/// The named files, and the JSON files in the named folders.
pub fn find(paths: &[PathBuf]) -> anyhow::Result<Vec<PathBuf>> {
    let is_json = |path: &Path| {
        let name = path.to_string_lossy().to_ascii_lowercase();
        [".json", ".jsonl"].iter().any(|ending| name.trim_end_matches(".gz").ends_with(ending))
    };
    let mut files = Vec::new();
    for path in paths {
        std::fs::metadata(path).with_context(|| format!("cannot read {}", path.display()))?;
        let found = walkdir::WalkDir::new(path).sort_by_file_name().into_iter().flatten();
        files.extend(
            found.filter(|it| !it.path().is_dir() && (it.depth() == 0 || is_json(it.path()))).map(|it| it.into_path()),
        );
    }
    Ok(files)
}

pub fn read(path: &Path) -> anyhow::Result<Vec<Transcript>> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let name = name.trim_end_matches(".gz").trim_end_matches(".jsonl").trim_end_matches(".json");
    parse(name, &crate::files::read_text(path)?.into())
}

pub fn parse(name: &str, file: &Bytes) -> anyhow::Result<Vec<Transcript>> {
    let requests = requests(file)?;
    let is_alone = requests.len() == 1;
    let named = |((api, body), number)| Transcript {
        name: if is_alone { name.to_owned() } else { format!("{name} ({number})") },
        api,
        body,
    };
    Ok(requests.into_iter().zip(1..).map(named).collect())
}

fn requests(file: &Bytes) -> anyhow::Result<Vec<(Api, Bytes)>> {
    let mut cursor = Cursor::new(file, 0);
    let mut values = Vec::new();
    while cursor.peek().is_some() {
        let start = cursor.position;
        match cursor.value() {
            Ok(list) if list.is_array() => values.extend(list.elements().iter().map(|value| file.slice(value.span()))),
            Ok(value) => values.push(file.slice(value.span())),
            // A session that is still running can end in half a line.
            Err(_) if !values.is_empty() && !file[start..].contains(&b'\n') => break,
            Err(error) => return Err(error.into()),
        }
    }
    let as_request = |value: &Bytes| {
        let (body, api) = Api::unwrap_recording(value);
        Some((api.or_else(|| Api::detect(Json::new(&body)))?, body))
    };
    if let Some(requests) = values.iter().map(as_request).collect::<Option<Vec<_>>>().filter(|all| !all.is_empty()) {
        return Ok(requests);
    }
    let records: Vec<serde_json::Value> = values.iter().filter_map(|value| Json::new(value).to_value()).collect();
    match transcript::requests(&records) {
        Some((api, requests)) => Ok(requests.iter().map(|request| (api, request.to_string().into())).collect()),
        None => {
            bail!("expected a request with `messages` or `input`, a recording, or a transcript of Claude Code or Codex")
        }
    }
}
