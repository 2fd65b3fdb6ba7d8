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
