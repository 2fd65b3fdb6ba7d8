//! One conversation stays one, and its cut holds, whatever the harness does.

use std::collections::HashSet;

use crate::support::*;

const CLASS: &str = "x-claude-code-request-class";

/// Returns the conversation's id.
fn send(pleat: &Pleat, agent: &Agent, headers: &[(&str, &str)]) -> String {
    let reply = pleat.call(agent.api.target(), headers, agent.request().to_string());
    assert_eq!(reply.status(), 200, "{}", reply.text());
    reply.header("x-pleat-conversation").unwrap().to_owned()
}

/// A run from its first message on. Returns the agent and its conversation's id.
fn run(pleat: &Pleat, api: Api, steps: usize, headers: &[(&str, &str)]) -> (Agent, String) {
    let mut agent = Agent::new(api);
    let id = send(pleat, &agent, headers);
    (0..steps).for_each(|_| assert_eq!(send(pleat, agent.step(300), headers), id));
    (agent, id)
}

/// A figure for each name of a dimension.
fn figures(pleat: &Pleat, by: &str, figure: &str) -> Value {
    let rows = pleat.report(&["--by", by])["rows"].take();
    rows.as_array().unwrap().iter().map(|row| (row["name"].as_str().unwrap_or_default(), row[figure].clone())).collect()
}

#[test]
fn a_chat_with_passages_in_its_last_message_is_one_conversation_on_any_replica() {
    for api in APIS {
        let provider = Provider::new(Some(100_000), |request, wire| {
            let (text, tokens) = (words(1, 200), size(&request.json()));
            let content = json!([{"type": "output_text", "text": text}]);
            wire.json(
                200,
                &match request.path() {
                    "/v1/chat/completions" => completion(&text, &json!({"prompt_tokens": tokens})),
                    "/v1/messages?beta=true" => {
                        json!({"content": [{"type": "text", "text": text}], "usage": {"input_tokens": tokens}})
                    }
                    _ => {
                        json!({"output": [{"type": "message", "content": content}], "usage": {"input_tokens": tokens}})
                    }
                },
            );
        });
        let mut fleet =
            Pleat::new(&provider, &["--trigger", "cost", "--keep", "1000", "--patience", "100"]).with_replicas();
        let (mut chat, mut ids) = (Agent::new(api), HashSet::new());
        chat.history.pop();
        for turn in 0..40 {
            let question = format!("What is on page {turn}?");
            let replicas = fleet.len();
            let pleat = &mut fleet[turn % replicas];
            ids.insert(send(pleat, chat.clone().user(&format!("{}{question}", words(turn + 100, 300))), &[]));
            chat.user(&question).say(&words(1, 200));
            eventually("the round-trip is booked", || pleat.total()["round_trips"] == turn + 1);
            if turn % 13 == 5 {
                pleat.restart();
            }
        }
        let cuts = fleet[0].total()["cuts"].as_u64().unwrap();
        assert!(ids.len() == 1 && (2..=6).contains(&cuts), "{api:?}: {ids:?}, {cuts} cuts");
    }
}

#[test]
fn a_cut_carries_over_to_another_model_and_back() {
    let provider = Strict::new(6000).with(|it| it.announces = false).start();
    let mut pleat = Pleat::new(&provider, &["--window", "6000"]);
    let (mut agent, id) = run(&pleat, Api::Chat, 18, &[]);
    assert_eq!(pleat.cuts(), 1);
    for model in ["other", "m", "third"] {
        pleat.restart();
        agent.frame["model"] = model.into();
        assert_eq!(send(&pleat, agent.step(20), &[]), id);
    }
    assert_eq!((breaks(&provider.posts()), &pleat.total()["cuts"]), (1, &json!(1)));
}

