//! Reports and budgets.

use crate::support::*;

/// Each call costs $0.0033, of which $0.003 is the 200 tokens that the request allows.
fn dear() -> Provider {
    Provider::new(Some(100_000), |_, wire| {
        std::thread::sleep(std::time::Duration::from_millis(50));
        wire.json(200, &completion("ok", &json!({"prompt_tokens": 100, "completion_tokens": 200})));
    })
}

fn call(pleat: &Pleat, headers: &[(&str, &str)]) -> Message {
    pleat.call(Api::Chat.target(), headers, Agent::new(Api::Chat).request().to_string())
}

#[test]
fn each_tool_shows_what_carrying_it_cost_and_how_often_it_was_called() {
    let reply = json!({"choices": [{"message": {"tool_calls": [{"function": {"name": "read"}}]}}], "usage": {"prompt_tokens": 100}});
    let (pleat, mut agent) =
        (Pleat::new(&Provider::new(None, move |_, wire| wire.json(200, &reply)), &[]), Agent::new(Api::Chat));
    agent.frame["tools"]
        .as_array_mut()
        .unwrap()
        .push(json!({"function": {"name": "idle", "description": words(1, 1000)}}));
    for _ in 0..3 {
        pleat.ok(Api::Chat, &agent.request());
    }
    let rows = pleat.report(&["--by", "tool"])["rows"].take();
    assert_eq!([&rows[0]["name"], &rows[0]["calls"], &rows[1]["calls"]], [&json!("idle"), &json!(0), &json!(3)]);
    assert!((rows[0]["cost_usd"].as_f64().unwrap() - rows[0]["input_tokens"].as_f64().unwrap() * 3e-6).abs() < 1e-9);
}

#[test]
fn reports_keep_a_client_s_words_as_text() {
    let pleat = Pleat::new(&Provider::easy(), &[]);
    call(&pleat, &[("x-pleat-tag", "=cmd|'x', \"y\"'); DROP TABLE totals;--"), ("user-agent", "<script>alert(1)")]);
    let csv = pleat.home.run(&["report", "--by", "tag", "--csv"]).out;
    assert_has(&csv, &["tag,round_trips,", "\"'=cmd|'x', \"\"y\"\"'); DROP TABLE totals;--\",1,"]);
    let page = pleat.call("GET /", &[], "").text();
    assert!(page.contains("&lt;script&gt;alert(1)") && !page.contains("<script>alert"));
    pleat.home.run(&["report", "--since", "soon"]).fails_with(&["--since", "soon", "7d"]);
}

#[test]
fn clients_use_their_own_keys_and_the_provider_sees_only_the_held_one() {
    let provider = Provider::easy();
    let pleat = Pleat::holding(&provider, "[clients.ann]\nkey = 'secret-key-ann'\n[clients.bo]\nkey = 'secret-key-bo'");
    assert_eq!(
        (call(&pleat, &[]).status(), pleat.call("GET /v1/models", &[], "").status(), provider.all().len()),
        (401, 401, 0)
    );
    assert_eq!(
        call(&pleat, &[("authorization", "bearer secret-key-ann"), ("host", "elsewhere.example")]).status(),
        200
    );
    assert_eq!(provider.last().header("authorization"), Some("Bearer sk-held"));
    pleat.call("POST /v1/messages", &[("x-api-key", "secret-key-bo")], Agent::new(Api::Messages).request().to_string());
    assert_eq!((provider.last().header("x-api-key"), provider.last().header("authorization")), (Some("sk-held"), None));
    assert!(
        !format!("{:?}", provider.all()).contains("secret-key-ann")
            && pleat.report(&["--by", "client"])["rows"].as_array().unwrap().len() == 2
    );
}

