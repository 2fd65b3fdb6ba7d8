//! The single retry after a refusal that pleat does not recognise. The refusal may be the client's own fault, so the
//! change that was tried is kept only if the provider accepts the retry.

use std::sync::Arc;

use pleat_wire::Refusal;

use super::Compaction;
use crate::cut::Cut;
use crate::models::Lesson;
use crate::{CutMade, CutReason, Fallback, OutgoingBody, cutting, refusals};

/// The state to restore if the retry fails.
pub(super) struct RetryCheckpoint {
    cut_before: Option<Arc<Cut>>,
    lessons_before: Vec<Lesson>,
}

impl Compaction {
    /// Prepares the retry by simplifying the cut or, failing that, by removing pleat's own additions. Returns false if
    /// there is nothing to change.
    pub(super) fn begin_blind_retry(&mut self, outgoing: &OutgoingBody) -> bool {
        let request = &self.request;
        self.trial = Some(RetryCheckpoint { cut_before: request.cut.clone(), lessons_before: request.lessons.clone() });
        let is_cut = request.cut.as_ref().is_some_and(|cut| cut.plan.covers() > 0) && request.may_edit();
        let safest_cut = is_cut.then(|| cutting::safest_cut(request, &self.memo)).flatten();
        if let Some((sent, cut)) = safest_cut.and_then(|cut| Some((cutting::under(request, &self.memo, &cut)?, cut))) {
            self.request.sent = sent;
            self.request.cut = Some(Arc::new(cut));
            self.request.calibration.anchor = None;
            return true;
        }
        let lesson = refusals::diagnose(request, Refusal::Unknown, outgoing, false).and_then(|it| it.lesson);
        lesson.map(|lesson| self.learn(lesson)).is_some()
    }

    /// Keeps or undoes the retry's change. A cut that worked is stored by the next request, like a cut that was made
    /// while the store was down.
    pub(super) fn end_blind_retry(&mut self, trial: RetryCheckpoint, has_worked: bool) {
        let is_new = |cut: &Arc<Cut>| trial.cut_before.as_ref().is_none_or(|before| !Arc::ptr_eq(before, cut));
        match self.request.cut.clone().filter(is_new) {
            Some(cut) if has_worked => {
                self.adopt(cut);
                let size = self.request.size();
                self.size_at_discarded_cut = Some(size);
                let before = self.made.map_or(self.request.received_size(), |made| made.before);
                let fallback = Some(Fallback::Refused);
                self.made = Some(CutMade { reason: CutReason::Refusal, before, after: size, fallback });
            }
            _ if has_worked => {}
            _ => {
                self.request.lessons = trial.lessons_before;
                trial.cut_before.into_iter().for_each(|cut| self.adopt(cut));
            }
        }
    }
}
