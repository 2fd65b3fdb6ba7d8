//! A tariff holds all of one model's prices, and prices the lines of a bill.

use pleat_strategies::Tokens;

use crate::prices::{Money, Prices, Rate};
use crate::time::Millis;
use crate::{Charge, Terms, Usage};

/// Anthropic's price factors for fast mode and for regional inference. The usage says that they apply, but not how
/// large they are.
const FAST_MODE: f64 = 2.0;
const ONE_REGION: f64 = 1.1;
/// Anthropic and OpenAI both charge $10 for a thousand searches.
const USUAL_WEB_SEARCH: Money = Money(10_000_000);
/// The service tiers that have a price other than the standard one, wherever they are offered.
const SPECIAL_SERVICES: [&str; 8] =
    ["priority", "flex", "batch", "scale", "ultrafast", "balanced", "performance", Terms::PROVISIONED];

#[derive(Debug, Clone, PartialEq)]
pub struct Tariff {
    pub tiers: Vec<Tier>,
    pub extras: Extras,
}

/// The prices of text for one service tier, prompt length and period.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Tier {
    /// The name of the service tier, which is empty for the standard one.
    pub service: String,
    /// The tier applies to the whole of any request whose prompt is longer than this.
    pub above: Tokens,
    /// The time at which this tier replaces all earlier ones, or 0 for the first tiers.
    pub since: Millis,
    pub prices: Prices,
}

/// The prices of everything other than text. The rates are those of the standard tier.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Extras {
    /// The fee for one search by the provider's own tool.
    pub web_search: Option<Money>,
    /// Whether that fee is charged once for a reply, however many searches it made.
    pub bills_searches_once: bool,
    /// The rates are in the order of [`MediaTokens::parts`](crate::MediaTokens::parts).
    pub media: [Option<Rate>; 4],
    /// The factor on all tokens at a regional endpoint.
    pub regional: Option<f64>,
    /// Whether prices are lower at some hours, which pleat does not model.
    pub has_off_peak: bool,
}

/// The prices that the operator has set for a model.
#[derive(Debug, Clone, Copy, Default)]
pub struct OwnPrices {
    /// The rates are in the order of [`Prices::parts`].
    pub rates: [Option<Rate>; 5],
    /// The discount, from 0 to 1.
    pub discount: f64,
}

/// The price of a charge.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PricedCharge {
    pub cost: Money,
    /// Whether the charge has a part for which the tariff has no price.
    pub is_incomplete: bool,
}

impl Tariff {
    /// A tariff of these tiers, or `None` if there are none.
    pub fn new(tiers: Vec<Tier>) -> Option<Self> {
        (!tiers.is_empty()).then(|| Self { tiers, extras: Extras::default() })
    }

    pub fn flat(prices: Prices) -> Self {
        Self { tiers: vec![Tier { prices, ..Tier::default() }], extras: Extras::default() }
    }

    pub fn changes_over_time(&self) -> bool {
        self.tiers.iter().any(|tier| tier.since > 0)
    }

    /// The tariff with only the tiers that are in force at this time.
    pub fn at(&self, time: Millis) -> Self {
        let since = self.tiers.iter().map(|tier| tier.since).filter(|&since| since <= time).max().unwrap_or(0);
        let in_force = self.tiers.iter().filter(|tier| tier.since == since);
        Self { tiers: in_force.map(|tier| Tier { since: 0, ..tier.clone() }).collect(), extras: self.extras }
    }

    /// The first tiers, with all prices multiplied.
    pub fn scaled_first_tiers(&self, factor: f64) -> Vec<Tier> {
        self.at(0).map(|_, rate| rate.times(factor)).tiers
    }

    /// The prices of text in the first tiers. A service that the tariff does not know is priced as the standard one.
    pub fn prices(&self, service: &str, prompt: Tokens) -> Prices {
        self.own_prices(service, prompt).or_else(|| self.own_prices("", prompt)).unwrap_or_default()
    }

