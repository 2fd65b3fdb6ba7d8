//! The dialect of OpenAI's Responses API.

use std::sync::Arc;

use bytes::Bytes;
use pleat_strategies::{Role, Tokens};
use serde_json::json;

use super::chat::openai_error;
use crate::json::{Json, Object, Span};
use crate::objects::{RESPONSES, StoredHistory, item_path, path_of};
use crate::profile::OPENAI_ATTACHMENT_LIMIT;
use crate::time::MINUTE;
use crate::{
    Attachment, Cap, Charge, Dialect, Event, Format, KeyHeader, Message, OneOff, Options, Profile, Reply,
    SignedReasoning, Splice, content, turns,
};

const MIN_CAP: &str = "16";

static PROFILE: Profile = Profile {
    path: RESPONSES,
    key_header: KeyHeader::Bearer,
    history_field: "input",
    preamble_fields: &["tools", "instructions"],
    takes_bare_prompt: true,
    every_item_has_a_role: false,
    has_turns: false,
    reply_is_one_item: false,
    content_field: "content",
    text_block_start: r#"{"type":"input_text","text":"#,
    prefers_plain_text: false,
    signed_reasoning: SignedReasoning::Never,
    announces_reasoning: true,
    cap_field: "max_output_tokens",
    cap_is_top_level: true,
    attachment_limit: |_| OPENAI_ATTACHMENT_LIMIT,
    frames_tools_like_responses: true,
    needs_cache_marks: |_, _| false,
    paid_cache_lifetime: 30 * MINUTE,
};

pub struct Responses;

