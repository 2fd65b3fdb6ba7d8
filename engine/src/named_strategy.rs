//! A strategy together with its name and its settings.

use std::sync::Arc;

use pleat_strategies::{DropOldest, Fold, Mask, Strategy, Summarize, Truncate, Tuning};

#[derive(Clone)]
pub struct NamedStrategy {
    pub name: Arc<str>,
    pub strategy: Arc<dyn Strategy>,
    /// Whether the strategy may ask for a summary, which has to be written ahead of the cut.
    pub may_summarize: bool,
    /// The name of the built-in strategy that this one is based on, if any.
    pub built_in: Option<&'static str>,
    pub tuning: Tuning,
    /// The parameters that the user has set for their own strategy.
    pub parameters: Arc<[(String, String)]>,
}

impl NamedStrategy {
    pub fn new(name: &str, strategy: Arc<dyn Strategy>, may_summarize: bool) -> Self {
        Self {
            name: name.into(),
            strategy,
            may_summarize,
            built_in: None,
            tuning: Tuning::default(),
            parameters: Arc::default(),
        }
    }

    pub fn all_built_in() -> [Self; 5] {
        let all: [(&str, Arc<dyn Strategy>); 5] = [
            ("fold", Arc::new(Fold)),
            ("truncate", Arc::new(Truncate)),
            ("mask", Arc::new(Mask)),
            ("drop", Arc::new(DropOldest)),
            ("summarize", Arc::new(Summarize)),
        ];
        all.map(|(name, strategy)| Self { built_in: Some(name), ..Self::new(name, strategy, name == "summarize") })
    }

    pub fn needs_a_model(&self) -> bool {
        self.built_in == Some("summarize")
    }

    /// Whether this is `truncate`, which takes over when another strategy fails.
    pub fn is_the_fallback(&self) -> bool {
        self.built_in == Some("truncate")
    }
}
