//! Keeps this server's copy of the keys and grants from `pleat keys` up to date, and records when each key is used.
//!
//! Requests are checked against memory. The store is polled for changes every second, and at once when a request has a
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

/// A copy of the keys, in the journal's folder, for a server that starts while the store is down.
const FILE_NAME: &str = "keys.v1.json";
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// With `--store-outage refuse`, keys are accepted only if the store was read at most this long ago.
const MAX_LAG: Duration = Duration::from_secs(4);
const REQUEST_WAIT: Duration = Duration::from_secs(3);
/// The time of a key's last use is stored with this precision.
const USE_INTERVAL: Millis = MINUTE;

pub struct KeyFollower {
    settings: Arc<LiveSettings>,
    store: Arc<Store>,
    file: PathBuf,
    /// Lets one read of the store serve all waiting requests. The value is true if the last read failed.
    reading: tokio::sync::Mutex<bool>,
    /// When the last successful read began.
    read_at: Mutex<Option<Instant>>,
    /// The keys that were used in the last minute.
    uses: Mutex<HashMap<Secret, KeyUse>>,
}

struct KeyUse {
    at: Millis,
    is_stored: bool,
}

impl KeyFollower {
    pub fn new(settings: Arc<LiveSettings>, accounting: &Accounting) -> Self {
        let file = accounting.ledger.folder().join(FILE_NAME);
        if settings.get().config.uses_stored_keys
            && crate::files::is_private(&file)
            && let Ok(saved) = serde_json::from_slice(&std::fs::read(&file).unwrap_or_default())
        {
            settings.set_stored_keys(saved);
        }
        let (reading, read_at, uses) = Default::default();
        Self { settings, store: accounting.store().clone(), file, reading, read_at, uses }
    }

    /// Returns the settings against which to check a request. `offered` has its keys that look like those of `pleat
    /// keys add`; for an unknown one, the store is read first.
    pub async fn settings_for(&self, offered: &[Secret]) -> Result<Arc<Settings>, Rejection> {
        let settings = self.settings.get();
        if offered.is_empty() || !settings.config.uses_stored_keys {
            return Ok(settings);
        }
        let is_known = |settings: &Settings, key: &Secret| settings.client_with(key).is_some();
        let is_stale = || self.read_at.lock().is_none_or(|at| at.elapsed() > MAX_LAG);
        let has_known_key = offered.iter().any(|key| is_known(&settings, key));
        if !has_known_key || (settings.config.store_outage == Outage::Refuse && is_stale()) {
            let read = async { tokio::time::timeout(REQUEST_WAIT, self.catch_up()).await.is_ok_and(|it| it.is_ok()) };
            // If this server has no named clients, the key is probably meant for an upstream pleat, so let it pass.
            if (self.store.is_backing_off() || !read.await) && settings.roster.has_named_clients() {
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

    /// Polls for changes and saves the keys' uses, for as long as the proxy runs. The store logs its own errors.
    pub async fn keep_up(self: Arc<Self>) {
        // These are separate loops, so that slow writes cannot delay a revocation.
        let polling = async {
            loop {
                tokio::time::sleep(POLL_INTERVAL).await;
                if self.settings.get().roster.has_named_clients() {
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

    /// Loads every change that was made before this call.
    pub async fn catch_up(&self) -> store::Result<()> {
        let asked = Instant::now();
        let mut has_failed = self.reading.lock().await;
        if !self.settings.get().config.uses_stored_keys || self.read_at.lock().is_some_and(|at| at >= asked) {
            return Ok(());
        }
        let began = Instant::now();
        let mut connection = self.store.connect_for_keys(std::mem::replace(&mut *has_failed, true)).await?;
        if StoredKeys::read_version(&mut connection).await? != self.settings.get().roster.stored.version {
            let stored = StoredKeys::read(&mut connection).await?;
            blocking(|| {
                self.save_copy(&stored);
                self.settings.set_stored_keys(stored);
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
            // Remove the older copy, which could contain a key that has since been revoked.
            let _ = std::fs::remove_file(&self.file);
            tracing::warn!(
                "cannot save a copy of the clients' keys, so they will not work if pleat restarts while the store is \
                 down: {error:#}"
            );
        }
    }
}
