//! Reads pi's session files into Messages requests, whichever provider was used.

use serde_json::{Value, json};

use super::history::{History, HistoryPosition, Tree, blocks};
use super::{RecordedReply, Transcript, count, list, text, time};
use crate::{Api, Usage};

pub(super) fn read(records: &[Value]) -> Option<Vec<Transcript>> {
    records.iter().find(|record| record["type"] == "session" || is_message(record))?;
    let mut tree = Tree::default();
    let mut latest = tree.plant(History::default(), 0);
    for (number, record) in records.iter().enumerate() {
        // In the first version each record follows the one before it.
        let parent = match record.get("parentId") {
            Some(Value::Null) => tree.plant(History::default(), number),
            parent => parent.and_then(|id| tree.places.get(text(id))).copied().unwrap_or(latest),
        };
        latest = HistoryPosition { history: tree.branch_at(parent), record: number };
        let history = &mut tree.histories[latest.history];
        match text(&record["type"]) {
            "message" => add_message(history, number, record),
            "custom_message" => history.add_to_turn(number, "user", content(&record["content"])),
            "branch_summary" => history.add_to_turn(number, "user", blocks(&record["summary"])),
            "compaction" => {
                let by_id = tree.places.get(text(&record["firstKeptEntryId"])).map(|place| place.record);
                let first_kept = by_id.unwrap_or(count(&record["firstKeptEntryIndex"]) as usize);
                let mut compacted = History::default();
                compacted.add_to_turn(0, "user", blocks(&record["summary"]));
                compacted.items.extend(history.items.iter().filter(|item| item.record >= first_kept.max(1)).cloned());
                latest = tree.plant(compacted, number);
            }
            _ => {}
        }
        tree.places.extend(record["id"].as_str().map(|id| (id, latest)));
    }
    Some(tree.histories.into_iter().map(|history| history.into_transcript(Api::Messages, "pi", &[])).collect())
}

fn is_message(record: &Value) -> bool {
    record["type"] == "message" && record["message"]["role"].is_string()
}

fn add_message(history: &mut History, number: usize, record: &Value) {
    let message = &record["message"];
    let said = content(&message["content"]);
    match text(&message["role"]) {
        "assistant" => {
            let reply = reply_of(record);
            // An interrupted reply is not sent again, but it was billed.
            let has_broken_off = matches!(text(&message["stopReason"]), "aborted" | "error");
            if !has_broken_off || reply.usage.is_some() {
                history.close_calls(number);
                history.begin_reply(reply);
            }
            if !has_broken_off {
                history.add_to_turn(number, "assistant", said);
            }
        }
        "toolResult" => {
            let (id, is_error) = (&message["toolCallId"], &message["isError"]);
            let result = json!({"type": "tool_result", "tool_use_id": id, "content": said, "is_error": is_error});
            history.add_to_turn(number, "user", vec![result]);
        }
        "bashExecution" if message["excludeFromContext"] != true => {
            let report = format!("Ran `{}`\n```\n{}\n```", text(&message["command"]), text(&message["output"]));
            history.add_to_turn(number, "user", blocks(&report.into()));
        }
        _ => history.add_to_turn(number, "user", said),
    }
}

fn reply_of(record: &Value) -> RecordedReply {
    let message = &record["message"];
    let [input, cache_read, cache_write, long, output] =
        ["input", "cacheRead", "cacheWrite", "cacheWrite1h", "output"].map(|name| count(&message["usage"][name]));
    let usage = Usage { input, cache_read, cache_write, cache_write_long: long.min(cache_write), output };
    RecordedReply {
        // The time serves as the id, because a branched session copies it.
        id: text(&record["timestamp"]).to_owned(),
        at: time(&record["timestamp"]),
        model: text(&message["model"]).to_owned(),
        usage: Some(usage).filter(|usage| usage.prompt() > 0),
        ..RecordedReply::default()
    }
}

fn content(content: &Value) -> Vec<Value> {
    let block = |part: &Value| match text(&part["type"]) {
        "thinking" => json!({"type": "thinking", "thinking": part["thinking"], "signature": part["thinkingSignature"]}),
        "toolCall" => json!({"type": "tool_use", "id": part["id"], "name": part["name"], "input": part["arguments"]}),
        "image" => {
            json!({"type": "image", "source": {"type": "base64", "media_type": part["mimeType"], "data": part["data"]}})
        }
        _ => json!({"type": "text", "text": text(&part["text"])}),
    };
    if content.is_string() { blocks(content) } else { list(content).iter().map(block).collect() }
}
