//! Totals for each arm of a benchmark, and its comparison with the baseline arm.

use std::collections::{BTreeSet, HashMap, HashSet};

use anyhow::{Context, bail};
use pleat_wire::numbers::{counted, for_count};
use pleat_wire::prices::Money;
use serde::Serialize;

use super::comparison::{ArmComparison, Tasks};
use super::joining::{Joined, JoinedTrial, KEY_SEPARATOR, MIXED};
use super::trial::Unjoined;
use crate::spend::{AT_API_PRICES, Figure, Totals};

#[derive(Serialize)]
pub struct Study {
    pub arms: Vec<ArmFigures>,
    pub unjoined: Vec<Unjoined>,
    /// Caveats to print below the table.
    pub notes: Vec<String>,
}

/// The totals over all trials of one arm.
#[derive(Serialize)]
pub struct ArmFigures {
    pub name: String,
    pub tasks: usize,
    pub trials: usize,
    pub solved: usize,
    /// `None` if no round-trip has a price.
    pub usd: Option<f64>,
    /// `None` if there is no cost, or if no task was solved.
    pub usd_per_solved: Option<f64>,
    pub steps: u64,
    pub cuts: u64,
    pub fallbacks: u64,
    pub unpriced: u64,
    pub estimated: u64,
    /// The comparison with the baseline, or `None` for the baseline itself.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub paired: Option<ArmComparison>,
}

impl Study {
    /// Groups the trials into arms and compares them. The baseline is the arm `against`, or by default the first
    /// trial's arm.
    pub fn new(Joined { trials, unjoined, mut notes }: Joined, against: Option<&str>) -> anyhow::Result<Self> {
        let mut arms: Vec<(&str, Vec<&JoinedTrial>)> = Vec::new();
        for trial in &trials {
            match arms.iter_mut().find(|(name, _)| *name == trial.arm) {
                Some((_, own)) => own.push(trial),
                None => arms.push((&trial.arm, vec![trial])),
            }
        }
        if let (true, Some(Unjoined { place, reason, .. })) = (arms.is_empty(), unjoined.first()) {
            let fix =
                "; check --since and --until, and pass the --data-dir or --database that was used for the benchmark";
            bail!(
                "no trial matches the ledger; {place}: {reason}{}",
                if reason.starts_with("the ledger") { fix } else { "" }
            );
        }
        if let Some(against) = against {
            let names = || arms.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ");
            let position = arms.iter().position(|(name, _)| name.eq_ignore_ascii_case(against.trim()));
            let position =
                position.with_context(|| format!("invalid value '{against}' for --against: use {}", names()))?;
            arms[..=position].rotate_right(1);
        }
        let tasks: Vec<Tasks<'_>> = arms.iter().map(|(_, trials)| by_task(trials)).collect();
        let mut figures = Vec::new();
        for (index, (name, trials)) in arms.iter().enumerate() {
            let totals: Totals = trials.iter().map(|trial| trial.totals).sum();
            let paired = (index > 0).then(|| ArmComparison::new((name, &tasks[index]), (arms[0].0, &tasks[0])));
            notes.extend(notes_on(name, &totals));
            notes.extend(note_on_pooled_runs(name, trials));
            if let Some(ArmComparison { against, tasks: shared @ 1.., .. }) = &paired
                && *shared < tasks[0].len().max(tasks[index].len())
            {
                notes.push(format!(
                    "{name} and {against} did not try the same tasks, so only the tasks that they share are compared \
                     ({shared})."
                ));
            }
            figures.push(ArmFigures::new(name, trials, tasks[index].len(), &totals, paired));
        }
        notes.extend(note_on_models(&arms));
        if arms.len() == 1 {
            notes.push(
                "All trials are in one arm, so there is nothing to compare. Use --by to choose how trials are grouped."
                    .into(),
            );
        }
        Ok(Self { arms: figures, unjoined, notes })
    }

    /// Formats each arm's cost and its cost per solved task.
    pub fn amounts(&self) -> Vec<[String; 2]> {
        let column = |amount: fn(&ArmFigures) -> Option<f64>| -> Vec<String> {
            let digits =
                self.arms.iter().filter_map(amount).map(|usd| Money::from_usd(usd).digits()).max().unwrap_or(2);
            let text = |arm: &ArmFigures| match amount(arm) {
                Some(usd) => Money::from_usd(usd).marked_text(digits, arm.estimated + arm.unpriced > 0),
                None if arm.usd.is_none() => "unpriced".to_owned(),
                None => "none solved".to_owned(),
            };
            self.arms.iter().map(text).collect()
        };
        column(|arm| arm.usd).into_iter().zip(column(|arm| arm.usd_per_solved)).map(Into::into).collect()
    }
}

