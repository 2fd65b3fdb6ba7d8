//! Spending limits. The most that a request could cost is reserved before the call. Storing its record releases that
//! and books the real cost in one transaction, so parallel requests and replicas never see the same money as free.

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
/// Reservations are generous, so a request that only they stand in the way of waits for them to settle.
const SETTLE_WAIT: Duration = Duration::from_secs(20);
const MOST_QUEUES: u64 = 50_000;
/// So many balances are asked for at once, and reservations get their turn in between.
const BALANCES_PER_QUERY: usize = 200;

pub struct SpendLimits {
    ledger: Arc<Ledger>,
    /// Names this process in the store's reservations. It counts its own by itself, and so also in an outage.
    holder: String,
    /// Requests that share an account take turns. Waiting here holds neither a thread nor a connection.
    queues: Cache<String, Arc<tokio::sync::Mutex<()>>>,
    warnings: Arc<Warnings>,
}

/// What a round-trip asks of its client's accounts.
pub struct SpendRequest<'a> {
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
        "of {}, {} is spent and the rest is reserved for requests in flight; try again when they have ended",
        .0.name(),
        .0.spent
    )]
    BudgetReserved(Box<BudgetStatus>),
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
    /// The code of [`Denial::BudgetExceeded`].
    pub const BUDGET_EXCEEDED: &str = "budget_exceeded";

    /// Whether the same request may well be admitted soon.
    pub fn is_passing(&self) -> bool {
        matches!(self, Self::BudgetReserved(_) | Self::StoreDown)
    }

    /// The limit that stands in the way.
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
        let spent =
            if request.trip.is_under_plan() { format!("{spent} {AT_API_PRICES}") } else { format!("{spent} spent") };
        Self::BudgetExceeded { spent, reset: budget.on_reset(&request.config.zone), budget }
    }
}

impl SpendLimits {
    pub fn new(ledger: Arc<Ledger>) -> Self {
        let warnings = Arc::new(Warnings::new(ledger.clone()));
        Self { ledger, holder: short_id(), queues: cache::of_count(MOST_QUEUES), warnings }
    }

    /// Admits a request while any money is free, so a limit is passed by one request at most.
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

    /// Renews this process's reservations and its knowledge of the balances, and posts warnings, for as long as the proxy
    /// runs.
    pub async fn keep_up(&self) {
        // The store has reported a fault, and the next try comes in time.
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
        // The account that is surest to stand in the way is named.
        match denials.into_iter().min_by_key(|&(is_unspent, has_room, ..)| (is_unspent, has_room)) {
            Some((.., account, spent)) if !answer.is_granted => Err(Denial::of(account, request, spent)),
            _ => Ok(()),
        }
    }

    fn admit_without_store(&self, request: &SpendRequest<'_>, accounts: &[Account]) -> Result<(), Denial> {
        let balances = self.snapshots(accounts, request.on_behalf_of).into_iter().map(Snapshot::without_store);
        let is_full = |(account, balance): &(&Account, Balance)| balance.committed() >= account.limit;
        let full = accounts.iter().zip(balances).filter(is_full);
        match full.map(|(account, balance)| Denial::of(account, request, balance.spent)).min_by_key(Denial::is_passing)
        {
            Some(denial) if !denial.is_passing() => Err(denial),
            _ if request.config.store_outage == Outage::Refuse => Err(Denial::StoreDown),
            denial => denial.map_or(Ok(()), Err),
        }
    }

    fn snapshots(&self, accounts: &[Account], apart_from: Option<&str>) -> Vec<Snapshot> {
        let balances = self.ledger.balances();
        accounts.iter().map(|account| balances.snapshot(&account.key, apart_from)).collect()
    }

    /// While booking lags, the reservations of ended round-trips are all that other processes know of their cost.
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

    /// An outage must find a balance also for a client that has not called this process.
    async fn refresh_balances(&self) -> store::Result<()> {
        let roster = self.ledger.roster();
        let accounts = blocking_if(roster.stored.keys.len() > BALANCES_PER_QUERY, || budgets::dated_accounts(&roster));
        for accounts in accounts.chunks(BALANCES_PER_QUERY) {
            let snapshots = self.snapshots(accounts, None);
            let keys = accounts.iter().map(|account| account.key.clone()).collect();
            let stored = accounts::spent(&mut self.ledger.store().connect_for_reserving().await?, keys).await?;
            for (account, snapshot) in accounts.iter().zip(snapshots) {
                let stored = stored.get(&account.key).copied().unwrap_or_default();
                // Idle clients must not crowd out the balances of the others.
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

    /// Of the limits that apply, the one that has the least left.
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
    /// The round-trip has been recorded by now.
    fn drop(&mut self) {
        self.budgets().iter().for_each(|budget| self.warnings.observe(budget));
        let mut balances = self.ledger.balances();
        self.accounts.iter().for_each(|account| balances.release(&self.trip, &account.key));
    }
}
