//! The settings of a running proxy, and how a reload replaces them.

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;

use crate::config::{Client, ClientTable, Config, File, FileFlags, InvalidKey, Roster, Secret};
use crate::runtime::{blocking, now};
use crate::spend::Accounting;
use crate::store::StoredKeys;
use crate::strategy::{Split, Strategies};
use pleat_engine::NamedStrategy;

/// Only this many revoked clients are remembered. An older one's key is still refused, but as an unknown key.
const MAX_FORMER_CLIENTS: usize = 1000;

/// A snapshot of the settings. A request takes one and uses it to its end.
#[derive(Clone)]
pub struct Settings {
    pub config: Arc<Config>,
    pub roster: Arc<Roster>,
    pub(super) admin_token: Secret,
    /// The clients whose keys a reload has revoked, newest first. If that reload failed, they are also still in
    /// `config`.
    revoked: Vec<Arc<ClientTable>>,
    pub(super) strategies: Strategies,
    pub default_strategy: NamedStrategy,
    pub(super) split: Option<Arc<Split>>,
}

/// The settings in force, which a reload replaces as a whole.
pub struct LiveSettings {
    current: watch::Sender<Arc<Settings>>,
    /// Serialises reloads and changes of the stored keys, so that neither undoes the other.
    changing: Mutex<()>,
    accounting: Arc<Accounting>,
    /// The generated admin token, which applies if the settings have none.
    pub(super) own_admin_token: String,
}

impl Settings {
    /// `strategies` are those compiled into the program. The config adds its own.
    pub(super) fn new(config: Config, mut strategies: Strategies, own_admin_token: &str) -> anyhow::Result<Self> {
        config.check_for_serving()?;
        strategies.configure(&config.strategies, config.strategy_timeout)?;
        let default_strategy =
            strategies.resolve(&config.strategy, &config.origins.name("strategy"), config.strategy_timeout)?;
        strategies.put(default_strategy.clone());
        let split = Split::new(&config.split, &strategies)?.map(Arc::new);
        let admin_token = config.admin_token.clone().unwrap_or_else(|| Secret::of(own_admin_token.as_bytes()));
        config.limits_without_effect().for_each(|note| tracing::warn!("{note}"));
        let config = Arc::new(config);
        let roster = Arc::new(Roster::new(config.clone(), Arc::default()));
        Ok(Self { config, roster, admin_token, revoked: Vec::new(), strategies, default_strategy, split })
    }

    /// Returns the client with this key, or `None` if the key is not known.
    pub(super) fn client_with(&self, key: &Secret) -> Option<Result<Arc<Client>, InvalidKey>> {
        match self.revoked.iter().find(|client| client.key.as_ref() == Some(key)) {
            Some(client) => Some(Err(InvalidKey::revoked(&client.name))),
            None => self.roster.client_with(key, now()),
        }
    }

    /// The clients whose keys from the settings file are accepted.
    fn admitted(&self) -> impl Iterator<Item = &Arc<ClientTable>> {
        let is_revoked = |client: &ClientTable| self.revoked.iter().any(|revoked| revoked.key == client.key);
        self.config.clients.values().filter(move |client| client.key.is_some() && !is_revoked(client))
    }
}

impl LiveSettings {
    pub(super) fn new(settings: Settings, own_admin_token: String, accounting: Arc<Accounting>) -> Self {
        accounting.follow(&settings.roster);
        Self {
            current: watch::Sender::new(Arc::new(settings)),
            changing: Mutex::default(),
            accounting,
            own_admin_token,
        }
    }

    /// Replaces the keys from `pleat keys` with the store's current ones. This is slow.
    pub(super) fn set_stored_keys(&self, stored: StoredKeys) {
        let _turn = self.changing.lock();
        self.publish(Settings::clone(&self.get()), Arc::new(stored));
    }

    fn publish(&self, mut settings: Settings, stored: Arc<StoredKeys>) {
        settings.roster = Arc::new(Roster::new(settings.config.clone(), stored));
        // Update the limits first, so that they count a new client's first request.
        self.accounting.follow(&settings.roster);
        self.current.send_replace(Arc::new(settings));
    }

    pub fn get(&self) -> Arc<Settings> {
        self.current.borrow().clone()
    }

    /// Returns a receiver that is notified of each new version of the settings.
    pub fn changes(&self) -> watch::Receiver<Arc<Settings>> {
        self.current.subscribe()
    }

