//! The record of the setup that `pleat enable` made, which `pleat disable` uses to undo it.

pub mod probe;
pub mod service_manager;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::Context;
use pleat_strategies::Tokens;
use serde::{Deserialize, Serialize};

use crate::config::service::{OutrankedVariable, Service};
use crate::config::{File, UpstreamEntry, config_folder};
use crate::harness::{Harness, Redirects, Wiring, WiringContext};
use crate::settings_file::{self, ChangedFile};
use crate::upstream::{BaseUrl, leads_to};

const FILE_NAME: &str = "enabled.v1.json";

/// The saved setup. It is stored as JSON that only the user can read, so a new field needs a default.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Enablement {
    pub address: SocketAddr,
    /// The path of the pleat binary.
    pub program: String,
    /// The flags of `serve`, each under its key in `pleat.toml`.
    pub flags: BTreeMap<String, String>,
    /// Whether systemd or launchd starts pleat.
    pub has_service: bool,
    /// Whether to add a status line to Claude Code, or `None` if the user has not chosen yet.
    pub adds_status_line: Option<bool>,
    pub harnesses: BTreeMap<Harness, EnabledHarness>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct EnabledHarness {
    pub settings_file: PathBuf,
    /// The upstream that the user chose in place of the harness's own.
    pub upstream: Option<String>,
    /// Each route's target, by route name. A target is a URL or a name from `[upstreams]`.
    pub routes: BTreeMap<String, String>,
    /// For each route, the environment variable that the harness would follow if pleat's setting did not override it.
    #[serde(default)]
    pub outranked: BTreeMap<String, OutrankedVariable>,
    /// The prompt size at which the harness compacts, according to the user's shell variables. It is saved because the
    /// service does not inherit those variables.
    pub window_by_variables: Option<Tokens>,
    pub files: Vec<ChangedFile>,
}

impl Enablement {
    pub fn path() -> anyhow::Result<PathBuf> {
        Ok(config_folder().context("there is no home folder to keep settings in")?.join(FILE_NAME))
    }

    /// Reads the saved setup. Returns `None` if pleat is not enabled.
    pub fn read() -> anyhow::Result<Option<Self>> {
        let Ok(path) = Self::path() else { return Ok(None) };
        let damaged = |error: serde_json::Error| {
            anyhow::anyhow!(
                "{} is damaged on line {}; restore it from a backup, or delete it and take pleat's address out of each \
                 harness's settings by hand",
                path.display(),
                error.line()
            )
        };
        settings_file::read(&path)?.map(|text| serde_json::from_str(&text).map_err(damaged)).transpose()
    }

    pub fn save(&self) -> anyhow::Result<()> {
        settings_file::write(&Self::path()?, &serde_json::to_string_pretty(self)?)
    }

    pub fn delete() -> anyhow::Result<()> {
        let path = Self::path()?;
        std::fs::remove_file(&path).with_context(|| format!("cannot delete {}", path.display()))?;
        // This fails, harmlessly, if the folder holds other files.
        let _ = std::fs::remove_dir(path.with_file_name(""));
        Ok(())
    }