#[test]
fn parallel_requests_overspend_a_budget_by_one_at_most() {
    let provider = dear();
    let mut pleat = Pleat::holding(&provider, "[clients.ci]\nkey = 'sk-secret-caller'\ndaily_usd = 0.066");
    let body =
        json!({"model": "m", "max_tokens": 200, "messages": [{"role": "user", "content": words(1, 100)}]}).to_string();
    let wires: Vec<Wire> = (0..200).map(|_| pleat.open(Api::Chat.target(), &[], &body)).collect();
    let served = wires.into_iter().map(|mut wire| wire.read().unwrap()).filter(|reply| reply.status() == 200).count();
    assert!((20..=21).contains(&served) && provider.posts().len() == served, "{served}");
    pleat.restart();
    let refusal = call(&pleat, &[]);
    assert_eq!((refusal.status(), refusal.header("x-should-retry")), (402, Some("false")));
    assert_has(&refusal.text(), &["daily limit of $0.0660", "client 'ci'", "resets at 20"]);
    assert_eq!(pleat.metric("pleat_budget_limit_usd", &[("period", "daily")]), 0.066);
}

#[test]
fn a_session_limit_stops_a_runaway_loop_and_nothing_else() {
    let (pleat, mut agent) = (Pleat::new(&dear(), &["--session-usd", "0.01"]), Agent::new(Api::Chat));
    let statuses: Vec<u16> = (0..5).map(|_| pleat.post(Api::Chat, &agent.step(1).request()).status()).collect();
    assert_eq!(statuses, [200, 200, 200, 200, 402]);
    let statuses = ["a", "a", "a", "a", "a", "b"].map(|session| call(&pleat, &[("x-session-id", session)]).status());
    assert_eq!(statuses, [200, 200, 200, 200, 402, 200]);
}

#[test]
fn what_has_no_price_cannot_slip_under_a_budget() {
    let provider = dear();
    let pleat = Pleat::holding(&provider, "[clients.ci]\nkey = 'sk-secret-caller'\nmonthly_usd = 100");
    assert_has(
        &pleat.post(Api::Chat, &json!({"model": "nameless", "messages": []})).text(),
        &["nameless has no known price"],
    );
    assert_eq!(
        [
            pleat.call(Api::Chat.target(), &[], "not json").status(),
            pleat.call("POST /v1/images/generations", &[], "{}").status()
        ],
        [402, 402]
    );
    assert!(provider.posts().is_empty());
}

#[test]
fn the_parts_of_the_bill_add_up_to_it() {
    let provider = Strict::new(1_000_000).start();
    let (pleat, mut agent) = (Pleat::new(&provider, &[]), Agent::new(Api::Chat));
    agent.history[0]["content"] = words(0, 5000).into();
    let fixed = size(&agent.request()) as f64;
    (0..10).for_each(|_| _ = pleat.ok(Api::Chat, &agent.step(1000).request()));
    agent.frame["tools"][0]["function"]["description"] = "Reads a file.".into();
    agent.history[0]["content"] = words(1, 5000).into();
    pleat.ok(Api::Chat, &agent.step(1000).request());
    let total = pleat.total();
    let part = |name: &str| total[format!("{name}_cost_usd")].as_f64().unwrap();
    let [history, system, new_input, miss, output] = ["history", "system", "new_input", "miss", "output"].map(part);
    assert!((history + system + new_input + miss + output - pleat.cost()).abs() < 1e-7);
    // The first request is all new. Ten more read the system prompt, and 55 steps between them. The last one misses.
    let tokens = [system / 0.3, history / 0.3, new_input / 3.0, miss / 2.7, output / 15.0].map(|it| it * 1e6);
    let right = [10.0 * fixed, 55_000.0, fixed + 11_000.0, fixed + 10_000.0, 55.0];
    assert!(tokens.iter().zip(right).all(|(found, right)| (found / right - 1.0).abs() < 0.05), "{tokens:?}");
    assert_has(&pleat.home.run(&["report"]).out, &["by cause: reading the history ", "%, cache misses "]);
}
