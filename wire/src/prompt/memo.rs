//! Remembers the fingerprints of recent histories, so that only the new part of a request is parsed and counted.
//!
//! A hash shows that a request begins with the entries of a remembered one. Each later item is looked up among the
//! recently decoded ones. Neither shortcut can change a request's meaning or its count.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use twox_hash::XxHash3_128;

use super::fingerprint::{Entry, Fingerprint, ItemCounts, spell};
use super::item::DecodedItem;
use super::scan::{EarlierHistory, Scan, Scanner, Unreadable, may_have_too_many_values};
use super::view::{Derived, KnownPrefix, LITTLE_WORK, Prompt, object};
use crate::cache::{self, Cache, LargeValues};
use crate::json::{Json, Span};
use crate::tokens::Counter;
use crate::{Api, Message};

/// Scanning is faster than counting, so it counts as slow work only from this size on.
const LITTLE_SCANNING: usize = 8 * LITTLE_WORK;
/// Harnesses usually rewrite at most this many items at the end of a history.
const REWRITTEN_ITEMS: usize = 16;
/// The limit on the cache of decoded items. They serve only the next few requests, so more memory would not help.
const MAX_ITEM_BYTES: u64 = 8 << 20;
/// How long an unused fingerprint is kept. The provider's cache has expired by then, which costs far more than parsing
/// the history again.
const LIFETIME: Duration = Duration::from_hours(2);

/// The memory of recent histories. Clones share it.
#[derive(Clone)]
pub struct Memo {
    fingerprints: LargeValues<u64, Arc<Fingerprint>>,
    /// System prompts and tools have their own cache, so that a long history cannot evict them.
    fixed: Cache<ItemKey, Arc<DecodedItem>>,
    items: Cache<ItemKey, Arc<DecodedItem>>,
    seed: u64,
}

