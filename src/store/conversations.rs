//! Stores cuts, conversation states and conversation openings. The last two share the table `tips`.

use super::{Connection, Result, Row, Store, Value};
use pleat_engine::{Cut, CutRow, Lookup, MAX_OPENINGS, Opening, Stored, hex};
use pleat_wire::prompt::Digest;
use pleat_wire::time::{DAY, Millis};

const CUT_LIFETIME: Millis = 42 * DAY;
const STATE_LIFETIME: Millis = 7 * DAY;

impl Store {
    /// Finds both the cuts and the states in one query. A body that this version cannot read counts as absent.
    pub async fn find(&self, lookup: &Lookup) -> Result<Stored> {
        let mut connection = self.connect_fail_fast().await?;
        let cuts = format!(
            "SELECT body, made FROM {} CROSS JOIN cuts
             WHERE prefix = list.value AND ceiling >= $4 ORDER BY list.key DESC, generation DESC, made LIMIT {}",
            connection.list(1),
            Lookup::MAX_CUTS
        );
        let [own, shared] = [0, 1].map(|list| {
            let (keys, most) = (connection.list(list + 2), Lookup::MAX_STATES[list]);
            format!(
                "SELECT body FROM {keys} CROSS JOIN tips WHERE tip = list.value ORDER BY list.key DESC LIMIT {most}"
            )
        });
        // States get a creation time of -1, which distinguishes them from cuts.
        let sql = format!(
            "SELECT body, made FROM ({cuts}) AS found_cuts UNION ALL SELECT body, -1 FROM ({own}) AS own_states
             UNION ALL SELECT body, -1 FROM ({shared}) AS shared_states ORDER BY 2"
        );
        let lists = [&lookup.cut_keys, &lookup.state_keys[0], &lookup.state_keys[1]];
        let mut values = Vec::from(lists.map(|keys| Value::list(keys.iter().copied().map(hex))));
        values.push((lookup.ceiling as i64).into());
        let read = |row: &Row| Ok((row.get::<String>(0)?, row.get::<Millis>(1)?));
        let mut stored = Stored::default();
        for (body, made) in connection.query(&sql, &values, read).await? {
            match made {
                ..0 => stored.states.extend(serde_json::from_str(&body).ok()),
                _ => stored.cuts.extend(Cut::parse(&body)),
            }
        }
        Ok(stored)
    }

    /// Finds the latest conversations that opened with this request. They are stored among the states, under keys that
    /// start with `key` in hex.
    pub async fn find_openings(&self, key: Digest) -> Result<Vec<Opening>> {
        let sql = "SELECT body FROM tips WHERE tip > $1 AND tip < $2 ORDER BY used DESC LIMIT $3";
        let values = [hex(key).into(), format!("{}g", hex(key)).into(), (MAX_OPENINGS as i64).into()];
        let bodies: Vec<String> = self.connect_fail_fast().await?.query(sql, &values, |row| row.get(0)).await?;
        Ok(bodies.iter().filter_map(|body| serde_json::from_str(body).ok()).collect())
    }

    /// Stores a cut, or marks it as still in use. Returns the stored body, which is another process's cut if that was
    /// stored first.
    pub async fn save_cut(&self, cut: CutRow, now: Millis) -> Result<String> {
        let sql = "INSERT INTO cuts VALUES ($1, $2, $3, $4, $5, $5, $6)
                   ON CONFLICT (origin, generation) DO UPDATE SET used = excluded.used RETURNING body";
        let CutRow { origin, generation, prefix, ceiling, body } = cut;
        let ceiling = ceiling.map_or(i64::MAX, |tokens| tokens as i64);
        let values =
            [hex(origin).into(), generation.into(), hex(prefix).into(), ceiling.into(), now.into(), body.into()];
        let mut bodies = self.connect_fail_fast().await?.query(sql, &values, |row| row.get(0)).await?;
        Ok(bodies.pop().unwrap_or_default())
    }
}

pub fn save_state(connection: &mut Connection<'_>, key: &str, body: &str, now: Millis) {
    let sql = "INSERT INTO tips VALUES ($1, $2, $3) ON CONFLICT (tip) DO UPDATE SET used = excluded.used, body = excluded.body";
    connection.queue(sql, [key.into(), now.into(), body.into()]);
}

pub async fn expire(connection: &mut Connection<'_>, now: Millis) -> Result<()> {
    for (table, lifetime) in [("cuts", CUT_LIFETIME), ("facts", CUT_LIFETIME), ("tips", STATE_LIFETIME)] {
        connection.execute(&format!("DELETE FROM {table} WHERE used < $1"), &[(now - lifetime).into()]).await?;
    }
    connection.execute("DELETE FROM objects WHERE expires < $1", &[now.into()]).await.map(drop)
}
