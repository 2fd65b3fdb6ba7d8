//! The dialect of Bedrock's Converse and ConverseStream, following botocore's service model. Each block is an object
//! with one field, which names its kind, and a cache mark is a block of its own.

use std::sync::Arc;

use bytes::Bytes;
use pleat_strategies::{AttachmentLoad, Role, Tokens};
use serde_json::json;

use super::messages;
use crate::json::{Json, Object, Span};
use crate::model_versions::claude_version;
use crate::profile::FREE_CACHE_LIFETIME;
use crate::{
    Attachment, Cap, Dialect, Event, Format, KeyHeader, Message, OneOff, Options, Profile, Reply, SignedReasoning,
    Splice, Terms, Thinking, Tool, ToolChoice, Usage, content, label, turns,
};

static PROFILE: Profile = Profile {
    path: "/converse",
    key_header: KeyHeader::Bearer,
    history_field: "messages",
    preamble_fields: &["toolConfig", "system"],
    takes_bare_prompt: false,
    every_item_has_a_role: true,
    has_turns: true,
    reply_is_one_item: false,
    content_field: "content",
    text_block_start: r#"{"text":"#,
    prefers_plain_text: false,
    signed_reasoning: SignedReasoning::OfClaude,
    announces_reasoning: false,
    cap_field: "maxTokens",
    cap_is_top_level: false,
    attachment_limit: |_| AttachmentLoad { count: 100, bytes: 18_000_000 },
    frames_tools_like_responses: false,
    // Older Claude models and most other vendors' models refuse a cache point. Nova refuses one among its tools.
    needs_cache_marks: |model, _| claude_version(model).is_some_and(|version| version >= (3, 7)),
    paid_cache_lifetime: FREE_CACHE_LIFETIME,
};

/// The top-level fields that distinguish this API from others that have `messages`.
const OWN_FIELDS: [&str; 4] = ["modelId", "inferenceConfig", "toolConfig", "additionalModelRequestFields"];

pub struct Converse;

