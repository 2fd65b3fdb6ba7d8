//! The database. Its SQL is written once, in what SQLite and PostgreSQL have in common, against [`Connection`].

mod cuts;
mod postgres;
mod schema;
mod sql;
mod sqlite;
mod unverified;

use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::runtime::{Millis, SECOND, blocking, now};
pub use cuts::{expire, save_tip};
pub use postgres::Postgres;
pub use sql::{Connection, Row, Value, transaction};

const MOST_CONNECTIONS: usize = 8;
const CONNECTION_WAIT: Duration = Duration::from_secs(2);
/// After a fault, requests do not wait for the store again for this long.
const REST_AFTER_FAULT: Millis = 5 * SECOND;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{store} has schema version {found}, but this pleat knows only up to {known}; upgrade pleat")]
    TooNew { store: String, found: i64, known: i64 },
    #[error("{0}")]
    Corrupt(String),
    #[error("{0}")]
    Failed(String),
}

trait Backend: Send + Sync {
    /// For messages; it holds no password.
    fn name(&self) -> String;

    /// A connection to a database whose schema is current.
    fn connect(&self) -> Result<Box<dyn Connection>>;

    /// Moves a corrupt database out of the way, so that the next connection starts a new one.
    fn set_aside(&self) {}
}

pub struct Store {
    backend: Box<dyn Backend>,
    /// Other replicas write here too, so what this process remembers may be out of date.
    is_shared: bool,
    pool: Mutex<Pool>,
    returned: Condvar,
    faults: AtomicU64,
    is_failing: AtomicBool,
    resting_until: AtomicI64,
}

#[derive(Default)]
struct Pool {
    idle: Vec<Box<dyn Connection>>,
    lent: usize,
    /// Raised by a fault, to retire the connections that were open then.
    epoch: u64,
}

impl Store {
    pub fn sqlite(data_dir: &Path) -> Self {
        Self::new(Box::new(sqlite::Sqlite::in_folder(data_dir)), false)
    }

    /// Must be used inside a Tokio runtime.
    pub fn postgres(database: Postgres) -> Self {
        Self::new(Box::new(database), true)
    }

    fn new(backend: Box<dyn Backend>, is_shared: bool) -> Self {
        let (pool, returned, faults, is_failing, resting_until) = Default::default();
        Self { backend, is_shared, pool, returned, faults, is_failing, resting_until }
    }

    pub fn name(&self) -> String {
        self.backend.name()
    }

    pub fn is_shared(&self) -> bool {
        self.is_shared
    }

    pub fn faults(&self) -> u64 {
        self.faults.load(Relaxed)
    }

    pub fn is_failing(&self) -> bool {
        self.is_failing.load(Relaxed)
    }

    /// For work that a request waits on: it gives up at once on a store that has just failed.
    pub fn briefly<T>(&self, work: impl FnOnce(&mut dyn Connection) -> Result<T>) -> Result<T> {
        if now() < self.resting_until.load(Relaxed) {
            return Err(Error::Failed(format!("{} is failing", self.name())));
        }
        self.with(|connection| {
            connection.set_hurried(true);
            let outcome = work(connection);
            connection.set_hurried(false);
            outcome
        })
    }

    /// Runs `work` on a connection. A fault is logged and counted here, so a caller that can do without may ignore it.
    pub fn with<T>(&self, work: impl FnOnce(&mut dyn Connection) -> Result<T>) -> Result<T> {
        let outcome = blocking(|| self.lend(work));
        match &outcome {
            Ok(_) if self.is_failing.swap(false, Relaxed) => {
                self.resting_until.store(0, Relaxed);
                tracing::info!("the store {} works again", self.name());
            }
            Ok(_) => {}
            Err(error) => self.report(error),
        }
        outcome
    }

    /// Counts a fault of anything that pleat stores, and logs one of each burst.
    pub fn report(&self, error: &dyn std::fmt::Display) {
        self.faults.fetch_add(1, Relaxed);
        self.is_failing.store(true, Relaxed);
        if now() >= self.resting_until.load(Relaxed) {
            self.resting_until.store(now() + REST_AFTER_FAULT, Relaxed);
            tracing::error!("the store {} failed: {error}", self.name());
        }
    }

    fn lend<T>(&self, work: impl FnOnce(&mut dyn Connection) -> Result<T>) -> Result<T> {
        let mut pool = self.pool.lock();
        if self.returned.wait_while_for(&mut pool, |pool| pool.lent >= MOST_CONNECTIONS, CONNECTION_WAIT).timed_out() {
            return Err(Error::Failed("every connection is busy".to_owned()));
        }
        pool.lent += 1;
        let (idle, epoch) = (pool.idle.pop().filter(|connection| connection.is_open()), pool.epoch);
        drop(pool);

        let connection = idle.map_or_else(|| self.backend.connect(), Ok);
        let outcome = connection.and_then(|mut connection| Ok((work(&mut *connection)?, connection)));

        let mut pool = self.pool.lock();
        pool.lent -= 1;
        self.returned.notify_one();
        let is_current = pool.epoch == epoch;
        match outcome {
            Ok((value, connection)) => {
                pool.idle.extend(is_current.then_some(connection));
                Ok(value)
            }
            Err(error) => {
                pool.idle.clear();
                if is_current && matches!(error, Error::Corrupt(_)) {
                    pool.epoch += 1;
                    self.backend.set_aside();
                }
                Err(error)
            }
        }
    }
}
