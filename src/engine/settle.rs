//! What a reply shows: the true size of the prompt, whether the cache hit, and what it would have cost without pleat.

use pleat_strategies::Tokens;
use serde::{Deserialize, Serialize};

use super::Compaction;
use super::sizing::Anchor;
use super::stall::{Measurement, Stall};
use super::state::ConversationState;
use crate::models::{Lesson, Observation, Sign, Subject, is_plausible, ratio_of};
use crate::tokens::{Section, Sections};
use crate::wire::{Reply, Usage};

/// Providers cache nothing shorter, and round what they cache down to blocks.
const SMALLEST_CACHED: Tokens = 1024;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum MissReason {
    ModelChanged,
    ToolsChanged,
    SystemChanged,
    HistoryRewritten,
    Cut,
    Expired,
    #[serde(other)]
    Unexplained,
}

#[derive(Default)]
pub struct Settlement {
    /// They add up to the size of what was sent.
    pub sections: Sections,
    pub received: Tokens,
    /// What the provider has most likely read from its cache, in case it does not say.
    pub likely_cached: Tokens,
    /// Why the cache missed, and on how many tokens.
    pub miss: Option<(MissReason, Tokens)>,
    /// The usage that the request would have had without pleat, where that differs.
    pub without_pleat: Option<Usage>,
    /// Without pleat it would have been refused.
    pub is_beyond_window: bool,
    /// The key and body of the conversation's new tip, for the store.
    pub tip: Option<(String, String)>,
}

impl Compaction {
    /// `reply` is `None` if the provider did not take the request.
    pub fn settle(&mut self, reply: Option<&Reply>) -> Settlement {
        let usage = reply.and_then(|reply| reply.usage);
        let continued = self.tip().filter(|tip| tip.is_extended_by(&self.sent)).cloned();
        let is_whole =
            !self.received.options.server_holds_history && !reply.is_some_and(|reply| reply.prompt_was_changed);
        let is_accepted = reply.is_some_and(|reply| reply.error.is_none() && !reply.is_empty_overflow());
        self.weigh_refusals(is_accepted);
        let (anchor, stall) = match (usage.filter(|_| is_whole), &continued) {
            (Some(usage), _) => self.calibrate(usage.prompt(), continued.as_ref()),
            (None, Some(tip)) if is_whole => (tip.anchor, tip.stall),
            (None, _) => (continued.as_ref().and_then(|tip| tip.anchor), Stall::default()),
        };
        let has_filled_window = is_whole && is_accepted && reply.is_some_and(|reply| reply.filled_window);
        if let Some(usage) = usage.filter(|_| has_filled_window) {
            let sent = self.sent.tokens() + usage.output;
            self.note(Subject::Window, usage.prompt() + usage.output, Sign::FullWindow, sent);
        }
        self.tell_model(usage.filter(|_| is_whole && is_accepted).map(|usage| usage.prompt()), is_accepted);
        let (size, received) = (self.size(), self.received_size());
        let mut settlement =
            Settlement { sections: self.sent.sections().scaled_to(size), received, ..Settlement::default() };
        settlement.likely_cached = continued.filter(|tip| tip.is_cached).map_or(0, |tip| tip.sent_tokens.min(size));
        let mut tip = self.before.as_ref().map(|thread| thread.tip.clone()).unwrap_or_default();
        if let Some(reply) = reply {
            let is_cached = usage.is_some_and(|usage| usage.cache_read + usage.cache_write > 0);
            settlement.miss = self.miss(usage.filter(|_| reply.reports_cache), size);
            settlement.without_pleat = usage.and_then(|usage| self.usage_without_pleat(usage, received, is_cached));
            let cap = self.received.options.cap.as_ref().map_or(0, |cap| cap.tokens);
            let reserve = |window: Tokens| cap.min(window / 4);
            settlement.is_beyond_window =
                received > size && self.facts.window().is_some_and(|it| received + reserve(it) > it);
            let pressure = self.pressure(size);
            tip = ConversationState {
                scope: self.scope as u64,
                at: self.context.now,
                system: self.sent.fixed_digest(false),
                tools: self.sent.fixed_digest(true),
                sent: (self.sent.items().len(), self.sent.items().last().map_or(0, |entry| entry.chain as u64)),
                sent_tokens: size,
                received_tokens: received,
                anchor,
                stall,
                carried: pressure.carried + pressure.excess(),
                is_cached: is_cached || self.tip().is_some_and(|tip| tip.is_cached),
                ..tip
            };
        }
        tip.lessons.clone_from(&self.lessons);
        tip.lessons_scope = self.scope as u64;
        tip.conversation.clone_from(&self.conversation);
        (tip.items, tip.futile_at) = (self.received.items().len(), self.futile_at);
        tip.streak = tip.streak.saturating_add(self.before.is_some().into());
        settlement.tip = self.remember(tip);
        settlement
    }

    /// An accepted retry confirms what the refusals before it suggested. If even smaller requests were refused, a
    /// vague refusal was not about size.
    fn weigh_refusals(&mut self, is_accepted: bool) {
        let (now, was_retried) = (self.context.now, self.refusals > 1);
        for lesson in self.lessons.iter_mut().filter(|lesson| lesson.at == now) {
            lesson.is_confirmed = is_accepted;
        }
        self.lessons.retain(|it| it.at != now || it.sign != Sign::VagueRefusal || is_accepted || !was_retried);
    }

