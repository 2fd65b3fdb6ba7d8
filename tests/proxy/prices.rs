//! The ledger equals the bill: every part of it, for models that the catalogue lacks, and under own prices.

use crate::support::*;

fn usage(input: u64, output: u64, more: Value) -> Value {
    let mut usage = json!({"input_tokens": input, "output_tokens": output});
    usage.as_object_mut().unwrap().extend(more.as_object().cloned().unwrap_or_default());
    json!({"usage": usage})
}

fn named(model: &str, mut reply: Value) -> Value {
    reply["model"] = model.into();
    reply
}

#[track_caller]
fn assert_bills(pleat: &Pleat, cases: Vec<(Api, &str, Value, f64)>) {
    for (api, model, reply, right) in cases {
        let before = pleat.metric("pleat_cost_usd_total", &[]);
        pleat.ok(api, &asking(api, model, reply.clone()));
        let booked = pleat.metric("pleat_cost_usd_total", &[]) - before;
        assert!((booked - right).abs() < 1e-7, "{model} {reply}: ${booked} is booked, and ${right} is right");
    }
}

#[test]
fn every_part_of_the_bill_is_priced() {
    let iteration = |kind: &str, model: Value, output: u64| json!({"type": kind, "model": model, "input_tokens": 1000, "output_tokens": output});
    let advised =
        json!([iteration("message", Value::Null, 0), iteration("advisor_message", "claude-fable-5".into(), 100)]);
    let declined = json!([
        iteration("message", "claude-fable-5".into(), 0),
        iteration("fallback_message", "claude-opus-5".into(), 100)
    ]);
    let long_write = json!({"input_tokens_details": {"cache_write_tokens": 1000, "cache_write_tokens_details": {"ttl_12h_tokens": 600}}});
    let mut searched = usage(1000, 0, json!({}));
    searched["tool_usage"] =
        json!({"web_search": {"num_requests": 2}, "image_gen": {"input_tokens": 0, "output_tokens": 0}});
    let byok =
        |apart: Value| json!({"cost": 0.001, "is_byok": true, "cost_details": {"upstream_inference_cost": apart}});
    let chat = |usage: Value| json!({"usage": usage});
    let pleat = Pleat::new(&obliging(), &[]);
    let mut cases = vec![
        (Api::Messages, "claude-opus-5", usage(1000, 100, json!({"speed": "fast"})), 0.015),
        (Api::Messages, "claude-opus-5", usage(1000, 100, json!({"speed": "fast", "inference_geo": "us"})), 0.0165),
        (
            Api::Messages,
            "claude-opus-5",
            usage(1000, 0, json!({"inference_geo": "not_available", "server_tool_use": {"web_search_requests": 3}})),
            0.035,
        ),
        (Api::Messages, "claude-sonnet-5", usage(1000, 0, json!({"iterations": advised})), 0.002 + 0.015),
        (
            Api::Messages,
            "claude-fable-5",
            named("claude-opus-5", usage(1000, 100, json!({"iterations": declined}))),
            0.0075,
        ),
        (Api::Responses, "gpt-6.2-sol", usage(1000, 0, long_write), 0.001 + 0.003),
        (Api::Responses, "gpt-5", searched, 0.00125 + 0.02),
        (
            Api::Chat,
            "m",
            chat(
                json!({"prompt_tokens": 1000, "prompt_tokens_details": {"cached_tokens": 0}, "cache_read_input_tokens": 900}),
            ),
            0.00057,
        ),
        (
            Api::Chat,
            "m",
            chat(json!({"prompt_tokens": 100, "total_tokens": 1000, "cache_read_input_tokens": 900})),
            0.00057,
        ),
        (
            Api::Chat,
            "m",
            chat(json!({"prompt_tokens": 1000, "prompt_tokens_details": {"cache_creation_tokens": 1000}})),
            0.00375,
        ),
    ];
    let overlapping = json!({"prompt_tokens": 1000, "total_tokens": 1000, "prompt_tokens_details": {"cached_tokens": 900, "cache_write_tokens": 900}});
    cases.push((Api::Chat, "m", chat(overlapping), 0.00027 + 0.000375));
    let for_an_hour = json!({"cache_creation_input_tokens": 1000, "cache_creation": {"ephemeral_1h_input_tokens": 1000}, "iterations": [{"cache_creation_input_tokens": 1000}]});
    cases.push((Api::Messages, "claude-opus-5", usage(0, 0, for_an_hour), 0.01));
    for api in APIS {
        cases.push((api, "m", usage(1000, 0, byok(0.5.into())), 0.501));
        cases.push((api, "m", usage(1000, 0, byok(Value::Null)), 0.004));
    }
    assert_bills(&pleat, cases);
    assert_eq!([&pleat.total()["estimated"], &pleat.total()["unpriced"]], [0, 0]);
}

