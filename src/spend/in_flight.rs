//! Keeps a cost estimate for each call in flight, in a file that survives SIGKILL.
//!
//! The provider bills a call even if pleat dies in the middle of it. This process holds the file's lock, and any
//! process that finds the file unlocked books its lines like other records. An estimate may stay in the file for a
//! while after its call has ended, because the real record takes precedence.

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;

use parking_lot::Mutex;

use super::JournalLine;
use super::journal::{ESTIMATES, LockedFile};

pub(super) struct InFlight {
    folder: PathBuf,
    state: Mutex<OpenEstimates>,
}

#[derive(Default)]
struct OpenEstimates {
    /// The latest estimate for each call, by the call's id.
    estimates: HashMap<String, InFlightEstimate>,
    file: Option<LockedFile>,
}

struct InFlightEstimate {
    record_id: String,
    line: Vec<u8>,
}

impl InFlight {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, state: Mutex::default() }
    }

    /// Writes a call's estimate, which replaces any earlier one.
    pub fn note(&self, call: &str, estimate: &JournalLine) -> io::Result<()> {
        let line = estimate.to_bytes()?;
        let mut state = self.state.lock();
        let record_id = estimate.trip.id.clone();
        let earlier = state.estimates.insert(call.to_owned(), InFlightEstimate { record_id, line: line.clone() });
        // If the record's id has changed, rewrite the file: no real record would ever replace an estimate under the old
        // id.
        let has_new_id = earlier.is_some_and(|earlier| earlier.record_id != estimate.trip.id);
        let Some(file) = state.file.take_if(|_| !has_new_id) else { return self.rewrite(&mut state) };
        let path = file.path.clone();
        // A failed append releases the lock, so delete the file before it is mistaken for a dead process's.
        state.file = Some(file.append(&line).inspect_err(|_| _ = std::fs::remove_file(path))?);
        Ok(())
    }

    pub fn end(&self, call: &str) {
        self.state.lock().estimates.remove(call);
    }

    /// Rewrites the file once most of it is outdated, and deletes it when no call is in flight.
    pub fn compact(&self) -> io::Result<()> {
        let mut state = self.state.lock();
        let current: usize = state.estimates.values().map(|estimate| estimate.line.len()).sum();
        let is_outdated = state.file.as_ref().map_or(current > 0, |file| file.length > 2 * current as u64);
        if is_outdated { self.rewrite(&mut state) } else { Ok(()) }
    }

    fn rewrite(&self, state: &mut OpenEstimates) -> io::Result<()> {
        let lines: Vec<u8> = state.estimates.values().flat_map(|estimate| &estimate.line).copied().collect();
        let new =
            (!lines.is_empty()).then(|| LockedFile::create(&self.folder, ESTIMATES)?.append(&lines)).transpose()?;
        std::mem::replace(&mut state.file, new).map_or(Ok(()), |old| std::fs::remove_file(&old.path))
    }
}
