//! Differences between two things that were measured on the same cases, such as two strategies on the same tasks.
//!
//! Cases differ from each other far more than strategies do, so two separate intervals overlap where the paired
//! difference is clear. The intervals here come from the jackknife, which leaves out one case at a time, and Student's t.

use distrs::{Normal, StudentsT};
use serde::Serialize;

/// The quantile at the upper end of a 95% interval.
const UPPER_QUANTILE: f64 = 0.975;
/// The statistical power of a study of the advised size: its chance of detecting a real difference.
const POWER: f64 = 0.8;

/// A difference with its 95% interval. The interval is `None` where there are too few cases for one.
#[derive(Debug, Clone, Copy, Serialize)]
pub struct Difference {
    pub difference: f64,
    pub low: Option<f64>,
    pub high: Option<f64>,
}

/// A statistic and its sampling variance.
#[derive(Debug, Clone, Copy)]
pub struct Estimate {
    value: f64,
    variance: Option<f64>,
    cases: usize,
}

impl Estimate {
    /// Estimates a statistic that is computed from the column sums of `cases`. Returns `None` if it is not a finite
    /// number.
    pub fn of<const N: usize>(cases: &[[f64; N]], statistic: impl Fn([f64; N]) -> f64) -> Option<Self> {
        let sums: [f64; N] = std::array::from_fn(|column| cases.iter().map(|case| case[column]).sum());
        let without = |case: &[f64; N]| statistic(std::array::from_fn(|column| sums[column] - case[column]));
        let partial: Vec<f64> = cases.iter().map(without).collect();
        let count = cases.len() as f64;
        let mean = partial.iter().sum::<f64>() / count;
        let variance = (count - 1.0) / count * partial.iter().map(|value| (value - mean).powi(2)).sum::<f64>();
        let variance = Some(variance).filter(|variance| variance.is_finite() && cases.len() > 1);
        Some(Self { value: statistic(sums), variance, cases: cases.len() }).filter(|it| it.value.is_finite())
    }

    /// Adds variance that a small number of cases may have failed to show.
    #[must_use]
    pub fn widened_by(self, variance: f64) -> Self {
        Self { variance: self.variance.map(|own| own + variance), ..self }
    }

    pub fn difference(self) -> Difference {
        let quantile = || StudentsT::ppf(UPPER_QUANTILE, self.cases as f64 - 1.0);
        let margin = self.variance.map(|variance| quantile() * variance.sqrt());
        Difference {
            difference: self.value,
            low: margin.map(|margin| self.value - margin),
            high: margin.map(|margin| self.value + margin),
        }
    }

    /// The variance that one case contributes.
    pub fn variance_of_one_case(self) -> Option<f64> {
        Some(self.variance? * self.cases as f64)
    }
}

/// Estimates how many cases with this variance are needed to detect a difference of this size.
pub fn cases_to_show(difference: f64, variance_of_one_case: f64) -> u64 {
    let errors = Normal::ppf(UPPER_QUANTILE, 0.0, 1.0) + Normal::ppf(POWER, 0.0, 1.0);
    // The second term allows for the t distribution, after Guenther (1981).
    (variance_of_one_case * (errors / difference).powi(2) + 2.0).ceil() as u64
}

impl Difference {
    /// Applies a non-decreasing function to the difference and to both ends of its interval.
    #[must_use]
    pub fn map(self, change: impl Fn(f64) -> f64) -> Self {
        Self { difference: change(self.difference), low: self.low.map(&change), high: self.high.map(&change) }
    }

    pub fn interval(self) -> Option<[f64; 2]> {
        Some([self.low?, self.high?])
    }

    /// Whether the interval excludes zero.
    pub fn is_clear(self) -> bool {
        self.interval().is_some_and(|[low, high]| low > 0.0 || high < 0.0)
    }

    /// Formats the difference, multiplied by `scale`, with a sign and `digits` decimals.
    pub fn text(self, scale: f64, digits: usize) -> String {
        signed(self.difference * scale, digits)
    }

    /// Formats the interval in the same way, as in "-1.0 to +2.6".
    pub fn interval_text(self, scale: f64, digits: usize) -> Option<String> {
        self.interval().map(|ends| ends.map(|end| signed(end * scale, digits)).join(" to "))
    }
}

/// Formats a number with its sign, unless it rounds to zero.
fn signed(number: f64, digits: usize) -> String {
    let text = format!("{number:+.digits$}");
    if text.contains(|digit| ('1'..='9').contains(&digit)) { text } else { text[1..].to_owned() }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mean(values: &[f64]) -> Option<Estimate> {
        Estimate::of(&values.iter().map(|&value| [value, 1.0]).collect::<Vec<_>>(), |[sum, count]| sum / count)
    }

    #[test]
    fn a_mean_has_the_interval_of_the_paired_t_test() {
        // The mean is 3, its standard error the root of 0.5, and t for 4 degrees of freedom 2.776.
        let difference = mean(&[1.0, 2.0, 3.0, 4.0, 5.0]).unwrap().difference();
        assert_eq!(difference.interval_text(1.0, 2).unwrap(), "+1.04 to +4.96");
        assert!(difference.is_clear() && !difference.map(|it| it - 2.0).is_clear());
    }

    #[test]
    fn one_case_has_no_interval_and_none_has_no_estimate() {
        let difference = mean(&[-0.004]).unwrap().difference();
        assert_eq!(
            (difference.text(1.0, 2), difference.interval(), difference.is_clear()),
            ("0.00".into(), None, false)
        );
        assert!(mean(&[]).is_none());
    }

    #[test]
    fn half_a_standard_deviation_takes_34_cases() {
        assert_eq!(cases_to_show(0.5, mean(&[-1.0, 0.0, 1.0]).unwrap().variance_of_one_case().unwrap()), 34);
    }
}
