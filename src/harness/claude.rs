//! Claude Code reads `ANTHROPIC_BASE_URL`, but the `env` of its settings files outranks the environment.

use serde_json::{Value, json};

use super::{ANTHROPIC, Launch, folder, project_folders, read_json, variable};

const BASE_URL: &str = "ANTHROPIC_BASE_URL";

pub(super) fn point(launch: &mut Launch) {
    let given = launch
        .option(&["--settings"])
        .pop()
        .map(|(_, it)| serde_json::from_str(&it).unwrap_or_else(|_| read_json(it.as_ref())));
    let project = project_folders()
        .into_iter()
        .flat_map(|it| ["settings.local.json", "settings.json"].map(|name| it.join(".claude").join(name)));
    let files = project.chain([folder("CLAUDE_CONFIG_DIR", ".claude").join("settings.json")]);
    let settings: Vec<Value> = given.clone().into_iter().chain(files.map(|path| read_json(&path))).collect();
    let in_settings = |name: &str| settings.iter().find_map(|it| it["env"][name].as_str()).map(str::to_owned);
    let setting = |name: &str| in_settings(name).or_else(|| variable(name)).filter(|value| !value.is_empty());

    let clouds = ["CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_USE_VERTEX", "CLAUDE_CODE_USE_FOUNDRY"];
    if let Some(cloud) = clouds.into_iter().find(|name| setting(name).is_some_and(|value| value != "0")) {
        launch.warnings.push(format!("{cloud} is set, so Claude Code's calls will not pass through pleat"));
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
}
