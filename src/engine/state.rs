//! Finds the conversation that a request belongs to, and the cut in force. Identity comes from content alone.

use std::sync::Arc;

use pleat_strategies::Tokens;
use serde::{Deserialize, Serialize};

use super::cut::{Cut, hex};
use super::sizing::Anchor;
use super::stall::Stall;
use super::{Compaction, PendingSummary};
use crate::models::Lesson;
use crate::prompt::{Digest, Prompt, digest};
use crate::runtime::Millis;

pub struct Remembered {
    pub tip: ConversationState,
    pub cut: Option<Digest>,
    pub order: Option<Arc<PendingSummary>>,
}

/// Where a request left its conversation. It is stored as JSON, so new fields need defaults.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ConversationState {
    pub conversation: String,
    pub scope: u64,
    pub at: Millis,
    /// How many requests in a row have extended the one before.
    pub streak: u32,
    pub items: usize,
    pub system: u64,
    pub tools: u64,
    /// How many items were sent, and their hash.
    pub sent: (usize, u64),
    /// The sizes of the prompt as it was sent and as it came, by the provider's count.
    pub sent_tokens: Tokens,
    pub received_tokens: Tokens,
    pub anchor: Option<Anchor>,
    pub stall: Stall,
    pub carried: Tokens,
    pub futile_at: Option<Tokens>,
    /// The provider has read from its cache in this conversation, or written to it.
    pub is_cached: bool,
    /// What this conversation has seen of its model for itself, and the scope of that model.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub lessons: Vec<Lesson>,
    pub lessons_scope: u64,
}

impl ConversationState {
    /// Whether `sent` begins with all that was sent last time.
    pub fn is_extended_by(&self, sent: &Prompt) -> bool {
        sent.chain(self.sent.0).is_some_and(|chain| chain as u64 == self.sent.1)
    }
}

impl Compaction {
    pub(super) fn resume(&mut self) {
        let (engine, items) = (self.engine.clone(), self.received.items());
        // What the server holds cannot be seen, so equal bodies say nothing about equal histories.
        let has_history = !items.is_empty() && !self.received.options.server_holds_history;
        if has_history {
            self.before = items.iter().rev().find_map(|entry| engine.threads.get(&(self.client_scope ^ entry.chain)));
            self.recall_lessons();
            let wanted = self.before.as_ref().and_then(|thread| thread.cut);
            let cut = wanted.and_then(|id| engine.cuts.get(&id));
            let cut = cut.filter(|cut| cut.applies(&self.received, self.scope, self.ceiling()));
            let is_whole_story = self.tip().is_some() && wanted.is_some() == cut.is_some() && !engine.store.is_shared();
            if let Some(cut) = cut {
                self.adopt(cut);
            }
            if !is_whole_story {
                self.ask_store();
            }
        }
        self.continues = self.before.is_some() || self.cut.is_some();
        let known = self
            .before
            .as_ref()
            .map(|thread| &thread.tip.conversation)
            .or(self.cut.as_ref().map(|cut| &cut.conversation));
        self.conversation = known.cloned().unwrap_or_else(crate::runtime::short_id);
        self.order = self.before.as_ref().and_then(|thread| thread.order.clone());
        self.futile_at = self.tip().and_then(|tip| tip.futile_at);
        self.reanchor();
        if let Some(cut) = &self.cut {
            cut.keep_alive(&engine.store, self.context.now);
            cut.summary.as_ref().inspect(|summary| engine.orders.mark_reused(self.root(), summary));
        }
    }

    /// Takes from the store what is newer than this process knows. Returns whether that was a cut.
    pub(super) fn ask_store(&mut self) -> bool {
        if std::mem::replace(&mut self.has_asked_store, true) {
            return false;
        }
        let keys = |scope: Digest, from: usize| -> Vec<String> {
            self.received.items().iter().skip(from).map(|entry| hex(scope ^ entry.chain)).collect()
        };
        let cut_keys = keys(self.scope, self.cut.as_ref().map_or(0, |cut| cut.covers.saturating_sub(1)));
        let tip_keys = keys(self.client_scope, self.before.as_ref().map_or(0, |thread| thread.tip.items));
        let ceiling = self.ceiling().map_or(0, |tokens| tokens as i64);
        let found = self.engine.store.find(&cut_keys, &tip_keys, ceiling).unwrap_or_default();
        if let Some(tip) = found.tip.and_then(|body| serde_json::from_str(&body).ok()) {
            let order = self.before.as_ref().and_then(|thread| thread.order.clone());
            self.before = Some(Arc::new(Remembered { tip, cut: None, order }));
            let ceiling = self.ceiling();
            self.recall_lessons();
            if self.ceiling() < ceiling && ceiling.is_some() {
                // Cuts that were made for this smaller window were passed over.
                self.has_asked_store = false;
                return self.ask_store();
            }
        }
        let rank = |cut: &Cut| (cut.covers, cut.generation);
        let stored = found.cut.as_deref().and_then(Cut::parse);
        let Some(stored) = stored.filter(|stored| Some(rank(stored)) > self.cut.as_deref().map(rank)) else {
            return false;
        };
        self.adopt(self.engine.cuts.get(&stored.id()).unwrap_or_else(|| Arc::new(stored)));
        self.reanchor();
        true
    }

    /// Remembers where this request leaves its conversation. Returns the key and body for the store.
    pub(super) fn remember(&self, tip: ConversationState) -> Option<(String, String)> {
        let key = self.client_scope ^ self.received.items().last()?.chain;
        if self.received.options.server_holds_history {
            return None;
        }
        let body = serde_json::to_string(&tip).ok()?;
        let thread = Arc::new(Remembered { tip, cut: self.cut.as_deref().map(Cut::id), order: self.order.clone() });
        self.engine.latest.insert(self.root(), thread.clone());
        self.engine.threads.insert(key, thread);
        Some((hex(key), body))
    }

    /// The same for the requests of one session that open alike, however their histories differ after that.
    pub(super) fn root(&self) -> Digest {
        let session = self.context.session.as_ref().map_or(0, |session| digest(blake3::hash(session.as_bytes())));
        self.client_scope ^ session ^ self.received.chain(1).unwrap_or_default()
    }
}
