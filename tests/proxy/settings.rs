//! A wrong setting stops the start with its name, its value and what would work.

use crate::support::*;

#[test]
fn wrong_flags_and_variables_are_named() {
    let home = Home::new();
    let serve = |flags: &[&str]| home.run(&[&["serve", "--upstream", "http://127.0.0.1:9"], flags].concat());
    serve(&["--window", "lots"]).fails_with(&["--window", "lots", "32768"]);
    serve(&["--strategy", "magic"]).fails_with(&["--strategy", "magic", "truncate"]);
    serve(&["--strategy", "exec:no-such-program"]).fails_with(&["--strategy", "no-such-program", "PATH"]);
    serve(&["--trigger", "never"]).fails_with(&["--trigger", "never", "window, cost or off"]);
    serve(&["--config", "missing.toml"]).fails_with(&["missing.toml"]);
    serve(&["--database", "mysql://user:hunter2@host"]).fails_with(&["--database", "mysql://***@host", "postgres://"]);
    home.run(&["serve", "--upstream", "opnai"]).fails_with(&["--upstream", "opnai", "openai"]);
    home.run(&["serve"]).fails_with(&["--upstream", "openai"]);
    finish(home.command(&["serve"]).env("PLEAT_WINDOW", "-5"), b"").fails_with(&["--window", "-5"]);
    home.run(&["report", "--data-dir", "typo"]).fails_with(&["no ledger", "typo"]);
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    serve(&["--listen", &taken.local_addr().unwrap().to_string()]).fails_with(&["cannot listen", "--listen"]);
}

#[test]
fn wrong_keys_in_the_file_are_named() {
    let cases: [(&str, &[&str]); 9] = [
        ("windwo = 1", &["windwo", "window"]),
        ("window = 'big'", &["`window`", "big", "32768"]),
        ("store_outage = 'maybe'", &["`store_outage`", "maybe", "admit"]),
        ("\nwindow = ", &["line 2"]),
        ("[models.m]\ninput = -1", &["models.m", "-1", "input"]),
        ("[models.m]\nwindwo = 1", &["models.m", "windwo", "window"]),
        ("[models.gpt-4.1]\nwindow = 9000", &["[models.\"gpt-4.1\"]"]),
        ("[upstreams.v1]\nurl = 'openai'", &["upstreams.v1", "none of"]),
        ("[upstreams.a]\nurl = 'openai'\nkey_env = 'UNSET'", &["upstreams.a", "UNSET", "not set"]),
    ];
    for (config, parts) in cases {
        Home::new().with("pleat.toml", config).run(&["serve"]).fails_with(parts);
    }
}

#[test]
fn a_file_as_windows_saves_it_works_like_a_clean_one() {
    let provider = Provider::easy();
    let text = format!(
        "\u{feff}Upstream = '{}'\r\nStrategy = 'DROP'\r\n[Models.\"M*\"]\r\nWindow = '2k'\r\ninput = 1\r\noutput = 5\r\n",
        provider.url
    );
    for file in [text.clone().into_bytes(), text.encode_utf16().flat_map(u16::to_le_bytes).collect()] {
        let pleat = Pleat::at(Home::new().with("pleat.toml", file), &[]);
        pleat.ok(Api::Chat, &Agent::after(Api::Chat, 20, 300).request());
        assert_eq!(
            [pleat.metric("pleat_cuts_total", &[("strategy", "drop")]), pleat.metric("pleat_cost_usd_total", &[])],
            [1.0, 0.00002]
        );
    }
}

#[test]
fn a_flag_outranks_the_file() {
    let provider = Provider::easy();
    let pleat = Pleat::at(
        Home::new().with("pleat.toml", "window = 1000\ntrigger = 'off'"),
        &["--upstream", &provider.url, "--trigger", "window"],
    );
    assert!(pleat.ok(Api::Chat, &Agent::after(Api::Chat, 20, 300).request()).number("x-pleat-tokens-sent") < 1000);
}
