//! `pleat report`: its questions, time zones, retention, and what earlier releases stored.

use jiff::Timestamp;

use crate::support::*;

const QUARTER_HOUR: i64 = 900_000;

fn at(time: &str) -> i64 {
    time.parse::<Timestamp>().unwrap().as_millisecond()
}

/// It is not running, and its journal has one round-trip of today and these records.
fn stopped_with(trips: impl IntoIterator<Item = Value>) -> Pleat {
    let mut pleat = Pleat::new(&Provider::easy(), &[]);
    pleat.ok(Api::Chat, &Agent::new(Api::Chat).request());
    pleat.kill();
    pleat.leave_in_journal(&trips.into_iter().map(|trip| format!("{}\n", json!({"trip": trip}))).collect::<String>());
    pleat
}

fn column(report: &Value, name: &str) -> Value {
    report["rows"].as_array().unwrap().iter().map(|row| row[name].clone()).collect()
}

fn wait_for_retention(pleat: &mut Pleat) {
    pleat.restart_with(&["--retention-days", "90"]);
    eventually("old round-trips go", || {
        pleat.home.run(&["report", "--each", "--json", "--until", "2021"]).out.is_empty()
    });
}

fn team() -> Pleat {
    let trips = [
        ("2020-11-01T10:00Z", "ann", "opus", "shop", 8),
        ("2020-11-01T11:30Z", "ann", "haiku", "shop", 1),
        ("2020-11-02T10:00Z", "bo", "opus", "=wiki", 4),
        ("2020-12-01T10:00Z", "ann", "opus", "=wiki", 2),
    ];
    stopped_with(trips.map(|(time, client, model, project, dollars): (_, _, _, _, i64)| {
        json!({"id": time, "at": at(time), "client": client, "model": model, "project": project, "conversation": client,
            "cost": dollars * 1_000_000_000, "request_id": format!("req_{dollars}"), "outcome": "completed"})
    }))
}

#[test]
fn sums_go_by_several_things_and_any_of_them_filters() {
    let pleat = team();
    let answers = [
        ("--by client,model", json!(["ann / opus", "bo / opus", "ann / haiku"]), json!([10.0, 4.0, 1.0])),
        ("--by month,project", json!(["2020-11 / shop", "2020-11 / =wiki", "2020-12 / =wiki"]), json!([9.0, 4.0, 2.0])),
        ("--by week --model opus --client ann", json!(["2020-W44", "2020-W49"]), json!([8.0, 2.0])),
        ("--by hour --project shop", json!(["2020-11-01T10:00+00:00", "2020-11-01T11:00+00:00"]), json!([8.0, 1.0])),
        (
            "--by hour --project shop --time-zone Asia/Kathmandu",
            json!(["2020-11-01T15:00+05:45", "2020-11-01T17:00+05:45"]),
            json!([8.0, 1.0]),
        ),
        ("--by model --client bo --client ann --until 2020-11", json!(["opus", "haiku"]), json!([12.0, 1.0])),
        ("--by conversation --tag (none) --since 2020-11-02", json!(["bo", "ann"]), json!([4.0, 2.0])),
    ];
    for (flags, names, costs) in answers {
        let report = pleat.report(&["--during", "2020"].into_iter().chain(flags.split(' ')).collect::<Vec<_>>());
        assert_eq!([column(&report, "name"), column(&report, "cost_usd")], [names, costs], "{flags}");
    }
    assert_has(
        &pleat.home.run(&["report", "--client", "anne"]).out,
        &["No round-trip in this range matches --client anne"],
    );
    assert_has(&pleat.home.run(&["report", "--time-zone", "Asia/Kolkata"]).out, &["Time zone: Asia/Kolkata."]);
    assert_eq!(pleat.report(&["--during", "2020-11", "--until", "today"]), pleat.report(&["--during", "2020-11"]));
    pleat.home.run(&["report", "--during", "2020", "--since", "2021"]).fails_with(&["--during lies outside"]);
    pleat.home.run(&["report", "--by", "tool,client"]).fails_with(&["tool", "client"]);
    pleat.home.run(&["report", "--since", "11/12/2020"]).fails_with(&["ambiguous", "2020-11-12", "2020-12-11"]);
    pleat.home.run(&["report", "--time-zone", "Berlin"]).fails_with(&["Berlin", "Europe/Berlin"]);
}

#[test]
fn each_round_trip_is_listed_with_the_provider_s_id() {
    let pleat = team();
    let each = ["report", "--each", "--during", "2020", "--project", "=wiki", "--time-zone", "Europe/Berlin"];
    let csv = pleat.home.run(&each).out;
    let rows: Vec<std::collections::HashMap<String, String>> =
        csv::Reader::from_reader(csv.as_bytes()).deserialize().map(Result::unwrap).collect();
    assert_eq!(
        rows.iter()
            .map(|row| ["time", "project", "request_id", "cost_usd"].map(|name| &*row[name]))
            .collect::<Vec<_>>(),
        [
            ["2020-11-02T11:00:00+01:00", "'=wiki", "req_4", "4.000000000"],
            ["2020-12-01T11:00:00+01:00", "'=wiki", "req_2", "2.000000000"]
        ]
    );
    let lines = pleat.home.run(&[&each[..], &["--json"]].concat()).out;
    let last: Value = serde_json::from_str(lines.lines().nth(1).unwrap()).unwrap();
    assert_eq!([&last["project"], &last["cost_usd"], &last["tag"]], [&json!("=wiki"), &json!(2.0), &Value::Null]);
}

