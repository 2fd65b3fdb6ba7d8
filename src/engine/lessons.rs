//! What a provider's refusal teaches, about the model and about this request.

use pleat_strategies::{Plan, Tokens};

use super::cut::Cut;
use super::sizing::Anchor;
use super::{Compaction, Outgoing};
use crate::models::{Facts, Lesson, Sign, Subject};
use crate::runtime::blocking;
use crate::wire::{Overflow, Refusal};

/// A 413 for a smaller body is not about its size.
const SMALLEST_BYTE_LIMIT: u64 = 32 * 1024;
const SMALLEST_GUESS: Tokens = 1024;

impl Compaction {
    /// Learns from the refusal of `outgoing`. Returns whether deciding again could now give another request.
    pub fn learn(&mut self, refusal: Refusal, outgoing: &Outgoing) -> bool {
        let sees_history = !self.received.options.server_holds_history;
        let bytes = outgoing.len() as u64;
        match refusal {
            Refusal::Overflow(overflow) if sees_history => self.learn_window(overflow, outgoing.cap.unwrap_or(0)),
            Refusal::TooManyBytes if bytes >= SMALLEST_BYTE_LIMIT => {
                self.note(Subject::Bytes, bytes / 10 * 9, Sign::VagueRefusal, bytes);
            }
            Refusal::TooManyImages(limit) => {
                let sent = self.sent.load().attachments.count;
                match limit.filter(|&limit| limit < sent) {
                    Some(limit) => self.note(Subject::Images, limit, Sign::Refusal, sent),
                    None => self.note(Subject::Images, (sent / 2).max(1), Sign::VagueRefusal, sent),
                }
            }
            Refusal::StaleReasoning => self.note(Subject::BoundReasoning, 0, Sign::Refusal, 1),
            Refusal::UsageOption if outgoing.hides_usage => self.note(Subject::UsageOption, 0, Sign::Refusal, 1),
            Refusal::CacheMarks if self.added_marks => self.note(Subject::CacheMarks, 0, Sign::Refusal, 1),
            _ => return false,
        }
        self.refusals += 1;
        self.futile_at = None;
        true
    }

    pub(super) fn note(&mut self, subject: Subject, limit: u64, sign: Sign, sent: u64) {
        self.lessons.retain(|lesson| lesson.subject != subject);
        self.lessons.push(Lesson {
            subject,
            limit,
            sign,
            sent,
            is_confirmed: false,
            is_void: false,
            stated_window: self.facts.stated_window,
            betas: self.context.betas.clone(),
            client: self.context.client.clone(),
            conversation: self.conversation.clone(),
            at: self.context.now,
        });
        self.refresh_facts();
    }

    pub(super) fn recall_lessons(&mut self) {
        let tip = self.before.as_ref().map(|thread| &thread.tip);
        let Some(tip) = tip.filter(|tip| tip.lessons_scope == self.scope as u64 && self.refusals == 0) else { return };
        self.lessons.clone_from(&tip.lessons);
        if !self.lessons.is_empty() {
            self.refresh_facts();
        }
    }

    fn refresh_facts(&mut self) {
        let facts = self.context.model.facts(self.received.api, self.context.viewpoint(&self.lessons));
        self.facts = Facts { counter: self.facts.counter.clone(), ..facts };
    }

    fn learn_window(&mut self, overflow: Overflow, cap: Tokens) {
        let (counted, guessed) = (self.sent.tokens(), self.size());
        let reported = overflow.prompt.or(overflow.total.map(|total| total.saturating_sub(cap)));
        let stated = self.facts.stated_window.filter(|&stated| self.facts.window() == Some(stated));
        // Close to a stated window, the first refusal more likely shows a low count than a wrong window.
        let is_miscount = |&window: &Tokens| self.refusals == 0 && (guessed + cap) * 4 >= window * 3;
        let limit = overflow.limit.or(stated.filter(is_miscount));
        let at_least = limit.map_or(0, |limit| (limit + 1).saturating_sub(cap));
        // Without a figure, a refusal that the estimate does not explain shows that the estimate is low.
        let billed = reported.unwrap_or(if guessed >= at_least { guessed } else { at_least + at_least / 20 });
        let refused = if cap > billed { billed + cap } else { billed };
        match limit {
            Some(window) if Some(window) != stated => self.note(Subject::Window, window, Sign::Refusal, guessed + cap),
            None if refused > SMALLEST_GUESS => {
                self.note(Subject::Window, self.halved_window(refused), Sign::VagueRefusal, guessed + cap);
            }
            _ => {}
        }
        self.sizing.anchor = Some(Anchor { billed, counted });
        // This request goes by the ratio unclamped, or each retry would repeat the mistake.
        self.sizing.ratio = (billed as f64 / counted.max(1) as f64).clamp(self.sizing.ratio.min(1.0), 10.0);
    }

    /// A refusal without numbers halves the guess, but not below a smaller size that was accepted.
    fn halved_window(&self, refused: Tokens) -> Tokens {
        let too_large = self.facts.window().map_or(refused, |window| window.min(refused));
        let accepted = self.context.model.largest_accepted(Subject::Window, self.context.viewpoint(&[]));
        (too_large / 2).max(if accepted < too_large { accepted } else { 0 }).max(SMALLEST_GUESS)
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
