//! What the operator should hear once, and not on every request.

use parking_lot::Mutex;

/// Clients' words are in them, so their number is bounded.
const MOST_NOTES: usize = 256;

#[derive(Default)]
pub struct Notes(Mutex<Vec<String>>);

impl Notes {
    /// Logs it, unless it has been said.
    pub fn say(&self, note: String) {
        let mut said = self.0.lock();
        if said.len() < MOST_NOTES && !said.contains(&note) {
            tracing::warn!("{note}");
            said.push(note);
        }
    }

    /// Oldest first.
    pub fn said(&self) -> Vec<String> {
        self.0.lock().clone()
    }
}