#[test]
fn an_unknown_model_goes_by_the_reply_s_or_else_by_a_relative() {
    let pleat = Pleat::new(&obliging(), &[]);
    let tokens = || usage(100_000, 0, json!({}));
    let exact = vec![
        (Api::Chat, "router", named("gpt-5-mini-2025-08-07", tokens()), 0.025),
        (Api::Chat, "router", named("m", tokens()), 0.3),
        (Api::Chat, "claude-opus-9", named("claude-opus-5", tokens()), 0.5),
        (Api::Chat, "gpt-5", named("gpt-5-mini", tokens()), 0.125),
    ];
    assert_bills(&pleat, exact);
    assert_eq!(pleat.total()["estimated"], 0);
    let estimated = [
        ("claude-opus-4-9", 0.5),
        ("claude-opus-4-9", 0.5),
        ("anthropic/claude-sonnet-4.9", 0.3),
        ("gpt-5.3-mini-2027-01-01", 0.025),
    ];
    assert_bills(&pleat, estimated.map(|(model, right)| (Api::Chat, model, tokens(), right)).into());
    assert_bills(&pleat, ["acme-7", "router", "claude"].map(|model| (Api::Chat, model, tokens(), 0.0)).into());
    assert_eq!([&pleat.total()["estimated"], &pleat.total()["unpriced"]], [4, 3]);
    assert_eq!(pleat.log().matches("no price for claude-opus-4-9").count(), 1);
    assert_has(
        &pleat.log(),
        &["from the price of claude-opus-4-8", "pleat models update", "no price for acme-7, so its cost is unknown"],
    );
    assert_has(
        &pleat.home.run(&["models", "claude-opus-4-9"]).out,
        &["1,000,000 tokens", "the related model claude-opus-4-8"],
    );
    let table = pleat.home.run(&["report", "--by", "model"]).out;
    assert!(
        table.contains("~$1.00") && !table.lines().any(|line| line.contains("acme-7") && line.contains('$')),
        "{table}"
    );
}

#[test]
fn a_deployment_s_name_finds_its_model_and_a_small_window_is_never_guessed() {
    let home = Home::new();
    let relatives = [
        ("gpt-4o-2", "gpt-4o"),
        ("gpt-4o-mini-prod-01", "gpt-4o-mini"),
        ("gpt-5-eastus2", "gpt-5"),
        ("gpt-5-4-mini", "gpt-5.4-mini"),
        ("gpt-5.9-codex-spark", "gpt-5.3-codex"),
        ("gpt-6.2-sol-pro", "gpt-5.5-pro"),
        ("us.anthropic.claude-opus-4-9-20270101-v1:0", "us.anthropic.claude-opus-4-8"),
    ];
    for (name, relative) in relatives {
        assert_has(&home.run(&["models", name]).out, &[&format!("the related model {relative},")]);
    }
    assert!(home.run(&["models", "gpt-4-128k", "--json"]).json()[0]["window"].is_null());
    for name in ["gpt-oss-500b-v2", "gpt-image-1"] {
        home.run(&["models", name]).fails_with(&["no price and no window"]);
    }
    for (name, input) in [("ft:gpt-4o-mini-2024-07-18:acme::abc", 0.3), ("gpt-35-turbo", 0.5)] {
        assert_eq!(
            home.run(&["models", name, "--json"]).json()[0]["prices"]["tiers"][0]["usd_per_million"]["input"],
            input
        );
    }
    assert!(!home.run(&["models", "glm-6"]).out.contains("$0.00 "));
}

