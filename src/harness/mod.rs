//! Points a harness at the proxy in the way that it needs, and finds the upstream that it would have used. A [`Launch`]
//! does so for one run, and changes no settings. A [`Wiring`] does so for good.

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
pub use wiring::{Harness, Wiring, WiringContext};

const OPENAI: &str = "https://api.openai.com/v1";
const ANTHROPIC: &str = "https://api.anthropic.com";
const HARNESSES: [&str; 9] = ["claude", "codex", "opencode", "gemini", "pi", "qwen", "copilot", "aider", "cline"];
/// First arguments with which those call no model.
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

/// The base URLs at the user's service, each with the upstream behind it.
#[derive(Clone, Default)]
pub struct Redirects(pub BTreeMap<String, String>);

impl Redirects {
    /// Where calls to `url` end up. Any URL but the service's stands for itself.
    fn upstream_behind<'a>(&'a self, url: &'a str) -> &'a str {
        self.0.get(url.trim().trim_end_matches('/').trim_end_matches("/v1")).map_or(url, String::as_str)
    }
}

pub struct Launch {
    pub program: OsString,
    pub arguments: Vec<OsString>,
    pub environment: BTreeMap<&'static str, String>,
    /// The upstreams that the proxy needs: a name and a URL.
    pub routes: BTreeMap<String, String>,
    /// The harness's name in the ledger.
    pub name: String,
    /// The size of a prompt at which its settings have it compact by itself.
    pub window: Option<Tokens>,
    /// The command only prints something or manages the harness itself, so no call of a model is expected.
    pub calls_no_model: bool,
    /// What the user should know before the terminal is handed over.
    pub warnings: Vec<String>,
    /// Why some of its calls will go round the proxy, and so round any spending limit.
    pub bypasses: Vec<String>,
    /// Settings that the harness reads and saves in the place of its own.
    pub settings_copy: Option<SettingsCopy>,
    /// A file for the harness to read, which is deleted after the run.
    scratch_file: Option<ScratchFile>,
    origin: String,
    /// The address of the upstream that the user has named, which replaces the harness's own.
    upstream: Option<String>,
    /// A run takes the place of the service, and does not stand before it.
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
            // Nothing is pointed at it, but the proxy does not start without an upstream.
            launch.route("openai", OPENAI);
        }
        if launch.name == "mini" {
            "mini-swe-agent".clone_into(&mut launch.name);
        }
        Ok(launch)
    }

    /// The words that make the harness go on with this session.
    pub fn resuming(&self, session: &str) -> Option<[String; 3]> {
        let word = match self.name.as_str() {
            "claude" => "--resume",
            "codex" => "resume",
            "opencode" => "--session",
            _ => return None,
        };
        Some([&self.program.to_string_lossy(), word, session].map(str::to_owned))
    }

    /// Keeps the harness's calls to pleat away from any HTTP proxy. `setting` gives the value that the harness would
    /// find for a variable, in its own files too.
    fn exempt_from_proxies(&mut self, setting: impl Fn(&str) -> Option<String>) {
        if let Some(hosts) = no_proxy::exemptions(&self.origin, setting) {
            self.environment.extend(no_proxy::VARIABLES.map(|name| (name, hosts.clone())));
        }
    }

    fn has_upstream(&self) -> bool {
        self.upstream.is_some()
    }

    /// The proxy's base URL, without `/v1`, for calls that would have gone to `url`.
    fn route(&mut self, name: &str, url: &str) -> String {
        if self.has_upstream() {
            return self.origin.clone();
        }
        let name = format!("via-{}", path_segment(name));
        self.routes.insert(name.clone(), self.redirects.upstream_behind(url).to_owned());
        format!("{}/{name}", self.origin)
    }

    /// Sets the variables that the official SDKs and LiteLLM read. `setting` gives the value that one would have had.
    fn point_sdks(&mut self, setting: impl Fn(&str) -> Option<String>) {
        let providers: [(&str, &[&'static str], &str, &str); 4] = [
            ("openai", &["OPENAI_BASE_URL", "OPENAI_API_BASE"], OPENAI, "/v1"),
            ("anthropic", &["ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE"], ANTHROPIC, ""),
            ("openrouter", &["OPENROUTER_API_BASE"], "openrouter", "/v1"),
            ("deepseek", &["DEEPSEEK_API_BASE"], "deepseek", "/v1"),
        ];
        // With one upstream for everything, a third party's key must not be sent there.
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
        // Dropping them deletes them.
        drop(ScratchFile::leftovers(folder));
        let file = ScratchFile::write(folder, suffix, text).with_context(|| self.cannot_write(folder))?;
        Ok(self.scratch_file.insert(file).path().display().to_string())
    }

    fn cannot_write(&self, folder: &Path) -> String {
        format!("{} needs a file for this run; make {} writable", self.name, folder.display())
    }

    /// Adds an option after the user's own of that name, which it then outranks, or else before all arguments.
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

/// The folder that `variable` names, or else `usual` below the home folder.
fn folder(name: &str, usual: &str) -> PathBuf {
    variable(name).map_or_else(|| std::env::home_dir().unwrap_or_default().join(usual), PathBuf::from)
}

/// The working folder and its parents up to the root of the repository, or else of the disk, nearest first.
fn project_folders() -> Vec<PathBuf> {
    let here = std::env::current_dir().unwrap_or_default();
    let depth = here.ancestors().position(|folder| folder.join(".git").exists());
    here.ancestors().take(depth.map_or(usize::MAX, |depth| depth + 1)).map(Path::to_owned).collect()
}

/// A harness's own file. One that is missing or damaged is the harness's to complain about.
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
