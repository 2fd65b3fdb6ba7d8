//! The part of the ledger that a report or a page is about.

use std::collections::BTreeMap;
use std::ops::Range;

use super::cells::Granularity;
use super::{Dimension, RoundTrip};
use crate::calendar::ALL_TIME;
use crate::store::{Connection, Value};
use pleat_wire::time::{DAY, Millis};

#[derive(Clone)]
pub struct Selection {
    pub during: Range<Millis>,
    /// A round-trip must have one of the listed values in each of these dimensions.
    pub filters: BTreeMap<Dimension, Vec<String>>,
}

/// The text of a `WHERE` clause, with its parameters.
pub(super) struct Condition {
    pub sql: String,
    pub values: Vec<Value>,
}

impl Selection {
    /// How an empty value is shown and typed.
    const NO_NAME: &str = "(none)";

    pub fn shown(name: &str) -> &str {
        if name.is_empty() { Self::NO_NAME } else { name }
    }

    pub fn of(during: Range<Millis>) -> Self {
        Self { during, filters: BTreeMap::new() }
    }

    pub fn of_conversation(id: &str) -> Self {
        Self::of(ALL_TIME).with(Dimension::Conversation, [id])
    }

    /// Adds a filter. An empty list of names adds none.
    #[must_use]
    pub fn with<'a>(mut self, dimension: Dimension, names: impl IntoIterator<Item = &'a str>) -> Self {
        let stored = |name: &str| if name == Self::NO_NAME { String::new() } else { name.to_owned() };
        let names: Vec<String> = names.into_iter().map(stored).collect();
        if !names.is_empty() {
            self.filters.insert(dimension, names);
        }
        self
    }

    /// Restricts the selection to `client`, if given, whatever its other filters ask for.
    #[must_use]
    pub fn only_of(mut self, client: Option<&str>) -> Self {
        self.filters.extend(client.map(|name| (Dimension::Client, vec![name.to_owned()])));
        self
    }

    pub fn takes(&self, trip: &RoundTrip) -> bool {
        let has_name =
            |(dimension, names): (&Dimension, &Vec<String>)| names.iter().any(|it| it == dimension.name_in(trip));
        self.during.contains(&trip.at) && self.filters.iter().all(has_name)
    }

    /// The dimensions, other than time, that the selection filters by or that are in `by`.
    pub(super) fn names_needed(&self, by: &[Dimension]) -> Vec<Dimension> {
        let unfiltered = by.iter().filter(|it| it.unit().is_none() && !self.filters.contains_key(it));
        self.filters.keys().chain(unfiltered).copied().collect()
    }

    /// Checks that the sums can be grouped in this way. Tools are summed only by time.
    pub fn check(&self, by: &[Dimension]) -> anyhow::Result<()> {
        let needed = self.names_needed(by);
        match needed.iter().find(|it| **it != Dimension::Tool).filter(|_| needed.contains(&Dimension::Tool)) {
            Some(other) => anyhow::bail!(
                "`tool` cannot be combined with `{}`, because the costs of tools are broken down only by time",
                other.name()
            ),
            None => Ok(()),
        }
    }

    /// Builds the condition on the table `sums`. With `by_time`, it selects only rows that cover a quarter hour.
    pub(super) fn condition(&self, connection: &Connection<'_>, by: &[Dimension], by_time: bool) -> Condition {
        let needed = self.names_needed(by);
        let Range { start, end } = self.during;
        let mut values = vec![start.into(), end.into()];
        let within =
            |grains: &str, from: u8, to: u8| format!("grain IN ({grains}) AND period >= ${from} AND period < ${to}");
        let mut sql = if needed.is_empty() {
            within("'plain'", 1, 2)
        } else if needed.contains(&Dimension::Tool) {
            within("'tool'", 1, 2)
        } else if needed.iter().any(|dimension| dimension.is_fine()) {
            within("'fine', 'thinned'", 1, 2)
        } else if by_time {
            within("'coarse'", 1, 2)
        } else {
            let first_midnight = (start + (-start).rem_euclid(DAY)).min(end);
            let last_midnight = (end - end.rem_euclid(DAY)).max(first_midnight);
            values.extend([first_midnight.into(), last_midnight.into()]);
            format!("({} OR {} OR {})", within("'coarse'", 1, 3), within("'daily'", 3, 4), within("'coarse'", 4, 2))
        };
        let known = needed.iter().find(|dimension| !dimension.was_missing_at_first()).or(needed.first());
        if let Some(&known) = known {
            sql = format!("({sql} OR {})", within(&format!("'{}'", Granularity::Only(known).name()), 1, 2));
        }
        for (dimension, names) in &self.filters {
            values.push(Value::list(names.clone()));
            sql += &format!(" AND {} IN (SELECT value FROM {})", dimension.name(), connection.list(values.len()));
        }
        Condition { sql, values }
    }
}