/// The hash of an item's bytes, its counter, its API, and its field if it is part of the preamble.
type ItemKey = (u128, u64, Api, &'static str);

/// A history's entries while they are being assembled.
struct Entries {
    entries: Vec<Entry>,
    decoded: Vec<OnceLock<Arc<DecodedItem>>>,
    /// How many leading entries an earlier request also had.
    repeated: usize,
}

impl Memo {
    pub fn new(bytes: u64) -> Self {
        let item_bytes = (bytes / 8).min(MAX_ITEM_BYTES);
        let decoded = |bytes: u64| cache::of_bytes(bytes, |item: &Arc<DecodedItem>| item.memory_bytes());
        Self {
            fingerprints: LargeValues::new(bytes - bytes / 8 - item_bytes, LIFETIME),
            fixed: decoded(bytes / 8),
            items: decoded(item_bytes),
            seed: RandomState::new().hash_one(()),
        }
    }

    /// One client's part of the memo, so that response times reveal nothing about what another client has sent. A
    /// client without a name uses the memo itself.
    pub fn of(&self, client: &str) -> Self {
        Self { seed: if client.is_empty() { self.seed } else { spell(self.seed, client.as_bytes()) }, ..self.clone() }
    }

    /// Reads the top level of a request, and finds where its new items lie.
    pub fn scan(&self, api: Api, body: Bytes) -> Result<Scan, Unreadable> {
        self.scanner(api, usize::MAX).scan(body)?.ok_or(Unreadable::TooComplex)
    }

    /// Like [`Memo::scan`], but returns `None` if the scan would be slow. A `known` prefix is not hashed again.
    pub fn scan_if_quick(
        &self,
        api: Api,
        body: Bytes,
        known: Option<&KnownPrefix>,
    ) -> Result<Option<Scan>, Unreadable> {
        let scanner = Scanner { known, ..self.scanner(api, LITTLE_SCANNING) };
        if may_have_too_many_values(&body) { Ok(None) } else { scanner.scan(body) }
    }

    /// Decodes the new items of a request that this memo has scanned, and remembers its history.
    pub fn read(&self, scan: Scan, counter: &Counter) -> Arc<Prompt> {
        let (Entries { entries, decoded, repeated }, counts) = self.read_history(&scan, counter);
        let Scan { api, body, options, fields, history } = scan;
        let request = object(&body, &fields);
        let present = api.profile().preamble_fields.iter().filter(|name| request.get(name).is_present());
        let preamble = present.map(|&name| {
            let bytes = request.get(name).bytes;
            let key = self.key(api, name, bytes, counter);
            decode(&self.fixed, key, bytes, |value| api.dialect().read_preamble(name, value)).0
        });
        let preamble = preamble.collect();

        let (length, lead) = (entries.len(), entries.partition_point(|entry| entry.chain == 0));
        let first_matched = history.system.len();
        let fingerprint = Arc::new(Fingerprint { entries, first_matched, counts: Mutex::new(counts) });
        // If a leading system item turned out to be part of the history, later entries depend on it and cannot be
        // reused.
        if lead >= first_matched {
            self.remember(&fingerprint, &history.keys, history.earlier);
        }
        Arc::new(Prompt {
            api,
            options,
            counter: counter.clone(),
            preamble,
            lead,
            repeated,
            fields,
            fingerprint,
            decoded: decoded.into(),
            length,
            derived: Derived::default(),
            body,
        })
    }

    fn scanner(&self, api: Api, max_new_bytes: usize) -> Scanner<'_> {
        Scanner { api, seed: self.seed, remembered: &self.fingerprints, known: None, max_new_bytes }
    }

    fn read_history(&self, scan: &Scan, counter: &Counter) -> (Entries, Vec<ItemCounts>) {
        let Scan { api, body, history, .. } = scan;
        let length = history.system.len() + history.earlier.as_ref().map_or(0, |it| it.shared) + history.new.len();
        let mut read =
            Entries { entries: Vec::with_capacity(length), decoded: Vec::with_capacity(length), repeated: 0 };
        let decoded = |cache: &Cache<ItemKey, Arc<DecodedItem>>, span: &Span| {
            let bytes = &body[span.clone()];
            decode(cache, self.key(*api, "", bytes, counter), bytes, |item| api.dialect().read_item(item))
        };
        history.system.iter().for_each(|span| read.push(span.clone(), 0, decoded(&self.fixed, span)));

        let mut counts = None;
        let mut unread = Vec::new();
        if let Some(EarlierHistory { fingerprint, shared, .. }) = &history.earlier {
            let moved = fingerprint.moved(*shared, read.entries.len(), history.start);
            // Leading system messages stay out of the hash chain, so after them the earlier entries' hashes still hold.
            if read.entries.last().is_none_or(|system| system.chain == 0) {
                read.repeated += if read.repeated == read.entries.len() { *shared } else { 0 };
                read.entries.extend(moved);
                read.decoded.resize_with(read.entries.len(), OnceLock::new);
                counts = Some(fingerprint.shared_counts(*shared, counter));
            } else {
                unread.extend(moved.map(|entry| entry.span()));
            }
        }
        let shared = read.entries[history.system.len()..].last();
        let (mut spelling, mut end) = shared.map_or((self.seed, history.start), |it| (it.spelling, it.span().end));
        for span in unread.iter().chain(&history.new) {
            (spelling, end) = (spell(spelling, &body[end..span.end]), span.end);
            read.push(span.clone(), spelling, decoded(&self.items, span));
        }
        (read, counts.unwrap_or_else(|| vec![ItemCounts::new(counter)]))
    }

    /// Stores a fingerprint under a key that samples the history before the items that a harness may rewrite. If those
    /// items are most of the history, the key is from its middle, because parsing all of it again then costs little
    /// more.
    fn remember(&self, fingerprint: &Arc<Fingerprint>, keys: &[(usize, u64)], earlier: Option<EarlierHistory>) {
        let entries = &fingerprint.entries[fingerprint.first_matched..];
        let (Some(first), Some(last)) = (entries.first(), entries.last()) else { return };
        let unsettled = &entries[entries.len().saturating_sub(REWRITTEN_ITEMS)];
        let settled_bytes =
            unsettled.span().start.max(first.span().start.midpoint(last.span().end)) - first.span().start;
        let Some(&(_, key)) = keys.iter().rfind(|(offset, _)| *offset <= settled_bytes) else { return };
        let outgrown = earlier.filter(|it| it.key != key && it.fingerprint.unshared(it.shared) <= REWRITTEN_ITEMS);
        outgrown.into_iter().for_each(|earlier| self.fingerprints.remove(&earlier.key));
        self.fingerprints.insert(key, fingerprint.clone(), fingerprint.memory_bytes());
    }

    fn key(&self, api: Api, field: &'static str, bytes: &[u8], counter: &Counter) -> ItemKey {
        (XxHash3_128::oneshot_with_seed(self.seed, bytes), counter.id(), api, field)
    }
}