#[test]
fn a_cut_is_made_again_where_the_history_is_rewritten_for_a_model_with_a_larger_window() {
    let provider = Provider::new(None, |request, wire| Strict::new(100_000).answer(request, wire));
    let windows = "[models.m]\nwindow = 6000\n[models.large]\nwindow = 100000";
    let mut pleat = Pleat::at(Home::new().with("pleat.toml", windows), &["--upstream", &provider.url]);
    let session = [("x-pleat-session", "one")];
    let (mut agent, id) = run(&pleat, Api::Chat, 30, &session);
    let before = size(&provider.last().json());
    pleat.restart();
    agent.frame["model"] = "large".into();
    agent.history[1]["content"] = format!("You are the large model. {TASK}").into();
    agent.history.insert(2, json!({"role": "system", "content": "The date is today."}));
    for _ in 0..3 {
        assert_eq!(send(&pleat, agent.step(20), &session), id);
        assert!(size(&provider.last().json()) < before + 300);
    }
    assert_eq!((pleat.cuts(), pleat.metric("pleat_cuts_total", &[("reason", "model_changed")])), (1, 1.0));
}

#[test]
fn a_cut_is_made_again_where_a_fork_or_a_rewind_also_rewrites_the_history_for_another_model() {
    let cases = [("fork", 30, true), ("fork", 24, false), ("one", 24, true)];
    for (session, steps, restarts) in cases {
        let provider = Provider::new(None, |request, wire| Strict::new(100_000).answer(request, wire));
        let windows = "[models.m]\nwindow = 6000\n[models.large]\nwindow = 100000";
        let mut pleat = Pleat::at(Home::new().with("pleat.toml", windows), &["--upstream", &provider.url]);
        run(&pleat, Api::Chat, 30, &[("x-pleat-session", "one")]);
        if restarts {
            pleat.restart();
        }
        let mut agent = Agent::after(Api::Chat, steps, 300);
        agent.frame["model"] = "large".into();
        agent.history[1]["content"] = format!("You are the large model. {TASK}").into();
        agent.say("Well?").user("Try another way.");
        for _ in 0..3 {
            send(&pleat, agent.step(20), &[("x-pleat-session", session)]);
            assert!(size(&provider.last().json()) < 6000, "{session}, {steps} steps");
        }
        assert_eq!(pleat.metric("pleat_cuts_total", &[("reason", "model_changed")]), 1.0);
    }
}

#[test]
fn a_cut_from_another_model_is_made_again_after_each_later_rewrite() {
    let provider = Strict::new(100_000).start();
    let windows = "[models.m]\nwindow = 6000\n[models.large]\nwindow = 100000";
    let pleat = Pleat::at(Home::new().with("pleat.toml", windows), &["--upstream", &provider.url]);
    let (mut agent, _) = run(&pleat, Api::Chat, 30, &[]);
    agent.frame["model"] = "large".into();
    send(&pleat, agent.step(20), &[]);
    for result in [5, 7] {
        assert_eq!(agent.history[result]["role"], "tool");
        agent.history[result]["content"] = "[cleared]".into();
        for _ in 0..2 {
            send(&pleat, agent.step(20), &[]);
            assert!(size(&provider.last().json()) < 6000, "after item {result} was cleared");
        }
    }
    assert_eq!(pleat.metric("pleat_cuts_total", &[("reason", "history_rewritten")]), 2.0);
}

#[test]
fn an_unrelated_chat_with_the_same_stock_replies_or_examples_is_not_cut() {
    let chat = |model: &str, topic: &str, turns: usize, reply: fn(usize) -> String| {
        let user = |turn| json!({"role": "user", "content": format!("{topic} {turn}. ").repeat(100)});
        let earlier = (0..turns).flat_map(|turn| [user(turn), json!({"role": "assistant", "content": reply(turn)})]);
        json!({"model": model, "messages": Vec::from_iter(earlier.chain([user(turns)]))})
    };
    let stock: fn(usize) -> String = |turn| ["yes", "no"][turn % 2].to_owned();
    let examples: fn(usize) -> String = |turn| format!("The answer to example {turn}.");
    for (first_turns, reply) in [(0, stock), (30, examples)] {
        let provider = Strict::new(100_000).start();
        let windows = "[models.m]\nwindow = 6000\n[models.large]\nwindow = 100000";
        let pleat = Pleat::at(Home::new().with("pleat.toml", windows), &["--upstream", &provider.url]);
        for turns in first_turns..=30 {
            pleat.ok(Api::Chat, &chat("m", "A review", turns, reply));
        }
        assert!(pleat.cuts() > 0);
        let mut other = chat("large", "A letter", 31, reply);
        other["messages"][0]["content"] = "Translate my letters.".into();
        pleat.ok(Api::Chat, &other);
        assert_eq!(provider.last().json(), other);
    }
}

