//! The dialect of OpenAI Chat Completions, which many other servers also speak.

use bytes::Bytes;
use pleat_strategies::{Role, Tokens};
use serde_json::json;

use crate::json::{Json, Object, Span};
use crate::profile::{FREE_CACHE_LIFETIME, OPENAI_ATTACHMENT_LIMIT};
use crate::splice::without_fields;
use crate::{
    Cap, Dialect, Event, Format, KeyHeader, Message, OneOff, Options, Profile, Reply, SignedReasoning, Splice, content,
    turns,
};

/// The fields in which gateways carry Anthropic's signed reasoning. `reasoning_content` is not among them: it is
/// unsigned, and DeepSeek and Kimi need it.
const SIGNED_REASONING: [&str; 3] = ["reasoning_details", "thinking_blocks", "reasoning"];

static PROFILE: Profile = Profile {
    path: "/chat/completions",
    key_header: KeyHeader::Bearer,
    history_field: "messages",
    preamble_fields: &["tools", "functions"],
    takes_bare_prompt: false,
    every_item_has_a_role: true,
    has_turns: true,
    reply_is_one_item: true,
    content_field: "content",
    text_block_start: content::TEXT_BLOCK_START,
    prefers_plain_text: true,
    signed_reasoning: SignedReasoning::OfClaude,
    announces_reasoning: false,
    cap_field: "max_tokens",
    cap_is_top_level: true,
    attachment_limit: |_| OPENAI_ATTACHMENT_LIMIT,
    frames_tools_like_responses: false,
    needs_cache_marks: |model, host| {
        model.trim_start_matches('~').starts_with("anthropic/") || (host == "openrouter.ai" && model.contains("claude"))
    },
    paid_cache_lifetime: FREE_CACHE_LIFETIME,
};

pub struct Chat;

impl Dialect for Chat {
    fn profile(&self) -> &'static Profile {
        &PROFILE
    }

    fn recognises(&self, request: &Object<'_>) -> bool {
        request.get("messages").is_present()
    }

    fn joins_next(&self, _element: Json<'_>) -> bool {
        false
    }

    fn read_preamble(&self, name: &str, value: Json<'_>) -> Message {
        content::read_preamble(name, value)
    }

    fn read_item(&self, item: Json<'_>) -> Message {
        let fields = item.object();
        let mut message = Message::new(content::role(&fields.get("role").text()));
        message.note_mark(fields.get("cache_control"));
        if message.role == Role::Tool {
            content::read_result(
                &mut message,
                fields.get("content"),
                fields.get("tool_call_id").or(fields.get("name")),
            );
            return message;
        }
        message.name = fields.get("name").text().into_owned();
        content::read(&mut message, fields.get("content"), None);
        message.reasoning +=
            &fields.get("reasoning_content").or(fields.get("reasoning")).or(fields.get("thinking")).text();
        if message.reasoning.is_empty() {
            message.encrypted_bytes += fields.get("reasoning_details").or(fields.get("thinking_blocks")).bytes.len();
        }
        for call in calls(&fields) {
            let (id, function) = function(call);
            message.push_call(id, function.get("name"), function.get("arguments").or(function.get("input")));
        }
        message
    }

    fn read_options(&self, request: &Object<'_>) -> Options {
        Options {
            is_stored: request.get("store").is_true(),
            format: Format::read(request.get("response_format").get("json_schema")),
            ..Options::common(request, &["max_completion_tokens", "max_tokens"])
        }
    }

    fn can_be_joined(&self, _turn: &Object<'_>) -> bool {
        true
    }

    fn user_turn(&self, text: &str) -> Bytes {
        content::plain_turn("user", text)
    }

    fn note_in_result(&self, item: Json<'_>, note: &str) -> Option<Splice> {
        turns::note_in_result(item, "content", note, PROFILE.text_block_start)
    }

    fn reply(&self, text: &str, template: Json<'_>) -> Bytes {
        let mut item = json!({"role": "assistant", "content": text});
        if template.get("reasoning_content").is_string() {
            item["reasoning_content"] = "".into();
        }
        item.to_string().into()
    }

    fn with_opening(&self, item: &Bytes, text: &str) -> Bytes {
        content::with_opening(item, text)
    }

    fn without_reasoning(&self, item: &Bytes) -> Bytes {
        content::without_reasoning(self, &without_fields(Json::new(item), &SIGNED_REASONING).into())
    }

    /// Returns the item unchanged, because results are separate items in this API.
    fn without_results(&self, item: &Bytes) -> Bytes {
        item.clone()
    }

    fn mark_item(&self, item: Json<'_>, mark: &str) -> Option<Splice> {
        content::mark(item.get("content"), mark)
    }

    fn mark_preamble(&self, _request: &Object<'_>, _mark: &str) -> Option<Splice> {
        None
    }

    fn mark_tools(&self, _request: &Object<'_>, _mark: &str) -> Option<Splice> {
        None
    }

    fn ask_for_usage(&self, request: &Object<'_>, span: Span) -> Option<Splice> {
        const ASK: &str = r#"{"include_usage":true}"#;
        match request.get("stream_options") {
            options if options.get("include_usage").is_true() => None,
            options if options.is_object() => Some(Splice::set(options, "include_usage", "true")),
            options if options.bytes.is_empty() => Some(Splice::append(span, false, "stream_options", ASK)),
            options => Some(Splice::new(options.span(), ASK)),
        }
    }

    fn lower_cap(&self, _request: &Object<'_>, cap: &Cap, tokens: Tokens) -> Vec<Splice> {
        vec![cap.set_to(tokens)]
    }

    fn one_off(&self, request: &OneOff<'_>) -> Bytes {
        let messages =
            json!([{"role": "system", "content": request.system}, {"role": "user", "content": request.user}]);
        let mut body = json!({"model": request.model, "messages": messages});
        // OpenAI's newer models refuse the old name, and many other servers ignore the new one.
        let is_openai = ["gpt-", "o1", "o3", "o4"].iter().any(|family| request.model.starts_with(family));
        let field = request.template.cap.as_ref().map_or("max_tokens", |cap| cap.field);
        body[if is_openai { "max_completion_tokens" } else { field }] = request.cap.into();
        body.to_string().into()
    }

    /// Only Claude behind a gateway can be pinged. It accepts a cap of one token, which OpenAI's reasoning models
    /// refuse.
    fn can_ping(&self, _options: &Options, needs_cache_marks: bool) -> Result<(), &'static str> {
        if needs_cache_marks { Ok(()) } else { Err("Chat Completions has no call for that") }
    }

    fn as_ping(&self, request: Json<'_>, options: &Options) -> Vec<Splice> {
        vec![Splice::set(request, options.cap.as_ref().map_or(PROFILE.cap_field, |cap| cap.field), "1")]
    }

    fn read_document(&self, document: Json<'_>, reply: &mut Reply) {
        read_choices(&document.object(), "message", reply);
        reply.finished = true;
    }

    fn read_event(&self, data: Json<'_>, reply: &mut Reply) -> Event {
        if data.bytes == b"[DONE]" {
            reply.finished = true;
            return Event::Last;
        }
        let chunk = data.object();
        match read_choices(&chunk, "delta", reply) {
            _ if chunk.get("error").is_present() => Event::Last,
            0 if chunk.get("usage").is_present() => Event::UsageOnly,
            0 => Event::Prelude,
            _ if reply.output_bytes == 0 && !reply.finished && says_nothing(&chunk) => Event::Prelude,
            _ => Event::Content,
        }
    }

    fn error(&self, _status: u16, code: &str, message: &str) -> String {
        openai_error(code, message)
    }
}

