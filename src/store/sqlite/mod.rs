//! The SQLite backend, which several processes on one machine can share.

mod damaged;
mod folder;

use std::path::Path;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rusqlite::ErrorCode;
use rusqlite::types::{Assign, ValueRef};

pub use damaged::DamagedStore;
pub use folder::Damage;
pub(super) use folder::{FileIds, Folder};

use super::error::{Error, Result};
use super::pipeline::{Pipeline, Statement};
use super::values::{Row, Value, wrong_type};

const LOCK_WAIT: Duration = Duration::from_secs(2);

pub(super) struct Sqlite {
    pub folder: Folder,
    /// A session that stays open while the process runs, so that the store can still be read if its file is deleted.
    keeper: Mutex<Option<SqliteSession>>,
}

pub(super) struct SqliteSession {
    pub connection: rusqlite::Connection,
    /// The files that the session has open, which another process may since have replaced.
    pub files: FileIds,
}

impl Sqlite {
    pub fn in_folder(folder: &Path) -> Self {
        Self { folder: Folder::new(folder), keeper: Mutex::default() }
    }

    /// Opens a session. A store that is damaged or deleted is set aside for the ledger to salvage, and a new one
    /// replaces it.
    pub fn open(&self) -> Result<SqliteSession> {
        let _lock = self.folder.lock()?;
        let mut keeper = self.keeper.lock();
        if let Some(stale) = keeper.as_ref().filter(|keeper| !self.is_current(keeper)) {
            self.folder.rescue(stale)?;
            *keeper = None;
        }
        if keeper.is_none() {
            if self.folder.has_lost_its_store() {
                self.folder.set_aside(Damage::Deleted)?;
            }
            *keeper = Some(match self.connect() {
                Err(Error::Corrupt(_)) => self.folder.set_aside(Damage::Corrupt).and_then(|()| self.connect())?,
                session => session?,
            });
            self.folder.write_marker();
        }
        self.connect()
    }

    /// Opens the store as it is, and repairs nothing.
    pub fn connect(&self) -> Result<SqliteSession> {
        let connection = rusqlite::Connection::open(self.folder.private_store())?;
        connection.busy_timeout(LOCK_WAIT)?;
        connection.set_prepared_statement_cache_capacity(64);
        // The switch to WAL ignores the busy timeout, so it is retried here in case another process is starting too.
        let started = Instant::now();
        while let Err(error) = connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL") {
            if error.sqlite_error_code() != Some(ErrorCode::DatabaseBusy) || started.elapsed() > LOCK_WAIT {
                return Err(error.into());
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        // The first read opens the log.
        query(&connection, "SELECT COUNT(*) FROM sqlite_master", &[])?;
        Ok(SqliteSession { connection, files: self.folder.file_ids() })
    }

    pub fn is_current(&self, session: &SqliteSession) -> bool {
        session.files == self.folder.file_ids()
    }

    /// Sets aside a store in which a session on these `files` has found damage, unless another process has replaced it.
    pub fn set_aside(&self, files: FileIds) -> Result<()> {
        let _lock = self.folder.lock()?;
        if files == self.folder.file_ids() { self.folder.set_aside(Damage::Corrupt) } else { Ok(()) }
    }

    /// Flushes the commits of `session` to disk, and checks that its file has not been replaced. SQLite could sync on
    /// each commit, but it would hold its lock meanwhile and delay reservations.
    pub fn sync(&self, session: &SqliteSession) -> Result<()> {
        let synced = self.folder.sync_log();
        if !self.is_current(session) {
            return Err(Error::Failed("its file has been replaced".to_owned()));
        }
        synced
    }
}

/// Runs a pipeline. It does not matter which lock it names, because SQLite has one lock for all writing transactions.
pub(super) fn run(connection: &rusqlite::Connection, pipeline: &Pipeline) -> Result<Vec<Row>> {
    if pipeline.begins_with_lock.is_some() {
        connection.execute_batch("BEGIN IMMEDIATE")?;
    }
    let mut rows = Vec::new();
    for Statement { sql, parameters } in &pipeline.statements {
        rows = query(connection, sql, parameters)?;
    }
    if pipeline.commits {
        connection.execute_batch("COMMIT")?;
    }
    Ok(rows)
}

fn query(connection: &rusqlite::Connection, sql: &str, parameters: &[Value]) -> Result<Vec<Row>> {
    // SQLite numbers `$2` by its first position in the statement, but takes `?2` to mean the second parameter.
    let mut statement = connection.prepare_cached(&sql.replace('$', "?"))?;
    statement.query_and_then(rusqlite::params_from_iter(parameters), read_row)?.collect()
}

fn read_row(row: &rusqlite::Row<'_>) -> Result<Row> {
    let value = |column| match row.get_ref(column)? {
        ValueRef::Integer(value) => Ok(Value::Integer(value)),
        ValueRef::Text(text) => Ok(Value::Text(String::from_utf8_lossy(text).into_owned())),
        ValueRef::Null => Ok(Value::Null),
        _ => Err(wrong_type(column)),
    };
    (0..row.as_ref().column_count()).map(value).collect::<Result<_>>().map(Row)
}

impl rusqlite::ToSql for Value {
    fn to_sql(&self, slot: Assign<'_>) -> rusqlite::Result<()> {
        match self {
            Self::Integer(value) => value.to_sql(slot),
            Self::Text(text) => text.to_sql(slot),
            Self::Null => rusqlite::types::Null.to_sql(slot),
        }
    }
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        match error.sqlite_error_code() {
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => Self::Corrupt(error.to_string()),
            _ => Self::Failed(error.to_string()),
        }
    }
}
