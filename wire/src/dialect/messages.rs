//! The dialect of Anthropic's Messages API.

use bytes::Bytes;
use pleat_strategies::{AttachmentLoad, Role, Tokens};
use serde_json::json;

use crate::json::{Json, Object, Span};
use crate::objects::{MESSAGES, StoredHistory, named_in, path_of};
use crate::profile::FREE_CACHE_LIFETIME;
use crate::{
    Cap, Charge, Dialect, Event, Format, KeyHeader, Message, OneOff, Options, Profile, Reply, SignedReasoning, Splice,
    Thinking, ToolChoice, Usage, content, turns,
};

const MIN_THINKING_BUDGET: Tokens = 1024;
/// Iterations beyond this many are priced together.
const MAX_ITERATIONS: usize = 64;

static PROFILE: Profile = Profile {
    path: MESSAGES,
    key_header: KeyHeader::Named("x-api-key"),
    history_field: "messages",
    preamble_fields: &["tools", "system"],
    takes_bare_prompt: false,
    every_item_has_a_role: true,
    has_turns: true,
    reply_is_one_item: false,
    content_field: "content",
    text_block_start: content::TEXT_BLOCK_START,
    prefers_plain_text: false,
    signed_reasoning: SignedReasoning::Always,
    announces_reasoning: true,
    cap_field: "max_tokens",
    cap_is_top_level: true,
    attachment_limit: |window| AttachmentLoad {
        count: if window >= Some(1_000_000) { 600 } else { 100 },
        bytes: 28_000_000,
    },
    frames_tools_like_responses: false,
    needs_cache_marks: |_, _| true,
    paid_cache_lifetime: FREE_CACHE_LIFETIME,
};

pub struct Messages;

