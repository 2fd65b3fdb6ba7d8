//! Reads Claude Code's session files. Subagents have their own files, or in older versions side chains in the main
//! file.

use std::collections::HashMap;

use serde_json::Value;

use super::history::{History, HistoryPosition, Tree, blocks};
use super::{RecordedReply, Transcript, list, text, time};
use crate::Api;

/// Record types that hold no conversation. A file with only these is skipped.
const BOOKKEEPING: [&str; 6] =
    ["summary", "file-history-snapshot", "queue-operation", "custom-title", "ai-title", "last-prompt"];

#[derive(Default)]
struct ClaudeSession<'a> {
    tree: Tree<'a>,
    /// Each agent's latest position, for a record whose parent is missing. The key distinguishes side chains from the
    /// main chain.
    latest: HashMap<(bool, &'a str), HistoryPosition>,
}

pub(super) fn read(records: &[Value]) -> Option<Vec<Transcript>> {
    if !records.is_empty() && records.iter().all(|record| BOOKKEEPING.contains(&text(&record["type"]))) {
        return Some(Vec::new());
    }
    let is_turn = |record: &&Value| matches!(text(&record["type"]), "user" | "assistant");
    records.iter().filter(is_turn).find(|record| record["message"].is_object())?;
    let mut session = ClaudeSession::default();
    records.iter().enumerate().for_each(|(number, record)| session.add(number, record));
    let shape = records.iter().rfind(|record| record["type"] == "api-request-shape");
    let shape = shape.map_or(&Value::Null, |record| &record["shape"]);
    let preamble = [("system", &shape["system"]), ("tools", &shape["tools"])];
    let histories = session.tree.histories.into_iter();
    Some(histories.map(|history| history.into_transcript(Api::Messages, "claude-code", &preamble)).collect())
}

impl<'a> ClaudeSession<'a> {
    fn add(&mut self, number: usize, record: &'a Value) {
        let uuid = text(&record["uuid"]);
        let turn = turn_of(record);
        let is_boundary = record["subtype"] == "compact_boundary";
        // A resumed session writes its records again.
        if self.tree.places.contains_key(uuid) || (uuid.is_empty() && turn.is_none() && !is_boundary) {
            return;
        }
        let is_subagent = record["isSidechain"] == true;
        let agent = (is_subagent, text(&record["agentId"]));
        let is_root = is_boundary || record.get("parentUuid").is_some_and(Value::is_null);
        let parent = self.tree.places.get(text(&record["parentUuid"])).or(self.latest.get(&agent)).copied();
        let mut place = parent
            .filter(|_| !is_root)
            .unwrap_or_else(|| self.tree.plant(History { is_subagent, ..History::default() }, number));
        if let Some((role, blocks)) = turn {
            place = HistoryPosition { history: self.add_turn(place, number, record, role, blocks), record: number };
        }
        self.tree.places.extend((!uuid.is_empty()).then_some((uuid, place)));
        self.latest.insert(agent, place);
    }

    /// Adds a record's blocks to a history, and returns that history's index. Each block of a reply has its own record,
    /// and the results of parallel calls can come between them.
    fn add_turn(
        &mut self,
        after: HistoryPosition,
        number: usize,
        record: &Value,
        role: &str,
        blocks: Vec<Value>,
    ) -> usize {
        let id = text(&record["message"]["id"]);
        let reply = || {
            let reply = RecordedReply::of_response(Api::Messages, &record["message"]);
            RecordedReply { id: id.to_owned(), at: time(&record["timestamp"]), ..reply }
        };
        let history = &mut self.tree.histories[after.history];
        if let Some((_, begun)) = history.replies.last_mut().filter(|(_, begun)| !id.is_empty() && begun.id == id) {
            // Earlier records of a reply count only the output so far, so the largest usage is kept.
            begun.usage = begun.usage.into_iter().chain(reply().usage).max_by_key(|usage| usage.output);
            if let Some(content) = history.latest_reply().and_then(|reply| reply["content"].as_array_mut()) {
                let new: Vec<Value> = blocks.into_iter().filter(|block| !content.contains(block)).collect();
                content.extend(new);
            }
            return after.history;
        }
        let is_result = blocks.iter().any(|block| block["type"] == "tool_result");
        let branch = if is_result { after.history } else { self.tree.branch_at(after) };
        let history = &mut self.tree.histories[branch];
        if role == "assistant" {
            history.close_calls(number);
            history.begin_reply(reply());
        }
        history.add_to_turn(number, role, blocks);
        branch
    }
}

/// The role and the blocks of a record, if it is one that the model sees.
fn turn_of(record: &Value) -> Option<(&'static str, Vec<Value>)> {
    let message = &record["message"];
    let rendered = list(&record["rendered"]);
    match text(&record["type"]) {
        "assistant" if message["model"] != "<synthetic>" => Some(("assistant", blocks(&message["content"]))),
        "user" => Some(("user", blocks(&message["content"]))),
        "attachment" if !rendered.is_empty() => {
            let role = if record["renderedRole"] == "system" { "system" } else { "user" };
            Some((role, rendered.iter().flat_map(|part| blocks(&part["content"])).collect()))
        }
        // This is what the user typed while the agent was working.
        "attachment" if record["attachment"]["type"] == "queued_command" => {
            Some(("user", blocks(&record["attachment"]["prompt"])))
        }
        _ => None,
    }
}
