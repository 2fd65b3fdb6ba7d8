//! Writes records to the store, and keeps the totals and the accounts in step with them in the same transaction.

use std::collections::BTreeMap;

use super::report::read_trip;
use super::{Dimension, Figure, JournalLine, RoundTrip, ToolUse, Totals, accounts};
use crate::prices::Money;
use crate::runtime::{HOUR, Millis};
use crate::store::{self, Connection, Store, Value};

pub(super) const LEDGER_LOCK: i64 = 2;

/// What a transaction adds to the totals.
#[derive(Default)]
pub(super) struct Changes(BTreeMap<(Dimension, Millis, String), Totals>);

/// A record that the store has already is passed over, unless it is more final.
pub(super) async fn book(store: &Store, lines: &[JournalLine]) -> store::Result<()> {
    let mut connection = store.connect().await?;
    connection.begin(LEDGER_LOCK).await?;
    let mut changes = Changes::default();
    let mut booked = Vec::new();
    let mut taken_back = Vec::new();
    for line @ JournalLine { trip, .. } in lines {
        let row = [trip.id.as_str().into(), trip.at.into(), trip.conversation.as_str().into(), body(trip)];
        let sql = "INSERT INTO trips VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING RETURNING at";
        let is_new = connection.execute(sql, &row).await? > 0;
        if is_new {
            changes.add(trip, &line.tools, |share| share);
        } else {
            let stored = connection.query("SELECT body FROM trips WHERE id = $1", &row[..1], read_trip).await?;
            let Some(old) = stored.into_iter().flatten().find(|old| old.finality < trip.finality) else { continue };
            changes.replace(&mut connection, &old, trip).await?;
            if !old.is_pending() {
                taken_back.push(old);
            }
        }
        for (key, body) in line.state.iter().chain(&line.opening) {
            store::save_state(&mut connection, key, body, trip.at).await?;
        }
        booked.push(line);
    }
    changes.write(&mut connection).await?;
    accounts::settle(&mut connection, &booked).await?;
    for old in &taken_back {
        accounts::correct(&mut connection, old, Money(-old.cost.unwrap_or_default().0)).await?;
    }
    connection.commit().await
}

impl Changes {
    /// What each tool cost stays as it was, since no record holds that.
    pub async fn replace(
        &mut self,
        connection: &mut Connection<'_>,
        old: &RoundTrip,
        new: &RoundTrip,
    ) -> store::Result<()> {
        self.add(old, &[], |share| -share);
        self.add(new, &[], |share| share);
        connection
            .execute("UPDATE trips SET body = $2 WHERE id = $1", &[new.id.as_str().into(), body(new)])
            .await
            .map(drop)
    }

    pub async fn write(self, connection: &mut Connection<'_>) -> store::Result<()> {
        let add =
            add_to_totals(&format!("VALUES ($1, $2, $3, {})", Figure::list(|index, _| format!("${}", index + 4))));
        for ((dimension, period, name), share) in self.0 {
            let key = [<&str>::from(dimension).into(), period.into(), name.into()];
            let row: Vec<Value> = key.into_iter().chain(share.iter().map(|(_, sum)| sum.into())).collect();
            connection.execute(&add, &row).await?;
        }
        Ok(())
    }

    fn add(&mut self, trip: &RoundTrip, tools: &[ToolUse], signed: fn(Totals) -> Totals) {
        for (dimension, name, share) in Totals::shares(trip, tools) {
            *self.0.entry((dimension, trip.at / HOUR * HOUR, name.to_owned())).or_default() += signed(share);
        }
    }
}

pub(super) fn add_to_totals(rows: &str) -> String {
    let sums = Figure::list(|_, name| format!("{name} = totals.{name} + excluded.{name}"));
    format!("INSERT INTO totals {rows} ON CONFLICT (dimension, period, name) DO UPDATE SET {sums}")
}

fn body(trip: &RoundTrip) -> Value {
    serde_json::to_string(trip).unwrap_or_default().into()
}
