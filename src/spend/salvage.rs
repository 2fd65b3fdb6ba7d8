//! Copies what is left of a damaged or deleted SQLite store into the new one.
//!
//! The records are booked again, which rebuilds the sums and the accounts. The old sums and accounts then replace those
//! wherever they are higher, since they include records that retention deleted or that can no longer be read. Each step
//! can be repeated, so an interrupted salvage simply starts over.

use std::collections::HashSet;

use super::booking::book;
use super::cells::Cell;
use super::{JournalLine, RoundTrip};
use crate::calendar::Zone;
use crate::runtime::now;
use crate::store::{Damage, DamagedStore, KeyChanges, Lock, Result, Store, Value};
use pleat_wire::numbers::{counted, grouped};
use pleat_wire::prices::Money;

/// The bytes with which every stored record begins.
const RECORD_START: &[u8] = br#"{"id":""#;

pub(super) struct Salvage<'a> {
    pub old: DamagedStore<'a>,
    pub new: &'a Store,
    pub zone: &'a Zone,
    /// The balances that this process last saw, in case the old accounts cannot be read.
    pub known_balances: Vec<(String, Money)>,
}

/// How many of the old store's records were saved and lost.
struct SalvagedRecords {
    saved: u64,
    /// `None` if the original number of records is unknown.
    lost: Option<u64>,
}

