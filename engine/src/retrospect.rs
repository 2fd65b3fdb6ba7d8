//! Finds a conversation's text and its cut from the ledger's record, for the pages.

use std::sync::Arc;

use crate::memory::{LatestRequest, Memory};
use crate::request::scope;
use crate::{Cut, Engine, Lookup, RequestState};
use pleat_wire::prompt::Prompt;

/// The fields of a conversation's latest record that identify it.
pub struct RecordedConversation<'a> {
    pub conversation: &'a str,
    pub client: &'a str,
    pub model_key: String,
    pub strategy: &'a str,
}

/// Keeps the request in memory for its conversation's page.
pub(crate) fn keep_text(request: &RequestState, memory: &Memory) {
    let RequestState { context, conversation, received, cut, .. } = request;
    if context.keeps_text {
        let Prompt { api, body, counter, .. } = &**received;
        let latest = LatestRequest { api: *api, body: body.clone(), counter: counter.clone(), cut: cut.clone() };
        // The weight allows for the spare capacity of the body's buffer, and for the entry's own overhead.
        memory.texts.insert((context.client.clone(), conversation.clone()), latest, body.len() / 8 * 9 + 1024);
    }
}

impl RecordedConversation<'_> {
    /// Returns the latest request and its cut, if they are still in memory. Parsing the request is slow.
    pub fn in_memory(&self, engine: &Engine) -> Option<(Arc<Prompt>, Option<Arc<Cut>>)> {
        let latest = engine.memory.texts.get(&(self.client.to_owned(), self.conversation.to_owned()))?;
        let memo = engine.memo.of(self.client);
        Some((memo.read(memo.scan(latest.api, latest.body).ok()?, &latest.counter), latest.cut))
    }

    /// Returns the lookups that can find this request's cut in the store.
    pub fn lookups(&self, prompt: &Prompt) -> [Lookup; 2] {
        self.experiments().map(|experiment| {
            let scope = scope(self.client, prompt.api, &[&self.model_key], experiment);
            let cut_keys = prompt.items().iter().map(|entry| scope ^ entry.chain).collect();
            Lookup { cut_keys, ..Lookup::default() }
        })
    }

    /// A record does not say whether the request chose its strategy, so both scopes are tried.
    fn experiments(&self) -> [&str; 2] {
        ["", self.strategy]
    }
}
