//! Tracks the usage windows of subscriptions, and estimates which sessions and projects have used them.
//!
//! A provider reports only how much the whole account has used, including outside pleat, and not how it weighs tokens.
//! So pleat takes the rise between round-trips that follow each other closely, derives a rate per dollar at API prices,
//! and attributes each session's and project's dollars at that rate.

use std::collections::BTreeMap;

use pleat_wire::PlanWindow;
use pleat_wire::prices::Money;
use pleat_wire::time::{DAY, HOUR, MINUTE, Millis};

use super::{RoundTrip, trips};
use crate::store::{Connection, Result};

/// Most windows last at most a week. For a longer one, use before that counts as use outside pleat.
const LOOK_BACK: Millis = 7 * DAY;
/// After a longer pause between round-trips, a rise may have come from anywhere.
const MAX_PAUSE: Millis = 5 * MINUTE;
/// Replies can disagree by this much on when a window resets.
const RESET_JITTER: Millis = 10 * MINUTE;
/// A round-trip is dated by its start but booked at its end, so this last part of the ledger is read again each time.
const UNSETTLED: Millis = 30 * MINUTE;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct WindowKey {
    pub client: String,
    pub plan: String,
    pub account: String,
    pub name: String,
}

/// The use of one window, from its start until now.
#[derive(Clone, Default)]
pub struct WindowUse {
    pub used: f64,
    pub resets_at: Millis,
    /// When the latest reading was made.
    pub read_at: Millis,
    /// The first reading, which includes none of pleat's round-trips.
    used_before: f64,
    /// When the latest round-trip ended, and what it cost. The next reading is the first to include it.
    latest: (Millis, Money),
    /// The sum of the rises between close round-trips, and the cost that caused them.
    rise: f64,
    cost_of_rise: Money,
    cost: Money,
    pub sessions: BTreeMap<String, Money>,
    pub projects: BTreeMap<String, Money>,
}

pub type Windows = BTreeMap<WindowKey, WindowUse>;

/// Computes the windows from the ledger, and caches the part that can no longer change.
#[derive(Default)]
pub struct PlanUse {
    /// A time, and the windows according to all round-trips before it.
    settled: tokio::sync::Mutex<(Millis, Windows)>,
}

impl WindowKey {
    pub fn is_of_same_account(&self, other: &Self) -> bool {
        (&self.client, &self.plan, &self.account) == (&other.client, &other.plan, &other.account)
    }

    /// Each window that a round-trip's reply has reported.
    pub fn of(trip: &RoundTrip) -> impl Iterator<Item = (Self, &PlanWindow)> {
        let windows = trip.plan_reading.iter().flat_map(|it| it.windows.iter().map(move |window| (it, window)));
        windows.map(|(reading, window)| {
            let (plan, account) = (reading.plan.clone(), reading.account.clone());
            (Self { client: trip.client.clone(), plan, account, name: window.name.clone() }, window)
        })
    }
}

impl WindowUse {
    /// The estimated share of the window that round-trips with this total cost have used. It is `None` until a rise has
    /// been seen.
    pub fn share_of(&self, cost: Money) -> Option<f64> {
        (self.rise > 0.0 && self.cost_of_rise > Money(0)).then(|| {
            let through_pleat =
                (self.rise * self.cost.usd() / self.cost_of_rise.usd()).min(self.used - self.used_before);
            through_pleat * cost.usd() / self.cost.usd()
        })
    }

    /// The estimated share that was used outside pleat.
    pub fn share_elsewhere(&self) -> Option<f64> {
        self.share_of(self.cost).map(|share| (self.used - share).max(0.0))
    }

    /// The names that have cost something, costliest first.
    pub fn ranked(costs: &BTreeMap<String, Money>) -> Vec<(&String, Money)> {
        let mut ranked: Vec<_> = costs.iter().map(|(name, cost)| (name, *cost)).filter(|it| it.1 > Money(0)).collect();
        ranked.sort_by_key(|(_, cost)| std::cmp::Reverse(*cost));
        ranked
    }

