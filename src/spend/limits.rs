//! Spending limits. The most that a request could cost is reserved before the call. Storing its record releases that
//! and books the real cost in one transaction, so parallel requests and replicas never see the same money as free.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::accounts::{self, Account, Balance, balance};
use super::{JournalLine, Ledger, Metrics, RoundTrip};
use crate::cache::Cache;
use crate::config::{Client, Config, Outage};
use crate::models::PRICE_REMEDY;
use crate::prices::Money;
use crate::runtime::{Millis, SECOND, now};
use crate::store::{self, Value};

/// A dead process's reservations last this long. A living one renews them well before.
const LEASE: Millis = 30 * SECOND;
const RENEWAL: Duration = Duration::from_secs(10);
/// Reservations are generous, so a request that only they stand in the way of waits for them to settle.
const SETTLE_WAIT: Duration = Duration::from_secs(20);
const MOST_KNOWN_ACCOUNTS: u64 = 50_000;

pub struct SpendLimits {
    ledger: Arc<Ledger>,
    in_flight: Arc<Mutex<HashSet<String>>>,
    /// What each account has spent at least: the store's last word, and this process's round-trips since.
    known_spent: Cache<String, Money>,
    /// The store takes one reservation at a time anyway. Waiting here holds neither a thread nor a connection.
    reserving: tokio::sync::Mutex<()>,
}

/// What a round-trip asks of its client's accounts.
pub struct Demand<'a> {
    pub client: &'a Client,
    pub trip: &'a RoundTrip,
    pub highest_cost: Money,
    /// The round-trip that this one serves. That may be waiting for it, so its reservation is not in the way.
    pub on_behalf_of: Option<&'a str>,
    pub config: &'a Config,
}

/// Keeps a reservation alive until it is dropped.
pub struct Reservation {
    pub amount: Money,
    in_flight: Arc<Mutex<HashSet<String>>>,
    trip: String,
}

#[derive(Debug, thiserror::Error, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Denial {
    #[error("the {period} limit of {limit} for the client {client} is used up ({spent} spent); {reset}")]
    BudgetExceeded { period: &'static str, client: String, limit: Money, spent: Money, reset: String },
    #[error(
        "of the {period} limit of {limit} for the client {client}, {spent} is spent and the rest is reserved for \
         requests in flight; try again when they have ended"
    )]
    BudgetReserved { period: &'static str, client: String, limit: Money, spent: Money },
    #[error("a spending limit applies, but {0} has no known price; {PRICE_REMEDY}")]
    UnpricedModel(String),
    #[error(
        "a spending limit applies, and pleat can price only readable calls for text and embeddings; send this one as a \
         client without a limit"
    )]
    Unmetered,
    #[error("a spending limit applies, and the store that tracks it is down; try again later")]
    StoreDown,
}

impl Denial {
    /// Whether the same request may well be admitted soon.
    pub fn is_passing(&self) -> bool {
        matches!(self, Self::BudgetReserved { .. } | Self::StoreDown)
    }

    fn of(account: &Account, demand: &Demand<'_>, spent: Money) -> Self {
        let period = account.period;
        let client = demand.client.name.clone();
        let limit = account.limit.unwrap_or_default();
        if spent < limit {
            return Self::BudgetReserved { period, client, limit, spent };
        }
        let zone = &demand.config.zone;
        let reset = match account.resets(zone, demand.trip.at) {
            Some(at) => format!("it resets at {}", zone.rfc_3339(at)),
            None => "it resets with a new session or conversation".to_owned(),
        };
        Self::BudgetExceeded { period, client, limit, spent, reset }
    }
}

impl SpendLimits {
    pub fn new(ledger: Arc<Ledger>) -> Self {
        let known_spent = Cache::new(MOST_KNOWN_ACCOUNTS);
        Self { ledger, in_flight: Arc::default(), known_spent, reserving: tokio::sync::Mutex::default() }
    }

