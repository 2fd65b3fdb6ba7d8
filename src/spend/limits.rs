//! Spending limits. The most that a request could cost is reserved before the call. Storing its record releases that
//! and books the real cost in one transaction, so parallel requests and replicas never see the same money as free.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::{JournalLine, Ledger, Metrics, RoundTrip};
use crate::config::{Client, Outage};
use crate::prices::Money;
use crate::runtime::{DAY, Millis, SECOND, date_of, midnight, now};
use crate::store::{self, Connection, Row, Store, Value};

/// A dead process's reservations last this long. A living one renews them well before.
const LEASE: Millis = 30 * SECOND;
const RENEWAL: Duration = Duration::from_secs(10);
/// Reservations are generous, so a request that only they stand in the way of waits for them to settle.
const SETTLE_WAIT: Duration = Duration::from_secs(20);
const ACCOUNT_LIFETIME: Millis = 62 * DAY;

pub struct SpendLimits {
    ledger: Arc<Ledger>,
    outage: Outage,
    in_flight: Arc<Mutex<HashSet<String>>>,
    /// The store takes one reservation at a time anyway. Waiting here holds neither a thread nor a connection.
    reserving: tokio::sync::Mutex<()>,
}

/// Whether the reservations of other requests can stand in a request's way.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Queueing {
    InLine,
    AtOnce,
}

/// Keeps a reservation alive until it is dropped.
pub struct Reservation(Arc<Mutex<HashSet<String>>>, String);

#[derive(Debug, thiserror::Error, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Denial {
    #[error("the {period} limit of {limit} for the client {client} is used up ({spent} spent{}); {reset}",
        if spent < limit { ", and the rest reserved for requests in flight" } else { "" })]
    BudgetExceeded { period: &'static str, client: String, limit: Money, spent: Money, reset: String },
    #[error(
        "a spending limit applies, but {0} has no known price; set `input` and `output` for it under [models] in pleat.toml"
    )]
    UnpricedModel(String),
    #[error("a spending limit applies, and pleat cannot tell what this request would cost")]
    Unmetered,
    #[error("a spending limit applies, and the store that tracks it is down; try again later")]
    StoreDown,
}

struct Account {
    key: String,
    period: &'static str,
    limit: Option<Money>,
    resets: Option<Millis>,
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

    fn accounts(&self, trip: &RoundTrip) -> Vec<Account> {
        let day = date_of(trip.at);
        let account = |period, which: &dyn std::fmt::Display, limit, resets| Account {
            key: format!("{} {period} {which}", self.name),
            period,
            limit,
            resets,
        };
        let session = trip.session.as_ref().unwrap_or(&trip.conversation);
        let mut accounts = vec![
            account("daily", &day, self.daily_limit, Some(midnight(day) + DAY)),
            account("monthly", &day.first_of_month(), self.monthly_limit, Some(midnight(day.last_of_month()) + DAY)),
        ];
        accounts.extend(self.session_limit.map(|limit| account("session", session, Some(limit), None)));
        accounts
    }
}

impl SpendLimits {
    pub fn new(ledger: Arc<Ledger>, outage: Outage) -> Self {
        Self { ledger, outage, in_flight: Arc::default(), reserving: tokio::sync::Mutex::default() }
    }

    pub async fn reserve(
        &self,
        client: &Client,
        trip: &RoundTrip,
        most: Money,
        queueing: Queueing,
    ) -> Result<Reservation, Denial> {
        let accounts: Vec<Account> =
            client.accounts(trip).into_iter().filter(|account| account.limit.is_some()).collect();
        let started = Instant::now();
        let mut pause = Duration::from_millis(10);
        loop {
            let reserving = self.reserving.lock().await;
            let outcome = try_reserve(self.ledger.store(), client, &accounts, &trip.id, most, queueing).await;
            drop(reserving);
            match outcome {
                Err(_) if self.outage == Outage::Refuse => return Err(Denial::StoreDown),
                Err(_) | Ok(None) => {
                    self.in_flight.lock().insert(trip.id.clone());
                    return Ok(Reservation(self.in_flight.clone(), trip.id.clone()));
                }
                Ok(Some((account, spent))) => {
                    let limit = account.limit.unwrap_or_default();
                    if spent >= limit || started.elapsed() > SETTLE_WAIT {
                        let reset = |at| format!("it resets at {}T00:00:00Z", date_of(at));
                        let reset =
                            account.resets.map_or("it resets with a new session or conversation".to_owned(), reset);
                        return Err(Denial::BudgetExceeded {
                            period: account.period,
                            client: client.name.clone(),
                            limit,
                            spent,
                            reset,
                        });
                    }
                }
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(300));
        }
    }

