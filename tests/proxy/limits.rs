//! Spending limits hold against what ordinary clients do.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use crate::support::*;
use crate::wire::delta;

const DOLLAR_A_DAY: &str = "[clients.ci]\nkey = 'sk-secret-caller'\ndaily_usd = 1";

fn with(mut request: Value, fields: Value) -> Value {
    request.as_object_mut().unwrap().extend(fields.as_object().cloned().unwrap());
    request
}

fn billed(id: &str, input: u64, output: u64) -> Value {
    json!({"id": id, "status": "completed", "usage": {"input_tokens": input, "output_tokens": output}})
}

/// Each of its responses is queued until `is_done`, and then costs $0.45.
fn working_in_background(is_done: Arc<AtomicBool>) -> Provider {
    let made = Mutex::new(0);
    Provider::raw(move |request, wire| match request.path().strip_prefix("/v1/responses") {
        Some("") => {
            *made.lock().unwrap() += 1;
            wire.json(200, &json!({"id": format!("resp_{}", made.lock().unwrap()), "status": "queued"}));
        }
        Some(id) if is_done.load(Relaxed) => wire.json(200, &billed(&id[1..], 0, 30_000)),
        Some(id) => wire.json(200, &json!({"id": &id[1..], "status": "in_progress"})),
        None => wire.json(200, &listing(None)),
    })
}

fn in_background() -> Value {
    json!({"model": "m", "input": "hi", "background": true, "max_output_tokens": 40_000})
}

#[test]
fn whatever_multiplies_a_call_is_reserved_and_the_refusal_can_be_retried() {
    let cases = [
        (Api::Chat, json!({"max_tokens": 10_000, "n": 7})),
        (Api::Messages, json!({"model": "claude-opus-5", "max_tokens": 21_000, "speed": "fast"})),
        (Api::Responses, json!({"model": "gpt-5", "max_output_tokens": 60_000, "service_tier": "priority"})),
        (Api::Responses, json!({"max_output_tokens": 100, "previous_response_id": "resp_long"})),
        (Api::Responses, json!({"max_output_tokens": 100, "conversation": "conv_never_seen"})),
    ];
    std::thread::scope(|scope| {
        for (api, fields) in cases {
            scope.spawn(move || {
                let provider = Provider::new(Some(1_000_000), |request, wire| match &request.json()["reply"] {
                    Value::Null => _ = wire.wait_for_close(),
                    reply => wire.json(200, reply),
                });
                let pleat = Pleat::holding(&provider, DOLLAR_A_DAY);
                let mut long = billed("resp_long", 300_000, 0);
                long["usage"]["cost"] = 0.01.into();
                pleat.ok(Api::Responses, &asking(Api::Responses, "m", long));
                let _in_flight =
                    pleat.open(api.target(), &[], with(asking(api, "m", Value::Null), fields.clone()).to_string());
                eventually("the call", || provider.posts().len() == 2);
                let refusal = pleat.post(api, &asking(api, "m", json!({})));
                assert_eq!((refusal.status(), refusal.header("retry-after")), (503, Some("1")), "{fields}");
                assert_has(&refusal.text(), &["reserved for requests in flight"]);
            });
        }
    });
}

#[test]
fn a_background_response_is_settled_once_whoever_sees_it_end() {
    let is_done = Arc::new(AtomicBool::new(false));
    let mut pleat = Pleat::holding(&working_in_background(is_done.clone()), DOLLAR_A_DAY);
    pleat.ok(Api::Responses, &in_background());
    assert_eq!(pleat.call("GET /v1/responses/resp_1", &[], "").json()["status"], "in_progress");
    assert!(pleat.cost() > 0.49 && pleat.total()["estimated"] == 1 && pleat.total()["failed"] == 0);
    is_done.store(true, Relaxed);
    for _ in 0..2 {
        pleat.call("GET /v1/responses/resp_1", &[], "");
        assert_dollars(pleat.cost(), 0.45);
    }
    pleat.ok(Api::Responses, &in_background());
    eventually("the one that nobody fetches", || pleat.metric("pleat_cost_usd_total", &[]) == 0.9);

    is_done.store(false, Relaxed);
    pleat.ok(Api::Responses, &in_background());
    pleat.restart();
    is_done.store(true, Relaxed);
    eventually("the one that a dead process left", || pleat.total()["estimated"] == 0);
    assert_dollars(pleat.cost(), 1.35);
    assert_eq!(
        (pleat.post(Api::Responses, &in_background()).status(), &pleat.total()["round_trips"]),
        (402, &json!(3))
    );
}

