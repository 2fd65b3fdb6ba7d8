//! The flags that list what to try, and the settings that result from all their combinations.

use anyhow::{anyhow, ensure};
use clap::Args;
use pleat_strategies::{Thresholds, Tokens, Trigger};

use crate::config::Config;
use crate::config::{Origins, ThresholdFlags, values};
use crate::lab::{Corpus, SavedConversation, Setting, Window};
use crate::strategy::{Strategies, read_assignment, with_each_value};
use pleat_engine::NamedStrategy;

/// The window of a conversation whose file records no usage.
const DEFAULT_WINDOW: Tokens = 32_768;

#[derive(Args)]
#[command(next_help_heading = "What to try, in every combination")]
pub struct Sweep {
    /// fold keeps the likely useful lines, truncate shortens old results, mask hides them, and drop removes old steps
    ///
    /// Separate several with commas. Give each exec:COMMAND its own --strategy.
    #[arg(long, value_name = "NAME", default_value = "fold,truncate,mask,drop")]
    strategy: Vec<String>,
    /// Values to try for a parameter: whole-steps, whole-percent, markers, marker-price, old-result, summary, or any
    /// parameter of your own strategy
    #[arg(long, value_name = "NAME=N,N", value_parser = parameter_values)]
    set: Vec<ParameterValues>,
    /// Triggers [default: window; also cost, if files record usage and no window or budget is given]
    #[arg(long, value_name = "window|cost|off", value_delimiter = ',', value_parser = values::trigger)]
    trigger: Vec<Trigger>,
    /// Context windows in tokens, or `none` [default: the transcript's own, or else 32768]
    ///
    /// With --trigger cost or --budget, a transcript that records no window is replayed without one.
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = window)]
    window: Vec<Window>,
    /// Limits on the prompt's size in tokens, whatever the window
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = values::tokens)]
    budget: Vec<Tokens>,
    /// How many tokens of history a cut for cost keeps [default: as for `serve`]
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = values::tokens)]
    keep: Vec<Tokens>,
    /// How long to put off a cut for cost: 200 waits until re-sending the old history has cost twice as much as the
    /// cut would [default: as for `serve`]
    #[arg(long, value_name = "PERCENT", value_delimiter = ',', value_parser = values::patience)]
    patience: Vec<u64>,
    /// Cut when the history fills this percentage of the space available for it [default: as for `serve`]
    #[arg(long, value_name = "PERCENT", value_delimiter = ',', value_parser = values::percent)]
    cut_at: Vec<u64>,
    /// Cut the history down to this percentage of the space available for it [default: as for `serve`]
    #[arg(long, value_name = "PERCENT", value_delimiter = ',', value_parser = values::percent)]
    cut_to: Vec<u64>,
    /// How long an exec: strategy may take to make a plan [default: 10s]
    #[arg(long, env = "PLEAT_STRATEGY_TIMEOUT", value_name = "TIME", value_parser = values::duration)]
    strategy_timeout: Option<std::time::Duration>,
}

#[derive(Clone)]
struct ParameterValues(String, Vec<String>);

fn parameter_values(text: &str) -> Result<ParameterValues, String> {
    let (name, values) = read_assignment(text)?;
    let values = values.split(',').filter(|value| !value.trim().is_empty()).map(str::to_owned).collect::<Vec<_>>();
    if values.is_empty() { Err("write NAME=VALUE".to_owned()) } else { Ok(ParameterValues(name.to_owned(), values)) }
}

fn window(text: &str) -> Result<Window, String> {
    let tokens = if text.trim().eq_ignore_ascii_case("none") { None } else { Some(values::tokens(text)?) };
    Ok(Window { tokens, prefers_recorded: false })
}

impl Sweep {
    /// The strategies to compare, each under the name that the user wrote.
    pub fn strategies(
        &self,
        config: &Config,
        mut known: Strategies,
        has_model: bool,
    ) -> anyhow::Result<Vec<NamedStrategy>> {
        let timeout = self.strategy_timeout.unwrap_or(config.strategy_timeout);
        known.configure(&config.strategies, timeout)?;
        let labels = self
            .strategy
            .iter()
            .flat_map(|list| if list.starts_with("exec:") { vec![&**list] } else { list.split(',').collect() });
        let named = |label: &str| {
            Ok(NamedStrategy { name: label.trim().into(), ..known.resolve(label, "--strategy", timeout)? })
        };
        let mut all = labels.map(named).collect::<anyhow::Result<Vec<_>>>()?;
        ensure!(
            has_model || !all.iter().any(NamedStrategy::needs_a_model),
            "summarize needs a model to write its summaries; name one with --live URL"
        );
        for ParameterValues(name, values) in &self.set {
            all = with_each_value(all, name, values).map_err(|fix| anyhow!("invalid value for --set: {fix}"))?;
        }
        Ok(all)
    }

    pub fn thresholds(&self, config: &Config) -> anyhow::Result<Vec<Thresholds>> {
        let mut all = Vec::new();
        for keep in each_or_none(&self.keep) {
            for patience in each_or_none(&self.patience) {
                for cut_at in each_or_none(&self.cut_at) {
                    for cut_to in each_or_none(&self.cut_to) {
                        all.push(
                            ThresholdFlags { keep, patience, cut_at, cut_to }
                                .over(config.thresholds, &Origins::default())?,
                        );
                    }
                }
            }
        }
        Ok(all)
    }

    pub fn settings(&self, strategies: &[NamedStrategy], thresholds: &[Thresholds], corpus: &Corpus) -> Vec<Setting> {
        let limits = self.limits(corpus);
        let mut settings = Vec::new();
        for strategy in strategies {
            for &(trigger, budget, window) in &limits {
                let setting = |&thresholds| Setting { strategy: strategy.clone(), trigger, thresholds, window, budget };
                settings.extend(thresholds.iter().map(setting));
            }
        }
        settings
    }

    /// Every combination of a trigger, a budget and a window.
    fn limits(&self, corpus: &Corpus) -> Vec<(Trigger, Option<Tokens>, Window)> {
        let any_has_usage = corpus.conversations.iter().any(SavedConversation::has_usage);
        let all_have_usage = corpus.conversations.iter().all(SavedConversation::has_usage);
        let triggers: &[Trigger] = match &self.trigger[..] {
            [] if any_has_usage && self.window.is_empty() && self.budget.is_empty() => {
                &[Trigger::Window, Trigger::Cost]
            }
            [] => &[Trigger::Window],
            listed => listed,
        };
        let mut limits = Vec::new();
        for &trigger in triggers {
            for budget in each_or_none(&self.budget) {
                let needs_window = trigger == Trigger::Window && budget.is_none() && !all_have_usage;
                let usual =
                    [Window { tokens: needs_window.then_some(DEFAULT_WINDOW), prefers_recorded: any_has_usage }];
                let windows = if self.window.is_empty() { &usual[..] } else { &self.window };
                limits.extend(windows.iter().map(|&window| (trigger, budget, window)));
            }
        }
        limits
    }
}

fn each_or_none(values: &[u64]) -> Vec<Option<u64>> {
    if values.is_empty() { vec![None] } else { values.iter().copied().map(Some).collect() }
}
