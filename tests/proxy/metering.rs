//! Every round-trip is recorded once, with the right tokens and money, and with no prompt text or credential.

use crate::support::*;
use crate::wire::{STREAMING, delta, ending};

fn meter(api: Api, reply: String) -> Pleat {
    let theirs = reply.clone();
    let provider = Provider::new(None, move |_, wire| wire.stream(&theirs, 7));
    let pleat = Pleat::new(&provider, &[]);
    assert_eq!(pleat.ok(api, &Agent::new(api).request()).text(), reply);
    pleat
}

#[test]
fn each_api_s_usage_is_split_into_disjoint_kinds() {
    let chat = |usage: Value| (Api::Chat, completion("ok", &usage).to_string());
    let start = json!({"type": "message_start", "message": {"usage": {"input_tokens": 4, "cache_read_input_tokens": 70, "cache_creation_input_tokens": 20, "output_tokens": 1}}});
    let grown = |tokens: u64| json!({"type": "message_delta", "usage": {"output_tokens": tokens}});
    let done = json!({"type": "response.completed", "response": {"usage": {"input_tokens": 100, "output_tokens": 8, "input_tokens_details": {"cached_tokens": 60, "cache_write_tokens": 30}}}});
    let iterations = json!([{"input_tokens": 900, "output_tokens": 50}, {"input_tokens": 60, "output_tokens": 5}]);
    let cases = [
        (
            chat(
                json!({"prompt_tokens": 17111, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 17102}}),
            ),
            [9, 17102, 0, 5],
        ),
        (chat(json!({"prompt_tokens": 50, "completion_tokens": 5, "prompt_cache_hit_tokens": 32})), [18, 32, 0, 5]),
        (chat(json!({"prompt_tokens": 50, "completion_tokens": 5, "total_tokens": 90})), [50, 0, 0, 40]),
        ((Api::Messages, events(&[start, grown(10), grown(25), json!({"type": "message_stop"})])), [4, 70, 20, 25]),
        (
            (
                Api::Messages,
                json!({"usage": {"input_tokens": 60, "output_tokens": 5, "iterations": iterations}}).to_string(),
            ),
            [960, 0, 0, 55],
        ),
        ((Api::Responses, events(&[json!({"type": "response.created"}), done])), [10, 60, 30, 8]),
    ];
    for ((api, reply), expected) in cases {
        assert_eq!(meter(api, reply).tokens(), expected);
    }
}

#[test]
fn kinds_are_priced_apart_and_sums_do_not_drift() {
    let details = json!({"cached_tokens": 7, "cache_write_tokens": 3});
    let pleat = Pleat::new(
        &Provider::billing(json!({"prompt_tokens": 11, "completion_tokens": 1, "prompt_tokens_details": details})),
        &[],
    );
    for _ in 0..100 {
        pleat.ok(Api::Chat, &Agent::new(Api::Chat).request());
    }
    // 1 x 3 + 7 x 0.30 + 3 x 3.75 + 1 x 15 millionths of a dollar, each time.
    assert_eq!(pleat.metric("pleat_cost_usd_total", &[]), 0.003135);
    assert_eq!(pleat.total()["cost_usd"], 0.003135);
    assert_eq!(pleat.metric("pleat_round_trip_cost_usd_count", &[]), 100.0);
    eventually("the log line", || pleat.log().contains("m 200: 11 in (7 cached, 3 written), 1 out, <$0.0001"));
}