impl Dialect for Converse {
    fn profile(&self) -> &'static Profile {
        &PROFILE
    }

    fn recognises(&self, request: &Object<'_>) -> bool {
        let Some(first) = request.get("messages").elements().into_iter().next() else { return false };
        let is_untyped = |block: &Json<'_>| block.get("text").is_string() && !block.get("type").is_present();
        OWN_FIELDS.iter().any(|name| request.get(name).is_present())
            || first.get("content").elements().iter().any(is_untyped)
    }

    fn joins_next(&self, _element: Json<'_>) -> bool {
        false
    }

    fn read_preamble(&self, name: &str, value: Json<'_>) -> Message {
        let mut message = Message::new(Role::System);
        match name {
            "system" => read_blocks(&mut message, value, None),
            _ => value.get("tools").elements().into_iter().for_each(|tool| read_tool(&mut message, tool)),
        }
        message
    }

    fn read_item(&self, item: Json<'_>) -> Message {
        let fields = item.object();
        let mut message = Message::new(content::role(&fields.get("role").text()));
        read_blocks(&mut message, fields.get("content"), None);
        let only_results = !message.blocks.is_empty() && message.blocks.iter().all(|block| block.call.is_some());
        if message.role == Role::User && only_results {
            message.role = Role::Tool;
        }
        message
    }

    fn read_options(&self, request: &Object<'_>) -> Options {
        let cap = request.get("inferenceConfig").get(PROFILE.cap_field);
        let choice = request.get("toolConfig").get("toolChoice").object();
        let format = request.get("outputConfig").get("textFormat").get("structure").get("jsonSchema").object();
        Options {
            // A recording stores the path's model under `model`, as the other APIs do.
            model: request.get("modelId").or(request.get("model")).text().into_owned(),
            cap: cap.count().filter(|&tokens| tokens > 0).map(|tokens| Cap {
                tokens,
                field: PROFILE.cap_field,
                span: cap.span(),
            }),
            is_ping: cap.count() == Some(1),
            terms: Terms { service: service_named(request.get("serviceTier")), ..Terms::default() },
            tool_choice: match choice.fields.first().map(|field| &*field.name) {
                Some("any") => ToolChoice::Any,
                Some("tool") => ToolChoice::Named,
                _ => ToolChoice::Auto,
            },
            thinking: Thinking::read(thinking(request)),
            format: serde_json::from_str(&format.get("schema").text()).ok().map(|schema| Format {
                name: format.get("name").text().into_owned(),
                description: format.get("description").text().into_owned(),
                schema,
            }),
            ..Options::default()
        }
    }

    fn can_be_joined(&self, _turn: &Object<'_>) -> bool {
        true
    }

    fn user_turn(&self, text: &str) -> Bytes {
        turn("user", text).to_string().into()
    }

    /// Most models refuse text beside a result, so the note goes inside the result, whatever that holds.
    fn note_in_result(&self, item: Json<'_>, note: &str) -> Option<Splice> {
        let result =
            item.get("content").elements().into_iter().rfind(|block| !is_cache_point(*block))?.get("toolResult");
        let own = json!({"text": note});
        match result.get("content").elements().pop() {
            Some(last) if last.get("text").is_string() => Some(turns::append(last.get("text"), note)),
            Some(last) => Some(Splice::insert(last.span().end, format!(",{own}"))),
            None => result.is_object().then(|| Splice::set(result, "content", &format!("[{own}]"))),
        }
    }

    fn reply(&self, text: &str, _template: Json<'_>) -> Bytes {
        turn("assistant", text).to_string().into()
    }

    /// The text goes after the leading reasoning, which has to stay first.
    fn with_opening(&self, item: &Bytes, text: &str) -> Bytes {
        let (blocks, opening) = (Json::new(item).get("content").elements(), json!({"text": text}));
        let splice = match blocks.iter().find(|block| !is_reasoning(**block)) {
            Some(first) => Some(Splice::insert(first.span().start, format!("{opening},"))),
            None => blocks.last().map(|last| Splice::insert(last.span().end, format!(",{opening}"))),
        };
        splice.map_or_else(|| self.reply(text, Json::default()), |splice| Splice::apply(item, vec![splice]))
    }

    fn without_reasoning(&self, item: &Bytes) -> Bytes {
        content::without_blocks(self, item, is_reasoning)
    }

    fn without_results(&self, item: &Bytes) -> Bytes {
        content::without_blocks(self, item, |block| block.get("toolResult").is_present())
    }

    fn mark_item(&self, item: Json<'_>, mark: &str) -> Option<Splice> {
        cache_point_in(item.get("content"), mark)
    }

    fn mark_preamble(&self, request: &Object<'_>, mark: &str) -> Option<Splice> {
        cache_point_in(request.get("system"), mark).or_else(|| self.mark_tools(request, mark))
    }

    fn mark_tools(&self, request: &Object<'_>, mark: &str) -> Option<Splice> {
        cache_point_in(request.get("toolConfig").get("tools"), mark)
    }

    fn ask_for_usage(&self, _request: &Object<'_>, _span: Span) -> Option<Splice> {
        None
    }

    fn lower_cap(&self, request: &Object<'_>, cap: &Cap, tokens: Tokens) -> Vec<Splice> {
        messages::lower_cap_with_thinking(thinking(request), cap, tokens)
    }

    fn one_off(&self, request: &OneOff<'_>) -> Bytes {
        let body = json!({
            "system": [{"text": request.system}],
            "messages": [turn("user", request.user)],
            "inferenceConfig": {"maxTokens": request.cap},
        });
        body.to_string().into()
    }

    fn can_ping(&self, options: &Options, needs_cache_marks: bool) -> Result<(), &'static str> {
        if !needs_cache_marks {
            return Err("in Converse, pleat can renew only Claude's cache");
        }
        messages::Messages.can_ping(options, needs_cache_marks)
    }

    fn as_ping(&self, request: Json<'_>, _options: &Options) -> Vec<Splice> {
        let config = request.get("inferenceConfig");
        match config.is_object() {
            true => vec![Splice::set(config, PROFILE.cap_field, "1")],
            false => vec![Splice::set(request, "inferenceConfig", r#"{"maxTokens":1}"#)],
        }
    }

    fn read_document(&self, document: Json<'_>, reply: &mut Reply) {
        let fields = document.object();
        let blocks = fields.get("output").get("message").get("content").elements();
        blocks.into_iter().for_each(|block| read_output(&block.object(), reply));
        reply.stop(fields.get("stopReason"));
        read_usage(&fields, reply);
        reply.finished = true;
    }

    /// Reads an event as the stream's splitter gives it: an object with one field, named after the event.
    fn read_event(&self, data: Json<'_>, reply: &mut Reply) -> Event {
        let fields = data.object();
        if fields.get("error").is_present() {
            reply.fail(fields.get("error"));
            return Event::Last;
        }
        let Some((kind, event)) = fields.fields.first().map(|field| (&*field.name, field.value.object())) else {
            return Event::Prelude;
        };
        reply.is_at_boundary = kind.ends_with("Stop");
        match kind {
            "contentBlockStart" | "contentBlockDelta" => {
                read_output(&event.get("start").or(event.get("delta")).object(), reply)
            }
            "messageStop" => {
                reply.stop(event.get("stopReason"));
                reply.finished = true;
            }
            "metadata" => {
                read_usage(&event, reply);
                return Event::Last;
            }
            _ => {}
        }
        if reply.is_blank() && !reply.finished { Event::Prelude } else { Event::Content }
    }

    /// AWS's SDKs choose their exception type from `__type`.
    fn error(&self, status: u16, _code: &str, message: &str) -> String {
        let kind = match status {
            401 | 403 => "AccessDeniedException",
            402 => "ServiceQuotaExceededException",
            404 => "ResourceNotFoundException",
            500.. => "ServiceUnavailableException",
            _ => "ValidationException",
        };
        json!({"__type": kind, "message": message}).to_string()
    }
}

fn turn(role: &str, text: &str) -> serde_json::Value {
    json!({"role": role, "content": [{"text": text}]})
}

fn is_reasoning(block: Json<'_>) -> bool {
    block.get("reasoningContent").is_present()
}

fn is_cache_point(block: Json<'_>) -> bool {
    block.get("cachePoint").is_present()
}

fn thinking<'a>(request: &Object<'a>) -> Json<'a> {
    let own = request.get("additionalModelRequestFields").object();
    own.get("thinking").or(own.get("reasoning_config"))
}

