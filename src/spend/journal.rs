//! The journal, where a record goes first: one `write` to a local file, which survives SIGKILL and waits for no
//! database.
//!
//! A file's writer holds its lock. Any process that can take the lock moves the lines into the store and deletes the
//! file. The store ignores a record that it already has, so doing that twice is harmless.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use super::{JournalLine, RoundTrip};
use pleat_wire::prices::Money;

/// The format's version is part of the name, so an older pleat leaves a newer one's files alone.
const RECORDS: &str = "v1-jsonl";
/// The extension of the files with the [estimates of calls in flight](super::in_flight). Their lines have the same
/// format.
pub(super) const ESTIMATES: &str = "v1-in-flight";
const BATCH: usize = 500;
/// While the disk cannot be written, this many records wait in memory. Later ones reach only the log and the metrics.
const MAX_IN_MEMORY: usize = 50_000;
/// A file is closed at this size, so that a backlog is booked in small steps. Limits count a file twice while it is
/// being booked.
const MAX_FILE_BYTES: u64 = 4 << 20;
/// The pseudo-path of the records that wait in memory.
pub(super) const IN_MEMORY: &str = "";

pub(super) struct Journal {
    folder: PathBuf,
    open: Mutex<Option<LockedFile>>,
    /// The files that have been written to since the last sync.
    unsynced: Mutex<HashSet<PathBuf>>,
    unwritten: Mutex<Vec<JournalLine>>,
    /// The records that did not fit in memory either.
    dropped: Mutex<LostRecords>,
}

/// A new file in the journal's folder, whose lock this process holds.
pub(super) struct LockedFile {
    file: File,
    pub path: PathBuf,
    pub length: u64,
}

/// Round-trips that are in neither the store nor the journal.
#[derive(Clone, Default)]
pub struct LostRecords {
    pub count: u64,
    pub cost: Money,
}

/// A journal file that is being read for booking.
pub(super) struct WaitingFile {
    path: PathBuf,
    lines: io::Split<BufReader<File>>,
    /// Nobody writes to the file any more, and this process holds its lock.
    is_closed: bool,
    unreadable: Vec<u8>,
}

impl LockedFile {
    pub fn create(folder: &Path, extension: &str) -> io::Result<Self> {
        crate::files::create_private_folder(folder)?;
        let path = folder.join(format!("{}-{}.{extension}", crate::runtime::now(), crate::runtime::short_id()));
        let file = crate::files::private_options().write(true).create_new(true).open(&path)?;
        file.lock()?;
        Ok(Self { file, path, length: 0 })
    }

    /// Appends lines. After a failure the file may end in half a line, so it is not returned for further use.
    pub fn append(mut self, lines: &[u8]) -> io::Result<Self> {
        self.file.write_all(lines).inspect_err(|_| {
            if self.length == 0 {
                let _ = std::fs::remove_file(&self.path);
            }
        })?;
        Ok(Self { length: self.length + lines.len() as u64, ..self })
    }
}

impl std::fmt::Display for LostRecords {
    fn fmt(&self, text: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (records, are) = if self.count == 1 { ("record", "is") } else { ("records", "are") };
        write!(
            text,
            "{} {records} ({}) {are} lost and not in the ledger, because neither the store nor the data folder could \
             be written",
            pleat_wire::numbers::grouped(self.count),
            self.cost
        )
    }
}

impl LostRecords {
    fn add(&mut self, trip: &RoundTrip) {
        self.count += u64::from(!trip.is_blank());
        self.cost = self.cost + trip.cost.unwrap_or_default();
    }
}

impl JournalLine {
    pub(super) fn to_bytes(&self) -> io::Result<Vec<u8>> {
        let mut line = Vec::with_capacity(2048);
        serde_json::to_writer(&mut line, self)?;
        line.push(b'\n');
        Ok(line)
    }
}

