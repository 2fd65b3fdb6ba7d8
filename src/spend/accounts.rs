//! What each client has spent in a day, a month and a session, and what is reserved there.

use std::collections::BTreeMap;

use super::booking::LEDGER_LOCK;
use super::report::Question;
use super::{Dimension, Figure, JournalLine, RoundTrip, Selection};
use crate::calendar::{Unit, Zone, date_at};
use crate::config::{Client, Config};
use crate::prices::Money;
use crate::runtime::{DAY, Millis, now};
use crate::store::{self, Connection, Row, Value};

const ACCOUNT_LIFETIME: Millis = 62 * DAY;
/// No provider works on a background response for longer.
const LONGEST_HOLD: Millis = 2 * DAY;

pub(super) struct Account {
    pub key: String,
    pub period: &'static str,
    pub limit: Option<Money>,
    /// It starts anew with each of these.
    pub unit: Option<Unit>,
}

/// Where a client stands against its daily or its monthly limit.
pub struct Standing<'a> {
    pub client: &'a str,
    pub period: &'static str,
    pub limit: Money,
    pub spent: Money,
    pub resets: Millis,
    pub(super) key: String,
    pub(super) balance: Balance,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Balance {
    pub spent: Money,
    pub reserved: Money,
}

impl Account {
    pub fn resets(&self, zone: &Zone, at: Millis) -> Option<Millis> {
        self.unit.map(|unit| zone.stretch(unit, at).end)
    }

    pub fn is_filled_by(&self, amount: Money) -> bool {
        self.limit.is_some_and(|limit| amount >= limit)
    }
}

impl Balance {
    pub fn committed(self) -> Money {
        Money(self.spent.0.saturating_add(self.reserved.0.max(0)))
    }
}

impl Client {
    pub fn has_limits(&self) -> bool {
        self.daily_limit.or(self.monthly_limit).or(self.session_limit).is_some()
    }

    /// The accounts that a round-trip's cost goes to. Days and months are booked even without a limit, so that one
    /// which is set later counts what was spent before.
    pub fn account_keys(&self, trip: &RoundTrip) -> Vec<String> {
        self.accounts(trip).into_iter().map(|account| account.key).collect()
    }

    pub(super) fn accounts(&self, trip: &RoundTrip) -> Vec<Account> {
        let [daily, monthly, session] = keys(&self.name, trip);
        let mut accounts = vec![
            Account { key: daily, period: "daily", limit: self.daily_limit, unit: Some(Unit::Day) },
            Account { key: monthly, period: "monthly", limit: self.monthly_limit, unit: Some(Unit::Month) },
        ];
        if self.session_limit.is_some() {
            accounts.push(Account { key: session, period: "session", limit: self.session_limit, unit: None });
        }
        accounts
    }
}

fn keys(client: &str, trip: &RoundTrip) -> [String; 3] {
    let day = date_at(trip.at, trip.utc_offset_secs);
    let session = trip.session.as_ref().unwrap_or(&trip.conversation);
    [
        format!("{client} daily {day}"),
        format!("{client} monthly {}", day.first_of_month()),
        format!("{client} session {session}"),
    ]
}

/// Stands for any round-trip of that moment.
fn trip_at(at: Millis, zone: &Zone) -> RoundTrip {
    RoundTrip { at, utc_offset_secs: zone.offset_secs(at), ..RoundTrip::default() }
}

/// If the accounts were kept in another zone, counts today's and this month's anew from the ledger. A response that is
/// still pending then counts with its estimate as well, which errs on the side of the limit.
pub(super) async fn follow_zone(connection: &mut Connection<'_>, zone: &Zone) -> store::Result<()> {
    connection.begin(LEDGER_LOCK).await?;
    let change = "UPDATE account_zone SET name = $1 WHERE name <> $1 RETURNING name";
    if connection.execute(change, &[zone.name().into()]).await? > 0 {
        let dated =
            "DELETE FROM accounts WHERE account LIKE '% daily ____-__-__' OR account LIKE '% monthly ____-__-__'";
        connection.execute(dated, &[]).await?;
        let today = trip_at(now(), zone);
        for (position, unit) in [Unit::Day, Unit::Month].into_iter().enumerate() {
            let selection = Selection::of(zone.stretch(unit, today.at));
            for group in Question::new(&selection, zone, &[Dimension::Client]).ask(connection).await?.groups {
                spend(connection, &keys(&group.names[0], &today)[position], group.totals[Figure::Cost]).await?;
            }
        }
    }
    connection.commit().await
}

