//! The server: listener, routing, upstream calls and the relay of replies.

pub mod about;
mod access;
mod admin;
mod admin_token;
mod admission;
mod advice;
mod allow_lists;
mod arms;
mod attempt;
mod background;
mod body;
mod call;
mod calling_process;
mod compactor;
mod ended_trip;
mod error;
mod exchange;
mod harness_name;
mod headers;
mod held_key;
mod hop;
mod limit_headers;
mod listener;
mod login;
mod me;
mod objects;
mod page_response;
mod passthrough;
mod pauses;
mod payload;
mod peer;
mod pings;
mod projects;
mod recorder;
mod request_body;
mod response;
mod route;
mod runtimes;
mod services;
mod settings;
mod socket;
mod socket_dispatch;
mod socket_ends;
mod socket_handshake;
mod socket_lane;
mod socket_turn;
mod stored_keys;
mod summarizer;
mod tls;
mod trip;
mod write_timeout;

use std::sync::Arc;
use std::time::Duration;

use pleat_engine::Engine;

use admin::Admin;
use admission::Admission;
pub use call::RunLabels;
use compactor::Compactor;
use exchange::Exchange;
pub use listener::{bind, inherit_or_bind, serve};
pub use me::{ME_PATH, OwnStatus};
pub use peer::Peer;
use recorder::Recorder;
use request_body::BodyReader;
use services::TripServices;
use settings::{LiveSettings, Settings};
use stored_keys::KeyFollower;

use crate::config::{Config, File, FileFlags};
use crate::notes::Notes;
use crate::runtime::Tasks;
use crate::spend::{Accounting, LedgerRole, Spans};
use crate::store::{self, Opener};
use crate::strategy::Strategies;

/// How long the server waits for the store to open before it starts without it.
const OPENING_WAIT: Duration = Duration::from_secs(3);

/// All parts of the server. Only the listener and the router get the whole; other code is passed the parts that it
/// uses.
pub struct Proxy {
    pub accounting: Arc<Accounting>,
    pub notes: Arc<Notes>,
    settings: Arc<LiveSettings>,
    keys: Arc<KeyFollower>,
    run: Option<RunLabels>,
    exchange: Exchange,
    admin: Admin,
    /// The tasks of HTTP/2 requests.
    streams: Tasks,
}

impl Proxy {
    pub fn new(
        config: Config,
        strategies: Strategies,
        run: Option<RunLabels>,
        spans: Option<Spans>,
    ) -> anyhow::Result<Self> {
        config.check_for_starting()?;
        let own_admin_token = admin_token::read_or_make(&config.data_dir)?;
        let settings = Settings::new(config, strategies, &own_admin_token)?;
        let config = settings.config.clone();
        let recorder = Recorder::of(&config)?;
        std::thread::Builder::new().spawn(pleat_wire::tokens::load_vocabulary)?;
        let store = Arc::new(config.store(if run.is_some() { Opener::Command } else { Opener::Server })?);
        let engine = Arc::new(Engine::new(config.memo_bytes, store.is_shared()));
        let role = if run.is_some() { LedgerRole::Run } else { LedgerRole::Server };
        let accounting = Arc::new(Accounting::new(store, &config, role, spans)?);
        let settings = Arc::new(LiveSettings::new(settings, own_admin_token, accounting.clone()));
        let keys = Arc::new(KeyFollower::new(settings.clone(), &accounting));
        let notes = Arc::<Notes>::default();
        let services = Arc::new(TripServices::new(&config, accounting.clone(), notes.clone()));
        let compactor = Compactor::new(engine.clone(), services.clone());
        let models = services.models.clone();
        Ok(Self {
            exchange: Exchange {
                bodies: BodyReader::default(),
                socket_histories: BodyReader::default(),
                compactor,
                recorder,
                services,
            },
            admin: Admin {
                accounting: accounting.clone(),
                engine,
                models,
                notes: notes.clone(),
                run: run.as_ref().map(|run| run.id.clone()),
                build: about::Build::of_this_process(),
            },
            accounting,
            notes,
            settings,
            keys,
            run,
            streams: Tasks::default(),
        })
    }

    /// Runs the checks of [`Proxy::new`] without touching the data folder.
    pub fn check(config: Config, strategies: Strategies) -> anyhow::Result<Arc<Config>> {
        config.check_for_starting()?;
        let settings = Settings::new(config, strategies, "")?;
        Recorder::of(&settings.config)?;
        Ok(settings.config)
    }

    /// Returns a page's address. It includes pleat's own admin token, unless the operator has set one.
    pub fn page_address(&self, origin: &str, path: &str, query: &[(&str, &str)]) -> String {
        let token = self
            .settings()
            .config
            .admin_token
            .is_none()
            .then_some((login::TOKEN_FIELD, &*self.settings.own_admin_token));
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(query).extend_pairs(token).finish();
        if query.is_empty() { format!("{origin}{path}") } else { format!("{origin}{path}?{query}") }
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.settings.get()
    }

    fn admission(&self) -> Admission<'_> {
        Admission {
            settings: &self.settings,
            keys: &self.keys,
            run: self.run.as_ref(),
            objects: &self.exchange.services.objects,
            accounting: &self.accounting,
            notes: &self.notes,
        }
    }

    pub fn engine(&self) -> &Arc<Engine> {
        &self.exchange.compactor.engine
    }

    /// See [`LiveSettings::reload`].
    pub async fn reload(
        &self,
        places: &FileFlags,
        read: impl FnOnce() -> anyhow::Result<File>,
        strategies: Strategies,
    ) {
        self.settings.reload(places, read, strategies).await;
    }

    /// Opens the store and books what an earlier process left in the journal. pleat starts even if the store is down,
    /// but not if the store is from a newer version.
    pub async fn open_store(&self) -> anyhow::Result<()> {
        let (ledger, keys) = (self.accounting.ledger.clone(), self.keys.clone());
        let open = tokio::spawn(async move {
            drop(ledger.store().connect().await?);
            // Load the keys first, because limits need the records' clients. Load them again afterwards, because a
            // damaged store has none until the flush has salvaged it.
            let _ = keys.catch_up().await;
            ledger.flush().await?;
            keys.catch_up().await
        });
        match tokio::time::timeout(OPENING_WAIT, open).await {
            Ok(Ok(Err(error @ store::Error::TooNew { .. }))) => Err(error.into()),
            Ok(Ok(Ok(()))) => {
                let mismatches = self.settings().roster.mismatches(crate::runtime::now());
                mismatches.iter().for_each(|mismatch| tracing::warn!("{mismatch}"));
                Ok(())
            }
            _ => Ok(()),
        }
    }
}
