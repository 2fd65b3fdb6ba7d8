//! The overview's card for subscriptions, which shows how full each usage window is and who filled it.

use std::collections::BTreeMap;

use minijinja::{Value, context};
use pleat_wire::prices::Money;

use super::PageSources;
use super::view::View;
use crate::runtime::now;
use crate::spend::{Dimension, Selection, WindowKey, WindowUse};
use crate::store::Connection;

const MAX_WINDOWS: usize = 12;
const MAX_USERS: usize = 4;

/// The fullest windows of the clients that the view shows.
pub(super) async fn read(
    connection: &mut Connection<'_>,
    sources: &PageSources<'_>,
    view: &View<'_>,
) -> anyhow::Result<Vec<Value>> {
    let all = sources.plans.read(connection, now()).await?;
    let mut shown: Vec<_> = all.iter().filter(|(key, _)| view.shows_client(&key.client, sources.roster)).collect();
    shown.sort_by(|(_, one), (_, other)| other.used.total_cmp(&one.used));
    let row = |(key, window): (&WindowKey, &WindowUse)| {
        let is_other_account =
            |it: &WindowKey| (&it.client, &it.plan) == (&key.client, &key.plan) && it.account != key.account;
        context! {
            client => sources.roster.has_named_clients().then_some(&key.client),
            plan => key.plan,
            account => all.keys().any(is_other_account).then_some(&key.account),
            name => key.name,
            used => window.used,
            resets => view.minute_text(window.resets_at),
            read => view.minute_text(window.read_at),
            projects => largest_users(view, window, Dimension::Project, &window.projects),
            sessions => largest_users(view, window, Dimension::Session, &window.sessions),
            elsewhere => window.share_elsewhere(),
        }
    };
    Ok(shown.into_iter().take(MAX_WINDOWS).map(row).collect())
}

fn largest_users(view: &View<'_>, window: &WindowUse, by: Dimension, costs: &BTreeMap<String, Money>) -> Value {
    let costs = WindowUse::ranked(costs);
    let (shown, rest) = costs.split_at(MAX_USERS.min(costs.len()));
    let rows = shown.iter().map(|&(name, cost)| {
        context! { name => Selection::shown(name), link => view.link_to_name(by, name), share => window.share_of(cost) }
    });
    let share_of_rest = window.share_of(rest.iter().map(|(_, cost)| *cost).sum());
    context! { rows => rows.collect::<Vec<_>>(), more => rest.len(), share_of_rest }
}
