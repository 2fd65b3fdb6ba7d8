//! What pleat learns from a reply while it relays it.

use crate::json::{Json, Object};
use crate::{Charge, MediaTokens, Reported, Terms, Usage, label};

/// The text of a reply is kept for a summary or an estimate; past this, only its length is.
const TEXT_BYTES: usize = 1 << 20;
const MAX_CALLS: usize = 256;

#[derive(Debug, Default)]
pub struct Reply {
    /// The provider's id for it, and the model that it names.
    pub id: String,
    pub model: String,
    pub usage: Option<Usage>,
    /// It had a usage of all zeros, which many servers send in the place of none.
    pub reports_no_tokens: bool,
    pub terms: Terms,
    /// The parts of the usage, where the server has called a model several times.
    pub iterations: Vec<Charge>,
    /// What a server's tool used of a model of its own. It is not in the usage.
    pub tool_model: Option<Charge>,
    pub media: MediaTokens,
    pub web_searches: u64,
    /// A tool of the server has run that has a fee, and the reply does not tell how much.
    pub has_unpriced_tool: bool,
    /// The model has declined before it wrote anything, for a reason that is not billed.
    pub is_waived: bool,
    /// The models that have declined for a reason that is billed, so that a fallback took over.
    pub billed_refusers: Vec<String>,
    pub reported: Option<Reported>,
    /// The usage has a figure for cached tokens, so a zero there is a miss.
    pub reports_cache: bool,
    /// The server added to the prompt or edited it, so the usage says nothing about what pleat sent.
    pub prompt_was_changed: bool,
    /// The model stopped because prompt and reply had filled its window.
    pub filled_window: bool,
    pub text: String,
    /// The length of all that the model wrote, with reasoning and arguments.
    pub output_bytes: usize,
    pub calls: Vec<String>,
    pub first_call_id: String,
    /// The paths of what the server's tools have stored for it.
    pub made_objects: Vec<String>,
    /// The paths of its items, by which a later request can refer to them if it is stored.
    pub items: Vec<String>,
    /// The model has finished, though more events may follow.
    pub finished: bool,
    /// The stream has opened a block of reasoning, and not closed it.
    pub is_reasoning: bool,
    /// The latest event has closed a part of the reply, which may have been the last.
    pub is_at_boundary: bool,
    /// The server goes on with it in the background.
    pub is_pending: bool,
    /// An error inside a reply with status 200, as JSON.
    pub error: Option<Vec<u8>>,
}

/// The place of an event in its stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Event {
    /// Says nothing yet, so the request could still be retried unseen.
    Prelude,
    Content,
    /// Carries usage and nothing else.
    UsageOnly,
    Last,
}

impl Reply {
    /// Whether the provider has taken the request and begun to answer it.
    pub fn is_answer(&self) -> bool {
        let has_begun = self.finished || !self.is_blank() || self.usage.is_some();
        has_begun && self.error.is_none() && !self.is_empty_overflow()
    }

    /// Whether anything in it is of the API, rather than of a web page or of another service.
    pub(crate) fn has_substance(&self) -> bool {
        let has_name = !self.id.is_empty() || !self.model.is_empty();
        has_name || !self.is_blank() || self.usage.is_some() || self.reports_no_tokens || self.is_at_boundary
    }

    /// The model has written nothing so far.
    pub(crate) fn is_blank(&self) -> bool {
        self.output_bytes == 0 && self.calls.is_empty()
    }

    /// The prompt alone filled the window, so the model wrote nothing.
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

    /// Output that is not addressed to the user.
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