    fn calibrate(&mut self, billed: Tokens, continued: Option<&ConversationState>) -> (Option<Anchor>, Stall) {
        let sections = self.sent.sections();
        let counted = sections.total();
        let text = counted - sections[Section::Reasoning] - sections[Section::Attachments];
        let before = continued.map(|tip| tip.stall).unwrap_or_default();
        let stall = before.after(Measurement { billed, text, open_reasoning: self.sent.open_reasoning() });
        if let Some(window) = stall.window(self.context.model.server().cuts_silently()) {
            self.note(Subject::Window, window, Sign::FlatUsage, counted);
            return (None, Stall::default());
        }
        if stall.has_just_stalled(before) || !is_plausible(billed, counted) {
            return (continued.and_then(|tip| tip.anchor), stall);
        }
        self.sizing.anchor = Some(Anchor { billed, counted });
        (self.sizing.anchor, stall)
    }

    fn tell_model(&self, billed: Option<Tokens>, is_accepted: bool) {
        let (context, sections) = (&self.context, self.sent.sections());
        let mut lessons: Vec<Lesson> = self.lessons.iter().filter(|it| it.at == context.now).cloned().collect();
        for lesson in &mut lessons {
            let is_own_proof = lesson.sign == Sign::FlatUsage && context.model.server().cuts_silently();
            lesson.is_confirmed |= is_own_proof || lesson.sign == Sign::FullWindow;
            tracing::warn!("{}: {lesson}; see `pleat models`", context.model.key.escape_debug());
        }
        let accepted = [
            (Subject::Window, billed.unwrap_or(0)),
            (Subject::Bytes, self.sent.body.len() as u64),
            (Subject::Images, self.sent.load().attachments.count),
            (Subject::CacheMarks, self.added_marks.into()),
        ];
        // An attachment's price is a guess that says nothing about the tokenizer.
        let is_sample =
            |anchor: &Anchor| Some(anchor.billed) == billed && sections[Section::Attachments] * 10 < anchor.counted;
        let ratio = self.sizing.anchor.filter(is_sample).and_then(|anchor| ratio_of(anchor.billed, anchor.counted));
        context.model.observe(&Observation {
            viewpoint: context.viewpoint(&[]),
            conversation: &self.conversation,
            lessons: &lessons,
            accepted: if is_accepted { &accepted } else { &[] },
            ratio: ratio.map(|ratio| (ratio, &self.facts.counter)),
        });
        if context.model.has_news() {
            context.model.sync(context.now);
        }
    }

    /// `usage` is `None` if it has no figure for the cache. A changed prefix is a break even then.
    fn miss(&self, usage: Option<Usage>, size: Tokens) -> Option<(MissReason, Tokens)> {
        let latest = || self.engine.latest.get(&self.root()).filter(|_| self.received.items().len() > 1);
        let is_latest = |thread: &std::sync::Arc<super::Remembered>| {
            self.before.as_ref().is_some_and(|it| it.tip.at >= thread.tip.at)
        };
        let rewritten = latest().filter(|thread| {
            !is_latest(thread) && (self.before.is_none() || thread.tip.conversation == self.conversation)
        });
        let last =
            rewritten.as_ref().or(self.before.as_ref()).map(|thread| &thread.tip).filter(|tip| tip.sent_tokens > 0)?;
        let expected = last.sent_tokens.min(size);
        let missed = usage.map(|usage| expected.saturating_sub(usage.cache_read));
        let is_felt = missed.is_some_and(|missed| expected >= SMALLEST_CACHED && missed > (expected / 10).max(256));
        let reason = match self.harness_change(last) {
            Some(reason) => reason,
            None if rewritten.is_some() && self.made.is_none() => MissReason::HistoryRewritten,
            None if !last.is_extended_by(&self.sent) => MissReason::Cut,
            None if !is_felt || !last.is_cached => return None,
            None if self.context.now - last.at > self.cache_lifetime().min(5 * crate::runtime::MINUTE) => {
                MissReason::Expired
            }
            None => MissReason::Unexplained,
        };
        // A fork or a rewind looks like a rewrite, but costs nothing.
        (reason != MissReason::HistoryRewritten || is_felt).then_some((reason, missed.unwrap_or(0)))
    }

    fn harness_change(&self, last: &ConversationState) -> Option<MissReason> {
        let changes = [
            (last.scope != self.scope as u64, MissReason::ModelChanged),
            (last.tools != self.sent.fixed_digest(true), MissReason::ToolsChanged),
            (last.system != self.sent.fixed_digest(false), MissReason::SystemChanged),
        ];
        changes.into_iter().find_map(|(has_changed, reason)| has_changed.then_some(reason))
    }

    /// The harness alone would have sent everything, and read from the cache all that it sent the time before.
    fn usage_without_pleat(&self, usage: Usage, received: Tokens, is_cached: bool) -> Option<Usage> {
        let prompt = (usage.prompt() + received).saturating_sub(self.size());
        if self.added_marks {
            return Some(Usage { input: prompt, output: usage.output, ..Usage::default() });
        }
        self.cut.as_ref().filter(|_| self.may_edit())?;
        let would_hit = |tip: &&ConversationState| {
            let did_hit = usage.cache_read * 2 >= tip.sent_tokens || !tip.is_extended_by(&self.sent);
            let is_warm = self.context.now - tip.at <= self.cache_lifetime();
            (is_cached || tip.is_cached) && did_hit && is_warm && self.harness_change(tip).is_none()
        };
        let cache_read = self.tip().filter(would_hit).map_or(usage.cache_read, |tip| tip.received_tokens).min(prompt);
        let cache_write = if usage.cache_write > 0 { prompt - cache_read } else { 0 };
        let cache_write_long = if usage.cache_write_long > 0 { cache_write } else { 0 };
        Some(Usage { input: prompt - cache_read - cache_write, cache_read, cache_write, cache_write_long, ..usage })
    }
}
