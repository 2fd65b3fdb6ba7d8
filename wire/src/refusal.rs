//! Recognises the provider errors that pleat can act on, such as an overflow, and reads the limits that they state.

use std::sync::LazyLock;

use pleat_strategies::Tokens;
use regex::{Regex, RegexBuilder};

use crate::Reply;
use crate::json::Json;

/// How much of a message is read. The part that matters comes first.
const READ_BYTES: usize = 2048;
const MAX_ERROR_DEPTH: usize = 6;
/// The fields that hold an error or its message. Other fields are ignored, because they can echo the request.
const OWN_FIELDS: [&str; 10] =
    ["error", "errors", "detail", "message", "Message", "msg", "code", "type", "metadata", "raw"];
/// llama.cpp gives its figures in fields.
const FIGURE_FIELDS: [&str; 2] = ["n_ctx", "n_prompt_tokens"];

const RATE_LIMITS: [&str; 14] = [
    "per min",
    "per hour",
    "/min",
    "per day",
    "(tpm)",
    "rate limit",
    "rate_limit",
    "too many tokens,",
    "throttl",
    "quota",
    "credits",
    "daily",
    "weekly",
    "month",
];

/// The patterns of an overflow message. They cover the wordings that pi lists (earendil-works/pi, `overflow.ts`).
const OVERFLOW: &str = r"(?x)
    (context[\ _](length|window|size|limit) | (prompt|input)[\ _](length|tokens?) | token[\ _]limit) .{0,60} exceed
  | exceed .{0,50} (context | (input|prompt|model)[\ _](length|token) | token\ limit | number\ of\ tokens)
  | (prompt|input|context|conversation) [\ _] (is\ )? too[\ _]long
  | (greater|longer|larger)\ than .{0,30} (context|model)\ (length|window|size)
  | maximum\ (context|prompt)\ length | prompt\ exceeds\ max | configured\ context\ size
  | context\ length\ of\ only | `inputs`\ tokens\ \+ | tokens\ in\ the\ prompt\ cannot\ exceed
  | (supports?|allows?|accepts?|limited\ to)\ (only\ |up\ to\ |at\ most\ )? N\ (input\ tokens|(tokens?\ )?(of\ )?context)
  | (prompt|input|request|messages?)\ (contains?|has|have|is|of)\ N\ tokens .{0,30} (exceed|over|above|more\ than) .{0,30} N
  | range\ of\ input\ length | reduce\ the\ length\ of\ the\ messages";

/// Patterns that capture the `limit`, the size of the `prompt`, or the `total` of prompt and output cap.
const FIGURES: [&str; 20] = [
    r"too long: (?<prompt>N) tokens > (?<limit>N)",
    r"context limit: (?<prompt>N) \+ N > (?<limit>N)",
    r"(?:context length|prompt length|context size|model length|configured limit|tokens allowed|token limit)(?: is| of|:)?(?: only)? \(?(?<limit>N)",
    r"(?<limit>N) maximum context length",
    r"(?:exceeds the limit of|cannot exceed|must be <=|allowed input length of|input length should be \[1,) (?<limit>N)",
    r"context (?:window|length|size) (?:of |is |\()(?<limit>N)",
    r#"n_ctx\\?"?: ?(?<limit>N)"#,
    r#"n_prompt_tokens\\?"?: ?(?<prompt>N)"#,
    r"(?:prompt token count of|input length|prompt has) \(?(?<prompt>N)",
    r"\((?<prompt>N) in the messages",
    r"(?:resulted in|request has|request contains|prompt contains|you passed) (?<prompt>N) (?:input )?tokens",
    r"input token count \((?<prompt>N)\)",
    r"(?:request|input) \((?<prompt>N) tokens\)",
    r"\(length (?<prompt>N)\)",
    r"you requested (?:about )?(?<total>N) tokens",
    r"requested: (?<total>N)",
    r"n_keep: (?<prompt>N)",
    r"(?:supports?|allows?|accepts?|limited to) (?:only |up to |at most )?(?<limit>N) (?:input tokens|(?:tokens? )?(?:of )?context)",
    r"N tokens[^0-9]{0,30}(?:exceed|over|above|more than)[^0-9]{0,30}(?<limit>N)",
    r"(?:prompt|input|messages?) (?:contains?|has|have|is|of) (?<prompt>N) tokens",
];

