//! `pleat keys`, and how servers follow it.

use crate::support::*;

const WEB: &str = "[teams.web]\neach_daily_usd = 100\n";

fn listed(pleat: &Pleat, field: &str) -> Vec<Value> {
    pleat.try_keys("list --json").json().as_array().unwrap().iter().map(|key| key[field].clone()).collect()
}

#[test]
fn a_key_works_at_once_on_every_replica_and_is_rotated_and_revoked_without_a_reload() {
    let provider = obliging();
    let pleats = Pleat::for_teams(&provider, WEB).with_replicas();
    let (pleat, statuses) =
        (&pleats[0], |key: &str| pleats.iter().map(|it| it.spend(key).status()).collect::<Vec<_>>());
    let all = |status: u16| vec![status; pleats.len()];
    let old = pleat.add_key("ann --team web");
    assert!(regex::Regex::new("^pleat_[0-9a-f]{48}$").unwrap().is_match(&old), "{old}");
    assert_eq!(listed(pleat, "last_used_at"), [Value::Null]);
    assert_eq!(statuses(&old), all(200));
    eventually("its use is listed", || listed(pleat, "last_used_at")[0].is_string());

    pleat.home.move_clock(1);
    let new = pleat.add_key("ann");
    assert_eq!([statuses(&old), statuses(&new)], [all(200), all(200)]);
    pleat.try_keys("add ann").fails_with(&["2 keys already", "--older"]);
    assert_has(&pleat.keys("revoke ann --older"), &["Revoked 1 key. ann has 1 key left"]);
    eventually("the revocation", || statuses(&old) == all(401));
    assert_eq!(statuses(&new), all(200));
    assert_has(&pleat.spend(&old).text(), &["ann's key has been revoked"]);
    assert_eq!([listed(pleat, "status"), listed(pleat, "team")], [["revoked", "valid"], ["web", "web"]]);
    pleat.keys("revoke ann");
    eventually("the second revocation", || statuses(&new) == all(401));

    let everything = [pleat.home.contents(""), format!("{:?}", provider.all()), pleat.try_keys("list").out].concat();
    assert!(!everything.contains(&old[6..]) && !everything.contains(&new[6..]));
    assert_has(&pleat.spend(&format!("pleat_{}", "0".repeat(48))).text(), &["does not know that client key"]);
}

#[test]
fn a_key_expires() {
    let pleat = Pleat::for_teams(&obliging(), WEB);
    let [hour, today] =
        ["ann --team web --expires 1h", "bo --team web --expires today"].map(|words| pleat.add_key(words));
    for (seconds, statuses) in [(0, [200, 200]), (3700, [401, 200]), (40_000, [401, 401])] {
        pleat.home.move_clock(seconds);
        assert_eq!([&hour, &today].map(|key| pleat.spend(key).status()), statuses);
    }
    assert_has(&pleat.spend(&today).text(), &["bo's key expired at", "T00:00:00Z"]);
    assert_eq!(listed(&pleat, "status"), ["expired", "expired"]);
}

#[test]
fn a_mistake_names_its_fix_and_makes_no_key() {
    let pleat = Pleat::for_teams(
        &obliging(),
        &format!("{WEB}[teams.data]\n[clients.ci]\nteam = 'data'\nkey = 'secret-key-ci'"),
    );
    pleat.add_key("ann --team web");
    let mistakes = [
        ("add bo --team wbe", &["no team 'wbe'", "data or web"][..]),
        ("add Ann", &["'ann' exists already"]),
        ("add default", &["cannot be a client's name"]),
        ("add <b>", &["cannot be a client's name"]),
        ("add ci --team web", &["[clients.ci]", "change it there"]),
        ("add bo --expires 2020-01-01", &["--expires", "is in the past"]),
        ("add bo", &["without limits", "--team", "[clients.bo]"]),
        ("add bo --expires 3m", &["3 minutes", "3 months"]),
        ("add bo --expires soon", &["90d"]),
        ("revoke Ann", &["did you mean ann?"]),
        ("revoke ann --id 0", &["no key with that id"]),
        ("revoke ci", &["remove it there and reload"]),
        ("move bo web", &["no key for a client named 'bo'"]),
        ("grant bo 5", &["no key for a client named 'bo'"]),
        ("grant ci 5", &["no daily or monthly limit", "grant data 5 --team"]),
        ("list --data-dir typo", &["--data-dir"]),
    ];
    let has_own_store = std::env::var_os("PLEAT_TEST_POSTGRES").is_none();
    for (words, fix) in mistakes.into_iter().filter(|(words, _)| has_own_store || !words.contains("typo")) {
        let ran = pleat.try_keys(words);
        ran.fails_with(fix);
        assert_eq!(ran.out, "");
    }
    assert_eq!(listed(&pleat, "status"), ["valid", "in the settings"]);
}

