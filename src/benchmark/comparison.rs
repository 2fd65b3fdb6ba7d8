//! Compares one arm with the baseline arm, on the tasks that both have tried.

use std::collections::BTreeMap;

use pleat_wire::numbers::{counted, for_count, grouped};
use serde::Serialize;

use crate::paired::{Difference, Estimate, cases_to_show};

/// The smallest difference in the solve rate for which a number of tasks is advised.
const MIN_DIFFERENCE_OF_INTEREST: f64 = 0.05;
/// With fewer tasks, the results say little about how often outcomes flip by chance. The advice then assumes the share
/// of flips that rossoctl/context-guru has reported between identical runs.
const FEW_TASKS: usize = 50;
const USUAL_SHARE_FLIPPED: f64 = 0.23;

/// The totals of one task's trials in one arm.
#[derive(Clone, Copy, Default)]
pub(super) struct TaskSums {
    pub trials: u64,
    pub solved: u64,
    pub usd: f64,
    pub has_unpriced: bool,
}

pub(super) type Tasks<'a> = BTreeMap<&'a str, TaskSums>;

/// The differences between two arms. Every task has the same weight, however many trials it has.
#[derive(Serialize)]
pub struct ArmComparison {
    pub against: String,
    /// How many tasks both arms have tried.
    pub tasks: usize,
    /// This arm's solve rate minus the other's.
    pub solved: Option<Difference>,
    /// The relative change in cost from the other arm. `None` if a price is unknown.
    pub cost: Option<Difference>,
    pub cost_per_solved: Option<Difference>,
    /// An estimate of how many tasks would show a clear difference, if these are too few.
    pub tasks_needed: Option<u64>,
    /// The conclusion, in sentences.
    pub verdict: String,
}

impl ArmComparison {
    pub(super) fn new((name, own): (&str, &Tasks<'_>), (against, other): (&str, &Tasks<'_>)) -> Self {
        let pairs: Vec<[TaskSums; 2]> = own.iter().filter_map(|(task, own)| Some([*own, *other.get(task)?])).collect();
        let columns = |value: fn(&TaskSums) -> f64| -> Vec<[f64; 2]> {
            pairs.iter().map(|pair| pair.map(|sums| value(&sums) / sums.trials as f64)).collect()
        };
        let (rates, costs) = (columns(|sums| sums.solved as f64), columns(|sums| sums.usd));
        let tasks = pairs.len() as f64;
        // If few outcomes differ between the arms, their observed variance is too small, and with none it is zero. So
        // it is widened as if one more trial differed, following Agresti and Min (2005).
        let one_trial = 2.0 * tasks / pairs.iter().flatten().map(|sums| sums.trials as f64).sum::<f64>();

        let gains: Vec<[f64; 2]> = rates.iter().map(|[own, other]| [own - other, 1.0]).collect();
        let solved =
            Estimate::of(&gains, |[gain, tasks]| gain / tasks).map(|it| it.widened_by((one_trial / tasks).powi(2)));

        // Costs are skewed, so their ratios are estimated on a logarithmic scale.
        let cost = Estimate::of(&costs, |[own, other]| (own / other).ln());
        let both: Vec<[f64; 4]> =
            costs.iter().zip(&rates).map(|(usd, rate)| [usd[0], rate[0], usd[1], rate[1]]).collect();
        let [own_solved, other_solved] = [0, 1].map(|arm| rates.iter().map(|rate| rate[arm]).sum::<f64>());
        let cost_per_solved =
            Estimate::of(&both, |[usd, solved, other_usd, other]| (usd / solved / (other_usd / other)).ln())
                .map(|it| it.widened_by(one_trial.powi(2) / (2.0 * own_solved * other_solved)));
        let is_priced = !pairs.iter().flatten().any(|sums| sums.has_unpriced);
        let change = |estimate: Option<Estimate>| Some(estimate.filter(|_| is_priced)?.difference().map(f64::exp_m1));

        let difference = solved.map(|it| it.difference().map(|share| share.clamp(-1.0, 1.0)));
        let is_open = |it: &Difference| {
            !it.is_clear() && it.interval().is_some_and(|[low, high]| high.max(-low) > MIN_DIFFERENCE_OF_INTEREST)
        };
        let tasks_needed =
            difference.filter(is_open).zip(solved.and_then(Estimate::variance_of_one_case)).map(|(it, seen)| {
                let variance = if pairs.len() < FEW_TASKS { seen.max(USUAL_SHARE_FLIPPED * one_trial) } else { seen };
                cases_to_show(size_of_interest(it), variance).max(pairs.len() as u64 + 1)
            });
        let comparison = Self {
            against: against.to_owned(),
            tasks: pairs.len(),
            solved: difference,
            cost: change(cost),
            cost_per_solved: change(cost_per_solved),
            tasks_needed: tasks_needed.map(to_two_digits),
            verdict: String::new(),
        };
        Self { verdict: comparison.in_words(name), ..comparison }
    }

