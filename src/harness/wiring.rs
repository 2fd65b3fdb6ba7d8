//! Works out the edits to a harness's user settings that point it at the service permanently, and the upstream behind
//! each route.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::ensure;
use pleat_strategies::Tokens;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    Redirects, aider, claude, cline, clouds, codex, gemini, no_proxy, opencode, path_segment, pi, qwen, variable,
};
use crate::config::service::OutrankedVariable;
use crate::config::without_password;
use crate::settings_file::{self, Assignment};
use crate::upstream::{BaseUrl, leads_to};

/// The harnesses that a setting can redirect. Each is named after its program.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum, strum::Display,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Harness {
    #[value(alias = "claude-code")]
    Claude,
    Codex,
    Opencode,
    Pi,
    Cline,
    #[value(alias = "gemini-cli")]
    Gemini,
    #[value(alias = "qwen-code")]
    Qwen,
    Aider,
}

/// The user's choices, and the changes that pleat made earlier.
#[derive(Clone)]
pub struct WiringContext {
    /// The service's URL.
    pub origin: String,
    /// The path of the pleat binary.
    pub program: String,
    /// The upstream that the user has named, which replaces the harness's own.
    pub upstream: Option<String>,
    pub recalls: bool,
    pub adds_status_line: bool,
    /// The text that each file would have without pleat's changes.
    pub originals: BTreeMap<PathBuf, String>,
    pub redirects: Redirects,
}

pub struct Wiring {
    harness: Harness,
    pub(super) context: WiringContext,
    /// The URLs of the upstreams that the service needs, by name.
    pub routes: BTreeMap<String, String>,
    /// For each route, the environment variable that the harness has followed until now.
    pub outranked: BTreeMap<String, OutrankedVariable>,
    pub edits: BTreeMap<PathBuf, Vec<Assignment>>,
    /// Variables in the harness's settings that the service needs as well, to reach the upstream.
    pub service_variables: BTreeMap<String, String>,
    /// Whether the harness supports a status line and has none yet.
    pub lacks_status_line: bool,
    pub warnings: Vec<String>,
}

impl Harness {
    pub const ALL: [Self; 8] =
        [Self::Claude, Self::Codex, Self::Opencode, Self::Pi, Self::Cline, Self::Gemini, Self::Qwen, Self::Aider];

    pub fn title(self) -> &'static str {
        match self {
            Self::Claude => "Claude Code",
            Self::Codex => "Codex",
            Self::Opencode => "OpenCode",
            Self::Pi => "pi",
            Self::Cline => "Cline",
            Self::Gemini => "Gemini CLI",
            Self::Qwen => "Qwen Code",
            Self::Aider => "aider",
        }
    }

    /// Whether the harness's program is on the path or its settings folder exists. An editor's extension brings its own
    /// program.
    pub fn is_installed(self) -> bool {
        let has_settings = self.settings_file().parent().is_some_and(Path::is_dir);
        // Other programs are also called pi.
        has_settings || (self != Self::Pi && crate::files::on_path(&self.to_string()).is_some())
    }

    /// The path of the user's settings file, according to this process's environment.
    pub fn settings_file(self) -> PathBuf {
        let path = match self {
            Self::Claude => claude::user_settings(),
            Self::Codex => codex::user_settings(),
            Self::Opencode => opencode::user_settings(),
            Self::Pi => pi::user_settings(),
            Self::Cline => cline::user_settings(),
            Self::Gemini => gemini::user_settings(),
            Self::Qwen => qwen::user_settings(),
            Self::Aider => aider::weakest_env_file(),
        };
        std::path::absolute(&path).unwrap_or(path)
    }

    /// The harness's files that hold a base URL of the form that `pleat enable` writes.
    pub fn files_that_seem_wired(self) -> Vec<PathBuf> {
        let pattern = regex::Regex::new(&format!(r#"http://(127\.[\d.]+|\[::1\]):\d+/{self}[-/]"#));
        let mut files = vec![self.settings_file()];
        match self {
            Self::Gemini => files.push(gemini::user_env_file()),
            Self::Qwen => files.push(qwen::user_env_file()),
            Self::Aider => files.extend(aider::files_in_home()),
            Self::Claude | Self::Codex | Self::Opencode | Self::Pi | Self::Cline => {}
        }
        files.retain(|path| pattern.as_ref().is_ok_and(|pattern| pattern.is_match(&super::read(path))));
        files
    }

    /// The variables set in this process that change where the harness's settings are or where its calls go.
    pub fn overriding_variables(self) -> Vec<&'static str> {
        let names: &[&str] = match self {
            Self::Claude => &claude::OVERRIDING_VARIABLES,
            Self::Codex => &["CODEX_HOME"],
            Self::Opencode => &opencode::OVERRIDING_VARIABLES,
            Self::Pi => &["PI_CODING_AGENT_DIR"],
            Self::Cline => &["CLINE_DIR", "CLINE_DATA_DIR", "CLINE_PROVIDER_SETTINGS_PATH"],
            Self::Gemini => &["GEMINI_CLI_HOME", clouds::GEMINI.variable],
            Self::Qwen => &qwen::OVERRIDING_VARIABLES,
            Self::Aider => &aider::overriding_variables(),
        };
        names.iter().copied().filter(|name| variable(name).is_some()).collect()
    }

    /// The harness's name in the ledger and the prompt size at which it compacts, if its settings at `path` set one.
    /// `by_variables` is the result of [`Harness::window_by_variables`] in the user's shell.
    pub fn window(self, path: &Path, by_variables: Option<Tokens>) -> Option<(&'static str, Tokens)> {
        let settings = settings_file::parse(path, &super::read(path)).unwrap_or_default();
        match self {
            Self::Claude => Some(("claude-code", by_variables.or(claude::window(&[&settings], |_| None))?)),
            Self::Codex => Some(("codex", codex::window(&[settings])?)),
            Self::Opencode | Self::Pi | Self::Cline | Self::Gemini | Self::Qwen | Self::Aider => None,
        }
    }

    pub fn window_by_variables(self) -> Option<Tokens> {
        claude::window(&[], variable).filter(|_| self == Self::Claude)
    }
}