    /// Renews this process's reservations, for as long as the proxy runs.
    pub async fn keep_up(&self) {
        loop {
            tokio::time::sleep(RENEWAL).await;
            // The store has reported a fault, and the next renewal comes in time.
            let _ = self.renew().await;
        }
    }

    async fn renew(&self) -> store::Result<()> {
        let trips = self.in_flight.lock().clone();
        if trips.is_empty() {
            return Ok(());
        }
        let mut connection = self.ledger.store().connect().await?;
        let sql =
            format!("UPDATE reservations SET expires = $2 WHERE trip IN (SELECT value FROM {})", connection.list(1));
        connection.execute(&sql, &[Value::list(trips), (now() + LEASE).into()]).await.map(drop)
    }

    pub async fn publish(&self, clients: &[Arc<Client>], metrics: &Metrics) -> store::Result<()> {
        let today = RoundTrip { at: now(), ..RoundTrip::default() };
        for client in clients {
            for account in client.accounts(&today) {
                let (Some(limit), Some(_)) = (account.limit, account.resets) else { continue };
                let (spent, _) = balance(&mut self.ledger.store().connect_in_a_hurry().await?, &account.key).await?;
                metrics.set_budget(&client.name, account.period, spent, limit);
            }
        }
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.0.lock().remove(&self.1);
    }
}

/// What is spent and what is reserved. One statement reads both, so a settlement cannot fall between them.
async fn balance(connection: &mut Connection<'_>, account: &str) -> store::Result<(Money, Money)> {
    let sql = "SELECT (SELECT spent FROM accounts WHERE account = $1),
                      (SELECT CAST(SUM(amount) AS BIGINT) FROM reservations WHERE account = $1 AND expires > $2)";
    let read = |row: &Row| Ok((Money(row.sum(0)?), Money(row.sum(1)?)));
    Ok(connection.query(sql, &[account.into(), now().into()], read).await?.pop().unwrap_or_default())
}

/// Admits a request while any money is free, so a limit is passed by one request at most. Else returns the full account.
async fn try_reserve<'a>(
    store: &Store,
    client: &Client,
    accounts: &'a [Account],
    trip: &str,
    most: Money,
    queueing: Queueing,
) -> store::Result<Option<(&'a Account, Money)>> {
    let lock = 1000 + client.name.bytes().fold(0, |hash, byte| (hash * 31 + i64::from(byte)) % 1_000_000);
    let mut connection = store.connect_in_a_hurry().await?;
    connection.begin(lock).await?;
    for account in accounts {
        let (spent, reserved) = balance(&mut connection, &account.key).await?;
        let reserved = if queueing == Queueing::InLine { reserved } else { Money(0) };
        if Some(Money(spent.0.saturating_add(reserved.0))) >= account.limit {
            connection.commit().await?;
            return Ok(Some((account, spent)));
        }
    }
    for account in accounts {
        let row = [trip.into(), account.key.as_str().into(), most.0.into(), (now() + LEASE).into()];
        connection.execute("INSERT INTO reservations VALUES ($1, $2, $3, $4)", &row).await?;
    }
    connection.commit().await?;
    Ok(None)
}

pub(super) async fn settle(connection: &mut Connection<'_>, lines: &[&JournalLine]) -> store::Result<()> {
    let mut costs: BTreeMap<&str, i64> = BTreeMap::new();
    for line in lines {
        for account in &line.accounts {
            *costs.entry(account).or_default() += line.trip.cost.unwrap_or_default().0;
        }
    }
    for (account, cost) in costs {
        let sql = "INSERT INTO accounts VALUES ($1, $2, $3)
                   ON CONFLICT (account) DO UPDATE SET used = excluded.used, spent = accounts.spent + excluded.spent";
        connection.execute(sql, &[account.into(), now().into(), cost.into()]).await?;
    }
    let trips = Value::list(lines.iter().map(|line| line.trip.id.clone()));
    let release = format!("DELETE FROM reservations WHERE trip IN (SELECT value FROM {})", connection.list(1));
    connection.execute(&release, &[trips]).await.map(drop)
}

pub(super) async fn expire(connection: &mut Connection<'_>, now: Millis) -> store::Result<()> {
    connection.execute("DELETE FROM reservations WHERE expires < $1", &[now.into()]).await?;
    connection.execute("DELETE FROM accounts WHERE used < $1", &[(now - ACCOUNT_LIFETIME).into()]).await.map(drop)
}
