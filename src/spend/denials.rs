//! Counts the requests that pleat itself has denied, by client and reason. Anyone can cause a denial, so they are only
//! counted and get no record each.
//!
//! A process keeps one running count for each client, reason and quarter hour, and writes it to the journal. The store
//! adds only the increase since it last saw that count, so booking a line twice is harmless.

use std::collections::HashMap;

use parking_lot::Mutex;
use pleat_wire::time::Millis;

use super::DenialCount;
use super::cells::SumChanges;
use crate::calendar::QUARTER_HOUR;
use crate::runtime::short_id;
use crate::store::{Connection, Result, Row};

/// The first denials of each count, up to this many, are written at once. The rest of a flood waits for the ledger's
/// next flush.
const MAX_WRITTEN_AT_ONCE: u64 = 20;
/// A message can quote a client's text, so its length is bounded.
const MAX_MESSAGE_BYTES: usize = 400;

/// The map is bounded, because only the operator creates clients and teams, and the reasons are a fixed set.
#[derive(Default)]
pub(super) struct DenialCounter(Mutex<HashMap<CountKey, RunningCount>>);

/// The quarter of an hour, the client, its team and the reason.
type CountKey = (Millis, String, String, &'static str);

struct RunningCount {
    count: DenialCount,
    is_written: bool,
}

impl DenialCounter {
    /// Counts a denial. Returns the running count if it should be written now.
    pub fn add(
        &self,
        at: Millis,
        client: &str,
        team: &str,
        reason: &'static str,
        message: &str,
    ) -> Option<DenialCount> {
        let mut counts = self.0.lock();
        let running =
            counts.entry((at / QUARTER_HOUR, client.to_owned(), team.to_owned(), reason)).or_insert_with(|| {
                let (client, team, reason) = (client.to_owned(), team.to_owned(), reason.to_owned());
                RunningCount {
                    count: DenialCount { id: short_id(), client, team, reason, ..DenialCount::default() },
                    is_written: false,
                }
            });
        running.count.count += 1;
        running.count.latest = at;
        message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)].clone_into(&mut running.count.message);
        running.is_written = running.count.count <= MAX_WRITTEN_AT_ONCE;
        running.is_written.then(|| running.count.clone())
    }

    /// Returns the counts that have grown since they were last written, and forgets those of past quarter hours.
    pub fn take_unwritten(&self, now: Millis) -> Vec<DenialCount> {
        let mut counts = self.0.lock();
        let unwritten = counts.values().filter(|running| !running.is_written).map(|it| it.count.clone()).collect();
        counts.values_mut().for_each(|running| running.is_written = true);
        counts.retain(|(quarter, ..), _| *quarter == now / QUARTER_HOUR);
        unwritten
    }
}

/// Stores the counts, and adds their increase to the sums.
pub(super) async fn book(
    connection: &mut Connection<'_>,
    sums: &mut SumChanges,
    counts: impl Iterator<Item = &DenialCount>,
) -> Result<()> {
    let mut highest: HashMap<&str, &DenialCount> = HashMap::new();
    for count in counts {
        highest
            .entry(&count.id)
            .and_modify(|other| *other = std::cmp::max_by_key(*other, count, |it| it.count))
            .or_insert(count);
    }
    for (id, new) in highest {
        let stored =
            connection.query("SELECT count FROM denials WHERE id = $1", &[id.into()], |row| row.sum(0)).await?;
        let gain = new.count as i64 - stored.first().unwrap_or(&0);
        if gain > 0 {
            let sql = "INSERT INTO denials VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT (id)
                       DO UPDATE SET count = excluded.count, latest = excluded.latest, message = excluded.message";
            let [client, reason, message] = [&new.client, &new.reason, &new.message].map(|text| text.as_str().into());
            connection.queue(sql, [id.into(), client, reason, (new.count as i64).into(), new.latest.into(), message]);
            sums.add_denials(new, gain);
        }
    }
    Ok(())
}

/// Returns one count for each client and reason that has had a denial since `since`, most recent first.
pub async fn recent_denials(connection: &mut Connection<'_>, since: Millis) -> Result<Vec<DenialCount>> {
    let sql = "SELECT client, reason, count, latest, message FROM denials WHERE latest >= $1 ORDER BY latest DESC";
    let read = |row: &Row| {
        let (client, reason, count) = (row.get(0)?, row.get(1)?, row.sum(2)?.unsigned_abs());
        Ok(DenialCount { client, reason, count, latest: row.get(3)?, message: row.get(4)?, ..DenialCount::default() })
    };
    let mut recent: Vec<DenialCount> = Vec::new();
    for count in connection.query(sql, &[since.into()], read).await? {
        match recent.iter_mut().find(|later| (&later.client, &later.reason) == (&count.client, &count.reason)) {
            Some(later) => later.count += count.count,
            None => recent.push(count),
        }
    }
    Ok(recent)
}
