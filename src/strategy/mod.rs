//! Strategies by name.

mod exec;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use pleat_strategies::{DropOldest, Fold, Mask, Strategy, Summarize, Truncate};

use exec::Exec;

#[derive(Clone)]
pub struct NamedStrategy {
    pub name: Arc<str>,
    pub strategy: Arc<dyn Strategy>,
    /// If not, nothing has to happen ahead of a cut.
    pub may_summarize: bool,
}

#[derive(Clone)]
pub struct Strategies(Vec<NamedStrategy>);

impl NamedStrategy {
    pub fn needs_a_model(&self) -> bool {
        self.may_summarize && &*self.name == "summarize"
    }
}

impl Default for Strategies {
    fn default() -> Self {
        let built_in: [(&str, Arc<dyn Strategy>); 5] = [
            ("fold", Arc::new(Fold)),
            ("truncate", Arc::new(Truncate)),
            ("mask", Arc::new(Mask)),
            ("drop", Arc::new(DropOldest)),
            ("summarize", Arc::new(Summarize)),
        ];
        let named = |(name, strategy): (&str, _)| NamedStrategy {
            name: name.into(),
            strategy,
            may_summarize: name == "summarize",
        };
        Self(built_in.map(named).into())
    }
}

impl Strategies {
    pub fn add(&mut self, name: &str, strategy: Arc<dyn Strategy>) {
        self.put(NamedStrategy { name: name.into(), strategy, may_summarize: true });
    }

    /// Adds the entries of `[strategies]`.
    pub fn configure(&mut self, entries: &[(String, String)], timeout: Duration) -> anyhow::Result<()> {
        for (name, meaning) in entries {
            let strategy = self.resolve(meaning, timeout).with_context(|| format!("[strategies] {name}"))?;
            self.put(NamedStrategy { name: name.as_str().into(), ..strategy });
        }
        Ok(())
    }

    /// For what a client asks for: a name, and never a command.
    pub fn get(&self, name: &str) -> Option<&NamedStrategy> {
        self.0.iter().find(|strategy| strategy.name.eq_ignore_ascii_case(name.trim()))
    }

    /// For what the operator asks for: a name or `exec:COMMAND`.
    pub fn resolve(&self, setting: &str, timeout: Duration) -> anyhow::Result<NamedStrategy> {
        let strategy = match setting.trim().strip_prefix("exec:") {
            Some(command) => Exec::new(command, timeout).map(|exec| NamedStrategy {
                name: "exec".into(),
                strategy: Arc::new(exec),
                may_summarize: false,
            }),
            None => self.get(setting).cloned().ok_or_else(|| format!("use {}, or exec:COMMAND", self.names())),
        };
        strategy.map_err(|fix| anyhow!("invalid value '{setting}' for --strategy: {fix}"))
    }

    pub fn names(&self) -> String {
        self.0.iter().map(|strategy| &*strategy.name).collect::<Vec<_>>().join(", ")
    }

    pub fn put(&mut self, strategy: NamedStrategy) {
        self.0.retain(|other| !other.name.eq_ignore_ascii_case(&strategy.name));
        self.0.push(strategy);
    }
}
