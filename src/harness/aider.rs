//! aider calls through LiteLLM. Its `.env` files outrank the environment, and its options outrank those.

use super::{Launch, project_folders, read, variable};

const BASE_OPTION: [&str; 1] = ["--openai-api-base"];

pub(super) fn point(launch: &mut Launch) {
    let folders: Vec<_> = project_folders().into_iter().chain(std::env::home_dir()).collect();
    let in_files = |file: &str, name: &str, separator: char| {
        folders.iter().find_map(|folder| {
            read(&folder.join(file)).lines().rev().find_map(|line| {
                let (key, value) = line.trim_start_matches("export ").split_once(separator)?;
                (key.trim() == name)
                    .then(|| value.split(" #").next().unwrap_or(value).trim().trim_matches(['"', '\'']).to_owned())
            })
        })
    };
    let assignments = launch.option(&["--set-env"]);
    let assigned = |name: &str| {
        assignments.iter().rev().find_map(|(_, pair)| Some(pair.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
    };
    let setting = |name: &str| assigned(name).or_else(|| in_files(".env", name, '=')).or_else(|| variable(name));
    let base = launch.option(&BASE_OPTION).pop().map(|(_, url)| url).or_else(|| setting("AIDER_OPENAI_API_BASE"));
    let base = base.or_else(|| in_files(".aider.conf.yml", "openai-api-base", ':'));
    launch.point_sdks(
        |name| if name == "OPENAI_API_BASE" { base.clone().or_else(|| setting(name)) } else { setting(name) },
    );

    for (name, value) in launch.environment.clone() {
        if name == "OPENAI_API_BASE" && base.is_some() {
            launch.add_option(&BASE_OPTION, value);
        } else if assigned(name).or_else(|| in_files(".env", name, '=')).is_some() {
            launch.add_option(&["--set-env"], format!("{name}={value}"));
        }
    }
}
