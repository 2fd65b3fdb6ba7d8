//! Whatever fails around pleat, traffic flows and no record is lost.

use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use crate::support::*;
use crate::wire::{STREAMING, delta};

const CHAT: &str = "POST /v1/chat/completions";

#[test]
fn sigkill_at_any_moment_loses_no_reply_that_was_received() {
    let provider = Strict::new(3000).start();
    let mut pleat = Pleat::new(&provider, &[]);
    let (port, received, is_done) = (AtomicU16::new(pleat.port), AtomicU64::new(0), AtomicBool::new(false));
    std::thread::scope(|scope| {
        for api in APIS {
            let (port, received, is_done, mut agent) = (&port, &received, &is_done, Agent::after(api, 8, 300));
            scope.spawn(move || {
                while !is_done.load(SeqCst) {
                    let reply = Wire::connect(port.load(SeqCst)).and_then(|mut wire| {
                        wire.request(api.target(), &[], agent.request().to_string().as_bytes());
                        wire.read()
                    });
                    let Ok(reply) = reply else {
                        std::thread::sleep(Duration::from_millis(5));
                        continue;
                    };
                    assert_eq!(reply.status(), 200, "{}", reply.text());
                    received.fetch_add(1, SeqCst);
                    agent.step(100);
                }
            });
        }
        for round in 1..=10 {
            eventually("more traffic", || received.load(SeqCst) >= round * 12);
            std::thread::sleep(Duration::from_micros(round * 1700));
            // The old port could go to another test's server.
            port.store(1, SeqCst);
            pleat.restart();
            port.store(pleat.port, SeqCst);
        }
        is_done.store(true, SeqCst);
    });
    // A call that a kill broke off is booked too, as one that failed.
    let total = pleat.total();
    let recorded = total["round_trips"].as_u64().unwrap() - total["failed"].as_u64().unwrap();
    assert!(total["failed"].as_u64() <= Some(10 * APIS.len() as u64), "{total}");
    assert!((received.load(SeqCst)..=provider.posts().len() as u64).contains(&recorded));
}

#[test]
fn without_a_usable_data_folder_cuts_hold_in_memory_and_records_arrive_later() {
    let provider = Strict::new(3000).start();
    let (pleat, mut agent) = (
        Pleat::at(Home::new().with("data", "a file in the folder's place"), &["--upstream", &provider.url]),
        Agent::new(Api::Chat),
    );
    for _ in 0..30 {
        pleat.ok(Api::Chat, &agent.step(200).request());
    }
    assert!(
        pleat.cuts() >= 2
            && breaks(&provider.posts()) == pleat.cuts()
            && pleat.metric("pleat_store_failing", &[]) == 1.0
    );
    assert_has(&pleat.log(), &["ERROR", "the store"]);
    std::fs::remove_file(pleat.home.path("data")).unwrap();
    eventually("the store recovers", || {
        pleat.metric("pleat_store_failing", &[]) == 0.0 && pleat.total()["round_trips"] == 30
    });
}

#[test]
fn a_corrupt_store_is_set_aside_and_a_newer_one_is_refused() {
    let (provider, junk) = (Provider::easy(), "not a database ".repeat(500));
    let mut pleat = Pleat::at(Home::new().with("data/pleat.db", &junk), &["--upstream", &provider.url]);
    pleat.ok(Api::Chat, &Agent::new(Api::Chat).request());
    assert_has(&pleat.log(), &["corrupt", "pleat.db.corrupt-"]);
    assert!(pleat.home.contents("data").contains(&junk) && pleat.total()["round_trips"] == 1);
    pleat.kill();
    rusqlite::Connection::open(pleat.home.path("data/pleat.db"))
        .unwrap()
        .execute_batch("INSERT INTO schema_version VALUES (99)")
        .unwrap();
    pleat.home.run(&["serve", "--upstream", &provider.url, "--listen", "0"]).fails_with(&[
        "pleat.db",
        "version 99",
        "upgrade",
    ]);
}

