//! From a request's bytes to the bytes that are sent: recognise, view, decide and render.
//!
//! This is plain synchronous code that is handed the time, so the server and the lab run the very same.

mod cut;
mod decide;
mod history;
mod lessons;
mod outgoing;
mod render;
mod settle;
mod sizing;
mod stall;
mod state;
mod summaries;

use std::sync::Arc;

use moka::policy::EvictionPolicy;
use moka::sync::Cache;
use pleat_strategies::{Conventions, Thresholds, Tokens, Trigger};

use cut::Cut;
pub use decide::{CutMade, SummaryNeed};
pub use outgoing::{Extras, Outgoing};
pub use settle::{MissReason, Settlement};
use state::{ConversationState, Remembered};
pub use summaries::PendingSummary;

use crate::models::{Facts, Lesson, Model, Viewpoint};
use crate::prompt::{Digest, Memo, Prompt, Scan, digest};
use crate::runtime::Millis;
use crate::store::Store;
use crate::strategy::NamedStrategy;

pub struct Engine {
    pub memo: Memo,
    store: Arc<Store>,
    /// By client and whole history: where each recent request left its conversation.
    threads: Cache<Digest, Arc<Remembered>>,
    /// By client, session and first item: the latest request, to explain a miss when no thread matches.
    latest: Cache<Digest, Arc<Remembered>>,
    cuts: Cache<Digest, Arc<Cut>>,
    orders: summaries::Unreused,
}

/// What is known of a request besides its body.
pub struct Context {
    pub client: String,
    pub session: Option<String>,
    pub model: Arc<Model>,
    pub betas: String,
    pub host: String,
    pub strategy: NamedStrategy,
    /// The strategy's name if the request chose it. Runs of one task under two strategies then share no cuts.
    pub experiment: Option<Arc<str>>,
    pub trigger: Trigger,
    pub thresholds: Thresholds,
    pub budget: Option<Tokens>,
    pub conventions: Arc<Conventions>,
    /// The summariser cannot run beside this conversation, as both would share one small context.
    pub summarizes_in_turn: bool,
    /// The request only asks for a count, so a cut that is due is shown but not made.
    pub is_preview: bool,
    pub now: Millis,
}

/// One request on its way through the engine.
pub struct Compaction {
    engine: Arc<Engine>,
    pub context: Context,
    pub facts: Facts,
    pub conversation: String,
    pub received: Arc<Prompt>,
    /// The request under the cut in force.
    pub sent: Arc<Prompt>,
    pub made: Option<CutMade>,
    /// Threads are the client's; cuts are the client's for one model at one upstream.
    client_scope: Digest,
    scope: Digest,
    cut: Option<Arc<Cut>>,
    /// The request that this one extends.
    before: Option<Arc<Remembered>>,
    /// Whether it extends a request or found a cut.
    continues: bool,
    has_asked_store: bool,
    order: Option<Arc<PendingSummary>>,
    sizing: sizing::Sizing,
    /// The size at which a cut was last tried and found not worth making.
    futile_at: Option<Tokens>,
    /// What this conversation has seen for itself. Those of this very request are not yet told to the model.
    lessons: Vec<Lesson>,
    refusals: usize,
    added_marks: bool,
}

impl Context {
    fn viewpoint<'a>(&'a self, own_lessons: &'a [Lesson]) -> Viewpoint<'a> {
        Viewpoint { client: &self.client, betas: &self.betas, own_lessons, now: self.now }
    }

    /// For a request that no client sent, at a time that stands still.
    pub fn offline(model: Arc<Model>, strategy: NamedStrategy, trigger: Trigger, budget: Option<Tokens>) -> Self {
        let (client, session, betas, host, experiment) = Default::default();
        Self {
            client,
            session,
            model,
            betas,
            host,
            strategy,
            experiment,
            trigger,
            thresholds: Thresholds::default(),
            budget,
            conventions: Arc::default(),
            summarizes_in_turn: false,
            is_preview: false,
            now: 0,
        }
    }
}

impl Engine {
    pub fn new(store: Arc<Store>, memory_bytes: u64) -> Self {
        const THREAD_BYTES: u64 = 800;
        fn lru<V: Clone + Send + Sync + 'static>() -> moka::sync::CacheBuilder<Digest, V, Cache<Digest, V>> {
            Cache::builder().eviction_policy(EvictionPolicy::lru())
        }
        let share = memory_bytes / 16;
        Self {
            memo: Memo::new(12 * share),
            store,
            threads: lru().max_capacity(share / THREAD_BYTES).build(),
            latest: lru().max_capacity(share / THREAD_BYTES / 2).build(),
            cuts: lru().max_capacity(2 * share).weigher(|_, cut: &Arc<Cut>| cut.weight()).build(),
            orders: summaries::Unreused::default(),
        }
    }

    /// Views a request, and finds its conversation and the cut in force.
    pub fn open(self: &Arc<Self>, scan: Scan, context: Context) -> Compaction {
        let api = scan.api;
        let facts = context.model.facts(api, context.viewpoint(&[]));
        let received = self.memo.read(scan, &facts.counter);
        let scope = |parts: &[&str]| digest(blake3::hash(parts.join("\0").as_bytes()));
        let client_scope = scope(&[&context.client, api.name(), context.experiment.as_deref().unwrap_or_default()]);
        let mut compaction = Compaction {
            engine: self.clone(),
            client_scope,
            scope: scope(&[
                &context.client,
                api.name(),
                &context.model.key,
                context.experiment.as_deref().unwrap_or_default(),
            ]),
            context,
            conversation: String::new(),
            sent: received.clone(),
            received,
            made: None,
            cut: None,
            before: None,
            continues: false,
            has_asked_store: false,
            order: None,
            sizing: sizing::Sizing::new(facts.ratio),
            facts,
            futile_at: None,
            lessons: Vec::new(),
            refusals: 0,
            added_marks: false,
        };
        compaction.resume();
        compaction
    }
}

impl Compaction {
    /// The plan in force.
    pub fn plan(&self) -> Option<&pleat_strategies::Plan> {
        self.cut.as_ref().map(|cut| &cut.plan)
    }

    /// Whether pleat may change the history at all.
    fn may_edit(&self) -> bool {
        self.context.trigger != Trigger::Off && !self.received.options.server_holds_history
    }

    /// The smaller of the window and the budget.
    fn ceiling(&self) -> Option<Tokens> {
        self.facts.window().into_iter().chain(self.context.budget).min()
    }

    /// The last request's state, if it went to the same model.
    fn tip(&self) -> Option<&ConversationState> {
        self.before.as_deref().map(|thread| &thread.tip).filter(|tip| tip.scope == self.scope as u64)
    }

    /// The request as `cut` makes it. What is sent is read like any request, so it is counted and not guessed at.
    fn under(&self, cut: &Cut) -> Option<Arc<Prompt>> {
        let scan = self.engine.memo.scan(self.received.api, render::render(&self.received, cut));
        scan.ok().map(|scan| self.engine.memo.read(scan, &self.facts.counter))
    }

    fn adopt(&mut self, cut: Arc<Cut>) {
        if self.may_edit() {
            let Some(sent) = self.under(&cut) else { return };
            self.sent = sent;
        }
        if !self.context.is_preview && !self.engine.cuts.contains_key(&cut.id()) {
            self.engine.cuts.insert(cut.id(), cut.clone());
        }
        self.cut = Some(cut);
    }
}
