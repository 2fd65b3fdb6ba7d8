//! An item or a preamble field that has been decoded.

use std::sync::OnceLock;

use super::digest::{Digest, digest};
use crate::Message;
use crate::tokens::{CountedItem, Counter, Tokenised};

/// A decoded item with its lazily computed counts. All of a client's requests that have the same bytes and counter can
/// share it.
pub struct DecodedItem {
    pub message: Message,
    pub(super) bytes: usize,
    meaning: OnceLock<Digest>,
    tokenised: OnceLock<Tokenised>,
    counted: OnceLock<CountedItem>,
}

impl DecodedItem {
    /// `tokenised` holds the tokenizer's counts from an earlier request, if any.
    pub(super) fn new(message: Message, bytes: usize, tokenised: Option<Tokenised>) -> Self {
        let tokenised = tokenised.map_or_else(OnceLock::new, OnceLock::from);
        Self { message, bytes, meaning: OnceLock::new(), tokenised, counted: OnceLock::new() }
    }

    pub fn counted(&self, counter: &Counter) -> &CountedItem {
        self.counted.get_or_init(|| counter.count(&self.message, self.tokenised(counter)))
    }

    pub(super) fn if_counted(&self) -> Option<&CountedItem> {
        self.counted.get()
    }

    pub(super) fn tokenised(&self, counter: &Counter) -> &[u32] {
        self.tokenised.get_or_init(|| counter.tokenise(&self.message))
    }

    pub(super) fn meaning(&self) -> Digest {
        *self.meaning.get_or_init(|| digest(self.message.meaning()))
    }

    /// The item's approximate size in memory.
    pub(super) fn memory_bytes(&self) -> usize {
        self.bytes * 3 / 2 + 1200
    }
}
