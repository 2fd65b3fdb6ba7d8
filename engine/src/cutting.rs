//! Decides whether a cut is due, and builds it.

use std::sync::Arc;

use pleat_strategies::{
    At, AttachmentLoad, Budget, Conventions, Conversation, DropOldest, InvalidPlan, Plan, Reasoning, Role, Strategy,
    Summary, Tokens, Trigger, Truncate, Tuning, shed_attachments, validate,
};

use crate::cut::{Cut, CutContent};
use crate::render::render;
use crate::{CutReason, Fallback, RequestState, filling};
use pleat_wire::panics::catch_panic;
use pleat_wire::prompt::{Memo, Prompt};

/// A summary is requested early: when a cut would be due if the history were this much larger.
const SUMMARY_LEAD_PERCENT: Tokens = 25;
/// The size of shortened text is an estimate, so a plan can come out over the limit. It is then made again with a
/// smaller budget, up to this many times.
const MAX_REPLANS: usize = 4;
/// The items at the end that the harness rewrites are left whole if they take at most this share of a cut's limit.
const MAX_TAIL_PERCENT: Tokens = 75;
/// When attachments reach `SHED_AT_PERCENT` of their limit, the oldest are removed down to `SHED_TO_PERCENT`.
const SHED_AT_PERCENT: u64 = 90;
const SHED_TO_PERCENT: u64 = 40;

/// Everything that a strategy needs to make a plan, so that it can run on any thread.
pub struct PlanJob {
    strategy: Arc<dyn Strategy>,
    /// The strategy validates its own plans, as the built-in ones do.
    validates_itself: bool,
    prompt: Arc<Prompt>,
    /// The number of leading items that the strategy sees.
    items: usize,
    reasoning: Reasoning,
    summary: Option<Summary>,
    conventions: Arc<Conventions>,
    tuning: Tuning,
    parameters: Arc<[(String, String)]>,
    /// The budget, converted from the provider's token count to pleat's.
    budget: Budget,
}

pub struct PlanFault {
    fallback: Fallback,
    cause: String,
}

/// A cut that is due and waits for its plan.
pub(crate) struct DueCut {
    pub budget: Budget,
    pub summary: Option<Summary>,
    pub fallback: Option<Fallback>,
    pub follows_refusal: bool,
}

/// A cut that is about to be stored and put in force.
pub(crate) struct Proposal {
    pub cut: Cut,
    pub change: Change,
    pub fallback: Option<Fallback>,
}

/// A planned cut, with the size that the request would have under it.
pub(crate) struct MeasuredCut {
    cut: Cut,
    /// The request's size under the cut.
    size: Tokens,
    fallback: Option<Fallback>,
}

/// What a proposal changes. Only the first variant is reported as a cut.
#[derive(Clone, Copy)]
pub(crate) enum Change {
    Cut(CutReason),
    Fill,
    /// Copies the cut that was in force for another model.
    CarryOver,
}

impl PlanJob {
    /// Prepares a job for the request's strategy.
    pub(crate) fn new(request: &RequestState, summary: Option<Summary>, budget: Budget) -> Self {
        let unscaled = |tokens| request.calibration.unscaled(tokens);
        let limit = unscaled(budget.limit).saturating_sub(filling::carried_tokens(request));
        let items = plannable_items(request, Budget::new(unscaled(budget.target), limit));
        let tail = request.received.tokens_from(items);
        Self {
            items,
            strategy: request.context.strategy.strategy.clone(),
            validates_itself: request.context.strategy.built_in.is_some(),
            prompt: request.received.clone(),
            reasoning: request.facts.reasoning,
            summary,
            conventions: request.context.conventions.clone(),
            tuning: request.context.strategy.tuning,
            parameters: request.context.strategy.parameters.clone(),
            budget: Budget::new(target_before_tail(unscaled(budget.target), limit, tail), limit - tail),
        }
    }

    /// Runs the strategy, which is slow, and validates its plan.
    pub fn run(&self) -> Result<Plan, PlanFault> {
        let invalid = |rule: &InvalidPlan| PlanFault {
            fallback: Fallback::InvalidPlan,
            cause: format!("its plan is invalid: {rule}"),
        };
        let conversation = self.conversation();
        let plan =
            catch_panic(|| self.strategy.plan(&conversation, self.budget)).unwrap_or_else(|| Err("it panicked".into()));
        let plan =
            plan.map_err(|error| error.downcast_ref().map_or_else(|| PlanFault::of_strategy(&error), invalid))?;
        if !self.validates_itself {
            validate(&plan, &conversation, self.budget).map_err(|rule| invalid(&rule))?;
        }
        Ok(plan)
    }

