//! `pleat enable`, the service that it sets up, and `pleat disable`.

use std::os::unix::fs::PermissionsExt;

use crate::support::*;

/// It starts and stops the service as systemd would, except that it holds no socket.
const SYSTEMCTL: &str = r#"#!/bin/sh
PATH=/usr/bin:/bin
echo "$*" >> "$HOME/calls"
case "$2" in restart|disable) [ -f "$HOME/pid" ] && kill -9 "$(cat "$HOME/pid")" && rm "$HOME/pid" && sleep 0.2;; esac
case "$2" in restart)
  [ -f "$HOME/broken" ] && echo "Job for pleat.service failed." >&2 && exit 1
  sh -c "exec $(sed -n 's/^ExecStart=//p' "$HOME/.config/systemd/user/pleat.service")" > /dev/null 2>&1 &
  echo $! > "$HOME/pid";;
esac
exit 0
"#;

fn with_program(home: Home, name: &str, script: &str) -> Home {
    let home = home.with(&format!("bin/{name}"), script);
    std::fs::set_permissions(home.path(&format!("bin/{name}")), PermissionsExt::from_mode(0o755)).unwrap();
    home
}

#[test]
fn each_harness_keeps_its_upstream_and_gets_its_files_back() {
    let files = [
        (CLAUDE_SETTINGS, "{\r\n\t\"model\": \"opus\"\r\n}"),
        (
            CODEX_SETTINGS,
            "# Mine.\nprofile = 'work'\n[profiles.work]\nmodel_provider = 'corp'\n[model_providers.corp]\nbase_url = 'https://corp.example/v1'\n",
        ),
        (
            ".config/opencode/opencode.jsonc",
            "// Mine.\n{\"provider\": {\"own\": {\"options\": {\"baseURL\": \"https://own.example\"}}},}",
        ),
        (".pi/agent/models.json", "{}"),
        (
            ".cline/data/settings/providers.json",
            r#"{"lastUsedProvider": "anthropic", "providers": {"anthropic": {"settings": {"apiKey": "k"}}}}"#,
        ),
        (".gemini/.env", "\u{feff}# Mine.\r\nGEMINI_API_KEY=k"),
        (
            ".qwen/settings.json",
            r#"{"modelProviders": {"openai": [{"id": "a"}, {"id": "b", "baseUrl": "https://q.example"}]}}"#,
        ),
        (".qwen/.env", "export ANTHROPIC_BASE_URL='https://r.example' # Mine.\n"),
        (".aider.conf.yml", "openai-api-base: \"https://s.example\"\nread:\n  - a.md\n"),
    ];
    let home = bare_home().with(".aider/x", "");
    let home = home.with(".gemini/settings.json", r#"{"security": {"auth": {"selectedType": "gemini-api-key"}}}"#);
    let home = files.into_iter().fold(home, |home, (name, text)| home.with(name, text));
    let enabled = Enabled::in_home(home, &["--recall", "on", "--status-line", "on"]);
    let (home, claude) = (&enabled.home, enabled.json(CLAUDE_SETTINGS));
    assert_eq!(claude["env"]["ANTHROPIC_BASE_URL"], enabled.origin() + "/claude-anthropic");
    assert_eq!(
        [&claude["env"]["ENABLE_TOOL_SEARCH"], &claude["permissions"]["allow"][0]],
        ["true", "mcp__pleat__recall"]
    );
    assert!(claude["statusLine"]["command"].as_str().unwrap().ends_with("pleat status"));
    assert_eq!(enabled.json(".claude.json")["mcpServers"]["pleat"]["args"][0], "mcp");
    assert_has(&enabled.text(CODEX_SETTINGS), &["# Mine.", "/codex-corp/v1\"", "[mcp_servers.pleat]"]);
    let after_first = files.map(|(name, _)| enabled.text(name));
    assert!(after_first.iter().all(|text| text.contains(&enabled.origin())));

    let again = home.run(&["enable", "--no-service"]);
    let upstreams = ["to https://api.anthropic.com.", "to https://corp.example/v1.", "to https://own.example."];
    assert_has(&again.out, &[&upstreams[..], &["needs no change", "--recall on"]].concat());
    assert_has(
        &again.out,
        &["https://q.example", "https://r.example", "https://s.example", "model \"a\" bypasses pleat"],
    );
    assert_eq!(files.map(|(name, _)| enabled.text(name)), after_first);
    let doctor = home.run(&["doctor"]).out;
    assert_eq!(doctor.matches("goes through pleat").count(), 8, "{doctor}");

    home.run(&["enable", "codex", "--no-service", "--recall", "off"]);
    assert!(!enabled.text(CLAUDE_SETTINGS).contains("recall") && !home.path(".claude.json").exists());

    // Neither damaged settings nor a damaged store stand in the way.
    let home = home.clone().with(".config/pleat/pleat.toml", "[").with("data/pleat.db", "rubbish");
    assert_eq!(home.run(&["disable"]).code, Some(0));
    assert_eq!(files.map(|(name, _)| enabled.text(name)), files.map(|(_, text)| text));
    assert_has(&home.run(&["disable"]).out, &["not enabled"]);
    assert!(!home.path(".aider/oauth-keys.env").exists());
}

#[test]
fn later_edits_a_status_line_a_link_and_a_mode_all_stay() {
    let home = bare_home().with("dotfiles/claude.json", r#"{"statusLine": {"command": "mine"}}"#).with(".claude/x", "");
    std::os::unix::fs::symlink("../dotfiles/claude.json", home.path(CLAUDE_SETTINGS)).unwrap();
    std::fs::set_permissions(home.path(CLAUDE_SETTINGS), PermissionsExt::from_mode(0o640)).unwrap();
    let enabled = Enabled::in_home(home, &["--status-line", "on"]);
    let mut settings = enabled.json("dotfiles/claude.json");
    settings["env"]["MINE"] = "1".into();
    let home = enabled.home.clone().with(CLAUDE_SETTINGS, settings.to_string());
    assert_eq!(home.run(&["disable"]).code, Some(0));
    assert_eq!(enabled.json(CLAUDE_SETTINGS), json!({"statusLine": {"command": "mine"}, "env": {"MINE": "1"}}));
    assert!(home.path(CLAUDE_SETTINGS).is_symlink());
    assert_eq!(home.path(CLAUDE_SETTINGS).metadata().unwrap().permissions().mode() & 0o777, 0o640);
}

#[test]
fn a_gateway_stays_the_upstream_until_the_user_names_another() {
    let home = bare_home().with(CLAUDE_SETTINGS, "{}");
    let address = format!("127.0.0.1:{}", free_fixed_port());
    let upstreams = |flags: &[&str], variables: &[(&str, &str)]| {
        let mut command =
            home.command(&[&["enable", "claude", "codex", "--no-service", "--listen", &address], flags].concat());
        let out = finish(command.envs(variables.iter().copied()), b"").out;
        out.lines().filter_map(|line| Some(line.split_once("pleat to https://")?.1.to_owned())).collect::<Vec<_>>()
    };
    let variables = [("ANTHROPIC_BASE_URL", "https://a.example"), ("OPENAI_BASE_URL", "https://o.example")];
    // Codex ignores its variable, so its login must not go there.
    let by_login = "api.openai.com/v1 or https://chatgpt.com/backend-api/codex.";
    assert_eq!([upstreams(&[], &variables), upstreams(&[], &[])], [["a.example.", by_login]; 2]);
    assert_eq!([upstreams(&["--upstream", "https://b.example"], &[]), upstreams(&[], &[])], [["b.example."; 2]; 2]);
    home.clone().with(CLAUDE_SETTINGS, r#"{"env": {"ANTHROPIC_BASE_URL": "https://c.example"}}"#);
    assert_eq!(upstreams(&[], &[]), ["c.example.", "b.example."]);

    // A copy that pleat has not made is the user's to undo, and they are told how.
    let copy = format!("[profiles.other]\nopenai_base_url = 'http://{address}/codex-openai/v1'\n");
    home.clone().with(CODEX_SETTINGS, home.contents(CODEX_SETTINGS) + &copy);
    assert_has(&home.run(&["disable"]).out, &["/codex-openai stood for https://b.example"]);
    home.run(&["disable"]).fails_with(&["not enabled", CODEX_SETTINGS]);
}

#[test]
fn a_harness_that_is_started_for_another_gateway_sends_its_key_only_there() {
    let (usual, other) = (Provider::easy(), Provider::easy());
    let mut enabled = Enabled::in_home(bare_home().with("shop/x", ""), &["claude", "--upstream", &usual.url]);
    enabled.start();
    let call_with = |base_url: &str, model: &str| {
        let body = asking(Api::Chat, model, Value::Null).to_string();
        let head = "POST /claude-anthropic/v1/chat/completions HTTP/1.1\r\nconnection: close";
        let mut harness = std::process::Command::new("bash");
        // The newest process with the socket shows no variables, like one that is starting or ending.
        let script = "exec 3<>/dev/tcp/127.0.0.1/$0; env -i /bin/cat <&3 & cat >&3; wait";
        harness.args(["-c", script, &enabled.port.to_string()]);
        harness.env("ANTHROPIC_BASE_URL", base_url).current_dir(enabled.home.path("shop"));
        finish(&mut harness, format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).as_bytes()).out
    };
    let own_address = format!("http://localhost:{}/claude-anthropic", enabled.port);
    for (base_url, model, provider) in [("", "a", &usual), (&other.url, "b", &other), (&own_address, "c", &usual)] {
        call_with(base_url, model);
        assert_eq!(provider.last().json()["model"], model);
    }
    assert_has(&call_with("gateway", "d"), &["400", "an invalid ANTHROPIC_BASE_URL"]);
    // No prompt has named a folder.
    let rows = enabled.home.run(&["report", "--json", "--by", "project", "--project", "shop"]).json();
    assert_eq!(rows["total"]["round_trips"], 3);

    let home = with_program(enabled.home.clone(), "claude", "#!/bin/sh\necho \"$ANTHROPIC_BASE_URL\"; read line");
    let mut command = home.command(&["run", "--", "claude"]);
    command.env("ANTHROPIC_BASE_URL", &other.url);
    Run::of(command).call("POST /via-anthropic/v1/chat/completions", &asking(Api::Chat, "e", Value::Null));
    assert_eq!(other.last().json()["model"], "e");
}

#[test]
fn a_running_pleat_has_a_new_route_before_a_harness_is_pointed_at_it() {
    let (first, second) = (Provider::easy(), Provider::easy());
    let enabled = Enabled::before(&first, &[]);
    let flags = ["enable", "claude", "--no-service", "--upstream", &second.url, "--data-dir", "other"];
    assert_has(&enabled.home.run(&flags).out, &["pleat is running"]);
    enabled.post("one", &Agent::new(Api::Chat), &[("x-mark", "1")]);
    assert_eq!(second.last().header("x-mark"), Some("1"));
}

#[test]
fn nothing_changes_where_the_harness_would_then_fail_or_leak() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let [taken_address, free] =
        [taken.local_addr().unwrap().port(), free_fixed_port()].map(|it| format!("127.0.0.1:{it}"));
    std::thread::spawn(move || taken.incoming().for_each(drop));
    let cases: [(&[&str], &str, &str, &str); 8] = [
        (&["--listen", &free], "", "{}", "no service manager"),
        (&["--no-service", "--listen", &taken_address], "", "{}", "another program listens"),
        (&["--no-service", "--listen", "0.0.0.0:8787"], "", "{}", "--listen"),
        (&["--no-service", "--listen", &free, "--strategy", "none"], "", "{}", "none"),
        (&["--no-service", "--listen", &free], "", "{\"model\":", "not valid JSON"),
        (&["--no-service", "--listen", &free], "", "// Mine.\n{}", "strict JSON"),
        (&["--no-service", "--listen", &free], "CLAUDE_CODE_USE_BEDROCK", "{}", "pleat run"),
        (&["--no-service", "--listen", &free, "codex"], "http_proxy", "{}", "NO_PROXY"),
    ];
    for (flags, variable, settings, cause) in cases {
        let home = bare_home().with(CLAUDE_SETTINGS, settings);
        let mut command = home.command(&[&["enable", "claude"], flags].concat());
        finish(command.envs(Some((variable, "1")).filter(|_| !variable.is_empty())), b"").fails_with(&[cause]);
        assert_eq!(home.contents(".claude"), settings);
        assert!(!home.path(".config").exists() && !home.path(".codex").exists(), "{cause}");
    }
    bare_home().run(&["enable", "--no-service"]).fails_with(&["found no harness"]);
}

#[test]
#[cfg(target_os = "linux")]
fn no_harness_is_pointed_at_a_service_that_does_not_start() {
    let home = with_program(bare_home(), "systemctl", SYSTEMCTL).with(CLAUDE_SETTINGS, "{}").with("broken", "");
    let enable = ["enable", "--listen", &format!("127.0.0.1:{}", free_fixed_port())];
    home.run(&enable).fails_with(&["did not start", "Job for pleat.service failed"]);
    assert_eq!([home.contents(".claude"), home.contents(".config")], ["{}", ""]);

    std::fs::remove_file(home.path("broken")).unwrap();
    let [first, second, doctor] = [&enable[..], &enable, &["doctor"]].map(|arguments| home.run(arguments));
    let restarts = home.contents("calls").matches("restart").count();
    let disabled = home.run(&["disable"]);
    assert_has(&first.out, &["pleat is running", "--status-line on"]);
    assert_eq!((second.code, doctor.code, restarts), (Some(0), Some(0), 2), "{}{}", second.err, doctor.out);
    assert_has(&disabled.out, &["The service is stopped and removed"]);
    assert_eq!([home.contents(".claude"), home.contents(".config")], ["{}", ""]);
}

#[test]
fn the_service_knows_the_project_the_saved_flags_and_the_harness_s_own_window() {
    let provider = Strict::new(1_000_000).start();
    let enabled = Enabled::before(&provider, &["--strategy", "drop"]);
    let mut agent = Agent::new(Api::Chat);
    agent.history[0]["content"] = "Environment:\n - Primary working directory: /home/ann/shop\n".into();
    (0..45).for_each(|_| _ = agent.step(2000));
    assert_eq!(enabled.post("one", &agent, &[]).status(), 200);
    assert!(size(&provider.last().json()) > 90_000);

    let mut settings = enabled.json(CLAUDE_SETTINGS);
    settings["autoCompactWindow"] = 100_000.into();
    let home = enabled.home.clone().with(CLAUDE_SETTINGS, settings.to_string());
    eventually("the new window is kept", || {
        std::thread::sleep(std::time::Duration::from_millis(300));
        enabled.post("one", agent.step(10), &[]);
        size(&provider.last().json()) < 60_000
    });
    enabled.post("one", &Agent::new(Api::Chat), &[("x-claude-code-request-class", "auxiliary")]);
    let rows = home.run(&["report", "--json", "--by", "project,strategy"]).json()["rows"].take();
    assert_eq!((rows.as_array().unwrap().len(), &rows[0]["name"]), (1, &json!("shop / drop")));
    assert_eq!(enabled.open(Api::Chat.target(), &[], &agent.request()).read().unwrap().status(), 404);
}

#[test]
fn codex_s_upstream_follows_its_login_from_request_to_request() {
    let (for_keys, for_logins) = (Provider::easy(), Provider::easy());
    let mut enabled = Enabled::in_home(bare_home(), &["codex"]);
    let saved = ".config/pleat/enabled.v1.json";
    let text = enabled.text(saved).replace("https://api.openai.com/v1", &for_keys.url);
    let text = text.replace("https://chatgpt.com/backend-api/codex", &for_logins.url);
    assert!(!text.contains("https://"));
    enabled.home.clone().with(saved, text);
    enabled.start();
    for (model, headers, provider) in [("a", &[][..], &for_keys), ("b", &[("chatgpt-account-id", "1")], &for_logins)] {
        let request = asking(Api::Chat, model, Value::Null);
        enabled.open("POST /codex/v1/chat/completions", headers, &request).read().unwrap();
        assert_eq!(provider.last().json()["model"], model);
    }
}

#[test]
fn a_run_takes_the_service_s_place_even_while_that_is_stopped() {
    let provider = Strict::new(1_000_000).start();
    let mut enabled = Enabled::before(&provider, &["--strategy", "drop"]);
    enabled.stop();
    let home =
        with_program(enabled.home.clone(), "claude", "#!/bin/sh\necho \"$ANTHROPIC_BASE_URL\"; read line; exit 0");
    let run = Run::of(home.command(&["run", "--keep", "9000", "--", "claude"]));
    let mut wire = Wire::connect(run.port).unwrap();
    let body = Agent::new(Api::Chat).request().to_string();
    wire.request("POST /via-anthropic/v1/chat/completions", &[("x-claude-code-session-id", "a b")], body.as_bytes());
    assert_eq!(wire.read().unwrap().status(), 200);
    assert_has(&run.end()[1], &["To resume through pleat: pleat run --keep 9000 -- claude --resume 'a b'\n"]);
    assert_eq!(home.run(&["report", "--json", "--by", "strategy"]).json()["rows"][0]["name"], "drop");

    for arguments in [&["--version"][..], &["mcp", "list"]] {
        assert_eq!(home.run(&[&["run", "--", "claude"], arguments].concat()).err, "");
    }
}

#[test]
fn only_a_chatgpt_login_that_may_have_a_region_is_warned_of() {
    use base64::Engine;
    for (plan, residency, is_warned) in
        [("plus", "no_constraint", false), ("enterprise", "", true), ("pro", "us", true)]
    {
        let claims =
            json!({"https://api.openai.com/auth": {"chatgpt_plan_type": plan, "chatgpt_compute_residency": residency}});
        let token = format!("e30.{}.x", base64::prelude::BASE64_URL_SAFE_NO_PAD.encode(claims.to_string()));
        let home = with_program(bare_home(), "codex", "#!/bin/sh\n");
        let home = home.with(".codex/auth.json", json!({"tokens": {"access_token": token}}).to_string());
        let enable = ["enable", "--no-service", "--listen", &format!("127.0.0.1:{}", free_fixed_port())];
        let server = Pleat::new(&Provider::easy(), &[]);
        let headers = [("user-agent", "codex_cli_rs/1"), ("chatgpt-account-id", "1"), ("authorization", &token)];
        server.call(Api::Chat.target(), &headers, Agent::new(Api::Chat).request().to_string());
        let said = [home.run(&["run", "--", "codex"]).err, home.run(&enable).out, server.log()];
        assert_eq!(said.map(|text| text.contains("regional routing")), [is_warned; 3], "{plan}");
    }
}

#[test]
fn a_gateway_is_found_in_each_form_that_the_harness_reads_or_else_nothing_changes() {
    let login = r#"{"security": {"auth": {"selectedType": "gemini-api-key"}}}"#;
    let home = |name, text| bare_home().with(".gemini/settings.json", login).with(name, text);
    let read = [
        ("gemini", ".gemini/.env", "GOOGLE_GEMINI_BASE_URL: https://corp.example"),
        ("aider", ".env", "HOST=corp.example\nOPENAI_API_BASE=\"https://${HOST}/v1\""),
        ("aider", ".aider.conf.yml", "\"openai-api-base\": https://corp.example"),
    ];
    for (harness, name, text) in read {
        let enabled = Enabled::in_home(home(name, text), &[harness]);
        assert_has(&enabled.home.run(&["doctor"]).out, &["goes through pleat to", "https://corp.example"]);
    }
    let unread = [
        (".env", "OPENAI_API_BASE=https://${HOST}/v1", "write its value out"),
        (".aider.conf.yml", "set-env:\n  - OPENAI_API_BASE=https://corp.example", "one line"),
        (".aider.conf.yml", "openai-api-base:\n  https://corp.example", "one line"),
        (".aider.conf.yml", "{openai-api-base: https://corp.example}", "one line"),
        (".aider.conf.yml", "env-file: own.env", "one line"),
    ];
    for (name, text, remedy) in unread {
        let home = home(name, text).with("own.env", "OPENAI_API_BASE=https://corp.example");
        for arguments in [&["enable", "aider", "--no-service"][..], &["run", "--", "aider"]] {
            assert_has(&home.run(arguments).err, &[remedy]);
        }
        assert!(home.contents(name) == text && !home.path(".aider").exists());
    }
}