    pub fn origin(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn config_file(&self) -> Option<&Path> {
        self.flags.get("config").map(Path::new)
    }

    /// Applies the saved flags on top of the settings file.
    pub fn overlay(&self, file: &mut File) -> anyhow::Result<()> {
        let mut flags = self.flags.iter().filter(|(key, _)| *key != "config");
        flags.try_for_each(|(key, value)| file.set(key, &value.as_str().into()))
    }

    /// The service's settings: the user's file, the saved flags, and each harness's routes.
    pub fn settings(&self) -> anyhow::Result<File> {
        let mut file = File::find(self.config_file())?;
        file.drop_server_settings();
        self.overlay(&mut file)?;
        let entry = |target: &String| {
            let named = file.upstreams.iter().find(|(name, _)| name.eq_ignore_ascii_case(target));
            named
                .map_or_else(|| UpstreamEntry { url: target.clone(), ..UpstreamEntry::default() }, |(_, it)| it.clone())
        };
        let routes: Vec<_> = self.routes().map(|(name, target)| (name.clone(), entry(target))).collect();
        file.drop_unused_upstreams();
        file.upstreams.extend(routes);
        file.flags.listen = Some(self.address);
        file.service = Some(self.service());
        Ok(file)
    }

    /// Reads the service's view of the harnesses from their current settings files.
    pub fn service(&self) -> Service {
        let windows =
            self.harnesses.iter().filter_map(|(it, own)| it.window(&own.settings_file, own.window_by_variables));
        Service {
            harness_windows: windows.map(|(name, window)| (name.to_owned(), window)).collect(),
            outranked: self.harnesses.values().flat_map(|own| own.outranked.clone()).collect(),
        }
    }

    /// Maps each of the service's base URLs to its upstream. Routes to an upstream named in `pleat.toml` are left out,
    /// because only the service has that upstream's key.
    pub fn redirects(&self) -> Redirects {
        let routes = self.routes().filter(|(_, target)| target.parse::<BaseUrl>().is_ok());
        Redirects(routes.map(|(name, url)| (format!("{}/{name}", self.origin()), url.clone())).collect())
    }

    /// Like [`Self::redirects`], for a harness that inherits this process's environment variables.
    pub fn redirects_from_here(&self) -> Redirects {
        let (origin, mut redirects) = (self.origin(), self.redirects());
        for (route, variable) in self.harnesses.values().flat_map(|own| &own.outranked) {
            let other = variable.other_upstream(&origin, |name| std::env::var(name).ok());
            redirects.0.extend(other.map(|url| (format!("{origin}/{route}"), url)));
        }
        redirects
    }

    /// Works out how to point a harness at the service, as if pleat had not changed its settings yet.
    pub fn wiring(&self, harness: Harness, upstream: Option<&str>) -> anyhow::Result<Wiring> {
        let earlier = self.harnesses.get(&harness).into_iter().flat_map(|own| &own.files);
        let originals = earlier.map(|file| Ok((file.path.clone(), file.text_without_changes()?.unwrap_or_default())));
        let context = WiringContext {
            origin: self.origin(),
            program: self.program.clone(),
            upstream: upstream.map(str::to_owned),
            recalls: self.settings()?.flags.recall == Some(true),
            adds_status_line: self.adds_status_line == Some(true),
            originals: originals.collect::<anyhow::Result<_>>()?,
            redirects: self.redirects(),
        };
        harness.wiring(context)
    }

    fn routes(&self) -> impl Iterator<Item = (&String, &String)> {
        self.harnesses.values().flat_map(|harness| &harness.routes)
    }
}

impl EnabledHarness {
    /// Whether every base URL that pleat set is still in the harness's settings.
    pub fn points_at(&self, origin: &str) -> bool {
        self.files.iter().all(|file| {
            let text = settings_file::read(&file.path).ok().flatten().unwrap_or_default();
            let settings = settings_file::parse(&file.path, &text).unwrap_or_default();
            let edits = file.changes.iter().map(|change| &change.edit);
            edits
                .filter(|edit| edit.value.as_str().is_some_and(|url| leads_to(url, origin)))
                .all(|it| it.holds_in(&settings))
        })
    }
}

/// A message for the user if a harness points at pleat although pleat was never enabled here, which happens when
/// settings are copied from another machine.
pub fn leftovers() -> Option<String> {
    let wired = Harness::ALL.into_iter().flat_map(Harness::files_that_seem_wired);
    let files: Vec<String> = wired.map(|path| path.display().to_string()).collect();
    (!files.is_empty()).then(|| {
        format!(
            "pleat is not enabled here, but its address is in {}; put the old base URL back by hand",
            files.join(" and ")
        )
    })
}

/// Formats an upstream for display: its name, or its URL without credentials.
pub fn shown(target: &str) -> String {
    target.parse::<BaseUrl>().map_or_else(|_| crate::config::without_password(target), |url| url.address())
}

/// Lists upstreams for a sentence, as in "a, b or c".
pub fn listed<'a>(targets: impl Iterator<Item = &'a String>) -> String {
    let mut all: Vec<String> = targets.map(|target| shown(target)).collect();
    let last = all.pop().unwrap_or_default();
    if all.is_empty() { last } else { format!("{} or {last}", all.join(", ")) }
}
