//! The first phase of a request: finds the request that it follows, its conversation, and the cut in force.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use pleat_strategies::Trigger;
use pleat_wire::prompt::Digest;

use super::{Compaction, Stage, Transition};
use crate::cut::Cut;
use crate::lost_cut::LostCut;
use crate::memory::{CachedState, Predecessor};
use crate::state::CutKey;
use crate::{Answer, Lookup, Need, RequestState, Stored, identity, lineage, lost_cut, marks, summaries};

/// A side job is a request that no later one continues, such as one for a title. It is cut only when it fills this
/// percentage of the room that the window leaves. The rest is a margin for errors in the estimate.
const FULL_PERCENT: u64 = 98;
/// The waits for another replica's state. A rewound or resumed history has no such state, and so waits through them all.
const PEER_DELAYS: [Duration; 3] = [Duration::from_millis(10), Duration::from_millis(20), Duration::from_millis(40)];

impl Compaction {
    /// Looks for the previous request in this process's memory. The store is asked only if memory may be out of date.
    pub(super) fn recognise(&mut self) -> Transition {
        let received = &self.request.received;
        // If the server holds the history, pleat cannot see it, and equal bodies do not mean equal histories.
        if received.items().is_empty() || received.options.server_holds_history() {
            return (Stage::Idle, None);
        }
        self.follow(lineage::predecessor(&self.request, lineage::remembered(&self.request, &self.engine.memory)));
        let request = &self.request;
        let lacks_cut =
            self.previous_cut().is_some() && !self.search.found.iter().any(|cut| request.is_matched_by(cut));
        // If a request is missing in between, another process on the same data folder may have served it.
        let is_up_to_date = self.has_direct_predecessor()
            && !lacks_cut
            && request.previous_at_same_model().is_some_and(|previous| request.is_from(previous));
        (if is_up_to_date && !self.engine.has_peers { Stage::FindOpenings } else { Stage::LookUp }, None)
    }

    /// Asks again if the previous request's state may still be on its way to the store. A replica saves that state just
    /// after its reply, and a quick tool brings the next request to another replica sooner than that.
    pub(super) fn look_up_again(&mut self) -> Transition {
        let RequestState { received, context, .. } = &self.request;
        let may_be_late = self.engine.has_peers && lineage::has_replies(received) && !self.has_direct_predecessor();
        match PEER_DELAYS.get(self.search.repeats) {
            Some(&delay) if may_be_late && !self.search.store_has_failed && !context.is_preview => {
                self.search.repeats += 1;
                self.look_up(delay)
            }
            _ => (Stage::FindOpenings, None),
        }
    }

    /// Asks the store, after `delay`, for states and cuts that are newer than those in memory.
    pub(super) fn look_up(&mut self, delay: Duration) -> Transition {
        // Another run may have overwritten the state of the request that this one follows.
        let known = self.request.predecessor.as_ref().filter(|predecessor| predecessor.advances);
        let state_keys = lineage::keys_to_find(&self.request, known.map_or(0, |predecessor| predecessor.shared));
        let lookup = Lookup { state_keys, delay, ..self.newer_cuts() };
        (Stage::AwaitLookup(Box::new(Stage::LookUpAgain)), Some(Need::Lookup(lookup)))
    }

    pub(super) fn look_up_cuts(&mut self, next: Stage) -> Transition {
        (Stage::AwaitLookup(Box::new(next)), Some(Need::Lookup(self.newer_cuts())))
    }