    /// The three differences, each with the unit that it has after being multiplied by 100.
    pub fn figures(&self) -> [(Option<Difference>, &'static str); 3] {
        [(self.solved, " points"), (self.cost, "%"), (self.cost_per_solved, "%")]
    }

    fn in_words(&self, name: &str) -> String {
        let (against, tasks) = (&self.against, counted(self.tasks, "task"));
        let Some(solved) = self.solved else {
            return format!("{name} and {against} have no task in common, so they cannot be compared.");
        };
        let on_solving = match self.tasks_needed {
            _ if solved.is_clear() => {
                format!(
                    "{name} solves {} tasks than {against}.",
                    if solved.difference > 0.0 { "more" } else { "fewer" }
                )
            }
            None if solved.interval().is_some() => {
                format!("On {tasks}, {name} and {against} solve the same share to within 5 points.")
            }
            needed => {
                let points = size_of_interest(solved) * 100.0;
                let advice = needed.map(|needed| {
                    format!(
                        " It would take about {} tasks to show a difference of {points:.0} points.",
                        grouped(needed)
                    )
                });
                let verb = for_count(self.tasks as u64, "is", "are");
                format!(
                    "{tasks} {verb} too few to tell whether {name} or {against} solves more.{}",
                    advice.unwrap_or_default()
                )
            }
        };
        let on_cost = match self.cost_per_solved {
            Some(it) if it.is_clear() => {
                format!(" A solved task costs {} under {name}.", if it.difference > 0.0 { "more" } else { "less" })
            }
            Some(it) if it.interval().is_some() => " The cost per solved task does not clearly differ.".to_owned(),
            _ => String::new(),
        };
        on_solving + &on_cost
    }
}

fn size_of_interest(solved: Difference) -> f64 {
    solved.difference.abs().max(MIN_DIFFERENCE_OF_INTEREST)
}

/// Rounds up to two significant digits, since more would overstate the precision.
fn to_two_digits(number: u64) -> u64 {
    number.next_multiple_of(10u64.pow(number.max(10).ilog10() - 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Tasks of which 46% are a coin's toss, so that 23% of outcomes flip between equal runs. The other arm solves
    /// those more often by `gain`, and costs a fifth less. Of the rest, both solve 60%.
    struct SimulatedArms {
        random: fastrand::Rng,
        tasks: usize,
        trials: u64,
        gain: f64,
    }

    impl SimulatedArms {
        fn log_normal(&mut self, spread: f64) -> f64 {
            distrs::Normal::ppf(self.random.f64(), 0.0, spread).exp()
        }

        fn try_task(&mut self, chance: f64, usd: f64) -> TaskSums {
            let solved = (0..self.trials).filter(|_| self.random.f64() < chance).count() as u64;
            let usd = (0..self.trials).map(|_| usd * self.log_normal(0.4)).sum();
            TaskSums { trials: self.trials, solved, usd, has_unpriced: false }
        }

        fn compare(&mut self) -> ArmComparison {
            let names: Vec<String> = (0..self.tasks).map(|task| task.to_string()).collect();
            let (mut first, mut second) = (Tasks::new(), Tasks::new());
            for name in &names {
                let (size, certain) = (self.log_normal(0.8), f64::from(self.random.f64() < 0.6));
                let chances = if self.random.f64() < 0.46 { [0.5, 0.5 + self.gain] } else { [certain; 2] };
                first.insert(name, self.try_task(chances[0], size));
                second.insert(name, self.try_task(chances[1], size * 0.8));
            }
            ArmComparison::new(("b", &second), ("a", &first))
        }
    }

    #[test]
    fn the_intervals_cover_a_known_difference_92_to_98_times_in_a_hundred() {
        const STUDIES: usize = 2000;
        for (tasks, trials, gain) in [(20, 1, 0.2), (20, 3, 0.2), (50, 1, 0.0), (50, 2, -0.3), (200, 1, 0.1)] {
            let mut arms = SimulatedArms { random: fastrand::Rng::with_seed(1), tasks, trials, gain };
            let first_rate = 0.46 * 0.5 + 0.54 * 0.6;
            let truths = [0.46 * gain, -0.2, 0.8 * first_rate / (first_rate + 0.46 * gain) - 1.0];
            let mut covered = [0; 3];
            for _ in 0..STUDIES {
                let ArmComparison { solved, cost, cost_per_solved, .. } = arms.compare();
                for ((count, truth), found) in covered.iter_mut().zip(truths).zip([solved, cost, cost_per_solved]) {
                    let interval = found.and_then(Difference::interval);
                    *count += usize::from(interval.is_some_and(|[low, high]| (low..=high).contains(&truth)));
                }
            }
            let percents = covered.map(|count| count as f64 * 100.0 / STUDIES as f64);
            println!("{tasks} tasks, {trials} trials: {percents:?}");
            assert!(
                percents.iter().all(|it| (92.0..=98.0).contains(it)),
                "{tasks} tasks, {trials} trials: {percents:?}"
            );
        }
    }

    #[test]
    fn as_many_tasks_as_advised_show_the_difference_four_times_in_five() {
        let mut arms = SimulatedArms { random: fastrand::Rng::with_seed(1), tasks: 100, trials: 1, gain: 0.0 };
        let mut advice: Vec<u64> = (0..101).filter_map(|_| arms.compare().tasks_needed).collect();
        advice.sort_unstable();
        // Most of those studies have seen a difference of under 5 points, and so have advised for one of 5.
        (arms.tasks, arms.gain) = (advice[advice.len() * 2 / 3] as usize, 0.05 / 0.46);
        let shown = (0..200).filter(|_| arms.compare().solved.unwrap().is_clear()).count();
        assert!((145..=180).contains(&shown), "{shown} of 200 studies with {} tasks", arms.tasks);
    }

    #[test]
    fn arms_that_agree_on_a_few_tasks_are_not_called_equal() {
        let solved = TaskSums { trials: 1, solved: 1, usd: 1.0, has_unpriced: false };
        let tasks = Tasks::from(["a", "b", "c", "d", "e"].map(|task| (task, solved)));
        let comparison = ArmComparison::new(("drop", &tasks), ("fold", &tasks));
        assert_eq!(comparison.solved.unwrap().interval_text(100.0, 0).unwrap(), "-56 to +56");
        assert!(
            comparison.verdict.starts_with("5 tasks are too few to tell whether drop or fold solves more. It would")
        );
    }
}
