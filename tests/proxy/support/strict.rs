//! A provider that refuses what the strictest real ones do, in all three APIs, and bills through a prefix cache.

use std::collections::HashSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Mutex;

use serde_json::{Value, json};

use super::{Message, Provider, Wire, completion};

/// One turn of a prompt, whichever API carried it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Turn {
    pub role: String,
    pub text: String,
    /// The id and arguments of each call.
    pub calls: Vec<(String, String)>,
    pub answers: Option<String>,
    pub reasoning: Option<String>,
    pub images: usize,
}

pub struct Strict {
    pub window: u64,
    pub announces: bool,
    /// It counts this many times the tokens of `o200k_base`.
    pub skew: f64,
    /// It signs reasoning together with all that came before.
    pub binds_reasoning: bool,
    /// The status and body for a prompt, a cap and the window.
    pub overflow: fn(u64, u64, u64) -> (u16, String),
    cache: Mutex<HashSet<u64>>,
}

fn string(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn turn(role: &str, content: &Value) -> Turn {
    let texts: Vec<String> =
        list(content).iter().map(|block| string(&block["text"])).chain([string(content)]).collect();
    let images = list(content).iter().filter(|block| string(&block["type"]).contains("image")).count();
    Turn { role: role.to_owned(), text: texts.concat(), images, ..Turn::default() }
}

pub fn turns(request: &Value) -> Vec<Turn> {
    let system = [&request["system"], &request["instructions"]].into_iter().filter(|it| !it.is_null());
    let mut turns: Vec<Turn> = system.map(|content| turn("system", content)).collect();
    let result = |id: &Value, content: &Value| Turn { answers: Some(string(id)), ..turn("tool", content) };
    for item in list(&request["messages"]).iter().chain(list(&request["input"])) {
        let (role, blocks) = (string(&item["role"]), list(&item["content"]));
        let of_type = |kind: &'static str| blocks.iter().filter(move |block| block["type"] == kind);
        match item["type"].as_str() {
            Some("reasoning") => {
                turns.push(Turn { reasoning: Some(string(&item["id"])), ..turn("assistant", &Value::Null) })
            }
            Some("function_call") => {
                let step = turns.last_mut().unwrap();
                // A call whose reasoning has gone is made to look unanswered.
                let is_whole = step.reasoning == Some(string(&item["id"]).replace("fc", "rs"));
                step.calls.push((
                    if is_whole { string(&item["call_id"]) } else { "orphan".to_owned() },
                    string(&item["arguments"]),
                ));
            }
            Some("function_call_output") => turns.push(result(&item["call_id"], &item["output"])),
            Some("compaction" | "additional_tools") => turns.push(turn("system", &item.to_string().into())),
            _ if role == "tool" => turns.push(result(&item["tool_call_id"], &item["content"])),
            _ => {
                turns.extend(of_type("tool_result").map(|block| result(&block["tool_use_id"], &block["content"])));
                let mut own = turn(&role, &item["content"]);
                own.reasoning = of_type("thinking").next().map(|block| string(&block["signature"]));
                own.calls.extend(of_type("tool_use").map(|block| (string(&block["id"]), block["input"].to_string())));
                own.calls.extend(
                    list(&item["tool_calls"])
                        .iter()
                        .map(|it| (string(&it["id"]), string(&it["function"]["arguments"]))),
                );
                turns.extend((blocks.is_empty() || blocks.len() > of_type("tool_result").count()).then_some(own));
            }
        }
    }
    turns
}

pub fn said_by(role: &str, request: &Value) -> String {
    turns(request).into_iter().filter(|turn| turn.role == role).map(|turn| turn.text + "\n").collect()
}

fn count(text: &str) -> u64 {
    bpe_openai::o200k_base().count(text) as u64
}

fn tokens(turn: &Turn) -> u64 {
    4 + count(&turn.text)
        + 1105 * turn.images as u64
        + turn.calls.iter().map(|(_, arguments)| 4 + count(arguments)).sum::<u64>()
}

pub fn size(request: &Value) -> u64 {
    3 + count(&request["tools"].to_string()) + turns(request).iter().map(tokens).sum::<u64>()
}

/// The hash of each prefix of the turns, from none to all, without reasoning.
fn prefixes(turns: &[Turn]) -> Vec<u64> {
    let hasher = BuildHasherDefault::<DefaultHasher>::default();
    let chain = turns.iter().scan(0, |hash, turn| {
        *hash = hasher.hash_one((*hash, Turn { reasoning: None, ..turn.clone() }));
        Some(*hash)
    });
    [0].into_iter().chain(chain).collect()
}

fn defect(request: &Value, turns: &[Turn]) -> Option<&'static str> {
    let talk: Vec<&Turn> = turns.iter().filter(|turn| turn.role != "system").collect();
    let mut waiting: HashSet<&str> = HashSet::new();
    for turn in &talk {
        match &turn.answers {
            Some(id) if !waiting.remove(id.as_str()) => return Some("a result has no call"),
            Some(_) => continue,
            None if !waiting.is_empty() => return Some("a call has no result"),
            None => waiting.extend(turn.calls.iter().map(|(id, _)| id.as_str())),
        }
        if turn.text.trim().is_empty() && turn.calls.is_empty() && turn.images == 0 {
            return Some("a turn is empty");
        }
        if turn
            .calls
            .iter()
            .any(|(_, arguments)| !serde_json::from_str::<Value>(arguments).is_ok_and(|it| it.is_object()))
        {
            return Some("arguments are not a JSON object");
        }
    }
    let alternates = !request["input"].is_null()
        || talk.windows(2).all(|pair| pair[0].role != pair[1].role || pair[0].role == "tool");
    let faults = [
        (!waiting.is_empty(), "a call has no result"),
        (talk.first().is_none_or(|first| first.role != "user"), "the user must speak first"),
        (!alternates, "roles must alternate"),
        (
            request.to_string().matches("\"cache_control\"").count() > 4,
            "A maximum of 4 blocks with cache_control may be provided.",
        ),
    ];
    faults.into_iter().find_map(|(is_fault, message)| is_fault.then_some(message))
}

