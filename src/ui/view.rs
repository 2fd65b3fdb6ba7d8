//! Parses the selection in a page's URL, and builds the links that change it.

use std::ops::Range;

use clap::ValueEnum;
use minijinja::{Value, context};

use crate::calendar::{ALL_TIME, TimePhrases, Zone};
use crate::config::Roster;
use crate::runtime::now;
use crate::spend::{Dimension, Selection};
use pleat_wire::time::Millis;

const TIME_PARAMETERS: [&str; 3] = ["range", "since", "until"];
/// The parameter that asks for one of a page's tables as CSV.
pub(super) const CSV_PARAMETER: &str = "csv";
const USUAL_RANGE: &str = "24h";
const OFFERED_RANGES: [&str; 8] = ["today", "this week", "this month", USUAL_RANGE, "7d", "30d", "1y", "all"];

pub(super) struct View<'a> {
    /// The URL's parameters, without the empty ones that a form also submits.
    parameters: Vec<(String, String)>,
    pub selection: Selection,
    pub zone: &'a Zone,
    /// The client, if this is a client's own page. The selection then excludes all other clients.
    pub own_client: Option<&'a str>,
}

/// An error in the URL's parameters, as opposed to a fault of the store.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct BadAddress(pub String);

/// A query with these parameters, without the empty ones.
pub(super) fn query_of<'p>(pairs: impl IntoIterator<Item = (&'p str, &'p str)>) -> String {
    let mut query = form_urlencoded::Serializer::new(String::new());
    format!("?{}", query.extend_pairs(pairs.into_iter().filter(|(_, value)| !value.is_empty())).finish())
}

impl<'a> View<'a> {
    pub fn read(query: &str, zone: &'a Zone, own_client: Option<&'a str>) -> Result<Self, BadAddress> {
        let parameters = form_urlencoded::parse(query.as_bytes()).into_owned().filter(|(_, value)| !value.is_empty());
        let mut view = Self { parameters: parameters.collect(), selection: Selection::of(ALL_TIME), zone, own_client };
        let phrases = TimePhrases { during: view.range(), since: view.get("since"), until: view.get("until") };
        let during = phrases.range(zone, now(), TIME_PARAMETERS).map_err(|error| BadAddress(error.to_string()))?;
        let narrow = |selection: Selection, dimension: Dimension| selection.with(dimension, view.all(dimension.name()));
        view.selection = Dimension::NAMED.into_iter().fold(Selection::of(during), narrow).only_of(own_client);
        Ok(view)
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.parameters.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    pub fn all(&self, name: &'static str) -> impl Iterator<Item = &str> {
        self.parameters.iter().filter(move |(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    /// The value of a parameter that must be a whole number of at least 1.
    pub fn number(&self, name: &str) -> Result<Option<usize>, BadAddress> {
        let read = |text: &str| match text.parse::<std::num::NonZeroU32>() {
            Ok(number) => Ok(number.get() as usize),
            Err(_) => Err(BadAddress(format!("invalid value '{text}' for {name}: use a whole number of at least 1"))),
        };
        self.get(name).map(read).transpose()
    }

    /// Whether the reader has chosen a time or a filter.
    pub fn is_narrowed(&self) -> bool {
        self.kept().next().is_some()
    }

    /// Whether the filters include this client and team. An empty string means no client or no team.
    pub fn shows(&self, client: &str, team: &str) -> bool {
        let takes = |(dimension, own): (Dimension, &str)| {
            self.selection.filters.get(&dimension).is_none_or(|names| names.iter().any(|name| name == own))
        };
        [(Dimension::Client, client), (Dimension::Team, team)].into_iter().all(takes)
    }

    /// Like [`Self::shows`], for a client and its current team.
    pub fn shows_client(&self, client: &str, roster: &Roster) -> bool {
        self.shows(client, roster.client(client).and_then(|client| client.team_name()).unwrap_or_default())
    }

    /// The query string for the same selection, with these parameters added or replaced.
    pub fn link(&self, changes: &[(&str, &str)]) -> String {
        let is_time = |name: &str| TIME_PARAMETERS.contains(&name);
        let is_replaced = |name: &str| changes.iter().any(|(key, _)| *key == name || (is_time(key) && is_time(name)));
        let pairs = self.kept().filter(|(name, _)| !is_replaced(name)).chain(changes.iter().copied());
        query_of(pairs)
    }

    pub fn link_to_csv(&self, table: &str) -> String {
        self.link(&[(CSV_PARAMETER, table)])
    }

    pub fn link_to_name(&self, dimension: Dimension, name: &str) -> String {
        self.link(&[(dimension.name(), Selection::shown(name))])
    }

    pub fn link_to_time(&self, during: &Range<Millis>) -> String {
        let [since, until] = [during.start, during.end].map(|at| self.zone.format(at, "%FT%R%:z"));
        self.link(&[("since", &since), ("until", &until)])
    }

    /// Formats a time, leaving out the year if it is the current one.
    pub fn time_text(&self, at: Millis, clock_pattern: &str) -> String {
        let is_this_year = self.zone.format(at, "%Y") == self.zone.format(now(), "%Y");
        self.zone.format(at, &format!("%b %-d{}{clock_pattern}", if is_this_year { "" } else { " %Y" }))
    }

    pub fn minute_text(&self, at: Millis) -> String {
        self.time_text(at, ", %R")
    }

    /// The template values for the controls that show and change the selection. `own` holds the page's own parameters
    /// to preserve, and `known` names all parameters that the page reads.
    pub fn controls(&self, own: &[(&str, &str)], known: &[&str]) -> Value {
        let is_read =
            |name: &&str| known.contains(name) || *name == "only" || self.kept().any(|(kept, _)| kept == *name);
        let ignored = self.parameters.iter().map(|(name, _)| name.as_str()).filter(|name| !is_read(name));
        let link = |change: (&str, &str)| self.link(&[own, &[change]].concat());
        let ranges = OFFERED_RANGES.map(|name| {
            let is_current = self.range() == Some(name) && self.get("since").or(self.get("until")).is_none();
            context! { name, link => link(("range", name)), is_current }
        });
        let chosen = self.selection.filters.keys().filter(|it| self.kept().any(|(name, _)| name == it.name()));
        let filters = chosen.map(|dimension| {
            let names: Vec<&str> = self.all(dimension.name()).collect();
            context! { dimension => dimension.name(), names, link => link((dimension.name(), "")) }
        });
        let Range { start, end } = self.selection.during;
        context! {
            ranges,
            filters => filters.collect::<Vec<_>>(),
            since => self.get("since"),
            until => self.get("until"),
            start => (start > ALL_TIME.start).then(|| self.minute_text(start)),
            end => (end < ALL_TIME.end).then(|| self.minute_text(end)),
            zone => self.zone.name(),
            kept => self.kept().collect::<Vec<_>>(),
            own,
            ignored => ignored.collect::<Vec<_>>(),
            link => self.link(&[]),
        }
    }

    fn range(&self) -> Option<&str> {
        let has_ends = self.get("since").or(self.get("until")).is_some();
        self.get("range").or((!has_ends).then_some(USUAL_RANGE))
    }

    /// The parameters that make up the selection.
    fn kept(&self) -> impl Iterator<Item = (&str, &str)> {
        let is_fixed = |dimension| dimension == Dimension::Client && self.own_client.is_some();
        let is_filter =
            move |name: &str| Dimension::from_str(name, false).is_ok_and(|it| it.unit().is_none() && !is_fixed(it));
        let pairs = self.parameters.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        pairs.filter(move |(name, _)| TIME_PARAMETERS.contains(name) || is_filter(name))
    }
}
