//! A temporary file for a harness to read during one run. It can hold a key, so each run deletes the files that killed
//! runs left behind.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::Path;

use tempfile::{NamedTempFile, TempPath};

use crate::files::is_private;

const PREFIX: &str = "pleat-";
/// The suffix of the lock file. The harness may replace the scratch file, so that file cannot hold the lock itself.
const LOCK_SUFFIX: &str = ".in-use";

/// A scratch file and its lock file. Both are deleted when this is dropped.
pub struct ScratchFile {
    path: TempPath,
    lock_path: TempPath,
    lock: File,
}

impl ScratchFile {
    /// Writes a new file that only the user can read.
    pub fn write(folder: &Path, suffix: &str, text: &str) -> io::Result<Self> {
        let mut file = tempfile::Builder::new().prefix(PREFIX).suffix(suffix).tempfile_in(folder)?;
        // The lock file gets its name only once it is locked. Otherwise another run could mistake it for a leftover.
        let lock = NamedTempFile::new_in(folder)?;
        lock.as_file().lock()?;
        let mut lock_path = file.path().as_os_str().to_owned();
        lock_path.push(LOCK_SUFFIX);
        let lock = lock.persist(&lock_path)?;
        file.write_all(text.as_bytes())?;
        Ok(Self { path: file.into_temp_path(), lock_path: TempPath::try_from_path(lock_path)?, lock })
    }

    /// Takes ownership of the scratch files that this user's killed runs left in the folder.
    pub fn leftovers(folder: &Path) -> Vec<Self> {
        let take_over = |entry: std::fs::DirEntry| {
            let name = entry.file_name().into_string().ok()?;
            let guarded = name.strip_suffix(LOCK_SUFFIX).filter(|name| name.starts_with(PREFIX))?;
            let lock_path = Some(entry.path()).filter(|path| is_private(path))?;
            let lock = File::options().read(true).write(true).open(&lock_path).ok()?;
            lock.try_lock().ok()?;
            let path = TempPath::try_from_path(folder.join(guarded)).ok()?;
            Some(Self { path, lock_path: TempPath::try_from_path(lock_path).ok()?, lock })
        };
        std::fs::read_dir(folder).into_iter().flatten().flatten().filter_map(take_over).collect()
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Writes a note into the lock file, for the run that takes over if this one is killed.
    pub fn write_note(&mut self, note: &[u8]) -> io::Result<()> {
        self.lock.rewind()?;
        self.lock.write_all(note)?;
        self.lock.set_len(note.len() as u64)
    }

    pub fn read_note(&mut self) -> io::Result<Vec<u8>> {
        let mut note = Vec::new();
        self.lock.rewind()?;
        self.lock.read_to_end(&mut note).map(|_| note)
    }

    /// Keeps the file on disk for a later run to take over.
    pub fn leave(mut self) {
        self.path.disable_cleanup(true);
        self.lock_path.disable_cleanup(true);
    }
}