impl Dialect for Messages {
    fn profile(&self) -> &'static Profile {
        &PROFILE
    }

    fn recognises(&self, request: &Object<'_>) -> bool {
        request.get("messages").is_present() && has_fields_that_chat_lacks(request)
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
        content::read(&mut message, fields.get("content"), None);
        let only_results = !message.blocks.is_empty() && message.blocks.iter().all(|block| block.call.is_some());
        if message.role == Role::User && only_results {
            message.role = Role::Tool;
        }
        message.pinned |= message.role == Role::System && fields.get("output_config").is_present();
        message
    }

    fn read_options(&self, request: &Object<'_>) -> Options {
        let user = request.get("metadata").get("user_id").text();
        let session = Json::new(user.as_bytes()).get("session_id").text();
        let account = Json::new(user.as_bytes()).get("account_uuid").text();
        let thread = request.get("thread");
        Options {
            account: Some(account.into_owned()).filter(|it| !it.is_empty()),
            stored_history: (thread.get("type").text() == "continue")
                .then(|| StoredHistory::reply(MESSAGES, "thread", &thread.get("previous_message_id").text())),
            cloud_version: Some(request.get("anthropic_version").text().into_owned()).filter(|it| !it.is_empty()),
            is_stored: thread.is_present(),
            thinking: Thinking::read(request.get("thinking")),
            format: Format::read(request.get("output_config").get("format").or(request.get("output_format"))),
            session: (!session.is_empty()).then(|| session.into_owned()),
            ..Options::common(request, &["max_tokens"])
        }
    }

    fn can_be_joined(&self, _turn: &Object<'_>) -> bool {
        true
    }

    fn user_turn(&self, text: &str) -> Bytes {
        content::plain_turn("user", text)
    }

    fn note_in_result(&self, item: Json<'_>, note: &str) -> Option<Splice> {
        let result = item.get("content").elements().pop().filter(|block| block.get("type").text() == "tool_result")?;
        turns::note_in_result(result, "content", note, PROFILE.text_block_start)
    }

    fn reply(&self, text: &str, _template: Json<'_>) -> Bytes {
        content::plain_turn("assistant", text)
    }

    fn with_opening(&self, item: &Bytes, text: &str) -> Bytes {
        content::with_opening(item, text)
    }

    fn without_reasoning(&self, item: &Bytes) -> Bytes {
        content::without_reasoning(self, item)
    }

    fn without_results(&self, item: &Bytes) -> Bytes {
        content::without_blocks(self, item, |block| block.get("tool_use_id").is_present())
    }

    /// A system message that is cleared after its turn cannot carry a mark.
    fn mark_item(&self, item: Json<'_>, mark: &str) -> Option<Splice> {
        let fields = item.object();
        content::mark(fields.get("content"), mark).filter(|_| !fields.get("clear_at").is_present())
    }

    fn mark_preamble(&self, request: &Object<'_>, mark: &str) -> Option<Splice> {
        content::mark(request.get("system"), mark).or_else(|| self.mark_tools(request, mark))
    }

    fn mark_tools(&self, request: &Object<'_>, mark: &str) -> Option<Splice> {
        let tool = request.get("tools").elements().into_iter().rfind(|tool| !tool.get("defer_loading").is_true())?;
        tool.is_object().then(|| Splice::set(tool, "cache_control", mark))
    }

    fn ask_for_usage(&self, _request: &Object<'_>, _span: Span) -> Option<Splice> {
        None
    }

    fn lower_cap(&self, request: &Object<'_>, cap: &Cap, tokens: Tokens) -> Vec<Splice> {
        lower_cap_with_thinking(request.get("thinking"), cap, tokens)
    }

    fn one_off(&self, request: &OneOff<'_>) -> Bytes {
        let messages = [json!({"role": "user", "content": request.user})];
        let mut body = json!({"max_tokens": request.cap, "system": request.system, "messages": messages});
        // The clouds take the model in the path, and refuse it in the body.
        match &request.template.cloud_version {
            Some(version) => body["anthropic_version"] = version.as_str().into(),
            None => body["model"] = request.model.into(),
        }
        body.to_string().into()
    }

    fn can_ping(&self, options: &Options, _caches_on_request: bool) -> Result<(), &'static str> {
        if options.thinking == Thinking::Budgeted {
            Err("it has a thinking budget, which a ping would have to spend")
        } else {
            Ok(())
        }
    }

    /// Only Anthropic's own API documents a cap of zero, and not together with a stream, a format or a forced tool.
    fn as_ping(&self, request: Json<'_>, options: &Options) -> Vec<Splice> {
        if options.cloud_version.is_some() || options.format.is_some() || options.tool_choice != ToolChoice::Auto {
            return vec![Splice::set(request, "max_tokens", "1")];
        }
        let unstreamed = options.stream.then(|| Splice::set(request, "stream", "false"));
        [Splice::set(request, "max_tokens", "0")].into_iter().chain(unstreamed).collect()
    }

    fn read_document(&self, document: Json<'_>, reply: &mut Reply) {
        let fields = document.object();
        fields.get("content").elements().into_iter().for_each(|block| read_block(block, reply));
        read_usage(&fields, reply);
        reply.fail(fields.get("error"));
        reply.finished = true;
    }

    fn read_event(&self, data: Json<'_>, reply: &mut Reply) -> Event {
        let event = data.object();
        let kind = event.get("type").text();
        match &*kind {
            "ping" => return Event::Prelude,
            "message_start" => {
                read_usage(&event.get("message").object(), reply);
                return Event::Prelude;
            }
            "message_delta" => read_usage(&event, reply),
            "content_block_stop" => (reply.is_at_boundary, reply.is_reasoning) = (true, false),
            "content_block_start" | "content_block_delta" => {
                reply.is_at_boundary = false;
                reply.is_reasoning |= event.get("content_block").get("type").text() == "thinking";
                read_block(event.get("content_block").or(event.get("delta")), reply);
            }
            "message_stop" => {
                reply.finished = true;
                return Event::Last;
            }
            _ if event.get("error").is_present() => {
                reply.fail(event.get("error"));
                return Event::Last;
            }
            _ => {}
        }
        if kind.starts_with("content_block_") && reply.is_blank() { Event::Prelude } else { Event::Content }
    }

    fn error(&self, status: u16, _code: &str, message: &str) -> String {
        let kind = match status {
            401 => "authentication_error",
            402 => "billing_error",
            403 => "permission_error",
            404 => "not_found_error",
            413 => "request_too_large",
            503 => "overloaded_error",
            504 => "timeout_error",
            500.. => "api_error",
            _ => "invalid_request_error",
        };
        json!({"type": "error", "error": {"type": kind, "message": message}}).to_string()
    }
}