    pub(super) fn handle_lookup(&mut self, answer: Answer, next: Stage) -> Transition {
        let Answer::Stored(stored) = answer else {
            self.search.store_has_failed = true;
            return (next, None);
        };
        let Stored { cuts, states } = *stored;
        let remembered = &self.engine.memory.cuts;
        self.search
            .found
            .extend(cuts.into_iter().map(|cut| remembered.get(&cut.id()).unwrap_or_else(|| Arc::new(cut))));
        let ceiling = self.request.ceiling();
        if !states.is_empty() {
            let known = self.request.predecessor.as_ref().map(|predecessor| predecessor.cached.clone());
            let summary = known.as_ref().and_then(|known| known.summary.clone());
            let cached = |state| Arc::new(CachedState { state, summary: summary.clone(), ..CachedState::default() });
            self.follow(lineage::predecessor(
                &self.request,
                known.into_iter().chain(states.iter().cloned().map(cached)).collect(),
            ));
            if self.request.predecessor.is_none() {
                self.search.unrelated_states = states;
            }
        }
        // The stored state has lowered the known window. The first lookup skipped cuts for such a small window, so ask
        // again.
        if self.request.ceiling().zip(ceiling).is_some_and(|(now, then)| now < then) {
            return self.look_up_cuts(next);
        }
        // The lookup may have missed the previous cut, if that was for another model or other runs' cuts filled the
        // result.
        let is_missing = |previous: &CutKey| {
            let is_it = |cut: &Arc<Cut>| cut.id() == previous.id && cut.is_for(previous.scope, &self.request.received);
            !self.search.found.iter().any(is_it)
        };
        if let Some(previous) =
            self.previous_cut().filter(is_missing).filter(|_| !self.search.has_asked_for_previous_cut)
        {
            self.search.has_asked_for_previous_cut = true;
            let covered = self.request.received.items().iter().take(previous.covers);
            let cut_keys = covered.map(|entry| previous.scope ^ entry.chain).collect();
            return (Stage::AwaitLookup(Box::new(next)), Some(Need::Lookup(Lookup { cut_keys, ..Lookup::default() })));
        }
        (next, None)
    }

    /// Asks the store which runs began with the same first request, if that is needed to tell this run from them.
    pub(super) fn find_openings(&self) -> Transition {
        match identity::wanted_openings(&self.request, &self.engine.memory, self.engine.has_peers) {
            Some(key) => (Stage::AwaitOpenings(key), Some(Need::Openings(key))),
            None => (Stage::Identify, None),
        }
    }

    pub(super) fn handle_openings(&self, answer: Answer, key: Digest) -> Transition {
        if let Answer::Openings(openings) = answer {
            identity::remember_openings(&self.engine.memory, key, openings);
        }
        (Stage::Identify, None)
    }

    /// Names the request's conversation, and takes over what its predecessor had learned about the harness.
    pub(super) fn identify(&mut self) -> Transition {
        let begins_run =
            self.request.previous_state().is_some_and(|previous| identity::begins_run(&self.request, previous));
        if begins_run {
            self.follow(None);
        }
        let request = &mut self.request;
        let has_replies = lineage::has_replies(&request.received);
        self.search.is_resumed =
            has_replies && !request.previous_state().is_some_and(|previous| request.is_from(previous));
        if let Some(conversation) = identity::conversation(request, &self.engine.memory) {
            request.conversation = conversation;
        }
        if let Some(predecessor) = &request.predecessor {
            request.rewrites = predecessor.state().rewrites.clone();
            if predecessor.advances && request.previous_at_same_model().is_some() {
                request.rewrites.push(predecessor.state().items - predecessor.shared);
            }
            self.summary = predecessor.cached.summary.clone();
            if !request.context.is_preview && !request.is_side_job() {
                predecessor.cached.awaits_next.store(false, Relaxed);
            }
        }
        // No later request continues a side job, so it gets a new cut only if it does not fit.
        if request.may_edit() && request.is_side_job() {
            request.context.trigger = Trigger::Window;
            request.context.thresholds.cut_at = request.context.thresholds.cut_at.max(FULL_PERCENT);
        }
        self.size_at_discarded_cut =
            request.previous_at_same_model().and_then(|previous| previous.size_at_discarded_cut);
        self.choose_cut(Stage::Inherit)
    }

