//! The clients in the settings, each under `[clients.NAME]`.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, anyhow, bail, ensure};

use super::allowed_paths::AllowedPath;
use super::file::{ClientEntry, File, resolve};
use super::keys::{self, Secret};
use super::teams::{Limits, Rules, TeamTable, existing_team};

/// A shorter key can be guessed.
const MIN_KEY_LENGTH: usize = 12;

pub struct ClientTable {
    pub name: String,
    /// `None` if the client's keys are in the store, or if its key cannot be read.
    pub key: Option<Secret>,
    pub has_key_setting: bool,
    pub team: Option<String>,
    pub rules: Rules,
    pub(super) paths: Vec<AllowedPath>,
    key_file: Option<PathBuf>,
}

pub type ClientTables = BTreeMap<String, Arc<ClientTable>>;

impl ClientTable {
    /// Whether a newer version of the settings still gives the client the same key. If that version cannot be read,
    /// only the client's key file can tell.
    pub fn still_has_key(&self, newer: Option<&File>) -> bool {
        let key = match (newer, &self.key_file) {
            (Some(file), _) => file.clients.get(&self.name).and_then(|entry| key_of("", entry, &file.folder).ok()?),
            (None, Some(path)) => crate::files::read_text(path).and_then(|text| Secret::new("", &text)).ok(),
            (None, None) => return true,
        };
        key == self.key
    }
}

/// Finds a client's table. A table without a key matches the name in any letter case, so that a stray capital cannot
/// disable a limit.
pub fn table_of<'a>(tables: &'a ClientTables, client: &str) -> Option<&'a Arc<ClientTable>> {
    let is_meant =
        |table: &&Arc<ClientTable>| !table.has_key_setting && table.name.to_lowercase() == client.to_lowercase();
    tables.get(client).or_else(|| tables.values().find(is_meant))
}

/// Reads the clients' tables. Also returns an error message for each key that cannot be read.
pub(super) fn tables(file: &File, teams: &BTreeMap<String, TeamTable>) -> anyhow::Result<(ClientTables, Vec<String>)> {
    let mut tables = ClientTables::new();
    let mut owners: HashMap<Secret, &str> = HashMap::new();
    let mut unreadable_keys = Vec::new();
    for (name, entry) in &file.clients {
        let setting = format!("[clients.{name}]");
        let key = key_of(&setting, entry, &file.folder).unwrap_or_else(|error| {
            unreadable_keys.push(format!("{error:#}"));
            None
        });
        if let Some(other) = key.clone().and_then(|key| owners.insert(key, name)) {
            bail!("{setting} has the same key as [clients.{other}]; give each its own");
        }
        let path = |text: &String| {
            AllowedPath::parse(text).map_err(|fix| anyhow!("invalid value '{text}' in `paths` of {setting}: {fix}"))
        };
        let team = entry.team.as_deref().map(|team| existing_team(teams, team).cloned());
        let limits = Limits::in_usd(entry.daily_usd, entry.monthly_usd, entry.session_usd);
        let table = ClientTable {
            name: name.clone(),
            key,
            has_key_setting: entry.key.is_some() || entry.key_env.is_some() || entry.key_file.is_some(),
            team: team.transpose().context(setting.clone())?,
            rules: Rules::new(limits, entry.models.as_deref(), entry.upstreams.as_deref()).context(setting.clone())?,
            paths: entry.paths.iter().map(path).collect::<anyhow::Result<_>>()?,
            key_file: entry.key_file.as_deref().map(|path| resolve(&file.folder, path)),
        };
        tables.insert(name.clone(), Arc::new(table));
    }
    Ok((tables, unreadable_keys))
}

fn key_of(setting: &str, entry: &ClientEntry, folder: &Path) -> anyhow::Result<Option<Secret>> {
    let key = keys::read(setting, entry.key.as_deref(), entry.key_env.as_deref(), entry.key_file.as_deref(), folder)?;
    ensure!(
        key.as_ref().is_none_or(|key| key.len() >= MIN_KEY_LENGTH),
        "{setting}: the key has fewer than {MIN_KEY_LENGTH} characters, so it could be guessed (`pleat keys add` makes a \
         random one)"
    );
    Ok(key.map(|key| Secret::of(key.as_bytes())))
}
