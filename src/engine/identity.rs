//! Which conversation a request belongs to. Histories alone cannot tell, since two runs of one task open alike.

use std::sync::Arc;

use pleat_strategies::{Kind, Role};

use super::Situation;
use super::memory::{Memory, Remembered};
use super::state::ConversationState;
use crate::prompt::{Digest, link};
use crate::wire::{Block, Reply};

/// How many runs that opened alike are told apart.
const MOST_OPENINGS: usize = 16;

/// The first round-trip of a run without a session.
pub(super) struct Opening {
    conversation: String,
    /// The hashes of the tools and of the system prompt.
    harness: [u64; 2],
    /// The run's next request repeats one of these.
    call_id: String,
    text: blake3::Hash,
    has_gone_on: bool,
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
            by_opening(situation, memory, before).or_else(|| by_state(situation, before))
        }
        Some(before) => by_state(situation, before),
        None if has_session => by_session(situation),
        None => situation.cut.as_ref().filter(|_| situation.continues).map(|cut| cut.conversation.clone()),
    }
}

/// Runs that open alike share one state, which names only the latest of them, so this process keeps a list. It takes
/// in each request that the provider has taken.
pub(super) fn note_run(situation: &Situation, memory: &Memory, state: &ConversationState, reply: &Reply) {
    let before = situation.before.as_ref().map(|before| &before.state);
    let Some(opening) = [Some(state), before].into_iter().flatten().find(|it| it.is_opening) else { return };
    let Some(key) = opening_key(situation, opening).filter(|_| situation.context.session.is_none()) else { return };
    let runs = memory.openings.get_with(key, Arc::default);
    let mut runs = runs.lock();
    if state.is_opening {
        runs.push(Opening {
            conversation: state.conversation.clone(),
            harness: harness(situation),
            call_id: reply.first_call_id.clone(),
            text: blake3::hash(reply.text.trim().as_bytes()),
            has_gone_on: false,
        });
        let excess = runs.len().saturating_sub(MOST_OPENINGS);
        runs.drain(..excess);
    }
    runs.iter_mut()
        .filter(|run| run.conversation == state.conversation)
        .for_each(|run| run.has_gone_on = !state.is_opening);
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

/// The latest run whose first reply the request repeats, or else of the same harness. Of several, one that has not
/// gone on yet.
fn by_opening(situation: &Situation, memory: &Memory, opening: &ConversationState) -> Option<String> {
    let runs = memory.openings.get(&opening_key(situation, opening)?)?;
    let runs = runs.lock();
    let after_opening = situation.received.items().get(opening.items..)?.iter().map(|entry| &entry.decoded.message);
    let replies = after_opening.take_while(|message| message.role == Role::Assistant);
    let blocks: Vec<&Block> = replies.flat_map(|message| &message.blocks).collect();
    let text: String = blocks.iter().filter(|block| block.kind == Kind::Text).map(|block| &*block.text).collect();
    let text = Some(text.trim()).filter(|text| !text.is_empty()).map(|text| blake3::hash(text.as_bytes()));
    let is_repeated = |run: &Opening| match run.call_id.as_str() {
        "" => Some(run.text) == text,
        id => blocks.iter().any(|block| block.call.as_deref() == Some(id)),
    };
    let own_harness = harness(situation);
    let likeliest = runs.iter().max_by_key(|run| (is_repeated(run), run.harness == own_harness, !run.has_gone_on));
    likeliest.filter(|_| !blocks.is_empty()).map(|run| run.conversation.clone())
}

fn opening_key(situation: &Situation, opening: &ConversationState) -> Option<Digest> {
    Some(situation.client_scope ^ situation.received.chain(opening.items)?)
}

fn harness(situation: &Situation) -> [u64; 2] {
    [true, false].map(|of_tools| situation.received.fixed_digest(of_tools))
}

fn is_same_session(situation: &Situation, before: &ConversationState) -> bool {
    before.session.is_none_or(|session| session == situation.session_digest() as u64)
}

/// How many items stand before the model's first reply.
fn opening_items(situation: &Situation) -> usize {
    situation.received.items().iter().take_while(|entry| entry.decoded.message.role != Role::Assistant).count()
}
