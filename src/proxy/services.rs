//! The services that every round-trip uses, whether a client or pleat itself started it.

use std::sync::Arc;

use super::background::BackgroundResponses;
use super::objects::Objects;
use super::pauses::Pauses;
use super::projects::Projects;
use crate::config::Config;
use crate::notes::Notes;
use crate::registry::Registry;
use crate::runtime::Tasks;
use crate::spend::Accounting;

pub struct TripServices {
    pub accounting: Arc<Accounting>,
    pub models: Arc<Registry>,
    pub objects: Arc<Objects>,
    pub background: Arc<BackgroundResponses>,
    pub pauses: Pauses,
    pub projects: Projects,
    pub notes: Arc<Notes>,
    /// The tasks that record round-trips whose client has left.
    pub late_records: Tasks,
}

impl TripServices {
    pub fn new(config: &Config, accounting: Arc<Accounting>, notes: Arc<Notes>) -> Self {
        let store = accounting.store();
        let models = Arc::new(Registry::new(config.data_dir.clone(), store.clone(), notes.clone()));
        let objects = Arc::new(Objects::new(store.clone()));
        Self {
            projects: Projects::default(),
            background: Arc::new(BackgroundResponses::new(accounting.clone(), models.clone(), objects.clone())),
            pauses: Pauses::new(config.memo_bytes / 4),
            late_records: Tasks::default(),
            accounting,
            models,
            objects,
            notes,
        }
    }
}