    /// Applies the file that `read` returns, or keeps the old settings if it is invalid. The log and a metric say which
    /// happened. A key that was removed from the file is revoked either way.
    pub async fn reload(
        &self,
        places: &FileFlags,
        read: impl FnOnce() -> anyhow::Result<File>,
        strategies: Strategies,
    ) {
        let (old, accounting) = (self.get(), &self.accounting);
        let replaced = blocking(|| {
            let _turn = self.changing.lock();
            let file = read();
            let only_keys = places.config.as_deref().filter(|_| file.is_err()).and_then(File::with_only_keys);
            self.revoke_keys_missing_from(file.as_ref().ok().or(only_keys.as_ref()));
            self.replace_settings(Config::resolve(places.clone(), file?)?, strategies)
        });
        accounting.metrics.set_reload_failing(replaced.is_err());
        let new = self.get();
        let clients = changes_of_clients(&old, &new);
        let waiting = match replaced {
            Ok(waiting) => waiting,
            Err(error) => {
                return tracing::error!(
                    "the new settings are invalid, so the old ones stay in force: {error:#}{clients}"
                );
            }
        };
        for fault in &new.config.unreadable_keys {
            tracing::warn!(
                "a client cannot connect, because its key cannot be read. Restore the key or remove the client from \
                 the settings before pleat restarts: {fault}"
            );
        }
        if new.config.needs_keys && new.config.teams.is_empty() && new.roster.clients().next().is_none() {
            tracing::warn!("no client is left, so every request gets 401. To serve without clients, restart pleat");
        }
        new.roster.mismatches(now()).iter().for_each(|mismatch| tracing::warn!("{mismatch}"));
        if let (Some(former), None) = (&old.config.default_upstream, &new.config.default_upstream) {
            tracing::warn!(
                "no upstream is at /v1 any more, so harnesses that use it get 404. Set upstream = \"{}\"",
                former.name
            );
        }
        // The flush also moves the limits to a new time zone. If it fails, that is logged and retried.
        let _ = accounting.ledger.flush().await;
        if waiting.is_empty() {
            tracing::info!("reloaded the settings{clients}");
        } else {
            tracing::warn!("reloaded the settings{clients}, but a restart is needed for {}", waiting.join(", "));
        }
    }

    /// Revokes each key that the file no longer has. `file` is `None` if it cannot be read.
    fn revoke_keys_missing_from(&self, file: Option<&File>) {
        let old = self.get();
        let missing: Vec<_> = old.admitted().filter(|client| !client.still_has_key(file)).cloned().collect();
        if !missing.is_empty() {
            let revoked = [missing, old.revoked.clone()].concat();
            self.current.send_replace(Arc::new(Settings { revoked, ..Settings::clone(&old) }));
        }
    }

    /// Replaces the settings. Returns the names of changed settings that take effect only after a restart.
    fn replace_settings(&self, mut config: Config, strategies: Strategies) -> anyhow::Result<Vec<&'static str>> {
        let old = self.get();
        // A file that is half saved, or has lost its last client, must not open the proxy to everyone.
        config.needs_keys |= old.config.needs_keys;
        config.uses_stored_keys = old.config.uses_stored_keys;
        let waiting = config.keep_what_needs_a_restart(&old.config);
        let is_still_revoked =
            |revoked: &&Arc<ClientTable>| config.clients.values().all(|client| client.key != revoked.key);
        let revoked = old.revoked.iter().filter(is_still_revoked).take(MAX_FORMER_CLIENTS).cloned().collect();
        let settings = Settings { revoked, ..Settings::new(config, strategies, &self.own_admin_token)? };
        self.publish(settings, old.roster.stored.clone());
        Ok(waiting)
    }
}

fn changes_of_clients(old: &Settings, new: &Settings) -> String {
    let only_in = |verb: &str, one: &Settings, other: &Settings| {
        let others: BTreeSet<&str> = other.admitted().map(|client| &*client.name).collect();
        let own = one.admitted().filter(|client| !others.contains(&*client.name));
        let names: Vec<&str> = own.map(|client| &*client.name).collect();
        if names.is_empty() { String::new() } else { format!("; clients {verb}: {}", names.join(", ")) }
    };
    only_in("added", new, old) + &only_in("removed", old, new)
}
