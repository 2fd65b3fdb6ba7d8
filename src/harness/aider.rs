//! Points aider at pleat. aider calls models through LiteLLM. Its `.env` files override the environment, and its
//! command-line options override those files.

use std::path::{Path, PathBuf};

use super::{ANTHROPIC, Launch, OPENAI, Wiring, no_proxy, project_folders, read, variable};
use crate::settings_file::{self, Assignment};

const BASE_OPTION: [&str; 1] = ["--openai-api-base"];
const BASE_KEY: &str = "openai-api-base";
const BASE_VARIABLE: &str = "AIDER_OPENAI_API_BASE";
const CONFIG_FILE: &str = ".aider.conf.yml";
/// Each entry holds a provider, its base URL variables in order of precedence, its default upstream, and the suffix to
/// add to pleat's base URL.
const PROVIDERS: [(&str, &[&str], &str, &str); 4] = [
    ("openai", &["OPENAI_BASE_URL", BASE_VARIABLE, "OPENAI_API_BASE"], OPENAI, "/v1"),
    ("anthropic", &["ANTHROPIC_API_BASE", "ANTHROPIC_BASE_URL"], ANTHROPIC, ""),
    ("openrouter", &["OPENROUTER_API_BASE"], "openrouter", "/v1"),
    ("deepseek", &["DEEPSEEK_API_BASE"], "deepseek", "/v1"),
];

pub(super) fn overriding_variables() -> Vec<&'static str> {
    PROVIDERS.iter().flat_map(|(_, variables, ..)| *variables).copied().collect()
}

pub(super) fn point(launch: &mut Launch) -> anyhow::Result<()> {
    let named = |names: &[&str]| launch.option(names).pop().map(|(_, path)| PathBuf::from(path));
    let env_files: Vec<PathBuf> =
        named(&["--env-file"]).into_iter().chain(usual_places(".env")).chain([weakest_env_file()]).collect();
    let config_files = named(&["-c", "--config"]).map_or_else(|| usual_places(CONFIG_FILE), |path| vec![path]);
    config_files.iter().try_for_each(|path| check_config(path, &read(path)))?;
    let in_env_files = |name: &str| super::in_env_files(&env_files, name);
    let assignments = launch.option(&["--set-env"]);
    let assigned = |name: &str| {
        assignments.iter().rev().find_map(|(_, pair)| Some(pair.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
    };
    let setting = |name: &str| assigned(name).or_else(|| in_env_files(name)).or_else(|| variable(name));
    let base = launch.option(&BASE_OPTION).pop().map(|(_, url)| url).or_else(|| setting(BASE_VARIABLE));
    let base = base.or_else(|| config_files.iter().find_map(|path| base_in_config(path)));
    launch.exempt_from_proxies(setting);
    launch.point_sdks(|name| match name {
        "OPENAI_API_BASE" => base.clone().or_else(|| setting(name)),
        "ANTHROPIC_BASE_URL" => setting("ANTHROPIC_API_BASE").or_else(|| setting(name)),
        _ => setting(name),
    });

    for (name, value) in launch.environment.clone() {
        if name == "OPENAI_API_BASE" && base.is_some() {
            launch.add_option(&BASE_OPTION, value);
        } else if assigned(name).or_else(|| in_env_files(name)).is_some() {
            launch.add_option(&["--set-env"], format!("{name}={value}"));
        }
    }
    Ok(())
}

/// Replaces each base URL where the user has set it, or else sets it in the file of lowest precedence. A project that
/// sets its own gateway and key therefore still reaches that gateway.
pub(super) fn wire(wiring: &mut Wiring, weakest: &Path) -> anyhow::Result<()> {
    wiring.check_proxies(&no_proxy::PROXY_VARIABLES)?;
    let [env_file, config_file] = files_in_home();
    check_config(&config_file, &wiring.text(&config_file)?)?;
    for (provider, names, usual, suffix) in PROVIDERS {
        // With a single upstream for all calls, other providers' keys must not be sent to it.
        if wiring.context.upstream.is_some() && provider != "openai" {
            continue;
        }
        // Each location overrides the ones before it.
        let mut own = None;
        for &name in names.iter().rev() {
            own = variable(name).map(|url| (weakest, name, url)).or(own);
            for file in [weakest, &env_file] {
                own = wiring.setting(file, name)?.map(|url| (file, name, url)).or(own);
            }
            if name == "OPENAI_API_BASE" {
                own = wiring.setting(&config_file, BASE_KEY)?.map(|url| (&*config_file, BASE_KEY, url)).or(own);
            }
        }
        let by_default = || wiring.earlier_upstream(provider).unwrap_or(usual.to_owned());
        let (file, name, url) = own.unwrap_or_else(|| (weakest, names[names.len() - 1], by_default()));
        if wiring.setting(file, name)?.is_none() {
            wiring.outrank(provider, name);
        }
        let base = wiring.route(provider, &url)?;
        wiring.edit(file, Assignment::new(&[name], base + suffix));
    }
    Ok(())
}

/// The `.env` file that all of aider's other files override. No other program reads it.
pub(super) fn weakest_env_file() -> PathBuf {
    std::env::home_dir().unwrap_or_default().join(".aider/oauth-keys.env")
}

pub(super) fn files_in_home() -> [PathBuf; 2] {
    [".env", CONFIG_FILE].map(|name| std::env::home_dir().unwrap_or_default().join(name))
}

/// The places where aider looks for a file, in order of precedence: the working folder, the repository's root and the
/// home folder.
fn usual_places(file: &str) -> Vec<PathBuf> {
    let root = project_folders().pop().filter(|folder| folder.join(".git").exists());
    [std::env::current_dir().ok(), root, std::env::home_dir()].into_iter().flatten().map(|it| it.join(file)).collect()
}

/// Fails if this config sets a base URL in a form that pleat cannot read. pleat would otherwise send the key to the
/// wrong upstream.
fn check_config(path: &Path, text: &str) -> anyhow::Result<()> {
    let settings = settings_file::parse(Path::new(CONFIG_FILE), text)?;
    let plain = |key: &str| settings[key].as_str().filter(|value| !value.is_empty() && !value.starts_with(['>', '|']));
    let mentions = |text: &str, name: &str| {
        text.lines().any(|line| line.split('#').next().is_some_and(|setting| setting.contains(name)))
    };
    let env_file = plain("env-file").map(Path::new).filter(|file| *file != Path::new(".env"));
    let in_env_file = env_file.map(read).unwrap_or_default();
    let is_unread = (mentions(text, BASE_KEY) && plain(BASE_KEY).is_none())
        || overriding_variables().iter().any(|name| mentions(text, name) || mentions(&in_env_file, name));
    anyhow::ensure!(
        !is_unread,
        "{} sets a base URL in a form that pleat cannot read; write it on one line, as in `{BASE_KEY}: URL`, or move \
         the variable to a .env file",
        path.display()
    );
    Ok(())
}

fn base_in_config(path: &Path) -> Option<String> {
    let settings = settings_file::parse(Path::new(CONFIG_FILE), &read(path)).ok()?;
    settings[BASE_KEY].as_str().map(str::to_owned)
}
