//! Points Copilot CLI at pleat. It reads a base URL from the environment, but only when the user brings their own
//! provider.

use super::{Launch, variable};

const BASE_URL: &str = "COPILOT_PROVIDER_BASE_URL";

pub(super) fn point(launch: &mut Launch) {
    let Some(own) = variable(BASE_URL).or(launch.upstream.clone()) else {
        return launch.bypasses.push(format!("Copilot CLI calls GitHub's models unless {BASE_URL} names a provider"));
    };
    let suffix = match variable("COPILOT_PROVIDER_TYPE").map(|kind| kind.to_lowercase()).as_deref() {
        None | Some("openai") => "/v1",
        Some("anthropic") => "",
        Some(kind) => {
            return launch
                .bypasses
                .push(format!("Copilot CLI's provider is of type {kind}; point it at `pleat serve`"));
        }
    };
    let base = launch.route("copilot", &own) + suffix;
    launch.environment.insert(BASE_URL, base);
}
