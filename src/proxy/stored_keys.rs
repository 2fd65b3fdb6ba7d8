//! Follows the keys and grants that `pleat keys` stores, and notes when each key is used.
//!
//! A request is checked against memory. The store is asked every second whether anything has changed, and at once for a
//! key that is not known yet.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::StatusCode;
use parking_lot::Mutex;
use pleat_wire::time::{MINUTE, Millis};

use super::error::Rejection;
use super::settings::{LiveSettings, Settings};
use crate::config::{Outage, Secret};
use crate::runtime::{blocking, now};
use crate::spend::Accounting;
use crate::store::{self, Store, StoredKeys, save_key_uses};

/// In the journal's folder: what a server last read, for one that starts while the store is down.
const FILE_NAME: &str = "keys.v1.json";
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// Under `--store-outage refuse`, no key is taken that may have been revoked longer ago than this.
const LONGEST_LAG: Duration = Duration::from_secs(4);
const REQUEST_WAIT: Duration = Duration::from_secs(3);
/// A key's last use is stored to within this.
const USE_INTERVAL: Millis = MINUTE;

pub struct KeyFollower {
    settings: Arc<LiveSettings>,
    store: Arc<Store>,
    file: PathBuf,
    /// One reading at a time serves all who wait. This holds whether the last one has failed.
    reading: tokio::sync::Mutex<bool>,
    /// When the last reading that succeeded began.
    read_at: Mutex<Option<Instant>>,
    /// The uses of the last minute.
    uses: Mutex<HashMap<Secret, KeyUse>>,
}

struct KeyUse {
    at: Millis,
    is_stored: bool,
}

impl KeyFollower {
    pub fn new(settings: Arc<LiveSettings>, accounting: &Accounting) -> Self {
        let file = accounting.ledger.folder().join(FILE_NAME);
        if settings.get().config.takes_stored_keys
            && crate::files::is_private(&file)
            && let Ok(saved) = serde_json::from_slice(&std::fs::read(&file).unwrap_or_default())
        {
            settings.take_keys(saved);
        }
        let (reading, read_at, uses) = Default::default();
        Self { settings, store: accounting.store().clone(), file, reading, read_at, uses }
    }

    /// The settings by which to judge a request that has these keys of the form that `pleat keys` makes.
    pub async fn settings_for(&self, offered: &[Secret]) -> Result<Arc<Settings>, Rejection> {
        let settings = self.settings.get();
        if offered.is_empty() || !settings.config.takes_stored_keys {
            return Ok(settings);
        }
        let is_known = |settings: &Settings, key: &Secret| settings.client_with(key).is_some();
        let is_stale = || self.read_at.lock().is_none_or(|at| at.elapsed() > LONGEST_LAG);
        let has_known_key = offered.iter().any(|key| is_known(&settings, key));
        if !has_known_key || (settings.config.store_outage == Outage::Refuse && is_stale()) {
            let read = async { tokio::time::timeout(REQUEST_WAIT, self.catch_up()).await.is_ok_and(|it| it.is_ok()) };
            // Where no client is named, the key is most likely meant for a pleat further on.
            if (self.store.is_backing_off() || !read.await) && settings.roster.names_clients() {
                let message = "pleat cannot check this key, because its store is down; try again later";
                return Err(Rejection::new(StatusCode::SERVICE_UNAVAILABLE, "store_down", message));
            }
        }
        let settings = self.settings.get();
        for key in offered.iter().filter(|key| settings.client_with(key).is_some_and(|client| client.is_ok())) {
            self.uses.lock().entry(key.clone()).or_insert_with(|| KeyUse { at: now(), is_stored: false });
        }
        Ok(settings)
    }

    /// Runs for as long as the proxy does. The store has logged each fault.
    pub async fn keep_up(self: Arc<Self>) {
        // A store that is slow to take writes must not hold up a revocation.
        let polling = async {
            loop {
                tokio::time::sleep(POLL_INTERVAL).await;
                if self.settings.get().roster.names_clients() {
                    let _ = self.catch_up().await;
                }
            }
        };
        let saving = async {
            loop {
                tokio::time::sleep(POLL_INTERVAL).await;
                let _ = self.save_uses().await;
            }
        };
        tokio::join!(polling, saving);
    }

    /// Takes in every change that was made before this call.
    pub async fn catch_up(&self) -> store::Result<()> {
        let asked = Instant::now();
        let mut has_failed = self.reading.lock().await;
        if !self.settings.get().config.takes_stored_keys || self.read_at.lock().is_some_and(|at| at >= asked) {
            return Ok(());
        }
        let began = Instant::now();
        let mut connection = self.store.connect_for_keys(std::mem::replace(&mut *has_failed, true)).await?;
        if StoredKeys::read_version(&mut connection).await? != self.settings.get().roster.stored.version {
            let stored = StoredKeys::read(&mut connection).await?;
            blocking(|| {
                self.save_copy(&stored);
                self.settings.take_keys(stored);
            });
        }
        (*has_failed, *self.read_at.lock()) = (false, Some(began));
        Ok(())
    }

    pub async fn save_uses(&self) -> store::Result<()> {
        let unstored: Vec<(Secret, Millis)> = {
            let mut uses = self.uses.lock();
            uses.retain(|_, it| !it.is_stored || now() - it.at < USE_INTERVAL);
            uses.iter().filter(|(_, it)| !it.is_stored).map(|(key, it)| (key.clone(), it.at)).collect()
        };
        if unstored.is_empty() {
            return Ok(());
        }
        let rows = unstored.iter().map(|(key, at)| (key.stored(), *at)).collect();
        save_key_uses(&mut self.store.connect_fail_fast().await?, rows).await?;
        let mut uses = self.uses.lock();
        unstored.iter().for_each(|(key, _)| uses.get_mut(key).into_iter().for_each(|it| it.is_stored = true));
        Ok(())
    }

    fn save_copy(&self, stored: &StoredKeys) {
        let json = serde_json::to_vec(stored).unwrap_or_default();
        if let Err(error) = crate::files::write_whole(&self.file, &json) {
            // An older copy could have a key that has been revoked since.
            let _ = std::fs::remove_file(&self.file);
            tracing::warn!("the clients' keys would not outlast a restart while the store is down: {error:#}");
        }
    }
}
