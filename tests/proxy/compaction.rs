//! Histories that have broken other compactors.

use crate::support::*;

#[test]
fn parallel_calls_go_or_stay_together_with_their_results() {
    for (api, strategy) in APIS.into_iter().flat_map(|api| ["drop", "truncate"].map(|strategy| (api, strategy))) {
        let provider = Strict::new(4000).start();
        let (pleat, mut agent) = (Pleat::new(&provider, &["--strategy", strategy]), Agent::new(api));
        for step in 0..8 {
            let calls: Vec<_> =
                (0..10).map(|call| (json!({"path": call}), words(step * 10 + call, 90).into())).collect();
            pleat.ok(api, &agent.calls(&calls).request());
        }
        assert!(pleat.cuts() >= 2 && provider.posts().len() == 8);
    }
}

#[test]
fn drop_removes_whole_steps_and_truncate_shortens_them_first() {
    let mut agent = Agent::new(Api::Chat);
    for step in 0..6 {
        agent.calls(&[(
            json!({"path": "a.rs", "text": format!("\"é\\{}", words(step, 600))}),
            words(step + 50, 600).into(),
        )]);
    }
    let sent = |strategy| {
        let provider = Strict::new(8000).start();
        Pleat::new(&provider, &["--strategy", strategy]).ok(Api::Chat, &agent.request());
        provider.last().json()
    };
    let dropped = sent("drop");
    assert_has(&said_by("user", &dropped), &["Omitted above to save room: 4 steps."]);
    assert_eq!(said_by("tool", &dropped), format!("{}\n{}\n", words(54, 600), words(55, 600)));
    let (truncated, whole) = (turns(&sent("truncate")), turns(&agent.request()));
    assert!(truncated.iter().filter(|turn| turn.role == "assistant").all(|turn| whole.contains(turn)));
    assert_has(&truncated[3].text, &["\n[pleat: ", " lines omitted]\n"]);
}

#[test]
fn the_newest_result_is_cut_within_when_nothing_else_will_do() {
    for api in APIS {
        let provider = Strict::new(8000).start();
        let one_line = format!("[\"first\",{}\"last\"]", "{\"id\":12345,\"name\":\"日本\"},".repeat(24_000));
        Pleat::new(&provider, &[]).ok(api, &Agent::new(api).calls(&[(json!({}), one_line.into())]).request());
        assert_has(&said_by("tool", &provider.last().json()), &["[\"first\"", "characters omitted]", "\"last\"]"]);
        assert!(size(&provider.last().json()) > 3000 && provider.posts().len() == 1);
    }
}

#[test]
fn arguments_without_long_strings_can_be_cut_too() {
    for api in APIS {
        let provider = Strict::new(2000).start();
        let table = json!({"rows": (0..5000).collect::<Vec<u32>>()});
        Pleat::new(&provider, &[]).ok(api, &Agent::new(api).calls(&[(table, "ok".into())]).request());
        assert_has(&provider.last().text(), &["arguments omitted"]);
    }
}

#[test]
fn a_floor_that_cannot_shrink_is_not_cut_again_for_nothing() {
    for (system, status) in [(3300, 200), (5000, 400)] {
        let provider = Strict::new(4000).start();
        let (pleat, mut agent) = (Pleat::new(&provider, &[]), Agent::new(Api::Chat));
        agent.history[0]["content"] = words(0, system).into();
        for _ in 0..12 {
            assert_eq!(pleat.post(Api::Chat, &agent.step(20).request()).status(), status);
        }
        assert!(pleat.cuts() <= 2 && provider.posts().len() <= 14, "{}", pleat.log());
        assert_has(&said_by("user", &provider.last().json()), &[TASK]);
    }
}

#[test]
fn the_user_s_only_message_yields_only_when_it_cannot_fit() {
    let provider = Strict::new(4000).start();
    let pleat = Pleat::new(&provider, &[]);
    let ask = |tokens| json!({"model": "m", "messages": [{"role": "user", "content": words(1, tokens)}]});
    pleat.ok(Api::Chat, &ask(3500));
    assert_eq!(provider.last().json(), ask(3500));
    pleat.ok(Api::Chat, &ask(9000));
    assert_has(&provider.last().text(), &["lines omitted"]);
}

