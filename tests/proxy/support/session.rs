//! A session file as Claude Code writes it.

use serde_json::{Value, json};

use pleat_testkit::agent::{TASK, words};

/// The system prompt and the tools, which are billed but not on file.
pub const UNRECORDED: u64 = 10_000;
const CACHE_SECONDS: i64 = 300;

#[derive(Clone)]
pub struct Session {
    pub records: Vec<Value>,
    name: String,
    model: &'static str,
    seconds: i64,
    /// The size of the next prompt, and how much of it the cache holds.
    prompt: u64,
    cached: u64,
}

impl Session {
    pub fn new(name: &str, model: &'static str) -> Self {
        let (name, prompt) = (name.to_owned(), UNRECORDED + 20);
        let mut session = Self { records: Vec::new(), name, model, seconds: 0, prompt, cached: 0 };
        session.add("user", json!({"role": "user", "content": TASK}));
        session
    }

    /// A copy whose further records are its own.
    pub fn fork(&self, name: &str) -> Self {
        Self { name: name.to_owned(), ..self.clone() }
    }

    pub fn add(&mut self, kind: &str, message: Value) -> &mut Value {
        let at = jiff::Timestamp::from_second(1_772_000_000 + self.seconds).unwrap().to_string();
        let parent = self.records.last().map(|record| record["uuid"].clone());
        let uuid = format!("{}-{}", self.name, self.records.len());
        self.records
            .push(json!({"type": kind, "uuid": uuid, "parentUuid": parent, "timestamp": at, "message": message}));
        self.records.last_mut().unwrap()
    }

    pub fn pause(&mut self, seconds: i64) -> &mut Self {
        self.seconds += seconds;
        self.cached = if seconds > CACHE_SECONDS { 0 } else { self.cached };
        self
    }

    /// Bills what follows as a proxy would that has cut the history to so many tokens, if it has more.
    pub fn cut_to(&mut self, tokens: u64) -> &mut Self {
        if self.prompt - UNRECORDED > tokens {
            (self.prompt, self.cached) = (UNRECORDED + tokens, self.cached.min(UNRECORDED));
        }
        self
    }

    /// Each reads a file of so many `tokens`.
    pub fn steps(&mut self, count: usize, tokens: usize) -> &mut Self {
        for _ in 0..count {
            let number = self.records.len();
            self.read(&format!("src/file_{number}.rs"), &words(number, tokens), tokens as u64);
        }
        self
    }

    pub fn read(&mut self, path: &str, text: &str, tokens: u64) {
        let id = format!("{}_{}", self.name, self.records.len());
        let usage = json!({
            "input_tokens": 0, "output_tokens": 30,
            "cache_read_input_tokens": self.cached, "cache_creation_input_tokens": self.prompt - self.cached,
        });
        let call = json!({"type": "tool_use", "id": id, "name": "Read", "input": {"file_path": path}});
        self.add(
            "assistant",
            json!({"id": id, "role": "assistant", "model": self.model, "content": [call], "usage": usage}),
        );
        let result = json!({"type": "tool_result", "tool_use_id": id, "content": text});
        self.add("user", json!({"role": "user", "content": [result]}));
        (self.cached, self.prompt) = (self.prompt, self.prompt + tokens + 30);
        self.pause(5);
    }

    pub fn file(&self) -> String {
        self.records.iter().map(|record| format!("{record}\n")).collect()
    }
}
