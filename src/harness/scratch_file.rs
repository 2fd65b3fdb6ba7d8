//! A file for a harness to read during one run. It can hold a key, so the next run deletes what a killed one left.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use tempfile::{NamedTempFile, TempPath};

use crate::files::is_locked;

const PREFIX: &str = "pleat-";
/// The harness may replace the file, so the lock is on another, whose name ends in this.
const LOCK_SUFFIX: &str = ".in-use";

pub struct ScratchFile {
    path: TempPath,
    _lock: (TempPath, File),
}

impl ScratchFile {
    /// Only the user can read it.
    pub fn write(folder: &Path, suffix: &str, text: &str) -> io::Result<Self> {
        delete_leftovers(folder);
        let mut file = tempfile::Builder::new().prefix(PREFIX).suffix(suffix).tempfile_in(folder)?;
        // It gets its name only once it is locked, or another run could take it for a leftover.
        let lock = NamedTempFile::new_in(folder)?;
        lock.as_file().lock()?;
        let mut lock_path = file.path().as_os_str().to_owned();
        lock_path.push(LOCK_SUFFIX);
        let lock = lock.persist(&lock_path)?;
        file.write_all(text.as_bytes())?;
        Ok(Self { path: file.into_temp_path(), _lock: (TempPath::try_from_path(lock_path)?, lock) })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

fn delete_leftovers(folder: &Path) {
    for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        let guarded = name.strip_suffix(LOCK_SUFFIX).filter(|name| name.starts_with(PREFIX));
        if let Some(guarded) = guarded.filter(|_| !is_locked(&entry.path())) {
            let _ = std::fs::remove_file(folder.join(guarded));
            let _ = std::fs::remove_file(entry.path());
        }
    }
}
