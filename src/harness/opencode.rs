//! Points OpenCode at pleat. OpenCode reads each provider's base URL from its config files, which
//! `OPENCODE_CONFIG_CONTENT` overrides.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use serde_json::{Value, json};

use super::{Launch, Wiring, folder, no_proxy, project_folders, read, read_json, variable};
use crate::settings_file::Assignment;

const INLINE: &str = "OPENCODE_CONFIG_CONTENT";
pub(super) const OVERRIDING_VARIABLES: [&str; 5] =
    [INLINE, "OPENCODE_CONFIG", "OPENCODE_CONFIG_DIR", "OPENAI_BASE_URL", "ANTHROPIC_BASE_URL"];
/// OpenCode's built-in providers that pleat has a preset for. Configuring one enables it in OpenCode, so pleat does
/// that only if it already has a key.
const BUILT_IN: [&str; 7] = ["anthropic", "openai", "openrouter", "deepseek", "groq", "mistral", "xai"];
/// The fields that hold a provider's URL. The second overrides the first, whichever layers they are in.
const URL_FIELDS: [&str; 2] = ["/api", "/options/baseURL"];

const UNSURE: &str = "so pleat cannot tell where OpenCode would send your key; name that URL with --upstream";

/// One layer of config, and the folder that its relative paths start from.
struct ConfigLayer {
    config: Value,
    folder: PathBuf,
}

pub(super) fn point(launch: &mut Launch) -> anyhow::Result<()> {
    let inline = variable(INLINE).map_or(Ok(json!({})), |text| json5::from_str(&text));
    let inline: Value = inline.with_context(|| format!("{INLINE} is not JSON"))?;
    let mut layers = Vec::new();
    for path in config_files() {
        let text = read(&path);
        match json5::from_str(&text) {
            Ok(config) => layers.push(ConfigLayer { config, folder: path.with_file_name("") }),
            Err(_) if text.trim().is_empty() || launch.has_upstream() => {}
            Err(_) => bail!("pleat cannot read {} as JSON, {UNSURE}", path.display()),
        }
    }
    layers.push(ConfigLayer { config: inline.clone(), folder: PathBuf::new() });
    let mut urls = provider_urls(&layers, launch.has_upstream(), &mut launch.warnings)?;
    // A single upstream can replace only one provider, which is the provider of the model in use.
    let model = launch.option(&["-m", "--model"]).pop().map(|(_, model)| model);
    let model =
        model.or_else(|| layers.iter().rev().find_map(|layer| layer.config["model"].as_str()).map(str::to_owned));
    if let Some((provider, _)) = model.as_ref().and_then(|model| model.split_once('/')) {
        if launch.has_upstream() {
            urls = BTreeMap::from([(provider.to_owned(), String::new())]);
        } else if !urls.contains_key(provider) {
            launch.warnings.push(format!(
                "calls to {provider} will not pass through pleat, which does not know its URL; pass --upstream"
            ));
        }
    }
    anyhow::ensure!(
        !launch.has_upstream() || urls.len() <= 1,
        "name the provider that --upstream is for, with `opencode -m PROVIDER/MODEL`"
    );
    ensure!(
        launch.has_upstream() || !urls.is_empty(),
        "no provider has a key or a URL that pleat can resolve, {UNSURE}"
    );
    launch.environment.insert(INLINE, inline.to_string());
    for (name, url) in urls {
        let base = launch.route(&name, &url);
        set(launch, &["provider", &name, "options", "baseURL"], format!("{base}/v1").into());
    }
    Ok(())
}

pub(super) fn wire(wiring: &mut Wiring, path: &Path) -> anyhow::Result<()> {
    wiring.check_proxies(&no_proxy::PROXY_VARIABLES)?;
    let layer = |path: &PathBuf| Ok(ConfigLayer { config: wiring.settings(path)?, folder: path.with_file_name("") });
    let layers: Vec<ConfigLayer> = global_files().iter().map(layer).collect::<anyhow::Result<_>>()?;
    let urls = provider_urls(&layers, wiring.context.upstream.is_some(), &mut wiring.warnings)?;
    ensure!(!urls.is_empty(), "it has no provider with a key or a URL; set one up with `opencode auth login`");
    for (name, url) in urls {
        // The name of a built-in provider stands for its default URL.
        let url = wiring.earlier_upstream(&name).filter(|_| url == name).unwrap_or(url);
        let base = wiring.route(&name, &url)?;
        let has_own_url = |layer: &ConfigLayer| {
            URL_FIELDS.iter().any(|field| layer.config["provider"][&name].pointer(field).is_some())
        };
        if matches!(&*name, "openai" | "anthropic") && !layers.iter().any(has_own_url) {
            wiring.outrank(&name, &format!("{}_BASE_URL", name.to_ascii_uppercase()));
        }
        wiring.edit(path, Assignment::new(&["provider", &name, "options", "baseURL"], base + "/v1"));
    }
    if wiring.context.recalls {
        wiring.edit(path, Assignment::new(&["mcp", "pleat"], recall_server(&wiring.context.program)));
    }
    Ok(())
}

