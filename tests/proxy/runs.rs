//! A new run is a new conversation, even with the same first message.

use std::collections::BTreeSet;

use crate::support::*;

fn conversation(pleat: &Pleat, session: Option<&str>, agent: &Agent) -> String {
    let headers: Vec<(&str, &str)> = session.map(|session| ("x-pleat-session", session)).into_iter().collect();
    pleat.send(agent, &headers)
}

fn run(pleat: &Pleat, session: Option<&str>, steps: usize) -> String {
    let ids: BTreeSet<String> =
        (0..=steps).map(|step| conversation(pleat, session, &Agent::after(Api::Chat, step, 300))).collect();
    assert_eq!(ids.len(), 1);
    ids.into_iter().next().unwrap()
}

#[test]
fn a_nightly_job_that_takes_the_very_same_steps_starts_afresh() {
    let provider = Provider::billing(json!({"prompt_tokens": 10, "completion_tokens": 20_000}));
    let mut pleat = Pleat::new(&provider, &["--session-usd", "1"]);
    let mut ids = BTreeSet::from([run(&pleat, None, 3), run(&pleat, None, 3)]);
    assert_eq!(pleat.total()["round_trips"], 8);
    assert_eq!(pleat.post(Api::Chat, &Agent::after(Api::Chat, 4, 300).request()).status(), 402);
    pleat.restart();
    ids.extend([run(&pleat, None, 3), run(&pleat, None, 0), run(&pleat, None, 0), run(&pleat, Some("s"), 3)]);
    assert_eq!(ids.len(), 6);
}

#[test]
fn runs_of_one_task_at_the_same_time_stay_apart() {
    for sessions in [[Some("a"), Some("b")], [None, None]] {
        let pleat = Pleat::new(&Provider::easy(), &[]);
        let mut agents = [Agent::new(Api::Chat), Agent::new(Api::Chat)];
        agents[1].frame["tools"][0]["function"]["name"] = "another_harness_s".into();
        let ids = [0, 1].map(|run| conversation(&pleat, sessions[run], &agents[run]));
        assert_ne!(ids[0], ids[1]);
        for _ in 0..3 {
            assert_eq!([0, 1].map(|run| conversation(&pleat, sessions[run], agents[run].step(50 + run * 50))), ids);
        }
    }
}

#[test]
fn runs_that_are_alike_in_all_but_their_replies_are_told_apart_by_those() {
    let replies = std::sync::Mutex::new(0..);
    let provider = Provider::new(None, move |_, wire| {
        wire.json(200, &completion(&format!("Reply {}.", replies.lock().unwrap().next().unwrap()), &Value::Null));
    });
    let mut replicas = Pleat::new(&provider, &[]).with_replicas();
    let ids = [0, 1, 2].map(|run| conversation(&replicas[run % replicas.len()], None, &Agent::new(Api::Chat)));
    replicas.iter_mut().for_each(Pleat::restart);
    let steps = [(1, "Go on."), (0, "Go on."), (1, "No, this instead."), (2, "Go on.")];
    for ((run, next), pleat) in steps.into_iter().zip(replicas.iter().cycle()) {
        assert_eq!(conversation(pleat, None, Agent::new(Api::Chat).say(&format!("Reply {run}.")).user(next)), ids[run]);
    }
}

#[test]
fn a_retry_is_no_new_run() {
    let provider = Provider::new(None, |request, wire| match request.header("fail") {
        Some(_) => wire.json(529, &json!({"error": {"type": "overloaded_error"}})),
        None => wire.json(200, &completion("ok", &json!({"prompt_tokens": 10}))),
    });
    let pleat = Pleat::new(&provider, &[]);
    let mut agent = Agent::new(Api::Chat);
    let failed = pleat.call(Api::Chat.target(), &[("fail", "1")], agent.request().to_string());
    let id = failed.header("x-pleat-conversation").unwrap();
    assert_eq!(conversation(&pleat, None, &agent), id);
    agent.step(50);
    assert_eq!([conversation(&pleat, None, &agent), conversation(&pleat, None, &agent)], [id, id]);
}

#[test]
fn a_resumed_or_forked_conversation_finds_its_cut() {
    let provider = Strict::new(4000).start();
    let mut pleat = Pleat::new(&provider, &[]);
    let first = run(&pleat, Some("first"), 13);
    assert!(pleat.cuts() > 0);
    let before = turns(&provider.last().json());
    pleat.restart();
    let ids = [Some("first"), Some("fork"), None].map(|session| {
        let mut agent = Agent::after(Api::Chat, 13, 300);
        let id = conversation(&pleat, session, agent.say("Done.").user(&format!("Go on, {session:?}.")));
        assert!(turns(&provider.last().json()).starts_with(&before) && pleat.cuts() == 0);
        id
    });
    assert!(ids[0] == first && ids[1] != first);
}
