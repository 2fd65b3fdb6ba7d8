//! Prices past round-trips again, after a correction to the prices.

use std::collections::BTreeMap;

use super::booking::Booking;
use super::trips::TripCursor;
use super::{PriceList, RoundTrip, Selection, Totals};
use crate::calendar::Zone;
use crate::store::{Result, Store};
use pleat_engine::models::Pricing;
use pleat_wire::Charge;

pub struct Repricing<'a> {
    pub selection: &'a Selection,
    /// If this is set, only this model's round-trips are priced again.
    pub model: Option<&'a str>,
    /// Today's prices for a model of this name, at the upstream of this record.
    pub pricing: &'a (dyn Fn(&RoundTrip, &str) -> Option<Pricing> + Sync),
    pub is_preview: bool,
}

/// The totals, before and after, of one model's round-trips whose cost changes.
#[derive(Default)]
pub struct Correction {
    pub before: Totals,
    pub after: Totals,
}

#[derive(Default)]
pub struct Corrections {
    pub by_model: BTreeMap<String, Correction>,
    /// The number of round-trips that are kept as they are, because today's prices would make them less accurate.
    pub left_alone: u64,
}

impl Repricing<'_> {
    /// Reprices the selection. If this is interrupted, it can simply be run again.
    pub async fn run(&self, store: &Store, zone: &Zone) -> Result<Corrections> {
        let mut corrections = Corrections::default();
        let mut cursor = TripCursor::new(self.selection);
        loop {
            let mut booking = Booking::begin(store, zone).await?;
            let Some(batch) = cursor.next(&mut booking.connection).await? else {
                return booking.commit().await.map(|()| corrections);
            };
            for old in &batch {
                let Some(new) = self.priced_again(old) else { continue };
                if !is_better(old, &new) {
                    corrections.left_alone += 1;
                    continue;
                }
                let correction = corrections.by_model.entry(old.model.clone()).or_default();
                correction.before += Totals::of(old);
                correction.after += Totals::of(&new);
                if !self.is_preview {
                    booking.replace(old, &new);
                }
            }
            booking.commit().await?;
        }
    }

    /// The record at today's prices, or `None` if nothing changes.
    fn priced_again(&self, old: &RoundTrip) -> Option<RoundTrip> {
        if old.is_pending()
            || old.api == RoundTrip::UNMETERED_API
            || self.model.is_some_and(|model| !model.eq_ignore_ascii_case(&old.model))
        {
            return None;
        }
        let prices =
            PriceList { requested: (self.pricing)(old, &old.model), of_model: &|name| (self.pricing)(old, name) };
        let mut new = old.clone();
        new.charges.get_or_insert_with(|| vec![Charge { usage: old.usage, ..Charge::default() }]);
        prices.price(&mut new);
        let is_billed = old.usage != Default::default();
        (is_billed && (new.cost != old.cost || new.price_is_estimated != old.price_is_estimated)).then_some(new)
    }
}

/// Whether the new cost is at least as reliable as the old one. A known cost is never replaced by an unknown one, nor
/// an exact price by a related model's. An old record without charges is kept too, because it does not say whether its
/// cost was the provider's own figure, or which tier applied.
fn is_better(old: &RoundTrip, new: &RoundTrip) -> bool {
    let is_as_exact = old.charges.is_some() && (old.price_is_estimated || !new.price_is_estimated);
    new.cost.is_some() && (old.cost.is_none() || is_as_exact)
}
