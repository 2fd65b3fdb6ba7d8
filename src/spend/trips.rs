//! Reads single round-trips back from the ledger.

use std::ops::Range;

use super::{Dimension, RoundTrip, Selection};
use crate::store::{Connection, Result, Row};
use pleat_wire::time::Millis;

/// Repricing rewrites each batch in one transaction, so a small batch keeps a running proxy from waiting long.
const BATCH: i64 = 1000;

/// Iterates over a selection's round-trips, oldest first, one batch at a time.
pub struct TripCursor<'a> {
    selection: &'a Selection,
    /// The time and id of the last round-trip read.
    pub(super) position: (Millis, String),
}

impl<'a> TripCursor<'a> {
    pub fn new(selection: &'a Selection) -> Self {
        Self { selection, position: (selection.during.start, String::new()) }
    }

    /// The next batch, which can be empty, or `None` at the end.
    pub async fn next(&mut self, connection: &mut Connection<'_>) -> Result<Option<Vec<RoundTrip>>> {
        let (at, id) = &self.position;
        let mut values = vec![(*at).into(), id.as_str().into(), self.selection.during.end.into(), BATCH.into()];
        // The conversation is the only dimension with an index.
        let mut of_conversation = "";
        if let Some([conversation]) = self.selection.filters.get(&Dimension::Conversation).map(Vec::as_slice) {
            of_conversation = "AND conversation = $5";
            values.push(conversation.as_str().into());
        }
        let sql = format!(
            "SELECT body, at, id FROM trips WHERE at >= $1 AND (at > $1 OR id > $2) AND at < $3 {of_conversation}
             ORDER BY at, id LIMIT $4"
        );
        let batch = connection.query(&sql, &values, |row| Ok((read_trip(row)?, (row.get(1)?, row.get(2)?)))).await?;
        let Some((_, position)) = batch.last() else { return Ok(None) };
        self.position.clone_from(position);
        Ok(Some(batch.into_iter().filter_map(|(trip, _)| trip).filter(|trip| self.selection.takes(trip)).collect()))
    }
}

/// The round-trips in this time range whose replies reported a subscription's windows, oldest first.
pub(super) async fn with_plan_reading(
    connection: &mut Connection<'_>,
    during: Range<Millis>,
) -> Result<Vec<RoundTrip>> {
    let sql = r#"SELECT body FROM trips WHERE at >= $1 AND at < $2 AND body LIKE '%"plan_reading":%' ORDER BY at, id"#;
    let trips = connection.query(sql, &[during.start.into(), during.end.into()], read_trip).await?;
    Ok(trips.into_iter().flatten().collect())
}

/// The session of the latest round-trip that a server, and not `pleat run`, relayed. Only the last 200 are searched.
pub(super) async fn latest_served_session(connection: &mut Connection<'_>) -> Result<Option<String>> {
    let trips = connection.query("SELECT body FROM trips ORDER BY at DESC LIMIT 200", &[], read_trip).await?;
    Ok(trips.into_iter().flatten().filter(|trip| trip.run.is_none()).find_map(|trip| trip.session))
}

pub async fn find(connection: &mut Connection<'_>, id: &str) -> Result<Option<RoundTrip>> {
    Ok(connection.query("SELECT body FROM trips WHERE id = $1", &[id.into()], read_trip).await?.pop().flatten())
}

pub async fn latest_of(connection: &mut Connection<'_>, conversation: &str) -> Result<Option<RoundTrip>> {
    let sql = "SELECT body FROM trips WHERE conversation = $1 ORDER BY at DESC, id DESC LIMIT 1";
    Ok(connection.query(sql, &[conversation.into()], read_trip).await?.pop().flatten())
}

/// The ids of the round-trips before and after this one in its conversation.
pub async fn neighbours(connection: &mut Connection<'_>, trip: &RoundTrip) -> Result<[Option<String>; 2]> {
    let values = [trip.conversation.as_str().into(), trip.at.into(), trip.id.as_str().into()];
    let mut ids = [None, None];
    for (id, (beyond, order)) in ids.iter_mut().zip([("<", "DESC"), (">", "ASC")]) {
        let sql = format!(
            "SELECT id FROM trips WHERE conversation = $1 AND at {beyond}= $2 AND (at {beyond} $2 OR id {beyond} $3)
             ORDER BY at {order}, id {order} LIMIT 1"
        );
        *id = connection.query(&sql, &values, |row| row.get(0)).await?.pop();
    }
    Ok(ids)
}

/// Parses a stored record. `None` if this version cannot read it.
fn read_trip(row: &Row) -> Result<Option<RoundTrip>> {
    Ok(serde_json::from_str(&row.get::<String>(0)?).ok())
}
