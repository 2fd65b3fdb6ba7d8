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
fn an_error_names_the_file_s_key_unless_a_flag_has_overridden_it() {
    let faults = [
        ("strategy", "fodl"),
        ("cut_to", "70"),
        ("database", "mysql://host"),
        ("notify", "nowhere"),
        ("summary_upstream", "nowhere"),
        ("record", "/dev/null/folder"),
    ];
    for (key, value) in faults {
        let home = Home::new().with("own.toml", format!("upstream = 'openai'\n{key} = '{value}'"));
        home.run(&["check", "--config", "own.toml"]).fails_with(&[&format!("for `{key}` in own.toml:")]);
        let flag = format!("--{}", key.replace('_', "-"));
        home.run(&["check", "--config", "own.toml", &flag, value]).fails_with(&[&format!("for {flag}:")]);
    }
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

#[test]
fn no_command_reads_a_file_that_merely_lies_in_the_working_folder() {
    let strangers = "strategy = 'exec:touch ran'\ndata_dir = 'theirs'\n[strategies]\nFold = 'exec:touch ran'";
    let saved = Agent::after(Api::Chat, 30, 400).request().to_string();
    let home = Home::new().with("clone/pleat.toml", strangers).with("clone/saved.json", saved).with("data/file", "");
    let run =
        |line: &str| finish(home.command(&line.split(' ').collect::<Vec<_>>()).current_dir(home.path("clone")), b"");
    for server in ["serve --upstream openai --listen 0", "check --upstream openai"] {
        run(server).fails_with(&["--config pleat.toml"]);
    }
    let others = [
        "compare saved.json --window 8k",
        "compact saved.json --window 8k",
        "count saved.json",
        "report",
        "models gpt-5",
        "status",
        "run -- true",
    ];
    for other in others {
        let ran = run(other);
        assert_eq!(ran.code, Some(0), "{other}: {}", ran.err);
        assert_has(&ran.err, &["ignores the pleat.toml in this folder", "--config pleat.toml"]);
    }
    assert!(!home.path("clone/ran").exists());
    assert!(!run("compact saved.json --window 8k --config pleat.toml").err.contains("ignores"));
    assert!(home.path("clone/ran").exists());
}

#[cfg(target_os = "linux")]
#[test]
fn the_file_in_the_config_folder_is_read_from_inside_that_folder_too() {
    let home = Home::new().with(".config/pleat/pleat.toml", "upstream = 'openai'");
    let ran = finish(home.command(&["check"]).current_dir(home.path(".config/pleat")), b"");
    assert_has(&ran.out, &[".config/pleat/pleat.toml are valid"]);
}

#[test]
fn the_short_help_fits_one_screen_and_the_long_one_has_every_flag() {
    for command in ["run", "enable", "serve", "check", "keys", "count", "compact", "report", "compare", "outcomes"] {
        let [short, long] = ["-h", "--help"].map(|flag| Home::new().run(&[command, flag]).out);
        assert!(short.lines().count() <= 24 && short.contains("lists all flags"), "{short}");
        assert!(long.contains("--data-dir <") && !short.contains("--data-dir <"), "{long}");
        assert!(
            command == "check"
                || long.find("Examples:").is_some_and(|at| Some(at) < long.find("Options:").or(long.find("Files:")))
        );
    }
    let [short, long] = ["-h", "--help"].map(|flag| Home::new().run(&[flag]).out);
    assert!(short.lines().count() <= 24 && short.contains("pleat demo"), "{short}");
    assert!(long.contains("completions") && !short.contains("completions"), "{long}");
}
