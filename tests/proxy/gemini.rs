//! Gemini's own API.

use crate::support::*;

const GENERATE: &str = "POST /v1beta/models/gemini-2.5-pro:generateContent";

#[track_caller]
fn assert_is_valid(request: &Value) {
    let contents = request["contents"].as_array().unwrap();
    let parts = |turn: &Value| turn["parts"].as_array().unwrap().clone();
    let named = |turn: &Value, kind: &str| -> Vec<Value> {
        let has_kind = |name: &String| name.to_lowercase().replace('_', "") == kind;
        parts(turn)
            .iter()
            .filter_map(|part| Some(part.as_object()?.iter().find(|(name, _)| has_kind(name))?.1.clone()))
            .collect()
    };
    for pair in contents.windows(2) {
        let calls = named(&pair[0], "functioncall");
        let results = named(&pair[1], "functionresponse");
        assert!(pair[0]["role"] != pair[1]["role"] && calls.len() == results.len(), "{pair:?}");
        assert!(results.iter().all(|result| result["response"].is_object()));
        assert_eq!(named(&pair[0], "thoughtsignature").len(), calls.len().min(1));
    }
    assert!(contents.iter().flat_map(parts).all(|part| part["type"].is_null() && part["text"] != ""));
}

/// Lists its model with a window of 6,000.
fn gemini(answer: impl Fn(&mut Wire) + Send + Sync + 'static) -> Provider {
    Provider::raw(move |request, wire| match request.path() {
        "/v1beta/models?pageSize=1000" => {
            wire.json(200, &json!({"models": [{"name": "models/gemini-2.5-pro", "inputTokenLimit": 6000}]}))
        }
        _ if request.first_line.starts_with("GET") => wire.json(404, &json!({})),
        _ => answer(wire),
    })
}

#[test]
fn each_strategy_s_cut_is_valid_in_either_spelling() {
    let notes = json!({"candidates": [{"content": {"parts": [{"text": "My notes."}]}, "finishReason": "STOP"}]});
    for (number, strategy) in ["fold", "truncate", "mask", "drop", "summarize"].into_iter().enumerate() {
        let notes = notes.clone();
        let provider = gemini(move |wire| wire.json(200, &notes));
        let pleat = Pleat::new(&provider, &["--strategy", strategy]);
        assert_eq!(pleat.call(GENERATE, &[], gemini_request(30, number % 2 == 0).to_string()).status(), 200);
        let sent = provider.last();
        assert_is_valid(&sent.json());
        assert_has(&sent.text(), &[TASK, "Mind the totals.", "Be careful.", "pleat", "29/1"]);
        assert!(
            sent.body.len() < 30_000 && sent.text().contains("My notes.") == (strategy == "summarize"),
            "{strategy}"
        );
        assert_eq!((pleat.cuts(), pleat.metric("pleat_fallbacks_total", &[])), (1, 0.0), "{strategy}");
    }
}

#[test]
fn a_stream_is_priced_with_its_thinking_and_its_cache() {
    let usage = json!({"promptTokenCount": 1000, "cachedContentTokenCount": 800, "candidatesTokenCount": 10, "thoughtsTokenCount": 90});
    let stream = events(&[
        json!({"candidates": [{"content": {"parts": [{"text": "o"}]}}], "usageMetadata": {"promptTokenCount": 1000}}),
        json!({"candidates": [{"content": {"parts": [{"text": "k"}]}, "finishReason": "STOP"}], "usageMetadata": usage}),
    ]);
    let theirs = stream.clone();
    let provider = gemini(move |wire| wire.stream(&theirs, 7));
    let pleat = Pleat::holding(&provider, "");
    let paths = [
        ("/v1beta/models/gemini-2.5-pro:streamGenerateContent?alt=sse", "x-goog-api-key"),
        ("/v1/models/gemini-2.5-pro:streamGenerateContent?alt=sse", "x-goog-api-key"),
        (
            "/v1beta1/projects/p/locations/global/publishers/google/models/gemini-2.5-pro:streamGenerateContent?alt=sse",
            "authorization",
        ),
    ];
    for (path, key_header) in paths {
        assert_eq!(pleat.call(&format!("POST {path}"), &[], gemini_request(1, false).to_string()).text(), stream);
        assert!(provider.last().path() == path && provider.last().header(key_header).unwrap().ends_with("sk-held"));
    }
    assert_eq!((pleat.tokens(), &pleat.total()["failed"]), ([600, 2400, 0, 300], &json!(0)));
    assert_dollars(pleat.cost(), 3.0 * (200.0 * 1.25 + 800.0 * 0.125 + 100.0 * 10.0) / 1e6);
}

