//! What changes a bill besides the count of tokens: the day, the place, the medium, a refusal, or no reply at all.

use std::time::Duration;

use crate::support::*;

/// The cost of one call that gets this reply, and whether that is an estimate.
fn booked(pleat: &Pleat, path: &str, mut request: Value, reply: Value) -> (f64, bool) {
    request["reply"] = reply;
    assert_eq!(pleat.call(&format!("POST {path}"), &[], request.to_string()).status(), 200);
    let trip = pleat.trips().pop().unwrap();
    (trip["cost_usd"].as_f64().unwrap(), trip["estimated"] == true)
}

fn hello(api: Api, model: &str) -> Value {
    asking(api, model, Value::Null)
}

fn of_gemini(pleat: &Pleat, root: &str, model: &str, usage: Value, grounding: Value) -> (f64, bool) {
    let candidate =
        json!({"content": {"parts": [{"text": "ok"}]}, "finishReason": "STOP", "groundingMetadata": grounding});
    let reply = json!({"candidates": [candidate], "usageMetadata": usage});
    booked(pleat, &format!("{root}/models/{model}:generateContent"), gemini_request(0, false), reply)
}

#[test]
fn a_price_changes_on_its_day_and_the_past_keeps_its_own() {
    let pleat = Pleat::with_clock(&obliging(), &[]);
    let new_year = "2027-01-01T00:00Z".parse::<jiff::Timestamp>().unwrap().as_second();
    pleat.home.move_clock(new_year - 3600 - jiff::Timestamp::now().as_second());
    let cost = || of_gemini(&pleat, "/v1beta", "gemini-3.8-flash", json!({"promptTokenCount": 100_000}), Value::Null);
    assert_eq!(cost(), (0.075, false));
    assert_has(&pleat.home.run(&["models", "gemini-3.8-flash"]).out, &["standard, from 2027-01-01", "$7.50"]);
    pleat.home.move_clock(7200);
    assert_eq!(cost(), (0.15, false));
    assert_has(&pleat.home.run(&["report", "--reprice"]).out, &["change nothing"]);
}

#[test]
fn gemini_s_tiers_searches_sound_and_images_have_their_prices() {
    let pleat = Pleat::new(&obliging(), &[]);
    let with =
        |name: &str, value: Value| json!({"promptTokenCount": 100_000, "candidatesTokenCount": 1000, name: value});
    let modality = |name: &str, tokens: u64| json!([{"modality": name, "tokenCount": tokens}]);
    let plain = || with("serviceTier", "standard".into());
    let searches = json!({"webSearchQueries": ["a", "b", "c", ""]});
    let cases = [
        ("gemini-3.5-flash", plain(), Value::Null, (0.159, false)),
        ("gemini-3.5-flash", with("serviceTier", "SERVICE_TIER_FLEX".into()), Value::Null, (0.0795, false)),
        ("gemini-3.5-flash", with("trafficType", "ON_DEMAND_PRIORITY".into()), Value::Null, (0.2862, false)),
        ("gemini-3.5-flash", with("trafficType", "PROVISIONED_THROUGHPUT".into()), Value::Null, (0.159, true)),
        ("gemini-3.5-flash", plain(), searches.clone(), (0.201, false)),
        ("gemini-3.5-flash", plain(), json!({"groundingChunks": [{"maps": {}}]}), (0.159, true)),
        ("gemini-2.5-flash", plain(), searches, (0.0675, false)),
        ("gemini-2.5-flash", with("promptTokensDetails", modality("AUDIO", 50_000)), Value::Null, (0.0675, false)),
        ("gemini-3-pro-image", with("candidatesTokensDetails", modality("IMAGE", 1000)), Value::Null, (0.32, false)),
        ("gemini-3.5-flash", with("candidatesTokensDetails", modality("IMAGE", 1000)), Value::Null, (0.159, true)),
    ];
    for (model, usage, grounding, right) in cases {
        assert_eq!(of_gemini(&pleat, "/v1beta", model, usage.clone(), grounding), right, "{model} {usage}");
    }
}

