//! Decides when to ask for a summary, and whether an earlier one can still be used. The caller writes the summaries.

use std::sync::Arc;

use pleat_strategies::{Budget, Summary};

use crate::cutting::PlanJob;
use crate::memory::{Memory, Predecessor};
use crate::{PendingSummary, RequestState, SummaryNeed};
use pleat_wire::time::{MINUTE, Millis};

/// After this many consecutive requests that each followed the previous one, the harness is assumed not to rewrite its
/// history.
const APPENDING_STREAK: u32 = 3;
/// For this long, a summary that was never used prevents another from being requested.
const UNUSED_LIFETIME: Millis = 30 * MINUTE;

/// Records that a later request has used the summary of the cut in force.
pub(crate) fn note_use(request: &RequestState, memory: &Memory) {
    let Some(summary) = summary_in_force(request) else { return };
    if memory.unused_summaries.get(&request.root()).is_some_and(|unused| unused.covers <= summary.covers) {
        memory.unused_summaries.remove(&request.root());
    }
}

/// Asks for a summary if the strategy wants one, and keeps it in `own`. While it is being written, a cut that is `due`
/// is postponed, and only a request that would not fit waits for it.
pub(crate) fn need(
    request: &RequestState,
    memory: &Memory,
    own: &mut Option<Arc<PendingSummary>>,
    due: Option<Budget>,
) -> Option<SummaryNeed> {
    let context = &request.context;
    let must_wait = due.is_some_and(|budget| context.must_wait_for_summary || !request.fits(request.size(), budget));
    if !context.strategy.may_summarize || context.is_preview || (context.must_wait_for_summary && !must_wait) {
        return None;
    }
    let previous = summary_in_force(request);
    let prefix_of = |covers: usize| Some(request.scope ^ request.received.chain(covers)?);
    let unused = memory.unused_summaries.get(&request.root()).filter(|it| context.now - it.asked_at < UNUSED_LIFETIME);
    let is_of_use = |pending: &Arc<PendingSummary>| {
        previous.is_none_or(|summary| pending.covers > summary.covers)
            && prefix_of(pending.covers) == Some(pending.prefix)
    };
    let has_not_failed = |pending: &Arc<PendingSummary>| pending.outcome().1.is_none();
    *own = own.take().filter(is_of_use).or(unused.clone().filter(is_of_use).filter(has_not_failed));
    if let Some(pending) = own {
        return (!pending.is_finished()).then(|| SummaryNeed { pending: pending.clone(), request: None, must_wait });
    }
    // Without this check, a harness that rewrites its history would make pleat pay for a new summary on every request.
    let is_rewritten = request.predecessor.as_ref().is_some_and(Predecessor::is_mostly_rewritten);
    let may_not_append =
        is_rewritten || request.previous_at_same_model().is_none_or(|last| last.streak < APPENDING_STREAK);
    if (unused.is_some() && may_not_append) || (is_rewritten && request.rewrites.are_frequent()) {
        return None;
    }
    let ahead_of_need = || request.with_limit(context.trigger.budget(&request.pressure(request.size())));
    let job = PlanJob::new(request, previous.cloned(), due.unwrap_or_else(ahead_of_need));
    let wanted = job.wanted_summary()?;
    let pending = Arc::new(PendingSummary::new(wanted.covers, prefix_of(wanted.covers)?, context.now));
    memory.unused_summaries.insert(request.root(), pending.clone());
    *own = Some(pending.clone());
    Some(SummaryNeed { pending, request: Some(wanted), must_wait })
}

fn summary_in_force(request: &RequestState) -> Option<&Summary> {
    request.cut.as_ref()?.summary.as_ref()
}