pub(super) fn recall_server(program: &str) -> Value {
    json!({"type": "local", "command": [program, "mcp"]})
}

/// The user's global config file: the one with the highest precedence that exists, or else the default.
pub(super) fn user_settings() -> PathBuf {
    let [_, usual, with_comments] = global_files();
    if with_comments.exists() { with_comments } else { usual }
}

/// The global config files, from lowest to highest precedence.
fn global_files() -> [PathBuf; 3] {
    let global = folder("XDG_CONFIG_HOME", ".config").join("opencode");
    ["config.json", "opencode.json", "opencode.jsonc"].map(|name| global.join(name))
}

/// Sets a value in the inline config, which overrides the files.
pub(super) fn set(launch: &mut Launch, path: &[&str], value: Value) {
    let inline = launch.environment.entry(INLINE).or_default();
    let mut config: Value = serde_json::from_str(inline).unwrap_or_default();
    let slot = path.iter().fold(&mut config, |parent, key| {
        if !parent.is_object() {
            *parent = json!({});
        }
        &mut parent[key]
    });
    *slot = value;
    *inline = config.to_string();
}

/// Finds the URL of each provider. A URL that cannot be resolved is an error, unless the user has named the upstream.
fn provider_urls(
    layers: &[ConfigLayer],
    has_upstream: bool,
    warnings: &mut Vec<String>,
) -> anyhow::Result<BTreeMap<String, String>> {
    let logins = read_json(&folder("XDG_DATA_HOME", ".local/share").join("opencode/auth.json"));
    let fetches_config = logins.as_object().is_some_and(|all| all.values().any(|login| login["type"] == "wellknown"));
    ensure!(has_upstream || !fetches_config, "OpenCode fetches settings from your organisation, {UNSURE}");
    let mut urls = BTreeMap::new();
    for name in BUILT_IN {
        let own = |suffix: &str| variable(&format!("{}_{suffix}", name.to_ascii_uppercase()));
        let is_configured = layers.iter().any(|layer| layer.config["provider"][name].is_object());
        if own("API_KEY").is_some() || logins[name]["type"] == "api" || is_configured {
            urls.insert(name.to_owned(), own("BASE_URL").unwrap_or(name.to_owned()));
        }
    }
    let mut written = BTreeMap::new();
    for field in URL_FIELDS {
        for layer in layers {
            for (name, provider) in layer.config["provider"].as_object().into_iter().flatten() {
                let mut models = provider["models"].as_object().into_iter().flatten();
                let has_own_urls = models.any(|(_, model)| model["provider"]["api"].is_string());
                ensure!(has_upstream || !has_own_urls, "a model of {name} has a URL of its own, {UNSURE}");
                written.extend(provider.pointer(field).and_then(Value::as_str).map(|url| (name, (url, &layer.folder))));
            }
        }
    }
    for (name, (url, folder)) in written {
        match substitute(url, folder) {
            Some(url) if url.starts_with("http") && !url.contains('{') => drop(urls.insert(name.clone(), url)),
            _ if has_upstream => {}
            // A built-in provider must not fall back to its default URL. Any other provider can be left alone.
            _ if urls.contains_key(name) => bail!("the URL of the provider {name} cannot be resolved, {UNSURE}"),
            _ => warnings.push(format!(
                "the URL of the provider {name} cannot be resolved, so its calls will not pass through pleat"
            )),
        }
    }
    Ok(urls)
}

/// All config files, from lowest to highest precedence.
fn config_files() -> Vec<PathBuf> {
    let both = |folder: PathBuf| ["opencode.json", "opencode.jsonc"].map(|name| folder.join(name));
    let is_on = |value: String| matches!(&*value.to_ascii_lowercase(), "1" | "true");
    let project =
        if variable("OPENCODE_DISABLE_PROJECT_CONFIG").is_some_and(is_on) { Vec::new() } else { project_folders() };
    let hidden = project.iter().cloned().chain(std::env::home_dir()).map(|it| it.join(".opencode"));
    let folders = project.iter().rev().cloned().chain(hidden).chain(variable("OPENCODE_CONFIG_DIR").map(PathBuf::from));
    let own = global_files().into_iter().chain(variable("OPENCODE_CONFIG").map(PathBuf::from));
    own.chain(folders.flat_map(both)).collect()
}

/// Expands each `{env:NAME}` and `{file:PATH}`. Returns `None` if such a file cannot be read.
fn substitute(text: &str, folder: &Path) -> Option<String> {
    let Some((before, (inside, after))) = text.split_once('{').and_then(|(it, rest)| Some((it, rest.split_once('}')?)))
    else {
        return Some(text.to_owned());
    };
    let value = match inside.split_once(':')? {
        ("env", name) => variable(name).unwrap_or_default(),
        ("file", path) => {
            let in_home = path.strip_prefix("~/").and_then(|rest| Some(std::env::home_dir()?.join(rest)));
            crate::files::read_text(&in_home.unwrap_or_else(|| folder.join(path))).ok()?.trim().to_owned()
        }
        _ => return None,
    };
    Some(format!("{before}{value}{}", substitute(after, folder)?))
}
