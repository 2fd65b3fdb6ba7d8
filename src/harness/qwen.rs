//! Qwen Code takes its base URL from `modelProviders` in its settings, else its option, else the environment.

use serde_json::Value;

use super::{Launch, folder, read_json, variable};

const OPTION: [&str; 1] = ["--openai-base-url"];

pub(super) fn point(launch: &mut Launch) {
    "qwen-code".clone_into(&mut launch.name);
    let here = std::env::current_dir().unwrap_or_default();
    for path in [here.join(".qwen"), folder("QWEN_HOME", ".qwen")].map(|folder| folder.join("settings.json")) {
        let settings = read_json(&path);
        let path = path.display();
        if names_a_url(&settings["modelProviders"]) {
            launch.bypasses.push(format!("{path} gives a model a baseUrl; point that at `pleat serve`"));
        } else if settings["security"]["auth"]["selectedType"] == "qwen-oauth" {
            launch.bypasses.push(format!("{path} chooses the Qwen login, which has no base URL"));
        }
    }

    // Unless the user gives it, the URL comes from a `.env` or is Alibaba's, and a guess would misdirect the key.
    let option = launch.option(&OPTION).pop();
    let openai = option.clone().map(|(_, url)| url).or(variable("OPENAI_BASE_URL"));
    let anthropic = variable("ANTHROPIC_BASE_URL");
    if openai.is_none() && anthropic.is_none() && !launch.has_upstream() {
        launch
            .bypasses
            .push("Qwen Code's upstream is not known; export OPENAI_BASE_URL, or pass --upstream".to_owned());
    }
    if openai.is_some() || launch.has_upstream() {
        let base = launch.route("openai", &openai.unwrap_or_default()) + "/v1";
        if let Some((index, _)) = option {
            let is_joined = launch.arguments[index].to_string_lossy().starts_with(OPTION[0]);
            launch.arguments[index] = if is_joined { format!("{}={base}", OPTION[0]) } else { base.clone() }.into();
        }
        launch.environment.insert("OPENAI_BASE_URL", base);
    }
    if anthropic.is_some() || launch.has_upstream() {
        let base = launch.route("anthropic", &anthropic.unwrap_or_default());
        launch.environment.insert("ANTHROPIC_BASE_URL", base);
    }
}

fn names_a_url(setting: &Value) -> bool {
    match setting {
        Value::Object(fields) => fields.contains_key("baseUrl") || fields.values().any(names_a_url),
        Value::Array(items) => items.iter().any(names_a_url),
        _ => false,
    }
}