#[test]
fn tiers_follow_the_whole_prompt_and_the_reply_s_service() {
    let table = json!({"big": {"mode": "chat", "input_cost_per_token": 1e-6, "output_cost_per_token": 2e-6, "cache_creation_input_token_cost": 2e-6,
        "cache_creation_input_token_cost_above_1hr": 3e-6, "input_cost_per_token_above_200k_tokens": 2e-6, "output_cost_per_token_above_200k_tokens": 3e-6,
        "cache_creation_input_token_cost_above_200k_tokens": 4e-6, "input_cost_per_token_flex": 0.5e-6, "output_cost_per_token_flex": 1e-6}});
    let home = Home::new().with("table.json", table.to_string());
    assert_eq!(home.run(&["models", "update", "table.json"]).code, Some(0));
    let provider = Provider::new(None, |request, wire| wire.json(200, &json!({"usage": request.json()["usage"]})));
    let pleat = Pleat::at(home, &["--upstream", &provider.url]);
    let cases = [
        (json!({"input_tokens": 1000, "cache_creation_input_tokens": 200_000, "output_tokens": 1000}), 0.805),
        (json!({"cache_creation_input_tokens": 3000, "cache_creation": {"ephemeral_1h_input_tokens": 1000}}), 0.007),
        (json!({"input_tokens": 1000, "output_tokens": 1000, "service_tier": "flex"}), 0.0015),
        (json!({"input_tokens": 1000, "cost": 0.25}), 0.25),
    ];
    for (tag, (usage, expected)) in ["a", "b", "c", "d"].into_iter().zip(cases) {
        let request = json!({"model": "vendor/big-20260101", "messages": [], "usage": usage}).to_string();
        pleat.call("POST /v1/messages", &[("x-pleat-tag", tag)], request);
        let rows = pleat.report(&["--by", "tag"])["rows"].take();
        assert_eq!(rows.as_array().unwrap().iter().find(|row| row["name"] == tag).unwrap()["cost_usd"], expected);
    }
}

#[test]
fn a_model_without_a_price_is_unpriced_and_not_free() {
    let pleat = Pleat::new(&Provider::easy(), &[]);
    pleat.ok(Api::Chat, &json!({"model": "nameless", "messages": [{"role": "user", "content": "hi"}]}));
    assert_eq!(pleat.metric("pleat_unpriced_round_trips_total", &[("model", "nameless")]), 1.0);
    assert!(!pleat.call("GET /metrics", &[], "").text().contains("pleat_cost_usd_total"));
    eventually("the log line", || pleat.log().contains("unpriced"));
    assert_has(&pleat.home.run(&["report"]).out, &["unpriced"]);
}

#[test]
fn usage_is_asked_for_and_its_chunk_hidden_unless_that_is_off_or_refused() {
    let provider = Provider::new(None, |request, wire| match request.json() {
        body if body["stream_options"].is_null() => wire.stream(delta("12345678") + "data: [DONE]\n\n", 7),
        body if body["model"] == "picky" => {
            wire.json(422, &json!({"detail": "Extra inputs are not permitted: stream_options"}))
        }
        _ => wire.stream(delta("12345678") + &ending(), 7),
    });
    let mut request = json!({"model": "m", "stream": true, "messages": [{"role": "user", "content": "hi"}]});
    let (expected, mut pleat) = (delta("12345678") + "data: [DONE]\n\n", Pleat::new(&provider, &[]));
    assert_eq!(pleat.ok(Api::Chat, &request).text(), expected);
    assert_eq!(pleat.tokens(), [9, 0, 0, 3]);
    request["model"] = "picky".into();
    (0..2).for_each(|_| assert_eq!(pleat.ok(Api::Chat, &request).text(), expected));
    assert_eq!(provider.posts().len(), 4, "the refusal is remembered");

    pleat.restart_with(&["--stream-usage", "off"]);
    request["model"] = "m".into();
    pleat.ok(Api::Chat, &request);
    assert_eq!(provider.last().json(), request);
    assert_eq!(pleat.metric("pleat_tokens_total", &[("kind", "output"), ("estimated", "true")]), 2.0);
}

#[test]
fn an_error_event_or_a_missing_end_is_a_failure() {
    let overloaded = json!({"type": "error", "error": {"type": "overloaded_error"}});
    let cases = [
        (Api::Chat, delta("hi") + &events(&[json!({"error": {"message": "boom"}})]), "error"),
        (Api::Chat, delta("hi") + "data: {\"cho", "interrupted"),
        (Api::Chat, json!({"error": {"message": "boom"}}).to_string(), "error"),
        (Api::Messages, events(&[overloaded]), "error"),
        (
            Api::Responses,
            events(&[json!({"type": "response.failed", "response": {"error": {"code": "server_error"}}})]),
            "error",
        ),
    ];
    for (api, reply, outcome) in cases {
        assert_eq!(meter(api, reply).metric("pleat_round_trips_total", &[("outcome", outcome)]), 1.0);
    }
}

