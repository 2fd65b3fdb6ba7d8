//! The dialect of Google's `generateContent`, which accepts each field name in camel case or snake case.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use pleat_strategies::{AttachmentLoad, Role, Tokens};
use serde_json::json;

use crate::json::{Json, Object, Span};
use crate::profile::FREE_CACHE_LIFETIME;
use crate::splice::quoted;
use crate::{
    Attachment, Cap, Dialect, Event, KeyHeader, MediaTokens, Message, OneOff, Options, Profile, Reply, SignedReasoning,
    Splice, Terms, Usage, content, label, turns,
};

static PROFILE: Profile = Profile {
    path: "/generateContent",
    key_header: KeyHeader::Named("x-goog-api-key"),
    history_field: "contents",
    preamble_fields: &["tools", "systemInstruction", "system_instruction"],
    takes_bare_prompt: false,
    every_item_has_a_role: false,
    has_turns: true,
    reply_is_one_item: false,
    content_field: "parts",
    text_block_start: r#"{"text":"#,
    prefers_plain_text: false,
    signed_reasoning: SignedReasoning::Never,
    announces_reasoning: false,
    cap_field: "maxOutputTokens",
    cap_is_top_level: false,
    attachment_limit: |_| AttachmentLoad { count: 3000, bytes: 100_000_000 },
    frames_tools_like_responses: false,
    needs_cache_marks: |_, _| false,
    paid_cache_lifetime: FREE_CACHE_LIFETIME,
};

/// The field that holds a note in a result that has several fields.
const NOTE_FIELD: &str = "pleat_note";

pub struct Gemini;

/// Assigns ids to calls, which Gemini need not give any. The second call of a tool in a turn is answered by the second
/// result with that name.
#[derive(Default)]
struct CallIds(HashMap<String, usize>);