#[test]
fn a_month_in_any_zone_is_the_same_after_retention() {
    // One in the first and one in the last moment of each quarter of an hour, around both ends of November.
    let quarters = |day| (at(day)..).step_by(QUARTER_HOUR as usize).take(2 * 96);
    let starts = quarters("2020-10-31T00:00Z").chain(quarters("2020-11-30T00:00Z"));
    let times: Vec<i64> = starts.flat_map(|start| [start, start + QUARTER_HOUR - 1]).collect();
    let cost = |time: i64| 1_000_000 + time % 999_983;
    let mut pleat = stopped_with(times.iter().map(|&time| {
        json!({"id": time.to_string(), "at": time, "cost": cost(time), "conversation": time.to_string(), "session": time.to_string(),
            "client": format!("client-{}", time % 7)})
    }));
    let novembers = [
        ("Europe/Berlin", at("2020-10-31T23:00Z")..at("2020-11-30T23:00Z")),
        ("Asia/Kolkata", at("2020-10-31T18:30Z")..at("2020-11-30T18:30Z")),
        ("America/Los_Angeles", at("2020-11-01T07:00Z")..at("2020-12-01T08:00Z")),
    ];
    let reports = |pleat: &Pleat| {
        novembers
            .clone()
            .map(|(zone, _)| pleat.report(&["--during", "2020-11", "--by", "day,client", "--time-zone", zone]))
    };
    let before = reports(&pleat);
    for (report, (zone, november)) in before.iter().zip(&novembers) {
        let right: i64 = times.iter().filter(|time| november.contains(time)).map(|&time| cost(time)).sum();
        assert_dollars(report["total"]["cost_usd"].as_f64().unwrap(), right as f64 / 1e9);
        // Each of these is answered from other cells.
        for by in ["month", "client", "conversation"] {
            assert_eq!(
                pleat.report(&["--during", "2020-11", "--by", by, "--time-zone", zone])["total"],
                report["total"]
            );
        }
    }
    let by_session = |pleat: &Pleat| pleat.report(&["--during", "2020", "--by", "session"]);
    let whole = by_session(&pleat);
    assert_eq!((whole["rows"].as_array().unwrap().len(), &whole["notes"]), (times.len(), &json!([])));

    wait_for_retention(&mut pleat);
    eventually("20 a day keep their name", || by_session(&pleat)["rows"].as_array().unwrap().len() == 4 * 20 + 1);
    assert_eq!(reports(&pleat), before);
    assert_eq!(by_session(&pleat)["total"], whole["total"]);
    assert_has(&by_session(&pleat)["notes"].to_string(), &["20 costliest", "(others)"]);
    for page in ["/", "/ui/conversations"] {
        assert_has(&pleat.call(&format!("GET {page}?range=2020"), &[], "").text(), &["20 costliest"]);
    }
    assert_has(
        &pleat.home.run(&["report", "--each"]).err,
        &["768 more round-trips are counted in the totals but not listed"],
    );
}

/// Starts a process, and waits until it has deleted what it is going to. Returns how many round-trips are left.
fn left_after_tidying<Process>(home: &Home, start: impl FnOnce() -> Process) -> usize {
    // A report books the journal, which a slow start could otherwise do only after the tidying.
    home.run(&["report"]);
    home.sql("INSERT INTO tips VALUES ('long expired', 0, 'so it goes last')");
    let process = start();
    eventually("the store is tidied", || home.try_sql("INSERT INTO tips VALUES ('long expired', 0, '')").is_ok());
    drop(process);
    home.sql("DELETE FROM tips WHERE used = 0");
    home.run(&["report", "--each", "--json"]).out.lines().count()
}

#[test]
fn only_a_retention_that_is_set_for_the_store_deletes_anything() {
    let days_ago =
        |days: i64| json!({"id": days.to_string(), "at": Timestamp::now().as_millisecond() - days * 86_400_000});
    let (pleat, provider) = (stopped_with([20, 120, 400, 4000].map(days_ago)), Provider::easy());
    let home = &pleat.home;
    let after_serving = |flags: &[&str]| left_after_tidying(home, || pleat.beside(flags));
    let after_running = |flags: &[&str]| left_after_tidying(home, || Run::start(home, &provider, flags));
    assert_eq!(after_serving(&[]), 5);
    assert_eq!(after_running(&["--retention-days", "1000"]), 4);
    assert_eq!(after_serving(&["--retention-days", "365"]), 3);
    assert_eq!(after_running(&["--retention-days", "7"]), 3, "a run cannot shorten what a server keeps");

    pleat.leave_in_journal(&format!("{}\n", json!({"trip": days_ago(500)})));
    assert_eq!(after_serving(&[]), 3, "the store remembers");
    pleat.leave_in_journal(&format!("{}\n", json!({"trip": days_ago(600)})));
    assert_eq!(after_serving(&["--retention-days", "off"]), 4);
}

