//! The folder in which a run keeps its status, so that `pleat status` needs neither the store nor a port.

use std::fs::File;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::files::{create_private_folder, is_locked, private_options, write_whole};

/// The variable that gives a command the folder of its run.
pub const VARIABLE: &str = "PLEAT_RUN";
const RUNS: &str = "runs";
/// The run holds this file's lock until its process ends.
const LOCK: &str = "lock";
/// This file is first written only after the lock is held.
const STATUS: &str = "status.v1.json";

/// The folder that holds a run's status. It is deleted when this is dropped.
pub struct RunFolder {
    _lock: File,
    folder: TempDir,
}

impl RunFolder {
    /// Creates this run's folder, and deletes the folders that killed runs left behind.
    pub fn create(data_dir: &Path) -> anyhow::Result<Self> {
        for leftover in folders(data_dir).filter(|folder| !is_running(folder)) {
            let _ = std::fs::remove_dir_all(leftover);
        }
        let runs = std::path::absolute(data_dir.join(RUNS))?;
        create_private_folder(&runs)?;
        let folder = tempfile::Builder::new().prefix("run-").tempdir_in(runs)?;
        let lock = private_options().write(true).create_new(true).open(folder.path().join(LOCK))?;
        lock.lock()?;
        Ok(Self { _lock: lock, folder })
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    pub fn write_status(&self, status: &impl serde::Serialize) -> anyhow::Result<()> {
        write_whole(&self.path().join(STATUS), &serde_json::to_vec(status)?)
    }
}

/// The folders of the runs that are still going, most recently active first.
pub fn live(data_dir: &Path) -> Vec<PathBuf> {
    let changed_at = |folder: &PathBuf| folder.join(STATUS).metadata().and_then(|status| status.modified()).ok();
    let mut live: Vec<PathBuf> = folders(data_dir).filter(|folder| is_running(folder)).collect();
    live.sort_by_cached_key(|folder| std::cmp::Reverse(changed_at(folder)));
    live
}

/// Reads a run's status. `None` once the run has ended.
pub fn read_status<Status: serde::de::DeserializeOwned>(folder: &Path) -> Option<Status> {
    let text = std::fs::read(folder.join(STATUS)).ok().filter(|_| is_running(folder))?;
    serde_json::from_slice(&text).ok()
}

fn folders(data_dir: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = std::fs::read_dir(data_dir.join(RUNS)).into_iter().flatten().flatten();
    entries.map(|entry| entry.path()).filter(|folder| folder.join(STATUS).exists())
}

fn is_running(folder: &Path) -> bool {
    is_locked(&folder.join(LOCK))
}
