//! Points Cline at pleat. Cline reads its base URL only from its saved settings, but a variable can name another
//! settings file.

use std::path::{Path, PathBuf};

use anyhow::Context;
use serde_json::{Value, json};

use super::settings_copy::{Redirect, SettingsCopy};
use super::{Launch, Wiring, folder, no_proxy, read_json, variable};
use crate::settings_file::Assignment;

const SETTINGS: &str = "CLINE_PROVIDER_SETTINGS_PATH";
/// The providers that respect a `baseUrl`, each with its default upstream.
const PROVIDERS: [(&str, Option<&str>); 5] = [
    ("openai-compatible", None),
    ("anthropic", Some("anthropic")),
    ("openai-native", Some("openai")),
    ("openrouter", Some("openrouter")),
    ("deepseek", Some("deepseek")),
];
/// Subcommands that run no task. Some of them save settings.
const SUBCOMMANDS: [&str; 14] = [
    "auth", "config", "plugin", "skill", "connect", "mcp", "doctor", "history", "h", "hook", "schedule", "hub",
    "update", "version",
];
/// Options with which Cline reads its settings from elsewhere, or hands the task to its daemon.
const UNREACHABLE: [&str; 5] = ["--config", "--data-dir", "-z", "--zen", "--kanban"];

pub(super) fn point(launch: &mut Launch) -> anyhow::Result<()> {
    let path = std::path::absolute(user_settings())?;
    launch.warnings.extend(SettingsCopy::finish_leftovers(&path).iter().map(|error| format!("{error:#}")));
    if launch.has_subcommand(&SUBCOMMANDS) {
        return Ok(());
    }
    if let Some(option) = UNREACHABLE.into_iter().find(|option| launch.has_flag(&[option])) {
        launch.bypasses.push(format!("Cline cannot be redirected with {option}; point it at `pleat serve`"));
        return Ok(());
    }
    let mut settings = read_json(&path);
    if !settings.is_object() {
        launch.bypasses.push(format!("{} is missing or not JSON; set up a provider with `cline auth`", path.display()));
        return Ok(());
    }
    let name = launch.option(&["-P", "--provider"]).pop().map(|(_, name)| name);
    let name = name.map(|name| if name == "openai" { "openai-compatible".to_owned() } else { name });
    let name = name.or_else(|| Some(settings["lastUsedProvider"].as_str()?.to_owned())).unwrap_or("cline".to_owned());
    let mut provider = settings["providers"][&name].clone();
    let own = &provider["settings"];
    let Some(url) = url_of(&name, own) else {
        launch.bypasses.push(format!("Cline's provider is {name}; {}", how_to_set_up()));
        return Ok(());
    };
    let redirect = Redirect {
        pleat_url: format!("{}/v1", launch.route(&name, url)),
        own_url: own["baseUrl"].as_str().map(str::to_owned),
    };
    provider["settings"]["baseUrl"] = redirect.pleat_url.as_str().into();

    // The other providers would bypass pleat, so they are left out of the copy.
    settings["providers"] = json!({name: provider});
    let copy = SettingsCopy::write(&path, &settings, redirect);
    let copy = copy.with_context(|| launch.cannot_write(&path.with_file_name("")))?;
    launch.environment.insert(SETTINGS, copy.path().display().to_string());
    launch.settings_copy = Some(copy);
    // Cline's daemon would outlive the proxy, so the task must run in this process.
    launch.environment.insert("CLINE_SESSION_BACKEND_MODE", "local".to_owned());
    Ok(())
}

pub(super) fn wire(wiring: &mut Wiring, path: &Path) -> anyhow::Result<()> {
    wiring.check_proxies(&no_proxy::PROXY_VARIABLES)?;
    for (name, provider) in wiring.settings(path)?["providers"].as_object().into_iter().flatten() {
        if let Some(url) = url_of(name, &provider["settings"]) {
            let base = wiring.route(name, url)?;
            wiring.edit(path, Assignment::new(&["providers", name, "settings", "baseUrl"], base + "/v1"));
        }
    }
    anyhow::ensure!(!wiring.routes.is_empty(), "it has no provider that pleat can redirect; {}", how_to_set_up());
    Ok(())
}

pub(super) fn user_settings() -> PathBuf {
    let data = variable("CLINE_DATA_DIR").map_or_else(|| folder("CLINE_DIR", ".cline").join("data"), Into::into);
    variable(SETTINGS).map_or_else(|| data.join("settings/providers.json"), Into::into)
}

/// The URL that this provider calls, or `None` if a `baseUrl` cannot redirect it.
fn url_of<'a>(name: &str, settings: &'a Value) -> Option<&'a str> {
    let (_, usual) = PROVIDERS.into_iter().find(|(known, _)| *known == name)?;
    settings["baseUrl"].as_str().or(usual).filter(|_| settings.is_object() && settings["auth"].is_null())
}

fn how_to_set_up() -> String {
    format!("run `cline auth` to set up one of these with a key: {}", PROVIDERS.map(|(name, _)| name).join(", "))
}
