//! The settings, checked and converted to types before anything listens. A flag overrides its variable, and a variable
//! overrides the file.

mod allowed_paths;
mod clients;
mod file;
mod flags;
mod keys;
mod memory;
mod models;
mod origins;
mod roster;
pub mod service;
mod teams;
mod tls;
pub mod values;

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use pleat_strategies::{Conventions, Thresholds, Tokens, Trigger};
use pleat_wire::{Billing, has_chatgpt_login};

pub use clients::{ClientTable, table_of};
pub use file::{File, UpstreamEntry};
pub use flags::{FileFlags, Flags, LogFormat, Outage, ThresholdFlags, base_url};
pub use keys::{Secret, is_client_key, is_random_token, new_client_key, random_token};
pub use origins::Origins;
pub use roster::{Client, DEFAULT_CLIENT, InvalidKey, Roster, SpendBudget, Team};
pub use teams::{Limits, NameList, Rules, existing_team};
pub use values::Retention;

use crate::calendar::Zone;
use crate::store::{Opener, Postgres, Store};
use crate::upstream::{AwsKey, Upstream};
use pleat_engine::models::{Catalogue, Model};
use pleat_wire::prices::Money;

pub const DEFAULT_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 8787);
const DEFAULT_UPSTREAM: &str = "default";
/// A run's route to the Gemini API has this name, whatever its URL.
const GEMINI_UNDER_RUN: &str = "via-gemini";
const GEMINI_HOST: &str = "generativelanguage.googleapis.com";
const DEFAULT_STRATEGY: &str = "fold";
const DEFAULT_STRATEGY_TIMEOUT: Duration = Duration::from_secs(10);
/// The first segments of pleat's own paths.
const RESERVED_NAMES: [&str; 4] = ["v1", "metrics", "healthz", "ui"];

pub struct Config {
    pub listen: SocketAddr,
    pub data_dir: PathBuf,
    database: Option<Postgres>,
    pub upstreams: Vec<Arc<Upstream>>,
    pub default_upstream: Option<Arc<Upstream>>,
    models: models::ModelTable,
    /// The URL from which a newer catalogue may be fetched.
    pub catalogue_source: Option<String>,
    pub strategy: String,
    /// The entries of `[strategies]`: each name with its definition.
    pub strategies: Vec<(String, String)>,
    /// The names and weights of the arms that conversations are split among.
    pub split: Vec<(String, f64)>,
    pub origins: Origins,
    pub strategy_timeout: Duration,
    pub trigger: Trigger,
    pub thresholds: Thresholds,
    pub budget: Option<Tokens>,
    harness_window: Option<Tokens>,
    /// `None` unless this is the user's own service.
    pub service: Option<service::Service>,
    pub conventions: Arc<Conventions>,
    pub overflow_pattern: Option<regex::Regex>,
    pub summary_model: Option<String>,
    pub summary_upstream: Option<Arc<Upstream>>,
    pub summary_wait: Option<Duration>,
    pub stream_usage: bool,
    pub cache_marks: bool,
    pub keeps_warm: bool,
    pub recalls: bool,
    pub idle_timeout: Duration,
    pub client_timeout: Duration,
    pub drain_timeout: Duration,
    pub record: Option<PathBuf>,
    pub zone: Zone,
    pub log_format: LogFormat,
    /// `None` keeps the retention that the store already has.
    pub retention: Option<Retention>,
    pub memo_bytes: u64,
    pub in_flight_bytes: u64,
    pub max_connections: u64,
    pub teams: BTreeMap<String, teams::TeamTable>,
    pub clients: clients::ClientTables,
    /// Whether every request needs a client's key, which is so once the settings have named a client or a team.
    pub needs_keys: bool,
    /// Whether keys from `pleat keys` are checked. One person's proxy forwards them instead, since they are meant for a
    /// team's server.
    pub uses_stored_keys: bool,
    /// The session limit for clients that do not have their own.
    session_limit: Option<Money>,
    pub webhook: Option<reqwest::Url>,
    pub tls: Option<Arc<rustls::ServerConfig>>,
    /// An error for each client key that cannot be read. That prevents a start, and on a reload it locks the client
    /// out.
    pub unreadable_keys: Vec<String>,
    /// The admin token, if the operator has set one.
    pub admin_token: Option<Secret>,
    show_text: Option<bool>,
    pub store_outage: Outage,
}

impl Config {
    /// Loads the settings for a subcommand that only reads. It needs no keys, and has none of the proxy's flags.
    pub fn for_reading(places: FileFlags) -> anyhow::Result<Self> {
        let mut file = File::find_and_warn(places.config.as_deref())?;
        file.clients.clear();
        file.teams.clear();
        Self::without_secrets(places, file)
    }