    pub(crate) fn wanted_summary(&self) -> Option<pleat_strategies::SummaryRequest> {
        self.strategy.wants_summary(&self.conversation(), self.budget)
    }

    fn conversation(&self) -> Conversation<'_> {
        let mut conversation = self.prompt.conversation_of_first(self.items);
        conversation.reasoning = self.reasoning;
        conversation.summary = self.summary.as_ref();
        conversation.conventions = &self.conventions;
        conversation.tuning = self.tuning;
        conversation.parameters = &self.parameters;
        conversation
    }
}

impl PlanFault {
    pub(crate) fn of_strategy(cause: &dyn std::fmt::Display) -> Self {
        Self { fallback: Fallback::StrategyFailed, cause: cause.to_string() }
    }
}

/// Returns how many leading items the strategy may change. A cut that depended on items which the harness rewrites
/// would last for only one request. So those items, and the calls that they answer, are left whole unless they would
/// take most of the limit, or of the size to which a lost cut should return.
fn plannable_items(request: &RequestState, budget: Budget) -> usize {
    let items = request.received.items();
    let continues_step = |index: usize| match items.get(index) {
        Some(entry) if entry.role == Role::Assistant => items[index - 1].role == Role::Assistant,
        Some(entry) => entry.has_call || items[index - 1].has_call && items[index - 1].role == Role::Assistant,
        None => false,
    };
    let boundary = (1..=request.stable_items()).rfind(|&index| !continues_step(index));
    let limit = request.size_under_lost_cut.map_or(budget.limit, |size| size.min(budget.limit));
    boundary
        .filter(|&first| request.received.tokens_from(first) <= limit * MAX_TAIL_PERCENT / 100)
        .unwrap_or(items.len())
}

/// The target for the items before a `tail` that is left whole. It is at least half of the usual target, unless that
/// would leave the history too little room to grow.
fn target_before_tail(target: Tokens, limit: Tokens, tail: Tokens) -> Tokens {
    let leaving_room = (limit - tail) * 2 / 5;
    target.saturating_sub(tail).max((target / 2).min(leaving_room))
}

/// Proposes another model's cut for this request's model.
pub(crate) fn carried_over(request: &RequestState, other: &Cut) -> Proposal {
    let content = CutContent { is_carried_over: true, ..other.content() };
    Proposal { cut: next_cut(request, content), change: Change::CarryOver, fallback: None }
}

/// Whether a cut or its summary may be due, judged by an upper bound on the size. Most requests are clearly too small
/// for that, and are sent before they are counted.
pub(crate) fn may_be_near(request: &RequestState) -> bool {
    has_too_many_attachments(request) || is_near_at(request, request.size_at_most())
}

/// Whether a cut or its summary is due, judged by the counted size.
pub(crate) fn is_near(request: &RequestState) -> bool {
    has_too_many_attachments(request) || is_near_at(request, request.size())
}

fn is_near_at(request: &RequestState, size: Tokens) -> bool {
    let lead = if request.context.strategy.may_summarize { SUMMARY_LEAD_PERCENT } else { 0 };
    let history = size.saturating_sub(request.fixed_size());
    request.due(size + history * lead / 100).is_some()
}

/// Proposes the current cut with these recall results filled in. They have not been sent yet, so the provider's cache
/// stays valid.
pub(crate) fn for_fills(request: &RequestState, candidates: &[At]) -> Option<Proposal> {
    let mut content = content_in_force(request);
    let has_filled = filling::fill(request, candidates, &mut content);
    has_filled.then(|| Proposal { cut: next_cut(request, content), change: Change::Fill, fallback: None })
}

/// Returns the budget for a cut, if one is due. After a cut was discarded for saving too little, no other is tried
/// until the history has grown or no longer fits.
pub(crate) fn due_budget(request: &RequestState, size_at_discarded_cut: Option<Tokens>) -> Option<Budget> {
    let size = request.size();
    let budget = request.with_limit(request.due(size)?);
    let has_grown = size_at_discarded_cut.is_none_or(|then| size >= then + worthwhile_saving(request, budget) / 2);
    (has_grown || !request.fits(size, budget)).then_some(budget)
}

