//! The database. Its SQL is written once, against [`Connection`], in the subset that SQLite and PostgreSQL share.

mod clock;
mod connection;
mod conversations;
mod error;
mod health;
mod keys;
mod models;
mod objects;
mod opener;
mod pipeline;
mod pool;
mod postgres;
mod schema;
mod session;
mod sqlite;
mod unverified;
mod upgrade;
mod values;

use std::path::Path;
use std::time::Duration;

use deadpool::managed::{Pool, PoolError};

pub use clock::trusted_time;
pub use connection::Connection;
pub use conversations::{expire, save_state};
use error::within;
pub use error::{Error, Result};
pub use keys::{ClientRow, GrantRow, KeyChanges, KeyRow, StoredKeys, save_key_uses};
pub use objects::{ObjectRow, queue_objects};
pub use opener::Opener;
pub use pipeline::Lock;
use pool::{Backend, Connector, Pools};
pub use postgres::Postgres;
use session::Session;
pub use sqlite::{Damage, DamagedStore};
pub use values::{Row, Value};

/// The timeouts for work that a request waits on.
const SHORT_TIMEOUTS: Timeouts = Timeouts { connection: Duration::from_secs(2), statement: Duration::from_secs(1) };
const LONG_TIMEOUTS: Timeouts = Timeouts { connection: Duration::from_secs(10), statement: Duration::from_secs(30) };

struct Timeouts {
    /// The time allowed for getting a connection, which includes opening and migrating the database.
    connection: Duration,
    statement: Duration,
}

/// The database, with its pools of connections. Each fault is logged and counted here, so a caller that can do without
/// the store may ignore it.
pub struct Store {
    pools: Pools,
}

impl Store {
    /// Prepares the store in `database`, or else in the data folder. Nothing is opened yet.
    pub fn new(database: Option<Postgres>, data_dir: &Path, opener: Opener) -> anyhow::Result<Self> {
        let embedded = || Backend::Sqlite(sqlite::Sqlite::in_folder(data_dir));
        let backend =
            database.map_or_else(embedded, |database| Backend::Postgres(Box::new(database.opened_by(opener))));
        Ok(Self { pools: Pools::new(backend, opener)? })
    }

    /// The store's name for messages. It holds no password.
    pub fn name(&self) -> String {
        self.pools.database.backend.name()
    }

    /// A random id that all processes on this store share. It is `None` until the store has been opened.
    pub fn id(&self) -> Option<String> {
        self.pools.database.id.read().clone()
    }

    /// Whether other replicas write here too.
    pub fn is_shared(&self) -> bool {
        matches!(self.pools.database.backend, Backend::Postgres(_))
    }

    /// Whether this is an embedded store whose file does not exist yet.
    pub fn is_missing(&self) -> bool {
        matches!(&self.pools.database.backend, Backend::Sqlite(sqlite) if !sqlite.folder.has_store())
    }

    pub fn faults(&self) -> u64 {
        self.pools.health.faults()
    }

    /// The message that this process logged when it migrated the store, for commands whose log the user does not see.
    pub fn migration_notice(&self) -> Option<&str> {
        self.pools.database.migration_notice.get().map(String::as_str)
    }

    pub fn is_failing(&self) -> bool {
        self.pools.health.is_failing()
    }

