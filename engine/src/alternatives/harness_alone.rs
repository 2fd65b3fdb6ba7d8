//! Simulates a conversation without pleat: the harness sends its whole history until it compacts that by itself.

use pleat_strategies::Tokens;
use pleat_wire::Usage;
use pleat_wire::tokens::Section;

use super::resizing::{opening_tokens, resized, would_hit};
use crate::{OutgoingBody, RequestState};

/// The size of a harness's summary. This is about the median of Claude Code's summaries in public sessions.
const SUMMARY_TOKENS: Tokens = 3500;
/// The size of the text that a harness wraps around its summary.
const SUMMARY_WRAPPER_TOKENS: Tokens = 200;
/// Codex keeps up to this many tokens of the user's messages. Claude Code drops them, but sends its own reminders
/// again.
const MAX_USER_TOKENS_KEPT: Tokens = 20_000;

pub(super) struct HarnessAlone {
    /// The tokens that the simulated compactions, including one at this request, have removed from the received prompt.
    pub compacted: Tokens,
    size: Tokens,
    /// The number of tokens at the start of the prompt that the previous request also had.
    repeated: Tokens,
    /// The size of the request for a summary, if the harness would have sent one before this request.
    summary_prompt: Option<Tokens>,
}

impl HarnessAlone {
    pub fn of(request: &RequestState) -> Self {
        let received = request.received_size();
        // Until pleat makes a cut, the simulation is the same as reality.
        let earlier = request.previous_state().filter(|_| is_cut(request)).map_or(0, |last| last.compacted);
        // The user may have rewound the conversation to before that compaction.
        let earlier = earlier.min(received.saturating_sub(request.fixed_size()));
        let (size, repeated) = (received - earlier, request.repeated_size().saturating_sub(earlier));
        let unchanged = Self { compacted: earlier, size, repeated, summary_prompt: None };
        let Some((own, at)) = request.context.harness_compaction.zip(request.harness_compacts_at()) else {
            return unchanged;
        };
        let newest = if own.keeps_newest_step { request.newest_step_size() } else { 0 };
        let left = size_after_compaction(request) + newest;
        if size <= at || left >= at || !is_cut(request) || request.is_side_job() {
            return unchanged;
        }
        let summary_prompt = (size - newest + own.instructions).min(request.facts.window().unwrap_or(Tokens::MAX));
        Self { compacted: received - left, size: left, repeated, summary_prompt: Some(summary_prompt) }
    }

    pub fn is_beyond_window(request: &RequestState) -> bool {
        let received = request.received_size();
        let cap = request.received.options.cap.as_ref().map_or(0, |cap| cap.tokens);
        let would_overflow = request.facts.window().is_some_and(|window| received + cap.min(window / 4) > window);
        would_overflow && received > request.size() && request.context.harness_compaction.is_none()
    }

    /// Returns the usage that the request would have had, or `None` if that equals the real `usage`.
    pub fn usage(&self, request: &RequestState, outgoing: &OutgoingBody, usage: Usage) -> Option<Usage> {
        if self.summary_prompt.is_some() && !outgoing.has_own_marks {
            let is_cached = usage.touches_cache() || would_hit(request, usage);
            return Some(resized(request, usage, self.size, is_cached.then(|| request.fixed_size())));
        }
        let differs = outgoing.has_own_marks || request.was_kept_warm() || is_cut(request);
        differs.then(|| self.usage_when_extending(request, outgoing, usage, self.size))
    }

    pub fn summary_usage(&self, request: &RequestState, outgoing: &OutgoingBody, usage: Usage) -> Option<Usage> {
        Some(Usage {
            output: SUMMARY_TOKENS,
            ..self.usage_when_extending(request, outgoing, usage, self.summary_prompt?)
        })
    }

    /// Returns the usage of a prompt of `size` tokens that extends the harness's previous prompt.
    fn usage_when_extending(
        &self,
        request: &RequestState,
        outgoing: &OutgoingBody,
        usage: Usage,
        size: Tokens,
    ) -> Usage {
        if outgoing.has_own_marks {
            let input = resized(request, usage, size, None).prompt();
            return Usage { input, output: usage.output, ..Usage::default() };
        }
        if request.was_kept_warm() {
            // Other conversations might have kept the system prompt and the tools in the cache.
            return resized(request, usage, size, Some(request.fixed_size().min(usage.cache_read)));
        }
        resized(request, usage, size, would_hit(request, usage).then_some(self.repeated))
    }
}

fn is_cut(request: &RequestState) -> bool {
    request.cut.is_some() && request.may_edit()
}

/// Estimates the size of the prompt after the harness has compacted it, not counting the newest step.
fn size_after_compaction(request: &RequestState) -> Tokens {
    let prompt = &request.received;
    let keeps_words = request.context.harness_compaction.is_some_and(|own| !own.keeps_newest_step);
    let opening = opening_tokens(prompt);
    let words = if keeps_words { opening.max(prompt.sections()[Section::User]) } else { opening };
    request.fixed_size()
        + request.calibration.scaled(words).min(MAX_USER_TOKENS_KEPT)
        + SUMMARY_TOKENS
        + SUMMARY_WRAPPER_TOKENS
}
