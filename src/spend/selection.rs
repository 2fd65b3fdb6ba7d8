//! The part of the ledger that a report or a page is about.

use std::collections::BTreeMap;
use std::ops::Range;

use super::{Dimension, RoundTrip};
use crate::calendar::ALL_TIME;
use crate::runtime::Millis;
use crate::store::{Connection, Value};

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

    /// Without any names, it stays as it is.
    #[must_use]
    pub fn with<'a>(mut self, dimension: Dimension, names: impl IntoIterator<Item = &'a str>) -> Self {
        let stored = |name: &str| if name == Self::NO_NAME { String::new() } else { name.to_owned() };
        let names: Vec<String> = names.into_iter().map(stored).collect();
        if !names.is_empty() {
            self.filters.insert(dimension, names);
        }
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
            Some(other) => anyhow::bail!("tools are summed by time alone; leave out either tool or {}", other.name()),
            None => Ok(()),
        }
    }

    /// For the table `sums`.
    pub(super) fn condition(&self, connection: &Connection<'_>, by: &[Dimension]) -> Condition {
        let needed = self.names_needed(by);
        let grains = if needed.contains(&Dimension::Tool) {
            "'tool'"
        } else if needed.iter().any(|dimension| dimension.is_fine()) {
            "'fine', 'thinned'"
        } else {
            "'coarse'"
        };
        let mut sql = format!("grain IN ({grains}) AND period >= $1 AND period < $2");
        let mut values = vec![self.during.start.into(), self.during.end.into()];
        for (dimension, names) in &self.filters {
            values.push(Value::list(names.clone()));
            sql += &format!(" AND {} IN (SELECT value FROM {})", dimension.name(), connection.list(values.len()));
        }
        Condition { sql, values }
    }
}
