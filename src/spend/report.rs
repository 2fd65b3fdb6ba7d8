//! Queries the ledger's sums, for `pleat report` and the pages.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::{Dimension, Figure, Selection, Totals, retention};
use crate::calendar::{Unit, Zone};
use crate::store::{Connection, Result, Row};
use pleat_wire::time::Millis;

pub struct Report {
    /// Sorted by time if the query groups by it, and otherwise with the costliest first.
    pub groups: Vec<Group>,
    /// The total also includes denied requests that belong to no group.
    total: Totals,
    /// Notes on where the figures are not exact, and why.
    pub notes: Vec<String>,
}

pub struct Group {
    /// The group's value in each dimension of the query.
    pub names: Vec<String>,
    /// The start of the group's period, or 0 if the query does not group by time.
    pub start: Millis,
    pub totals: Totals,
}

/// One row of the query's result: the sums for one period and one combination of values.
struct SummedRow {
    /// The start of the period, or 0 if the query does not group by time.
    period: Millis,
    names: Vec<String>,
    totals: Totals,
}

pub struct ReportQuery<'a> {
    pub selection: &'a Selection,
    pub zone: &'a Zone,
    pub by: &'a [Dimension],
    /// If this is set, groups are also split by this unit of time, without a value for it in `names`.
    pub step: Option<Unit>,
}

impl Report {
    pub fn total(&self) -> Totals {
        self.total
    }

    /// In a report by cache miss or denial, removes the groups of the requests that were neither.
    pub fn keep_only_events(&mut self, by: &[Dimension]) {
        for (position, _) in by.iter().enumerate().filter(|(_, it)| matches!(it, Dimension::Miss | Dimension::Denial)) {
            self.groups.retain(|group| !group.names[position].is_empty());
        }
    }

    /// Regroups by only the dimension at this position of the query.
    pub fn by_one(&self, position: usize, dimension: Dimension) -> Vec<Group> {
        let parts = self.groups.iter().map(|group| ((0, vec![group.names[position].clone()]), group.totals));
        in_order(parts, &[dimension])
    }
}

impl<'a> ReportQuery<'a> {
    pub fn new(selection: &'a Selection, zone: &'a Zone, by: &'a [Dimension]) -> Self {
        Self { selection, zone, by, step: None }
    }

    pub async fn ask(&self, connection: &mut Connection<'_>) -> Result<Report> {
        let named: Vec<Dimension> = self.by.iter().copied().filter(|it| it.unit().is_none()).collect();
        let units: Vec<Unit> = self.by.iter().filter_map(|it| it.unit()).chain(self.step).collect();
        let parts = self.parts(connection, &named, !units.is_empty()).await?;
        let total = parts.iter().map(|part| part.totals).sum();
        let mut times = BTreeMap::new();
        let keyed = parts.into_iter().map(|SummedRow { period, names, totals }| {
            let (start, labels) = times.entry(period).or_insert_with(|| self.time_of(period, &units));
            let mut labels = labels.iter().cloned();
            let mut names = names.into_iter();
            let all = self.by.iter().filter_map(|it| if it.unit().is_some() { labels.next() } else { names.next() });
            ((*start, all.collect()), totals)
        });
        let groups = in_order(keyed, self.by);
        let mut notes = Vec::new();
        if self.selection.names_needed(self.by).iter().any(|dimension| dimension.is_fine()) {
            notes.extend(retention::note(connection, self.selection).await?);
        }
        notes.extend(loss_notes(connection, self.selection).await?);
        Ok(Report { groups, total, notes })
    }

    async fn parts(
        &self,
        connection: &mut Connection<'_>,
        named: &[Dimension],
        by_time: bool,
    ) -> Result<Vec<SummedRow>> {
        let condition = self.selection.condition(connection, named, by_time);
        let keys: Vec<&str> = named.iter().map(|it| it.name()).chain(by_time.then_some("period")).collect();
        let sums = Figure::list(|name| format!("CAST(SUM({name}) AS BIGINT)"));
        let columns: String = keys.iter().map(|key| format!("{key}, ")).collect();
        let grouping = if keys.is_empty() { String::new() } else { format!("GROUP BY {}", keys.join(", ")) };
        let sql = format!("SELECT {columns}{sums} FROM sums WHERE {} {grouping}", condition.sql);
        let read = |row: &Row| {
            let period = if by_time { row.get(named.len())? } else { 0 };
            let names = (0..named.len()).map(|column| row.get(column)).collect::<Result<_>>()?;
            Ok(SummedRow { period, names, totals: Totals::read(row, keys.len())? })
        };
        connection.query(&sql, &condition.values, read).await
    }

    /// Returns the start of the period that lies within all of the `units`, and its label in each.
    fn time_of(&self, at: Millis, units: &[Unit]) -> (Millis, Vec<String>) {
        let start = units.iter().map(|&unit| self.zone.stretch(unit, at).start).max().unwrap_or(0);
        (start, units.iter().map(|&unit| self.zone.label(unit, at)).collect())
    }
}

/// Returns notes on data that the store has lost, if that may have been part of this selection.
pub async fn loss_notes(connection: &mut Connection<'_>, selection: &Selection) -> Result<Vec<String>> {
    let sql = "SELECT note FROM losses WHERE at > $1 ORDER BY at";
    connection.query(sql, &[selection.during.start.into()], |row| row.get(0)).await
}

fn in_order(parts: impl Iterator<Item = ((Millis, Vec<String>), Totals)>, by: &[Dimension]) -> Vec<Group> {
    let mut sums: BTreeMap<(Millis, Vec<String>), Totals> = BTreeMap::new();
    parts.for_each(|(key, totals)| *sums.entry(key).or_default() += totals);
    // Hide groups that a correction has emptied. A denied request has no model or the like, so it forms no group in
    // those dimensions.
    let is_listed = |Group { names, totals, .. }: &Group| {
        let names_denials = by.contains(&Dimension::Denial) || !names.iter().any(String::is_empty);
        totals[Figure::RoundTrips] != 0 || totals[Figure::Calls] != 0 || (totals[Figure::Denied] != 0 && names_denials)
    };
    let mut groups: Vec<Group> =
        sums.into_iter().map(|((start, names), totals)| Group { names, start, totals }).filter(is_listed).collect();
    let cost = if by.contains(&Dimension::Miss) { Figure::MissCost } else { Figure::Cost };
    groups.sort_by_key(|group| {
        (group.start, Reverse((group.totals[cost], group.totals.prompt(), group.totals[Figure::Denied])))
    });
    groups
}

/// When the first round-trip was made, or `None` while the ledger is empty.
pub async fn ledger_start(connection: &mut Connection<'_>) -> Result<Option<Millis>> {
    let sql = "SELECT period FROM sums WHERE grain = 'plain' AND round_trips > 0 ORDER BY period LIMIT 1";
    Ok(connection.query(sql, &[], |row| row.get(0)).await?.pop())
}
