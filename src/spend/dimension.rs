//! The dimensions by which the ledger can be grouped and filtered.

use super::RoundTrip;
use crate::calendar::Unit;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Dimension {
    Model,
    Client,
    Harness,
    Project,
    Strategy,
    Tag,
    Upstream,
    /// Why the cache missed
    Miss,
    Conversation,
    Session,
    /// The cost of sending each tool's definition, and how often it was called
    Tool,
    /// What a request was for: main, subagent, workflow, compaction or auxiliary
    Kind,
    /// api for what is billed by the token, and plan for what a subscription covers
    Billing,
    /// Why pleat denied a request
    Denial,
    /// The team that the client was in at the time
    Team,
    Hour,
    Day,
    Week,
    Month,
}

impl Dimension {
    /// Every dimension except the time units. Each is a column of the table `sums`, and its discriminant is its index
    /// here. Add a new one at the end.
    pub const NAMED: [Self; 15] = [
        Self::Model,
        Self::Client,
        Self::Harness,
        Self::Project,
        Self::Strategy,
        Self::Tag,
        Self::Upstream,
        Self::Miss,
        Self::Conversation,
        Self::Session,
        Self::Tool,
        Self::Kind,
        Self::Billing,
        Self::Denial,
        Self::Team,
    ];

    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn unit(self) -> Option<Unit> {
        match self {
            Self::Hour => Some(Unit::Hour),
            Self::Day => Some(Unit::Day),
            Self::Week => Some(Unit::Week),
            Self::Month => Some(Unit::Month),
            _ => None,
        }
    }

    /// Whether the dimension was added after the table `sums` was created, so that older round-trips have no value for
    /// it.
    pub(super) fn is_added(self) -> bool {
        matches!(self, Self::Kind | Self::Billing | Self::Denial | Self::Team)
    }

    /// Whether the dimension was added after the first release.
    pub(super) fn was_missing_at_first(self) -> bool {
        self == Self::Project || self.is_added()
    }

    /// Whether the number of distinct values grows with the traffic.
    pub(super) fn is_fine(self) -> bool {
        matches!(self, Self::Conversation | Self::Session)
    }

    /// The round-trip's value in this dimension, which is empty if it has none.
    pub fn name_in(self, trip: &RoundTrip) -> &str {
        match self {
            Self::Model => &trip.model,
            Self::Client => &trip.client,
            Self::Team => trip.team.as_deref().unwrap_or_default(),
            Self::Harness => &trip.harness,
            Self::Project => trip.project.as_deref().unwrap_or_default(),
            Self::Strategy => &trip.strategy,
            Self::Tag => trip.tag.as_deref().unwrap_or_default(),
            Self::Upstream => &trip.upstream,
            Self::Kind => trip.kind.map_or("", Into::into),
            Self::Billing => trip.billing.map_or("", Into::into),
            Self::Miss => trip.miss.map_or("", |miss| miss.reason.into()),
            Self::Conversation => &trip.conversation,
            Self::Session => trip.session.as_deref().unwrap_or_default(),
            Self::Tool | Self::Denial | Self::Hour | Self::Day | Self::Week | Self::Month => "",
        }
    }
}