    /// Drops the cuts that other branches of a forked conversation made. While the previous request's cut still
    /// matches, only a cut from a later request of this same history may replace it.
    fn ignore_cuts_of_other_branches(&mut self) {
        let request = &self.request;
        let Some(previous) =
            request.previous_at_same_model().filter(|previous| request.is_from(previous) && previous.started_at > 0)
        else {
            return;
        };
        let is_previous = |cut: &Cut| previous.cut.is_some_and(|key| key.id == cut.id());
        if previous.cut.is_none() || self.search.found.iter().any(|cut| is_previous(cut) && request.is_matched_by(cut))
        {
            self.search.found.retain(|cut| is_previous(cut) || is_of_later_request(request, cut));
        }
    }

    /// Chooses, among the cuts that the request may use, the one with the longest prefix and then the highest
    /// generation.
    pub(super) fn choose_cut(&mut self, next: Stage) -> Transition {
        self.ignore_cuts_of_other_branches();
        let rank = |cut: &Cut| (cut.covers, cut.generation);
        let best = self.search.found.iter().rev().filter(|cut| self.may_use(cut)).max_by_key(|cut| rank(cut));
        match best.filter(|cut| Some(rank(cut)) > self.request.cut.as_deref().map(rank)) {
            Some(cut) => (Stage::Apply(cut.clone(), Box::new(next)), None),
            None => (next, None),
        }
    }

    /// Inherits what the conversation already has: its id if only a cut reveals it, the prompt size that the provider
    /// last reported, and a cut that was made for another model.
    pub(super) fn inherit(&mut self) -> Transition {
        let of_other_model = self.cut_of_other_model();
        let lost = of_other_model.is_none().then(|| self.lost_cut()).flatten();
        let request = &mut self.request;
        request.was_never_sent_whole = lost.is_some() && request.predecessor.is_none();
        request.size_under_lost_cut = lost.filter(|lost| lost.came_from_other_model).map(|lost| lost.size);
        let found = of_other_model.as_ref().or(request.cut.as_ref());
        request.continues = request.predecessor.is_some() || found.is_some();
        if let Some(cut) = found.filter(|_| self.search.is_resumed) {
            if request.predecessor.is_none() && request.context.session.is_none() {
                request.conversation.clone_from(&cut.conversation);
            }
            request.inherited_from =
                Some(cut.conversation.clone()).filter(|it| *it != request.conversation && request.may_edit());
        }
        self.reanchor();
        self.request.marks = marks::plan(&self.request, &self.engine.memory);
        summaries::note_use(&self.request, &self.engine.memory);
        match (of_other_model, self.request.cut.clone().filter(|cut| cut.needs_saving(self.request.context.now))) {
            (Some(other), _) => (Stage::CarryOver(other), None),
            (None, Some(cut)) => (Stage::AwaitRenewal(cut.clone()), Some(Need::Save(cut.row()))),
            (None, None) => (Stage::Idle, None),
        }
    }

    /// Returns the cut that was in force before the harness rewrote the history.
    fn lost_cut(&self) -> Option<LostCut> {
        let request = &self.request;
        match &request.predecessor {
            Some(predecessor) => {
                let is_at_other_model = self.previous_cut()?.scope != request.scope;
                let is_lost = request.has_lost_cut_to_rewrite() || (is_at_other_model && predecessor.is_rewritten());
                LostCut::of(predecessor.state(), request).filter(|_| is_lost)
            }
            None if request.cut.is_some() || !request.may_edit() => None,
            None => lost_cut::find(request, &self.engine.memory, &self.search.unrelated_states),
        }
    }

    pub(super) fn handle_renewal(&self, answer: Answer, cut: &Cut) -> Transition {
        if let Answer::Saved(_) = answer {
            cut.mark_saved(self.request.context.now);
        }
        (Stage::Idle, None)
    }

    pub(super) fn may_use(&self, cut: &Cut) -> bool {
        self.request.is_matched_by(cut) && self.is_in_lineage(cut)
    }

