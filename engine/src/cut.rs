//! A cut: a plan that is in force for a history, in the form in which it is stored.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use bytes::Bytes;
use parking_lot::Mutex;
use pleat_strategies::{Plan, Summary, Tokens};
use serde::{Deserialize, Serialize};

use crate::recall::Fill;
use pleat_wire::json::Span;
use pleat_wire::prompt::{Digest, Entry, Prompt, link};
use pleat_wire::time::{DAY, Millis};

/// The version of the stored form. The store's migration rewrites cuts of earlier versions.
const FORMAT: u32 = 3;

#[derive(Default, Serialize, Deserialize)]
pub struct Cut {
    pub(crate) format: u32,
    pub conversation: String,
    /// The strategy that made the plan, and when. Cuts from earlier releases have neither.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) strategy: Option<Arc<str>>,
    #[serde(default)]
    pub(crate) made_at: Millis,
    /// The hash of the model's replies in the request that made the cut. It tells the branches of a fork apart.
    #[serde(default)]
    pub(crate) replies: u32,
    /// The key of the whole request that made the cut.
    pub(crate) origin: Digest,
    /// Rises with each cut of a conversation, so that a later cut outranks an earlier one of the same items.
    pub generation: i64,
    /// The number of leading items that the cut depends on, and the key of those items.
    pub covers: usize,
    pub(crate) prefix: Digest,
    /// The window or budget that the cut was made for, if one was known.
    pub(crate) ceiling: Option<Tokens>,
    /// `ceiling` came from a lesson. The cut stops applying when that lesson is voided, even if no other window is
    /// known.
    #[serde(default)]
    pub(crate) is_for_lesson: bool,
    /// The cut continues one that was made for another model, so this model's trigger may see no need for it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_carried_over: bool,
    pub plan: Plan,
    /// The items whose reasoning is left out. Later cuts never restore it.
    pub unreasoned: Vec<Range<usize>>,
    /// The items whose citations are left out, because the cited sources may have been removed or moved.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub uncited: Vec<Range<usize>>,
    /// The plan's edits that answer a call of the recall tool.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub fills: Vec<Fill>,
    /// The summary in the plan. The next summary builds on it.
    pub summary: Option<Summary>,
    #[serde(skip)]
    pub(crate) rendered: Mutex<Option<Arc<RenderedItems>>>,
    #[serde(skip)]
    pub(crate) saved_at: AtomicI64,
}

/// A cut's items as they were last rendered, so that the next request need not decode them again.
pub(crate) struct RenderedItems {
    /// The hash of the bytes of the history that these items were rendered from.
    pub spelling: u64,
    /// The items of the JSON array, to be joined with commas.
    pub items: Vec<RenderedItem>,
}

pub(crate) enum RenderedItem {
    /// A span of the received request, relative to the start of its first item.
    Kept(Span),
    Written(Bytes),
}

/// The parts from which a new cut is made.
#[derive(Clone, Default)]
pub(crate) struct CutContent {
    pub strategy: Option<Arc<str>>,
    pub is_carried_over: bool,
    pub plan: Plan,
    pub unreasoned: Vec<Range<usize>>,
    pub uncited: Vec<Range<usize>>,
    pub fills: Vec<Fill>,
    pub summary: Option<Summary>,
}

/// A cut as the store holds it.
pub struct CutRow {
    /// The key of the whole request that made the cut.
    pub origin: Digest,
    pub generation: i64,
    /// The key of the history that the cut depends on.
    pub prefix: Digest,
    /// The window that the cut was made for.
    pub ceiling: Option<Tokens>,
    pub body: String,
}

/// Formats a key as the store writes it.
pub fn hex(key: Digest) -> String {
    format!("{key:032x}")
}

impl Cut {
    /// Returns a cut in the current format that leaves out nothing.
    pub(crate) fn blank() -> Self {
        Self { format: FORMAT, ..Self::default() }
    }

    pub fn parse(body: &str) -> Option<Self> {
        let cut: Self = serde_json::from_str(body).ok().filter(|cut: &Self| cut.format == FORMAT)?;
        // A very old time: the cut is in the store, but its next use must renew it there.
        cut.saved_at.store(1, Relaxed);
        Some(cut)
    }

