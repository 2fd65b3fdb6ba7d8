//! The provider's errors that teach something, told apart by their wording.

use std::sync::LazyLock;

use pleat_strategies::Tokens;
use regex::{Regex, RegexBuilder};

/// Errors that echo the request can be huge, and what matters comes first.
const READ_BYTES: usize = 8192;

const RATE_LIMITS: [&str; 7] =
    ["per minute", "per day", "(tpm)", "rate limit", "rate_limit", "too many tokens,", "throttl"];

const OVERFLOWS: [&str; 17] = [
    "context_length_exceeded",
    "exceeds the context window",
    "tokens exceed the configured limit",
    "prompt is too long",
    "prompt too long",
    "exceed context limit",
    "exceeds the maximum number of tokens",
    "maximum context length",
    "exceed_context_size_error",
    "exceeds the available context size",
    "reduce the length of the messages",
    "input is too long",
    "maximum prompt length",
    "greater than the context length",
    "longer than the maximum model length",
    "longer than the model's context length",
    "exceeded model token limit",
];

/// Each names some of: the `limit`, the size of the `prompt`, and the `total` of prompt and output cap.
const FIGURES: [&str; 14] = [
    r"too long: (?<prompt>N) tokens > (?<limit>N)",
    r"context limit: (?<prompt>N) \+ N > (?<limit>N)",
    r"(?:context length|prompt length|context size|model length|configured limit|tokens allowed|token limit)(?: is| of|:)?(?: only)? \(?(?<limit>N)",
    r"(?<limit>N) maximum context length",
    r#"n_ctx\\?"?: ?(?<limit>N)"#,
    r#"n_prompt_tokens\\?"?: ?(?<prompt>N)"#,
    r"\((?<prompt>N) in the messages",
    r"(?:resulted in|request has|request contains|prompt contains|you passed) (?<prompt>N) (?:input )?tokens",
    r"input token count \((?<prompt>N)\)",
    r"(?:request|input) \((?<prompt>N) tokens\)",
    r"\(length (?<prompt>N)\)",
    r"you requested (?:about )?(?<total>N) tokens",
    r"requested: (?<total>N)",
    r"n_keep: (?<prompt>N)",
];

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Refusal {
    Overflow(Overflow),
    TooManyBytes,
    TooManyImages(Option<u64>),
    /// Signed reasoning no longer matches what stands before it.
    StaleReasoning,
    /// The server does not take the field that asks for usage.
    UsageOption,
    CacheMarks,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Overflow {
    pub limit: Option<Tokens>,
    pub prompt: Option<Tokens>,
    pub total: Option<Tokens>,
}

impl Refusal {
    /// `status` is 200 for an error inside a reply.
    pub fn read(status: u16, body: &[u8]) -> Option<Self> {
        let text = String::from_utf8_lossy(&body[..body.len().min(READ_BYTES)]).to_lowercase().replace("\\u003e", ">");
        let has = |phrases: &[&str]| phrases.iter().any(|phrase| text.contains(phrase));
        if matches!(status, 401..=403 | 429) || has(&RATE_LIMITS) {
            None
        } else if has(&["the block is bound to a different conversation"]) {
            Some(Self::StaleReasoning)
        } else if has(&OVERFLOWS) {
            Some(Self::Overflow(Overflow::read(&text)))
        } else if has(&["too many images", "too much media", "image(s) may be provided", "maximum number of images"]) {
            static LIMIT: LazyLock<Option<Regex>> =
                LazyLock::new(|| pattern(r"(?:>|at most|maximum\D*|max\D*) ?(?<limit>N)"));
            Some(Self::TooManyImages(LIMIT.as_ref().and_then(|pattern| figure(pattern, &text, "limit"))))
        } else if status == 413 || has(&["request_too_large"]) {
            Some(Self::TooManyBytes)
        } else if matches!(status, 400 | 422) && has(&["stream_options", "include_usage"]) {
            Some(Self::UsageOption)
        } else {
            (matches!(status, 400 | 422) && has(&["cache_control"])).then_some(Self::CacheMarks)
        }
    }
}

impl Overflow {
    fn read(text: &str) -> Self {
        static PATTERNS: LazyLock<Vec<Regex>> = LazyLock::new(|| FIGURES.into_iter().filter_map(pattern).collect());
        let find = |name| PATTERNS.iter().find_map(|pattern| figure(pattern, text, name));
        Self { limit: find("limit"), prompt: find("prompt"), total: find("total") }
    }
}

fn pattern(source: &str) -> Option<Regex> {
    RegexBuilder::new(&source.replace('N', r"[0-9]+(?:,[0-9]{3})*")).build().ok()
}

fn figure(pattern: &Regex, text: &str, name: &str) -> Option<Tokens> {
    let digits = pattern.captures(text)?.name(name)?.as_str().replace(',', "");
    digits.parse::<u32>().ok().filter(|&figure| figure > 0).map(Tokens::from)
}
