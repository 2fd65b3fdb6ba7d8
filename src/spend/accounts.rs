//! The accounts against which limits are checked: what each client has spent and reserved per day, month, session and
//! run, and each team per day and month.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use strum::VariantArray;

use super::report::ReportQuery;
use super::{Dimension, Figure, RoundTrip, Selection};
use crate::calendar::{Unit, Zone, date_at};
use crate::config::{Client, Limits, SpendBudget, Team};
use crate::runtime::now;
use crate::store::{self, Connection, Lock, Row, Value};
use pleat_wire::prices::Money;
use pleat_wire::time::{DAY, Millis};

const ACCOUNT_LIFETIME: Millis = 62 * DAY;
/// How long a background response's reservation lasts. No provider works on one for longer.
const MAX_HOLD: Millis = 2 * DAY;

/// The period that an account covers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Period {
    Daily,
    Monthly,
    /// The whole of one `pleat run`, however many sessions it has.
    Run,
    /// One session of a harness, or else one conversation.
    Session,
}

/// An account that has a limit.
#[derive(Debug, Clone)]
pub struct Account {
    pub(super) key: String,
    /// `None` for the account that a team's members share.
    pub client: Option<String>,
    pub team: Option<String>,
    pub period: Period,
    /// The id of the session, conversation or run, if the account is for one of those.
    pub session: Option<String>,
    /// The limit, including any grant for today.
    pub limit: Money,
    pub resets: Option<Millis>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Balance {
    pub spent: Money,
    pub reserved: Money,
}

/// The amounts that a transaction adds to each account.
pub(super) struct AccountChanges {
    /// The time zone in which the store's accounts count days and months.
    zone: Zone,
    amounts: BTreeMap<String, i64>,
}

impl Period {
    /// The key of the account for this period to which a round-trip is booked: its team's if `is_shared`, or else its
    /// client's. Returns `None` if there is no such account.
    fn key(self, is_shared: bool, trip: &RoundTrip, zone: &Zone) -> Option<String> {
        let day = || date_at(trip.at, zone.offset_secs(trip.at));
        let which = match self {
            Self::Daily => day().to_string(),
            Self::Monthly => day().first_of_month().to_string(),
            Self::Run | Self::Session => self.session(trip).filter(|_| !is_shared)?.clone(),
        };
        // A team keeps its account if the letter case of its name changes.
        let (owner, prefix) =
            if is_shared { (&trip.team.as_ref()?.to_lowercase(), "team_") } else { (&trip.client, "") };
        Some(Value::storable(&format!("{owner} {prefix}{} {which}", <&str>::from(self))))
    }

    fn session(self, trip: &RoundTrip) -> Option<&String> {
        match self {
            Self::Daily | Self::Monthly => None,
            Self::Run => trip.run.as_ref(),
            Self::Session => trip.session.as_ref().or(Some(&trip.conversation)),
        }
    }

    fn limit(self, limits: Limits) -> Option<Money> {
        match self {
            Self::Daily => limits.daily,
            Self::Monthly => limits.monthly,
            Self::Run | Self::Session => limits.session,
        }
    }

    /// The calendar unit after which an account of this kind starts again from zero.
    pub(super) fn unit(self) -> Option<Unit> {
        match self {
            Self::Daily => Some(Unit::Day),
            Self::Monthly => Some(Unit::Month),
            Self::Run | Self::Session => None,
        }
    }
}

impl Balance {
    pub fn committed(self) -> Money {
        self.spent + self.reserved.max(Money(0))
    }
}

impl std::ops::Add for Balance {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { spent: self.spent + other.spent, reserved: self.reserved + other.reserved }
    }
}

impl Account {
    /// The name of the queue in which requests for this account wait. Call it on a request's widest account, so that
    /// requests which can share any account share a queue.
    pub(super) fn queue(&self) -> String {
        match (&self.client, &self.team) {
            (None, Some(team)) => format!("team {}", team.to_lowercase()),
            (Some(client), _) if self.period.unit().is_some() => client.clone(),
            _ => self.key.clone(),
        }
    }
}

