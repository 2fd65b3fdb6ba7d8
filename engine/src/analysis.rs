//! Analyses a reply: the true size of the prompt, whether the cache hit, and what the request would have cost without
//! pleat.

use std::sync::Arc;

use pleat_strategies::{Reasoning, Role, Tokens};

use crate::alternatives::{Alternatives, Simulations};
use crate::calibration::Anchor;
use crate::lineage::{opening_items, reply_hash};
use crate::memory::{CachedState, Memory, Predecessor};
use crate::models::{Lesson, LessonEvidence, Observation, Subject, is_plausible, ratio_of};
use crate::sliding::RecentReplies;
use crate::stall::{MIN_WINDOW, Measurement, UsageStall};
use crate::state::ConversationState;
use crate::tail::TailHashes;
use crate::tool_changes::{self, ToolChanges};
use crate::{CachedPrompt, CutReason, MissReason, OutgoingBody, RequestState};
use pleat_wire::prompt::Entry;
use pleat_wire::time::{MINUTE, Millis};
use pleat_wire::tokens::{Section, Sections};
use pleat_wire::{Reply, Usage};

/// Providers do not cache prompts shorter than this, and they round the cached part down to whole blocks.
const MIN_CACHED_TOKENS: Tokens = 1024;

#[derive(Default)]
pub struct ReplyAnalysis {
    /// The tokens of each section. They add up to the size of the prompt that was sent.
    pub sections: Sections,
    pub received: Tokens,
    /// `fixed` is the size of the system prompt and the tools. `repeated` is the size of the prefix that the previous
    /// request also sent.
    pub fixed: Tokens,
    pub repeated: Tokens,
    pub window: Option<Tokens>,
    /// The name and token count of each tool that the request defines.
    pub tools: Vec<(Arc<str>, Tokens)>,
    /// An estimate of the tokens that the provider read from its cache, for providers that do not report them.
    pub likely_cached: Tokens,
    /// Why the cache missed, and how many tokens missed it.
    pub miss: Option<(MissReason, Tokens)>,
    /// The pause since the previous request, and the tools that changed. Each is set only if it explains the cache
    /// miss.
    pub pause: Option<Millis>,
    pub tool_changes: Option<ToolChanges>,
    pub alternatives: Alternatives,
    /// The keys and the JSON of the conversation's new state, to be saved in the store.
    pub state: Option<(Vec<String>, String)>,
    /// The key and the JSON of the run's [`Opening`](crate::Opening), to be saved in the store.
    pub opening: Option<(String, String)>,
    pub cached_prompt: Option<CachedPrompt>,
}

impl ReplyAnalysis {
    /// Returns an analysis with only the sizes, which are known as soon as the request is sent.
    pub fn before_reply(request: &RequestState) -> Self {
        let size = request.size();
        let cached = request.previous_if_extended().filter(|last| last.is_cached);
        Self {
            sections: request.sent.sections().scaled_to(size),
            received: request.received_size(),
            fixed: request.fixed_size(),
            repeated: request.previous_state().map_or(0, |last| last.sent_tokens.min(size)),
            window: request.facts.window(),
            likely_cached: cached.map_or(0, |last| last.sent_tokens.min(size)),
            ..Self::default()
        }
    }
}

/// What a reply reveals about the prompt's size and the model's limits.
#[derive(Default)]
pub(crate) struct Evidence {
    /// The provider answered without refusing. This is false if the client hung up before that was clear.
    pub is_accepted: bool,
    /// The prompt size that the provider reported, if it applies to the prompt that pleat sent.
    billed: Option<Tokens>,
    /// The provider's count together with pleat's own, if the provider's is plausible.
    pub measured: Option<Anchor>,
    /// The anchor from which the conversation's next request is estimated.
    next_anchor: Option<Anchor>,
    stall: UsageStall,
    pub lesson: Option<Lesson>,
}

