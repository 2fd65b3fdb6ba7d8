//! OpenCode has a base URL for each provider, in config files that `OPENCODE_CONFIG_CONTENT` outranks.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde_json::{Value, json};

use super::{Launch, folder, project_folders, read_json, variable};

const INLINE: &str = "OPENCODE_CONFIG_CONTENT";
/// Built-in providers whose name is also a preset's. Naming one switches it on, so it must have a key already.
const BUILT_IN: [&str; 7] = ["anthropic", "openai", "openrouter", "deepseek", "groq", "mistral", "xai"];

pub(super) fn point(launch: &mut Launch) -> anyhow::Result<()> {
    let mut inline: Value = variable(INLINE).map_or(Ok(json!({})), |text| json5::from_str(&text))?;
    let layers: Vec<Value> = config_files().iter().map(|path| read_json(path)).chain([inline.clone()]).collect();
    let logins = read_json(&folder("XDG_DATA_HOME", ".local/share").join("opencode/auth.json"));
    let mut urls = BTreeMap::new();
    for name in BUILT_IN {
        let own = |suffix: &str| variable(&format!("{}_{suffix}", name.to_ascii_uppercase()));
        if own("API_KEY").is_some()
            || logins[name]["type"] == "api"
            || layers.iter().any(|it| it["provider"][name].is_object())
        {
            urls.insert(name.to_owned(), own("BASE_URL").unwrap_or(name.to_owned()));
        }
    }
    for (name, provider) in layers.iter().filter_map(|layer| layer["provider"].as_object()).flatten() {
        let url = provider["options"]["baseURL"].as_str().or(provider["api"].as_str()).map(substitute);
        urls.extend(url.filter(|url| url.starts_with("http") && !url.contains('{')).map(|url| (name.clone(), url)));
    }
    // One upstream can stand in only for one provider: that of the model in use.
    let model = launch.option(&["-m", "--model"]).pop().map(|(_, model)| model);
    let model = model.or_else(|| layers.iter().rev().find_map(|layer| layer["model"].as_str()).map(str::to_owned));
    if let Some((provider, _)) = model.as_ref().and_then(|model| model.split_once('/')) {
        if launch.has_upstream {
            urls = BTreeMap::from([(provider.to_owned(), String::new())]);
        } else if !urls.contains_key(provider) {
            launch.warnings.push(format!(
                "calls to {provider} will not pass through pleat, which does not know its URL; pass --upstream"
            ));
        }
    }
    anyhow::ensure!(
        !launch.has_upstream || urls.len() <= 1,
        "name the provider that --upstream is for, with `opencode -m PROVIDER/MODEL`"
    );
    for (name, url) in urls {
        let slot = ["provider", &name, "options", "baseURL"].into_iter().fold(&mut inline, |parent, key| {
            if !parent.is_object() {
                *parent = json!({});
            }
            &mut parent[key]
        });
        *slot = format!("{}/v1", launch.route(&name, &url)).into();
    }
    launch.environment.insert(INLINE, inline.to_string());
    Ok(())
}

/// Weakest first.
fn config_files() -> Vec<PathBuf> {
    let both = |folder: PathBuf| ["opencode.json", "opencode.jsonc"].map(|name| folder.join(name));
    let global = folder("XDG_CONFIG_HOME", ".config").join("opencode");
    let project = || project_folders().into_iter().rev();
    let folders = project()
        .chain(project().map(|it| it.join(".opencode")))
        .chain(variable("OPENCODE_CONFIG_DIR").map(PathBuf::from));
    let own = [global.join("config.json")]
        .into_iter()
        .chain(both(global))
        .chain(variable("OPENCODE_CONFIG").map(PathBuf::from));
    own.chain(folders.flat_map(both)).collect()
}

/// Fills in each `{env:NAME}`.
fn substitute(text: &str) -> String {
    let Some((before, (name, after))) =
        text.split_once("{env:").and_then(|(before, rest)| Some((before, rest.split_once('}')?)))
    else {
        return text.to_owned();
    };
    format!("{before}{}{}", variable(name).unwrap_or_default(), substitute(after))
}
