//! Finds the project of a request to the user's own service, where there is no `pleat run` to supply the working
//! folder.

use moka::sync::Cache;
use pleat_wire::working_folder_name;

use super::headers::label;

const MAX_SESSIONS: u64 = 10_000;

/// Remembers each session's first project, so that its side jobs and subagents get the same one.
pub struct Projects {
    by_session: Cache<String, String>,
}

impl Default for Projects {
    fn default() -> Self {
        Self { by_session: Cache::new(MAX_SESSIONS) }
    }
}

impl Projects {
    pub fn of_session(&self, session: &str) -> Option<String> {
        self.by_session.get(session)
    }

    pub fn of(&self, session: Option<&str>, body: &[u8]) -> Option<String> {
        let named = || label(&working_folder_name(body)?);
        match session {
            Some(session) => self.by_session.optionally_get_with_by_ref(session, named),
            None => named(),
        }
    }
}
