//! Moves records from the journal into the store, each exactly once, and rolls old ones up.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::{Mutex, Notify};

use super::booking::{LEDGER_LOCK, add_to_totals, book};
use super::journal::{Journal, WaitingFile};
use super::{Figure, JournalLine, accounts};
use crate::config::Config;
use crate::runtime::{DAY, HOUR, Millis, SECOND, aside, now};
use crate::store::{self, Store};

/// Records are gathered for this long, so that many share one transaction.
const GATHER: Duration = Duration::from_millis(250);
/// How soon a store that failed is tried again, and the journals of dead processes are found.
const RETRY: Duration = Duration::from_secs(2);
const EXPIRY_BATCH: i64 = 5000;

pub struct Ledger {
    store: Arc<Store>,
    journal: Journal,
    arrived: Notify,
    flushing: Mutex<()>,
    /// Requests depend on records being stored at once: for their budget, or to follow a conversation across replicas.
    is_awaited: AtomicBool,
    retention: AtomicI64,
}

impl Ledger {
    pub fn new(store: Arc<Store>, config: &Config) -> Self {
        // Records wait for the store that they were meant for.
        let suffix = if store.is_shared() {
            format!("-{:.12}", blake3::hash(store.name().as_bytes()).to_hex())
        } else {
            String::new()
        };
        let journal = Journal::new(config.data_dir.join(format!("journal{suffix}")));
        let ledger = Self {
            store,
            journal,
            arrived: Notify::new(),
            flushing: Mutex::new(()),
            is_awaited: AtomicBool::default(),
            retention: AtomicI64::default(),
        };
        ledger.follow(config);
        ledger
    }

    pub fn follow(&self, config: &Config) {
        let has_limits = config.clients.iter().any(|client| client.has_limits());
        self.is_awaited.store(self.store.is_shared() || has_limits, Relaxed);
        self.retention.store(config.retention_days as Millis * DAY, Relaxed);
    }

    pub fn store(&self) -> &Arc<Store> {
        &self.store
    }

    pub fn append(&self, entry: JournalLine) {
        if let Err(error) = self.journal.append(entry) {
            self.store.report(&format!("cannot write the ledger's journal, so records wait in memory: {error}"));
        }
        self.arrived.notify_one();
    }

    /// Stores what this process has recorded, and what dead ones left behind.
    pub async fn flush(&self) -> store::Result<()> {
        let _turn = self.flushing.lock().await;
        aside(async {
            // During an outage one file grows, instead of one being started for each try.
            self.drain(false).await?;
            self.journal.rotate();
            self.drain(false).await
        })
        .await
    }

    /// Also stores what running processes have recorded a moment ago.
    pub async fn flush_all(&self) -> store::Result<()> {
        let _turn = self.flushing.lock().await;
        aside(self.drain(true)).await
    }

    async fn drain(&self, with_open: bool) -> store::Result<()> {
        for path in self.journal.paths() {
            let Some(mut file) = WaitingFile::open(path, with_open) else { continue };
            while let Some(batch) = file.next_batch() {
                book(&self.store, &batch).await?;
            }
            file.retire();
        }
        while let Some(batch) = Some(self.journal.unwritten()).filter(|batch| !batch.is_empty()) {
            book(&self.store, &batch).await?;
            self.journal.forget_unwritten(batch.len());
        }
        Ok(())
    }

    /// Runs for as long as the proxy does.
    pub async fn keep_up(self: Arc<Self>) {
        let mut tidy_at = now() + 5 * SECOND;
        loop {
            let _ = tokio::time::timeout(RETRY, self.arrived.notified()).await;
            if !self.is_awaited.load(Relaxed) {
                tokio::time::sleep(GATHER).await;
            }
            let flushed = self.flush().await;
            if flushed.is_err() {
                tokio::time::sleep(RETRY).await;
            } else if now() >= tidy_at {
                // A backlog of old records is worked off between flushes.
                let has_backlog = aside(self.tidy(now())).await.unwrap_or(false);
                tidy_at = if has_backlog { tidy_at } else { now() + HOUR };
            }
        }
    }

    /// Deletes old records and merges their hourly totals into daily ones. Returns whether more are left.
    async fn tidy(&self, now: Millis) -> store::Result<bool> {
        let before = (now - self.retention.load(Relaxed)) / DAY * DAY;
        let mut connection = self.store.connect().await?;
        let old = "DELETE FROM trips WHERE id IN (SELECT id FROM trips WHERE at < $1 LIMIT $2) RETURNING at";
        let deleted = connection.execute(old, &[before.into(), EXPIRY_BATCH.into()]).await?;
        if deleted as i64 == EXPIRY_BATCH {
            return Ok(true);
        }
        store::expire(&mut connection, now).await?;
        accounts::expire(&mut connection, now).await?;
        let sums = Figure::list(|_, name| format!("SUM({name})"));
        let hourly = format!("period < $1 AND period % {DAY} <> 0");
        let day = format!("period - period % {DAY}");
        let merge =
            format!("SELECT dimension, {day}, name, {sums} FROM totals WHERE {hourly} GROUP BY dimension, {day}, name");
        connection.begin(LEDGER_LOCK).await?;
        connection.execute(&add_to_totals(&merge), &[before.into()]).await?;
        connection.execute(&format!("DELETE FROM totals WHERE {hourly}"), &[before.into()]).await?;
        connection.commit().await?;
        Ok(false)
    }
}
