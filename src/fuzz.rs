//! Fuzzes what pleat parses itself, by mutating valid input, on stable Rust.
//!
//! `cargo test` runs a few thousand seeded cases. `scripts/fuzz.sh` runs for as long as it is told, from a random seed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use pleat_strategies::{Budget, Plan, Strategy, Trigger, validate};
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use serde_json::{Value, json};

use crate::engine::{Compaction, Context, Engine, Extras, Fallback, Need, Outgoing};
use crate::lab;
use crate::models::{Model, ModelSettings};
use crate::prompt::Memo;
use crate::strategy::Strategies;
use crate::support::agent;
use crate::tokens::Counter;
use crate::wire::aws_events::AwsSplitter;
use crate::wire::json::Json;
use crate::wire::lines::LineSplitter;
use crate::wire::sse::{Split, Splitter};
use crate::wire::{Api, Refusal, Reply, Usage};

const FRAGMENTS: [&str; 22] = [
    "null",
    "true",
    "[]",
    "{}",
    "\"\"",
    "\" \"",
    "-1",
    "1e999",
    "18446744073709551615",
    "\"\\ud800\"",
    "\"日本🙂\"",
    "[[[[{}]]]]",
    "\"user\"",
    "\"assistant\"",
    "\"system\"",
    "\"tool\"",
    "\"tool_result\"",
    "\"thinking\"",
    "\"reasoning\"",
    "\"call_1\"",
    "3",
    "7",
];

struct Fuzzer(TestRng);

impl Fuzzer {
    fn below(&mut self, bound: usize) -> usize {
        self.0.next_u64() as usize % bound.max(1)
    }

    /// A random value somewhere in a document.
    fn value<'a>(&mut self, mut value: Json<'a>) -> Json<'a> {
        loop {
            let members: Vec<Json<'a>> =
                value.object().fields.into_iter().map(|field| field.value).chain(value.elements()).collect();
            let Some(&member) = members.get(self.below(members.len())) else { return value };
            value = member;
            if self.below(4) == 0 {
                return value;
            }
        }
    }

    /// Most changes keep the JSON valid, so that they reach what lies behind the parser.
    fn mutate(&mut self, seed: &[u8]) -> Vec<u8> {
        let mut bytes = seed.to_vec();
        for _ in 0..self.below(5) {
            let at = self.below(bytes.len() + 1);
            let document = Json::new(&bytes);
            let (span, with) = match self.below(12) {
                0 => (at..bytes.len().min(at + self.below(20)), vec![self.below(256) as u8]),
                1 => (at..at, [&b"\r"[..], b"\n\n", b"\\", b"\"", b"data:", b","][self.below(6)].to_vec()),
                2..=5 => (self.value(document).span(), self.value(document).bytes.to_vec()),
                _ => (self.value(document).span(), FRAGMENTS[self.below(FRAGMENTS.len())].into()),
            };
            bytes.splice(span, with);
        }
        bytes
    }
}

fn fuzz(quick_cases: usize, mut case: impl FnMut(&mut Fuzzer)) {
    let setting = |name| std::env::var(name).ok().map(|number| number.parse::<u64>().unwrap());
    let seconds = setting("PLEAT_FUZZ_SECONDS");
    let first = setting("PLEAT_FUZZ_SEED").unwrap_or(0);
    let started = Instant::now();
    let goes_on = |done: &u64| {
        seconds.map_or(*done < quick_cases as u64, |seconds| started.elapsed() < Duration::from_secs(seconds))
    };
    let cases = (0..).take_while(goes_on).map(|done| first + done).inspect(|seed| {
        let mut fuzzer = Fuzzer(TestRng::from_seed(RngAlgorithm::ChaCha, blake3::hash(&seed.to_le_bytes()).as_bytes()));
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| case(&mut fuzzer)));
        assert!(outcome.is_ok(), "run it again with PLEAT_FUZZ_SEED={seed}");
    });
    println!("{} cases from seed {first}", cases.count());
}

