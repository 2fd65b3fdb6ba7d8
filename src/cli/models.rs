//! `pleat models`: shows what pleat knows about a model, and updates the catalogue.

use std::collections::BTreeSet;
use std::fmt::Write;

use clap::{Args, Subcommand, ValueEnum};
use pleat_wire::numbers::grouped;
use serde_json::{Value, json};

use super::table::columns;
use crate::config::{Config, FileFlags};
use crate::registry::catalogue_file;
use crate::runtime::{now, timestamp};
use crate::store::{Opener, Store};
use pleat_engine::models::{
    Catalogue, Lesson, LessonEvidence, LessonScope, Model, ModelFacts, PRICE_REMEDY, Requester, Source, Subject,
    litellm,
};
use pleat_wire::Api;
use pleat_wire::tariff::Extras;

const PRICE_NAMES: [&str; 5] = ["input", "output", "cache_read", "cache_write", "cache_write_long"];
const PRICE_TITLES: [&str; 5] = ["input", "output", "cache read", "cache write", "1-hour cache write"];

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub struct ModelsArguments {
    /// The model, as a request names it
    #[arg(required = true)]
    name: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(subcommand)]
    action: Option<ModelsCommand>,
    #[command(flatten)]
    places: FileFlags,
}

#[derive(Subcommand)]
enum ModelsCommand {
    /// Refresh the catalogue of windows and prices
    Update {
        /// A URL or a file, in LiteLLM's format or the catalogue's own
        #[arg(default_value = litellm::URL, value_name = "URL|FILE")]
        source: String,
        #[command(flatten)]
        places: FileFlags,
    },
    /// Forget the limits that pleat has learned from the provider's replies
    Forget {
        /// The model, as a request names it
        name: String,
        /// Forget only this kind of limit [default: all]
        #[arg(ignore_case = true)]
        subject: Option<Subject>,
        #[command(flatten)]
        places: FileFlags,
    },
}

pub fn run(arguments: ModelsArguments) -> anyhow::Result<()> {
    super::log_only_warnings();
    match arguments.action {
        Some(ModelsCommand::Forget { name, subject, places }) => {
            super::block_on(forget(&name, subject, &Config::for_reading(places)?))
        }
        Some(ModelsCommand::Update { source, places }) => {
            super::block_on(update(&source, &Config::for_reading(places)?))
        }
        None => super::block_on(async {
            show(&arguments.name.unwrap_or_default(), arguments.json, &Config::for_reading(arguments.places)?).await
        }),
    }
}

async fn update(source: &str, config: &Config) -> anyhow::Result<()> {
    let models = grouped(catalogue_file::update(source, &config.data_dir).await? as u64);
    super::print(&format!(
        "Saved {models} models in {}. A running proxy loads them when it restarts, or when it next meets a model without a price.\n",
        catalogue_file::path(&config.data_dir).display()
    ))
}

/// Loads the model for each upstream that has served it, with that upstream's address.
async fn served(
    name: &str,
    config: &Config,
    store: &Store,
    catalogue: &Catalogue,
) -> anyhow::Result<Vec<(Option<String>, Model)>> {
    let keys = if store.is_shared() || config.data_dir.is_dir() { store.model_keys().await? } else { Vec::new() };
    let mut models = Vec::new();
    for (address, _) in keys.iter().filter_map(|key| key.split_once(' ')).filter(|(_, served)| *served == name) {
        let model = config.model(name, address, catalogue);
        store.load_model(&model, now()).await?;
        models.push((Some(address.to_owned()), model));
    }
    Ok(models)
}

async fn forget(name: &str, subject: Option<Subject>, config: &Config) -> anyhow::Result<()> {
    let store = config.store(Opener::Command)?;
    let models = served(name, config, &store, &catalogue_file::load(&config.data_dir)).await?;
    anyhow::ensure!(
        !models.is_empty(),
        "no upstream has served {name}; check the name, and pass the proxy's --data-dir"
    );
    let mut forgotten = 0;
    for (_, model) in models {
        let before = model.lessons(now()).len();
        for &each in Subject::value_variants().iter().filter(|&&each| subject.is_none_or(|only| only == each)) {
            model.forget(each, now());
        }
        forgotten += before.saturating_sub(model.lessons(now()).len());
        store.sync_model(&model, now()).await?;
    }
    super::print(&format!("Lessons forgotten: {forgotten}. A running proxy applies this within a second.\n"))
}

