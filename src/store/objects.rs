//! Records the objects, such as files and responses, that providers store for clients.

use serde::{Deserialize, Serialize};

use super::{Connection, Lock, Result, Store, Value};
use crate::runtime::now;
use pleat_wire::time::Millis;

/// A provider's object as the store holds it. It is also part of a line of the journal.
#[derive(Clone, Serialize, Deserialize)]
pub struct ObjectRow {
    pub key: String,
    pub client: String,
    pub expires: Millis,
    pub is_unsettled: bool,
    pub body: String,
}

impl Store {
    /// Returns the key and body of each of these objects that exists.
    pub async fn find_objects(&self, keys: &[String]) -> Result<Vec<(String, String)>> {
        let mut connection = self.connect_fail_fast().await?;
        let sql =
            format!("SELECT object, body FROM {} CROSS JOIN objects WHERE object = list.value", connection.list(1));
        connection.query(&sql, &[Value::list(keys.iter().cloned())], |row| Ok((row.get(0)?, row.get(1)?))).await
    }

    /// The bodies of the background responses whose records are pending.
    pub async fn unsettled_objects(&self, most: usize) -> Result<Vec<String>> {
        let sql = "SELECT body FROM objects WHERE is_unsettled = 1 AND expires > $1 ORDER BY expires DESC LIMIT $2";
        self.connect().await?.query(sql, &[now().into(), (most as i64).into()], |row| row.get(0)).await
    }

    pub async fn save_objects(&self, rows: Vec<ObjectRow>) -> Result<()> {
        let mut connection = self.connect_fail_fast().await?;
        connection.begin(Lock::Objects);
        queue_objects(&mut connection, rows);
        connection.commit().await
    }
}

/// Queues the rows in the connection's transaction. An object always belongs to the client that first stored it.
pub fn queue_objects(connection: &mut Connection<'_>, mut rows: Vec<ObjectRow>) {
    let sql = "INSERT INTO objects VALUES ($1, $2, $3, $4, $5) ON CONFLICT (object) DO UPDATE
               SET expires = excluded.expires, is_unsettled = excluded.is_unsettled, body = excluded.body
               WHERE objects.client = excluded.client";
    // Transactions that lock their rows in the same order cannot deadlock.
    rows.sort_by(|first, second| first.key.cmp(&second.key));
    for ObjectRow { key, client, expires, is_unsettled, body } in rows {
        connection.queue(sql, [key.into(), client.into(), expires.into(), i64::from(is_unsettled).into(), body.into()]);
    }
}
