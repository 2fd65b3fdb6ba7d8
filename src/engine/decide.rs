//! Decides whether to cut now, and makes the cut.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use pleat_strategies::{
    AttachmentLoad, Budget, Conversation, InvalidPlan, Plan, Reasoning, Strategy, Summary, SummaryRequest, Tokens,
    Trigger, Truncate, shed_attachments, validate,
};
use serde::{Deserialize, Serialize};

use super::cut::{Cut, CutContent, CutSite};
use super::{Compaction, PendingSummary};
use crate::runtime::blocking;

/// A summary is ordered when the history would be due for a cut with this much more.
const AHEAD_PERCENT: Tokens = 125;
/// Estimates of shortened text can be off, so a plan that is over the limit is made again, tighter.
const TIGHTER_TRIES: usize = 4;

/// What the caller has to do about a summary. After waiting, it decides again.
pub struct SummaryNeed {
    pub order: Arc<PendingSummary>,
    /// The order is new, and this is what to ask a model for.
    pub request: Option<SummaryRequest>,
    pub must_wait: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CutMade {
    /// `window`, `cost`, `attachments`, `refusal` or `reasoning`.
    pub reason: String,
    pub before: Tokens,
    pub after: Tokens,
    /// Why a plainer strategy took over, if one did.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fallback: Option<String>,
}

impl Compaction {
    pub fn decide(&mut self) -> Option<SummaryNeed> {
        let ahead = if self.context.strategy.may_summarize { AHEAD_PERCENT } else { 100 };
        let is_near = |it: &Self, size: Tokens| {
            it.due(size + size.saturating_sub(it.fixed_size()) * (ahead - 100) / 100).is_some()
        };
        if !self.may_edit() {
            return None;
        }
        // Most requests are clearly not due, and are sent before their new items are even counted.
        let is_clear = !is_near(self, self.size_at_most());
        if !self.has_too_many_attachments() && (is_clear || !is_near(self, self.size())) {
            return None;
        }
        if self.is_worth_trying().is_some() && self.ask_store() {
            return self.decide();
        }
        blocking(|| {
            let due = self.is_worth_trying();
            let need = self.summary_need(due);
            if let (Some(budget), None) = (due, &need) {
                self.cut_to(budget);
            }
            if !need.as_ref().is_some_and(|need| need.must_wait) {
                self.cut_attachments();
            }
            need
        })
    }

    fn due(&self, size: Tokens) -> Option<Budget> {
        self.context.trigger.due(&self.pressure(size)).map(|budget| self.with_limit(budget))
    }

    /// A history that could not be made smaller is left alone until it has grown, or no longer fits.
    fn is_worth_trying(&self) -> Option<Budget> {
        let (size, budget) = (self.size(), self.due(self.size())?);
        let has_grown = self.futile_at.is_none_or(|futile| size >= futile + self.worthwhile_saving(budget) / 2);
        (has_grown || !self.fits(size, budget)).then_some(budget)
    }

    pub(super) fn fits(&self, size: Tokens, budget: Budget) -> bool {
        size.saturating_sub(self.fixed_size()) <= budget.limit
    }

    /// A cut rewrites the provider's cache, so it has to free a real share of the prompt.
    fn worthwhile_saving(&self, budget: Budget) -> Tokens {
        (budget.target / 3).max(self.fixed_size() / 16).max(1)
    }

    fn cut_to(&mut self, budget: Budget) {
        let before = self.size();
        let (finished, failure) = self.order.as_ref().map(|order| order.outcome()).unwrap_or_default();
        let summary = finished.or_else(|| self.cut.as_ref()?.summary.clone());
        let (mut best, mut fallback) = (None, failure);
        let mut asked = budget;
        for attempt in 0..=TIGHTER_TRIES {
            let strategy = if attempt == 0 { &*self.context.strategy.strategy } else { &Truncate };
            match self.draft(strategy, summary.as_ref(), asked) {
                Ok((cut, size)) => {
                    let history = size.saturating_sub(self.fixed_size());
                    best = best.filter(|(_, smallest)| *smallest <= size).or(Some((cut, size)));
                    if history <= budget.limit {
                        break;
                    }
                    fallback = fallback.or(Some("too_large"));
                    if attempt > 0 {
                        let limit = asked.limit * budget.limit / history * 9 / 10;
                        asked = Budget::new(asked.target * limit / asked.limit.max(1), limit);
                    }
                }
                Err((reason, cause)) => {
                    tracing::warn!(
                        "the strategy {} failed, so truncate takes over: {cause}",
                        self.context.strategy.name
                    );
                    fallback = fallback.or(Some(reason));
                }
            }
        }
        let rescues = |after: Tokens| !self.fits(before, budget) && self.fits(after, budget);
        match best.filter(|&(_, after)| rescues(after) || after + self.worthwhile_saving(budget) <= before) {
            Some((cut, _)) => {
                let by_window = Trigger::Window.due(&self.pressure(before)).is_some();
                self.commit(
                    cut,
                    if self.refusals > 0 {
                        "refusal"
                    } else if by_window {
                        "window"
                    } else {
                        "cost"
                    },
                    fallback,
                );
                (self.order, self.futile_at) = (None, None);
            }
            None => self.futile_at = Some(before),
        }
    }

