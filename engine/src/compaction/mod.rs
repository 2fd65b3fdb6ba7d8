//! The state machine that takes one request through the engine.
//!
//! The caller makes these four calls in order. After each of the first three, it calls [`Compaction::step`] until that
//! returns [`StepResult::Done`], and answers each [`Need`] that it returns.
//!
//! 1. [`Compaction::new`] finds the conversation and the cut in force.
//! 2. [`Compaction::decide`] fills what was recalled, and makes a cut if one is due.
//!    [`OutgoingBody::new`] then writes the body.
//! 3. [`Compaction::handle_refusal`] decides again, for each refusal.
//! 4. [`Compaction::observe`] takes in the reply.
//!
//! Counting, rendering and planning can take milliseconds. [`Compaction::is_next_step_slow`] announces such a step, so
//! that a server can run it off its I/O threads.

mod recognition;
mod trial;

use std::sync::Arc;
use std::time::Duration;

use pleat_strategies::{At, Tokens, Trigger};

use crate::alternatives::Simulations;
use crate::analysis::{self, ReplyAnalysis};
use crate::cut::{Cut, hex};
use crate::cutting::{self, Change, DueCut, PlanFault, PlanJob, Proposal};
use crate::memory::CachedState;
use crate::models::{Lesson, ModelFacts, ratio_of};
use crate::render::is_slow_to_render;
use crate::state::ConversationState;
use crate::{
    Additions, Answer, CachedPrompt, Context, CutMade, CutReason, Engine, Need, OutgoingBody, PendingSummary,
    RequestState, filling, identity, lineage, marks, refusals, retrospect, summaries,
};
use pleat_wire::prompt::{Digest, Memo, Prompt};
use pleat_wire::{Refusal, Reply};
use trial::RetryCheckpoint;

/// A new cut takes the first generation number that is free for its request. This many may be taken already, by cuts
/// that no longer apply or that belong to other runs.
const MAX_TAKEN_GENERATIONS: usize = 64;

pub struct Compaction {
    engine: Arc<Engine>,
    /// The client's part of the engine's memo.
    memo: Memo,
    request: RequestState,
    stage: Stage,
    made: Option<CutMade>,
    /// An older cut was already shortening the request before `made` replaced it.
    had_cut: bool,
    search: CutSearch,
    summary: Option<Arc<PendingSummary>>,
    /// The request's size when a cut was last planned and then discarded because it saved too little.
    size_at_discarded_cut: Option<Tokens>,
    refusals: usize,
    trial: Option<RetryCheckpoint>,
}

/// The next step to take. A stage named `Await…` continues with the caller's answer to a [`Need`].
enum Stage {
    Recognise,
    LookUp,
    /// Waits for the store's answer, then continues with the inner stage.
    AwaitLookup(Box<Stage>),
    LookUpAgain,
    FindOpenings,
    AwaitOpenings(Digest),
    Identify,
    /// `ChooseCut` picks the best of the known cuts and `Apply` puts it in force. Both then continue with the inner
    /// stage.
    ChooseCut(Box<Stage>),
    Apply(Arc<Cut>, Box<Stage>),
    Inherit,
    CarryOver(Arc<Cut>),
    AwaitRenewal(Arc<Cut>),
    FindFills,
    Fill(Vec<At>),
    /// Uses an upper bound on the request's size to decide whether it must be counted before it is sent.
    Screen,
    Count,
    Weigh,
    AwaitPlan(DueCut),
    ShedAttachments,
    RemoveStaleReasoning,
    /// Waits for the cut to be stored. The number counts the generations that were tried and found taken.
    AwaitSave(Box<Proposal>, usize),
    /// There is nothing to do until the caller's next call.
    Idle,
}

