//! The page `/me`, which shows one client what it has spent and has left, as HTML or JSON.

use minijinja::{Value, context};
use pleat_wire::time::Millis;
use serde_json::json;

use super::list::PER_PAGE;
use super::timeline::Timeline;
use super::view::View;
use super::{Page, PageSources, budgets, list, render, totals};
use crate::calendar::ALL_TIME;
use crate::config::{Client, NameList, Rules};
use crate::runtime::now;
use crate::spend::conversations::{FoundConversations, NAMED_BY};
use crate::spend::report::{self, Group, Report, ReportQuery};
use crate::spend::{BudgetStatus, Dimension, Selection, export};

const BROKEN_DOWN_BY: [Dimension; 2] = [Dimension::Model, Dimension::Project];
/// The note that a client sees about ledger damage. The operator's version is not shown, because it can name files.
const ON_LOSSES: &str = "The ledger has been damaged, so some spend may be missing here. Ask the operator.";

pub struct Visitor<'a> {
    pub client: &'a Client,
    pub key_expires: Option<Millis>,
    pub wants_json: bool,
}

/// The data behind both the HTML and the JSON.
struct OwnSpend<'a> {
    visitor: &'a Visitor<'a>,
    view: &'a View<'a>,
    budgets: Vec<BudgetStatus>,
    report: Report,
    conversations: FoundConversations,
    notes: Vec<String>,
}

pub(super) async fn page(sources: &PageSources<'_>, view: &View<'_>, visitor: &Visitor<'_>) -> anyhow::Result<Page> {
    let page = view.number("page")?.unwrap_or(1);
    let listing = list::listing(view, (page - 1) * PER_PAGE, PER_PAGE)?;
    let connection = &mut sources.store.connect().await?;
    let conversations = listing.read(connection).await?;
    let has_losses = !report::loss_notes(connection, &view.selection).await?.is_empty();
    let own = OwnSpend {
        visitor,
        view,
        budgets: budgets::read(connection, sources, view).await?,
        report: ReportQuery::new(&view.selection, view.zone, &BROKEN_DOWN_BY).ask(connection).await?,
        notes: conversations.note.clone().into_iter().chain(has_losses.then(|| ON_LOSSES.to_owned())).collect(),
        conversations,
    };
    if visitor.wants_json {
        return Ok(Page::json(&own.json()));
    }
    let timeline = Timeline::new(view, report::ledger_start(connection).await?.unwrap_or_else(now));
    let query = ReportQuery { step: Some(timeline.unit), ..ReportQuery::new(&view.selection, view.zone, &[]) };
    let chart = timeline.chart(&query.ask(connection).await?.groups, &own.report.total()).render()?;
    let page_link = |page: usize| view.link(&[("page", &page.to_string())]) + "#conversations";
    let values = context! {
        chart,
        chart_csv_link => timeline.csv_link(),
        previous => (page > 1).then(|| page_link(page - 1)),
        next => (page * PER_PAGE < own.conversations.count).then(|| page_link(page + 1)),
        ..own.values()
    };
    render("me.html", values).map(Page::html)
}

impl OwnSpend<'_> {
    fn values(&self) -> Value {
        let Self { visitor: Visitor { client, key_expires, .. }, view, report, .. } = self;
        let digits = report.total().digits();
        let table = |(position, dimension): (usize, Dimension)| {
            let row = |Group { names, totals: sums, .. }: &Group| {
                context! { name => Selection::shown(&names[0]), link => view.link_to_name(dimension, &names[0]), ..totals(sums, digits) }
            };
            let rows: Vec<Value> = report.by_one(position, dimension).iter().map(row).collect();
            (dimension.name(), context! { rows, csv_link => view.link_to_csv(dimension.name()) })
        };
        context! {
            client => client.name,
            team => client.team_name(),
            key_expires => key_expires.map(|at| view.minute_text(at)),
            session_limit => client.budget.limits.session.map(|limit| limit.to_string()),
            models => self.lists(|rules| &rules.models),
            upstreams => self.lists(|rules| &rules.upstreams),
            budgets => context! { rows => budgets::rows(&self.budgets, view), csv_link => view.link_to_csv("budgets") },
            controls => view.controls(&[], &["page"]),
            total => totals(&report.total(), digits),
            by => BROKEN_DOWN_BY.into_iter().enumerate().map(table).collect::<Value>(),
            conversations => list::rows(view, &self.conversations.listed, digits),
            conversation_count => self.conversations.count,
            csv_link => view.link_to_csv("conversations"),
            trips_csv_link => view.get(Dimension::Conversation.name()).map(|_| view.link_to_csv("trips")),
            notes => self.notes,
        }
    }

    fn json(&self) -> serde_json::Value {
        let Self { visitor: Visitor { client, key_expires, .. }, view, report, .. } = self;
        let time = |at| view.zone.rfc_3339(at);
        let conversations = self.conversations.listed.iter().map(|it| {
            let mut row = export::json_row(&NAMED_BY, &Group { names: it.names.to_vec(), start: 0, totals: it.totals });
            row.insert("name".to_owned(), it.names[0].clone().into());
            row.insert("last_at".to_owned(), time(it.latest).into());
            row
        });
        let during = &view.selection.during;
        json!({
            "client": client.name,
            "team": client.team_name(),
            "key_expires_at": key_expires.map(time),
            "limits": self.budgets.iter().map(|budget| budget.figures(view.zone)).collect::<Vec<_>>(),
            "session_limit_usd": client.budget.limits.session.map(|limit| limit.usd()),
            "model_lists": self.lists(|rules| &rules.models),
            "upstream_lists": self.lists(|rules| &rules.upstreams),
            "since": (during.start != ALL_TIME.start).then(|| time(during.start)),
            "until": (during.end != ALL_TIME.end).then(|| time(during.end)),
            "time_zone": view.zone.name(),
            "total": export::json_figures(&report.total()),
            "rows": report.groups.iter().map(|group| export::json_row(&BROKEN_DOWN_BY, group)).collect::<Vec<_>>(),
            "conversation_count": self.conversations.count,
            "conversations": conversations.collect::<Vec<_>>(),
            "notes": self.notes,
        })
    }

    /// The allow lists of the team and of the client, where they exist. A name is allowed only if it is on each.
    fn lists(&self, of: fn(&Rules) -> &Option<NameList>) -> Vec<&[String]> {
        self.visitor.client.rules().filter_map(|(_, rules)| Some(&of(rules).as_ref()?.patterns[..])).collect()
    }
}