/// Patterns that capture the `limit` on a request's images.
const IMAGE_LIMITS: [&str; 2] = [
    r"N images[^0-9]{0,40}(?:exceed|over|above|more than|max|limit|at most|only)[^0-9]{0,30}(?<limit>N)(?:$|[^0-9a-z ]| (?:allowed|per|images|are|is))",
    r"(?:max(?:imum)?(?: of| is)?|at most|up to|more than|limit(?:ed)? (?:of|to|is)|only) (?<limit>N) images",
];

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::EnumDiscriminants)]
#[strum_discriminants(
    name(RefusalKind),
    derive(serde::Serialize, serde::Deserialize, strum::IntoStaticStr),
    serde(rename_all = "snake_case"),
    strum(serialize_all = "snake_case")
)]
pub enum Refusal {
    Overflow(Overflow),
    TooManyBytes,
    TooManyImages(Option<u64>),
    /// Signed reasoning no longer matches the history before it.
    StaleReasoning,
    /// The server does not accept the field that asks for usage.
    UsageOption,
    CacheMarks,
    /// A request that pleat edited was refused for a reason that pleat does not recognise.
    Unknown,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Overflow {
    pub limit: Option<Tokens>,
    pub prompt: Option<Tokens>,
    pub total: Option<Tokens>,
}

impl Refusal {
    /// Recognises a refusal in a reply. `status` is 200 for an error inside a reply. `overflow_pattern` is the
    /// operator's own wording.
    pub fn read(status: u16, reply: &Reply, overflow_pattern: Option<&Regex>) -> Option<Self> {
        let Some(body) = &reply.error else {
            return reply.is_empty_overflow().then_some(Self::Overflow(Overflow::default()));
        };
        let text = own_words(body).to_lowercase();
        let refusal = Self::of_words(status, &text, overflow_pattern)?;
        // These statuses usually concern the key or the rate, so they count only if the message states a limit of the
        // request.
        let is_stated = match refusal {
            Self::Overflow(overflow) => overflow.limit.is_some() && (status != 429 || text.contains("context")),
            Self::TooManyImages(limit) => limit.is_some() && status != 429,
            // Bedrock answers with status 403 if a model accepts no cache points.
            Self::CacheMarks => status == 403,
            _ => false,
        };
        (is_stated || !matches!(status, 401..=403 | 429)).then_some(refusal)
    }

