//! The overview's alerts: who is blocked or near a limit, and whose requests are being denied.

use minijinja::{Value, context};
use pleat_wire::time::{DAY, HOUR};

use super::view::View;
use super::{PageSources, budgets};
use crate::config::DEFAULT_CLIENT;
use crate::runtime::now;
use crate::spend::budgets::sessions_near_limit;
use crate::spend::{BudgetStatus, Denial, DenialCount, Period, recent_denials};
use crate::store::{Connection, Result};

const MAX_SHOWN: usize = 6;

/// Reads the alerts, with the exhausted limits first. They do not depend on the page's time range. `dated` holds the
/// view's daily and monthly limits.
pub(super) async fn read(
    connection: &mut Connection<'_>,
    sources: &PageSources<'_>,
    view: &View<'_>,
    dated: &[BudgetStatus],
) -> Result<Value> {
    let mut limits: Vec<BudgetStatus> = dated.iter().filter(|budget| budget.is_near_limit()).cloned().collect();
    let sessions = sessions_near_limit(connection, sources.roster, now() - DAY).await?;
    limits.extend(sessions.into_iter().filter(|session| budgets::is_shown(session, view)));
    limits.sort_by_key(|budget| !budget.is_used_up());
    let mut denials = recent_denials(connection, now() - HOUR).await?;
    let is_explained = |it: &DenialCount| {
        let team = sources.roster.client(&it.client).and_then(|client| client.team_name());
        let blocks = |BudgetStatus { account, .. }: &BudgetStatus| match &account.client {
            Some(client) => *client == it.client,
            None => account.team.as_deref() == team,
        };
        it.reason == Denial::BUDGET_EXCEEDED && limits.iter().any(|budget| budget.is_used_up() && blocks(budget))
    };
    denials.retain(|denials| view.shows_client(&denials.client, sources.roster) && !is_explained(denials));
    Ok(context! {
        limits => limits.iter().take(MAX_SHOWN).map(|it| of_limit(it, view)).collect::<Vec<_>>(),
        more_limits => limits.len().saturating_sub(MAX_SHOWN),
        denials => denials.iter().take(MAX_SHOWN).map(|it| of_denials(it, view)).collect::<Vec<_>>(),
        more_denials => denials.len().saturating_sub(MAX_SHOWN),
    })
}

/// The client's name for display. The implicit client has none, because its user never named it.
fn named(client: &str) -> &str {
    if client == DEFAULT_CLIENT { "" } else { client }
}

fn of_limit(budget: &BudgetStatus, view: &View<'_>) -> Value {
    let account = &budget.account;
    context! {
        client => account.client.as_deref().map(named),
        kind => account.session.as_ref().map(|_| if account.period == Period::Run { "run" } else { "session" }),
        name => account.session,
        ..budgets::rows(std::slice::from_ref(budget), view).pop().unwrap_or_default()
    }
}

fn of_denials(DenialCount { client, count, latest, message, .. }: &DenialCount, view: &View<'_>) -> Value {
    context! { client => named(client), count, message, time => view.minute_text(*latest) }
}
