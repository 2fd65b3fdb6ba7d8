//! Retention: deletes old records, and merges the sums of all but the costliest conversations. No total changes.
//!
//! The setting is kept in the store, so that no process deletes what another was told to keep.

use super::cells::{Cell, Granularity, SumChanges};
use super::{Dimension, Selection};
use crate::config::Retention;
use crate::store::{Connection, Lock, Result};
use pleat_wire::time::{DAY, Millis};

/// The name under which merged conversations and sessions are summed.
pub(super) const OTHERS: &str = "(others)";
const NAMED_PER_DAY: i64 = 20;
const BATCH: i64 = 2000;

/// Stores a server's or a run's retention setting. A server's overrides any run's.
pub(super) async fn set(connection: &mut Connection<'_>, retention: Retention, is_servers: bool) -> Result<()> {
    let sql = "INSERT INTO retention VALUES ($1, $2) ON CONFLICT (is_servers) DO UPDATE SET days = excluded.days";
    let days = retention.days.map_or(0, |days| days as i64);
    connection.execute(sql, &[i64::from(is_servers).into(), days.into()]).await.map(drop)
}

/// The number of days for which the store keeps round-trips. `None` means forever.
pub(super) async fn days(connection: &mut Connection<'_>) -> Result<Option<i64>> {
    let sql = "SELECT days FROM retention ORDER BY is_servers DESC LIMIT 1";
    Ok(connection.query(sql, &[], |row| row.get(0)).await?.pop().filter(|days| *days > 0))
}

/// Returns a note for a report by conversation or session, if retention has merged some in its time range.
pub(super) async fn note(connection: &mut Connection<'_>, selection: &Selection) -> Result<Option<String>> {
    let sql = "SELECT period FROM sums WHERE grain = 'thinned' AND conversation = $1 AND period >= $2 AND period < $3 LIMIT 1";
    let values = [OTHERS.into(), selection.during.start.into(), selection.during.end.into()];
    Ok((connection.execute(sql, &values).await? > 0).then(|| {
        format!(
            "Past retention, only the {NAMED_PER_DAY} costliest conversations of each day keep their name and session. \
             The rest are summed as {OTHERS}."
        )
    }))
}

/// Does one batch of retention, on whole UTC days. Returns true if more may be left.
pub(super) async fn apply(connection: &mut Connection<'_>, now: Millis) -> Result<bool> {
    let Some(days) = days(connection).await? else { return Ok(false) };
    let before = (now / DAY - days) * DAY;
    let old = "DELETE FROM trips WHERE id IN (SELECT id FROM trips WHERE at < $1 LIMIT $2) RETURNING at";
    let deleted = connection.execute(old, &[before.into(), BATCH.into()]).await?;
    let oldest = "SELECT period FROM sums WHERE grain = 'fine' AND period < $1 ORDER BY period LIMIT 1";
    let Some(period) = connection.query(oldest, &[before.into()], |row| row.get::<Millis>(0)).await?.pop() else {
        return Ok(deleted > 0);
    };
    connection.begin(Lock::Ledger);
    thin(connection, period - period.rem_euclid(DAY)).await?;
    connection.commit().await.map(|()| true)
}

async fn thin(connection: &mut Connection<'_>, day: Millis) -> Result<()> {
    // Include the cells that an earlier batch has thinned, so that every batch of a day picks the same conversations.
    let costliest = "SELECT conversation FROM sums WHERE grain IN ('fine', 'thinned') AND period >= $1 AND period < $2
                     AND conversation <> $3 GROUP BY conversation ORDER BY SUM(cost) DESC, SUM(received) DESC, 1 LIMIT $4";
    let values = [day.into(), (day + DAY).into(), OTHERS.into(), NAMED_PER_DAY.into()];
    let named: Vec<String> = connection.query(costliest, &values, |row| row.get(0)).await?;
    let take = format!(
        "DELETE FROM sums WHERE cell IN
         (SELECT cell FROM sums WHERE grain = 'fine' AND period >= $1 AND period < $2 LIMIT $3) RETURNING {}",
        Cell::columns()
    );
    let values = [day.into(), (day + DAY).into(), BATCH.into()];
    let mut changes = SumChanges::default();
    for (mut cell, latest, totals) in
        connection.query(&take, &values, |row| Cell::read(Granularity::Thinned, row)).await?
    {
        if !named.contains(&cell.names[Dimension::Conversation as usize]) {
            OTHERS.clone_into(&mut cell.names[Dimension::Conversation as usize]);
            let session = &mut cell.names[Dimension::Session as usize];
            if !session.is_empty() {
                OTHERS.clone_into(session);
            }
        }
        changes.add_to(cell, latest, totals);
    }
    changes.write(connection);
    Ok(())
}
