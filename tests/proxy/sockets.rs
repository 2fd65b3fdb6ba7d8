//! Responses over WebSocket.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use crate::support::*;

/// What a provider has been sent on its sockets.
#[derive(Default)]
struct Seen {
    frames: Vec<String>,
    /// Each request that it took, with the whole history.
    prompts: Vec<Value>,
    billed: u64,
}

/// Serves each socket with `serve`, and lists the model `m` with this window.
fn on_sockets(window: Option<u64>, serve: impl Fn(Socket) + Send + Sync + 'static) -> Provider {
    Provider::raw(move |request, wire| match request.header("upgrade") {
        Some(_) => {
            assert_eq!(request.header("sec-websocket-extensions"), None);
            serve(Socket::accept(wire));
            wire.close();
        }
        None if request.path() == "/v1/models" => wire.json(200, &listing(window)),
        None => wire.json(404, &json!({})),
    })
}

/// It holds only the last response of each socket, and loses even that if a request has `"forget": true`.
fn strict_sockets(strict: Strict) -> (Provider, Arc<Mutex<Seen>>) {
    let (seen, ids) = (Arc::<Mutex<Seen>>::default(), AtomicUsize::new(0));
    let log = seen.clone();
    let provider = on_sockets(strict.announces.then_some(strict.window), move |mut socket| {
        let mut held: Option<(Value, Vec<Value>)> = None;
        while let Some(frame) = socket.next_text() {
            let mut request: Value = serde_json::from_str(&frame).unwrap();
            log.lock().unwrap().frames.push(frame);
            let previous = &request["previous_response_id"];
            let before = held.take().filter(|(id, _)| id == previous && request["forget"] != true).map(|it| it.1);
            if before.is_none() && !previous.is_null() {
                socket.send(&json!({"type": "error", "status": 400, "error": {"code": "previous_response_not_found"}}));
                continue;
            }
            let mut history = [before.unwrap_or_default(), request["input"].as_array().unwrap().clone()].concat();
            request["input"] = history.clone().into();
            let usage = match strict.reply_to(&request, "/responses") {
                Ok(mut reply) => reply["usage"].take(),
                Err((status, body)) => {
                    let error = serde_json::from_str::<Value>(&body).unwrap()["error"].take();
                    socket.send(&json!({"type": "error", "status": status, "error": error}));
                    continue;
                }
            };
            let n = ids.fetch_add(1, Relaxed);
            let output = [
                json!({"type": "reasoning", "id": format!("rs_{n}"), "summary": [], "encrypted_content": "gAAAA"}),
                json!({"type": "function_call", "id": format!("fc_{n}"), "call_id": format!("call_{n}"), "name": "read", "arguments": "{}"}),
            ];
            let (id, mut log) = (json!(format!("resp_{n}")), log.lock().unwrap());
            socket.send(&json!({"type": "response.created", "response": {"id": id}}));
            for item in output.into_iter().filter(|_| request["generate"] != false) {
                socket.send(&json!({"type": "response.output_item.done", "item": item}));
                history.push(item);
            }
            log.billed += usage["input_tokens"].as_u64().unwrap();
            log.prompts.push(request);
            socket.send(&completed(&id, usage));
            held = Some((id, history));
        }
    });
    (provider, seen)
}

fn completed(id: &Value, usage: Value) -> Value {
    json!({"type": "response.completed", "response": {"id": id, "usage": usage}})
}

fn create(more: Value) -> Value {
    let mut frame = json!({"type": "response.create", "model": "m", "store": false, "input": "Hello."});
    frame.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    frame
}

/// A tool loop that sends only what is new, and its whole history when it is told to.
struct Codex {
    socket: Socket,
    agent: Agent,
    previous: Value,
    /// How many items of its history the last response holds.
    sent: usize,
    frames: Vec<String>,
}

impl Codex {
    fn new(port: u16, headers: &[(&str, &str)]) -> Self {
        let mut agent = Agent::new(Api::Responses);
        (agent.frame["type"], agent.frame["store"]) = ("response.create".into(), false.into());
        Self { socket: Socket::open(port, headers).unwrap(), agent, previous: Value::Null, sent: 0, frames: Vec::new() }
    }

