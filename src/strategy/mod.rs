//! Looks up strategies by name, including tuned ones and `exec:` commands.

mod exec;
mod parameters;
mod split;

use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use pleat_engine::NamedStrategy;
use pleat_strategies::Strategy;

use exec::Exec;
use parameters::with_parameter;
pub use parameters::{read_assignment, with_each_value};
pub use split::{Arm, Split};

#[derive(Clone)]
pub struct Strategies(Vec<NamedStrategy>);

impl Default for Strategies {
    fn default() -> Self {
        Self(NamedStrategy::all_built_in().into())
    }
}

impl Strategies {
    pub fn add(&mut self, name: &str, strategy: Arc<dyn Strategy>) {
        self.put(NamedStrategy::new(name, strategy, true));
    }

    /// Adds the entries of `[strategies]`.
    pub fn configure(&mut self, entries: &[(String, String)], timeout: Duration) -> anyhow::Result<()> {
        for (name, meaning) in entries {
            let strategy = self.resolve(meaning, &format!("`{name}` in [strategies]"), timeout)?;
            self.put(NamedStrategy { name: name.as_str().into(), ..strategy });
        }
        Ok(())
    }

    /// Returns the strategy that a client asks for. A client can give a name, but never a command.
    pub fn get(&self, name: &str) -> Option<&NamedStrategy> {
        self.0.iter().find(|strategy| strategy.name.eq_ignore_ascii_case(name.trim()))
    }

    /// Returns the strategy that the operator asks for: a name with optional parameters, or `exec:COMMAND`. An error
    /// names the `setting` that had this value.
    pub fn resolve(&self, value: &str, setting: &str, timeout: Duration) -> anyhow::Result<NamedStrategy> {
        let strategy = match value.trim().strip_prefix("exec:") {
            Some(command) => {
                Exec::new(command, timeout).map(|exec| NamedStrategy::new(&exec.name(), Arc::new(exec), false))
            }
            None => self.get(value).cloned().map_or_else(|| self.tuned(value), Ok),
        };
        strategy.map_err(|fix| anyhow!("invalid value '{value}' for {setting}: {fix}"))
    }

    fn tuned(&self, text: &str) -> Result<NamedStrategy, String> {
        let mut parts = text.split(':');
        let named = parts.next().and_then(|name| self.get(name)).cloned();
        let named = named.ok_or_else(|| format!("use {}, or exec:COMMAND", self.names()))?;
        parts.try_fold(named, |strategy, assignment| {
            let (name, value) = read_assignment(assignment)?;
            with_parameter(strategy, name, value)
        })
    }

    pub fn names(&self) -> String {
        self.0.iter().map(|strategy| &*strategy.name).collect::<Vec<_>>().join(", ")
    }

    pub fn put(&mut self, strategy: NamedStrategy) {
        self.0.retain(|other| !other.name.eq_ignore_ascii_case(&strategy.name));
        self.0.push(strategy);
    }
}
