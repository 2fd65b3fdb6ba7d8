//! The hot phases, one at a time, for `benches/phases.rs`.

use std::sync::Arc;

use bytes::Bytes;
use pleat_strategies::{Budget, Fold, Plan, Strategy};

use crate::prompt::{Memo, Prompt};
use crate::tokens::Counter;
use crate::wire::json::Json;
use crate::wire::sse::{Split, Splitter};
use crate::wire::{Api, Reply};

pub struct Phases(Memo, Counter);

pub struct Request(Arc<Prompt>);

impl Phases {
    /// With no memory, each request is read as if for the first time.
    pub fn new(memory_bytes: u64) -> Self {
        crate::tokens::load_vocabulary();
        Self(Memo::new(memory_bytes), Counter::for_model(Api::Chat, "m"))
    }

    pub fn read(&self, body: Bytes) -> Option<Request> {
        Some(Request(self.0.read(self.0.scan(Api::Chat, body).ok()?, &self.1)))
    }

    pub fn count(&self, text: &str) -> u64 {
        self.1.text(text)
    }
}

impl Request {
    pub fn fold(&self) -> Option<Plan> {
        Fold.plan(&self.0.conversation(), Budget::new(12_000, 30_000)).ok()
    }
}

/// Returns how many bytes of output the stream had.
pub fn read_stream(stream: &[u8]) -> usize {
    let mut splitter = Splitter::default();
    let mut reply = Reply::default();
    splitter.push(stream);
    while let Some(frame) = splitter.next_frame() {
        frame.data().map(|data| Api::Chat.dialect().read_event(Json::new(&data), &mut reply));
    }
    reply.output_bytes
}
