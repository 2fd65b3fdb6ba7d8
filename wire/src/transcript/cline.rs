//! Reads Cline's saved conversations into Messages requests. Its command line writes `*.messages.json`, and its editor
//! extension writes `api_conversation_history.json`.

use serde_json::{Value, json};

use super::history::{History, blocks};
use super::{RecordedReply, Transcript, count, epoch_time, inclusive_usage, list, text};
use crate::Api;

pub(super) fn read(records: &[Value]) -> Option<Vec<Transcript>> {
    let (session, messages) = match records {
        // This file only describes a session. Its messages are in another file.
        [only] if only["messages_path"].is_string() => return Some(Vec::new()),
        [only] if only["sessionId"].is_string() && only["messages"][0]["role"].is_string() => {
            (only, list(&only["messages"]))
        }
        _ if records.iter().any(is_of_extension) => (&Value::Null, records),
        _ => return None,
    };
    let is_subagent = session["agent"].as_str().is_some_and(|agent| agent != "lead");
    let mut history = History { is_subagent, ..History::default() };
    for (number, message) in messages.iter().enumerate() {
        let role = if message["role"] == "assistant" { "assistant" } else { "user" };
        if role == "assistant" {
            history.close_calls(number);
            history.begin_reply(reply_of(message));
        }
        history.add_to_turn(number, role, blocks(&message["content"]).into_iter().map(as_sent).collect());
    }
    Some(vec![history.into_transcript(Api::Messages, "cline", &[("system", &session["system_prompt"])])])
}

fn is_of_extension(message: &Value) -> bool {
    let has_details = list(&message["content"]).iter().any(|it| text(&it["text"]).starts_with("<environment_details>"));
    message["role"].is_string() && (has_details || message["modelInfo"].is_object())
}

/// Reads a reply's id, time, model and usage. Only the command line's files give a usage. The extension's figures
/// add cache reads and writes together, so they cannot be priced and are ignored.
fn reply_of(message: &Value) -> RecordedReply {
    let [prompt, read, written, output] = ["inputTokens", "cacheReadTokens", "cacheWriteTokens", "outputTokens"]
        .map(|name| count(&message["metrics"][name]));
    RecordedReply {
        id: text(&message["id"]).to_owned(),
        at: epoch_time(&message["ts"]),
        model: text(&message["modelInfo"]["id"]).to_owned(),
        usage: inclusive_usage(prompt, read, written, output),
        ..RecordedReply::default()
    }
}

/// Converts a block to the form that Cline sent. It saves a tool result as the value that the tool returned, but sends
/// that value as JSON text.
fn as_sent(block: Value) -> Value {
    if block["type"] != "tool_result" {
        return block;
    }
    let content = &block["content"];
    let is_block = |part: &Value| matches!(text(&part["type"]), "text" | "image");
    let is_sent_as_saved = content.is_string() || content.as_array().is_some_and(|parts| parts.iter().all(is_block));
    let content = if is_sent_as_saved { content.clone() } else { content.to_string().into() };
    json!({"type": "tool_result", "tool_use_id": block["tool_use_id"], "content": content, "is_error": block["is_error"] == true})
}