    /// The cost of `usage`, which is part of a round-trip whose whole prompt has `prompt` tokens.
    pub fn token_cost(&self, terms: &Terms, prompt: Tokens, usage: &Usage) -> Money {
        self.prices(&terms.service, prompt).cost(usage).times(self.surcharge(terms))
    }

    /// The cost of a charge's tokens and searches.
    pub fn quote(&self, charge: &Charge) -> PricedCharge {
        let Charge { usage, terms, media, .. } = charge;
        let prices = self.prices(&terms.service, usage.prompt());
        let standard = self.prices("", 0);
        let text_rates = |prices: &Prices| [prices.input, prices.cache_read, prices.output, prices.output];
        let mut cost = prices.cost(usage);
        let mut is_incomplete = charge.has_unpriced_tool || self.extras.has_off_peak;
        for (part, tokens) in media.within(usage).parts().into_iter().enumerate().filter(|&(_, tokens)| tokens > 0) {
            let as_text = text_rates(&prices)[part];
            let by_tier = as_text.over(text_rates(&standard)[part]).unwrap_or(1.0);
            let own = self.extras.media[part].map(|rate| rate.times(by_tier));
            cost = cost - as_text.cost(tokens) + own.unwrap_or(as_text).cost(tokens);
            is_incomplete |= own.is_none();
        }
        let searches = if self.extras.bills_searches_once { charge.web_searches.min(1) } else { charge.web_searches };
        let fees = self.extras.web_search.unwrap_or(USUAL_WEB_SEARCH).times(searches as f64).capped();
        is_incomplete |= searches > 0 && self.extras.web_search.is_none();
        is_incomplete |= SPECIAL_SERVICES.contains(&service_name(&terms.service))
            && self.own_prices(&terms.service, usage.prompt()).is_none();
        PricedCharge { cost: cost.times(self.surcharge(terms)) + fees, is_incomplete }
    }

    fn own_prices(&self, service: &str, prompt: Tokens) -> Option<Prices> {
        let applies = |tier: &&Tier| {
            tier.since == 0 && tier.service == service_name(service) && (tier.above == 0 || prompt > tier.above)
        };
        self.tiers.iter().filter(applies).max_by_key(|tier| tier.above).map(|tier| tier.prices)
    }

    fn surcharge(&self, terms: &Terms) -> f64 {
        let by_endpoint = self.extras.regional.filter(|_| terms.has_regional_endpoint);
        let regional = by_endpoint.or(terms.is_regional.then_some(ONE_REGION));
        regional.unwrap_or(1.0) * if terms.is_fast { FAST_MODE } else { 1.0 }
    }

    fn map(&self, change: impl Fn(usize, Rate) -> Rate) -> Self {
        let tiers = self.tiers.iter().map(|tier| Tier { prices: tier.prices.map(&change), ..tier.clone() });
        Self { tiers: tiers.collect(), extras: self.extras }
    }
}

/// OpenAI has two names for one tier.
fn service_name(service: &str) -> &str {
    if service == "fast" { "priority" } else { service }
}

impl Extras {
    fn with_media_times(self, factor: f64) -> Self {
        Self { media: self.media.map(|rate| rate.map(|rate| rate.times(factor))), ..self }
    }
}

impl OwnPrices {
    pub fn exactly(prices: Prices) -> Self {
        Self { rates: prices.parts().map(Some), discount: 0.0 }
    }

    pub fn has_rates(&self) -> bool {
        self.rates.iter().any(Option::is_some)
    }

    /// Whether these prices are enough to price a model that the catalogue lacks.
    pub fn are_enough(&self) -> bool {
        Prices::from_parts(self.rates).is_some()
    }

