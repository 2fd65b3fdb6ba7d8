//! The session files of Claude Code and Codex, turned into the requests that they stand for.
//!
//! A harness's own compaction starts a new history, so one file can give several.

use serde_json::{Value, json};

use super::Api;

/// `None` if the lines are no transcript.
pub fn requests(records: &[Value]) -> Option<(Api, Vec<Value>)> {
    if records.iter().any(|record| record["type"] == "response_item") {
        Some((Api::Responses, codex(records)))
    } else {
        records
            .iter()
            .any(|record| record["type"] == "assistant" && record["message"].is_object())
            .then(|| (Api::Messages, claude_code(records)))
    }
}

fn codex(records: &[Value]) -> Vec<Value> {
    let instructions = records.iter().find(|record| record["type"] == "session_meta").map(|record| &record["payload"]);
    let instructions =
        instructions.and_then(|meta| meta["base_instructions"]["text"].as_str().or(meta["instructions"].as_str()));
    let mut histories = vec![Vec::new()];
    for record in records {
        match (record["type"].as_str(), histories.last_mut()) {
            (Some("response_item"), Some(history)) if record["payload"].is_object() => {
                history.push(record["payload"].clone())
            }
            (Some("compacted"), _) => {
                let summary = || vec![json!({"role": "user", "content": record["payload"]["message"]})];
                histories.push(record["payload"]["replacement_history"].as_array().cloned().unwrap_or_else(summary));
            }
            _ => {}
        }
    }
    histories.into_iter().map(|input| json!({"instructions": instructions, "input": input})).collect()
}

fn claude_code(records: &[Value]) -> Vec<Value> {
    let shape = records
        .iter()
        .rfind(|record| record["type"] == "api-request-shape")
        .map_or(&Value::Null, |record| &record["shape"]);
    // A subagent's own file has nothing but side chains.
    let has_main_chain = records.iter().any(|record| record["type"] == "assistant" && record["isSidechain"] != true);
    let sessions = records.split(|record| record["subtype"] == "compact_boundary").map(|records| {
        let mut turns = Turns::default();
        records
            .iter()
            .filter(|record| !has_main_chain || record["isSidechain"] != true)
            .for_each(|record| turns.add(record));
        let messages = turns.0.into_iter().map(|(role, _, content)| json!({"role": role, "content": content}));
        json!({"system": shape["system"], "tools": shape["tools"], "messages": messages.collect::<Value>()})
    });
    sessions.collect()
}

/// Each with its role, the id of the reply, and its blocks.
#[derive(Default)]
struct Turns<'a>(Vec<(&'a str, &'a Value, Vec<Value>)>);

impl<'a> Turns<'a> {
    /// Each block of a reply has a line of its own, and the results of parallel calls can come between them.
    fn add(&mut self, record: &'a Value) {
        let message = &record["message"];
        let id = &record["message"]["id"];
        let (role, blocks) = match record["type"].as_str() {
            Some("assistant") if message["model"] != "<synthetic>" => ("assistant", blocks(&message["content"])),
            Some("user") => ("user", blocks(&message["content"])),
            Some("attachment") => {
                let rendered =
                    record["rendered"].as_array().into_iter().flatten().flat_map(|part| blocks(&part["content"]));
                (if record["renderedRole"] == "system" { "system" } else { "user" }, rendered.collect())
            }
            _ => return,
        };
        let recent = self.0.iter_mut().rev().skip_while(|turn| turn.0 == "system" && role != "system");
        let is_same = |(index, turn): &(usize, &mut (&str, &Value, Vec<Value>))| {
            turn.0 == role && (*index == 0 || (id.is_string() && turn.1 == id))
        };
        match recent.take(2).enumerate().find(is_same) {
            Some((_, turn)) => {
                turn.2.extend(blocks);
                turn.2.sort_by_key(|block| block["type"] != "tool_result");
            }
            None => self.0.extend((!blocks.is_empty()).then_some((role, id, blocks))),
        }
    }
}

fn blocks(content: &Value) -> Vec<Value> {
    match content {
        Value::String(text) => vec![json!({"type": "text", "text": text})],
        other => other.as_array().cloned().unwrap_or_default(),
    }
}
