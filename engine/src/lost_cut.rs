//! Finds out that a history was cut before, although it has no predecessor and no stored cut matches it.
//!
//! That happens when a harness rewrites all its own messages while it forks or rewinds, as Claude Code does when a fork
//! also changes the family of models. Only the model's replies stay the same, so some states with a cut are also saved
//! under a hash of the replies. Unrelated histories can have equal replies, so such a state never becomes a
//! predecessor. It only tells that a new cut is needed.

use pleat_strategies::{Role, Tokens};
use pleat_wire::prompt::{Digest, link};
use pleat_wire::time::DAY;

use crate::RequestState;
use crate::memory::Memory;
use crate::state::ConversationState;

/// A cut that was in force for an earlier form of the request's history.
pub(crate) struct LostCut {
    /// The size of the prompt that was sent under it.
    pub size: Tokens,
    pub was_for_other_model: bool,
}

/// Returns the key for the request's state, if it is the first under its cut that the provider accepted. Old states are
/// pruned, so the first state of each day gets a key too.
pub(crate) fn key_to_save(request: &RequestState, state: &ConversationState) -> Option<Digest> {
    let has_key_already = request.previous_state().is_some_and(|previous| {
        previous.cut == state.cut && !previous.was_not_taken && previous.at / DAY == state.at / DAY
    });
    let is_needed = request.cut.is_some() && !state.was_not_taken && !state.is_side_job && !has_key_already;
    is_needed.then(|| keys_to_find(request).next_back()).flatten()
}

/// Returns a key for each of the history's replies, oldest first. It joins the hashes before and after the reply,
/// because one of them is too short to tell a team's many histories apart.
pub(crate) fn keys_to_find(request: &RequestState) -> impl DoubleEndedIterator<Item = Digest> {
    let replies = request.received.items().windows(2).filter(|pair| pair[1].role == Role::Assistant);
    replies
        .map(|pair| request.client_scope ^ link(Digest::from(pair[0].replies) << 32 | Digest::from(pair[1].replies), 2))
}

/// Returns the latest cut of a history with the same replies, by the states in memory and those in `stored`.
pub(crate) fn find(request: &RequestState, memory: &Memory, stored: &[ConversationState]) -> Option<LostCut> {
    let remembered = keys_to_find(request).rev().find_map(|key| memory.states.get(&key));
    let states = stored.iter().chain(remembered.as_ref().map(|cached| &cached.state));
    let with_same_replies = states.filter(|state| state.replies != 0 && !state.was_not_taken).filter_map(|state| {
        let position = request.received.items().iter().position(|entry| entry.replies == state.replies)?;
        Some((position, state, state.cut?))
    });
    let (_, state, cut) = with_same_replies.max_by_key(|&(position, state, _)| (position, state.at))?;
    Some(LostCut { size: state.sent_tokens, was_for_other_model: cut.scope != request.scope })
}
