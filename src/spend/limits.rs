//! Enforces spending limits. The most that a request could cost is reserved before the call. Booking its record
//! releases the reservation and adds the real cost in one transaction, so parallel requests and replicas never both
//! spend the same money.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::accounts::{self, Account, Balance, limited_accounts};
use super::balances::Snapshot;
use super::warnings::{LimitEvent, Warnings};
use super::{AT_API_PRICES, BudgetStatus, Ledger, Metrics, RoundTrip, budgets, reservations};
use crate::config::{Client, Config, Outage};
use crate::runtime::{blocking_if, now, short_id};
use crate::store;
use pleat_engine::models::PRICE_REMEDY;
use pleat_wire::cache::{self, Cache};
use pleat_wire::prices::Money;

const RENEWAL: Duration = Duration::from_secs(10);
/// Reservations overestimate, so a request that is blocked only by them waits this long for them to settle.
const SETTLE_WAIT: Duration = Duration::from_secs(20);
const MAX_QUEUES: u64 = 50_000;
/// Balances are read in batches of this size, so that reservations get their turn in between.
const BALANCES_PER_QUERY: usize = 200;

pub struct SpendLimits {
    ledger: Arc<Ledger>,
    /// This process's id in the store's reservations. It counts its own reservations in memory, which also works in an
    /// outage.
    holder: String,
    /// Requests that share an account take turns. Waiting here blocks no thread and holds no database connection.
    queues: Cache<String, Arc<tokio::sync::Mutex<()>>>,
    warnings: Arc<Warnings>,
}

/// A round-trip's request to spend from its client's accounts.
pub struct SpendRequest<'a> {
    pub client: &'a Client,
    pub trip: &'a RoundTrip,
    pub highest_cost: Money,
    /// The round-trip for which pleat makes this call. That one may be waiting for it, so its reservation must not
    /// block it.
    pub on_behalf_of: Option<&'a str>,
    pub config: &'a Config,
}

/// Keeps a reservation alive until it is dropped.
pub struct Reservation {
    pub amount: Money,
    ledger: Arc<Ledger>,
    warnings: Arc<Warnings>,
    trip: String,
    accounts: Vec<Account>,
}

#[derive(Debug, thiserror::Error, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Denial {
    #[error("{} is used up ({spent}); {reset}", .budget.name())]
    BudgetExceeded { budget: Box<BudgetStatus>, spent: String, reset: String },
    #[error(
        "{} has no money free: {} is spent, and the rest is reserved for requests in flight; try again when they have ended",
        .0.name(),
        .0.amount_text(.0.spent)
    )]
    BudgetReserved(Box<BudgetStatus>),
    #[error("a spending limit applies, but {0} has no known price; {PRICE_REMEDY}")]
    UnpricedModel(String),
    #[error(
        "a spending limit applies, but pleat cannot price this call: it prices only text and embedding requests that \
         it can parse; send it as a client without a limit"
    )]
    Unmetered,
    #[error("a spending limit applies, and the store that tracks it is down; try again later")]
    StoreDown,
}

impl Denial {
    /// The code of [`Denial::BudgetExceeded`].
    pub const BUDGET_EXCEEDED: &str = "budget_exceeded";

    /// Whether the denial is temporary, so that the same request may soon be admitted.
    pub fn is_temporary(&self) -> bool {
        matches!(self, Self::BudgetReserved(_) | Self::StoreDown)
    }

    /// The limit that caused the denial.
    pub fn budget(&self) -> Option<&BudgetStatus> {
        match self {
            Self::BudgetExceeded { budget, .. } | Self::BudgetReserved(budget) => Some(budget),
            Self::UnpricedModel(_) | Self::Unmetered | Self::StoreDown => None,
        }
    }

    fn of(account: &Account, request: &SpendRequest<'_>, spent: Money) -> Self {
        let budget = Box::new(BudgetStatus { account: account.clone(), spent });
        if !budget.is_used_up() {
            return Self::BudgetReserved(budget);
        }
        let spent = budget.amount_text(spent);
        let spent =
            if request.trip.is_under_plan() { format!("{spent} {AT_API_PRICES}") } else { format!("{spent} spent") };
        Self::BudgetExceeded { spent, reset: budget.on_reset(&request.config.zone), budget }
    }
}

