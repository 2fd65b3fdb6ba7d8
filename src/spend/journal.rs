//! Where a record goes first: one `write` to a local file, which outlives SIGKILL and waits for no database.
//!
//! A file's writer holds its lock. Whoever can take the lock moves the lines into the store and deletes the file.
//! The store ignores a record that it has already, so doing so twice does no harm.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use super::JournalLine;

/// The format's version is part of the name, so an older pleat leaves a newer one's files alone.
const EXTENSION: &str = "v1-jsonl";
const BATCH: usize = 500;
/// While the disk takes nothing, this many records wait in memory. Later ones reach only the log and the metrics.
const MOST_IN_MEMORY: usize = 50_000;

pub(super) struct Journal {
    folder: PathBuf,
    open: Mutex<Option<File>>,
    unwritten: Mutex<Vec<JournalLine>>,
}

impl Journal {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, open: Mutex::default(), unwritten: Mutex::default() }
    }

    pub fn append(&self, entry: JournalLine) -> io::Result<()> {
        let mut line = Vec::with_capacity(2048);
        serde_json::to_writer(&mut line, &entry)?;
        line.push(b'\n');
        let mut open = self.open.lock();
        // After a failed write the file may end in half a line, so it is not written to again.
        let written =
            open.take().map_or_else(|| self.create(), Ok).and_then(|mut file| file.write_all(&line).map(|()| file));
        written.map(|file| *open = Some(file)).inspect_err(|_| {
            let mut unwritten = self.unwritten.lock();
            if unwritten.len() < MOST_IN_MEMORY {
                unwritten.push(entry);
            }
        })
    }

    fn create(&self) -> io::Result<File> {
        crate::files::create_private_folder(&self.folder)?;
        let name = format!("{}-{}.{EXTENSION}", crate::runtime::now(), crate::runtime::short_id());
        let file = File::create_new(self.folder.join(name))?;
        file.lock()?;
        Ok(file)
    }

    /// Closes the file that is being written, so that it can be drained.
    pub fn rotate(&self) {
        self.open.lock().take();
    }

    /// Hands all waiting records to `store`, in batches. `with_open` includes the files that are still being written.
    pub fn drain<E>(&self, with_open: bool, mut store: impl FnMut(&[JournalLine]) -> Result<(), E>) -> Result<(), E> {
        let paths = std::fs::read_dir(&self.folder).into_iter().flatten().flatten().map(|entry| entry.path());
        let mut paths: Vec<PathBuf> = paths.filter(|path| path.extension().is_some_and(|it| it == EXTENSION)).collect();
        paths.sort();
        for (file, path) in paths.iter().filter_map(|path| Some((File::open(path).ok()?, path))) {
            // A file that is new and empty may not have been locked by its writer yet.
            let is_new = file.metadata().is_ok_and(|it| {
                it.len() == 0 && it.modified().is_ok_and(|at| at.elapsed().is_ok_and(|age| age.as_secs() < 10))
            });
            let is_closed = !is_new && file.try_lock().is_ok();
            if !is_closed && !with_open {
                continue;
            }
            let unreadable = drain_file(&file, &mut store)?;
            if let Some(unreadable) = unreadable.filter(|_| is_closed) {
                retire(path, &unreadable);
            }
        }
        let unwritten = std::mem::take(&mut *self.unwritten.lock());
        let stored = unwritten.chunks(BATCH).try_for_each(store);
        stored.inspect_err(|_| self.unwritten.lock().extend(unwritten))
    }
}

/// Returns the lines that are not records, or `None` if the file could not be read to its end.
fn drain_file<E>(file: &File, store: &mut impl FnMut(&[JournalLine]) -> Result<(), E>) -> Result<Option<Vec<u8>>, E> {
    let mut lines = BufReader::new(file).split(b'\n').peekable();
    let mut unreadable = Vec::new();
    while lines.peek().is_some() {
        let mut batch = Vec::new();
        for line in lines.by_ref().take(BATCH) {
            let Ok(line) = line else { return Ok(None) };
            match serde_json::from_slice::<JournalLine>(&line) {
                Ok(entry) if !entry.trip.id.is_empty() => batch.push(entry),
                _ if line.trim_ascii().is_empty() => {}
                _ => unreadable.extend(line.into_iter().chain([b'\n'])),
            }
        }
        store(&batch)?;
    }
    Ok(Some(unreadable))
}

/// Deletes a file whose records are stored, once its other lines are safe in a file of their own.
fn retire(path: &Path, unreadable: &[u8]) {
    if !unreadable.is_empty() {
        let aside = path.with_extension("unreadable");
        if let Err(error) = crate::files::write_whole(&aside, unreadable) {
            return tracing::error!("{} has lines that cannot be read, and stays: {error:#}", path.display());
        }
        tracing::error!("some lines of the journal cannot be read, and are in no sum; see {}", aside.display());
    }
    let _ = std::fs::remove_file(path);
}
