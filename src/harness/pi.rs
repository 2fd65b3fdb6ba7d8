//! pi has no option or variable for a base URL, but loads an extension for one run, which can set each provider's.

use std::collections::BTreeMap;

use serde_json::json;

use super::{ANTHROPIC, Launch, OPENAI, folder, read_json};

/// A provider, its URL and its API.
const BUILT_IN: [(&str, &str, &str); 4] = [
    ("anthropic", ANTHROPIC, "anthropic-messages"),
    ("openai", OPENAI, "openai-responses"),
    ("openrouter", "https://openrouter.ai/api/v1", "openai-completions"),
    ("deepseek", "https://api.deepseek.com", "openai-completions"),
];
/// These call no model, and must be the first argument.
const SUBCOMMANDS: [&str; 6] = ["install", "remove", "uninstall", "update", "list", "config"];

struct Provider {
    url: String,
    /// What follows the proxy's base URL in the provider's API.
    suffix: &'static str,
}

pub(super) fn point(launch: &mut Launch) -> anyhow::Result<()> {
    if launch.has_subcommand(&SUBCOMMANDS) {
        return Ok(());
    }
    let mut providers = providers();
    match chosen_provider(launch) {
        Some(chosen) if !providers.contains_key(&chosen) => {
            launch.bypasses.push(format!("pleat cannot redirect pi's provider {chosen}; point it at `pleat serve`"));
            return Ok(());
        }
        // Other providers' keys must not go to the one upstream.
        Some(chosen) => providers.retain(|name, _| !launch.has_upstream() || *name == chosen),
        None if launch.has_upstream() => {
            anyhow::bail!("name the provider that --upstream replaces, with pi's --provider")
        }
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

fn home() -> std::path::PathBuf {
    folder("PI_CODING_AGENT_DIR", ".pi/agent")
}

/// Those that pleat can redirect, by name.
fn providers() -> BTreeMap<String, Provider> {
    let own = &read_json(&home().join("models.json"))["providers"];
    let own_names = own.as_object().into_iter().flat_map(|providers| providers.keys().map(String::as_str));
    let describe = |name: &str| {
        let built_in = BUILT_IN.into_iter().find(|(built_in, ..)| *built_in == name);
        let url = own[name]["baseUrl"].as_str().or(built_in.map(|(_, url, _)| url))?;
        let suffix = match own[name]["api"].as_str().or(built_in.map(|(.., api)| api))? {
            "openai-completions" | "openai-responses" => "/v1",
            "anthropic-messages" => "",
            _ => return None,
        };
        let mut models = own[name]["models"].as_array().into_iter().flatten();
        let is_uniform = models.all(|model| model["baseUrl"].is_null() && model["api"].is_null());
        let is_known = is_uniform && (url.starts_with("http://") || url.starts_with("https://"));
        is_known.then(|| (name.to_owned(), Provider { url: url.to_owned(), suffix }))
    };
    own_names.chain(BUILT_IN.map(|(name, ..)| name)).filter_map(describe).collect()
}

fn chosen_provider(launch: &Launch) -> Option<String> {
    if let Some((_, provider)) = launch.option(&["--provider"]).pop() {
        return Some(provider);
    }
    // A bare model's name is looked for among all providers.
    if let Some((_, model)) = launch.option(&["--model"]).pop() {
        return model.split_once('/').map(|(provider, _)| provider.to_owned());
    }
    let settings = [std::env::current_dir().unwrap_or_default().join(".pi"), home()];
    settings
        .iter()
        .find_map(|folder| Some(read_json(&folder.join("settings.json"))["defaultProvider"].as_str()?.into()))
}
