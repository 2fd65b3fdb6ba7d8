//! `pleat report`: its flags and filters.

mod each;
mod reprice;
mod sums;

use std::sync::Arc;

use clap::Args;

use super::ledger::{self, TimeFlags};
use super::table::plain;
use crate::config::{Config, FileFlags};
use crate::spend::{Dimension, Selection};

pub const FILTERS: &str = "Repeat a filter to match any of several values. \"(none)\" matches an unset value.";

pub const EXAMPLES: &str = "\
Examples:
  pleat report --by client,model --during 'last month'    Spend per person per model
  pleat report --by hour --during today --client ci       Find the hour when spend jumped
  pleat report --each --during 2026-11 --csv              Every round-trip, for finance";

#[derive(Args)]
pub struct ReportArguments {
    /// Group by these fields; separate several with commas
    #[arg(long, default_value = "day", value_delimiter = ',', ignore_case = true, value_name = "WHAT")]
    by: Vec<Dimension>,
    /// List every round-trip instead, as CSV or, with --json, as JSON lines
    #[arg(long, conflicts_with_all = ["by", "tool"])]
    each: bool,
    /// Print JSON
    #[arg(long, conflicts_with = "csv")]
    json: bool,
    /// Print CSV
    #[arg(long)]
    csv: bool,
    /// Recalculate past costs at today's prices, for all models or for this one
    #[arg(long, value_name = "MODEL", num_args = 0..=1, conflicts_with_all = ["json", "csv", "by", "each", "tool"])]
    reprice: Option<Option<String>>,
    /// Write what --reprice shows to the ledger and the budgets
    #[arg(long, requires = "reprice")]
    apply: bool,
    #[command(flatten)]
    time: TimeFlags,
    #[command(flatten)]
    filters: Filters,
    #[command(flatten)]
    places: FileFlags,
}

#[derive(Args)]
#[command(next_help_heading = "Filters")]
struct Filters {
    /// Only this model
    #[arg(long, value_name = "NAME")]
    model: Vec<String>,
    /// Only this client
    #[arg(long, value_name = "NAME")]
    client: Vec<String>,
    /// Only what was spent in this team
    #[arg(long, value_name = "NAME")]
    team: Vec<String>,
    /// Only this harness
    #[arg(long, value_name = "NAME")]
    harness: Vec<String>,
    /// Only this project
    #[arg(long, value_name = "NAME")]
    project: Vec<String>,
    /// Only this strategy
    #[arg(long, value_name = "NAME")]
    strategy: Vec<String>,
    /// Only this tag
    #[arg(long, value_name = "NAME")]
    tag: Vec<String>,
    /// Only this upstream
    #[arg(long, value_name = "NAME")]
    upstream: Vec<String>,
    /// Only requests of this kind; `--by kind` lists the kinds
    #[arg(long, value_name = "NAME")]
    kind: Vec<String>,
    /// Only what is billed by the token (api), or what a subscription covers (plan)
    #[arg(long, value_name = "NAME")]
    billing: Vec<String>,
    /// Only requests that pleat denied for this reason; `--by denial` lists the reasons
    #[arg(long, value_name = "NAME")]
    denial: Vec<String>,
    /// Only cache misses for this reason; `--by miss` lists the reasons
    #[arg(long, value_name = "NAME")]
    miss: Vec<String>,
    /// Only this conversation
    #[arg(long, value_name = "ID")]
    conversation: Vec<String>,
    /// Only this session
    #[arg(long, value_name = "ID")]
    session: Vec<String>,
    /// Only the cost of sending this tool's definition
    #[arg(long, value_name = "NAME")]
    tool: Vec<String>,
}

impl Filters {
    fn narrow(&self, unfiltered: Selection) -> Selection {
        let names = [
            (Dimension::Model, &self.model),
            (Dimension::Client, &self.client),
            (Dimension::Team, &self.team),
            (Dimension::Harness, &self.harness),
            (Dimension::Project, &self.project),
            (Dimension::Strategy, &self.strategy),
            (Dimension::Tag, &self.tag),
            (Dimension::Upstream, &self.upstream),
            (Dimension::Kind, &self.kind),
            (Dimension::Billing, &self.billing),
            (Dimension::Denial, &self.denial),
            (Dimension::Miss, &self.miss),
            (Dimension::Conversation, &self.conversation),
            (Dimension::Session, &self.session),
            (Dimension::Tool, &self.tool),
        ];
        let narrow = |selection: Selection, (dimension, names): (Dimension, &Vec<String>)| {
            selection.with(dimension, names.iter().map(String::as_str))
        };
        names.into_iter().fold(unfiltered, narrow)
    }
}

pub fn run(arguments: &ReportArguments) -> anyhow::Result<()> {
    super::log_only_warnings();
    let config = Arc::new(Config::for_reading(arguments.places.clone())?);
    let zone = arguments.time.zone(&config);
    let selection = arguments.filters.narrow(arguments.time.selection(&config)?);
    selection.check(&arguments.by)?;
    let repeated = arguments.by.iter().enumerate().find(|(index, it)| arguments.by[..*index].contains(it));
    if let Some((_, dimension)) = repeated {
        anyhow::bail!("`{}` appears twice in --by; leave out one", dimension.name());
    }
    let mut export = each::Export::new(&selection, zone, arguments.json);
    ledger::read(&config, async |store| {
        if let Some(model) = &arguments.reprice {
            return super::print(&reprice::run(&config, store, &selection, model.as_deref(), !arguments.apply).await?);
        }
        let mut connection = store.connect().await?;
        if arguments.each {
            export.print(&mut connection).await
        } else {
            super::print(&sums::text(&mut connection, &selection, zone, arguments).await?)
        }
    })
}

/// Explains an empty result, so that a mistyped name does not look like zero spend.
fn explain_empty_result(selection: &Selection) -> Option<String> {
    if selection.filters.contains_key(&Dimension::Denial) {
        return Some("Denied requests have no cost or tokens. To count them, run `pleat report --by denial`.".into());
    }
    let filters = selection.filters.iter().map(|(it, names)| format!("--{} {}", it.name(), plain(&names.join(" or "))));
    let by: Vec<&str> = selection.filters.keys().map(|dimension| dimension.name()).collect();
    (!by.is_empty()).then(|| {
        let filters = filters.collect::<Vec<_>>().join(" and ");
        format!("No round-trip in this range matches {filters}; `pleat report --by {}` lists the values.", by.join(","))
    })
}