pub(crate) fn read(request: &RequestState, reply: Option<&Reply>) -> Evidence {
    let continued = request.previous_if_extended();
    let mut evidence = Evidence {
        is_accepted: reply.is_some_and(Reply::is_answer),
        next_anchor: request.previous_if_same_cut().and_then(|last| last.anchor),
        ..Evidence::default()
    };
    if request.received.options.server_holds_history() || reply.is_some_and(|reply| reply.prompt_was_changed) {
        return evidence;
    }
    let stall_before = continued.map(|last| last.stall).unwrap_or_default();
    let Some((reply, usage)) = reply.and_then(|reply| Some((reply, reply.usage?))) else {
        return Evidence { stall: stall_before, ..evidence };
    };
    let sections = request.sent.sections();
    let counted = sections.total();
    let billed = usage.prompt();
    let text = counted - sections[Section::Reasoning] - sections[Section::Attachments];
    let cuts_silently = request.context.model.server().cuts_silently();
    evidence.billed = Some(billed);
    evidence.stall = stall_before.after(Measurement { billed, text, open_reasoning: request.sent.open_reasoning() });
    if let Some(window) = evidence.stall.window(cuts_silently) {
        let lesson = request.lesson(Subject::Window, window, LessonEvidence::FlatUsage, counted);
        let lesson = Some(Lesson { is_confirmed: cuts_silently, ..lesson });
        return Evidence { lesson, next_anchor: None, stall: UsageStall::default(), ..evidence };
    }
    if !evidence.stall.has_just_stalled(stall_before) && is_plausible(billed, counted) {
        evidence.measured = Some(Anchor { billed, counted });
        evidence.next_anchor = evidence.measured;
    }
    if reply.filled_window && evidence.is_accepted && evidence.measured.is_some() && billed + usage.output >= MIN_WINDOW
    {
        let lesson =
            request.lesson(Subject::Window, billed + usage.output, LessonEvidence::FullWindow, counted + usage.output);
        evidence.lesson = Some(Lesson { is_confirmed: true, ..lesson });
    }
    evidence
}

/// Returns how much the provider accepted of everything that it might limit, such as tokens, bytes and images.
pub(crate) fn accepted(
    request: &RequestState,
    outgoing: &OutgoingBody,
    evidence: &Evidence,
    has_cut: bool,
) -> Vec<(Subject, u64)> {
    if !evidence.is_accepted {
        return Vec::new();
    }
    // An accepted request proves that reasoning may follow an edit only if it made the cut. In later requests, the
    // newest reasoning was written after the edit.
    let newest_reply = || request.sent.items().iter().rfind(|it| it.role == Role::Assistant);
    let has_reasoning_after_edit = has_cut && newest_reply().is_some_and(|reply| reply.has_reasoning);
    vec![
        (Subject::Window, evidence.billed.unwrap_or(0)),
        (Subject::Bytes, outgoing.bytes() as u64),
        (Subject::Images, request.sent.load().attachments.count),
        (
            Subject::BoundReasoning,
            (has_reasoning_after_edit && request.facts.reasoning != Reasoning::BoundToPrefix).into(),
        ),
        (Subject::UsageOption, outgoing.hides_usage.into()),
        (Subject::CacheMarks, outgoing.has_own_marks.into()),
    ]
}

/// Returns the conversation's lessons after this round-trip: disproved ones are dropped, and new ones are confirmed if
/// the retry worked. `refusals` is the number of attempts that the provider refused.
pub(crate) fn reviewed_lessons(
    request: &RequestState,
    evidence: &Evidence,
    accepted: &[(Subject, u64)],
    refusals: usize,
) -> Vec<Lesson> {
    // If smaller requests were refused too, the refusals were not about size.
    let retries_failed = refusals > 1 && !evidence.is_accepted;
    let review = |lesson: &Lesson| {
        let is_disproved =
            accepted.iter().any(|&(subject, amount)| subject == lesson.subject && lesson.is_disproved_by(amount));
        let is_mistaken = retries_failed && request.is_new(lesson);
        let is_confirmed = lesson.is_confirmed || (request.is_new(lesson) && evidence.is_accepted);
        (!is_disproved && !is_mistaken).then(|| Lesson { is_confirmed, ..lesson.clone() })
    };
    request.lessons.iter().filter_map(review).collect()
}

