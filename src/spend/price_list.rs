//! Prices a record's charges, both when it is first recorded and when it is repriced.

use super::cost_split::CostSplit;
use super::{Purpose, RoundTrip};
use pleat_engine::models::{Pricing, Source};
use pleat_wire::prices::Money;
use pleat_wire::time::Millis;
use pleat_wire::{Charge, Reported, Terms, Usage};

/// The prices at one upstream.
pub struct PriceList<'a> {
    /// The prices of the model that the request names.
    pub requested: Option<Pricing>,
    pub of_model: &'a (dyn Fn(&str) -> Option<Pricing> + Sync),
}

/// The prices of the main model's tokens, under one round-trip's terms.
pub struct TokenPrices {
    pricing: Pricing,
    terms: Terms,
    /// The size of the whole prompt, which decides the price tier.
    prompt: u64,
}

impl PriceList<'_> {
    /// Sets the record's cost, its savings and the cost of its cache miss. Returns the prices that applied to the main
    /// model.
    pub fn price(&self, trip: &mut RoundTrip) -> Option<TokenPrices> {
        let charges = trip.charges.as_deref().unwrap_or_default();
        let main = self.main_pricing(trip).map(|pricing| pricing.at(trip.at));
        let costs: Option<Vec<(Money, bool)>> =
            charges.iter().map(|it| self.cost(it, main.as_ref(), trip.at)).collect();
        trip.price_is_estimated = costs.iter().flatten().any(|&(_, is_estimate)| is_estimate);
        trip.cost = costs.map(|costs| costs.iter().map(|&(cost, _)| cost).sum::<Money>().capped());

        let terms = charges.first().map(|charge| charge.terms.clone()).unwrap_or_default();
        let is_waived = charges.first().is_some_and(|charge| charge.is_waived);
        let prices =
            main.filter(|_| !is_waived).map(|pricing| TokenPrices { pricing, terms, prompt: trip.usage.prompt() });
        let cost_of = |usage: Option<Usage>| {
            let priced = prices.as_ref().zip(usage);
            priced.map(|(prices, usage)| prices.pricing.tariff.token_cost(&prices.terms, usage.prompt(), &usage))
        };
        let extra_cost_of =
            |other| cost_of(other).zip(cost_of(Some(trip.usage))).map_or(Money(0), |(other, actual)| other - actual);
        // Without pleat, the harness may also have paid for a summary of its own.
        trip.saved = match trip.purpose {
            Purpose::Call => extra_cost_of(trip.without_pleat) + cost_of(trip.spared_summary).unwrap_or_default(),
            _ => Money(0) - trip.cost.unwrap_or_default(),
        };
        // Under the cost trigger, the summary that the harness has just paid for may not have been needed.
        trip.could_save = cost_of(trip.needless_summary).unwrap_or_default() - extra_cost_of(trip.under_cost_trigger);
        if let Some(miss) = &mut trip.miss {
            let written = miss.tokens.min(trip.usage.cache_write);
            let cache_write_long = written.min(trip.usage.cache_write_long);
            let paid =
                Usage { input: miss.tokens - written, cache_write: written, cache_write_long, ..Usage::default() };
            let if_hit = Usage { cache_read: miss.tokens, ..Usage::default() };
            miss.cost = Money(prices.as_ref().map_or(0, |prices| prices.cost(&paid).0 - prices.cost(&if_hit).0).max(0));
        }
        let miss = trip.miss.map(|miss| (miss.tokens, miss.cost)).unwrap_or_default();
        let priced = prices.as_ref().zip(trip.cost).zip(trip.prompt_parts);
        trip.split =
            priced.map(|((prices, cost), parts)| CostSplit::of(cost, &trip.usage, parts, miss, |it| prices.cost(it)));
        prices
    }

    /// Chooses between the prices of the requested model and of the one that the reply names. The reply may name a
    /// known model behind an alias, or behind a name that is newer than the catalogue. A deployment's name need not
    /// match its model, so there the reply is trusted unless the operator has set a price.
    fn main_pricing(&self, trip: &RoundTrip) -> Option<Pricing> {
        let is_certain = |pricing: &Pricing| match pricing.source {
            Source::Catalogue => !trip.names_deployment,
            _ => !pricing.is_estimate(),
        };
        if trip.reply_model.is_empty() || self.requested.as_ref().is_some_and(is_certain) {
            return self.requested.clone();
        }
        let answered = (self.of_model)(&trip.reply_model);
        if trip.names_deployment {
            // The price of the deployment's namesake is only an estimate, as that of a related model is.
            return answered.or_else(|| Some(Pricing { source: Source::Relative, ..self.requested.clone()? }));
        }
        [answered, self.requested.clone()].into_iter().flatten().min_by_key(Pricing::is_estimate)
    }

    /// Returns the cost of one charge, and whether it is an estimate. A cost that the provider reports overrides any
    /// price.
    fn cost(&self, charge: &Charge, main: Option<&Pricing>, at: Millis) -> Option<(Money, bool)> {
        let fee = match charge.reported {
            Some(Reported::Cost(usd)) => return Some((Money::from_usd(usd).capped(), false)),
            Some(Reported::Fee(usd)) => Money::from_usd(usd).capped(),
            None => Money(0),
        };
        if charge.is_waived {
            return Some((fee, false));
        }
        let other = charge.other_model.as_deref().and_then(self.of_model).map(|pricing| pricing.at(at));
        let is_stand_in = charge.other_model.is_some() && other.is_none();
        let pricing = other.as_ref().or(main)?;
        let priced = pricing.tariff.quote(charge);
        Some((fee + priced.cost, is_stand_in || pricing.is_estimate() || priced.is_incomplete))
    }
}

