//! The state of one request: its conversation, the cut in force, its size and its room. The rest of the engine reads
//! it, and only [`Compaction`](crate::Compaction) changes it.

mod cache;
mod previous;
mod size;

use std::sync::Arc;

use pleat_strategies::{Plan, Role, Tokens, Trigger};

use crate::Context;
use crate::cache_use::MarkPlan;
use crate::calibration::Calibration;
use crate::cut::{Cut, CutContent};
use crate::memory::Predecessor;
use crate::models::{Lesson, LessonEvidence, ModelFacts, Subject};
use crate::state::{CutKey, name_digest};
use crate::tail::Rewrites;
use pleat_wire::Api;
use pleat_wire::prompt::{Digest, Prompt, digest, link};

pub struct RequestState {
    pub context: Context,
    pub facts: ModelFacts,
    pub conversation: String,
    pub received: Arc<Prompt>,
    /// The request as it would be sent under the cut in force.
    pub sent: Arc<Prompt>,
    /// These are mixed into keys. States are separate for each client, and cuts for each client, model and upstream.
    pub(crate) client_scope: Digest,
    pub(crate) scope: Digest,
    pub(crate) cut: Option<Arc<Cut>>,
    /// The request that this one follows.
    pub(crate) predecessor: Option<Predecessor>,
    /// The request continues a conversation: it follows a known request, or a stored cut matches it.
    pub(crate) continues: bool,
    /// If this is a conversation's first request and it uses another conversation's cut: that conversation's id.
    pub inherited_from: Option<String>,
    /// How deep the conversation's recent requests, including this one, rewrote their history.
    pub(crate) rewrites: Rewrites,
    pub(crate) marks: MarkPlan,
    /// Set if a cut that came from another model does not match the rewritten history. It holds the size of the
    /// previous prompt, to which a new cut should return.
    pub(crate) size_under_lost_cut: Option<Tokens>,
    /// The request has no predecessor, but its history was only ever sent under a cut. So no cache holds it.
    pub(crate) was_never_sent_whole: bool,
    /// If this request has planned a cut for cost: the tokens that the cut keeps, apart from the newest step.
    pub(crate) found_to_stay: Option<Tokens>,
    /// The hashes of the session and of the subagent.
    pub(crate) session: Digest,
    pub(crate) agent: Digest,
    pub(crate) calibration: Calibration,
    /// The lessons that this conversation has learned about the model.
    pub(crate) lessons: Vec<Lesson>,
}

/// Returns the hash that keeps one client's states and cuts apart from another's. For cuts, `target` is the model's
/// key.
pub(crate) fn scope(client: &str, api: Api, target: &[&str], experiment: &str) -> Digest {
    digest(blake3::hash([&[client, api.name()], target, &[experiment]].concat().join("\0").as_bytes()))
}

impl RequestState {
    pub(crate) fn new(context: Context, facts: ModelFacts, received: Arc<Prompt>) -> Self {
        let experiment = context.experiment.as_deref().unwrap_or_default();
        let scope_of = |target: &[&str]| scope(&context.client, received.api, target, experiment);
        Self {
            client_scope: scope_of(&[]),
            scope: scope_of(&[&context.model.key]),
            conversation: context.default_id.clone(),
            calibration: Calibration { ratio: facts.ratio, anchor: None },
            sent: received.clone(),
            cut: None,
            predecessor: None,
            continues: false,
            inherited_from: None,
            rewrites: Rewrites::default(),
            marks: MarkPlan::default(),
            size_under_lost_cut: None,
            was_never_sent_whole: false,
            found_to_stay: None,
            session: name_digest(context.session.as_deref()),
            agent: name_digest(context.hints.agent.as_deref()),
            lessons: Vec::new(),
            context,
            facts,
            received,
        }
    }

    /// The plan in force.
    pub fn plan(&self) -> Option<&Plan> {
        self.cut.as_ref().map(|cut| &cut.plan)
    }