#[test]
fn a_missing_model_brings_a_newer_catalogue_only_if_that_is_asked_for() {
    let table = json!({"acme-7": {"mode": "chat", "input_cost_per_token": 1e-5, "output_cost_per_token": 1e-5}});
    let source = Provider::raw(move |_, wire| wire.json(200, &table));
    let request = asking(Api::Chat, "acme-7", usage(1000, 0, json!({})));
    let is_priced = |pleat: &Pleat| {
        pleat.ok(Api::Chat, &request).status() == 200 && pleat.metric("pleat_cost_usd_total", &[]) > 0.0
    };
    let by_hand = Pleat::new(&obliging(), &[]);
    assert!(!is_priced(&by_hand));
    by_hand.home.run(&["models", "update", &source.url]);
    eventually("the running proxy takes it up", || is_priced(&by_hand));

    let pleat = Pleat::new(&obliging(), &["--refresh-catalogue", &source.url]);
    assert_bills(&pleat, vec![(Api::Chat, "gpt-5", usage(1000, 0, json!({})), 0.00125)]);
    assert_eq!(source.all().len(), 1, "a known model fetches nothing");
    eventually("the price", || is_priced(&pleat));
    assert_bills(
        &pleat,
        vec![
            (Api::Chat, "other-3", usage(1000, 0, json!({})), 0.0),
            (Api::Chat, "gpt-5", usage(1000, 0, json!({})), 0.00125),
        ],
    );
    assert_eq!(source.all().len(), 2);
}

#[test]
fn own_prices_keep_the_catalogue_s_ratios_and_discounts_come_off() {
    let config = "[upstreams.main]\nurl = 'URL'\ndiscount = '10%'\n\
        [models.\"gpt-5*\"]\ndiscount = 0\n[models.gpt-5]\ninput = 1\n\
        [models.claude-opus-5]\ndiscount = 50\n[models.claude-opus-9]\ninput = 10\noutput = 10\ndiscount = 0";
    let pleat = Pleat::configured(&obliging(), config);
    let cached = || usage(2000, 1000, json!({"input_tokens_details": {"cached_tokens": 1000}}));
    let mut in_a_hurry = cached();
    in_a_hurry["service_tier"] = "priority".into();
    let cases = vec![
        (Api::Responses, "gpt-5", cached(), 0.001 + 0.0001 + 0.008),
        (Api::Responses, "gpt-5", in_a_hurry, 0.0182),
        (Api::Responses, "m", cached(), 0.0183 * 0.9),
        (Api::Responses, "claude-opus-5-20270101", cached(), 0.0305 / 2.0),
        (Api::Responses, "claude-opus-9", cached(), 0.01 + 0.0005 + 0.01),
        (Api::Responses, "m", usage(1, 1, json!({"cost": 0.25})), 0.25),
    ];
    assert_bills(&pleat, cases);
    assert_eq!(pleat.total()["estimated"], 0);
    assert_has(&pleat.home.run(&["models", "m"]).out, &["less 10%", "$2.7"]);
}

#[test]
fn a_slip_in_a_price_is_named() {
    let cases: [(&str, &[&str]); 6] = [
        ("[models.m]\ninput = 0.000003", &["models.m", "per million", "write 3"]),
        ("[models.m]\noutput = '1.200'", &["1.200", "write 1200 or 1.2"]),
        ("[clients.a]\nkey = 'k'\nmonthly_usd = '1,250'", &["clients.a", "write 1250 or 1.25"]),
        ("[models.m]\ndiscount = 0.15", &["percentage", "15%"]),
        ("[upstreams.a]\nurl = 'openai'\ndiscount = 115", &["upstreams.a", "15%"]),
        ("[clients.a]\nkey = 'k'\npaths = ['files']", &["`paths`", "clients.a", "/v1/files"]),
    ];
    for (config, parts) in cases {
        Home::new().with("pleat.toml", config).run(&["serve"]).fails_with(parts);
    }
}

#[test]
fn past_round_trips_are_priced_again_on_request() {
    let provider = obliging();
    let config =
        |input: u32| format!("upstream = '{}'\nsession_usd = 1\n[models.claude-opus-5]\ninput = {input}", provider.url);
    let mut pleat = Pleat::at(Home::new().with("pleat.toml", config(500)), &[]);
    let post = |pleat: &Pleat, more| {
        let request = asking(Api::Messages, "claude-opus-5", usage(1000, 0, more)).to_string();
        pleat.call(Api::Messages.target(), &[("x-pleat-session", "s")], request).status()
    };
    let statuses = [json!({"cost": 0.25}), json!({"speed": "fast"}), json!({})].map(|more| post(&pleat, more));
    assert_eq!(statuses, [200, 200, 402]);
    std::fs::write(pleat.home.path("pleat.toml"), config(5)).unwrap();
    pleat.home.run(&["report", "--reprice", "opus"]).fails_with(&["opus", "--by model"]);
    assert_has(&pleat.home.run(&["report", "--reprice"]).out, &["claude-opus-5", "$1.00", "$0.0100", "--apply"]);
    assert_dollars(pleat.cost(), 1.25);
    assert_has(&pleat.home.run(&["report", "--reprice", "--apply"]).out, &["have been corrected"]);
    for by in ["day", "model", "session"] {
        assert_dollars(pleat.report(&["--by", by])["rows"][0]["cost_usd"].as_f64().unwrap(), 0.26);
    }
    assert_has(&pleat.home.run(&["report", "--reprice", "--apply"]).out, &["change nothing"]);
    pleat.restart();
    assert_eq!((post(&pleat, json!({})), &pleat.total()["round_trips"]), (200, &json!(3)));
}

