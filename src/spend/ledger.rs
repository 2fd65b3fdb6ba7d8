//! Moves records from the journal into the store, each exactly once, and rolls old ones up.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::journal::Journal;
use super::{Dimension, Figure, JournalLine, Totals, limits};
use crate::config::Config;
use crate::runtime::{DAY, HOUR, Millis, blocking, now};
use crate::store::{self, Connection, Store, Value, transaction};

const LEDGER_LOCK: i64 = 2;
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
    is_awaited: bool,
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
        let is_awaited = store.is_shared() || config.clients.iter().any(|client| client.has_limits());
        Self { is_awaited, store, journal, arrived: Notify::new(), flushing: Mutex::new(()) }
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
    pub fn flush(&self) -> store::Result<()> {
        blocking(|| {
            let _turn = self.flushing.lock();
            // During an outage one file grows, instead of one being started for each try.
            self.drain(false)?;
            self.journal.rotate();
            self.drain(false)
        })
    }

    /// Also stores what running processes have recorded a moment ago.
    pub fn flush_all(&self) -> store::Result<()> {
        self.drain(true)
    }

    fn drain(&self, with_open: bool) -> store::Result<()> {
        self.journal.drain(with_open, |entries| self.store.with(|connection| insert(connection, entries)))
    }

    /// Runs for as long as the proxy does.
    pub async fn keep_up(self: Arc<Self>, retention_days: u64) {
        let mut tidy_at = now() + 5 * crate::runtime::SECOND;
        loop {
            let _ = tokio::time::timeout(RETRY, self.arrived.notified()).await;
            if !self.is_awaited {
                tokio::time::sleep(GATHER).await;
            }
            let (ledger, is_due) = (self.clone(), now() >= tidy_at);
            // A backlog of old records is worked off between flushes.
            let work = move || ledger.flush().map(|()| is_due && !ledger.tidy(now(), retention_days).unwrap_or(false));
            match tokio::task::spawn_blocking(work).await {
                Ok(Ok(true)) => tidy_at = now() + HOUR,
                Ok(Ok(false)) => {}
                _ => tokio::time::sleep(RETRY).await,
            }
        }
    }

    /// Deletes old records and merges their hourly totals into daily ones. Returns whether more are left.
    fn tidy(&self, now: Millis, retention_days: u64) -> store::Result<bool> {
        let before = (now - retention_days as Millis * DAY) / DAY * DAY;
        self.store.with(|connection| {
            let old = "DELETE FROM trips WHERE id IN (SELECT id FROM trips WHERE at < $1 LIMIT $2) RETURNING at";
            if connection.query(old, &[before.into(), EXPIRY_BATCH.into()])?.len() as i64 == EXPIRY_BATCH {
                return Ok(true);
            }
            store::expire(connection, now)?;
            limits::expire(connection, now)?;
            let (sums, hourly) =
                (Figure::list(|_, name| format!("SUM({name})")), format!("period < $1 AND period % {DAY} <> 0"));
            let day = format!("period - period % {DAY}");
            let merge = format!(
                "SELECT dimension, {day}, name, {sums} FROM totals WHERE {hourly} GROUP BY dimension, {day}, name"
            );
            transaction(connection, LEDGER_LOCK, |connection| {
                connection.query(&add_to_totals(&merge), &[before.into()])?;
                connection.query(&format!("DELETE FROM totals WHERE {hourly}"), &[before.into()]).map(|_| false)
            })
        })
    }
}

fn add_to_totals(rows: &str) -> String {
    let sums = Figure::list(|_, name| format!("{name} = totals.{name} + excluded.{name}"));
    format!("INSERT INTO totals {rows} ON CONFLICT (dimension, period, name) DO UPDATE SET {sums}")
}

fn insert(connection: &mut dyn Connection, entries: &[JournalLine]) -> store::Result<()> {
    transaction(connection, LEDGER_LOCK, |connection| {
        let mut totals: BTreeMap<(Dimension, Millis, &str), Totals> = BTreeMap::new();
        let mut added = Vec::new();
        for entry @ JournalLine { trip, .. } in entries {
            let body = serde_json::to_string(trip).unwrap_or_default();
            let row = [trip.id.as_str().into(), trip.at.into(), trip.conversation.as_str().into(), body.into()];
            if connection
                .query("INSERT INTO trips VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING RETURNING at", &row)?
                .is_empty()
            {
                continue;
            }
            for (dimension, name, share) in Totals::shares(entry) {
                *totals.entry((dimension, trip.at / HOUR * HOUR, name)).or_default() += share;
            }
            if let Some((key, state)) = &entry.state {
                store::save_tip(connection, key, state, trip.at)?;
            }
            added.push(entry);
        }
        let add =
            add_to_totals(&format!("VALUES ($1, $2, $3, {})", Figure::list(|index, _| format!("${}", index + 4))));
        for ((dimension, period, name), share) in totals {
            let key = [<&str>::from(dimension).into(), period.into(), name.into()];
            connection
                .query(&add, &key.into_iter().chain(share.iter().map(|(_, sum)| sum.into())).collect::<Vec<Value>>())?;
        }
        limits::settle(connection, &added)
    })
}
