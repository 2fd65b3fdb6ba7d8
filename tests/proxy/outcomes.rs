//! `pleat outcomes`: a benchmark's results, joined to the ledger.

use std::io::Write;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::support::*;

/// Each call costs ten cents, and gets the id that `id_of` makes of its number.
fn pleat_with_ids(id_of: fn(usize) -> String) -> Pleat {
    let calls = AtomicUsize::new(0);
    let provider = Provider::new(Some(100_000), move |_, wire| {
        let mut reply = completion("ok", &json!({"prompt_tokens": 100, "completion_tokens": 1}));
        reply["id"] = id_of(calls.fetch_add(1, Ordering::SeqCst)).into();
        wire.json(200, &reply);
    });
    Pleat::configured(&provider, "upstream = 'URL'\n[models.m]\ninput = 1000\noutput = 0")
}

fn pleat() -> Pleat {
    pleat_with_ids(|number| format!("reply-{number}"))
}

fn work(pleat: &Pleat, session: &str, strategy: &str, steps: usize) {
    let mut agent = Agent::new(Api::Chat);
    for _ in 0..steps {
        let headers = [("x-session-id", session), ("x-pleat-strategy", strategy)];
        assert_eq!(pleat.call(Api::Chat.target(), &headers, agent.step(10).request().to_string()).status(), 200);
    }
}

fn outcomes(pleat: &Pleat, words: &str) -> Ran {
    pleat.home.run(&["outcomes"].into_iter().chain(words.split(' ')).collect::<Vec<_>>())
}

/// The name, tasks, trials, solved trials, steps and cents of each arm.
fn arms(study: &Value) -> Vec<String> {
    let arm = |it: &Value| {
        let counts = ["tasks", "trials", "solved", "steps"].map(|name| it[name].to_string()).join(" ");
        format!("{} {counts} {:.0}", it["name"].as_str().unwrap(), it["usd"].as_f64().unwrap() * 100.0)
    };
    study["arms"].as_array().unwrap().iter().map(arm).collect()
}

#[test]
fn a_csv_file_gives_each_arm_s_cost_per_solved_task_and_their_paired_difference() {
    let (pleat, mut csv) = (pleat(), "Session;Task;Solved;Prompt\r\n".to_owned());
    for task in 0..12 {
        for (strategy, steps, is_solved) in [("fold", 2, task < 11), ("drop", 1, task < 2)] {
            work(&pleat, &format!("{strategy}-{task}"), strategy, steps);
            csv += &format!("{strategy}-{task};<b>task {task};{is_solved};v{}\r\n", task % 2);
        }
    }
    work(&pleat, "not-of-the-benchmark", "fold", 1);
    pleat.home.clone().with("results.csv", csv + "<img>;task 0;yes\r\nfold-99;task 1;\r\n");
    let study = outcomes(&pleat, "results.csv --json").json();
    assert_eq!(arms(&study), ["fold 12 12 11 24 240", "drop 12 12 2 12 120"]);
    assert_dollars(study["arms"][1]["usd_per_solved"].as_f64().unwrap(), 0.6);
    let paired = &study["arms"][1]["paired"];
    let figure = |name: &str| paired[name]["difference"].as_f64().unwrap();
    for (name, right) in [("solved", -0.75), ("cost", -0.5), ("cost_per_solved", 1.75)] {
        assert!((figure(name) - right).abs() < 1e-9, "{name}: {paired}");
    }
    let told = [
        "drop solves fewer tasks than fold",
        "2 trials could not be matched to the ledger",
        "line 26",
        "line 27",
        "it has no score",
    ];
    assert_has(
        &outcomes(&pleat, "results.csv --html page.html").out,
        &[&told[..], &["session <img>", "$0.2182"]].concat(),
    );
    assert_has(&pleat.home.contents("page.html"), &[&told[..], &["session &lt;img&gt;"]].concat());

    let by_prompt = outcomes(&pleat, "results.csv results.csv --by Prompt,strategy --json").json();
    assert_eq!(arms(&by_prompt)[..2], ["v0 / fold 6 6 6 12 120", "v0 / drop 6 6 1 6 60"]);
    assert_has(&by_prompt.to_string(), &["no task in common", "more than once"]);
    assert_eq!(outcomes(&pleat, "results.csv --against DROP --json").json()["arms"][1]["paired"]["against"], "drop");
    outcomes(&pleat, "results.csv --against mask").fails_with(&["--against", "fold, drop"]);
    outcomes(&pleat, "results.csv --by colour").fails_with(&["--by", "strategy", "prompt"]);
    outcomes(&pleat, "results.csv --during 2020").fails_with(&["no trial matches the ledger", "line"]);
    outcomes(&pleat, "nowhere.csv").fails_with(&["nowhere.csv"]);
}