#[test]
fn past_round_trips_keep_a_cost_that_cannot_be_bettered() {
    let mut pleat = Pleat::new(&Provider::easy(), &[]);
    pleat.ok(Api::Chat, &Agent::new(Api::Chat).request());
    pleat.kill();
    let usage = json!({"input": 100_000, "cache_read": 0, "cache_write": 0, "output": 0});
    let trips = [
        json!({"id": "perhaps reported", "model": "gpt-5", "cost": 770_000_000}),
        json!({"id": "exact", "model": "gpt-5-eastus2", "cost": 500_000_000, "charges": [{"usage": usage}]}),
        json!({"id": "unpriced", "model": "gpt-5"}),
    ];
    let line = |mut trip: Value| {
        (trip["at"], trip["usage"]) = (json!(1_600_000_000_000_u64), usage.clone());
        format!("{}\n", json!({"trip": trip}))
    };
    pleat.leave_in_journal(&trips.map(line).concat());
    let said = pleat.home.run(&["report", "--reprice", "--apply", "--during", "2020"]).out;
    assert_has(&said, &["Skipped: 2 round-trips"]);
    assert_dollars(pleat.report(&["--during", "2020"])["total"]["cost_usd"].as_f64().unwrap(), 0.77 + 0.5 + 0.125);
}

#[test]
fn embeddings_and_completions_are_metered_and_other_paid_calls_are_unpriced() {
    let provider = Provider::new(None, |request, wire| match request.path() {
        "/v1/embeddings" => {
            wire.json(200, &json!({"data": [], "usage": {"prompt_tokens": 1_000_000, "total_tokens": 1_000_000}}))
        }
        "/v1/completions" => {
            let asked = request.json()["stream_options"]["include_usage"] == true;
            let usage = json!({"choices": [], "usage": asked.then(|| json!({"prompt_tokens": 1000, "completion_tokens": 1000}))});
            wire.stream(
                events(&[json!({"choices": [{"text": "ok", "finish_reason": "stop"}]}), usage, json!("[DONE]")]),
                9,
            );
        }
        _ => wire.reply(200, "content-type: audio/mpeg\r\nx-request-id: req_7\r\n", b"\xff\xfb{sound"),
    });
    let pleat = Pleat::new(&provider, &[]);
    pleat.call("POST /v1/embeddings", &[], r#"{"model": "text-embedding-3-small", "input": ["a", "b"]}"#);
    let streamed = pleat.call("POST /v1/completions", &[], r#"{"model": "m", "prompt": "a", "stream": true}"#).text();
    assert!(streamed.contains("ok") && !streamed.contains("usage"));
    assert_eq!(pleat.call("POST /v1/audio/speech", &[], "{}").body, b"\xff\xfb{sound");
    assert_dollars(pleat.cost(), 0.02 + 0.018);
    assert_eq!(
        ["round_trips", "unpriced", "estimated", "failed"].map(|name| pleat.total()[name].clone()),
        [3, 1, 0, 0]
    );
    assert_eq!(pleat.metric("pleat_unpriced_round_trips_total", &[("model", "/audio/speech")]), 1.0);
}

#[test]
fn a_record_keeps_the_provider_s_ids() {
    let provider = Provider::new(None, |_, wire| {
        wire.reply(200, "request-id: req_011\r\n", r#"{"id": "msg_022", "content": []}"#)
    });
    let pleat = Pleat::new(&provider, &[]);
    pleat.ok(Api::Messages, &Agent::new(Api::Messages).request());
    let page = |id: &Value| pleat.call(&format!("GET /ui/conversation?id={}", id.as_str().unwrap()), &[], "").text();
    assert_has(&page(&pleat.report(&["--by", "conversation"])["rows"][0]["name"]), &["req_011", "msg_022"]);
}
