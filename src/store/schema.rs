//! The tables, and the way from any released version of them to today's.

use super::{Connection, Error, Result, transaction};

/// Migration `n` leads to version `n + 1`. A released one is never edited.
const MIGRATIONS: [&str; 1] = [include_str!("migrations/1.sql")];
const MIGRATION_LOCK: i64 = 1;

pub(super) fn migrate(connection: &mut dyn Connection, store: &str) -> Result<()> {
    transaction(connection, MIGRATION_LOCK, |connection| {
        connection.batch("CREATE TABLE IF NOT EXISTS schema_version (version BIGINT NOT NULL)")?;
        let rows = connection.query("SELECT MAX(version) FROM schema_version", &[])?;
        let (found, known) = (rows.first().map_or(0, |row| row.integer(0)), MIGRATIONS.len() as i64);
        if found > known {
            return Err(Error::TooNew { store: store.to_owned(), found, known });
        }
        for (migration, version) in MIGRATIONS.iter().zip(1..).filter(|(_, version)| *version > found) {
            connection.batch(migration)?;
            connection.query("INSERT INTO schema_version VALUES ($1)", &[version.into()])?;
        }
        Ok(())
    })
}
