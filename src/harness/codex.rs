//! Points Codex at pleat. Codex reads its base URL from `config.toml`, which the `-c` option overrides.

use std::path::{Path, PathBuf};

use anyhow::Context;
use pleat_strategies::Tokens;
use serde_json::Value;

use super::{Launch, OPENAI, Redirects, Wiring, folder, read, read_json, variable};
use crate::config::service::{CODEX_BY_LOGIN, CODEX_WITH_CHATGPT};
use crate::settings_file::{Assignment, find};
use pleat_engine::harness_compaction;
use pleat_wire::{LOST_ROUTING, may_have_regional_routing};

pub(super) const CONFIG: [&str; 2] = ["-c", "--config"];
const CHATGPT: &str = "https://chatgpt.com/backend-api/codex";
const CANNOT_REDIRECT_LOCAL: &str =
    "Codex's built-in local providers cannot be redirected; define one under [model_providers] with a base_url";

/// The provider that Codex will use.
struct ModelProvider {
    name: String,
    /// The path of the setting that holds the provider's base URL.
    keys: Vec<String>,
    /// The base URL, or `None` if it depends on the kind of login.
    url: Option<String>,
}

pub(super) fn point(launch: &mut Launch) -> anyhow::Result<()> {
    let home = user_settings().with_file_name("");
    let parse = |text: &str| toml::from_str::<Value>(text).ok();
    let overrides = launch.option(&CONFIG).into_iter().rev().filter_map(|(_, pair)| {
        // A value that is not TOML is taken as a string.
        let (key, value) = pair.split_once('=')?;
        parse(&pair).or_else(|| parse(&format!("{key}={}", Value::from(value.trim()))))
    });
    let mut layers: Vec<Value> = overrides.collect();
    let file = parse(&read(&user_settings())).unwrap_or_default();
    let profile = launch.option(&["-p", "--profile"]).pop().map(|(_, name)| name);
    if let Some(profile) = profile.or_else(|| text(layers.iter().chain([&file]), "/profile")) {
        layers.extend(parse(&read(&home.join(format!("{profile}.config.toml")))));
        layers.push(file["profiles"][&profile].clone());
    }
    layers.push(file);
    launch.window = window(&layers);

    anyhow::ensure!(!launch.has_flag(&["--oss"]), CANNOT_REDIRECT_LOCAL);
    let ModelProvider { name, keys, url } = ModelProvider::of(&layers, &launch.redirects)?;
    let uses_keyring = text(&layers, "/cli_auth_credentials_store").is_some_and(|store| store != "file");
    let auth = read_json(&home.join("auth.json"));
    let by_login = || match has_chatgpt_login(launch, &auth, uses_keyring) {
        true => CHATGPT.to_owned(),
        false => OPENAI.to_owned(),
    };
    let url = url.unwrap_or_else(by_login);
    if launch.redirects.upstream_behind(&url) == CHATGPT && may_lose_routing(&auth) {
        launch.warnings.push(LOST_ROUTING.to_owned());
    }
    let base = launch.route(&name, &url);
    launch.add_option(&CONFIG, format!("{}=\"{base}/v1\"", keys.join(".")));
    Ok(())
}