    /// Returns the last frame of the response.
    fn step(&mut self, tokens: usize) -> Value {
        let mut request = self.agent.request();
        if !self.previous.is_null() {
            (request["previous_response_id"], request["input"]) =
                (self.previous.clone(), self.agent.history[self.sent..].into());
        }
        self.socket.send_text(self.frames.push_mut(serde_json::to_string_pretty(&request).unwrap()));
        let mut frames = self.socket.response();
        let last = frames.pop().unwrap();
        if last["error"]["code"] == "previous_response_not_found" {
            self.previous = Value::Null;
            return self.step(tokens);
        } else if last["type"] == "error" {
            return last;
        }
        let history = &mut self.agent.history;
        history.extend(frames.iter().filter_map(|frame| frame.get("item")).cloned());
        (self.previous, self.sent) = (last["response"]["id"].clone(), history.len());
        if let Some(call) = history.last().unwrap().get("call_id").cloned() {
            history.push(json!({"type": "function_call_output", "call_id": call, "output": words(self.sent, tokens)}));
        }
        last
    }

    #[track_caller]
    fn work(&mut self, steps: usize) {
        for _ in 0..steps {
            let last = self.step(500);
            assert_eq!(last["type"], "response.completed", "{last}");
        }
    }
}

fn whole_histories(seen: &Mutex<Seen>) -> usize {
    seen.lock().unwrap().frames.iter().filter(|frame| !frame.contains("previous_response_id")).count()
}

fn booked_prompts(pleat: &Pleat) -> u64 {
    let total = pleat.total();
    total["input_tokens"].as_u64().unwrap() + total["cache_read_tokens"].as_u64().unwrap()
}

#[test]
fn frames_go_as_they_came_until_a_cut_and_the_history_goes_once_for_each_cut() {
    let (provider, seen) = strict_sockets(Strict::new(12_000));
    let mut pleat = Pleat::new(&provider, &[]);
    let mut codex = Codex::new(pleat.port, &[("session-id", "s")]);
    codex.agent.frame["generate"] = false.into();
    codex.work(1);
    codex.agent.frame.as_object_mut().unwrap().remove("generate");
    codex.work(10);
    assert_eq!(seen.lock().unwrap().frames, codex.frames);
    codex.work(50);
    assert!(pleat.cuts() >= 3);
    assert_eq!((whole_histories(&seen), codex.frames.len()), (pleat.cuts() + 1, 61));

    pleat.restart();
    codex.socket = Socket::open(pleat.port, &[("session-id", "s")]).unwrap();
    let (whole_before, prompts_before) = (whole_histories(&seen), seen.lock().unwrap().prompts.len());
    codex.work(10);
    assert_eq!(whole_histories(&seen), whole_before + 1 + pleat.cuts());
    let seen = seen.lock().unwrap();
    let [before, after] = [1, 0].map(|back| turns(&seen.prompts[prompts_before - back]));
    assert!(after.starts_with(&before), "the cut holds through the restart");
    assert!(seen.prompts.iter().all(|prompt| said_by("user", prompt).contains(TASK)));
    assert_eq!(booked_prompts(&pleat), seen.billed);
    let report = pleat.report(&["--by", "conversation", "--kind", "(none)"]);
    let total = &report["total"];
    assert_eq!([&total["round_trips"], &total["failed"], &total["estimated"]], [70, 0, 0]);
    assert_eq!((report["rows"].as_array().unwrap().len(), &pleat.total()["denied"]), (1, &json!(0)));
}

#[test]
fn an_overflow_and_a_history_that_the_provider_has_lost_are_recovered_from_unseen() {
    let (provider, seen) = strict_sockets(Strict::new(9000).with(|strict| strict.announces = false));
    let pleat = Pleat::new(&provider, &[]);
    let mut codex = Codex::new(pleat.port, &[]);
    codex.work(25);
    codex.agent.frame["forget"] = true.into();
    codex.work(2);
    assert_eq!(codex.frames.len(), 27);
    assert_eq!(pleat.metric("pleat_refusals_total", &[("recovered", "true")]), 1.0);
    assert_eq!(booked_prompts(&pleat), seen.lock().unwrap().billed);
}

#[test]
fn a_lower_cap_goes_with_only_the_new_items() {
    let (provider, seen) = strict_sockets(Strict::new(20_000));
    let pleat = Pleat::new(&provider, &[]);
    let mut codex = Codex::new(pleat.port, &[]);
    codex.agent.frame["max_output_tokens"] = 19_000.into();
    codex.work(8);
    assert_eq!(whole_histories(&seen), 1);
    assert!(seen.lock().unwrap().prompts[7]["max_output_tokens"].as_u64() < Some(17_000));
}

