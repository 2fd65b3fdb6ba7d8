//! Questions to the ledger, for `pleat report` and the pages.

use std::ops::Range;

use super::{Dimension, Figure, RoundTrip, Totals};
use crate::runtime::{DAY, HOUR, Millis, date_of};
use crate::store::{Connection, Result, Row, Value};

pub const ALL_TIME: Range<Millis> = 0..Millis::MAX / 2;

pub struct Group {
    pub name: String,
    pub totals: Totals,
}

pub async fn total(connection: &mut Connection<'_>, during: &Range<Millis>) -> Result<Totals> {
    Ok(over_time(connection, during, ALL_TIME.end).await?.first().map(|(_, totals)| *totals).unwrap_or_default())
}

/// Days in order; anything else with the costliest first.
pub async fn groups(connection: &mut Connection<'_>, by: Dimension, during: &Range<Millis>) -> Result<Vec<Group>> {
    if by == Dimension::Day {
        let days = over_time(connection, during, DAY).await?.into_iter();
        return Ok(days.map(|(at, totals)| Group { name: date_of(at).to_string(), totals }).collect());
    }
    let read = |row: &Row| Ok(Group { name: row.get(0)?, totals: Totals::read(row, 1)? });
    let mut groups = connection.query(&summed("name"), &selection(by, during), read).await?;
    let cost = if by == Dimension::Miss { Figure::MissCost } else { Figure::Cost };
    groups.sort_by_key(|group| std::cmp::Reverse((group.totals[cost], group.totals.prompt())));
    Ok(groups)
}

/// The totals for each `step` of time that has any, with its start.
pub async fn over_time(
    connection: &mut Connection<'_>,
    during: &Range<Millis>,
    step: Millis,
) -> Result<Vec<(Millis, Totals)>> {
    let sql = summed(&format!("period - period % {step}"));
    connection.query(&sql, &selection(Dimension::Day, during), |row| Ok((row.get(0)?, Totals::read(row, 1)?))).await
}

/// A conversation's latest round-trips, oldest first.
pub async fn conversation(connection: &mut Connection<'_>, id: &str, most: usize) -> Result<Vec<RoundTrip>> {
    let sql = "SELECT body FROM trips WHERE conversation = $1 ORDER BY at DESC, id DESC LIMIT $2";
    let trips = connection.query(sql, &[id.into(), (most as i64).into()], read_trip).await?;
    Ok(trips.into_iter().rev().flatten().collect())
}

/// The latest round-trips, newest first.
pub async fn latest(connection: &mut Connection<'_>, during: &Range<Millis>, most: usize) -> Result<Vec<RoundTrip>> {
    let sql = "SELECT body FROM trips WHERE at >= $1 AND at < $2 ORDER BY at DESC LIMIT $3";
    let values = [during.start.into(), during.end.into(), (most as i64).into()];
    Ok(connection.query(sql, &values, read_trip).await?.into_iter().flatten().collect())
}

pub async fn conversation_total(connection: &mut Connection<'_>, id: &str) -> Result<Totals> {
    let sql = format!("SELECT {} FROM totals WHERE dimension = 'conversation' AND name = $1", sums());
    Ok(connection.query(&sql, &[id.into()], |row| Totals::read(row, 0)).await?.pop().unwrap_or_default())
}

/// `None` for a record that this version cannot read.
pub(super) fn read_trip(row: &Row) -> Result<Option<RoundTrip>> {
    Ok(serde_json::from_str(&row.get::<String>(0)?).ok())
}

fn sums() -> String {
    Figure::list(|_, name| format!("CAST(SUM({name}) AS BIGINT)"))
}

fn summed(key: &str) -> String {
    let sums = sums();
    format!(
        "SELECT {key}, {sums} FROM totals WHERE dimension = $1 AND period >= $2 AND period < $3 GROUP BY 1 ORDER BY 1"
    )
}

/// Totals are kept by the hour, so a range takes in each hour that it touches.
fn selection(by: Dimension, during: &Range<Millis>) -> [Value; 3] {
    [<&str>::from(by).into(), (during.start / HOUR * HOUR).into(), during.end.into()]
}