impl TokenPrices {
    /// The cost of a part of the round-trip's tokens.
    pub fn cost(&self, usage: &Usage) -> Money {
        self.pricing.tariff.token_cost(&self.terms, self.prompt, usage)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    use pleat_wire::prices::{Prices, Rate};
    use pleat_wire::tariff::Tariff;

    /// The dollars of a million input tokens at $2, and whether that is an estimate.
    fn priced(source: Option<Source>, charge: Charge) -> (Option<f64>, bool) {
        let rate = Some(Rate::per_million(2.0));
        let tariff = std::sync::Arc::new(Tariff::flat(Prices::from_parts([rate, rate, None, None, None]).unwrap()));
        let mut trip = RoundTrip::default();
        trip.set_charges(vec![Charge { usage: Usage { input: 1_000_000, ..Usage::default() }, ..charge }]);
        PriceList { requested: source.map(|source| Pricing { tariff, source }), of_model: &|_| None }.price(&mut trip);
        (trip.cost.map(Money::usd), trip.price_is_estimated)
    }

    #[test]
    fn an_unknown_price_is_never_zero_and_a_borrowed_one_is_an_estimate() {
        assert_eq!(priced(Some(Source::Catalogue), Charge::default()), (Some(2.0), false));
        assert_eq!(priced(Some(Source::Relative), Charge::default()), (Some(2.0), true));
        assert_eq!(priced(None, Charge::default()), (None, false));
        let of_other_model = Charge { other_model: Some("unknown".into()), ..Charge::default() };
        assert_eq!(priced(Some(Source::Catalogue), of_other_model), (Some(2.0), true));
    }

    #[test]
    fn a_reported_cost_replaces_the_price_and_a_fee_adds_to_it() {
        let reporting = |reported| Charge { reported: Some(reported), ..Charge::default() };
        assert_eq!(priced(None, reporting(Reported::Cost(0.5))), (Some(0.5), false));
        assert_eq!(priced(Some(Source::Catalogue), reporting(Reported::Fee(0.5))), (Some(2.5), false));
    }
}
