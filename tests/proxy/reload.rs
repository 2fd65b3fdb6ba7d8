//! SIGHUP, `pleat check` and `/readyz`.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use rustix::process::Signal;

use crate::support::*;
use crate::wire::{delta, ending};

const ANN: &str = "[clients.ann]\nkey = 'secret-key-ann'\n";
const BO: &str = "[clients.bo]\nkey = 'secret-key-bo'\ndaily_usd = 1000\n";
const CY: &str = "[clients.cy]\nkey = 'secret-key-cy'\n";

fn streaming() -> Provider {
    Provider::new(Some(100_000), |_, wire| {
        wire.start_stream();
        for word in ["one", "two", "three"] {
            wire.chunk(delta(word));
            std::thread::sleep(Duration::from_millis(20));
        }
        wire.chunk(ending());
        wire.chunk("");
    })
}

fn open(pleat: &Pleat, key: &str) -> Wire {
    let body = json!({"model": "m", "stream": true, "messages": [{"role": "user", "content": "Hello"}]});
    pleat.open(Api::Chat.target(), &[("x-api-key", key)], body.to_string())
}

fn status(pleat: &Pleat, key: &str) -> u16 {
    open(pleat, key).read().unwrap().status()
}

#[test]
fn under_streaming_load_a_reload_adds_one_client_and_revokes_another() {
    let provider = streaming();
    let pleat = Pleat::holding(&provider, &[ANN, BO].concat());
    let (is_over, served) = (AtomicBool::new(false), AtomicUsize::new(0));
    let statuses = std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                while !is_over.load(Relaxed) {
                    assert_has(&open(&pleat, "secret-key-bo").read().unwrap().text(), &["three", "[DONE]"]);
                    served.fetch_add(1, Relaxed);
                }
            });
        }
        let before = ["secret-key-ann", "secret-key-cy"].map(|key| status(&pleat, key));
        let mut begun = open(&pleat, "secret-key-ann");
        begun.head().unwrap();
        reload(&pleat, |file| file.replace(ANN, CY));
        begun.read_until("[DONE]");
        let after = ["secret-key-ann", "secret-key-cy"].map(|key| status(&pleat, key));
        is_over.store(true, Relaxed);
        [before, after]
    });
    assert_eq!(statuses, [[200, 401], [401, 200]]);
    assert_eq!([&pleat.total()["round_trips"], &pleat.total()["failed"]], [served.into_inner() + 3, 0]);
}

#[test]
fn a_reload_changes_keys_limits_prices_upstreams_and_strategies() {
    let usage = json!({"prompt_tokens": 1000, "completion_tokens": 0});
    let (first, second) = (Provider::billing(usage.clone()), Provider::billing(usage));
    let pleat = Pleat::holding(&first, &[BO, "[models.m]\ninput = 1\noutput = 1\n"].concat());
    assert_eq!(status(&pleat, "secret-key-bo"), 200);
    std::fs::write(pleat.home.path("key"), "sk-next").unwrap();
    reload(&pleat, |file| {
        let file = file.replace(&first.url, &second.url).replace("input = 1", "input = 10");
        format!("strategy = 'drop'\n{}", file.replace("daily_usd = 1000", "daily_usd = 0.005"))
    });
    assert_eq!([status(&pleat, "secret-key-bo"), status(&pleat, "secret-key-bo")], [200, 402]);
    assert_eq!(second.last().header("authorization"), Some("Bearer sk-next"));
    let dearest = pleat.report(&["--by", "strategy"])["rows"][0].take();
    assert_eq!([&dearest["name"], &dearest["cost_usd"]], [&json!("drop"), &json!(0.01)]);
    assert_eq!(pleat.metric("pleat_budget_limit_usd", &[]), 0.005);
    reload(&pleat, |file| file.replace("daily_usd = 0.005", ""));
    assert_eq!((status(&pleat, "secret-key-bo"), pleat.metric("pleat_budget_limit_usd", &[])), (200, 0.0));
}

