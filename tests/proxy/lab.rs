//! `pleat compare`, strategies of one's own, the cost trigger, and `fold`.

use std::io::Write;

use crate::support::*;

/// Reads a constant early on, wanders through much else, and then edits the line that it read.
fn forgetful_task(api: Api) -> Agent {
    let (mut agent, line) =
        (Agent::after(api, 2, 400), "pub const RETRY_LIMIT_MS: u64 = 2500; // tuned for the slow link");
    agent.calls(&[(json!({"path": "src/net.rs"}), format!("{}{line}\n{}", words(90, 400), words(91, 400)).into())]);
    for _ in 0..25 {
        agent.step(400);
    }
    agent.say("RETRY_LIMIT_MS in src/net.rs looks too low.").user("Raise RETRY_LIMIT_MS, then.").step(3000).step(400);
    agent.calls(&[(json!({"path": "src/net.rs", "old": line}), "Edited.".into())]);
    agent
}

#[test]
fn fold_keeps_the_line_that_is_needed_under_its_call_where_the_baselines_lose_it() {
    let home = Home::new().with("task.json", forgetful_task(Api::Chat).request().to_string());
    let results = home.run(&["compare", "task.json", "--window", "6000", "--json"]).json()["results"].take();
    let misquoted: Vec<bool> = results.as_array().unwrap().iter().map(|result| result["misquoted"] != 0.0).collect();
    assert_eq!(misquoted, [false, true, true, true], "fold, truncate, mask, drop");

    let provider = Strict::new(6000).start();
    let mut agent = forgetful_task(Api::Chat);
    agent.history.truncate(agent.history.len() - 2);
    let sent =
        [(); 2].map(|()| Pleat::new(&provider, &[]).ok(Api::Chat, &agent.request())).map(|_| provider.last().json());
    assert_eq!(provider.posts()[0].body, provider.posts()[1].body, "fold is deterministic");
    let turns = turns(&sent[0]);
    let kept =
        turns.iter().position(|turn| turn.role == "tool" && turn.text.contains("RETRY_LIMIT_MS: u64 = 2500")).unwrap();
    assert_has(&turns[kept - 1].calls[0].1, &["src/net.rs"]);
    assert_has(&sent[0].to_string(), &["Files only read, latest first: src/file_"]);
}

