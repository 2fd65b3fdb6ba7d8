//! Subagents and side jobs, such as titles, are told apart from the conversation that they serve.

use std::collections::HashSet;

use crate::support::*;

const CLASS: &str = "x-claude-code-request-class";

#[test]
fn a_side_job_takes_neither_the_page_nor_the_recording() {
    let provider = Strict::new(6000).start();
    let pleat = Pleat::new(&provider, &["--record", "saved"]);
    let session = ("x-pleat-session", "one");
    let (mut agent, id) = pleat.run_agent(Api::Chat, 18, &[session]);
    let mut said = agent.clone();
    said.say("Done.").user(&format!("Suggest a TITLE. {}", words(1, 2000)));
    let mut guessed = said.clone();
    guessed.frame["tools"].take();
    assert_eq!([pleat.send(&said, &[session, (CLASS, "auxiliary")]), pleat.send(&guessed, &[session])], [&*id; 2]);
    let mut alone = Agent::new(Api::Chat);
    alone.frame["tools"].take();
    alone.history[0]["content"] = "Write a TITLE.".into();
    assert_ne!(pleat.send(&alone, &[session]), id);

    let recording = std::fs::read_to_string(pleat.home.path(&format!("saved/{id}.json"))).unwrap();
    for text in [recording, pleat.call(&format!("GET /ui/conversation?id={id}"), &[], "").text()] {
        assert!(text.contains("file_17.rs") && !text.contains("TITLE"));
    }
    assert_eq!(pleat.send(agent.step(20), &[session]), id);
    assert_eq!((pleat.cuts(), pleat.figures("miss", "round_trips")), (1, json!({"cut": 1})));
}

#[test]
fn the_ledger_tells_subagents_and_side_jobs_apart() {
    let provider = Provider::easy();
    let (pleat, agent) = (Pleat::new(&provider, &[]), Agent::new(Api::Messages));
    let of_session = |hint| pleat.send(&agent, &[("x-claude-code-session-id", "one"), hint]);
    let agents = [(CLASS, "main"), ("x-claude-code-agent-id", "a"), ("x-claude-code-agent-id", "b")].map(of_session);
    assert_eq!(HashSet::from(agents).len(), 3);
    [(CLASS, "Compaction"), (CLASS, "<new>"), ("accept", "*/*")].into_iter().for_each(|hint| drop(of_session(hint)));
    assert_eq!(
        pleat.figures("kind", "round_trips"),
        json!({"main": 1, "subagent": 2, "compaction": 1, "other": 1, "": 1})
    );
    assert_eq!(pleat.report(&["--kind", "subagent"])["total"]["round_trips"], 2);
}

#[test]
fn a_title_for_a_chat_is_a_side_job_and_a_lasting_change_is_not() {
    let provider = Provider::easy();
    let pleat = Pleat::new(&provider, &["--record", "saved"]);
    let mut chat = Agent::new(Api::Chat);
    chat.frame["tools"].take();
    let id = pleat.send(&chat, &[]);
    (0..4).for_each(|turn| _ = pleat.send(chat.say(&words(turn, 50)).user("Go on."), &[]));
    let recording = || std::fs::read_to_string(pleat.home.path(&format!("saved/{id}.json"))).unwrap();

    let mut other = chat.clone();
    other.frame["model"] = "small".into();
    other.history[0]["content"] = "You write a TITLE.".into();
    assert_eq!(pleat.send(other.say("Done.").user("Name this chat."), &[]), id);
    assert!(!recording().contains("TITLE"));
    assert_eq!(pleat.figures("kind", "round_trips")["auxiliary"], 1);
    assert_eq!(pleat.figures("miss", "round_trips"), json!({}));

    assert_eq!(pleat.send(other.say("A name.").user("And another?"), &[]), id);
    assert!(recording().contains("TITLE"));
}

#[test]
fn a_side_job_that_is_sent_again_is_still_one() {
    let provider = Provider::easy();
    let pleat = Pleat::new(&provider, &[]);
    pleat.run_agent(Api::Chat, 8, &[]);
    let mut title = Agent::after(Api::Chat, 2, 300);
    title.frame["tools"].take();
    title.say("Done.").user("Name this chat.");
    (0..3).for_each(|_| _ = pleat.send(&title, &[]));
    assert_eq!(pleat.figures("kind", "round_trips")["auxiliary"], 3);
}