#[test]
fn a_bad_file_is_logged_and_the_old_settings_stay() {
    let provider = Provider::easy();
    let pleat = Pleat::holding(&provider, ANN);
    let good = std::fs::read_to_string(pleat.home.path("pleat.toml")).unwrap();
    let faults = [
        (good.replace(ANN, "[clients.bo]\nkey = 'secret-key-bo"), "not valid TOML"),
        (format!("strategy = 'nonesuch'\n{good}{BO}"), "nonesuch"),
    ];
    for (file, cause) in faults {
        assert_has(&reload(&pleat, |_| file.clone()), &["the old ones stay in force", cause]);
        assert_eq!([status(&pleat, "secret-key-ann"), status(&pleat, "secret-key-bo")], [200, 401]);
        assert_eq!(pleat.metric("pleat_reload_failing", &[]), 1.0);
    }
    let verdict = reload(&pleat, |_| format!("memo_mib = 7\n{good}{BO}"));
    assert_has(&verdict, &["clients added: bo", "a restart is needed for memo_mib"]);
    assert_eq!(pleat.metric("pleat_reload_failing", &[]), 0.0);
    assert_eq!(status(&pleat, "secret-key-bo"), 200);
}

#[test]
fn a_key_that_is_taken_away_is_revoked_whatever_else_the_reload_finds() {
    let names = ["ann", "bo", "cy", "di"];
    let tables = names.map(|name| format!("[clients.{name}]\nkey_file = 'keys/{name}'\n"));
    let home =
        names.iter().fold(Home::new(), |home, name| home.with(&format!("keys/{name}"), format!("secret-key-{name}")));
    let provider = Provider::easy();
    let pleat = Pleat::at(home.with("pleat.toml", tables.concat()), &["--upstream", &provider.url]);
    let admitted =
        || names.into_iter().filter(|name| status(&pleat, &format!("secret-key-{name}")) == 200).collect::<Vec<_>>();

    std::fs::remove_file(pleat.home.path("keys/ann")).unwrap();
    std::fs::write(pleat.home.path("keys/bo"), "\r\n").unwrap();
    assert_has(&reload(&pleat, |file| format!("strategy = 'drop'\n{file}")), &["reloaded", "removed: ann, bo"]);
    assert_eq!(admitted(), ["cy", "di"]);
    assert_eq!(pleat.report(&["--by", "strategy"])["rows"][0]["name"], "drop");
    let refusal = open(&pleat, "secret-key-ann").read().unwrap();
    assert_eq!((refusal.status(), refusal.header("x-should-retry")), (401, Some("false")));
    assert_has(&pleat.log(), &["a client cannot connect", "keys/ann", "at 127.0.0.1:", "ann's key has been revoked"]);
    pleat.home.run(&["check", "--upstream", "openai"]).fails_with(&["keys/ann", "remove it from the settings"]);

    std::fs::remove_file(pleat.home.path("keys/cy")).unwrap();
    assert_has(&reload(&pleat, |_| "not TOML".to_owned()), &["the old ones stay in force", "removed: cy"]);
    assert_eq!(admitted(), ["di"]);
    assert_has(&reload(&pleat, |_| "strategy = 'nonesuch'".to_owned()), &["the old ones stay in force", "removed: di"]);
    assert_eq!(admitted(), [""; 0]);
    assert_has(&reload(&pleat, |_| format!("{}{ANN}", tables[3])), &["added: ann, di"]);
    let with_typos = format!("typo = 1\n{}dayly_usd = 1", tables[3]);
    assert_has(&reload(&pleat, |_| with_typos.clone()), &["the old ones stay in force", "removed: ann"]);
    assert_eq!(admitted(), ["di"]);
    reload(&pleat, |_| String::new());
    assert_eq!((admitted().len(), status(&pleat, "anyone's")), (0, 401));
}

