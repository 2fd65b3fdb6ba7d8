//! Parses the values of settings as people type them. Each error says what would work instead.

use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;

use pleat_strategies::{Tokens, Trigger};
use regex::{Regex, RegexBuilder};

/// The URL from which a newer catalogue is fetched, or `None` for off.
#[derive(Clone)]
pub struct CatalogueSource(pub Option<String>);

#[derive(Debug, Clone, Copy)]
pub struct Retention {
    /// `None` keeps every round-trip.
    pub days: Option<u64>,
}

pub(super) fn retention(text: &str) -> Result<Retention, String> {
    let is_off = ["off", "false"].iter().any(|word| text.trim().eq_ignore_ascii_case(word));
    let days = (!is_off).then(|| positive(text).map_err(|fix| format!("{fix}, or off to keep every round-trip")));
    Ok(Retention { days: days.transpose()? })
}

/// Parses a number of tokens, also in the forms `32k`, `1M` and `32,768`.
pub fn tokens(text: &str) -> Result<Tokens, String> {
    let digits = text.trim().replace([',', '_'], "").to_ascii_lowercase();
    let scaled = [("k", 1e3), ("m", 1e6)]
        .into_iter()
        .find_map(|(unit, scale)| Some((digits.strip_suffix(unit)?.parse::<f64>().ok()? * scale) as Tokens));
    let tokens = scaled.or_else(|| digits.parse().ok()).filter(|tokens| (64..=1_000_000_000).contains(tokens));
    tokens.ok_or_else(|| "use a whole number of tokens, at least 64, such as 32768 or 128k".to_owned())
}

/// Parses a percentage, with or without `%`.
pub fn percent(text: &str) -> Result<u64, String> {
    let share = text.trim().trim_end_matches('%').trim_end().parse().ok().filter(|share| (5..=98).contains(share));
    share.ok_or_else(|| "use a whole percentage from 5 to 98, such as 60".to_owned())
}

/// Parses a percentage that may exceed 100, with or without `%`.
pub fn patience(text: &str) -> Result<u64, String> {
    let share = text.trim().trim_end_matches('%').trim_end().parse().ok().filter(|share| *share <= 100_000);
    share.ok_or_else(|| "use a whole percentage, such as 160".to_owned())
}

pub(super) fn error_pattern(text: &str) -> Result<Regex, String> {
    let pattern = RegexBuilder::new(text).case_insensitive(true).build().ok().filter(|pattern| !pattern.is_match(""));
    pattern.ok_or_else(|| {
        "this regular expression is invalid or matches everything; use a few words of the error, with a backslash \
         before any of ()[]*+?"
            .to_owned()
    })
}

pub fn trigger(text: &str) -> Result<Trigger, String> {
    let triggers = [Trigger::Window, Trigger::Cost, Trigger::Off];
    let trigger = triggers.into_iter().find(|trigger| trigger.name().eq_ignore_ascii_case(text.trim()));
    trigger.ok_or_else(|| "use window, cost or off".to_owned())
}

pub fn duration(text: &str) -> Result<Duration, String> {
    let seconds = text.trim().parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let duration = seconds.or_else(|| text.trim().parse::<jiff::SignedDuration>().ok()?.try_into().ok());
    let is_sane = |duration: &Duration| !duration.is_zero() && duration.as_secs() <= 7 * 24 * 3600;
    duration.filter(is_sane).ok_or_else(|| "use a time such as 500ms, 30s or 15m, up to a week".to_owned())
}

pub fn dollars(text: &str) -> Result<f64, String> {
    let digits = text.trim().trim_start_matches('$');
    // Many countries write a thousand as `1.000`, so that is ambiguous.
    if let Some((whole, rest)) = digits.split_once(['.', ','])
        && let Ok(grouped @ 1000..1_000_000) = format!("{whole}{rest}").parse::<u32>()
        && rest.len() == 3
        && (rest.ends_with('0') || digits.contains(','))
    {
        return Err(format!("that can be read two ways; write {grouped} or {}", f64::from(grouped) / 1000.0));
    }
    let amount = digits.parse().ok().filter(|usd: &f64| (0.0..=1e9).contains(usd));
    amount.ok_or_else(|| "use an amount of dollars such as 2.50".to_owned())
}

