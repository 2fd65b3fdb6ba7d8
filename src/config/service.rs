//! The settings that only the user's own service has. That is the server which `pleat enable` starts.

use std::collections::BTreeMap;

use pleat_strategies::Tokens;
use serde::{Deserialize, Serialize};

use crate::upstream::leads_to;

/// Codex's upstream depends on its kind of login, which can change at any time. Its base URL names the first of these
/// routes, and requests with a ChatGPT login are redirected to the second.
pub const CODEX_BY_LOGIN: &str = "codex";
pub const CODEX_WITH_CHATGPT: &str = "codex-chatgpt";
/// The name under which launchd hands the service its port.
pub const LAUNCHD_SOCKET: &str = "pleat";

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Service {
    /// The prompt size at which each harness's own settings make it compact, by the harness's name in the ledger.
    pub harness_windows: BTreeMap<String, Tokens>,
    /// The base URL variable that each route's harness would use if pleat's setting did not override it.
    pub outranked: BTreeMap<String, OutrankedVariable>,
}

/// A base URL variable that a harness no longer reads, because pleat's setting overrides it. A user who sets it for one
/// command also sets that upstream's key, so pleat honours it in the harness's place. `pleat enable` stores this.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct OutrankedVariable {
    pub name: String,
    /// The variable's value when the route was made. The route's own upstream already corresponds to it.
    pub known_value: Option<String>,
}

impl OutrankedVariable {
    /// Returns the upstream that the variable names in a harness's `environment`, unless that is the known value or the
    /// service itself at `origin`.
    pub fn other_upstream(&self, origin: &str, environment: impl Fn(&str) -> Option<String>) -> Option<String> {
        let is_other = |url: &String| Some(url) != self.known_value.as_ref() && !leads_to(url, origin);
        environment(&self.name).filter(|url| !url.trim().is_empty()).filter(is_other)
    }
}
