//! The catalogue that a running proxy uses. While a model is missing from it, the proxy checks for a newer one.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;

use crate::registry::catalogue_file;
use crate::runtime::{blocking, now};
use pleat_engine::models::Catalogue;
use pleat_wire::time::{HOUR, Millis, SECOND};

const LOOK_EVERY: Millis = SECOND;
const FETCH_EVERY: Millis = HOUR;
/// A saved catalogue that is younger than this is not fetched again, whichever process saved it.
const FRESH_FOR: Duration = Duration::from_hours(6);

pub(super) struct CurrentCatalogue {
    data_dir: PathBuf,
    /// The catalogue, with the time at which its file was saved.
    loaded: Mutex<Option<(Arc<Catalogue>, Option<SystemTime>)>>,
    look_again_at: AtomicI64,
    fetch_again_at: AtomicI64,
}

impl CurrentCatalogue {
    pub fn new(data_dir: PathBuf) -> Self {
        Self { data_dir, loaded: Mutex::default(), look_again_at: AtomicI64::new(0), fetch_again_at: AtomicI64::new(0) }
    }

    pub fn get(&self) -> Arc<Catalogue> {
        let load = || {
            let saved_at = self.saved_at();
            (Arc::new(catalogue_file::load(&self.data_dir)), saved_at)
        };
        self.loaded.lock().get_or_insert_with(load).0.clone()
    }

    /// Picks up a newer saved catalogue, and fetches one in the background if the operator has set a `source`.
    pub fn look_for_newer(self: &Arc<Self>, source: Option<&str>) {
        let Ok(_) = take_turn(&self.look_again_at, LOOK_EVERY) else { return };
        let saved_at = self.drop_if_outdated();
        let is_fresh = saved_at.is_some_and(|at| at.elapsed().is_ok_and(|age| age < FRESH_FOR));
        let Some(source) = source.filter(|_| !is_fresh).map(str::to_owned) else { return };
        let Ok(_) = take_turn(&self.fetch_again_at, FETCH_EVERY) else { return };
        tokio::spawn(self.clone().fetch(source));
    }

    async fn fetch(self: Arc<Self>, source: String) {
        match catalogue_file::update(&source, &self.data_dir).await {
            Ok(models) => {
                self.drop_if_outdated();
                blocking(|| self.get());
                tracing::info!("fetched a catalogue of {models} models");
            }
            Err(error) => tracing::warn!("{error:#}"),
        }
    }

    /// Unloads the catalogue if its file has changed. Returns when the file was saved.
    fn drop_if_outdated(&self) -> Option<SystemTime> {
        let saved_at = self.saved_at();
        self.loaded.lock().take_if(|(_, loaded_at)| *loaded_at != saved_at);
        saved_at
    }

    fn saved_at(&self) -> Option<SystemTime> {
        catalogue_file::path(&self.data_dir).metadata().and_then(|file| file.modified()).ok()
    }
}

/// Claims a periodic job, and schedules the next run. Fails if the job is not due yet.
fn take_turn(next_at: &AtomicI64, pause: Millis) -> Result<Millis, Millis> {
    next_at.fetch_update(Relaxed, Relaxed, |due| (now() >= due).then(|| now() + pause))
}
