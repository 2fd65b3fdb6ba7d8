//! The overview page, `/`, which shows what was spent, by whom, why it rose and what would lower it.

use minijinja::{Value, context};

use super::timeline::Timeline;
use super::view::{BadAddress, CSV_PARAMETER, View};
use super::{PageSources, alerts, budgets, list, plans, render, totals};
use crate::config::{Config, Roster};
use crate::harness::export_line;
use crate::spend::conversations::{FoundConversations, Listing, Order};
use crate::spend::report::{self, Group, ReportQuery};
use crate::spend::{BudgetStatus, Dimension, Figure, MissAdvice, Selection, Totals};
use crate::store::Connection;
use pleat_engine::MissReason;

/// The number of rows in a table, unless the URL's `all` parameter names that table.
const ROWS: usize = 6;
const MAX_ROWS: usize = 1000;
const CONVERSATIONS: usize = 12;
const BROKEN_DOWN_BY: [Dimension; 11] = [
    Dimension::Team,
    Dimension::Client,
    Dimension::Model,
    Dimension::Project,
    Dimension::Harness,
    Dimension::Tag,
    Dimension::Upstream,
    Dimension::Strategy,
    Dimension::Kind,
    Dimension::Billing,
    Dimension::Miss,
];

struct Tables<'a> {
    view: &'a View<'a>,
    config: &'a Config,
    /// The number of decimals in every amount on the page.
    digits: usize,
}

/// Renders the overview. `origin` is the URL at which the browser reached the proxy.
pub(super) async fn page(sources: &PageSources<'_>, view: &View<'_>, origin: &str) -> anyhow::Result<String> {
    view.selection.check(&[]).map_err(|error| BadAddress(error.to_string()))?;
    let mut connection = sources.store.connect().await?;
    let budgets = budgets::read(&mut connection, sources, view).await?;
    let alerts = alerts::read(&mut connection, sources, view, &budgets).await?;
    let Some(ledger_start) = report::ledger_start(&mut connection).await? else {
        return welcome(sources.roster, origin, &alerts);
    };
    let timeline = Timeline::new(view, ledger_start);
    let question = ReportQuery { step: Some(timeline.unit), ..ReportQuery::new(&view.selection, view.zone, &[]) };
    let over_time = question.ask(&mut connection).await?;
    let total = over_time.total();
    let is_of_tool = view.selection.filters.contains_key(&Dimension::Tool);
    let tables = Tables { view, config: sources.config, digits: total.digits() };
    let breakdown = if is_of_tool {
        context! {}
    } else {
        tables.breakdown(&mut connection, &budgets).await?
    };
    let warnings = sources.notes.said();
    let values = context! {
        controls => view.controls(&[], &["all"]),
        total => totals(&total, total.digits()),
        chart => timeline.chart(&over_time.groups, &total).render()?,
        chart_csv_link => timeline.csv_link(),
        notes => over_time.notes,
        warnings => warnings.iter().rev().take(ROWS).collect::<Vec<_>>(),
        older_warnings => warnings.len().saturating_sub(ROWS),
        alerts,
        plan_windows => plans::read(&mut connection, sources, view).await?,
        is_of_tool,
        ..breakdown
    };
    render("overview.html", values)
}

fn welcome(roster: &Roster, origin: &str, alerts: &Value) -> anyhow::Result<String> {
    let config = &roster.config;
    let upstreams = config.upstreams.iter().map(|upstream| {
        let export = export_line(&upstream.address, &config.base_of(upstream, origin));
        context! { name => upstream.name, address => upstream.address, holds_key => upstream.holds_key(), export }
    });
    let clients: Vec<&str> = roster.clients().filter(|client| client.is_named).map(|client| &*client.name).collect();
    let values = context! {
        alerts,
        upstreams => upstreams.collect::<Vec<_>>(),
        needs_keys => config.needs_keys,
        clients => clients[..clients.len().min(ROWS)],
        more_clients => clients.len().saturating_sub(ROWS),
        team => config.teams.keys().next(),
    };
    render("welcome.html", values)
}