pub(super) fn wire(wiring: &mut Wiring, path: &Path) -> anyhow::Result<()> {
    wiring.check_proxies(&["http_proxy", "all_proxy"])?;
    let settings = wiring.settings(path)?;
    // The layers in order of precedence: each one's file, and the path to its table in that file.
    let mut places = vec![(path.to_owned(), Vec::new())];
    if let Some(profile) = settings["profile"].as_str() {
        let own_file = (path.with_file_name(format!("{profile}.config.toml")), Vec::new());
        places.splice(0..0, [own_file, (path.to_owned(), vec!["profiles".to_owned(), profile.to_owned()])]);
    }
    let layer =
        |(file, keys): &(PathBuf, Vec<String>)| Ok(find(&wiring.settings(file)?, keys).cloned().unwrap_or_default());
    let layers: Vec<Value> = places.iter().map(layer).collect::<anyhow::Result<_>>()?;
    let ModelProvider { name, keys, url } = ModelProvider::of(&layers, &wiring.context.redirects)?;
    let base = match url.or(wiring.context.upstream.clone()) {
        Some(url) => wiring.route(&name, &url)?,
        None => {
            let auth = read_json(&path.with_file_name("auth.json"));
            if auth["tokens"].is_object() && may_lose_routing(&auth) {
                wiring.warnings.push(LOST_ROUTING.to_owned());
            }
            wiring.named_route(CODEX_WITH_CHATGPT, CHATGPT)?;
            wiring.named_route(CODEX_BY_LOGIN, OPENAI)?
        }
    };
    let deciding = layers.iter().position(|layer| find(layer, &keys).is_some()).unwrap_or(places.len() - 1);
    let (file, prefix) = &places[deciding];
    let keys: Vec<&str> = prefix.iter().chain(&keys).map(String::as_str).collect();
    wiring.edit(file, Assignment::new(&keys, base + "/v1"));
    if wiring.context.recalls {
        wiring.edit(path, Assignment::new(&["mcp_servers", "pleat", "command"], wiring.context.program.clone()));
        wiring.edit(path, Assignment::new(&["mcp_servers", "pleat", "args"], ["mcp"]));
    }
    Ok(())
}

impl ModelProvider {
    /// Finds the provider in these layers of settings, which are in order of precedence.
    fn of(layers: &[Value], redirects: &Redirects) -> anyhow::Result<Self> {
        let name = text(layers, "/model_provider").unwrap_or_else(|| "openai".to_owned());
        if name == "openai" {
            let is_by_login =
                |url: &String| redirects.upstream_behind(url) != url && url.ends_with(&format!("/{CODEX_BY_LOGIN}/v1"));
            // Codex ignores OPENAI_BASE_URL, so its key must not go where that variable sends other programs.
            let url = text(layers, "/openai_base_url");
            return Ok(Self {
                name,
                keys: vec!["openai_base_url".to_owned()],
                url: url.filter(|url| !is_by_login(url)),
            });
        }
        let keys = ["model_providers", &name, "base_url"].map(str::to_owned).to_vec();
        let url = layers.iter().find_map(|layer| find(layer, &keys)?.as_str()).context(CANNOT_REDIRECT_LOCAL)?;
        Ok(Self { name, url: Some(url.to_owned()), keys })
    }
}

/// The prompt size at which Codex compacts, according to these layers of settings, which are in order of precedence.
pub(super) fn window(layers: &[Value]) -> Option<Tokens> {
    let tokens = |key: &str| layers.iter().find_map(|layer| layer[key].as_u64()).filter(|&tokens| tokens > 0);
    let by_window = tokens("model_context_window").map(harness_compaction::of_codex);
    by_window.into_iter().chain(tokens("model_auto_compact_token_limit")).min()
}

pub(super) fn user_settings() -> PathBuf {
    folder("CODEX_HOME", ".codex").join("config.toml")
}

fn text<'a>(layers: impl IntoIterator<Item = &'a Value>, path: &str) -> Option<String> {
    layers.into_iter().find_map(|layer| layer.pointer(path)?.as_str()).map(str::to_owned)
}

fn may_lose_routing(auth: &Value) -> bool {
    let tokens = &auth["tokens"];
    ["id_token", "access_token"].iter().all(|name| may_have_regional_routing(tokens[name].as_str().unwrap_or_default()))
}

fn has_chatgpt_login(launch: &Launch, auth: &Value, uses_keyring: bool) -> bool {
    let says_so = || {
        let status = std::process::Command::new(&launch.program).args(["login", "status"]).output();
        status.is_ok_and(|status| String::from_utf8_lossy(&[status.stdout, status.stderr].concat()).contains("ChatGPT"))
    };
    let by_file = auth["auth_mode"]
        .as_str()
        .map_or(auth["tokens"].is_object() && !auth["OPENAI_API_KEY"].is_string(), |mode| mode.starts_with("chatgpt"));
    // Only `codex exec` reads this variable.
    let has_key =
        variable("CODEX_API_KEY").is_some() && launch.arguments.iter().any(|word| word == "exec" || word == "e");
    !has_key && (by_file || (auth.is_null() && uses_keyring && says_so()))
}