#[test]
fn the_lab_makes_the_same_cuts_as_the_server_and_reads_what_it_recorded() {
    for api in APIS {
        let provider = Strict::new(5000).start();
        let (pleat, mut agent) =
            (Pleat::new(&provider, &["--record", "saved", "--cache-marks", "off"]), Agent::new(api));
        agent.frame["api_key"] = "sk-secret-in-body".into();
        pleat.ok(api, &agent.request());
        for _ in 0..30 {
            pleat.ok(api, &agent.step(300).request());
        }
        let result =
            pleat.home.run(&["compare", "saved", "--strategy", "fold", "--window", "5000", "--json"]).json()["results"]
                [0]
            .take();
        assert_eq!(
            [&result["steps"], &result["failed"], &result["instructions"]],
            [&json!(30), &json!(0), &json!(1.0)]
        );
        assert!(result["cuts"].as_u64().unwrap().abs_diff(pleat.cuts() as u64) <= 1 && pleat.cuts() >= 3);
        assert!(!pleat.home.contents("saved").contains("sk-secret"));
    }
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
fn the_cost_trigger_cuts_without_a_window_once_that_pays() {
    let provider = Strict::new(1_000_000).start();
    let pleat = Pleat::new(&provider, &["--trigger", "cost"]);
    let mut agent = Agent::after(Api::Chat, 30, 1200);
    let first_cut = (1..40).find(|_| {
        pleat.ok(Api::Chat, &agent.step(10).request());
        pleat.cuts() == 1
    });
    // Carrying 17,500 tokens at $0.30 matches 1.6 rewrites of 19,000 at $3.45 after twenty requests.
    assert!((18..=22).contains(&first_cut.unwrap()), "{first_cut:?}");
    assert!(size(&provider.last().json()) < 20_000 && pleat.total()["saved_usd"].as_f64().unwrap() < 0.0);
    for _ in 0..20 {
        pleat.ok(Api::Chat, &agent.step(10).request());
    }
    assert!(pleat.cuts() == 1 && pleat.total()["saved_usd"].as_f64().unwrap() > 0.0);
}

#[test]
fn the_thresholds_set_when_a_cut_is_due_and_what_it_keeps() {
    let sizes = |flags: &[&str]| {
        let provider = Strict::new(20_000).start();
        let (pleat, mut agent) = (Pleat::new(&provider, flags), Agent::new(Api::Chat));
        while pleat.cuts() == 0 {
            pleat.ok(Api::Chat, &agent.step(500).request());
        }
        [size(&agent.request()), size(&provider.last().json())].map(|tokens| (tokens + 1000) / 2000 * 2000)
    };
    assert_eq!(sizes(&[]), [16_000, 8000]);
    assert_eq!(sizes(&["--cut-at", "60%", "--cut-to", "20"]), [12_000, 4000]);
    assert_eq!(sizes(&["--trigger", "cost", "--keep", "2k"])[1], 2000);
    Home::new().run(&["serve", "--cut-to", "70"]).fails_with(&["--cut-to", "at most 60", "--cut-at"]);
}

#[test]
fn the_lab_counts_the_user_s_words_in_results_and_tells_how_a_cut_reads() {
    let mut agent = Agent::new(Api::Chat);
    agent.tool = "edit";
    agent.calls(&[(json!({"path": "src/main.rs"}), "The user doesn't want to proceed with this tool use.".into())]);
    agent.tool = "read";
    agent.say("Shall I read on?").user("Yes.");
    (0..12).for_each(|_| _ = agent.step(300));
    let gaps = json!([{"from": 1, "to": 4, "note": ["Gone."]}, {"from": 5, "to": 15, "note": ["Gone."]}]);
    let plan = json!({"version": 1, "gaps": gaps, "edits": [{"item": 15, "part": 1, "text": ["forged"]}]});
    let home = Home::new().with("task.json", agent.request().to_string()).with("plan", plan.to_string());
    let flags = ["--strategy", "fold", "--strategy", "exec:cat plan", "--window", "4500", "--json"];
    let results = home.run(&[&["compare", "task.json"], &flags[..]].concat()).json()["results"].take();
    for name in ["forged", "voiced", "untraced", "unanswered"] {
        assert!(results[0][name] == 0.0 && results[1][name].as_f64().unwrap() > 0.0, "{name}: {results}");
    }
    assert!(results[0]["instructions"] == 1.0 && results[1]["instructions"].as_f64().unwrap() < 1.0);
    assert_eq!(results[1]["markers"], 3);
}

#[test]
fn the_cost_trigger_cuts_at_once_when_the_cache_has_expired() {
    let pleat = Pleat::new(&Strict::new(1_000_000).start(), &["--trigger", "cost"]);
    let mut agent = Agent::after(Api::Chat, 30, 1200);
    agent.frame["prompt_cache_options"] = json!({"ttl": "1s"});
    pleat.ok(Api::Chat, &agent.request());
    std::thread::sleep(std::time::Duration::from_millis(1100));
    pleat.ok(Api::Chat, &agent.step(10).request());
    assert_eq!(pleat.metric("pleat_cuts_total", &[("reason", "cost")]), 1.0);
}

#[cfg(unix)]
#[test]
fn an_own_strategy_runs_only_when_a_cut_is_due_and_a_bad_plan_names_its_rule() {
    let gap = |from: u32, to: u32, note: Value| {
        json!({"version": 1, "gaps": [{"from": from, "to": to, "note": note}]}).to_string()
    };
    let edit = |version: u32, item: u32| {
        json!({"version": version, "edits": [{"item": item, "part": 0, "text": ["x"]}]}).to_string()
    };
    let scripts = [
        (format!("echo '{}'", gap(1, 39, json!(["MY NOTE"]))), ""),
        (format!("echo '{}'", gap(2, 39, json!(["x"]))), "a call must stay with its results"),
        (format!("echo '{}'", gap(1, 39, json!([" "]))), "nothing may become blank"),
        (
            format!("echo '{}'", gap(1, 39, json!([{"item": 2, "part": 0, "start": 0, "end": 9}]))),
            "a note only the assistant",
        ),
        (format!("echo '{}'", edit(1, 0)), "instructions must stay word for word"),
        (format!("echo '{}'", edit(1, 2)), "too_large"),
        ("echo '{\"version\": 3}'".to_owned(), "version 3"),
        (format!("echo '{}'", json!({"version": 2, "drop": Vec::from_iter(0..19), "note": ["MY NOTE"]})), ""),
        (format!("echo '{}'", json!({"version": 2, "drop": [19]})), "step 19 is not"),
        (format!("echo '{}'", edit(2, 1)), "item 1 part 0 is not"),
        ("echo nonsense".to_owned(), "it must print"),
        ("exit 3".to_owned(), "exit status: 3"),
        ("sleep 600".to_owned(), "no plan within"),
    ];
    for (script, complaint) in scripts {
        let (provider, home) =
            (Strict::new(3000).start(), Home::new().with("own.sh", format!("cat > question\n{script}")));
        let pleat =
            Pleat::at(home, &["--upstream", &provider.url, "--strategy", "exec:sh own.sh", "--strategy-timeout", "3s"]);
        pleat.ok(Api::Chat, &Agent::after(Api::Chat, 1, 300).request());
        assert!(!pleat.home.path("question").exists());
        pleat.ok(Api::Chat, &Agent::after(Api::Chat, 20, 300).request());
        let question: Value = serde_json::from_str(&pleat.home.contents("question")).unwrap();
        assert_eq!(
            [&question["version"], &question["items"][0]["protected"], &question["steps"][0]["from"]],
            [&json!(1), &json!(true), &json!(1)]
        );
        eventually(complaint, || pleat.log().contains(complaint));
        let speaker = if script.contains("\"drop\"") { "user" } else { "assistant" };
        assert_eq!(said_by(speaker, &provider.last().json()).contains("MY NOTE"), complaint.is_empty());
    }
}

#[test]
fn a_header_picks_among_the_configured_strategies_and_never_a_command() {
    let provider = Strict::new(3000).start();
    let pleat = Pleat::configured(&provider, "upstream = 'URL'\n[strategies]\nbaseline = 'mask'");
    let request = Agent::after(Api::Chat, 20, 300).request().to_string();
    let with = |strategy| pleat.call(Api::Chat.target(), &[("x-pleat-strategy", strategy)], &request);
    assert_has(&with("exec:touch hacked").text(), &["x-pleat-strategy", "baseline"]);
    assert_eq!([with("baseline").status(), with("drop").status()], [200, 200]);
    assert_ne!(provider.posts()[0].body, provider.posts()[1].body, "two runs of one task do not share their cuts");
    let rows = pleat.report(&["--by", "strategy"])["rows"].take();
    let names: std::collections::BTreeSet<_> =
        rows.as_array().unwrap().iter().map(|row| row["name"].as_str()).collect();
    assert_eq!(Vec::from_iter(names), [Some("baseline"), Some("drop")]);
}

#[test]
fn the_demo_runs_without_a_key() {
    let demo = Home::new().run(&["demo"]);
    assert_has(&demo.out, &["steady-agent", "cuts, cost $", "it saved about", "could have saved", "in cache misses"]);
    assert_eq!(demo.err, "");
}

#[test]
fn a_recording_grows_in_place_and_is_always_the_latest_request() {
    use std::os::unix::fs::MetadataExt;
    let provider = Provider::easy();
    let (pleat, mut agent) = (Pleat::new(&provider, &["--record", "saved"]), Agent::after(Api::Messages, 3, 50));
    let mut files = Vec::new();
    for step in 0..12 {
        if step == 8 {
            agent.frame["system"] = "Be quick.".into();
        }
        let request = agent.step(50).request();
        let name = format!("saved/{}.json", pleat.ok(Api::Messages, &request).header("x-pleat-conversation").unwrap());
        let saved: Value = serde_json::from_slice(&std::fs::read(pleat.home.path(&name)).unwrap()).unwrap();
        assert_eq!(
            [&saved["request"]["messages"], &saved["request"]["system"]],
            [&request["messages"], &request["system"]]
        );
        files.push(pleat.home.path(&name).metadata().unwrap().ino());
    }
    files.dedup();
    assert_eq!(files.len(), 2, "only the new system prompt takes a new file");
}
