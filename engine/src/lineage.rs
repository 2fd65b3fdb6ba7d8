//! Finds the earlier request that a request follows: the one with which it shares the longest prefix, even if their
//! last items differ.
//!
//! Each request leaves a state, which is saved under several keys:
//!
//! - Its own key hashes the whole history and the sender, so that twins (runs with equal histories) stay apart.
//! - A checkpoint key hashes a prefix that ends before the items that a harness may rewrite. Any sender of the same
//!   client can find the state by it.
//! - A session's latest state is also saved under the session alone.

use std::sync::Arc;

use pleat_strategies::{Kind, Role};
use pleat_wire::prompt::{Digest, Prompt, digest, link};
use pleat_wire::time::{HOUR, Millis};
use pleat_wire::{Block, Reply};

use crate::memory::{CachedState, Memory, Predecessor};
use crate::sliding::{RecentReplies, end_of_slid_history};
use crate::state::ConversationState;
use crate::{RequestState, lost_cut};

/// A checkpoint is at least `CHECKPOINT_DISTANCE` items before the end of the history, and at least `CHECKPOINT_MARGIN`
/// items before the deepest rewrite seen so far.
const CHECKPOINT_DISTANCE: usize = 12;
const CHECKPOINT_MARGIN: usize = 4;
/// Checkpoints fall on multiples of this many items, so that several requests share one.
const CHECKPOINT_SPACING: usize = 4;
/// A request looks up its sender's own keys for this many of its last items. Older states are found by checkpoint.
const OWN_KEY_REACH: usize = 64;
/// A state that shares up to this many items fewer than the closest one still wins if its sender matches better.
const CLOSE_ITEMS: usize = 16;
/// A harness's own compaction may keep this many of the first items. Within a session, a shorter history that shares
/// more is a rewind.
const MAX_KEPT_OPENING: usize = 16;
/// For this long after a conversation's first request, a request that rewrites part of it can count as its second.
const SECOND_REQUEST_WAIT: Millis = HOUR;

/// Returns the keys under which the request's state is saved, its own key first. A side job is saved only under its own
/// key, so that the main conversation never follows it.
pub(crate) fn keys_to_save(request: &RequestState, state: &ConversationState) -> Vec<Digest> {
    let prompt = &request.received;
    let (items, opening) = (prompt.items().len(), opening_items(prompt));
    let own_scope = own_scope(request);
    let own = prompt.chain(items).map(|chain| own_scope ^ chain);
    if request.is_side_job() {
        return Vec::from_iter(own);
    }
    let distance = CHECKPOINT_DISTANCE.max(state.rewrites.depth() + CHECKPOINT_MARGIN);
    let checkpoint = (items.saturating_sub(distance) / CHECKPOINT_SPACING * CHECKPOINT_SPACING).max(opening + 1);
    let whole = (state.is_opening || checkpoint > items).then_some(items);
    let shared =
        [checkpoint].into_iter().chain(whole).filter_map(|items| Some(request.client_scope ^ prompt.chain(items)?));
    let by_reply = state.first_reply.map(|reply| reply_key(own_scope, reply));
    let by_replies = replies_keys(request, own_scope).next().filter(|_| state.rewrites.depth() > 0);
    let further = [by_reply, by_replies, session_key(request), lost_cut::key_to_save(request, state)];
    own.into_iter().chain(shared).chain(further.into_iter().flatten()).collect()
}

/// Returns a further key for the request's state, by which a history with another start finds it. It is needed only
/// without a session, because a session's latest state has a key of its own.
pub(crate) fn key_for_sliding(request: &RequestState, state: &ConversationState) -> Option<Digest> {
    let is_needed = request.context.session.is_none() && !request.is_side_job();
    state.recent_replies.filter(|_| is_needed).map(|hash| sliding_key(own_scope(request), hash))
}

/// Returns the keys of the states that the request may follow, for prefixes of about `from_items` items and longer,
/// shortest first. The first list has the sender's own keys, after those of `lost_cut.rs`, and the second has the
/// checkpoint keys.
pub(crate) fn keys_to_find(request: &RequestState, from_items: usize) -> [Vec<Digest>; 2] {
    let items = request.received.items();
    let own_scope = own_scope(request);
    let keys = |scope: Digest, skipped: usize| items.iter().skip(skipped).map(move |entry| scope ^ entry.chain);
    let own = keys(own_scope, from_items.saturating_sub(1).max(items.len().saturating_sub(OWN_KEY_REACH)));
    let before_checkpoint = from_items.saturating_sub(CHECKPOINT_DISTANCE + CHECKPOINT_SPACING + 1);
    let own = other_keys(request, own_scope).chain(own).chain(replies_keys(request, own_scope));
    let of_lost_cuts = request.predecessor.is_none().then(|| lost_cut::keys_to_find(request)).into_iter().flatten();
    [of_lost_cuts.chain(own).collect(), keys(request.client_scope, before_checkpoint).collect()]
}