#[test]
fn an_upstream_that_resets_gives_502_or_a_visibly_broken_stream() {
    let provider = Provider::new(None, |request, wire| {
        match request.header("after") {
            Some("half a body") => _ = wire.write("HTTP/1.1 200 OK\r\ncontent-length: 99\r\n\r\n{\"cho"),
            Some("half an event") => {
                wire.start_stream();
                wire.chunk(delta("one") + "data: {\"half");
            }
            _ => {}
        }
        wire.close();
    });
    let pleat = Pleat::new(&provider, &[]);
    assert_eq!(
        ["nothing", "half a body"].map(|after| pleat.call(CHAT, &[("after", after)], STREAMING).status()),
        [502, 502]
    );
    let mut wire = pleat.open(CHAT, &[("after", "half an event")], STREAMING);
    wire.head().unwrap();
    wire.read_until("half");
    assert!(wire.next_chunk().is_err());
    assert_eq!(pleat.total()["failed"], 3);
}

#[test]
fn an_endless_event_flows_on_and_ends_when_the_client_leaves() {
    let provider = Provider::new(None, |_, wire| {
        wire.start_stream();
        wire.chunk("data: ");
        (0..2000).take_while(|_| wire.chunk([b'x'; 1 << 16])).count();
    });
    let pleat = Pleat::new(&provider, &[]);
    let (mut wire, mut read) = (pleat.open(CHAT, &[], STREAMING), 0);
    wire.head().unwrap();
    while read < 40 << 20 {
        read += wire.next_chunk().unwrap().len();
    }
    drop(wire);
    eventually("the record", || pleat.metric("pleat_round_trips_total", &[("outcome", "abandoned")]) == 1.0);
}

#[test]
fn slow_clients_are_let_go_and_hold_nobody_up() {
    let provider = Provider::new(None, |request, wire| match request.header("flood") {
        Some(_) => {
            wire.start_stream();
            (0..2000).take_while(|_| wire.chunk(delta(&"x".repeat(1 << 16)))).count();
        }
        None => wire.json(200, &json!({})),
    });
    let pleat = Pleat::new(&provider, &["--client-timeout", "1s"]);
    let [mut in_head, mut in_body] = [(); 2].map(|()| Wire::connect(pleat.port).unwrap());
    in_head.write("POST /v1/chat/comp");
    in_body.write("POST /v1/chat/completions HTTP/1.1\r\ncontent-length: 99\r\n\r\n{");
    let _not_reading = pleat.open(CHAT, &[("flood", "1")], STREAMING);
    pleat.ok(Api::Chat, &Agent::new(Api::Chat).request());
    assert!(in_body.read().unwrap().status() == 408 && in_head.wait_for_close());
    eventually("the reader is dropped", || pleat.metric("pleat_round_trips_total", &[("outcome", "abandoned")]) == 1.0);
}

#[test]
fn a_whole_reply_keeps_its_length_and_is_recorded_once_even_if_the_client_takes_only_its_head() {
    let answer = json!({"usage": {"prompt_tokens": 7, "completion_tokens": 1}});
    let length = answer.to_string().len() as u64;
    let provider = Provider::new(None, move |_, wire| wire.json(200, &answer));
    let pleat = Pleat::new(&provider, &[]);
    for _ in 0..20 {
        let head = pleat.open(CHAT, &[], Agent::new(Api::Chat).request().to_string()).head().unwrap();
        assert_eq!((head.status(), head.number("content-length")), (200, length));
    }
    eventually("all are recorded", || pleat.metric("pleat_round_trips_total", &[("outcome", "completed")]) == 20.0);
    assert_eq!(pleat.tokens(), [140, 0, 0, 20]);
}

#[test]
fn headers_that_take_several_reads_arrive_whole() {
    let provider = Provider::new(None, |_, wire| wire.json(200, &json!({})));
    let long = "x".repeat(200_000);
    assert_eq!(Pleat::new(&provider, &[]).call(CHAT, &[("x-long", &long)], "{}").status(), 200);
    assert_eq!(provider.posts()[0].header("x-long"), Some(&*long));
}

#[test]
fn past_a_limit_the_answer_is_503_and_afterwards_all_is_well() {
    let provider = Provider::new(None, |request, wire| {
        if request.header("hold").is_some() { _ = wire.wait_for_close() } else { wire.json(200, &json!({})) }
    });
    for (flag, bytes) in [("--in-flight-mib", 700_000), ("--max-connections", 1)] {
        let (pleat, body, before) = (Pleat::new(&provider, &[flag, "1"]), vec![b' '; bytes], provider.posts().len());
        let held = pleat.open(CHAT, &[("hold", "1")], &body);
        eventually("the first is in flight", || provider.posts().len() > before);
        let refusal = pleat.call(CHAT, &[], &body);
        assert_eq!((refusal.status(), refusal.header("retry-after")), (503, Some("1")));
        assert_has(&refusal.text(), &[flag]);
        drop(held);
        eventually("room again", || pleat.call(CHAT, &[], &body).status() == 200);
    }
}

