//! A database session borrowed from the pool. Parameters are written `$1`, `$2` and so on.
//!
//! Statements whose results are not needed are queued, and sent with the next query or the commit. A transaction then
//! costs one network round-trip for each result that it reads, however much it writes.

use std::time::Duration;

use deadpool::managed::Object;

use super::error::{Error, Result, within};
use super::pipeline::{Lock, Pipeline, Statement};
use super::pool::{Backend, Connector, Pools};
use super::session::Session;
use super::values::{Row, Value};

pub struct Connection<'s> {
    pools: &'s Pools,
    /// The session, or `None` once it has failed.
    pooled: Option<Object<Connector>>,
    timeout: Duration,
    queued: Pipeline,
    is_in_transaction: bool,
    /// Whether a statement is running. If the connection is dropped meanwhile, its caller was cancelled.
    is_busy: bool,
    /// Whether a success on this connection counts as the end of an outage.
    pub(super) success_ends_outage: bool,
}

impl<'s> Connection<'s> {
    pub(super) fn new(pools: &'s Pools, pooled: Object<Connector>, timeout: Duration) -> Self {
        let queued = Pipeline::default();
        Self {
            pools,
            pooled: Some(pooled),
            timeout,
            queued,
            is_in_transaction: false,
            is_busy: false,
            success_ends_outage: true,
        }
    }

    pub async fn query<T>(
        &mut self,
        sql: &str,
        parameters: &[Value],
        read: impl Fn(&Row) -> Result<T>,
    ) -> Result<Vec<T>> {
        self.queue(sql, parameters);
        self.send(read).await
    }

    /// Runs a statement, and returns the number of rows that it produced.
    pub async fn execute(&mut self, sql: &str, parameters: &[Value]) -> Result<usize> {
        Ok(self.query(sql, parameters, |_| Ok(())).await?.len())
    }

    /// Adds a statement to the transaction. If it fails, so does the next query or the commit.
    pub fn queue(&mut self, sql: &str, parameters: impl Into<Vec<Value>>) {
        self.queued.statements.push(Statement { sql: sql.to_owned(), parameters: parameters.into() });
    }

    /// Starts a transaction that waits for all others with the same `lock`. Without a commit it is rolled back.
    pub fn begin(&mut self, lock: Lock) {
        self.is_in_transaction = true;
        self.queued.begins_with_lock = Some(lock);
    }

    pub async fn commit(&mut self) -> Result<()> {
        self.commit_and_read(|_| Ok(())).await.map(drop)
    }

    /// Commits, and returns the rows of the last statement that was queued.
    pub async fn commit_and_read<T>(&mut self, read: impl Fn(&Row) -> Result<T>) -> Result<Vec<T>> {
        self.queued.commits = true;
        self.is_in_transaction = false;
        self.send(read).await
    }

    /// Flushes committed changes to disk, so that they survive a power loss.
    pub fn sync(&mut self) -> Result<()> {
        let synced = match (&self.pools.database.backend, self.pooled.as_deref()) {
            (Backend::Sqlite(sqlite), Some(Session::Sqlite(session))) => {
                crate::runtime::blocking(|| sqlite.sync(session))
            }
            _ => Ok(()),
        };
        self.conclude(synced)
    }

    /// A table expression for the strings of the JSON array in this parameter, with the columns `key` (position) and
    /// `value`.
    pub fn list(&self, parameter: usize) -> String {
        match matches!(self.pools.database.backend, Backend::Postgres(_)) {
            true => {
                format!("json_array_elements_text(CAST(${parameter} AS json)) WITH ORDINALITY AS list (value, key)")
            }
            false => format!("json_each(${parameter}) AS list"),
        }
    }

    async fn send<T>(&mut self, read: impl Fn(&Row) -> Result<T>) -> Result<Vec<T>> {
        let pipeline = std::mem::take(&mut self.queued);
        let rows = within(self.timeout, self.start()?.run(&pipeline)).await;
        self.conclude(rows.and_then(|rows| rows.iter().map(read).collect()))
    }

    fn start(&mut self) -> Result<&mut Session> {
        self.is_busy = true;
        self.pooled.as_deref_mut().ok_or_else(|| Error::Failed("the connection has failed".to_owned()))
    }

    fn conclude<T>(&mut self, outcome: Result<T>) -> Result<T> {
        self.is_busy = false;
        match &outcome {
            Ok(_) if self.is_in_transaction || !self.success_ends_outage => {}
            Ok(_) => self.pools.note_success(),
            Err(error) => {
                self.close().inspect(|session| self.pools.database.react_to(error, session));
                self.pools.note_failure(error);
            }
        }
        outcome
    }

    /// Takes the session out of the pool. Dropping it rolls its transaction back.
    fn close(&mut self) -> Option<Session> {
        self.pooled.take().map(Object::take)
    }
}

impl Drop for Connection<'_> {
    fn drop(&mut self) {
        if self.is_busy || self.is_in_transaction {
            self.close();
        }
    }
}
