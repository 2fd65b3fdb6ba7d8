//! One open session with either database.

use super::error::Result;
use super::opener::Opener;
use super::pipeline::{Lock, Pipeline, Statement};
use super::postgres::PostgresSession;
use super::sqlite::{self, SqliteSession};
use super::values::{Row, Value};
use crate::runtime::blocking;

/// A session with either database. SQLite's API is synchronous, so its statements run as blocking work.
pub(super) enum Session {
    Sqlite(SqliteSession),
    Postgres(PostgresSession),
}

impl Session {
    /// Whether any pleat server is connected to this database. This is always false for SQLite, which cannot tell.
    pub async fn has_servers(&mut self) -> Result<bool> {
        let sql = "SELECT application_name FROM pg_stat_activity WHERE datname = current_database() AND application_name = $1";
        let name = Opener::Server.application_name().into();
        Ok(matches!(self, Self::Postgres(_)) && !self.query(sql, &[name]).await?.is_empty())
    }

    /// Returns the rows of the pipeline's last statement.
    pub async fn run(&mut self, pipeline: &Pipeline) -> Result<Vec<Row>> {
        match self {
            Self::Sqlite(session) => blocking(|| sqlite::run(&session.connection, pipeline)),
            Self::Postgres(session) => session.run(pipeline).await,
        }
    }

    pub async fn query(&mut self, sql: &str, parameters: &[Value]) -> Result<Vec<Row>> {
        let statement = Statement { sql: sql.to_owned(), parameters: parameters.to_vec() };
        self.run(&Pipeline { statements: vec![statement], ..Pipeline::default() }).await
    }

    /// Runs statements that have no parameters.
    pub async fn batch(&mut self, sql: &str) -> Result<()> {
        match self {
            Self::Sqlite(session) => Ok(blocking(|| session.connection.execute_batch(sql))?),
            Self::Postgres(session) => session.batch(sql).await,
        }
    }

    /// Starts a transaction that waits for all others with the same `lock`.
    pub async fn begin(&mut self, lock: Lock) -> Result<()> {
        self.run(&Pipeline { begins_with_lock: Some(lock), ..Pipeline::default() }).await.map(drop)
    }
}
