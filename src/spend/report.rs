//! Questions to the ledger, for `pleat report` and the pages.

use std::ops::Range;

use super::{Dimension, Figure, RoundTrip, Totals};
use crate::runtime::{DAY, HOUR, Millis, date_of};
use crate::store::{Connection, Result, Value};

pub const ALL_TIME: Range<Millis> = 0..Millis::MAX / 2;

pub struct Group {
    pub name: String,
    pub totals: Totals,
}

pub fn total(connection: &mut dyn Connection, during: &Range<Millis>) -> Result<Totals> {
    Ok(over_time(connection, during, ALL_TIME.end)?.first().map(|(_, totals)| *totals).unwrap_or_default())
}

/// Days in order; anything else with the costliest first.
pub fn groups(connection: &mut dyn Connection, by: Dimension, during: &Range<Millis>) -> Result<Vec<Group>> {
    if by == Dimension::Day {
        let days = over_time(connection, during, DAY)?.into_iter();
        return Ok(days.map(|(at, totals)| Group { name: date_of(at).to_string(), totals }).collect());
    }
    let rows = connection.query(&summed("name"), &selection(by, during))?;
    let mut groups: Vec<Group> =
        rows.iter().map(|row| Group { name: row.text(0).to_owned(), totals: Totals::read(row, 1) }).collect();
    let cost = if by == Dimension::Miss { Figure::MissCost } else { Figure::Cost };
    groups.sort_by_key(|group| std::cmp::Reverse((group.totals[cost], group.totals.prompt())));
    Ok(groups)
}

/// The totals for each `step` of time that has any, with its start.
pub fn over_time(
    connection: &mut dyn Connection,
    during: &Range<Millis>,
    step: Millis,
) -> Result<Vec<(Millis, Totals)>> {
    let rows = connection.query(&summed(&format!("period - period % {step}")), &selection(Dimension::Day, during))?;
    Ok(rows.iter().map(|row| (row.integer(0), Totals::read(row, 1))).collect())
}

/// A conversation's latest round-trips, oldest first.
pub fn conversation(connection: &mut dyn Connection, id: &str, most: usize) -> Result<Vec<RoundTrip>> {
    let sql = "SELECT body FROM trips WHERE conversation = $1 ORDER BY at DESC, id DESC LIMIT $2";
    let rows = connection.query(sql, &[id.into(), (most as i64).into()])?;
    Ok(rows.iter().rev().filter_map(|row| serde_json::from_str(row.text(0)).ok()).collect())
}

/// The latest round-trips, newest first.
pub fn latest(connection: &mut dyn Connection, during: &Range<Millis>, most: usize) -> Result<Vec<RoundTrip>> {
    let sql = "SELECT body FROM trips WHERE at >= $1 AND at < $2 ORDER BY at DESC LIMIT $3";
    let rows = connection.query(sql, &[during.start.into(), during.end.into(), (most as i64).into()])?;
    Ok(rows.iter().filter_map(|row| serde_json::from_str(row.text(0)).ok()).collect())
}

pub fn conversation_total(connection: &mut dyn Connection, id: &str) -> Result<Totals> {
    let sql = format!("SELECT {} FROM totals WHERE dimension = 'conversation' AND name = $1", sums());
    Ok(connection.query(&sql, &[id.into()])?.first().map(|row| Totals::read(row, 0)).unwrap_or_default())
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