impl Tables<'_> {
    async fn breakdown(&self, connection: &mut Connection<'_>, budgets: &[BudgetStatus]) -> anyhow::Result<Value> {
        let View { selection, zone, .. } = self.view;
        let report = ReportQuery::new(selection, zone, &BROKEN_DOWN_BY).ask(connection).await?;
        let mut by = std::collections::BTreeMap::new();
        for (position, dimension) in BROKEN_DOWN_BY.into_iter().enumerate() {
            let mut groups = report.by_one(position, dimension);
            groups.retain(|group| dimension != Dimension::Miss || !group.names[0].is_empty());
            by.insert(dimension.name(), self.of_groups(dimension, &groups));
        }
        if selection.filters.is_empty() {
            let mut tools = ReportQuery::new(selection, zone, &[Dimension::Tool]).ask(connection).await?.groups;
            tools.retain(|tool| tool.totals[Figure::Calls] == 0);
            by.insert(Dimension::Tool.name(), self.of_groups(Dimension::Tool, &tools));
        }
        let mut denials =
            ReportQuery::new(selection, zone, &[Dimension::Denial, Dimension::Client]).ask(connection).await?.groups;
        denials.retain(|group| group.totals[Figure::Denied] > 0);
        by.insert(Dimension::Denial.name(), self.of_groups(Dimension::Denial, &denials));
        // A reader who has narrowed the view is looking for a cause, so the costliest conversations come first.
        let order = if self.view.is_narrowed() { Order::Spend } else { Order::Latest };
        let listing = Listing { selection, search: "", order, skip: 0, most: CONVERSATIONS };
        let FoundConversations { listed, count, note } = listing.read(connection).await?;
        Ok(context! {
            by,
            breakdown_notes => report.notes,
            budgets => self.of_budgets(budgets),
            conversations => list::rows(self.view, &listed, self.digits),
            conversation_count => count,
            conversation_note => note,
            order => <&str>::from(order),
            csv_link => self.view.link(&[("sort", order.into()), (CSV_PARAMETER, "conversations")]),
            failed_link => self.view.link(&[("sort", Order::Failed.into())]),
            list_link => self.view.link(&[("sort", order.into())]),
        })
    }

    fn of_groups(&self, dimension: Dimension, groups: &[Group]) -> Value {
        let (shown, rest) = self.split(dimension.name(), groups);
        let rows = shown.iter().map(|Group { names, totals: sums, .. }| {
            let link = self.view.link_to_name(dimension, &names[0]);
            let reason = (dimension == Dimension::Miss).then(|| names[0].parse().unwrap_or(MissReason::Unexplained));
            let advice = reason.map(|reason| MissAdvice::on(reason, self.config, sums.has_plan_cost()));
            let (cause, remedy) = advice.map(|advice| (advice.cause, advice.remedy)).unzip();
            let client_link = names.get(1).map(|client| self.view.link_to_name(Dimension::Client, client));
            context! { name => Selection::shown(&names[0]), client => names.get(1), client_link, link, cause, remedy, ..totals(sums, self.digits) }
        });
        let rest_sums: Totals = rest.iter().map(|group| group.totals).sum();
        let more = context! { count => rest.len(), link => self.link_to_all(dimension.name()), ..totals(&rest_sums, self.digits) };
        let table = if dimension == Dimension::Denial { "denial,client" } else { dimension.name() };
        let has_names = groups.iter().any(|group| !group.names[0].is_empty());
        context! { rows => rows.collect::<Vec<_>>(), more, has_names, csv_link => self.view.link_to_csv(table) }
    }

    fn of_budgets(&self, budgets: &[BudgetStatus]) -> Value {
        let (shown, rest) = self.split("budget", budgets);
        let more = context! { count => rest.len(), link => self.link_to_all("budget") };
        context! { rows => budgets::rows(shown, self.view), more, csv_link => self.view.link_to_csv("budgets") }
    }

    /// Splits a table's rows into those that are shown and the rest.
    fn split<'r, Row>(&self, table: &str, rows: &'r [Row]) -> (&'r [Row], &'r [Row]) {
        let most = if self.view.get("all") == Some(table) { MAX_ROWS } else { ROWS };
        rows.split_at(most.min(rows.len()))
    }

    fn link_to_all(&self, table: &str) -> Option<String> {
        (self.view.get("all") != Some(table)).then(|| format!("{}#{table}", self.view.link(&[("all", table)])))
    }
}
