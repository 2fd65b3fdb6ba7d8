//! Reads the output of `opencode export` into Messages requests, whichever provider was used.

use pleat_strategies::Tokens;
use serde_json::{Value, json};

use super::history::History;
use super::{RecordedReply, Transcript, count, epoch_time, list, text};
use crate::{Api, Usage};

/// With `prune` on, OpenCode keeps 40,000 tokens of results, and clears older ones once they reach 20,000.
const TRIMS_AT: Tokens = 60_000;

pub(super) fn read(records: &[Value]) -> Option<Vec<Transcript>> {
    let is_export = |record: &&Value| record["info"].is_object() && record["messages"].is_array();
    let exports: Vec<&Value> = records.iter().filter(is_export).collect();
    let mut parts = exports.iter().flat_map(|it| list(&it["messages"])).flat_map(|message| list(&message["parts"]));
    let trims_at = parts.any(|part| part["state"]["time"]["compacted"].is_number()).then_some(TRIMS_AT);
    let transcript =
        |history: History| Transcript { trims_at, ..history.into_transcript(Api::Messages, "opencode", &[]) };
    (!exports.is_empty()).then(|| exports.into_iter().flat_map(histories).map(transcript).collect())
}

/// Splits an export into histories. Each of OpenCode's own compactions starts a new one: the question and its summary,
/// and then the turns that it keeps.
fn histories(export: &Value) -> Vec<History> {
    let messages = list(&export["messages"]);
    let position = |id: &Value| messages.iter().position(|message| id.is_string() && message["info"]["id"] == *id);
    let empty = History { is_subagent: export["info"]["parentID"].is_string(), ..History::default() };
    let (mut earlier, mut history) = (Vec::new(), empty.clone());
    for (number, message) in messages.iter().enumerate() {
        add_message(&mut history, number, message);
        let info = &message["info"];
        let is_summary = info["summary"] == true && info["finish"].is_string() && info["error"].is_null();
        if let Some(question) = is_summary.then(|| position(&info["parentID"])).flatten() {
            let first_kept = list(&messages[question]["parts"]).iter().find_map(|it| position(&it["tail_start_id"]));
            earlier.push(std::mem::replace(&mut history, empty.clone()));
            for kept in [question, number].into_iter().chain(first_kept.unwrap_or(question)..question) {
                add_message(&mut history, kept, &messages[kept]);
            }
            history.replies.clear();
        }
    }
    earlier.into_iter().chain([history]).collect()
}

fn add_message(history: &mut History, number: usize, message: &Value) {
    let (info, parts) = (&message["info"], list(&message["parts"]));
    if info["role"] != "assistant" {
        return history.add_to_turn(number, "user", parts.iter().filter_map(block_of).collect());
    }
    // In older versions one message holds several round-trips, each of which ends with its usage.
    for step in parts.split_inclusive(|part| part["type"] == "step-finish") {
        let said: Vec<Value> = step.iter().filter_map(block_of).collect();
        let reply = reply_of(info, step);
        if !said.is_empty() || reply.usage.is_some() {
            history.begin_reply(reply);
            history.add_to_turn(number, "assistant", said);
            history.add_to_turn(number, "user", step.iter().filter(|it| it["type"] == "tool").map(result_of).collect());
        }
    }
}

fn reply_of(info: &Value, step: &[Value]) -> RecordedReply {
    let ending = step.last().filter(|part| part["type"] == "step-finish");
    let usage = |ending: &Value| {
        let tokens = &ending["tokens"];
        Usage {
            input: count(&tokens["input"]),
            cache_read: count(&tokens["cache"]["read"]),
            cache_write: count(&tokens["cache"]["write"]),
            cache_write_long: 0,
            output: count(&tokens["output"]) + count(&tokens["reasoning"]),
        }
    };
    RecordedReply {
        // A fork gives its copies new ids, but keeps their times.
        id: info["time"]["created"].as_i64().map(|at| at.to_string()).unwrap_or_default(),
        at: epoch_time(&info["time"]["created"]),
        model: text(&info["modelID"]).to_owned(),
        usage: ending.map(usage).filter(|usage| usage.prompt() > 0),
        ..RecordedReply::default()
    }
}

/// The block that the model sees for a part.
fn block_of(part: &Value) -> Option<Value> {
    let said = |words: &str| (!words.is_empty()).then(|| json!({"type": "text", "text": words}));
    match text(&part["type"]) {
        "text" if part["ignored"] != true => said(text(&part["text"])),
        "compaction" => said("What did we do so far?"),
        "reasoning" => Some(json!({"type": "thinking", "thinking": text(&part["text"]), "signature": ""})),
        "tool" => {
            let input = part["state"]["input"].as_object().cloned().unwrap_or_default();
            Some(json!({"type": "tool_use", "id": part["callID"], "name": part["tool"], "input": input}))
        }
        // The content of a text file follows as a part of its own.
        "file" if text(&part["mime"]).starts_with("image/") => {
            let (_, data) = text(&part["url"]).split_once(";base64,")?;
            Some(json!({"type": "image", "source": {"type": "base64", "media_type": part["mime"], "data": data}}))
        }
        _ => None,
    }
}

fn result_of(call: &Value) -> Value {
    let state = &call["state"];
    let output = state["output"].as_str().or(state["error"].as_str()).unwrap_or("No result.");
    let output = json!({"type": "text", "text": output});
    let content: Vec<Value> =
        [output].into_iter().chain(list(&state["attachments"]).iter().filter_map(block_of)).collect();
    json!({"type": "tool_result", "tool_use_id": call["callID"], "content": content, "is_error": state["status"] != "completed"})
}