    /// Like [`Self::for_reading`], but with the clients and teams.
    pub fn for_managing_keys(places: FileFlags) -> anyhow::Result<Self> {
        let file = File::find_and_warn(places.config.as_deref())?;
        Self::without_secrets(places, file)
    }

    fn without_secrets(places: FileFlags, mut file: File) -> anyhow::Result<Self> {
        (file.flags.tls_cert, file.flags.tls_key) = (None, None);
        for upstream in file.upstreams.values_mut() {
            upstream.key_env = None;
            upstream.key_file = None;
            upstream.key_command = None;
            upstream.aws_command = None;
        }
        Self::resolve(places, file)
    }

    /// Checks the settings and applies the defaults. The command line's flags must already be in `file.flags`.
    pub fn resolve(places: FileFlags, file: File) -> anyhow::Result<Self> {
        let flags = &file.flags;
        let mut origins = file.origins.clone();
        if places.database.is_some() {
            origins.override_key("database");
        }
        let data_dir = places.data_dir_or(&file.places)?;
        let database = places.database.or(file.places.database.clone()).map(|url| {
            Postgres::from_url(&url).map_err(|fix| {
                anyhow!("invalid value '{}' for {}: {fix}", without_password(&url), origins.name("database"))
            })
        });
        let (upstreams, default_upstream) = upstreams(&file)?;
        // The service has no default upstream: each harness has its own route, and a key must never go to the wrong
        // one.
        let default_upstream = default_upstream.filter(|_| file.service.is_none());
        let summary_upstream = flags.summary_upstream.as_ref().map(|name| {
            let upstream = upstreams.iter().find(|upstream| upstream.name.eq_ignore_ascii_case(name)).cloned();
            let setting = origins.name("summary_upstream");
            upstream.with_context(|| format!("invalid value '{name}' for {setting}: use a name from [upstreams]"))
        });
        let teams = teams::teams(&file)?;
        let (clients, unreadable_keys) = clients::tables(&file, &teams)?;
        let needs_keys = !(clients.is_empty() && teams.is_empty());
        // The harnesses that pleat configures use plain HTTP on loopback.
        let tls = if file.is_personal { None } else { tls::read(flags, &origins)? };
        Ok(Self {
            listen: flags.listen.unwrap_or(DEFAULT_ADDRESS),
            show_text: flags.show_text,
            data_dir,
            database: database.transpose()?,
            models: models::ModelTable::new(&file),
            catalogue_source: flags.refresh_catalogue.clone().and_then(|source| source.0),
            strategy: flags.strategy.clone().unwrap_or_else(|| DEFAULT_STRATEGY.to_owned()),
            strategies: file.strategies.iter().map(|(name, entry)| (name.clone(), entry.strategy.clone())).collect(),
            split: file.split.clone(),
            strategy_timeout: flags.strategy_timeout.unwrap_or(DEFAULT_STRATEGY_TIMEOUT),
            trigger: flags.trigger.unwrap_or(Trigger::Window),
            thresholds: flags.thresholds.over(Thresholds::default(), &origins)?,
            budget: flags.budget,
            harness_window: flags.harness_window,
            service: file.service.clone(),
            conventions: Arc::new(file.conventions.clone()),
            overflow_pattern: flags.overflow_pattern.clone(),
            summary_model: flags.summary_model.clone(),
            summary_upstream: summary_upstream.transpose()?,
            summary_wait: flags.summary_wait,
            stream_usage: flags.stream_usage.unwrap_or(true),
            cache_marks: flags.cache_marks.unwrap_or(true),
            recalls: flags.recall.unwrap_or(false),
            keeps_warm: flags.keep_warm.unwrap_or(false),
            idle_timeout: flags.idle_timeout.unwrap_or(Duration::from_mins(15)),
            client_timeout: flags.client_timeout.unwrap_or(Duration::from_mins(1)),
            drain_timeout: flags.drain_timeout.unwrap_or(Duration::from_mins(2)),
            record: flags.record.clone(),
            zone: flags.time_zone.clone().unwrap_or_default(),
            log_format: flags.log_format.unwrap_or(LogFormat::Text),
            retention: flags.retention_days,
            memo_bytes: flags.memo_mib.unwrap_or_else(memory::default_memo_mib) << 20,
            in_flight_bytes: flags.in_flight_mib.unwrap_or_else(memory::default_in_flight_mib) << 20,
            max_connections: flags.max_connections.unwrap_or(8192),
            teams,
            clients,
            needs_keys,
            uses_stored_keys: needs_keys || !file.is_personal,
            session_limit: flags.session_usd.map(Money::from_usd),
            webhook: flags.notify.as_deref().map(|url| values::webhook(&origins.name("notify"), url)).transpose()?,
            tls,
            unreadable_keys,
            admin_token: flags
                .admin_token
                .as_deref()
                .map(|token| Secret::new(&origins.name("admin_token"), token))
                .transpose()?,
            store_outage: flags.store_outage.unwrap_or(Outage::Admit),
            upstreams,
            default_upstream,
            origins,
        })
    }

