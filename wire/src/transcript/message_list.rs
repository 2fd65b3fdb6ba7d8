//! Reads a bare list of messages in any of the APIs, and the trajectories of SWE-agent and mini-swe-agent, which
//! contain such a list.

use serde_json::{Value, json};

use super::history::History;
use super::{RecordedReply, Transcript, count, list, text};
use crate::Api;
use crate::json::Json;
use crate::time::{Millis, SECOND};

pub(super) fn read(records: &[Value]) -> Option<Vec<Transcript>> {
    let messages = match records {
        [only] if only["history"].is_array() => list(&only["history"]),
        [only] if only["messages"].is_array() => list(&only["messages"]),
        _ => records,
    };
    messages.iter().find(|message| message["role"] == "user")?;
    let mut history = History::default();
    // mini-swe-agent ends its list with an `exit` message, which was never sent.
    for (number, message) in messages.iter().enumerate().filter(|(_, it)| it.is_object() && it["role"] != "exit") {
        if message["role"] == "assistant" {
            history.begin_reply(reply_of(&message["extra"]["response"]));
        }
        history.push(number, as_sent(message));
    }
    let has_usage = history.replies.iter().any(|(_, reply)| reply.usage.is_some());
    let api = api_of(&history);
    let transcript = history.into_transcript(api, "", &[]);
    Some(vec![Transcript { replies: transcript.replies.filter(|_| has_usage), ..transcript }])
}

fn api_of(history: &History) -> Api {
    let messages: Vec<&Value> = history.items.iter().map(|item| &item.value).collect();
    let is_of_responses = |item: &&Value| {
        !item["role"].is_string() || item["type"] == "message" || text(&item["content"][0]["type"]) == "input_text"
    };
    if messages.iter().any(|message| message["parts"].is_array()) {
        Api::Gemini
    } else if messages.iter().any(is_of_responses) {
        Api::Responses
    } else {
        Api::detect(Json::new(json!({"messages": messages}).to_string().as_bytes())).unwrap_or(Api::Chat)
    }
}

fn reply_of(response: &Value) -> RecordedReply {
    let at = Some(count(&response["created"]) as Millis * SECOND).filter(|&at| at > 0);
    RecordedReply { at, ..RecordedReply::of_response(Api::Chat, response) }
}

/// The message without the fields that the two agents save beside it.
fn as_sent(message: &Value) -> Value {
    let mut sent = message.as_object().cloned().unwrap_or_default();
    if message["role"].is_string() {
        sent.retain(|name, _| !["extra", "agent", "message_type", "thought", "action"].contains(&name.as_str()));
    }
    if let Some(id) = sent.shift_remove("tool_call_ids").and_then(|ids| ids.get(0).cloned()) {
        sent.insert("tool_call_id".to_owned(), id);
    }
    sent.into()
}
