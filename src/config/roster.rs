//! Who may call, and under which rules: the clients and teams from the settings, joined with the keys from `pleat
//! keys`.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use pleat_wire::prices::Money;
use pleat_wire::time::Millis;

use super::Config;
use super::clients::{ClientTable, table_of};
use super::keys::Secret;
use super::teams::{Limits, Rules, find_team};
use crate::store::{ClientRow, GrantRow, StoredKeys};

/// The name of the client that represents every caller without a key.
pub const DEFAULT_CLIENT: &str = "default";

/// A roster never changes. New settings or keys produce a new one.
pub struct Roster {
    pub config: Arc<Config>,
    pub stored: Arc<StoredKeys>,
    /// The client for callers without a key, or `None` if every request needs one.
    pub anyone: Option<Arc<Client>>,
    clients: BTreeMap<String, Arc<Client>>,
    teams: BTreeMap<String, Arc<Team>>,
    keys: HashMap<Secret, ClientKey>,
}

#[derive(Default)]
pub struct Client {
    pub name: String,
    /// False for the client that represents callers without a key.
    pub is_named: bool,
    pub team: Option<Arc<Team>>,
    /// The client's own limits, capped by what its team allows each member.
    pub budget: SpendBudget,
    table: Option<Arc<ClientTable>>,
}

pub struct Team {
    pub name: String,
    /// The limits that the members share.
    pub budget: SpendBudget,
    rules: Rules,
}

#[derive(Clone, Copy, Default)]
pub struct SpendBudget {
    pub limits: Limits,
    /// The extra amount that was granted on top of the daily and monthly limits, and when it expires.
    grant: Option<(Money, Millis)>,
}

struct ClientKey {
    name: String,
    /// The error says why the client has no access.
    client: Result<Arc<Client>, String>,
    expires: Option<Millis>,
    is_revoked: bool,
}

/// A key that is known but not accepted, with the reason.
pub struct InvalidKey {
    pub client: String,
    pub reason: String,
}

impl Roster {
    pub fn new(config: Arc<Config>, stored: Arc<StoredKeys>) -> Self {
        let grants: HashMap<(bool, &str), (Money, Millis)> =
            stored.grants.iter().map(|it| ((it.is_team, &*it.name), (it.amount, it.expires))).collect();
        let grant_of =
            |is_team: bool, name: &str| grants.get(&(is_team, &*GrantRow::stored_name(is_team, name))).copied();
        let teams = config.teams.iter().map(|(name, table)| {
            let budget = SpendBudget { limits: table.shared, grant: grant_of(true, name) };
            (name.clone(), Arc::new(Team { name: name.clone(), budget, rules: table.of_each_member.clone() }))
        });
        let teams: BTreeMap<String, Arc<Team>> = teams.collect();
        let rows: HashMap<&str, &ClientRow> = stored.keys.iter().map(|key| (&*key.client.name, &key.client)).collect();
        let tables_of_stored_keys: HashSet<&str> =
            rows.keys().filter_map(|name| Some(&*table_of(&config.clients, name)?.name)).collect();
        let names = config
            .clients
            .keys()
            .map(String::as_str)
            .filter(|name| !tables_of_stored_keys.contains(name))
            .chain(rows.keys().copied());
        let resolve = |name| {
            let grant = grant_of(false, name);
            (name, Client::resolve(name, rows.get(name).copied(), grant, &config, &teams).map(Arc::new))
        };
        let resolved: BTreeMap<&str, Result<Arc<Client>, String>> = names.map(resolve).collect();

        let of_settings = config.clients.values().filter_map(|it| Some((it.key.clone()?, &it.name, None, false)));
        let of_store = stored.keys.iter().filter_map(|key| {
            Some((Secret::from_stored(&key.hash)?, &key.client.name, key.expires, key.revoked.is_some()))
        });
        // Stored keys come last, so that one which was also copied into the settings can still be revoked.
        let keys = of_settings.chain(of_store).filter_map(|(key, name, expires, is_revoked)| {
            Some((key, ClientKey { name: name.clone(), client: resolved.get(&**name)?.clone(), expires, is_revoked }))
        });
        let keys = keys.collect();
        let clients = resolved.into_iter().filter_map(|(name, client)| Some((name.to_owned(), client.ok()?))).collect();
        let anyone = (!config.needs_keys).then(|| {
            let budget =
                SpendBudget { limits: Limits { session: config.session_limit, ..Limits::default() }, grant: None };
            Arc::new(Client { name: DEFAULT_CLIENT.to_owned(), budget, ..Client::default() })
        });
        Self { config, stored, anyone, clients, teams, keys }
    }

    /// Returns the client for a key, or `None` if the key is not known.
    pub fn client_with(&self, key: &Secret, at: Millis) -> Option<Result<Arc<Client>, InvalidKey>> {
        let ClientKey { name, client, expires, is_revoked } = self.keys.get(key)?;
        let remedy = "ask the operator for a new one";
        let client = match expires.filter(|expires| *expires <= at) {
            _ if *is_revoked => return Some(Err(InvalidKey::revoked(name))),
            Some(end) => Err(format!("{name}'s key expired at {}; {remedy}", self.config.zone.rfc_3339(end))),
            None => client.clone(),
        };
        Some(client.map_err(|reason| InvalidKey { client: name.clone(), reason }))
    }

    pub fn expiry_of(&self, key: &Secret) -> Option<Millis> {
        self.keys.get(key)?.expires
    }