    /// The checks that apply only at the start, in addition to [`Config::check_for_serving`].
    pub fn check_for_starting(&self) -> anyhow::Result<()> {
        match self.unreadable_keys.first() {
            Some(fault) => bail!("{fault}; give that client a key, or remove it from the settings"),
            None => Ok(()),
        }
    }

    /// The checks that apply at the start and on every reload.
    pub fn check_for_serving(&self) -> anyhow::Result<()> {
        ensure!(
            !self.upstreams.is_empty(),
            "no upstream is set: pass --upstream with the base URL that the harness had before, or a preset such as \
             openai, anthropic, openrouter or ollama"
        );
        let is_open = !self.listen.ip().is_loopback() && !self.needs_keys;
        if let Some(upstream) = self.upstreams.iter().find(|upstream| is_open && upstream.holds_key()) {
            bail!(
                "pleat holds the key of the upstream `{}`, and anyone who can reach {} could spend it; give each caller \
                 a key under [teams.NAME] or [clients.NAME], or listen on 127.0.0.1",
                upstream.name,
                self.listen
            );
        }
        let known: Vec<&str> = self.upstreams.iter().map(|upstream| &*upstream.name).collect();
        for (name, team) in &self.teams {
            team.of_each_member.check_upstreams(&known).with_context(|| format!("[teams.{name}]"))?;
        }
        for (name, client) in &self.clients {
            client.rules.check_upstreams(&known).with_context(|| format!("[clients.{name}]"))?;
        }
        Ok(())
    }

    /// Returns a warning for each client whose own limit has no effect because its team's is lower.
    pub fn limits_without_effect(&self) -> impl Iterator<Item = String> {
        self.clients.values().filter_map(|client| {
            let (team, own) = (client.team.as_ref()?, client.rules.limits);
            let lowest = own.within(self.teams.get(team)?.of_each_member.limits);
            let pairs = [(own.daily, lowest.daily), (own.monthly, lowest.monthly), (own.session, lowest.session)];
            pairs.iter().any(|(own, lowest)| own.is_some() && own != lowest).then(|| {
                format!(
                    "the limit in [clients.{}] has no effect, because [teams.{team}] sets a lower one for each member",
                    client.name
                )
            })
        })
    }

    /// Whether any caller could have a spending limit.
    pub fn has_limits(&self) -> bool {
        let of_teams = self.teams.values().flat_map(|team| [team.shared, team.of_each_member.limits]);
        let mut all = of_teams.chain(self.clients.values().map(|client| client.rules.limits));
        self.session_limit.is_some() || all.any(Limits::is_any_set)
    }

    /// Whether the pages show conversations' text. `is_named` says whether the client has a key.
    pub fn shows_text(&self, is_named: bool) -> bool {
        self.show_text.unwrap_or(self.listen.ip().is_loopback() && !self.needs_keys && !is_named)
    }

    /// The prompt size at which this harness compacts by itself, if pleat's or the harness's settings give one.
    pub fn window_of_harness(&self, harness: &str) -> Option<Tokens> {
        self.harness_window.or_else(|| self.service.as_ref()?.harness_windows.get(harness).copied())
    }

    /// The upstream for the Gemini API, if there is exactly one.
    pub fn gemini_upstream(&self) -> Option<&Arc<Upstream>> {
        let is_gemini = |it: &&Arc<Upstream>| it.name == GEMINI_UNDER_RUN || it.base.host() == GEMINI_HOST;
        let mut all = self.upstreams.iter().filter(is_gemini);
        all.next().filter(|_| all.next().is_none())
    }

    /// Returns the upstream to use when a request's path names `upstream`. A ChatGPT login redirects Codex's requests.
    pub fn upstream_by_login(&self, upstream: Arc<Upstream>, headers: &http::HeaderMap) -> Arc<Upstream> {
        let is_for_chatgpt =
            self.service.is_some() && upstream.name == service::CODEX_BY_LOGIN && has_chatgpt_login(headers);
        let other = self.upstreams.iter().find(|other| is_for_chatgpt && other.name == service::CODEX_WITH_CHATGPT);
        other.cloned().unwrap_or(upstream)
    }

    /// The base URL by which clients reach an upstream through the proxy at `origin`.
    pub fn base_of(&self, upstream: &Arc<Upstream>, origin: &str) -> String {
        let is_default = self.default_upstream.as_ref().is_some_and(|default| Arc::ptr_eq(default, upstream));
        if is_default { origin.to_owned() } else { format!("{origin}/{}", upstream.name) }
    }

