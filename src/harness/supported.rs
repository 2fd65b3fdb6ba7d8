//! The harnesses that `pleat enable` supports, and where each keeps its settings.

use std::path::{Path, PathBuf};

use anyhow::ensure;
use pleat_strategies::Tokens;
use serde::{Deserialize, Serialize};

use super::{Wiring, WiringContext, aider, claude, cline, clouds, codex, gemini, opencode, pi, qwen, variable};
use crate::settings_file;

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

    /// Works out the edits that point this harness at the service.
    pub fn wiring(self, context: WiringContext) -> anyhow::Result<Wiring> {
        let path = self.settings_file();
        let mut wiring = Wiring::new(self.to_string(), path.clone(), context);
        match self {
            Self::Claude => claude::wire(&mut wiring, &path)?,
            Self::Codex => codex::wire(&mut wiring, &path)?,
            Self::Opencode => opencode::wire(&mut wiring, &path)?,
            Self::Pi => pi::wire(&mut wiring, &path)?,
            Self::Cline => cline::wire(&mut wiring, &path)?,
            Self::Gemini => gemini::wire(&mut wiring, &path)?,
            Self::Qwen => qwen::wire(&mut wiring, &path)?,
            Self::Aider => aider::wire(&mut wiring, &path)?,
        }
        ensure!(
            wiring.context.upstream.is_none() || wiring.routes.len() == 1,
            "it has several providers, and --upstream would send all their keys to one; leave that flag out"
        );
        Ok(wiring)
    }
}