#[test]
fn a_budget_keeps_its_spend_when_the_time_zone_changes() {
    let provider = Provider::easy();
    let mut pleat =
        Pleat::holding(&provider, "[clients.ann]\nkey = 'secret-key-ann'\ndaily_usd = 9\nmonthly_usd = 9\n");
    let file = std::fs::read_to_string(pleat.home.path("pleat.toml")).unwrap();
    // At any time, these two have different dates.
    for (number, zone) in ["Pacific/Kiritimati", "Pacific/Pago_Pago", "Pacific/Kiritimati", "UTC"].iter().enumerate() {
        assert_eq!(status(&pleat, "secret-key-ann"), 200);
        reload(&pleat, |_| format!("time_zone = '{zone}'\n{file}"));
        if number == 2 {
            pleat.restart();
        }
        for (period, during) in [("daily", "today"), ("monthly", "this month")] {
            let spent = pleat.report(&["--during", during])["total"]["cost_usd"].as_f64().unwrap();
            assert_dollars(pleat.metric("pleat_budget_spent_usd", &[("period", period)]), spent);
        }
    }
    assert!(pleat.cost() > 0.0);
}

#[test]
fn check_refuses_what_serve_refuses_and_stores_nothing() {
    let held = "[upstreams.main]\nurl = 'openai'\nkey_file = 'key'\n";
    let home = |config: &str| Home::new().with("pleat.toml", config).with("key", "sk-held");
    let faults = ["listen = '0.0.0.0:1'", "strategy = 'nonesuch'", "record = 'key/below'", "windw = 1"];
    let mistyped =
        ["key_command", "aws_command"].map(|key| held.replace("key_file = 'key'", &format!("{key} = 'ehco'")));
    for config in faults.map(|fault| format!("{fault}\n{held}")).into_iter().chain(mistyped).chain([String::new()]) {
        let home = home(&config);
        let served = home.run(&["serve"]);
        assert!(served.err.starts_with("error: "));
        home.run(&["check"]).fails_with(&[&served.err]);
    }
    let home = home(&[held, ANN].concat());
    assert_has(&home.run(&["check"]).out, &["pleat.toml are valid", "upstreams: main", "clients: 1"]);
    assert!(!home.path("data/pleat.db").exists());
    assert_has(&home.run(&["check", "--data-dir", "key/below"]).err, &["cannot write its records to", "key/below"]);
}

#[test]
fn check_names_a_model_that_half_a_price_leaves_unpriced() {
    let models = "[models.own]\ninput = 1\n[models.whole]\ninput = 1\noutput = 2\n[models.gpt-4o]\ninput = 1\n";
    let warnings = Home::new().with("pleat.toml", format!("upstream = 'openai'\n{models}")).run(&["check"]).err;
    assert_has(&warnings, &["[models.\"own\"] needs both `input` and `output`"]);
    assert_eq!(warnings.lines().count(), 1, "{warnings}");
}

#[test]
fn readiness_fails_while_draining() {
    let provider = Provider::new(None, |_, wire| _ = wire.wait_for_close());
    let mut pleat = Pleat::new(&provider, &[]);
    assert_eq!(pleat.call("GET /readyz", &[], "").status(), 200);
    let _in_flight = open(&pleat, "key");
    eventually("the request is in flight", || !provider.posts().is_empty());
    signal(&pleat.child, Signal::TERM);
    eventually("the probe fails", || Wire::connect(pleat.port).is_err());
    assert!(pleat.child.try_wait().unwrap().is_none());
}

#[test]
fn readiness_follows_the_store_only_where_an_outage_refuses_requests() {
    let provider = Provider::easy();
    for (outage, while_down) in [("admit", 200), ("refuse", 503)] {
        let home = Home::new().with("data", "in the way").with("env", "");
        let pleat = Pleat::at(home, &["--upstream", &provider.url, "--store-outage", outage]);
        let status = |path: &str| pleat.call(&format!("GET {path}"), &[], "").status();
        assert_eq!([status("/healthz"), status("/readyz")], [200, while_down]);
        std::fs::remove_file(pleat.home.path("data")).unwrap();
        eventually("it is ready", || status("/readyz") == 200);
    }
}
