//! The page `/ui/trip?id=A`, which shows everything that the ledger holds about one round-trip.

use minijinja::{Value, context};

use super::view::{View, query_of};
use super::{PageSources, render, section_rows, sentences, totals};
use crate::config::Config;
use crate::spend::{Dimension, RoundTrip, Totals, trips};

pub(super) async fn page(sources: &PageSources<'_>, view: &View<'_>) -> anyhow::Result<String> {
    let id = view.get("id").unwrap_or_default();
    let mut connection = sources.store.connect().await?;
    let Some(trip) = trips::find(&mut connection, id).await? else { return render("trip.html", context! { id }) };
    let [previous, next] = trips::neighbours(&mut connection, &trip).await?.map(|id| id.map(|id| link_to_id(&id)));
    let day = view.zone.label(crate::calendar::Unit::Day, trip.at);
    let has_name = |dimension: &Dimension| *dimension != Dimension::Miss && !dimension.name_in(&trip).is_empty();
    let names = Dimension::NAMED.into_iter().filter(has_name).map(|dimension| {
        let name = dimension.name_in(&trip);
        let link = match dimension {
            Dimension::Conversation => format!("conversation{}", view.link(&[("id", name)])),
            _ => format!("../{}", view.link(&[("range", &day), (dimension.name(), name)])),
        };
        (dimension.name(), name, link)
    });
    let values = context! {
        trip => shown(view, sources.config, &trip),
        previous,
        next,
        names => names.collect::<Vec<_>>(),
        sections => section_rows(&trip.sections),
        zone => view.zone.name(),
    };
    render("trip.html", values)
}

/// The record, with its time and its amounts as text.
pub(super) fn shown(view: &View<'_>, config: &Config, trip: &RoundTrip) -> Value {
    let sums = Totals::of(trip);
    context! {
        time => view.time_text(trip.at, ", %T"),
        link => link(trip),
        on_miss => sentences::on_miss(trip, config),
        on_cut => sentences::on_cut(trip),
        cut_by => sentences::maker_of_cut(trip),
        total => totals(&sums, sums.digits()),
        ..Value::from_serialize(trip)
    }
}

/// The link to a round-trip's page from another page under `/ui`.
pub(super) fn link(trip: &RoundTrip) -> String {
    link_to_id(&trip.id)
}

fn link_to_id(id: &str) -> String {
    format!("trip{}", query_of([("id", id)]))
}