#[test]
fn what_is_known_to_lack_a_price_makes_an_estimate() {
    let pleat = Pleat::new(&obliging(), &[]);
    let spoken = json!({"usage": {
        "prompt_tokens": 2000, "prompt_tokens_details": {"audio_tokens": 1000},
        "completion_tokens": 1000, "completion_tokens_details": {"audio_tokens": 1000},
    }});
    let chat = |model, reply: &Value| booked(&pleat, "/v1/chat/completions", hello(Api::Chat, model), reply.clone());
    assert_eq!(chat("gpt-audio", &spoken), (0.0985, false));
    assert_eq!(chat("gpt-5", &spoken), (0.0125, true));
    assert_eq!(chat("m", &json!({"usage": {"prompt_tokens": 1000}, "service_tier": "priority"})), (0.003, true));
    assert!(chat("deepseek-v4-pro", &json!({"usage": {"prompt_tokens": 1000}})).1, "it is cheaper at some hours");
    let after = |item: Value| {
        let reply = json!({"output": [item], "usage": {"input_tokens": 1000}});
        booked(&pleat, "/v1/responses", hello(Api::Responses, "gpt-5"), reply)
    };
    assert_eq!(after(json!({"type": "web_search_call", "action": {"type": "search"}})), (0.01125, false));
    assert_eq!(after(json!({"type": "web_search_call", "action": {"type": "open_page"}})), (0.00125, false));
    assert_eq!(after(json!({"type": "file_search_call"})), (0.00125, true));
}

#[test]
fn a_region_in_the_path_costs_more_for_the_models_that_have_a_surcharge() {
    let pleat = Pleat::new(&obliging(), &[]);
    let root = |place: &str, maker: &str| format!("/v1/projects/p/locations/{place}/publishers/{maker}");
    let claude = |(place, model): (&str, &str)| {
        let path = format!("{}/models/{model}:rawPredict", root(place, "anthropic"));
        booked(&pleat, &path, hello(Api::Messages, ""), json!({"usage": {"input_tokens": 100_000}})).0
    };
    let places = [("global", "claude-opus-5-6"), ("us-east5", "claude-opus-5-6"), ("eu", "claude-sonnet-4-5@20250929")];
    assert_eq!(places.map(claude), [0.4, 0.44, 0.33]);
    let gemini =
        |model| of_gemini(&pleat, &root("us", "google"), model, json!({"promptTokenCount": 100_000}), Value::Null);
    assert_eq!(["gemini-3.5-flash", "gemini-2.5-flash"].map(gemini), [(0.165, false), (0.03, false)]);
    assert_has(&pleat.home.run(&["report", "--reprice"]).out, &["change nothing"]);
}

#[test]
fn a_refusal_before_any_output_is_billed_only_in_some_categories() {
    let pleat = Pleat::new(&obliging(), &[]);
    let cost = |reply| booked(&pleat, "/v1/messages", hello(Api::Messages, "claude-fable-5"), reply).0;
    let refusal = |category: &str, output: u64| {
        let usage = json!({"input_tokens": 100_000, "output_tokens": output});
        cost(json!({"content": [], "stop_reason": "refusal", "stop_details": {"category": category}, "usage": usage}))
    };
    assert_eq!([refusal("cyber", 0), refusal("bio", 0), refusal("cyber", 1000)], [0.0, 1.0, 1.05]);
    let handed_over = |category: &str| {
        let block = json!({"type": "fallback", "from": {"model": "claude-fable-5"}, "trigger": {"category": category}});
        let iteration = |kind, model| json!({"type": kind, "model": model, "input_tokens": 100_000});
        let iterations = [iteration("message", "claude-fable-5"), iteration("fallback_message", "claude-opus-5")];
        cost(json!({"model": "claude-opus-5", "content": [block], "usage": {"iterations": iterations}}))
    };
    assert_eq!(["cyber", "frontier_llm"].map(handed_over), [0.5, 1.5]);
}

#[test]
fn the_model_that_answers_outranks_a_deployment_s_name_but_not_its_own_price() {
    let pleat = Pleat::configured(&obliging(), "upstream = 'URL'\n[models.agreed]\ninput = 1\noutput = 1");
    let cost = |name: &str| {
        let reply = json!({"model": "gpt-5-2025-08-07", "usage": {"prompt_tokens": 100_000}});
        booked(&pleat, &format!("/openai/deployments/{name}/chat/completions"), hello(Api::Chat, name), reply)
    };
    assert_eq!(["gpt-4o-mini", "team", "agreed"].map(cost), [(0.125, false), (0.125, false), (0.1, false)]);
    let unknown = json!({"model": "mystery-9", "usage": {"prompt_tokens": 100_000}});
    let path = "/openai/deployments/gpt-5/chat/completions";
    assert_eq!(booked(&pleat, path, hello(Api::Chat, "gpt-5"), unknown), (0.125, true));
    assert_has(&pleat.home.run(&["report", "--reprice"]).out, &["change nothing"]);
}

#[test]
fn a_search_model_s_citation_stands_for_one_search_and_makes_an_estimate() {
    let message = json!({"content": "Yes.", "annotations": [{"type": "url_citation", "url_citation": {"url": "a"}}]});
    let reply = json!({"choices": [{"message": message}], "usage": {"prompt_tokens": 100_000}});
    let cost = booked(&Pleat::new(&obliging(), &[]), "/v1/chat/completions", hello(Api::Chat, "gpt-5"), reply);
    assert_eq!(cost, (0.135, true));
}