impl Journal {
    pub fn new(folder: PathBuf) -> Self {
        let (open, unsynced, unwritten, dropped) = Default::default();
        Self { folder, open, unsynced, unwritten, dropped }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Writes a record. `count` is called with the record's location before anyone can book it from there.
    pub fn append(&self, entry: JournalLine, count: impl Fn(&Path, &JournalLine)) -> io::Result<()> {
        self.write(&entry, |file| count(file, &entry)).inspect_err(|_| {
            let mut unwritten = self.unwritten.lock();
            count(Path::new(IN_MEMORY), &entry);
            if unwritten.len() < MAX_IN_MEMORY {
                unwritten.push(entry);
            } else {
                self.dropped.lock().add(&entry.trip);
            }
        })
    }

    fn write(&self, entry: &JournalLine, when_written: impl FnOnce(&Path)) -> io::Result<()> {
        let line = entry.to_bytes()?;
        let mut open = self.open.lock();
        let usable = open.take().filter(|file| file.length < MAX_FILE_BYTES);
        let file = usable.map_or_else(|| LockedFile::create(&self.folder, RECORDS), Ok)?.append(&line)?;
        when_written(&file.path);
        self.unsynced.lock().insert(file.path.clone());
        *open = Some(file);
        Ok(())
    }

    /// Syncs the written files to disk. A file that no longer exists has already been booked.
    pub fn sync(&self) {
        let paths = std::mem::take(&mut *self.unsynced.lock());
        let mut files: Vec<File> = paths.iter().filter_map(|path| File::open(path).ok()).collect();
        if !files.is_empty() {
            // A new file's name is durable only once its folder is synced too.
            files.extend(File::open(&self.folder));
        }
        if let Err(error) = files.iter().try_for_each(File::sync_all) {
            tracing::warn!("cannot sync the journal in {}: {error}", self.folder.display());
        }
    }

    /// Closes the current file, so that it can be booked and deleted.
    pub fn rotate(&self) {
        self.open.lock().take();
    }

    /// Lists the journal's files, oldest first. Estimates come last, after the real records that may replace them.
    pub fn paths(&self) -> Vec<PathBuf> {
        let paths = std::fs::read_dir(&self.folder).into_iter().flatten().flatten().map(|entry| entry.path());
        let is_journal = |path: &PathBuf| path.extension().is_some_and(|it| it == RECORDS || it == ESTIMATES);
        let mut paths: Vec<PathBuf> = paths.filter(is_journal).collect();
        paths.sort_by_cached_key(|path| (has_estimates(path), path.clone()));
        paths
    }

    /// Returns a batch of the oldest records that wait in memory. They stay there until [`Journal::forget_unwritten`].
    pub fn unwritten(&self) -> Vec<JournalLine> {
        self.unwritten.lock().iter().take(BATCH).cloned().collect()
    }

    /// Drops records from memory once they are booked. `when_none_is_left` runs before any new record can be added.
    pub fn forget_unwritten(&self, count: usize, when_none_is_left: impl FnOnce()) {
        let mut unwritten = self.unwritten.lock();
        unwritten.drain(..count);
        if unwritten.is_empty() {
            when_none_is_left();
        }
    }

    /// Moves the records that wait in memory to a file, if the disk can be written again. `count` is called for each.
    pub fn retry_unwritten(&self, count: impl Fn(&Path, &JournalLine), when_none_is_left: impl Fn()) {
        loop {
            let batch = self.unwritten();
            let written = batch.iter().take_while(|line| self.write(line, |file| count(file, line)).is_ok()).count();
            if written == 0 {
                return;
            }
            self.forget_unwritten(written, &when_none_is_left);
        }
    }

    /// Logs each record that is still only in memory when the process ends, and returns the total that is lost.
    pub fn give_up_unwritten(&self) -> Option<LostRecords> {
        let mut lost = self.dropped.lock().clone();
        for JournalLine { trip, .. } in self.unwritten.lock().drain(..).filter(|line| !line.trip.is_blank()) {
            tracing::error!("the record {} of client '{}' is lost: {trip}", trip.id, trip.client);
            lost.add(&trip);
        }
        (lost.count > 0).then_some(lost)
    }
}

fn has_estimates(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == ESTIMATES)
}

impl WaitingFile {
    /// Opens a file for booking. With `with_open`, that includes a file of records that is still being written.
    /// Estimates are booked only after their process has died.
    pub fn open(path: PathBuf, with_open: bool) -> Option<Self> {
        let file = File::open(&path).ok()?;
        // A new, empty file may not have been locked by its writer yet.
        let is_new = file.metadata().is_ok_and(|it| {
            it.len() == 0 && it.modified().is_ok_and(|at| at.elapsed().is_ok_and(|age| age.as_secs() < 10))
        });
        // A running process releases the lock on its estimates after deleting their file, so check that it still
        // exists.
        let is_closed = !is_new && file.try_lock().is_ok() && path.exists();
        let lines = BufReader::new(file).split(b'\n');
        let is_wanted = is_closed || (with_open && !has_estimates(&path));
        is_wanted.then_some(Self { path, lines, is_closed, unreadable: Vec::new() })
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// The next records, or `None` at the end.
    pub fn next_batch(&mut self) -> Option<Vec<JournalLine>> {
        let mut batch = Vec::new();
        while batch.len() < BATCH {
            let line = match self.lines.next() {
                Some(Ok(line)) => line,
                Some(Err(_)) => {
                    // Keep the file, so that it is tried again.
                    self.is_closed = false;
                    return None;
                }
                None => break,
            };
            match serde_json::from_slice::<JournalLine>(&line) {
                Ok(record) if !record.trip.is_blank() || record.denials.is_some() => batch.push(record),
                _ if line.trim_ascii().is_empty() => {}
                _ => self.unreadable.extend(line.into_iter().chain([b'\n'])),
            }
        }
        Some(batch).filter(|batch| !batch.is_empty())
    }

    /// Deletes a file whose records are stored, after saving any unreadable lines in a file of their own.
    pub fn retire(self) {
        if !self.is_closed {
            return;
        }
        // A torn estimate is no loss, because the previous estimate still counts.
        if !self.unreadable.is_empty() && !has_estimates(&self.path) {
            let aside = self.path.with_extension("unreadable");
            if let Err(error) = crate::files::write_whole(&aside, &self.unreadable) {
                return tracing::error!(
                    "{} has lines that cannot be read, and pleat cannot set it aside: {error:#}",
                    self.path.display()
                );
            }
            tracing::error!(
                "some lines of the journal cannot be read, and are missing from all totals; see {}",
                aside.display()
            );
        }
        let _ = std::fs::remove_file(&self.path);
    }
}