#[test]
fn a_provider_without_sockets_turns_the_client_to_http_and_a_bad_key_is_relayed() {
    for (answer, expected) in [(200, 426), (403, 426), (404, 426), (502, 426), (401, 401), (429, 429)] {
        let pleat = Pleat::new(&Provider::raw(move |_, wire| wire.json(answer, &json!({}))), &[]);
        assert_eq!(Socket::open(pleat.port, &[]).err().unwrap().status(), expected);
        assert_eq!([&pleat.total()["round_trips"], &pleat.total()["denied"]], [0, 0]);
    }
}

#[test]
fn limits_held_keys_and_revoking_work_as_over_http() {
    let (provider, _) = strict_sockets(Strict::new(1_000_000));
    let clients = "[clients.ann]\nkey = 'secret-key-ann'\ndaily_usd = 0.02\n[clients.bo]\nkey = 'secret-key-bo'\n";
    let pleat = Pleat::holding(&provider, clients);
    assert_eq!(Socket::open(pleat.port, &[]).err().unwrap().status(), 401);
    let [mut ann, mut bo] = ["ann", "bo"].map(|key| Codex::new(pleat.port, &[("authorization", &key_of(key))]));
    let handshakes = provider.all().into_iter().filter(|request| request.header("upgrade").is_some());
    assert!(handshakes.map(|it| it.header("authorization").unwrap().to_owned()).eq(["Bearer sk-held"; 2]));
    let refusal = (0..40).map(|_| ann.step(500)).find(|last| last["type"] == "error").unwrap();
    assert_eq!([&refusal["status"], &refusal["error"]["code"]], [&json!(402), &json!("budget_exceeded")]);
    assert!((0.02..0.025).contains(&pleat.cost()));
    ann.socket.send(&json!({"type": "response.steer", "input": "More."}));
    assert_eq!(ann.socket.next_frame().unwrap()["status"], 402);

    let file = json!([{"role": "user", "content": [{"type": "input_file", "file_id": "file-of-ann"}]}]);
    for kind in ["response.create", "response.steer"] {
        bo.socket.send(&create(json!({"type": kind, "input": file})));
        assert_eq!(bo.socket.next_frame().unwrap()["status"], 403, "{kind}");
    }
    bo.work(2);
    let settings = pleat.home.contents("pleat.toml");
    pleat.home.clone().with("pleat.toml", settings.replace("[clients.bo]\nkey = 'secret-key-bo'\n", ""));
    signal(&pleat, rustix::process::Signal::HUP);
    assert_has(&bo.socket.next_text().unwrap(), &["401", "revoked"]);
    assert_eq!(bo.socket.next_text(), None);
    assert_eq!(ann.step(0)["status"], 402, "the other socket stays open");
}

fn signal(pleat: &Pleat, signal: rustix::process::Signal) {
    rustix::process::kill_process(rustix::process::Pid::from_child(&pleat.child), signal).unwrap();
}

/// It begins each response, and ends it only when the client's next frame has come, which it sends back.
fn waiting_for_a_word() -> Provider {
    on_sockets(Some(1_000_000), |mut socket| {
        while let Some(request) = socket.next_frame() {
            socket.send(&json!({"type": "response.created", "response": {"id": "first"}}));
            socket.send(&json!({"type": "response.output_text.delta", "delta": "So"}));
            let Some(word) = socket.next_frame().filter(|_| request["break"] != true) else { return };
            socket.send(&json!({"type": "echo", "frame": word}));
            socket.send(&completed(&"first".into(), json!({"input_tokens": 100, "output_tokens": 1})));
            if word["type"] == "response.steer" {
                socket.send(&json!({"type": "response.created", "response": {"id": "second", "model": "m"}}));
                socket.send(&completed(&"second".into(), json!({"input_tokens": 1000, "output_tokens": 1})));
            }
        }
    })
}

#[test]
fn an_interruption_follows_its_request_and_a_steered_successor_is_booked() {
    let pleat = Pleat::new(&waiting_for_a_word(), &[]);
    let mut socket = Socket::open(pleat.port, &[]).unwrap();
    let [interrupt, steer] = [json!({"type": "response.interrupt"}), json!({"type": "response.steer", "input": "No."})];
    let rounds = [(json!({}), &interrupt), (json!({}), &steer), (json!({"previous_response_id": "second"}), &steer)];
    for (more, word) in rounds {
        socket.send(&create(more));
        socket.send(word);
        assert_eq!(socket.response()[2]["frame"], *word);
        if *word == steer {
            assert_eq!(socket.response()[0]["response"]["id"], "second");
        }
    }
    assert_eq!((booked_prompts(&pleat), &pleat.total()["unpriced"]), (2300, &json!(0)));
    assert_eq!(pleat.log().matches("uses steering").count(), 1);
}

