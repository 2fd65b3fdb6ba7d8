//! Points Gemini CLI at pleat. It reads a base URL from the environment or the nearest `.env` file, but only when it
//! uses an API key.

use std::path::{Path, PathBuf};

use super::clouds::{GEMINI, GEMINI_URL};
use super::{Launch, Wiring, folder, in_env_files, no_proxy, read, read_json, variable};
use crate::settings_file::Assignment;
use crate::upstream::leads_to;

const NEEDS_API_KEY: &str = "Gemini CLI can be redirected only with an API key; choose that with its /auth, or set \
                             security.auth.selectedType to gemini-api-key in ~/.gemini/settings.json";

pub(super) fn point(launch: &mut Launch) -> anyhow::Result<()> {
    "gemini-cli".clone_into(&mut launch.name);
    let here = std::env::current_dir().unwrap_or_default();
    let home = home();
    if !uses_api_key(&[here.join(".gemini/settings.json"), user_settings()]) {
        launch.bypasses.push(NEEDS_API_KEY.to_owned());
        return Ok(());
    }
    let folders = here.ancestors().chain([home.as_path()]);
    let env_files: Vec<_> = folders.flat_map(|it| [it.join(".gemini/.env"), it.join(".env")]).collect();
    launch.exempt_from_proxies(|name| variable(name).or_else(|| in_env_files(&env_files, name)));
    let user_file = user_env_file();
    let mut own = variable(GEMINI.variable);
    let sets_url = |line: &str| !line.trim_start().starts_with('#') && line.contains(GEMINI.variable);
    match env_files.iter().find(|path| read(path).lines().any(sets_url)).filter(|_| own.is_none()) {
        Some(path) if *path == user_file => match env_files.iter().find(|path| path.exists()) {
            Some(nearer) if *nearer != user_file => launch.warnings.push(format!(
                "Gemini CLI reads {} instead of {}",
                nearer.display(),
                user_file.display()
            )),
            _ => own = in_env_files(std::slice::from_ref(path), GEMINI.variable),
        },
        Some(path) => anyhow::ensure!(
            launch.has_upstream(),
            "{} names {}, so pleat cannot tell where your key would go; export that variable, or pass --upstream",
            path.display(),
            GEMINI.variable
        ),
        None => {}
    }
    let base = launch.route(GEMINI.name, own.as_deref().unwrap_or(GEMINI_URL));
    launch.environment.insert(GEMINI.variable, base);
    Ok(())
}

pub(super) fn wire(wiring: &mut Wiring, settings: &Path) -> anyhow::Result<()> {
    wiring.check_proxies(&no_proxy::PROXY_VARIABLES)?;
    anyhow::ensure!(uses_api_key(&[settings.to_owned()]), NEEDS_API_KEY);
    let path = std::path::absolute(user_env_file())?;
    anyhow::ensure!(
        variable(GEMINI.variable).is_none_or(|url| leads_to(&url, &wiring.context.origin)),
        "{} is exported, which overrides Gemini CLI's files; move it to {}, or use `pleat run`",
        GEMINI.variable,
        path.display()
    );
    let url = wiring.setting(&path, GEMINI.variable)?.unwrap_or(GEMINI_URL.to_owned());
    let base = wiring.route(GEMINI.name, &url)?;
    wiring.edit(&path, Assignment::new(&[GEMINI.variable], base));
    wiring.warnings.push("it bypasses pleat in a folder that you have not trusted or that has its own .env".to_owned());
    Ok(())
}

pub(super) fn user_settings() -> PathBuf {
    home().join(".gemini/settings.json")
}

/// The user's `.env` file. Gemini CLI reads only one such file, so a new one must not hide the one that holds the
/// user's key.
pub(super) fn user_env_file() -> PathBuf {
    let [own, shared] = [".gemini/.env", ".env"].map(|name| home().join(name));
    if shared.exists() && !own.exists() { shared } else { own }
}

fn home() -> PathBuf {
    folder("GEMINI_CLI_HOME", "")
}

/// Whether these files select login by API key. If they select no login while a base URL is set, Gemini CLI refuses to
/// start.
fn uses_api_key(files: &[PathBuf]) -> bool {
    let settings: Vec<_> = files.iter().map(|path| read_json(path)).collect();
    let logins: Vec<&str> = settings.iter().filter_map(|it| it["security"]["auth"]["selectedType"].as_str()).collect();
    !logins.is_empty() && logins.iter().all(|&login| login == "gemini-api-key")
}
