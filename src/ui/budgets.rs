//! The table of spending limits and the amounts left.

use minijinja::{Value, context};

use super::PageSources;
use super::view::{View, query_of};
use crate::spend::{BudgetStatus, Period, budgets};
use crate::store::{Connection, Result};

/// Reads the view's daily and monthly limits. A client's own page lists the tightest first, and the operator's lists
/// the most used first.
pub(super) async fn read(
    connection: &mut Connection<'_>,
    sources: &PageSources<'_>,
    view: &View<'_>,
) -> Result<Vec<BudgetStatus>> {
    match view.own_client.map(|name| sources.roster.client(name)) {
        Some(Some(client)) => budgets::of_client(connection, client, None, view.zone).await,
        Some(None) => Ok(Vec::new()),
        None => {
            let mut all = budgets::of_everyone(connection, sources.roster).await?;
            all.retain(|budget| is_shown(budget, view));
            Ok(all)
        }
    }
}

pub(super) fn is_shown(BudgetStatus { account, .. }: &BudgetStatus, view: &View<'_>) -> bool {
    view.shows(account.client.as_deref().unwrap_or_default(), account.team.as_deref().unwrap_or_default())
}

/// Formats the table's rows. The amounts in a row have as many decimals as its limit needs.
pub(super) fn rows(budgets: &[BudgetStatus], view: &View<'_>) -> Vec<Value> {
    let row = |budget: &BudgetStatus| {
        let digits = budget.account.limit.digits_of_limit();
        let [limit, spent, left] = [budget.account.limit, budget.spent, budget.left()].map(|it| it.text(digits));
        context! {
            client => budget.account.client,
            team => budget.account.team,
            period => budget.period(),
            link => view.own_client.is_none().then(|| link(budget)),
            limit,
            spent,
            left,
            used => budget.used(),
            is_near_limit => budget.is_near_limit(),
            is_blocked => budget.is_used_up(),
            resets => budget.account.resets.map(|at| view.minute_text(at)),
        }
    };
    budgets.iter().map(row).collect()
}

/// The link to the spend that counts against a limit. A session may be named after a conversation, so its link is a
/// search that finds either.
fn link(BudgetStatus { account, .. }: &BudgetStatus) -> String {
    let team = ("team", account.team.as_deref().unwrap_or_default());
    let owner = account.client.as_deref().map_or(team, |client| ("client", client));
    match account.period {
        Period::Daily => query_of([owner, ("range", "today")]),
        Period::Monthly => query_of([owner, ("range", "this month")]),
        Period::Run => String::new(),
        Period::Session => {
            let search = ("search", account.session.as_deref().unwrap_or_default());
            format!("ui/conversations{}", query_of([owner, search, ("range", "all")]))
        }
    }
}
