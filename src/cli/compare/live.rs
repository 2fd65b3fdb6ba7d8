//! `pleat compare --live`: quotes the price, and then asks a real model.

use crate::config;
use clap::Args;
use pleat_strategies::Tokens;

use super::{Comparison, Replayed, progress_bar};
use crate::config::{Config, values};
use crate::lab::live::{Live, LiveEndpoint, LiveFigures, LiveSpend, Sampling};
use pleat_wire::numbers::counted;
use pleat_wire::prices::Money;

/// The key is not a flag, because other users of the machine can see a process's flags.
const KEY_VARIABLE: &str = "PLEAT_LIVE_KEY";

#[derive(Args)]
#[command(next_help_heading = "Ask a real model")]
pub struct LiveFlags {
    /// Ask a model at this Chat Completions server or preset for its next action, with and without a cut. It also
    /// writes the summaries for `summarize`. Your conversations are sent there. Set its key in PLEAT_LIVE_KEY
    #[arg(long, value_name = "URL")]
    live: Option<String>,
    /// The model to ask [default: --model, or else each conversation's own]
    #[arg(long, value_name = "NAME", requires = "live")]
    live_model: Option<String>,
    /// How many steps after a cut to sample for each setting
    #[arg(long, value_name = "N", requires = "live", default_value_t = 20)]
    live_steps: usize,
    /// The most output tokens for each answer, including reasoning
    #[arg(long, value_name = "N", requires = "live", value_parser = clap::value_parser!(Tokens).range(1..=1_000_000), default_value_t = 2048)]
    live_tokens: Tokens,
    /// The spending limit for this run; 0 only shows the price
    #[arg(long, value_name = "USD", requires = "live", value_parser = values::dollars, default_value = "1")]
    max_usd: f64,
}

pub struct LiveFindings {
    pub address: String,
    pub account: LiveSpend,
    /// The figures of each setting.
    pub figures: Vec<LiveFigures>,
}

impl LiveFlags {
    pub fn is_on(&self) -> bool {
        self.live.is_some()
    }

    pub fn endpoint(&self, config: &Config) -> anyhow::Result<Option<LiveEndpoint>> {
        let key = std::env::var(KEY_VARIABLE).ok().map(|key| key.trim().to_owned()).filter(|key| !key.is_empty());
        let open =
            |url: &String| LiveEndpoint::new(config::base_url("--live", url)?, key, self.limit(), &config.data_dir);
        self.live.as_ref().map(open).transpose()
    }

    fn limit(&self) -> Money {
        Money::from_usd(self.max_usd)
    }
}

pub(super) fn compare<'a>(
    comparison: &Comparison<'a>,
    endpoint: LiveEndpoint,
) -> anyhow::Result<(Vec<Replayed<'a>>, LiveFindings)> {
    let Comparison { arguments, settings, bench, .. } = comparison;
    let sampling = Sampling {
        model: arguments.live.live_model.clone().or(arguments.model.clone()),
        steps: arguments.live.live_steps,
        answer_cap: arguments.live.live_tokens,
    };
    let live = Live::new(endpoint, bench, sampling, settings.len());
    let address = live.endpoint.address().to_owned();

    let mut replayed = comparison.replay(Some(&live))?;
    live.ask()?;
    let quote = live.endpoint.account();
    eprintln!(
        "--live sends the text of your conversations to {address}.\n\
         It would cost up to {} for {}, and reuse {} from earlier runs. It stops at {} (--max-usd).",
        quote.cost,
        counted(quote.calls, "call"),
        counted(quote.cached, "answer"),
        arguments.live.limit()
    );

    let progress = progress_bar("asking", quote.calls)?;
    live.endpoint.start_paying(progress.clone());
    if settings.iter().any(|setting| setting.strategy.may_summarize) {
        live.forget_samples();
        replayed = comparison.replay(Some(&live))?;
    }
    let figures = live.ask()?;
    progress.finish_and_clear();
    Ok((replayed, LiveFindings { address, account: live.endpoint.account(), figures }))
}
