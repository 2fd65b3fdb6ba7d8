//! The facts that pleat collects from a reply while relaying it.

use crate::json::{Json, Object};
use crate::{Charge, MediaTokens, Reported, Terms, Usage, label};

/// How much of a reply's text is kept, for a summary or an estimate. Beyond this, only its length is recorded.
const TEXT_BYTES: usize = 1 << 20;
const MAX_CALLS: usize = 256;

#[derive(Debug, Default)]
pub struct Reply {
    /// The provider's id for the reply.
    pub id: String,
    pub model: String,
    pub usage: Option<Usage>,
    /// Whether the usage was all zeros, which many servers send instead of none.
    pub reports_no_tokens: bool,
    pub terms: Terms,
    /// The parts of the usage, where the server has called a model several times.
    pub iterations: Vec<Charge>,
    /// The usage of a server-side tool's own model, which `usage` does not include.
    pub tool_model: Option<Charge>,
    pub media: MediaTokens,
    pub web_searches: u64,
    /// Whether a server-side tool ran whose fee the reply does not state.
    pub has_unpriced_tool: bool,
    /// Whether the model refused before writing anything, for a reason that is not billed.
    pub is_waived: bool,
    /// The models that refused for a billed reason, so that a fallback took over.
    pub billed_refusers: Vec<String>,
    pub reported: Option<Reported>,
    /// Whether the usage has a figure for cached tokens, so that a zero there means a miss.
    pub reports_cache: bool,
    /// Whether the server added to the prompt or edited it, so that the usage says nothing about what pleat sent.
    pub prompt_was_changed: bool,
    /// Whether the model stopped because the prompt and the reply filled its window.
    pub filled_window: bool,
    pub text: String,
    /// The length of everything that the model wrote, including reasoning and arguments.
    pub output_bytes: usize,
    pub calls: Vec<String>,
    pub first_call_id: String,
    /// The paths of the objects that server-side tools stored for this reply.
    pub made_objects: Vec<String>,
    /// The paths of the reply's items, by which a later request can refer to them if the reply is stored.
    pub items: Vec<String>,
    /// Whether the model has finished. More events may still follow.
    pub finished: bool,
    /// Whether the stream is inside a block of reasoning.
    pub is_reasoning: bool,
    /// Whether the latest event closed a part of the reply, which may have been the last part.
    pub is_at_boundary: bool,
    /// Whether the server is continuing the reply in the background.
    pub is_pending: bool,
    /// An error inside a reply with status 200, as JSON.
    pub error: Option<Vec<u8>>,
}

/// The place of an event in its stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Event {
    /// The event has no content yet, so the request could still be retried without the client noticing.
    Prelude,
    Content,
    /// The event carries usage and nothing else.
    UsageOnly,
    Last,
}

impl Reply {
    /// Whether the provider has accepted the request and begun to answer it.
    pub fn is_answer(&self) -> bool {
        let has_begun = self.finished || !self.is_blank() || self.usage.is_some();
        has_begun && self.error.is_none() && !self.is_empty_overflow()
    }

    /// Whether the reply has any content of the API, as opposed to a web page or another service's answer.
    pub(crate) fn has_substance(&self) -> bool {
        let has_name = !self.id.is_empty() || !self.model.is_empty();
        has_name || !self.is_blank() || self.usage.is_some() || self.reports_no_tokens || self.is_at_boundary
    }

    /// Whether the model has written nothing so far.
    pub(crate) fn is_blank(&self) -> bool {
        self.output_bytes == 0 && self.calls.is_empty()
    }

    /// Whether the prompt alone filled the window, so that the model wrote nothing.
    pub fn is_empty_overflow(&self) -> bool {
        let has_output = !self.is_blank() || self.usage.is_some_and(|it| it.output > 1);
        self.filled_window && !has_output
    }

    pub(crate) fn stop(&mut self, reason: Json<'_>) {
        let full_window = ["model_context_window_exceeded", "context_length_exceeded", "model_length"];
        self.filled_window |= full_window.contains(&&*reason.text());
    }

    pub(crate) fn add_text(&mut self, text: Json<'_>) {
        let text = text.text();
        self.output_bytes += text.len();
        if self.text.len() < TEXT_BYTES {
            self.text += &text;
        }
    }

    /// Counts output that is not addressed to the user, such as reasoning and arguments.
    pub(crate) fn add_hidden_output(&mut self, text: Json<'_>) {
        self.output_bytes += text.bytes.len().saturating_sub(2) * usize::from(text.is_present());
    }

    pub(crate) fn call(&mut self, id: Json<'_>, name: Json<'_>) {
        if name.bytes.len() > 2 && name.is_string() && self.calls.len() < MAX_CALLS {
            if self.calls.is_empty() {
                self.first_call_id = label(&id.text());
            }
            self.calls.push(name.text().into_owned());
        }
    }

    pub(crate) fn add_objects(&mut self, paths: impl IntoIterator<Item = String>) {
        self.made_objects.extend(paths);
        self.made_objects.truncate(MAX_CALLS);
    }

    pub(crate) fn list_item(&mut self, path: Option<String>) {
        self.items.extend(path);
        self.items.truncate(MAX_CALLS);
    }

    pub(crate) fn fail(&mut self, error: Json<'_>) {
        if error.is_present() {
            self.error = Some(error.bytes.to_vec());
        }
    }

    /// Reads the reply's id and model. `holder` is a whole reply, or an event that repeats its fields.
    pub(crate) fn read_names(&mut self, holder: &Object<'_>) {
        for (name, field) in [(&mut self.id, "id"), (&mut self.model, "model")] {
            if name.is_empty() {
                *name = label(&holder.get(field).text());
            }
        }
    }
}
