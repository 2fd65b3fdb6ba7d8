//! The figures that `pleat status` shows for a run or a session.

use pleat_strategies::Tokens;
use pleat_wire::time::Millis;
use serde::{Deserialize, Serialize};

use super::plan_use::{PlanUse, WindowKey, WindowUse};
use super::report::ReportQuery;
use super::trips::{self, TripCursor};
use super::{BudgetFigures, Dimension, Figure, RoundTrip, Selection, Tally};
use crate::calendar::{ALL_TIME, Zone};
use crate::runtime::now;
use crate::store::{Connection, Result};

/// A status is stored and printed as JSON, so new fields need defaults.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    pub url: String,
    /// `None` if the figures are for a whole run.
    pub session: Option<String>,
    pub round_trips: u64,
    pub failed: u64,
    /// The number of requests that a spending limit denied.
    pub denied: u64,
    pub cuts: u64,
    /// `None` where nothing has a price.
    pub cost_usd: Option<f64>,
    pub cost_is_estimated: bool,
    /// A subscription covers some of the cost, or all of it.
    pub cost_is_at_api_prices: bool,
    pub prompt_tokens: Option<Tokens>,
    pub window: Option<Tokens>,
    pub cache_share: f64,
    /// The cut in force.
    pub last_cut: Option<LastCut>,
    pub last_round_trip_at_ms: Option<Millis>,
    pub plan_windows: Vec<PlanWindowStatus>,
    /// On a team's server: the limit that has the least left.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit: Option<BudgetFigures>,
    /// Warnings for the user, such as that the tools alone do not fit the window.
    pub notes: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct LastCut {
    pub at_ms: Millis,
    pub before: Tokens,
    pub after: Tokens,
}

#[derive(Serialize, Deserialize)]
pub struct PlanWindowStatus {
    pub name: String,
    /// The share that the whole account has used, and an estimate of this session's share.
    pub used: f64,
    pub used_by_session: Option<f64>,
    pub resets_at_ms: Millis,
}

/// A session's status according to the ledger, which survives a restart of the harness or of pleat.
#[derive(Default, Serialize, Deserialize)]
pub struct SessionReport {
    pub status: Status,
    /// Whether this pleat relayed the session's latest round-trip.
    pub is_relayed_here: bool,
}

impl Status {
    pub fn of(tally: &Tally) -> Self {
        let (totals, prompt) = (&tally.totals, tally.latest_prompt);
        let last_cut = prompt.and_then(|prompt| prompt.cut);
        let of_window = |window: &pleat_wire::PlanWindow| PlanWindowStatus {
            name: window.name.clone(),
            used: window.used,
            used_by_session: None,
            resets_at_ms: window.resets_at,
        };
        Self {
            round_trips: totals.count(Figure::RoundTrips),
            failed: tally.failed,
            denied: tally.denied,
            cuts: totals.count(Figure::Cuts),
            cost_usd: (!totals.is_unpriced()).then(|| totals.money(Figure::Cost).usd()),
            cost_is_estimated: totals[Figure::Estimated] > 0,
            cost_is_at_api_prices: totals.has_plan_cost(),
            prompt_tokens: prompt.map(|prompt| prompt.tokens),
            window: prompt.and_then(|prompt| prompt.window),
            cache_share: totals.cache_share(),
            last_cut: last_cut.map(|(at_ms, cut)| LastCut { at_ms, before: cut.before, after: cut.after }),
            last_round_trip_at_ms: Some(tally.latest_at).filter(|&at| at > 0),
            plan_windows: tally.plan_windows.iter().map(of_window).collect(),
            ..Self::default()
        }
    }
}

impl SessionReport {
    /// Reads a session's status. Without a `session`, it reads the one that a server relayed last. `run` is the id of
    /// the asking run. Given a `client`, only that client's round-trips count.
    pub async fn read(
        connection: &mut Connection<'_>,
        plans: &PlanUse,
        session: Option<String>,
        run: Option<&str>,
        client: Option<&str>,
    ) -> Result<Self> {
        let session = match session {
            Some(session) => Some(session),
            None => trips::latest_served_session(connection).await?,
        };
        let Some(session) = session else { return Ok(Self::default()) };
        let selection = Selection::of(ALL_TIME).with(Dimension::Session, [&*session]).only_of(client);
        let sums = ReportQuery::new(&selection, &Zone::default(), &[Dimension::Conversation]).ask(connection).await?;
        let mut trips: Vec<RoundTrip> = Vec::new();
        for conversation in &sums.groups {
            let selection = selection.clone().with(Dimension::Conversation, [&*conversation.names[0]]);
            let mut cursor = TripCursor::new(&selection);
            while let Some(batch) = cursor.next(connection).await? {
                trips.extend(batch);
            }
        }
        trips.sort_by(|one, other| (one.at, &one.id).cmp(&(other.at, &other.id)));
        let mut tally = Tally::default();
        trips.iter().for_each(|trip| tally.add_trip(trip));
        // The sums also include the round-trips that retention has deleted.
        tally.totals = sums.total();

        let mut status = Status::of(&tally);
        if let Some(latest) = trips.iter().rfind(|trip| trip.plan_reading.is_some()) {
            // Other sessions of the same account may have newer readings of its windows.
            let windows = plans.read(connection, now()).await?;
            let own: Vec<WindowKey> = WindowKey::of(latest).map(|(key, _)| key).collect();
            let binds = |(key, window): &(WindowKey, WindowUse)| {
                own.iter()
                    .any(|own| own == key || (own.is_of_same_account(key) && window.sessions.contains_key(&session)))
            };
            let current = |(key, window): (WindowKey, WindowUse)| {
                let used_by_session = window.sessions.get(&session).and_then(|&cost| window.share_of(cost));
                PlanWindowStatus { name: key.name, used: window.used, used_by_session, resets_at_ms: window.resets_at }
            };
            status.plan_windows = windows.into_iter().filter(binds).map(current).collect();
        }
        status.session = Some(session);
        Ok(Self { status, is_relayed_here: trips.last().is_some_and(|trip| trip.run.as_deref() == run) })
    }
}
