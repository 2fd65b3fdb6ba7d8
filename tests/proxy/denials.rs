//! The requests that pleat turns away are in the ledger.

use crate::support::*;

const TEAM: &str =
    "[clients.ann]\nkey = 'secret-key-ann'\ndaily_usd = 0.5\n[clients.bo]\nkey = 'secret-key-bo'\nsession_usd = 0.35";

/// Each call costs $0.30.
fn team() -> Pleat {
    Pleat::holding(&Provider::billing(json!({"prompt_tokens": 100_000})), TEAM)
}

fn status(pleat: &Pleat, target: &str, key: &str) -> u16 {
    let key = key_of(key);
    let headers = [("x-api-key", &*key), ("x-pleat-session", "<night>")];
    pleat.call(target, &headers, Agent::new(Api::Chat).request().to_string()).status()
}

/// The names and the count of each row.
fn denied(pleat: &Pleat, by: &str) -> Vec<String> {
    let rows = pleat.report(&["--by", by])["rows"].take();
    rows.as_array().unwrap().iter().map(|row| format!("{}: {}", row["name"].as_str().unwrap(), row["denied"])).collect()
}

#[test]
fn denials_are_counted_by_client_and_reason_and_outlive_a_kill() {
    let mut pleat = team();
    let chat = Api::Chat.target();
    let calls = [(chat, "ann"); 5].into_iter().chain([(chat, "nobody"), (chat, "nobody"), ("POST /v1/batches", "bo")]);
    let statuses: Vec<u16> = calls.map(|(target, key)| status(&pleat, target, key)).collect();
    assert_eq!(statuses, [200, 200, 402, 402, 402, 401, 401, 403]);
    assert_eq!(status(&pleat, "GET /favicon.ico", ""), 404);
    // A reader books the lines of a running proxy, which then books them too.
    assert_eq!(pleat.total()["denied"], 6);
    pleat.restart();
    assert_eq!(
        denied(&pleat, "client,denial"),
        ["ann / budget_exceeded: 3", " / invalid_api_key: 2", "bo / forbidden_path: 1"]
    );
    assert_eq!(denied(&pleat, "client"), ["ann: 3", "bo: 1"]);
    assert_eq!(denied(&pleat, "model"), ["m: 0"]);
    assert_eq!(pleat.report(&["--by", "session"])["total"]["denied"], 6);
    assert_eq!((&pleat.total()["round_trips"], pleat.trips().len()), (&json!(2), 2));
    assert_has(&pleat.home.run(&["report"]).out, &["denied", "pleat denied 6 requests"]);
    let titles = |by: &str| pleat.home.run(&["report", "--by", by]).out.lines().next().unwrap().to_owned();
    assert_eq!(["day", "model"].map(|by| titles(by).contains("denied")), [true, false]);
}

#[test]
fn a_flood_is_counted_whole_in_a_few_rows() {
    let pleat = team();
    let mut wire = Wire::connect(pleat.port).unwrap();
    for number in 0..1000 {
        wire.request(&format!("POST /nowhere/{number}"), &[("user-agent", &number.to_string())], b"");
        assert_eq!(wire.read().unwrap().status(), 404);
    }
    eventually("all are booked", || pleat.total()["denied"] == 1000);
    let is_small = "SELECT 1 / (CASE WHEN (SELECT COUNT(*) FROM sums) <= 8 THEN 1 ELSE 0 END)";
    pleat.home.sql("CREATE TABLE probe (small BIGINT NOT NULL)");
    pleat.home.sql(&format!("INSERT INTO probe {is_small}"));
}

#[test]
fn the_pages_open_with_who_is_refused_blocked_or_near_a_limit() {
    let pleat = team();
    let page = |path: &str| {
        let text = pleat.call(&format!("GET {path}"), &[], "").text();
        text.split_whitespace().collect::<Vec<_>>().join(" ")
    };
    status(&pleat, Api::Chat.target(), "nobody");
    assert_has(&page("/"), &["No round-trips yet", "refused 1 request", "this proxy needs a client key"]);
    ["ann", "ann", "bo"].into_iter().for_each(|key| assert_eq!(status(&pleat, Api::Chat.target(), key), 200));
    let of_bo = "<code>&lt;night&gt;</code></a> of bo <b>is near its limit</b>: it has used $0.30 of the $0.35";
    assert_has(&page("/?range=2020"), &["ann</a> <b>is blocked</b>: it has used $0.60 of its daily $0.50", of_bo]);
    assert_has(&page("/"), &["<code>invalid_api_key</code>"]);
    assert!(!page("/?client=bo").contains("is blocked"));
}
