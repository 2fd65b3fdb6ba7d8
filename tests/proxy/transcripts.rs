//! What the lab and `pleat count` make of the files that people have.

use std::io::Write;

use crate::support::*;

const PRICES: &str = "[models.m]\nwindow = 200000\ninput = 10\noutput = 100\ncache_read = 1\ncache_write = 20";

fn home() -> Home {
    Home::new().with("pleat.toml", PRICES)
}

fn uncut(home: &Home, path: &str) -> Ran {
    home.run(&["compare", path, "--strategy", "fold", "--trigger", "off", "--json"])
}

fn steps_of_each(result: &Value) -> Vec<u64> {
    result["conversations"].as_array().unwrap().iter().map(|it| it["steps"].as_u64().unwrap()).collect()
}

#[test]
fn each_harness_s_file_gives_its_steps_its_bill_and_a_valid_last_request() {
    let files = [
        ("pi.jsonl", 3, Some(0.028)),
        ("gemini-cli.jsonl", 2, Some(0.015)),
        ("atif.json", 2, Some(0.016)),
        ("swe-agent.traj", 2, None),
        ("opencode.json", 2, Some(0.016)),
        ("cline.json", 2, Some(0.015)),
        ("qwen-code.jsonl", 2, Some(0.015)),
    ];
    for (name, steps, usd) in files {
        let saved = std::fs::read_to_string(fixture(name)).unwrap();
        let home = home().with(name, format!("\u{feff}{}", saved.replace('\n', "\r\n")));
        let result = uncut(&home, name).json()["results"][0].take();
        assert_eq!((steps_of_each(&result), result["recorded_usd"].as_f64()), (vec![steps], usd), "{name}");
        let request = home.run(&["compact", name]).json();
        assert_has(&request.to_string(), &["Rename the flag.", "src/flags.rs", "pub verbose: bool,"]);
        match request["contents"].as_array() {
            Some(contents) => assert_eq!((contents.len(), request.as_object().unwrap().len()), (3, 2), "{request}"),
            None => assert_eq!(defect(&request, &turns(&request)), None, "{name}"),
        }
        assert!(home.run(&["count", name, "--json"]).json()["total"].as_u64().unwrap() > 20);
    }
}

#[test]
fn a_bare_list_a_log_and_zstd_hold_the_same_conversation_as_its_last_request() {
    for api in APIS {
        let mut agent = Agent::new(api);
        let log: String = (0..4).map(|_| format!("{}\n", json!({"request": agent.step(50).request()}))).collect();
        let home = home()
            .with("list.json", format!("{:#}", json!(agent.history)))
            .with("log.jsonl.zst", zstd::encode_all(log.as_bytes(), 1).unwrap());
        for name in ["list.json", "log.jsonl.zst"] {
            assert_eq!(steps_of_each(&uncut(&home, name).json()["results"][0]), [4], "{api:?} {name}");
        }
    }
}