#[test]
fn ollama_s_cached_tokens_are_read_and_a_gateway_with_its_routes_keeps_its_prices() {
    let provider = Provider::raw(|request, wire| match request.path() {
        "/api/ps" => wire.json(200, &json!({"models": []})),
        "/v1/models" => wire.json(200, &json!({"data": [{"id": "gpt-5", "owned_by": "openai"}]})),
        _ if request.first_line.starts_with("POST") => wire.json(200, &request.json()["reply"]),
        _ => wire.json(404, &json!({})),
    });
    let pleat = Pleat::new(&provider, &[]);
    let reply = json!({"done": true, "prompt_eval_count": 1000, "prompt_eval_cached_count": 800});
    assert_eq!(booked(&pleat, "/api/chat", hello(Api::Chat, "gpt-5"), reply), (0.00035, false));
    assert_eq!(pleat.tokens(), [200, 800, 0, 0]);
}

#[test]
fn a_success_that_is_no_reply_costs_nothing_and_counts_as_failed() {
    let pages = [("text/html", "<html>Log in</html>"), ("application/json", r#"{"status": "ok"}"#), ("text/plain", "")];
    let streams = ["", ": ping\n\n", "<html>Log in</html>", "data: [DONE]\n\n"].map(|text| ("text/event-stream", text));
    for (kind, page) in pages.into_iter().chain(streams) {
        let provider = Provider::new(None, move |_, wire| wire.reply(200, &format!("content-type: {kind}\r\n"), page));
        let pleat = Pleat::new(&provider, &[]);
        assert_eq!(pleat.ok(Api::Chat, &Agent::after(Api::Chat, 3, 100).request()).text(), page);
        let total = pleat.total();
        assert_eq!([&total["cost_usd"], &total["failed"], &total["estimated"]], [&json!(0.0), &json!(1), &json!(0)]);
        assert_has(&pleat.log(), &["other than a model's reply", "check its URL"]);
    }
}

#[test]
fn a_silence_counts_as_output_only_where_the_model_may_be_reasoning() {
    let start = |kind: &str| json!({"type": "content_block_start", "content_block": {"type": kind, "text": "Hello."}});
    let chunk = |delta: Value| json!({"choices": [{"delta": delta}]});
    let openings = [
        (Api::Messages, "m", start("text"), false),
        (Api::Messages, "m", start("thinking"), true),
        (Api::Chat, "m", chunk(json!({"content": "Hello."})), false),
        (Api::Chat, "m", chunk(json!({"role": "assistant"})), true),
        (Api::Chat, "gpt-4.1", chunk(json!({"role": "assistant"})), false),
    ];
    let left = openings.map(|(api, model, opening, is_reasoning)| {
        let provider = Provider::new(None, move |_, wire| {
            wire.start_stream();
            wire.chunk(events(std::slice::from_ref(&opening)));
            wire.wait_for_close();
        });
        let (pleat, mut agent) = (Pleat::new(&provider, &[]), Agent::new(api));
        (agent.frame["stream"], agent.frame["model"]) = (true.into(), model.into());
        let mut wire = pleat.open(api.target(), &[], agent.request().to_string());
        wire.head().unwrap();
        (pleat, wire, is_reasoning)
    });
    std::thread::sleep(Duration::from_millis(1100));
    for (pleat, mut wire, is_reasoning) in left {
        wire.close();
        eventually("the record", || pleat.tokens()[0] > 0);
        assert_eq!(pleat.tokens()[3] >= 100, is_reasoning, "{:?}", pleat.tokens());
    }
}

#[test]
fn codex_s_fast_mode_is_priced_in_a_transcript() {
    let record = |kind: &str, payload: Value| format!("{}\n", json!({"type": kind, "payload": payload}));
    let turn = |(number, tier): (u64, Value)| {
        let usage = json!({"input_tokens": 10_000, "output_tokens": 1000, "total_tokens": number});
        [
            record("event_msg", json!({"type": "thread_settings_applied", "thread_settings": {"service_tier": tier}})),
            record("turn_context", json!({"model": "gpt-5.5"})),
            record("response_item", json!({"type": "message", "role": "user", "content": TASK})),
            record("response_item", json!({"type": "message", "role": "assistant", "content": "Done."})),
            record("event_msg", json!({"type": "token_count", "info": {"last_token_usage": usage}})),
        ]
        .concat()
    };
    let home = Home::new().with("rollout.jsonl", [(1, "priority".into()), (2, Value::Null)].map(turn).concat());
    let results = home.run(&["compare", "rollout.jsonl", "--strategy", "fold", "--json"]).json()["results"].take();
    assert_dollars(results[0]["recorded_usd"].as_f64().unwrap(), 0.2 + 0.08);
}
