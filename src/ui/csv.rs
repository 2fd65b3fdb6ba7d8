//! Serves `?csv=TABLE` on any page, which exports one whole table under the page's time range and filters.

use clap::ValueEnum;
use http::StatusCode;

use super::view::{BadAddress, View};
use super::{Page, PageSources, budgets, list};
use crate::spend::conversations::NAMED_BY;
use crate::spend::report::{Group, ReportQuery};
use crate::spend::trips::TripCursor;
use crate::spend::{Dimension, Selection, export};
use crate::store::Connection;

/// The most conversations in one export, because it is built in memory. `pleat report` has no such limit.
const MAX_CONVERSATIONS: usize = 100_000;

/// Exports `table`, which is `budgets`, `conversations`, `trips` or any value of `pleat report --by`.
pub(super) async fn page(sources: &PageSources<'_>, view: &View<'_>, table: &str) -> anyhow::Result<Page> {
    let connection = &mut sources.store.connect().await?;
    let text = match table {
        "budgets" => export::budgets_csv(&budgets::read(connection, sources, view).await?, view.zone)?,
        "conversations" => conversations(connection, view).await?,
        "trips" => trips(connection, view).await?,
        by => sums(connection, view, by).await?,
    };
    Ok(Page { status: StatusCode::OK, content_type: "text/csv; charset=utf-8", text })
}

async fn sums(connection: &mut Connection<'_>, view: &View<'_>, by: &str) -> anyhow::Result<String> {
    let read = |name: &str| {
        let fix = "use budgets, conversations, trips, or any value of `pleat report --by`, such as team,model";
        Dimension::from_str(name.trim(), true).map_err(|_| BadAddress(format!("invalid value '{name}' for csv: {fix}")))
    };
    let mut by: Vec<Dimension> = by.split(',').map(read).collect::<Result<_, _>>()?;
    let mut seen = std::collections::BTreeSet::new();
    by.retain(|dimension| seen.insert(*dimension));
    view.selection.check(&by).map_err(|error| BadAddress(error.to_string()))?;
    let mut report = ReportQuery::new(&view.selection, view.zone, &by).ask(connection).await?;
    report.keep_only_events(&by);
    export::sums_csv(&by, &report.groups)
}

async fn conversations(connection: &mut Connection<'_>, view: &View<'_>) -> anyhow::Result<String> {
    let found = list::listing(view, 0, MAX_CONVERSATIONS)?.read(connection).await?;
    if found.count > MAX_CONVERSATIONS {
        let fix = "choose a shorter time range, or use `pleat report --by conversation --csv`";
        return Err(BadAddress(format!("this view has too many conversations for one file; {fix}")).into());
    }
    let groups = found.listed.into_iter().map(|it| Group { names: it.names.into(), start: 0, totals: it.totals });
    export::sums_csv(&NAMED_BY, &groups.collect::<Vec<_>>())
}

async fn trips(connection: &mut Connection<'_>, view: &View<'_>) -> anyhow::Result<String> {
    let id = view.get(Dimension::Conversation.name());
    let id = id.ok_or_else(|| {
        BadAddress(
            "csv=trips needs conversation=ID; for the round-trips of many conversations, use `pleat report --each`"
                .to_owned(),
        )
    })?;
    let selection = Selection::of_conversation(id).only_of(view.own_client);
    let (mut text, mut cursor) = (export::trips_header()?, TripCursor::new(&selection));
    while let Some(trips) = cursor.next(connection).await? {
        text += &export::trips_csv(&trips, view.zone)?;
    }
    Ok(text)
}
