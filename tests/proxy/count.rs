//! `pleat count` and `pleat models`

use crate::support::*;

fn count(home: &Home, request: &Value, flags: &[&str]) -> Value {
    let count =
        finish(&mut home.command(&[&["count", "--json", "-"], flags].concat()), request.to_string().as_bytes()).json();
    assert_eq!(
        count["total"],
        count["sections"].as_object().unwrap().values().map(|it| it.as_u64().unwrap()).sum::<u64>()
    );
    count
}

/// A tokenizer with a token for each character and marker, and a template in the manner of Qwen's.
fn with_open_model(home: Home) -> Home {
    let special = |id: u32, text: &str| json!({"id": id, "content": text, "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false});
    let model = json!({"type": "BPE", "unk_token": "?", "vocab": {"?": 0, "<s>": 1, "</s>": 2}, "merges": []});
    let template = "{% if tools %}<s>TOOLS{% for tool in tools %}{{ tool.function.name | tojson }}{% endfor %}</s>{% endif %}\
        {% for message in messages %}<s>{{ message.role[0].upper() }} {{ message.content.strip() }}</s>{% endfor %}<s>";
    let tokenizer = json!({"version": "1.0", "added_tokens": [special(1, "<s>"), special(2, "</s>")], "model": model});
    home.with("open/tokenizer.json", tokenizer.to_string()).with("open/chat_template.jinja", template)
}

#[test]
fn each_api_is_detected_and_tools_show_whether_they_were_called() {
    for (api, name) in APIS.into_iter().zip(["chat", "messages", "responses"]) {
        let unused = count(&Home::new(), &Agent::new(api).request(), &[]);
        assert_eq!(
            [&unused["api"], &unused["tools"][0]["called"], &unused["exact"]],
            [&json!(name), &json!(false), &json!(false)]
        );
        let used = count(&Home::new(), &Agent::after(api, 1, 500).say("Done.").user("Good.").request(), &[]);
        assert_eq!([&used["tools"][0]["called"], &used["largest_messages"][0]["role"]], [&json!(true), &json!("tool")]);
    }
}

#[test]
fn framing_follows_the_model_and_the_price_follows_the_catalogue() {
    let home = Home::new().with("pleat.toml", "[models.\"gpt-4o\"]\ninput = 2\noutput = 8\ncache_read = 0.5");
    let hello = |model: &str| json!({"model": model, "messages": [{"role": "user", "content": "Hello"}]});
    let counted = count(&home, &hello("gpt-4o"), &[]);
    assert_eq!([&counted["total"], &counted["window"]], [8, 128_000]);
    assert_eq!(counted["cost_usd"], json!({"cold": 0.000016, "cached": 0.000004}));
    assert_eq!(count(&home, &hello("gpt-5"), &[])["total"], 7);
    let with_tool = count(&home, &Agent::new(Api::Messages).request(), &["--model", "claude-haiku-4-5"]);
    assert!(
        (500..560).contains(&with_tool["sections"]["tools"].as_u64().unwrap()),
        "the hidden preamble is part of the tools"
    );
    let run = json!({"model": "gpt-4o", "messages": [{"role": "user", "content": "a".repeat(100_000)}]});
    assert_eq!(count(&home, &run, &[])["sections"]["newest"], 12_500);
}

#[test]
fn an_open_model_s_every_token_is_given_to_its_section() {
    let mut request = Agent::new(Api::Chat).say("Fine").user("日本🙂").request();
    request["messages"][1]["content"] = "Go".into();
    let home = with_open_model(Home::new());
    let counted = count(&home, &request, &["--tokenizer", "open"]);
    let sections = ["tools", "system", "user", "assistant", "newest", "framing"]
        .map(|name| counted["sections"][name].as_u64().unwrap());
    assert_eq!((sections, &counted["exact"]), ([13, 11, 2, 4, 3, 17], &json!(true)));

    let provider = Provider::new(None, |_, wire| wire.json(200, &json!({})));
    let pleat = Pleat::at(home, &["--upstream", &provider.url, "--tokenizer", "open"]);
    request["tools"] = Value::Null;
    eventually("the proxy counts with it", || pleat.ok(Api::Chat, &request).number("x-pleat-tokens-sent") == 37);
}

#[test]
fn offline_the_count_is_an_estimate_and_says_so() {
    let request = json!({"model": "some-lab/some-model", "messages": [{"role": "user", "content": "hi"}]}).to_string();
    let ran = finish(&mut Home::new().command(&["count", "-"]), request.as_bytes());
    assert_has(&(ran.out + &ran.err), &["Estimated with", "HF_HUB_OFFLINE", "unpriced"]);
}

#[test]
fn two_requests_show_what_was_added_and_where_the_prefix_differs() {
    let mut agent = Agent::after(Api::Chat, 2, 100);
    let (first, longer) = (agent.request(), agent.step(100).request());
    agent.history[3]["content"] = words(1, 100).replace("1004", "CHANGED").into();
    let home =
        Home::new().with("a", first.to_string()).with("b", longer.to_string()).with("c", agent.request().to_string());
    assert_has(&home.run(&["count", "a", "b"]).out, &["larger than the first", "begins with all of the first"]);
    assert_has(&home.run(&["count", "a", "c"]).out, &["first differs in messages[3]", "1004", "CHANGED"]);
    assert_has(&home.run(&["count", "b", "a"]).out, &["smaller than the first", "It ends before messages[6]"]);
    assert_has(&home.run(&["count", "a", "a"]).out, &["is the same size as the first"]);
}

#[test]
fn the_provider_s_text_around_the_tools_is_shown_and_is_part_of_the_shared_prefix() {
    let request = |said: &str| {
        let tools = json!([{"name": "read", "input_schema": {}}]);
        json!({"model": "claude-sonnet-4-5", "tools": tools, "messages": [{"role": "user", "content": said}]})
            .to_string()
    };
    let home = Home::new().with("a", request("one")).with("b", request("two"));
    assert_has(&home.run(&["count", "a"]).out, &["(overhead)  498"]);
    let count = home.run(&["count", "a", "b", "--json"]).json();
    assert_eq!(count["difference"]["shared_prefix"], count["sections"]["tools"]);
}

#[test]
fn a_file_that_is_not_a_request_says_where_and_what_was_expected() {
    let cases: [(&str, &[&str]); 5] = [
        ("", &["is empty"]),
        ("{\"messages\": [\n{\"role\" \"user\"}]}", &["line 2, column 9"]),
        ("{\"choices\": []}", &["`messages`", "`input`"]),
        ("{\"messages\": [{\"text\": \"hi\"}]}", &["`role`", "messages[0]"]),
        ("{\"messages\":\n[]} ]", &["the end of the request", "line 2"]),
    ];
    for (file, parts) in cases {
        Home::new().with("f.json", file).run(&["count", "f.json"]).fails_with(&[&["f.json"], parts].concat());
    }
}

#[test]
fn the_catalogue_resolves_names_tells_its_sources_and_can_be_refreshed() {
    let home =
        Home::new().with("pleat.toml", "[models.\"gpt-4o-mini\"]\nwindow = 9000").with("junk.json", "{\"a\": 1}");
    for name in ["claude-sonnet-4-5-20991231", "anthropic/claude-sonnet-4.5", "Claude-Sonnet-4-5[1m]"] {
        assert_has(&home.run(&["models", name]).out, &["200,000 tokens", "from the catalogue of 20", "$3.75"]);
    }
    let mini = home.run(&["models", "gpt-4o-mini", "--json"]).json();
    assert_eq!([&mini[0]["window"]["source"], &mini[0]["prices"]["source"]], ["config", "catalogue"]);
    home.run(&["models", "brand-new"]).fails_with(&["no price and no window", "pleat models update"]);
    home.run(&["models", "GTP-5-mini"]).fails_with(&["Similar names: gpt-5-mini"]);
    home.run(&["models", "sonnet-4-5"]).fails_with(&["Similar names: claude-sonnet-4-5, "]);
    home.run(&["models", "update", "junk.json"]).fails_with(&["unchanged", "junk.json"]);
    let source =
        Provider::raw(|_, wire| wire.json(200, &json!({"brand-new": {"mode": "chat", "max_input_tokens": 4242}})));
    assert_has(&home.run(&["models", "update", &source.url]).out, &["Saved 1 model"]);
    assert_has(&home.run(&["models", "brand-new"]).out, &["4,242 tokens"]);
}

#[test]
fn an_image_costs_by_the_model_s_version_and_the_detail_that_is_asked_for() {
    let tokens = |model: &str, detail: &str| {
        let image = json!({"type": "image_url", "image_url": {"url": format!("data:image/png;base64,{}", png(4000, 4000, 100)), "detail": detail}});
        let request = json!({"model": model, "messages": [{"role": "user", "content": [image]}]});
        count(&Home::new(), &request, &[])["sections"]["attachments"].take()
    };
    let asked = [
        ("gpt-5.1", "auto"),
        ("gpt-5.4", "auto"),
        ("gpt-5.4", "original"),
        ("gpt-5.5", "auto"),
        ("gpt-6.2-sol", "auto"),
        ("gpt-6.2-sol", "low"),
    ];
    assert_eq!(asked.map(|(model, detail)| tokens(model, detail)), [630, 3000, 12_000, 12_000, 18_750, 308]);
}

#[test]
fn a_template_that_reads_thinking_gets_it() {
    let template = "{% for it in messages %}{% if it.content and it.thinking and it.tool_calls %}{{ raise_exception('both') }}{% endif %}\
                    <s>{{ it.thinking or '' }}{{ it.content }}{% endfor %}";
    let home = with_open_model(Home::new()).with("open/chat_template.jinja", template);
    let mut request = Agent::after(Api::Chat, 1, 5).request();
    request["messages"][2]["reasoning_content"] = "Let me look.".into();
    for (words, is_exact) in [("", true), ("Looking.", false)] {
        request["messages"][2]["content"] = words.into();
        let counted = count(&home, &request, &["--tokenizer", "open"]);
        assert_eq!([&counted["sections"]["reasoning"], &counted["exact"]], [&json!(12), &json!(is_exact)]);
    }
}
