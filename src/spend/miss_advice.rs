//! The cause of a cache miss and its remedy, worded for both the terminal and the pages.

use pleat_engine::MissReason;

use crate::config::Config;

pub struct MissAdvice {
    pub cause: &'static str,
    /// `None` where there is nothing for the user to do.
    pub remedy: Option<&'static str>,
}

impl MissAdvice {
    /// Explains a cache miss. Pings are not suggested for a subscription, because its login gets none.
    pub fn on(reason: MissReason, config: &Config, is_under_plan: bool) -> Self {
        const START_ANEW: Option<&str> = Some("start a new conversation after a break");
        let (cause, remedy) = match reason {
            MissReason::SystemChanged => ("the system prompt changed", Some("keep times and counters out of it")),
            MissReason::ToolsChanged => {
                ("the tools changed", Some("connect all tool servers before the first message"))
            }
            MissReason::ModelChanged => ("the model changed", Some("switch models between tasks")),
            MissReason::HistoryRewritten => ("the harness rewrote its history", Some("turn off its own pruning")),
            MissReason::Expired if is_under_plan => ("pauses outlasted the cache", START_ANEW),
            MissReason::Expired if config.keeps_warm => ("pauses outlasted the pings", START_ANEW),
            MissReason::Expired => ("pauses outlasted the cache", Some("try --keep-warm on")),
            MissReason::Cut => ("pleat cut the history", None),
            MissReason::Unexplained => ("the provider no longer had the prompt, although nothing had changed", None),
        };
        Self { cause, remedy }
    }
}
