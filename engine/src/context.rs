//! What the caller tells the engine about a request.

use std::sync::Arc;

use pleat_strategies::{Conventions, Thresholds, Tokens, Trigger};
use pleat_wire::hints::Hints;
use pleat_wire::time::Millis;

use crate::NamedStrategy;
use crate::harness_compaction::HarnessCompaction;
use crate::models::{Lesson, Model, Requester};

/// Everything that is known about a request besides its body.
pub struct Context {
    pub client: String,
    pub session: Option<String>,
    pub hints: Hints,
    /// The id that the conversation gets if the request's history matches no known one.
    pub default_id: String,
    /// The size of the history that the provider holds for this request, if pleat has seen it.
    pub stored_history_tokens: Option<Tokens>,
    pub model: Arc<Model>,
    pub betas: String,
    /// The context window that the request itself asks for.
    pub window: Option<Tokens>,
    /// The upstream caches a prompt only if the request has cache marks.
    pub needs_cache_marks: bool,
    pub strategy: NamedStrategy,
    /// The strategy's name if the request chose it, or else the request's arm of a split. This keeps runs of one task
    /// under two strategies from sharing cuts.
    pub experiment: Option<Arc<str>>,
    pub trigger: Trigger,
    pub thresholds: Thresholds,
    /// The operator's limit on a prompt's size, from `--budget`.
    pub budget: Option<Tokens>,
    /// How the harness compacts by itself, or `None` if it is not known to.
    pub harness_compaction: Option<HarnessCompaction>,
    pub conventions: Arc<Conventions>,
    /// The request must wait for its summary, because the summariser and the conversation share one small context.
    pub must_wait_for_summary: bool,
    /// Recall is on: markers carry handles, and pleat fills in the recall tool's placeholder results.
    pub recalls: bool,
    /// The caller will ping the provider's cache while the conversation pauses.
    pub keeps_warm: bool,
    /// The pages show prompt text, so the conversation's latest request is kept in memory for them.
    pub keeps_text: bool,
    /// The request only asks for a token count, so a cut that is due is applied but not stored.
    pub is_preview: bool,
    pub now: Millis,
}

impl Context {
    /// Returns a context for use outside the server: it has no client, and its clock stays at zero.
    pub fn offline(model: Arc<Model>, strategy: NamedStrategy, trigger: Trigger) -> Self {
        Self {
            client: String::new(),
            session: None,
            hints: Hints::default(),
            default_id: String::new(),
            stored_history_tokens: None,
            model,
            betas: String::new(),
            window: None,
            needs_cache_marks: false,
            strategy,
            experiment: None,
            trigger,
            thresholds: Thresholds::default(),
            budget: None,
            harness_compaction: None,
            conventions: Arc::default(),
            must_wait_for_summary: false,
            recalls: false,
            keeps_warm: false,
            keeps_text: false,
            is_preview: false,
            now: 0,
        }
    }

    /// The limit on a prompt's size that applies whatever the window: the smaller of `--budget` and the harness's own
    /// limit.
    pub fn prompt_limit(&self) -> Option<Tokens> {
        self.harness_compaction.and_then(|own| own.limit).into_iter().chain(self.budget).min()
    }

    pub(crate) fn requester<'a>(&'a self, own_lessons: &'a [Lesson]) -> Requester<'a> {
        Requester { client: &self.client, betas: &self.betas, window: self.window, own_lessons, now: self.now }
    }
}