#[test]
fn a_rewritten_fork_at_the_same_model_is_cut_only_if_its_trigger_says_so() {
    for (trigger, is_cut) in [("cost", true), ("window", false)] {
        let provider = Strict::new(100_000).start();
        let home = Home::new().with("pleat.toml", "trigger = 'cost'");
        let mut pleat = Pleat::at(home, &["--upstream", &provider.url, "--keep", "1000", "--patience", "100"]);
        let (mut agent, _) = run(&pleat, Api::Chat, 30, &[("x-pleat-session", "one")]);
        pleat.restart_with(&["--trigger", trigger]);
        agent.history[1]["content"] = format!("The date is today. {TASK}").into();
        send(&pleat, agent.step(20), &[("x-pleat-session", "fork")]);
        assert_eq!(provider.last().json() != agent.request(), is_cut, "with --trigger {trigger}");
    }
}

#[test]
fn a_repeated_run_makes_its_own_cuts_and_a_resumed_one_inherits_them() {
    let provider = Strict::new(6000).start();
    let mut pleat = Pleat::new(&provider, &[]);
    let (mut agent, first) = run(&pleat, Api::Chat, 18, &[("x-pleat-session", "first")]);
    let folded = provider.last().json();
    pleat.restart_with(&["--strategy", "drop"]);
    send(&pleat, &agent, &[("x-pleat-session", "resumed")]);
    assert_eq!(provider.last().json(), folded);
    let resumed = send(&pleat, agent.step(20), &[("x-pleat-session", "resumed")]);
    for headers in [&[("x-pleat-session", "again")][..], &[]] {
        run(&pleat, Api::Chat, 18, headers);
        assert_ne!(provider.last().json(), folded);
    }

    assert_eq!(figures(&pleat, "strategy", "cuts"), json!({"fold": 1, "drop": 2}));
    assert_eq!(figures(&pleat, "strategy", "round_trips"), json!({"fold": 21, "drop": 38}));
    assert_eq!(figures(&pleat, "session", "inherited_cuts"), json!({"first": 0, "resumed": 1, "again": 0, "": 0}));
    assert_has(&pleat.home.run(&["report", "--each", "--session", "resumed"]).out, &[&format!(",{first},api,\n")]);
    assert_has(&pleat.call(&format!("GET /ui/conversation?id={resumed}"), &[], "").text(), &["inherited from", &first]);
}

#[test]
fn a_side_job_takes_neither_the_page_nor_the_recording() {
    let provider = Strict::new(6000).start();
    let pleat = Pleat::new(&provider, &["--record", "saved"]);
    let session = ("x-pleat-session", "one");
    let (mut agent, id) = run(&pleat, Api::Chat, 18, &[session]);
    let mut said = agent.clone();
    said.say("Done.").user(&format!("Suggest a TITLE. {}", words(1, 2000)));
    let mut guessed = said.clone();
    guessed.frame["tools"].take();
    assert_eq!([send(&pleat, &said, &[session, (CLASS, "auxiliary")]), send(&pleat, &guessed, &[session])], [&*id; 2]);
    let mut alone = Agent::new(Api::Chat);
    alone.frame["tools"].take();
    alone.history[0]["content"] = "Write a TITLE.".into();
    assert_ne!(send(&pleat, &alone, &[session]), id);

    let recording = std::fs::read_to_string(pleat.home.path(&format!("saved/{id}.json"))).unwrap();
    for text in [recording, pleat.call(&format!("GET /ui/conversation?id={id}"), &[], "").text()] {
        assert!(text.contains("file_17.rs") && !text.contains("TITLE"));
    }
    assert_eq!(send(&pleat, agent.step(20), &[session]), id);
    assert_eq!((pleat.cuts(), figures(&pleat, "miss", "round_trips")), (1, json!({"cut": 1})));
}