/// Returns the accounts with a limit to which a round-trip's cost is booked, widest first.
pub(super) fn limited_accounts(
    client: Option<&Client>,
    team: Option<&Team>,
    trip: &RoundTrip,
    zone: &Zone,
) -> Vec<Account> {
    let budgets = team.map(|team| (true, team.budget)).into_iter().chain(client.map(|client| (false, client.budget)));
    let of_budget = |(is_shared, budget): (bool, SpendBudget)| {
        let limits = budget.limits_at(trip.at);
        Period::VARIANTS.iter().filter_map(move |&period| {
            Some(Account {
                limit: period.limit(limits)?,
                key: period.key(is_shared, trip, zone)?,
                client: (!is_shared).then(|| trip.client.clone()),
                team: trip.team.clone(),
                period,
                session: period.session(trip).cloned(),
                resets: period.unit().map(|unit| zone.stretch(unit, trip.at).end),
            })
        })
    };
    budgets.flat_map(of_budget).collect()
}

impl AccountChanges {
    pub async fn new(connection: &mut Connection<'_>, own_zone: &Zone) -> store::Result<Self> {
        Ok(Self { zone: zone_of_accounts(connection, own_zone).await?, amounts: BTreeMap::new() })
    }

    pub fn add(&mut self, trip: &RoundTrip) {
        self.add_amount(trip, trip.cost.unwrap_or_default().0);
    }

    pub fn take_back(&mut self, trip: &RoundTrip) {
        self.add_amount(trip, -trip.cost.unwrap_or_default().0);
    }

    /// Reserves `amount` for a pending record, until its final record replaces it.
    pub fn hold(&self, connection: &mut Connection<'_>, trip: &RoundTrip, amount: Money) {
        for account in keys(trip, &self.zone) {
            let row = [trip.id.as_str().into(), account.into(), amount.0.into(), (trip.at + MAX_HOLD).into()];
            connection.queue("INSERT INTO reservations VALUES ($1, $2, $3, $4, '')", row);
        }
    }

    pub fn write(self, connection: &mut Connection<'_>) {
        for (account, amount) in self.amounts.into_iter().filter(|(_, amount)| *amount != 0) {
            spend(connection, account, amount);
        }
    }

    /// Adds to all of the round-trip's accounts. A pending record adds nothing, because its estimate is only reserved.
    fn add_amount(&mut self, trip: &RoundTrip, amount: i64) {
        for account in keys(trip, &self.zone).into_iter().filter(|_| !trip.is_pending()) {
            let sum = self.amounts.entry(account).or_default();
            *sum = sum.saturating_add(amount);
        }
    }
}

/// Returns the keys of all of a round-trip's accounts. Accounts without a limit are booked too, so that a limit which
/// is set later counts earlier spend. A call that passed through several pleats counts in the accounts of each.
fn keys(trip: &RoundTrip, zone: &Zone) -> BTreeSet<String> {
    let kinds = || Period::VARIANTS.iter().flat_map(|period| [(period, false), (period, true)]);
    trip.hops()
        .iter()
        .flat_map(|hop| kinds().filter_map(|(period, is_shared)| period.key(is_shared, hop, zone)))
        .collect()
}

/// Adds an amount to an account. A refund does not recreate an account that has expired.
fn spend(connection: &mut Connection<'_>, account: String, amount: i64) {
    let sql = match amount {
        ..0 => "UPDATE accounts SET used = $2, spent = spent + $3 WHERE account = $1",
        0.. => {
            "INSERT INTO accounts VALUES ($1, $2, $3)
             ON CONFLICT (account) DO UPDATE SET used = excluded.used, spent = accounts.spent + excluded.spent"
        }
    };
    connection.queue(sql, [account.into(), now().into(), amount.into()]);
}

/// A placeholder round-trip of a client at this moment, for looking up its current accounts.
pub(super) fn trip_now(client: &str, team: Option<&str>) -> RoundTrip {
    RoundTrip { at: now(), client: client.to_owned(), team: team.map(str::to_owned), ..RoundTrip::default() }
}

/// Returns the time zone in which the store's accounts count days and months. `own_zone` is used if the stored zone has
/// no name or is unknown on this machine.
pub async fn zone_of_accounts(connection: &mut Connection<'_>, own_zone: &Zone) -> store::Result<Zone> {
    let names: Vec<String> = connection.query("SELECT name FROM account_zone", &[], |row| row.get(0)).await?;
    let zone = names.first().filter(|name| *name != own_zone.name()).and_then(|name| name.parse().ok());
    Ok(zone.unwrap_or_else(|| own_zone.clone()))
}

