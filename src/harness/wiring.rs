//! Works out the edits to a harness's user settings that point it at the service permanently, and the upstream behind
//! each route.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::ensure;
use serde_json::Value;

use super::{Redirects, no_proxy, path_segment, variable};
use crate::config::service::OutrankedVariable;
use crate::config::without_password;
use crate::settings_file::{self, Assignment};
use crate::upstream::{BaseUrl, leads_to};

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
    harness: String,
    settings_file: PathBuf,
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

impl Wiring {
    /// Starts without any edits, for the harness that has this name and this settings file.
    pub(super) fn new(harness: String, settings_file: PathBuf, context: WiringContext) -> Self {
        let (routes, outranked, edits, service_variables, lacks_status_line, warnings) = Default::default();
        Self {
            harness,
            settings_file,
            context,
            routes,
            outranked,
            edits,
            service_variables,
            lacks_status_line,
            warnings,
        }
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
        let place = || format!("in {} or a variable", self.settings_file.display());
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