#[test]
fn the_ledger_tells_subagents_and_side_jobs_apart() {
    let provider = Provider::easy();
    let (pleat, agent) = (Pleat::new(&provider, &[]), Agent::new(Api::Messages));
    let of_session = |hint| send(&pleat, &agent, &[("x-claude-code-session-id", "one"), hint]);
    let agents = [(CLASS, "main"), ("x-claude-code-agent-id", "a"), ("x-claude-code-agent-id", "b")].map(of_session);
    assert_eq!(HashSet::from(agents).len(), 3);
    [(CLASS, "Compaction"), (CLASS, "<new>"), ("accept", "*/*")].into_iter().for_each(|hint| drop(of_session(hint)));
    assert_eq!(
        figures(&pleat, "kind", "round_trips"),
        json!({"main": 1, "subagent": 2, "compaction": 1, "other": 1, "": 1})
    );
    assert_eq!(pleat.report(&["--kind", "subagent"])["total"]["round_trips"], 2);
}

#[test]
fn runs_without_a_session_stay_apart_although_their_first_steps_are_the_same() {
    let provider = Provider::easy();
    let pleat = Pleat::new(&provider, &[]);
    let mut agents = vec![Agent::new(Api::Chat); 3];
    for step in 0..6 {
        let ids: HashSet<String> = agents.iter().map(|agent| send(&pleat, agent, &[])).collect();
        assert_eq!(ids.len(), 3, "at step {step}");
        agents.iter_mut().zip(1..).for_each(|(agent, own)| _ = agent.step(if step < 2 { 10 } else { 10 * own }));
    }
    assert_eq!(pleat.report(&["--by", "conversation"])["rows"].as_array().unwrap().len(), 3);
}

#[test]
fn chats_that_open_with_the_same_examples_stay_apart() {
    let provider = Provider::easy();
    let pleat = Pleat::new(&provider, &[]);
    let mut examples = Agent::new(Api::Chat);
    (0..8).for_each(|number| _ = examples.say("Yes.").user(&format!("Example {number}")));
    let converse = |topic: usize| {
        let mut chat = examples.clone();
        let turn = |turn| send(&pleat, chat.say("Yes.").user(&format!("Topic {topic}, turn {turn}")), &[]);
        (0..3).map(turn).collect::<HashSet<String>>()
    };
    let ids: Vec<String> = (0..3).flat_map(converse).collect();
    assert_eq!((ids.len(), HashSet::<&String>::from_iter(&ids).len()), (3, 3));
}

/// The request after `steps` steps, from a harness that sends its task and only the last `kept` of them.
fn sliding(api: Api, steps: usize, kept: usize) -> Agent {
    let mut agent = Agent::new(api);
    let opening = agent.history.len();
    (0..steps.saturating_sub(kept)).for_each(|_| _ = agent.step(300));
    let dropped = agent.history.len();
    (steps.saturating_sub(kept)..steps).for_each(|_| _ = agent.step(300));
    agent.history.drain(opening..dropped);
    agent
}

#[test]
fn a_sliding_history_is_one_conversation_and_is_not_marked() {
    for (first_step, headers) in [(0, &[][..]), (8, &[]), (8, &[("x-pleat-session", "one")])] {
        let provider = Provider::easy();
        let pleat = Pleat::new(&provider, &[]);
        let ids: HashSet<String> =
            (first_step..20).map(|steps| send(&pleat, &sliding(Api::Messages, steps, 6), headers)).collect();
        assert_eq!(ids.len(), 1, "from step {first_step} with {headers:?}");
        let sent = provider.last().json();
        assert!(sent["system"].to_string().contains("cache_control"));
        assert!(!sent["messages"].to_string().contains("cache_control"));
    }
}

#[test]
fn a_sliding_history_pays_for_no_summary_that_its_next_request_could_not_use() {
    let provider = Strict::new(6000).start();
    let pleat = Pleat::new(&provider, &["--strategy", "summarize"]);
    (0..40).for_each(|steps| _ = send(&pleat, &sliding(Api::Chat, steps, 16), &[]));
    let summaries = provider.posts().iter().filter(|request| request.json()["tools"].is_null()).count();
    assert!((1..=3).contains(&summaries), "{summaries} summaries");
}