#[test]
fn a_fork_and_a_repeated_record_count_once_and_a_subagent_counts() {
    let mut main = Session::new("main", "m");
    main.steps(5, 100);
    let (mut fork, mut subagent) = (main.fork("fork"), Session::new("sub", "m"));
    subagent.steps(4, 70).records.iter_mut().for_each(|record| record["isSidechain"] = true.into());
    let home = home()
        .with("all/main.jsonl", main.steps(3, 100).file().repeat(2))
        .with("all/main/subagents/agent-1.jsonl", subagent.file())
        .with("all/main/subagents/agent-1.meta.json", r#"{"agentType": "Explore"}"#)
        .with("all/sessions-index.json", r#"{"entries": []}"#)
        .with("all/notes.txt", "Mine.")
        .with("all/other.jsonl", fork.steps(2, 200).file());
    let all = uncut(&home, "all").json();
    assert_eq!(steps_of_each(&all["results"][0]), [4, 8, 2]);
    assert_eq!(all["repeated_steps"], 5);
    let skipped: Vec<&Value> = all["skipped"].as_array().unwrap().iter().map(|it| &it["path"]).collect();
    assert_eq!(skipped, ["all/notes.txt"]);
}

#[test]
fn a_queued_message_is_the_user_s_and_a_torn_line_costs_that_line() {
    let mut session = Session::new("main", "m");
    session.steps(2, 100).add("attachment", Value::Null)["attachment"] =
        json!({"type": "queued_command", "prompt": "Keep the old name too."});
    let file = session.steps(2, 100).file().replacen('\n', "\n{\"type\":\"assis\n", 1);
    let home = home().with("main.jsonl", file);
    let ran = uncut(&home, "main.jsonl");
    assert_eq!(steps_of_each(&ran.json()["results"][0]), [4]);
    assert_has(&ran.err, &["line 2 of main.jsonl"]);
    assert_has(&said_by("user", &home.run(&["compact", "main.jsonl"]).json()), &["Keep the old name too."]);
}

#[test]
fn recorded_usage_gives_the_window_the_prices_the_pauses_and_what_the_file_leaves_out() {
    let mut session = Session::new("main", "m");
    session.steps(12, 3000).pause(3600).steps(3, 3000);
    let home = home().with("main.jsonl", session.file());
    let results = home.run(&["compare", "main.jsonl", "--strategy", "fold", "--json", "--steps", "steps"]).json();
    let [by_window, by_cost] = [0, 1].map(|index| &results["results"][index]);
    assert_eq!([&by_window["trigger"], &by_cost["trigger"]], ["window", "cost"]);
    // The last prompts before the pause and after it are written once each, and all others are read once.
    let prompt = |step: u64| UNRECORDED + 20 + step * 3030;
    let read: u64 = (0..14).filter(|&step| step != 11).map(prompt).sum();
    let billed = ((prompt(11) + prompt(14)) * 20 + read + 15 * 30 * 100) as f64 / 1e6;
    assert_dollars(by_window["recorded_usd"].as_f64().unwrap(), billed);
    assert_dollars(by_window["usd"].as_f64().unwrap(), billed);
    assert!(by_window["cuts"] == 0 && by_cost["cost"].as_f64().unwrap() < 0.9, "{by_cost}");

    let steps: Vec<Value> = home.contents("steps").lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let cut = steps.iter().find(|step| step["cut"] == true).unwrap();
    assert_eq!([&cut["step"], &cut["cached"], &cut["window"]], [13, 0, 200_000], "it cuts as the cache has expired");
    assert!(cut["sent"].as_u64().unwrap() > UNRECORDED + 10_000, "{cut}");
    assert_eq!(home.run(&["count", "main.jsonl", "--json"]).json()["total"], prompt(14));

    let forced = home.run(&["compare", "main.jsonl", "--strategy", "fold", "--window", "30k", "--json"]).json();
    assert!(forced["results"].as_array().unwrap().len() == 1 && forced["results"][0]["cuts"].as_u64().unwrap() > 2);
}

#[test]
fn transcripts_and_gzip_are_read_and_a_damaged_file_is_named_and_skipped() {
    let read = |name| std::fs::read_to_string(fixture(name)).unwrap();
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(Agent::after(Api::Chat, 5, 10).request().to_string().as_bytes()).unwrap();
    let home = Home::new()
        .with(
            "all/a/Claude.JSONL",
            format!("\u{feff}{}{{\"type\":\"us", read("claude-code.jsonl").replace('\n', "\r\n")),
        )
        .with("all/codex.jsonl", read("codex.jsonl"))
        .with("all/damaged.json", "{\"messages\": [")
        .with("all/request.json.gz", gzip.finish().unwrap());
    let ran = home.run(&[
        "compare",
        "all",
        "--strategy",
        "drop",
        "--trigger",
        "window,off",
        "--json",
        "--html",
        "out/page.html",
    ]);
    assert_has(&ran.err, &["skipped", "damaged.json", "line 1"]);
    let conversations = ran.json()["results"][1]["conversations"].take();
    let steps: Vec<u64> = conversations.as_array().unwrap().iter().map(|it| it["steps"].as_u64().unwrap()).collect();
    assert_eq!(steps, [3, 1, 4, 1, 5]);
    assert!(!home.contents("out").contains("http"), "the page loads nothing");
    home.run(&["compare", "all/damaged.json"]).fails_with(&["no conversation"]);
    home.run(&["compare", "nowhere"]).fails_with(&["nowhere"]);
}

#[test]
fn a_call_that_was_broken_off_gets_a_result() {
    for (kinds, call) in [(["message"; 2], "toolCall"), (["user", "assistant"], "tool_use")] {
        let call = json!([{"type": call, "id": "c", "name": "read", "input": {}, "arguments": {}}]);
        let contents = [json!("Read it."), call, json!("Stop that."), json!("Stopped.")];
        let record = |(index, content): (usize, &Value)| {
            let message = json!({"role": (["user", "assistant"][index % 2]), "model": "m", "content": content});
            format!("{}\n", json!({"type": kinds[index % 2], "message": message}))
        };
        let home = home().with("s.jsonl", contents.iter().enumerate().map(record).collect::<String>());
        let request = home.run(&["compact", "s.jsonl"]).json();
        assert_eq!((defect(&request, &turns(&request)), turns(&request).len()), (None, 4), "{request}");
    }
}

#[test]
fn a_harness_s_own_compaction_starts_a_conversation_in_opencode_and_qwen_code() {
    let mut export: Value = serde_json::from_str(&std::fs::read_to_string(fixture("opencode.json")).unwrap()).unwrap();
    let said = |id: &str, text: &str, info: Value| {
        let mut message = json!({"info": info, "parts": [{"type": "text", "text": text}]});
        (message["info"]["id"], message["info"]["role"]) = (id.into(), "assistant".into());
        message
    };
    export["messages"].as_array_mut().unwrap().extend([
        json!({"info": {"id": "msg_4", "role": "user"}, "parts": [{"type": "text", "text": "Call it loud."}]}),
        json!({"info": {"id": "msg_5", "role": "user"}, "parts": [{"type": "compaction", "tail_start_id": "msg_4"}]}),
        said("msg_6", "The story so far.", json!({"parentID": "msg_5", "summary": true, "finish": "stop"})),
        said("msg_7", "Renamed.", json!({})),
    ]);
    let turns = json!([
        {"role": "user", "parts": [{"text": "The story so far."}]},
        {"role": "model", "parts": [{"text": "Understood."}]},
    ]);
    let chat = [
        json!({"uuid": "7", "parentUuid": "6", "type": "system", "systemPayload": {"compressedHistory": turns}}),
        json!({"uuid": "8", "parentUuid": "7", "type": "user", "message": {"parts": [{"text": "Call it loud."}]}}),
        json!({"uuid": "9", "parentUuid": "8", "type": "assistant", "message": {"parts": [{"text": "Renamed."}]}}),
    ];
    let chat =
        std::fs::read_to_string(fixture("qwen-code.jsonl")).unwrap() + &chat.map(|it| format!("{it}\n")).concat();
    let home = home().with("export.json", export.to_string()).with("chat.jsonl", chat);
    for (name, steps) in [("export.json", [3, 1]), ("chat.jsonl", [2, 1])] {
        assert_eq!(steps_of_each(&uncut(&home, name).json()["results"][0]), steps, "{name}");
        let last = home.run(&["compact", name]).out;
        assert_has(&last, &["The story so far.", "Call it loud."]);
        assert!(!last.contains("src/flags.rs"), "{last}");
    }
}

#[test]
fn the_results_of_cline_s_extension_are_cut_and_the_user_s_words_are_not() {
    let user = |texts: &[&str]| {
        let texts = texts.iter().chain(&["<environment_details>\n# Current Mode\nACT MODE\n</environment_details>"]);
        json!({"role": "user", "content": texts.map(|text| json!({"type": "text", "text": text})).collect::<Value>(), "ts": 1})
    };
    let mut history = vec![user(&["<task>\nNever touch the index.\n</task>"])];
    for step in 0..20 {
        let call = format!("<read_file>\n<path>src/file_{step}.rs</path>\n</read_file>");
        history.push(
            json!({"role": "assistant", "content": [{"type": "text", "text": call}], "modelInfo": {"modelId": "m"}}),
        );
        history.push(user(&[&format!("[read_file for 'src/file_{step}.rs'] Result:"), &words(step, 600)]));
    }
    let home = home()
        .with("tasks/1/api_conversation_history.json", json!(history).to_string())
        .with("tasks/2/api_conversation_history.json", json!(history[..5]).to_string().replace("index", "cache"))
        .with("tasks/1/ui_messages.json", r#"[{"ts": 1, "type": "say"}]"#);
    let ran = home.run(&["compare", "tasks", "--strategy", "fold", "--window", "6000", "--json"]);
    let result = ran.json()["results"][0].take();
    assert_eq!((steps_of_each(&result), &*ran.err), (vec![20, 2], ""));
    assert_eq!(result["conversations"][1]["name"], "2/api_conversation_history");
    assert!(result["cuts"].as_u64().unwrap() > 1 && result["failed"] == 0 && result["instructions"] == 1.0, "{result}");
}

#[test]
fn a_format_that_is_not_read_is_called_that_and_only_an_unanswered_prompt_has_no_reply() {
    let unread = [
        json!({"messages": [{"type": "human", "text": "Hello."}, {"type": "ai", "text": "Hello."}]}),
        json!([{"role": "user", "content": "Hello."}, {"role": "bot", "content": "Hello."}]),
        json!({"history": [{"message": {"role": "user", "content": "Hello."}}]}),
        json!({"type": "user", "message": {"body": "Hello."}}),
    ];
    for file in unread {
        let ran = home().with("chat.json", file.to_string()).run(&["compare", "chat.json"]);
        ran.fails_with(&["a format that pleat does not read", "OpenCode"]);
    }
    let unanswered = home().with("chat.json", Agent::new(Api::Chat).request().to_string());
    unanswered.run(&["compare", "chat.json"]).fails_with(&["no model reply"]);
}

#[test]
fn a_transcript_that_was_recorded_behind_pleat_gives_the_figures_of_one_that_was_not() {
    let session = |cuts: &[u64]| {
        let mut session = Session::new("main", "m");
        session.steps(20, 3000);
        for &kept in cuts {
            session.cut_to(kept).steps(8, 3000).pause(3600).steps(4, 3000);
        }
        session.file()
    };
    let home = home().with("plain.jsonl", session(&[u64::MAX; 2])).with("behind.jsonl", session(&[19_000; 2]));
    let compare =
        |home: &Home, name| home.run(&["compare", name, "--strategy", "fold", "--trigger", "cost", "--json"]).json();
    let [plain, behind] = ["plain.jsonl", "behind.jsonl"].map(|name| compare(&home, name));
    assert_eq!(
        (&plain["recorded_behind_pleat"], &behind["recorded_behind_pleat"][0]["steps_left_out"]),
        (&json!([]), &json!(0))
    );
    let ratio = |name: &str| behind["results"][0][name].as_f64().unwrap() / plain["results"][0][name].as_f64().unwrap();
    assert!(ratio("recorded_usd") < 0.75, "the real bill stays");
    for name in ["uncut_usd", "usd", "cuts"] {
        assert!((ratio(name) - 1.0).abs() < 0.01, "{name}: {}", ratio(name));
    }

    // Without pleat, the last 14 steps would have been too large for this window.
    let home = home.with("pleat.toml", PRICES.replace("200000", "100000"));
    assert_eq!(compare(&home, "behind.jsonl")["results"][0]["steps"], 30);
    assert_has(&home.run(&["compare", "behind.jsonl"]).out, &["already cut, probably by pleat", "leave out 14 steps"]);
}

#[test]
fn what_gemini_cli_trims_by_itself_is_not_taken_for_a_cut_of_pleat_s() {
    let is_recognised = |kept: u64| {
        let mut messages = vec![json!({"id": "u", "type": "user", "content": TASK})];
        for step in 0..24 {
            let history = if step < 22 { step * 3000 } else { kept + (step - 22) * 3000 };
            let call = json!({"name": "read_file", "args": {}, "result": words(step as usize, 3000)});
            let tokens = json!({"input": 8000 + history, "output": 20, "cached": 8000});
            messages.push(
                json!({"id": step.to_string(), "type": "gemini", "model": "m", "tokens": tokens, "toolCalls": [call]}),
            );
        }
        let home = home().with("chat.json", json!({"sessionId": "s", "messages": messages}).to_string());
        uncut(&home, "chat.json").json()["recorded_behind_pleat"] != json!([])
    };
    assert_eq!([34_000, 19_000].map(is_recognised), [false, true]);
}
