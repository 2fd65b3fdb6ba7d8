//! Writes records to the store, and keeps the sums and the accounts in step with them in the same transaction.

use super::cells::Changes;
use super::{JournalLine, RoundTrip, accounts, old_totals, trips};
use crate::prices::Money;
use crate::store::{self, Connection, Store, Value};

pub(super) const LEDGER_LOCK: i64 = 2;

/// A record that the store has already is passed over, unless it is more final.
pub(super) async fn book(store: &Store, lines: &[JournalLine]) -> store::Result<()> {
    let mut connection = store.connect().await?;
    connection.begin(LEDGER_LOCK).await?;
    let mut changes = Changes::default();
    let mut booked = Vec::new();
    let mut taken_back = Vec::new();
    for line @ JournalLine { trip, .. } in lines {
        let row = [trip.id.as_str().into(), trip.at.into(), trip.conversation.as_str().into(), body(trip)];
        let sql = "INSERT INTO trips VALUES ($1, $2, $3, $4, 1) ON CONFLICT DO NOTHING RETURNING at";
        let is_new = connection.execute(sql, &row).await? > 0;
        if is_new {
            changes.add(trip, &line.tools);
        } else {
            let stored = trips::find(&mut connection, &trip.id).await?;
            let Some(old) = stored.filter(|old| old.finality < trip.finality) else { continue };
            replace(&mut connection, &mut changes, &old, trip).await?;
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

pub(super) async fn replace(
    connection: &mut Connection<'_>,
    changes: &mut Changes,
    old: &RoundTrip,
    new: &RoundTrip,
) -> store::Result<()> {
    old_totals::move_to_sums(connection, changes, std::slice::from_ref(old)).await?;
    changes.take_back(old);
    changes.add(new, &[]);
    connection.execute("UPDATE trips SET body = $2 WHERE id = $1", &[new.id.as_str().into(), body(new)]).await.map(drop)
}

fn body(trip: &RoundTrip) -> Value {
    serde_json::to_string(trip).unwrap_or_default().into()
}
