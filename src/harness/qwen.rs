//! Points Qwen Code at pleat. It reads its base URL from `modelProviders` in its settings, or else from its option, or
//! else from the environment. The system settings override the user's, and a variable can name another system file.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::{Launch, Wiring, folder, in_env_files, no_proxy, read_json, variable};
use crate::settings_file::Assignment;
use crate::upstream::leads_to;

const URL_OPTIONS: [&str; 2] = ["--openai-base-url", "--openaiBaseUrl"];
const SYSTEM_SETTINGS: &str = "QWEN_CODE_SYSTEM_SETTINGS_PATH";
const SYSTEM_DEFAULTS: &str = "QWEN_CODE_SYSTEM_DEFAULTS_PATH";
const USUAL_SYSTEM_SETTINGS: &str = if cfg!(target_os = "macos") {
    "/Library/Application Support/QwenCode/settings.json"
} else {
    "/etc/qwen-code/settings.json"
};
/// The suffix to add to pleat's base URL, by provider protocol.
const SUFFIXES: [(&str, &str); 4] = [("openai", "/v1"), ("openai-responses", "/v1"), ("anthropic", ""), ("gemini", "")];
/// The variables that apply when no model is listed. Each entry holds a login type, its variable and the suffix to add
/// to pleat's base URL.
const VARIABLES: [(&str, &str, &str); 2] =
    [("openai", "OPENAI_BASE_URL", "/v1"), ("anthropic", "ANTHROPIC_BASE_URL", "")];
pub(super) const OVERRIDING_VARIABLES: [&str; 4] = ["QWEN_HOME", SYSTEM_SETTINGS, VARIABLES[0].1, VARIABLES[1].1];

/// An entry of `modelProviders`.
struct ProviderModel<'a> {
    provider: &'a str,
    index: usize,
    id: &'a Value,
    /// The model's URL and the suffix to add to pleat's base URL, or `None` if pleat cannot redirect the model.
    endpoint: Option<(&'a str, &'static str)>,
}

pub(super) fn point(launch: &mut Launch) -> anyhow::Result<()> {
    "qwen-code".clone_into(&mut launch.name);
    let user = user_settings();
    let project = std::env::current_dir().unwrap_or_default().join(".qwen/settings.json");
    let system = PathBuf::from(variable(SYSTEM_SETTINGS).unwrap_or(USUAL_SYSTEM_SETTINGS.to_owned()));
    let names_models = |path: &Path| read_json(path)["modelProviders"].as_object().is_some_and(|all| !all.is_empty());
    // pleat cannot override these two files: Qwen Code may not trust the project, and the user may not change system
    // settings.
    let fixed = [&project, &system].into_iter().find(|path| **path != user && names_models(path));
    match fixed {
        Some(path) => {
            launch.bypasses.push(format!("{} has modelProviders; point those at `pleat serve`", path.display()))
        }
        None if names_models(&user) => point_models(launch, &user, &system)?,
        None => {}
    }
    let redirected = point_variables(launch);
    let has_models =
        |login: &str| [&user, &project, &system].iter().any(|path| read_json(path)["modelProviders"][login].is_array());
    let has_any_models = fixed.is_some() || names_models(&user);
    let logins = chosen_logins(launch, [&system, &project, &user]);
    let unreached =
        logins.iter().find(|login| !redirected.contains(&login.trim_end_matches("-responses")) && !has_models(login));
    let reason = match unreached.map(String::as_str) {
        Some("qwen-oauth") => "Qwen Code uses the Qwen login, which has no base URL".to_owned(),
        Some(login @ ("openai" | "openai-responses" | "anthropic")) => {
            let name = login.trim_end_matches("-responses").to_ascii_uppercase();
            format!("Qwen Code's upstream is not known; export {name}_BASE_URL, or pass --upstream")
        }
        Some(login) => format!("Qwen Code's {login} login can be redirected only by a baseUrl under modelProviders"),
        // Qwen Code then falls back on its variables and `.env` files, and tries OpenAI's first.
        None if logins.is_empty() && !has_any_models && !redirected.contains(&"openai") => {
            "Qwen Code's upstream is not known; export OPENAI_BASE_URL, or pass --upstream or its --auth-type"
                .to_owned()
        }
        None => return Ok(()),
    };
    launch.bypasses.push(reason);
    Ok(())
}

pub(super) fn wire(wiring: &mut Wiring, path: &Path) -> anyhow::Result<()> {
    wiring.check_proxies(&no_proxy::PROXY_VARIABLES)?;
    let settings = wiring.settings(path)?;
    let mut bases = BTreeMap::new();
    for ProviderModel { provider, index, id, endpoint } in listed_models(&settings) {
        let Some((url, suffix)) = endpoint else {
            wiring
                .warnings
                .push(format!("the model {id} bypasses pleat, because it has no literal baseUrl or no known API"));
            continue;
        };
        // A route is named after its URL, so that an open session keeps its upstream when the list changes.
        let upstream = wiring.context.redirects.upstream_behind(url).to_owned();
        let base =
            wiring.route(&format!("{provider}-{:.6}", blake3::hash(upstream.as_bytes()).to_hex()), url)? + suffix;
        wiring.edit(path, Assignment::new(&["modelProviders", provider, &index.to_string(), "baseUrl"], base.as_str()));
        bases.insert(url, base);
    }
    if let Some(base) = settings["model"]["baseUrl"].as_str().and_then(|url| bases.get(url)) {
        wiring.edit(path, Assignment::new(&["model", "baseUrl"], base.as_str()));
    }
    for (login, name, suffix) in VARIABLES.into_iter().filter(|(login, ..)| settings["modelProviders"][login].is_null())
    {
        let file = std::path::absolute(user_env_file())?;
        // The environment overrides the file.
        let is_exported = variable(name).is_some_and(|url| !leads_to(&url, &wiring.context.origin));
        if let Some(url) = wiring.setting(&file, name)?.filter(|_| !is_exported) {
            let base = wiring.route(login, &url)?;
            wiring.edit(&file, Assignment::new(&[name], base + suffix));
        }
    }
    anyhow::ensure!(
        !wiring.routes.is_empty(),
        "its own files name no base URL; list your model under modelProviders in {}, or use `pleat run`",
        path.display()
    );
    Ok(())
}

