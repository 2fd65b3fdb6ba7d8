//! What the user of `pleat run` sees: the status line during a run, and the summary after it.

use crate::support::*;

fn status_after(home: &Home, round_trips: u64) -> Value {
    let status = || home.run(&["status", "--json"]).json();
    eventually("the status is written", || status()["round_trips"] == round_trips);
    status()
}

#[test]
fn the_status_follows_its_own_run_through_a_cut() {
    let (home, provider) = (Home::new(), Strict::new(9000).start());
    assert_eq!(home.run(&["status"]).out, "pleat: not running\n");
    let (busy, idle) = (Run::start(&home, &provider, &[]), Run::start(&home, &provider, &[]));
    let mut agent = Agent::new(Api::Chat);
    for _ in 0..12 {
        assert_eq!(busy.post(agent.step(800)), 200);
    }
    let sent = size(&provider.last().json());
    busy.call(Api::Chat.target(), &json!({"model": "m", "messages": [{"role": "user", "content": "A title?"}]}));

    let status = status_after(&home, 13);
    assert_eq!(status["cost_usd"], home.run(&["report", "--json"]).json()["total"]["cost_usd"]);
    assert_eq!([&status["prompt_tokens"], &status["window"], &status["cuts"]], [sent, 9000, 1]);
    assert!(status["last_cut"]["before"].as_u64() > status["last_cut"]["after"].as_u64());
    assert_eq!(idle.end()[0], "pleat: no round-trips yet\n");
    let [line, summary] = busy.end();
    assert_has(&line, &["pleat: $0.", "k/9k tokens | ", "% cached | cut 7k to "]);
    assert_has(&summary, &["13 round-trips, 1 cut", "% tool results", "fitted only because pleat shortened"]);
    assert_eq!(home.run(&["status", "--json"]).json(), Value::Null);
}

#[test]
fn a_killed_run_has_no_status_and_is_cleared_away() {
    let (home, provider) = (Home::new(), Provider::easy());
    let mut killed = Run::start(&home, &provider, &[]);
    status_after(&home, 0);
    killed.child.kill().unwrap();
    killed.child.wait().unwrap();
    assert_eq!(home.run(&["status"]).out, "pleat: not running\n");
    Run::start(&home, &provider, &[]).end();
    assert_eq!(home.path("data/runs").read_dir().unwrap().count(), 0);
}

#[test]
fn the_summary_names_the_largest_avoidable_cost_and_what_cutting_would_save() {
    let (home, provider) = (Home::new(), Strict::new(1_000_000).start());
    let run = Run::start(&home, &provider, &[]);
    let mut agent = Agent::after(Api::Chat, 30, 2000);
    for step in 0..30 {
        agent.history[0]["content"] = format!("It is 10:{:02}.", step / 10).into();
        run.post(agent.step(100));
    }
    let [_, summary] = run.end();
    assert_has(&summary, &["--trigger cost could have saved about $", "Avoidable: $", "the system prompt changed"]);
    assert!(summary.lines().count() <= 7, "{summary}");
}

#[test]
fn tools_that_alone_do_not_fit_are_named_during_the_run_and_after_it() {
    let (home, provider) = (Home::new(), Strict::new(2000).start());
    let run = Run::start(&home, &provider, &[]);
    let mut agent = Agent::new(Api::Chat);
    agent.frame["tools"][0]["function"]["description"] = words(1, 4000).into();
    agent.history[0]["content"] = words(2, 4000).into();
    assert_eq!(run.post(&agent), 400);
    status_after(&home, 1);
    assert_has(&run.call("GET /", &Value::Null).text(), &["system prompt and tools"]);
    let [line, summary] = run.end();
    assert_has(&line, &["1 failed", "see the note at http://127.0.0.1:"]);
    assert_has(&summary, &["1 request failed with status 400", "system prompt and tools", "load fewer tools"]);
}

#[test]
fn a_run_that_its_limit_stops_says_so() {
    let (home, provider) = (Home::new(), Strict::new(9000).start());
    let ended = |model: &str, statuses: &[u16]| {
        let run = Run::start(&home, &provider, &["--session-usd", "0.001"]);
        let mut agent = Agent::new(Api::Chat);
        agent.frame["model"] = model.into();
        statuses.iter().for_each(|&status| assert_eq!(run.post(agent.step(800)), status, "{model}"));
        eventually("the status is written", || home.run(&["status", "--json"]).json()["denied"] == 1);
        run.end()
    };
    let [line, summary] = ended("m", &[200, 402]);
    assert_has(&line, &["pleat: $0.", "| 1 denied by the spending limit"]);
    assert_has(&summary, &["1 round-trip,", "pleat denied 1 request: the session limit of $0.001"]);

    let [line, summary] = ended("nameless", &[402]);
    assert_eq!(line, "pleat: 1 denied by the spending limit\n");
    assert_has(&summary, &["pleat denied 1 request", "nameless has no known price"]);
    assert!(!summary.contains("pleat serve"), "{summary}");
}

