//! Keeps track of the summaries that have been ordered. Writing them is the caller's job.

use std::sync::Arc;
use std::time::Duration;

use moka::sync::Cache;
use pleat_strategies::{Budget, Summary};
use tokio::sync::watch;

use super::{Compaction, SummaryNeed};
use crate::prompt::Digest;

/// After this many requests that each extended the last, the harness is taken to only append.
const APPENDING_STREAK: u32 = 3;

pub struct PendingSummary {
    covers: usize,
    prefix: Digest,
    /// The text, or the reason why there is none.
    outcome: watch::Sender<Option<Result<String, &'static str>>>,
}

/// By conversation root: the last order, until a later request has used its summary.
pub(super) struct Unreused(Cache<Digest, Arc<PendingSummary>>);

impl PendingSummary {
    /// The first outcome stands.
    pub fn finish(&self, outcome: Result<String, &'static str>) {
        self.outcome.send_if_modified(|slot| slot.is_none() && slot.replace(outcome).is_none());
    }

    pub async fn finished(&self) {
        let _ = self.outcome.subscribe().wait_for(Option::is_some).await;
    }

    pub(super) fn outcome(&self) -> (Option<Summary>, Option<&'static str>) {
        match self.outcome.borrow().clone() {
            Some(Ok(text)) => (Some(Summary { covers: self.covers, text }), None),
            Some(Err(reason)) => (None, Some(reason)),
            None => (None, None),
        }
    }

    fn is_pending(&self) -> bool {
        self.outcome.borrow().is_none()
    }
}

impl Default for Unreused {
    fn default() -> Self {
        Self(Cache::builder().max_capacity(1024).time_to_idle(Duration::from_mins(30)).build())
    }
}

impl Unreused {
    pub fn mark_reused(&self, root: Digest, summary: &Summary) {
        if self.0.get(&root).is_some_and(|order| order.covers <= summary.covers) {
            self.0.invalidate(&root);
        }
    }
}

impl Compaction {
    /// Orders a summary if the strategy wants one. While it is being written, a cut that is `due` is put off, and
    /// only a request that would not fit waits.
    pub(super) fn summary_need(&mut self, due: Option<Budget>) -> Option<SummaryNeed> {
        let is_urgent = due.is_some_and(|budget| !self.fits(self.size(), budget));
        let must_wait = is_urgent || (due.is_some() && self.context.summarizes_in_turn);
        if !self.context.strategy.may_summarize
            || self.context.is_preview
            || (self.context.summarizes_in_turn && !must_wait)
        {
            return None;
        }
        let (last, previous) =
            (self.engine.orders.0.get(&self.root()), self.cut.as_ref().and_then(|cut| cut.summary.as_ref()));
        let is_of_use = |order: &Arc<PendingSummary>| {
            let is_newer = previous.is_none_or(|summary| order.covers > summary.covers);
            is_newer && self.received.chain(order.covers).is_some_and(|chain| self.scope ^ chain == order.prefix)
        };
        let has_not_failed = |order: &Arc<PendingSummary>| order.outcome().1.is_none();
        self.order = self.order.take().filter(is_of_use).or(last.clone().filter(is_of_use).filter(has_not_failed));
        if let Some(order) = &self.order {
            return order.is_pending().then(|| SummaryNeed { order: order.clone(), request: None, must_wait });
        }
        // A harness that rewrites its history would have pleat pay for a summary on every request.
        if last.is_some() && self.tip().is_none_or(|tip| tip.streak < APPENDING_STREAK) {
            return None;
        }
        let budget = due.unwrap_or_else(|| self.with_limit(self.context.trigger.budget(&self.pressure(self.size()))));
        let request = self
            .context
            .strategy
            .strategy
            .wants_summary(&self.conversation_with(previous), self.in_own_count(budget))?;
        let prefix = self.scope ^ self.received.chain(request.covers)?;
        let order = Arc::new(PendingSummary { covers: request.covers, prefix, outcome: watch::Sender::new(None) });
        self.engine.orders.0.insert(self.root(), order.clone());
        self.order = Some(order.clone());
        Some(SummaryNeed { order, request: Some(request), must_wait })
    }
}
