//! `pleat compare`, strategies of one's own, the cost trigger, and `fold`.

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
fn fold_keeps_the_place_of_a_rare_name_for_as_long_as_the_user_s_request_for_it_is_open() {
    let mut agent = Agent::new(Api::Chat);
    agent.say("What for?").user("Find out what retry_limit is.");
    agent.calls(&[(
        json!({"path": "a.txt"}),
        format!("{}retry_limit is 2500\n{}", words(90, 400), words(91, 400)).into(),
    )]);
    (0..25).for_each(|_| _ = agent.step(400));
    let home = Home::new().with("task.json", agent.request().to_string());
    assert_has(&home.run(&["compact", "task.json", "--window", "6000"]).out, &["retry_limit is 2500"]);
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
fn the_cost_trigger_cuts_without_a_window_once_that_pays() {
    let provider = Strict::new(1_000_000).start();
    let pleat = Pleat::new(&provider, &["--trigger", "cost"]);
    let mut agent = Agent::after(Api::Chat, 30, 1200);
    let first_cut = (1..70).find(|_| {
        pleat.ok(Api::Chat, &agent.step(10).request());
        pleat.cuts() == 1
    });
    // Carrying 17,500 tokens at $0.30 matches 4.2 rewrites of 19,000 at $3.45 after about fifty requests.
    assert!((47..=55).contains(&first_cut.unwrap()), "{first_cut:?}");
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
    let home = Home::new().with("task.json", agent.request().to_string());
    let result =
        home.run(&["compare", "task.json", "--strategy", "fold", "--window", "4500", "--json"]).json()["results"][0]
            .take();
    for name in ["forged", "voiced", "untraced", "unanswered"] {
        assert_eq!(result[name], 0.0, "{name}: {result}");
    }
    assert!(result["instructions"] == 1.0 && result["markers"].as_f64().unwrap() > 0.0, "{result}");
}

#[test]
fn the_cost_trigger_cuts_at_once_when_the_cache_has_expired() {
    let pleat = Pleat::with_clock(&Strict::new(1_000_000).start(), &["--trigger", "cost"]);
    let mut agent = Agent::after(Api::Chat, 30, 1200);
    agent.frame["prompt_cache_options"] = json!({"ttl": "30m"});
    pleat.ok(Api::Chat, &agent.request());
    pleat.home.move_clock(31 * 60);
    pleat.ok(Api::Chat, &agent.step(10).request());
    assert_eq!(pleat.metric("pleat_cuts_total", &[("reason", "cost")]), 1.0);
}

#[cfg(unix)]
#[test]
fn an_own_strategy_runs_only_when_a_cut_is_due_and_a_bad_plan_names_its_rule() {
    let prints = |plan: Value| format!("echo '{plan}'");
    let note = |note: Value| prints(json!({"version": 2, "drop": Vec::from_iter(0..19), "note": note}));
    let edit =
        |item: u32, text: &str| prints(json!({"version": 2, "edits": [{"item": item, "part": 0, "text": [text]}]}));
    let scripts = [
        (note(json!(["MY NOTE"])), ""),
        (note(json!([{"item": 2, "part": 0, "start": 0, "end": 9}])), "a note only the assistant"),
        (prints(json!({"version": 2, "drop": [19]})), "step 19, which is not"),
        (edit(2, " "), "is blank; give it some text"),
        (edit(0, "x"), "item 0 part 0, which is not"),
        (edit(1, "x"), "item 1 part 0, which is not"),
        (note(json!(["many words ".repeat(3000)])), "too_large"),
        (prints(json!({"version": 1, "gaps": []})), "printed a plan of version 1, but must print"),
        (format!("{} | gzip", note(json!(["MY NOTE"]))), "is not UTF-8"),
        ("echo nonsense".to_owned(), "the command must print"),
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
        assert_eq!(said_by("user", &provider.last().json()).contains("MY NOTE"), complaint.is_empty());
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
    assert_has(
        &demo.out,
        &[
            "A sample agent",
            "cuts, cost $",
            "pleat saved about",
            "could have saved",
            "in cache misses",
            "Team 'platform' has spent",
            "for client 'script' is used up",
        ],
    );
    assert_eq!(demo.err, "");
}

#[cfg(unix)]
#[test]
fn a_long_recording_grows_out_of_sight_and_is_always_the_latest_request() {
    use std::io::Read;
    use std::os::unix::fs::MetadataExt;
    let provider = Provider::easy();
    let (mut pleat, mut agent) =
        (Pleat::new(&provider, &["--record", "saved"]), Agent::after(Api::Messages, 9, 20_000));
    let mut opened: Vec<(std::fs::File, Vec<u8>)> = Vec::new();
    for step in 0..12 {
        if step == 8 {
            agent.frame["system"] = "Be quick.".into();
        }
        let request = agent.step(50).request();
        let name = format!("saved/{}.json", pleat.ok(Api::Messages, &request).header("x-pleat-conversation").unwrap());
        let bytes = std::fs::read(pleat.home.path(&name)).unwrap();
        let saved: Value = serde_json::from_slice(&bytes).unwrap();
        assert!(saved["request"]["messages"] == request["messages"] && saved["request"]["system"] == request["system"]);
        if let Some((replaced, as_it_was)) = opened.last_mut() {
            let mut now = Vec::new();
            replaced.read_to_end(&mut now).unwrap();
            assert!(now == *as_it_was, "the file that a kill would have left was written to");
        }
        opened.push((std::fs::File::open(pleat.home.path(&name)).unwrap(), bytes));
    }
    let files: std::collections::BTreeSet<u64> =
        opened.iter().map(|(file, _)| file.metadata().unwrap().ino()).collect();
    assert_eq!(files.len(), 2, "the recording and its spare take turns");
    assert_eq!(pleat.home.run(&["compare", "saved", "--json"]).err, "");
    pleat.restart();
    assert_eq!(std::fs::read_dir(pleat.home.path("saved")).unwrap().count(), 1);
}

#[cfg(unix)]
#[test]
fn a_setting_that_failed_or_fell_back_gets_no_credit_and_says_so_everywhere() {
    let home = Home::new()
        .with("task.json", forgetful_task(Api::Chat).request().to_string())
        .with("plan", r#"{"version": 2, "drop": [999]}"#);
    let flags = ["compare", "task.json", "--strategy", "truncate", "--strategy", "exec:cat plan", "--window", "6000"];
    let flags = [&flags[..], &["--trigger", "window,off", "--html", "page.html"]].concat();
    let results = home.run(&[&flags[..], &["--json"]].concat()).json()["results"].take();
    let [sound, unfit, broken] = [0, 1, 2].map(|index| &results[index]);
    assert!(sound["cost"].as_f64().unwrap() != 1.0 && sound["on_frontier"] == true && sound["fallbacks"] == 0);
    assert!(unfit["failed"].as_u64().unwrap() > 10 && broken["fallback_steps"].as_u64().unwrap() > 10);
    for faulty in [unfit, broken] {
        assert_eq!([&faulty["cost"], &faulty["on_frontier"]], [&json!(1.0), &json!(false)]);
    }
    let ran = home.run(&flags);
    assert_has(&ran.err, &["`droppable`", "step 999", "exec:cat plan", "task"]);
    let mut broken_rows = ran.out.lines().filter(|line| line.starts_with("exec:cat plan !"));
    assert!(broken_rows.clone().count() == 6 && broken_rows.all(|row| !row.contains('%')), "{}", ran.out);
    for shown in [ran.out, home.contents("page.html")] {
        assert_has(&shown, &["steps failed", "steps under a fallback"]);
    }
    assert_has(
        &unfit["conversations"][0]["faults"][0].to_string(),
        &["did not fit the window of 6,000", "trigger is off"],
    );
    assert_has(&broken["conversations"][0]["faults"][0].to_string(), &["plan broke a rule"]);
}

#[test]
fn the_median_and_the_interval_show_that_one_long_conversation_made_the_saving() {
    let mut home = Home::new().with("all/long.json", Agent::after(Api::Chat, 120, 400).request().to_string());
    for number in 0..4 {
        let mut short = Agent::new(Api::Chat);
        short.say("Which one?").user(&format!("Number {number}.")).step(400);
        home = home.with(&format!("all/{number}.json"), short.request().to_string());
    }
    let run = || home.run(&["compare", "all", "--strategy", "drop", "--window", "6000", "--json"]).json();
    let result = run()["results"][0].take();
    let (pooled, spread) = (result["cost"].as_f64().unwrap(), &result["spread"]["cost"]);
    assert!(pooled < 0.8 && spread["interval"][0].as_f64().unwrap() <= pooled, "{result}");
    assert_eq!([&spread["median"], &spread["interval"][1]], [1.0, 1.0]);
    assert_eq!(run()["results"][0], result);
}

#[test]
fn the_steps_file_names_what_was_missing() {
    let home = Home::new().with("task.json", forgetful_task(Api::Chat).request().to_string());
    let flags = ["compare", "task.json", "--strategy", "drop", "--window", "6000", "--json", "--steps", "steps.jsonl"];
    let result = home.run(&flags).json()["results"][0].take();
    let steps: Vec<Value> = home.contents("steps.jsonl").lines().map(|it| serde_json::from_str(it).unwrap()).collect();
    assert_eq!(result["steps"], steps.len());
    assert_dollars(steps.iter().map(|step| step["usd"].as_f64().unwrap()).sum(), result["usd"].as_f64().unwrap());
    assert_has(&steps.last().unwrap()["missing"]["lines"].to_string(), &["RETRY_LIMIT_MS: u64 = 2500"]);
}

#[test]
fn each_setting_of_a_strategy_or_a_trigger_can_be_swept_and_served() {
    let mut agent = Agent::new(Api::Chat);
    // `fold` keeps a repeated result only as part of a whole step.
    for _ in 0..30 {
        agent.step(900).calls(&[(json!({"path": "notes.txt"}), words(0, 900).into())]);
    }
    let home = Home::new().with("task.json", agent.request().to_string());
    let sweeps = [
        "--strategy fold --window 20k --set whole-steps=0,8 --set whole-percent=50",
        "--strategy fold --window 20k --set whole-percent=0,50",
        "--strategy truncate --window 20k --set old-result=50,600",
        "--strategy drop --trigger cost --patience 50,200",
    ];
    for sweep in sweeps {
        let flags: Vec<&str> = ["compare", "task.json", "--json"].into_iter().chain(sweep.split(' ')).collect();
        let results = home.run(&flags).json()["results"].take();
        assert!(results.as_array().unwrap().len() == 2 && results[0]["usd"] != results[1]["usd"], "{sweep}");
    }
    home.run(&["compare", "task.json", "--set", "whole=1"]).fails_with(&["whole-steps", "old-result"]);
    home.run(&["compare", "task.json", "--strategy", "drop", "--set", "markers=1"]).fails_with(&["fold only"]);

    let provider = Strict::new(20_000).start();
    let results_kept = ["truncate:old-result=50", "truncate:old-result=600"].map(|strategy| {
        Pleat::new(&provider, &["--strategy", strategy]).ok(Api::Chat, &agent.step(10).request());
        turns(&provider.last().json()).len()
    });
    assert!(results_kept[0] > results_kept[1], "{results_kept:?}");
}

#[test]
fn pairing_shows_a_difference_that_two_overlapping_intervals_hide() {
    let mut home = Home::new();
    for number in 0..8 {
        let mut agent = Agent::new(Api::Chat);
        agent.say("Which one?").user(&format!("Number {number}."));
        (0..20 + number * number * 3).for_each(|_| _ = agent.step(400));
        home = home.with(&format!("all/{number}.json"), agent.request().to_string());
    }
    let flags = ["compare", "all", "--strategy", "drop", "--window", "12000,6000,12000"];
    let results = home.run(&[&flags[..], &["--json"]].concat()).json()["results"].take();
    let number = |index: usize, path: &str| results[index].pointer(path).unwrap().as_f64().unwrap();
    assert!(number(1, "/spread/cost/interval/1") > number(0, "/spread/cost/interval/0"), "{results}");
    let [difference, low, high] = ["difference", "low", "high"].map(|name| number(1, &format!("/paired/cost/{name}")));
    assert!((difference - (number(1, "/cost") - number(0, "/cost"))).abs() < 1e-9);
    assert!(low < difference && difference < high && high < 0.0, "{}", results[1]["paired"]);
    assert!(results[0].get("paired").is_none());
    assert_eq!(results[2]["paired"]["starved"], json!({"difference": 0.0, "low": 0.0, "high": 0.0}));
    let table = home.run(&flags).out;
    assert_has(&table, &["against the first row", &format!("{low:+.3} to {high:+.3}"), "With only 8 conversations"]);
    let own_interval = [0, 1].map(|end| format!("{:.2}", number(0, &format!("/spread/cost/interval/{end}"))));
    assert!(!table.contains(&own_interval.join(" to ")), "{table}");
}

#[test]
fn compare_says_when_its_prices_are_not_a_model_s_own() {
    let home = Home::new().with("a.json", Agent::after(Api::Chat, 5, 100).request().to_string());
    for (flags, are_default) in
        [(&["compare", "a.json"][..], true), (&["compare", "a.json", "--model", "gpt-4o"], false)]
    {
        assert_eq!(home.run(flags).out.contains("is priced at $3.00 for input"), are_default);
        assert_eq!(home.run(&[flags, &["--json"]].concat()).json()["uses_default_prices"], are_default);
    }
}

#[cfg(unix)]
#[test]
fn an_own_strategy_takes_parameters_and_is_booked_under_its_name() {
    let script = format!("cat > question\necho '{}'", json!({"version": 2, "drop": Vec::from_iter(0..19)}));
    let request = Agent::after(Api::Chat, 20, 300).request();
    let provider = Strict::new(3000).start();
    let booked = |strategy: &str| {
        let home = Home::new().with("own.sh", &script).with("pleat.toml", "[strategies]\nmine = 'exec:sh own.sh'");
        let pleat = Pleat::at(home, &["--upstream", &provider.url, "--strategy", strategy]);
        pleat.ok(Api::Chat, &request);
        let question: Value = serde_json::from_str(&pleat.home.contents("question")).unwrap();
        (pleat.trips()[0]["strategy"].as_str().unwrap().to_owned(), question["parameters"].clone())
    };
    assert_eq!(booked("exec:sh own.sh"), ("exec:own.sh".into(), json!({})));
    assert_eq!(
        booked("mine:lines=5:mode=last"),
        ("mine:lines=5:mode=last".into(), json!({"lines": 5, "mode": "last"}))
    );
    let [one, other] = ["exec:sh own.sh --key secret-1", "exec:sh own.sh --key secret-2"].map(|it| booked(it).0);
    assert!(one.starts_with("exec:own.sh#") && one != other && !one.contains("secret"), "{one} {other}");

    let home = Home::new().with("own.sh", "cat >> questions").with("task.json", request.to_string());
    let flags =
        "compare task.json --window 6000 --json --set share=0.25,0.5 --set markers=3 --strategy fold --strategy";
    let results = home.run(&flags.split(' ').chain(["exec:sh own.sh"]).collect::<Vec<_>>()).json()["results"].take();
    let names: Vec<&Value> = results.as_array().unwrap().iter().map(|it| &it["strategy"]).collect();
    assert_eq!(names, ["fold:markers=3", "exec:sh own.sh:share=0.25", "exec:sh own.sh:share=0.5"]);
    assert_has(&home.contents("questions"), &[r#""parameters":{"share":0.25}"#, r#""parameters":{"share":0.5}"#]);
}
