//! Decides which conversation a request belongs to. The history alone is not enough, because two runs of one task start
//! with the same messages.

use std::sync::Arc;

use crate::lineage::{has_replies, hashes_of_reply_after, opening_items, reply_hash, text_hash};
use crate::memory::Memory;
use crate::request::scope;
use crate::state::{ConversationState, Opening, name_digest};
use crate::{Context, Lookup, RequestState, hex};
use pleat_wire::Reply;
use pleat_wire::prompt::{Digest, Prompt, digest, link};

/// The number of runs with the same first request that can be told apart.
pub const MAX_OPENINGS: usize = 64;

/// Whether the request starts a new run, although the state `previous` matches it. Repeating a request that the provider
/// did not accept is a retry, not a new run.
pub(crate) fn begins_run(request: &RequestState, previous: &ConversationState) -> bool {
    let is_retry = previous.was_not_taken && request.is_from(previous);
    (request.repeats_opening() || !has_replies(&request.received)) && !is_retry
}

/// Returns the conversation's id, if the request's predecessor or its session determines it.
pub(crate) fn conversation(request: &RequestState, memory: &Memory) -> Option<String> {
    let Some(previous) = request.previous_state() else { return by_session(request) };
    previous.is_opening.then(|| by_opening(request, memory, previous)).flatten().or_else(|| by_state(request, previous))
}

/// Returns the key of the openings that must be read from the store before the conversation can be identified.
pub(crate) fn wanted_openings(request: &RequestState, memory: &Memory, has_peers: bool) -> Option<Digest> {
    let previous = request.previous_state()?;
    let is_second = previous.is_opening && previous.items < request.received.items().len();
    opening_key(request, previous).filter(|key| is_second && (has_peers || !memory.openings.contains_key(key)))
}

/// Adds these openings to the runs that share a first request, or updates the ones that are known.
pub(crate) fn remember_openings(memory: &Memory, key: Digest, openings: Vec<Opening>) {
    let runs = memory.openings.get_with(key, Arc::default);
    let mut runs = runs.lock();
    for opening in openings {
        match runs.iter_mut().find(|run| run.conversation == opening.conversation) {
            Some(known) => known.has_gone_on |= opening.has_gone_on,
            None => runs.push(opening),
        }
    }
    runs.sort_by_key(|run| run.at);
    let excess = runs.len().saturating_sub(MAX_OPENINGS);
    runs.drain(..excess);
}

/// Creates or updates the run's [`Opening`], and returns its key and JSON for the store. Runs with the same first
/// request share one state, which names only the latest of them, so each run needs this record of its own.
pub(crate) fn note_run(
    request: &RequestState,
    memory: &Memory,
    state: &ConversationState,
    reply: &Reply,
) -> Option<(String, String)> {
    let previous = request.previous_state();
    let key = opening_key(request, [Some(state), previous].into_iter().flatten().find(|it| it.is_opening)?)?;
    let conversation = state.conversation.clone();
    let opening = if state.is_opening {
        let reply = reply_hash(reply);
        Opening { conversation, at: request.context.now, harness: request.harness(), reply, has_gone_on: false }
    } else {
        let known = memory.openings.get(&key)?.lock().iter().find(|run| run.conversation == conversation)?.clone();
        Opening { has_gone_on: true, ..known }
    };
    let row = (format!("{}{:016x}", hex(key), text_hash(&opening.conversation)), serde_json::to_string(&opening).ok()?);
    remember_openings(memory, key, vec![opening]);
    Some(row)
}

fn by_state(request: &RequestState, previous: &ConversationState) -> Option<String> {
    if request.is_from(previous) { Some(previous.conversation.clone()) } else { by_session(request) }
}

/// Derives the id from the session, so that every replica computes the same one. A side job, such as writing a title,
/// may start with the agent's first message; it gets another id through its own system prompt.
fn by_session(request: &RequestState) -> Option<String> {
    request.context.session.as_ref()?;
    let opening = request.received.chain(opening_items(&request.received).max(1))?;
    let [tools, system] = request.harness();
    let job = if tools == 0 || request.is_said_to_be_side_job() { system } else { 0 };
    Some(format!("{:012x}", link(request.root() ^ Digest::from(job), opening) as u64 >> 16))
}

/// Picks among the runs that share a first request. It prefers a run whose first reply this request contains, then one
/// with the same tools and system prompt, then one that has had no second request yet.
fn by_opening(request: &RequestState, memory: &Memory, opening: &ConversationState) -> Option<String> {
    let runs = memory.openings.get(&opening_key(request, opening)?)?;
    let runs = runs.lock();
    let repeated = hashes_of_reply_after(&request.received, opening.items);
    let own_harness = request.harness();
    let awaiting = request
        .predecessor
        .as_ref()
        .filter(|previous| previous.cached.is_awaiting())
        .map(|it| &it.state().conversation);
    let likeliest = runs.iter().max_by_key(|run| {
        (
            repeated.contains(&run.reply),
            run.harness == own_harness,
            !run.has_gone_on,
            Some(&run.conversation) == awaiting,
        )
    });
    likeliest.filter(|_| !repeated.is_empty()).map(|run| run.conversation.clone())
}

/// Returns `None` for a run with a session, which is identified by that.
fn opening_key(request: &RequestState, opening: &ConversationState) -> Option<Digest> {
    Some(request.client_scope ^ request.received.chain(opening.items)?).filter(|_| request.context.session.is_none())
}

/// Returns a key that is equal for all requests that must be in the same arm of a split: those of one session and its
/// subagents or, without a session, those that start with the same messages.
pub fn arm_key(context: &Context, request: &Prompt) -> Digest {
    let own = match context.session.as_deref() {
        None => request.chain(opening_items(request)).unwrap_or_default(),
        session => name_digest(session),
    };
    link(digest(blake3::hash(context.client.as_bytes())), own)
}

/// Builds a lookup for the states that the request would follow if it were in this arm. Returns `None` for a run's
/// first request.
pub fn lookup_in_arm(context: &Context, request: &Prompt, arm: &str) -> Option<Lookup> {
    let scope = scope(&context.client, request.api, &[], arm);
    let state_keys = [Vec::new(), request.items().iter().map(|entry| scope ^ entry.chain).collect()];
    has_replies(request).then_some(Lookup { state_keys, ..Lookup::default() })
}