impl Dialect for Gemini {
    fn profile(&self) -> &'static Profile {
        &PROFILE
    }

    fn recognises(&self, request: &Object<'_>) -> bool {
        request.get("contents").is_present()
    }

    fn joins_next(&self, _element: Json<'_>) -> bool {
        false
    }

    fn read_preamble(&self, name: &str, value: Json<'_>) -> Message {
        let mut message = Message::new(Role::System);
        if name == "tools" {
            let tools = value.elements().into_iter().map(Json::object);
            tools.for_each(|tool| message.push_tools(field(&tool, "functionDeclarations")));
        } else {
            read_parts(&mut message, value.get("parts"));
        }
        message
    }

    fn read_item(&self, item: Json<'_>) -> Message {
        let fields = item.object();
        let mut message = Message::new(content::role(&fields.get("role").text()));
        read_parts(&mut message, fields.get("parts"));
        if message.role == Role::User && !message.blocks.is_empty() && message.blocks.iter().all(|it| it.call.is_some())
        {
            message.role = Role::Tool;
        }
        message
    }

    fn read_options(&self, request: &Object<'_>) -> Options {
        let config = field(request, "generationConfig").object();
        let cap = field(&config, PROFILE.cap_field);
        let tokens = cap.count().filter(|&tokens| tokens > 0);
        Options {
            model: request.get("model").text().trim_start_matches("models/").to_owned(),
            cap: tokens.map(|tokens| Cap { tokens, field: PROFILE.cap_field, span: cap.span() }),
            terms: Terms { service: service_named(field(request, "serviceTier")), ..Terms::default() },
            more_choices: field(&config, "candidateCount").count().unwrap_or(0).saturating_sub(1),
            ..Options::default()
        }
    }

    /// Vertex refuses a turn that has text after a result.
    fn can_be_joined(&self, turn: &Object<'_>) -> bool {
        let last = turn.get("parts").elements().pop().unwrap_or_default();
        !field(&last.object(), "functionResponse").is_present()
    }

    fn user_turn(&self, text: &str) -> Bytes {
        turn("user", text).to_string().into()
    }

    fn note_in_result(&self, item: Json<'_>, note: &str) -> Option<Splice> {
        let result = field(&item.get("parts").elements().pop()?.object(), "functionResponse");
        let response = Some(result.get("response")).filter(|response| response.is_object())?;
        let text = only_string(response).or(Some(response.get(NOTE_FIELD)).filter(|earlier| earlier.is_string()));
        Some(text.map_or_else(|| Splice::set(response, NOTE_FIELD, &quoted(note)), |text| turns::append(text, note)))
    }

    fn reply(&self, text: &str, _template: Json<'_>) -> Bytes {
        turn("model", text).to_string().into()
    }

    fn with_opening(&self, item: &Bytes, text: &str) -> Bytes {
        let first = Json::new(item).get("parts").elements().into_iter().next();
        let opening = first.map(|first| Splice::insert(first.span().start, format!("{},", json!({"text": text}))));
        Splice::apply(item, opening.into_iter().collect())
    }

    /// Returns the item unchanged, because a signature is bound to its own call and not to the earlier history.
    fn without_reasoning(&self, item: &Bytes) -> Bytes {
        item.clone()
    }

    fn without_results(&self, item: &Bytes) -> Bytes {
        content::without_blocks(self, item, |part| field(&part.object(), "functionResponse").is_present())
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

    /// Changes nothing, because Gemini's window limits only the prompt.
    fn lower_cap(&self, _request: &Object<'_>, _cap: &Cap, _tokens: Tokens) -> Vec<Splice> {
        Vec::new()
    }

    fn one_off(&self, request: &OneOff<'_>) -> Bytes {
        let body = json!({
            "systemInstruction": {"parts": [{"text": request.system}]},
            "contents": [turn("user", request.user)],
            "generationConfig": {"maxOutputTokens": request.cap},
        });
        body.to_string().into()
    }

    fn can_ping(&self, _options: &Options, _caches_on_request: bool) -> Result<(), &'static str> {
        Err("its API has no call that only renews the cache")
    }

    fn as_ping(&self, _request: Json<'_>, _options: &Options) -> Vec<Splice> {
        Vec::new()
    }

    /// Reads a whole reply. Without `alt=sse`, a stream arrives as one list of events, which this also reads.
    fn read_document(&self, document: Json<'_>, reply: &mut Reply) {
        listed(document).into_iter().for_each(|event| _ = self.read_event(event, reply));
        reply.finished = true;
    }

    fn read_event(&self, data: Json<'_>, reply: &mut Reply) -> Event {
        let event = data.object();
        reply.fail(event.get("error"));
        for (name, value) in [(&mut reply.id, "responseId"), (&mut reply.model, "modelVersion")] {
            if name.is_empty() {
                *name = label(&event.get(value).text());
            }
        }
        for candidate in event.get("candidates").elements().into_iter().map(Json::object) {
            candidate
                .get("content")
                .get("parts")
                .elements()
                .into_iter()
                .for_each(|part| read_output(&part.object(), reply));
            read_grounding(&candidate.get("groundingMetadata").object(), reply);
            reply.is_at_boundary = candidate.get("finishReason").is_present();
            reply.finished |= reply.is_at_boundary;
        }
        reply.finished |= event.get("promptFeedback").get("blockReason").is_present();
        let usage = read_usage(&event.get("usageMetadata").object(), reply);
        reply.usage = usage.or(reply.usage);
        // Gemini sends no closing event, so the end is inferred.
        if reply.error.is_some() || (reply.finished && usage.is_some()) { Event::Last } else { Event::Content }
    }

    fn error(&self, status: u16, _code: &str, message: &str) -> String {
        let name = match status {
            401 => "UNAUTHENTICATED",
            402 | 403 => "PERMISSION_DENIED",
            404 => "NOT_FOUND",
            504 => "DEADLINE_EXCEEDED",
            500.. => "UNAVAILABLE",
            _ => "INVALID_ARGUMENT",
        };
        json!({"error": {"code": status, "message": message, "status": name}}).to_string()
    }
}

impl CallIds {
    fn next(&mut self, name: Json<'_>) -> Arc<str> {
        let name = name.text();
        let count = self.0.entry(name.to_string()).or_default();
        *count += 1;
        format!("{name}#{count}").into()
    }
}

/// Finds a field by its name in camel case, or by the same name in snake case.
fn field<'a>(object: &Object<'a>, name: &str) -> Json<'a> {
    let letters = |name: &str| {
        name.bytes().filter(|&byte| byte != b'_').map(|byte| byte.to_ascii_lowercase()).collect::<Vec<u8>>()
    };
    let is_snake_case = |other: &str| other.contains('_') && letters(other) == letters(name);
    let found = object.fields.iter().find(|field| field.name == name || is_snake_case(&field.name));
    found.map(|field| field.value).unwrap_or_default()
}

