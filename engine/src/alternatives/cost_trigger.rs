//! Simulates how a conversation would have gone under `--trigger cost`, to estimate what that trigger would save.

use pleat_strategies::{Budget, Item, Pressure, Tokens, Trigger, has_output_in_user_turns};
use pleat_wire::prompt::Digest;
use pleat_wire::tokens::Section;
use pleat_wire::{Reply, Usage};

use super::resizing::{opening_tokens, resized, would_hit};
use crate::RequestState;
use crate::cutting::worthwhile_saving;
use crate::memory::Memory;
use crate::state::{CostSimulation, PossibleSummary};

/// A starved step is one that needs text which a cut removed. The more the model writes in a step, the likelier that
/// is. On public sessions the lab finds about one starved step per 2,500 output tokens under a cut, and the chance
/// levels off at 40% for the longest steps.
const OUTPUT_PER_STARVED_STEP: Tokens = 2500;
const MAX_STARVED_PERCENT: Tokens = 40;
/// The simulation charges each starved step one extra tool call and its result, of these sizes.
const CALL_TOKENS: Tokens = 100;
const REREAD_TOKENS: Tokens = 1500;
/// The number of recent items that are sampled to tell whether a chat's user turns hold command output.
const SAMPLED_ITEMS: usize = 12;
/// A harness that compacts at or above this percentage of its own limit is assumed to have done so automatically.
const NEAR_LIMIT_PERCENT: Tokens = 75;

pub(super) struct UnderCostTrigger {
    pub next: CostSimulation,
    pub needless_summary: Option<Usage>,
    size: Tokens,
    /// The number of tokens at the start of the prompt that the previous request also had.
    repeated: Tokens,
}

impl UnderCostTrigger {
    /// Simulates the request. Returns `None` if the cost trigger is already in force, could not cut, or would make the
    /// same cuts as the window trigger.
    pub fn of(request: &RequestState, memory: &Memory) -> Option<Self> {
        let cannot_cut = request.received.options.server_holds_history() || request.no_cut_can_fit();
        if request.context.trigger == Trigger::Cost || cannot_cut {
            return None;
        }
        let uncut = match PossibleSummary::before(request, memory) {
            Some(summary) => summary.without_compaction(request),
            None => Self::continuing(request),
        };
        let mut pressure = request.pressure(uncut.size);
        (pressure.carried, pressure.stays) = (uncut.next.carried, uncut.next.stays);
        if request.context.trigger == Trigger::Window && cuts_alike(pressure) {
            return None;
        }
        Some(if request.is_side_job() { uncut } else { uncut.with_due_cut(request, pressure) })
    }

    fn continuing(request: &RequestState) -> Self {
        let next = request.previous_state().map(|last| last.simulation).unwrap_or_default();
        let [size, repeated] =
            [request.received_size(), request.repeated_size()].map(|size| size.saturating_add_signed(-next.removed));
        Self { next, needless_summary: None, size, repeated }
    }

    /// Simulates the cut that is due, if it would be worth making.
    fn with_due_cut(self, request: &RequestState, mut pressure: Pressure) -> Self {
        if let Some(budget) = Trigger::Cost.due(&pressure) {
            let history = history_under_cut(request, budget);
            let stays = history.saturating_sub(request.newest_step_size());
            pressure = pressure.knowing_what_stays(stays);
            let size = request.fixed_size() + history;
            if Trigger::Cost.due(&pressure).is_some() && size + worthwhile_saving(request, budget) <= self.size {
                pressure.history = history;
                let removed = request.received_size() as i64 - size as i64;
                let next = CostSimulation { removed, carried: pressure.excess(), stays };
                return Self { next, size, repeated: request.fixed_size(), ..self };
            }
        }
        let (carried, stays) = (pressure.carried + pressure.excess(), pressure.stays);
        Self { next: CostSimulation { carried, stays, ..self.next }, ..self }
    }

    /// Returns the usage that the request would have had, including the expected cost of re-reading text that was cut.
    /// Returns `None` if that equals the real `usage`.
    pub fn usage(&self, request: &RequestState, usage: Usage) -> Option<Usage> {
        let hits = would_hit(request, usage) || self.needless_summary.is_some_and(|summary| summary.touches_cache());
        let is_different = self.next.removed != 0 || self.size != request.size();
        let own = is_different.then(|| resized(request, usage, self.size, hits.then_some(self.repeated)))?;
        if self.size >= request.size() || request.is_side_job() {
            return Some(own);
        }
        let output = usage.output.min(OUTPUT_PER_STARVED_STEP * MAX_STARVED_PERCENT / 100);
        let (more, share) = (rereading(own), |tokens: Tokens| tokens * output / OUTPUT_PER_STARVED_STEP);
        Some(Usage {
            input: own.input + share(more.input),
            cache_read: own.cache_read + share(more.cache_read),
            cache_write: own.cache_write + share(more.cache_write),
            output: own.output + share(more.output),
            ..own
        })
    }

