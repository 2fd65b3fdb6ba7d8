//! What pleat learns from a reply while it relays it.

use pleat_strategies::Tokens;
use serde::{Deserialize, Serialize};

use super::json::Json;

/// The text of a reply is kept for a summary or an estimate; past this, only its length is.
const TEXT_BYTES: usize = 1 << 20;
const MOST_CALLS: usize = 256;

/// Billed tokens. The four kinds are disjoint, whatever the API's own convention.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Usage {
    pub input: Tokens,
    pub cache_read: Tokens,
    pub cache_write: Tokens,
    /// The part of `cache_write` that was bought for the longer lifetime.
    pub cache_write_long: Tokens,
    pub output: Tokens,
}

#[derive(Debug, Default)]
pub struct Reply {
    pub usage: Option<Usage>,
    /// The usage has a figure for cached tokens, so a zero there is a miss.
    pub reports_cache: bool,
    /// The server added to the prompt or edited it, so the usage says nothing about what pleat sent.
    pub prompt_was_changed: bool,
    /// The model stopped because prompt and reply had filled its window.
    pub filled_window: bool,
    pub cost_usd: Option<f64>,
    pub service_tier: String,
    pub text: String,
    /// All that the model wrote, with reasoning and arguments.
    pub output_bytes: usize,
    pub calls: Vec<String>,
    /// The model has finished, though more events may follow.
    pub finished: bool,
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

impl Usage {
    pub fn prompt(&self) -> Tokens {
        self.input + self.cache_read + self.cache_write
    }
}

impl std::ops::AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.input += other.input;
        self.cache_read += other.cache_read;
        self.cache_write += other.cache_write;
        self.cache_write_long += other.cache_write_long;
        self.output += other.output;
    }
}

impl Reply {
    /// Whether the provider has taken the request and begun to answer it.
    pub fn is_answer(&self) -> bool {
        let has_begun = self.finished || self.output_bytes > 0 || !self.calls.is_empty() || self.usage.is_some();
        has_begun && self.error.is_none() && !self.is_empty_overflow()
    }

    /// The prompt alone filled the window, so the model wrote nothing.
    pub fn is_empty_overflow(&self) -> bool {
        let has_output = self.output_bytes > 0 || !self.calls.is_empty() || self.usage.is_some_and(|it| it.output > 1);
        self.filled_window && !has_output
    }

    pub(super) fn stop(&mut self, reason: Json<'_>) {
        let full_window = ["model_context_window_exceeded", "context_length_exceeded", "model_length"];
        self.filled_window |= full_window.contains(&&*reason.text());
    }

    pub(super) fn say(&mut self, text: Json<'_>) {
        let text = text.text();
        self.output_bytes += text.len();
        if self.text.len() < TEXT_BYTES {
            self.text += &text;
        }
    }

    /// Output that is not addressed to the user.
    pub(super) fn work(&mut self, text: Json<'_>) {
        self.output_bytes += text.bytes.len().saturating_sub(2) * usize::from(text.is_present());
    }

    pub(super) fn call(&mut self, name: Json<'_>) {
        if name.bytes.len() > 2 && name.is_string() && self.calls.len() < MOST_CALLS {
            self.calls.push(name.text().into_owned());
        }
    }

    pub(super) fn fail(&mut self, error: Json<'_>) {
        if error.is_present() {
            self.error = Some(error.bytes.to_vec());
        }
    }

    pub(super) fn tier(&mut self, tier: Json<'_>) {
        if tier.is_string() {
            self.service_tier = tier.text().into_owned();
        }
    }

    /// Reads OpenAI's two shapes of usage, in which the prompt's figure includes the cached tokens.
    pub(super) fn read_inclusive_usage(&mut self, usage: Json<'_>) {
        let usage = usage.object();
        let Some(prompt) = usage.get("prompt_tokens").or(usage.get("input_tokens")).count() else { return };
        let details = usage.get("prompt_tokens_details").or(usage.get("input_tokens_details")).object();
        let read = details.get("cached_tokens").or(usage.get("prompt_cache_hit_tokens")).or(usage.get("cached_tokens"));
        let cache_read = read.count().unwrap_or(0).min(prompt);
        let write = details.get("cache_write_tokens").or(usage.get("cache_creation_input_tokens"));
        let cache_write = write.count().unwrap_or(0).min(prompt - cache_read);
        // xAI and Gemini leave reasoning out of the completion's figure, but not out of the total.
        let completion = usage.get("completion_tokens").or(usage.get("output_tokens")).count().unwrap_or(0);
        let output = completion.max(usage.get("total_tokens").count().unwrap_or(0).saturating_sub(prompt));
        if prompt + output == 0 {
            return;
        }
        let input = prompt - cache_read - cache_write;
        self.usage = Some(Usage { input, cache_read, cache_write, cache_write_long: 0, output });
        self.reports_cache = read.is_present();
        // With the user's own provider key, OpenRouter's `cost` is only its fee.
        let billed_apart = usage.get("cost_details").get("upstream_inference_cost").number();
        let billed_apart = billed_apart.filter(|_| usage.get("is_byok").is_true()).unwrap_or(0.0);
        let in_ticks = usage.get("cost_in_usd_ticks").number().map(|ticks| ticks / 1e10);
        self.cost_usd = usage.get("cost").number().map(|cost| cost + billed_apart).or(in_ticks);
    }
}