/// The cuts that may match the request, and which lookups have been made for them.
#[derive(Default)]
struct CutSearch {
    found: Vec<Arc<Cut>>,
    /// The stored states that were found, if none of them is the request's predecessor.
    unrelated_states: Vec<ConversationState>,
    has_looked_up: bool,
    has_asked_for_previous_cut: bool,
    store_has_failed: bool,
    /// How many times the states have been looked up again after a delay.
    repeats: usize,
    /// The history already has replies, but pleat has seen no earlier request of this sender that led to it.
    is_resumed: bool,
}

/// The result of one call of [`Compaction::step`].
pub enum StepResult {
    /// There is another step to take.
    Continue,
    /// The caller must do this and pass the answer to the next step.
    Needs(Need),
    Done,
}

/// The next stage, and the need that the caller must answer before it.
type Transition = (Stage, Option<Need>);

impl Compaction {
    pub fn new(engine: &Arc<Engine>, received: Arc<Prompt>, context: Context) -> Self {
        let facts = context.model.facts(received.api, context.requester(&[]));
        let facts = ModelFacts { counter: received.counter.clone(), ..facts };
        Self {
            engine: engine.clone(),
            memo: engine.memo.of(&context.client),
            request: RequestState::new(context, facts, received),
            stage: Stage::Recognise,
            made: None,
            had_cut: false,
            search: CutSearch::default(),
            summary: None,
            size_at_discarded_cut: None,
            refusals: 0,
            trial: None,
        }
    }

    /// Runs a request through the engine and returns the body that would be sent. This is for callers without a store.
    pub fn decide_offline(
        engine: &Arc<Engine>,
        received: Arc<Prompt>,
        context: Context,
        mut meet: impl FnMut(Need) -> Answer,
    ) -> (Self, OutgoingBody) {
        let mut compaction = Self::new(engine, received, context);
        compaction.advance_with(&mut meet);
        compaction.decide();
        compaction.advance_with(&mut meet);
        let outgoing = OutgoingBody::new(compaction.request(), Additions { stream_usage: false, cache_marks: false });
        (compaction, outgoing)
    }

    pub fn request(&self) -> &RequestState {
        &self.request
    }

    pub fn made(&self) -> Option<CutMade> {
        self.made
    }

    pub fn decide(&mut self) {
        self.stage = if self.request.may_edit() { Stage::FindFills } else { Stage::Idle };
    }

    /// Learns from the provider's refusal of `outgoing`, which can be slow. Returns true if a retry may differ from it.
    pub fn handle_refusal(&mut self, refusal: Refusal, outgoing: &OutgoingBody) -> bool {
        if refusal == Refusal::Unknown {
            return self.trial.is_none() && self.begin_blind_retry(outgoing);
        }
        let Some(diagnosis) = refusals::diagnose(&self.request, refusal, outgoing, self.refusals == 0) else {
            return false;
        };
        if let Some(calibration) = diagnosis.calibration {
            self.request.calibration = calibration;
        }
        diagnosis.lesson.into_iter().for_each(|lesson| self.learn(lesson));
        self.refusals += 1;
        self.size_at_discarded_cut = None;
        let is_about_reasoning = refusal == Refusal::StaleReasoning && self.request.may_edit();
        self.stage = if is_about_reasoning { Stage::RemoveStaleReasoning } else { Stage::Screen };
        true
    }

