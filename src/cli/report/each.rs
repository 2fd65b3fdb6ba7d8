//! `pleat report --each`: lists round-trips one by one.

use std::io::Write;

use pleat_wire::numbers::grouped;

use super::explain_empty_result;
use crate::calendar::Zone;
use crate::spend::report;
use crate::spend::report::ReportQuery;
use crate::spend::trips::TripCursor;
use crate::spend::{Figure, Selection, export};
use crate::store::Connection;

/// The export's position, so that it can resume after a fault of the store.
pub struct Export<'a> {
    selection: &'a Selection,
    zone: &'a Zone,
    as_json: bool,
    cursor: TripCursor<'a>,
    needs_header: bool,
    listed: u64,
}

impl<'a> Export<'a> {
    pub fn new(selection: &'a Selection, zone: &'a Zone, as_json: bool) -> Self {
        Self { selection, zone, as_json, cursor: TripCursor::new(selection), needs_header: !as_json, listed: 0 }
    }

    pub async fn print(&mut self, connection: &mut Connection<'_>) -> anyhow::Result<()> {
        let report = ReportQuery::new(self.selection, self.zone, &[]).ask(connection).await?;
        if std::mem::take(&mut self.needs_header) {
            std::io::stdout().write_all(export::trips_header()?.as_bytes())?;
        }
        while let Some(trips) = self.cursor.next(connection).await? {
            self.listed += trips.len() as u64;
            let write = if self.as_json { export::trips_json_lines } else { export::trips_csv };
            std::io::stdout().write_all(write(&trips, self.zone)?.as_bytes())?;
        }
        let losses = report::loss_notes(connection, self.selection).await?;
        let unlisted = report.total().count(Figure::RoundTrips).saturating_sub(self.listed);
        let why = if losses.is_empty() { "past --retention-days" } else { "lost or past --retention-days" };
        let note = match unlisted {
            0 => explain_empty_result(self.selection).filter(|_| self.listed == 0),
            1 => Some(format!("1 more round-trip is counted in the totals but not listed, because it is {why}")),
            _ => Some(format!(
                "{} more round-trips are counted in the totals but not listed, because they are {why}",
                grouped(unlisted)
            )),
        };
        losses.into_iter().chain(note).for_each(|note| eprintln!("note: {note}"));
        Ok(())
    }
}