    fn of_words(status: u16, text: &str, overflow_pattern: Option<&Regex>) -> Option<Self> {
        let has = |phrases: &[&str]| phrases.iter().any(|phrase| text.contains(phrase));
        if has(&RATE_LIMITS) {
            None
        } else if has(&["the block is bound to a different conversation"]) {
            Some(Self::StaleReasoning)
        } else if says_overflow(text) || overflow_pattern.is_some_and(|pattern| pattern.is_match(text)) {
            Some(Self::Overflow(Overflow::read(text)))
        } else if has(&["many-image requests"]) {
            // The number in this message is a size in pixels, not a limit on the number of images.
            Some(Self::TooManyImages(None))
        } else if has(&["too many images", "too much media", "image(s) may be provided", "maximum number of images"]) {
            static LIMIT: LazyLock<Option<Regex>> =
                LazyLock::new(|| pattern(r"(?:>|at most|maximum\D*|max\D*) ?(?<limit>N)"));
            Some(Self::TooManyImages(LIMIT.as_ref().and_then(|pattern| figure(pattern, text, "limit"))))
        } else if let Some(limit) = image_limit(text) {
            Some(Self::TooManyImages(Some(limit)))
        } else if status == 413 || has(&["request_too_large"]) {
            Some(Self::TooManyBytes)
        } else if matches!(status, 400 | 422) && has(&["stream_options", "include_usage"]) {
            Some(Self::UsageOption)
        } else {
            (matches!(status, 400 | 403 | 422)
                && has(&["cache_control", "cachepoint", "cache point", "allow prompt caching"]))
            .then_some(Self::CacheMarks)
        }
    }
}

fn image_limit(text: &str) -> Option<u64> {
    static PATTERNS: LazyLock<Vec<Regex>> = LazyLock::new(|| IMAGE_LIMITS.into_iter().filter_map(pattern).collect());
    PATTERNS.iter().find_map(|pattern| figure(pattern, text, "limit"))
}

fn says_overflow(text: &str) -> bool {
    static SHAPES: LazyLock<Option<Regex>> = LazyLock::new(|| pattern(OVERFLOW));
    let has = |words: &[&str]| words.iter().any(|word| text.contains(word));
    let is_about_the_cap = has(&["max_", "output", "completion"]) && !has(&["context", "prompt", "input", "messages"]);
    !is_about_the_cap && SHAPES.as_ref().is_some_and(|shapes| shapes.is_match(text))
}

/// An error's messages and codes, one per line.
fn own_words(body: &[u8]) -> String {
    let error = Json::new(body);
    let mut lines = Vec::new();
    if error.is_object() || error.is_array() || error.is_string() {
        collect_words(error, 0, &mut lines);
    } else {
        lines.push(without_echo(&String::from_utf8_lossy(&body[..body.len().min(READ_BYTES)])).to_owned());
    }
    lines.join("\n")
}

fn collect_words(error: Json<'_>, depth: usize, lines: &mut Vec<String>) {
    if depth > MAX_ERROR_DEPTH {
        return;
    }
    if error.is_string() {
        // A router passes on its provider's error as a string.
        let text = error.text();
        match Json::new(text.as_bytes()) {
            inner if inner.is_object() && inner.is_valid() => collect_words(inner, depth + 1, lines),
            _ => lines.push(without_echo(&text).to_owned()),
        }
        return;
    }
    let fields = error.object();
    for inner in error.elements().into_iter().take(4).chain(OWN_FIELDS.map(|name| fields.get(name))) {
        if inner.is_present() {
            collect_words(inner, depth + 1, lines);
        }
    }
    lines.extend(FIGURE_FIELDS.iter().filter_map(|name| Some(format!("{name}: {}", fields.get(name).count()?))));
}

/// Cuts a message before any echo of the request. Python's validators include the rejected input in their messages.
fn without_echo(message: &str) -> &str {
    static ECHO: LazyLock<Option<Regex>> =
        LazyLock::new(|| pattern(r#"['"](input|content|messages)\\?['"]: ?\\?['"\[{]|input_value="#));
    let start = &message[..message.floor_char_boundary(READ_BYTES)];
    ECHO.as_ref().and_then(|echo| echo.find(start)).map_or(start, |echo| &start[..echo.start()])
}

impl Overflow {
    fn read(text: &str) -> Self {
        static PATTERNS: LazyLock<Vec<Regex>> = LazyLock::new(|| FIGURES.into_iter().filter_map(pattern).collect());
        let find = |name| PATTERNS.iter().find_map(|pattern| figure(pattern, text, name));
        Self { limit: find("limit"), prompt: find("prompt"), total: find("total") }
    }
}

fn pattern(source: &str) -> Option<Regex> {
    RegexBuilder::new(&source.replace('N', r"[0-9]+(?:,[0-9]{3})*(?:k\b)?")).build().ok()
}

fn figure(pattern: &Regex, text: &str, name: &str) -> Option<Tokens> {
    let digits = pattern.captures(text)?.name(name)?.as_str().replace(',', "").replace('k', "000");
    digits.parse::<u32>().ok().filter(|&figure| figure > 0).map(Tokens::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(status: u16, message: &str) -> Option<Refusal> {
        let body = serde_json::json!({"error": {"message": message}}).to_string();
        Refusal::read(status, &Reply { error: Some(body.into_bytes()), ..Reply::default() }, None)
    }

    #[test]
    fn a_prompt_over_a_stated_number_is_an_overflow_under_any_status() {
        let refusals = [
            (401, "This plan supports only 64K context.", 64_000, None),
            (403, "Your key is limited to 8,192 input tokens", 8192, None),
            (500, "The prompt has 9000 tokens, which is over the allowed 8000.", 8000, Some(9000)),
            (429, "maximum context length is 4096 tokens", 4096, None),
        ];
        for (status, message, limit, prompt) in refusals {
            let overflow = Overflow { limit: Some(limit), prompt, total: None };
            assert_eq!(read(status, message), Some(Refusal::Overflow(overflow)), "{message}");
        }
    }

    #[test]
    fn images_over_a_stated_number_are_known_by_that_shape() {
        let messages = [
            "Got 21 images, which is above the limit of 20 per call",
            "Send at most 20 images.",
            "21 images (max: 20)",
        ];
        for message in messages {
            assert_eq!(read(400, message), Some(Refusal::TooManyImages(Some(20))), "{message}");
        }
    }

    #[test]
    fn a_key_a_rate_a_size_or_the_cap_teaches_nothing() {
        let others = [
            (401, "The key 12k is invalid; its prompt is too long"),
            (429, "The request has 9000 tokens, which exceeds your limit of 8000"),
            (400, "The request has 9000 tokens, which exceeds 8000 tokens per min"),
            (403, "You may send at most 50 images per hour"),
            (400, "2 images exceed the maximum of 5 MB"),
            (400, "2 images exceed the maximum of 8000px"),
            (400, "max_tokens is too large: this model supports at most 4096 completion tokens"),
        ];
        for (status, message) in others {
            assert_eq!(read(status, message), None, "{message}");
        }
    }
}
