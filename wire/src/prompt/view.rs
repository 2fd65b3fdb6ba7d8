//! A parsed request, and its items.

use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use parking_lot::{MappedMutexGuard, MutexGuard};

use super::digest::{Digest, link};
use super::fingerprint::{Entry, Fingerprint, ItemCounts, RunningTotals, spell};
use super::item::DecodedItem;
use crate::json::{Field, Json, Object, Span};
use crate::tokens::{Counter, Sections};
use crate::{Api, Message, Options};

/// Counting or rendering more bytes than this is slow work, which a server keeps off its I/O threads.
pub const LITTLE_WORK: usize = 48 * 1024;
/// Decoding is faster than counting, so it counts as slow work only from this size on.
pub(super) const LITTLE_DECODING: usize = 4 * LITTLE_WORK;
/// How many of the last items may change in the next request, because cache marks move within them.
const UNSETTLED_ITEMS: usize = 3;

/// A prefix of a history that the next request will most likely repeat byte for byte.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct StablePrefix {
    entries: usize,
    spelling: u64,
}

/// A history that the next request is known to start with, byte for byte, because pleat itself built that request.
#[derive(Clone)]
pub struct KnownPrefix(pub(super) Arc<Fingerprint>);

#[derive(Clone)]
pub struct Prompt {
    pub api: Api,
    pub body: Bytes,
    pub options: Options,
    pub counter: Counter,
    pub preamble: Vec<Arc<DecodedItem>>,
    /// How many leading entries make up the system prompt.
    pub lead: usize,
    /// How many leading entries an earlier request also had.
    pub repeated: usize,
    /// The name and the value of each top-level field.
    pub(super) fields: Vec<(Span, Span)>,
    /// This and `decoded` can extend beyond `length` in a prompt made by [`Prompt::earlier`].
    pub(super) fingerprint: Arc<Fingerprint>,
    pub(super) decoded: Arc<[OnceLock<Arc<DecodedItem>>]>,
    pub(super) length: usize,
    pub(super) derived: Derived,
}

/// Values that are computed lazily, once for each request.
#[derive(Clone, Default)]
pub(super) struct Derived {
    pub sections: OnceLock<Sections>,
    pub overhead: OnceLock<Sections>,
    /// The hashes of the system prompt and of the tools.
    fixed_digests: OnceLock<[u64; 2]>,
    totals: OnceLock<RunningTotals>,
}

pub(super) fn object<'a>(body: &'a [u8], fields: &[(Span, Span)]) -> Object<'a> {
    let field = |(key, value): &(Span, Span)| {
        let key = Json::at(body, key.clone());
        Field { name: key.text(), key, value: Json::at(body, value.clone()) }
    };
    Object { fields: fields.iter().map(field).collect() }
}

impl Prompt {
    pub fn object(&self) -> Object<'_> {
        object(&self.body, &self.fields)
    }

    /// The whole history, with its leading system messages.
    pub fn entries(&self) -> &[Entry] {
        &self.fingerprint.entries[..self.length]
    }

    /// The history after the system prompt. Plans count items from here.
    pub fn items(&self) -> &[Entry] {
        &self.entries()[self.lead..]
    }

    /// The hash of the first `items` items; `None` if there are fewer.
    pub fn chain(&self, items: usize) -> Option<Digest> {
        Some(self.items().get(items.checked_sub(1)?)?.chain)
    }

    /// The JSON of one of this request's entries.
    pub fn json(&self, entry: &Entry) -> Json<'_> {
        Json::at(&self.body, entry.span())
    }

    /// The decoded message of one of this request's entries.
    pub fn message(&self, entry: &Entry) -> &Message {
        &self.decoded(entry).message
    }

    /// Whether decoding all of these entries would be slow work.
    pub fn is_slow_to_decode(&self, entries: &[Entry]) -> bool {
        let undecoded = entries.iter().filter(|entry| self.if_decoded(entry).is_none());
        undecoded.map(|entry| entry.span().len()).sum::<usize>() > LITTLE_DECODING
    }

    /// Identifies the first `entries` entries by their bytes. Returns `None` for zero, or for more than there are.
    pub fn prefix(&self, entries: usize) -> Option<StablePrefix> {
        let last = self.entries().get(entries.checked_sub(1)?)?;
        let unmatched = self.entries().get(self.fingerprint.first_matched).filter(|first| first.index <= last.index);
        let lead = self.entries()[0].span().start..unmatched.map_or(last.span().end, |first| first.span().start);
        Some(StablePrefix { entries, spelling: spell(last.spelling, &self.body[lead]) })
    }

    /// The whole history, for a later body that begins with this one's bytes up to the end of its last item.
    pub fn as_prefix(&self) -> Option<KnownPrefix> {
        (self.length == self.fingerprint.entries.len()).then(|| KnownPrefix(self.fingerprint.clone()))
    }

    pub fn settled(&self) -> Option<StablePrefix> {
        self.prefix(self.length.checked_sub(UNSETTLED_ITEMS)?)
    }

    /// The offset at which a prefix ends in this body, or `None` if the body does not start with it.
    pub fn end_of(&self, prefix: StablePrefix) -> Option<usize> {
        (self.prefix(prefix.entries)? == prefix).then(|| self.entries()[prefix.entries - 1].span().end)
    }

    /// The preamble and all entries, decoded, in prompt order.
    pub fn all(&self) -> impl Iterator<Item = &DecodedItem> {
        self.preamble.iter().map(Arc::as_ref).chain(self.entries().iter().map(|entry| self.decoded(entry)))
    }

    /// The system prompt and the tools.
    pub fn fixed(&self) -> impl Iterator<Item = &DecodedItem> {
        self.all().take(self.preamble.len() + self.lead)
    }

    /// The hash of the tools, or of the system prompt. It is 0 if there are none.
    pub fn fixed_digest(&self, of_tools: bool) -> u64 {
        let hash = |of_tools: bool| {
            let chosen = self.fixed().filter(|decoded| decoded.message.tools.is_empty() != of_tools);
            chosen.fold(0, |chain, decoded| link(chain, decoded.meaning())) as u64
        };
        self.derived.fixed_digests.get_or_init(|| [false, true].map(hash))[usize::from(of_tools)]
    }

    pub fn load(&self) -> RunningTotals {
        *self.derived.totals.get_or_init(|| {
            let history = self.entries().last().map(Entry::totals).unwrap_or_default();
            self.fixed().fold(history, |totals, decoded| totals.with(&decoded.message))
        })
    }

    pub(super) fn decoded(&self, entry: &Entry) -> &DecodedItem {
        self.decoded[entry.index as usize].get_or_init(|| {
            let bytes = &self.body[entry.span()];
            let tokenised =
                (entry.index as usize).checked_sub(self.lead).and_then(|item| self.counts().tokenised(item));
            Arc::new(DecodedItem::new(self.api.dialect().read_item(Json::new(bytes)), bytes.len(), tokenised))
        })
    }

    pub(super) fn if_decoded(&self, entry: &Entry) -> Option<&DecodedItem> {
        self.decoded[entry.index as usize].get().map(Arc::as_ref)
    }

    /// The counts by this request's own counter.
    pub(super) fn counts(&self) -> MappedMutexGuard<'_, ItemCounts> {
        MutexGuard::map(self.fingerprint.counts.lock(), |counts| &mut counts[0])
    }
}
