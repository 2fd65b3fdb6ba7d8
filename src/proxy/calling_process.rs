//! Reads a harness's environment and working folder from its process. The user's own service needs this, because unlike
//! `pleat run` it did not start the harness.

use std::collections::BTreeMap;

use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System, UpdateKind};

pub struct CallingProcess {
    /// The process's base URL variables. Its other variables can hold keys, and so are not kept.
    base_urls: BTreeMap<String, String>,
    /// False if the system did not reveal the process's environment.
    pub has_variables: bool,
    /// The name of its working folder.
    pub folder_name: Option<String>,
}

impl CallingProcess {
    pub fn read(id: u32) -> Option<Self> {
        let (id, mut system) = (Pid::from_u32(id), System::new().ok()?);
        let wanted =
            ProcessRefreshKind::nothing().without_tasks().with_environ(UpdateKind::Always).with_cwd(UpdateKind::Always);
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[id]), false, wanted);
        let process = system.process(id)?;
        let variables = process.environ().iter().filter_map(|variable| variable.to_str()?.split_once('='));
        let base_urls = variables.filter(|(name, _)| name.ends_with("_BASE_URL") || name.ends_with("_API_BASE"));
        Some(Self {
            base_urls: base_urls.map(|(name, value)| (name.to_owned(), value.to_owned())).collect(),
            has_variables: !process.environ().is_empty(),
            folder_name: process.cwd().and_then(|folder| Some(folder.file_name()?.to_string_lossy().into_owned())),
        })
    }

    pub fn base_url(&self, variable: &str) -> Option<String> {
        self.base_urls.get(variable).cloned()
    }
}