    /// A strategy's cut and the size of the request under it, or why there is none.
    fn draft(
        &self,
        strategy: &dyn Strategy,
        summary: Option<&Summary>,
        budget: Budget,
    ) -> Result<(Cut, Tokens), (&'static str, String)> {
        let (conversation, budget) = (self.conversation_with(summary), self.in_own_count(budget));
        let plan = catch_unwind(AssertUnwindSafe(|| strategy.plan(&conversation, budget)));
        let plan = plan.unwrap_or_else(|_| Err("it panicked".into()));
        let invalid = |rule: &InvalidPlan| ("invalid_plan", format!("its plan is invalid: {rule}"));
        let mut plan =
            plan.map_err(|error| error.downcast_ref().map_or_else(|| ("strategy_failed", error.to_string()), invalid))?;
        validate(&plan, &conversation, budget).map_err(|rule| invalid(&rule))?;
        self.shed(&mut plan, &conversation);
        let cut = self.cut_with(plan, summary.cloned());
        let sent = self.under(&cut).ok_or(("invalid_plan", "its plan does not render".to_owned()))?;
        let size = self.sizing.scaled(sent.tokens());
        Ok((cut, size))
    }

    pub(super) fn conversation_with<'a>(&'a self, summary: Option<&'a Summary>) -> Conversation<'a> {
        let mut conversation = self.received.conversation();
        conversation.reasoning = self.facts.reasoning;
        conversation.summary = summary;
        conversation.conventions = &self.context.conventions;
        conversation
    }

    pub(super) fn in_own_count(&self, budget: Budget) -> Budget {
        Budget::new(self.sizing.unscaled(budget.target), self.sizing.unscaled(budget.limit))
    }

    fn has_too_many_attachments(&self) -> bool {
        self.sent.load().attachments.exceeds(share(self.facts.attachment_limit, 90))
    }

    fn shed(&self, plan: &mut Plan, conversation: &Conversation<'_>) {
        let limit = self.facts.attachment_limit;
        shed_attachments(plan, conversation, share(limit, 40), share(limit, 90));
    }

    fn cut_attachments(&mut self) {
        if self.has_too_many_attachments() {
            let CutContent { mut plan, summary, .. } = self.content();
            let edits = plan.edits.len();
            self.shed(&mut plan, &self.received.conversation());
            if plan.edits.len() > edits {
                self.commit(self.cut_with(plan, summary), "attachments", None);
            }
        }
    }

    /// The next cut. Where reasoning is signed with its prefix, all that follows the first change is void.
    fn cut_with(&self, plan: Plan, summary: Option<Summary>) -> Cut {
        let mut content = self.content();
        let change = plan.first_difference(&content.plan);
        (content.plan, content.summary) = (plan, summary);
        if let Some(first) = change.filter(|_| self.facts.reasoning == Reasoning::BoundToPrefix) {
            content.void_reasoning(&self.received, first);
        }
        Cut::new(content, &self.place())
    }

    pub(super) fn content(&self) -> CutContent {
        self.cut.as_deref().map_or_else(CutContent::uncut, Cut::content)
    }

    pub(super) fn place(&self) -> CutSite<'_> {
        let (conversation, previous) = (self.conversation.as_str(), self.cut.as_deref());
        CutSite { prompt: &self.received, scope: self.scope, conversation, ceiling: self.ceiling(), previous }
    }

    /// Stores a cut, before it is first sent, and puts it in force.
    pub(super) fn commit(&mut self, cut: Cut, reason: &str, fallback: Option<&str>) {
        let before = self.size();
        let cut = if self.context.is_preview {
            cut
        } else {
            cut.publish(&self.engine.store, &self.place(), self.context.now)
        };
        self.adopt(Arc::new(cut));
        self.sizing.anchor = None;
        let (after, fallback) = (self.size(), fallback.map(str::to_owned));
        let made = self.made.get_or_insert_with(|| CutMade { reason: reason.to_owned(), before, ..CutMade::default() });
        (made.after, made.fallback) = (after, made.fallback.take().or(fallback));
    }
}

fn share(limit: AttachmentLoad, percent: u64) -> AttachmentLoad {
    AttachmentLoad { count: (limit.count * percent).div_ceil(100), bytes: limit.bytes * percent / 100 }
}
