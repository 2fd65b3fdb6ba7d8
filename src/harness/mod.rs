//! Points each harness at pleat, and finds the upstream that the harness would have used. A [`Launch`] does this for
//! one run without changing any settings. A [`Wiring`] does it permanently.

mod aider;
mod claude;
mod cline;
mod clouds;
mod codex;
mod copilot;
mod gemini;
mod no_proxy;
mod opencode;
mod pi;
mod qwen;
mod recall;
mod scratch_file;
mod settings_copy;
mod supported;
mod wiring;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::Context;
use pleat_strategies::Tokens;

pub use claude::base_url_of_parent;
pub use clouds::export_line;

use scratch_file::ScratchFile;
pub use settings_copy::SettingsCopy;
pub use supported::Harness;
pub use wiring::{Wiring, WiringContext};

const OPENAI: &str = "https://api.openai.com/v1";
const ANTHROPIC: &str = "https://api.anthropic.com";
const HARNESSES: [&str; 9] = ["claude", "codex", "opencode", "gemini", "pi", "qwen", "copilot", "aider", "cline"];
/// Subcommands with which the known harnesses call no model.
const HOUSEKEEPING: [&str; 15] = [
    "-v",
    "auth",
    "completion",
    "config",
    "doctor",
    "help",
    "install",
    "login",
    "logout",
    "mcp",
    "models",
    "plugin",
    "update",
    "upgrade",
    "version",
];

/// The base URLs of the user's pleat service, each with the upstream that it forwards to.
#[derive(Clone, Default)]
pub struct Redirects(pub BTreeMap<String, String>);

impl Redirects {
    /// Resolves a URL of the service to its upstream. Any other URL is returned unchanged.
    fn upstream_behind<'a>(&'a self, url: &'a str) -> &'a str {
        self.0.get(url.trim().trim_end_matches('/').trim_end_matches("/v1")).map_or(url, String::as_str)
    }
}

pub struct Launch {
    pub program: OsString,
    pub arguments: Vec<OsString>,
    pub environment: BTreeMap<&'static str, String>,
    /// The URLs of the upstreams that the proxy needs, by name.
    pub routes: BTreeMap<String, String>,
    /// The harness's name in the ledger.
    pub name: String,
    /// The prompt size at which the harness compacts by itself, according to its settings.
    pub window: Option<Tokens>,
    /// Whether the command only prints something or manages the harness, so that no model call is expected.
    pub calls_no_model: bool,
    /// Warnings to print before the harness takes over the terminal.
    pub warnings: Vec<String>,
    /// The reasons why some of the harness's calls will bypass pleat, and therefore any spending limit.
    pub bypasses: Vec<String>,
    /// A temporary copy of the harness's settings, which it reads and saves instead of the original.
    pub settings_copy: Option<SettingsCopy>,
    /// A file for the harness to read, which is deleted after the run.
    scratch_file: Option<ScratchFile>,
    origin: String,
    /// The address given with `--upstream`, which replaces the harness's own upstream.
    upstream: Option<String>,
    /// The routes of the user's service. A run calls their upstreams directly, so that no request passes through pleat
    /// twice.
    redirects: Redirects,
}

impl Launch {
    pub fn new(
        program: OsString,
        arguments: Vec<OsString>,
        origin: String,
        upstream: Option<String>,
        redirects: Redirects,
    ) -> anyhow::Result<Self> {
        let name = Path::new(&program).file_stem().unwrap_or_default().to_string_lossy().into_owned();
        let (environment, routes, window, warnings, bypasses, settings_copy, scratch_file) = Default::default();
        let mut launch = Self {
            program,
            arguments,
            environment,
            routes,
            name,
            window,
            calls_no_model: false,
            warnings,
            bypasses,
            settings_copy,
            scratch_file,
            origin,
            upstream,
            redirects,
        };
        let is_known = HARNESSES.contains(&&*launch.name);
        launch.calls_no_model = launch.has_flag(&["--version", "--help"])
            || (is_known && (launch.has_flag(&["-h", "-V"]) || launch.has_subcommand(&HOUSEKEEPING)));
        launch.exempt_from_proxies(variable);
        match launch.name.as_str() {
            "claude" => claude::point(&mut launch)?,
            "codex" => codex::point(&mut launch)?,
            "opencode" => opencode::point(&mut launch)?,
            "gemini" => gemini::point(&mut launch)?,
            "pi" => pi::point(&mut launch)?,
            "qwen" => qwen::point(&mut launch)?,
            "copilot" => copilot::point(&mut launch),
            "aider" => aider::point(&mut launch)?,
            "cline" => cline::point(&mut launch)?,
            _ => {
                launch.point_sdks(variable);
                clouds::point_sdks(&mut launch);
            }
        }
        if launch.routes.is_empty() {
            // Nothing uses this route, but the proxy needs at least one upstream to start.
            launch.route("openai", OPENAI);
        }
        if launch.name == "mini" {
            "mini-swe-agent".clone_into(&mut launch.name);
        }
        Ok(launch)
    }

    /// The command that resumes this session in the harness.
    pub fn resuming(&self, session: &str) -> Option<[String; 3]> {
        let word = match self.name.as_str() {
            "claude" => "--resume",
            "codex" => "resume",
            "opencode" => "--session",
            _ => return None,
        };
        Some([&self.program.to_string_lossy(), word, session].map(str::to_owned))
    }

    /// Exempts the harness's calls to pleat from any HTTP proxy. `setting` looks up a variable as the harness would, in
    /// its own files too.
    fn exempt_from_proxies(&mut self, setting: impl Fn(&str) -> Option<String>) {
        if let Some(hosts) = no_proxy::exemptions(&self.origin, setting) {
            self.environment.extend(no_proxy::VARIABLES.map(|name| (name, hosts.clone())));
        }
    }