/// Builds and measures the cut for the strategy's plan. If that plan is invalid or too large, `truncate` makes another.
pub(crate) fn for_size(
    request: &RequestState,
    memo: &Memo,
    due: &DueCut,
    plan: Result<Plan, PlanFault>,
) -> Option<MeasuredCut> {
    let DueCut { budget, ref summary, mut fallback, .. } = *due;
    let mut own_plan = Some(plan);
    let mut smallest: Option<(Cut, Tokens)> = None;
    let mut asked = budget;
    for attempt in 0..=MAX_REPLANS {
        let by_truncate =
            || PlanJob { strategy: Arc::new(Truncate), ..PlanJob::new(request, summary.clone(), asked) }.run();
        let plan = own_plan.take().unwrap_or_else(by_truncate);
        let content = plan.map(|plan| {
            let mut content = content_of(request, plan, summary.clone());
            filling::complete(request, &mut content);
            content
        });
        let (cut, size) = match content.and_then(|content| measured(request, memo, content)) {
            Ok(measured) => measured,
            Err(fault) => {
                warn_of_fallback(request, &fault.cause);
                fallback = fallback.or(Some(fault.fallback));
                continue;
            }
        };
        smallest = smallest.filter(|(_, smallest)| *smallest <= size).or(Some((cut, size)));
        if request.fits(size, budget) {
            break;
        }
        fallback = fallback.or(Some(Fallback::TooLarge));
        let history = size.saturating_sub(request.fixed_size());
        if attempt > 0 {
            let limit = asked.limit * budget.limit / history * 9 / 10;
            asked = Budget::new(asked.target * limit / asked.limit.max(1), limit);
        } else if !request.context.strategy.is_the_fallback() {
            let cause = format!("its plan leaves {history} tokens, but the limit is {}", budget.limit);
            warn_of_fallback(request, &cause);
        }
    }
    smallest.map(|(cut, size)| MeasuredCut { cut, size, fallback })
}

impl MeasuredCut {
    /// The tokens that the cut keeps of the steps before the newest.
    pub fn older_history(&self, request: &RequestState) -> Tokens {
        self.size.saturating_sub(request.fixed_size() + request.newest_step_size())
    }

    /// Returns `None` if the cut is not worth making. The caller must have set `found_to_stay`, so that a cut for cost
    /// is judged by what it really frees.
    pub fn into_proposal(self, request: &RequestState, due: &DueCut) -> Option<Proposal> {
        let Self { cut, size: after, fallback } = self;
        let (before, budget) = (request.size(), due.budget);
        let pressure = request.pressure(before);
        let is_due = request.due(before).is_some();
        let reason = match Trigger::Window.due(&pressure) {
            _ if due.follows_refusal => CutReason::Refusal,
            _ if request.has_lost_cut_to_rewrite() && is_due => CutReason::HistoryRewritten,
            Some(_) => CutReason::Window,
            None if request.size_under_lost_cut.is_some() => CutReason::ModelChanged,
            None => CutReason::Cost,
        };
        let rescues = !request.fits(before, budget) && request.fits(after, budget);
        let pays = reason != CutReason::Cost || Trigger::Cost.due(&pressure).is_some();
        let is_worth_making = rescues || (pays && after + worthwhile_saving(request, budget) <= before);
        is_worth_making.then_some(Proposal { cut, change: Change::Cut(reason), fallback })
    }
}

fn warn_of_fallback(request: &RequestState, cause: &str) {
    let (name, conversation) = (&request.context.strategy.name, request.conversation.escape_debug());
    tracing::warn!("conversation {conversation} is cut with truncate, because the strategy {name} failed: {cause}");
}

/// Proposes the current cut with older attachments removed, if the request has too many.
pub(crate) fn for_attachments(request: &RequestState) -> Option<Proposal> {
    if !has_too_many_attachments(request) {
        return None;
    }
    let mut content = content_in_force(request);
    let edits = content.plan.edits.len();
    shed(request, &mut content.plan);
    filling::add_handles(request, &mut content);
    let has_shed = content.plan.edits.len() > edits;
    has_shed.then(|| Proposal {
        cut: next_cut(request, content),
        change: Change::Cut(CutReason::Attachments),
        fallback: None,
    })
}

/// Proposes removing the reasoning that follows pleat's first edit. If there is none, something else invalidated the
/// reasoning, so all of it is removed.
pub(crate) fn for_stale_reasoning(request: &RequestState) -> Option<Proposal> {
    let mut content = content_in_force(request);
    let first_edit = content.plan.first_difference(&Plan::default());
    for first in first_edit.into_iter().chain([0]) {
        let has_changed = content.void_reasoning(&request.received, first);
        if has_changed {
            return Some(Proposal {
                cut: request.cut_of(content),
                change: Change::Cut(CutReason::Reasoning),
                fallback: None,
            });
        }
    }
    None
}

