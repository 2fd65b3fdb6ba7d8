//! Reconstructs the requests that came before a saved one. They share its body, so that a replay spends time only on
//! new items.

use bytes::Bytes;
use pleat_strategies::Tokens;

use super::fingerprint::Entry;
use super::view::{Derived, Prompt};

impl Prompt {
    /// The earlier request that had only the first `entries` entries.
    pub fn earlier(&self, entries: usize) -> Self {
        let length = entries.min(self.length);
        Self { length, lead: self.lead.min(length), repeated: 0, derived: Derived::default(), ..self.clone() }
    }

    /// The same request with a system prompt and tools of this size, which its transcript leaves out.
    pub fn with_unrecorded(self, tokens: Tokens) -> Self {
        Self { counter: self.counter.with_unrecorded(tokens), derived: Derived::default(), ..self }
    }

    /// The bytes of the entries after this one, and the bytes that follow the history.
    pub fn body_after(&self, entry: &Entry) -> [&[u8]; 2] {
        let end_of = |entries: &[Entry]| entries.last().unwrap_or(entry).span().end;
        [&self.body[entry.span().end..end_of(self.entries())], &self.body[end_of(&self.fingerprint.entries)..]]
    }

    /// The request's body, without the items of any later request.
    pub fn to_bytes(&self) -> Bytes {
        match self.entries().last().filter(|_| self.length < self.fingerprint.entries.len()) {
            Some(last) => [&self.body[..last.span().end], self.body_after(last)[1]].concat().into(),
            None => self.body.clone(),
        }
    }
}
