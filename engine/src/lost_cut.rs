//! Finds out that a history was cut before, although it has no predecessor and no stored cut matches it.
//!
//! That happens when a harness rewrites all its own messages while it forks or rewinds, as Claude Code does when a fork
//! also changes the family of models. Only the model's replies stay the same, so some states with a cut are also saved
//! under a hash of the replies. Unrelated histories can have equal replies, so such a state never becomes a
//! predecessor. It only tells that a new cut is needed.

use std::collections::BTreeSet;

use pleat_strategies::{Role, Tokens};
use pleat_wire::prompt::{Digest, link};
use pleat_wire::time::DAY;

use crate::RequestState;
use crate::memory::Memory;
use crate::state::ConversationState;

/// Replies identify a history only if this many of them differ. Many unrelated chats get only "OK", or "yes" and "no".
const MIN_DISTINCT_REPLIES: usize = 4;

/// A cut that was in force for an earlier form of the request's history.
pub(crate) struct LostCut {
    /// The size of the prompt that was sent under it.
    pub size: Tokens,
    /// The request's own trigger may see no need for such a cut, so it is made again without asking the trigger.
    pub came_from_other_model: bool,
}

impl LostCut {
    /// Describes the state's cut, if that shortened the history.
    pub fn of(state: &ConversationState, request: &RequestState) -> Option<Self> {
        let cut = state.cut.filter(|cut| cut.is_for_size)?;
        Some(Self { size: state.sent_tokens, came_from_other_model: cut.is_carried_over || cut.scope != request.scope })
    }
}

/// Returns the key for the request's state, if it is the first under its cut that could be found by it. Old states are
/// pruned, so the first state of each day gets a key too.
pub(crate) fn key_to_save(request: &RequestState, state: &ConversationState) -> Option<Digest> {
    let can_be_found = |state: &ConversationState| is_evidence(request, state, state.items);
    let has_key_already = |previous: &ConversationState| {
        previous.cut == state.cut && previous.at / DAY == state.at / DAY && can_be_found(previous)
    };
    let is_needed = can_be_found(state) && !request.previous_state().is_some_and(has_key_already);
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
    let with_same_replies = states.filter_map(|state| {
        let position = request.received.items().iter().position(|entry| entry.replies == state.replies)?;
        is_evidence(request, state, position + 1).then_some((position, state))
    });
    let (_, state) = with_same_replies.max_by_key(|&(position, state)| (position, state.at))?;
    LostCut::of(state, request)
}

/// Whether a state whose replies are those of the request's first `items` items shows that this history was cut. The
/// replies in a conversation's first request do not count, because they may be examples that many tasks share.
fn is_evidence(request: &RequestState, state: &ConversationState, items: usize) -> bool {
    let has_distinct_replies = || {
        let own = request.received.items().iter().take(items).skip(state.first_items);
        let mut distinct = BTreeSet::new();
        own.filter(|entry| entry.role == Role::Assistant).any(|entry| {
            distinct.insert(entry.meaning);
            distinct.len() >= MIN_DISTINCT_REPLIES
        })
    };
    state.cut.is_some_and(|cut| cut.is_for_size) && !state.was_not_taken && !state.is_side_job && has_distinct_replies()
}
