//! Recognises a history whose start the harness changes on every request, as when it sends only the last twenty steps
//! or puts the time in its first message. Two such requests share no prefix, so they are matched by their latest
//! replies instead.

use pleat_strategies::Role;
use pleat_wire::prompt::{Entry, Prompt};

use crate::RequestState;
use crate::state::ConversationState;

/// The number of consecutive replies that must match.
const MATCHED_REPLIES: usize = 2;
/// Replies with fewer bytes than this, such as "OK", also occur in unrelated conversations.
const MIN_DISTINCTIVE_BYTES: usize = 200;
/// A history that has shrunk below this percentage of its items was compacted by its harness, and starts a new
/// conversation.
const MIN_LENGTH_PERCENT: usize = 75;

/// Up to `MATCHED_REPLIES` consecutive replies near the end of a history.
pub(crate) struct RecentReplies {
    pub hash: u32,
    /// The number of items up to the end of the last of them.
    end: usize,
    is_distinctive: bool,
}

impl RecentReplies {
    /// The prompt's latest replies, by which its next request can find its state.
    pub fn latest(prompt: &Prompt) -> Option<Self> {
        Self::skipping(prompt, 0)
    }

    /// The replies that were the latest in the prompt's previous request.
    pub fn before_last(prompt: &Prompt) -> Option<Self> {
        Self::skipping(prompt, 1)
    }

    fn skipping(prompt: &Prompt, skipped: usize) -> Option<Self> {
        let mut end = prompt.items().len();
        let turns = prompt.items().chunk_by(|a, b| a.role == b.role).rev().map(|turn| {
            end -= turn.len();
            (end + turn.len(), turn)
        });
        let replies = turns.filter(|(_, turn)| turn[0].role == Role::Assistant).skip(skipped).take(MATCHED_REPLIES);
        let replies: Vec<(usize, &[Entry])> = replies.collect();
        let entries = || replies.iter().flat_map(|(_, turn)| *turn);
        let bytes: usize = entries().map(|entry| entry.span().len()).sum();
        Some(Self {
            hash: entries().fold(1, |hash: u32, entry| hash.wrapping_mul(65_599).wrapping_add(entry.meaning.into())),
            end: replies.first()?.0,
            is_distinctive: replies.len() == MATCHED_REPLIES && bytes >= MIN_DISTINCTIVE_BYTES,
        })
    }
}

/// If the request continues the state's history with another start, returns the number of its items up to the end of
/// the state's last reply. `shared` is the number of leading items that the two have in common.
pub(crate) fn end_of_slid_history(request: &RequestState, state: &ConversationState, shared: usize) -> Option<usize> {
    let replies = RecentReplies::before_last(&request.received).filter(|it| Some(it.hash) == state.recent_replies)?;
    let is_same_sender = request.is_from(state) && (request.context.session.is_some() || replies.is_distinctive);
    let is_about_as_long = request.received.items().len() * 100 >= state.items * MIN_LENGTH_PERCENT;
    // Conversations that open with the same examples have the same replies too, but also the same start.
    let has_other_start = shared < replies.end;
    (is_same_sender && is_about_as_long && has_other_start).then_some(replies.end)
}
