//! Converts a request to the input of a chat template, which has the shape of Chat Completions.

use pleat_strategies::{Kind, Role};
use serde_json::{Map, Value, json};

use crate::json::Object;
use crate::{Detail, Message, Tool};

pub struct TemplateInput {
    pub messages: Vec<Value>,
    pub tools: Vec<Value>,
    /// Switches for the template, such as `enable_thinking`.
    pub variables: Map<String, Value>,
    /// Whether servers differ in how they render this request.
    pub is_ambiguous: bool,
}

impl TemplateInput {
    /// Preprocesses a request as llama.cpp and vLLM do: joins lists of text, parses arguments, and passes reasoning as
    /// `thinking` to a template that `reads_thinking`.
    pub fn new(request: &Object<'_>, messages: &[&Message], reads_thinking: bool) -> Self {
        let mut input = Self {
            messages: Vec::new(),
            tools: messages.iter().flat_map(|message| &message.tools).map(tool).collect(),
            variables: serde_json::from_slice(request.get("chat_template_kwargs").bytes).unwrap_or_default(),
            is_ambiguous: false,
        };
        messages.iter().for_each(|message| input.push(message));
        if reads_thinking {
            input.name_reasoning_thinking();
        }
        input
    }

    /// gpt-oss accepts text or thinking beside a call, but not both.
    fn name_reasoning_thinking(&mut self) {
        for turn in self.messages.iter_mut().filter(|turn| turn["reasoning_content"].is_string()) {
            turn["thinking"] = turn["reasoning_content"].clone();
            if turn["tool_calls"].is_array() && turn["content"] != "" {
                turn["content"] = "".into();
                self.is_ambiguous = true;
            }
        }
    }

    fn push(&mut self, message: &Message) {
        let joined = |blocks: &[crate::Block], kind: Kind| {
            blocks.iter().filter(|block| block.kind == kind).map(|block| &*block.text).collect::<Vec<_>>().join("\n")
        };
        for run in message.blocks.chunk_by(|a, b| a.call == b.call) {
            if run.iter().any(|block| block.kind == Kind::Result) {
                self.messages
                    .push(json!({"role": "tool", "content": joined(run, Kind::Result), "tool_call_id": run[0].call}));
            }
        }
        let role = match message.role {
            Role::System if !message.blocks.is_empty() => "system",
            Role::User => "user",
            Role::Assistant => "assistant",
            _ => return,
        };
        let mut turn = json!({"role": role, "content": joined(&message.blocks, Kind::Text)});
        for (name, text) in [("name", &message.name), ("reasoning_content", &message.reasoning)] {
            if !text.is_empty() {
                turn[name] = text.as_str().into();
            }
        }
        let calls = message.blocks.iter().filter_map(|block| {
            let Detail::Arguments(written, _) = &block.detail else { return None };
            let arguments = serde_json::from_str(written).unwrap_or_else(|_| json!(written));
            Some(
                json!({"type": "function", "function": {"name": block.text, "arguments": arguments}, "id": block.call}),
            )
        });
        let calls: Vec<Value> = calls.collect();
        if !calls.is_empty() {
            turn["tool_calls"] = calls.into();
        }
        self.messages.push(turn);
    }
}

fn tool(tool: &Tool) -> Value {
    let parameters = tool.schema.clone().filter(Value::is_object).unwrap_or_else(|| json!({}));
    json!({"type": "function", "function": {"name": tool.name, "description": tool.description, "parameters": parameters}})
}
