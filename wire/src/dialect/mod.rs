//! The [`Dialect`] trait, which reads and writes one API's JSON. No method has a default, so a new API must implement
//! each.

pub(crate) mod chat;
pub(crate) mod converse;
pub(crate) mod gemini;
pub(crate) mod messages;
pub mod ollama;
pub(crate) mod responses;

use bytes::Bytes;
use pleat_strategies::Tokens;

use crate::json::{Json, Object, Span};
use crate::{Cap, Event, Message, OneOff, Options, Profile, Reply, Splice};

/// An API's JSON format. An "item" here is the bytes of one entry of the history, and spans are relative to its start.
pub trait Dialect: Sync {
    fn profile(&self) -> &'static Profile;

    // Reading a request.

    /// Whether a saved request has the fields of this API.
    fn recognises(&self, request: &Object<'_>) -> bool;

    /// Whether this element of the history is inseparable from the next, so that the two form one item.
    fn joins_next(&self, element: Json<'_>) -> bool;

    /// Reads the preamble field with this name.
    fn read_preamble(&self, name: &str, value: Json<'_>) -> Message;

    fn read_item(&self, item: Json<'_>) -> Message;

    fn read_options(&self, request: &Object<'_>) -> Options;

    // Writing a history with a cut.

    /// Whether a user turn can be merged into another without losing any field other than its content.
    fn can_be_joined(&self, turn: &Object<'_>) -> bool;

    fn user_turn(&self, text: &str) -> Bytes;

    /// Adds a note to the last result of an item, if that can hold text.
    fn note_in_result(&self, item: Json<'_>, note: &str) -> Option<Splice>;

    /// Builds an assistant item that says only `text`, modelled on `template`, which is one of the items that it
    /// replaces.
    fn reply(&self, text: &str, template: Json<'_>) -> Bytes;

    /// Prepends `text` to an assistant item.
    fn with_opening(&self, item: &Bytes, text: &str) -> Bytes;

    fn without_reasoning(&self, item: &Bytes) -> Bytes;

    /// Removes the tool results from a user turn.
    fn without_results(&self, item: &Bytes) -> Bytes;

    // Other changes to a request.

    /// Puts a cache mark at the end of an item, if it can hold one.
    fn mark_item(&self, item: Json<'_>, mark: &str) -> Option<Splice>;

    /// Puts a cache mark at the end of the preamble fields.
    fn mark_preamble(&self, request: &Object<'_>, mark: &str) -> Option<Splice>;

    /// Puts a cache mark at the end of the tools, which are cached ahead of the system prompt.
    fn mark_tools(&self, request: &Object<'_>, mark: &str) -> Option<Splice>;

    /// Makes a stream report its usage, if it would not otherwise. `span` covers the whole request.
    fn ask_for_usage(&self, request: &Object<'_>, span: Span) -> Option<Splice>;

    /// Lowers the output cap to `tokens`, so that the prompt and the reply fit the window together.
    fn lower_cap(&self, request: &Object<'_>, cap: &Cap, tokens: Tokens) -> Vec<Splice>;

    // pleat's own requests.

    /// Builds a request with no history and no tools.
    fn one_off(&self, request: &OneOff<'_>) -> Bytes;

    /// Checks whether a request can be resent only to keep it in the cache. The error says why not.
    fn can_ping(&self, options: &Options, needs_cache_marks: bool) -> Result<(), &'static str>;

    /// Turns a request into a ping, which asks for the shortest reply that the API allows.
    fn as_ping(&self, request: Json<'_>, options: &Options) -> Vec<Splice>;

    // Replies.

    /// Reads a reply that is not streamed.
    fn read_document(&self, document: Json<'_>, reply: &mut Reply);

    fn read_event(&self, data: Json<'_>, reply: &mut Reply) -> Event;

    /// The body of one of pleat's own errors.
    fn error(&self, status: u16, code: &str, message: &str) -> String;
}