#[test]
fn a_reply_that_the_client_has_whole_is_in_the_ledger_after_sigkill() {
    let provider = Provider::new(None, |_, wire| {
        wire.start_stream();
        wire.chunk(delta("hi") + &ending());
        wire.wait_for_close();
    });
    let mut pleat = Pleat::new(&provider, &[]);
    for _ in 0..3 {
        let mut wire = pleat.open("POST /v1/chat/completions", &[], STREAMING);
        wire.head().unwrap();
        wire.read_until("[DONE]");
        pleat.restart();
    }
    assert_eq!([&pleat.total()["round_trips"], &pleat.total()["output_tokens"]], [3, 9]);
}

#[test]
fn sections_are_counted_and_images_go_by_their_dimensions() {
    for api in APIS {
        let provider = Provider::easy();
        let pleat = Pleat::new(&provider, &["--window", "20000"]);
        let mut agent = Agent::new(api);
        agent.thinking = Some(json!({"type": "thinking", "thinking": "hm", "signature": "s"}));
        let request = agent.step(100).screenshot(3_000_000).say("Done.").user("Thanks.").request();
        assert!(pleat.ok(api, &request).number("x-pleat-tokens-sent") < 1500);
        assert_eq!(provider.last().json(), request);
        let section = |name| pleat.metric("pleat_section_tokens_total", &[("section", name)]);
        assert_eq!(
            [section("attachments"), section("newest"), section("assistant"), section("system")],
            [1105.0, 2.0, 2.0, 3.0]
        );
        assert!(["tools", "user", "tool_calls", "tool_results", "framing"].into_iter().all(|name| section(name) > 0.0));
        assert_eq!(section("reasoning") > 0.0, api != Api::Chat);
    }
}

#[test]
fn no_prompt_text_or_credential_reaches_disk_logs_or_metrics() {
    for strategy in ["fold", "truncate", "mask", "drop"] {
        let mut pleat = Pleat::new(&Strict::new(3000).start(), &["--strategy", strategy]);
        let mut agent = Agent::new(Api::Chat);
        agent.say("SECRET reply").user("SECRET instruction");
        for step in 0..30 {
            agent.calls(&[(json!({"path": format!("SECRET_{step}")}), format!("SECRET {}", words(step, 300)).into())]);
            pleat.call("POST /v1/chat/completions?key=SECRET", &[("cookie", "SECRET")], agent.request().to_string());
        }
        assert!(pleat.cuts() > 1);
        let metrics = pleat.call("GET /metrics", &[], "").text();
        pleat.kill();
        let kept = pleat.home.contents("") + &metrics;
        assert!(kept.contains("<pleat_record>"), "the cuts must be among what is searched");
        assert!(!["SECRET", "sk-secret", "vendor folder"].iter().any(|secret| kept.contains(secret)), "{strategy}");
    }
}

#[test]
fn the_record_names_the_harness_and_its_session() {
    let pleat = Pleat::new(&Provider::easy(), &[]);
    let headers = [("user-agent", "claude-cli/2.1.358 (external, sdk-cli)"), ("x-claude-code-session-id", "s-1")];
    pleat.call("POST /v1/messages", &headers, Agent::new(Api::Messages).request().to_string());
    assert_eq!(pleat.report(&["--by", "harness"])["rows"][0]["name"], "claude-code");
    assert_eq!(pleat.report(&["--by", "session"])["rows"][0]["name"], "s-1");
}

#[test]
fn the_json_log_has_a_round_trip_s_fields() {
    let provider = Provider::easy();
    let upstream = "log_format = 'JSON'\nupstream = 'URL'\n";
    let pleat = Pleat::configured(&provider, &format!("{upstream}[clients.ann]\nkey = 'secret-key-ann'"));
    let headers = [("x-pleat-key", "secret-key-ann"), ("x-pleat-project", "a \"quoted\" one")];
    pleat.call(Api::Chat.target(), &headers, Agent::new(Api::Chat).request().to_string());
    eventually("it is logged", || pleat.log().contains("cost_usd") && pleat.log().ends_with('\n'));
    let lines: Vec<Value> = pleat.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let line = lines.iter().find(|line| line["status"] == 200).unwrap();
    assert_eq!([&line["client"], &line["project"], &line["level"]], ["ann", "a \"quoted\" one", "INFO"]);
    assert_eq!(line["cost_usd"], pleat.cost());
}
