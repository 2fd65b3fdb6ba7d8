//! What a provider's refusal teaches, about the model and about this request.

use pleat_strategies::{Plan, Tokens};

use super::cut::Cut;
use super::sizing::Anchor;
use super::{Compaction, Outgoing};
use crate::dialect::{Overflow, Refusal};
use crate::models::{Lesson, Source, ratio_of};
use crate::runtime::blocking;

/// A 413 for a smaller body is not about its size.
const SMALLEST_BYTE_LIMIT: u64 = 32 * 1024;

impl Compaction {
    /// Learns from the refusal of `outgoing`. Returns whether deciding again could now give another request.
    pub fn learn(&mut self, refusal: Refusal, outgoing: &Outgoing) -> bool {
        let (model, now) = (self.context.model.clone(), self.context.now);
        let sees_history = !self.received.options.server_holds_history;
        match refusal {
            Refusal::Overflow(overflow) if sees_history => self.learn_window(overflow, outgoing.cap.unwrap_or(0)),
            Refusal::TooManyBytes if outgoing.len() as u64 >= SMALLEST_BYTE_LIMIT => {
                let value = outgoing.len() as u64 / 10 * 9;
                model.learn(|learned| learned.most_bytes = Some(Lesson { value, at: now }), now);
            }
            Refusal::TooManyImages(limit) => {
                let sent = self.sent.load().attachments.count;
                let value = limit.filter(|&limit| limit < sent).unwrap_or(sent / 2).max(1);
                model.learn(|learned| learned.most_images = Some(Lesson { value, at: now }), now);
            }
            Refusal::StaleReasoning => model.learn(|learned| learned.reasoning_is_bound = true, now),
            Refusal::UsageOption if outgoing.hides_usage => {
                model.learn(|learned| learned.refuses_usage_option = Some(Lesson { value: (), at: now }), now);
            }
            Refusal::CacheMarks if self.added_marks => {
                model.learn(|learned| learned.refuses_cache_marks = Some(Lesson { value: (), at: now }), now);
            }
            _ => return false,
        }
        let counter = self.facts.counter.clone();
        self.facts = crate::models::Facts { counter, ..model.facts(self.received.api, &self.context.betas, now) };
        (self.refusals, self.futile_at) = (self.refusals + 1, None);
        true
    }

    fn learn_window(&mut self, overflow: Overflow, cap: Tokens) {
        let (counted, guessed, now) = (self.sent.tokens(), self.size(), self.context.now);
        let reported = overflow.prompt.or(overflow.total.map(|total| total.saturating_sub(cap)));
        let stated = self.facts.window.filter(|(_, source)| *source != Source::Refusal).map(|(window, _)| window);
        // Close to a stated window, the first refusal more likely shows a low count than a wrong window.
        let is_miscount = |&window: &Tokens| self.refusals == 0 && (guessed + cap) * 4 >= window * 3;
        let limit = overflow.limit.or(stated.filter(is_miscount));
        let at_least = limit.map_or(0, |limit| (limit + 1).saturating_sub(cap));
        // Without a figure, a refusal that the estimate does not explain shows that the estimate is low.
        let billed = reported.unwrap_or(if guessed >= at_least { guessed } else { at_least + at_least / 20 });
        let (betas, counter) = (&self.context.betas, self.facts.counter.id());
        let learn = |learned: &mut crate::models::Learned| {
            match (overflow.limit, limit) {
                (Some(window), _) if Some(window) != stated => learned.told_window(betas, window, now),
                (None, None) => learned.refused(betas, if cap > billed { billed + cap } else { billed }, now),
                _ => {}
            }
            if let Some(ratio) = ratio_of(billed, counted).filter(|_| billed != guessed || reported.is_some()) {
                learned.ratio = Some((ratio, counter));
            }
        };
        self.context.model.learn(learn, now);
        self.sizing.anchor = Some(Anchor { billed, counted });
        // This request goes by the ratio unclamped, or each retry would repeat the mistake.
        self.sizing.ratio = (billed as f64 / counted.max(1) as f64).clamp(self.sizing.ratio.min(1.0), 10.0);
    }

    /// Removes the reasoning that follows pleat's first edit. If there is none, something else voided it, so all goes.
    pub fn remove_stale_reasoning(&mut self) {
        let mut content = self.content();
        let first_edit = content.plan.first_difference(&Plan::default());
        if self.may_edit()
            && first_edit.into_iter().chain([0]).any(|first| content.void_reasoning(&self.received, first))
        {
            blocking(|| self.commit(Cut::new(content, &self.place()), "reasoning", None));
        }
    }
}
