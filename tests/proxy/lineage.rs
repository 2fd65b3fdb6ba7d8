//! A conversation stays one, and its cache misses get the right cause, however the harness rewrites its history.

use std::collections::HashSet;

use crate::support::*;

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
            ids.insert(pleat.send(chat.clone().user(&format!("{}{question}", words(turn + 100, 300))), &[]));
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
fn runs_without_a_session_stay_apart_although_their_first_steps_are_the_same() {
    let provider = Provider::easy();
    let pleat = Pleat::new(&provider, &[]);
    let mut agents = vec![Agent::new(Api::Chat); 3];
    for step in 0..6 {
        let ids: HashSet<String> = agents.iter().map(|agent| pleat.send(agent, &[])).collect();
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
        let turn = |turn| pleat.send(chat.say("Yes.").user(&format!("Topic {topic}, turn {turn}")), &[]);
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
            (first_step..20).map(|steps| pleat.send(&sliding(Api::Messages, steps, 6), headers)).collect();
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
    (0..40).for_each(|steps| _ = pleat.send(&sliding(Api::Chat, steps, 16), &[]));
    let summaries = provider.posts().iter().filter(|request| request.json()["tools"].is_null()).count();
    assert!((1..=3).contains(&summaries), "{summaries} summaries");
}

#[test]
fn a_history_that_its_harness_has_compacted_begins_a_new_conversation() {
    let provider = Provider::easy();
    let (pleat, session) = (Pleat::new(&provider, &[]), [("x-pleat-session", "one")]);
    let (_, id) = pleat.run_agent(Api::Chat, 18, &session);
    let mut compacted = sliding(Api::Chat, 19, 5);
    compacted.history[1]["content"] = "A summary of the earlier steps.".into();
    assert_ne!(pleat.send(&compacted, &session), id);
}

#[test]
fn an_edit_under_a_cut_is_booked_to_the_harness() {
    let provider = Strict::new(6000).start();
    let pleat = Pleat::new(&provider, &[]);
    let (mut agent, id) = pleat.run_agent(Api::Chat, 18, &[]);
    agent.history[5]["content"] = "An edited result.".into();
    assert_eq!(pleat.send(agent.step(20), &[]), id);
    assert_eq!(pleat.figures("miss", "round_trips"), json!({"cut": 1, "history_rewritten": 1}));
    let page = pleat.call(&format!("GET /ui/conversation?id={id}"), &[], "").text();
    assert_has(&page, &["because the harness rewrote messages under the previous cut"]);
}

#[test]
fn the_branches_of_a_fork_are_not_taken_for_rewrites() {
    let provider = Strict::new(6000).start();
    let pleat = Pleat::new(&provider, &[]);
    let (trunk, _) = pleat.run_agent(Api::Chat, 10, &[]);
    let mut branches = ["Go left.", "Go right."].map(|words| trunk.clone().say("Which way?").user(words).clone());
    for _ in 0..12 {
        branches.iter_mut().for_each(|branch| _ = pleat.send(branch.step(300), &[]));
    }
    let misses = pleat.figures("miss", "round_trips");
    assert!(misses["cut"].as_u64() > Some(0) && misses["history_rewritten"].is_null(), "{misses}");
}

#[test]
fn two_processes_on_one_folder_book_one_miss_for_one_cut() {
    let provider = Strict::new(6000).start();
    let first = Pleat::new(&provider, &[]);
    let second = Pleat::new(&provider, &["--data-dir", first.home.path("data").to_str().unwrap()]);
    let mut agent = Agent::new(Api::Chat);
    for turn in 0..20 {
        [&first, &second][turn % 2].send(agent.step(300), &[("x-pleat-session", "one")]);
        eventually("the round-trip is booked", || first.total()["round_trips"] == turn + 1);
    }
    assert_eq!((first.cuts(), first.figures("miss", "round_trips")), (1, json!({"cut": 1})));
}

#[test]
fn another_task_after_many_canned_steps_is_no_rewind() {
    let provider = Provider::easy();
    let pleat = Pleat::new(&provider, &[]);
    let ids = ["Go left.", "Go right."].map(|task| {
        let mut agent = Agent::after(Api::Chat, 50, 10);
        let id = pleat.send(agent.say("Ready.").user(task), &[]);
        (0..28).for_each(|_| assert_eq!(pleat.send(agent.step(10), &[]), id));
        id
    });
    assert_ne!(ids[0], ids[1]);
}

#[test]
fn a_miss_after_the_harness_has_dropped_old_reasoning_is_booked_to_it() {
    let provider = Provider::new(None, |request, wire| {
        let cached = json!({"cached_tokens": request.number("cached")});
        let usage = json!({"input_tokens": size(&request.json()), "input_tokens_details": cached});
        wire.json(200, &json!({"status": "completed", "output": [], "usage": usage}));
    });
    let (pleat, mut agent) = (Pleat::new(&provider, &[]), Agent::after(Api::Responses, 5, 1000));
    pleat.send(&agent, &[("cached", "4000")]);
    agent.history.retain(|item| item["type"] != "reasoning");
    pleat.send(agent.say("Done.").user("Go on."), &[("cached", "0")]);
    assert_eq!(pleat.figures("miss", "round_trips"), json!({"history_rewritten": 1}));
}
