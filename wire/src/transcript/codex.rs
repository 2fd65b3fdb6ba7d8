//! Reads the session logs that Codex calls rollouts.

use serde_json::{Value, json};

use super::history::History;
use super::{RecordedReply, Transcript, count, inclusive_usage, list, text, time};
use crate::{Api, Terms, Usage};

struct Rollout<'a> {
    ended: Vec<History>,
    history: History,
    model: &'a str,
    /// The service tier, which is `priority` in fast mode.
    service: &'a str,
    /// Whether a reply's usage is written before its items, as in older versions, or after them.
    usage_comes_first: bool,
    waiting_usage: Option<Usage>,
    /// The last usage event, for skipping the copy that Codex writes when only the rate limits have changed.
    last_count: &'a Value,
}

pub(super) fn read(records: &[Value]) -> Option<Vec<Transcript>> {
    records.iter().find(|record| matches!(text(&record["type"]), "response_item" | "session_meta"))?;
    let payloads = || records.iter().map(|record| &record["payload"]);
    let is_count = |payload: &Value| payload["info"]["last_token_usage"].is_object();
    let mut rollout = Rollout {
        ended: Vec::new(),
        history: History::default(),
        model: "",
        service: "",
        usage_comes_first: payloads().find(|it| is_count(it) || is_from_model(it)).is_some_and(is_count),
        waiting_usage: None,
        last_count: &Value::Null,
    };
    records.iter().enumerate().for_each(|(number, record)| rollout.add(number, record));

    let meta = records.iter().find(|record| record["type"] == "session_meta").map_or(&Value::Null, |it| &it["payload"]);
    let instructions =
        [&meta["base_instructions"]["text"], &meta["instructions"]].into_iter().find(|it| it.is_string());
    let window = payloads().map(|payload| count(&payload["info"]["model_context_window"])).max().filter(|&it| it > 0);
    let preamble = [("instructions", instructions.unwrap_or(&Value::Null))];
    let transcript =
        |history: History| Transcript { window, ..history.into_transcript(Api::Responses, "codex", &preamble) };
    Some(rollout.ended.into_iter().chain([rollout.history]).map(transcript).collect())
}

impl<'a> Rollout<'a> {
    fn add(&mut self, number: usize, record: &'a Value) {
        let payload = &record["payload"];
        match (text(&record["type"]), text(&payload["type"])) {
            ("turn_context", _) => {
                self.model = text(&payload["model"]);
                self.service = payload.get("service_tier").map_or(self.service, text);
            }
            ("event_msg", "thread_settings_applied") => {
                self.service = text(&payload["thread_settings"]["service_tier"])
            }
            // Codex keeps these for its own undo.
            ("response_item", "ghost_snapshot") => {}
            ("response_item", _) if payload.is_object() => self.add_item(number, record),
            ("event_msg", "token_count") => self.add_count(&payload["info"]),
            ("event_msg", "thread_rolled_back") => {
                let items = self.history.items.iter().enumerate().rev();
                let turns = items.filter(|(_, item)| item.value["role"] == "user");
                if let Some((first, _)) = turns.take(count(&payload["num_turns"]) as usize).last() {
                    self.start_over(self.history.before(first));
                }
            }
            ("compacted", _) => {
                let summary = [json!({"role": "user", "content": payload["message"]})];
                let items = Some(list(&payload["replacement_history"])).filter(|it| !it.is_empty()).unwrap_or(&summary);
                self.start_over(History::default());
                items.iter().filter(|item| item.is_object()).for_each(|item| self.history.push(number, item.clone()));
            }
            _ => {}
        }
    }

    fn start_over(&mut self, history: History) {
        self.ended.push(std::mem::replace(&mut self.history, history));
        self.waiting_usage = None;
    }

    fn add_item(&mut self, number: usize, record: &Value) {
        if is_from_model(&record["payload"]) && self.begins_reply() {
            let (at, usage) = (time(&record["timestamp"]), self.waiting_usage.take());
            let (model, terms) =
                (self.model.to_owned(), Terms { service: self.service.to_owned(), ..Terms::default() });
            self.history.begin_reply(RecordedReply { at, usage, model, terms, ..RecordedReply::default() });
        }
        self.history.push(number, record["payload"].clone());
    }

    /// Whether the model's next item is the first of a reply.
    fn begins_reply(&self) -> bool {
        let (Some(previous), Some((_, reply))) = (self.history.items.last(), self.history.replies.last()) else {
            return true;
        };
        if self.usage_comes_first {
            // These versions put each result right after its call, also within one reply.
            self.waiting_usage.is_some() || previous.value["role"] == "user"
        } else {
            reply.usage.is_some() || !is_from_model(&previous.value)
        }
    }

    fn add_count(&mut self, info: &'a Value) {
        let figure = |name: &str| count(&info["last_token_usage"][name]);
        let (read, written) = (figure("cached_input_tokens"), figure("cache_write_input_tokens"));
        let usage = inclusive_usage(figure("input_tokens"), read, written, figure("output_tokens"));
        if usage.is_none() || std::mem::replace(&mut self.last_count, info) == info {
            return;
        }
        if self.usage_comes_first {
            self.waiting_usage = usage;
        } else if let Some((_, reply)) = self.history.replies.last_mut() {
            reply.usage = reply.usage.or(usage);
        }
    }
}

fn is_from_model(item: &Value) -> bool {
    item["role"] == "assistant" || item["type"] == "reasoning" || text(&item["type"]).ends_with("_call")
}
