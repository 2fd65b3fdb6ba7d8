//! Migrates the table `totals`, in which schemas up to 3 summed the ledger, into `sums`. It runs once, before anything
//! new is booked.
//!
//! `totals` summed by one dimension at a time, and by UTC hour or, past retention, by day. The round-trips that still
//! exist are summed again into `sums` and subtracted from `totals`. The remainder is all that is left of deleted
//! round-trips, and becomes cells with a single dimension.

use std::collections::{BTreeMap, HashSet};

use clap::ValueEnum;
use pleat_wire::numbers::counted;
use pleat_wire::time::{DAY, HOUR, Millis};
use strum::VariantArray;

use super::cells::{Cell, Granularity, SumChanges};
use super::trips::TripCursor;
use super::{Dimension, Figure, RoundTrip, Selection, Totals};
use crate::calendar::ALL_TIME;
use crate::runtime::timestamp;
use crate::store::{Connection, Lock, Result, Row, Value};

const BATCH: i64 = 2000;

/// Does one batch of the work, in one transaction. Returns true if more may be left.
pub(super) async fn step(connection: &mut Connection<'_>) -> Result<bool> {
    let is_done = position(connection).await?.is_none()
        && connection.execute("SELECT period FROM totals LIMIT 1", &[]).await? == 0;
    if is_done {
        return Ok(false);
    }
    connection.begin(Lock::Ledger);
    let mut changes = SumChanges::default();
    // Read the position again under the lock, because another process may have advanced it.
    match position(connection).await? {
        Some(position) => move_round_trips(connection, &mut changes, position).await?,
        None => move_remainder(connection, &mut changes).await?,
    }
    changes.write(connection);
    connection.commit().await.map(|()| true)
}

async fn move_round_trips(
    connection: &mut Connection<'_>,
    changes: &mut SumChanges,
    after: (Millis, String),
) -> Result<()> {
    let everything = Selection::of(ALL_TIME);
    let mut cursor = TripCursor::new(&everything);
    cursor.position = after;
    let Some(trips) = cursor.next(connection).await? else {
        connection.queue("DELETE FROM backfill", []);
        connection.queue("DELETE FROM totals WHERE round_trips <= 0 AND calls = 0", []);
        return note_remainder(connection).await;
    };
    let (at, id) = cursor.position;
    connection.queue("UPDATE backfill SET at = $1, id = $2", [at.into(), id.into()]);
    move_to_sums(connection, changes, &trips).await
}

/// The time and id of the last round-trip that was moved, or `None` once all have been.
async fn position(connection: &mut Connection<'_>) -> Result<Option<(Millis, String)>> {
    Ok(connection.query("SELECT at, id FROM backfill", &[], |row| Ok((row.get(0)?, row.get(1)?))).await?.pop())
}

/// Moves round-trips into `sums`, skipping those that are already there. Their costs per tool stay in `totals`, since
/// no record holds them.
async fn move_to_sums(connection: &mut Connection<'_>, changes: &mut SumChanges, trips: &[RoundTrip]) -> Result<()> {
    let mark = format!(
        "UPDATE trips SET is_in_sums = 1 WHERE is_in_sums = 0 AND id IN (SELECT value FROM {}) RETURNING id",
        connection.list(1)
    );
    let ids = [Value::list(trips.iter().map(|trip| trip.id.clone()))];
    let mut moved: HashSet<String> = connection.query(&mark, &ids, |row| row.get(0)).await?.into_iter().collect();
    let mut shares: BTreeMap<(Dimension, Millis, &str), Totals> = BTreeMap::new();
    for trip in trips.iter().filter(|trip| moved.remove(&trip.id)) {
        changes.add(trip);
        let was_summed_by = |dimension: &Dimension| match dimension {
            _ if dimension.was_missing_at_first() => false,
            Dimension::Tool => false,
            Dimension::Miss => trip.miss.is_some(),
            _ => true,
        };
        for dimension in Dimension::NAMED.into_iter().filter(was_summed_by).chain([Dimension::Day]) {
            *shares.entry((dimension, trip.at / HOUR * HOUR, dimension.name_in(trip))).or_default() +=
                -Totals::of(trip);
        }
    }
    for ((dimension, period, name), mut share) in shares {
        // `totals` never counted fallbacks.
        share[Figure::Fallbacks] = 0;
        let mut row: Vec<Value> = vec![dimension.name().into(), period.into(), name.into()];
        let figures = || share.iter().filter(|(figure, _)| figure.is_in_old_totals());
        row.extend(figures().map(|(_, sum)| Value::from(sum)));
        let additions = figures().map(|(figure, _)| format!("{0} = totals.{0} + excluded.{0}", figure.name()));
        let parameters: Vec<String> = (1..=row.len()).map(|number| format!("${number}")).collect();
        let sql = format!(
            "INSERT INTO totals VALUES ({}) ON CONFLICT (dimension, period, name) DO UPDATE SET {}",
            parameters.join(", "),
            additions.collect::<Vec<_>>().join(", ")
        );
        connection.queue(&sql, row);
    }
    Ok(())
}

/// Stores a note for every report that reaches back to the deleted round-trips.
async fn note_remainder(connection: &mut Connection<'_>) -> Result<()> {
    let sql = "SELECT MAX(period), CAST(SUM(round_trips) AS BIGINT) FROM totals WHERE dimension = 'day'";
    let rows = connection.query(sql, &[], |row| Ok((row.sum(0)?, row.sum(1)?))).await?;
    let Some(&(last_period, round_trips @ 1..)) = rows.first() else { return Ok(()) };
    let end = (last_period / DAY + 1) * DAY;
    let note = format!(
        "An earlier release deleted {} from before {}, and kept only daily sums (in UTC) for each client, model and so \
         on. A report by two of these shows the second as {}. A report that filters by two leaves those round-trips out.",
        counted(round_trips.unsigned_abs(), "round-trip"),
        timestamp(end).strftime("%F"),
        Cell::UNKNOWN
    );
    connection.queue("INSERT INTO losses VALUES ($1, 0, $2) ON CONFLICT DO NOTHING", [end.into(), note.into()]);
    Ok(())
}

async fn move_remainder(connection: &mut Connection<'_>, changes: &mut SumChanges) -> Result<()> {
    let column = |figure: &Figure| if figure.is_in_old_totals() { figure.name() } else { "CAST(0 AS BIGINT)" };
    let sql = format!(
        "DELETE FROM totals WHERE (dimension, period, name) IN (SELECT dimension, period, name FROM totals LIMIT $1)
         RETURNING dimension, period, name, {}",
        Figure::VARIANTS.iter().map(column).collect::<Vec<_>>().join(", ")
    );
    let read = |row: &Row| Ok((row.get::<String>(0)?, row.get(1)?, row.get::<String>(2)?, Totals::read(row, 3)?));
    for (dimension, period, name, totals) in connection.query(&sql, &[BATCH.into()], read).await? {
        let cells = match Dimension::from_str(&dimension, false) {
            Ok(Dimension::Day) => {
                let missing = Dimension::NAMED.into_iter().filter(|dimension| dimension.was_missing_at_first());
                let nameless = missing.map(|dimension| Cell::with_one_name(period, dimension, ""));
                nameless.chain([Cell::of(Granularity::Plain, period, |_| "")]).collect()
            }
            Ok(Dimension::Tool) => vec![Cell::of_tool(period, &name)],
            Ok(dimension) => vec![Cell::with_one_name(period, dimension, &name)],
            Err(_) => Vec::new(),
        };
        cells.into_iter().for_each(|cell| changes.add_to(cell, period, totals));
    }
    Ok(())
}
