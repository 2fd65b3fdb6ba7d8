//! `pleat keys list`

use std::sync::Arc;

use pleat_wire::time::Millis;
use serde::Serialize;

use crate::cli::table::columns;
use crate::config::{Config, Roster, table_of};
use crate::runtime::now;
use crate::store::{KeyRow, Store, StoredKeys};

#[derive(Serialize)]
struct ListedKey<'a> {
    client: &'a str,
    team: Option<&'a str>,
    /// These are `None` for a key in the settings.
    id: Option<&'a str>,
    made_at: Option<String>,
    status: &'static str,
    expires_at: Option<String>,
    revoked_at: Option<String>,
    last_used_at: Option<String>,
}

pub async fn print(config: &Arc<Config>, store: &Store, as_json: bool) -> anyhow::Result<()> {
    let roster = Roster::new(config.clone(), Arc::new(StoredKeys::read(&mut store.connect().await?).await?));
    let time = |at: Option<Millis>| {
        at.map(|at| if as_json { config.zone.rfc_3339(at) } else { config.zone.format(at, "%F %R") })
    };
    let of_store = roster.stored.keys.iter().map(|key| ListedKey {
        client: &key.client.name,
        team: table_of(&config.clients, &key.client.name)
            .and_then(|it| it.team.as_deref())
            .or(key.client.team.as_deref()),
        id: Some(key.id()),
        made_at: time(Some(key.made)),
        status: status(key, &roster),
        expires_at: time(key.expires),
        revoked_at: time(key.revoked),
        last_used_at: time(key.used),
    });
    let of_settings = config.clients.values().filter(|table| table.has_key_setting).map(|table| ListedKey {
        client: &table.name,
        team: roster.client(&table.name).and_then(|client| client.team_name()),
        id: None,
        made_at: None,
        status: "in the settings",
        expires_at: None,
        revoked_at: None,
        last_used_at: None,
    });
    let mut keys: Vec<ListedKey<'_>> = of_settings.chain(of_store).collect();
    keys.sort_by_key(|key| key.client);
    crate::cli::print(&match &keys[..] {
        _ if as_json => serde_json::to_string_pretty(&keys)? + "\n",
        [] => format!("{} has no keys; `pleat keys add NAME` makes one.\n", store.name()),
        _ => table(&keys) + &format!("Time zone: {}.\n", config.zone.name()),
    })
}

fn status(key: &KeyRow, roster: &Roster) -> &'static str {
    match roster.client(&key.client.name) {
        _ if key.revoked.is_some() => "revoked",
        _ if !key.is_valid_at(now()) => "expired",
        // Without the server's settings, pleat cannot tell whether the client's team exists.
        None if roster.config.origins.file.is_some() => "not in the settings",
        _ => "valid",
    }
}

fn table(keys: &[ListedKey<'_>]) -> String {
    let titles = ["client", "team", "id", "status", "made", "expires", "last used"];
    let rows = keys.iter().map(|key| {
        let never = key.id.map(|_| "never");
        let (expires, used) = (key.expires_at.as_deref().or(never), key.last_used_at.as_deref().or(never));
        [Some(key.client), key.team, key.id, Some(key.status), key.made_at.as_deref(), expires, used]
            .map(|it| it.unwrap_or("-"))
    });
    columns(&[titles].into_iter().chain(rows).map(|row| row.map(str::to_owned).into()).collect::<Vec<_>>(), |_| false)
}
