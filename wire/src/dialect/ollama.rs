//! The dialect of Ollama's own `/api/chat`. It resembles Chat Completions, but content is always a string and calls
//! need no ids.

use bytes::Bytes;
use pleat_strategies::{Role, Tokens};
use serde_json::json;

use crate::json::{Json, Object, Span};
use crate::profile::{FREE_CACHE_LIFETIME, OPENAI_ATTACHMENT_LIMIT};
use crate::{
    Cap, Dialect, Event, KeyHeader, Message, OneOff, Options, Profile, Reply, SignedReasoning, Splice, Usage, content,
    turns,
};

static PROFILE: Profile = Profile {
    path: "/api/chat",
    key_header: KeyHeader::Bearer,
    history_field: "messages",
    preamble_fields: &["tools"],
    takes_bare_prompt: false,
    every_item_has_a_role: true,
    has_turns: true,
    reply_is_one_item: true,
    content_field: "content",
    text_block_start: content::TEXT_BLOCK_START,
    prefers_plain_text: true,
    signed_reasoning: SignedReasoning::Never,
    announces_reasoning: true,
    cap_field: "num_predict",
    cap_is_top_level: false,
    attachment_limit: |_| OPENAI_ATTACHMENT_LIMIT,
    frames_tools_like_responses: false,
    needs_cache_marks: |_, _| false,
    paid_cache_lifetime: FREE_CACHE_LIFETIME,
};

pub struct Ollama;

impl Dialect for Ollama {
    fn profile(&self) -> &'static Profile {
        &PROFILE
    }

    fn recognises(&self, request: &Object<'_>) -> bool {
        let names_tool = |item: Json<'_>| item.get("tool_name").is_present();
        request.get("options").is_object() || request.get("messages").elements().into_iter().any(names_tool)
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
        // A result need not name its tool, so all calls get the same empty id and are matched by order.
        if message.role == Role::Tool {
            content::read_result(&mut message, fields.get("content"), Json::default());
        } else {
            content::read(&mut message, fields.get("content"), None);
        }
        message.reasoning += &fields.get("thinking").text();
        for function in functions(&fields) {
            message.push_call_as(&"".into(), function.get("name"), function.get("arguments"));
        }
        // An image cannot be replaced with text, so it is kept or dropped with its message.
        fields.get("images").elements().into_iter().for_each(|image| message.push_opaque(image, None));
        message
    }

    fn read_options(&self, request: &Object<'_>) -> Options {
        let options = request.get("options").object();
        let positive = |value: Json<'_>| value.count().filter(|&tokens| tokens > 0);
        let cap = options.get(PROFILE.cap_field);
        Options {
            model: request.get("model").text().into_owned(),
            stream: request.get("stream").bytes != b"false",
            cap: positive(cap).map(|tokens| Cap { tokens, field: PROFILE.cap_field, span: cap.span() }),
            window: positive(options.get("num_ctx")),
            ..Options::default()
        }
    }

    fn can_be_joined(&self, turn: &Object<'_>) -> bool {
        turn.get("images").elements().is_empty()
    }

    fn user_turn(&self, text: &str) -> Bytes {
        content::plain_turn("user", text)
    }

    fn note_in_result(&self, item: Json<'_>, note: &str) -> Option<Splice> {
        turns::note_in_result(item, "content", note, PROFILE.text_block_start)
    }

    fn reply(&self, text: &str, _template: Json<'_>) -> Bytes {
        content::plain_turn("assistant", text)
    }

    fn with_opening(&self, item: &Bytes, text: &str) -> Bytes {
        content::with_opening(item, text)
    }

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

    /// Keeps the template's `num_ctx`, because a different one would make Ollama reload the model.
    fn one_off(&self, request: &OneOff<'_>) -> Bytes {
        let messages =
            json!([{"role": "system", "content": request.system}, {"role": "user", "content": request.user}]);
        let mut body = json!({"model": request.model, "messages": messages, "options": {"num_predict": request.cap}});
        if let Some(window) = request.template.window {
            body["options"]["num_ctx"] = window.into();
        }
        body.to_string().into()
    }

    fn can_ping(&self, _options: &Options, _caches_on_request: bool) -> Result<(), &'static str> {
        Err("its API has no call that only renews the cache")
    }

    fn as_ping(&self, _request: Json<'_>, _options: &Options) -> Vec<Splice> {
        Vec::new()
    }

    fn read_document(&self, document: Json<'_>, reply: &mut Reply) {
        self.read_event(document, reply);
    }

    fn read_event(&self, data: Json<'_>, reply: &mut Reply) -> Event {
        let line = data.object();
        let message = line.get("message").object();
        reply.add_text(message.get("content"));
        reply.add_hidden_output(message.get("thinking"));
        for function in functions(&message) {
            reply.call(Json::default(), function.get("name"));
            reply.add_hidden_output(function.get("arguments"));
        }
        reply.fail(line.get("error"));
        reply.finished |= line.get("done").is_true();
        if let Some(prompt) = line.get("prompt_eval_count").count() {
            let cached = line.get("prompt_eval_cached_count").count();
            let (cache_read, output) = (cached.unwrap_or(0).min(prompt), line.get("eval_count").count().unwrap_or(0));
            reply.usage = Some(Usage { input: prompt - cache_read, cache_read, output, ..Usage::default() });
            reply.reports_cache = cached.is_some();
        }
        if reply.finished || reply.error.is_some() { Event::Last } else { Event::Content }
    }

    fn error(&self, _status: u16, _code: &str, message: &str) -> String {
        json!({"error": message}).to_string()
    }
}

/// The route and the body that load a model without asking it anything.
pub fn loading(model: &str) -> (&'static str, String) {
    ("/api/generate", json!({"model": model, "stream": false}).to_string())
}

fn functions<'a>(message: &Object<'a>) -> impl Iterator<Item = Object<'a>> + use<'a> {
    message.get("tool_calls").elements().into_iter().map(|call| call.get("function").object())
}