fn request(api: Api) -> Vec<u8> {
    match api {
        Api::Gemini => return agent::gemini_request(6, true).to_string().into_bytes(),
        Api::Ollama => return agent::ollama_request(5, true).to_string().into_bytes(),
        Api::Chat | Api::Messages | Api::Responses => {}
    }
    let mut agent = agent::Agent::after(agent::APIS[api as usize], 2, 120);
    agent.thinking = Some(json!({"type": "thinking", "thinking": "hm", "signature": "s"}));
    agent
        .calls(&[(json!({"text": agent::words(5, 120), "n": [1, 2]}), "é\n".repeat(90).into()), (json!({}), "".into())])
        .user("Also this.");
    agent.screenshot(30).say(&agent::words(7, 90)).user("Go on.").step(150).request().to_string().into_bytes()
}

/// Takes a request through the whole engine. Returns the body that would be sent, and why a strategy failed.
fn send(
    engine: &Arc<Engine>,
    api: Api,
    body: Bytes,
    strategy: crate::strategy::NamedStrategy,
    model: &str,
    window: u64,
) -> Option<(Vec<u8>, Option<Fallback>)> {
    let settings = ModelSettings { window: Some(window), ..ModelSettings::default() };
    let context = Context::offline(Arc::new(Model::new(model, "", settings, None)), strategy, Trigger::Window);
    let mut compaction = Compaction::new(engine, engine.read(engine.memo.scan(api, body).ok()?, &context), context);
    compaction.advance_with(Need::meet_alone);
    compaction.decide();
    compaction.advance_with(Need::meet_alone);
    let outgoing = Outgoing::new(compaction.situation(), Extras { stream_usage: true, cache_marks: true });
    let fallback = compaction.made().and_then(|made| made.fallback);
    compaction.observe(&outgoing, Some(&Reply::default()));
    Some((outgoing.pieces.concat(), fallback))
}

fn engine() -> Arc<Engine> {
    Arc::new(Engine::new(1 << 22, false))
}

#[test]
fn request_bodies() {
    let seeds = Api::ALL.map(request);
    let strategies = Strategies::default();
    let warm = Memo::new(1 << 22);
    fuzz(600, |fuzzer| {
        let api = Api::ALL[fuzzer.below(Api::ALL.len())];
        let body = Bytes::from(fuzzer.mutate(&seeds[api as usize]));
        // What the memo has seen may never change how a request is read.
        let read = |memo: &Memo, body: Bytes| {
            let view = memo.read(memo.scan(api, body).ok()?, &Counter::for_model(api, "m"));
            Some((
                view.sections(),
                view.entries.iter().map(|entry| (view.span(entry), entry.chain)).collect::<Vec<_>>(),
            ))
        };
        read(&warm, seeds[api as usize].clone().into());
        assert_eq!(read(&warm, body.clone()), read(&Memo::new(0), body.clone()));

        let strategy = strategies.get(["fold", "truncate", "mask", "drop"][fuzzer.below(4)]).unwrap().clone();
        let model = ["m", "gpt-5", "claude-opus-5-5"][fuzzer.below(3)];
        let window = 300 + fuzzer.below(2000) as u64;
        if let Some((sent, fallback)) = send(&engine(), api, body.clone(), strategy, model, window) {
            assert!(Json::new(&body).is_valid() && Json::new(&sent).is_valid(), "{}", String::from_utf8_lossy(&sent));
            assert!(
                fallback.is_none_or(|reason| reason == Fallback::TooLarge),
                "{fallback:?}: {}",
                String::from_utf8_lossy(&body)
            );
        }
    });
}

