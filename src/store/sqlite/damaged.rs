//! Reads whatever can still be read from a damaged store that has been set aside.

use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;
use std::time::Duration;

use parking_lot::Mutex;
use rusqlite::OpenFlags;

use super::folder::{Damage, FILE_NAME, Folder, SetAside, with_suffix};
use super::{query, read_row};
use crate::runtime::blocking;
use crate::store::{Result, Row, Value};
use pleat_wire::time::Millis;

const BATCH: usize = 500;
/// A scan steps over a damaged page one row at a time. After this many steps in a row, the rest of the table is lost.
const MAX_FAILED_STEPS: usize = 100_000;
const CHUNK_BYTES: u64 = 1 << 20;
/// The overlap is larger than an SQLite page, so that any row within one page is whole in some chunk.
const CHUNK_OVERLAP: usize = 8 << 10;
const LOCK_RETRY: Duration = Duration::from_millis(50);

/// A store that is being salvaged. It holds a lock that keeps other processes from salvaging at the same time.
pub struct DamagedStore<'s> {
    folder: &'s Folder,
    aside: SetAside,
    /// The connection, or `None` if SQLite cannot open the file.
    connection: Option<Mutex<rusqlite::Connection>>,
    _lock: Option<File>,
}

/// A scan over the readable rows of a table.
pub struct TableScan {
    table: &'static str,
    pub columns: Vec<String>,
    /// Whether no row has been missed so far. A table that did not exist in the store's version counts as complete.
    pub is_complete: bool,
    /// The id of the last row that was read or stepped over. It is `None` at the end.
    position: Option<i64>,
}

impl<'s> DamagedStore<'s> {
    /// Opens the next store that needs salvaging. If another process is salvaging, this waits for it.
    pub(in crate::store) async fn next_in(folder: &'s Folder) -> Result<Option<Self>> {
        if !folder.needs_salvage() {
            return Ok(None);
        }
        let lock = loop {
            match folder.try_lock_salvage() {
                Ok(lock) => break lock,
                Err(_) => tokio::time::sleep(LOCK_RETRY).await,
            }
        };
        let Some(aside) = blocking(|| folder.next_to_salvage())? else { return Ok(None) };
        let open = || {
            let flags = OpenFlags::SQLITE_OPEN_READ_ONLY;
            let connection = rusqlite::Connection::open_with_flags(aside.path.join(FILE_NAME), flags).ok()?;
            // This pragma lets SQLite read a file that is truncated or has a damaged schema.
            connection.execute_batch("PRAGMA writable_schema = ON").ok()?;
            query(&connection, "SELECT name FROM sqlite_master LIMIT 1", &[]).ok().map(|_| connection)
        };
        // A deleted store is not opened, because SQLite would delete the log of an empty file.
        let connection = (aside.damage != Damage::Deleted).then(open).flatten().map(Mutex::new);
        Ok(Some(Self { folder, aside, connection, _lock: lock }))
    }

    pub fn damage(&self) -> Damage {
        self.aside.damage
    }

    pub fn found_at(&self) -> Millis {
        self.aside.at
    }

    /// Runs a query. Returns `None` unless all its rows can be read.
    pub fn query(&self, sql: &str) -> Option<Vec<Row>> {
        query(&self.connection.as_ref()?.lock(), sql, &[]).ok()
    }

    pub fn scan(&self, table: &'static str) -> TableScan {
        let columns = self.query(&format!("SELECT name FROM pragma_table_info('{table}')")).unwrap_or_default();
        let columns: Vec<String> = columns.iter().filter_map(|row| row.get(0).ok()).collect();
        let is_complete = !columns.is_empty() || self.query("SELECT sql FROM sqlite_master").is_some();
        TableScan { table, position: (!columns.is_empty()).then_some(0), columns, is_complete }
    }

    /// The raw bytes of the store's file and log, in overlapping chunks, for finding rows that no page points to.
    pub fn raw_chunks(&self) -> impl Iterator<Item = Vec<u8>> + use<> {
        let paths = ["", "-wal"].map(|suffix| with_suffix(&self.aside.path.join(FILE_NAME), suffix));
        paths.into_iter().filter_map(|path| File::open(path).ok()).flat_map(|mut file| {
            let mut overlap = Vec::new();
            std::iter::from_fn(move || {
                let mut chunk = std::mem::take(&mut overlap);
                let read: io::Result<usize> = (&mut file).take(CHUNK_BYTES).read_to_end(&mut chunk);
                overlap = chunk[chunk.len().saturating_sub(CHUNK_OVERLAP)..].to_vec();
                read.ok().filter(|bytes| *bytes > 0).map(|_| chunk)
            })
        })
    }

    /// The path at which [`DamagedStore::finish`] keeps the damaged file.
    pub fn place_to_keep(&self) -> PathBuf {
        self.folder.place_to_keep(&self.aside)
    }

    pub fn finish(mut self, keeps_files: bool) -> Result<()> {
        self.connection = None;
        self.folder.end_salvage(&self.aside, keeps_files)
    }
}

impl TableScan {
    /// The next rows, each with a value for every column, or `None` at the end.
    pub fn next_batch(&mut self, store: &DamagedStore<'_>) -> Option<Vec<Vec<Value>>> {
        let connection = &store.connection.as_ref()?.lock();
        let mut batch = Vec::new();
        for _ in 0..MAX_FAILED_STEPS {
            let position = self.position?;
            if self.read_after(connection, position, &mut batch).is_err() {
                self.is_complete = false;
                self.position = self.position.and_then(|position| position.checked_add(1));
            } else if batch.len() < BATCH {
                self.position = None;
            }
            if !batch.is_empty() {
                return Some(batch);
            }
        }
        None
    }

    fn read_after(
        &mut self,
        connection: &rusqlite::Connection,
        position: i64,
        batch: &mut Vec<Vec<Value>>,
    ) -> Result<()> {
        let sql = format!("SELECT *, rowid FROM {} WHERE rowid > ?1 ORDER BY rowid LIMIT {BATCH}", self.table);
        for row in connection.prepare_cached(&sql)?.query_and_then([position], read_row)? {
            let mut row = row?;
            // A damaged page can point backwards, so the position is forced to advance.
            self.position = self.position.max(Some(row.get(self.columns.len())?)).max(Some(position.saturating_add(1)));
            row.0.pop();
            batch.push(row.0);
        }
        Ok(())
    }
}