    pub fn watch_for_compaction(&self, request: &RequestState, memory: &Memory, reply: &Reply) {
        let Some((key, usage)) = PossibleSummary::key(request).zip(reply.usage) else { return };
        let received = request.received_size();
        let is_near = request.harness_compacts_at().is_some_and(|at| received * 100 >= at * NEAR_LIMIT_PERCENT);
        // If a cut is in force and the harness compacts anyway, no trigger would have prevented that compaction.
        if is_near && reply.calls.is_empty() && received == request.size() {
            let Self { size, repeated, next: simulation, .. } = *self;
            let usage = self.usage(request, usage).unwrap_or(usage);
            memory.possible_summaries.insert(key, PossibleSummary { received, size, repeated, usage, simulation });
        } else if is_near || self.needless_summary.is_some() {
            memory.possible_summaries.invalidate(&key);
        }
    }
}

impl PossibleSummary {
    fn key(request: &RequestState) -> Option<Digest> {
        request.context.session.as_ref().and(request.context.harness_compaction)?;
        Some(request.scope ^ request.sender())
    }

    /// Returns the harness's own summary, if this request continues from one.
    fn before(request: &RequestState, memory: &Memory) -> Option<Self> {
        let summary = memory.possible_summaries.get(&Self::key(request)?)?;
        let is_agent = request.received.fixed_digest(true) != 0 && !request.is_said_to_be_side_job();
        let history = |size: Tokens| size.saturating_sub(request.fixed_size());
        (is_agent && history(request.received_size()) * 2 < history(summary.received)).then_some(summary)
    }

    /// Simulates the single request that would have replaced both the request for the summary and this one.
    fn without_compaction(self, request: &RequestState) -> UnderCostTrigger {
        let own = request.context.harness_compaction.unwrap_or_default();
        let newest = if own.keeps_newest_step { request.newest_step_size() } else { 0 };
        let size = self.size.saturating_sub(own.instructions) + newest;
        let next = CostSimulation { removed: request.received_size() as i64 - size as i64, ..self.simulation };
        UnderCostTrigger { next, needless_summary: Some(self.usage), size, repeated: self.repeated }
    }
}

/// Returns the usage of an extra round-trip in which the agent re-reads text that was cut. `usage` belongs to the
/// round-trip before it.
pub fn rereading(usage: Usage) -> Usage {
    let cache_read = if usage.touches_cache() { usage.prompt() } else { 0 };
    let cache_write = if usage.cache_write > 0 { REREAD_TOKENS } else { 0 };
    let input = usage.prompt() + REREAD_TOKENS - cache_read - cache_write;
    Usage { input, cache_read, cache_write, cache_write_long: 0, output: CALL_TOKENS }
}

/// Whether both triggers make the same cuts. That happens when the room is small: the window trigger then fires before
/// the cost trigger would, and cuts as deep.
fn cuts_alike(pressure: Pressure) -> bool {
    let Some(room) = pressure.room else { return false };
    let mut fullest = pressure;
    fullest.history = room * fullest.thresholds.cut_at / 100;
    fullest.cache_expired = true;
    Trigger::Cost.due(&fullest).is_none() && Trigger::Cost.budget(&fullest) == Trigger::Window.budget(&fullest)
}

/// Estimates the size of the history after a cut. The newest step and most of the user's words stay whole, and the rest
/// shrinks to about half of the cut's target.
fn history_under_cut(request: &RequestState, budget: Budget) -> Tokens {
    let (newest, words) = (request.newest_step_size(), user_words(request));
    let kept_whole = newest + words.min(2 * budget.target);
    let history = match kept_whole <= budget.limit {
        true => budget.target.max(kept_whole + budget.target / 2).min(budget.limit),
        // If these do not fit, they are shortened far enough to leave room for the next steps.
        false => budget.target.midpoint(budget.limit),
    };
    // A cut for cost shortens neither the task nor the request that the user has just made.
    history.max(words.min(request.calibration.scaled(opening_tokens(&request.received)) + newest))
}

/// Returns the tokens that the user wrote, which a cut keeps. A harness without tool calls may send command output in
/// user turns. That output can be cut, so it does not count.
fn user_words(request: &RequestState) -> Tokens {
    let prompt = &request.received;
    let sections = prompt.sections();
    let sample = &prompt.items()[prompt.items().len().saturating_sub(SAMPLED_ITEMS)..];
    let are_output = sections[Section::ToolCalls] == 0 && !prompt.is_slow_to_decode(sample) && {
        let items: Vec<&Item> = sample.iter().map(|entry| &prompt.counted(entry).item).collect();
        has_output_in_user_turns(&items)
    };
    // If the model has made no tool call, the newest item is the user's text and not a tool result.
    let newest = if sections[Section::ToolCalls] == 0 { sections[Section::Newest] } else { 0 };
    if are_output { 0 } else { request.calibration.scaled(sections[Section::User] + newest) }
}
