//! The page of `pleat outcomes --html`.

use minijinja::{Value, context};

use super::chart::{dollars, percents};
use super::scatter::{COLOURS, Dot, Scatter};
use crate::benchmark::{ArmFigures, Study};
use crate::paired::Difference;

pub fn outcomes_page(study: &Study) -> anyhow::Result<String> {
    let dot = |(index, arm): (usize, &ArmFigures)| {
        let position = [arm.usd? / arm.trials as f64, arm.solved_share()];
        Some(Dot { number: index + 1, title: arm.name.clone(), colour: index % COLOURS, position, ..Dot::default() })
    };
    let dots = study.arms.iter().enumerate().filter_map(dot).collect();
    let chart =
        Scatter { title: "The share of trials solved against their cost", dots, tick_texts: [dollars, percents] };
    let all_differences = || study.arms.iter().flat_map(|arm| &arm.paired).map(|paired| paired.figures());
    let reaches = [0, 1, 2].map(|column| {
        let ends = all_differences().filter_map(|figures| figures[column].0?.interval()).flatten();
        ends.map(f64::abs).fold(0.01, f64::max)
    });
    let row = |(index, (arm, amounts)): (usize, (&ArmFigures, [String; 2]))| {
        let figures = arm.paired.iter().flat_map(|paired| paired.figures()).zip(reaches);
        let differences: Vec<_> = figures.map(|((it, unit), reach)| it.map(|it| difference(it, unit, reach))).collect();
        context! { arm, amounts, differences, share => arm.solved_share(), colour => index % COLOURS }
    };
    let rows: Vec<Value> = study.arms.iter().zip(study.amounts()).enumerate().map(row).collect();
    super::render(
        "outcomes.html",
        context! { chart => chart.render()?, rows, notes => study.notes, unjoined => study.unjoined },
    )
}

/// Formats a difference as text and as a bar, on a scale from `-reach` to `reach`.
fn difference(difference: Difference, unit: &str, reach: f64) -> Value {
    context! {
        text => difference.text(100.0, 1) + unit,
        interval => difference.interval_text(100.0, 1),
        bar => difference.map(|value| 50.0 + 50.0 * value / reach),
    }
}