#[test]
fn a_clock_that_has_leapt_deletes_nothing() {
    let a_year_ago = Timestamp::now().as_millisecond() - 366 * 86_400_000;
    let pleat = stopped_with([json!({"id": "the last", "at": a_year_ago})]);
    pleat.home.sql(&format!("UPDATE clock SET trusted = {a_year_ago}"));
    assert_eq!(left_after_tidying(&pleat.home, || pleat.beside(&["--retention-days", "30"])), 2);
    assert_has(&pleat.log(), &["In case the clock is wrong"]);
}

#[test]
fn a_journal_s_repeated_and_torn_lines_change_no_sum() {
    let line = |id: i64| {
        format!("{}\n", json!({"trip": {"id": id.to_string(), "at": at("2020-01-01T01:00Z"), "cost": 1_000_001}}))
    };
    let pleat = stopped_with([]);
    pleat.leave_in_journal(&([1, 2, 2, 3].map(line).concat() + "{\"trip\":{\"id"));
    assert_eq!(pleat.report(&["--during", "2020"])["total"]["cost_usd"], 0.003000003);
}

#[test]
fn a_migration_is_announced_once_and_check_makes_none() {
    let home = Home::new().with_old_store(1, "");
    assert_eq!(home.run(&["check", "--upstream", "openai"]).err, "");
    assert_has(&home.run(&["report"]).err, &["from schema 1 to", "older releases cannot open it"]);
    assert_eq!(home.run(&["report"]).err, "");
}

#[test]
fn a_run_that_migrates_says_so_in_the_terminal() {
    let home = Home::new().with_old_store(1, "");
    let run = || home.run(&["run", "--", "/bin/sh", "-c", "exit"]).err;
    assert_has(&run(), &["Note: pleat migrated the store", "older releases cannot open it"]);
    assert!(!run().contains("migrated"));
}

#[test]
fn the_sums_of_version_1_stay_whole_and_say_what_they_cannot_answer() {
    // Retention had left only these of 1 November 2020.
    let retired = ["'day', DAY, ''", "'client', DAY, 'ann'", "'model', DAY, 'opus'"].map(|key| {
        let key = key.replace("DAY", &at("2020-11-01T00:00Z").to_string());
        format!("INSERT INTO totals VALUES ({key}, 5, 0, 0, 0, 0, 0, 50, 0, 0, 0, 50, 2000000000, 0, 0, 0, 0, 0);")
    });
    let home = Home::new().with_old_store(1, &retired.concat());
    let report =
        |flags: &str| home.run(&["report", "--json"].into_iter().chain(flags.split(' ')).collect::<Vec<_>>()).json();
    for by in ["day", "client", "model"] {
        let all = report(&format!("--by {by}"));
        let total =
            ["round_trips", "cuts", "input_tokens", "cost_usd"].map(|name| all["total"][name].as_f64().unwrap());
        assert_eq!(total, [8.0, 3.0, 2388.0, 2.004176], "{by}");
    }
    // Round-trips that are still there answer new questions.
    let recent = report("--by client,model --since 2026 --time-zone Asia/Kolkata");
    assert_eq!(
        [column(&recent, "name"), recent["notes"].clone()],
        [json!(["default / claude-opus-5-5", "default / m"]), json!([])]
    );
    let old = report("--by client,model --during 2020");
    assert_eq!(column(&old, "name"), json!(["ann / (unknown)"]));
    assert_has(&old["notes"].to_string(), &["deleted 5 round-trips from before 2020-11-02", "daily sums (in UTC)"]);
    assert_eq!(column(&report("--by model --model opus"), "round_trips"), json!([5]));
    assert_eq!(column(&report("--by project"), "round_trips"), json!([8]));
}

#[test]
fn a_daily_budget_resets_at_the_zone_s_midnight() {
    let provider = Provider::easy();
    let home = Home::new()
        .with("pleat.toml", "time_zone = 'Asia/Kolkata'\n[clients.ci]\nkey = 'sk-secret-caller'\ndaily_usd = 0.000001");
    let pleat = Pleat::at(home, &["--upstream", &provider.url, "--log-format", "json"]);
    pleat.ok(Api::Chat, &Agent::new(Api::Chat).request());
    assert_has(&pleat.post(Api::Chat, &Agent::new(Api::Chat).step(1).request()).text(), &["T00:00:00+05:30"]);
    assert_has(&pleat.call("GET /", &[], "").text(), &["Budgets", ", 00:00<", "Kolkata"]);
    let refusal: Value =
        serde_json::from_str(pleat.log().lines().find(|line| line.contains("answered")).unwrap()).unwrap();
    assert_eq!([&refusal["status"], &refusal["client"]], [&json!(402), &json!("ci")]);
    assert_eq!(pleat.report(&[])["time_zone"], "Asia/Kolkata");
}