    /// Analyses the reply and saves the conversation's new state in memory. `reply` is `None` if the provider did not
    /// accept the request.
    pub fn observe(&mut self, outgoing: &OutgoingBody, reply: Option<&Reply>) -> ReplyAnalysis {
        let evidence = analysis::read(&self.request, reply);
        if let Some(trial) = self.trial.take() {
            self.end_blind_retry(trial, evidence.is_accepted);
        }
        let accepted = analysis::accepted(&self.request, outgoing, &evidence, self.made.is_some());
        self.request.lessons = analysis::reviewed_lessons(&self.request, &evidence, &accepted, self.refusals);
        evidence.lesson.iter().for_each(|lesson| self.learn(lesson.clone()));
        self.request.calibration.anchor = evidence.measured.or(self.request.calibration.anchor);
        analysis::report_to_model(&self.request, &evidence, &accepted);

        self.measure_cut_again();

        let (request, memory) = (&self.request, &self.engine.memory);
        let simulations = Simulations::of(request, memory);
        let mut analysis = analysis::settle(request, memory, self.made.map(|made| made.reason), reply);
        if let Some(reply) = reply {
            analysis.alternatives = simulations.alternatives(request, outgoing, reply);
            simulations.watch_for_compaction(request, memory, reply);
        }
        if request.received.items().is_empty() || request.received.options.server_holds_history() {
            return analysis;
        }
        let mut state = analysis::next_state(request, reply, &evidence, &simulations, self.size_at_discarded_cut);
        if let Some(reply) = reply {
            state.marks = marks::observe(request, memory, outgoing.has_own_marks, reply.usage.unwrap_or_default());
        }
        let keys = lineage::keys_to_save(request, &state);
        // Only replicas need this key in the store, where it costs one more row for each request.
        let sliding_key = lineage::key_for_sliding(request, &state);
        let stored_keys = keys.iter().copied().chain(sliding_key.filter(|_| self.engine.has_peers));
        analysis.state = serde_json::to_string(&state).ok().map(|body| (stored_keys.map(hex).collect(), body));
        let (summary, awaits_next) = (self.summary.take(), reply.is_some().into());
        let remembered = Arc::new(CachedState { state, summary, awaits_next, ..CachedState::default() });
        if let Some(older) =
            keys.first().filter(|_| request.context.session.is_none()).and_then(|key| memory.states.get(key))
        {
            remembered.keep_twins_of(&older);
        }
        analysis.cached_prompt = reply.and_then(|reply| CachedPrompt::of(request, reply, &remembered));
        keys.into_iter().chain(sliding_key).for_each(|key| memory.states.insert(key, remembered.clone()));
        if !request.is_side_job() {
            analysis.opening = reply.and_then(|reply| identity::note_run(request, memory, &remembered.state, reply));
            memory.latest.insert(request.root(), remembered);
            retrospect::keep_text(request, memory);
        }
        analysis
    }

    pub fn is_next_step_slow(&self) -> bool {
        let RequestState { received, sent, context, .. } = &self.request;
        match &self.stage {
            Stage::Apply(cut, _) => is_slow_to_render(received, cut) || received.is_slow_to_count(),
            Stage::FindFills => received.is_fixed_part_slow_to_count() || filling::is_slow_to_search(&self.request),
            Stage::Screen => received.is_fixed_part_slow_to_count(),
            Stage::Count => sent.is_slow_to_count(),
            Stage::Weigh => context.strategy.may_summarize,
            Stage::ShedAttachments => cutting::has_too_many_attachments(&self.request),
            Stage::Fill(_) | Stage::AwaitPlan(_) | Stage::AwaitSave(..) => true,
            Stage::Recognise
            | Stage::LookUp
            | Stage::AwaitLookup(_)
            | Stage::LookUpAgain
            | Stage::FindOpenings
            | Stage::AwaitOpenings(_)
            | Stage::Identify
            | Stage::ChooseCut(_)
            | Stage::Inherit
            | Stage::CarryOver(_)
            | Stage::AwaitRenewal(_)
            | Stage::RemoveStaleReasoning
            | Stage::Idle => false,
        }
    }

