//! The state of one request: its conversation, the cut in force, its size and its room. The rest of the engine reads
//! it, and only [`Compaction`](crate::Compaction) changes it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use pleat_strategies::{Budget, Plan, Pressure, Role, Tokens, Trigger};

use crate::cache_use::MarkPlan;
use crate::calibration::Calibration;
use crate::cut::{Cut, CutContent};
use crate::memory::Predecessor;
use crate::models::{Lesson, LessonEvidence, ModelFacts, Subject, WIRE_BYTES_PER_TOKEN};
use crate::state::{ConversationState, CutKey, name_digest};
use crate::tail::Rewrites;
use crate::{Context, MissReason};
use pleat_wire::Api;
use pleat_wire::hints::RequestKind;
use pleat_wire::prompt::{Digest, Prompt, digest, link};
use pleat_wire::time::{Millis, SECOND};

/// The tokens that are reserved for the reply when the request has no output cap.
const DEFAULT_REPLY_TOKENS: Tokens = 4096;
/// With less room than this, the system prompt and the tools alone fill the window.
const MIN_ROOM: Tokens = 64;
/// A harness's own compaction comes late and keeps little. A cut for cost may keep at most this share of the history at
/// which the harness would compact, or it would cost more than that compaction.
const SHARE_OF_HARNESS_ROOM_PERCENT: Tokens = 20;
/// In a shorter prompt, the provider's own formatting tokens distort the ratio of its count to pleat's.
const MIN_TOKENS_FOR_A_RATIO: Tokens = 5000;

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
    /// Set if the model has changed and the previous cut does not match the rewritten history. It holds the size of the
    /// previous prompt, to which a new cut should return.
    pub(crate) size_under_lost_cut: Option<Tokens>,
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
        let CutContent { strategy, plan, unreasoned, uncited, fills, summary } = content;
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

    /// The smaller of the window and the prompt limit.
    pub fn ceiling(&self) -> Option<Tokens> {
        self.facts.window().into_iter().chain(self.context.prompt_limit()).min()
    }

    /// Whether the system prompt and the tools alone reach the ceiling.
    pub fn no_cut_can_fit(&self) -> bool {
        self.ceiling().is_some_and(|ceiling| self.fixed_size() >= ceiling)
    }

    /// The strategy that made the cut in force. It can differ from the request's own strategy.
    pub fn strategy_in_force(&self) -> Option<&str> {
        self.cut.as_ref().filter(|_| self.may_edit())?.strategy.as_deref()
    }

    /// Whether this is a side job, such as writing a title: a request that its conversation does not continue from.
    pub fn is_side_job(&self) -> bool {
        let is_guessed = |previous| self.context.hints.kind.is_none() && self.looks_like_side_job_of(previous);
        self.previous_state().is_some_and(|previous| self.is_said_to_be_side_job() || is_guessed(previous))
    }

    /// A side job has no tools. In a chat, which has none either, it goes to another model with another system prompt.
    /// A chat that has changed both for good is recognised by its second request.
    fn looks_like_side_job_of(&self, previous: &ConversationState) -> bool {
        let [tools, system] = self.harness();
        let has_other_setup =
            previous.sent_tokens > 0 && previous.scope != self.scope as u64 && previous.system != system;
        let is_repeated = previous.is_side_job && previous.items == self.received.items().len();
        tools == 0 && (is_repeated || previous.tools != 0 || (has_other_setup && self.follows_directly()))
    }

    /// Whether the predecessor was the first request of its run, and this is the same request again.
    pub(crate) fn repeats_opening(&self) -> bool {
        self.predecessor.as_ref().is_some_and(|predecessor| {
            predecessor.state().is_opening
                && predecessor.state().items == self.received.items().len()
                && !predecessor.advances
        })
    }

    /// Whether the history has at most one reply that its predecessor lacked, so that no request came between them.
    pub(crate) fn follows_directly(&self) -> bool {
        self.predecessor.as_ref().is_some_and(|predecessor| {
            let added = self.received.items().get(predecessor.corresponding..).unwrap_or_default();
            let turns = added.chunk_by(|a, b| a.role == b.role);
            turns.filter(|turn| turn[0].role == Role::Assistant).nth(1).is_none()
        })
    }

    /// Whether the harness has rewritten items that the previous request's cut depended on, so that it no longer applies.
    pub(crate) fn has_lost_cut_to_rewrite(&self) -> bool {
        let is_rewritten = self.predecessor.as_ref().is_some_and(Predecessor::is_rewritten);
        let covered_now = self.cut.as_ref().map_or(0, |cut| cut.covers);
        is_rewritten
            && self
                .previous_at_same_model()
                .and_then(|previous| previous.cut)
                .is_some_and(|cut| covered_now < cut.covers)
    }

    pub(crate) fn is_said_to_be_side_job(&self) -> bool {
        self.context.hints.kind.is_some_and(RequestKind::is_side_job)
    }

    /// The number of leading items that the next request will most likely repeat unchanged.
    pub(crate) fn stable_items(&self) -> usize {
        self.received.items().len().saturating_sub(self.rewrites.depth())
    }

    pub(crate) fn cut_key(&self) -> Option<CutKey> {
        self.cut.as_ref().map(|cut| CutKey { id: cut.id(), scope: self.scope, covers: cut.covers })
    }

    /// The state of the request that this one follows.
    pub(crate) fn previous_state(&self) -> Option<&ConversationState> {
        self.predecessor.as_ref().map(Predecessor::state)
    }

    /// The previous request's state, if it went to the same model.
    pub(crate) fn previous_at_same_model(&self) -> Option<&ConversationState> {
        self.previous_state().filter(|previous| previous.scope == self.scope as u64)
    }

    /// The previous request's state, if this request's prompt starts with everything that was sent then.
    pub(crate) fn previous_if_extended(&self) -> Option<&ConversationState> {
        self.previous_at_same_model().filter(|previous| previous.is_extended_by(&self.sent))
    }

    /// The previous request's state, if pleat has not changed the cut since then. Unlike
    /// [`Self::previous_if_extended`], this allows for the harness having rewritten the end.
    pub(crate) fn previous_if_same_cut(&self) -> Option<&ConversationState> {
        let is_rewritten = self.predecessor.as_ref().is_some_and(Predecessor::is_rewritten);
        self.previous_if_extended()
            .or(self.previous_at_same_model().filter(|previous| is_rewritten && previous.cut == self.cut_key()))
    }

    /// The size of the prefix that this request shares with the previous one as received, by the provider's count.
    pub(crate) fn repeated_size(&self) -> Tokens {
        let Some(predecessor) = &self.predecessor else { return 0 };
        let new = || self.calibration.scaled(self.received.tokens_from(predecessor.shared));
        if predecessor.is_extended() {
            predecessor.state().received_tokens
        } else {
            self.received_size().saturating_sub(new())
        }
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

    /// Whether the state comes from the same session and subagent.
    pub(crate) fn is_from(&self, state: &ConversationState) -> bool {
        state.session.is_none_or(|session| session == self.session as u64) && state.agent == self.agent as u64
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

    /// Whether counting the request, which the size methods below do on first use, is slow.
    pub fn is_slow_to_count(&self) -> bool {
        self.sent.is_slow_to_count() || self.received.is_slow_to_count()
    }

    /// Counts the request both as received and as sent, so that the size methods are quick afterwards.
    pub fn count(&self) {
        self.sent.sections();
        self.received.sections();
    }

    /// The size of what would be sent now, by the provider's count.
    pub fn size(&self) -> Tokens {
        self.calibration.estimate(self.sent.tokens())
    }

    /// The size of the request as it was received, by the provider's count. Where possible it builds on the previous
    /// request's figure, because the provider counted the omitted text exactly while it was still being sent.
    pub fn received_size(&self) -> Tokens {
        if Arc::ptr_eq(&self.received, &self.sent) {
            return self.size();
        }
        let is_extended = self.predecessor.as_ref().is_some_and(Predecessor::is_extended);
        let previous = self
            .previous_at_same_model()
            .filter(|previous| is_extended && !previous.was_not_taken && previous.anchor.is_some());
        let scaled = |tokens| self.calibration.scaled(tokens);
        match previous {
            Some(previous) if previous.is_extended_by(&self.sent) && previous.cut == self.cut_key() => {
                (previous.received_tokens + self.size()).saturating_sub(previous.sent_tokens)
            }
            Some(previous) if self.harness_change(previous).is_none() => {
                previous.received_tokens + scaled(self.received.tokens_from(previous.items))
            }
            // This model never saw the omitted text, so scale it by the ratio that the model showed for the rest.
            _ if self.previous_at_same_model().is_none() && self.sent.tokens() >= MIN_TOKENS_FOR_A_RATIO => {
                self.received.tokens().saturating_mul(self.size()) / self.sent.tokens()
            }
            _ => (self.size() + scaled(self.received.tokens())).saturating_sub(scaled(self.sent.tokens())),
        }
    }

    pub(crate) fn size_at_most(&self) -> Tokens {
        self.calibration.estimate(self.sent.tokens_at_most())
    }

    /// The size of the system prompt and the tools, by the provider's count.
    pub fn fixed_size(&self) -> Tokens {
        self.calibration.scaled(self.received.fixed_tokens())
    }

    /// What the trigger needs to know about a prompt of this size.
    pub(crate) fn pressure(&self, size: Tokens) -> Pressure {
        let mut pressure = Pressure::default();
        pressure.history = size.saturating_sub(self.fixed_size());
        pressure.thresholds = self.context.thresholds;
        if let Some((most, size)) = pressure.thresholds.most_kept.as_mut().zip(self.harness_compacts_at()) {
            let share = size.saturating_sub(self.fixed_size()) * SHARE_OF_HARNESS_ROOM_PERCENT / 100;
            *most = share.max(self.context.thresholds.keep).min(*most);
        }
        pressure.room = self.room(|reserve| reserve);
        pressure.stays = self.previous_state().map_or(0, |previous| previous.stays);
        pressure.carried = self.carried();
        pressure.cache = self.facts.prices("", size).and_then(|prices| prices.cache_terms()).unwrap_or_default();
        pressure.cache_expired = self.is_cache_cold();
        self.found_to_stay.map_or(pressure, |stays| pressure.knowing_what_stays(stays))
    }

    /// See [`Pressure::carried`]. The sum goes on across a change of model, because a harness may alternate between two.
    fn carried(&self) -> Tokens {
        let covers = |cut: Option<CutKey>| cut.map_or(0, |cut| cut.covers);
        let has_no_later_cut = |previous: &&ConversationState| covers(self.cut_key()) <= covers(previous.cut);
        let previous = match self.previous_at_same_model() {
            Some(_) => self.previous_if_same_cut(),
            None => self.predecessor.as_ref().filter(|it| it.advances).map(Predecessor::state).filter(has_no_later_cut),
        };
        previous.map_or(0, |previous| previous.carried)
    }

    /// The prompt size at which the harness would compact its history without pleat.
    pub(crate) fn harness_compacts_at(&self) -> Option<Tokens> {
        self.context.harness_compaction?.at.into_iter().chain(self.facts.window()).min()
    }

    /// The size of the last reply, which may be several items, and of everything after it. It is 0 before the first
    /// reply.
    pub(crate) fn newest_step_size(&self) -> Tokens {
        let items = self.received.items();
        let Some(last_reply) = items.iter().rposition(|entry| entry.role == Role::Assistant) else { return 0 };
        let before_reply = items[..last_reply].iter().rposition(|entry| entry.role != Role::Assistant);
        self.calibration.scaled(self.received.tokens_from(before_reply.map_or(0, |index| index + 1)))
    }

    /// Returns the budget of the cut that is due at this size, if any. A cut is due if the trigger says so, or if a
    /// change of model lost the previous cut.
    pub(crate) fn due(&self, size: Tokens) -> Option<Budget> {
        let (trigger, pressure) = (self.context.trigger, self.pressure(size));
        let lost =
            self.size_under_lost_cut.filter(|&then| size > then).map(|then| then.saturating_sub(self.fixed_size()));
        let again = lost.map(|history| (history, trigger.budget(&pressure)));
        again.map(|(history, usual)| Budget::new(usual.target.min(history), usual.limit)).or(trigger.due(&pressure))
    }

    /// Returns the trigger's budget with the hard limit filled in. If the request has no output cap, the reserve for
    /// the reply is a guess, and only a quarter of it is enforced so that the user's words are not shortened for it. If
    /// nothing can fit, there is no limit, and the provider decides.
    pub(crate) fn with_limit(&self, budget: Budget) -> Budget {
        let has_cap = self.received.options.cap.is_some();
        match self.room(|reserve| if has_cap { reserve } else { reserve / 4 }) {
            Some(room) if room >= MIN_ROOM => Budget::new(budget.target, room - room / 100),
            _ => Budget::new(budget.target, Tokens::from(u32::MAX)),
        }
    }

    pub(crate) fn room(&self, reserved: impl Fn(Tokens) -> Tokens) -> Option<Tokens> {
        let fixed = self.fixed_size();
        let in_window = self.facts.window().map(|window| {
            let free = window.saturating_sub(fixed);
            let cap = self.received.options.cap.as_ref().map_or(DEFAULT_REPLY_TOKENS, |cap| cap.tokens);
            free - reserved(cap.saturating_sub(self.facts.room_for_reply()).min(window / 4).min(free / 2))
        });
        let others = [self.context.prompt_limit(), self.facts.max_bytes.map(|bytes| bytes / WIRE_BYTES_PER_TOKEN)];
        others.into_iter().flatten().map(|tokens| tokens.saturating_sub(fixed)).chain(in_window).min()
    }

    pub(crate) fn fits(&self, size: Tokens, budget: Budget) -> bool {
        size.saturating_sub(self.fixed_size()) <= budget.limit
    }

    /// Returns what the harness has changed since `previous` that invalidates the whole cache, if anything.
    pub(crate) fn harness_change(&self, previous: &ConversationState) -> Option<MissReason> {
        let changes = [
            (previous.scope != self.scope as u64, MissReason::ModelChanged),
            (previous.tools != self.sent.fixed_digest(true), MissReason::ToolsChanged),
            (previous.system != self.sent.fixed_digest(false), MissReason::SystemChanged),
        ];
        changes.into_iter().find_map(|(has_changed, reason)| has_changed.then_some(reason))
    }

    /// Whether the provider's cache holds little or none of this history, although it has been sent before.
    pub(crate) fn is_cache_cold(&self) -> bool {
        let has_changed = |previous: &ConversationState| {
            let is_warm =
                previous.setups.sent_at(self.setup()).is_some_and(|at| self.context.now - at <= self.cache_lifetime());
            previous.sent_tokens > 0 && self.harness_change(previous).is_some() && !is_warm
        };
        self.cache_has_expired()
            || self.previous_state().is_some_and(has_changed)
            || self.predecessor.as_ref().is_some_and(Predecessor::is_mostly_rewritten)
    }

    pub(crate) fn cache_has_expired(&self) -> bool {
        self.previous_at_same_model().is_some() && self.idle_time() > self.cache_lifetime()
    }

    /// Whether the cache would have expired without pings.
    pub(crate) fn was_kept_warm(&self) -> bool {
        !self.cache_has_expired()
            && self
                .previous_at_same_model()
                .is_some_and(|previous| self.context.now - previous.at > self.cache_lifetime())
    }

    /// The time since the previous request, or since its last ping.
    pub(crate) fn idle_time(&self) -> Millis {
        self.predecessor.as_ref().map_or(0, |predecessor| {
            self.context.now - predecessor.state().at.max(predecessor.cached.warmed_at.load(Relaxed))
        })
    }

    pub fn cache_lifetime(&self) -> Millis {
        let asked = self.received.options.cache_lifetime_secs.max(self.received.load().cache_lifetime_secs);
        let bills_writes = self.facts.prices("", 0).is_some_and(|prices| prices.bills_cache_writes());
        let usual = self.received.api.profile().cache_lifetime(self.context.caches_on_request, bills_writes);
        asked.map_or(usual, |secs| secs.min(u32::MAX.into()) as Millis * SECOND)
    }
}

/// Returns the index of the first reply after the plan's last gap. A gap rearranges the user's side up to that reply,
/// so the cut depends on those items too.
fn first_reply_after_gaps(plan: &Plan, prompt: &Prompt) -> Option<usize> {
    let gap = plan.gaps.last()?;
    let reply = prompt.items().get(gap.to..)?.iter().position(|entry| entry.role == Role::Assistant)?;
    Some(gap.to + reply)
}
