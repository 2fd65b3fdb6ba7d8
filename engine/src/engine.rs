//! The state that all requests of a process share.

use std::sync::Arc;

use bytes::Bytes;
use pleat_wire::Api;
use pleat_wire::prompt::{Memo, Prompt, Unreadable};

use crate::Context;
use crate::memory::Memory;

/// The engine's caches, which outlive any one request.
pub struct Engine {
    pub memo: Memo,
    pub(crate) memory: Memory,
    /// Other replicas serve the same conversations, so this process's memory may be out of date.
    pub(crate) has_peers: bool,
}

impl Engine {
    pub fn new(memory_bytes: u64, has_peers: bool) -> Self {
        Self { memo: Memo::new(memory_bytes / 2), memory: Memory::new(memory_bytes / 2), has_peers }
    }

    /// Returns an engine that knows no conversations, but shares `memo` and so need not parse its histories again.
    pub fn sharing(memo: &Memo, memory_bytes: u64) -> Self {
        Self { memo: memo.clone(), memory: Memory::new(memory_bytes), has_peers: false }
    }

    /// Parses a request, with the token counter of the context's model.
    pub fn read(&self, api: Api, body: Bytes, context: &Context) -> Result<Arc<Prompt>, Unreadable> {
        let memo = self.memo.of(&context.client);
        Ok(memo.read(memo.scan(api, body)?, &context.model.counter(api)))
    }
}