pub(super) fn openai_error(code: &str, message: &str) -> String {
    json!({"error": {"message": message, "type": code, "param": null, "code": code}}).to_string()
}

fn calls<'a>(message: &Object<'a>) -> impl Iterator<Item = Json<'a>> + use<'a> {
    let legacy = Some(message.get("function_call")).filter(|call| call.is_object());
    message.get("tool_calls").elements().into_iter().chain(legacy)
}

/// A call's id, and the object that holds its name and arguments.
fn function(call: Json<'_>) -> (Json<'_>, Object<'_>) {
    let fields = call.object();
    (fields.get("id"), fields.get("function").or(fields.get("custom")).or(call).object())
}

/// Whether the chunk has no content. Many servers open a stream with one that only names the role.
fn says_nothing(chunk: &Object<'_>) -> bool {
    let mut fields = chunk.get("choices").elements().into_iter().flat_map(|choice| choice.get("delta").object().fields);
    fields.all(|field| field.name == "role" || matches!(field.value.bytes, b"null" | b"\"\"" | b"[]"))
}

/// Reads a reply's or chunk's choices and usage. Returns the number of choices.
fn read_choices(fields: &Object<'_>, holder: &str, reply: &mut Reply) -> usize {
    let choices = fields.get("choices").elements();
    for choice in choices.iter().map(|choice| choice.object()) {
        let message = choice.get(holder).object();
        // A legacy completion has its text in the choice itself.
        reply.add_text(message.get("content").or(choice.get("text")));
        message.get("content").elements().into_iter().for_each(|block| reply.add_text(block.get("text")));
        // A search model cites its sources, but does not say how many searches it made.
        if message.get("annotations").elements().iter().any(|note| note.get("url_citation").is_present()) {
            (reply.web_searches, reply.has_unpriced_tool) = (reply.web_searches.max(1), true);
        }
        reply.add_hidden_output(message.get("reasoning_content").or(message.get("reasoning")));
        for (id, function) in calls(&message).map(function) {
            reply.call(id, function.get("name"));
            reply.add_hidden_output(function.get("arguments"));
        }
        reply.is_at_boundary = !choice.get("finish_reason").text().is_empty();
        reply.finished |= reply.is_at_boundary;
        reply.stop(choice.get("finish_reason"));
        reply.fail(choice.get("error"));
        reply.read_inclusive_usage(choice.get("usage"));
    }
    reply.fail(fields.get("error"));
    reply.read_names(fields);
    reply.terms.read(fields);
    reply.read_inclusive_usage(fields.get("usage").or(fields.get("x_groq").get("usage")));
    choices.len()
}