pub async fn standings<'a>(connection: &mut Connection<'_>, config: &'a Config) -> store::Result<Vec<Standing<'a>>> {
    let at = now();
    let today = trip_at(at, &config.zone);
    let mut standings = Vec::new();
    for client in &config.clients {
        for account in client.accounts(&today) {
            let (Some(limit), Some(resets)) = (account.limit, account.resets(&config.zone, at)) else { continue };
            let Account { key, period, .. } = account;
            let balance = balance(connection, &key, "").await?;
            standings.push(Standing {
                client: &client.name,
                period,
                limit,
                spent: balance.spent,
                resets,
                key,
                balance,
            });
        }
    }
    Ok(standings)
}

/// One statement reads both sums, so a settlement cannot fall between them. The reservation of the trip `apart_from`
/// is left out.
pub(super) async fn balance(
    connection: &mut Connection<'_>,
    account: &str,
    apart_from: &str,
) -> store::Result<Balance> {
    let sql = "SELECT (SELECT spent FROM accounts WHERE account = $1),
                      (SELECT CAST(SUM(amount) AS BIGINT) FROM reservations WHERE account = $1 AND expires > $2 AND trip <> $3)";
    let read = |row: &Row| Ok(Balance { spent: Money(row.sum(0)?), reserved: Money(row.sum(1)?) });
    Ok(connection.query(sql, &[account.into(), now().into(), apart_from.into()], read).await?.pop().unwrap_or_default())
}

pub(super) async fn reserve(
    connection: &mut Connection<'_>,
    trip: &str,
    account: &str,
    amount: Money,
    until: Millis,
) -> store::Result<()> {
    let row = [trip.into(), account.into(), amount.0.into(), until.into()];
    connection.execute("INSERT INTO reservations VALUES ($1, $2, $3, $4)", &row).await.map(drop)
}

/// Books each record's cost and releases its reservation. For a pending one the reservation stays instead.
pub(super) async fn settle(connection: &mut Connection<'_>, lines: &[&JournalLine]) -> store::Result<()> {
    let release = format!("DELETE FROM reservations WHERE trip IN (SELECT value FROM {})", connection.list(1));
    connection.execute(&release, &[Value::list(lines.iter().map(|line| line.trip.id.clone()))]).await?;
    let mut costs: BTreeMap<&str, i64> = BTreeMap::new();
    for JournalLine { trip, accounts, held, .. } in lines {
        let is_settled = |other: &&JournalLine| other.trip.id == trip.id && !other.trip.is_pending();
        for account in accounts {
            if !trip.is_pending() {
                *costs.entry(account).or_default() += trip.cost.unwrap_or_default().0;
            } else if let Some(held) = held.filter(|_| !lines.iter().any(is_settled)) {
                reserve(connection, &trip.id, account, held, trip.at + LONGEST_HOLD).await?;
            }
        }
    }
    for (account, cost) in costs {
        spend(connection, account, cost).await?;
    }
    Ok(())
}

async fn spend(connection: &mut Connection<'_>, account: &str, cost: i64) -> store::Result<()> {
    let sql = "INSERT INTO accounts VALUES ($1, $2, $3)
               ON CONFLICT (account) DO UPDATE SET used = excluded.used, spent = accounts.spent + excluded.spent";
    connection.execute(sql, &[account.into(), now().into(), cost.into()]).await.map(drop)
}

/// For a round-trip whose cost has changed by `difference`.
pub(super) async fn correct(connection: &mut Connection<'_>, trip: &RoundTrip, difference: Money) -> store::Result<()> {
    let [daily, monthly, session] = keys(&trip.client, trip).map(Value::from);
    let sql = "UPDATE accounts SET spent = spent + $1 WHERE account IN ($2, $3, $4)";
    connection.execute(sql, &[difference.0.into(), daily, monthly, session]).await.map(drop)
}

pub(super) async fn expire(connection: &mut Connection<'_>, now: Millis) -> store::Result<()> {
    connection.execute("DELETE FROM reservations WHERE expires < $1", &[now.into()]).await?;
    connection.execute("DELETE FROM accounts WHERE used < $1", &[(now - ACCOUNT_LIFETIME).into()]).await.map(drop)
}
