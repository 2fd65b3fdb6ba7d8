//! A summary that has been requested. It may be finished after the request that asked for it has ended.

use std::sync::{Arc, OnceLock};

use event_listener::Event;
use pleat_strategies::{Summary, SummaryRequest};
use pleat_wire::prompt::Digest;
use pleat_wire::time::Millis;

use crate::Fallback;

pub struct PendingSummary {
    pub(crate) covers: usize,
    pub(crate) prefix: Digest,
    pub(crate) asked_at: Millis,
    /// The text, or the reason why there is none.
    outcome: OnceLock<Result<String, Fallback>>,
    finishing: Event,
}

pub struct SummaryNeed {
    pub pending: Arc<PendingSummary>,
    /// What to ask a model for, if the summary is not already being written.
    pub request: Option<SummaryRequest>,
    /// The request does not fit without the summary. The caller must wait for it, and finish it as late on a timeout.
    pub must_wait: bool,
}

impl PendingSummary {
    pub(crate) fn new(covers: usize, prefix: Digest, asked_at: Millis) -> Self {
        Self { covers, prefix, asked_at, outcome: OnceLock::new(), finishing: Event::new() }
    }

    /// Sets the outcome. Only the first call has an effect.
    pub fn finish(&self, outcome: Result<String, Fallback>) {
        self.outcome.get_or_init(|| outcome);
        self.finishing.notify(usize::MAX);
    }

    pub async fn finished(&self) {
        let listener = self.finishing.listen();
        if !self.is_finished() {
            listener.await;
        }
    }

    pub(crate) fn outcome(&self) -> (Option<Summary>, Option<Fallback>) {
        match self.outcome.get().cloned() {
            Some(Ok(text)) => (Some(Summary { covers: self.covers, text }), None),
            Some(Err(reason)) => (None, Some(reason)),
            None => (None, None),
        }
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.outcome.get().is_some()
    }
}