impl Entries {
    fn push(&mut self, span: Span, spelling: u64, (decoded, is_new): (Arc<DecodedItem>, bool)) {
        self.repeated += usize::from(!is_new && self.repeated == self.entries.len());
        self.entries.push(Entry::after(self.entries.last(), span, spelling, &decoded));
        self.decoded.push(decoded.into());
    }
}

/// Decodes an item, or finds it in the cache. Also returns whether it was new.
fn decode(
    cache: &Cache<ItemKey, Arc<DecodedItem>>,
    key: ItemKey,
    bytes: &[u8],
    read: impl FnOnce(Json<'_>) -> Message,
) -> (Arc<DecodedItem>, bool) {
    if let Some(known) = cache.get(&key) {
        return (known, false);
    }
    let decoded = Arc::new(DecodedItem::new(read(Json::new(bytes)), bytes.len(), None));
    if cache.policy().max_capacity() >= Some(decoded.memory_bytes() as u64) {
        cache.insert(key, decoded.clone());
    }
    (decoded, true)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// The system prompt changes in length, and the cache mark moves along with the end of the history.
    fn request(api: Api, task: usize, turns: usize) -> Bytes {
        let turn = |index: usize| {
            let mut block = json!({"type": "text", "text": format!("task {task}, turn {index} ").repeat(40)});
            if index + 1 == turns {
                block["cache_control"] = json!({"type": "ephemeral"});
            }
            json!({"role": if index.is_multiple_of(2) { "user" } else { "assistant" }, "content": [block]})
        };
        let system = (api == Api::Chat).then(|| json!({"content": "!".repeat(turns), "role": "system"}));
        let messages: Vec<_> = system.into_iter().chain((0..turns).map(turn)).collect();
        json!({"system": "!".repeat(turns), "messages": messages, "tools": [{"name": "read"}]}).to_string().into()
    }

    /// Reads and counts a request, and returns how many of its items that had to decode.
    fn decoded_items(memo: &Memo, api: Api, model: &str, body: Bytes) -> usize {
        let counter = Counter::for_model(api, model);
        let prompt = memo.read(memo.scan(api, body.clone()).unwrap(), &counter);
        let blank = Memo::new(0);
        assert_eq!(prompt.sections(), blank.read(blank.scan(api, body).unwrap(), &counter).sections());
        prompt.items().iter().filter(|entry| prompt.if_decoded(entry).is_some()).count()
    }

    #[test]
    fn old_items_are_neither_decoded_nor_counted_again() {
        for api in [Api::Messages, Api::Chat] {
            let memo = Memo::new(1 << 24);
            decoded_items(&memo, api, "m", request(api, 0, 9));
            for turns in (11..120).step_by(2) {
                let decoded = decoded_items(&memo, api, "m", request(api, 0, turns));
                assert_eq!(decoded, 3, "two new turns, and the one that lost its mark");
            }
        }
    }

    #[test]
    fn histories_that_take_turns_may_be_far_larger_than_the_memo() {
        let memo = Memo::new(256 << 10);
        let round =
            |turns| (0..10).map(|task| decoded_items(&memo, Api::Chat, "m", request(Api::Chat, task, turns))).max();
        assert!(10 * request(Api::Chat, 0, 101).len() > 2 * (256 << 10));
        assert_eq!([round(101), round(103)], [Some(101), Some(3)]);
    }

    #[test]
    fn two_models_may_take_turns_on_one_history() {
        let memo = Memo::new(1 << 24);
        let turn = |(turns, model)| decoded_items(&memo, Api::Chat, model, request(Api::Chat, 0, turns));
        let turns = [(51, "gpt-5"), (53, "claude-opus-5-5"), (55, "gpt-5"), (57, "claude-opus-5-5")];
        assert_eq!(turns.map(turn), [51, 53, 5, 5]);
    }

    #[test]
    fn one_client_gains_nothing_from_another() {
        let memo = Memo::new(1 << 24);
        let repeated = |client: &str| {
            let own = memo.of(client);
            own.read(own.scan(Api::Chat, request(Api::Chat, 0, 9)).unwrap(), &Counter::for_model(Api::Chat, "m"))
                .repeated
        };
        assert_eq!(["ann", "bob", "ann"].map(repeated), [0, 0, 10]);
    }
}