impl Dialect for Responses {
    fn profile(&self) -> &'static Profile {
        &PROFILE
    }

    fn recognises(&self, request: &Object<'_>) -> bool {
        request.get("input").is_present()
    }

    fn joins_next(&self, element: Json<'_>) -> bool {
        memchr::memmem::find(element.bytes, b"\"reasoning\"").is_some() && element.get("type").text() == "reasoning"
    }

    fn read_preamble(&self, name: &str, value: Json<'_>) -> Message {
        content::read_preamble(name, value)
    }

    fn read_item(&self, item: Json<'_>) -> Message {
        let mut message = Message::new(Role::Assistant);
        item.sequence().into_iter().for_each(|element| read_element(element, &mut message));
        message
    }

    fn read_options(&self, request: &Object<'_>) -> Options {
        let previous = request.get("previous_response_id");
        let conversation = request.get("conversation");
        let in_reply =
            previous.is_present().then(|| StoredHistory::reply(RESPONSES, "previous_response_id", &previous.text()));
        let in_conversation = conversation
            .is_present()
            .then(|| StoredHistory::conversation(&conversation.get("id").or(conversation).text()));
        let is_background = request.get("background").is_true();
        Options {
            stored_history: in_reply.or(in_conversation),
            is_stored: is_background || request.get("store").bytes != b"false",
            is_background,
            format: Format::read(request.get("text").get("format")),
            ..Options::common(request, &[PROFILE.cap_field])
        }
    }

    fn can_be_joined(&self, _turn: &Object<'_>) -> bool {
        true
    }

    fn user_turn(&self, text: &str) -> Bytes {
        let content = [json!({"type": "input_text", "text": text})];
        json!({"type": "message", "role": "user", "content": content}).to_string().into()
    }

    fn note_in_result(&self, item: Json<'_>, note: &str) -> Option<Splice> {
        let holds_text = matches!(&*item.get("type").text(), "function_call_output" | "custom_tool_call_output");
        holds_text.then(|| turns::note_in_result(item, "output", note, PROFILE.text_block_start)).flatten()
    }

    fn reply(&self, text: &str, _template: Json<'_>) -> Bytes {
        let content = [json!({"type": "output_text", "text": text})];
        json!({"type": "message", "role": "assistant", "content": content}).to_string().into()
    }

    /// The text becomes a separate item, because nothing may come between reasoning and the item that it leads to.
    fn with_opening(&self, item: &Bytes, text: &str) -> Bytes {
        [&self.reply(text, Json::default()), &b","[..], item].concat().into()
    }

    /// Returns the item unchanged. Reasoning in this API is bound only to the items after it, so a cut never
    /// invalidates it.
    fn without_reasoning(&self, item: &Bytes) -> Bytes {
        item.clone()
    }

    /// Returns the item unchanged, because results are separate items in this API.
    fn without_results(&self, item: &Bytes) -> Bytes {
        item.clone()
    }

    fn mark_item(&self, _item: Json<'_>, _mark: &str) -> Option<Splice> {
        None
    }

    fn mark_preamble(&self, _request: &Object<'_>, _mark: &str) -> Option<Splice> {
        None
    }

    fn mark_tools(&self, _request: &Object<'_>, _mark: &str) -> Option<Splice> {
        None
    }

    fn ask_for_usage(&self, _request: &Object<'_>, _span: Span) -> Option<Splice> {
        None
    }

    fn lower_cap(&self, _request: &Object<'_>, cap: &Cap, tokens: Tokens) -> Vec<Splice> {
        vec![cap.set_to(tokens)]
    }

    fn one_off(&self, request: &OneOff<'_>) -> Bytes {
        let input = [json!({"role": "user", "content": [{"type": "input_text", "text": request.user}]})];
        let mut body = json!({"model": request.model, "instructions": request.system, "input": input, "store": false});
        // The backend behind a ChatGPT login accepts only streams, and no cap.
        body["stream"] = request.template.stream.into();
        if request.template.cap.is_some() || !request.template.stream {
            body["max_output_tokens"] = request.cap.into();
        }
        body.to_string().into()
    }

    fn can_ping(&self, options: &Options, _caches_on_request: bool) -> Result<(), &'static str> {
        if options.is_background { Err("its responses are made in the background") } else { Ok(()) }
    }

    fn as_ping(&self, request: Json<'_>, _options: &Options) -> Vec<Splice> {
        let cache_options = request.get("prompt_cache_options");
        let prewarm = match cache_options.is_object() {
            true => Splice::set(cache_options, "prewarm", "true"),
            false => Splice::set(request, "prompt_cache_options", r#"{"prewarm":true}"#),
        };
        // The cap guards against a server that ignores the option and would write a whole reply.
        vec![prewarm, Splice::set(request, PROFILE.cap_field, MIN_CAP)]
    }

    fn read_document(&self, document: Json<'_>, reply: &mut Reply) {
        let response = document.object();
        for item in response.get("output").elements().into_iter().map(Json::object) {
            item.get("content").elements().into_iter().for_each(|block| match &*item.get("type").text() {
                "reasoning" => reply.add_hidden_output(block.get("text")),
                _ => reply.add_text(block.get("text")),
            });
            reply.add_hidden_output(item.get("arguments"));
            read_output_item(&item, reply);
        }
        read_outcome(&response, reply);
        reply.is_pending = matches!(&*response.get("status").text(), "queued" | "in_progress");
    }

    fn read_event(&self, data: Json<'_>, reply: &mut Reply) -> Event {
        let event = data.object();
        let kind = event.get("type").text();
        reply.is_at_boundary = kind.ends_with(".done");
        if kind.starts_with("response.output_item.") {
            reply.is_reasoning = !reply.is_at_boundary && event.get("item").get("type").text() == "reasoning";
        }
        match &*kind {
            "response.created" | "response.queued" | "response.in_progress" | "keepalive" => {
                reply.read_names(&event.get("response").object());
                return Event::Prelude;
            }
            "response.completed" | "response.incomplete" | "response.failed" | "response.cancelled" => {
                read_outcome(&event.get("response").object(), reply);
                return Event::Last;
            }
            // These events concern the account, the socket or a later response, even if they hold an error.
            kind if ["codex.", "responsesapi.", "response.steer."].iter().any(|start| kind.starts_with(start)) => {
                return Event::Prelude;
            }
            kind if kind == "error" || event.get("error").is_present() => {
                reply.fail(event.get("error").or(data));
                return Event::Last;
            }
            "response.output_text.delta" => reply.add_text(event.get("delta")),
            "response.output_item.done" => read_output_item(&event.get("item").object(), reply),
            _ => reply.add_hidden_output(event.get("delta")),
        }
        // A server-side tool starts working, and costing money, as soon as its item is added.
        let opens_text = kind.ends_with("_part.added")
            || (kind.ends_with("_item.added")
                && matches!(&*event.get("item").get("type").text(), "message" | "reasoning"));
        if opens_text && reply.is_blank() { Event::Prelude } else { Event::Content }
    }

    fn error(&self, _status: u16, code: &str, message: &str) -> String {
        openai_error(code, message)
    }
}