/// Lowers the cap, and with it the budget in `thinking`, which must stay below the cap.
pub(super) fn lower_cap_with_thinking(thinking: Json<'_>, cap: &Cap, tokens: Tokens) -> Vec<Splice> {
    let budget = thinking.get("budget_tokens");
    let Some(thinking) = budget.count().filter(|&thinking| thinking >= tokens) else {
        return vec![cap.set_to(tokens)];
    };
    let thinking = (tokens / 2).max(MIN_THINKING_BUDGET).min(thinking);
    let tokens = tokens.max(thinking + 1);
    vec![cap.set_to(tokens), Splice::new(budget.span(), thinking.to_string())]
}

fn read_block(block: Json<'_>, reply: &mut Reply) {
    let block = block.object();
    reply.add_text(block.get("text"));
    reply.add_hidden_output(block.get("thinking").or(block.get("partial_json")).or(block.get("input")));
    reply.call(block.get("id"), block.get("name"));
    if block.get("type").text().ends_with("code_execution_tool_result") {
        reply.add_objects(named_in(block.get("content").bytes));
    }
    reply.prompt_was_changed |= matches!(&*block.get("type").text(), "server_tool_use" | "mcp_tool_use" | "compaction");
    let is_billed_handover = block.get("type").text() == "fallback" && is_billed_refusal(block.get("trigger"));
    if is_billed_handover && reply.billed_refusers.len() < MAX_ITERATIONS {
        reply.billed_refusers.push(crate::label(&block.get("from").get("model").text()));
    }
}

/// Whether a refusal with these details is billed even if it comes before any output.
fn is_billed_refusal(details: Json<'_>) -> bool {
    matches!(&*details.get("category").text(), "bio" | "frontier_llm" | "reasoning_extraction")
}

/// Reads the usage. The figures in a stream are cumulative, and a later event may leave some out.
fn read_usage(holder: &Object<'_>, reply: &mut Reply) {
    let edits = holder.get("context_management").get("applied_edits").or(holder.get("input_transformations"));
    reply.prompt_was_changed |= !edits.elements().is_empty();
    let stop_reason = holder.get("stop_reason").or(holder.get("delta").get("stop_reason"));
    reply.stop(stop_reason);
    reply.read_names(holder);
    let container = holder.get("container").or(holder.get("delta").get("container")).get("id");
    reply.add_objects(container.is_string().then(|| path_of("/containers", &container.text())));
    let figures = holder.get("usage").object();
    if figures.fields.is_empty() {
        return;
    }
    reply.finished |= stop_reason.is_present();
    reply.read_extras(&figures);
    reply.reports_cache |= figures.get("cache_read_input_tokens").is_present();
    let mut usage = tokens(&figures, reply.usage.unwrap_or_default());
    let details = holder.get("stop_details").or(holder.get("delta").get("stop_details"));
    // A stream counts one output token from its start.
    let has_declined_at_once = stop_reason.text() == "refusal" && reply.is_blank() && usage.output <= 1;
    reply.is_waived |= has_declined_at_once && !is_billed_refusal(details);
    // The usage of other models and of server-side compaction appears only in this list, which also includes the
    // reply's own.
    let iterations: Vec<Object<'_>> = figures.get("iterations").elements().into_iter().map(Json::object).collect();
    if !iterations.is_empty() {
        reply.prompt_was_changed |= iterations.len() > 1;
        reply.iterations = billed_iterations(&iterations, reply);
        let listed: Usage = reply.iterations.iter().map(|iteration| iteration.usage).sum();
        usage += listed.less(usage);
        // An iteration may not state the lifetime of its cache writes, so the total's long-lived writes are spread over
        // the iterations.
        let mut unlisted = usage.less(listed).cache_write_long;
        for Charge { usage: part, .. } in &mut reply.iterations {
            let long = unlisted.min(part.cache_write - part.cache_write_long);
            part.cache_write_long += long;
            unlisted -= long;
        }
        reply.iterations.truncate(MAX_ITERATIONS);
    }
    reply.reports_no_tokens = usage == Usage::default();
    reply.usage = Some(usage).filter(|_| !reply.reports_no_tokens);
}