    /// Restores the settings that a running process cannot change. Returns the names of those that differed.
    pub fn keep_what_needs_a_restart(&mut self, running: &Self) -> Vec<&'static str> {
        fn keep<T: Clone + PartialEq>(name: &'static str, new: &mut T, old: &T) -> Option<&'static str> {
            let wanted = std::mem::replace(new, old.clone());
            (wanted != *old).then_some(name)
        }
        let kept = [
            keep("listen", &mut self.listen, &running.listen),
            keep("data_dir", &mut self.data_dir, &running.data_dir),
            keep("database", &mut self.database, &running.database),
            keep("record", &mut self.record, &running.record),
            keep("log_format", &mut self.log_format, &running.log_format),
            keep("memo_mib", &mut self.memo_bytes, &running.memo_bytes),
            // A new certificate applies at once, but clients could not follow a change between HTTP and HTTPS.
            (self.tls.is_some() != running.tls.is_some()).then(|| {
                self.tls.clone_from(&running.tls);
                "tls_cert"
            }),
        ];
        kept.into_iter().flatten().collect()
    }

    pub fn store(&self, opener: Opener) -> anyhow::Result<Store> {
        Store::new(self.database.clone(), &self.data_dir, opener)
    }

    /// How the upstream at this address bills, if the operator has set that.
    pub fn billing_at(&self, address: &str) -> Option<Billing> {
        self.models.billing_at(address)
    }

    /// The models that have some prices in the settings, but too few to be priced even with the catalogue's help.
    pub fn partly_priced_models(&self, catalogue: &Catalogue) -> Vec<&str> {
        let addresses = || self.upstreams.iter().map(|upstream| &*upstream.address).chain([""]);
        let is_unpriced =
            |name: &&str| addresses().all(|address| self.model(name, address, catalogue).pricing().is_none());
        self.models.priced_names().filter(is_unpriced).collect()
    }

    /// Builds a model from the config and the catalogue. `address` is its upstream's, or empty for none.
    pub fn model(&self, name: &str, address: &str, catalogue: &Catalogue) -> Model {
        let host = address.split(['/', ':']).nth(3).unwrap_or_default();
        Model::new(name, address, self.models.settings(name, address), catalogue.find(name, host))
    }
}

/// All upstreams, and the default one at `/v1`.
type Upstreams = (Vec<Arc<Upstream>>, Option<Arc<Upstream>>);

fn upstreams(file: &File) -> anyhow::Result<Upstreams> {
    let mut all = Vec::new();
    for (name, entry) in &file.upstreams {
        let is_segment =
            !name.is_empty() && name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_".contains(letter));
        ensure!(
            is_segment && !RESERVED_NAMES.contains(&name.to_ascii_lowercase().as_str()),
            "[upstreams.{name}]: the name is part of a path, so use letters, digits and dashes, and none of {}",
            RESERVED_NAMES.join(", ")
        );
        let setting = format!("[upstreams.{name}]");
        let (key, aws_key) = keys::of_upstream(&setting, entry, &file.folder)?;
        all.push(Arc::new(Upstream::new(
            name,
            flags::base_url(&format!("url in {setting}"), &entry.url)?,
            key,
            aws_key,
        )));
    }
    let named = |name: &str| all.iter().find(|upstream| upstream.name.eq_ignore_ascii_case(name)).cloned();
    let default = match file.flags.upstream.as_deref() {
        None => named(DEFAULT_UPSTREAM).or_else(|| all.first().filter(|_| all.len() == 1).cloned()),
        Some(name) if named(name).is_some() => named(name),
        Some(url) => {
            let upstream = Arc::new(Upstream::new(
                DEFAULT_UPSTREAM,
                flags::base_url(&file.origins.name("upstream"), url)?,
                None,
                AwsKey::from_environment(),
            ));
            all.retain(|other| other.name != DEFAULT_UPSTREAM);
            all.push(upstream.clone());
            Some(upstream)
        }
    };
    Ok((all, default))
}

/// The folder for the user's own settings.
pub fn config_folder() -> Option<PathBuf> {
    Some(project_folders()?.config_dir().to_owned())
}

fn project_folders() -> Option<directories::ProjectDirs> {
    directories::ProjectDirs::from("", "", "pleat")
}

/// Returns the URL without its password and query, for use in messages.
pub fn without_password(url: &str) -> String {
    let url = url.split('?').next().unwrap_or(url);
    match (url.find("://"), url.rfind('@')) {
        (scheme, Some(at)) => {
            format!("{}***{}", &url[..scheme.filter(|&end| end < at).map_or(0, |end| end + 3)], &url[at..])
        }
        _ => url.to_owned(),
    }
}