#[test]
fn lanes_run_side_by_side_and_each_response_is_booked() {
    let provider = on_sockets(Some(1_000_000), |mut socket| {
        while let (Some(first), Some(second)) = (socket.next_frame(), socket.next_frame()) {
            for (request, tokens) in [(second, 20), (first, 300)] {
                let mut last = completed(&request["previous_response_id"], json!({"input_tokens": tokens}));
                last["stream_id"] = request["stream_id"].clone();
                socket.send(&last);
            }
        }
    });
    let pleat = Pleat::new(&provider, &[]);
    let mut socket = Socket::open(pleat.port, &[]).unwrap();
    for _ in 0..2 {
        ["a", "b"].iter().for_each(|it| socket.send(&create(json!({"stream_id": it, "previous_response_id": it}))));
        for last in [socket.next_frame().unwrap(), socket.next_frame().unwrap()] {
            assert_eq!(last["stream_id"], last["response"]["id"]);
        }
    }
    assert_eq!((booked_prompts(&pleat), pleat.log().matches("uses lanes").count()), (640, 1));
}

#[test]
fn sigterm_closes_an_idle_socket_at_once_and_a_busy_one_after_its_response() {
    let mut pleat = Pleat::new(&waiting_for_a_word(), &[]);
    let [mut idle, mut busy] = [(); 2].map(|()| Socket::open(pleat.port, &[]).unwrap());
    busy.send(&create(json!({})));
    busy.next_frame();
    signal(&pleat, rustix::process::Signal::TERM);
    assert_eq!(idle.next_frame(), None);
    busy.send(&json!({"type": "response.interrupt"}));
    assert_eq!(busy.response().pop().unwrap()["type"], "response.completed");
    assert_eq!(busy.next_frame(), None);
    assert!(pleat.child.wait().unwrap().success());
    assert_eq!(booked_prompts(&pleat), 100);
}

#[test]
fn a_response_that_either_side_breaks_off_is_booked_as_an_estimate() {
    let pleat = Pleat::new(&waiting_for_a_word(), &[]);
    for provider_breaks in [true, false] {
        let mut socket = Socket::open(pleat.port, &[]).unwrap();
        socket.send(&create(json!({"break": provider_breaks})));
        assert_eq!([(); 2].map(|()| socket.next_frame().is_some()), [true; 2]);
        if provider_breaks {
            socket.send(&json!({}));
            assert_eq!(socket.next_frame(), None);
        }
    }
    eventually("both are booked", || pleat.total()["estimated"] == 2);
    assert!(pleat.trips().iter().map(|trip| &trip["outcome"]).eq(["interrupted", "abandoned"]));
}

#[test]
fn a_socket_through_two_pleats_is_cut_once_and_booked_once() {
    let (provider, seen) = strict_sockets(Strict::new(12_000));
    let back = Pleat::new(&provider, &[]);
    let run = Run::before(&back.home, &format!("http://127.0.0.1:{}", back.port), &[]);
    let mut codex = Codex::new(run.port, &[]);
    codex.work(40);
    drop(codex);
    run.end();
    assert_eq!((&back.total()["round_trips"], back.cuts()), (&json!(40), 0));
    let seen = seen.lock().unwrap();
    assert_eq!(booked_prompts(&back), seen.billed);
    assert!(seen.frames.iter().all(|frame| !frame.contains("pleat_headers")));
}

