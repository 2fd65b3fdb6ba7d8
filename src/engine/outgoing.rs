//! The last touches to a body: a lower output cap, a request for usage, and cache marks.

use bytes::Bytes;
use pleat_strategies::{Tokens, Trigger};

use super::Compaction;
use crate::wire::Splice;
use crate::wire::json::Json;

const MARK: &str = r#"{"type":"ephemeral"}"#;
/// A provider looks for an earlier mark within 20 blocks of a new one.
const LOOK_BACK_BLOCKS: usize = 15;

/// The changes that the operator can switch off.
#[derive(Clone, Copy)]
pub struct Extras {
    pub stream_usage: bool,
    pub cache_marks: bool,
}

#[derive(Clone, Default)]
pub struct Outgoing {
    /// They share the memory of the request.
    pub pieces: Vec<Bytes>,
    pub is_untouched: bool,
    /// The client did not ask for the usage chunk.
    pub hides_usage: bool,
    pub cap: Option<Tokens>,
}

impl Outgoing {
    pub fn untouched(body: Bytes) -> Self {
        Self { pieces: vec![body], is_untouched: true, ..Self::default() }
    }

    pub fn len(&self) -> usize {
        self.pieces.iter().map(Bytes::len).sum()
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        self.len() == other.len() && self.pieces.concat() == other.pieces.concat()
    }
}

impl Compaction {
    pub fn outgoing(&mut self, extras: Extras) -> Outgoing {
        let (sent, dialect) = (&self.sent, self.sent.api.dialect());
        let request = sent.object();
        let mut splices = if extras.cache_marks { self.marks() } else { Vec::new() };
        let added_marks = !splices.is_empty();
        let wants_usage = extras.stream_usage && sent.options.stream && self.facts.takes_usage_option;
        let ask = wants_usage.then(|| dialect.ask_for_usage(&request, Json::new(&sent.body).span())).flatten();
        let (hides_usage, lower) = (ask.is_some(), self.lower_cap());
        splices.extend(ask);
        splices.extend(
            sent.options.cap.iter().zip(lower).flat_map(|(cap, tokens)| dialect.lower_cap(&request, cap, tokens)),
        );
        let outgoing = Outgoing {
            is_untouched: splices.is_empty() && std::sync::Arc::ptr_eq(sent, &self.received),
            pieces: Splice::pieces(&sent.body, splices),
            hides_usage,
            cap: lower.or(sent.options.cap.as_ref().map(|cap| cap.tokens)),
        };
        self.added_marks = added_marks;
        outgoing
    }

    /// What is left of the window, if that is less than the cap asks for.
    fn lower_cap(&self) -> Option<Tokens> {
        let (cap, window) = (self.sent.options.cap.as_ref()?.tokens, self.facts.window()?);
        if !self.may_edit() || self.size_at_most() + cap <= window || self.size() + cap <= window {
            return None;
        }
        let left = window.checked_sub(self.size()).filter(|&left| left > 0)?;
        // A refusal costs a round-trip, so there is a wide margin on what the provider has not counted yet.
        let guessed = self.size().saturating_sub(self.sizing.anchor.map_or(0, |anchor| anchor.billed));
        Some(left - (guessed / 4 + self.size() / 50).min(left / 2))
    }

    /// A write costs more than plain input, so only what has come before, and so may come again, is marked.
    fn marks(&self) -> Vec<Splice> {
        let (sent, dialect) = (&self.sent, self.sent.api.dialect());
        let client_marks = self.received.options.has_cache_mark || self.received.load().marks > 0;
        let is_wanted =
            self.caches_on_request() && self.facts.takes_cache_marks && self.context.trigger != Trigger::Off;
        let preamble_repeats = self.received.preamble_is_repeated && self.received.repeated >= self.received.lead;
        if client_marks || !is_wanted || !(self.continues || preamble_repeats) {
            return Vec::new();
        }
        let mark = |entries: usize| {
            dialect.mark_item(Json::at(&sent.body, sent.span(sent.entries.get(entries.checked_sub(1)?)?)), MARK)
        };
        let blocks_since = |entries: usize| {
            sent.entries.iter().skip(entries).map(|it| it.decoded.message.wire_blocks()).sum::<usize>()
        };
        let mut ends = vec![sent.lead];
        if self.continues {
            let last_time = self.tip().filter(|tip| tip.is_extended_by(sent)).map(|tip| sent.lead + tip.sent.0);
            ends.extend(last_time.filter(|&entries| blocks_since(entries) > LOOK_BACK_BLOCKS));
            ends.push(sent.entries.len());
        } else if self.cut.is_none() {
            ends.push(sent.repeated);
        }
        ends.dedup();
        dialect.mark_preamble(&sent.object(), MARK).into_iter().chain(ends.into_iter().filter_map(mark)).collect()
    }
}
