//! The page `/ui/conversations`, which lists, sorts, searches and pages the selected conversations.

use minijinja::{Value, context};
use strum::VariantArray;

use super::view::{BadAddress, CSV_PARAMETER, View};
use super::{PageSources, render, totals};
use crate::spend::conversations::{FoundConversations, ListedConversation, Listing, Order};
use crate::spend::{Dimension, Totals};

pub(super) const PER_PAGE: usize = 50;

pub(super) async fn page(sources: &PageSources<'_>, view: &View<'_>) -> anyhow::Result<String> {
    let page = view.number("page")?.unwrap_or(1);
    let listing @ Listing { search, order, skip, .. } = listing(view, (page - 1) * PER_PAGE, PER_PAGE)?;
    let FoundConversations { listed, count, note } = listing.read(&mut sources.store.connect().await?).await?;

    let own = [("sort", order.into()), ("search", search)];
    let page_link = |page: usize| view.link(&[own[0], own[1], ("page", &page.to_string())]);
    let sort_link = |&order: &Order| (<&str>::from(order), view.link(&[("sort", order.into()), ("search", search)]));
    let digits = listed.iter().map(|it| it.totals).sum::<Totals>().digits();
    let values = context! {
        controls => view.controls(&own, &["sort", "search", "page"]),
        conversations => rows(view, &listed, digits),
        sort_links => Order::VARIANTS.iter().map(sort_link).collect::<Value>(),
        order => <&str>::from(order),
        search,
        csv_link => view.link(&[own[0], own[1], (CSV_PARAMETER, "conversations")]),
        count,
        note,
        skip,
        previous => (page > 1).then(|| page_link(if listed.is_empty() { 1 } else { page - 1 })),
        next => (skip + PER_PAGE < count).then(|| page_link(page + 1)),
    };
    render("list.html", values)
}

/// The query for one page of the view's conversations, with the search and order that its URL asks for.
pub(super) fn listing<'a>(view: &'a View<'_>, skip: usize, most: usize) -> Result<Listing<'a>, BadAddress> {
    view.selection.check(&[Dimension::Conversation]).map_err(|error| BadAddress(error.to_string()))?;
    let order = view.get("sort").map_or(Ok(Order::Latest), read_order)?;
    Ok(Listing { selection: &view.selection, search: view.get("search").unwrap_or_default(), order, skip, most })
}

fn read_order(text: &str) -> Result<Order, BadAddress> {
    let names: Vec<&str> = Order::VARIANTS.iter().map(Into::into).collect();
    text.parse().map_err(|_| BadAddress(format!("invalid value '{text}' for sort: use one of {}", names.join(", "))))
}

pub(super) fn rows(view: &View<'_>, listed: &[ListedConversation], digits: usize) -> Vec<Value> {
    let row = |ListedConversation { names: [id, client, harness, model, project, team], latest, totals: sums }: &ListedConversation| {
        let parameter = if view.own_client.is_some() { Dimension::Conversation.name() } else { "id" };
        let (link, latest) = (view.link(&[(parameter, id)]), view.minute_text(*latest));
        context! { id, client, team, harness, model, project, link, latest, ..totals(sums, digits) }
    };
    listed.iter().map(row).collect()
}
