//! What a running pleat reports about itself to its owner's other commands, such as `pleat doctor`.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::config::Config;
use crate::store::Store;

/// Both paths answer with JSON: the first with an [`About`], and the second with the report of the session that the
/// query parameter `session` names.
pub const ABOUT_PATH: &str = "/ui/about.json";
pub const STATUS_PATH: &str = "/ui/status.json";

/// Another version of pleat may read it, so new fields need defaults.
#[derive(Clone, Serialize, Deserialize)]
pub struct About {
    pub version: String,
    /// Identifies the program's file as it was when the process started.
    pub build: Option<Build>,
    /// Whether it serves the harnesses that `pleat enable` has pointed at it.
    pub is_service: bool,
    pub store_is_failing: bool,
    pub destinations: Destinations,
}

/// Where a pleat sends requests and stores records. A running pleat's can differ from its settings until it reloads.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Destinations {
    pub store: String,
    /// Each upstream's address, by its name.
    pub upstreams: BTreeMap<String, String>,
}

impl Destinations {
    pub fn of(config: &Config, store: &Store) -> Self {
        let upstreams = config.upstreams.iter().map(|upstream| (upstream.name.clone(), upstream.address.clone()));
        Self { store: store.name(), upstreams: upstreams.collect() }
    }
}

/// Tells apart two builds of one version.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Build {
    bytes: u64,
    modified: SystemTime,
}

impl Build {
    pub fn of(program: &Path) -> Option<Self> {
        let file = program.metadata().ok()?;
        Some(Self { bytes: file.len(), modified: file.modified().ok()? })
    }

    pub fn of_this_process() -> Option<Self> {
        Self::of(&std::env::current_exe().ok()?)
    }
}