fn service_named(tier: Json<'_>) -> String {
    match &*tier.get("type").text() {
        "default" => String::new(),
        "reserved" => Terms::PROVISIONED.to_owned(),
        name => label(name),
    }
}

/// Adds a cache point with the lifetime of `mark`, after the last block that one may follow.
fn cache_point_in(blocks: Json<'_>, mark: &str) -> Option<Splice> {
    let can_precede = |block: &Json<'_>| {
        let fields = block.object();
        let is_unfit = fields.get("reasoningContent").or(fields.get("document")).is_present();
        block.is_object() && !is_unfit && fields.get("text").bytes != b"\"\""
    };
    let last = blocks.elements().into_iter().rfind(can_precede).filter(|block| !is_cache_point(*block))?;
    let mut point = json!({"type": "default"});
    if let Some(lifetime) = Json::new(mark.as_bytes()).get("ttl").to_value().filter(|it| it.is_string()) {
        point["ttl"] = lifetime;
    }
    Some(Splice::insert(last.span().end, format!(",{}", json!({"cachePoint": point}))))
}

fn read_tool(message: &mut Message, tool: Json<'_>) {
    let fields = tool.object();
    message.note_mark(fields.get("cachePoint"));
    let own = fields.get("toolSpec").or(fields.get("systemTool")).object();
    if own.get("name").is_string() {
        message.tools.push(Tool {
            name: own.get("name").text().into(),
            description: own.get("description").text().into_owned(),
            schema: serde_json::from_slice(own.get("inputSchema").get("json").bytes).ok(),
            deferred: false,
            json: tool.raw().into_owned(),
        });
    }
}