    pub fn keys_of(&self, client: &str) -> impl Iterator<Item = &Secret> {
        self.keys.iter().filter(move |(_, key)| key.name == client).map(|(secret, _)| secret)
    }

    pub fn client(&self, name: &str) -> Option<&Arc<Client>> {
        self.clients.get(name).or(self.anyone.as_ref().filter(|anyone| anyone.name == name))
    }

    pub fn team(&self, name: &str) -> Option<&Arc<Team>> {
        self.teams.get(name)
    }

    /// Every client that has access, including the one for callers without a key.
    pub fn clients(&self) -> impl Iterator<Item = &Arc<Client>> {
        self.clients.values().chain(&self.anyone)
    }

    pub fn teams(&self) -> impl Iterator<Item = &Arc<Team>> {
        self.teams.values()
    }

    pub fn has_named_clients(&self) -> bool {
        self.config.needs_keys || !self.keys.is_empty()
    }

    /// Returns a warning for each place where the settings and the stored keys disagree, as after a typo or a rename.
    pub fn mismatches(&self, at: Millis) -> Vec<String> {
        let stored = || self.stored.keys.iter();
        let with_keys: HashSet<&str> = stored().map(|key| &*key.client.name).collect();
        let keyless = self.clients.values().filter(|client| !with_keys.contains(&*client.name));
        let keyless =
            keyless.filter(|client| client.table.as_ref().is_some_and(|table| !table.has_key_setting)).map(|client| {
                let name = &client.name;
                format!(
                    "[clients.{name}] has no effect, because {name} has no key; check the name, or run `pleat keys add \
                     {name}`"
                )
            });
        let valid = stored().filter(|key| key.is_valid_at(at)).map(|key| &*key.client.name);
        let shut_out: BTreeSet<&str> = valid.filter(|name| !self.clients.contains_key(*name)).collect();
        let shut_out = (!shut_out.is_empty()).then(|| {
            format!(
                "pleat refuses a client's keys while its team or its [clients] entry is missing from the settings. That \
                 affects {}; restore the entry, or use `pleat keys move` or `pleat keys revoke`",
                Vec::from_iter(shut_out).join(", ")
            )
        });
        keyless.chain(shut_out).collect()
    }
}

impl Client {
    /// Builds a client. A team in the settings overrides the one in the store. An error says why the client has no
    /// access.
    fn resolve(
        name: &str,
        row: Option<&ClientRow>,
        grant: Option<(Money, Millis)>,
        config: &Config,
        teams: &BTreeMap<String, Arc<Team>>,
    ) -> Result<Self, String> {
        let table = table_of(&config.clients, name).cloned();
        if table.is_none() && row.is_some_and(|row| row.needs_table) {
            return Err(format!("client '{name}' has been removed from the settings; ask the operator"));
        }
        let team = table.as_ref().and_then(|table| table.team.as_ref()).or(row.and_then(|row| row.team.as_ref()));
        let team = team.map(|team| {
            let known = find_team(&config.teams, team).and_then(|team| teams.get(team)).cloned();
            known.ok_or_else(|| {
                format!(
                    "{name}'s team '{team}' is not in the server's settings; the operator has to add it, or move \
                     {name} to another team"
                )
            })
        });
        let mut client =
            Self { name: name.to_owned(), is_named: true, team: team.transpose()?, table, ..Self::default() };
        let limits = client.rules().fold(Limits::default(), |limits, (_, rules)| limits.within(rules.limits));
        client.budget =
            SpendBudget { limits: Limits { session: limits.session.or(config.session_limit), ..limits }, grant };
        Ok(client)
    }

    pub fn team_name(&self) -> Option<&str> {
        self.team.as_ref().map(|team| &*team.name)
    }

    pub fn has_limits(&self) -> bool {
        self.budget.limits.is_any_set() || self.team.as_ref().is_some_and(|team| team.budget.limits.is_any_set())
    }

    pub fn has_model_list(&self) -> bool {
        self.rules().any(|(_, rules)| rules.models.is_some())
    }

    /// The sets of rules that apply, all at once. Each comes with its team's name, unless it is the client's own.
    pub fn rules(&self) -> impl Iterator<Item = (Option<&str>, &Rules)> {
        let of_team = self.team.iter().map(|team| (Some(&*team.name), &team.rules));
        of_team.chain(self.table.iter().map(|table| (None, &table.rules)))
    }

    /// Whether the operator has allowed this client to make the call with pleat's key. `path` is the part after `/v1`.
    pub fn may_reach(&self, method: &http::Method, path: &str) -> bool {
        self.table.iter().flat_map(|table| &table.paths).any(|allowed| allowed.covers(method, path))
    }
}

impl SpendBudget {
    /// The limits at the time `at`, including any grant.
    pub fn limits_at(self, at: Millis) -> Limits {
        let granted = self.grant.filter(|(_, expires)| at < *expires).map_or(Money(0), |(amount, _)| amount);
        let raised = |limit: Option<Money>| limit.map(|limit| limit + granted);
        Limits { daily: raised(self.limits.daily), monthly: raised(self.limits.monthly), ..self.limits }
    }
}

impl InvalidKey {
    pub fn revoked(client: &str) -> Self {
        let reason = format!("{client}'s key has been revoked; ask the operator for a new one");
        Self { client: client.to_owned(), reason }
    }
}
