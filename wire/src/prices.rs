//! Money and prices, held as integers so that sums never drift.

use pleat_strategies::{CacheTerms, Tokens};
use serde::{Deserialize, Serialize};

use crate::Usage;
use crate::numbers::grouped;

/// Billionths of a dollar.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Money(pub i64);

/// Trillionths of a dollar per token, which is millionths of a dollar per million tokens.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Rate(u64);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Prices {
    pub input: Rate,
    pub output: Rate,
    pub cache_read: Rate,
    pub cache_write: Rate,
    pub cache_write_long: Rate,
}

impl std::ops::Add for Money {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl std::ops::Sub for Money {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl std::iter::Sum for Money {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self(0), |sum, part| sum + part)
    }
}

impl Money {
    /// No round-trip costs a million dollars. This cap keeps a provider's absurd figure from overflowing the sums.
    const MAX_PER_TRIP: i64 = 1_000_000_000_000_000;

    pub fn from_usd(usd: f64) -> Self {
        Self((usd * 1e9).round() as i64)
    }

    fn of_trillionths(exact: u128) -> Self {
        Self(i64::try_from((exact + 500) / 1000).unwrap_or(i64::MAX)).capped()
    }

    pub fn capped(self) -> Self {
        Self(self.0.min(Self::MAX_PER_TRIP))
    }

    pub fn times(self, factor: f64) -> Self {
        Self((self.0 as f64 * factor).round() as i64)
    }

    pub fn usd(self) -> f64 {
        self.0 as f64 / 1e9
    }

    /// The number of decimal places to show. All amounts in a table use those of its total.
    pub fn digits(self) -> usize {
        if self.0 == 0 || self.usd().abs() >= 1.0 { 2 } else { 4 }
    }

    /// The number of decimal places for a spending limit and the amounts beside it. A limit in whole cents has two.
    pub fn digits_of_limit(self) -> usize {
        if self.0 % Self::from_usd(0.01).0 == 0 { 2 } else { 4 }
    }

    /// Formats the amount, as in `$1,234.50` or `-$0.0120`. A cost that would round to zero is shown as `<$0.01`.
    pub fn text(self, digits: usize) -> String {
        let scale = 10u64.pow(digits as u32);
        let units = (self.usd().abs() * scale as f64).round() as u64;
        let (sign, units) = match (self.0.signum(), units) {
            (1, 0) => ("<", 1),
            (-1, 1..) => ("-", units),
            _ => ("", units),
        };
        format!("{sign}${}.{:0digits$}", grouped(units / scale), units % scale)
    }

    /// Like [`Money::text`], with `~` before an estimate. The `~` is left out if the text already starts with `-` or
    /// `<`.
    pub fn marked_text(self, digits: usize, is_estimate: bool) -> String {
        let text = self.text(digits);
        if is_estimate && text.starts_with('$') { format!("~{text}") } else { text }
    }
}

impl std::fmt::Display for Money {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.pad(&self.text(self.digits()))
    }
}

/// Formats dollars per million tokens, with all significant decimals and at least two.
impl std::fmt::Display for Rate {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let fraction = format!("{:06}", self.0 % 1_000_000);
        write!(formatter, "${}.{:0<2}", grouped(self.0 / 1_000_000), fraction.trim_end_matches('0'))
    }
}

impl Rate {
    pub fn per_token(usd: f64) -> Self {
        Self((usd * 1e12).round() as u64)
    }

    pub fn per_million(usd: f64) -> Self {
        Self((usd * 1e6).round() as u64)
    }

    pub fn usd_per_million(self) -> f64 {
        self.0 as f64 / 1e6
    }

    pub(crate) fn times(self, factor: f64) -> Self {
        Self((self.0 as f64 * factor).round() as u64)
    }

    /// The ratio of this rate to `other`, or `None` if `other` is zero.
    pub(crate) fn over(self, other: Self) -> Option<f64> {
        (other.0 > 0).then(|| self.0 as f64 / other.0 as f64)
    }

    pub(crate) fn cost(self, tokens: Tokens) -> Money {
        Money::of_trillionths(u128::from(self.0) * u128::from(tokens))
    }
}

impl Prices {
    /// Builds prices from the rates for input, output, cache read, cache write and long-lived cache write. The first
    /// two are required, and a missing cache rate equals the input rate.
    pub fn from_parts([input, output, read, write, long]: [Option<Rate>; 5]) -> Option<Self> {
        let input = input?;
        let cache_write = write.filter(|rate| rate.0 > 0).unwrap_or(input);
        // Providers that charge for writes charge twice the input price for the longer lifetime.
        let usual_long = if cache_write == input { input } else { Rate(input.0.saturating_mul(2).max(cache_write.0)) };
        let cache_read = read.unwrap_or(input);
        let cache_write_long = long.unwrap_or(usual_long);
        Some(Self { input, output: output?, cache_read, cache_write, cache_write_long })
    }

    /// Whether writing to the cache has a price of its own.
    pub fn bills_cache_writes(&self) -> bool {
        self.cache_write != self.input
    }

    pub fn parts(&self) -> [Rate; 5] {
        [self.input, self.output, self.cache_read, self.cache_write, self.cache_write_long]
    }

    pub(crate) fn map(&self, change: impl Fn(usize, Rate) -> Rate) -> Self {
        let parts = self.parts();
        let [input, output, cache_read, cache_write, cache_write_long] =
            std::array::from_fn(|part| change(part, parts[part]));
        Self { input, output, cache_read, cache_write, cache_write_long }
    }

    pub fn cost(&self, usage: &Usage) -> Money {
        let long = usage.cache_write_long.min(usage.cache_write);
        let tokens = [usage.input, usage.output, usage.cache_read, usage.cache_write - long, long];
        let exact: u128 =
            self.parts().iter().zip(tokens).map(|(rate, count)| u128::from(rate.0) * u128::from(count)).sum();
        Money::of_trillionths(exact)
    }

    /// The cache's prices relative to plain input. `None` for a model that costs nothing.
    pub fn cache_terms(&self) -> Option<CacheTerms> {
        Some(CacheTerms { read: self.cache_read.over(self.input)?, write: self.cache_write.over(self.input)? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_amount_has_one_form_and_at_most_one_sign() {
        let forms = [
            (0.0, "$0.00", "~$0.00"),
            (1234.5, "$1,234.50", "~$1,234.50"),
            (0.01234, "$0.0123", "~$0.0123"),
            (-0.01, "-$0.0100", "-$0.0100"),
            (0.00001, "<$0.0001", "<$0.0001"),
            (-0.00001, "$0.0000", "~$0.0000"),
        ];
        for (usd, exact, estimated) in forms {
            let amount = Money::from_usd(usd);
            assert_eq!([amount.to_string(), amount.marked_text(amount.digits(), true)], [exact, estimated]);
        }
    }
}