    fn add(&mut self, trip: &RoundTrip, window: &PlanWindow) {
        if window.resets_at > self.resets_at + RESET_JITTER {
            *self = Self::default();
        } else if window.resets_at < self.resets_at - RESET_JITTER {
            return;
        }
        let (ended_at, latest_cost) = self.latest;
        // Readings of concurrent calls can arrive out of order, so a small fall is ignored. A large fall means that the
        // provider reset the window.
        let used = if window.used * 2.0 < self.used { window.used } else { window.used.max(self.used) };
        if used < self.used {
            *self = Self::default();
        } else if trip.at - ended_at <= MAX_PAUSE {
            self.rise += used - self.used;
            self.cost_of_rise = self.cost_of_rise + latest_cost;
        }
        if self.resets_at == 0 {
            self.used_before = used;
        }
        let cost = trip.cost.filter(|_| trip.is_under_plan()).unwrap_or_default();
        (self.used, self.resets_at, self.read_at) = (used, window.resets_at, trip.at);
        self.latest = (ended_at.max(trip.at.saturating_add_unsigned(trip.latency_ms)), cost);
        self.cost = self.cost + cost;
        for (sums, name) in [(&mut self.sessions, &trip.session), (&mut self.projects, &trip.project)] {
            let sum = sums.entry(name.clone().unwrap_or_default()).or_default();
            *sum = *sum + cost;
        }
    }
}

impl PlanUse {
    /// The windows that have not reset yet.
    pub async fn read(&self, connection: &mut Connection<'_>, now: Millis) -> Result<Windows> {
        let sql = "SELECT period FROM sums WHERE grain = 'plain' AND period >= $1 AND plan_round_trips > 0
                   ORDER BY period LIMIT 1";
        let first: Option<Millis> = connection.query(sql, &[(now - LOOK_BACK).into()], |row| row.get(0)).await?.pop();
        let Some(first) = first else { return Ok(Windows::new()) };
        let mut settled = self.settled.lock().await;
        let (until, windows) = &mut *settled;
        *until = first.max(*until);
        while *until < now - UNSETTLED {
            let end = (*until + 6 * HOUR).min(now - UNSETTLED);
            add_all(windows, &trips::with_plan_reading(connection, *until..end).await?);
            *until = end;
        }
        windows.retain(|_, window| window.resets_at > now);
        let mut windows = windows.clone();
        add_all(&mut windows, &trips::with_plan_reading(connection, *until..Millis::MAX).await?);
        windows.retain(|_, window| window.resets_at > now);
        Ok(windows)
    }
}

fn add_all(windows: &mut Windows, trips: &[RoundTrip]) {
    for trip in trips {
        WindowKey::of(trip).for_each(|(key, window)| windows.entry(key).or_default().add(trip, window));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use pleat_wire::Billing;

    /// Each round-trip is its minute, its session, its dollars, the percent used, and the minute of the reset.
    fn window_after(trips: &[(i64, &str, f64, u8, i64)]) -> WindowUse {
        let mut window = WindowUse::default();
        for &(minute, session, usd, percent, reset) in trips {
            let trip = RoundTrip {
                at: DAY + minute * MINUTE,
                session: Some(session.to_owned()),
                cost: Some(Money::from_usd(usd)),
                billing: Some(Billing::Plan),
                ..RoundTrip::default()
            };
            let used = f64::from(percent) / 100.0;
            window.add(&trip, &PlanWindow { name: "5h".into(), used, resets_at: DAY + reset * MINUTE });
        }
        window
    }

    fn percents(window: &WindowUse) -> Vec<Option<i64>> {
        let shares = window.sessions.values().map(|&cost| window.share_of(cost)).chain([window.share_elsewhere()]);
        shares.map(|share| share.map(|share| (share * 100.0).round() as i64)).collect()
    }

    #[test]
    fn what_was_used_before_or_in_a_pause_is_no_session_s() {
        let first = [(0, "a", 3.0, 20, 300), (1, "a", 3.0, 26, 300), (2, "a", 0.0, 32, 300)];
        let second = [(90, "b", 1.0, 60, 300), (91, "b", 0.0, 62, 300)];
        assert_eq!(percents(&window_after(&[&first[..], &second].concat())), [Some(12), Some(2), Some(48)]);
    }

    #[test]
    fn a_reset_starts_afresh_and_there_is_no_share_before_a_rise() {
        let window = window_after(&[(0, "a", 3.0, 20, 300), (1, "a", 3.0, 26, 300), (301, "b", 1.0, 1, 600)]);
        assert_eq!((window.used, percents(&window)), (0.01, vec![None, None]));
    }

    #[test]
    fn a_reading_that_comes_late_counts_no_rise_twice() {
        let readings = [40, 42, 41, 43].map(|percent| (0, "a", 1.0, percent, 300));
        assert_eq!(percents(&window_after(&readings)), [Some(3), Some(40)]);
    }
}