pub(crate) fn report_to_model(request: &RequestState, evidence: &Evidence, accepted: &[(Subject, u64)]) {
    let context = &request.context;
    // If the server holds the history, each retry by the harness looks like a new conversation, so an unconfirmed
    // lesson would be counted many times.
    let is_evidence = |lesson: &&Lesson| lesson.is_confirmed || !request.received.options.server_holds_history();
    let lessons: Vec<Lesson> =
        request.lessons.iter().filter(|it| request.is_new(it)).filter(is_evidence).cloned().collect();
    for lesson in &lessons {
        let name = context.model.name.escape_debug();
        tracing::warn!(
            "{}: {lesson}; `pleat models {name}` shows which clients this applies to",
            context.model.key.escape_debug()
        );
    }
    // An attachment's token count is a guess, so a prompt that is largely attachments says nothing about the tokenizer.
    let is_mostly_text = |anchor: &Anchor| request.sent.sections()[Section::Attachments] * 10 < anchor.counted;
    let ratio = evidence.measured.filter(is_mostly_text).and_then(|anchor| ratio_of(anchor.billed, anchor.counted));
    context.model.observe(&Observation {
        requester: context.requester(&[]),
        conversation: &request.conversation,
        lessons: &lessons,
        accepted,
        ratio: ratio.map(|ratio| (ratio, &request.facts.counter)),
    });
}

pub(crate) fn settle(
    request: &RequestState,
    memory: &Memory,
    cut: Option<CutReason>,
    reply: Option<&Reply>,
) -> ReplyAnalysis {
    let analysis = ReplyAnalysis::before_reply(request);
    let Some(reply) = reply else { return analysis };
    let tools = request.sent.tools();
    let miss = miss(request, memory, cut, reply.usage.filter(|_| reply.reports_cache));
    let is_miss_by = |reason| miss.is_some_and(|(own, _)| own == reason);
    ReplyAnalysis {
        pause: request
            .previous_at_same_model()
            .filter(|_| is_miss_by(MissReason::Expired))
            .map(|last| request.context.now - last.at),
        tool_changes: tool_changes::observe(request, memory, &tools).filter(|_| is_miss_by(MissReason::ToolsChanged)),
        tools,
        miss,
        ..analysis
    }
}

pub(crate) fn next_state(
    request: &RequestState,
    reply: Option<&Reply>,
    evidence: &Evidence,
    simulations: &Simulations,
    size_at_discarded_cut: Option<Tokens>,
) -> ConversationState {
    let items = request.received.items().len();
    let mut state = request.previous_state().cloned().unwrap_or_default();
    if !request.previous_state().is_some_and(|last| request.is_from(last)) {
        state.started_at = request.context.now;
        state.first_items = items;
        state.inherited_from.clone_from(&request.inherited_from);
    }
    state.conversation.clone_from(&request.conversation);
    state.streak = state.streak.saturating_add(request.predecessor.is_some().into());
    state.session = Some(request.session as u64);
    state.agent = request.agent as u64;
    let is_first = !request.continues || request.repeats_opening();
    // A first request that already needs a cut is a resumed conversation, not a new one.
    state.is_opening = is_first && request.cut.is_none();
    state.first_reply = reply.filter(|_| opening_items(&request.received) == items).map(reply_hash);
    state.tail = TailHashes::of(&request.received);
    state.first_item = request.received.chain(1).unwrap_or(0) as u32;
    state.replies = request.received.items().last().map_or(0, |entry| entry.replies);
    state.recent_replies = RecentReplies::latest(&request.received).map(|replies| replies.hash);
    state.rewrites = request.rewrites.clone();
    // If pleat may not edit this request, the previous cut stays in the state, so that a later request can carry it
    // over to its model.
    state.cut = request.cut_key().or(state.cut.filter(|_| !request.may_edit()));
    state.is_side_job = request.is_side_job();
    state.was_not_taken = reply.is_none();
    state.items = items;
    state.size_at_discarded_cut = size_at_discarded_cut;
    state.lessons.clone_from(&request.lessons);
    state.lessons_scope = request.scope as u64;
    let Some(reply) = reply else { return state };
    state.setups.push(request.setup(), request.context.now);
    let sent = &request.sent;
    let pressure = request.pressure(request.size());
    ConversationState {
        scope: request.scope as u64,
        at: request.context.now,
        system: sent.fixed_digest(false),
        tools: sent.fixed_digest(true),
        sent: (sent.items().len(), sent.items().last().map_or(0, |entry| entry.chain as u64)),
        reasoned_items: reasoned_items(sent.items()),
        sent_tokens: request.size(),
        received_tokens: request.received_size(),
        anchor: evidence.next_anchor,
        stall: evidence.stall,
        carried: pressure.carried + pressure.excess(),
        stays: pressure.stays,
        compacted: simulations.compacted(),
        simulation: simulations.under_cost_trigger(),
        is_cached: reply.usage.is_some_and(|usage| usage.touches_cache())
            || request.previous_at_same_model().is_some_and(|last| last.is_cached),
        ..state
    }
}

