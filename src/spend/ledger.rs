//! Moves records from the journal into the store, each exactly once, and applies retention.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard, RwLock};
use tokio::sync::Notify;

use super::balances::Balances;
use super::booking::book;
use super::denials::DenialCounter;
use super::in_flight::InFlight;
use super::journal::{IN_MEMORY, Journal, LostRecords, WaitingFile};
use super::salvage::Salvage;
use super::{JournalLine, accounts, retention, upgrade};
use crate::config::{Config, Roster};
use crate::runtime::{blocking, now, off_io_thread};
use crate::store::{self, Store};

/// A copy of the balances, in the journal's folder, for a server that starts while the store is down.
const BALANCES_FILE: &str = "balances.v1.json";
/// How often the journal is synced to the disk.
const SAVE_INTERVAL: Duration = Duration::from_secs(1);
/// Records are collected for this long, so that many share one transaction.
const BATCH_DELAY: Duration = Duration::from_millis(250);
/// How soon a failed store is tried again, and how often the journals of dead processes are looked for.
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
const FIRST_TIDY: Duration = Duration::from_secs(5);
const TIDY_INTERVAL: Duration = Duration::from_hours(1);
const TIDY_RETRY: Duration = Duration::from_mins(1);
/// The pause between two batches of a backlog, which gives other processes their turn at the store.
const BATCH_PAUSE: Duration = Duration::from_millis(25);

pub struct Ledger {
    store: Arc<Store>,
    role: LedgerRole,
    roster: RwLock<Arc<Roster>>,
    /// The settings whose time zone and retention have yet to be written to the store.
    unapplied_config: Mutex<Option<Arc<Config>>>,
    journal: Journal,
    in_flight: InFlight,
    denials: DenialCounter,
    balances: Mutex<Balances>,
    arrived: Notify,
    flushing: tokio::sync::Mutex<()>,
    /// The store is known to hold no sums in an earlier release's format.
    is_upgraded: AtomicBool,
}

/// The kind of process that has opened the ledger.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LedgerRole {
    Server,
    Run,
    Reader,
}

impl Ledger {
    pub fn new(store: Arc<Store>, config: Arc<Config>, role: LedgerRole) -> Self {
        // Each shared store has its own journal folder, so that records are never booked in the wrong one.
        let suffix = if store.is_shared() {
            format!("-{:.12}", blake3::hash(store.name().as_bytes()).to_hex())
        } else {
            String::new()
        };
        let journal = Journal::new(config.data_dir.join(format!("journal{suffix}")));
        let unapplied_config = (role != LedgerRole::Reader).then(|| config.clone());
        let saved = std::fs::read(journal.folder().join(BALANCES_FILE)).unwrap_or_default();
        Self {
            store,
            role,
            roster: RwLock::new(Arc::new(Roster::new(config, Arc::default()))),
            unapplied_config: Mutex::new(unapplied_config),
            in_flight: InFlight::new(journal.folder().to_owned()),
            journal,
            denials: DenialCounter::default(),
            balances: Mutex::new(Balances::starting_from(serde_json::from_slice(&saved).unwrap_or_default())),
            arrived: Notify::new(),
            flushing: tokio::sync::Mutex::default(),
            is_upgraded: AtomicBool::new(false),
        }
    }

    /// Applies new settings or new keys.
    pub fn follow(&self, roster: &Arc<Roster>) {
        let old = std::mem::replace(&mut *self.roster.write(), roster.clone());
        if !Arc::ptr_eq(&old.config, &roster.config) {
            *self.unapplied_config.lock() = Some(roster.config.clone());
        }
    }

    /// The folder for this store's journal and cached state.
    pub fn folder(&self) -> &Path {
        self.journal.folder()
    }

    pub fn store(&self) -> &Arc<Store> {
        &self.store
    }

    pub(super) fn config(&self) -> Arc<Config> {
        self.roster.read().config.clone()
    }

    pub(super) fn roster(&self) -> Arc<Roster> {
        self.roster.read().clone()
    }