#[test]
fn a_history_that_its_harness_has_compacted_begins_a_new_conversation() {
    let provider = Provider::easy();
    let (pleat, session) = (Pleat::new(&provider, &[]), [("x-pleat-session", "one")]);
    let (_, id) = run(&pleat, Api::Chat, 18, &session);
    let mut compacted = sliding(Api::Chat, 19, 5);
    compacted.history[1]["content"] = "A summary of the earlier steps.".into();
    assert_ne!(send(&pleat, &compacted, &session), id);
}

#[test]
fn an_edit_under_a_cut_is_booked_to_the_harness() {
    let provider = Strict::new(6000).start();
    let pleat = Pleat::new(&provider, &[]);
    let (mut agent, id) = run(&pleat, Api::Chat, 18, &[]);
    agent.history[5]["content"] = "An edited result.".into();
    assert_eq!(send(&pleat, agent.step(20), &[]), id);
    assert_eq!(figures(&pleat, "miss", "round_trips"), json!({"cut": 1, "history_rewritten": 1}));
    let page = pleat.call(&format!("GET /ui/conversation?id={id}"), &[], "").text();
    assert_has(&page, &["because the harness rewrote messages under the previous cut"]);
}

#[test]
fn the_branches_of_a_fork_are_not_taken_for_rewrites() {
    let provider = Strict::new(6000).start();
    let pleat = Pleat::new(&provider, &[]);
    let (trunk, _) = run(&pleat, Api::Chat, 10, &[]);
    let mut branches = ["Go left.", "Go right."].map(|words| trunk.clone().say("Which way?").user(words).clone());
    for _ in 0..12 {
        branches.iter_mut().for_each(|branch| _ = send(&pleat, branch.step(300), &[]));
    }
    let misses = figures(&pleat, "miss", "round_trips");
    assert!(misses["cut"].as_u64() > Some(0) && misses["history_rewritten"].is_null(), "{misses}");
}

#[test]
fn a_title_for_a_chat_is_a_side_job_and_a_lasting_change_is_not() {
    let provider = Provider::easy();
    let pleat = Pleat::new(&provider, &["--record", "saved"]);
    let mut chat = Agent::new(Api::Chat);
    chat.frame["tools"].take();
    let id = send(&pleat, &chat, &[]);
    (0..4).for_each(|turn| _ = send(&pleat, chat.say(&words(turn, 50)).user("Go on."), &[]));
    let recording = || std::fs::read_to_string(pleat.home.path(&format!("saved/{id}.json"))).unwrap();

    let mut other = chat.clone();
    other.frame["model"] = "small".into();
    other.history[0]["content"] = "You write a TITLE.".into();
    assert_eq!(send(&pleat, other.say("Done.").user("Name this chat."), &[]), id);
    assert!(!recording().contains("TITLE"));
    assert_eq!(figures(&pleat, "kind", "round_trips")["auxiliary"], 1);
    assert_eq!(figures(&pleat, "miss", "round_trips"), json!({}));

    assert_eq!(send(&pleat, other.say("A name.").user("And another?"), &[]), id);
    assert!(recording().contains("TITLE"));
}

#[test]
fn a_side_job_that_is_sent_again_is_still_one() {
    let provider = Provider::easy();
    let pleat = Pleat::new(&provider, &[]);
    run(&pleat, Api::Chat, 8, &[]);
    let mut title = Agent::after(Api::Chat, 2, 300);
    title.frame["tools"].take();
    title.say("Done.").user("Name this chat.");
    (0..3).for_each(|_| _ = send(&pleat, &title, &[]));
    assert_eq!(figures(&pleat, "kind", "round_trips")["auxiliary"], 3);
}

#[test]
fn two_processes_on_one_folder_book_one_miss_for_one_cut() {
    let provider = Strict::new(6000).start();
    let first = Pleat::new(&provider, &[]);
    let second = Pleat::new(&provider, &["--data-dir", first.home.path("data").to_str().unwrap()]);
    let mut agent = Agent::new(Api::Chat);
    for turn in 0..20 {
        send([&first, &second][turn % 2], agent.step(300), &[("x-pleat-session", "one")]);
        eventually("the round-trip is booked", || first.total()["round_trips"] == turn + 1);
    }
    assert_eq!((first.cuts(), figures(&first, "miss", "round_trips")), (1, json!({"cut": 1})));
}