    pub async fn reserve(&self, demand: Demand<'_>) -> Result<Reservation, Denial> {
        let mut accounts = demand.client.accounts(demand.trip);
        accounts.retain(|account| account.limit.is_some());
        let started = Instant::now();
        let mut pause = Duration::from_millis(10);
        loop {
            let reserving = self.reserving.lock().await;
            let denial = self.try_reserve(&demand, &accounts).await;
            drop(reserving);
            match denial.unwrap_or_else(|_| self.denial_without_store(&demand, &accounts)) {
                None => break,
                Some(Denial::BudgetReserved { .. }) if started.elapsed() < SETTLE_WAIT => {}
                Some(denial) => return Err(denial),
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(300));
        }
        self.in_flight.lock().insert(demand.trip.id.clone());
        Ok(Reservation { amount: demand.highest_cost, in_flight: self.in_flight.clone(), trip: demand.trip.id.clone() })
    }

    /// Counts a cost at once, since the store may be down when the next request comes.
    pub fn note(&self, line: &JournalLine) {
        let cost = line.trip.cost.filter(|_| !line.trip.is_pending()).unwrap_or_default();
        for account in line.accounts.iter().filter(|account| self.known_spent.contains_key(account)) {
            self.known_spent.update(account.clone(), |known| Money(known.map_or(0, |it| it.0) + cost.0));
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

    pub async fn publish(&self, config: &Config, metrics: &Metrics) -> store::Result<()> {
        if !config.clients.iter().any(|client| client.has_limits()) {
            return Ok(());
        }
        for standing in accounts::standings(&mut self.ledger.store().connect_in_a_hurry().await?, config).await? {
            self.remember(&standing.key, standing.balance);
            metrics.set_budget(standing.client, standing.period, standing.spent, standing.limit);
        }
        Ok(())
    }

    /// Admits a request while any money is free, so a limit is passed by one request at most.
    async fn try_reserve(&self, demand: &Demand<'_>, accounts: &[Account]) -> store::Result<Option<Denial>> {
        let lock = 1000 + demand.client.name.bytes().fold(0, |hash, byte| (hash * 31 + i64::from(byte)) % 1_000_000);
        let mut connection = self.ledger.store().connect_in_a_hurry().await?;
        connection.begin(lock).await?;
        let mut denials = Vec::new();
        for account in accounts {
            let balance = balance(&mut connection, &account.key, demand.on_behalf_of.unwrap_or_default()).await?;
            self.remember(&account.key, balance);
            if account.is_filled_by(balance.committed()) {
                denials.push(Denial::of(account, demand, balance.spent));
            }
        }
        for account in accounts.iter().filter(|_| denials.is_empty()) {
            accounts::reserve(&mut connection, &demand.trip.id, &account.key, demand.highest_cost, now() + LEASE)
                .await?;
        }
        connection.commit().await?;
        Ok(denials.into_iter().min_by_key(Denial::is_passing))
    }

    fn denial_without_store(&self, demand: &Demand<'_>, accounts: &[Account]) -> Option<Denial> {
        let exhausted = accounts.iter().find_map(|account| {
            let spent = self.known_spent.get_or_insert_with(account.key.clone(), Money::default);
            account.is_filled_by(spent).then(|| Denial::of(account, demand, spent))
        });
        exhausted.or((demand.config.store_outage == Outage::Refuse).then_some(Denial::StoreDown))
    }

    /// A cost that is counted here may still be on its way to the store, which has it as a reservation meanwhile.
    fn remember(&self, account: &str, balance: Balance) {
        let within_balance = |known: Money| known.clamp(balance.spent, balance.committed());
        self.known_spent.update(account.to_owned(), |known| within_balance(known.copied().unwrap_or_default()));
    }

    async fn renew(&self) -> store::Result<()> {
        let trips = self.in_flight.lock().clone();
        if trips.is_empty() {
            return Ok(());
        }
        let mut connection = self.ledger.store().connect().await?;
        let list = connection.list(1);
        let sql =
            format!("UPDATE reservations SET expires = $2 WHERE expires < $2 AND trip IN (SELECT value FROM {list})");
        connection.execute(&sql, &[Value::list(trips), (now() + LEASE).into()]).await.map(drop)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.in_flight.lock().remove(&self.trip);
    }
}
