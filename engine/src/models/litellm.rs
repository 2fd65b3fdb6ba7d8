//! Reads LiteLLM's `model_prices_and_context_window.json` (MIT licence), from which the catalogue is made.

use std::collections::{BTreeMap, BTreeSet};

use pleat_strategies::Tokens;
use serde_json::Value;

use super::catalogue_row::CatalogueRow;
use pleat_wire::prices::{Money, Prices, Rate};
use pleat_wire::tariff::{Extras, Tariff, Tier};

pub const URL: &str = "https://raw.githubusercontent.com/BerriAI/litellm/main/model_prices_and_context_window.json";
pub const CREDIT: &str = "from LiteLLM's model_prices_and_context_window.json, (c) Berri AI, MIT licence";

const SERVICES: [&str; 5] = ["", "priority", "flex", "ultrafast", "balanced"];
/// LiteLLM's field names for each of [`Prices::parts`].
const RATES: [&[&str]; 5] = [
    &["input_cost_per_token"],
    &["output_cost_per_token"],
    &["cache_read_input_token_cost", "input_cost_per_token_cache_hit"],
    &["cache_creation_input_token_cost"],
    &["cache_creation_input_token_cost_above_1hr", "cache_creation_input_token_cost_above_12hr"],
];
/// LiteLLM's field names for each of [`Extras::media`].
const MEDIA_RATES: [&str; 4] = [
    "input_cost_per_audio_token",
    "cache_read_input_audio_token_cost",
    "output_cost_per_audio_token",
    "output_cost_per_image_token",
];

pub fn rows(table: &Value) -> Vec<CatalogueRow> {
    let is_hosted_text = |(name, model): &(&String, &Value)| {
        let provider = model["litellm_provider"].as_str().unwrap_or_default();
        // Skip local servers, whose window is their own setting, and Bedrock's rows for each region, which are
        // duplicates.
        let is_regional = provider.starts_with("bedrock") && name.matches('/').count() > 1;
        // Google's image models use the same API as its chat models.
        let draws_in_chat = model["mode"] == "image_generation" && is_of_google(model);
        (draws_in_chat || matches!(model["mode"].as_str(), Some("chat" | "responses" | "completion" | "embedding")))
            && !(provider.starts_with("ollama") || is_regional || name.contains(char::is_whitespace))
    };
    let rows = table.as_object().into_iter().flatten().filter(is_hosted_text).map(|(name, model)| {
        let tokens = |key: &str| model[key].as_f64().map(|tokens| tokens as Tokens).filter(|&tokens| tokens > 0);
        let window = tokens("max_input_tokens");
        let max_output = tokens("max_output_tokens");
        let on_vertex = &table[format!("vertex_ai/{}", name.trim_start_matches("gemini/"))];
        let tariff = Tariff::new(all_tiers(model)).map(|tariff| Tariff { extras: extras(model, on_vertex), ..tariff });
        CatalogueRow { name: name.to_ascii_lowercase(), window, max_output, tariff }
    });
    let by_name: BTreeMap<String, CatalogueRow> = rows.map(|row| (row.name.clone(), row)).collect();
    by_name.into_values().filter(|row| row.window.is_some() || row.tariff.is_some()).collect()
}

fn is_of_google(model: &Value) -> bool {
    matches!(model["litellm_provider"].as_str(), Some("gemini" | "vertex_ai" | "vertex_ai-language-models"))
}

