//! Moves records from the journal into the store, each exactly once, and retires old ones.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::{Mutex, Notify};

use super::booking::book;
use super::journal::{Journal, WaitingFile};
use super::{JournalLine, accounts, old_totals, retention};
use crate::calendar::Zone;
use crate::config::Config;
use crate::runtime::{DAY, Millis, aside, now};
use crate::store::{self, Store};

/// Records are gathered for this long, so that many share one transaction.
const GATHER: Duration = Duration::from_millis(250);
/// How soon a store that failed is tried again, and the journals of dead processes are found.
const RETRY: Duration = Duration::from_secs(2);
const FIRST_TIDY: Duration = Duration::from_secs(5);
const TIDY_INTERVAL: Duration = Duration::from_hours(1);
const TIDY_RETRY: Duration = Duration::from_mins(1);
/// Between two batches of a backlog, other processes get their turn at the store.
const BREATHER: Duration = Duration::from_millis(25);

pub struct Ledger {
    store: Arc<Store>,
    journal: Journal,
    arrived: Notify,
    flushing: Mutex<()>,
    /// Requests depend on records being stored at once: for their budget, or to follow a conversation across replicas.
    is_awaited: AtomicBool,
    retention: AtomicI64,
    /// The zone of the budgets, until the store is known to keep them in it.
    new_zone: parking_lot::Mutex<Option<Arc<Zone>>>,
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
            new_zone: parking_lot::Mutex::default(),
        };
        ledger.follow(config);
        ledger
    }

    pub fn follow(&self, config: &Config) {
        let has_limits = config.clients.iter().any(|client| client.has_limits());
        self.is_awaited.store(self.store.is_shared() || has_limits, Relaxed);
        self.retention.store(config.retention_days as Millis * DAY, Relaxed);
        *self.new_zone.lock() = config.names_clients().then(|| Arc::new(config.zone.clone()));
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
            self.drain(false).await?;
            self.follow_zone().await
        })
        .await
    }

    async fn follow_zone(&self) -> store::Result<()> {
        let Some(zone) = self.new_zone.lock().clone() else { return Ok(()) };
        accounts::follow_zone(&mut self.store.connect().await?, &zone).await?;
        self.new_zone.lock().take_if(|newest| Arc::ptr_eq(newest, &zone));
        Ok(())
    }

    /// Also stores what running processes have recorded a moment ago, and finishes a migration.
    pub async fn flush_all(&self) -> store::Result<()> {
        let _turn = self.flushing.lock().await;
        aside(self.drain(true)).await?;
        while old_totals::backfill(&mut self.store.connect().await?).await? {
            tokio::time::sleep(BREATHER).await;
        }
        Ok(())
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
        tokio::join!(self.keep_flushing(), self.keep_tidy());
    }

    async fn keep_flushing(&self) {
        loop {
            let _ = tokio::time::timeout(RETRY, self.arrived.notified()).await;
            if !self.is_awaited.load(Relaxed) {
                tokio::time::sleep(GATHER).await;
            }
            if self.flush().await.is_err() {
                tokio::time::sleep(RETRY).await;
            }
        }
    }

    async fn keep_tidy(&self) {
        let mut pause = FIRST_TIDY;
        loop {
            tokio::time::sleep(pause).await;
            let _turn = self.flushing.lock().await;
            pause = match aside(self.tidy(now())).await {
                Ok(true) => BREATHER,
                Ok(false) => TIDY_INTERVAL,
                Err(_) => TIDY_RETRY,
            };
        }
    }

    /// Does one batch of a migration or of retention. Returns whether more may be left.
    async fn tidy(&self, now: Millis) -> store::Result<bool> {
        let before = (now - self.retention.load(Relaxed)) / DAY * DAY;
        let mut connection = self.store.connect().await?;
        // A round-trip is not deleted before the sums have all that it says.
        if old_totals::backfill(&mut connection).await? || retention::apply(&mut connection, before).await? {
            return Ok(true);
        }
        store::expire(&mut connection, now).await?;
        accounts::expire(&mut connection, now).await.map(|()| false)
    }
}
