//! Pages and charts, shared by the server and the lab's report. They are rendered here, whole, and load nothing from
//! elsewhere. Templates escape every value; only what this module has rendered itself is marked safe.

mod chart;
mod conversation;
mod history;
mod lab;
mod markup;
mod overview;

use std::sync::LazyLock;

use minijinja::{Environment, Value, context};

pub use lab::{LabConversation, LabReport};

use crate::config::Config;
use crate::engine::Engine;
use crate::notes::Notes;
use crate::prices::Money;
use crate::runtime::{Millis, timestamp};
use crate::spend::grouped;
use crate::store::Store;

const STYLE: &str = include_str!("assets/style.css");
const LIVE: &str = include_str!("assets/live.js");
const TEMPLATES: [(&str, &str); 7] = [
    ("base.html", include_str!("templates/base.html")),
    ("parts.html", include_str!("templates/parts.html")),
    ("chart.html", include_str!("templates/chart.html")),
    ("overview.html", include_str!("templates/overview.html")),
    ("conversations.html", include_str!("templates/conversations.html")),
    ("history.html", include_str!("templates/history.html")),
    ("lab.html", include_str!("templates/lab.html")),
];

/// A page or an asset, with its content type.
pub struct Page(pub &'static str, pub String);

/// What the server's pages are made from.
pub struct Sources<'a> {
    pub config: &'a Config,
    pub store: &'a Store,
    pub engine: &'a Engine,
    pub notes: &'a Notes,
}

/// Whether [`page`] answers for this path.
pub fn serves(path: &str) -> bool {
    matches!(path, "/" | "/ui/conversation" | "/ui/live.js")
}

/// `origin` is the URL at which the browser reached the proxy.
pub async fn page(path: &str, query: &str, origin: &str, sources: &Sources<'_>) -> anyhow::Result<Page> {
    let parameter = |name: &str| -> Vec<String> {
        form_urlencoded::parse(query.as_bytes())
            .filter(|(key, _)| key == name)
            .map(|(_, value)| value.into_owned())
            .collect()
    };
    let html = match path {
        "/ui/live.js" => return Ok(Page("text/javascript; charset=utf-8", LIVE.to_owned())),
        "/ui/conversation" => conversation::page(sources, &parameter("id"), parameter("only").is_empty()).await?,
        _ => overview::page(sources, parameter("range").first().map(String::as_str), origin).await?,
    };
    Ok(Page("text/html; charset=utf-8", html))
}

fn render(template: &str, values: Value) -> anyhow::Result<String> {
    static ENVIRONMENT: LazyLock<Result<Environment<'static>, minijinja::Error>> = LazyLock::new(|| {
        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment.add_filter("money", |amount: Option<i64>| {
            amount.map_or("unpriced".to_owned(), |it| Money(it).to_string())
        });
        environment.add_filter("grouped", grouped);
        environment.add_filter("percent", |share: f64, digits: Option<usize>| {
            format!("{:.*}%", digits.unwrap_or(0), share * 100.0)
        });
        environment.add_filter("words", |name: &str| name.replace('_', " "));
        environment.add_filter("time", |at: Millis| timestamp(at).strftime("%b %-d, %H:%M").to_string());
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

/// Totals under the names of their figures, with what templates derive from them.
fn totals(totals: &crate::spend::Totals) -> Value {
    let figures: Value = totals.iter().map(|(figure, sum)| (figure.name(), sum)).collect();
    context! { prompt => totals.prompt(), cache_share => totals.cache_share(), cost_text => totals.cost_text(), saved_text => totals.money_text(crate::spend::Figure::Saved), miss_text => totals.money_text(crate::spend::Figure::MissCost), ..figures }
}