#[test]
fn aws_event_streams() {
    use aws_smithy_types::event_stream::{Header, HeaderValue, Message};
    let payloads = [r#"{"bytes":"eyJ0eXBlIjoibWVzc2FnZV9zdG9wIn0="}"#, r#"{"message":"Input is too long"}"#];
    fuzz(3000, |fuzzer| {
        let mut stream = Vec::new();
        for _ in 0..3 {
            let kind = fuzzer.below(2);
            let headers =
                [(":message-type", ["event", "exception"][kind]), ([":event-type", ":exception-type"][kind], "chunk")];
            let headers = headers.map(|(name, value)| Header::new(name, HeaderValue::String(value.into())));
            let message = Message::new_from_parts(headers.into(), fuzzer.mutate(payloads[kind].as_bytes()));
            aws_smithy_eventstream::frame::write_message_to(&message, &mut stream).unwrap();
        }
        if fuzzer.below(2) == 0 {
            let place = fuzzer.below(stream.len());
            stream[place] = fuzzer.below(256) as u8;
        }
        let read = |piece: usize| read_in_pieces(AwsSplitter::default(), Api::Messages, &stream, piece);
        assert_eq!(read(1 + fuzzer.below(40)), read(stream.len()));
    });
}

/// Also checks that the frames are the stream, byte for byte.
fn read_in_pieces(
    mut splitter: impl Split,
    api: Api,
    stream: &[u8],
    piece: usize,
) -> (Option<Refusal>, Option<Usage>, String) {
    let mut reply = Reply::default();
    let mut frames = Vec::new();
    for chunk in stream.chunks(piece) {
        splitter.push(chunk);
        frames.extend(std::iter::from_fn(|| splitter.next_frame()));
    }
    frames.push(splitter.rest());
    for data in frames.iter().filter_map(|frame| frame.data()) {
        api.dialect().read_event(Json::new(&data), &mut reply);
        api.dialect().read_document(Json::new(&data), &mut Reply::default());
    }
    assert_eq!(frames.iter().flat_map(|frame| frame.bytes.to_vec()).collect::<Vec<u8>>(), stream);
    (Refusal::read(200, &reply, None), reply.usage, reply.text)
}

#[test]
fn event_streams() {
    let usage = json!({"prompt_tokens": 9, "input_tokens": 9, "output_tokens": 2, "total_tokens": 12, "cost": 0.1, "iterations": [{"input_tokens": 1}],
        "prompt_tokens_details": {"cached_tokens": 4, "cache_write_tokens": 2}, "cache_creation": {"ephemeral_1h_input_tokens": 1}});
    let events = [
        json!({"choices": [{"delta": {"content": "é", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}}], "usage": usage}),
        json!({"type": "message_start", "message": {"usage": usage}}),
        json!({"type": "response.completed", "response": {"usage": usage, "output": [{"content": [{"text": "x"}]}]}}),
        json!({"candidates": [{"content": {"parts": [{"text": "x"}, {"functionCall": {"name": "f", "args": {}}}]}, "finishReason": "STOP"}], "usageMetadata": {"promptTokenCount": 9, "cachedContentTokenCount": 4}}),
        json!({"type": "error", "error": {"message": "prompt is too long: 9 tokens > 5 maximum"}}),
    ];
    let line = json!({"message": {"content": "é", "tool_calls": [{"function": {"name": "f"}}]}, "done": true, "prompt_eval_count": 9}).to_string();
    let events = events.map(|event| event.to_string().into_bytes());
    fuzz(3000, |fuzzer| {
        let mut stream = Vec::new();
        for _ in 0..4 {
            let event = &events[fuzzer.below(events.len())];
            let end = [&b"\n\n"[..], b"\r\n\r\n", b"\r\r", b"\n: ping\n"][fuzzer.below(4)];
            stream.extend([b"event: e\ndata: ", &fuzzer.mutate(event)[..], end].concat());
        }
        let api = Api::ALL[fuzzer.below(Api::ALL.len())];
        let lines = [fuzzer.mutate(line.as_bytes()), fuzzer.mutate(line.as_bytes())].join(&b'\n');
        let read = |piece: usize| {
            [
                read_in_pieces(Splitter::default(), api, &stream, piece),
                read_in_pieces(LineSplitter::default(), Api::Ollama, &lines, piece),
            ]
        };
        assert_eq!(read(1 + fuzzer.below(40)), read(stream.len()));
    });
}

#[test]
fn plans() {
    struct Given(Plan);
    impl Strategy for Given {
        fn plan(&self, _: &pleat_strategies::Conversation<'_>, _: Budget) -> Result<Plan, pleat_strategies::Failure> {
            Ok(self.0.clone())
        }
    }
    let memo = Memo::new(0);
    let budget = Budget::new(1500, 3000);
    let views =
        Api::ALL.map(|api| memo.read(memo.scan(api, request(api).into()).unwrap(), &Counter::for_model(api, "m")));
    fuzz(1000, |fuzzer| {
        let view = &views[fuzzer.below(3)];
        let seed = pleat_strategies::Fold
            .plan(&view.conversation(), Budget::new(300 + fuzzer.below(1500) as u64, 3000))
            .unwrap();
        let Ok(plan) = serde_json::from_slice::<Plan>(&fuzzer.mutate(&serde_json::to_vec(&seed).unwrap())) else {
            return;
        };
        let _ = validate(&plan, &view.conversation(), budget);
        let mut strategies = Strategies::default();
        strategies.add("given", Arc::new(Given(plan)));
        let (sent, _) =
            send(&engine(), view.api, view.body.clone(), strategies.get("given").unwrap().clone(), "m", 2200).unwrap();
        // Whatever the plan, each call keeps its result and the instructions stay.
        let sent = memo.read(memo.scan(view.api, sent.into()).unwrap(), &view.counter);
        let calls = |kind| {
            sent.all()
                .flat_map(|it| &it.message.blocks)
                .filter(|it| it.kind == kind)
                .map(|it| it.call.clone())
                .collect::<Vec<_>>()
        };
        assert_eq!(calls(pleat_strategies::Kind::Call), calls(pleat_strategies::Kind::Result));
        assert!(
            [agent::TASK, "Also this.", "Go on."].iter().all(|text| String::from_utf8_lossy(&sent.body).contains(text))
        );
    });
}

#[test]
fn transcripts() {
    let files = [
        include_str!("../tests/fixtures/atif.json"),
        include_str!("../tests/fixtures/claude-code.jsonl"),
        include_str!("../tests/fixtures/codex.jsonl"),
        include_str!("../tests/fixtures/gemini-cli.jsonl"),
        include_str!("../tests/fixtures/pi.jsonl"),
        include_str!("../tests/fixtures/swe-agent.traj"),
    ];
    let unknown = |name: &str| crate::models::Model::new(name, "", Default::default(), None);
    let bench = lab::Bench::new(None, Arc::default(), Box::new(unknown)).unwrap();
    let setting = lab::Setting {
        strategy: Strategies::default().get("fold").unwrap().clone(),
        trigger: Trigger::Window,
        thresholds: Default::default(),
        window: lab::Window { tokens: Some(256), prefers_recorded: false },
        budget: None,
    };
    fuzz(1500, |fuzzer| {
        let lines = files[fuzzer.below(files.len())]
            .lines()
            .map(|line| if fuzzer.below(4) == 0 { fuzzer.mutate(line.as_bytes()) } else { line.into() });
        let file = crate::files::Lossy::decode(&lines.collect::<Vec<_>>().join(&b'\n'));
        let Ok(saved) = file.and_then(lab::sources::parse) else { return };
        lab::LastRequest::of(&saved.transcripts);
        for transcript in saved.transcripts {
            serde_json::from_slice::<Value>(&transcript.body).unwrap();
            if let Ok(Some(saved)) = lab::SavedConversation::new("fuzz".as_ref(), transcript, &Memo::new(0)) {
                lab::Script::new(&saved, &bench).unwrap().replay(&setting, &bench, None).unwrap();
            }
        }
    });
}