impl Wiring {
    pub fn new(harness: Harness, context: WiringContext) -> anyhow::Result<Self> {
        let (routes, outranked, edits, service_variables, lacks_status_line, warnings) = Default::default();
        let mut wiring =
            Self { harness, context, routes, outranked, edits, service_variables, lacks_status_line, warnings };
        let path = harness.settings_file();
        match harness {
            Harness::Claude => claude::wire(&mut wiring, &path)?,
            Harness::Codex => codex::wire(&mut wiring, &path)?,
            Harness::Opencode => opencode::wire(&mut wiring, &path)?,
            Harness::Pi => pi::wire(&mut wiring, &path)?,
            Harness::Cline => cline::wire(&mut wiring, &path)?,
            Harness::Gemini => gemini::wire(&mut wiring, &path)?,
            Harness::Qwen => qwen::wire(&mut wiring, &path)?,
            Harness::Aider => aider::wire(&mut wiring, &path)?,
        }
        ensure!(
            wiring.context.upstream.is_none() || wiring.routes.len() == 1,
            "it has several providers, and --upstream would send all their keys to one; leave that flag out"
        );
        Ok(wiring)
    }

    /// The text of a file without pleat's changes. A missing file gives an empty string.
    pub(super) fn text(&self, path: &Path) -> anyhow::Result<String> {
        match self.context.originals.get(path) {
            Some(text) => Ok(text.clone()),
            None => Ok(settings_file::read(path)?.unwrap_or_default()),
        }
    }

    pub(super) fn settings(&self, path: &Path) -> anyhow::Result<Value> {
        settings_file::parse(path, &self.text(path)?)
    }

    /// The value that a file of variables or options gives to `name`, without pleat's changes.
    pub(super) fn setting(&self, path: &Path, name: &str) -> anyhow::Result<Option<String>> {
        Ok(settings_file::expanded(&self.settings(path)?, name, variable).filter(|value| !value.is_empty()))
    }

    /// The upstream that the service currently uses for this provider, if the harness still points at the service. The
    /// variable that named it may be missing from this shell, and the key must not then go to the provider's default
    /// URL.
    pub(super) fn earlier_upstream(&self, provider: &str) -> Option<String> {
        let base = format!("{}/{}", self.context.origin, self.route_name(provider));
        let is_in_use = self.context.originals.keys().any(|path| super::read(path).contains(&base));
        self.context.redirects.0.get(&base).filter(|_| is_in_use).cloned()
    }

    /// Records that pleat's setting for this provider overrides a shell variable.
    pub(super) fn outrank(&mut self, provider: &str, name: &str) {
        let outranked = OutrankedVariable { name: name.to_owned(), known_value: variable(name) };
        self.outranked.insert(self.route_name(provider), outranked);
    }

    fn route_name(&self, provider: &str) -> String {
        format!("{}-{}", self.harness, path_segment(provider))
    }

    /// Adds a route from this provider to `url`, and returns the service's base URL for it, without `/v1`.
    pub(super) fn route(&mut self, provider: &str, url: &str) -> anyhow::Result<String> {
        self.named_route(&self.route_name(provider), url)
    }

    pub(super) fn named_route(&mut self, name: &str, url: &str) -> anyhow::Result<String> {
        let WiringContext { origin, upstream, redirects, .. } = &self.context;
        let url = upstream.as_deref().unwrap_or(redirects.upstream_behind(url));
        let place = || format!("in {} or a variable", self.harness.settings_file().display());
        ensure!(
            !leads_to(url, origin),
            "its base URL {} is pleat's own, {origin}, so the upstream is not known; remove that, or pass --upstream",
            place()
        );
        if let Some(fix) = url.parse::<BaseUrl>().err().filter(|_| upstream.is_none()) {
            anyhow::bail!("its base URL '{}' {} is invalid: {fix}", without_password(url), place());
        }
        self.routes.insert(name.to_owned(), url.to_owned());
        Ok(format!("{origin}/{name}"))
    }

    pub(super) fn edit(&mut self, path: &Path, edit: Assignment) {
        self.edits.entry(path.to_owned()).or_default().push(edit);
    }

    /// Fails if one of these proxy variables would make the harness send its calls to an HTTP proxy instead of pleat.
    pub(super) fn check_proxies(&self, names: &[&str]) -> anyhow::Result<()> {
        match no_proxy::interfering(&self.context.origin, names, variable) {
            Some(name) => anyhow::bail!(
                "{name} would send its calls, and your key, to that proxy instead of pleat; add 127.0.0.1 to NO_PROXY \
                 and no_proxy in your shell's profile"
            ),
            None => Ok(()),
        }
    }
}
