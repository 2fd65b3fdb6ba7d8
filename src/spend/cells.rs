//! Maintains the table `sums` as records arrive, so that no report has to read the records themselves. A row of that
//! table is called a cell.
//!
//! Each round-trip is counted once at each of several granularities, which differ in the dimensions that they keep. A
//! query reads the one with the fewest rows that can answer it.

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::{DenialCount, Dimension, Figure, RoundTrip, ToolUse, Totals};
use crate::calendar::QUARTER_HOUR;
use crate::store::{Connection, Result, Row, Value};
use pleat_wire::time::{DAY, Millis};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Granularity {
    /// Only the time.
    Plain,
    /// Every dimension except conversation, session and tool.
    Coarse,
    /// Like `Coarse`, but by UTC day. All other granularities are by quarter hour.
    Daily,
    /// Every dimension except tool.
    Fine,
    /// What is left of `Fine` cells after retention has merged them.
    Thinned,
    /// Only the tool, since each request has dozens.
    Tool,
    /// A single dimension. An early release kept only such sums of the round-trips that it deleted.
    Only(Dimension),
}

impl Granularity {
    /// The value in the column `grain`.
    pub fn name(self) -> Cow<'static, str> {
        Cow::Borrowed(match self {
            Self::Plain => "plain",
            Self::Coarse => "coarse",
            Self::Daily => "daily",
            Self::Fine => "fine",
            Self::Thinned => "thinned",
            Self::Tool => "tool",
            Self::Only(dimension) => return format!("only_{}", dimension.name()).into(),
        })
    }
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Cell {
    pub period: Millis,
    pub granularity: Granularity,
    /// The names are in the order of [`Dimension::NAMED`].
    pub names: [String; Dimension::NAMED.len()],
}

/// The amounts that a transaction adds to each cell, with the time of the cell's latest round-trip.
#[derive(Default)]
pub(super) struct SumChanges(BTreeMap<Cell, (Millis, Totals)>);

impl Cell {
    /// The value of the dimensions that a cell of [`Granularity::Only`] did not keep.
    pub const UNKNOWN: &str = "(unknown)";

    /// All of a row's columns, for [`Cell::read`].
    pub fn columns() -> String {
        let names = Dimension::NAMED.map(Dimension::name).join(", ");
        format!("period, latest, {names}, {}", Figure::list(str::to_owned))
    }

    pub fn read(granularity: Granularity, row: &Row) -> Result<(Self, Millis, Totals)> {
        let mut names: [String; Dimension::NAMED.len()] = Default::default();
        for (column, name) in (2..).zip(&mut names) {
            *name = row.get(column)?;
        }
        let totals = Totals::read(row, 2 + names.len())?;
        Ok((Self { period: row.get(0)?, granularity, names }, row.get(1)?, totals))
    }

    pub fn of_tool(at: Millis, tool: &str) -> Self {
        Self::of(Granularity::Tool, at, |dimension| if dimension == Dimension::Tool { tool } else { "" })
    }

    pub fn with_one_name(at: Millis, known: Dimension, name: &str) -> Self {
        Self::of(Granularity::Only(known), at, |dimension| match dimension {
            _ if dimension == known => name,
            _ if dimension.was_missing_at_first() => "",
            _ => Self::UNKNOWN,
        })
    }

    pub fn of<'a>(granularity: Granularity, at: Millis, name: impl Fn(Dimension) -> &'a str) -> Self {
        let length = if granularity == Granularity::Daily { DAY } else { QUARTER_HOUR };
        Self { period: at - at.rem_euclid(length), granularity, names: Dimension::NAMED.map(|it| name(it).to_owned()) }
    }

    /// The cell's primary key. The period comes first, so that writes at the same time are adjacent in the index.
    fn key(&self) -> String {
        let mut hasher = blake3::Hasher::new();
        hasher.update(self.granularity.name().as_bytes()).update(&[0]);
        for (dimension, name) in Dimension::NAMED.into_iter().zip(&self.names) {
            // An empty value in a dimension that was added later is skipped, so that old cells keep their keys.
            match (dimension.is_added(), name.is_empty()) {
                (true, true) => continue,
                (true, false) => hasher.update(dimension.name().as_bytes()).update(&[0]),
                (false, _) => &mut hasher,
            }
            .update(Value::storable(name).as_bytes())
            .update(&[0]);
        }
        format!("{:08x}{:.24}", self.period / QUARTER_HOUR, hasher.finalize().to_hex())
    }
}

impl SumChanges {
    pub fn add(&mut self, trip: &RoundTrip) {
        self.add_whole(trip.at, |dimension| dimension.name_in(trip), Totals::of(trip));
    }

    pub fn add_tools(&mut self, trip: &RoundTrip, tools: &[ToolUse]) {
        for tool in tools {
            self.add_to(Cell::of_tool(trip.at, &tool.0), trip.at, Totals::of_tool(trip, tool));
        }
    }

    /// Counts denied requests. They have only a client, a team and a reason.
    pub fn add_denials(&mut self, denials: &DenialCount, count: i64) {
        let mut share = Totals::default();
        share[Figure::Denied] = count;
        let name = |dimension| match dimension {
            Dimension::Client => denials.client.as_str(),
            Dimension::Team => denials.team.as_str(),
            Dimension::Denial => denials.reason.as_str(),
            _ => "",
        };
        self.add_whole(denials.latest, name, share);
    }

    /// Subtracts a record from the sums. The costs per tool stay, because the record does not hold them.
    pub fn take_back(&mut self, trip: &RoundTrip) {
        self.add_whole(trip.at, |dimension| dimension.name_in(trip), -Totals::of(trip));
    }

    pub fn add_to(&mut self, cell: Cell, at: Millis, share: Totals) {
        let (latest, totals) = self.0.entry(cell).or_default();
        *latest = at.max(*latest);
        *totals += share;
    }

    pub fn write(self, connection: &mut Connection<'_>) {
        let columns = format!("cell, grain, {}", Cell::columns());
        let parameters: Vec<String> = (1..=columns.split(',').count()).map(|number| format!("${number}")).collect();
        let sql = format!(
            "INSERT INTO sums ({columns}) VALUES ({}) ON CONFLICT (cell) DO UPDATE SET {},
             latest = CASE WHEN excluded.latest > sums.latest THEN excluded.latest ELSE sums.latest END",
            parameters.join(", "),
            Figure::list(|name| format!("{name} = sums.{name} + excluded.{name}"))
        );
        for (cell, (latest, share)) in self.0 {
            let mut row =
                vec![cell.key().into(), (&*cell.granularity.name()).into(), cell.period.into(), latest.into()];
            row.extend(cell.names.map(Value::from));
            row.extend(share.iter().map(|(_, sum)| Value::from(sum)));
            connection.queue(&sql, row);
        }
    }

    fn add_whole<'a>(&mut self, at: Millis, name: impl Fn(Dimension) -> &'a str, share: Totals) {
        let coarse_name = |dimension: Dimension| if dimension.is_fine() { "" } else { name(dimension) };
        self.add_to(Cell::of(Granularity::Plain, at, |_| ""), at, share);
        self.add_to(Cell::of(Granularity::Coarse, at, coarse_name), at, share);
        self.add_to(Cell::of(Granularity::Daily, at, coarse_name), at, share);
        self.add_to(Cell::of(Granularity::Fine, at, &name), at, share);
    }
}