#[test]
fn a_compressed_body_is_refused_as_soon_as_it_has_grown_past_the_bound() {
    let pleat = Pleat::new(&Provider::easy(), &["--in-flight-mib", "2"]);
    // Only a proxy that expanded all of the larger one would find that it is too large for any bound.
    let [small, large] = [1, 70].map(|mib| {
        let body = zstd::encode_all(&vec![b' '; mib << 20][..], 1).unwrap();
        pleat.call(CHAT, &[("content-encoding", "zstd")], body)
    });
    assert_eq!([small.status(), large.status()], [200, 413]);
    assert_has(&large.text(), &["over 2 MiB", "--in-flight-mib"]);
}

#[test]
fn forty_thousand_messages_are_compacted() {
    let provider = Strict::new(32_000).start();
    let (mut tools, mut talk) = (Agent::after(Api::Chat, 20_000, 10), Agent::new(Api::Chat));
    for turn in 0..20_000 {
        talk.say(&format!("Answer {turn}.")).user(&format!("Question {turn}?"));
    }
    let pleat = Pleat::new(&provider, &[]);
    for agent in [&mut tools, &mut talk] {
        pleat.ok(Api::Chat, &agent.request());
        assert_has(&provider.last().text(), &[TASK, "19999"]);
    }
    assert_eq!(provider.posts().len(), 2);
}

#[test]
fn a_tokenizer_that_panics_ends_nothing() {
    // A post-processor that names a token which it lacks, and an empty map of characters.
    let template = json!({"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}], "pair": [], "special_tokens": {}});
    let damages = [
        ("post_processor", template),
        ("normalizer", json!({"type": "Precompiled", "precompiled_charsmap": "AAAAAA=="})),
    ];
    for (field, damage) in damages {
        let mut tokenizer = json!({"model": {"type": "BPE", "vocab": {"a": 0}, "merges": []}});
        tokenizer[field] = damage;
        let home = Home::new().with("open/tokenizer.json", tokenizer.to_string()).with("open/chat_template.jinja", "x");
        let provider = Strict::new(3000).start();
        let (pleat, mut agent) =
            (Pleat::at(home, &["--upstream", &provider.url, "--tokenizer", "open"]), Agent::new(Api::Chat));
        for _ in 0..20 {
            pleat.ok(Api::Chat, &agent.step(300).request());
        }
        eventually("the warning", || pleat.log().contains("are estimates"));
        assert_has(&pleat.log(), &["panicked", "crashed"]);
        assert_eq!(pleat.total()["round_trips"], 20);
        std::fs::remove_file(pleat.home.path("log")).unwrap();
    }
}

#[test]
fn a_journal_line_that_cannot_be_read_is_set_aside() {
    let good = json!({"trip": {"id": "1", "at": 1_700_000_000_000_u64, "outcome": "completed"}});
    let odd = r#"{"trip": {"id": "2", "at": "yesterday"}}"#;
    // The journal's folder is named after the store.
    let home =
        Home::new().with("env", "").with("data/journal/1-a.v1-jsonl", format!("{odd}\n{good}\n{{\"trip\": {{\"id"));
    let report = home.run(&["report", "--json"]);
    assert_eq!(report.json()["total"]["round_trips"], 1);
    assert_has(&report.err, &["1-a.unreadable"]);
    assert_eq!(home.contents("data/journal"), format!("{odd}\n{{\"trip\": {{\"id\n"));
}

#[test]
fn a_stored_value_of_the_wrong_type_is_an_error_and_not_zero() {
    let provider = Provider::easy();
    let pleat = Pleat::at(Home::new().with("env", ""), &["--upstream", &provider.url]);
    pleat.ok(Api::Chat, &Agent::new(Api::Chat).request());
    assert_eq!(pleat.total()["round_trips"], 1);
    let store = rusqlite::Connection::open(pleat.home.path("data/pleat.db")).unwrap();
    store.execute_batch("UPDATE sums SET model = x'00'").unwrap();
    pleat.home.run(&["report", "--by", "model"]).fails_with(&["wrong type"]);
}