/// Returns the cut that a provider is least likely to refuse: no cut if the original fits, or else one that drops the
/// oldest steps whole. Returns `None` if that cut is already in force.
pub(crate) fn safest_cut(request: &RequestState, memo: &Memo) -> Option<Cut> {
    let budget = request.with_limit(Budget::new(request.size().saturating_sub(request.fixed_size()), 0));
    let plan = if request.fits(request.received_size(), budget) {
        Plan::default()
    } else {
        let budget = Budget::new(budget.target.min(budget.limit), budget.limit);
        PlanJob { strategy: Arc::new(DropOldest), ..PlanJob::new(request, None, budget) }.run().ok()?
    };
    let (mut cut, _) = measured(request, memo, content_of(request, plan, None)).ok()?;
    // Nothing is left out, so every cited source is still in place.
    if cut.plan.covers() == 0 {
        cut.uncited.clear();
    }
    Some(cut).filter(|cut| request.cut.as_ref().is_some_and(|in_force| in_force.plan != cut.plan))
}

/// Renders the request under `cut` and parses the result like any other request, so that its size is counted and not
/// estimated.
pub(crate) fn under(request: &RequestState, memo: &Memo, cut: &Cut) -> Option<Arc<Prompt>> {
    let scan = memo.scan(request.received.api, render(&request.received, cut)).ok()?;
    Some(memo.read(scan, &request.facts.counter))
}

/// The fewest tokens that a cut must free. A cut invalidates the provider's cache, so a small saving does not pay.
pub(crate) fn worthwhile_saving(request: &RequestState, budget: Budget) -> Tokens {
    (budget.target / 3).max(request.fixed_size() / 16).max(1)
}

/// Wraps a new plan, within the limit on attachments. Reasoning and citations that were left out stay out, and earlier
/// fills are dropped.
fn content_of(request: &RequestState, mut plan: Plan, summary: Option<Summary>) -> CutContent {
    shed(request, &mut plan);
    let strategy = Some(request.context.strategy.name.clone());
    let is_carried_over = request.size_under_lost_cut.is_some();
    CutContent { strategy, is_carried_over, plan, summary, fills: Vec::new(), ..content_in_force(request) }
}

/// Builds the cut, and returns it with the request's size under it.
fn measured(request: &RequestState, memo: &Memo, content: CutContent) -> Result<(Cut, Tokens), PlanFault> {
    let cut = next_cut(request, content);
    let unrendered = || PlanFault { fallback: Fallback::InvalidPlan, cause: "its plan does not render".to_owned() };
    let sent = under(request, memo, &cut).ok_or_else(unrendered)?;
    Ok((cut, request.calibration.scaled(sent.tokens())))
}

/// Builds the cut that follows the current one. After the first item that differs, citations become invalid, and so
/// does reasoning whose signature covers the prefix. Both are left out.
fn next_cut(request: &RequestState, mut content: CutContent) -> Cut {
    let first_change = content.plan.first_difference(request.plan().unwrap_or(&Plan::default()));
    if let Some(first) = first_change {
        content.void_citations(&request.received, first);
    }
    if let Some(first) = first_change.filter(|_| request.facts.reasoning == Reasoning::BoundToPrefix) {
        content.void_reasoning(&request.received, first);
    }
    request.cut_of(content)
}

fn content_in_force(request: &RequestState) -> CutContent {
    request.cut.as_deref().map_or_else(CutContent::default, Cut::content)
}

pub(crate) fn has_too_many_attachments(request: &RequestState) -> bool {
    request.sent.load().attachments.exceeds(attachment_share(request, SHED_AT_PERCENT))
}

fn shed(request: &RequestState, plan: &mut Plan) {
    let [target, limit] = [SHED_TO_PERCENT, SHED_AT_PERCENT].map(|percent| attachment_share(request, percent));
    shed_attachments(plan, &request.received.conversation(), target, limit);
}

fn attachment_share(request: &RequestState, percent: u64) -> AttachmentLoad {
    let limit = request.facts.attachment_limit;
    AttachmentLoad { count: (limit.count * percent).div_ceil(100), bytes: limit.bytes * percent / 100 }
}
