//! `pleat models`

use std::fmt::Write;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use clap::{Args, Subcommand};
use serde_json::{Value, json};

use super::table::columns;
use crate::config::{Config, Places};
use crate::dialect::Api;
use crate::models::{Catalogue, Facts, Model, Source, litellm};
use crate::runtime::{date_of, now};
use crate::spend::grouped;
use crate::upstream::{client_builder, describe, read_body};

const PRICE_NAMES: [&str; 5] = ["input", "output", "cache_read", "cache_write", "cache_write_long"];

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub struct Arguments {
    /// The model, as a request names it
    #[arg(required = true)]
    name: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(subcommand)]
    update: Option<Update>,
    #[command(flatten)]
    places: Places,
}

#[derive(Subcommand)]
enum Update {
    /// Refresh the catalogue of windows and prices
    Update {
        /// A URL or a file, in LiteLLM's format or the catalogue's own
        #[arg(default_value = litellm::URL, value_name = "URL|FILE")]
        source: String,
        #[command(flatten)]
        places: Places,
    },
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    super::start_logging("warn", None);
    match arguments.update {
        Some(Update::Update { source, places }) => super::block_on(update(&source, &Config::for_reading(places)?)),
        None => super::block_on(async {
            show(&arguments.name.unwrap_or_default(), arguments.json, &Config::for_reading(arguments.places)?)
        }),
    }
}

async fn update(source: &str, config: &Config) -> anyhow::Result<()> {
    let text = if source.starts_with("http://") || source.starts_with("https://") {
        let answer = client_builder().timeout(Duration::from_mins(2)).build()?.get(source).send().await;
        let answer = answer
            .and_then(reqwest::Response::error_for_status)
            .map_err(|error| anyhow!("cannot fetch {source}: {}", describe(error)))?;
        crate::files::decode(read_body(answer, 64 << 20).await?)?
    } else {
        crate::files::read_text(source.as_ref())?
    };
    let unchanged = "the catalogue is unchanged";
    let rows = match Catalogue::from_table(text.clone()) {
        Some(catalogue) => catalogue.rows(),
        None => litellm::rows(
            &serde_json::from_str(&text).with_context(|| format!("{unchanged}, as {source} is not JSON"))?,
        ),
    };
    anyhow::ensure!(
        !rows.is_empty(),
        "{unchanged}, as {source} lists no chat models; expected LiteLLM's model_prices_and_context_window.json"
    );
    let (catalogue, path) =
        (Catalogue::from_rows(&rows, &date_of(now()).to_string(), litellm::CREDIT), Catalogue::path(&config.data_dir));
    crate::files::write_whole(&path, catalogue.table().as_bytes())?;
    super::print(&format!(
        "Saved {} models in {}. A running proxy takes them up when it restarts.\n",
        grouped(rows.len() as u64),
        path.display()
    ))
}

