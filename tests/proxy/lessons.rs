//! Invariant 10: a lesson needs evidence, and one client cannot change what another is sent.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use crate::support::*;

const TEAM: &str =
    "upstream = 'URL'\n[clients.anna]\nkey = 'key-of-anna-0123456789'\n[clients.ben]\nkey = 'key-of-ben-0123456789'";

/// A conversation of about 12,000 tokens that opens in its own way.
fn conversation(name: &str) -> Agent {
    let mut agent = Agent::after(Api::Chat, 30, 400);
    let task = agent.history.iter_mut().find(|turn| turn["role"] == "user").unwrap();
    task["content"] = format!("Work on {name}.").into();
    agent
}

fn send(pleat: &Pleat, client: &str, agent: &Agent) -> Message {
    pleat.call(
        Api::Chat.target(),
        &[("x-pleat-key", &format!("key-of-{client}-0123456789"))],
        agent.request().to_string(),
    )
}

/// Takes anything, but of a conversation on something "odd" no more than 4,000 tokens.
fn router(listed: Option<u64>) -> Provider {
    Provider::new(listed, |request, wire| match size(&request.json()) {
        4001.. if request.text().contains("odd") => {
            wire.json(400, &json!({"error": {"message": "The maximum context length is 4000 tokens."}}));
        }
        tokens => wire.json(200, &completion("ok", &json!({"prompt_tokens": tokens}))),
    })
}

#[track_caller]
fn assert_whole(pleat: &Pleat, provider: &Provider, client: &str, name: &str, is_whole: bool) {
    let agent = conversation(name);
    assert_eq!(send(pleat, client, &agent).status(), 200);
    assert_eq!(provider.last().json() == agent.request(), is_whole, "{}", pleat.log());
}

fn lessons(pleat: &Pleat) -> Vec<Value> {
    serde_json::from_value(pleat.home.run(&["models", "m", "--json"]).json()[0]["lessons"].take()).unwrap()
}

#[test]
fn against_the_list_a_lesson_spreads_by_conversation_and_then_by_client() {
    let provider = router(Some(100_000));
    let mut pleat = Pleat::configured(&provider, TEAM);
    let mut agent = conversation("odd one");
    send(&pleat, "anna", &agent);
    let cut = provider.last().json();
    assert_whole(&pleat, &provider, "anna", "the parser", true);
    assert_eq!(lessons(&pleat)[0]["reach"], "conversation");

    pleat.restart();
    let before = provider.posts().len();
    send(&pleat, "anna", agent.step(10));
    assert_eq!(provider.posts().len(), before + 1, "the conversation remembers");
    assert!(turns(&provider.last().json()).starts_with(&turns(&cut)));

    for name in ["odd two", "odd three", "odd four", "odd five"] {
        assert_whole(&pleat, &provider, "anna", name, false);
    }
    assert_whole(&pleat, &provider, "anna", "the lexer", false);
    assert_whole(&pleat, &provider, "ben", "the lexer", true);
    assert!(lessons(&pleat).iter().all(|lesson| lesson["void"] == true));
    assert_whole(&pleat, &provider, "anna", "the linker", true);
}

#[test]
fn a_confirmed_lesson_that_contradicts_nothing_is_shared_shown_and_can_be_forgotten() {
    let provider = router(None);
    let pleat = Pleat::configured(&provider, TEAM);
    assert_whole(&pleat, &provider, "anna", "odd one", false);
    assert_whole(&pleat, &provider, "ben", "the parser", false);
    let shown = pleat.home.run(&["models", "m"]).out;
    assert_has(
        &shown,
        &["the window is 4000 tokens, as the provider said", "client 'anna', confirmed; applies to everyone"],
    );

    pleat.home.run(&["models", "forget", "n"]).fails_with(&["no upstream has served n"]);
    assert_has(&pleat.home.run(&["models", "forget", "m", "images"]).out, &["forgotten: 0"]);
    assert_has(&pleat.home.run(&["models", "forget", "m", "window"]).out, &["forgotten: 1"]);
    let mut fresh = (0..).map(|number| conversation(&format!("task {number}")));
    eventually("a whole history", || {
        let agent = fresh.next().unwrap();
        send(&pleat, "ben", &agent).status() == 200 && provider.last().json() == agent.request()
    });
    // What was accepted now speaks against it.
    assert_whole(&pleat, &provider, "anna", "odd two", false);
    assert_whole(&pleat, &provider, "ben", "the lexer", true);
}

#[test]
fn odd_usage_shortens_nothing_of_another_client() {
    type Billing = fn(u64) -> u64;
    let billings: [(Billing, bool); 4] = [
        (|_| 6000, true),
        (|size| if size > 14_500 { 1500 } else { size }, true),
        (|size| size * 3, false),
        (|size| size.min(14_500), false),
    ];
    for (billed, stays_whole) in billings {
        let provider = Provider::new(Some(30_000), move |request, wire| {
            let tokens = size(&request.json());
            let tokens = if request.text().contains("odd") { billed(tokens) } else { tokens };
            wire.json(200, &completion("ok", &json!({"prompt_tokens": tokens})));
        });
        let pleat = Pleat::configured(&provider, TEAM);
        for name in ["odd one", "odd two", "odd three"] {
            let mut agent = conversation(name);
            (0..12).for_each(|_| drop(send(&pleat, "anna", agent.step(400))));
            assert_eq!(provider.last().json() == agent.request(), stays_whole, "{}", pleat.log());
        }
        assert_whole(&pleat, &provider, "ben", "the parser", true);
    }
}

