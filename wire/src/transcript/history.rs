//! Builds histories from a transcript, one record at a time.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::{RecordedReply, Transcript, list};
use crate::Api;

#[derive(Clone, Default)]
pub(super) struct History {
    pub items: Vec<TranscriptItem>,
    /// The replies, each with the index of its first item.
    pub replies: Vec<(usize, RecordedReply)>,
    pub is_subagent: bool,
}

#[derive(Clone)]
pub(super) struct TranscriptItem {
    /// The number of the record that started the item.
    pub record: usize,
    pub value: Value,
}

/// The histories of a file in which each record names its parent record.
#[derive(Default)]
pub(super) struct Tree<'a> {
    pub histories: Vec<History>,
    pub places: HashMap<&'a str, HistoryPosition>,
}

/// A position in a history, just after one record.
#[derive(Clone, Copy)]
pub(super) struct HistoryPosition {
    pub history: usize,
    pub record: usize,
}

impl History {
    pub fn push(&mut self, record: usize, value: Value) {
        self.items.push(TranscriptItem { record, value });
    }

    /// Begins a reply, to which the items that come next belong.
    pub fn begin_reply(&mut self, reply: RecordedReply) {
        self.replies.push((self.items.len(), reply));
    }

    /// Adds blocks to the open turn. In Messages, results and the user's next words share one turn, with the results
    /// first.
    pub fn add_to_turn(&mut self, record: usize, role: &str, blocks: Vec<Value>) {
        let since_reply = self.replies.last().map_or(0, |(first, _)| *first);
        let mut recent = self.items[since_reply..].iter_mut().rev();
        let latest = recent.find(|item| role == "system" || item.value["role"] != "system");
        match latest.filter(|item| item.value["role"] == role).and_then(|item| item.value["content"].as_array_mut()) {
            Some(content) => {
                content.extend(blocks);
                content.sort_by_key(|block| block["type"] != "tool_result");
            }
            None if blocks.is_empty() => {}
            None => self.push(record, json!({"role": role, "content": blocks})),
        }
    }

    /// Adds a stand-in result for each interrupted call, in the Messages format. A harness sends such results but does
    /// not save them.
    pub fn close_calls(&mut self, record: usize) {
        let Some(reply) = self.items.iter().rposition(|item| item.value["role"] == "assistant") else { return };
        let blocks = || self.items[reply..].iter().flat_map(|item| list(&item.value["content"]));
        let is_open = |call: &&Value| call["type"] == "tool_use" && !blocks().any(|it| it["tool_use_id"] == call["id"]);
        let stand_in = |call: &Value| json!({"type": "tool_result", "tool_use_id": call["id"], "content": "No result.", "is_error": true});
        let stand_ins: Vec<Value> = blocks().filter(is_open).map(stand_in).collect();
        self.add_to_turn(record, "user", stand_ins);
    }

    /// The first item of the latest reply, if the model wrote any.
    pub fn latest_reply(&mut self) -> Option<&mut Value> {
        let first = self.items.get_mut(self.replies.last()?.0)?;
        Some(&mut first.value).filter(|item| item["role"] == "assistant")
    }

    /// The history as it was before the item with this index.
    pub fn before(&self, end: usize) -> Self {
        let replies = self.replies.iter().filter(|(first, _)| *first < end).cloned().collect();
        Self { items: self.items.iter().take(end).cloned().collect(), replies, is_subagent: self.is_subagent }
    }

    /// Writes the history as a request. `preamble` has the request's other fields.
    pub fn into_transcript(self, api: Api, harness: &'static str, preamble: &[(&str, &Value)]) -> Transcript {
        let model = self.replies.iter().rev().map(|(_, reply)| &*reply.model).find(|name| !name.is_empty());
        let mut body = format!(r#"{{"model":{}"#, json!(model));
        for (name, value) in preamble.iter().filter(|(_, value)| !value.is_null()) {
            body += &format!(r#","{name}":{value}"#);
        }
        body += &format!(r#","{}":["#, api.profile().history_field);
        let mut starts = Vec::new();
        for item in &self.items {
            body += if starts.is_empty() { "" } else { "," };
            starts.push(body.len());
            body += &item.value.to_string();
        }
        let placed =
            |(first, reply)| RecordedReply { start: starts.get(first).copied().unwrap_or(body.len()), ..reply };
        let replies = Some(self.replies.into_iter().map(placed).collect());
        let whole = Transcript::of_body(api, (body + "]}").into());
        Transcript { harness, is_subagent: self.is_subagent, replies, ..whole }
    }
}

impl Tree<'_> {
    pub fn plant(&mut self, history: History, record: usize) -> HistoryPosition {
        self.histories.push(history);
        HistoryPosition { history: self.histories.len() - 1, record }
    }

    /// The history that continues from `place`. If the model has replied since then, the conversation was rewound, and
    /// a new history branches off.
    pub fn branch_at(&mut self, place: HistoryPosition) -> usize {
        let history = &self.histories[place.history];
        let end = history.items.partition_point(|item| item.record <= place.record);
        let is_rewound = end < history.items.len() && history.replies.last().is_some_and(|(first, _)| *first >= end);
        if is_rewound { self.plant(history.before(end), place.record).history } else { place.history }
    }
}

/// The content of a turn as blocks, whether or not it is written as one string.
pub(super) fn blocks(content: &Value) -> Vec<Value> {
    match content {
        Value::String(text) => vec![json!({"type": "text", "text": text})],
        other => list(other).to_vec(),
    }
}