/// Shows the model once for each upstream that has served it, or else as any upstream would start out.
fn show(name: &str, as_json: bool, config: &Config) -> anyhow::Result<()> {
    let (catalogue, store) = (Catalogue::load(&config.data_dir), Arc::new(config.store()));
    let known = if store.is_shared() || config.data_dir.is_dir() {
        store.models_with_facts().unwrap_or_default()
    } else {
        Vec::new()
    };
    let served = known.iter().filter_map(|key| key.split_once(' ')).filter(|(_, model)| *model == name);
    let mut addresses: Vec<Option<&str>> = served.map(|(address, _)| Some(address)).collect();
    addresses.extend(addresses.is_empty().then_some(None));
    let (mut text, mut described) = (String::new(), Vec::new());
    for address in addresses {
        let host = address.and_then(|address| address.split(['/', ':']).nth(3)).unwrap_or_default();
        let stored = address.map(|_| store.clone());
        let model =
            Model::new(name, address.unwrap_or_default(), config.model(name), catalogue.find(name, host), stored);
        let facts = model.facts(Api::Chat, &model.latest_betas(), now());
        if address.is_none() && facts.window.is_none() && facts.tariff.is_none() {
            let similar: Vec<&str> =
                catalogue.names().filter(|other| other.contains(&name.to_ascii_lowercase())).take(8).collect();
            let hint =
                if similar.is_empty() { String::new() } else { format!(". Similar names: {}", similar.join(", ")) };
            anyhow::bail!(
                "nothing is known about {name}: it is unpriced. Run `pleat models update`, or set it under [models] in pleat.toml{hint}"
            );
        }
        let origin = |source: Source| match source {
            Source::Catalogue => {
                format!("the catalogue of {}, as {}", catalogue.date(), model.catalogued_as().unwrap_or(name))
            }
            Source::Config => "the config".to_owned(),
            Source::Refusal => "what the upstream refused or cut".to_owned(),
            Source::ModelList => "the upstream's model list".to_owned(),
        };
        let _ = writeln!(text, "{name}{}", address.map(|address| format!(" at {address}")).unwrap_or_default());
        text += &beliefs(&facts, origin);
        described.push(json_of(name, address, &facts));
    }
    super::print(&if as_json { format!("{:#}\n", Value::from(described)) } else { text })
}

fn beliefs(facts: &Facts, origin: impl Fn(Source) -> String) -> String {
    let line = |label: &str, fact: Option<(String, Source)>, otherwise: &str| {
        let (value, from) = fact.map_or((otherwise.to_owned(), String::new()), |(value, source)| {
            (value, format!("from {}", origin(source)))
        });
        vec![format!("  {label}"), value, from]
    };
    let tokens =
        |fact: Option<(u64, Source)>| fact.map(|(tokens, source)| (format!("{} tokens", grouped(tokens)), source));
    let lines = [
        line("window", tokens(facts.window), "unknown"),
        line("output limit", tokens(facts.max_output), "unknown"),
        line("prices", facts.tariff.as_ref().map(|(_, source)| ("per million tokens".to_owned(), *source)), "unpriced"),
    ];
    let mut prices =
        vec![["    tier"].into_iter().chain(PRICE_NAMES).map(|name| name.replace('_', " ")).collect::<Vec<_>>()];
    for tier in facts.tariff.iter().flat_map(|(tariff, _)| &tariff.0) {
        let above = if tier.above > 0 { format!(", over {}", grouped(tier.above)) } else { String::new() };
        let name = format!("    {}{above}", if tier.service.is_empty() { "standard" } else { &tier.service });
        prices.push(
            [name].into_iter().chain(tier.prices.parts().map(|rate| format!("${}", rate.usd_per_million()))).collect(),
        );
    }
    let prices = if prices.len() > 1 { columns(&prices, |column| column > 0) } else { String::new() };
    let ratio = if (facts.ratio - 1.0).abs() > 0.005 {
        format!(", times {:.2} as the upstream's usage shows", facts.ratio)
    } else {
        String::new()
    };
    format!("{}{prices}  counted with {}{ratio}\n", columns(&lines, |_| false), facts.counter.method())
}

fn json_of(name: &str, upstream: Option<&str>, facts: &Facts) -> Value {
    let tokens = |fact: Option<(u64, Source)>| {
        fact.map(|(tokens, source)| json!({"tokens": tokens, "source": <&str>::from(source)}))
    };
    let prices = facts.tariff.as_ref().map(|(tariff, source)| {
        let tiers = tariff.0.iter().map(|tier| {
            let rates: Value = PRICE_NAMES.into_iter().zip(tier.prices.parts().map(|rate| rate.usd_per_million())).collect();
            json!({"service": if tier.service.is_empty() { "standard" } else { &tier.service }, "above": tier.above, "usd_per_million": rates})
        });
        json!({"tiers": tiers.collect::<Value>(), "source": <&str>::from(*source)})
    });
    json!({"model": name, "upstream": upstream, "window": tokens(facts.window), "max_output": tokens(facts.max_output), "prices": prices})
}