    pub(super) fn balances(&self) -> MutexGuard<'_, Balances> {
        self.balances.lock()
    }

    pub fn append(&self, entry: JournalLine) {
        self.write(entry);
        self.arrived.notify_one();
    }

    /// Counts a request that pleat has denied. `client` is empty if the caller is not known.
    pub fn count_denial(&self, client: &str, reason: &'static str, message: &str) {
        let roster = self.roster();
        let team = roster.client(client).and_then(|client| client.team_name()).unwrap_or_default();
        self.denials
            .add(now(), client, team, reason, message)
            .into_iter()
            .for_each(|it| self.append(JournalLine::of_denials(it)));
    }

    fn write_denials(&self) {
        self.denials.take_unwritten(now()).into_iter().for_each(|count| self.write(JournalLine::of_denials(count)));
    }

    fn write(&self, entry: JournalLine) {
        let roster = self.roster();
        if let Err(error) = self.journal.append(entry, |file, line| self.balances().add_own(file, line, &roster)) {
            self.store.report(&format!("cannot write the ledger's journal, so records wait in memory: {error}"));
        }
    }

    /// Keeps an estimate of a call in flight, to be booked if this process dies before the call has ended.
    pub fn note_in_flight(&self, call: &str, estimate: &JournalLine) {
        // If the disk fails here, it also fails for the record, and the error is reported then.
        let _ = self.in_flight.note(call, estimate);
    }

    /// Withdraws a call's estimate. This must come after the call's record has been appended.
    pub fn end_in_flight(&self, call: &str) {
        self.in_flight.end(call);
    }

    /// Books what this process has recorded, and what dead processes left behind.
    pub async fn flush(&self) -> store::Result<()> {
        let _turn = self.flushing.lock().await;
        off_io_thread(async {
            self.retry_unwritten();
            self.write_denials();
            self.count_files_of_others();
            self.repair().await?;
            // Drain before rotating, so that during an outage one file grows instead of each retry starting another.
            self.drain(false).await?;
            self.journal.rotate();
            self.drain(false).await?;
            self.apply_config().await
        })
        .await
    }

    /// Flushes before the process exits. Returns the records that could not be written anywhere.
    pub async fn close(&self) -> Option<LostRecords> {
        // If this fails, the store logs it and the records stay in the journal.
        let _ = self.flush().await;
        blocking(|| self.save());
        self.journal.give_up_unwritten()
    }

    fn retry_unwritten(&self) {
        let roster = self.roster();
        let count = |file: &Path, line: &JournalLine| self.balances().add_backlog(file, line, &roster);
        self.journal.retry_unwritten(count, || self.forget_backlog_in_memory());
    }

    fn forget_backlog_in_memory(&self) {
        self.balances().forget_backlogs(|file| file == Path::new(IN_MEMORY));
    }

    async fn apply_config(&self) -> store::Result<()> {
        let Some(config) = self.unapplied_config.lock().clone() else { return Ok(()) };
        let mut connection = self.store.connect().await?;
        if config.needs_keys {
            accounts::follow_zone(&mut connection, &config.zone).await?;
        }
        if let Some(retention) = config.retention {
            retention::set(&mut connection, retention, self.role == LedgerRole::Server).await?;
        }
        if let Some(days) = retention::days(&mut connection).await? {
            tracing::info!(
                "this store deletes round-trips after --retention-days {days}; to keep them, pass --retention-days off"
            );
        }
        self.unapplied_config.lock().take_if(|newest| Arc::ptr_eq(newest, &config));
        Ok(())
    }

    /// Like [`Ledger::flush`], but also books what other running processes have just recorded.
    pub async fn flush_all(&self) -> store::Result<()> {
        let _turn = self.flushing.lock().await;
        off_io_thread(self.repair()).await?;
        off_io_thread(self.drain(true)).await
    }

    /// Salvages a damaged store and upgrades an old one. Both must precede any new booking, which the old sums and
    /// balances would otherwise overwrite.
    async fn repair(&self) -> store::Result<()> {
        let config = self.config();
        let mut has_salvaged = false;
        while let Some(old) = self.store.next_to_salvage().await? {
            let known_balances = self.balances().booked().into_iter().map(|(key, known)| (key, known.spent)).collect();
            Salvage { old, new: &self.store, zone: &config.zone, known_balances }.run().await?;
            has_salvaged = true;
        }
        if has_salvaged && self.role != LedgerRole::Reader {
            self.unapplied_config.lock().get_or_insert(config);
        }
        self.is_upgraded.fetch_and(!has_salvaged, Relaxed);
        while !self.is_upgraded.load(Relaxed) && upgrade::step(&mut self.store.connect().await?).await? {
            tokio::time::sleep(BATCH_PAUSE).await;
        }
        self.is_upgraded.store(true, Relaxed);
        Ok(())
    }

    /// Makes the limits count the journals of stopped processes, even while those cannot be booked.
    fn count_files_of_others(&self) {
        let roster = self.roster();
        if !roster.config.has_limits() {
            return;
        }
        self.balances().forget_backlogs(|file| file != Path::new(IN_MEMORY) && !file.exists());
        for path in self.journal.paths().into_iter().filter(|path| !self.balances().has_counted(path)) {
            let Some(mut file) = WaitingFile::open(path.clone(), false) else { continue };
            while let Some(batch) = file.next_batch() {
                self.balances().add_others(&path, &batch, &roster);
            }
        }
    }

    async fn drain(&self, with_open: bool) -> store::Result<()> {
        let zone = &self.config().zone;
        for path in self.journal.paths() {
            let Some(mut file) = WaitingFile::open(path.clone(), with_open) else { continue };
            while let Some(batch) = file.next_batch() {
                book(&self.store, &batch, zone).await?;
            }
            self.balances().forget_backlogs(|booked| file.is_closed() && booked == path);
            file.retire();
        }
        while let Some(batch) = Some(self.journal.unwritten()).filter(|batch| !batch.is_empty()) {
            book(&self.store, &batch, zone).await?;
            self.journal.forget_unwritten(batch.len(), || self.forget_backlog_in_memory());
        }
        Ok(())
    }

    /// Flushes, syncs and tidies periodically, for as long as the proxy runs.
    pub async fn keep_up(self: Arc<Self>) {
        // These are separate tasks, so that a slow store or disk delays only the one that uses it.
        let mut tasks = tokio::task::JoinSet::new();
        tasks.spawn(self.clone().keep_flushing());
        tasks.spawn(self.clone().keep_saving());
        self.keep_tidy().await;
    }

    async fn keep_flushing(self: Arc<Self>) {
        loop {
            let _ = tokio::time::timeout(RETRY_INTERVAL, self.arrived.notified()).await;
            // Book at once if other processes need the record, for a limit or to follow its conversation.
            if !self.store.is_shared() && !self.config().has_limits() {
                tokio::time::sleep(BATCH_DELAY).await;
            }
            if self.flush().await.is_err() {
                tokio::time::sleep(RETRY_INTERVAL).await;
            }
        }
    }

    async fn keep_saving(self: Arc<Self>) {
        loop {
            tokio::time::sleep(SAVE_INTERVAL).await;
            blocking(|| self.save());
        }
    }

    fn save(&self) {
        self.journal.sync();
        let _ = self.in_flight.compact();
        self.save_balances();
    }

    /// Saves the balances. Only a server does: a run in the same data folder knows less, and must not overwrite them.
    fn save_balances(&self) {
        if self.role != LedgerRole::Server || !self.balances().take_unsaved_flag() {
            return;
        }
        let booked = self.balances().booked();
        let text = serde_json::to_vec(&booked).unwrap_or_default();
        if let Err(error) = crate::files::write_whole(&self.journal.folder().join(BALANCES_FILE), &text) {
            tracing::debug!("{error:#}");
        }
    }

    async fn keep_tidy(&self) {
        let mut pause = FIRST_TIDY;
        loop {
            tokio::time::sleep(pause).await;
            let _turn = self.flushing.lock().await;
            pause = match off_io_thread(self.tidy()).await {
                Ok(true) => BATCH_PAUSE,
                Ok(false) => TIDY_INTERVAL,
                Err(_) => TIDY_RETRY,
            };
        }
    }

    /// Does one batch of retention. Returns true if more may be left.
    async fn tidy(&self) -> store::Result<bool> {
        self.repair().await?;
        self.apply_config().await?;
        let mut connection = self.store.connect().await?;
        let now = store::trusted_time(&mut connection, now()).await?;
        if retention::apply(&mut connection, now).await? {
            return Ok(true);
        }
        store::expire(&mut connection, now).await?;
        accounts::expire(&mut connection, now).await.map(|()| false)
    }
}
