//! All that the operator has set, and how a running proxy takes a new version of it.

use std::sync::Arc;

use anyhow::ensure;

use super::Proxy;
use crate::config::Config;
use crate::runtime::blocking;
use crate::strategy::{NamedStrategy, Split, Strategies};

/// A request takes it once, and goes by that to its end.
pub struct Settings {
    pub config: Arc<Config>,
    pub(super) strategies: Strategies,
    pub(super) default_strategy: NamedStrategy,
    pub(super) split: Option<Split>,
}

impl Settings {
    /// `strategies` are the program's own, to which the config adds.
    pub(super) fn new(config: Config, mut strategies: Strategies) -> anyhow::Result<Self> {
        config.check_for_serving()?;
        strategies.configure(&config.strategies, config.strategy_timeout)?;
        let default_strategy = strategies.resolve(&config.strategy, config.strategy_timeout)?;
        strategies.put(default_strategy.clone());
        let split = Split::new(&config.split, &strategies)?;
        Ok(Self { config: Arc::new(config), strategies, default_strategy, split })
    }
}

impl Proxy {
    pub fn settings(&self) -> Arc<Settings> {
        self.settings.read().clone()
    }

    /// Takes the settings that `read` gives, or keeps the old ones. The log and a metric say which.
    pub async fn reload(&self, read: impl FnOnce() -> anyhow::Result<Config>, strategies: Strategies) {
        let old = self.settings();
        let replaced = blocking(|| self.replace_settings(read()?, strategies));
        self.metrics.set_reload_failing(replaced.is_err());
        let waiting = match replaced {
            Ok(waiting) => waiting,
            Err(error) => return tracing::error!("the old settings stay, as the new ones are refused: {error:#}"),
        };
        // This also moves the budgets to a new time zone. A failure is logged, and tried again.
        let _ = self.ledger.flush().await;
        let clients = changes_of_clients(&old.config, &self.settings().config);
        if waiting.is_empty() {
            tracing::info!("reloaded the settings{clients}");
        } else {
            tracing::warn!("reloaded the settings{clients}, but a restart is needed for {}", waiting.join(", "));
        }
    }

    /// Returns the names of the changed ones that wait for a restart.
    fn replace_settings(&self, mut config: Config, strategies: Strategies) -> anyhow::Result<Vec<&'static str>> {
        let old = self.settings();
        // A file that is half saved, or has lost its last client, must not open the proxy to everyone.
        ensure!(
            config.names_clients() || !old.config.names_clients(),
            "it names no client, so anyone would be let in; keep one under [clients.NAME], or restart pleat"
        );
        let waiting = config.keep_what_needs_a_restart(&old.config);
        *self.settings.write() = Arc::new(Settings::new(config, strategies)?);
        self.follow_settings();
        Ok(waiting)
    }

    /// Tells the parts that do not look at the settings with each request.
    pub(super) fn follow_settings(&self) {
        let config = &self.settings().config;
        self.ledger.follow(config);
        self.metrics.forget_budgets();
        for client in config.clients.iter().filter(|client| client.key.is_some()) {
            config.upstreams.iter().for_each(|upstream| self.metrics.introduce(&upstream.name, &client.name));
        }
    }
}

fn changes_of_clients(old: &Config, new: &Config) -> String {
    let only_in = |verb: &str, one: &Config, other: &Config| {
        let own = one.clients.iter().filter(|client| other.clients.iter().all(|it| it.name != client.name));
        let names: Vec<&str> = own.map(|client| &*client.name).collect();
        if names.is_empty() { String::new() } else { format!("; clients {verb}: {}", names.join(", ")) }
    };
    only_in("added", new, old) + &only_in("removed", old, new)
}