/// Returns the states in this process's memory that the request may follow.
pub(crate) fn remembered(request: &RequestState, memory: &Memory) -> Vec<Arc<CachedState>> {
    let items = request.received.items();
    let own_scope = own_scope(request);
    let last_reply = items.iter().rposition(|entry| entry.role == Role::Assistant).unwrap_or(0);
    let before_last_reply = items[..last_reply].iter().rposition(|entry| entry.role != Role::Assistant);
    let mut found = Vec::new();
    let mut closest = 0;
    for (back, entry) in items.iter().rev().enumerate() {
        let own = (back < OWN_KEY_REACH).then(|| memory.states.get(&(own_scope ^ entry.chain))).flatten();
        let own = own.map(CachedState::or_awaiting_twin);
        let length = items.len() - back;
        // Nearly every request extends the one that produced its last reply, and then no other state can be closer.
        if own.is_some() && before_last_reply == Some(length - 1) {
            return found.into_iter().chain(own).collect();
        }
        found.extend(own.into_iter().chain(memory.states.get(&(request.client_scope ^ entry.chain))));
        closest = if found.is_empty() { 0 } else { closest.max(length) };
        if length + CLOSE_ITEMS + CHECKPOINT_DISTANCE < closest {
            break;
        }
    }
    let keys = other_keys(request, own_scope).chain(replies_keys(request, own_scope));
    found.extend(keys.filter_map(|key| memory.states.get(&key)).chain(memory.latest.get(&request.root())));
    found
}

/// Picks the request's predecessor among `states`: first the conversation whose sender matches best, then the closest
/// request within it. If a state appears twice, the earlier copy wins.
pub(crate) fn predecessor(request: &RequestState, states: Vec<Arc<CachedState>>) -> Option<Predecessor> {
    let items = request.received.items().len();
    let mut related: Vec<Predecessor> = states.into_iter().rev().filter_map(|it| relation(request, it)).collect();
    let is_repeated = |it: &Predecessor| it.is_extended() && it.shared == items;
    // An identical earlier request is normally a retry. It belongs to another run if it is older than the request that
    // leads up to this one, or if that request is still waiting for its successor.
    let leading_up = related.iter().filter(|it| it.advances).max_by_key(|it| (it.corresponding, it.state().at));
    if let Some(led_up_at) = leading_up.map(|it| if it.cached.is_awaiting() { Millis::MAX } else { it.state().at }) {
        related.retain(|it| it.advances || (is_repeated(it) && it.state().at >= led_up_at));
    } else if related.iter().any(is_repeated) {
        related.retain(is_repeated);
    }

    let closest = related.iter().map(|it| it.corresponding).max()?;
    let trust = |it: &&Predecessor| {
        (request.is_from(it.state()), has_same_harness(request, it.state()), it.corresponding, it.state().at)
    };
    let conversation = related
        .iter()
        .filter(|it| it.corresponding + CLOSE_ITEMS >= closest)
        .max_by_key(trust)?
        .state()
        .conversation
        .clone();
    let own = related.into_iter().filter(|it| it.state().conversation == conversation);
    own.max_by_key(|it| (it.corresponding, it.state().at, it.state().items))
}

/// The number of items before the model's first reply.
pub(crate) fn opening_items(prompt: &Prompt) -> usize {
    prompt.items().iter().take_while(|entry| entry.role != Role::Assistant).count()
}

pub(crate) fn has_replies(prompt: &Prompt) -> bool {
    opening_items(prompt) < prompt.items().len()
}

/// The hash by which a reply is recognised in the next request.
pub(crate) fn reply_hash(reply: &Reply) -> u64 {
    text_hash(if reply.first_call_id.is_empty() { &reply.text } else { &reply.first_call_id })
}

/// Returns the values that [`reply_hash`] may have had for the reply that follows the first `items` items.
pub(crate) fn hashes_of_reply_after(prompt: &Prompt, items: usize) -> Vec<u64> {
    let reply = prompt.items().iter().skip(items).take_while(|entry| entry.role == Role::Assistant);
    let blocks: Vec<&Block> = reply.flat_map(|entry| &prompt.message(entry).blocks).collect();
    let text: String = blocks.iter().filter(|block| block.kind == Kind::Text).map(|block| &*block.text).collect();
    let call_id = blocks.iter().find_map(|block| block.call.as_deref());
    call_id.into_iter().chain([&*text]).filter(|it| !it.trim().is_empty()).map(text_hash).collect()
}

pub(crate) fn text_hash(text: &str) -> u64 {
    digest(blake3::hash(text.trim().as_bytes())) as u64
}

