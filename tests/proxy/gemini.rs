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
        // What the user says after a result is a turn of its own.
        let follows_result = !named(&pair[0], "functionresponse").is_empty() && results.is_empty();
        assert!((pair[0]["role"] != pair[1]["role"] || follows_result) && calls.len() == results.len(), "{pair:?}");
        assert!(results.is_empty() || named(&pair[1], "text").is_empty(), "{pair:?}");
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
fn a_stream_that_breaks_off_before_its_cached_tokens_is_no_cache_miss() {
    let start =
        json!({"candidates": [{"content": {"parts": [{"text": "o"}]}}], "usageMetadata": {"promptTokenCount": 1500}});
    let usage = json!({"promptTokenCount": 1500, "cachedContentTokenCount": 1000, "candidatesTokenCount": 1});
    let end = json!({"candidates": [{"finishReason": "STOP"}], "usageMetadata": usage});
    let streams = std::sync::Mutex::new(vec![events(std::slice::from_ref(&start)), events(&[start, end])]);
    let provider = gemini(move |wire| wire.stream(streams.lock().unwrap().pop().unwrap(), 1000));
    let pleat = Pleat::new(&provider, &[]);
    for steps in [3, 4] {
        let target = "POST /v1beta/models/gemini-2.5-pro:streamGenerateContent?alt=sse";
        pleat.call(target, &[], gemini_request(steps, false).to_string());
    }
    assert_eq!(pleat.tokens()[..3], [500, 2500, 0]);
    assert_eq!(pleat.report(&["--by", "miss"])["rows"], json!([]));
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

    let pleat = Pleat::holding(&provider, "[clients.ann]\nkey = 'secret-key-ann'");
    assert_eq!(pleat.call(&format!("{GENERATE}?key=bo"), &[], &body).status(), 401);
    assert_eq!(pleat.call("GET /v1beta/models?key=bo", &[], "").json()["error"]["code"], 401);
    assert_eq!(pleat.call(&format!("{GENERATE}?key=secret-key-ann"), &[], &body).status(), 200);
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

fn step(name: &str, arguments: Value, result: Value) -> [Value; 2] {
    let call = json!({"functionCall": {"name": name, "args": arguments}, "thoughtSignature": "c2ln"});
    let mut result = json!({"functionResponse": result});
    result["functionResponse"]["name"] = name.into();
    [json!({"role": "model", "parts": [call]}), json!({"role": "user", "parts": [result]})]
}

fn said(role: &str, text: &str) -> Value {
    json!({"role": role, "parts": [{"text": text}]})
}

#[test]
fn neither_a_note_nor_the_user_s_words_join_a_turn_of_results() {
    let rules =
        || step("read_file", json!({"file_path": "AGENTS.md"}), json!({"response": {"content": "Tabs.", "lines": 1}}));
    let work = |from: usize| {
        (from..from + 15).flat_map(|it| step("act", json!({}), json!({"response": {"output": words(it as _, 400)}})))
    };
    let words_between =
        [said("model", "Done."), said("user", "Mind the totals."), said("model", "I will."), said("user", "Go on.")];
    let contents: Vec<Value> =
        [said("user", TASK)].into_iter().chain(rules()).chain(work(0)).chain(words_between).chain(work(20)).collect();
    for strategy in ["fold", "drop"] {
        let provider = gemini(|wire| wire.json(200, &json!({"candidates": []})));
        let pleat = Pleat::new(&provider, &["--strategy", strategy]);
        pleat.call(GENERATE, &[], json!({"contents": contents}).to_string());
        assert_is_valid(&provider.last().json());
        assert_has(&provider.last().text(), &["Tabs.", "Mind the totals.", "[pleat: "]);
    }
}

#[test]
fn screenshots_in_a_result_count_as_images_in_either_alphabet() {
    use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE, Engine};
    let mut png = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\x05\xa0\0\0\x03\x84\x08\x02\0\0\0".to_vec();
    let mut noise = fastrand::Rng::with_seed(1);
    png.extend((0..100_000).map(|_| noise.u8(..)));
    let pleat = Pleat::new(&gemini(|wire| wire.json(200, &json!({"candidates": []}))), &[]);
    let count = |parts: Value| {
        let [call, result] = step("look", json!({}), json!({"response": {"url": "a"}, "parts": parts}));
        let request = json!({"contents": [said("user", TASK), call, result]});
        pleat.call(GENERATE, &[], request.to_string()).number("x-pleat-tokens-received")
    };
    let inline = |data: &str| json!({"inlineData": {"mimeType": "image/png", "data": data}});
    let (standard, url_safe) = (BASE64_STANDARD.encode(&png), BASE64_URL_SAFE.encode(&png));
    let one = count(json!([inline(&standard)]));
    assert!((200..2000).contains(&one), "{one}");
    assert_eq!(
        [&url_safe, &format!("data:image/png;base64,{standard}")].map(|data| count(json!([inline(data)]))),
        [one; 2]
    );
    assert!((one + 200..2 * one).contains(&count(json!([{"shots": [inline(&url_safe), inline(&standard)]}]))));
}

#[test]
fn an_upload_that_lacks_the_route_s_name_reaches_gemini_s_upstream() {
    let (gemini, other) = (Provider::easy(), Provider::easy());
    let config = format!("[upstreams]\nvia-gemini = 'URL'\nvia-openai = '{}'", other.url);
    let pleat = Pleat::configured(&gemini, &config);
    pleat.call("POST /upload/v1beta/files?upload_id=1", &[], "data");
    assert_eq!((gemini.last().path(), other.all().len()), ("/upload/v1beta/files?upload_id=1", 0));
}