/// Moves the accounts to `zone`. If they were kept in another one, today's and this month's are recomputed from the
/// ledger.
pub(super) async fn follow_zone(connection: &mut Connection<'_>, zone: &Zone) -> store::Result<()> {
    connection.begin(Lock::Ledger);
    let change = "UPDATE account_zone SET name = $1 WHERE name <> $1 RETURNING name";
    if connection.execute(change, &[zone.name().into()]).await? == 0 {
        return connection.commit().await;
    }
    let pending = take_holds(connection).await?;
    let dated = "DELETE FROM accounts WHERE account LIKE '%daily ____-__-__' OR account LIKE '%monthly ____-__-__'";
    connection.queue(dated, []);
    let mut changes = AccountChanges { zone: zone.clone(), amounts: BTreeMap::new() };
    let at = now();
    for (period, unit) in [(Period::Daily, Unit::Day), (Period::Monthly, Unit::Month)] {
        let selection = Selection::of(zone.stretch(unit, at));
        for (is_shared, owner) in [(false, Dimension::Client), (true, Dimension::Team)] {
            for group in ReportQuery::new(&selection, zone, &[owner]).ask(connection).await?.groups {
                let name = &*group.names[0];
                let trip = RoundTrip { at, ..trip_now(name, Some(name).filter(|name| !name.is_empty())) };
                let key = period.key(is_shared, &trip, zone);
                // The sums include the estimates of pending records, but the accounts must not.
                let of_account = pending
                    .iter()
                    .filter(|(trip, _)| owner.name_in(trip) == name && period.key(is_shared, trip, zone) == key);
                let estimates: i64 = of_account.map(|(trip, _)| trip.cost.unwrap_or_default().0).sum();
                if let Some(key) = key {
                    *changes.amounts.entry(key).or_default() += group.totals[Figure::Cost] - estimates;
                }
            }
        }
    }
    pending.iter().for_each(|(trip, amount)| changes.hold(connection, trip, *amount));
    changes.write(connection);
    connection.commit().await
}

/// Deletes the reservations of all pending records, and returns each record with its reserved amount.
async fn take_holds(connection: &mut Connection<'_>) -> store::Result<Vec<(RoundTrip, Money)>> {
    let sql = "SELECT body, amount FROM (SELECT DISTINCT trip, amount FROM reservations WHERE holder = '') AS holds
               JOIN trips ON id = trip";
    let holds: Vec<(String, i64)> = connection.query(sql, &[], |row| Ok((row.get(0)?, row.get(1)?))).await?;
    connection.queue("DELETE FROM reservations WHERE holder = ''", []);
    let parse = |(body, amount): &(String, i64)| Some((serde_json::from_str::<RoundTrip>(body).ok()?, Money(*amount)));
    Ok(holds.iter().filter_map(parse).filter(|(trip, _)| trip.is_pending()).collect())
}

/// Reads what each of these accounts has spent. An account that has spent nothing is left out.
pub(super) async fn spent(connection: &mut Connection<'_>, keys: Vec<String>) -> store::Result<HashMap<String, Money>> {
    let sql =
        format!("SELECT account, spent FROM {} CROSS JOIN accounts WHERE account = list.value", connection.list(1));
    let read = |row: &Row| Ok((row.get(0)?, Money(row.get(1)?)));
    Ok(connection.query(&sql, &[Value::list(keys)], read).await?.into_iter().collect())
}

/// Deletes old accounts and reservations. A pending record's expired reservation no longer counts, but its row is kept
/// as long as an account, because it marks the record as pending.
pub(super) async fn expire(connection: &mut Connection<'_>, now: Millis) -> store::Result<()> {
    let too_old = now - ACCOUNT_LIFETIME;
    let sql = "DELETE FROM reservations WHERE expires < $1 AND (holder <> '' OR expires < $2)";
    connection.execute(sql, &[now.into(), too_old.into()]).await?;
    connection.execute("DELETE FROM denials WHERE latest < $1", &[too_old.into()]).await?;
    connection.execute("DELETE FROM warnings WHERE at < $1", &[too_old.into()]).await?;
    connection.execute("DELETE FROM accounts WHERE used < $1", &[too_old.into()]).await.map(drop)
}