#[test]
fn reasoning_that_is_not_billed_is_neither_truncation_nor_prompt() {
    let provider = Provider::new(None, |request, wire| {
        let body = request.json();
        let open_steps = turns(&body).iter().rev().take_while(|turn| turn.role != "user").count() as u64 / 2;
        wire.json(200, &json!({"usage": {"input_tokens": size(&body) + 500 * open_steps, "output_tokens": 9}}));
    });
    for model in ["m", "gpt-5.5"] {
        let (pleat, mut agent) = (Pleat::new(&provider, &[]), Agent::after(Api::Responses, 10, 400));
        agent.frame["model"] = model.into();
        for steps in [4, 3, 2, 1, 0] {
            for _ in 0..steps {
                agent.step(100);
                let reasoning = agent.history.iter_mut().filter(|item| item["type"] == "reasoning");
                reasoning.for_each(|item| item["encrypted_content"] = "A".repeat(3000).into());
                pleat.ok(Api::Responses, &agent.request());
            }
            let reply = pleat.ok(Api::Responses, &agent.say("Done.").user(&words(steps, 60)).request());
            let (counted, billed) = (reply.number("x-pleat-tokens-sent"), size(&agent.request()));
            assert!(model == "m" || counted.abs_diff(billed) < billed / 8, "{counted} {billed}");
        }
        assert!(pleat.cuts() == 0 && !pleat.log().contains("the window is"), "{}", pleat.log());
    }
}

#[test]
fn the_first_release_s_lessons_stay_only_if_they_contradict_nothing() {
    for (listed, accepted, is_kept) in [(None, 3000, true), (Some(100_000), 3000, false), (None, 20_000, false)] {
        let provider = router(listed);
        let lesson = json!({"value": 4000, "at": jiff::Timestamp::now().as_millisecond()});
        let facts = json!({"listed": {"window": listed}, "windows": {"": {"window": lesson, "largest_accepted": accepted}}, "ratio": [3.0, 1]});
        let old_row = format!("INSERT INTO facts VALUES ('{} m', {}, '{facts}');", provider.url, lesson["at"]);
        let home = Home::new().with("env", "").with_old_store(1, &old_row);
        let pleat = Pleat::at(home.with("pleat.toml", TEAM.replace("URL", &provider.url)), &[]);
        assert_whole(&pleat, &provider, "ben", "the parser", !is_kept);
    }
}

#[test]
fn a_hang_up_confirms_nothing_and_odd_usage_fills_no_window() {
    let provider = Provider::new(None, |request, wire| match size(&request.json()) {
        _ if request.text().contains("full") => {
            let usage = json!({"prompt_tokens": 10, "completion_tokens": 5});
            wire.json(200, &json!({"choices": [{"finish_reason": "model_length"}], "usage": usage}));
        }
        4001.. => wire.json(400, &json!({"error": {"message": "The maximum context length is 4000 tokens."}})),
        _ => _ = wire.wait_for_close(),
    });
    let pleat = Pleat::new(&provider, &[]);
    pleat.ok(Api::Chat, &conversation("a full one").request());
    let wire = pleat.open(Api::Chat.target(), &[], conversation("the parser").request().to_string());
    eventually("the retry", || provider.posts().len() == 3);
    drop(wire);
    eventually("the lesson", || !lessons(&pleat).is_empty());
    let shown: Vec<Value> =
        lessons(&pleat).iter().map(|it| json!([it["limit"], it["confirmed"], it["reach"]])).collect();
    assert_eq!(shown, [json!([4000, false, "conversation"])]);
}

#[test]
fn a_guess_stays_in_its_conversation_and_a_futile_one_leaves_no_cut() {
    for (refusals, is_recovered) in [(1, true), (usize::MAX, false)] {
        let left = std::sync::Arc::new(AtomicUsize::new(refusals));
        let theirs = left.clone();
        let provider =
            Provider::new(None, move |_, wire| match theirs.fetch_update(SeqCst, SeqCst, |it| it.checked_sub(1)) {
                Ok(_) => wire.json(400, &json!({"message": "Input is too long for requested model."})),
                Err(_) => wire.json(200, &completion("ok", &Value::Null)),
            });
        let pleat = Pleat::configured(&provider, TEAM);
        assert_eq!(send(&pleat, "anna", &conversation("the lexer")).status() == 200, is_recovered);
        left.store(0, SeqCst);
        assert_whole(&pleat, &provider, "ben", "the parser", true);
        assert_whole(&pleat, &provider, "anna", "the lexer", !is_recovered);
    }
}