/// The elements of a list. Google also accepts a single object in place of a list.
fn listed(value: Json<'_>) -> Vec<Json<'_>> {
    if value.is_object() { vec![value] } else { value.elements() }
}

fn turn(role: &str, text: &str) -> serde_json::Value {
    json!({"role": role, "parts": [{"text": text}]})
}

/// The text of a result that is an object with a single string field, as most are.
fn only_string(response: Json<'_>) -> Option<Json<'_>> {
    match &response.object().fields[..] {
        [only] if only.value.is_string() => Some(only.value),
        _ => None,
    }
}

fn read_parts(message: &mut Message, parts: Json<'_>) {
    let mut ids = CallIds::default();
    for part in listed(parts) {
        let fields = part.object();
        message.encrypted_bytes += field(&fields, "thoughtSignature").bytes.len();
        let call = field(&fields, "functionCall").object();
        let result = field(&fields, "functionResponse").object();
        let media = field(&fields, "inlineData").or(field(&fields, "fileData")).object();
        if fields.get("thought").is_true() {
            message.reasoning += &fields.get("text").text();
        } else if fields.get("text").is_string() {
            message.push_text(fields.get("text"), None);
        } else if !call.fields.is_empty() {
            message.push_call_as(&ids.next(call.get("name")), call.get("name"), call.get("args"));
        } else if !result.fields.is_empty() {
            read_result(message, &result, &ids.next(result.get("name")));
        } else if !media.fields.is_empty() {
            let attachment = Attachment::of_type(&field(&media, "mimeType").text(), media.get("data"), part);
            message.push_attachment(part, attachment, None);
        } else {
            message.push_opaque(part, None);
        }
    }
}

fn read_result(message: &mut Message, result: &Object<'_>, call: &Arc<str>) {
    let first_block = message.blocks.len();
    let response = result.get("response");
    match only_string(response) {
        Some(text) => message.push_text(text, Some(call)),
        None => message.push_result_object(response, call),
    }
    result.get("parts").elements().into_iter().for_each(|part| message.push_opaque(part, Some(call)));
    message.close_result(call, first_block);
    if response.get("error").is_present() {
        message.mark_failed(first_block);
    }
}

fn read_output(part: &Object<'_>, reply: &mut Reply) {
    if part.get("thought").is_true() {
        reply.add_hidden_output(part.get("text"))
    } else {
        reply.add_text(part.get("text"))
    }
    let call = part.get("functionCall").object();
    reply.call(Json::default(), call.get("name"));
    reply.add_hidden_output(call.get("args"));
}

/// Counts a reply's searches. A stream may repeat their list, so the counts are not added up.
fn read_grounding(grounding: &Object<'_>, reply: &mut Reply) {
    let queries = grounding.get("webSearchQueries").elements();
    let searches = queries.iter().filter(|query| !query.text().trim().is_empty()).count();
    reply.web_searches = reply.web_searches.max(searches as u64);
    reply.has_unpriced_tool |= grounding.get("groundingChunks").elements().iter().any(|it| it.get("maps").is_present());
}

/// Normalises a service tier. The Gemini API writes `flex` or `SERVICE_TIER_FLEX`, and Vertex writes `ON_DEMAND_FLEX`.
fn service_named(name: Json<'_>) -> String {
    let name = label(&name.text()).to_ascii_lowercase();
    match name.trim_start_matches("service_tier_").trim_start_matches("on_demand").trim_start_matches('_') {
        "provisioned_throughput" => Terms::PROVISIONED.to_owned(),
        service => service.to_owned(),
    }
}

fn read_media(usage: &Object<'_>) -> MediaTokens {
    let tokens = |list: &str, modality: &str| {
        let entry = usage.get(list).elements().into_iter().find(|entry| entry.get("modality").text() == modality);
        entry.and_then(|entry| entry.get("tokenCount").count()).unwrap_or(0)
    };
    let audio_cache_read = tokens("cacheTokensDetails", "AUDIO");
    MediaTokens {
        audio_input: tokens("promptTokensDetails", "AUDIO").saturating_sub(audio_cache_read),
        audio_cache_read,
        audio_output: tokens("candidatesTokensDetails", "AUDIO"),
        image_output: tokens("candidatesTokensDetails", "IMAGE"),
    }
}

/// Reads the usage. The prompt's figure includes the cached tokens. Thinking is billed as output, and content that the
/// server's tools fetched is billed as input.
fn read_usage(usage: &Object<'_>, reply: &mut Reply) -> Option<Usage> {
    let figure = |name| usage.get(name).count().unwrap_or(0);
    let prompt = usage.get("promptTokenCount").count().filter(|&tokens| tokens > 0)?;
    let cache_read = figure("cachedContentTokenCount").min(prompt);
    let fetched = figure("toolUsePromptTokenCount");
    // Gemini omits a figure that is zero, but a stream gives its cached tokens only at the end.
    reply.reports_cache = reply.finished || cache_read > 0;
    reply.prompt_was_changed |= fetched > 0;
    let service = usage.get("serviceTier").or(usage.get("trafficType"));
    if service.is_present() {
        reply.terms.service = service_named(service);
    }
    reply.media = read_media(usage);
    let output = figure("candidatesTokenCount") + figure("thoughtsTokenCount");
    Some(Usage { input: prompt - cache_read + fetched, cache_read, output, ..Usage::default() })
}
