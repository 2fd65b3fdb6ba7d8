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
    /// A round-trip must have one of the names for each dimension.
    pub filters: BTreeMap<Dimension, Vec<String>>,
}

/// The text of a `WHERE` clause, with its parameters.
pub(super) struct Condition {
    pub sql: String,
    pub values: Vec<Value>,
}

impl Selection {
    /// How the empty name is shown and typed.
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

    /// Confines it to one client, if there is one, whatever its filters ask for.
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

    /// Every dimension but time that it filters by, or that is among `by`.
    pub(super) fn names_needed(&self, by: &[Dimension]) -> Vec<Dimension> {
        let unfiltered = by.iter().filter(|it| it.unit().is_none() && !self.filters.contains_key(it));
        self.filters.keys().chain(unfiltered).copied().collect()
    }

    /// Whether sums by `by` can be had. Tools are summed by time alone.
    pub fn check(&self, by: &[Dimension]) -> anyhow::Result<()> {
        let needed = self.names_needed(by);
        match needed.iter().find(|it| **it != Dimension::Tool).filter(|_| needed.contains(&Dimension::Tool)) {
            Some(other) => anyhow::bail!(
                "the costs of tools can be broken down only by time; leave out either tool or {}",
                other.name()
            ),
            None => Ok(()),
        }
    }

    /// The condition on the table `sums`. With `by_time`, it takes only rows that cover a quarter of an hour.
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
