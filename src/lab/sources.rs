//! Finds and reads the user's saved requests, recordings and harness transcripts.

use std::path::{Path, PathBuf};

use anyhow::Context;
use bytes::Bytes;
use serde::Serialize;

use crate::files::LossyText;
use pleat_wire::transcript::{self, Records, Transcript};

const ENDINGS: [&str; 3] = [".json", ".jsonl", ".traj"];
const PACKED_ENDINGS: [&str; 2] = [".gz", ".zst"];
/// The endings of the metadata files that harnesses keep beside their transcripts.
const METADATA_FILES: [&str; 10] = [
    "/sessions-index.json",
    ".meta.json",
    "/history.jsonl",
    "/session_index.jsonl",
    "/logs.json",
    "/settings.json",
    "/projects.json",
    "/ui_messages.json",
    "/task_metadata.json",
    "/context_history.json",
];
const METADATA_FOLDERS: [&str; 2] = ["tool-results", "memory"];

#[derive(Serialize)]
pub struct Skipped {
    pub path: String,
    pub error: String,
}

pub struct SavedFile {
    pub transcripts: Vec<Transcript>,
    pub torn_lines: Vec<usize>,
}

impl Skipped {
    pub(super) fn new(path: &Path, error: &anyhow::Error) -> Self {
        Self { path: path.display().to_string(), error: format!("{error:#}") }
    }
}

/// Lists the named files and everything in the named folders. A file that will not be read is returned as an error.
pub(super) fn find(paths: &[PathBuf]) -> anyhow::Result<Vec<Result<PathBuf, Skipped>>> {
    let mut found = Vec::new();
    for named in paths {
        std::fs::metadata(named).with_context(|| format!("cannot read {}", named.display()))?;
        for entry in walkdir::WalkDir::new(named)
            .follow_links(true)
            .sort_by_file_name()
            .into_iter()
            .filter_entry(|it| it.depth() == 0 || it.file_name() != ".git")
        {
            match entry {
                Err(error) => found.push(Err(Skipped {
                    path: error.path().unwrap_or(named).display().to_string(),
                    error: error.io_error().map_or_else(|| error.to_string(), ToString::to_string),
                })),
                Ok(entry) if entry.file_type().is_dir() => {}
                Ok(entry) if entry.depth() == 0 => found.push(Ok(entry.into_path())),
                Ok(entry) if entry.file_type().is_file() && stem(entry.path()).is_some() => {
                    found.push(Ok(entry.into_path()));
                }
                Ok(entry) if entry.path().extension().is_some_and(|ending| ending == "eval") => {
                    let error = anyhow::anyhow!("it is an Inspect log, which `pleat outcomes` reads");
                    found.push(Err(Skipped::new(entry.path(), &error)));
                }
                Ok(entry) => {
                    let error = anyhow::anyhow!(
                        "it is not a .json, .jsonl or .traj file; to read it anyway, pass its own path"
                    );
                    found.push(Err(Skipped::new(entry.path(), &error)));
                }
            }
        }
    }
    Ok(found)
}

/// Whether a file without a conversation is metadata of a harness or the system, and so needs no warning.
pub(super) fn is_metadata(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
    let folder = path.parent().and_then(Path::file_name).unwrap_or_default();
    name.starts_with('.')
        || METADATA_FILES.iter().any(|ending| format!("/{name}").ends_with(ending))
        || METADATA_FOLDERS.iter().any(|known| folder == *known)
}

/// The file's name without its extensions, or `None` if they are not those of a saved conversation.
pub(super) fn stem(path: &Path) -> Option<String> {
    let name = path.file_name()?.to_string_lossy();
    let lower = name.to_ascii_lowercase();
    let unpacked = PACKED_ENDINGS.iter().find_map(|ending| lower.strip_suffix(ending)).unwrap_or(&lower);
    let stem = ENDINGS.iter().find_map(|ending| unpacked.strip_suffix(ending))?;
    name.get(..stem.len()).map(str::to_owned)
}

pub fn parse(file: LossyText) -> anyhow::Result<SavedFile> {
    anyhow::ensure!(!file.text.trim().is_empty(), "it is empty");
    let encoding = file.check();
    let records = Records::of(&Bytes::from(file.text));
    // A line torn in the middle of a character is reported as a torn line, and not as bad encoding.
    if !records.as_ref().is_ok_and(|records| !records.torn_lines.is_empty()) {
        encoding?;
    }
    let records = records?;
    Ok(SavedFile { transcripts: transcript::read(&records)?, torn_lines: records.torn_lines })
}
