//! The pages and charts of the server and of the lab's report. They are rendered whole on the server, and load nothing
//! from other hosts. Templates escape every value, and only markup that this module rendered is marked safe.

mod alerts;
mod budgets;
mod chart;
mod conversation;
mod csv;
mod history;
mod lab;
mod list;
mod markup;
mod me;
mod outcomes;
mod overview;
mod plans;
mod scatter;
mod sentences;
mod timeline;
mod trip;
mod view;

use std::sync::LazyLock;

use http::StatusCode;
use minijinja::{Environment, Value, context};
use pleat_wire::numbers::{counted, grouped};

pub use lab::{LabConversation, LabReport};
pub use me::Visitor;
pub use outcomes::outcomes_page;

use crate::config::{Config, Roster};
use crate::notes::Notes;
use crate::spend::{Figure, PlanUse, Totals};
use crate::store::Store;
use pleat_engine::Engine;
use pleat_wire::prices::Money;
use pleat_wire::tokens::Sections;
use view::{BadAddress, CSV_PARAMETER, View};

/// The script holds no data, so anyone may load it.
pub const SCRIPT_PATH: &str = "/ui/live.js";
const HTML: &str = "text/html; charset=utf-8";
const STYLE: &str = include_str!("assets/style.css");
const SCRIPT: &str = concat!(include_str!("assets/live.js"), include_str!("assets/copy.js"));
const TEMPLATES: [(&str, &str); 22] = [
    ("base.html", include_str!("templates/base.html")),
    ("parts.html", include_str!("templates/parts.html")),
    ("controls.html", include_str!("templates/controls.html")),
    ("alerts.html", include_str!("templates/alerts.html")),
    ("plans.html", include_str!("templates/plans.html")),
    ("chart.html", include_str!("templates/chart.html")),
    ("scatter.html", include_str!("templates/scatter.html")),
    ("welcome.html", include_str!("templates/welcome.html")),
    ("overview.html", include_str!("templates/overview.html")),
    ("list.html", include_str!("templates/list.html")),
    ("conversation.html", include_str!("templates/conversation.html")),
    ("history.html", include_str!("templates/history.html")),
    ("trip.html", include_str!("templates/trip.html")),
    ("bad_address.html", include_str!("templates/bad_address.html")),
    ("login.html", include_str!("templates/login.html")),
    ("client_login.html", include_str!("templates/client_login.html")),
    ("me.html", include_str!("templates/me.html")),
    ("budgets.html", include_str!("templates/budgets.html")),
    ("lab.html", include_str!("templates/lab.html")),
    ("lab_cut.html", include_str!("templates/lab_cut.html")),
    ("lab_run.html", include_str!("templates/lab_run.html")),
    ("outcomes.html", include_str!("templates/outcomes.html")),
];

/// A page or an asset.
pub struct Page {
    pub status: StatusCode,
    pub content_type: &'static str,
    pub text: String,
}

/// The services that the server's pages read from.
pub struct PageSources<'a> {
    pub config: &'a Config,
    pub roster: &'a Roster,
    pub store: &'a Store,
    pub engine: &'a Engine,
    pub plans: &'a PlanUse,
    pub notes: &'a Notes,
}

/// Whether [`page`] answers for this path.
pub fn serves(path: &str) -> bool {
    matches!(path, "/" | "/ui/conversations" | "/ui/conversation" | "/ui/trip")
}

/// Renders the page at a path. `origin` is the URL at which the browser reached the proxy.
pub async fn page(path: &str, query: &str, origin: &str, sources: &PageSources<'_>) -> anyhow::Result<Page> {
    let made = async {
        let view = View::read(query, &sources.config.zone, None)?;
        if let Some(table) = view.get(CSV_PARAMETER) {
            return csv::page(sources, &view, table).await;
        }
        Ok(Page::html(match path {
            "/ui/conversations" => list::page(sources, &view).await?,
            "/ui/conversation" => conversation::page(sources, &view).await?,
            "/ui/trip" => trip::page(sources, &view).await?,
            _ => overview::page(sources, &view, origin).await?,
        }))
    };
    made.await.or_else(|error| bad_address(error, if path == "/" { "./" } else { "../" }))
}