fn read_blocks(message: &mut Message, blocks: Json<'_>, call: Option<&Arc<str>>) {
    for block in blocks.elements() {
        let fields = block.object();
        let Some((kind, value)) = fields.fields.iter().find(|it| it.value.is_present()).map(|it| (&*it.name, it.value))
        else {
            continue;
        };
        match kind {
            "text" if value.is_string() => message.push_text(value, call),
            "cachePoint" => message.note_mark(value),
            "json" if let Some(call) = call => message.push_json_block(block, value, call),
            "guardContent" if value.get("text").is_object() => message.push_text(value.get("text").get("text"), call),
            "citationsContent" => {
                value.get("content").elements().into_iter().for_each(|part| message.push_text(part.get("text"), call));
                message.has_citations = true;
            }
            "reasoningContent" => {
                let reasoning = value.get("reasoningText").object();
                message.reasoning += &reasoning.get("text").text();
                message.encrypted_bytes +=
                    reasoning.get("signature").or(value.get("redactedContent")).bytes.len().max(1);
            }
            "document" if value.get("source").get("text").is_string() => {
                message.push_text(value.get("source").get("text"), call)
            }
            "image" | "document" | "video" | "audio" => {
                let media_type = match &*value.get("format").text() {
                    "csv" | "html" | "md" | "txt" => "text",
                    _ => kind,
                };
                message.push_attachment(
                    block,
                    Attachment::of_type(media_type, value.get("source").get("bytes"), block),
                    call,
                );
            }
            "toolUse" | "toolResult" if call.is_none() => read_tool_block(message, kind, block, &value.object()),
            _ => message.push_opaque(block, call),
        }
    }
}

fn read_tool_block(message: &mut Message, kind: &str, block: Json<'_>, fields: &Object<'_>) {
    let call: Arc<str> = fields.get("toolUseId").text().into();
    // A server-side tool has both its call and its result in the reply.
    let is_server_tool =
        fields.get("type").text() == "server_tool_use" || (kind == "toolResult" && message.role == Role::Assistant);
    if is_server_tool {
        message.push_opaque(block, Some(&call));
    } else if kind == "toolUse" {
        message.push_call_as(&call, fields.get("name"), fields.get("input"));
    } else {
        let first_block = message.blocks.len();
        read_blocks(message, fields.get("content"), Some(&call));
        message.close_result(&call, first_block);
        if fields.get("status").text() == "error" {
            message.mark_failed(first_block);
        }
    }
}

/// Reads a whole block of a reply, or the start or a delta of one.
fn read_output(block: &Object<'_>, reply: &mut Reply) {
    reply.add_text(block.get("text"));
    block
        .get("citationsContent")
        .get("content")
        .elements()
        .into_iter()
        .for_each(|part| reply.add_text(part.get("text")));
    let reasoning = block.get("reasoningContent");
    reply.add_hidden_output(reasoning.get("reasoningText").or(reasoning).get("text"));
    let call = block.get("toolUse").object();
    reply.call(call.get("toolUseId"), call.get("name"));
    reply.add_hidden_output(call.get("input"));
    let is_server_tool = call.get("type").text() == "server_tool_use";
    reply.prompt_was_changed |= is_server_tool;
    reply.has_unpriced_tool |= is_server_tool;
}

/// Reads the usage. `inputTokens` excludes the cached tokens, unless the total shows that this model included them.
fn read_usage(holder: &Object<'_>, reply: &mut Reply) {
    let (usage, trace) = (holder.get("usage").object(), holder.get("trace").object());
    reply.model = label(&trace.get("promptRouter").get("invokedModelId").text());
    reply.terms.service = service_named(holder.get("serviceTier"));
    // Guardrails and optimised latency have prices that the catalogue lacks.
    reply.has_unpriced_tool |=
        trace.get("guardrail").is_present() || holder.get("performanceConfig").get("latency").text() == "optimized";
    let [input, cache_read, cache_write, output, total] =
        ["inputTokens", "cacheReadInputTokens", "cacheWriteInputTokens", "outputTokens", "totalTokens"]
            .map(|name| usage.get(name).count().unwrap_or(0));
    let without_cached = input.checked_sub(cache_read + cache_write).filter(|_| total == input + output);
    let long = usage.get("cacheDetails").elements().into_iter().filter(|write| write.get("ttl").text() == "1h");
    let cache_write_long = long.filter_map(|write| write.get("inputTokens").count()).sum::<Tokens>().min(cache_write);
    let billed = Usage { input: without_cached.unwrap_or(input), cache_read, cache_write, cache_write_long, output };
    reply.reports_cache = usage.get("cacheReadInputTokens").is_present();
    reply.reports_no_tokens = !usage.fields.is_empty() && billed == Usage::default();
    reply.usage = Some(billed).filter(|billed| *billed != Usage::default());
}
