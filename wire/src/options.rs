//! Reads a request's settings, such as its model and its output cap.

use pleat_strategies::Tokens;

use crate::json::{Json, Object, Span};
use crate::objects::StoredHistory;
use crate::{Splice, Terms};

/// The settings of a request that matter to pleat.
#[derive(Debug, Clone, Default)]
pub struct Options {
    pub model: String,
    pub stream: bool,
    pub cap: Option<Cap>,
    /// The window with which the request asks the server to load the model.
    pub window: Option<Tokens>,
    /// How many replies the request asks for beyond the first.
    pub more_choices: u64,
    pub terms: Terms,
    /// The stored object that holds the earlier turns, if the body holds only the newest.
    pub stored_history: Option<StoredHistory>,
    /// Whether the provider stores the reply, so that a later call can refer to it.
    pub is_stored: bool,
    /// Whether the provider keeps working even if the client disconnects.
    pub is_background: bool,
    /// Whether the request asks for almost no reply, and so only keeps the cache warm.
    pub is_ping: bool,
    /// Whether the request has a top-level cache mark, which the provider advances by itself.
    pub has_cache_mark: bool,
    pub cache_lifetime_secs: Option<u64>,
    pub tool_choice: ToolChoice,
    pub single_tool_call: bool,
    pub thinking: Thinking,
    pub format: Option<Format>,
    pub session: Option<String>,
    /// The user's account at the provider, where the harness names it.
    pub account: Option<String>,
    /// The version of the Messages API, which the clouds take in the body.
    pub cloud_version: Option<String>,
}

/// The limit on the reply's length.
#[derive(Debug, Clone)]
pub struct Cap {
    pub tokens: Tokens,
    pub field: &'static str,
    pub(crate) span: Span,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum ToolChoice {
    #[default]
    Auto,
    Any,
    Named,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Thinking {
    #[default]
    Off,
    Budgeted,
    Adaptive,
}

/// A JSON schema that the reply must follow.
#[derive(Debug, Clone)]
pub struct Format {
    pub name: String,
    pub description: String,
    pub schema: serde_json::Value,
}

pub struct OneOff<'a> {
    pub model: &'a str,
    pub system: &'a str,
    pub user: &'a str,
    pub cap: Tokens,
    /// The options of a request that this provider has accepted, to copy its streaming flag and the name of its cap.
    pub template: &'a Options,
}

impl Options {
    pub fn server_holds_history(&self) -> bool {
        self.stored_history.is_some()
    }

    pub(crate) fn common(request: &Object<'_>, cap_fields: &[&'static str]) -> Self {
        let cap = cap_fields.iter().find_map(|&field| {
            let value = request.get(field);
            Some(Cap { tokens: value.count().filter(|&tokens| tokens > 0)?, field, span: value.span() })
        });
        let choice = request.get("tool_choice");
        let tool_choice = match &*choice.get("type").or(choice).text() {
            "required" | "any" => ToolChoice::Any,
            "function" | "tool" | "custom" => ToolChoice::Named,
            _ => ToolChoice::Auto,
        };
        let lifetimes = [
            request.get("cache_control").get("ttl"),
            request.get("prompt_cache_options").get("ttl"),
            request.get("prompt_cache_retention"),
        ];
        let mut terms = Terms::default();
        terms.read(request);
        Self {
            terms,
            more_choices: request.get("n").count().max(request.get("best_of").count()).unwrap_or(0).saturating_sub(1),
            model: request.get("model").text().into_owned(),
            stream: request.get("stream").is_true(),
            cap,
            is_ping: cap_fields.iter().any(|field| matches!(request.get(field).count(), Some(0 | 1)))
                || request.get("prompt_cache_options").get("prewarm").is_true(),
            has_cache_mark: request.get("cache_control").is_present(),
            cache_lifetime_secs: lifetimes.into_iter().find_map(lifetime_secs),
            tool_choice,
            single_tool_call: choice.get("disable_parallel_tool_use").is_true(),
            ..Self::default()
        }
    }
}

impl Thinking {
    /// Reads Claude's `thinking` setting.
    pub(crate) fn read(thinking: Json<'_>) -> Self {
        match &*thinking.get("type").text() {
            "enabled" => Self::Budgeted,
            "adaptive" => Self::Adaptive,
            _ => Self::Off,
        }
    }
}

impl Cap {
    /// The edit that sets the cap to `tokens`.
    pub(crate) fn set_to(&self, tokens: Tokens) -> Splice {
        Splice::new(self.span.clone(), tokens.to_string())
    }
}

impl Format {
    pub(crate) fn read(format: Json<'_>) -> Option<Self> {
        let fields = format.object();
        Some(Self {
            schema: serde_json::from_slice(fields.get("schema").bytes).ok()?,
            name: fields.get("name").text().into_owned(),
            description: fields.get("description").text().into_owned(),
        })
    }
}

/// Reads "5m" or "12h".
pub(crate) fn lifetime_secs(value: Json<'_>) -> Option<u64> {
    value.text().parse::<jiff::SignedDuration>().ok().map(|lifetime| lifetime.as_secs().unsigned_abs())
}
