//! Reads Qwen Code's saved chats into Gemini requests. Each line is a record that names its parent record, so a rewind
//! makes a branch. Each branch, subagent and compaction becomes its own history.

use serde_json::{Value, json};

use super::history::{History, HistoryPosition, Tree};
use super::{RecordedReply, Transcript, count, inclusive_usage, list, text, time};
use crate::Api;

pub(super) fn read(records: &[Value]) -> Option<Vec<Transcript>> {
    records.iter().find(|record| record["uuid"].is_string() && record["message"]["parts"].is_array())?;
    let mut tree = Tree::default();
    let mut latest = tree.plant(History::default(), 0);
    for (number, record) in records.iter().enumerate() {
        let parent = match record.get("parentUuid") {
            Some(Value::Null) => {
                tree.plant(History { is_subagent: record["isSidechain"] == true, ..History::default() }, number)
            }
            parent => parent.and_then(|id| tree.places.get(text(id))).copied().unwrap_or(latest),
        };
        latest = HistoryPosition { history: tree.branch_at(parent), record: number };
        let history = &mut tree.histories[latest.history];
        if let Some(turns) = record["systemPayload"]["compressedHistory"].as_array() {
            let mut compacted = History { is_subagent: history.is_subagent, ..History::default() };
            turns.iter().for_each(|turn| compacted.push(0, turn.clone()));
            latest = tree.plant(compacted, number);
        } else if record["type"] != "system" {
            add_turn(history, number, record);
        }
        tree.places.extend(record["uuid"].as_str().map(|id| (id, latest)));
    }
    Some(tree.histories.into_iter().map(|history| history.into_transcript(Api::Gemini, "qwen-code", &[])).collect())
}

fn add_turn(history: &mut History, number: usize, record: &Value) {
    let parts = list(&record["message"]["parts"]);
    let role = if record["type"] == "assistant" { "model" } else { "user" };
    if role == "model" {
        history.begin_reply(reply_of(record));
    }
    // Each result of parallel calls has its own record, but they are sent in one turn.
    let open_turn = history.items.last_mut().filter(|it| record["type"] == "tool_result" && it.value["role"] == "user");
    match open_turn.and_then(|turn| turn.value["parts"].as_array_mut()) {
        Some(earlier) => earlier.extend_from_slice(parts),
        None if parts.is_empty() => {}
        None => history.push(number, json!({"role": role, "parts": parts})),
    }
}

fn reply_of(record: &Value) -> RecordedReply {
    let [prompt, cached, output, total] =
        ["promptTokenCount", "cachedContentTokenCount", "candidatesTokenCount", "totalTokenCount"]
            .map(|name| count(&record["usageMetadata"][name]));
    RecordedReply {
        id: text(&record["uuid"]).to_owned(),
        at: time(&record["timestamp"]),
        model: text(&record["model"]).to_owned(),
        // Some providers leave reasoning out of the output figure, but the total always includes it.
        usage: inclusive_usage(prompt, cached, 0, output.max(total.saturating_sub(prompt))),
        ..RecordedReply::default()
    }
}