impl SpendLimits {
    pub fn new(ledger: Arc<Ledger>) -> Self {
        let warnings = Arc::new(Warnings::new(ledger.clone()));
        Self { ledger, holder: short_id(), queues: cache::of_count(MAX_QUEUES), warnings }
    }

    /// Reserves the request's cost. A request is admitted while any money is free, so at most one request exceeds a
    /// limit.
    pub async fn reserve(&self, request: SpendRequest<'_>) -> Result<Reservation, Denial> {
        let SpendRequest { client, trip, config, .. } = request;
        let accounts = limited_accounts(Some(client), client.team.as_deref(), trip, &config.zone);
        let queue = accounts.first().map(Account::queue).unwrap_or_default();
        let turns = self.queues.get_with(queue.clone(), Arc::default);
        let started = Instant::now();
        let mut pause = Duration::from_millis(10);
        loop {
            let turn = turns.lock().await;
            match self.try_reserve(&request, &accounts, &queue).await {
                Ok(()) => return Ok(Reservation::new(self, &request, accounts)),
                Err(Denial::BudgetReserved(_)) if started.elapsed() < SETTLE_WAIT => drop(turn),
                Err(denial) => {
                    if let Denial::BudgetExceeded { budget, .. } = &denial {
                        self.warnings.observe(budget);
                        self.warnings.add(LimitEvent::Refused, budget);
                    }
                    return Err(denial);
                }
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(300));
        }
    }

    /// Renews this process's reservations, refreshes the balances and posts warnings, for as long as the proxy runs.
    pub async fn keep_up(&self) {
        // Errors are ignored, because the store logs them and the next try comes before the leases end.
        let renewing = async {
            loop {
                let _ = self.renew().await;
                tokio::time::sleep(RENEWAL).await;
            }
        };
        let refreshing = async {
            loop {
                let _ = self.refresh_balances().await;
                tokio::time::sleep(RENEWAL).await;
            }
        };
        tokio::join!(renewing, refreshing, self.warnings.keep_up());
    }

    pub async fn publish(&self, metrics: &Metrics) -> store::Result<()> {
        let roster = self.ledger.roster();
        if roster.config.has_limits() {
            let mut connection = self.ledger.store().connect_fail_fast().await?;
            metrics.set_budgets(&budgets::of_everyone(&mut connection, &roster).await?);
        }
        Ok(())
    }