    pub async fn connect(&self) -> Result<Connection<'_>> {
        self.lend(&self.pools.general, LONG_TIMEOUTS).await
    }

    /// A connection for work that a request waits on. This fails at once if the store has just failed.
    pub async fn connect_fail_fast(&self) -> Result<Connection<'_>> {
        self.lend_fail_fast(&self.pools.general).await
    }

    /// Like [`Store::connect_fail_fast`], from the pool that is set aside for checking spending limits.
    pub async fn connect_for_reserving(&self) -> Result<Connection<'_>> {
        self.unless_being_salvaged(self.lend_fail_fast(&self.pools.for_reservations).await?)
    }

    /// A connection for polling the clients' keys. A store can be readable and still refuse writes, so a success here
    /// ends an outage only if the previous poll `had_failed`.
    pub async fn connect_for_keys(&self, had_failed: bool) -> Result<Connection<'_>> {
        let mut connection = self.unless_being_salvaged(self.connect().await?)?;
        connection.success_ends_outage = had_failed;
        Ok(connection)
    }

    /// Whether the store has just failed, so that no request should wait for it.
    pub fn is_backing_off(&self) -> bool {
        self.pools.health.is_backing_off()
    }

    /// A damaged or deleted store whose contents have yet to be moved into this one.
    pub async fn next_to_salvage(&self) -> Result<Option<DamagedStore<'_>>> {
        let Backend::Sqlite(sqlite) = &self.pools.database.backend else { return Ok(None) };
        // Connecting detects a deleted file, even while no requests arrive.
        drop(self.connect().await?);
        DamagedStore::next_in(&sqlite.folder).await.inspect_err(|error| self.report(error))
    }

    /// Upgrades the rows that a salvage has copied from an older release's store.
    pub async fn rewrite_old_rows(&self) -> Result<()> {
        let mut session = self.pools.database.backend.open().await?;
        upgrade::rewrite_old_rows(&mut session, crate::runtime::now()).await
    }

    /// Fails unless a request could start a transaction now.
    pub async fn probe(&self) -> Result<()> {
        let mut connection = self.connect_fail_fast().await?;
        connection.begin(Lock::Probe);
        connection.commit().await
    }

    /// Checks that this version can use the store, without creating or migrating it. Returns whether it can be read
    /// without a migration.
    pub async fn check_version(&self) -> Result<bool> {
        let check = async {
            let mut session = match &self.pools.database.backend {
                Backend::Sqlite(sqlite) if !sqlite.folder.has_store() => return Ok(false),
                Backend::Sqlite(sqlite) => Session::Sqlite(crate::runtime::blocking(|| sqlite.connect())?),
                backend => backend.open().await?,
            };
            schema::check(&mut session, &self.name()).await
        };
        within(LONG_TIMEOUTS.connection, check).await
    }

    /// Like [`Store::check_version`], but also fails if this user may not write to the store.
    pub async fn check_writable(&self) -> Result<()> {
        if let Backend::Sqlite(sqlite) = &self.pools.database.backend {
            sqlite.folder.check_writable()?;
        }
        self.check_version().await.map(drop)
    }

    /// Counts a fault of anything that pleat stores, and logs the first of each burst.
    pub fn report(&self, error: &dyn std::fmt::Display) {
        self.pools.health.note_fault(&self.name(), error);
    }

    /// Refuses the connection during a salvage, because the store would then show no keys and no spend.
    fn unless_being_salvaged<'s>(&self, connection: Connection<'s>) -> Result<Connection<'s>> {
        match &self.pools.database.backend {
            Backend::Sqlite(sqlite) if sqlite.folder.needs_salvage() => {
                Err(Error::Failed("it is being salvaged".to_owned()))
            }
            _ => Ok(connection),
        }
    }

    async fn lend_fail_fast(&self, pool: &Pool<Connector>) -> Result<Connection<'_>> {
        if self.is_backing_off() {
            return Err(Error::Failed(format!("{} is failing", self.name())));
        }
        self.lend(pool, SHORT_TIMEOUTS).await
    }

    async fn lend(&self, pool: &Pool<Connector>, timeouts: Timeouts) -> Result<Connection<'_>> {
        let get = async {
            pool.get().await.map_err(|error| match error {
                PoolError::Backend(error) => error,
                other => Error::Failed(other.to_string()),
            })
        };
        let pooled = within(timeouts.connection, get).await.inspect_err(|error| self.pools.note_failure(error))?;
        Ok(Connection::new(&self.pools, pooled, timeouts.statement))
    }
}