#[test]
fn a_session_that_two_trials_claim_is_booked_to_neither_and_an_unknown_price_is_not_zero() {
    let pleat = pleat();
    work(&pleat, "shared", "fold", 1);
    work(&pleat, "own", "fold", 1);
    let mut request = Agent::new(Api::Chat).request();
    request["model"] = "unheard-of".into();
    pleat.call(Api::Chat.target(), &[("x-session-id", "free"), ("x-pleat-trigger", "off")], request.to_string());
    pleat.home.clone().with("results.csv", "session,task,solved\nshared,a,1\nshared,b,1\nown,c,0\nfree,c,1");
    let study = outcomes(&pleat, "results.csv --json").json();
    let [fold, off] = [0, 1].map(|index| &study["arms"][index]);
    assert_eq!([&fold["trials"], &fold["usd_per_solved"], &off["name"]], [&json!(1), &Value::Null, &json!("off")]);
    assert_eq!([&off["usd"], &off["paired"]["cost"]], [&Value::Null; 2]);
    let told =
        ["none solved", "unpriced", "1 task is too few", "line 2: it has the same session as results.csv, line 3"];
    assert_has(&outcomes(&pleat, "results.csv").out, &told);
}

#[test]
fn harbor_s_trials_are_found_by_their_names_or_their_trajectories() {
    let pleat = pleat();
    let trial = |name: &str, rewards: Value, error: Value| {
        let task = name.split("__").next();
        let result =
            json!({"task_name": task, "trial_name": name, "verifier_result": rewards, "exception_info": error});
        pleat.home.clone().with(&format!("job/{name}/result.json"), result.to_string())
    };
    trial("a__1", json!({"rewards": {"speed": 0, "reward": 1.0}}), Value::Null)
        .with("job/result.json", r#"{"n_total_trials": 5}"#)
        .with("job/a__1/artifacts/result.json", r#"{"task_name": "x", "trial_name": "x"}"#)
        .with("job/a__2/agent/trajectory.json", r#"{"session_id": "its-own"}"#)
        .with("job/c__1/config.json", r#"{"trial_name": "c__1"}"#)
        .with("job/c__2/result.json", r#"{"task_name": "c", "trial_na"#);
    trial("a__2", json!({"rewards": {"speed": 1, "reward": 0.5}}), Value::Null);
    trial("b__1", Value::Null, json!({"exception_type": "ContextWindowExceededError"}));
    trial("b__2", Value::Null, json!({"exception_type": "EnvironmentStartTimeoutError"}));
    for session in ["a__1__agent", "a__1__agent-cont-1", "its-own", "b__1__agent", "b__1__user"] {
        work(&pleat, session, "fold", 1);
    }
    for path in ["job", "job/result.json"] {
        assert_eq!(arms(&outcomes(&pleat, &format!("{path} --json")).json()), ["fold 2 3 1 4 40"]);
    }
    let told = [
        "c__1: it has no result.json, so it has not ended",
        "c__2: its result.json is damaged",
        "the session b__2__agent",
        "partial score",
        "1 trial that ended in an error",
        "speed",
    ];
    assert_has(&outcomes(&pleat, "job").out, &told);
    outcomes(&pleat, "job --score style").fails_with(&["reward, speed"]);
}

#[test]
fn inspect_s_samples_are_found_by_their_replies_even_where_all_have_one_id() {
    for id_of in [|number| format!("reply-{number}"), |_| "always-the-same".to_owned()] as [fn(usize) -> String; 2] {
        let pleat = pleat_with_ids(id_of);
        for (strategy, steps) in [("fold", 2), ("drop", 1), ("mask", 1)] {
            work(&pleat, "", strategy, steps);
            // Only their times tell the replies apart, and those are kept to the millisecond.
            std::thread::sleep(std::time::Duration::from_millis(2));
        }
        let calls: Vec<Value> = (pleat.trips().iter())
            .map(|it| json!({"event": "model", "timestamp": it["time"], "output": {"response_id": it["response_id"]}}))
            .collect();
        let cached = json!({"event": "model", "cache": "read", "output": calls[3]["output"]});
        let scoring = json!({"event": "span_begin", "type": "scorers"});
        let sample = |score: &str, events: Value| json!({"id": 1, "epoch": 1, "scores": {"match": {"value": score}}, "events": events});
        let header = json!({"eval": {"task": "needle"}});

        let mut archive = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
        let solved = sample("C", json!([calls[0], cached, calls[1], scoring, calls[3]]));
        for (name, content) in [("header.json", &header), ("samples/1_epoch_1.json", &solved)] {
            let options = zip::write::SimpleFileOptions::default().compression_method(zip::CompressionMethod::Zstd);
            archive.start_file(name, options).unwrap();
            archive.write_all(content.to_string().as_bytes()).unwrap();
        }
        let log = json!({"eval": header["eval"], "stderr": "?", "samples": [sample("I", json!([calls[2]]))]});
        let archive = archive.finish().unwrap().into_inner();
        (pleat.home.clone().with("logs/1.eval", &archive).with("logs/3.eval", &archive[..40]))
            .with("logs/2.json", log.to_string().replace("\"?\"", "NaN"))
            .with("logs/listing.json", "{}");
        let study = outcomes(&pleat, "logs --json").json();
        assert_eq!(arms(&study), ["fold 1 1 1 2 20", "drop 1 1 0 1 10"]);
        assert_eq!([&study["unjoined"][0]["place"], &study["unjoined"][1]], [&json!("logs/3.eval"), &Value::Null]);
        pleat.home.clone().with("logs/4.json", &log.to_string()[..60]);
        assert_has(&outcomes(&pleat, "logs").out, &["logs/4.json: it is JSON, but not a complete Inspect log"]);
    }
}

#[cfg(unix)]
#[test]
fn pooled_runs_other_models_and_money_outside_the_trials_are_pointed_out() {
    let (provider, mut home) = (Provider::billing(json!({"prompt_tokens": 100, "completion_tokens": 1})), Home::new());
    for (number, model) in ["m", "gpt-5"].into_iter().enumerate() {
        let run = Run::start(&home, &provider, &[]);
        let mut request = Agent::new(Api::Chat).request();
        request["model"] = model.into();
        for session in [format!("trial-{number}"), "grader".to_owned()] {
            let mut wire = Wire::connect(run.port).unwrap();
            wire.request("POST /v1/chat/completions", &[("x-pleat-session", &session)], request.to_string().as_bytes());
            assert_eq!(wire.read().unwrap().status(), 200);
        }
        run.end();
        home = home.with(&format!("{number}.csv"), format!("session,task,solved\ntrial-{number},a,1"));
    }
    let told = ["fold pools 2 runs", "different models (gpt-5, m)", "also made 2 round-trips"];
    assert_has(&home.run(&["outcomes", "0.csv", "1.csv"]).out, &told);
    let apart = home.run(&["outcomes", "0.csv", "1.csv", "--by", "model"]).out;
    assert!(!apart.contains("pools") && !apart.contains("different models"), "{apart}");
}
