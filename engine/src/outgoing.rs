//! The final edits to a request body: lowering the output cap, asking for usage, and adding cache marks.

use bytes::Bytes;
use pleat_strategies::Tokens;

use crate::{RequestState, marks};
use pleat_wire::Splice;
use pleat_wire::json::Json;

/// The changes that the operator can switch off.
#[derive(Clone, Copy)]
pub struct Additions {
    pub stream_usage: bool,
    pub cache_marks: bool,
}

#[derive(Clone, Default)]
pub struct OutgoingBody {
    /// The body, in pieces that share the request's buffer.
    pub pieces: Vec<Bytes>,
    pub is_untouched: bool,
    /// pleat asked for the usage chunk and the client did not, so it must be removed from the reply.
    pub hides_usage: bool,
    /// pleat has added cache marks.
    pub has_own_marks: bool,
    pub cap: Option<Tokens>,
}

impl OutgoingBody {
    pub fn new(request: &RequestState, extras: Additions) -> Self {
        let sent = &request.sent;
        let dialect = sent.api.dialect();
        let fields = sent.object();
        let marks = if extras.cache_marks { marks::splices(request) } else { Vec::new() };
        let wants_usage = extras.stream_usage && sent.options.stream && request.facts.accepts_usage_option;
        let usage_option = wants_usage.then(|| dialect.ask_for_usage(&fields, Json::new(&sent.body).span())).flatten();
        let lower = lower_cap(request);
        let caps = sent.options.cap.iter().zip(lower).flat_map(|(cap, tokens)| dialect.lower_cap(&fields, cap, tokens));
        let has_own_marks = !marks.is_empty();
        let hides_usage = usage_option.is_some();
        let splices: Vec<Splice> = marks.into_iter().chain(usage_option).chain(caps).collect();
        Self {
            is_untouched: splices.is_empty() && std::sync::Arc::ptr_eq(sent, &request.received),
            pieces: Splice::pieces(&sent.body, splices),
            hides_usage,
            has_own_marks,
            cap: lower.or(sent.options.cap.as_ref().map(|cap| cap.tokens)),
        }
    }

    pub fn untouched(body: Bytes) -> Self {
        Self { pieces: vec![body], is_untouched: true, ..Self::default() }
    }

    pub fn bytes(&self) -> usize {
        self.pieces.iter().map(Bytes::len).sum()
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        self.bytes() == other.bytes() && self.pieces.concat() == other.pieces.concat()
    }
}

/// Returns a lower output cap if the requested one does not fit in what is left of the window.
fn lower_cap(request: &RequestState) -> Option<Tokens> {
    let cap = request.sent.options.cap.as_ref()?.tokens;
    let window = request.facts.window()? + request.facts.room_for_reply();
    if !request.may_edit() || request.size_at_most() + cap <= window || request.size() + cap <= window {
        return None;
    }
    let left = window.checked_sub(request.size()).filter(|&left| left > 0)?;
    // A refusal costs a round-trip, so leave a wide margin on the part whose size is only estimated.
    let guessed = request.size().saturating_sub(request.calibration.anchor.map_or(0, |anchor| anchor.billed));
    Some(left - (guessed / 4 + request.size() / 50).min(left / 2))
}
