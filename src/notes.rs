//! Warnings that are logged once, and not on every request. The pages and the exit summary also show them.

use parking_lot::Mutex;

/// Notes can contain text from clients, so their number is bounded.
const MAX_NOTES: usize = 256;

#[derive(Default)]
pub struct Notes(Mutex<Vec<String>>);

impl Notes {
    /// Logs the note, unless it has been logged before.
    pub fn say(&self, note: String) {
        if self.remember(note.clone()) {
            tracing::warn!("{note}");
        }
    }

    /// Keeps a note without logging it, for when the log already has it in another form. Returns true if it is new.
    pub fn remember(&self, note: String) -> bool {
        let mut said = self.0.lock();
        let is_new = said.len() < MAX_NOTES && !said.contains(&note);
        said.extend(is_new.then_some(note));
        is_new
    }

    /// Removes a note whose cause is gone, so that it is logged again if the cause returns.
    pub fn retract(&self, note: &str) {
        self.0.lock().retain(|said| said != note);
    }

    /// All notes so far, oldest first.
    pub fn said(&self) -> Vec<String> {
        self.0.lock().clone()
    }
}