#[test]
fn a_grant_lasts_for_today_and_leaves_the_team_s_limit_alone() {
    let pleat = Pleat::for_teams(&obliging(), "[teams.web]\ndaily_usd = 0.3\neach_daily_usd = 0.1");
    let ann = pleat.add_key("ann --team web");
    let spend_all = || (0..).take_while(|_| pleat.spend(&ann).status() == 200).count();
    let grant = |words: &str, limits: Value| {
        let said = pleat.keys(words);
        let sum =
            |limits: &Value| limits.as_array().unwrap().iter().map(|it| it["limit_usd"].as_f64().unwrap()).sum::<f64>();
        eventually("the grant", || (sum(&pleat.me(&ann, "").json()["limits"]) - limits.as_f64().unwrap()).abs() < 1e-9);
        said
    };
    assert_eq!(spend_all(), 1);
    grant("grant ann 0.1", json!(0.5));
    assert_eq!(spend_all(), 1);
    assert_has(&grant("grant ann $5", json!(5.5)), &["$5.10 beyond", "$0.10 is left of the daily limit", "--team"]);
    assert_eq!(spend_all(), 1);
    grant("grant web 0.2 --team", json!(5.7));
    assert_eq!(spend_all(), 2);
    pleat.home.move_clock(86_400);
    assert_eq!(spend_all(), 1);
}

#[test]
fn while_the_store_is_down_a_known_key_works_also_after_a_restart_unless_the_outage_refuses() {
    let mut pleat = Pleat::for_teams(&obliging(), "[teams.web]");
    let [ann, gone] = ["ann --team web", "gone --team web"].map(|words| pleat.add_key(words));
    pleat.keys("revoke gone");
    eventually("the revocation", || pleat.spend(&gone).status() == 401);
    pleat.home.sql("ALTER TABLE keys_version RENAME TO away");
    pleat.restart();
    let unknown = format!("pleat_{}", "0".repeat(48));
    assert_eq!([&ann, &gone, &unknown].map(|key| pleat.spend(key).status()), [200, 401, 503]);
    pleat.restart_with(&["--store-outage", "refuse"]);
    assert_has(&pleat.spend(&ann).text(), &["cannot check this key"]);
    pleat.home.sql("ALTER TABLE away RENAME TO keys_version");
    eventually("the store is back", || pleat.spend(&ann).status() == 200);
}

#[test]
fn keys_and_revocations_outlast_a_store_that_is_deleted_under_the_server() {
    let home = Home::new().with("env", "").with("pleat.toml", WEB);
    let mut pleat = Pleat::at(home, &["--upstream", &obliging().url]);
    let [ann, gone] = ["ann --team web", "gone --team web"].map(|words| pleat.add_key(words));
    pleat.keys("revoke gone");
    eventually("the revocation", || pleat.spend(&gone).status() == 401);
    ["", "-wal", "-shm"]
        .iter()
        .for_each(|end| std::fs::remove_file(pleat.home.path(&format!("data/pleat.db{end}"))).unwrap());
    eventually("the salvage", || {
        assert_eq!(pleat.spend(&ann).status(), 200);
        pleat.log().contains("has every record")
    });
    pleat.restart();
    assert_eq!([&ann, &gone].map(|key| pleat.spend(key).status()), [200, 401]);
    assert_eq!(listed(&pleat, "status"), ["valid", "revoked"]);
}

