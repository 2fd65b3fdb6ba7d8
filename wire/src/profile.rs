//! The facts in which the APIs differ. A profile has no defaults, so a new API does not compile until it states each.

use pleat_strategies::{AttachmentLoad, Tokens};

use crate::time::{HOUR, MINUTE, Millis};

/// The default lifetime of a cache that a request has to ask for with marks.
const MARKED_CACHE_LIFETIME: Millis = 5 * MINUTE;
/// The assumed lifetime of a free automatic cache. Providers promise little, but it is gone after this long.
pub(crate) const FREE_CACHE_LIFETIME: Millis = HOUR;
/// OpenAI's attachment limits, which are also assumed for a provider that states none.
pub(crate) const OPENAI_ATTACHMENT_LIMIT: AttachmentLoad = AttachmentLoad { count: 1500, bytes: 512_000_000 };

pub struct Profile {
    /// The endpoint, below `/v1`.
    pub path: &'static str,
    /// The header in which the API's own provider takes a key.
    pub key_header: KeyHeader,

    /// The top-level field that holds the history.
    pub history_field: &'static str,
    /// The other top-level fields that hold prompt text.
    pub preamble_fields: &'static [&'static str],
    /// Whether the history can be a bare string, which stands for one user message.
    pub takes_bare_prompt: bool,
    pub every_item_has_a_role: bool,
    /// Whether the history is a list of turns, in which a system message may come only right before a reply.
    pub has_turns: bool,
    /// Whether two assistant items in a row are separate replies.
    pub reply_is_one_item: bool,

    /// The field of a turn that holds its blocks.
    pub content_field: &'static str,
    /// The JSON of a text block in a user's turn, up to the text.
    pub text_block_start: &'static str,
    /// Whether joined texts become one string, because some servers of this API take no list of blocks.
    pub prefers_plain_text: bool,
    pub signed_reasoning: SignedReasoning,
    /// Whether a stream says when the model is reasoning. If it does not, any silence before the output may be
    /// reasoning.
    pub announces_reasoning: bool,

    /// The field that limits the reply's length.
    pub cap_field: &'static str,
    /// Whether that field is at the top level of a request.
    pub cap_is_top_level: bool,
    /// The most attachments that the API's own provider takes in one request, for a model with this window.
    pub attachment_limit: fn(window: Option<Tokens>) -> AttachmentLoad,
    /// Whether OpenAI's models are shown their tools as in Responses, rather than as in Chat Completions.
    pub frames_tools_like_responses: bool,

    /// Whether this model at this host caches only what a request marks.
    pub needs_cache_marks: fn(model: &str, host: &str) -> bool,
    /// How long an automatic cache lasts for a model whose cache writes are billed.
    pub paid_cache_lifetime: Millis,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum KeyHeader {
    /// `Authorization: Bearer KEY`
    Bearer,
    Named(&'static str),
}

/// Which models have signed reasoning in this API, which a cut must not invalidate.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SignedReasoning {
    Never,
    /// Gateways carry Claude's signed reasoning in this API.
    OfClaude,
    Always,
}

impl Profile {
    /// How long the provider keeps a prompt whose request names no lifetime.
    pub fn cache_lifetime(&self, needs_cache_marks: bool, bills_writes: bool) -> Millis {
        match (needs_cache_marks, bills_writes) {
            (true, _) => MARKED_CACHE_LIFETIME,
            (false, true) => self.paid_cache_lifetime,
            (false, false) => FREE_CACHE_LIFETIME,
        }
    }
}
