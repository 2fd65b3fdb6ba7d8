//! Translates any API's history into a Chat Completions request, which nearly every server accepts. Only the lab uses
//! this; the proxy never translates. Reasoning is left out, and attachments become placeholders.

use std::collections::BTreeMap;

use pleat_strategies::{Kind, Role, Tokens};
use serde_json::{Map, Value, json};

use crate::json::Json;
use crate::{Api, Block, Detail, Message, OneOff, Options};

/// One call that a model has made.
pub struct MadeCall<'a> {
    pub tool: &'a str,
    /// The arguments as they were written.
    pub arguments: &'a str,
}

#[derive(Default)]
struct ChatWriter<'a> {
    messages: Vec<Value>,
    /// The calls of the latest reply that have no result yet, each with its original id and its new id.
    unanswered: Vec<(Option<&'a str>, String)>,
    calls: usize,
}

impl Block {
    pub fn as_call(&self) -> Option<MadeCall<'_>> {
        let Detail::Arguments(arguments, _) = &self.detail else { return None };
        Some(MadeCall { tool: &self.text, arguments })
    }
}

pub fn request<'a>(model: &str, history: impl Iterator<Item = &'a Message>, tools: &[Value], cap: Tokens) -> Value {
    let empty = OneOff { model, system: "", user: "", cap, template: &Options::default() };
    let mut request = Json::new(&Api::Chat.dialect().one_off(&empty)).to_value().unwrap_or_default();
    let mut chat = ChatWriter::default();
    history.for_each(|message| chat.add(message));
    chat.close_calls();
    request["messages"] = chat.messages.into();
    if !tools.is_empty() {
        request["tools"] = tools.into();
    }
    request
}

/// The tools that a conversation defines, plus a definition inferred from the calls for any that it does not.
pub fn tools<'a>(conversation: impl Iterator<Item = &'a Message>) -> Vec<Value> {
    let mut defined = BTreeMap::new();
    let mut fields: BTreeMap<&str, Map<String, Value>> = BTreeMap::new();
    for message in conversation {
        for (tool, schema) in message.tools.iter().filter_map(|tool| Some((tool, tool.schema.as_ref()?))) {
            defined
                .insert(&*tool.name, json!({"name": tool.name, "description": tool.description, "parameters": schema}));
        }
        for call in message.blocks.iter().filter_map(Block::as_call) {
            let arguments = arguments_of(&call).into_iter();
            fields.entry(call.tool).or_default().extend(arguments.map(|(name, value)| (name, schema_of(&value))));
        }
    }
    for (name, properties) in fields {
        defined
            .entry(name)
            .or_insert(json!({"name": name, "parameters": {"type": "object", "properties": properties}}));
    }
    defined.into_values().map(|function| json!({"type": "function", "function": function})).collect()
}

/// Reads the message from a Chat Completions reply.
pub fn answer(reply: &[u8]) -> Option<Message> {
    let message = Json::new(reply).get("choices").elements().first()?.get("message");
    message.is_object().then(|| Api::Chat.dialect().read_item(message))
}

/// A call's arguments as an object. A free-form tool's text is wrapped in a field, because Chat has no other way to
/// pass it.
fn arguments_of(call: &MadeCall<'_>) -> Map<String, Value> {
    serde_json::from_str(call.arguments)
        .unwrap_or_else(|_| Map::from_iter([("input".to_owned(), call.arguments.into())]))
}

fn schema_of(value: &Value) -> Value {
    match value {
        Value::Bool(_) => json!({"type": "boolean"}),
        Value::Number(_) => json!({"type": "number"}),
        Value::Array(all) => json!({"type": "array", "items": schema_of(all.first().unwrap_or(&Value::Null))}),
        Value::Object(_) => json!({"type": "object"}),
        Value::String(_) | Value::Null => json!({"type": "string"}),
    }
}

impl<'a> ChatWriter<'a> {
    fn add(&mut self, message: &'a Message) {
        for run in message.blocks.chunk_by(|a, b| a.call == b.call) {
            let text = words(run);
            let answered = self.unanswered.iter().position(|(id, _)| id.is_some() && *id == run[0].call.as_deref());
            match (message.role, answered) {
                (Role::Assistant, _) => {
                    self.say("assistant", &text);
                    run.iter().for_each(|block| self.add_call(block));
                }
                (_, Some(index)) => self.answer_call(index, &text),
                // Many chat templates accept system messages only at the start.
                (Role::System, _) if self.messages.iter().all(|it| it["role"] == "system") => self.say("system", &text),
                _ => self.say("user", &text),
            }
        }
    }

    /// Adds text in this role, appending it to the last message if that has the same role.
    fn say(&mut self, role: &str, text: &str) {
        if text.is_empty() {
            return;
        }
        let last = self.message_of(role);
        last["content"] = last["content"].as_str().map_or(text.to_owned(), |said| format!("{said}\n\n{text}")).into();
    }

    fn message_of(&mut self, role: &str) -> &mut Value {
        if self.messages.last().is_none_or(|last| last["role"] != role) {
            self.close_calls();
            self.messages.push(json!({"role": role, "content": null}));
        }
        let last = self.messages.len() - 1;
        &mut self.messages[last]
    }

    fn add_call(&mut self, block: &'a Block) {
        let Some(call) = block.as_call() else { return };
        self.calls += 1;
        // Mistral accepts only ids of nine letters and digits.
        let id = format!("call{:05}", self.calls);
        let function = json!({"name": call.tool, "arguments": Value::from(arguments_of(&call)).to_string()});
        let reply = self.message_of("assistant");
        let mut calls = reply["tool_calls"].as_array().cloned().unwrap_or_default();
        calls.push(json!({"id": id, "type": "function", "function": function}));
        reply["tool_calls"] = calls.into();
        self.unanswered.push((block.call.as_deref(), id));
    }

    fn answer_call(&mut self, index: usize, text: &str) {
        let (_, id) = self.unanswered.remove(index);
        self.messages.push(json!({"role": "tool", "tool_call_id": id, "content": text}));
    }

    /// Gives each unanswered call an empty result. A transcript can lack a result, but a request may not.
    fn close_calls(&mut self) {
        while !self.unanswered.is_empty() {
            self.answer_call(0, "");
        }
    }
}

fn words(blocks: &[Block]) -> String {
    let texts = blocks.iter().filter_map(|block| match block.kind {
        Kind::Text | Kind::Result => Some(&*block.text),
        Kind::Attachment => Some("[attachment]"),
        _ => None,
    });
    texts.collect::<Vec<_>>().join("\n")
}