#[test]
fn a_cap_that_leaves_no_room_is_lowered_with_its_thinking_budget() {
    let provider = Strict::new(8000).start();
    let mut agent = Agent::after(Api::Messages, 2, 500);
    (agent.frame["max_tokens"], agent.frame["thinking"]) =
        (json!(32000), json!({"type": "enabled", "budget_tokens": 31999}));
    Pleat::new(&provider, &[]).ok(Api::Messages, &agent.request());
    let sent = provider.last().json();
    let cap = sent["max_tokens"].as_u64().unwrap();
    assert!(cap > 6500 && sent["thinking"]["budget_tokens"].as_u64().unwrap() < cap && provider.posts().len() == 1);
    assert_eq!(sent["messages"], agent.request()["messages"]);
}

#[test]
fn json_that_a_tree_parser_would_refuse_or_round_survives_a_cut() {
    let provider = Provider::easy();
    let pleat = Pleat::new(&provider, &["--window", "4000"]);
    let mut agent = Agent::after(Api::Messages, 20, 400);
    agent.calls(&[(json!({"deep": "DEEP", "big": "BIG"}), format!("HALF {}", words(99, 9000)).into())]);
    agent.history.last_mut().unwrap()["content"].as_array_mut().unwrap().push(json!({"type": "hologram", "beam": [1]}));
    let (deep, big) = ("[".repeat(1000) + &"]".repeat(1000), "123456789012345678901234567890e999");
    let body =
        agent.request().to_string().replace("\"DEEP\"", &deep).replace("\"BIG\"", big).replace("HALF", "\\ud83d");
    assert!(pleat.call("POST /v1/messages", &[], body).number("x-pleat-tokens-sent") < 4000);
    assert_has(&provider.last().text(), &[&deep, big, r#"{"type":"hologram","beam":[1]}"#, "omitted"]);
}

#[test]
fn system_turns_and_opaque_items_stay_wherever_they_stand() {
    let pinned = [
        (
            Api::Messages,
            json!({"role": "system", "content": "The date has changed.", "output_config": {"effort": "low"}}),
        ),
        (Api::Responses, json!({"type": "compaction", "encrypted_content": "gAAAAopaque"})),
        (Api::Responses, json!({"type": "additional_tools", "tools": [{"type": "function", "name": "late"}]})),
    ];
    for (api, item) in pinned {
        let provider = Strict::new(2000).start();
        let mut agent = Agent::after(api, 3, 300);
        agent.history.push(item.clone());
        for _ in 0..20 {
            agent.step(300);
        }
        Pleat::new(&provider, &["--strategy", "drop"]).ok(api, &agent.request());
        assert_has(&provider.last().text(), &[&item.to_string(), "<pleat_record>"]);
    }
}

#[test]
fn every_kind_of_call_in_responses_keeps_its_output() {
    let provider = Provider::easy();
    let pleat = Pleat::new(&provider, &["--window", "3000", "--strategy", "truncate"]);
    let mut agent = Agent::new(Api::Responses);
    for step in 0..30 {
        let (kind, text) = (["custom_tool_call", "shell_call", "apply_patch_call"][step % 3], words(step, 400));
        let output = if kind == "shell_call" { json!([{"stdout": text, "stderr": ""}]) } else { text.into() };
        agent.history.push(json!({"type": kind, "call_id": step.to_string(), "name": "exec", "input": "ls"}));
        agent.history.push(json!({"type": format!("{kind}_output"), "call_id": step.to_string(), "output": output}));
    }
    assert!(pleat.ok(Api::Responses, &agent.request()).number("x-pleat-tokens-sent") < 1500);
    let sent = provider.last().json();
    let ids: Vec<&Value> = sent["input"].as_array().unwrap().iter().filter_map(|item| item.get("call_id")).collect();
    assert!(ids.len() >= 6 && ids.chunks(2).all(|pair| pair.len() == 2 && pair[0] == pair[1]));
}

#[test]
fn nothing_is_edited_when_the_server_holds_the_history_or_the_trigger_is_off() {
    let provider = Provider::easy();
    let pleat = Pleat::new(&provider, &["--window", "2000"]);
    let mut request = Agent::after(Api::Responses, 20, 300).request();
    pleat.ok(Api::Responses, &request);
    let cut = provider.last().json();
    pleat.call("POST /v1/responses", &[("x-pleat-trigger", "off")], request.to_string());
    assert_eq!(provider.last().json(), request);
    pleat.ok(Api::Responses, &request);
    assert_eq!(provider.last().json(), cut);
    request["previous_response_id"] = "resp_1".into();
    pleat.ok(Api::Responses, &request);
    assert_eq!((provider.last().json(), pleat.tokens()[0], pleat.cuts()), (request, 40, 1));
}

#[test]
fn counting_tokens_answers_for_what_would_be_sent_and_makes_no_cut() {
    let provider = Provider::easy();
    let pleat = Pleat::new(&provider, &["--window", "2000", "--cache-marks", "off"]);
    let request = Agent::after(Api::Messages, 20, 300).request();
    pleat.call("POST /v1/messages/count_tokens", &[], request.to_string());
    let counted = provider.last();
    assert_eq!(
        (counted.path(), pleat.cuts(), &pleat.total()["round_trips"]),
        ("/v1/messages/count_tokens", 0, &json!(0))
    );
    pleat.ok(Api::Messages, &request);
    assert_eq!((provider.last().json(), pleat.cuts()), (counted.json(), 1));
}

#[test]
fn old_screenshots_go_before_the_image_limit_is_hit() {
    let provider = Strict::new(900_000).start();
    let (pleat, mut agent) = (Pleat::new(&provider, &[]), Agent::new(Api::Messages));
    for _ in 0..110 {
        pleat.ok(Api::Messages, &agent.screenshot(10).request());
        let sent = turns(&provider.last().json());
        assert!(sent.iter().map(|turn| turn.images).sum::<usize>() <= 100 && sent.last().unwrap().images == 1);
    }
    assert_has(&provider.last().text(), &["1280x720 image omitted"]);
    assert_eq!(breaks(&provider.posts()), 1);
}

#[test]
fn the_files_that_aider_resends_yield_only_after_all_older_history() {
    let provider = Strict::new(6000).start();
    let (files, mut agent) = (words(77, 3500), Agent::new(Api::Chat));
    for round in 0..20 {
        agent.say(&words(round, 300)).user(&format!("Change number {round}."));
    }
    agent.say("Done.").user(&files).say("Ok, I will edit those files.").user("Rename the function.");
    Pleat::new(&provider, &[]).ok(Api::Chat, &agent.request());
    assert_has(&said_by("user", &provider.last().json()), &[TASK, &files, "Rename the function."]);
}

#[test]
fn output_that_is_sent_as_the_user_yields_before_what_the_user_typed() {
    let provider = Strict::new(3000).start();
    let mut agent = Agent::new(Api::Chat);
    for step in 0..40 {
        let reply =
            if step == 3 { "Use tabs, please.".to_owned() } else { format!("<output>\n{}</output>", words(step, 150)) };
        agent.say("```bash\nls\n```").user(&reply);
    }
    Pleat::new(&provider, &[]).ok(Api::Chat, &agent.request());
    assert_has(&said_by("user", &provider.last().json()), &[TASK, "Use tabs, please.", &words(39, 150)]);
}

#[test]
fn a_budget_holds_prompts_under_it_whatever_the_window() {
    let provider = Strict::new(1_000_000).start();
    let (pleat, mut agent) = (Pleat::new(&provider, &["--budget", "3000"]), Agent::new(Api::Chat));
    for _ in 0..30 {
        pleat.ok(Api::Chat, &agent.step(400).request());
    }
    assert!(provider.posts().iter().all(|request| size(&request.json()) <= 3000));
}

#[test]
fn a_history_is_cut_before_the_harness_would_compact_it() {
    let provider = Provider::easy();
    let claude = ("user-agent", "claude-cli/2.1");
    let cases = [
        (&[][..], &[("originator", "codex_exec")][..], "gpt-6.3-astra", 1),
        (&[], &[("originator", "codex_exec")], "gpt-6.2-sol", 0),
        (&["--harness-window", "800k"], &[("originator", "codex_exec")], "gpt-6.3-astra", 0),
        (&[], &[("user-agent", "python")], "gpt-6.3-astra", 0),
        (&[], &[claude], "claude-sonnet-4-6", 1),
        (&[], &[claude, ("anthropic-beta", "context-1m-2025-08-07")], "claude-sonnet-4-6", 0),
    ];
    let mut request = Agent::after(Api::Chat, 55, 4000).request();
    for (flags, headers, model, cuts) in cases {
        let pleat = Pleat::new(&provider, &[&["--window", "1M", "--strategy", "drop"], flags].concat());
        request["model"] = model.into();
        pleat.call(Api::Chat.target(), headers, request.to_string());
        assert_eq!(pleat.cuts(), cuts, "{flags:?} {headers:?} {model}");
    }
}