#[test]
fn pleat_s_own_errors_and_its_tools_know_the_api() {
    let pleat = Pleat::new(&gemini(|wire| wire.json(200, &json!({}))), &["--session-usd", "1"]);
    let refusal =
        pleat.call("POST /v1beta/models/nameless:generateContent", &[], gemini_request(1, false).to_string()).json();
    assert_eq!([&refusal["error"]["code"], &refusal["error"]["status"]], [&json!(402), &json!("PERMISSION_DENIED")]);

    let home = Home::new().with("request.json", gemini_request(30, true).to_string());
    let count = home.run(&["count", "request.json", "--model", "gemini-2.5-pro", "--json"]).json();
    assert_eq!(
        [&count["api"], &count["sections"]["attachments"], &count["tools"][0]["called"]],
        [&json!("gemini"), &json!(1120), &json!(true)]
    );
    let compared = home.run(&["compare", "request.json", "--window", "6000", "--strategy", "fold", "--json"]).json();
    assert!(compared["results"][0]["cuts"].as_u64() > Some(0), "{compared}");
}

#[test]
fn a_key_in_the_query_counts_as_one_in_the_header() {
    let provider = gemini(|wire| wire.json(200, &json!({})));
    let body = gemini_request(1, false).to_string();
    Pleat::new(&provider, &[]).call(&format!("{GENERATE}?key=a%2Db&alt=json"), &[], &body);
    assert_eq!(provider.last().header("x-goog-api-key"), Some("a-b"));
    assert!(provider.last().path().ends_with(":generateContent?alt=json"));

    let pleat = Pleat::holding(&provider, "[clients.ann]\nkey = 'ann'");
    assert_eq!(pleat.call(&format!("{GENERATE}?key=bo"), &[], &body).status(), 401);
    assert_eq!(pleat.call("GET /v1beta/models?key=bo", &[], "").json()["error"]["code"], 401);
    assert_eq!(pleat.call(&format!("{GENERATE}?key=ann"), &[], &body).status(), 200);
    assert_eq!(provider.last().header("x-goog-api-key"), Some("sk-held"));
    assert!(provider.last().path().ends_with(":generateContent"));
}

#[test]
fn a_recording_has_the_model_from_the_path() {
    let provider = gemini(|wire| wire.json(200, &json!({})));
    let pleat = Pleat::new(&provider, &["--record", "saved"]);
    let reply = pleat.call(GENERATE, &[], gemini_request(1, false).to_string());
    let recording = format!("saved/{}.json", reply.header("x-pleat-conversation").unwrap());
    assert_eq!(pleat.home.run(&["count", &recording, "--json"]).json()["model"], "gemini-2.5-pro");
}

#[test]
fn the_provider_counts_what_would_be_sent() {
    let provider = gemini(|wire| wire.json(200, &json!({"totalTokens": 7})));
    let pleat = Pleat::new(&provider, &[]);
    let path = "/v1beta/models/gemini-2.5-pro:countTokens";
    assert_eq!(
        pleat.call(&format!("POST {path}"), &[], gemini_request(30, false).to_string()).json()["totalTokens"],
        7
    );
    assert!(provider.last().path() == path && provider.last().text().contains("<pleat_record>"));
    assert_eq!(pleat.total()["round_trips"], 0);
}

#[test]
fn a_stream_that_is_one_list_is_relayed_as_it_comes() {
    let turn = std::sync::Arc::new(std::sync::Barrier::new(2));
    let theirs = turn.clone();
    let provider = gemini(move |wire| {
        wire.write("HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ntransfer-encoding: chunked\r\n\r\n");
        wire.chunk(r#"[{"candidates":[{"content":{"parts":[{"text":"first"}]}}]}"#);
        theirs.wait();
        _ = wire.chunk(r#",{"usageMetadata":{"promptTokenCount":50,"candidatesTokenCount":7}}]"#) && wire.chunk("");
    });
    let pleat = Pleat::new(&provider, &[]);
    let mut wire = pleat.open(&GENERATE.replace(":g", ":streamG"), &[], gemini_request(0, false).to_string());
    wire.head().unwrap();
    wire.read_until("first");
    turn.wait();
    while !wire.next_chunk().unwrap().is_empty() {}
    assert_eq!((pleat.tokens(), &pleat.total()["failed"]), ([50, 0, 0, 7], &json!(0)));
}
