//! How a request relates to the one before it: whether it extends it, rewrites it, or is a side job beside it.

use pleat_strategies::Role;
use pleat_wire::hints::RequestKind;

use super::RequestState;
use crate::memory::Predecessor;
use crate::state::ConversationState;

impl RequestState {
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

    /// Whether the state comes from the same session and subagent.
    pub(crate) fn is_from(&self, state: &ConversationState) -> bool {
        state.session.is_none_or(|session| session == self.session as u64) && state.agent == self.agent as u64
    }
}