    /// Takes the next step. `answer` is the answer to the need that the previous step returned. If a step panics, the
    /// next call returns [`StepResult::Done`].
    pub fn step(&mut self, answer: Answer) -> StepResult {
        let (next, need) = match std::mem::replace(&mut self.stage, Stage::Idle) {
            Stage::Recognise => self.recognise(),
            Stage::LookUp => self.look_up(Duration::ZERO),
            Stage::AwaitLookup(next) => self.handle_lookup(answer, *next),
            Stage::LookUpAgain => self.look_up_again(),
            Stage::FindOpenings => self.find_openings(),
            Stage::AwaitOpenings(key) => self.handle_openings(answer, key),
            Stage::Identify => self.identify(),
            Stage::ChooseCut(next) => self.choose_cut(*next),
            Stage::Apply(cut, next) => {
                self.adopt(cut);
                self.reanchor();
                (*next, None)
            }
            Stage::Inherit => self.inherit(),
            Stage::CarryOver(other) => self.propose(Some(cutting::carried_over(&self.request, &other)), Stage::Idle),
            Stage::AwaitRenewal(cut) => self.handle_renewal(answer, &cut),
            Stage::FindFills => match filling::candidates(&self.request) {
                candidates if candidates.is_empty() => (Stage::Screen, None),
                candidates => (Stage::Fill(candidates), None),
            },
            Stage::Fill(candidates) => self.propose(cutting::for_fills(&self.request, &candidates), Stage::Screen),
            Stage::Screen if self.request.may_edit() && cutting::may_be_near(&self.request) => (Stage::Count, None),
            Stage::Count if cutting::is_near(&self.request) => (Stage::Weigh, None),
            Stage::Screen | Stage::Count => (Stage::Idle, None),
            Stage::Weigh => self.weigh(),
            Stage::AwaitPlan(due) => self.handle_plan(answer, &due),
            Stage::ShedAttachments => self.propose(cutting::for_attachments(&self.request), Stage::Idle),
            Stage::RemoveStaleReasoning => self.propose(cutting::for_stale_reasoning(&self.request), Stage::Screen),
            Stage::AwaitSave(proposal, taken) => self.handle_saved(answer, *proposal, taken),
            Stage::Idle => return StepResult::Done,
        };
        self.stage = next;
        need.map_or(StepResult::Continue, StepResult::Needs)
    }

    /// Takes all remaining steps on this thread, and calls `meet` to answer each need.
    pub fn advance_with(&mut self, mut meet: impl FnMut(Need) -> Answer) {
        let mut answer = Answer::Nothing;
        loop {
            answer = match self.step(answer) {
                StepResult::Continue => Answer::Nothing,
                StepResult::Needs(need) => meet(need),
                StepResult::Done => return,
            };
        }
    }

    /// Rescales a new cut's sizes to the provider's count, so that a record does not show two sizes for one prompt.
    fn measure_cut_again(&mut self) {
        let Some(made) = &mut self.made else { return };
        let (size, received) = (self.request.size(), self.request.received_size());
        let in_proportion = made.before.saturating_mul(size) / made.after.max(1);
        made.before = if self.had_cut { in_proportion.min(received) } else { received };
        made.after = size;
    }

    fn weigh(&mut self) -> Transition {
        let budget = cutting::due_budget(&self.request, self.size_at_discarded_cut);
        if budget.is_some() && !self.search.has_looked_up {
            return self.look_up_cuts(Stage::ChooseCut(Box::new(Stage::Screen)));
        }
        let request = &self.request;
        let summary_need = summaries::need(request, &self.engine.memory, &mut self.summary, budget);
        if let Some(need) = summary_need {
            return (if need.must_wait { Stage::Screen } else { Stage::ShedAttachments }, Some(Need::Summary(need)));
        }
        let Some(budget) = budget else { return (Stage::ShedAttachments, None) };
        let (written, fallback) = self.summary.as_ref().map(|summary| summary.outcome()).unwrap_or_default();
        let summary = written.or_else(|| request.cut.as_ref()?.summary.clone());
        let job = PlanJob::new(request, summary.clone(), budget);
        (
            Stage::AwaitPlan(DueCut { budget, summary, fallback, follows_refusal: self.refusals > 0 }),
            Some(Need::Plan(job)),
        )
    }