impl Salvage<'_> {
    pub async fn run(self) -> Result<()> {
        self.take_zone().await?;
        if self.old.damage() == Damage::Copied {
            self.take_back_assumed_spend().await?;
        }
        let records = self.copy_records().await?;
        let has_all_sums =
            self.copy("sums", &keep_the_fuller_cell()).await? & self.copy("totals", "DO NOTHING").await?;
        self.copy_accounts().await?;
        let has_all_objects = self.copy("objects", "DO NOTHING").await?;
        let has_all_keys = self.copy_keys().await?;
        for table in ["retention", "denials", "warnings", "cuts", "tips", "facts"] {
            self.copy(table, "DO NOTHING").await?;
        }
        self.new.rewrite_old_rows().await?;
        let is_whole_copy = self.old.damage() == Damage::Copied && records.lost == Some(0) && has_all_sums;
        if is_whole_copy {
            // Another process may have found the store gone first, and taken it for lost.
            self.new.connect().await?.execute("DELETE FROM losses WHERE is_deletion = 1", &[]).await?;
        }
        self.copy("losses", "DO NOTHING").await?;
        let losses = self.describe_losses(&records, has_all_sums, has_all_objects, has_all_keys);
        self.conclude(&records, &losses).await?;
        self.old.finish(!is_whole_copy)
    }

    /// Copies the accounts' time zone, so that they are rebuilt under the same keys.
    async fn take_zone(&self) -> Result<()> {
        let rows = self.old.query("SELECT name FROM account_zone").unwrap_or_default();
        let Some(name) = rows.first().and_then(|row| row.get::<String>(0).ok()) else { return Ok(()) };
        self.new.connect().await?.execute("UPDATE account_zone SET name = $1", &[name.into()]).await.map(drop)
    }

    /// Undoes assumed spend. Another process may have found the store missing first, and carried the balances over
    /// without their records.
    async fn take_back_assumed_spend(&self) -> Result<()> {
        let mut connection = self.new.connect().await?;
        connection.begin(Lock::Ledger);
        let assumed =
            "SELECT COALESCE(SUM(amount), 0) FROM assumed_spend WHERE assumed_spend.account = accounts.account";
        connection.queue(&format!("UPDATE accounts SET spent = spent - ({assumed})"), []);
        connection.queue("DELETE FROM assumed_spend", []);
        connection.commit().await
    }

    async fn copy_records(&self) -> Result<SalvagedRecords> {
        // The index of ids is stored in separate pages, so it may show which rows a damaged table has lost.
        let ids = self.old.query("SELECT id FROM trips ORDER BY id");
        let expected: Option<HashSet<String>> = ids.map(|rows| rows.iter().filter_map(|row| row.get(0).ok()).collect());
        let mut saved = HashSet::new();
        let mut scan = self.old.scan("trips");
        let mut has_unreadable_record = false;
        while let Some(rows) = scan.next_batch(&self.old) {
            let trips: Vec<(RoundTrip, bool)> = rows.iter().filter_map(|row| read_record(row)).collect();
            has_unreadable_record |= trips.len() < rows.len();
            saved.extend(trips.iter().map(|(trip, _)| trip.id.clone()));
            self.store_records(trips).await?;
        }
        let is_complete = scan.is_complete && !has_unreadable_record;
        let has_rows = |sql| self.old.query(sql).map(|rows| !rows.is_empty());
        let is_in_sums =
            has_rows("SELECT 1 FROM backfill") == Some(false) || has_rows("SELECT 1 FROM totals LIMIT 1") != Some(true);
        let mut found = HashSet::new();
        for chunk in self.old.raw_chunks().take_while(|_| !is_complete) {
            // Free pages also hold records that have been replaced or deleted.
            let is_missing = |id: &String| !saved.contains(id) && expected.as_ref().is_none_or(|ids| ids.contains(id));
            let trips: Vec<RoundTrip> = find_records(&chunk).filter(|trip| is_missing(&trip.id)).collect();
            found.extend(trips.iter().map(|trip| trip.id.clone()));
            self.store_records(trips.into_iter().map(|trip| (trip, is_in_sums)).collect()).await?;
        }
        saved.extend(found);
        let missing = expected.map(|ids| ids.difference(&saved).count() as u64);
        Ok(SalvagedRecords { saved: saved.len() as u64, lost: if is_complete { Some(0) } else { missing } })
    }

    /// Stores salvaged records. One that is not yet in `sums` is still counted in the old table `totals`, and is left
    /// for the migration.
    async fn store_records(&self, trips: Vec<(RoundTrip, bool)>) -> Result<()> {
        let (summed, unmigrated): (Vec<_>, Vec<_>) = trips.into_iter().partition(|(_, is_in_sums)| *is_in_sums);
        if !summed.is_empty() {
            let lines: Vec<JournalLine> = summed.into_iter().map(|(trip, _)| JournalLine::of(trip)).collect();
            book(self.new, &lines, self.zone).await?;
        }
        if unmigrated.is_empty() {
            return Ok(());
        }
        let mut connection = self.new.connect().await?;
        connection.begin(Lock::Ledger);
        for (trip, _) in unmigrated {
            let body = serde_json::to_string(&trip).unwrap_or_default();
            let row = [trip.id.into(), trip.at.into(), trip.conversation.into(), body.into()];
            connection.queue("INSERT INTO trips VALUES ($1, $2, $3, $4, 0) ON CONFLICT DO NOTHING", row);
        }
        connection.queue("DELETE FROM backfill", []);
        connection.queue("INSERT INTO backfill VALUES (-1, '')", []);
        connection.commit().await
    }

    async fn copy_accounts(&self) -> Result<()> {
        let keep_the_higher = "DO UPDATE SET spent = MAX(spent, excluded.spent)";
        if self.copy("accounts", keep_the_higher).await? {
            return Ok(());
        }
        let mut connection = self.new.connect().await?;
        connection.begin(Lock::Ledger);
        for (account, spent) in &self.known_balances {
            let assume = "INSERT INTO assumed_spend
                          SELECT $1, MAX(0, $2 - COALESCE((SELECT spent FROM accounts WHERE account = $1), 0))";
            connection.queue(assume, [account.as_str().into(), spent.0.into()]);
            let sql = format!("INSERT INTO accounts VALUES ($1, $2, $3) ON CONFLICT {keep_the_higher}");
            connection.queue(&sql, [account.as_str().into(), now().into(), spent.0.into()]);
        }
        connection.commit().await
    }

    /// Copies the clients, keys and grants. Returns true if all could be read; a lost key no longer works.
    async fn copy_keys(&self) -> Result<bool> {
        let stay_revoked = "DO UPDATE SET revoked = COALESCE(revoked, excluded.revoked)";
        let has_all = self.copy("clients", "DO NOTHING").await? & self.copy("client_keys", stay_revoked).await?;
        self.copy("grants", "DO NOTHING").await?;
        KeyChanges::begin(self.new.connect().await?).await?.commit().await?;
        Ok(has_all)
    }

    /// Copies a table. Returns true if every row could be read. The old store may have an older schema, so columns are
    /// matched by name.
    async fn copy(&self, table: &'static str, on_conflict: &str) -> Result<bool> {
        let mut scan = self.old.scan(table);
        let mut connection = self.new.connect().await?;
        let columns = format!("SELECT name FROM pragma_table_info('{table}')");
        let known: Vec<String> = connection.query(&columns, &[], |row| row.get(0)).await?;
        if !scan.columns.iter().all(|column| known.contains(column)) {
            return Ok(false);
        }
        let parameters: Vec<String> = (1..=scan.columns.len()).map(|number| format!("${number}")).collect();
        let sql = format!(
            "INSERT OR IGNORE INTO {table} ({}) VALUES ({}) ON CONFLICT {on_conflict}",
            scan.columns.join(", "),
            parameters.join(", ")
        );
        while let Some(rows) = scan.next_batch(&self.old) {
            connection.begin(Lock::Ledger);
            rows.into_iter().for_each(|row| connection.queue(&sql, row));
            connection.commit().await?;
        }
        Ok(scan.is_complete)
    }

    fn describe_losses(
        &self,
        records: &SalvagedRecords,
        has_all_sums: bool,
        has_all_objects: bool,
        has_all_keys: bool,
    ) -> Vec<String> {
        let saved = grouped(records.saved);
        if self.old.damage() == Damage::Deleted {
            let note = format!(
                "If a pleat is still running on it, that will restore it in a moment. Otherwise only {saved} of its \
                 round-trips remain, and the keys of `pleat keys` are lost. Spending limits still count the lost \
                 spend, so they can show more than the reports do."
            );
            return vec![note];
        }
        let of_records = match records.lost {
            Some(0) => None,
            Some(lost) if has_all_sums => {
                Some(format!("{} could not be recovered, but the totals are complete.", counted(lost, "record")))
            }
            Some(lost) => Some(format!("{} could not be recovered.", counted(lost, "record"))),
            None if records.saved == 0 => Some("None of its records could be recovered.".to_owned()),
            None => Some(format!("pleat recovered {}, and any others are lost.", counted(records.saved, "record"))),
        };
        let of_sums = "The totals were rebuilt, so they leave out any lost round-trips and the costs of tools.";
        let of_objects = "Clients may have lost access to what they had stored at a provider.";
        let of_keys = "Keys of `pleat keys` may be lost; `pleat keys list` shows those that are left.";
        let others = [(has_all_sums, of_sums), (has_all_objects, of_objects), (has_all_keys, of_keys)];
        let others = others.map(|(is_whole, note)| (!is_whole).then_some(note));
        of_records.into_iter().chain(others.into_iter().flatten().map(str::to_owned)).collect()
    }

    async fn conclude(&self, records: &SalvagedRecords, losses: &[String]) -> Result<()> {
        let (at, is_deletion) = (self.old.found_at(), self.old.damage() == Damage::Deleted);
        let kept = match self.old.damage() {
            Damage::Corrupt => format!(" The damaged file is kept as {}.", self.old.place_to_keep().display()),
            Damage::Deleted | Damage::Copied => String::new(),
        };
        let mut connection = self.new.connect().await?;
        if losses.is_empty() {
            tracing::warn!("the new store has every record of the old one ({} in all).{kept}", grouped(records.saved));
        } else {
            let found = if is_deletion { "deleted" } else { "damaged" };
            let note = format!("At {} the store was found {found}. {}{kept}", self.zone.rfc_3339(at), losses.join(" "));
            tracing::error!("{note}");
            let row = [at.into(), i64::from(is_deletion).into(), note.into()];
            connection.execute("INSERT INTO losses VALUES ($1, $2, $3) ON CONFLICT DO NOTHING", &row).await?;
        }
        connection.sync()
    }
}

fn keep_the_fuller_cell() -> String {
    let columns = Cell::columns();
    let old: Vec<String> = columns.split(", ").map(|column| format!("excluded.{column}")).collect();
    format!(
        "DO UPDATE SET ({columns}) = ({}) WHERE (excluded.round_trips, excluded.calls, excluded.denied) > (round_trips, calls, denied)",
        old.join(", ")
    )
}

/// Parses a row of `trips`, and returns whether the sums already count it. Schemas before 4 lack that column.
fn read_record(row: &[Value]) -> Option<(RoundTrip, bool)> {
    let Some(Value::Text(body)) = row.get(3) else { return None };
    let trip: RoundTrip = serde_json::from_str(body).ok()?;
    (!trip.id.is_empty()).then(|| (trip, row.get(4) == Some(&Value::Integer(1))))
}

/// Finds the complete records in these raw bytes of a store's file.
fn find_records(bytes: &[u8]) -> impl Iterator<Item = RoundTrip> {
    let parse = |start| serde_json::Deserializer::from_slice(&bytes[start..]).into_iter::<RoundTrip>().next()?.ok();
    memchr::memmem::find_iter(bytes, RECORD_START).filter_map(parse).filter(|trip| !trip.id.is_empty() && trip.at > 0)
}
