//! A cut follows its history to another model, a fork or a rewind, and never reaches an unrelated history.

use std::collections::HashSet;

use crate::support::*;

/// Starts pleat with a small window for the model `m`, and a large one for the model `large`.
fn with_two_windows(provider: &Provider) -> Pleat {
    let windows = "[models.m]\nwindow = 6000\n[models.large]\nwindow = 100000";
    Pleat::at(Home::new().with("pleat.toml", windows), &["--upstream", &provider.url])
}

#[test]
fn a_cut_carries_over_to_another_model_and_back() {
    let provider = Strict::new(6000).with(|it| it.announces = false).start();
    let mut pleat = Pleat::new(&provider, &["--window", "6000"]);
    let (mut agent, id) = pleat.run_agent(Api::Chat, 18, &[]);
    assert_eq!(pleat.cuts(), 1);
    for model in ["other", "m", "third"] {
        pleat.restart();
        agent.frame["model"] = model.into();
        assert_eq!(pleat.send(agent.step(20), &[]), id);
    }
    assert_eq!((breaks(&provider.posts()), &pleat.total()["cuts"]), (1, &json!(1)));
}

#[test]
fn a_cut_is_made_again_where_the_history_is_rewritten_for_a_model_with_a_larger_window() {
    let provider = Provider::new(None, |request, wire| Strict::new(100_000).answer(request, wire));
    let mut pleat = with_two_windows(&provider);
    let session = [("x-pleat-session", "one")];
    let (mut agent, id) = pleat.run_agent(Api::Chat, 30, &session);
    let before = size(&provider.last().json());
    pleat.restart();
    agent.frame["model"] = "large".into();
    agent.history[1]["content"] = format!("You are the large model. {TASK}").into();
    agent.history.insert(2, json!({"role": "system", "content": "The date is today."}));
    for _ in 0..3 {
        assert_eq!(pleat.send(agent.step(20), &session), id);
        assert!(size(&provider.last().json()) < before + 300);
    }
    assert_eq!((pleat.cuts(), pleat.metric("pleat_cuts_total", &[("reason", "model_changed")])), (1, 1.0));
}

#[test]
fn a_cut_is_made_again_where_a_fork_or_a_rewind_also_rewrites_the_history_for_another_model() {
    let cases = [("fork", 30, true), ("fork", 24, false), ("one", 24, true)];
    for (session, steps, restarts) in cases {
        let provider = Provider::new(None, |request, wire| Strict::new(100_000).answer(request, wire));
        let mut pleat = with_two_windows(&provider);
        pleat.run_agent(Api::Chat, 30, &[("x-pleat-session", "one")]);
        if restarts {
            pleat.restart();
        }
        let mut agent = Agent::after(Api::Chat, steps, 300);
        agent.frame["model"] = "large".into();
        agent.history[1]["content"] = format!("You are the large model. {TASK}").into();
        agent.say("Well?").user("Try another way.");
        for _ in 0..3 {
            pleat.send(agent.step(20), &[("x-pleat-session", session)]);
            assert!(size(&provider.last().json()) < 6000, "{session}, {steps} steps");
        }
        assert_eq!(pleat.metric("pleat_cuts_total", &[("reason", "model_changed")]), 1.0);
    }
}

#[test]
fn a_cut_from_another_model_is_made_again_after_each_later_rewrite() {
    let provider = Strict::new(100_000).start();
    let pleat = with_two_windows(&provider);
    let (mut agent, _) = pleat.run_agent(Api::Chat, 30, &[]);
    agent.frame["model"] = "large".into();
    pleat.send(agent.step(20), &[]);
    for result in [5, 7] {
        assert_eq!(agent.history[result]["role"], "tool");
        agent.history[result]["content"] = "[cleared]".into();
        for _ in 0..2 {
            pleat.send(agent.step(20), &[]);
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
        let pleat = with_two_windows(&provider);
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
        let (mut agent, _) = pleat.run_agent(Api::Chat, 30, &[("x-pleat-session", "one")]);
        pleat.restart_with(&["--trigger", trigger]);
        agent.history[1]["content"] = format!("The date is today. {TASK}").into();
        pleat.send(agent.step(20), &[("x-pleat-session", "fork")]);
        assert_eq!(provider.last().json() != agent.request(), is_cut, "with --trigger {trigger}");
    }
}

#[test]
fn a_repeated_run_makes_its_own_cuts_and_a_resumed_one_inherits_them() {
    let provider = Strict::new(6000).start();
    let mut pleat = Pleat::new(&provider, &[]);
    let (mut agent, first) = pleat.run_agent(Api::Chat, 18, &[("x-pleat-session", "first")]);
    let folded = provider.last().json();
    pleat.restart_with(&["--strategy", "drop"]);
    pleat.send(&agent, &[("x-pleat-session", "resumed")]);
    assert_eq!(provider.last().json(), folded);
    let resumed = pleat.send(agent.step(20), &[("x-pleat-session", "resumed")]);
    for headers in [&[("x-pleat-session", "again")][..], &[]] {
        pleat.run_agent(Api::Chat, 18, headers);
        assert_ne!(provider.last().json(), folded);
    }

    assert_eq!(pleat.figures("strategy", "cuts"), json!({"fold": 1, "drop": 2}));
    assert_eq!(pleat.figures("strategy", "round_trips"), json!({"fold": 21, "drop": 38}));
    assert_eq!(pleat.figures("session", "inherited_cuts"), json!({"first": 0, "resumed": 1, "again": 0, "": 0}));
    assert_has(&pleat.home.run(&["report", "--each", "--session", "resumed"]).out, &[&format!(",{first},api,\n")]);
    assert_has(&pleat.call(&format!("GET /ui/conversation?id={resumed}"), &[], "").text(), &["inherited from", &first]);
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
            pleat.send(agent.step(100), &[]);
        }
        pleat.cuts()
    });
    assert!(cuts[0] >= 2 && cuts[0].abs_diff(cuts[1]) <= 1, "{cuts:?}");
}

#[test]
fn a_rewind_to_before_pleat_met_the_history_is_cut_for_a_new_model() {
    for headers in [&[][..], &[("x-pleat-session", "one")]] {
        let provider = Strict::new(100_000).start();
        let pleat = Pleat::new(&provider, &["--trigger", "cost", "--keep", "1000"]);
        let mut agent = Agent::after(Api::Chat, 40, 300);
        let ids: HashSet<String> = (0..3).map(|_| pleat.send(agent.step(300), headers)).collect();
        let mut rewound = Agent::after(Api::Chat, 30, 300);
        rewound.frame["model"] = "other".into();
        assert_eq!(HashSet::from([pleat.send(rewound.say("Well?").user("Try another way."), headers)]), ids);
        assert!(size(&provider.last().json()) < 2000, "with {headers:?}");
    }
}

#[test]
fn a_branch_makes_its_own_cut_and_shows_it() {
    let provider = Strict::new(6000).start();
    let pleat = Pleat::new(&provider, &[]);
    pleat.run_agent(Api::Chat, 18, &[]);
    let (mut branch, trunk_requests) = (Agent::after(Api::Chat, 12, 300), provider.posts().len());
    branch.say("Well?").user("Try another way.");
    (0..6).for_each(|_| _ = pleat.send(branch.step(300), &[]));
    assert_eq!((breaks(&provider.posts()[trunk_requests..]), pleat.cuts()), (1, 2));
}