    /// Whether the cut belongs to this conversation or to one that it continues. A resumed history may inherit any
    /// matching cut, but a run that pleat has seen from its first message uses only its own.
    fn is_in_lineage(&self, cut: &Cut) -> bool {
        let request = &self.request;
        let is_of_predecessor = request.previous_state().is_some_and(|previous| {
            // Without a session, two replicas may know one conversation by two ids. States from earlier releases have
            // no `started_at`.
            let may_be_own = (request.context.session.is_none() || previous.started_at == 0)
                && cut.made_at >= previous.started_at
                && cut.strategy.as_ref().is_none_or(|name| *name == request.context.strategy.name);
            may_be_own
                || previous.cut.is_some_and(|key| key.id == cut.id())
                || previous.inherited_from.as_ref() == Some(&cut.conversation)
        });
        is_of_predecessor || self.search.is_resumed || cut.conversation == request.conversation
    }

    /// Returns the cut that was in force for the model that the conversation used last. Returns `None` if this
    /// request's model already has the same cut or a later one.
    fn cut_of_other_model(&self) -> Option<Arc<Cut>> {
        let request = &self.request;
        let previous = self.previous_cut().filter(|previous| previous.scope != request.scope && request.may_edit())?;
        let is_usable = |cut: &&Arc<Cut>| cut.is_for(previous.scope, &request.received) && self.is_in_lineage(cut);
        let other = self.search.found.iter().filter(is_usable).max_by_key(|cut| (cut.covers, cut.generation))?;
        let is_outdated = |own: &Arc<Cut>| own.plan != other.plan && !is_of_later_request(request, own);
        request.cut.as_ref().is_none_or(is_outdated).then(|| other.clone())
    }

    /// Whether the request is known to follow its predecessor on the same branch, with no other request between them.
    fn has_direct_predecessor(&self) -> bool {
        self.request.predecessor.as_ref().is_some_and(|it| it.is_ancestor) && self.request.follows_directly()
    }

    fn previous_cut(&self) -> Option<CutKey> {
        self.request.previous_state()?.cut
    }

    /// Builds a lookup for cuts that cover at least as many items as the previous request's cut.
    fn newer_cuts(&mut self) -> Lookup {
        self.search.has_looked_up = true;
        let request = &self.request;
        let is_previous = |cut: &&Arc<Cut>| {
            self.previous_cut().is_some_and(|previous| previous.id == cut.id()) && request.is_matched_by(cut)
        };
        let covered = self.search.found.iter().find(is_previous).map_or(0, |cut| cut.covers.saturating_sub(1));
        let cut_keys = request.received.items().iter().skip(covered).map(|it| request.scope ^ it.chain).collect();
        Lookup { cut_keys, ceiling: request.ceiling().unwrap_or(0), ..Lookup::default() }
    }

    /// Sets the request's predecessor, and takes over its lessons and its cut.
    fn follow(&mut self, predecessor: Option<Predecessor>) {
        let state = predecessor.as_ref().map(Predecessor::state);
        let lessons = state.filter(|it| it.lessons_scope == self.request.scope as u64).map(|it| it.lessons.clone());
        let lessons = lessons.unwrap_or_default();
        if !(lessons.is_empty() && self.request.lessons.is_empty()) {
            self.request.lessons = lessons;
            self.review_facts();
        }
        self.search.found.extend(state.and_then(|state| self.engine.memory.cuts.get(&state.cut?.id)));
        self.request.predecessor = predecessor;
    }
}

/// Whether the cut was made by a request of this same history that came after the known predecessor. That can happen
/// because a cut reaches the store before its request's state does.
fn is_of_later_request(request: &RequestState, cut: &Cut) -> bool {
    request.previous_state().is_some_and(|previous| cut.made_at >= previous.at)
        && request.received.items().iter().any(|entry| entry.replies == cut.replies)
}