/// Parses a price in dollars per million tokens.
pub fn price(text: &str) -> Result<f64, String> {
    /// Every real price per token is below this, and every real price per million tokens is above it.
    const LOWEST: f64 = 0.001;
    match dollars(text)? {
        usd if usd > 0.0 && usd < LOWEST => {
            Err(format!("prices are per million tokens, and not per token; write {}", (usd * 1e12).round() / 1e6))
        }
        usd => Ok(usd),
    }
}

/// Parses a percentage, and returns a share from 0 to 1.
pub fn discount(text: &str) -> Result<f64, String> {
    let number = text.trim().trim_end_matches('%').trim_end().parse::<f64>().ok();
    match number.filter(|percent| (0.0..=100.0).contains(percent)) {
        Some(share) if share > 0.0 && share < 1.0 && !text.contains('%') => {
            Err(format!("a discount is a percentage; write \"{}%\" or \"{share}%\"", (share * 1e4).round() / 100.0))
        }
        Some(percent) => Ok(percent / 100.0),
        None => Err("use a percentage such as \"15%\"".to_owned()),
    }
}

pub(super) fn catalogue_source(text: &str) -> Result<CatalogueSource, String> {
    match text.trim().to_ascii_lowercase().as_str() {
        "on" | "true" | "yes" | "1" => Ok(CatalogueSource(Some(pleat_engine::models::litellm::URL.to_owned()))),
        "off" | "false" | "no" | "0" => Ok(CatalogueSource(None)),
        url if url.starts_with("http://") || url.starts_with("https://") => {
            Ok(CatalogueSource(Some(text.trim().to_owned())))
        }
        _ => Err("use on, off, or a URL that starts with https://".to_owned()),
    }
}

/// A webhook's URL is a secret, so the error does not quote it.
pub(super) fn webhook(setting: &str, text: &str) -> anyhow::Result<reqwest::Url> {
    let url = reqwest::Url::parse(text.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or_else(|| anyhow::anyhow!("invalid value for {setting}: use a webhook's URL, which starts with https://"))
}

pub(super) fn positive(text: &str) -> Result<u64, String> {
    let number = text.trim().parse().ok().filter(|number| (1..=1_000_000).contains(number));
    number.ok_or_else(|| "use a whole number from 1 to 1000000".to_owned())
}

pub fn address(text: &str) -> Result<SocketAddr, String> {
    let port = text.trim().parse::<u16>().ok().map(|port| SocketAddr::from(([127, 0, 0, 1], port)));
    let address = port.or_else(|| text.trim().to_socket_addrs().ok()?.min_by_key(SocketAddr::is_ipv6));
    address.ok_or_else(|| "use an address and a port, such as 127.0.0.1:8787".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_read_as_people_type_them() {
        assert_eq!(["32k", " 32,000 ", "32_000", "0.032M"].map(|text| tokens(text).ok()), [Some(32_000); 4]);
        assert_eq!(["90", "90s", "1m 30s"].map(|text| duration(text).ok()), [Some(Duration::from_secs(90)); 3]);
        assert_eq!(["15", "15%", "15 %"].map(|text| discount(text).ok()), [Some(0.15); 3]);
        assert_eq!(dollars("$2.50"), Ok(2.5));
    }

    #[test]
    fn a_number_with_two_readings_is_refused_with_both() {
        assert!(dollars("1,000").is_err_and(|fix| fix.contains("1000 or 1")));
        assert!(discount("0.15").is_err_and(|fix| fix.contains("\"15%\" or \"0.15%\"")));
        assert!(price("0.000003").is_err_and(|fix| fix.ends_with("write 3")));
        assert!(["NaN", "-1", "inf"].iter().all(|text| dollars(text).is_err() && duration(text).is_err()));
    }
}
