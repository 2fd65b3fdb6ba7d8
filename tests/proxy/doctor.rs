//! `pleat doctor` names each fault in one line, with its remedy.

use crate::support::*;

/// The one line about a fault, where the shell has these variables and stands in this folder.
#[track_caller]
fn fault(enabled: &Enabled, variables: &[(&str, &str)], folder: &str) -> String {
    let mut command = enabled.home.command(&["doctor"]);
    let ran = finish(command.envs(variables.iter().copied()).current_dir(enabled.home.path(folder)), b"");
    let faults: Vec<&str> = ran.out.lines().filter(|line| !line.starts_with("ok ")).collect();
    assert_eq!((ran.code, faults.len()), (Some(1), 1), "{}{}", ran.out, ran.err);
    faults[0].to_owned()
}

#[test]
fn it_tells_a_stopped_service_from_another_program_on_the_port() {
    bare_home().run(&["doctor"]).fails_with(&[]);
    let provider = Provider::raw(|_, _| panic!("the doctor has called the provider"));
    let mut enabled = Enabled::before(&provider, &[]);
    let report = enabled.home.run(&["doctor", "--json"]).json();
    let names: Vec<&Value> = report["checks"].as_array().unwrap().iter().map(|check| &check["name"]).collect();
    assert_eq!(names, ["service", "version", "store", "claude", "codex"]);

    enabled.stop();
    assert_has(&fault(&enabled, &[], ""), &["not running", "serve --enabled"]);
    let other = Pleat::at(Home::new(), &["--upstream", "openai", "--listen", &format!("127.0.0.1:{}", enabled.port)]);
    assert_has(&fault(&enabled, &[], ""), &["another pleat is listening on", "--listen"]);
    drop(other);
    let listener = std::net::TcpListener::bind(("127.0.0.1", enabled.port)).unwrap();
    std::thread::spawn(move || listener.incoming().for_each(drop));
    assert_has(&fault(&enabled, &[], ""), &["another program is listening on"]);
}

#[test]
fn it_sees_an_old_binary_that_still_runs() {
    let home = bare_home();
    let (program, address) = (home.path("pleat"), format!("127.0.0.1:{}", free_fixed_port()));
    // A file that this process has written could still be open in a child of another test, and so be busy.
    let install = || {
        let _ = std::fs::remove_file(&program);
        assert!(
            std::process::Command::new("cp").arg(env!("CARGO_BIN_EXE_pleat")).arg(&program).status().unwrap().success()
        );
    };
    install();
    finish(&mut home.command_of(&program, &["enable", "codex", "--no-service", "--listen", &address]), b"");
    let mut enabled = Enabled::of(home);
    enabled.start_program(&program);
    assert_eq!(enabled.home.run(&["doctor"]).code, Some(0));
    install();
    assert_has(&fault(&enabled, &[], ""), &["an old binary", "restart it"]);
}

#[test]
fn it_names_what_overrides_a_harness_s_settings() {
    let project = json!({"env": {"ANTHROPIC_BASE_URL": "https://other.example"}}).to_string();
    let home = bare_home().with(CLAUDE_SETTINGS, "{}").with("shop/.claude/settings.json", project);
    let mut enabled = Enabled::in_home(home, &[]);
    enabled.start();
    let variables = [
        ("CLAUDE_CONFIG_DIR", "/nowhere", "reads /nowhere/settings.json"),
        ("CLAUDE_CODE_USE_BEDROCK", "1", "pleat run"),
        ("HTTPS_PROXY", "http://127.0.0.1:9", "NO_PROXY"),
    ];
    for (name, value, words) in variables {
        assert_has(&fault(&enabled, &[(name, value)], ""), &[name, words]);
    }
    let ran =
        finish(enabled.home.command(&["doctor"]).env("ANTHROPIC_BASE_URL", "https://user:secret@corp.example"), b"");
    assert_has(&ran.out, &["with ANTHROPIC_BASE_URL set, Claude Code goes through pleat to https://corp.example."]);
    assert_has(&fault(&enabled, &[], "shop"), &["https://other.example", "shop/.claude/settings.json"]);

    // A command that a session starts has the settings as its variables.
    let settings = enabled.json(CLAUDE_SETTINGS);
    let inherited = settings["env"].as_object().unwrap().iter().map(|(name, value)| (name, value.as_str().unwrap()));
    for arguments in [&["doctor"][..], &["enable", "--no-service"]] {
        assert_eq!(finish(enabled.home.command(arguments).envs(inherited.clone()), b"").code, Some(0));
    }
    assert_eq!(enabled.json(CLAUDE_SETTINGS), settings);
    enabled.home.clone().with(CLAUDE_SETTINGS, "{}");
    assert_has(&fault(&enabled, &[], ""), &["env.ANTHROPIC_BASE_URL", "pleat enable claude"]);
}

#[test]
fn it_names_a_store_that_cannot_be_written() {
    for blocker in ["data", "data/pleat.db/file"] {
        let enabled = Enabled::in_home(bare_home().with(blocker, ""), &["codex"]);
        let report: Value = serde_json::from_str(&enabled.home.run(&["doctor", "--json"]).out).unwrap();
        assert_eq!([&report["ok"], &report["checks"][2]["ok"]], [false, false]);
        assert_has(report["checks"][2]["message"].as_str().unwrap(), &["cannot be written", "--data-dir"]);
    }
}
