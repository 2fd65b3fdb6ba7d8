//! The subcommands of `pleat keys` that change the store. Only a new key goes to standard output, and all other
//! messages go to standard error.

use std::sync::Arc;

use anyhow::{Context, anyhow, bail, ensure};
use pleat_wire::numbers::counted;
use pleat_wire::prices::Money;
use pleat_wire::time::Millis;

use crate::calendar::{Unit, deadline};
use crate::cli::table::plain;
use crate::config::{Config, DEFAULT_CLIENT, Roster, Secret, existing_team, is_client_key, new_client_key, table_of};
use crate::runtime::now;
use crate::spend::{BudgetStatus, budgets, zone_of_accounts};
use crate::store::{ClientRow, GrantRow, KeyChanges, KeyRow, Store, StoredKeys};

/// A client may have a second key so that it can rotate without downtime.
const MAX_KEYS: usize = 2;
const MAX_NAME_BYTES: usize = 100;

pub struct KeyManager<'a> {
    pub config: &'a Arc<Config>,
    pub store: &'a Store,
}

impl KeyManager<'_> {
    pub async fn add(&self, name: &str, team: Option<&str>, expires: Option<&str>) -> anyhow::Result<()> {
        let zone = &self.config.zone;
        let team = team.map(|team| self.team_for(name, team)).transpose()?;
        let mut changes = KeyChanges::begin(self.store.connect().await?).await?;
        self.check_case_of_name(name, &changes.before)?;
        let valid = valid_keys(&changes.before, name).len();
        ensure!(
            valid < MAX_KEYS,
            "{name} has {MAX_KEYS} keys already; revoke one first, for example with `pleat keys revoke {name} --older`"
        );
        let expires = self.expiry(expires, changes.before.of_client(name).next_back())?;
        let known = changes.before.of_client(name).next().map(|key| key.client.clone());
        let earlier_team = known.as_ref().and_then(|known| known.team.clone());
        let table = table_of(&self.config.clients, name);
        let team = team.or(earlier_team.clone());
        // A mistyped name must not become a client that no limit applies to.
        ensure!(
            known.is_some() || team.is_some() || table.is_some() || self.config.teams.is_empty(),
            "{name} would be a new client without limits; check the name, or pass --team. For a client outside all \
             teams, add [clients.{name}] to the settings"
        );
        let needs_table = team.is_none() && (table.is_some() || known.is_some_and(|known| known.needs_table));
        let key = new_client_key()?;
        changes.put_client(ClientRow { name: name.to_owned(), team: team.clone(), needs_table });
        changes.add_key(name, Secret::of(key.as_bytes()).stored(), expires);
        changes.commit().await?;
        crate::cli::print(&format!("{key}\n"))?;

        let team = table.and_then(|table| table.team.clone()).or(team);
        let in_team = team.as_ref().map(|team| format!(" in team '{team}'")).unwrap_or_default();
        let until = expires.map(|at| format!(", valid until {}", zone.rfc_3339(at))).unwrap_or_default();
        eprintln!(
            "Created a key for {name}{in_team}{until}. It will not be shown again; {} has only its hash.",
            self.store.name()
        );
        if let Some(earlier) = earlier_team.filter(|earlier| Some(earlier) != team.as_ref()) {
            eprintln!("{name} was in team '{earlier}' before.");
        }
        if valid > 0 {
            eprintln!("The older key works too, until you run `pleat keys revoke {name} --older`.");
        }
        if team.is_none() && table.is_none() && !self.config.teams.is_empty() {
            eprintln!("warning: {name} is in no team, so no team's limits apply; use `pleat keys move {name} TEAM`.");
        }
        Ok(())
    }

    pub async fn revoke(&self, name: &str, keeps_newest: bool, id: Option<&str>) -> anyhow::Result<()> {
        let mut changes = KeyChanges::begin(self.store.connect().await?).await?;
        let (name, id) = match is_client_key(name.as_bytes()) {
            true => {
                let hash = Secret::of(name.as_bytes()).stored();
                let key = changes.before.keys.iter().find(|key| key.hash == hash);
                let key = key.with_context(|| format!("{} does not have that key", self.store.name()))?;
                (&key.client.name.clone(), Some(key.id().to_owned()))
            }
            false => (&name.to_owned(), id.map(str::to_owned)),
        };
        let has_key_in_settings = self.config.clients.get(name).is_some_and(|table| table.has_key_setting);
        let in_settings =
            format!("{name} has a key in the settings file; to revoke that key, remove it there and reload");
        if changes.before.of_client(name).next().is_none() {
            bail!(if has_key_in_settings { in_settings } else { self.no_such_client(name, &changes.before) });
        }
        let mut keys = valid_keys(&changes.before, name);
        let all = keys.len();
        keys.truncate(all.saturating_sub(usize::from(keeps_newest)));
        if let Some(id) = id {
            let is_meant = |key: &KeyRow| key.id().eq_ignore_ascii_case(id.trim());
            let is_known = changes.before.of_client(name).any(is_meant);
            ensure!(is_known, "{name} has no key with that id; `pleat keys list` shows the ids");
            keys.retain(is_meant);
        }
        keys.iter().for_each(|key| changes.revoke(key));
        changes.commit().await?;
        let [revoked, left] = [keys.len(), all - keys.len()].map(|count| counted(count as u64, "key"));
        eprintln!("Revoked {revoked}. {name} has {left} left in the store.");
        if has_key_in_settings {
            eprintln!("warning: {in_settings}.");
        }
        Ok(())
    }

    pub async fn move_to(&self, name: &str, team: &str) -> anyhow::Result<()> {
        let team = self.team_for(name, team)?;
        let mut changes = KeyChanges::begin(self.store.connect().await?).await?;
        if changes.before.of_client(name).next().is_none() {
            ensure!(
                !self.config.clients.contains_key(name),
                "{name} has no key in the store; set `team` under [clients.{name}] in the settings"
            );
            bail!(self.no_such_client(name, &changes.before));
        }
        changes.put_client(ClientRow { name: name.to_owned(), team: Some(team.clone()), needs_table: false });
        changes.commit().await?;
        eprintln!("{name} is now in team '{team}'. Past spend stays with the earlier team.");
        Ok(())
    }

    pub async fn grant(&self, name: &str, usd: f64, is_team: bool) -> anyhow::Result<()> {
        let mut connection = self.store.connect().await?;
        let zone = zone_of_accounts(&mut connection, &self.config.zone).await?;
        let mut changes = KeyChanges::begin(connection).await?;
        let name = if is_team { existing_team(&self.config.teams, name)?.as_str() } else { name };
        let roster = Roster::new(self.config.clone(), Arc::new(changes.before.clone()));
        let client = roster.client(name).filter(|client| client.is_named && !is_team);
        let budget = if is_team { roster.team(name).map(|team| team.budget) } else { client.map(|it| it.budget) };
        let limits = budget.with_context(|| self.no_such_client(name, &changes.before))?.limits;
        if limits.daily.or(limits.monthly).is_none() {
            let of_team = client.and_then(|client| client.team_name());
            let pointer =
                of_team.map(|team| format!("; to raise its team's limits, use `pleat keys grant {team} {usd} --team`"));
            let remedy = "; set `daily_usd` or `monthly_usd`, or pass the server's --config";
            bail!("{name} has no daily or monthly limit of its own to raise{}", pointer.as_deref().unwrap_or(remedy));
        }
        let name_in_store = GrantRow::stored_name(is_team, name);
        let earlier =
            changes.before.grants.iter().find(|it| it.is_team == is_team && it.name == name_in_store && usd > 0.0);
        let amount = Money::from_usd(usd) + earlier.map_or(Money(0), |earlier| earlier.amount);
        let expires = zone.stretch(Unit::Day, now()).end;
        changes.put_grant(GrantRow { is_team, name: name_in_store, expires, amount });
        changes.commit().await?;
        eprintln!("{name} may spend {amount} beyond the usual limits until {}.", zone.rfc_3339(expires));

        // Show the limit that is now the tightest, because it may still stop the client.
        let connection = &mut self.store.connect().await?;
        let roster = Roster::new(self.config.clone(), Arc::new(StoredKeys::read(connection).await?));
        if let Some(client) = roster.client(name).filter(|_| !is_team) {
            let budgets = budgets::of_client(connection, client, None, &zone).await?;
            budgets.first().inspect(|tightest| eprintln!("{}", on_what_is_left(tightest)));
        }
        Ok(())
    }

    /// Returns when a new key expires. By default that is when the client's newest key does, so that rotating extends
    /// nobody's access.
    fn expiry(&self, typed: Option<&str>, newest: Option<&KeyRow>) -> anyhow::Result<Option<Millis>> {
        match (typed, newest.and_then(|key| Some((key.expires?, &key.client.name)))) {
            (Some(text), _) if text.trim().eq_ignore_ascii_case("never") => Ok(None),
            (Some(text), _) => deadline(text, &self.config.zone, now())
                .map(Some)
                .map_err(|fix| anyhow!("invalid value '{text}' for --expires: {fix}")),
            (None, Some((end, name))) if end <= now() => {
                bail!(
                    "{name}'s last key has expired; set the new key's expiry, for example with --expires 90d or \
                     --expires never"
                )
            }
            (None, earlier) => Ok(earlier.map(|(end, _)| end)),
        }
    }

    /// Returns the team's name as the settings spell it. Without a settings file, it is accepted as typed.
    fn team_for(&self, name: &str, team: &str) -> anyhow::Result<String> {
        if self.config.origins.file.is_none() {
            ensure!(!team.trim().is_empty(), "the team's name is empty");
            eprintln!("warning: without --config, pleat cannot check that the server has the team {}.", plain(team));
            return Ok(team.trim().to_owned());
        }
        let team = existing_team(&self.config.teams, team)?;
        match table_of(&self.config.clients, name).and_then(|table| table.team.as_ref()) {
            Some(own) if own != team => {
                bail!("the settings put {name} in team '{own}', under [clients.{name}]; change it there")
            }
            _ => Ok(team.clone()),
        }
    }

    fn check_case_of_name(&self, name: &str, stored: &StoredKeys) -> anyhow::Result<()> {
        let is_known = self.config.clients.get(name).is_some_and(|table| table.has_key_setting)
            || stored.of_client(name).next().is_some();
        match self.in_other_case(name, stored).filter(|_| !is_known) {
            Some(other) => bail!("a client named '{other}' exists already; use that spelling, or another name"),
            None => Ok(()),
        }
    }

    fn no_such_client(&self, name: &str, stored: &StoredKeys) -> String {
        let remedy = match self.in_other_case(name, stored) {
            _ if stored.of_client(name).next().is_some() => {
                return format!(
                    "{name} has a key, but the settings have neither its team nor [clients.{name}]; pass the server's \
                     --config, or use `pleat keys move`"
                );
            }
            _ if existing_team(&self.config.teams, name).is_ok() => {
                "that is a team's name, which only `pleat keys grant --team` accepts".to_owned()
            }
            Some(other) => format!("did you mean {other}?"),
            None => "`pleat keys list` shows them all".to_owned(),
        };
        format!("{} has no key for a client named '{}'; {remedy}", self.store.name(), plain(name))
    }

    fn in_other_case<'a>(&'a self, name: &str, stored: &'a StoredKeys) -> Option<&'a String> {
        let mut names = self.config.clients.keys().chain(stored.keys.iter().map(|key| &key.client.name));
        names.find(|other| *other != name && other.to_lowercase() == name.to_lowercase())
    }
}

pub fn check_form_of_name(config: &Config, name: &str) -> anyhow::Result<()> {
    let is_plain = name.starts_with(char::is_alphanumeric)
        && name.len() <= MAX_NAME_BYTES
        && name.chars().all(|letter| letter.is_alphanumeric() || "-_.@+'".contains(letter));
    ensure!(
        config.clients.contains_key(name) || (is_plain && name != DEFAULT_CLIENT),
        "'{}' cannot be a client's name; use a login or an email address, without spaces, and not '{DEFAULT_CLIENT}'",
        plain(name)
    );
    Ok(())
}

/// The client's valid keys, oldest first.
fn valid_keys(stored: &StoredKeys, client: &str) -> Vec<KeyRow> {
    stored.of_client(client).filter(|key| key.is_valid_at(now())).cloned().collect()
}

fn on_what_is_left(tightest: &BudgetStatus) -> String {
    let of_team = tightest.account.team.as_ref().filter(|_| tightest.account.client.is_none());
    let pointer = of_team.map(|team| format!(" To raise that too, use `pleat keys grant {team} USD --team`."));
    format!("{} is left of {}.{}", tightest.amount_text(tightest.left()), tightest.name(), pointer.unwrap_or_default())
}