#[test]
fn no_saving_is_promised_where_no_cut_can_fit() {
    let (home, provider) = (Home::new(), Strict::new(1_000_000).start());
    let run = Run::start(&home, &provider, &["--window", "2000"]);
    let mut agent = Agent::new(Api::Chat);
    agent.frame["tools"][0]["function"]["description"] = words(1, 4000).into();
    agent.history[1]["content"] = words(2, 4000).into();
    assert_eq!(run.post(&agent), 200);
    assert_eq!(run.post(agent.step(100)), 200);
    run.end();
    assert_eq!(home.run(&["report", "--json"]).json()["total"]["could_save_usd"], 0.0);
}

#[test]
fn each_session_sees_its_own_figures_or_that_it_goes_round_pleat() {
    let provider = Strict::new(1_000_000).start();
    let mut enabled = Enabled::before(&provider, &[]);
    let base = enabled.origin() + "/claude-anthropic";
    let through = [("CLAUDECODE", "1"), ("ANTHROPIC_BASE_URL", &*base)];
    let mut agent = Agent::new(Api::Chat);
    for session in ["one", "one", "two"] {
        enabled.post(session, agent.step(100), &[]);
    }
    enabled.stop();
    assert_eq!(enabled.status("one", &through, &[]).out, "pleat: not running; see `pleat doctor`\n");
    enabled.start();
    let trips = |session, variables| enabled.status(session, variables, &["--json"]).json()["round_trips"].take();
    assert_eq!(
        [trips("one", &through), trips("two", &through), trips("new", &through), trips("one", &[])],
        [2, 1, 0, 2]
    );
    assert_eq!(enabled.home.run(&["status", "--json"]).json()["session"], "two");

    let elsewhere = [[("CLAUDECODE", "1")], [("ANTHROPIC_BASE_URL", "https://corp.example")]];
    for (session, variables) in [("one", &elsewhere[0][..]), ("one", &elsewhere[1]), ("new", &[])] {
        assert_has(&enabled.status(session, variables, &[]).out, &["does not pass through pleat"]);
    }
}

#[test]
fn a_session_is_not_shown_another_terminal_s_run() {
    let (home, provider) = (Home::new(), Provider::easy());
    let run = Run::start(&home, &provider, &[]);
    let mut wire = Wire::connect(run.port).unwrap();
    let body = Agent::new(Api::Chat).request().to_string();
    wire.request(Api::Chat.target(), &[("x-claude-code-session-id", "inside")], body.as_bytes());
    wire.read().unwrap();
    let line = |session: &str| {
        finish(&mut home.command(&["status"]), json!({"session_id": session}).to_string().as_bytes()).out
    };
    assert_has(&line("inside"), &["% cached"]);
    assert_has(&line("outside"), &["does not pass through pleat"]);
    run.end();
    let later = Run::start(&home, &provider, &[]);
    status_after(&home, 0);
    assert_has(&line("inside"), &["does not pass through pleat"]);
    later.end();
}

#[test]
fn a_cancelled_reply_is_no_failure_and_a_cut_that_is_gone_is_not_shown() {
    let strict = Strict::new(9000);
    let provider = Provider::new(Some(9000), move |request, wire| match request.header("x-hang") {
        Some(_) => _ = wire.wait_for_close(),
        None => strict.answer(request, wire),
    });
    let (enabled, mut agent) = (Enabled::before(&provider, &[]), Agent::new(Api::Chat));
    let status = || enabled.status("one", &[], &["--json"]).json();
    (0..12).for_each(|_| _ = enabled.post("one", agent.step(800), &[]));
    let waiting = enabled.open_as_claude("one", agent.step(10), &[("x-hang", "1")]);
    eventually("the provider has the request", || provider.last().header("x-hang").is_some());
    drop(waiting);
    eventually("it is booked", || status()["round_trips"] == 13);
    enabled.post("one", &Agent::new(Api::Chat), &[("x-claude-code-agent-id", "helper")]);
    assert!(status()["failed"] == 0 && status()["last_cut"].is_object(), "{}", status());

    enabled.post("one", agent.step(10), &[("x-claude-code-request-class", "compaction")]);
    assert!(status()["last_cut"].is_null() && status()["prompt_tokens"].is_null(), "{}", status());
    enabled.post("one", Agent::new(Api::Chat).step(300), &[]);
    assert!(status()["last_cut"].is_null() && status()["prompt_tokens"].is_u64(), "{}", status());
}
