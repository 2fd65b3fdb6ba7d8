//! Where each client and team stands against its limits, for the pages, the metrics, the replies and the warnings.

use pleat_wire::prices::Money;
use pleat_wire::time::Millis;
use serde::{Deserialize, Serialize};

use super::RoundTrip;
use super::accounts::{self, Account, Period, limited_accounts, trip_now};
use crate::calendar::Zone;
use crate::config::{Client, DEFAULT_CLIENT, Roster};
use crate::store::{self, Connection};

/// An account is near its limit once it has spent this share of it.
const NEAR: f64 = 0.8;

#[derive(Debug, Clone)]
pub struct BudgetStatus {
    pub account: Account,
    pub spent: Money,
}

/// A [`BudgetStatus`] as JSON. Another version of pleat may read it, so new fields need defaults.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct BudgetFigures {
    /// `None` for a limit that a team's members share.
    pub client: Option<String>,
    pub team: Option<String>,
    pub period: String,
    pub limit_usd: f64,
    pub spent_usd: f64,
    pub left_usd: f64,
    pub resets_at: Option<String>,
}

impl BudgetStatus {
    pub fn left(&self) -> Money {
        (self.account.limit - self.spent).max(Money(0))
    }

    /// The share of the limit that is spent, up to 1.
    pub fn used(&self) -> f64 {
        if self.is_used_up() { 1.0 } else { self.spent.0 as f64 / self.account.limit.0 as f64 }
    }

    pub fn is_near_limit(&self) -> bool {
        self.spent >= self.account.limit.times(NEAR)
    }

    pub fn is_used_up(&self) -> bool {
        self.spent >= self.account.limit
    }

    /// The period's name for users. A run is bounded by the session limit, and so is called a session.
    pub fn period(&self) -> &'static str {
        if self.account.period == Period::Run { Period::Session } else { self.account.period }.into()
    }

    /// Describes the limit, as in "the daily limit of $5.00 for team 'web'".
    pub fn name(&self) -> String {
        let owner = match (self.account.client.as_deref(), &self.account.team) {
            // Do not mention the default client to a user who has never named any.
            (Some(DEFAULT_CLIENT), _) | (None, None) => String::new(),
            (Some(client), _) => format!(" for client '{client}'"),
            (None, Some(team)) => format!(" for team '{team}'"),
        };
        format!("the {} limit of {}{owner}", self.period(), self.amount_text(self.account.limit))
    }

    /// Formats an amount with as many decimals as the limit has.
    pub fn amount_text(&self, amount: Money) -> String {
        amount.text(self.account.limit.digits_of_limit())
    }

    /// Says when the limit resets.
    pub fn on_reset(&self, zone: &Zone) -> String {
        match self.account.resets {
            Some(at) => format!("it resets at {}", zone.rfc_3339(at)),
            None if self.account.period == Period::Run => "the limit applies to the whole run".to_owned(),
            None => "a resumed session or conversation keeps its spend, and a new one starts at zero".to_owned(),
        }
    }

    pub fn figures(&self, zone: &Zone) -> BudgetFigures {
        BudgetFigures {
            client: self.account.client.clone(),
            team: self.account.team.clone(),
            period: self.period().to_owned(),
            limit_usd: self.account.limit.usd(),
            spent_usd: self.spent.usd(),
            left_usd: self.left().usd(),
            resets_at: self.account.resets.map(|at| zone.rfc_3339(at)),
        }
    }
}

/// Today's and this month's accounts that have a limit.
pub(super) fn dated_accounts(roster: &Roster) -> Vec<Account> {
    let zone = &roster.config.zone;
    let of_teams = roster.teams().map(|team| limited_accounts(None, Some(team), &trip_now("", Some(&team.name)), zone));
    let of_clients =
        roster.clients().map(|it| limited_accounts(Some(it), None, &trip_now(&it.name, it.team_name()), zone));
    of_teams.chain(of_clients).flatten().filter(|account| account.session.is_none()).collect()
}

/// Every daily and monthly limit, the most used first.
pub async fn of_everyone(connection: &mut Connection<'_>, roster: &Roster) -> store::Result<Vec<BudgetStatus>> {
    let mut budgets = read(connection, dated_accounts(roster)).await?;
    budgets.sort_by(|one, other| other.used().total_cmp(&one.used()));
    Ok(budgets)
}

/// The limits that apply to a client, the tightest first. The session limit is included if a `session` is given.
pub async fn of_client(
    connection: &mut Connection<'_>,
    client: &Client,
    session: Option<&str>,
    zone: &Zone,
) -> store::Result<Vec<BudgetStatus>> {
    let trip = RoundTrip { session: session.map(str::to_owned), ..trip_now(&client.name, client.team_name()) };
    let mut accounts = limited_accounts(Some(client), client.team.as_deref(), &trip, zone);
    accounts.retain(|account| account.session.is_none() || session.is_some());
    let mut budgets = read(connection, accounts).await?;
    budgets.sort_by_key(BudgetStatus::left);
    Ok(budgets)
}

/// The sessions and runs that have been active since `since` and are near their limit, most recent first.
pub async fn sessions_near_limit(
    connection: &mut Connection<'_>,
    roster: &Roster,
    since: Millis,
) -> store::Result<Vec<BudgetStatus>> {
    const MAX_READ: i64 = 1000;
    let Some(lowest) = roster.clients().filter_map(|client| client.budget.limits.session).min() else {
        return Ok(Vec::new());
    };
    let sql = "SELECT account, spent FROM accounts WHERE used >= $1 AND spent >= $2
               AND (account LIKE '% session %' OR account LIKE '% run %') ORDER BY used DESC LIMIT $3";
    let values = [since.into(), lowest.times(NEAR).0.into(), MAX_READ.into()];
    let rows: Vec<(String, Money)> =
        connection.query(sql, &values, |row| Ok((row.get(0)?, Money(row.get(1)?)))).await?;
    // Both a client's name and a session's id can contain spaces, so every space is tried as the separator.
    let status = |(key, spent): &(String, Money)| {
        key.match_indices(' ').find_map(|(end, _)| {
            let client = roster.client(&key[..end])?;
            let name = Some(key[end + 1..].split_once(' ')?.1.to_owned());
            let trip = RoundTrip { session: name.clone(), run: name, ..trip_now(&client.name, client.team_name()) };
            let accounts = limited_accounts(Some(client), None, &trip, &roster.config.zone);
            Some(BudgetStatus { account: accounts.into_iter().find(|account| account.key == *key)?, spent: *spent })
        })
    };
    Ok(rows.iter().filter_map(status).filter(BudgetStatus::is_near_limit).collect())
}

async fn read(connection: &mut Connection<'_>, accounts: Vec<Account>) -> store::Result<Vec<BudgetStatus>> {
    let spent = accounts::spent(connection, accounts.iter().map(|account| account.key.clone()).collect()).await?;
    let status =
        |account: Account| BudgetStatus { spent: spent.get(&account.key).copied().unwrap_or_default(), account };
    Ok(accounts.into_iter().map(status).collect())
}
