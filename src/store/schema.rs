//! The schema, and the migrations from every released version of it.

use super::Lock;
use super::error::{Error, Result};
use super::opener::Opener;
use super::session::Session;
use super::upgrade::rewrite_old_rows;
use crate::runtime::{now, random};

/// The migration at index `n` leads to version `n + 1`. A released migration is never edited.
const MIGRATIONS: [&str; 6] = [
    include_str!("migrations/1.sql"),
    include_str!("migrations/2.sql"),
    include_str!("migrations/3.sql"),
    include_str!("migrations/4.sql"),
    include_str!("migrations/5.sql"),
    include_str!("migrations/6.sql"),
];
const KNOWN: i64 = MIGRATIONS.len() as i64;

/// Migrates the store, and returns a notice for the user if it came from an older release. That release's replicas
/// cannot use it afterwards, so while they run, only a server may migrate it.
pub(super) async fn migrate(session: &mut Session, store: &str, opener: Opener) -> Result<Option<String>> {
    // The schema is usually current, which needs no lock. This query fails on a new database.
    let unlocked = version(session).await;
    if unlocked.is_ok_and(|found| found == KNOWN) {
        return Ok(None);
    }
    session.begin(Lock::Migration).await?;
    session.batch("CREATE TABLE IF NOT EXISTS schema_version (version BIGINT NOT NULL)").await?;
    let found = version(session).await?;
    refuse_newer(found, store)?;
    if (1..KNOWN).contains(&found) && opener == Opener::Command && session.has_servers().await? {
        return Err(Error::InUseByOlder { store: store.to_owned(), found, known: KNOWN });
    }
    for (migration, next) in MIGRATIONS.into_iter().zip(1..).skip(found.max(0) as usize) {
        session.batch(migration).await?;
        session.query("INSERT INTO schema_version VALUES ($1)", &[next.into()]).await?;
    }
    rewrite_old_rows(session, now()).await?;
    start_clock(session).await?;
    let name_it = "INSERT INTO store_id SELECT $1 WHERE NOT EXISTS (SELECT 1 FROM store_id)";
    session.query(name_it, &[format!("{:016x}", random()).into()]).await?;
    session.batch("COMMIT").await?;
    let notice =
        format!("migrated the store {store} from schema {found} to {KNOWN}; older releases cannot open it now");
    Ok((1..KNOWN).contains(&found).then_some(notice))
}

/// Initialises the trusted time to the last booking, or to now if there is none.
async fn start_clock(session: &mut Session) -> Result<()> {
    let sql = "INSERT INTO clock
               SELECT COALESCE((SELECT MAX(used) FROM accounts), (SELECT MAX(at) FROM trips), $1), 0
               WHERE NOT EXISTS (SELECT 1 FROM clock)";
    session.query(sql, &[now().into()]).await.map(drop)
}

pub(super) async fn store_id(session: &mut Session) -> Result<Option<String>> {
    session.query("SELECT id FROM store_id", &[]).await?.first().map(|row| row.get(0)).transpose()
}

/// Returns whether the schema is current. Fails if it is newer than this version knows.
pub(super) async fn check(session: &mut Session, store: &str) -> Result<bool> {
    // A new database has no table yet.
    let found = version(session).await.unwrap_or(0);
    refuse_newer(found, store).map(|()| found == KNOWN)
}

fn refuse_newer(found: i64, store: &str) -> Result<()> {
    if found > KNOWN { Err(Error::TooNew { store: store.to_owned(), found, known: KNOWN }) } else { Ok(()) }
}

async fn version(session: &mut Session) -> Result<i64> {
    let rows = session.query("SELECT COALESCE(MAX(version), 0) FROM schema_version", &[]).await?;
    rows.first().map_or(Ok(0), |row| row.get(0))
}
