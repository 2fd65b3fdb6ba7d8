//! Cuts, conversation tips and model facts. Their bodies are JSON that belongs to other modules.

use super::{Connection, Result, Store, Value};
use crate::engine::{Cut, CutRow, Lookup, Stored, hex};
use crate::prompt::Digest;
use crate::runtime::{DAY, Millis};

const CUT_LIFETIME: Millis = 42 * DAY;
const TIP_LIFETIME: Millis = 7 * DAY;

impl Store {
    /// One query for both the cut and the state. A body that this version cannot read counts as absent.
    pub fn find(&self, lookup: &Lookup) -> Result<Stored> {
        self.briefly(|connection| {
            let (cuts, tips) = (connection.list(), connection.list().replace("$1", "$2"));
            let sql = format!(
                "SELECT (SELECT body FROM {cuts} CROSS JOIN cuts WHERE prefix = list.value AND ceiling >= $3
                         ORDER BY list.key DESC, generation DESC, made LIMIT 1),
                        (SELECT body FROM {tips} CROSS JOIN tips WHERE tip = list.value ORDER BY list.key DESC LIMIT 1)"
            );
            let list =
                |keys: &[Digest]| Value::from(serde_json::Value::from_iter(keys.iter().copied().map(hex)).to_string());
            let values = [list(&lookup.cut_keys), list(&lookup.state_keys), (lookup.ceiling as i64).into()];
            let rows = connection.query(&sql, &values)?;
            let body = |column| rows.first().map_or("", |row| row.text(column));
            Ok(Stored { cut: Cut::parse(body(0)), state: serde_json::from_str(body(1)).ok() })
        })
    }

    /// Stores a cut, or notes that it is still in use. Returns the body of the one that holds its place, which is
    /// another's if that came first.
    pub fn save_cut(&self, cut: CutRow, now: Millis) -> Result<String> {
        let sql = "INSERT INTO cuts VALUES ($1, $2, $3, $4, $5, $5, $6)
                   ON CONFLICT (origin, generation) DO UPDATE SET used = excluded.used RETURNING body";
        let CutRow { origin, generation, prefix, ceiling, body } = cut;
        let ceiling = ceiling.map_or(i64::MAX, |tokens| tokens as i64);
        let values =
            [hex(origin).into(), generation.into(), hex(prefix).into(), ceiling.into(), now.into(), body.into()];
        self.briefly(|connection| Ok(connection.query(sql, &values)?.iter().map(|row| row.text(0)).collect()))
    }

    pub fn facts(&self, model: &str) -> Result<Option<String>> {
        let rows =
            self.briefly(|connection| connection.query("SELECT body FROM facts WHERE model = $1", &[model.into()]))?;
        Ok(rows.first().map(|row| row.text(0).to_owned()))
    }

    pub fn models_with_facts(&self) -> Result<Vec<String>> {
        let rows = self.with(|connection| connection.query("SELECT model FROM facts ORDER BY model", &[]))?;
        Ok(rows.iter().map(|row| row.text(0).to_owned()).collect())
    }

    pub fn save_facts(&self, model: &str, body: String, now: Millis) -> Result<()> {
        let sql = "INSERT INTO facts VALUES ($1, $2, $3)
                   ON CONFLICT (model) DO UPDATE SET used = excluded.used, body = excluded.body";
        self.briefly(|connection| connection.query(sql, &[model.into(), now.into(), body.into()]).map(drop))
    }
}

pub fn save_tip(connection: &mut dyn Connection, tip: &str, body: &str, now: Millis) -> Result<()> {
    let sql = "INSERT INTO tips VALUES ($1, $2, $3) ON CONFLICT (tip) DO UPDATE SET used = excluded.used, body = excluded.body";
    connection.query(sql, &[tip.into(), now.into(), body.into()]).map(drop)
}

pub fn expire(connection: &mut dyn Connection, now: Millis) -> Result<()> {
    for (table, lifetime) in [("cuts", CUT_LIFETIME), ("facts", CUT_LIFETIME), ("tips", TIP_LIFETIME)] {
        connection.query(&format!("DELETE FROM {table} WHERE used < $1"), &[(now - lifetime).into()])?;
    }
    Ok(())
}
