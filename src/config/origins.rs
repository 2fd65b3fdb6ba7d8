//! Remembers which settings came from the file, so that an error names each one the way the user wrote it.

use std::collections::BTreeSet;
use std::path::PathBuf;

#[derive(Clone, Default)]
pub struct Origins {
    pub file: Option<PathBuf>,
    /// The file's top-level keys that no flag or variable has overridden.
    pub(super) keys_of_file: BTreeSet<String>,
}

impl Origins {
    /// Notes that a flag or a variable has set `key`.
    pub fn override_key(&mut self, key: &str) {
        self.keys_of_file.remove(key);
    }

    /// Names a setting for an error: as a key of the file if its value is from there, and otherwise as a flag.
    pub fn name(&self, key: &str) -> String {
        match self.file.as_ref().filter(|_| self.keys_of_file.contains(key)) {
            Some(file) => format!("`{key}` in {}", file.display()),
            None => format!("--{}", key.replace('_', "-")),
        }
    }
}