#[test]
fn a_background_response_is_settled_though_the_store_was_down_at_its_start_and_at_a_restart() {
    let is_done = Arc::new(AtomicBool::new(false));
    let mut pleat = Pleat::holding(&working_in_background(is_done.clone()), DOLLAR_A_DAY);
    pleat.home.sql("ALTER TABLE objects RENAME TO away");
    pleat.ok(Api::Responses, &in_background());
    pleat.restart();
    is_done.store(true, Relaxed);
    eventually("a failed try", || pleat.metric("pleat_store_faults_total", &[]) > 1.0);
    pleat.home.sql("ALTER TABLE away RENAME TO objects");
    // Until the first record is booked, no estimate shows either.
    eventually("the final record", || matches!(pleat.total(), it if it["round_trips"] == 1 && it["estimated"] == 0));
    assert_dollars(pleat.cost(), 0.45);
    assert_dollars(pleat.metric("pleat_budget_spent_usd", &[]), 0.45);
}

#[test]
fn a_run_leaves_a_server_s_background_response_pending() {
    let provider = working_in_background(Arc::default());
    let pleat = Pleat::holding(&provider, DOLLAR_A_DAY);
    pleat.ok(Api::Responses, &in_background());
    pleat.home.run(&["run", "--upstream", &provider.url, "--", "sleep", "1"]);
    assert_eq!(pleat.total()["estimated"], 1);
    assert_eq!(pleat.metric("pleat_budget_spent_usd", &[]), 0.0);
}

#[test]
fn without_a_held_key_the_client_s_fetch_settles_after_a_restart() {
    let is_done = Arc::new(AtomicBool::new(false));
    let mut pleat = Pleat::new(&working_in_background(is_done.clone()), &[]);
    pleat.ok(Api::Responses, &in_background());
    pleat.restart();
    is_done.store(true, Relaxed);
    pleat.call("GET /v1/responses/resp_1", &[], "");
    assert_dollars(pleat.cost(), 0.45);
    assert!(!pleat.home.contents("data").contains("sk-secret"));
}

#[test]
fn an_assumed_cost_counts_as_spent_until_a_fetch_corrects_it() {
    let is_done = Arc::new(AtomicBool::new(false));
    let mut pleat = Pleat::new(&working_in_background(is_done.clone()), &["--session-usd", "0.48"]);
    let post =
        |pleat: &Pleat| pleat.call(Api::Responses.target(), &[("x-pleat-session", "s")], in_background().to_string());
    post(&pleat);
    pleat.restart();
    assert_has(&post(&pleat).text(), &["is used up ($0.49"]);
    is_done.store(true, Relaxed);
    pleat.call("GET /v1/responses/resp_1", &[], "");
    assert_eq!(post(&pleat).status(), 200);
}

#[test]
fn a_background_response_is_asked_for_as_it_was_made_and_may_cost_nothing() {
    let provider = Provider::raw(|request, wire| match request.path() {
        "/v1/responses?api-version=1" => wire.json(200, &json!({"id": "r", "status": "queued"})),
        "/v1/responses/r?api-version=1" => wire.json(200, &with(billed("r", 0, 0), json!({"status": "cancelled"}))),
        _ => wire.json(404, &json!({})),
    });
    let pleat = Pleat::new(&provider, &[]);
    pleat.call("POST /v1/responses?api-version=1", &[], with(in_background(), json!({"model": "gpt-5"})).to_string());
    eventually("the final record", || pleat.total()["estimated"] == 0);
    assert_eq!([&pleat.total()["round_trips"], &pleat.total()["output_tokens"]], [1, 0]);
}

#[test]
fn a_background_response_is_settled_before_it_is_deleted() {
    let pleat = Pleat::new(&working_in_background(Arc::new(AtomicBool::new(true))), &[]);
    pleat.ok(Api::Responses, &in_background());
    pleat.call("DELETE /v1/responses/resp_1", &[], "");
    assert_dollars(pleat.cost(), 0.45);
}

