//! Reads Gemini CLI's chats, which are one document or, in newer versions, a log of changes to one.

use pleat_strategies::Tokens;
use serde_json::{Value, json};

use super::history::History;
use super::{RecordedReply, Transcript, count, inclusive_usage, list, text, time};
use crate::Api;

/// Version 0.72 has been seen to mask old results before its prompt reaches this.
const TRIMS_AT: Tokens = 80_000;

pub(super) fn read(records: &[Value]) -> Option<Vec<Transcript>> {
    let is_head = |record: &Value| {
        record["sessionId"].is_string() && (record["projectHash"].is_string() || record["messages"].is_array())
    };
    records.iter().find(|record| is_head(record) || record["type"] == "gemini")?;
    let mut versions: Vec<Vec<&Value>> = Vec::new();
    let mut messages: Vec<&Value> = Vec::new();
    for record in records {
        let position = |id: &Value| messages.iter().rposition(|message| id.is_string() && message["id"] == *id);
        if let Some(end) = position(&record["$rewindTo"]) {
            versions.push(messages.clone());
            messages.truncate(end);
        } else if let Some(all) = record["messages"].as_array().or(record["$set"]["messages"].as_array()) {
            let continues = messages.len() <= all.len() && messages.iter().zip(all).all(|(a, b)| a["id"] == b["id"]);
            let before = std::mem::replace(&mut messages, all.iter().collect());
            versions.extend((!continues).then_some(before));
        } else if let Some(index) = position(&record["id"]) {
            // A message is written again when its calls have ended.
            messages[index] = record;
        } else if record["type"].is_string() {
            messages.push(record);
        }
    }
    let transcript = |messages: Vec<&Value>| Transcript {
        trims_at: Some(TRIMS_AT),
        ..history(&messages).into_transcript(Api::Gemini, "gemini-cli", &[])
    };
    Some(versions.into_iter().chain([messages]).map(transcript).collect())
}

fn history(messages: &[&Value]) -> History {
    let mut history = History::default();
    let has = |parts: &[Value], field: &str| parts.iter().any(|part| part[field].is_object());
    for (number, message) in messages.iter().enumerate() {
        let mut said = parts(&message["content"]);
        let turns = match text(&message["type"]) {
            "user" => vec![("user", said)],
            "gemini" => {
                history.begin_reply(reply_of(message));
                // Newer versions also keep calls and results as parts of the messages.
                let calls = list(&message["toolCalls"]);
                if !has(&said, "functionCall") {
                    said.extend(
                        calls.iter().map(|it| json!({"functionCall": {"name": it["name"], "args": it["args"]}})),
                    );
                }
                let is_answered =
                    messages.get(number + 1).is_some_and(|it| has(list(&it["content"]), "functionResponse"));
                vec![("model", said), ("user", calls.iter().filter(|_| !is_answered).flat_map(result_of).collect())]
            }
            _ => Vec::new(),
        };
        for (role, parts) in turns.into_iter().filter(|(_, parts)| !parts.is_empty()) {
            history.push(number, json!({"role": role, "parts": parts}));
        }
    }
    history
}

fn reply_of(message: &Value) -> RecordedReply {
    let figure = |name: &str| count(&message["tokens"][name]);
    RecordedReply {
        id: text(&message["id"]).to_owned(),
        at: time(&message["timestamp"]),
        model: text(&message["model"]).to_owned(),
        usage: inclusive_usage(figure("input"), figure("cached"), 0, figure("output") + figure("thoughts")),
        ..RecordedReply::default()
    }
}

/// The result of a call. A cancelled call has none in the file, but the model was sent one.
fn result_of(call: &Value) -> Vec<Value> {
    let recorded = parts(&call["result"]);
    if recorded.iter().any(|part| part["functionResponse"].is_object()) {
        return recorded;
    }
    let output: String = recorded.iter().map(|part| text(&part["text"])).collect();
    vec![json!({"functionResponse": {"name": call["name"], "response": {"output": output}}})]
}

/// The parts of a message. Gemini CLI may write a string or a single part instead of a list.
fn parts(content: &Value) -> Vec<Value> {
    match content {
        Value::Array(all) => all.iter().flat_map(parts).collect(),
        Value::String(text) if !text.is_empty() => vec![json!({"text": text})],
        Value::Object(_) => vec![content.clone()],
        _ => Vec::new(),
    }
}