/// Reads the prices besides those for text tokens. A model has the same name at its maker and on Vertex, so the maker's
/// row also gets Vertex's regional surcharge.
fn extras(model: &Value, on_vertex: &Value) -> Extras {
    let amount = |value: &Value| value.as_f64().filter(|&amount| amount >= 0.0);
    let web_search = amount(&model["search_context_cost_per_query"]["search_context_size_medium"]);
    let uplifts = [
        &model["regional_endpoint_uplift_multiplier"],
        &on_vertex["regional_endpoint_uplift_multiplier"],
        &model["regional_processing_uplift_multiplier_eu"],
    ];
    Extras {
        web_search: web_search.map(Money::from_usd),
        // Google's older models charge $35 per thousand replies that search. Its newer ones charge $14 per thousand
        // queries.
        bills_searches_once: is_of_google(model) && web_search.is_some_and(|usd| usd > 0.03),
        media: MEDIA_RATES.map(|name| amount(&model[name]).map(Rate::per_token)),
        regional: uplifts.into_iter().find_map(amount),
        has_off_peak: model["off_peak_pricing"].is_object(),
    }
}

/// Reads the current tiers and the tiers of each scheduled price change. A change lists only the prices that differ.
fn all_tiers(model: &Value) -> Vec<Tier> {
    let mut all = tiers(model);
    let Some(changes) = model["scheduled_pricing"].as_array().filter(|_| !all.is_empty()) else { return all };
    let mut changed = model.clone();
    for change in changes {
        let Some(since) = change["effective_at"].as_str().and_then(|time| time.parse::<jiff::Timestamp>().ok()) else {
            continue;
        };
        for (name, value) in change.as_object().into_iter().flatten() {
            changed[name] = value.clone();
        }
        all.extend(tiers(&changed).into_iter().map(|tier| Tier { since: since.as_millisecond().max(1), ..tier }));
    }
    all
}

fn tiers(model: &Value) -> Vec<Tier> {
    if let Some(steps) = model["tiered_pricing"].as_array().filter(|_| model["input_cost_per_token"].is_null()) {
        let tier = |step: &Value| {
            let prices = Prices::from_parts(rates(step, "").map(|rate| rate.map(Rate::per_token)))?;
            Some(Tier { above: step["range"][0].as_f64()? as Tokens, prices, ..Tier::default() })
        };
        return steps.iter().filter_map(tier).collect();
    }
    let threshold =
        |key: &String| key.strip_prefix("input_cost_per_token_above_")?.strip_suffix("k_tokens")?.parse().ok();
    let thresholds: BTreeSet<u32> =
        model.as_object().into_iter().flat_map(|it| it.keys()).filter_map(threshold).collect();
    let mut base = rates(model, "");
    if model["mode"] == "embedding" {
        base[1].get_or_insert(0.0);
    }
    let mut tiers = Vec::new();
    for service in SERVICES {
        let service_suffix = if service.is_empty() { String::new() } else { format!("_{service}") };
        let served = rates(model, &service_suffix);
        for thousands in [0].iter().chain(&thresholds).filter(|_| served[0].is_some()) {
            let length_suffix = if *thousands == 0 { String::new() } else { format!("_above_{thousands}k_tokens") };
            let long = rates(model, &length_suffix);
            let stated = rates(model, &format!("{length_suffix}{service_suffix}"));
            // A price that a tier does not state scales by the same factor as the tier's input price.
            let factor = |tier: &[Option<f64>; 5], part: usize| {
                let of = |part: usize| Some(tier[part]? / base[part].filter(|&rate| rate > 0.0)?);
                of(part).or_else(|| of(0)).unwrap_or(1.0)
            };
            let rate =
                |part: usize| stated[part].or_else(|| Some(base[part]? * factor(&long, part) * factor(&served, part)));
            let prices = Prices::from_parts(std::array::from_fn(|part| rate(part).map(Rate::per_token)));
            tiers.extend(prices.map(|prices| Tier {
                service: service.to_owned(),
                above: Tokens::from(*thousands) * 1000,
                since: 0,
                prices,
            }));
        }
    }
    tiers
}

fn rates(model: &Value, suffix: &str) -> [Option<f64>; 5] {
    RATES.map(|names| {
        names.iter().find_map(|name| model[format!("{name}{suffix}")].as_f64().filter(|&rate| rate >= 0.0))
    })
}
