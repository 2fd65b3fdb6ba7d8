//! A simulated agent and a simulated provider, for `pleat demo`.

use std::convert::Infallible;
use std::sync::Arc;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use super::cache::SimulatedCache;
use pleat_wire::prompt::{Memo, Prompt};
use pleat_wire::tokens::Counter;
use pleat_wire::{Api, Usage};

pub const MODEL: &str = "demo-small";
pub const WINDOW: u64 = 65_536;
/// Input, output, cache read and cache write, in dollars per million tokens.
pub(super) const PRICES: [f64; 4] = [3.0, 15.0, 0.3, 3.75];
const PARTS: [&str; 9] = ["lexer", "parser", "resolver", "checker", "emitter", "linker", "cache", "config", "driver"];
const TOOLS: [(&str, usize); 6] = [
    ("read_file", 4),
    ("edit_file", 6),
    ("run_tests", 3),
    ("browser", 40),
    ("issue_tracker", 25),
    ("notebook_edit", 12),
];

/// A simulated agent that works on an imaginary compiler, one tool call at a time.
pub struct DemoAgent {
    model: &'static str,
    /// The messages after the system prompt, as comma-separated JSON.
    history: String,
    steps: usize,
    /// Whether the system prompt includes the time, which breaks the cache whenever the time changes.
    has_clock: bool,
}

impl DemoAgent {
    pub fn new(model: &'static str, task: &str, has_clock: bool) -> Self {
        Self { model, history: json!({"role": "user", "content": task}).to_string(), steps: 0, has_clock }
    }

    fn add(&mut self, message: Value) {
        self.history += &format!(",{message}");
    }

    /// Takes a step, and returns the next Chat Completions request.
    pub fn step(&mut self) -> Bytes {
        let step = self.steps;
        let part = PARTS[self.steps / 3 * 7 % PARTS.len()];
        let line = |n: usize| {
            format!(
                "    let {part}_{n} = self.{}_{}(&input[{n}..])?;\n",
                PARTS[(n + step) % PARTS.len()],
                n * step % 97
            )
        };
        let path = format!("src/{part}.rs");
        let lines = |count: usize| (0..count).map(line).collect::<String>();
        let (tool, arguments, result) = match step % 3 {
            0 => ("read_file", json!({"path": path}), lines(40 + step * 37 % 110)),
            1 => ("edit_file", json!({"path": path, "old": lines(4), "new": lines(9)}), "Edited.".to_owned()),
            _ => (
                "run_tests",
                json!({"filter": part}),
                (0..30).map(|n| format!("test {part}::case_{n} ... ok\n")).collect(),
            ),
        };
        let call = json!({"id": format!("call_{step}"), "type": "function", "function": {"name": tool, "arguments": arguments.to_string()}});
        self.add(json!({"role": "assistant", "content": format!("Next, the {part}."), "tool_calls": [call]}));
        self.add(json!({"role": "tool", "tool_call_id": call["id"], "content": result}));
        if step % 25 == 24 {
            self.add(json!({"role": "assistant", "content": format!("The {part} passes its tests.")}));
            self.add(json!({"role": "user", "content": "Good. Go on, and keep the public API as it is."}));
        }
        let clock = if self.has_clock { format!("It is 10:{:02}. ", step / 11) } else { String::new() };
        let rules = clock + &"Work in small steps, and run the tests after each change. ".repeat(90);
        let system = json!({"role": "system", "content": rules});
        self.steps += 1;
        let tools = TOOLS.map(|(name, length)| {
            json!({"type": "function", "function": {"name": name, "description": "Use this tool when the task calls for it. ".repeat(length)}})
        });
        let Self { model, history, .. } = self;
        let tools = json!(tools);
        format!(r#"{{"model":"{model}","max_tokens":2048,"tools":{tools},"messages":[{system},{history}]}}"#).into()
    }
}

/// Runs the simulated provider, which lists [`MODEL`] and bills each request through a prefix cache.
pub async fn provide(listener: TcpListener) {
    let state = Arc::new((Memo::new(32 << 20), Mutex::new(SimulatedCache::default())));
    while let Ok((stream, _)) = listener.accept().await {
        let state = state.clone();
        let service = hyper::service::service_fn(move |request: http::Request<Incoming>| {
            let state = state.clone();
            async move {
                let body = request.into_body().collect().await.unwrap_or_default().to_bytes();
                Ok::<_, Infallible>(http::Response::new(Full::new(Bytes::from(
                    answer(&state.0, &state.1, body).to_string(),
                ))))
            }
        });
        tokio::spawn(
            hyper::server::conn::http1::Builder::new().serve_connection(hyper_util::rt::TokioIo::new(stream), service),
        );
    }
}

/// The usage that the simulated model bills for a request, and the tool that it calls.
pub(super) fn reply_to(request: &Prompt, cache: &mut SimulatedCache) -> (Usage, &'static str) {
    (cache.bill(request, 80 + request.tokens() % 200, true), TOOLS[request.items().len() % 3].0)
}

fn answer(memo: &Memo, cache: &Mutex<SimulatedCache>, body: Bytes) -> Value {
    let Ok(scan) = memo.scan(Api::Chat, body) else {
        let [input, output, read, write] = PRICES.map(|usd| usd / 1e6);
        let pricing =
            json!({"prompt": input, "completion": output, "input_cache_read": read, "input_cache_write": write});
        return json!({"data": [{"id": MODEL, "context_length": WINDOW, "pricing": pricing}]});
    };
    let request = memo.read(scan, &Counter::for_model(Api::Chat, MODEL));
    let (usage, tool) = reply_to(&request, &mut cache.lock());
    let details = json!({"cached_tokens": usage.cache_read, "cache_write_tokens": usage.cache_write});
    let call = json!({"id": "call", "type": "function", "function": {"name": tool, "arguments": "{}"}});
    json!({
        "choices": [{"index": 0, "finish_reason": "tool_calls", "message": {"role": "assistant", "tool_calls": [call]}}],
        "usage": {"prompt_tokens": usage.prompt(), "completion_tokens": usage.output, "prompt_tokens_details": details},
    })
}