/// Shows the model once for each upstream that has served it. If none has, shows what the default upstream would start
/// with.
async fn show(name: &str, as_json: bool, config: &Config) -> anyhow::Result<()> {
    let catalogue = catalogue_file::load(&config.data_dir);
    let mut models = served(name, config, &config.store(Opener::Command)?, &catalogue).await.unwrap_or_default();
    if models.is_empty() {
        let address = config.default_upstream.as_ref().map_or("", |upstream| &upstream.address);
        models.push((None, config.model(name, address, &catalogue)));
    }
    let mut text = String::new();
    let mut described = Vec::new();
    for (address, model) in &models {
        let address = address.as_deref();
        let lessons = model.lessons(now());
        let betas = lessons.last().map_or("", |(lesson, _)| &lesson.betas);
        let facts = model.facts(Api::Chat, Requester { betas, now: now(), ..Requester::default() });
        if address.is_none() && facts.window.is_none() && facts.pricing.is_none() {
            let similar = similar_names(name, &catalogue);
            let hint =
                if similar.is_empty() { String::new() } else { format!(". Similar names: {}", similar.join(", ")) };
            anyhow::bail!("pleat knows no price and no window for the model '{name}'; {PRICE_REMEDY}{hint}");
        }
        let origin = |source: Source| match source {
            Source::Catalogue => match model.catalogued_as().filter(|listed| *listed != name) {
                Some(listed) => format!("the catalogue of {}, as {listed}", catalogue.date()),
                None => format!("the catalogue of {}", catalogue.date()),
            },
            Source::Relative => format!("the related model {}, as an estimate", model.catalogued_as().unwrap_or(name)),
            Source::Request => "the request".to_owned(),
            Source::Config => "the config".to_owned(),
            Source::Refusal => "a prompt that the upstream refused or truncated".to_owned(),
            Source::ModelList => "the upstream's model list".to_owned(),
        };
        let _ = writeln!(text, "{name}{}", address.map(|address| format!(" at {address}")).unwrap_or_default());
        text += &facts_text(model, &facts, origin);
        for (client, ratio) in model.ratios(&facts.counter).into_iter().filter(|(_, it)| (it - 1.0).abs() > 0.005) {
            let _ = writeln!(
                text,
                "    multiplied by {ratio:.2} for client '{client}', to match the usage that the upstream reports"
            );
        }
        text.extend(lessons.iter().map(|(lesson, reach)| lesson_text(lesson, *reach)));
        described.push(json_of(name, address, &facts, &lessons));
    }
    super::print(&if as_json { format!("{:#}\n", Value::from(described)) } else { text })
}

/// The catalogue's names that contain `typed` or are a typo away from it, closest first.
fn similar_names<'a>(typed: &str, catalogue: &'a Catalogue) -> Vec<&'a str> {
    const MAX_SHOWN: usize = 8;
    let typed = typed.trim().to_ascii_lowercase();
    let by_distance: BTreeSet<(usize, &str)> =
        catalogue.names().map(|name| (strsim::damerau_levenshtein(&typed, name), name)).collect();
    let is_similar = |&(distance, name): &(usize, &str)| !typed.is_empty() && (distance <= 1 || name.contains(&typed));
    by_distance.into_iter().filter(is_similar).take(MAX_SHOWN).map(|(_, name)| name).collect()
}

