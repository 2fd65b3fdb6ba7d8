//! The tables behind `pleat keys`: clients, the hashes of their keys, and grants of money.

use pleat_wire::prices::Money;
use pleat_wire::time::Millis;
use serde::{Deserialize, Serialize};

use super::{Connection, Lock, Result, Row, Value};
use crate::runtime::{now, random};

/// A snapshot of these tables. A server also saves it as JSON, so a new field needs a default.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct StoredKeys {
    pub version: i64,
    /// The keys, oldest first.
    pub keys: Vec<KeyRow>,
    pub grants: Vec<GrantRow>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct KeyRow {
    /// The hash of the key, in hex.
    pub hash: String,
    pub client: ClientRow,
    pub made: Millis,
    pub expires: Option<Millis>,
    pub revoked: Option<Millis>,
    /// When the key was last used. Updating this does not change the snapshot's version.
    pub used: Option<Millis>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ClientRow {
    pub name: String,
    pub team: Option<String>,
    /// Whether the client's rules come only from its table in the settings, so that its keys stop working if the table
    /// is removed.
    pub needs_table: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct GrantRow {
    pub is_team: bool,
    pub name: String,
    pub expires: Millis,
    pub amount: Money,
}

/// One transaction on these tables.
pub struct KeyChanges<'s> {
    connection: Connection<'s>,
    /// The contents of the tables when the transaction began.
    pub before: StoredKeys,
}

impl StoredKeys {
    /// Reads a snapshot. The version is read first, so a concurrent change is noticed as a newer version next time.
    pub async fn read(connection: &mut Connection<'_>) -> Result<Self> {
        let version = Self::read_version(connection).await?;
        let sql = "SELECT hash, client, team, needs_table, made, expires, revoked, used
                   FROM client_keys JOIN clients USING (client) ORDER BY made, hash";
        let keys = connection.query(sql, &[], KeyRow::read).await?;
        let read_grant = |row: &Row| {
            let (is_team, amount) = (row.sum(0)? == 1, Money(row.get(3)?));
            Ok(GrantRow { is_team, name: row.get(1)?, expires: row.get(2)?, amount })
        };
        let sql = "SELECT is_team, name, expires, amount FROM grants WHERE expires > $1";
        Ok(Self { version, keys, grants: connection.query(sql, &[now().into()], read_grant).await? })
    }

    pub async fn read_version(connection: &mut Connection<'_>) -> Result<i64> {
        Ok(connection.query("SELECT version FROM keys_version", &[], |row| row.get(0)).await?.pop().unwrap_or(0))
    }

    pub fn of_client(&self, name: &str) -> impl DoubleEndedIterator<Item = &KeyRow> {
        self.keys.iter().filter(move |key| key.client.name == name)
    }
}

impl KeyRow {
    /// The key's public id, which reveals nothing about the key.
    pub fn id(&self) -> &str {
        self.hash.get(..8).unwrap_or(&self.hash)
    }

    pub fn is_valid_at(&self, at: Millis) -> bool {
        self.revoked.is_none() && self.expires.is_none_or(|expires| at < expires)
    }

    fn read(row: &Row) -> Result<Self> {
        let team = Some(row.get::<String>(2)?).filter(|team| !team.is_empty());
        let client = ClientRow { name: row.get(1)?, team, needs_table: row.sum(3)? == 1 };
        let (made, expires, revoked, used) = (row.get(4)?, row.get(5)?, row.get(6)?, row.get(7)?);
        Ok(Self { hash: row.get(0)?, client, made, expires, revoked, used })
    }
}

impl GrantRow {
    /// The name under which a grant is stored. Team names are not case-sensitive.
    pub fn stored_name(is_team: bool, name: &str) -> String {
        if is_team { name.to_lowercase() } else { name.to_owned() }
    }
}

impl<'s> KeyChanges<'s> {
    pub async fn begin(mut connection: Connection<'s>) -> Result<Self> {
        connection.begin(Lock::Keys);
        let before = StoredKeys::read(&mut connection).await?;
        Ok(Self { connection, before })
    }

    pub fn put_client(&mut self, ClientRow { name, team, needs_table }: ClientRow) {
        let sql = "INSERT INTO clients VALUES ($1, $2, $3)
                   ON CONFLICT (client) DO UPDATE SET team = excluded.team, needs_table = excluded.needs_table";
        self.connection.queue(sql, [name.into(), team.unwrap_or_default().into(), i64::from(needs_table).into()]);
    }

    pub fn add_key(&mut self, client: &str, hash: String, expires: Option<Millis>) {
        let sql = "INSERT INTO client_keys (hash, client, made, expires) VALUES ($1, $2, $3, NULLIF($4, 0))";
        self.connection.queue(sql, [hash.into(), client.into(), now().into(), expires.unwrap_or(0).into()]);
    }

    pub fn revoke(&mut self, key: &KeyRow) {
        let sql = "UPDATE client_keys SET revoked = $2 WHERE hash = $1";
        self.connection.queue(sql, [key.hash.as_str().into(), now().into()]);
    }

    /// Stores a grant, replacing any earlier grant to the same client or team.
    pub fn put_grant(&mut self, GrantRow { is_team, name, expires, amount }: GrantRow) {
        let sql = "INSERT INTO grants VALUES ($1, $2, $3, $4)
                   ON CONFLICT (is_team, name) DO UPDATE SET expires = excluded.expires, amount = excluded.amount";
        self.connection.queue(sql, [i64::from(is_team).into(), name.into(), expires.into(), amount.0.into()]);
    }

    pub async fn commit(mut self) -> Result<()> {
        self.connection.queue("UPDATE keys_version SET version = $1", [((random() >> 1) as i64).into()]);
        self.connection.commit().await?;
        self.connection.sync()
    }
}

/// Stores when each of these keys, by its hash, was last used.
pub async fn save_key_uses(connection: &mut Connection<'_>, uses: Vec<(String, Millis)>) -> Result<()> {
    connection.begin(Lock::Keys);
    for (hash, at) in uses {
        let sql = "UPDATE client_keys SET used = $2 WHERE hash = $1 AND COALESCE(used, 0) < $2";
        connection.queue(sql, [Value::from(hash), at.into()]);
    }
    connection.commit().await
}