fn error(message: &str) -> String {
    json!({"error": {"type": "invalid_request_error", "message": message}}).to_string()
}

impl Strict {
    pub fn new(window: u64) -> Self {
        let overflow = |prompt, cap, window| {
            (
                400,
                error(&format!(
                    "This model's maximum context length is {window} tokens. However, you requested {} tokens.",
                    prompt + cap
                )),
            )
        };
        Self { window, announces: true, skew: 1.0, binds_reasoning: false, overflow, cache: Mutex::default() }
    }

    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    pub fn start(self) -> Provider {
        Provider::new(self.announces.then_some(self.window), move |request, wire| self.answer(request, wire))
    }

    pub fn answer(&self, message: &Message, wire: &mut Wire) {
        let request = message.json();
        let (turns, skewed) = (turns(&request), |tokens: u64| (tokens as f64 * self.skew) as u64);
        let (prefixes, prompt) = (prefixes(&turns), skewed(size(&request)));
        let cap = request["max_tokens"].as_u64().or(request["max_output_tokens"].as_u64()).unwrap_or(0);
        let is_stale = |(turn, prefix): (&Turn, &u64)| {
            turn.reasoning.as_ref().is_some_and(|signature| *signature != prefix.to_string())
        };
        if let Some(defect) = defect(&request, &turns) {
            return wire.reply(400, "", error(defect));
        } else if self.binds_reasoning && turns.iter().zip(&prefixes).any(is_stale) {
            return wire.reply(400, "", error("Invalid `signature`. The block is bound to a different conversation."));
        } else if prompt + cap > self.window {
            let (status, body) = (self.overflow)(prompt, cap, self.window);
            return wire.reply(status, "", body);
        }
        let mut cache = self.cache.lock().unwrap();
        let hit = prefixes.iter().rposition(|prefix| cache.contains(prefix));
        let cached = hit.map_or(0, |hit| prompt - skewed(turns[hit..].iter().map(tokens).sum()));
        cache.insert(prefixes[turns.len()]);
        let details = json!({"cached_tokens": cached});
        let thinking = json!({"type": "thinking", "thinking": "", "signature": prefixes[turns.len()].to_string()});
        let reply = match message.path() {
            path if path.contains("/messages") => {
                json!({"content": [thinking], "usage": {"input_tokens": prompt - cached, "cache_read_input_tokens": cached, "output_tokens": 5}})
            }
            path if path.contains("/responses") => {
                json!({"output": [], "usage": {"input_tokens": prompt, "input_tokens_details": details, "output_tokens": 5}})
            }
            _ => completion(
                "ok",
                &json!({"prompt_tokens": prompt, "prompt_tokens_details": details, "completion_tokens": 5}),
            ),
        };
        wire.json(200, &reply);
    }
}

/// How many requests did not begin with all of the one before.
pub fn breaks(requests: &[Message]) -> usize {
    let prompts: Vec<Vec<Turn>> = requests.iter().map(|request| turns(&request.json())).collect();
    prompts.windows(2).filter(|pair| !pair[1].starts_with(&pair[0])).count()
}
