//! Warnings that say why pleat cannot cut or price a request, and what to change so that it can.

use pleat_strategies::{Tokens, Trigger};
use pleat_wire::numbers::grouped;

use super::call::Call;
use super::headers::text;
use super::payload::Payload;
use crate::spend::{Bypass, RoundTrip};
use pleat_engine::RequestState;
use pleat_wire::{Api, LOST_ROUTING, Route, has_chatgpt_login, may_have_regional_routing};

/// For a smaller prompt, an unknown window is not worth a warning.
const MIN_NOTABLE_PROMPT_TOKENS: Tokens = 32_000;

/// Returns the warning for a round-trip that has ended, if any. The same cause always gives the same text, so it is
/// logged only once.
pub fn on(call: &Call, payload: &Payload, record: &RoundTrip) -> Option<String> {
    let harness = call.harness.escape_debug();
    match payload {
        Payload::Unparsed(api, reason) => {
            let remedy = for_unread(call, *api, *reason);
            Some(format!("a prompt from {harness} was relayed unread, so it is neither cut nor priced: {remedy}"))
        }
        Payload::Unmetered => Route::supported_alternative(&call.path).map(|better| {
            let path = record.model.escape_debug();
            format!(
                "prompts from {harness} to {path} are relayed unread, so they are neither cut nor priced: use {better}"
            )
        }),
        Payload::Compacted(compaction) if compaction.request().context.trigger != Trigger::Off => {
            for_uncut(call, compaction.request(), record)
        }
        Payload::Compacted(_) | Payload::Plain(_) => None,
    }
}

/// Returns a warning about Codex's ChatGPT login, if that may need regional routing. `pleat run` warns before it
/// starts.
pub fn on_login(call: &Call) -> Option<String> {
    let token = || text(&call.headers, "authorization").rsplit(' ').next().unwrap_or_default();
    let is_codex_login = call.run.is_none() && call.harness == "codex" && has_chatgpt_login(&call.headers);
    (is_codex_login && may_have_regional_routing(token())).then(|| LOST_ROUTING.to_owned())
}

/// The warning for a successful response whose body is not a reply of the API.
pub fn on_no_reply(call: &Call) -> String {
    format!(
        "the upstream {} answered with something other than a model's reply, such as a web page; check its URL, and \
         whether the network wants you to log in",
        call.upstream.address
    )
}

fn for_unread(call: &Call, api: Api, reason: Bypass) -> String {
    match reason {
        Bypass::NoHistory if api == Api::Messages && call.mount.is_bedrock() => {
            "use Converse, because pleat understands InvokeModel only for Claude".to_owned()
        }
        Bypass::NoHistory => format!("send the history as a list of objects in `{}`", api.profile().history_field),
        Bypass::NotJson => "send valid JSON".to_owned(),
        Bypass::Encoding => "send it uncompressed, or as gzip or zstd".to_owned(),
        Bypass::TooComplex => "it has too many items; compact or clear the history in the harness".to_owned(),
        Bypass::InternalError => "this is a bug in pleat; please report it with the error in the log above".to_owned(),
    }
}

fn for_uncut(call: &Call, request: &RequestState, record: &RoundTrip) -> Option<String> {
    let harness = call.harness.escape_debug();
    let model = record.model.escape_debug();
    if let Some(held) = &request.received.options.stored_history {
        let field = held.field;
        let advice = format!(
            "the server holds the history of {harness}, so pleat cannot cut it: send the whole history, without `{field}`"
        );
        // A socket logs its own warning when it loses track of the history.
        return Some(advice).filter(|_| !call.is_on_socket);
    }
    match request.ceiling() {
        None if record.received >= MIN_NOTABLE_PROMPT_TOKENS => Some(format!(
            "the window of {model} is not known, so pleat cuts only after the provider refuses a request; pass \
             --window, or set it under [models]"
        )),
        Some(ceiling) if request.no_cut_can_fit() => Some(format!(
            "the system prompt and tools of {harness} alone exceed the limit of {} tokens for {model}, and pleat never \
             cuts them; load fewer tools, or allow a larger window",
            grouped(ceiling)
        )),
        _ => None,
    }
}
