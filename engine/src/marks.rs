//! Adds cache marks for a harness that sets none. A cache write costs more than plain input, so pleat marks only the
//! parts that have stayed the same between requests and are likely to be read again.

use std::sync::Arc;

use pleat_strategies::Trigger;
use pleat_wire::prompt::{Digest, link};
use pleat_wire::{CACHE_MARK, LOOK_BACK_BLOCKS, Splice, Usage};

use crate::RequestState;
use crate::cache_use::{MarkHistory, MarkPlan, MarkedPart, PreambleUse};
use crate::memory::Memory;

/// Decides what to mark, and records that the request's tools and system prompt have been seen.
pub(crate) fn plan(request: &RequestState, memory: &Memory) -> MarkPlan {
    if !may_mark(request) {
        return MarkPlan::default();
    }
    let now = request.context.now;
    let [tools, preamble] = preamble_keys(request).map(|key| {
        let record = memory.preambles.get_with(key, Arc::default);
        let mut record = record.lock();
        let found = *record;
        record.seen_at = if request.context.is_preview { found.seen_at } else { Some(now) };
        found.seen_at.filter(|&at| now - at <= request.cache_lifetime()).map(|_| (key, found))
    });
    let is_reusable =
        !request.is_cache_cold() && request.predecessor.as_ref().is_none_or(|predecessor| predecessor.shared > 0);
    let history = request.previous_state().map(|last| last.marks).unwrap_or_default();
    let history = history.with_request(request.continues && is_reusable);
    let is_one_off = request.previous_state().is_some_and(|last| last.setups.is_likely_one_off(request.setup()))
        || (request.is_side_job() && !is_reusable);
    let pays =
        |record: Option<(Digest, PreambleUse)>| record.is_some_and(|(_, record)| record.writes.are_worth_trying());
    let part = match preamble {
        _ if history.is_worth_marking() && !is_one_off => MarkedPart::History,
        Some(_) if pays(preamble) => MarkedPart::Preamble,
        None if pays(tools) => MarkedPart::Tools,
        _ => MarkedPart::Nothing,
    };
    MarkPlan { part, history, preamble: preamble.or(tools) }
}

pub(crate) fn splices(request: &RequestState) -> Vec<Splice> {
    let sent = &request.sent;
    let dialect = sent.api.dialect();
    let ends = match request.marks.part {
        _ if !may_mark(request) => return Vec::new(),
        MarkedPart::Nothing => return Vec::new(),
        MarkedPart::Tools => return Vec::from_iter(dialect.mark_tools(&sent.object(), CACHE_MARK)),
        // Unrelated requests may still share their first items, such as few-shot examples.
        MarkedPart::Preamble if !request.continues && request.cut.is_none() => vec![sent.repeated.max(sent.lead)],
        MarkedPart::Preamble => Vec::new(),
        MarkedPart::History => ends_in_history(request),
    };
    // If the last of these entries cannot carry a mark, the one before it is marked.
    let mark = |entries: usize| {
        let mut last_two = sent.entries().get(..entries)?.iter().rev().take(2);
        last_two.find_map(|entry| dialect.mark_item(sent.json(entry), CACHE_MARK))
    };
    let in_history = [sent.lead].into_iter().chain(ends).filter_map(mark);
    let mut marks: Vec<Splice> =
        dialect.mark_preamble(&sent.object(), CACHE_MARK).into_iter().chain(in_history).collect();
    marks.sort_by_key(|mark| mark.span.start);
    marks.dedup_by(|later, earlier| later.span == earlier.span);
    marks
}

/// Learns from a request's usage whether marks are paying off. Returns the conversation's updated [`MarkHistory`].
pub(crate) fn observe(request: &RequestState, memory: &Memory, has_marks: bool, usage: Usage) -> MarkHistory {
    let MarkPlan { part, mut history, preamble } = request.marks;
    let has_marked_history = has_marks && part == MarkedPart::History;
    history.writes = match has_marked_history {
        true => {
            history.writes.after_marked(usage, history.was_last_reusable() && request.previous_if_same_cut().is_some())
        }
        false => history.writes.after_unmarked(),
    };
    if let Some((key, found)) = preamble.filter(|_| !has_marked_history)
        && let Some(record) = memory.preambles.get(&key)
        && let mut record = record.lock()
        && record.replies == found.replies
    {
        record.replies += 1;
        record.writes =
            if has_marks { record.writes.after_marked(usage, true) } else { record.writes.after_unmarked() };
    }
    history
}

fn may_mark(request: &RequestState) -> bool {
    let RequestState { context, facts, received, .. } = request;
    let is_wanted = context.needs_cache_marks && facts.accepts_cache_marks && context.trigger != Trigger::Off;
    is_wanted && !received.options.has_cache_mark && received.load().marks == 0
}

/// Returns two keys: one for the tools, and one for the tools together with the system prompt.
fn preamble_keys(request: &RequestState) -> [Digest; 2] {
    let [tools, system] = request.harness().map(Digest::from);
    [tools, link(tools, system)].map(|hash| request.scope ^ hash)
}

/// Returns the positions at which the history is marked, as numbers of entries: before the items that the harness
/// rewrites, and at the end.
fn ends_in_history(request: &RequestState) -> Vec<usize> {
    let sent = &request.sent;
    let end = sent.entries().len();
    let blocks_since =
        |entries: usize| sent.entries().iter().skip(entries).map(|it| sent.message(it).wire_blocks()).sum::<usize>();
    // The provider searches only `LOOK_BACK_BLOCKS` blocks before a mark for a cached prefix.
    let last_end = || {
        request
            .previous_if_extended()
            .map(|last| sent.lead + last.sent.0)
            .filter(|&it| blocks_since(it) > LOOK_BACK_BLOCKS)
    };
    // No later request reads what a side job adds, so only the prefix that it shares with the conversation is marked.
    if let Some(predecessor) = request.predecessor.as_ref().filter(|_| request.is_side_job()) {
        return Vec::from_iter(end.checked_sub(request.received.items().len() - predecessor.shared));
    }
    let earlier = match request.rewrites.depth() {
        0 => last_end(),
        depth => end.checked_sub(depth),
    };
    earlier.into_iter().chain((!request.rewrites.are_frequent()).then_some(end)).collect()
}
