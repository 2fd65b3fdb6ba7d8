//! A setting: one combination of strategy, trigger, thresholds and window to replay under.

use pleat_strategies::{Thresholds, Tokens, Trigger};
use pleat_wire::numbers::grouped;
use serde_json::{Value, json};

use pleat_engine::NamedStrategy;

#[derive(Clone)]
pub struct Setting {
    /// The strategy, under the name that the user wrote.
    pub strategy: NamedStrategy,
    pub trigger: Trigger,
    pub thresholds: Thresholds,
    pub window: Window,
    pub budget: Option<Tokens>,
}

#[derive(Clone, Copy)]
pub struct Window {
    pub tokens: Option<Tokens>,
    /// Whether a conversation with recorded usage uses its own window instead of `tokens`.
    pub prefers_recorded: bool,
}

impl Setting {
    pub fn name(&self) -> String {
        let trigger =
            if self.trigger == Trigger::Window { String::new() } else { format!(", trigger {}", self.trigger.name()) };
        format!("{}{trigger}, window {}", self.strategy.name, self.limits())
    }

    /// Describes the window, the budget and any thresholds that differ from the default.
    pub fn limits(&self) -> String {
        let window = match (self.window.prefers_recorded, self.window.tokens.map(grouped)) {
            (true, Some(tokens)) => format!("recorded or {tokens}"),
            (true, None) => "recorded".to_owned(),
            (false, tokens) => tokens.unwrap_or("none".to_owned()),
        };
        let own = self.thresholds;
        let usual = Thresholds::default();
        let parts = [
            Some(window),
            self.budget.map(|budget| format!("budget {}", grouped(budget))),
            (own.keep != usual.keep).then(|| format!("keep {}", grouped(own.keep))),
            (own.patience != usual.patience).then(|| format!("patience {}%", own.patience)),
            (own.cut_at != usual.cut_at).then(|| format!("cut at {}%", own.cut_at)),
            (own.cut_to != usual.cut_to).then(|| format!("cut to {}%", own.cut_to)),
        ];
        parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
    }

    pub fn to_json(&self) -> Value {
        json!({
            "strategy": self.strategy.name,
            "trigger": self.trigger.name(),
            "window": self.window.tokens,
            "recorded_window": self.window.prefers_recorded,
            "budget": self.budget,
            "keep": self.thresholds.keep,
            "patience": self.thresholds.patience,
            "cut_at": self.thresholds.cut_at,
            "cut_to": self.thresholds.cut_to,
        })
    }
}
