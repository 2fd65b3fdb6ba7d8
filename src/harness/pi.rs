//! Points pi at pleat. pi has no option or variable for a base URL, but it can load an extension for one run, which
//! sets each provider's URL.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde_json::json;

use super::{ANTHROPIC, Launch, OPENAI, Wiring, clouds, folder, no_proxy, read_json};
use crate::settings_file::Assignment;

/// The built-in providers, each with its URL and API.
const BUILT_IN: [(&str, &str, &str); 4] = [
    ("anthropic", ANTHROPIC, "anthropic-messages"),
    ("openai", OPENAI, "openai-responses"),
    ("openrouter", "https://openrouter.ai/api/v1", "openai-completions"),
    ("deepseek", "https://api.deepseek.com", "openai-completions"),
];
const BEDROCK: &str = "amazon-bedrock";
/// Subcommands that call no model. They must be the first argument.
const SUBCOMMANDS: [&str; 6] = ["install", "remove", "uninstall", "update", "list", "config"];

struct ProviderUrl {
    url: String,
    /// The suffix to add to pleat's base URL for this provider's API.
    suffix: &'static str,
}

pub(super) fn point(launch: &mut Launch) -> anyhow::Result<()> {
    if launch.has_subcommand(&SUBCOMMANDS) {
        return Ok(());
    }
    let own = read_json(&user_settings())["providers"].take();
    let (mut providers, starting) = (providers(&own), starting_providers(launch));
    if starting == [Some(BEDROCK.to_owned())] && own[BEDROCK]["baseUrl"].is_null() {
        clouds::point_aws_sdk(launch);
        return Ok(());
    }
    let known = |name: &str| providers.keys().find(|known| known.eq_ignore_ascii_case(name)).cloned();
    if let Some(other) = starting.iter().flatten().find(|name| known(name).is_none()) {
        launch.bypasses.push(format!(
            "pleat cannot redirect pi's provider {other}: it needs one baseUrl and one OpenAI or Anthropic api for all its \
             models in models.json; point it at `pleat serve`"
        ));
        return Ok(());
    }
    let chosen: Option<BTreeSet<String>> = starting.iter().map(|name| known(name.as_ref()?)).collect();
    match chosen {
        // Other providers' keys must not be sent to the single upstream.
        Some(chosen) if launch.has_upstream() && chosen.len() == 1 => providers.retain(|name, _| chosen.contains(name)),
        _ if launch.has_upstream() => anyhow::bail!("name the provider that --upstream replaces, with pi's --provider"),
        Some(_) => {}
        None => launch.bypasses.push("pi may choose a provider that pleat cannot redirect; pass it --provider".into()),
    }
    let redirects = providers.iter().map(|(name, provider)| {
        json!({"provider": name, "from": provider.url, "to": launch.route(name, &provider.url) + provider.suffix})
    });
    let redirects = serde_json::Value::from_iter(redirects).to_string();
    launch.environment.insert("PI_PLEAT_REDIRECTS", redirects);

    let extension = launch.write_scratch_file(&std::env::temp_dir(), ".js", include_str!("pi.js"))?;
    launch.add_option(&["--extension", "-e"], extension);
    Ok(())
}

pub(super) fn wire(wiring: &mut Wiring, path: &Path) -> anyhow::Result<()> {
    wiring.check_proxies(&no_proxy::PROXY_VARIABLES)?;
    for (name, provider) in providers(&wiring.settings(path)?["providers"]) {
        let base = wiring.route(&name, &provider.url)?;
        wiring.edit(path, Assignment::new(&["providers", &name, "baseUrl"], base + provider.suffix));
    }
    Ok(())
}

pub(super) fn user_settings() -> PathBuf {
    home().join("models.json")
}

fn home() -> PathBuf {
    folder("PI_CODING_AGENT_DIR", ".pi/agent")
}

/// The providers that pleat can redirect, by name. `own` holds the providers in the user's settings.
fn providers(own: &serde_json::Value) -> BTreeMap<String, ProviderUrl> {
    let own_names = own.as_object().into_iter().flat_map(|providers| providers.keys().map(String::as_str));
    let describe = |name: &str| {
        let built_in = BUILT_IN.into_iter().find(|(built_in, ..)| *built_in == name);
        let url = own[name]["baseUrl"].as_str().or(built_in.map(|(_, url, _)| url))?;
        let api = own[name]["api"].as_str().or(built_in.map(|(.., api)| api))?;
        let suffix = match api {
            "openai-completions" | "openai-responses" => "/v1",
            "anthropic-messages" => "",
            _ => return None,
        };
        let mut models = own[name]["models"].as_array().into_iter().flatten();
        let is_uniform =
            models.all(|model| model["baseUrl"].is_null() && model["api"].as_str().is_none_or(|own| own == api));
        let is_known = is_uniform && (url.starts_with("http://") || url.starts_with("https://"));
        is_known.then(|| (name.to_owned(), ProviderUrl { url: url.to_owned(), suffix }))
    };
    own_names.chain(BUILT_IN.map(|(name, ..)| name)).filter_map(describe).collect()
}

/// The providers that pi may start with. `None` stands for one that pleat cannot identify.
fn starting_providers(launch: &Launch) -> Vec<Option<String>> {
    let option = |name: &str| launch.option(&[name]).pop().map(|(_, value)| value);
    let folders = [std::env::current_dir().unwrap_or_default().join(".pi"), home()];
    let setting = |name: &str| {
        folders
            .iter()
            .map(|folder| read_json(&folder.join("settings.json"))[name].take())
            .find(|value| !value.is_null())
    };
    if let Some(model) = option("--model") {
        return vec![option("--provider").or_else(|| provider_of(&model))];
    }
    let in_option = option("--models").map(|list| list.split(',').map(|model| model.trim().to_owned()).collect());
    let scope: Vec<String> =
        in_option.or_else(|| serde_json::from_value(setting("enabledModels")?).ok()).unwrap_or_default();
    if scope.is_empty() {
        return vec![option("--provider").or_else(|| Some(setting("defaultProvider")?.as_str()?.to_owned()))];
    }
    scope.iter().map(|model| provider_of(model)).collect()
}

/// Finds the provider of a model. The text before a slash is the provider if one has that name, and otherwise part of
/// the model's id.
fn provider_of(model: &str) -> Option<String> {
    let own = read_json(&user_settings())["providers"].take();
    let own = || own.as_object().into_iter().flatten();
    let prefix = model.split_once('/').map(|(prefix, _)| prefix);
    let mut names = own().map(|(name, _)| name.as_str()).chain(BUILT_IN.map(|(name, ..)| name));
    let named = names.find(|name| prefix.is_some_and(|prefix| prefix.eq_ignore_ascii_case(name)));
    let offers = |provider: &serde_json::Value| {
        let mut ids = provider["models"].as_array().into_iter().flatten().filter_map(|it| it["id"].as_str());
        ids.any(|id| id.eq_ignore_ascii_case(model))
    };
    let offering = own().find(|(_, provider)| offers(provider)).map(|(name, _)| name.as_str());
    named.or(offering).or(prefix).map(str::to_owned)
}