    fn handle_plan(&mut self, answer: Answer, due: &DueCut) -> Transition {
        let plan = if let Answer::Plan(plan) = answer { plan } else { Err(PlanFault::of_strategy(&"it gave no plan")) };
        let measured = cutting::for_size(&self.request, &self.memo, due, plan);
        if self.request.context.trigger == Trigger::Cost {
            self.request.found_to_stay = measured.as_ref().map(|cut| cut.older_history(&self.request));
        }
        let proposal = measured.and_then(|cut| cut.into_proposal(&self.request, due));
        if proposal.is_some() {
            self.summary = None;
        }
        self.size_at_discarded_cut = proposal.is_none().then(|| self.request.size());
        self.propose(proposal, Stage::ShedAttachments)
    }

    /// Asks for the proposed cut to be stored, which must happen before it is first sent.
    fn propose(&self, proposal: Option<Proposal>, otherwise: Stage) -> Transition {
        let Some(proposal) = proposal else { return (otherwise, None) };
        let need = (!self.request.context.is_preview).then(|| Need::Save(proposal.cut.row()));
        (Stage::AwaitSave(Box::new(proposal), 0), need)
    }

    /// Handles the store's answer and puts the cut in force. If two replicas cut the same request, both use the cut
    /// that was stored first. If the store is down, the cut is kept in memory and a later request saves it.
    fn handle_saved(&mut self, answer: Answer, mut proposal: Proposal, taken: usize) -> Transition {
        if let Answer::Saved(body) = answer {
            match Cut::parse(&body) {
                Some(first) if first.is_same_as(&proposal.cut) => proposal.cut.mark_saved(self.request.context.now),
                Some(first) if self.may_use(&first) => proposal.cut = first,
                _ if taken < MAX_TAKEN_GENERATIONS => {
                    proposal.cut.generation += 1;
                    let row = proposal.cut.row();
                    return (Stage::AwaitSave(Box::new(proposal), taken + 1), Some(Need::Save(row)));
                }
                _ => {}
            }
        }
        let Proposal { cut, change, fallback } = proposal;
        let before = self.request.size();
        self.had_cut |= self.made.is_none() && before != self.request.received_size();
        self.adopt(Arc::new(cut));
        let Change::Cut(reason) = change else {
            self.reanchor();
            return (if matches!(change, Change::Fill) { Stage::Screen } else { Stage::Idle }, None);
        };
        self.request.calibration.anchor = None;
        self.request.size_under_lost_cut = None;
        let made = self.made.get_or_insert(CutMade { reason, before, ..CutMade::default() });
        made.after = self.request.size();
        made.fallback = made.fallback.or(fallback);
        match reason {
            CutReason::Reasoning => (Stage::Screen, None),
            CutReason::Attachments => (Stage::Idle, None),
            _ => (Stage::ShedAttachments, None),
        }
    }

    fn adopt(&mut self, cut: Arc<Cut>) {
        if self.request.may_edit() {
            let Some(sent) = cutting::under(&self.request, &self.memo, &cut) else { return };
            self.request.sent = sent;
        }
        let cuts = &self.engine.memory.cuts;
        if !self.request.context.is_preview && !cuts.contains_key(&cut.id()) {
            cuts.insert(cut.id(), cut.clone());
        }
        self.request.cut = Some(cut);
    }

    /// Anchors estimates on the size that the provider last reported, provided that this prompt still starts with that
    /// one.
    fn reanchor(&mut self) {
        let Some(anchor) = self.request.previous_at_same_model().and_then(|last| last.anchor) else { return };
        let holds = self.request.previous_if_same_cut().is_some();
        let calibration = &mut self.request.calibration;
        calibration.anchor = holds.then_some(anchor);
        calibration.ratio = ratio_of(anchor.billed, anchor.counted).unwrap_or(calibration.ratio);
    }

    fn learn(&mut self, lesson: Lesson) {
        self.request.lessons.retain(|older| older.subject != lesson.subject);
        self.request.lessons.push(lesson);
        self.review_facts();
    }

    fn review_facts(&mut self) {
        let RequestState { lessons, context, facts, received, .. } = &mut self.request;
        // The request has already been counted, so its counter must not change.
        *facts = ModelFacts {
            counter: facts.counter.clone(),
            ..context.model.facts(received.api, context.requester(lessons))
        };
    }
}