fn tokens(figures: &Object<'_>, before: Usage) -> Usage {
    // Some gateways send zeros at the end for figures that they reported at the start.
    let figure = |value: Json<'_>, before: Tokens| value.count().filter(|&tokens| tokens > 0).unwrap_or(before);
    let cache_write = figure(figures.get("cache_creation_input_tokens"), before.cache_write);
    let long = figure(figures.get("cache_creation").get("ephemeral_1h_input_tokens"), before.cache_write_long);
    Usage {
        input: figure(figures.get("input_tokens"), before.input),
        cache_read: figure(figures.get("cache_read_input_tokens"), before.cache_read),
        cache_write,
        cache_write_long: long.min(cache_write),
        output: figure(figures.get("output_tokens"), before.output),
    }
}

/// The iterations that are billed. A model that refused before writing anything is billed only for certain refusal
/// reasons.
fn billed_iterations(iterations: &[Object<'_>], reply: &Reply) -> Vec<Charge> {
    let has_fallen_back = iterations.iter().any(|iteration| iteration.get("type").text() == "fallback_message");
    let charge = |iteration: &Object<'_>| {
        let usage = tokens(iteration, Usage::default());
        let model = crate::label(&iteration.get("model").text());
        let is_other = !model.is_empty() && (has_fallen_back || model != reply.model);
        let has_declined = has_fallen_back && usage.output == 0 && iteration.get("type").text() == "message";
        let is_billed = !has_declined || reply.billed_refusers.contains(&model);
        is_billed.then(|| Charge { usage, other_model: is_other.then_some(model), ..Charge::default() })
    };
    let mut charges: Vec<Charge> = iterations.iter().filter_map(charge).collect();
    if let Some(last) = charges.last_mut() {
        last.is_waived = reply.is_waived;
    }
    charges
}

/// Whether a request with `messages` has anything that only this API has.
fn has_fields_that_chat_lacks(request: &Object<'_>) -> bool {
    let messages: Vec<Object<'_>> = request.get("messages").elements().into_iter().map(Json::object).collect();
    let tools = request.get("tools").elements();
    let has_block = |types: &[&str]| {
        let mut blocks = messages.iter().flat_map(|message| message.get("content").elements());
        blocks.any(|block| types.contains(&&*block.get("type").text()))
    };
    let is_chat = tools.iter().any(|tool| tool.get("function").is_present())
        || messages.iter().any(|message| message.get("tool_calls").or(message.get("tool_call_id")).is_present())
        || messages.first().is_some_and(|first| content::role(&first.get("role").text()) == Role::System)
        || has_block(&["image_url"]);
    !is_chat
        && (["system", "anthropic_version", "stop_sequences"].iter().any(|name| request.get(name).is_present())
            || tools.iter().any(|tool| tool.get("input_schema").is_present())
            || has_block(&["tool_use", "tool_result", "image", "document", "thinking"])
            || request.get("model").text().starts_with("claude"))
}
