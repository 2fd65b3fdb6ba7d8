//! The one try that follows a refusal which pleat does not understand. That may be the client's own fault, so what was
//! tried is kept only if the provider takes it.

use std::sync::Arc;

use pleat_wire::Refusal;

use super::Compaction;
use crate::cut::Cut;
use crate::models::Lesson;
use crate::{CutMade, CutReason, Fallback, OutgoingBody, cutting, refusals};

/// What to go back to if the try fails.
pub(super) struct RetryCheckpoint {
    cut_before: Option<Arc<Cut>>,
    lessons_before: Vec<Lesson>,
}

impl Compaction {
    /// Takes back the cut, or else pleat's own additions. Returns whether there is anything to take back.
    pub(super) fn begin_trial(&mut self, outgoing: &OutgoingBody) -> bool {
        let request = &self.request;
        self.trial = Some(RetryCheckpoint { cut_before: request.cut.clone(), lessons_before: request.lessons.clone() });
        let is_cut = request.cut.as_ref().is_some_and(|cut| cut.plan.covers() > 0) && request.may_edit();
        let plainest = is_cut.then(|| cutting::plainest(request, &self.memo)).flatten();
        if let Some((sent, cut)) = plainest.and_then(|cut| Some((cutting::under(request, &self.memo, &cut)?, cut))) {
            self.request.sent = sent;
            self.request.cut = Some(Arc::new(cut));
            self.request.calibration.anchor = None;
            return true;
        }
        let lesson = refusals::diagnose(request, Refusal::Unknown, outgoing, false).and_then(|it| it.lesson);
        lesson.map(|lesson| self.learn(lesson)).is_some()
    }

    /// A cut that has worked is stored by the next request, as one is that was made while the store was down.
    pub(super) fn end_trial(&mut self, trial: RetryCheckpoint, has_worked: bool) {
        let is_new = |cut: &Arc<Cut>| trial.cut_before.as_ref().is_none_or(|before| !Arc::ptr_eq(before, cut));
        match self.request.cut.clone().filter(is_new) {
            Some(cut) if has_worked => {
                self.adopt(cut);
                let size = self.request.size();
                self.futile_at = Some(size);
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