#[test]
fn the_cost_trigger_cuts_as_often_when_two_models_take_turns() {
    let cuts = [["m", "m"], ["m", "other"]].map(|models| {
        let provider = Strict::new(100_000).start();
        let flags = ["--trigger", "cost", "--keep", "1000", "--patience", "100"];
        let prices = "[models.'*']\ninput = 3\noutput = 15\ncache_read = 0.3\ncache_write = 3.75";
        let pleat =
            Pleat::at(Home::new().with("pleat.toml", prices), &[&["--upstream", &provider.url], &flags[..]].concat());
        let mut agent = Agent::new(Api::Chat);
        for model in models.into_iter().cycle().take(60) {
            agent.frame["model"] = model.into();
            send(&pleat, agent.step(100), &[]);
        }
        pleat.cuts()
    });
    assert!(cuts[0] >= 2 && cuts[0].abs_diff(cuts[1]) <= 1, "{cuts:?}");
}

#[test]
fn another_task_after_many_canned_steps_is_no_rewind() {
    let provider = Provider::easy();
    let pleat = Pleat::new(&provider, &[]);
    let ids = ["Go left.", "Go right."].map(|task| {
        let mut agent = Agent::after(Api::Chat, 50, 10);
        let id = send(&pleat, agent.say("Ready.").user(task), &[]);
        (0..28).for_each(|_| assert_eq!(send(&pleat, agent.step(10), &[]), id));
        id
    });
    assert_ne!(ids[0], ids[1]);
}

#[test]
fn a_rewind_to_before_pleat_met_the_history_is_cut_for_a_new_model() {
    for headers in [&[][..], &[("x-pleat-session", "one")]] {
        let provider = Strict::new(100_000).start();
        let pleat = Pleat::new(&provider, &["--trigger", "cost", "--keep", "1000"]);
        let mut agent = Agent::after(Api::Chat, 40, 300);
        let ids: HashSet<String> = (0..3).map(|_| send(&pleat, agent.step(300), headers)).collect();
        let mut rewound = Agent::after(Api::Chat, 30, 300);
        rewound.frame["model"] = "other".into();
        assert_eq!(HashSet::from([send(&pleat, rewound.say("Well?").user("Try another way."), headers)]), ids);
        assert!(size(&provider.last().json()) < 2000, "with {headers:?}");
    }
}

#[test]
fn a_branch_makes_its_own_cut_and_shows_it() {
    let provider = Strict::new(6000).start();
    let pleat = Pleat::new(&provider, &[]);
    run(&pleat, Api::Chat, 18, &[]);
    let (mut branch, trunk_requests) = (Agent::after(Api::Chat, 12, 300), provider.posts().len());
    branch.say("Well?").user("Try another way.");
    (0..6).for_each(|_| _ = send(&pleat, branch.step(300), &[]));
    assert_eq!((breaks(&provider.posts()[trunk_requests..]), pleat.cuts()), (1, 2));
}

#[test]
fn a_miss_after_the_harness_has_dropped_old_reasoning_is_booked_to_it() {
    let provider = Provider::new(None, |request, wire| {
        let cached = json!({"cached_tokens": request.number("cached")});
        let usage = json!({"input_tokens": size(&request.json()), "input_tokens_details": cached});
        wire.json(200, &json!({"status": "completed", "output": [], "usage": usage}));
    });
    let (pleat, mut agent) = (Pleat::new(&provider, &[]), Agent::after(Api::Responses, 5, 1000));
    send(&pleat, &agent, &[("cached", "4000")]);
    agent.history.retain(|item| item["type"] != "reasoning");
    send(&pleat, agent.say("Done.").user("Go on."), &[("cached", "0")]);
    assert_eq!(figures(&pleat, "miss", "round_trips"), json!({"history_rewritten": 1}));
}
