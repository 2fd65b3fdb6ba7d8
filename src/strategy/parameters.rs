//! The parameters of strategies, as in `fold:whole-steps=5:markers=12`. A user's own strategy accepts any parameter.

use std::ops::RangeInclusive;

use pleat_engine::NamedStrategy;
use pleat_strategies::Tuning;

/// A parameter of the built-in strategies.
struct Parameter {
    name: &'static str,
    /// The strategies that use this parameter.
    strategies: &'static [&'static str],
    range: RangeInclusive<u64>,
    field: fn(&mut Tuning) -> &mut u64,
}

static PARAMETERS: [Parameter; 6] = [
    Parameter { name: "whole-steps", strategies: &["fold"], range: 0..=1000, field: |it| &mut it.whole_steps },
    Parameter { name: "whole-percent", strategies: &["fold"], range: 0..=50, field: |it| &mut it.whole_percent },
    Parameter { name: "markers", strategies: &["fold"], range: 0..=10_000, field: |it| &mut it.markers },
    Parameter { name: "marker-price", strategies: &["fold"], range: 0..=10_000, field: |it| &mut it.marker_price },
    Parameter {
        name: "old-result",
        strategies: &["truncate", "summarize"],
        range: 0..=100_000,
        field: |it| &mut it.old_result,
    },
    Parameter { name: "summary", strategies: &["summarize"], range: 16..=100_000, field: |it| &mut it.summary },
];

/// Splits `NAME=VALUE`.
pub fn read_assignment(assignment: &str) -> Result<(&str, &str), String> {
    let parts = assignment.split_once('=').map(|(name, value)| (name.trim(), value.trim()));
    parts.filter(|(name, value)| !name.is_empty() && !value.is_empty()).ok_or_else(|| "write NAME=VALUE".to_owned())
}

/// Returns the strategy with a parameter set, and with that setting appended to its name.
pub fn with_parameter(mut strategy: NamedStrategy, name: &str, value: &str) -> Result<NamedStrategy, String> {
    let value = value.trim();
    let assignment = if strategy.built_in.is_some() {
        let parameter = Parameter::of(&strategy, name)?;
        let number = parameter.number(value)?;
        *(parameter.field)(&mut strategy.tuning) = number;
        format!("{}={number}", parameter.name)
    } else {
        let others = strategy.parameters.iter().filter(|(other, _)| other != name).cloned();
        strategy.parameters = others.chain([(name.to_owned(), value.to_owned())]).collect();
        format!("{name}={value}")
    };
    Ok(NamedStrategy { name: format!("{}:{assignment}", strategy.name).into(), ..strategy })
}

/// Expands each strategy that accepts this parameter into one variant for each value, and keeps the others as they are.
/// A parameter that none of the given built-in strategies has goes to the user's own strategies.
pub fn with_each_value(all: Vec<NamedStrategy>, name: &str, values: &[String]) -> Result<Vec<NamedStrategy>, String> {
    let is_of_built_in = all.iter().any(|strategy| Parameter::of(strategy, name).is_ok());
    let takes_it =
        |it: &NamedStrategy| if is_of_built_in { Parameter::of(it, name).is_ok() } else { it.built_in.is_none() };
    if let Some(first) = all.first().filter(|_| !all.iter().any(takes_it)) {
        Parameter::of(first, name)?;
    }
    let variants = |strategy: NamedStrategy| match takes_it(&strategy) {
        true => values.iter().map(|value| with_parameter(strategy.clone(), name, value)).collect(),
        false => vec![Ok(strategy)],
    };
    all.into_iter().flat_map(variants).collect()
}

impl Parameter {
    /// The built-in parameter of this name, if this strategy has it.
    fn of(strategy: &NamedStrategy, name: &str) -> Result<&'static Self, String> {
        let names = || PARAMETERS.each_ref().map(|parameter| parameter.name).join(", ");
        let parameter =
            PARAMETERS.iter().find(|parameter| parameter.name.eq_ignore_ascii_case(&name.replace('_', "-")));
        let parameter =
            parameter.ok_or_else(|| format!("the built-in strategies have no parameter {name}; use {}", names()))?;
        match strategy.built_in.is_some_and(|name| parameter.strategies.contains(&name)) {
            true => Ok(parameter),
            false => Err(format!("{} is a parameter of {} only", parameter.name, parameter.strategies.join(" and "))),
        }
    }

    fn number(&self, value: &str) -> Result<u64, String> {
        let number = value.parse().ok().filter(|number| self.range.contains(number));
        number.ok_or_else(|| {
            format!("{} takes a whole number from {} to {}", self.name, self.range.start(), self.range.end())
        })
    }
}