    fn has_upstream(&self) -> bool {
        self.upstream.is_some()
    }

    /// Adds a route to `url`, and returns pleat's base URL for it, without `/v1`.
    fn route(&mut self, name: &str, url: &str) -> String {
        if self.has_upstream() {
            return self.origin.clone();
        }
        let name = format!("via-{}", path_segment(name));
        self.routes.insert(name.clone(), self.redirects.upstream_behind(url).to_owned());
        format!("{}/{name}", self.origin)
    }

    /// Sets the variables that the official SDKs and LiteLLM read. `setting` looks up a variable's original value.
    fn point_sdks(&mut self, setting: impl Fn(&str) -> Option<String>) {
        let providers: [(&str, &[&'static str], &str, &str); 4] = [
            ("openai", &["OPENAI_BASE_URL", "OPENAI_API_BASE"], OPENAI, "/v1"),
            ("anthropic", &["ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE"], ANTHROPIC, ""),
            ("openrouter", &["OPENROUTER_API_BASE"], "openrouter", "/v1"),
            ("deepseek", &["DEEPSEEK_API_BASE"], "deepseek", "/v1"),
        ];
        // With a single upstream for all calls, other providers' keys must not be sent to it.
        for (name, variables, usual, version) in providers.into_iter().take(if self.has_upstream() { 2 } else { 4 }) {
            let base = self.route(name, &variables.iter().find_map(|name| setting(name)).unwrap_or(usual.to_owned()));
            self.environment.extend(variables.iter().map(|&variable| (variable, format!("{base}{version}"))));
        }
    }

    /// Each value of an option, written `--name value` or `--name=value`, with the index of the argument that holds it.
    fn option(&self, names: &[&str]) -> Vec<(usize, String)> {
        let words = self.arguments.iter().map(|word| word.to_string_lossy()).take_while(|word| word != "--");
        let words: Vec<_> = words.collect();
        let value = |(index, word): (usize, &std::borrow::Cow<'_, str>)| match word.split_once('=') {
            Some((name, value)) if names.contains(&name) => Some((index, value.to_owned())),
            _ => words.get(index + 1).filter(|_| names.contains(&&**word)).map(|value| (index + 1, value.to_string())),
        };
        words.iter().enumerate().filter_map(value).collect()
    }

    fn has_flag(&self, names: &[&str]) -> bool {
        let mut words = self.arguments.iter().map(|word| word.to_string_lossy()).take_while(|word| word != "--");
        words.any(|word| names.contains(&word.split('=').next().unwrap_or_default()))
    }

    fn has_subcommand(&self, names: &[&str]) -> bool {
        self.arguments.first().is_some_and(|first| names.iter().any(|name| first == name))
    }

    /// Changes the value that [`Launch::option`] has found at `index`.
    fn replace_option(&mut self, index: usize, value: &str) {
        let word = self.arguments[index].to_string_lossy().into_owned();
        let joined_name = word.split_once('=').map(|(name, _)| name).filter(|name| name.starts_with('-'));
        self.arguments[index] = joined_name.map_or(value.to_owned(), |name| format!("{name}={value}")).into();
    }

    /// Writes a file for this run that only the user can read, and returns its path.
    fn write_scratch_file(&mut self, folder: &Path, suffix: &str, text: &str) -> anyhow::Result<String> {
        // Dropping the files that earlier runs left behind deletes them.
        drop(ScratchFile::leftovers(folder));
        let file = ScratchFile::write(folder, suffix, text).with_context(|| self.cannot_write(folder))?;
        Ok(self.scratch_file.insert(file).path().display().to_string())
    }

    fn cannot_write(&self, folder: &Path) -> String {
        format!("{} needs a file for this run; make {} writable", self.name, folder.display())
    }

    /// Adds an option after the user's own option of that name, so that it overrides theirs. If there is none, it goes
    /// before all arguments.
    fn add_option(&mut self, names: &[&str], value: String) {
        let place = self.option(names).last().map_or(0, |(index, _)| index + 1);
        self.arguments.splice(place..place, [names[0].into(), value.into()]);
    }
}

fn path_segment(name: &str) -> String {
    name.chars().map(|letter| if letter.is_ascii_alphanumeric() { letter } else { '-' }).collect()
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty())
}

/// The folder that the variable `name` holds, or else `usual` in the home folder.
fn folder(name: &str, usual: &str) -> PathBuf {
    variable(name).map_or_else(|| std::env::home_dir().unwrap_or_default().join(usual), PathBuf::from)
}

/// The working folder and its parents up to the root of the repository, or else of the disk, nearest first.
fn project_folders() -> Vec<PathBuf> {
    let here = std::env::current_dir().unwrap_or_default();
    let depth = here.ancestors().position(|folder| folder.join(".git").exists());
    here.ancestors().take(depth.map_or(usize::MAX, |depth| depth + 1)).map(Path::to_owned).collect()
}

/// Reads one of the harness's files. A missing or damaged file reads as empty, because the harness will report it.
fn read(path: &Path) -> String {
    crate::files::read_text(path).unwrap_or_default()
}

/// The value of a variable in the first of these `.env` files that sets it.
fn in_env_files(paths: &[PathBuf], name: &str) -> Option<String> {
    paths.iter().find_map(|path| {
        let settings = crate::settings_file::parse(Path::new(".env"), &read(path)).ok()?;
        crate::settings_file::expanded(&settings, name, variable)
    })
}

fn read_json(path: &Path) -> serde_json::Value {
    json5::from_str(&read(path)).unwrap_or_default()
}