fn facts_text(model: &Model, facts: &ModelFacts, origin: impl Fn(Source) -> String) -> String {
    let discount = model.settings.prices.discount;
    let line = |label: &str, fact: Option<(String, Source)>, otherwise: &str| {
        let (value, from) = fact.map_or((otherwise.to_owned(), String::new()), |(value, source)| {
            (value, format!("from {}", origin(source)))
        });
        vec![format!("  {label}"), value, from]
    };
    let tokens =
        |fact: Option<(u64, Source)>| fact.map(|(tokens, source)| (format!("{} tokens", grouped(tokens)), source));
    let less = if discount > 0.0 { format!(", less {}%", (discount * 1e4).round() / 100.0) } else { String::new() };
    let lines = [
        line("window", tokens(facts.window), "unknown"),
        line("output limit", tokens(facts.max_output), "unknown"),
        line("prices", facts.pricing.as_ref().map(|it| (format!("per million tokens{less}"), it.source)), "unpriced"),
    ];
    let mut prices = vec![["    tier"].into_iter().chain(PRICE_TITLES).map(str::to_owned).collect::<Vec<_>>()];
    let whole = model.pricing().map(|pricing| pricing.tariff);
    let upcoming = whole.iter().flat_map(|tariff| &tariff.tiers).filter(|tier| tier.since > now());
    for tier in facts.pricing.iter().flat_map(|pricing| &pricing.tariff.tiers).chain(upcoming) {
        let since =
            if tier.since > 0 { format!(", from {}", timestamp(tier.since).strftime("%F")) } else { String::new() };
        let above = if tier.above > 0 { format!(", over {}", grouped(tier.above)) } else { String::new() };
        let name = format!("    {}{above}{since}", if tier.service.is_empty() { "standard" } else { &tier.service });
        prices.push([name].into_iter().chain(tier.prices.parts().map(|rate| rate.to_string())).collect());
    }
    let prices = if prices.len() > 1 { columns(&prices, |column| column > 0) } else { String::new() };
    let extras = whole.map(|tariff| extras_text(&tariff.extras)).unwrap_or_default();
    format!("{}{prices}{extras}  counted with {}\n", columns(&lines, |_| false), facts.counter.method())
}

fn extras_text(extras: &Extras) -> String {
    let searches = if extras.bills_searches_once { "replies that search" } else { "searches" };
    let media = ["audio input", "cached audio", "audio output", "image output"].into_iter().zip(extras.media);
    let others = [
        extras.web_search.map(|fee| format!("{} for a thousand {searches}", fee.times(1000.0))),
        extras.regional.map(|factor| format!("{factor} times as much at a regional endpoint")),
        extras.has_off_peak.then(|| "less at off-peak hours, so its costs are estimates".to_owned()),
    ];
    let media = media.map(|(name, rate)| rate.map(|rate| format!("{rate} for a million tokens of {name}")));
    media.chain(others).flatten().map(|line| format!("    {line}\n")).collect()
}

fn lesson_text(lesson: &Lesson, reach: LessonScope) -> String {
    let mut evidence = format!("seen {:.0}", timestamp(lesson.at));
    if lesson.sign != LessonEvidence::Unrecorded {
        let _ = write!(evidence, " in conversation {} of client '{}'", lesson.conversation, lesson.client);
    }
    let proof = match (lesson.is_void, lesson.is_confirmed) {
        (true, _) => "disproved since",
        (false, true) => "confirmed",
        (false, false) => "not confirmed",
    };
    let holds_for = match reach {
        LessonScope::Conversation => "that conversation only",
        LessonScope::Client => "that client",
        LessonScope::Everyone => "everyone",
    };
    format!("  lesson on {}: {lesson}\n    {evidence}, {proof}; applies to {holds_for}\n", <&str>::from(lesson.subject))
}

fn json_of(name: &str, upstream: Option<&str>, facts: &ModelFacts, lessons: &[(Lesson, LessonScope)]) -> Value {
    let tokens = |fact: Option<(u64, Source)>| {
        fact.map(|(tokens, source)| json!({"tokens": tokens, "source": <&str>::from(source)}))
    };
    let prices = facts.pricing.as_ref().map(|pricing| {
        let tiers = pricing.tariff.tiers.iter().map(|tier| {
            let rates: Value = PRICE_NAMES.into_iter().zip(tier.prices.parts().map(|rate| rate.usd_per_million())).collect();
            json!({"service": if tier.service.is_empty() { "standard" } else { &tier.service }, "above": tier.above, "usd_per_million": rates})
        });
        json!({"tiers": tiers.collect::<Value>(), "source": <&str>::from(pricing.source)})
    });
    let lesson = |(lesson, reach): &(Lesson, LessonScope)| {
        json!({
            "subject": lesson.subject, "limit": lesson.limit, "sign": lesson.sign, "sent": lesson.sent,
            "confirmed": lesson.is_confirmed, "void": lesson.is_void, "reach": <&str>::from(*reach),
            "client": lesson.client, "conversation": lesson.conversation, "at": timestamp(lesson.at).to_string(),
        })
    };
    let lessons: Value = lessons.iter().map(lesson).collect();
    json!({"model": name, "upstream": upstream, "window": tokens(facts.window), "max_output": tokens(facts.max_output), "prices": prices, "lessons": lessons})
}
