//! Prices past round-trips again, after a correction to the prices.

use std::collections::BTreeMap;
use std::ops::Range;

use super::booking::{Changes, LEDGER_LOCK};
use super::report::read_trip;
use super::{PriceList, RoundTrip, Totals, accounts};
use crate::models::Pricing;
use crate::prices::Money;
use crate::runtime::Millis;
use crate::store::{Result, Row, Store};
use crate::wire::Charge;

/// Each batch is a transaction, so that a running proxy never waits for long.
const BATCH: i64 = 500;

pub struct Repricing<'a> {
    pub during: Range<Millis>,
    /// Only this model's round-trips.
    pub model: Option<&'a str>,
    /// Today's prices for a model of this name, at the upstream of this record.
    pub pricing: &'a (dyn Fn(&RoundTrip, &str) -> Option<Pricing> + Sync),
    pub is_preview: bool,
}

/// The sums of one model's round-trips that change.
#[derive(Default)]
pub struct Correction {
    pub before: Totals,
    pub after: Totals,
    /// How many are records of the first release, which kept only their tokens.
    pub from_tokens_alone: u64,
}

impl Repricing<'_> {
    /// Returns the corrections by model. If it is stopped half way, it can simply be run again.
    pub async fn run(&self, store: &Store) -> Result<BTreeMap<String, Correction>> {
        let mut corrections: BTreeMap<String, Correction> = BTreeMap::new();
        let mut connection = store.connect().await?;
        let mut last = (self.during.start, String::new());
        loop {
            connection.begin(LEDGER_LOCK).await?;
            let sql = "SELECT body, at, id FROM trips WHERE at >= $1 AND (at > $1 OR id > $2) AND at < $3
                       ORDER BY at, id LIMIT $4";
            let values = [last.0.into(), last.1.as_str().into(), self.during.end.into(), BATCH.into()];
            let read = |row: &Row| Ok((read_trip(row)?, (row.get(1)?, row.get(2)?)));
            let batch = connection.query(sql, &values, read).await?;
            let mut changes = Changes::default();
            for old in batch.iter().filter_map(|(trip, _)| trip.as_ref()) {
                let Some(new) = self.priced_again(old) else { continue };
                let correction = corrections.entry(old.model.clone()).or_default();
                correction.before += Totals::of(old);
                correction.after += Totals::of(&new);
                correction.from_tokens_alone += u64::from(old.charges.is_none());
                if !self.is_preview {
                    changes.replace(&mut connection, old, &new).await?;
                    let difference = new.cost.unwrap_or_default().0 - old.cost.unwrap_or_default().0;
                    accounts::correct(&mut connection, &new, Money(difference)).await?;
                }
            }
            changes.write(&mut connection).await?;
            connection.commit().await?;
            let Some((_, position)) = batch.last() else { return Ok(corrections) };
            last.clone_from(position);
        }
    }

    /// `None` if nothing changes. A known cost never gives way to an unknown one.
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
        let cost = new.cost?;
        if old.charges.is_none() {
            new.charges = None;
            // The usage behind its saving was not kept.
            let factor = old.cost.filter(|before| before.0 > 0).map_or(0.0, |before| cost.usd() / before.usd());
            new.saved = if new.saved == Money(0) { old.saved.times(factor) } else { new.saved };
        }
        let is_billed = old.usage != Default::default();
        (is_billed && (new.cost != old.cost || new.price_is_estimated != old.price_is_estimated)).then_some(new)
    }
}