pub(super) fn user_settings() -> PathBuf {
    folder("QWEN_HOME", ".qwen").join("settings.json")
}

pub(super) fn user_env_file() -> PathBuf {
    user_settings().with_file_name(".env")
}

fn listed_models(settings: &Value) -> Vec<ProviderModel<'_>> {
    let mut listed = Vec::new();
    for (provider, models) in settings["modelProviders"].as_object().into_iter().flatten() {
        let protocol = settings["providerProtocol"][provider].as_str().unwrap_or(provider);
        let suffix = SUFFIXES.into_iter().find(|(known, _)| *known == protocol).map(|(_, suffix)| suffix);
        for (index, model) in models.as_array().into_iter().flatten().enumerate() {
            let url = model["baseUrl"].as_str().filter(|url| url.starts_with("http") && !url.contains('$'));
            listed.push(ProviderModel { provider, index, id: &model["id"], endpoint: url.zip(suffix) });
        }
    }
    listed
}

/// The login types that Qwen Code may use: the one in its option, or else those of all its settings files, because
/// pleat cannot tell whether it trusts the project's.
fn chosen_logins(launch: &Launch, files: [&PathBuf; 3]) -> Vec<String> {
    match launch.option(&["--auth-type", "--authType"]).pop() {
        Some((_, login)) => vec![login],
        None => {
            let chosen =
                |path: &&PathBuf| Some(read_json(path)["security"]["auth"]["selectedType"].as_str()?.to_owned());
            files.iter().filter_map(chosen).chain(variable("QWEN_OAUTH").map(|_| "qwen-oauth".to_owned())).collect()
        }
    }
}

fn point_models(launch: &mut Launch, user: &Path, system: &Path) -> anyhow::Result<()> {
    let own = read_json(user);
    let mut providers = own["modelProviders"].clone();
    let mut redirects = BTreeMap::new();
    for ProviderModel { provider, index, id, endpoint } in listed_models(&own) {
        let Some((url, suffix)) = endpoint else {
            launch
                .bypasses
                .push(format!("the model {id} in {} has no literal baseUrl or no known API", user.display()));
            continue;
        };
        let name = format!("{provider}-{}", redirects.len() + 1);
        let base = redirects.entry(url.to_owned()).or_insert_with(|| launch.route(&name, url) + suffix);
        providers[provider][index]["baseUrl"] = base.as_str().into();
    }
    anyhow::ensure!(
        !launch.has_upstream() || redirects.len() <= 1,
        "{} names several providers, and --upstream would send all their keys to one; leave it out",
        user.display()
    );
    let mut settings = Some(read_json(system)).filter(Value::is_object).unwrap_or(json!({}));
    // Qwen Code uses this URL to choose between models that have the same id.
    if let Some(url) =
        own["model"]["baseUrl"].as_str().and_then(|url| redirects.get(url)).filter(|_| settings["model"].is_null())
    {
        settings["model"] = json!({"baseUrl": url});
    }
    settings["modelProviders"] = providers;
    // Qwen Code would migrate a file that has no version, and leave a backup of it behind.
    if settings["$version"].is_null() && !own["$version"].is_null() {
        settings["$version"] = own["$version"].clone();
    }
    // The models' headers can hold keys, so the copy goes in the folder that already holds them.
    let copy = launch.write_scratch_file(&user.with_file_name(""), ".json", &settings.to_string())?;
    let defaults =
        variable(SYSTEM_DEFAULTS).unwrap_or(system.with_file_name("system-defaults.json").display().to_string());
    launch.environment.extend([(SYSTEM_SETTINGS, copy), (SYSTEM_DEFAULTS, defaults)]);
    Ok(())
}

/// Redirects the base URL variables, and returns the login types that had one. Any other login takes its URL from a
/// project's `.env` or defaults to Alibaba's, and a wrong guess would send the key to the wrong provider.
fn point_variables(launch: &mut Launch) -> Vec<&'static str> {
    let here = std::env::current_dir().unwrap_or_default();
    let in_project = here.ancestors().flat_map(|folder| [folder.join(".qwen/.env"), folder.join(".env")]);
    let user_file = user_env_file();
    let in_project: Vec<PathBuf> = in_project.take_while(|path| *path != user_file).collect();
    let in_user_file = |name| {
        in_env_files(std::slice::from_ref(&user_file), name).filter(|_| in_env_files(&in_project, name).is_none())
    };
    let mut redirected = Vec::new();
    for (login, name, suffix) in VARIABLES {
        let option = launch.option(&URL_OPTIONS).pop().filter(|_| login == "openai");
        let url = option.clone().map(|(_, url)| url).or(variable(name)).or_else(|| in_user_file(name));
        if url.is_some() || launch.has_upstream() {
            let base = launch.route(login, &url.unwrap_or_default()) + suffix;
            option.into_iter().for_each(|(index, _)| launch.replace_option(index, &base));
            launch.environment.insert(name, base);
            redirected.push(login);
        }
    }
    redirected
}