fn read_element(element: Json<'_>, message: &mut Message) {
    if element.is_string() {
        message.role = Role::User;
        return message.push_text(element, None);
    }
    let fields = element.object();
    let id = fields.get("call_id").or(fields.get("approval_request_id")).or(fields.get("id"));
    let link: Arc<str> = id.text().into();
    match &*fields.get("type").text() {
        "message" | "" if fields.get("role").is_present() => {
            message.role = content::role(&fields.get("role").text());
            content::read(message, fields.get("content"), None);
        }
        "reasoning" => {
            let summaries = [fields.get("summary"), fields.get("content")].into_iter().flat_map(Json::elements);
            summaries.for_each(|summary| message.reasoning += &summary.get("text").text());
            message.encrypted_bytes += fields.get("encrypted_content").bytes.len().max(1);
        }
        "function_call" | "custom_tool_call" => {
            message.push_call(id, fields.get("name"), fields.get("arguments").or(fields.get("input")));
        }
        "additional_tools" => {
            message.role = Role::System;
            message.push_tools(fields.get("tools"));
        }
        kind if kind.ends_with("_output") || kind.ends_with("_response") => {
            message.role = Role::Tool;
            let first_block = message.blocks.len();
            read_output(element, fields.get("output"), id, message);
            let outcomes = fields.get("output").elements().into_iter().map(|stream| stream.get("outcome"));
            let has_bad_status = outcomes.filter_map(|outcome| outcome.get("exit_code").count()).any(|code| code > 0);
            if has_bad_status || fields.get("status").text() == "failed" {
                message.mark_failed(first_block);
            }
        }
        // This also matches `program` items, and any new kind of item that a later one answers.
        kind if kind.ends_with("_call") || kind.ends_with("_request") || fields.get("call_id").is_string() => {
            message.push_opaque(element, Some(&link).filter(|_| id.is_present()));
        }
        "item_reference" | "" => message.push_opaque(element, None),
        // These are compaction items and tool lists, which the server needs in their places.
        _ => {
            message.role = Role::System;
            message.push_opaque(element, None);
        }
    }
    // A program's calls are kept or dropped with the program, even before it has any output.
    let caller = fields.get("caller").get("caller_id");
    if caller.is_string() && message.role == Role::Assistant {
        message.push_link(&caller.text().into());
    }
}

fn read_output(element: Json<'_>, output: Json<'_>, id: Json<'_>, message: &mut Message) {
    let call: Arc<str> = id.text().into();
    let streams = output.elements();
    if streams.iter().any(|stream| stream.get("stdout").is_string()) {
        for stream in streams.into_iter().map(Json::object) {
            message.push_text(stream.get("stdout"), Some(&call));
            message.push_text(stream.get("stderr"), Some(&call));
        }
    } else if let Some(screenshot) = Attachment::read(&output.get("type").text(), output, &output.object()) {
        message.push_screenshot(output, screenshot, &call);
    } else {
        return content::read_result(message, output.or(element), id);
    }
    message.close_result(&call, 0);
}

fn read_output_item(item: &Object<'_>, reply: &mut Reply) {
    reply.call(item.get("call_id"), item.get("name"));
    reply.list_item(item.get("id").is_string().then(|| item_path(&item.get("id").text())));
    let container = item.get("container_id");
    reply.add_objects(container.is_string().then(|| path_of("/containers", &container.text())));
    let kind = item.get("type").text();
    reply.has_unpriced_tool |= matches!(&*kind, "file_search_call" | "code_interpreter_call");
    // Opening a page is free. If the reply has `tool_usage`, that overrides this count.
    let is_search = kind == "web_search_call" && matches!(&*item.get("action").get("type").text(), "search" | "");
    reply.web_searches += u64::from(is_search);
    reply.prompt_was_changed |= kind == "compaction" || (kind.ends_with("_call") && !item.get("call_id").is_present());
}

fn read_tool_usage(tools: Json<'_>, reply: &mut Reply) {
    reply.web_searches = tools.get("web_search").get("num_requests").count().unwrap_or(reply.web_searches);
    let mut image_usage = Reply::default();
    image_usage.read_inclusive_usage(tools.get("image_gen"));
    let other_model = Some("image_generation".to_owned());
    reply.tool_model = image_usage.usage.map(|usage| Charge { usage, other_model, ..Charge::default() });
}

fn read_outcome(response: &Object<'_>, reply: &mut Reply) {
    reply.read_inclusive_usage(response.get("usage"));
    reply.read_names(response);
    reply.terms.read(response);
    read_tool_usage(response.get("tool_usage"), reply);
    reply.fail(response.get("error"));
    reply.stop(response.get("incomplete_details").get("reason"));
    reply.prompt_was_changed |= response.get("truncation").text() == "auto";
    reply.finished = true;
}
