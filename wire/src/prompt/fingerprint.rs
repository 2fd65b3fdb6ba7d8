//! A history's fingerprint: the hashes, offsets and counts that pleat remembers of it. It takes about 120 bytes for
//! each item, and holds no text.

use parking_lot::Mutex;
use pleat_strategies::{AttachmentLoad, Role};
use twox_hash::XxHash3_64;

use super::digest::{Digest, link};
use super::item::DecodedItem;
use crate::Message;
use crate::json::Span;
use crate::tokens::{Counter, PackedSections, Sections, Tokenised, narrow};

/// How many sets of counts are kept, because a harness may alternate between models with different tokenizers.
const MAX_COUNTERS: usize = 2;

/// One message of a history, or several elements that are inseparable.
#[derive(Clone, Copy)]
pub struct Entry {
    pub(super) index: u32,
    start: u32,
    end: u32,
    /// A hash of the conversation's meaning up to this entry, excluding the leading system messages.
    pub chain: Digest,
    /// A short hash of only the model's replies up to this entry, or 0 before the first. It is unaffected by changes
    /// that a harness makes to its own messages. It is stored.
    pub replies: u32,
    /// A short hash of this item's own meaning. It is stored.
    pub meaning: u16,
    /// A hash of the history's bytes up to this entry, excluding the leading system messages. It is valid only within
    /// this process.
    pub spelling: u64,
    pub role: Role,
    pub has_reasoning: bool,
    pub has_citations: bool,
    /// Whether the item holds a call or a call's result.
    pub has_call: bool,
    /// Whether the item is only reasoning, so that a later request may add the element that it belongs to.
    pub(super) is_incomplete: bool,
    /// This and the next three fields are running totals, excluding the leading system messages.
    attachments: u32,
    attachment_bytes: u32,
    marks: u32,
    cache_lifetime_secs: u32,
}

/// A prompt's totals other than tokens.
#[derive(Clone, Copy, Default)]
pub struct RunningTotals {
    pub attachments: AttachmentLoad,
    pub marks: usize,
    pub cache_lifetime_secs: Option<u64>,
}

/// A history's entries, with the counts that requests have needed so far.
pub(super) struct Fingerprint {
    pub entries: Vec<Entry>,
    /// The first entry without a system role. A later request is matched from there on, so that a changing date in its
    /// system prompt does not prevent a match.
    pub first_matched: usize,
    /// The counts under each counter, most recently used first.
    pub counts: Mutex<Vec<ItemCounts>>,
}

/// The token counts of a prefix of the items after the system prompt.
pub(super) struct ItemCounts {
    pub counter: u64,
    /// For each item, the running sum and the end of the item's numbers in `tokenised`.
    sums: Vec<(PackedSections, u32)>,
    tokenised: Vec<u32>,
}

/// Continues the hash of a history's bytes. Every byte of every request passes through this, so it is fast rather than
/// cryptographic. The first seed is secret, and differs between clients.
pub(super) fn spell(seed: u64, bytes: &[u8]) -> u64 {
    XxHash3_64::oneshot_with_seed(seed, bytes)
}

impl RunningTotals {
    pub(super) fn with(self, message: &Message) -> Self {
        Self {
            attachments: self.attachments + message.attachments(),
            marks: self.marks + message.marks.len(),
            cache_lifetime_secs: self.cache_lifetime_secs.max(message.cache_lifetime_secs()),
        }
    }
}

impl Entry {
    pub(super) fn after(previous: Option<&Self>, span: Span, spelling: u64, item: &DecodedItem) -> Self {
        let message = &item.message;
        let (chain, totals) = previous.map(|it| (it.chain, it.totals())).unwrap_or_default();
        let is_lead = chain == 0 && message.role == Role::System;
        let (chain, totals) = if is_lead { (0, totals) } else { (link(chain, item.meaning()), totals.with(message)) };
        let replies = previous.map_or(0, |previous| previous.replies);
        let with_reply = || link(replies.into(), item.meaning()) as u32;
        Self {
            replies: if message.role == Role::Assistant { with_reply() } else { replies },
            index: previous.map_or(0, |previous| previous.index + 1),
            start: span.start as u32,
            end: span.end as u32,
            chain,
            meaning: item.meaning() as u16,
            spelling,
            role: message.role,
            has_reasoning: message.has_reasoning(),
            has_citations: message.has_citations,
            has_call: message.blocks.iter().any(|block| block.call.is_some()),
            is_incomplete: message.blocks.is_empty(),
            attachments: narrow(totals.attachments.count),
            attachment_bytes: narrow(totals.attachments.bytes),
            marks: narrow(totals.marks as u64),
            cache_lifetime_secs: narrow(totals.cache_lifetime_secs.unwrap_or(0)),
        }
    }

    /// The entry's span in its request's body.
    pub fn span(&self) -> Span {
        self.start as usize..self.end as usize
    }

