//! The connection pools, and how they open sessions with either database.

use std::sync::{Arc, OnceLock};

use deadpool::managed::{Manager, Metrics, Pool, RecycleError, RecycleResult};
use parking_lot::RwLock;

use super::error::{Error, Result};
use super::health::Health;
use super::opener::Opener;
use super::postgres::Postgres;
use super::schema;
use super::session::Session;
use super::sqlite::Sqlite;
use crate::runtime::blocking;

/// The size of each of the two pools.
const MAX_CONNECTIONS: usize = 8;

pub(super) struct Pools {
    pub database: Arc<Database>,
    pub general: Pool<Connector>,
    /// Reservations have their own pool, so that they and other work never wait for each other.
    pub for_reservations: Pool<Connector>,
    pub health: Health,
}

pub(super) enum Backend {
    Sqlite(Sqlite),
    Postgres(Box<Postgres>),
}

/// The state that both pools of a store share.
pub(super) struct Database {
    pub backend: Backend,
    opener: Opener,
    pub migration_notice: OnceLock<String>,
    /// The store's id, as read by the latest session.
    pub id: RwLock<Option<String>>,
}

/// Opens the sessions of one pool.
pub(super) struct Connector {
    pub database: Arc<Database>,
    pub is_for_reservations: bool,
}

impl Pools {
    pub fn new(backend: Backend, opener: Opener) -> anyhow::Result<Self> {
        // SQLite allows one writer at a time, and the pool's queue is fairer and faster than SQLite's sleep and retry.
        let reserving_size = if matches!(backend, Backend::Sqlite(_)) { 1 } else { MAX_CONNECTIONS };
        let database = Arc::new(Database { backend, opener, migration_notice: OnceLock::new(), id: RwLock::default() });
        let pool = |is_for_reservations, size| {
            Pool::builder(Connector { database: database.clone(), is_for_reservations }).max_size(size).build()
        };
        let (general, for_reservations) = (pool(false, MAX_CONNECTIONS)?, pool(true, reserving_size)?);
        Ok(Self { database, general, for_reservations, health: Health::default() })
    }

    /// Records a failure, and closes the idle sessions, which have most likely failed too.
    pub fn note_failure(&self, error: &Error) {
        self.general.retain(|_, _| false);
        self.for_reservations.retain(|_, _| false);
        self.health.note_fault(&self.database.backend.name(), error);
    }

    pub fn note_success(&self) {
        if self.health.note_success() {
            tracing::info!("the store {} works again", self.database.backend.name());
        }
    }
}

impl Backend {
    pub async fn open(&self) -> Result<Session> {
        Ok(match self {
            Self::Sqlite(sqlite) => Session::Sqlite(blocking(|| sqlite.open())?),
            Self::Postgres(postgres) => Session::Postgres(postgres.open().await?),
        })
    }

    pub fn name(&self) -> String {
        match self {
            Self::Sqlite(sqlite) => sqlite.folder.store().display().to_string(),
            Self::Postgres(postgres) => postgres.name(),
        }
    }
}

impl Database {
    /// If `error` shows that the store of `session` is damaged, sets that store aside, so that the next session starts
    /// a new one.
    pub fn react_to(&self, error: &Error, session: &Session) {
        if let (Error::Corrupt(_), Backend::Sqlite(sqlite), Session::Sqlite(session)) = (error, &self.backend, session)
            && let Err(error) = blocking(|| sqlite.set_aside(session.files))
        {
            tracing::error!("the damaged store {} stays in use: {error}", self.backend.name());
        }
    }
}

impl Connector {
    async fn open(&self) -> Result<Session> {
        let Database { backend, opener, migration_notice, id } = &*self.database;
        let mut session = backend.open().await?;
        let migrated = schema::migrate(&mut session, &backend.name(), *opener).await;
        if let Some(notice) = migrated.inspect_err(|error| self.database.react_to(error, &session))? {
            tracing::warn!("{notice}");
            migration_notice.get_or_init(|| notice);
        }
        *id.write() =
            schema::store_id(&mut session).await.inspect_err(|error| self.database.react_to(error, &session))?;
        if matches!(session, Session::Postgres(_)) && self.is_for_reservations {
            // A reservation lasts for seconds, so no request waits for it to reach the database's disk.
            session.batch("SET synchronous_commit = off").await?;
        }
        Ok(session)
    }
}

impl Manager for Connector {
    type Type = Session;
    type Error = Error;

    async fn create(&self) -> Result<Session> {
        // The future is boxed because it is large, and would otherwise be embedded in every request's future.
        match Box::pin(self.open()).await {
            Err(Error::Corrupt(_)) => Box::pin(self.open()).await,
            opened => opened,
        }
    }

    async fn recycle(&self, session: &mut Session, _: &Metrics) -> RecycleResult<Error> {
        let is_usable = match (&self.database.backend, &*session) {
            (Backend::Sqlite(sqlite), Session::Sqlite(session)) => sqlite.is_current(session),
            (_, session) => matches!(session, Session::Postgres(session) if !session.is_closed()),
        };
        if is_usable { Ok(()) } else { Err(RecycleError::message("it is stale")) }
    }
}
