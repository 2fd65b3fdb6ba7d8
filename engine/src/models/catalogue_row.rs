//! One line of the catalogue: a name, a window, an output limit, and then tiers and extras, all separated by tabs.
//!
//! A tier is `service>above@since=input,output,cache read,cache write,long-lived cache write`, and an extra is
//! `+name=number`. Rates are in dollars per million tokens, and the fee for a search is in dollars.

use pleat_strategies::Tokens;
use pleat_wire::prices::{Money, Prices, Rate};
use pleat_wire::tariff::{Extras, Tariff, Tier};

/// The names of the rates in [`Extras::media`], in order.
const MEDIA: [&str; 4] = ["audio_input", "audio_cache_read", "audio_output", "image_output"];

#[derive(Debug, Clone)]
pub struct CatalogueRow {
    pub name: String,
    pub window: Option<Tokens>,
    pub max_output: Option<Tokens>,
    pub tariff: Option<Tariff>,
}

impl CatalogueRow {
    pub(super) fn parse(line: &str) -> Option<Self> {
        let mut fields = line.split('\t');
        let name = fields.next()?.to_owned();
        let tokens = |text: &str| text.parse::<u32>().ok().filter(|&tokens| tokens > 0).map(Tokens::from);
        let (window, max_output) = (tokens(fields.next()?), tokens(fields.next()?));
        let (extras, tiers): (Vec<&str>, Vec<&str>) = fields.partition(|field| field.starts_with('+'));
        let tariff = Tariff::new(tiers.into_iter().map(parse_tier).collect::<Option<_>>()?);
        let tariff = tariff.map(|tariff| Tariff { extras: parse_extras(&extras), ..tariff });
        Some(Self { name, window, max_output, tariff })
    }

    pub(super) fn line(&self) -> String {
        let number = |tokens: Option<Tokens>| tokens.map(|tokens| tokens.to_string()).unwrap_or_default();
        let mut fields = vec![self.name.clone(), number(self.window), number(self.max_output)];
        if let Some(Tariff { tiers, extras }) = &self.tariff {
            fields.extend(tiers.iter().map(tier_text).chain(extras_texts(extras)));
        }
        fields.join("\t") + "\n"
    }
}

fn parse_tier(field: &str) -> Option<Tier> {
    let (key, rates) = field.split_once('=')?;
    let (key, since) = match key.split_once('@') {
        Some((key, time)) => (key, time.parse::<jiff::Timestamp>().ok()?.as_millisecond()),
        None => (key, 0),
    };
    let (service, above) = key.split_once('>').unwrap_or((key, "0"));
    let mut rates = rates.split(',').map(|rate| rate.parse().ok().map(Rate::per_million));
    let prices = Prices::from_parts(std::array::from_fn(|_| rates.next().flatten()))?;
    Some(Tier { service: service.to_owned(), above: above.parse().ok()?, since, prices })
}

/// Formats a tier. Trailing prices are left out if they equal the defaults that follow from the others.
fn tier_text(Tier { service, above, since, prices }: &Tier) -> String {
    let parts = prices.parts();
    let implies_rest = |&given: &usize| {
        Prices::from_parts(std::array::from_fn(|index| (index < given).then_some(parts[index]))) == Some(*prices)
    };
    let rates = parts.iter().take((2..5).find(implies_rest).unwrap_or(5));
    let rates: Vec<String> = rates.map(|rate| rate.usd_per_million().to_string()).collect();
    let above = if *above == 0 { String::new() } else { format!(">{above}") };
    let since = jiff::Timestamp::from_millisecond(*since).ok().filter(|_| *since > 0);
    format!("{service}{above}{}={}", since.map(|time| format!("@{time}")).unwrap_or_default(), rates.join(","))
}

fn parse_extras(fields: &[&str]) -> Extras {
    let number = |name: &str| {
        let value = fields.iter().find_map(|field| field.strip_prefix('+')?.strip_prefix(name)?.strip_prefix('='));
        value?.parse::<f64>().ok().filter(|number| number.is_finite() && *number >= 0.0)
    };
    Extras {
        web_search: number("search").or(number("searches")).map(|usd| Money::from_usd(usd).capped()),
        bills_searches_once: number("searches").is_some(),
        media: MEDIA.map(|name| number(name).map(Rate::per_million)),
        regional: number("regional"),
        has_off_peak: number("off_peak").is_some(),
    }
}

fn extras_texts(extras: &Extras) -> impl Iterator<Item = String> {
    let media = MEDIA.into_iter().zip(extras.media.map(|rate| rate.map(Rate::usd_per_million)));
    let others = [
        (if extras.bills_searches_once { "searches" } else { "search" }, extras.web_search.map(Money::usd)),
        ("regional", extras.regional),
        ("off_peak", extras.has_off_peak.then_some(1.0)),
    ];
    others.into_iter().chain(media).filter_map(|(name, number)| Some(format!("+{name}={}", number?)))
}