    /// Applies these prices to `base`. A price that is not set keeps its ratio to the input price, and each tier keeps
    /// its ratio to the standard one.
    pub fn applied_to(&self, base: Option<&Tariff>) -> Option<Tariff> {
        let has_ratios = |base: &&Tariff| base.prices("", 0).input != Rate::default();
        let tariff = match (base.filter(has_ratios), Prices::from_parts(self.rates)) {
            (None, Some(own)) => Tariff::flat(own),
            _ if self.has_rates() => self.scale(&base?.at(0)),
            _ => base?.clone(),
        };
        let share = 1.0 - self.discount;
        let web_search = tariff.extras.web_search.map(|fee| fee.times(share));
        let extras = Extras { web_search, ..tariff.extras.with_media_times(share) };
        Some(Tariff { extras, ..tariff.map(|_, rate| rate.times(share)) })
    }

    /// Scales `base` to these prices. They hold at every hour and endpoint, because the operator has stated what they
    /// pay.
    fn scale(&self, base: &Tariff) -> Tariff {
        let standard = base.prices("", 0).parts();
        let own_factor = |part: usize| self.rates[part]?.over(standard[part]);
        let input_factor = own_factor(0).unwrap_or(1.0);
        let scaled = base.map(|part, rate| match own_factor(part) {
            Some(factor) => rate.times(factor),
            None => self.rates[part].unwrap_or(rate.times(input_factor)),
        });
        let extras = Extras { has_off_peak: false, regional: None, ..base.extras.with_media_times(input_factor) };
        Tariff { extras, ..scaled }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::MediaTokens;

    fn tier(service: &str, above: Tokens, since: Millis, usd: f64) -> Tier {
        let rate = Some(Rate::per_million(usd));
        let prices = Prices::from_parts([rate, rate, None, None, None]).unwrap();
        Tier { service: service.into(), above, since, prices }
    }

    #[test]
    fn the_whole_prompt_picks_the_tier_and_an_unknown_service_is_standard() {
        let tiers = vec![tier("", 0, 0, 1.0), tier("", 200_000, 0, 2.0), tier("flex", 0, 0, 0.5)];
        let tariff = Tariff::new(tiers).unwrap();
        let input = |(service, prompt)| tariff.prices(service, prompt).input.usd_per_million();
        assert_eq!([("", 200_000), ("", 200_001), ("flex", 10), ("new", 10)].map(input), [1.0, 2.0, 0.5, 1.0]);
    }

    #[test]
    fn a_change_of_price_takes_effect_at_its_time_and_leaves_own_prices_alone() {
        let tariff = Tariff::new(vec![tier("", 0, 0, 1.0), tier("", 0, 500, 2.0)]).unwrap();
        let input = |tariff: &Tariff, time| tariff.at(time).prices("", 0).input.usd_per_million();
        assert_eq!([499, 500].map(|time| input(&tariff, time)), [1.0, 2.0]);
        let own = OwnPrices { rates: [Some(Rate::per_million(0.7)), None, None, None, None], discount: 0.0 };
        assert_eq!(input(&own.applied_to(Some(&tariff)).unwrap(), 500), 0.7);
        let discounted = OwnPrices { discount: 0.25, ..OwnPrices::default() };
        assert_eq!(input(&discounted.applied_to(Some(&tariff)).unwrap(), 500), 1.5);
    }

    #[test]
    fn sound_has_its_own_rate_in_each_tier_and_without_one_the_quote_is_incomplete() {
        let mut tariff = Tariff::new(vec![tier("", 0, 0, 1.0), tier("flex", 0, 0, 0.5)]).unwrap();
        let charge = Charge {
            usage: Usage { input: 1_000_000, ..Usage::default() },
            media: MediaTokens { audio_input: 3_000_000, ..MediaTokens::default() },
            terms: Terms { service: "flex".into(), ..Terms::default() },
            ..Charge::default()
        };
        assert_eq!(tariff.quote(&charge), PricedCharge { cost: Money::from_usd(0.5), is_incomplete: true });
        tariff.extras.media[0] = Some(Rate::per_million(8.0));
        assert_eq!(tariff.quote(&charge), PricedCharge { cost: Money::from_usd(4.0), is_incomplete: false });
    }
}
