//! The embedded store, which several processes can share.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rusqlite::ErrorCode;
use rusqlite::types::{Assign, ValueRef};

use super::{Backend, Connection, Error, Result, Row, Value, schema};

const FILE_NAME: &str = "pleat.db";
const LOCK_WAIT: Duration = Duration::from_secs(2);

pub(super) struct Sqlite {
    path: Option<PathBuf>,
    is_migrated: AtomicBool,
}

impl Sqlite {
    pub fn in_folder(folder: &Path) -> Self {
        Self { path: Some(folder.join(FILE_NAME)), is_migrated: AtomicBool::new(false) }
    }
}

impl Backend for Sqlite {
    fn name(&self) -> String {
        self.path.as_ref().map_or("in memory".to_owned(), |path| path.display().to_string())
    }

    fn connect(&self) -> Result<Box<dyn Connection>> {
        let is_new = self.path.as_ref().is_none_or(|path| !path.exists());
        let mut connection = match &self.path {
            None => rusqlite::Connection::open_in_memory()?,
            Some(path) => {
                let folder = path.parent().map_or(Ok(()), crate::files::create_private_folder);
                folder.map_err(|error| Error::Failed(format!("cannot create its folder: {error}")))?;
                rusqlite::Connection::open(path)?
            }
        };
        connection.busy_timeout(LOCK_WAIT)?;
        connection.set_prepared_statement_cache_capacity(64);
        // The switch to WAL does not wait for a process that is starting at the same moment, so this does.
        let started = Instant::now();
        while let Err(error) = connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL") {
            if error.sqlite_error_code() != Some(ErrorCode::DatabaseBusy) || started.elapsed() > LOCK_WAIT {
                return Err(error.into());
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        if is_new || !self.is_migrated.load(Relaxed) {
            schema::migrate(&mut connection, &self.name())?;
            self.is_migrated.store(true, Relaxed);
        }
        Ok(Box::new(connection))
    }

    fn set_aside(&self) {
        let Some(path) = &self.path else { return };
        let aside = format!("{FILE_NAME}.corrupt-{}", crate::runtime::now());
        for suffix in ["-wal", "-shm", ""] {
            let [from, to] = [FILE_NAME, &aside].map(|name| path.with_file_name(format!("{name}{suffix}")));
            if std::fs::rename(&from, &to).is_ok() && suffix.is_empty() {
                tracing::error!("the store is corrupt: it is kept as {}, and a new one takes its place", to.display());
            }
        }
        self.is_migrated.store(false, Relaxed);
    }
}

impl Connection for rusqlite::Connection {
    fn query(&mut self, sql: &str, parameters: &[Value]) -> Result<Vec<Row>> {
        // SQLite would number `$2` by where it first stands, but takes `?2` at its word.
        let mut statement = self.prepare_cached(&sql.replace('$', "?"))?;
        let columns = statement.column_count();
        let rows = statement.query_map(rusqlite::params_from_iter(parameters), |row| {
            let value = |column| match row.get_ref(column)? {
                ValueRef::Integer(value) => Ok(Value::Integer(value)),
                ValueRef::Text(text) => Ok(Value::Text(String::from_utf8_lossy(text).into_owned())),
                _ => Ok(Value::Null),
            };
            (0..columns).map(value).collect::<rusqlite::Result<_>>().map(Row)
        })?;
        Ok(rows.collect::<rusqlite::Result<_>>()?)
    }

    fn batch(&mut self, sql: &str) -> Result<()> {
        Ok(self.execute_batch(sql)?)
    }

    fn begin(&mut self, _lock: i64) -> Result<()> {
        self.batch("BEGIN IMMEDIATE")
    }

    fn list(&self) -> &'static str {
        "json_each($1) AS list"
    }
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