    pub(super) fn totals(&self) -> RunningTotals {
        RunningTotals {
            attachments: AttachmentLoad { count: self.attachments.into(), bytes: self.attachment_bytes.into() },
            marks: self.marks as usize,
            cache_lifetime_secs: Some(self.cache_lifetime_secs.into()).filter(|&secs| secs > 0),
        }
    }
}

impl Fingerprint {
    /// The entries from which a later request is matched.
    fn matched(&self) -> &[Entry] {
        &self.entries[self.first_matched..]
    }

    /// How many of the matched entries `history` starts with, byte for byte, and the offset at which they end in it.
    pub fn shared_with(&self, history: &[u8], mut seed: u64) -> (usize, usize) {
        let (entries, origin) = self.complete();
        let mut shared = (0, 0);
        for entry in entries {
            let end = (entry.end - origin) as usize;
            if history.get(shared.1..end).is_none_or(|bytes| spell(seed, bytes) != entry.spelling) {
                break;
            }
            seed = entry.spelling;
            shared = (shared.0 + 1, end);
        }
        shared
    }

    /// Like [`Self::shared_with`], for a history that is known to start with all the entries.
    pub fn shared_whole(&self) -> (usize, usize) {
        let (entries, origin) = self.complete();
        (entries.len(), entries.last().map_or(0, |last| (last.end - origin) as usize))
    }

    /// The matched entries that no later element can extend, and the offset of the first.
    fn complete(&self) -> (&[Entry], u32) {
        let entries = self.matched();
        let is_incomplete = entries.last().is_some_and(|last| last.is_incomplete);
        (&entries[..entries.len() - usize::from(is_incomplete)], entries.first().map_or(0, |first| first.start))
    }

    /// How many entries follow the `shared` ones.
    pub fn unshared(&self, shared: usize) -> usize {
        self.matched().len() - shared
    }

    /// The first `shared` matched entries, renumbered for a request in which they begin at entry `index` and byte
    /// `start`.
    pub fn moved(&self, shared: usize, index: usize, start: usize) -> impl Iterator<Item = Entry> {
        let origin = self.matched().first().map_or(0, |first| first.start);
        let moved = move |offset: u32| offset - origin + start as u32;
        let placed = self.matched()[..shared].iter().zip(index as u32..);
        placed.map(move |(entry, index)| Entry { index, start: moved(entry.start), end: moved(entry.end), ..*entry })
    }

    /// The counts of the `shared` entries, with those of `counter` first.
    pub fn shared_counts(&self, shared: usize, counter: &Counter) -> Vec<ItemCounts> {
        let items = shared - self.matched()[..shared].partition_point(|entry| entry.chain == 0);
        let known = self.counts.lock();
        let own = known.iter().find(|counts| counts.counter == counter.id());
        let own = own.map_or_else(|| ItemCounts::new(counter), |counts| counts.first(items));
        let others = known.iter().filter(|counts| counts.counter != counter.id()).map(|counts| counts.first(items));
        [own].into_iter().chain(others).take(MAX_COUNTERS).collect()
    }

    /// The fingerprint's approximate size in memory once it has been counted.
    pub fn memory_bytes(&self) -> usize {
        const USUAL_NUMBERS: usize = 4;
        let counts = size_of::<(PackedSections, u32)>() + USUAL_NUMBERS * size_of::<u32>();
        500 + self.entries.len() * (size_of::<Entry>() + self.counts.lock().len() * counts)
    }
}

impl ItemCounts {
    /// Spare capacity for the items of one more request, so that counting them needs no reallocation.
    const SPARE: usize = 16;

    pub fn new(counter: &Counter) -> Self {
        Self { counter: counter.id(), sums: Vec::new(), tokenised: Vec::new() }
    }

    pub fn len(&self) -> usize {
        self.sums.len()
    }

    /// The sum over the first `items` items, or over as many of them as have been counted.
    pub fn sum(&self, items: usize) -> Sections {
        self.up_to(items).0.into()
    }

    pub fn tokenised(&self, item: usize) -> Option<Tokenised> {
        Some(self.tokenised.get(self.up_to(item).1 as usize..self.sums.get(item)?.1 as usize)?.into())
    }

    pub fn push(&mut self, sections: Sections, tokenised: &[u32]) {
        let mut sum = self.sum(self.len());
        sum += sections;
        self.tokenised.extend_from_slice(tokenised);
        self.sums.push((sum.into(), self.tokenised.len() as u32));
    }

    fn up_to(&self, items: usize) -> (PackedSections, u32) {
        items.min(self.len()).checked_sub(1).map(|last| self.sums[last]).unwrap_or_default()
    }

    fn first(&self, items: usize) -> Self {
        fn with_room<T: Copy>(values: &[T], spare: usize) -> Vec<T> {
            let mut copy = Vec::with_capacity(values.len() + spare);
            copy.extend_from_slice(values);
            copy
        }
        Self {
            counter: self.counter,
            sums: with_room(&self.sums[..items.min(self.len())], Self::SPARE),
            tokenised: with_room(&self.tokenised[..self.up_to(items).1 as usize], 4 * Self::SPARE),
        }
    }
}