    pub(crate) fn id(&self) -> Digest {
        link(self.origin, self.generation as Digest)
    }

    /// The number of leading items that the cut changes. This can exceed `covers`, because reasoning and citations are
    /// also left out of later items.
    pub(crate) fn reach(&self) -> usize {
        self.unreasoned.iter().chain(&self.uncited).map(|items| items.end).fold(self.covers, usize::max)
    }

    /// Whether a strategy has shortened the history. Other cuts only remove attachments or reasoning, or fill in text.
    pub(crate) fn is_for_size(&self) -> bool {
        !self.plan.gaps.is_empty() || (self.strategy.is_some() && self.plan.covers() > 0)
    }

    /// Whether the cut was made in this scope, for a history that `prompt` starts with.
    pub(crate) fn is_for(&self, scope: Digest, prompt: &Prompt) -> bool {
        prompt.chain(self.covers).is_some_and(|chain| scope ^ chain == self.prefix)
    }

    pub(crate) fn content(&self) -> CutContent {
        CutContent {
            strategy: self.strategy.clone(),
            is_carried_over: self.is_carried_over,
            plan: self.plan.clone(),
            unreasoned: self.unreasoned.clone(),
            uncited: self.uncited.clone(),
            fills: self.fills.clone(),
            summary: self.summary.clone(),
        }
    }

    pub(crate) fn is_same_as(&self, other: &Self) -> bool {
        self.plan == other.plan
            && self.strategy == other.strategy
            && self.unreasoned == other.unreasoned
            && self.uncited == other.uncited
            && self.fills == other.fills
            && self.ceiling == other.ceiling
    }

    /// Whether to write the cut to the store again. Stored cuts expire when they go unused, and the store may have been
    /// down when this one was made.
    pub(crate) fn needs_saving(&self, now: Millis) -> bool {
        now - self.saved_at.load(Relaxed) > DAY
    }

    pub(crate) fn mark_saved(&self, now: Millis) {
        self.saved_at.store(now, Relaxed);
    }

    pub(crate) fn row(&self) -> CutRow {
        let Self { origin, generation, prefix, ceiling, .. } = *self;
        CutRow { origin, generation, prefix, ceiling, body: serde_json::to_string(self).unwrap_or_default() }
    }

    /// The approximate size of the cut in memory, including its rendered items.
    pub(crate) fn memory_bytes(&self) -> usize {
        let pieces =
            self.plan.gaps.iter().map(|gap| gap.note.len()).chain(self.plan.edits.iter().map(|edit| edit.text.len()));
        let of_item = |item: &RenderedItem| match item {
            RenderedItem::Kept(_) => size_of_val(item),
            RenderedItem::Written(bytes) => size_of_val(item) + bytes.len(),
        };
        let rendered: usize = self.rendered.lock().iter().flat_map(|rendered| &rendered.items).map(of_item).sum();
        let summary = self.summary.as_ref().map_or(0, |summary| 2 * summary.text.len());
        500 + 80 * pieces.sum::<usize>() + rendered + summary
    }
}

impl CutContent {
    /// Leaves out all reasoning from the item `first` on. Returns true if any of it was still being sent.
    pub fn void_reasoning(&mut self, prompt: &Prompt, first: usize) -> bool {
        void(&mut self.unreasoned, prompt, first, |entry| entry.has_reasoning)
    }

    pub fn void_citations(&mut self, prompt: &Prompt, first: usize) {
        void(&mut self.uncited, prompt, first, |entry| entry.has_citations);
    }
}

/// Extends `voided` to cover the items from `first` to the last one for which `has` is true. Returns false if all such
/// items were covered already.
fn void(voided: &mut Vec<Range<usize>>, prompt: &Prompt, first: usize, has: fn(&Entry) -> bool) -> bool {
    let is_sent = |index: &usize| has(&prompt.items()[*index]) && !voided.iter().any(|items| items.contains(index));
    let Some(last) = (first..prompt.items().len()).rfind(is_sent) else { return false };
    let end = voided.iter().map(|items| items.end).fold(last + 1, usize::max);
    let start = voided.iter().filter(|items| items.end >= first).map(|items| items.start).fold(first, usize::min);
    voided.retain(|items| items.end < first);
    voided.push(start..end);
    true
}