    /// Builds this conversation's next cut from its content.
    pub(crate) fn cut_of(&self, content: CutContent) -> Cut {
        let CutContent { strategy, is_carried_over, plan, unreasoned, uncited, fills, summary } = content;
        let prompt = &self.received;
        let previous = self.cut.as_deref();
        // The new cut must cover at least as many items as the previous one, or the next request would choose the old
        // cut.
        let voided = unreasoned.iter().chain(&uncited).map(|items| items.end.min(self.stable_items().max(1)));
        let ends = voided.chain(previous.map(|cut| cut.covers));
        let ends = ends.chain(summary.as_ref().map(|it| it.covers)).chain(first_reply_after_gaps(&plan, prompt));
        let ends = ends.chain(fills.iter().flat_map(|fill| &fill.images).map(|slot| slot.at.item + 1));
        let covers = ends.fold(plan.covers(), usize::max);
        let key = |items| self.scope ^ prompt.chain(items).unwrap_or_default();
        Cut {
            conversation: self.conversation.clone(),
            strategy,
            is_carried_over,
            made_at: self.context.now,
            replies: prompt.items().last().map_or(0, |entry| entry.replies),
            origin: key(prompt.items().len()),
            generation: previous.map_or(1, |cut| cut.generation + 1),
            covers,
            prefix: key(covers),
            ceiling: self.ceiling(),
            is_for_lesson: self.facts.window() != self.facts.stated_window,
            plan,
            unreasoned,
            uncited,
            fills,
            summary,
            ..Cut::blank()
        }
    }

    /// Whether the cut matches this history, and was not made for a smaller window than the current one.
    pub(crate) fn is_matched_by(&self, cut: &Cut) -> bool {
        let is_retired = cut.ceiling.zip(self.ceiling()).map_or(cut.is_for_lesson, |(then, now)| then < now);
        !is_retired && cut.is_for(self.scope, &self.received)
    }

    /// Whether pleat may change the history at all.
    pub(crate) fn may_edit(&self) -> bool {
        self.context.trigger != Trigger::Off && !self.received.options.server_holds_history()
    }

    /// The strategy that made the cut in force. It can differ from the request's own strategy.
    pub fn strategy_in_force(&self) -> Option<&str> {
        self.cut.as_ref().filter(|_| self.may_edit())?.strategy.as_deref()
    }

    pub(crate) fn cut_key(&self) -> Option<CutKey> {
        self.cut.as_ref().map(|cut| CutKey {
            id: cut.id(),
            scope: self.scope,
            covers: cut.covers,
            is_for_size: cut.is_for_size(),
            is_carried_over: cut.is_carried_over,
        })
    }

    /// A key that is equal for all requests of one sender with the same first item, however their histories differ
    /// later.
    pub(crate) fn root(&self) -> Digest {
        self.client_scope ^ self.sender() ^ self.received.chain(1).unwrap_or_default()
    }

    /// The hash of the session and the subagent together.
    pub(crate) fn sender(&self) -> Digest {
        if self.agent == 0 { self.session } else { link(self.session, self.agent) }
    }

    /// The hashes of the tools and of the system prompt.
    pub(crate) fn harness(&self) -> [u64; 2] {
        [true, false].map(|of_tools| self.received.fixed_digest(of_tools))
    }

    /// A short hash of the model, the tools and the system prompt.
    pub(crate) fn setup(&self) -> u32 {
        let [tools, system] = self.harness();
        (self.scope as u64 ^ tools ^ system.rotate_left(1)) as u32
    }

    /// Whether the lesson was learned during this request.
    pub(crate) fn is_new(&self, lesson: &Lesson) -> bool {
        lesson.at == self.context.now
    }

    /// Creates an unconfirmed lesson from this request.
    pub(crate) fn lesson(&self, subject: Subject, limit: u64, sign: LessonEvidence, sent: u64) -> Lesson {
        Lesson {
            subject,
            limit,
            sign,
            sent,
            is_confirmed: false,
            is_void: false,
            stated_window: self.facts.stated_window,
            betas: self.context.betas.clone(),
            client: self.context.client.clone(),
            conversation: self.conversation.clone(),
            at: self.context.now,
        }
    }
}

/// Returns the index of the first reply after the plan's last gap. A gap rearranges the user's side up to that reply,
/// so the cut depends on those items too.
fn first_reply_after_gaps(plan: &Plan, prompt: &Prompt) -> Option<usize> {
    let gap = plan.gaps.last()?;
    let reply = prompt.items().get(gap.to..)?.iter().position(|entry| entry.role == Role::Assistant)?;
    Some(gap.to + reply)
}