/// Renders a client's own page, which shows nothing of any other client.
pub async fn own_page(visitor: &Visitor<'_>, query: &str, sources: &PageSources<'_>) -> anyhow::Result<Page> {
    let made = async {
        let view = View::read(query, &sources.config.zone, Some(&visitor.client.name))?;
        match view.get(CSV_PARAMETER) {
            Some(table) => csv::page(sources, &view, table).await,
            None => me::page(sources, &view, visitor).await,
        }
    };
    made.await.or_else(|error| match error.downcast_ref::<BadAddress>().filter(|_| visitor.wants_json) {
        Some(fault) => {
            let json = serde_json::json!({"error": {"message": format!("pleat: {fault}")}});
            Ok(Page { status: StatusCode::BAD_REQUEST, ..Page::json(&json) })
        }
        None => bad_address(error, "me"),
    })
}

pub fn script() -> Page {
    Page { status: StatusCode::OK, content_type: "text/javascript; charset=utf-8", text: SCRIPT.to_owned() }
}

/// The page that asks for the admin token, which is served instead of the requested page.
pub fn login(was_wrong: bool) -> anyhow::Result<Page> {
    Ok(Page { status: StatusCode::UNAUTHORIZED, ..Page::html(render("login.html", context! { was_wrong })?) })
}

/// The page that asks for a client's key. `fault` says why the last key was refused.
pub fn client_login(fault: Option<&str>) -> anyhow::Result<Page> {
    Ok(Page { status: StatusCode::UNAUTHORIZED, ..Page::html(render("client_login.html", context! { fault })?) })
}

impl Page {
    fn html(text: String) -> Self {
        Self { status: StatusCode::OK, content_type: HTML, text }
    }

    pub fn json(value: &impl serde::Serialize) -> Self {
        let text = serde_json::to_string(value).unwrap_or_default();
        Self { status: StatusCode::OK, content_type: pleat_wire::JSON_TYPE, text }
    }
}

/// Renders the page for a bad URL, and passes any other error on. `home` is the relative link to the first page.
fn bad_address(error: anyhow::Error, home: &str) -> anyhow::Result<Page> {
    let BadAddress(cause) = error.downcast()?;
    Ok(Page { status: StatusCode::BAD_REQUEST, ..Page::html(render("bad_address.html", context! { cause, home })?) })
}

fn render(template: &str, values: Value) -> anyhow::Result<String> {
    static ENVIRONMENT: LazyLock<Result<Environment<'static>, minijinja::Error>> = LazyLock::new(|| {
        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment.add_filter("grouped", grouped);
        environment.add_filter("counted", |count: u64, noun: &str| counted(count, noun));
        environment.add_filter("percent", |share: f64, digits: Option<usize>| {
            format!("{:.*}%", digits.unwrap_or(0), share * 100.0)
        });
        environment.add_filter("words", |name: &str| name.replace('_', " "));
        TEMPLATES
            .into_iter()
            .try_for_each(|(name, source)| environment.add_template(name, source))
            .map(|()| environment)
    });
    let environment = ENVIRONMENT.as_ref().map_err(|error| anyhow::anyhow!("{error}"))?;
    Ok(environment
        .get_template(template)?
        .render(context! { style => Value::from_safe_string(STYLE.to_owned()), ..values })?)
}

/// The totals as template values, by figure name. `text` holds each amount of money formatted with `digits` decimals.
fn totals(totals: &Totals, digits: usize) -> Value {
    let figures: Value = totals.iter().map(|(figure, sum)| (figure.name(), sum)).collect();
    let amounts = totals.iter().filter(|(figure, _)| figure.is_money());
    let text: Value = amounts.map(|(figure, _)| (figure.name(), totals.money_text(figure, digits))).collect();
    let part = |(name, words, amount): (_, _, Money)| {
        context! { name, words, text => amount.text(digits), share => amount.usd() / totals.money(Figure::Cost).max(amount).usd() }
    };
    let split: Vec<Value> = totals.split().into_iter().map(part).collect();
    context! { text, split, plan_note => totals.plan_note(digits), advice_on_trigger => totals.advice_on_trigger(), prompt => totals.prompt(), cache_share => totals.cache_share(), is_unpriced => totals.is_unpriced(), ..figures }
}

/// The name, tokens and share of each section that is not empty.
fn section_rows(sections: &Sections) -> Vec<(&'static str, u64, f64)> {
    let filled = sections.iter().filter(|(_, tokens)| *tokens > 0);
    filled.map(|(section, tokens)| (section.name(), tokens, tokens as f64 / sections.total() as f64)).collect()
}