#[test]
fn a_plan_s_windows_and_the_kind_of_a_request_are_read_from_the_frames() {
    let provider = on_sockets(Some(1_000_000), |mut socket| {
        let window =
            json!({"used_percent": 42.0, "window_minutes": 300, "reset_at": jiff::Timestamp::now().as_second() + 900});
        while socket.next_frame().is_some() {
            socket.send(&json!({"type": "codex.rate_limits", "rate_limits": {"primary": window}}));
            socket.send(&completed(&"r".into(), json!({"input_tokens": 10})));
        }
    });
    let pleat = Pleat::new(&provider, &[]);
    let mut socket = Socket::open(pleat.port, &[]).unwrap();
    socket.send(&create(json!({"client_metadata": {"x-codex-turn-metadata": r#"{"request_kind":"compaction"}"#}})));
    assert_eq!(socket.response()[0]["type"], "codex.rate_limits");
    assert_eq!(pleat.metric("pleat_plan_window_used_ratio", &[("window", "5h")]), 0.42);
    let trip = pleat.trips().remove(0);
    assert_eq!([&trip["billing"], &trip["kind"]], ["plan", "compaction"]);
}

#[test]
fn sockets_count_against_the_bounds_on_connections_and_memory() {
    let (provider, _) = strict_sockets(Strict::new(10_000_000));
    let pleat = Pleat::new(&provider, &["--max-connections", "2", "--in-flight-mib", "1"]);
    let [mut codex, mut other] = [(); 2].map(|()| Codex::new(pleat.port, &[]));
    assert_eq!(Socket::open(pleat.port, &[]).err().unwrap().status(), 503);
    other.socket.send(&create(json!({"input": "x ".repeat(1 << 20)})));
    assert_eq!(other.socket.next_frame().unwrap()["status"], 413);

    // A history that is not kept is asked for again.
    codex.step(180_000);
    codex.work(3);
    assert_eq!(codex.frames.len(), 5);
    assert_has(&pleat.log(), &["have reached --in-flight-mib"]);
}

#[test]
fn a_history_that_is_not_followed_stays_one_conversation_under_its_limit() {
    let provider = on_sockets(Some(10_000), |mut socket| {
        for id in (0..).map(|n| json!(format!("resp_{n}"))) {
            let Some(request) = socket.next_frame() else { return };
            let mut last = completed(&id, json!({"input_tokens": 5000, "output_tokens": 1}));
            last["stream_id"] = request["stream_id"].clone();
            socket.send(&last);
        }
    });
    let pleat = Pleat::new(&provider, &["--session-usd", "0.05"]);
    let mut socket = Socket::open(pleat.port, &[]).unwrap();
    let mut previous = Value::Null;
    let refusal = (0..40).find_map(|step| {
        socket.send(&create(json!({"stream_id": "a", "previous_response_id": previous, "input": words(step, 9)})));
        let last = socket.next_frame().unwrap();
        previous = last["response"]["id"].clone();
        last.get("status").cloned()
    });
    assert_eq!(refusal.unwrap(), 402);
    assert_eq!(pleat.report(&["--by", "conversation"])["rows"].as_array().unwrap().len(), 1);
    assert!(pleat.log().contains(", 50% of the window") && !pleat.log().contains("send the whole history"));
}

#[test]
fn a_second_end_of_a_response_and_an_error_for_another_frame_do_not_answer_the_open_request() {
    let overflow = json!({"code": "context_length_exceeded", "message": "The input exceeds the context window."});
    for order in [["error", "response.failed"], ["response.failed", "error"]] {
        let (overflow, answered) = (overflow.clone(), Arc::new(AtomicUsize::new(0)));
        let count = answered.clone();
        let provider = on_sockets(Some(1_000_000), move |mut socket| {
            let (mut owed, mut ids) = (None, (0..).map(|n| json!(format!("resp_{n}"))));
            while let (Some(request), Some(id)) = (socket.next_frame(), ids.next()) {
                if request["type"] == "response.interrupt" {
                    owed = Some(json!({"type": "error", "status": 400, "error": {"code": "no_active_response"}}));
                    continue;
                }
                owed.take().inspect(|frame| socket.send(frame));
                socket.send(&json!({"type": "response.created", "response": {"id": id}}));
                if id == "resp_0" {
                    let [first, second] = order.map(|kind| match kind {
                        "error" => json!({"type": kind, "error": overflow}),
                        _ => json!({"type": kind, "response": {"id": id, "error": overflow}}),
                    });
                    socket.send(&first);
                    owed = Some(second);
                } else {
                    count.fetch_add(1, Relaxed);
                    (0..2).for_each(|_| socket.send(&completed(&id, json!({"input_tokens": 100}))));
                }
            }
        });
        let pleat = Pleat::new(&provider, &[]);
        let mut socket = Socket::open(pleat.port, &[]).unwrap();
        let said = |n| json!({"role": if n % 2 == 0 { "user" } else { "assistant" }, "content": words(n, 900)});
        socket.send(&create(json!({"input": (0..31).map(said).collect::<Vec<_>>()})));
        let mut kinds = |count| (0..count).map(|_| socket.next_frame().unwrap()["type"].take()).collect::<Vec<_>>();
        assert_eq!(kinds(3), ["response.created", "response.completed", "response.completed"]);
        socket.send(&json!({"type": "response.interrupt"}));
        socket.send(&create(json!({"previous_response_id": "resp_1"})));
        assert_eq!(socket.response()[0]["error"]["code"], "no_active_response");
        assert_eq!(socket.response().pop().unwrap()["response"]["id"], "resp_3");
        assert_eq!((answered.load(Relaxed), booked_prompts(&pleat), pleat.trips().len()), (2, 200, 2));
    }
}
