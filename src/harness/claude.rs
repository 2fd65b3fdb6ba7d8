//! Claude Code reads `ANTHROPIC_BASE_URL`, but the `env` of its settings files outranks the environment.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::{ANTHROPIC, Launch, folder, read, variable};

const BASE_URL: &str = "ANTHROPIC_BASE_URL";
const CLOUDS: [&str; 5] = ["BEDROCK", "VERTEX", "FOUNDRY", "ANTHROPIC_AWS", "MANTLE"];
/// An administrator's settings, which outrank all others.
const MANAGED: [&str; 2] =
    ["/etc/claude-code/managed-settings.json", "/Library/Application Support/ClaudeCode/managed-settings.json"];

pub(super) fn point(launch: &mut Launch) -> anyhow::Result<()> {
    let given = launch.option(&["--settings"]).pop().map(|(_, value)| value);
    let given = given.map(|value| serde_json::from_str(&value).unwrap_or_else(|_| read_settings(value.as_ref())));
    let mut settings: Vec<Value> = given.clone().into_iter().collect();
    for (path, is_in_project) in settings_files(launch) {
        let own = read_settings(&path);
        let is_outranked = launch.has_upstream || settings.iter().any(|it| it["env"][BASE_URL].is_string());
        let decides = is_in_project && !is_outranked && own["env"][BASE_URL].is_string();
        anyhow::ensure!(
            !decides || obeys_project(launch),
            "{} sets {BASE_URL}, and you have not told Claude Code to trust this folder, so it is not sure where your \
             key would go; start claude here once, or pass --upstream",
            path.display()
        );
        if decides {
            launch.warnings.push(format!("the upstream is the one that {} names", path.display()));
        }
        settings.push(own);
    }
    let in_settings = |name: &str| settings.iter().find_map(|it| it["env"][name].as_str()).map(str::to_owned);
    let setting = |name: &str| in_settings(name).or_else(|| variable(name)).filter(|value| !value.is_empty());

    let mut clouds = CLOUDS.into_iter().map(|cloud| format!("CLAUDE_CODE_USE_{cloud}"));
    if let Some(cloud) = clouds.find(|name| setting(name).is_some_and(|value| value != "0")) {
        launch.warnings.push(format!("{cloud} is set, so Claude Code's calls will not pass through pleat"));
    }
    if let Some(path) = MANAGED.into_iter().find(|path| read_settings(path.as_ref())["env"][BASE_URL].is_string()) {
        launch.warnings.push(format!("{path} sets {BASE_URL}, so Claude Code's calls will not pass through pleat"));
    }
    // A base URL turns the search for MCP tools off, and all of them would then be sent on every call.
    if setting(BASE_URL).is_none() && setting("ENABLE_TOOL_SEARCH").is_none() && !launch.has_upstream {
        launch.environment.insert("ENABLE_TOOL_SEARCH", "true".to_owned());
    }
    let base = launch.route("anthropic", setting(BASE_URL).as_deref().unwrap_or(ANTHROPIC));
    if in_settings(BASE_URL).is_some() {
        let mut own =
            given.filter(|it| it.is_object() && (it["env"].is_object() || it["env"].is_null())).unwrap_or(json!({}));
        own["env"][BASE_URL] = base.as_str().into();
        launch.add_option(&["--settings"], own.to_string());
    }
    launch.environment.insert(BASE_URL, base);
    Ok(())
}

/// Strongest first, each with whether it is the project's. Claude Code looks for those only where it is started.
fn settings_files(launch: &Launch) -> Vec<(PathBuf, bool)> {
    let here = std::env::current_dir().unwrap_or_default();
    let user = folder("CLAUDE_CONFIG_DIR", ".claude").join("settings.json");
    let files = [
        ("local", here.join(".claude/settings.local.json")),
        ("project", here.join(".claude/settings.json")),
        ("user", user.clone()),
    ];
    let sources = launch.option(&["--setting-sources"]).pop().map(|(_, list)| list);
    let is_read = |source: &str| sources.as_ref().is_none_or(|list| list.split(',').any(|it| it.trim() == source));
    files.into_iter().filter(|(source, _)| is_read(source)).map(|(_, path)| (path.clone(), path != user)).collect()
}

/// Claude Code asks before it obeys a project, unless it has no terminal to ask on.
fn obeys_project(launch: &Launch) -> bool {
    let prints = launch.arguments.iter().take_while(|word| *word != "--").any(|word| word == "-p" || word == "--print");
    let state = read_settings(&folder("CLAUDE_CONFIG_DIR", "").join(".claude.json"));
    let is_trusted = |folder: &Path| state["projects"][&*folder.to_string_lossy()]["hasTrustDialogAccepted"] == true;
    prints || !std::io::stdout().is_terminal() || std::env::current_dir().is_ok_and(|it| it.ancestors().any(is_trusted))
}

/// Claude Code skips a file that is not strict JSON.
fn read_settings(path: &Path) -> Value {
    serde_json::from_str(&read(path)).unwrap_or_default()
}