impl ArmFigures {
    fn new(name: &str, trials: &[&JoinedTrial], tasks: usize, totals: &Totals, paired: Option<ArmComparison>) -> Self {
        let solved = trials.iter().filter(|trial| trial.is_solved).count();
        let usd = (!totals.is_unpriced()).then(|| totals.money(Figure::Cost).usd());
        Self {
            name: name.to_owned(),
            tasks,
            trials: trials.len(),
            solved,
            usd,
            usd_per_solved: usd.filter(|_| solved > 0).map(|usd| usd / solved as f64),
            steps: trials.iter().map(|trial| trial.steps).sum(),
            cuts: totals.count(Figure::Cuts),
            fallbacks: totals.count(Figure::Fallbacks),
            unpriced: totals.count(Figure::Unpriced),
            estimated: totals.count(Figure::Estimated),
            paired,
        }
    }

    pub fn solved_share(&self) -> f64 {
        self.solved as f64 / self.trials as f64
    }
}

fn by_task<'a>(trials: &[&'a JoinedTrial]) -> Tasks<'a> {
    let mut tasks = Tasks::new();
    for trial in trials {
        let sums = tasks.entry(&trial.task).or_default();
        sums.trials += 1;
        sums.solved += u64::from(trial.is_solved);
        sums.usd += trial.totals.money(Figure::Cost).usd();
        sums.has_unpriced |= trial.totals[Figure::Unpriced] > 0;
    }
    tasks
}

/// Warns if an arm contains several runs of the same tasks. The ledger does not know a run's budget or thresholds, so
/// runs that differ only in those fall into one arm.
fn note_on_pooled_runs(arm: &str, trials: &[&JoinedTrial]) -> Option<String> {
    let mut files: HashMap<&str, HashSet<&str>> = HashMap::new();
    trials.iter().for_each(|trial| _ = files.entry(&trial.task).or_default().insert(&trial.file));
    let runs = files.values().map(HashSet::len).max().filter(|&runs| runs > 1)?;
    Some(format!("{arm} pools {runs} runs of the same tasks. If their settings differ, add `file` or `tag` to --by."))
}

/// Warns if the trials used different models, whose price and skill would be mistaken for a strategy's effect.
fn note_on_models(arms: &[(&str, Vec<&JoinedTrial>)]) -> Option<String> {
    let trials = || arms.iter().flat_map(|(_, trials)| trials);
    let models: BTreeSet<&str> = trials().map(|trial| &*trial.model).collect();
    let is_told_apart = trials().all(|trial| trial.arm.split(KEY_SEPARATOR).any(|name| name == trial.model));
    (models.len() > 1 && !is_told_apart).then(|| {
        let models = Vec::from_iter(models).join(", ");
        format!("The trials ran on different models ({models}), which can explain any difference. Add `model` to --by.")
    })
}

fn notes_on(arm: &str, totals: &Totals) -> impl Iterator<Item = String> {
    let [unpriced, fallbacks] = [Figure::Unpriced, Figure::Fallbacks].map(|figure| totals.count(figure));
    let notes = [
        arm.contains(MIXED).then(|| {
            format!(
                "Some trials in the arm {arm} have round-trips with different values for --by. If two runs used the \
                 same session ids, give each trial its own, or choose one run with --during."
            )
        }),
        (unpriced > 0).then(|| {
            format!(
                "{} of {arm} {} no price, so its cost is not compared. Set a price under [models], and run `pleat report \
                 --reprice --apply`.",
                counted(unpriced, "round-trip"),
                for_count(unpriced, "has", "have")
            )
        }),
        (fallbacks > 0).then(|| format!("{arm} fell back to `truncate` in {}.", counted(fallbacks, "cut"))),
        totals.has_plan_cost().then(|| format!("The round-trips of {arm} that a subscription covers are counted {AT_API_PRICES}.")),
    ];
    notes.into_iter().flatten()
}
