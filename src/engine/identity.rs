//! Which conversation a request belongs to. Histories alone cannot tell, since two runs of one task open alike.

use std::sync::Arc;

use pleat_strategies::Role;

use super::Situation;
use super::memory::{Memory, Remembered};
use super::state::ConversationState;
use crate::prompt::{Digest, link};

/// How many runs that opened alike can wait for their second request.
const MOST_WAITING_RUNS: usize = 16;

/// A run without a session that has had its first reply.
#[derive(Clone)]
pub(super) struct WaitingRun {
    conversation: String,
    tools: u64,
}

/// Of the states that a request of so many `items` begins with, the one that it follows.
///
/// That is the longest, unless it is of this very request and older than the one before it. Then an earlier run took
/// the same step, and this is no retry.
pub(super) fn predecessor(items: usize, mut states: Vec<Arc<Remembered>>) -> Option<Arc<Remembered>> {
    states.sort_by_key(|it| std::cmp::Reverse((it.state.items, it.state.at)));
    states.dedup_by_key(|it| it.state.items);
    let is_passed_over =
        matches!(&states[..], [same, shorter, ..] if same.state.items == items && same.state.at < shorter.state.at);
    states.into_iter().nth(is_passed_over.into())
}

/// Whether the request begins a run, although `before` matches it. One that the provider did not take is only retried.
pub(super) fn begins_run(situation: &Situation, before: &ConversationState) -> bool {
    let is_repeated_opening = before.is_opening && before.items == situation.received.items().len();
    let is_retry = before.was_not_taken && is_same_session(situation, before);
    (is_repeated_opening || opening_items(situation) == situation.received.items().len()) && !is_retry
}

/// `None` for a new conversation that needs a fresh id.
pub(super) fn conversation(situation: &Situation, memory: &Memory) -> Option<String> {
    let has_session = situation.context.session.is_some();
    match situation.before.as_ref().map(|before| &before.state) {
        Some(before) if before.is_opening && !has_session => {
            take_waiting_run(situation, memory, before).or_else(|| by_state(situation, before))
        }
        Some(before) => by_state(situation, before),
        None if has_session => by_session(situation),
        None => situation.cut.as_ref().filter(|_| situation.continues).map(|cut| cut.conversation.clone()),
    }
}

/// Runs that open alike share one state, which names only the latest of them. A replica cannot see which of the others
/// have gone on, so only a proxy without peers keeps them.
pub(super) fn note_opening(situation: &Situation, memory: &Memory, key: Digest) {
    if situation.context.session.is_none() {
        let runs = memory.waiting_runs.get_with(key, Arc::default);
        let mut runs = runs.lock();
        runs.push(WaitingRun {
            conversation: situation.conversation.clone(),
            tools: situation.received.fixed_digest(true),
        });
        let excess = runs.len().saturating_sub(MOST_WAITING_RUNS);
        runs.drain(..excess);
    }
}

fn by_state(situation: &Situation, before: &ConversationState) -> Option<String> {
    if is_same_session(situation, before) { Some(before.conversation.clone()) } else { by_session(situation) }
}

/// Every replica comes to the same id, whichever run wrote the state last.
fn by_session(situation: &Situation) -> Option<String> {
    situation.context.session.as_ref()?;
    let opening = situation.received.chain(opening_items(situation).max(1))?;
    Some(format!("{:012x}", link(situation.root(), opening) as u64 >> 16))
}

/// The latest with the same tools, if there is one.
fn take_waiting_run(situation: &Situation, memory: &Memory, opening: &ConversationState) -> Option<String> {
    let goes_on = opening.items < situation.received.items().len() && !situation.context.is_preview;
    let runs = memory
        .waiting_runs
        .get(&(situation.client_scope ^ situation.received.chain(opening.items)?))
        .filter(|_| goes_on)?;
    let mut runs = runs.lock();
    let tools = situation.received.fixed_digest(true);
    let place = runs.iter().rposition(|run| run.tools == tools).or(runs.len().checked_sub(1))?;
    Some(runs.remove(place).conversation)
}

fn is_same_session(situation: &Situation, before: &ConversationState) -> bool {
    before.session.is_none_or(|session| session == situation.session_digest() as u64)
}

/// How many items stand before the model's first reply.
fn opening_items(situation: &Situation) -> usize {
    situation.received.items().iter().take_while(|entry| entry.decoded.message.role != Role::Assistant).count()
}