/// Returns how the request relates to a state, or `None` if it belongs to another conversation.
///
/// Many harnesses start every conversation with the same canned turns. So a history that differs from the state's must
/// share more than the conversation's first request did. The exceptions are a harness that is known to rewrite that
/// deep, and a conversation that is too new to have shown how deep it rewrites.
///
/// A harness may also rewrite the whole history, as Claude Code does when it changes to another family of models. Such
/// a history is recognised by the model's replies, together with its session or its first item. `sliding.rs` handles
/// a history that also loses its oldest replies.
fn relation(request: &RequestState, cached: Arc<CachedState>) -> Option<Predecessor> {
    let (prompt, state) = (&request.received, &cached.state);
    let shared = state.tail.shared_with(state.items, prompt);
    let is_longer = prompt.items().len() > state.items;
    let is_in_session = request.context.session.is_some() && request.is_from(state);
    let opens_alike = request.received.chain(1).is_some_and(|first| first as u32 == state.first_item);
    let by_replies = end_of_replies(prompt, state).filter(|_| state.streak > 0 && (is_in_session || opens_alike));
    let by_replies = by_replies.or_else(|| end_of_slid_history(request, state, shared));
    let may_be_second = state.streak == 0 && request.context.now - state.started_at < SECOND_REQUEST_WAIT;
    let is_related = if shared == state.items || by_replies.is_some() {
        true
    } else if shared <= opening_items(prompt) {
        let is_repeated = |reply: u64| first_replies(prompt).contains(&reply);
        may_be_second && state.first_reply.is_some_and(is_repeated)
    } else if is_longer {
        may_be_second || shared + state.rewrites.depth() >= state.first_items
    } else {
        // A conversation that pleat met in mid-flight can be rewound to before its first request. Another task after the
        // same canned turns would be about as long as that request.
        let is_most_of_it = state.streak > 0 && shared * 2 >= state.items;
        let is_before_first = prompt.items().len() + 1 < state.first_items;
        shared > state.first_items || (is_in_session && shared > MAX_KEPT_OPENING) || (is_most_of_it && is_before_first)
    };
    let (corresponding, advances) = (by_replies.unwrap_or(0).max(shared), is_longer || by_replies.is_some());
    let is_ancestor = shared == state.items || by_replies.is_some();
    is_related.then_some(Predecessor { cached, shared, corresponding, advances, is_ancestor })
}

/// If the prompt contains all the replies of the state's history and at least one more, returns the number of items up
/// to the last of the state's replies.
fn end_of_replies(prompt: &Prompt, state: &ConversationState) -> Option<usize> {
    let items = prompt.items();
    let mut latest = items.iter().enumerate().rev().take(OWN_KEY_REACH);
    let (last, _) = latest.find(|(_, entry)| entry.role == Role::Assistant && entry.replies == state.replies)?;
    (items.last()?.replies != state.replies).then_some(last + 1)
}

/// Whether the tools and the system prompt match. A request that the provider did not accept recorded neither, and so
/// matches any.
fn has_same_harness(request: &RequestState, state: &ConversationState) -> bool {
    state.sent_tokens == 0 || [state.tools, state.system] == request.harness()
}

/// The scope of the sender's own keys. The session or, without one, the system prompt tells twins apart. The tools tell
/// an agent from its side jobs.
fn own_scope(request: &RequestState) -> Digest {
    let [tools, system] = request.harness().map(Digest::from);
    let sender = if request.context.session.is_some() { request.sender() } else { request.sender() ^ system };
    request.client_scope ^ link(sender, tools << 1 | Digest::from(request.is_said_to_be_side_job()))
}

/// The keys that are not hashes of a prefix: the session's key, and the keys of the first reply and of the last two. A
/// request that has rewritten the start of its history can be recognised only by those replies.
fn other_keys(request: &RequestState, own_scope: Digest) -> impl Iterator<Item = Digest> {
    let replies = first_replies(&request.received).into_iter();
    let sliding = RecentReplies::before_last(&request.received).map(|it| sliding_key(own_scope, it.hash));
    session_key(request).into_iter().chain(sliding).chain(replies.map(move |reply| reply_key(own_scope, reply)))
}

/// The keys that hash only the model's replies: all of them, and all but the last. They are needed when a harness
/// rewrites the end of its history, because then no later request contains the whole history, and the checkpoint may be
/// shared with another branch.
fn replies_keys(request: &RequestState, own_scope: Digest) -> impl Iterator<Item = Digest> {
    let items = request.received.items();
    let replies = items.chunk_by(|a, b| a.role == b.role).rev().filter(|run| run[0].role == Role::Assistant);
    replies.take(2).filter_map(move |run| Some(own_scope ^ link(items[0].chain, run.last()?.replies.into())))
}

/// The key of the session's latest state. Requests without a reply in their history do not use it.
fn session_key(request: &RequestState) -> Option<Digest> {
    let has_replies = request.received.items().last().is_some_and(|entry| entry.replies != 0);
    request.context.session.as_ref().filter(|_| has_replies).map(|_| request.client_scope ^ request.sender())
}

fn sliding_key(own_scope: Digest, recent_replies: u32) -> Digest {
    own_scope ^ link(recent_replies.into(), 1)
}

fn reply_key(own_scope: Digest, reply: u64) -> Digest {
    own_scope ^ link(reply.into(), 0)
}

/// The possible hashes of the history's reply, if it has exactly one.
fn first_replies(prompt: &Prompt) -> Vec<u64> {
    let opening = opening_items(prompt);
    let mut after_reply = prompt.items()[opening..].iter().skip_while(|entry| entry.role == Role::Assistant);
    if after_reply.any(|entry| entry.role == Role::Assistant) {
        Vec::new()
    } else {
        hashes_of_reply_after(prompt, opening)
    }
}