#[cfg(unix)]
#[test]
fn removing_the_table_that_held_a_client_s_rules_shuts_its_stored_key_out() {
    const TABLE: &str = "[clients.ann]\nteam = 'web'\n";
    let pleat = Pleat::for_teams(&obliging(), &[WEB, TABLE].concat());
    let ann = pleat.add_key("ann");
    assert_eq!(pleat.me(&ann, "").json()["team"], "web");
    reload(&pleat, |settings| settings.replace(TABLE, ""));
    assert_has(&pleat.spend(&ann).text(), &["removed from the settings"]);
    assert_eq!(listed(&pleat, "status"), ["not in the settings"]);
}

#[test]
fn without_a_team_a_key_names_its_client_and_a_run_passes_it_on() {
    let provider = obliging();
    let pleat = Pleat::new(&provider, &[]);
    let ann = pleat.add_key("ann");
    assert_eq!([pleat.spend("sk-own").status(), pleat.spend(&ann).status()], [200, 200]);
    assert_eq!(provider.last().header("authorization"), None);
    assert_eq!(pleat.cents_by("client"), json!({"ann": 10, "default": 10}));

    let run = Run::start(&pleat.home, &provider, &[]);
    let mut wire = Wire::connect(run.port).unwrap();
    wire.request(Api::Responses.target(), &[("authorization", &ann)], ten_cents().to_string().as_bytes());
    assert_eq!((wire.read().unwrap().status(), provider.last().header("authorization")), (200, Some(&*ann)));
}

#[test]
fn rotating_gives_no_more_time_and_a_leaked_key_is_revoked_by_itself() {
    let pleat = Pleat::for_teams(&obliging(), "[teams.web]");
    let [leaked, rotated] = ["ann --team web --expires 1h", "ann"].map(|words| pleat.add_key(words));
    assert!(!pleat.keys(&format!("revoke {leaked}")).contains(&leaked));
    eventually("the leaked key is refused", || pleat.spend(&leaked).status() == 401);
    assert_eq!(pleat.spend(&rotated).status(), 200);
    let unknown = pleat.try_keys(&format!("revoke pleat_{}", "0".repeat(48)));
    assert!(unknown.err.contains("does not have that key") && !unknown.err.contains("pleat_0"), "{}", unknown.err);

    pleat.home.move_clock(2 * 3600);
    assert_has(&pleat.spend(&rotated).text(), &["expired"]);
    pleat.try_keys("add ann").fails_with(&["has expired", "--expires never"]);
    assert_eq!(pleat.spend(&pleat.add_key("ann --expires never")).status(), 200);
}

#[cfg(unix)]
#[test]
fn letter_case_loses_no_limit_and_a_name_that_fits_nobody_is_pointed_out() {
    let pleat = Pleat::for_teams(&obliging(), "[teams.ops]\ndaily_usd = 0.05\n[teams.web]\n[teams.data]\n");
    let [olga, dora, _] = ["olga --team ops", "dora --team web", "bob --team data"].map(|words| pleat.add_key(words));
    pleat.keys("grant ops 0.02 --team");
    assert_eq!([pleat.spend(&olga).status(), pleat.spend(&dora).status()], [200, 200]);

    let tables = "[clients.Dora]\ndaily_usd = 0.05\n[clients.bbo]\ndaily_usd = 1\n";
    reload(&pleat, |file| file.replace("teams.ops", "teams.Ops").replace("teams.data", "teams.ml") + tables);
    eventually("the grant holds", || pleat.spend(&olga).text().contains("$0.07"));
    assert_eq!([pleat.spend(&olga).status(), pleat.spend(&dora).status()], [402, 402]);
    pleat.try_keys("add Dora").fails_with(&["'dora' exists already"]);
    for told in [pleat.log(), pleat.home.run(&["check"]).err] {
        assert_has(&told, &["[clients.bbo] has no effect", "That affects bob;"]);
        assert!(!told.contains("Dora"), "{told}");
    }
}