#[test]
fn the_usage_is_read_after_a_client_has_left_at_the_end_of_the_text() {
    let chat = [
        json!({"choices": [{"delta": {"content": "END"}, "finish_reason": "stop"}]}),
        json!({"choices": [], "usage": {"prompt_tokens": 1000, "completion_tokens": 1000}}),
    ];
    let messages = [
        json!({"type": "content_block_stop", "note": "END"}),
        json!({"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"input_tokens": 1000, "output_tokens": 1000}}),
    ];
    let responses = [
        json!({"type": "response.output_text.done", "text": "END"}),
        json!({"type": "response.completed", "response": billed("r", 1000, 1000)}),
    ];
    for (api, [last_read, usage]) in APIS.into_iter().zip([chat, messages, responses]) {
        let provider = Provider::new(None, move |_, wire| {
            wire.start_stream();
            wire.chunk(events(std::slice::from_ref(&last_read)));
            std::thread::sleep(std::time::Duration::from_millis(300));
            wire.chunk(events(std::slice::from_ref(&usage)));
            wire.wait_for_close();
        });
        let pleat = Pleat::new(&provider, &[]);
        let mut wire =
            pleat.open(api.target(), &[], with(asking(api, "m", Value::Null), json!({"stream": true})).to_string());
        wire.head().unwrap();
        wire.read_until("END");
        drop(wire);
        eventually("the record", || pleat.total()["round_trips"] == 1);
        assert_dollars(pleat.cost(), 0.018);
        assert_eq!([&pleat.total()["estimated"], &pleat.total()["failed"]], [0, 0]);
    }
}

#[test]
fn a_call_that_is_given_up_is_booked_at_its_cap_unless_it_streams() {
    let provider = Provider::new(None, |request, wire| {
        if request.json()["stream"] == true {
            wire.start_stream();
            wire.chunk(delta("word"));
        }
        wire.wait_for_close();
    });
    let pleat = Pleat::holding(&provider, DOLLAR_A_DAY);
    for (number, stream) in [(1, true), (2, false), (3, false)] {
        let request =
            with(asking(Api::Chat, "m", Value::Null), json!({"max_tokens": 20_000, "n": 2, "stream": stream}));
        let wire = pleat.open(Api::Chat.target(), &[], request.to_string());
        eventually("the call", || provider.posts().len() == number);
        drop(wire);
        eventually("the record", || pleat.total()["estimated"] == number);
    }
    assert!((1.2..1.4).contains(&pleat.cost()), "{}", pleat.cost());
    assert_eq!(pleat.post(Api::Chat, &asking(Api::Chat, "m", Value::Null)).status(), 402);
}

#[test]
fn a_history_that_the_server_holds_is_one_conversation() {
    type Link = fn(usize) -> Value;
    let chains: [(Api, Link); 3] = [
        (Api::Responses, |turn| json!({"previous_response_id": (turn > 0).then(|| format!("id_{}", turn - 1))})),
        (Api::Responses, |_| json!({"conversation": {"id": "conv_1"}})),
        (Api::Messages, |turn| match turn {
            0 => json!({"thread": {"type": "create"}}),
            _ => json!({"thread": {"type": "continue", "previous_message_id": format!("id_{}", turn - 1)}}),
        }),
    ];
    for (api, link) in chains {
        let mut pleat = Pleat::holding(&obliging(), "[clients.ci]\nkey = 'sk-secret-caller'\nsession_usd = 1");
        let statuses = [0, 1, 2, 3].map(|turn| {
            pleat.restart();
            pleat.post(api, &with(asking(api, "m", billed(&format!("id_{turn}"), 0, 30_000)), link(turn))).status()
        });
        assert_eq!(statuses, [200, 200, 200, 402], "{}", link(1));
        pleat.ok(api, &asking(api, "m", json!({})));
    }
}

#[test]
fn an_exhausted_account_stays_closed_while_the_store_is_down() {
    let clients = format!("{DOLLAR_A_DAY}\n[clients.other]\nkey = 'secret-key-other'\ndaily_usd = 1");
    let provider = obliging();
    let pleat = Pleat::holding(&provider, &clients);
    let request = asking(Api::Responses, "m", billed("", 0, 40_000)).to_string();
    let post = |key| pleat.call(Api::Responses.target(), &[("authorization", key)], &request).status();
    assert_eq!([post("sk-secret-caller"), post("sk-secret-caller")], [200, 200]);
    eventually("both are stored", || pleat.total()["round_trips"] == 2);
    pleat.home.sql("ALTER TABLE accounts RENAME TO away");
    assert_eq!(
        [post("sk-secret-caller"), post("secret-key-other"), post("secret-key-other"), post("secret-key-other")],
        [402, 200, 200, 402]
    );
    assert_eq!(pleat.metric("pleat_store_failing", &[]), 1.0);
}

#[test]
fn a_named_client_s_counters_start_at_zero() {
    let pleat = Pleat::holding(&obliging(), DOLLAR_A_DAY);
    let metrics = pleat.call("GET /metrics", &[], "").text();
    assert_has(&metrics, &["pleat_cost_usd_total{client=\"ci\",model=\"\",team=\"\",upstream=\"main\"} 0\n"]);
}

/// It bills $0.60 for each call, and reserves about as much.
fn sixty_cents(pleat: &Pleat) -> u16 {
    let request = with(asking(Api::Responses, "m", billed("", 0, 40_000)), json!({"max_output_tokens": 40_000}));
    pleat.post(Api::Responses, &request).status()
}

#[test]
fn a_limit_counts_what_waits_in_the_journal_also_after_a_restart() {
    let mut pleat = Pleat::holding(&obliging(), "[clients.ci]\nkey = 'sk-secret-caller'\ndaily_usd = 1.5");
    assert_eq!(sixty_cents(&pleat), 200);
    eventually("the balance is saved", || pleat.home.contents("data").contains("\"spent\":600000000"));
    assert_eq!(pleat.total()["round_trips"], 1);
    // Reservations still work, and nothing can be booked.
    pleat.home.sql("ALTER TABLE sums RENAME TO away");
    assert_eq!([sixty_cents(&pleat), sixty_cents(&pleat), sixty_cents(&pleat)], [200, 200, 402]);
    pleat.home.sql("ALTER TABLE accounts RENAME TO gone");
    pleat.restart();
    assert_eq!(sixty_cents(&pleat), 402);
    pleat.home.sql("ALTER TABLE gone RENAME TO accounts; ALTER TABLE away RENAME TO sums");
    assert_eq!(sixty_cents(&pleat), 402);
    assert_dollars(pleat.cost(), 1.8);
}

#[test]
fn requests_in_flight_count_while_the_store_is_down() {
    let provider = Provider::new(None, |_, wire| _ = wire.wait_for_close());
    let pleat = Pleat::holding(&provider, DOLLAR_A_DAY);
    pleat.home.sql("ALTER TABLE reservations RENAME TO away");
    let request = with(asking(Api::Chat, "m", Value::Null), json!({"max_tokens": 40_000})).to_string();
    let mut wires: Vec<Wire> = (0..5).map(|_| pleat.open(Api::Chat.target(), &[], &request)).collect();
    eventually("three refusals", || pleat.log().matches("answered 503").count() == 3);
    assert_eq!(provider.posts().len(), 2);
    wires.clear();
}

#[test]
fn a_response_that_is_pending_while_the_zone_changes_counts_once() {
    let is_done = Arc::new(AtomicBool::new(false));
    let mut pleat = Pleat::holding(&working_in_background(is_done.clone()), DOLLAR_A_DAY);
    pleat.ok(Api::Responses, &in_background());
    assert_eq!(pleat.total()["round_trips"], 1);
    // At any hour, the date in one of these differs from UTC's.
    for zone in ["Pacific/Kiritimati", "Etc/GMT+12"] {
        pleat.restart_with(&["--time-zone", zone]);
        assert_eq!(pleat.metric("pleat_budget_spent_usd", &[]), 0.0);
    }
    is_done.store(true, Relaxed);
    eventually("the final record", || pleat.total()["estimated"] == 0);
    assert_dollars(pleat.metric("pleat_budget_spent_usd", &[]), 0.45);
}

#[test]
fn a_session_limit_bounds_a_whole_run() {
    let (home, provider) = (Home::new(), obliging());
    let request = asking(Api::Responses, "m", billed("", 0, 20_000));
    for _ in 0..2 {
        let run = Run::start(&home, &provider, &["--session-usd", "1"]);
        // Each of these begins a conversation of its own.
        let statuses = [(); 6].map(|()| run.call(Api::Responses.target(), &request).status());
        assert_eq!(statuses, [200, 200, 200, 200, 402, 402]);
        assert_has(&run.end()[1], &["denied 2 requests", "applies to the whole run"]);
    }
}