    async fn try_reserve(&self, request: &SpendRequest<'_>, accounts: &[Account], queue: &str) -> Result<(), Denial> {
        let snapshots = self.snapshots(accounts, request.on_behalf_of);
        let free = |(account, snapshot): (&'_ Account, &Snapshot)| account.limit - snapshot.not_in_store();
        let keys = accounts.iter().map(|account| account.key.as_str());
        let headroom = keys.zip(accounts.iter().zip(&snapshots).map(free)).collect();
        let (holder, trip) = (&self.holder, &request.trip.id);
        let wanted = reservations::ReservationRequest { holder, trip, amount: request.highest_cost, headroom, queue };
        let ask =
            async { reservations::reserve(&mut self.ledger.store().connect_for_reserving().await?, wanted).await };
        let Ok(answer) = ask.await else { return self.admit_without_store(request, accounts) };
        let mut balances = self.ledger.balances();
        let mut denials = Vec::new();
        for ((account, snapshot), stored) in accounts.iter().zip(snapshots).zip(answer.balances) {
            let spent = balances.learn(&account.key, snapshot, stored.spent);
            let is_full = stored.committed() + snapshot.not_in_store() >= account.limit;
            denials.push((spent < account.limit, !is_full, account, spent));
        }
        // Name the account that most clearly blocks the request.
        match denials.into_iter().min_by_key(|&(is_unspent, has_room, ..)| (is_unspent, has_room)) {
            Some((.., account, spent)) if !answer.is_granted => Err(Denial::of(account, request, spent)),
            _ => Ok(()),
        }
    }

    fn admit_without_store(&self, request: &SpendRequest<'_>, accounts: &[Account]) -> Result<(), Denial> {
        let balances = self.snapshots(accounts, request.on_behalf_of).into_iter().map(Snapshot::without_store);
        let is_full = |(account, balance): &(&Account, Balance)| balance.committed() >= account.limit;
        let full = accounts.iter().zip(balances).filter(is_full);
        match full
            .map(|(account, balance)| Denial::of(account, request, balance.spent))
            .min_by_key(Denial::is_temporary)
        {
            Some(denial) if !denial.is_temporary() => Err(denial),
            _ if request.config.store_outage == Outage::Refuse => Err(Denial::StoreDown),
            denial => denial.map_or(Ok(()), Err),
        }
    }

    fn snapshots(&self, accounts: &[Account], apart_from: Option<&str>) -> Vec<Snapshot> {
        let balances = self.ledger.balances();
        accounts.iter().map(|account| balances.snapshot(&account.key, apart_from)).collect()
    }

    /// Extends this process's reservations. While booking lags, that includes those of ended round-trips, because they
    /// are all that other processes know of their cost.
    async fn renew(&self) -> store::Result<()> {
        let (trips, lagging_since) = {
            let balances = self.ledger.balances();
            (balances.trips_in_flight(), balances.lagging_since())
        };
        let is_lagging = lagging_since.is_some_and(|since| now() - since > RENEWAL.as_millis() as i64 / 2);
        if trips.is_empty() && !is_lagging {
            return Ok(());
        }
        let trips = (!is_lagging).then_some(trips);
        reservations::renew(&mut self.ledger.store().connect().await?, &self.holder, trips).await
    }

    /// Reads all balances, so that during an outage there is one even for a client that has not called this process.
    async fn refresh_balances(&self) -> store::Result<()> {
        let roster = self.ledger.roster();
        let accounts = blocking_if(roster.stored.keys.len() > BALANCES_PER_QUERY, || budgets::dated_accounts(&roster));
        for accounts in accounts.chunks(BALANCES_PER_QUERY) {
            let snapshots = self.snapshots(accounts, None);
            let keys = accounts.iter().map(|account| account.key.clone()).collect();
            let stored = accounts::spent(&mut self.ledger.store().connect_for_reserving().await?, keys).await?;
            for (account, snapshot) in accounts.iter().zip(snapshots) {
                let stored = stored.get(&account.key).copied().unwrap_or_default();
                // Skip idle clients, so that they do not push the others' balances out of memory.
                if stored > Money(0) || self.ledger.balances().spent(&account.key) > Money(0) {
                    let spent = self.ledger.balances().learn(&account.key, snapshot, stored);
                    self.warnings.observe(&BudgetStatus { account: account.clone(), spent });
                }
            }
            tokio::task::yield_now().await;
        }
        Ok(())
    }
}

impl Reservation {
    fn new(limits: &SpendLimits, request: &SpendRequest<'_>, accounts: Vec<Account>) -> Self {
        let (trip, amount) = (request.trip.id.clone(), request.highest_cost);
        let mut balances = limits.ledger.balances();
        accounts.iter().for_each(|account| balances.reserve(&trip, &account.key, amount));
        Self { amount, ledger: limits.ledger.clone(), warnings: limits.warnings.clone(), trip, accounts }
    }

    /// The applicable limit that has the least money left.
    pub fn tightest(&self) -> Option<BudgetStatus> {
        self.budgets().into_iter().min_by_key(BudgetStatus::left)
    }

    fn budgets(&self) -> Vec<BudgetStatus> {
        let balances = self.ledger.balances();
        let status = |account: &Account| BudgetStatus { account: account.clone(), spent: balances.spent(&account.key) };
        self.accounts.iter().map(status).collect()
    }
}

impl Drop for Reservation {
    /// Releases the reservation. The round-trip has been recorded by now.
    fn drop(&mut self) {
        self.budgets().iter().for_each(|budget| self.warnings.observe(budget));
        let mut balances = self.ledger.balances();
        self.accounts.iter().for_each(|account| balances.release(&self.trip, &account.key));
    }
}
