//! What is spent reaches the ledger, and stays there.

use rustix::process::Signal;

use crate::support::*;

#[test]
fn a_call_that_a_kill_broke_off_is_booked_as_an_estimate() {
    let start = json!({"type": "message_start", "message": {"usage": {"input_tokens": 100_000, "output_tokens": 1}}});
    let word = json!({"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "word"}});
    let provider = Provider::new(Some(1_000_000), move |request, wire| {
        match request.json()["tag"].as_str() {
            Some("whole") => return wire.json(200, &json!({"usage": {"input_tokens": 1000, "output_tokens": 0}})),
            Some("streaming") => {
                wire.start_stream();
                // The headers come first, so the usage has to replace an estimate that has only just been written.
                std::thread::sleep(std::time::Duration::from_millis(100));
                wire.chunk(events(&[start.clone(), word.clone()]));
            }
            _ => {}
        }
        wire.wait_for_close();
    });
    let mut pleat = Pleat::new(&provider, &[]);
    let open = |tag: &str| {
        let mut request = asking(Api::Messages, "m", Value::Null);
        (request["tag"], request["stream"], request["max_tokens"]) =
            (json!(tag), json!(tag == "streaming"), json!(2000));
        pleat.open(Api::Messages.target(), &[("x-pleat-tag", tag)], request.to_string())
    };
    let _in_flight = [open("streaming"), open("waiting")];
    assert_eq!(open("whole").read().unwrap().status(), 200);
    eventually("both estimates", || {
        let written = pleat.home.contents("data");
        written.contains("\"input\":100000") && written.contains("\"tag\":\"waiting\"")
    });
    assert_eq!(pleat.total()["round_trips"], 1, "the estimates of a living process are not booked");

    pleat.kill();
    for (tag, least, estimated) in [("streaming", 0.3, 1), ("waiting", 0.03, 1), ("whole", 0.003, 0)] {
        let total = &pleat.report(&["--tag", tag])["total"];
        assert_eq!([&total["round_trips"], &total["estimated"], &total["failed"]], [1, estimated, estimated], "{tag}");
        assert!((least..least * 1.2).contains(&total["cost_usd"].as_f64().unwrap()), "{tag}: {total}");
    }
}

#[test]
fn records_that_can_be_written_nowhere_are_named_as_lost() {
    let provider = Provider::easy();
    let home = Home::new().with("env", "").with("data", "a file in the folder's place");
    let run = Run::start(&home, &provider, &[]);
    assert_eq!(run.post(&Agent::new(Api::Chat)), 200);
    assert_has(&run.end()[1], &["1 record ($0.0001", "is lost and not in the ledger"]);

    let mut pleat = Pleat::at(home, &["--upstream", &provider.url]);
    for _ in 0..2 {
        pleat.ok(Api::Chat, &Agent::new(Api::Chat).request());
    }
    signal(&pleat.child, Signal::TERM);
    assert_eq!(pleat.child.wait().unwrap().code(), Some(1));
    assert_has(&pleat.log(), &["2 records ($0.0001", "are lost"]);
    assert_eq!(pleat.log().matches("of client 'default' is lost").count(), 2);
}

const DOLLAR_A_DAY: &str = "[clients.ci]\nkey = 'sk-secret-caller'\ndaily_usd = 1";
const PAGE: u64 = 4096;

fn thirty_cents(pleat: &Pleat) -> u16 {
    let reply = json!({"status": "completed", "usage": {"input_tokens": 0, "output_tokens": 20_000}});
    pleat.post(Api::Responses, &asking(Api::Responses, "m", reply)).status()
}

/// A server on the embedded store, whose budget is spent: it has 4 round-trips of today and 300 of 2020, for $1.50.
fn with_spent_budget() -> Pleat {
    let provider = obliging();
    let home = Home::new().with("env", "").with("pleat.toml", DOLLAR_A_DAY);
    let pleat = Pleat::at(home, &["--upstream", &provider.url]);
    assert_eq!([(); 5].map(|()| thirty_cents(&pleat)), [200, 200, 200, 200, 402]);
    let old = |number: i64| json!({"id": format!("old-{number}"), "at": 1_600_000_000_000 + number, "cost": 1_000_000});
    pleat.leave_in_journal(&(0..300).map(|number| format!("{}\n", json!({"trip": old(number)}))).collect::<String>());
    assert_dollars(pleat.cost(), 1.5);
    eventually("the journal is empty", || !pleat.home.contents("data/journal").contains("\"trip\""));
    pleat
}

/// Overwrites the page that this query names.
fn damage(home: &Home, page: &str) {
    use std::os::unix::fs::FileExt;
    let store = rusqlite::Connection::open(home.path("data/pleat.db")).unwrap();
    let page: i64 = store.query_row(page, [], |row| row.get(0)).unwrap();
    store.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)").unwrap();
    drop(store);
    let file = std::fs::File::options().write(true).open(home.path("data/pleat.db")).unwrap();
    file.write_all_at(&[0xff; PAGE as usize], (page as u64 - 1) * PAGE).unwrap();
}

fn root_of(name: &str) -> String {
    format!("SELECT rootpage FROM sqlite_master WHERE name = '{name}'")
}

fn listed(pleat: &Pleat) -> usize {
    pleat.home.run(&["report", "--each", "--json"]).out.lines().count()
}

#[test]
fn whichever_table_is_damaged_the_ledger_and_the_budgets_are_kept() {
    let cases = [
        (root_of("tips"), ""),
        (root_of("trips"), ""),
        (root_of("trips_by_time"), ""),
        (root_of("accounts"), ""),
        (root_of("sums"), "were rebuilt"),
        ("SELECT 1".to_owned(), "recovered 304 records"),
    ];
    std::thread::scope(|scope| {
        for (page, note) in cases {
            scope.spawn(move || {
                let mut pleat = with_spent_budget();
                pleat.kill();
                damage(&pleat.home, &page);
                pleat.restart();
                eventually("the salvage", || {
                    assert_eq!((thirty_cents(&pleat), listed(&pleat)), (402, 304), "{page}");
                    assert_dollars(pleat.cost(), 1.5);
                    std::fs::read_dir(pleat.home.path("data"))
                        .unwrap()
                        .any(|it| format!("{it:?}").contains(".corrupt-"))
                });
                // A process that knows no balance has only the store's word.
                pleat.kill();
                std::fs::remove_dir_all(pleat.home.path("data/journal")).unwrap();
                pleat.restart();
                assert_eq!(thirty_cents(&pleat), 402, "{page}");
                let notes = pleat.report(&[])["notes"].take();
                assert!(notes.to_string().contains(note) && note.is_empty() == (notes == json!([])), "{page}: {notes}");
            });
        }
    });
}

#[test]
fn a_report_says_how_many_records_could_not_be_saved() {
    let mut pleat = with_spent_budget();
    pleat.kill();
    damage(&pleat.home, "SELECT pageno FROM dbstat WHERE name = 'trips' AND pagetype = 'leaf' LIMIT 1 OFFSET 9");
    let export = pleat.home.run(&["report", "--each"]);
    let lost = 305 - export.out.lines().count();
    assert!((1..10).contains(&lost) && export.out.matches("reply_model").count() == 1, "{lost}");
    let note = format!(
        "{} could not be recovered, but the totals are complete.",
        pleat_wire::numbers::counted(lost, "record")
    );
    assert_has(&export.err, &[&note, "pleat.db.corrupt-"]);
    assert_has(&pleat.home.run(&["report"]).out, &[&note]);
    assert_dollars(pleat.cost(), 1.5);
    assert_eq!(pleat.report(&["--since", "2100"])["notes"], json!([]));
    pleat.restart();
    assert_has(&pleat.call("GET /?range=all", &[], "").text(), &[&note]);
}

#[test]
fn a_store_that_is_deleted_under_running_servers_comes_back_whole() {
    let names: [&[&str]; 4] = [&["pleat.db"], &["pleat.db", "pleat.db-wal", "pleat.db-shm"], &["pleat.db-wal"], &[""]];
    std::thread::scope(|scope| {
        for names in names {
            scope.spawn(move || {
                let pleat = with_spent_budget();
                let other = pleat.beside(&[]);
                for path in names.iter().map(|name| pleat.home.path("data").join(name)) {
                    std::fs::remove_file(&path).or_else(|_| std::fs::remove_dir_all(&path)).unwrap();
                }
                eventually("the store is back", || {
                    assert_eq!([thirty_cents(&pleat), thirty_cents(&other)], [402, 402], "{names:?}");
                    let report = pleat.report(&[]);
                    report["total"]["round_trips"] == 304 && report["notes"] == json!([])
                });
                assert_eq!(listed(&pleat), 304);
                assert_dollars(pleat.cost(), 1.5);
            });
        }
    });
}

#[test]
fn a_budget_counts_once_if_a_report_finds_the_store_gone_before_the_server_restores_it() {
    let pleat = with_spent_budget();
    eventually("the balance is saved", || pleat.home.contents("data/journal").contains("\"spent\":1200000000"));
    signal(&pleat.child, Signal::STOP);
    for name in ["pleat.db", "pleat.db-wal", "pleat.db-shm"] {
        std::fs::remove_file(pleat.home.path("data").join(name)).unwrap();
    }
    assert_has(&pleat.home.run(&["report"]).out, &["the store was found deleted"]);
    signal(&pleat.child, Signal::CONT);
    eventually("the store is back", || pleat.report(&[])["notes"] == json!([]));
    assert_dollars(pleat.cost(), 1.5);
    assert_dollars(pleat.metric("pleat_budget_spent_usd", &[]), 1.2);
}

#[test]
fn a_store_that_was_deleted_for_good_is_owned_up_to_and_the_budgets_hold() {
    let mut pleat = with_spent_budget();
    signal(&pleat.child, Signal::TERM);
    pleat.child.wait().unwrap();
    std::fs::remove_file(pleat.home.path("data/pleat.db")).unwrap();
    assert_has(&pleat.home.run(&["report"]).out, &["the store was found deleted"]);
    pleat.restart();
    assert_eq!(thirty_cents(&pleat), 402);
}

#[test]
fn a_damaged_store_of_version_1_is_salvaged_too() {
    let home = Home::new().with("env", "").with_old_store(1, "");
    damage(&home, &root_of("accounts"));
    let report = home.run(&["report", "--json"]).json();
    assert_eq!([&report["total"]["round_trips"], &report["total"]["cuts"]], [3, 3]);
    assert_eq!(home.run(&["report", "--each", "--json"]).out.lines().count(), 3);
    assert!(std::fs::read_dir(home.path("data")).unwrap().any(|it| format!("{it:?}").contains(".corrupt-")));
}

#[test]
fn a_cut_is_counted_although_a_kill_broke_off_the_request_that_made_it() {
    let provider = Provider::new(Some(6000), |_, wire| _ = wire.wait_for_close());
    let mut pleat = Pleat::new(&provider, &[]);
    let _in_flight = pleat.open(Api::Chat.target(), &[], Agent::after(Api::Chat, 20, 300).request().to_string());
    eventually("the estimate", || pleat.home.contents("data").contains("\"finality\":\"in_flight\""));
    pleat.kill();
    assert_eq!(pleat.report(&[])["total"]["cuts"], 1);
}
