//! Cline's histories: `*.messages.json` of its command line, and `api_conversation_history.json` of its extension.

use serde_json::{Value, json};

use super::history::{History, blocks};
use super::{RecordedReply, Transcript, count, epoch_time, inclusive_usage, list, text};
use crate::Api;

pub(super) fn read(records: &[Value]) -> Option<Vec<Transcript>> {
    let (session, messages) = match records {
        // A session's description lies beside its messages.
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

/// The extension's figures add what the cache has read to what it has written, so they give no bill.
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

/// A result is saved as the value that its tool returned, and sent as the JSON text of that.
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
