//! Writes records to the store, and keeps the sums and the accounts in step with them in the same transaction.

use std::collections::{BTreeMap, HashMap};

use super::{Finality, JournalLine, RoundTrip, accounts, cells, denials};
use crate::calendar::Zone;
use crate::store::{self, Connection, Lock, Row, Store, Value};

/// One transaction on the ledger.
pub(super) struct Booking<'s> {
    pub connection: Connection<'s>,
    sums: cells::SumChanges,
    accounts: accounts::AccountChanges,
}

/// Books a batch of records. A record that is already stored is skipped, unless the new one is more final or comes from
/// another pleat that relayed the same call.
pub(super) async fn book(store: &Store, lines: &[JournalLine], zone: &Zone) -> store::Result<()> {
    let mut booking = Booking::begin(store, zone).await?;
    let counts = lines.iter().filter_map(|line| line.denials.as_ref());
    denials::book(&mut booking.connection, &mut booking.sums, counts).await?;
    let lines: Vec<&JournalLine> = lines.iter().filter(|line| !line.trip.is_blank()).collect();
    let mut stored = booking.find(Value::list(lines.iter().map(|line| line.trip.id.clone()))).await?;
    let mut holds = BTreeMap::new();
    let mut objects = Vec::new();
    for line in &lines {
        let calls = line.tools.iter().map(|tool| tool.3).sum::<u64>().max(line.trip.calls);
        let mut trip = RoundTrip { calls, ..line.trip.clone() };
        match stored.get(&Value::storable(&trip.id)) {
            None => {
                booking.insert(&trip);
                booking.sums.add_tools(&trip, &line.tools);
            }
            Some(Some(old)) => {
                let Some(merged) = old.merged_with(&trip) else { continue };
                trip = merged;
                booking.replace(old, &trip);
                // An in-flight estimate has no costs per tool, so they are added when the real record replaces it.
                booking.sums.add_tools(&trip, if old.finality == Finality::InFlight { &line.tools } else { &[] });
            }
            Some(None) => continue,
        }
        let aliases = line.state.iter().flat_map(|(_, body)| line.state_aliases.iter().map(move |key| (key, body)));
        for (key, body) in line.state.iter().chain(&line.opening).map(|(key, body)| (key, body)).chain(aliases) {
            store::save_state(&mut booking.connection, key, body, trip.at);
        }
        objects.extend(line.object.clone());
        holds.insert(trip.id.clone(), line.hold());
        stored.insert(Value::storable(&trip.id), Some(trip));
    }
    store::queue_objects(&mut booking.connection, objects);
    let reservations = lines.iter().map(|line| line.reserved_as.as_ref().unwrap_or(&line.trip.id).clone());
    let list = booking.connection.list(1);
    let release = format!("DELETE FROM reservations WHERE trip IN (SELECT value FROM {list})");
    booking.connection.queue(&format!("{release} AND holder <> ''"), [Value::list(reservations)]);
    booking.connection.queue(&release, [Value::list(holds.keys().cloned())]);
    for (id, amount) in holds {
        if let Some(trip) = stored.remove(&id).flatten().filter(RoundTrip::is_pending) {
            booking.accounts.hold(&mut booking.connection, &trip, amount);
        }
    }
    booking.commit().await
}

impl<'s> Booking<'s> {
    /// Begins the transaction. `zone` is this process's time zone.
    pub async fn begin(store: &'s Store, zone: &Zone) -> store::Result<Self> {
        let mut connection = store.connect().await?;
        connection.begin(Lock::Ledger);
        let accounts = accounts::AccountChanges::new(&mut connection, zone).await?;
        Ok(Self { connection, sums: cells::SumChanges::default(), accounts })
    }

    pub fn replace(&mut self, old: &RoundTrip, new: &RoundTrip) {
        self.sums.take_back(old);
        self.accounts.take_back(old);
        self.write("UPDATE trips SET at = $2, conversation = $3, body = $4 WHERE id = $1", new);
    }

    pub async fn commit(mut self) -> store::Result<()> {
        self.sums.write(&mut self.connection);
        self.accounts.write(&mut self.connection);
        self.connection.commit().await?;
        // Make the commit durable, because the journal's copy is deleted next.
        self.connection.sync()
    }

    /// Reads the stored records with these ids. The value is `None` for a record that this version cannot parse.
    async fn find(&mut self, ids: Value) -> store::Result<HashMap<String, Option<RoundTrip>>> {
        let sql = format!(
            "SELECT trips.id, body FROM {} CROSS JOIN trips WHERE trips.id = list.value",
            self.connection.list(1)
        );
        let read = |row: &Row| Ok((row.get(0)?, serde_json::from_str(&row.get::<String>(1)?).ok()));
        Ok(self.connection.query(&sql, &[ids], read).await?.into_iter().collect())
    }

    fn insert(&mut self, trip: &RoundTrip) {
        self.write("INSERT INTO trips VALUES ($1, $2, $3, $4, 1)", trip);
    }

    fn write(&mut self, sql: &str, trip: &RoundTrip) {
        self.sums.add(trip);
        self.accounts.add(trip);
        let body = serde_json::to_string(trip).unwrap_or_default();
        self.connection
            .queue(sql, [trip.id.as_str().into(), trip.at.into(), trip.conversation.as_str().into(), body.into()]);
    }
}
