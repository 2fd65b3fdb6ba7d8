//! Reads saved conversations, and rebuilds the requests that they stand for.
//!
//! A rewind, a subagent and a harness's own compaction each start a new history, so one file can give several.

mod atif;
mod claude_code;
mod cline;
mod codex;
mod gemini_cli;
mod history;
mod message_list;
mod opencode;
mod pi;
mod qwen_code;
mod records;

use anyhow::bail;
use bytes::Bytes;
use pleat_strategies::Tokens;
use serde_json::Value;

pub use records::Records;

use super::json::Json;
use super::{Api, Terms, Usage};
use crate::time::Millis;

/// The fields in which logs wrap a request.
const WRAPPERS: [&str; 2] = ["request", "body"];

/// A reader of one format. It returns `None` for records of any other.
type Reader = fn(&[Value]) -> Option<Vec<Transcript>>;

const READERS: [Reader; 9] = [
    codex::read,
    pi::read,
    opencode::read,
    cline::read,
    gemini_cli::read,
    atif::read,
    qwen_code::read,
    claude_code::read,
    message_list::read,
];

/// The error for a file that no reader understands.
pub const UNREAD_FORMAT: &str = "it is in a format that pleat does not read; pleat reads requests, lists of messages, \
    and transcripts of Claude Code, Codex, OpenCode, Cline, Gemini CLI, Qwen Code, pi, SWE-agent and ATIF";

/// One history as a request, with or without the last reply.
#[derive(Clone)]
pub struct Transcript {
    pub api: Api,
    pub body: Bytes,
    /// The harness's name in the ledger, or empty if the file does not say.
    pub harness: &'static str,
    /// The model's window, as the harness assumed it.
    pub window: Option<Tokens>,
    /// The history size at which the harness stops sending old results, if it does. The file still holds them.
    pub trims_at: Option<Tokens>,
    pub is_subagent: bool,
    /// The recorded round-trips, in order. This is `None` for a bare request, where each assistant turn counts as one.
    pub replies: Option<Vec<RecordedReply>>,
}

/// A file's record of one round-trip.
#[derive(Clone, Default)]
pub struct RecordedReply {
    /// The offset at which the reply starts in the body, or would if the model had written anything.
    pub start: usize,
    /// An id that is the same in each copy of the record, or empty if the file has none.
    pub id: String,
    pub at: Option<Millis>,
    pub model: String,
    pub usage: Option<Usage>,
    pub terms: Terms,
}

/// Reads all transcripts in a file. A harness's metadata file gives an empty list.
pub fn read(records: &Records) -> anyhow::Result<Vec<Transcript>> {
    let requests: Vec<Transcript> = records.values.iter().filter_map(Transcript::of_request).collect();
    if requests.len() == records.values.len() && !requests.is_empty() {
        return Ok(requests);
    }
    let values: Vec<Value> = records.values.iter().filter_map(|value| Json::new(value).to_value()).collect();
    match READERS.iter().find_map(|read| read(&values)) {
        Some(transcripts) => Ok(transcripts),
        // A log can hold responses as well as requests.
        None if !requests.is_empty() => Ok(requests),
        None => bail!(UNREAD_FORMAT),
    }
}

impl Transcript {
    fn of_body(api: Api, body: Bytes) -> Self {
        Self { api, body, harness: "", window: None, trims_at: None, is_subagent: false, replies: None }
    }

    /// Whether the transcript is well-formed but ends before the model's first reply.
    pub fn is_unanswered(&self) -> bool {
        let history = Json::new(&self.body).get(self.api.profile().history_field);
        let roles: Vec<_> = history.elements().into_iter().map(|item| item.get("role").text()).collect();
        let is_prompt = |role: &str| matches!(role, "system" | "developer" | "user");
        history.is_string() || (!roles.is_empty() && roles.iter().all(|role| is_prompt(role)))
    }

    /// A request, bare or wrapped by a log or a recording.
    fn of_request(value: &Bytes) -> Option<Self> {
        let (body, recorded_api) = Api::unwrap_recording(value);
        let fields = Json::new(&body).object();
        // Gemini CLI, Cline, mini-swe-agent and OpenCode call their lists `messages` too.
        if ["sessionId", "trajectory_format", "info"].iter().any(|name| fields.get(name).is_present()) {
            return None;
        }
        if let Some(api) = recorded_api.or_else(|| Api::detect(Json::new(&body))) {
            return Some(Self::of_body(api, body.clone()));
        }
        let inner = WRAPPERS.iter().fold(Json::new(&body), |outer, name| outer.get(name).or(outer));
        Some(Self::of_body(Api::detect(inner)?, body.slice(inner.span())))
    }
}

impl RecordedReply {
    /// Reads the model and the usage from a provider's `response`.
    fn of_response(api: Api, response: &Value) -> Self {
        let known = serde_json::json!({"model": response["model"], "usage": response["usage"]}).to_string();
        let mut reply = super::Reply::default();
        api.dialect().read_document(Json::new(known.as_bytes()), &mut reply);
        Self { model: reply.model, usage: reply.usage, terms: reply.terms, ..Self::default() }
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Reads a token count, capped so that no sum of counts can overflow.
fn count(value: &Value) -> Tokens {
    value.as_u64().unwrap_or(0).min(u32::MAX.into())
}

/// Reads a time. One without a zone is taken as UTC, because only the pauses matter.
fn time(value: &Value) -> Option<Millis> {
    let parse = |text: &str| text.parse::<jiff::Timestamp>().ok();
    parse(text(value)).or_else(|| parse(&format!("{}Z", text(value)))).map(|time| time.as_millisecond())
}

/// Reads a time in milliseconds since 1970, if it is in the calendar's range.
fn epoch_time(value: &Value) -> Option<Millis> {
    value.as_i64().filter(|&at| jiff::Timestamp::from_millisecond(at).is_ok())
}

/// Builds a usage from figures in which `prompt` includes the cache reads and writes.
fn inclusive_usage(prompt: Tokens, read: Tokens, written: Tokens, output: Tokens) -> Option<Usage> {
    let cache_read = read.min(prompt);
    let cache_write = written.min(prompt - cache_read);
    let input = prompt - cache_read - cache_write;
    (prompt > 0).then_some(Usage { input, cache_read, cache_write, cache_write_long: 0, output })
}
