//! A provider on loopback that does what a test tells it to.

use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use super::{Api, Message, Wire};

pub struct Provider {
    pub url: String,
    seen: Arc<Mutex<Vec<Message>>>,
}

/// The model `m`, as OpenRouter lists it: $3 in, $15 out, $0.30 to read and $3.75 to write the cache.
pub fn listing(window: Option<u64>) -> Value {
    let pricing = json!({"prompt": "0.000003", "completion": "0.000015", "input_cache_read": "0.0000003", "input_cache_write": "0.00000375"});
    json!({"data": [{"id": "m", "context_length": window, "pricing": pricing}]})
}

pub fn completion(text: &str, usage: &Value) -> Value {
    json!({"choices": [{"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": text}}], "usage": usage})
}

impl Provider {
    /// Answers every request, whatever its method.
    pub fn raw(answer: impl Fn(&Message, &mut Wire) + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let provider = Self { url: format!("http://{}", listener.local_addr().unwrap()), seen: Arc::default() };
        let (answer, seen) = (Arc::new(answer), provider.seen.clone());
        std::thread::spawn(move || {
            for mut wire in listener.incoming().flatten().map(Wire::new) {
                let (answer, seen) = (answer.clone(), seen.clone());
                std::thread::spawn(move || {
                    while let Ok(request) = wire.read() {
                        seen.lock().unwrap().push(request.clone());
                        answer(&request, &mut wire);
                    }
                });
            }
        });
        provider
    }

    /// Lists `m` with this window, and answers each POST.
    pub fn new(window: Option<u64>, answer: impl Fn(&Message, &mut Wire) + Send + Sync + 'static) -> Self {
        Self::raw(move |request, wire| match request.path() {
            _ if request.first_line.starts_with("POST") => answer(request, wire),
            path if path.split('?').next().unwrap().ends_with("/models") && path != "/api/v1/models" => {
                wire.json(200, &listing(window))
            }
            _ => wire.json(404, &json!({})),
        })
    }

    /// Takes anything, and always reports the same Chat usage.
    pub fn billing(usage: Value) -> Self {
        Self::new(Some(1_000_000), move |_, wire| wire.json(200, &completion("ok", &usage)))
    }

    pub fn easy() -> Self {
        Self::billing(json!({"prompt_tokens": 10, "completion_tokens": 2}))
    }

    pub fn all(&self) -> Vec<Message> {
        self.seen.lock().unwrap().clone()
    }

    pub fn posts(&self) -> Vec<Message> {
        self.all().into_iter().filter(|request| request.first_line.starts_with("POST")).collect()
    }

    pub fn last(&self) -> Message {
        self.seen.lock().unwrap().iter().rfind(|request| request.first_line.starts_with("POST")).unwrap().clone()
    }
}

/// Answers each POST with the request's own field `reply`.
pub fn obliging() -> Provider {
    Provider::new(Some(1_000_000), |request, wire| wire.json(200, &request.json()["reply"]))
}

/// A first request that has [`obliging`] give this reply.
pub fn asking(api: Api, model: &str, reply: Value) -> Value {
    json!({"model": model, api.history(): [{"role": "user", "content": "hi"}], "reply": reply})
}
