//! Reasoning stays wherever it is valid, and goes for good where a cut has voided it.

use crate::support::*;

/// Runs a tool loop in which each step opens with the thinking that the provider sent.
fn think(pleat: &mut Pleat, model: &str, steps: usize) {
    let mut agent = Agent::new(Api::Messages);
    agent.frame["model"] = model.into();
    for step in 0..steps {
        if step % 11 == 10 {
            pleat.restart();
        }
        agent.thinking = Some(pleat.ok(Api::Messages, &agent.request()).json()["content"][0].take());
        agent.step(300);
    }
}

#[test]
fn voided_thinking_goes_for_good_and_an_unknown_model_s_rule_is_learned_once() {
    for (model, refusals) in [("claude-opus-5-5", 0), ("m", 1)] {
        let provider = Strict::new(5000).with(|strict| strict.binds_reasoning = true).start();
        think(&mut Pleat::new(&provider, &["--window", "5000"]), model, 40);
        let posts = provider.posts();
        assert_eq!(posts.len(), 40 + refusals);
        let has_newest = |request: &&Message| turns(&request.json()).iter().rev().nth(1).unwrap().reasoning.is_some();
        let cuts = breaks(&posts) - refusals;
        assert!(
            cuts >= 3 && posts.iter().filter(has_newest).count() == posts.len() - 1 - cuts,
            "only a cut may cost the newest block"
        );
    }
}

#[test]
fn a_model_that_does_not_bind_keeps_its_thinking_through_a_cut() {
    let provider = Strict::new(5000).start();
    think(&mut Pleat::new(&provider, &["--window", "5000"]), "claude-sonnet-4-5", 30);
    let sent = provider.last().json();
    let replies: Vec<&Value> =
        sent["messages"].as_array().unwrap().iter().filter(|turn| turn["role"] == "assistant").collect();
    assert!(
        sent.to_string().contains("<pleat_record>")
            && replies.iter().all(|turn| turn["content"][0]["type"] == "thinking")
    );
}

#[test]
fn the_open_turn_keeps_its_leading_block_and_its_results_shrink_instead() {
    let provider = Strict::new(3000).start();
    let (lead, mut agent) =
        (json!({"type": "thinking", "thinking": "First, read.", "signature": "sig"}), Agent::new(Api::Messages));
    agent.thinking = Some(lead.clone());
    for _ in 0..20 {
        agent.step(600);
    }
    Pleat::new(&provider, &["--strategy", "drop"]).ok(Api::Messages, &agent.request());
    let sent = provider.last().json();
    assert_eq!(sent["messages"][1]["content"][0], lead);
    assert_has(&sent["messages"][2].to_string(), &["lines omitted"]);
}

#[test]
fn chat_s_reasoning_fields_and_thought_signatures_stay_with_their_calls() {
    let provider = Strict::new(4000).start();
    let mut agent = Agent::new(Api::Chat);
    for step in 0..20 {
        agent.calls(&[(json!({"text": words(step, 400)}), words(step, 400).into())]);
    }
    for turn in agent.history.iter_mut().filter(|turn| turn["role"] == "assistant") {
        turn["reasoning_content"] = "I should read.".into();
        turn["tool_calls"][0]["extra_content"] = json!({"google": {"thought_signature": "sig"}});
    }
    Pleat::new(&provider, &["--strategy", "truncate"]).ok(Api::Chat, &agent.request());
    let sent = provider.last().text();
    let calls = sent.matches("\"tool_calls\"").count();
    assert!((2..20).contains(&calls));
    assert_eq!([sent.matches("I should read.").count(), sent.matches("thought_signature").count()], [calls, calls]);
}