/// Returns why the cache missed, and how many tokens missed it. `usage` is `None` if the provider does not report on
/// its cache; a changed prefix counts as a miss even then.
fn miss(
    request: &RequestState,
    memory: &Memory,
    cut: Option<CutReason>,
    usage: Option<Usage>,
) -> Option<(MissReason, Tokens)> {
    let rewritten = rewritten(request, memory);
    let last = rewritten.as_ref().map(|latest| &latest.state).or(request.previous_state())?;
    if last.sent_tokens == 0 || last.conversation != request.conversation || request.is_side_job() {
        return None;
    }
    let expected = last.sent_tokens.min(request.size());
    let missed = usage.map(|usage| expected.saturating_sub(usage.cache_read));
    let is_significant =
        missed.is_some_and(|missed| expected >= MIN_CACHED_TOKENS && missed > (expected / 10).max(256));
    let is_mostly_cached = usage.is_some_and(|usage| usage.cache_read * 2 > expected);
    let reason = match request.harness_change(last) {
        // The harness returned to a model or system prompt that it used a moment ago, and which was still cached.
        Some(_) if !is_significant && is_mostly_cached => return None,
        Some(reason) => reason,
        None if rewritten.is_some() && cut.is_none_or(|it| it == CutReason::HistoryRewritten) => {
            MissReason::HistoryRewritten
        }
        // Another branch, or a request whose state was lost, made the cut and has paid for writing it.
        None if cut.is_none() && last.cut != request.cut_key() && is_mostly_cached => return None,
        None if !last.is_extended_by(&request.sent) => MissReason::Cut,
        None if !is_significant || !last.is_cached => return None,
        None if reasoned_items(&request.sent.items()[..last.sent.0]) < last.reasoned_items => {
            MissReason::HistoryRewritten
        }
        None if request.idle_time() > request.cache_lifetime().min(5 * MINUTE) => MissReason::Expired,
        None => MissReason::Unexplained,
    };
    // A fork or a rewind looks like a rewritten history, but still hits the cache.
    (reason != MissReason::HistoryRewritten || is_significant).then_some((reason, missed.unwrap_or(0)))
}

fn reasoned_items(items: &[Entry]) -> usize {
    items.iter().filter(|entry| entry.has_reasoning).count()
}

/// Returns the conversation's latest state, if this request does not extend it.
fn rewritten(request: &RequestState, memory: &Memory) -> Option<Arc<CachedState>> {
    // The branches of a fork each extend their own previous request, which need not be the latest.
    let extends_parent =
        request.predecessor.as_ref().is_some_and(Predecessor::is_extended) && request.follows_directly();
    let latest = memory.latest.get(&request.root()).filter(|_| request.received.items().len() > 1 && !extends_parent);
    let is_skipped = |latest: &Arc<CachedState>| {
        latest.state.conversation == request.conversation
            && request.previous_state().is_none_or(|last| last.at < latest.state.at)
    };
    let in_part = request.predecessor.as_ref().filter(|predecessor| !predecessor.is_extended());
    latest.filter(is_skipped).or(in_part.map(|predecessor| predecessor.cached.clone()))
}
