//! Strategies by name.

mod exec;
mod knobs;
mod split;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use pleat_strategies::{DropOldest, Fold, Mask, Strategy, Summarize, Truncate, Tuning};

use exec::Exec;
pub use knobs::Knob;
pub use split::{Arm, Split};

#[derive(Clone)]
pub struct NamedStrategy {
    pub name: Arc<str>,
    pub strategy: Arc<dyn Strategy>,
    /// If not, nothing has to happen ahead of a cut.
    pub may_summarize: bool,
    /// Which of pleat's own it is, under whatever name.
    pub built_in: Option<&'static str>,
    pub tuning: Tuning,
}

#[derive(Clone)]
pub struct Strategies(Vec<NamedStrategy>);

impl NamedStrategy {
    fn new(name: &str, strategy: Arc<dyn Strategy>, may_summarize: bool) -> Self {
        Self { name: name.into(), strategy, may_summarize, built_in: None, tuning: Tuning::default() }
    }

    pub fn needs_a_model(&self) -> bool {
        self.built_in == Some("summarize")
    }

    /// It takes over where another fails.
    pub fn is_the_fallback(&self) -> bool {
        self.built_in == Some("truncate")
    }

    pub fn has(&self, knob: &Knob) -> bool {
        self.built_in.is_some_and(|name| knob.strategies.contains(&name))
    }

    /// Its name then says how it is set.
    pub fn with(mut self, knob: &Knob, number: u64) -> Self {
        knob.set(&mut self.tuning, number);
        Self { name: format!("{}:{}={number}", self.name, knob.name).into(), ..self }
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
        let named = |(name, strategy)| NamedStrategy {
            built_in: Some(name),
            ..NamedStrategy::new(name, strategy, name == "summarize")
        };
        Self(built_in.map(named).into())
    }
}

impl Strategies {
    pub fn add(&mut self, name: &str, strategy: Arc<dyn Strategy>) {
        self.put(NamedStrategy::new(name, strategy, true));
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

    /// For what the operator asks for: a name with any settings, or `exec:COMMAND`.
    pub fn resolve(&self, setting: &str, timeout: Duration) -> anyhow::Result<NamedStrategy> {
        let strategy = match setting.trim().strip_prefix("exec:") {
            Some(command) => Exec::new(command, timeout).map(|exec| NamedStrategy::new("exec", Arc::new(exec), false)),
            None => self.get(setting).cloned().map_or_else(|| self.tuned(setting), Ok),
        };
        strategy.map_err(|fix| anyhow!("invalid value '{setting}' for --strategy: {fix}"))
    }

    fn tuned(&self, setting: &str) -> Result<NamedStrategy, String> {
        let mut parts = setting.split(':');
        let named = parts.next().and_then(|name| self.get(name)).cloned();
        let named = named.ok_or_else(|| format!("use {}, or exec:COMMAND", self.names()))?;
        parts.try_fold(named, |strategy, assignment| {
            let (knob, value) = Knob::read(assignment)?;
            if !strategy.has(knob) {
                return Err(format!("{} is a setting of {} only", knob.name, knob.strategies.join(" and ")));
            }
            Ok(strategy.with(knob, knob.number(value)?))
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
