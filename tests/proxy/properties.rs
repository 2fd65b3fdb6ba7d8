//! Invariants 2 to 5, over generated conversations: valid, fitting, with the instructions, and holding still.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::support::*;

const WINDOW: u64 = 5000;

#[derive(Debug, Clone)]
enum Move {
    /// The tokens of each call's argument and result.
    Calls(Vec<(usize, usize)>),
    Talk(usize),
    /// The user speaks in the middle of a tool loop.
    Interrupt,
    Screenshot,
}

fn moves() -> impl Strategy<Value = Vec<Move>> {
    let tokens = || prop_oneof![2 => Just(0), 12 => 1..400usize, 1 => 2000..8000usize];
    let one = prop_oneof![
        8 => prop::collection::vec((tokens(), tokens()), 1..4).prop_map(Move::Calls),
        2 => tokens().prop_map(Move::Talk),
        1 => Just(Move::Interrupt),
        1 => Just(Move::Screenshot),
    ];
    prop::collection::vec(one, 8..24)
}

fn check(api: Api, strategy: &str) {
    let provider = Strict::new(WINDOW).start();
    let pleat = Pleat::new(&provider, &["--strategy", strategy]);
    let config = Config {
        cases: 6,
        rng_seed: RngSeed::Fixed(api as u64 * 100 + strategy.len() as u64),
        failure_persistence: None,
        max_shrink_iters: 30,
        ..Config::default()
    };
    let conversations = std::cell::Cell::new(0);
    let outcome = TestRunner::new(config).run(&moves(), |moves| {
        conversations.set(conversations.get() + 1);
        let (mut agent, first, cuts) = (Agent::new(api), provider.posts().len(), pleat.cuts());
        let mut said = vec![TASK.to_owned(), format!("This is run {}.", conversations.get())];
        agent.say("Anything else?").user(&said[1]);
        for (step, next) in moves.iter().enumerate() {
            let text =
                |tokens: usize| format!("\"quoted\" \\ 日本語 🙂\r\n{}", words(step, tokens)).repeat(tokens.min(1));
            match next {
                Move::Calls(calls) => agent
                    .calls(&calls.iter().map(|&(a, r)| (json!({"text": text(a)}), text(r).into())).collect::<Vec<_>>()),
                Move::Talk(tokens) => agent.say(&text(tokens + 1)),
                Move::Interrupt => agent.step(50),
                Move::Screenshot => agent.screenshot(100),
            };
            if matches!(next, Move::Talk(_) | Move::Interrupt) {
                said.push(format!("Instruction {step}: mind the \"gap\"."));
                agent.user(said.last().unwrap());
            }
            let reply = pleat.post(api, &agent.request());
            prop_assert_eq!(reply.status(), 200, "{}", reply.text());
            let sent = provider.last().json();
            let places: Vec<Option<usize>> = said.iter().map(|text| said_by("user", &sent).find(text)).collect();
            prop_assert!(places.is_sorted() && places[0] == Some(0), "the user's words are not all there, in order");
            prop_assert_eq!(
                (said_by("system", &sent), &sent["tools"][0]["name"]),
                ("Be careful.\n".to_owned(), &agent.frame["tools"][0]["name"])
            );
            let is_marked = sent.to_string().contains("pleat");
            prop_assert!(is_marked || turns(&sent) == turns(&agent.request()), "something went without a marker");
        }
        let posts = &provider.posts()[first..];
        prop_assert_eq!(posts.len(), moves.len(), "the provider refused a request");
        prop_assert!(breaks(posts) <= pleat.cuts() - cuts);
        Ok(())
    });
    outcome.unwrap();
    assert!(
        pleat.cuts() >= 6 && pleat.metric("pleat_fallbacks_total", &[("reason", "invalid_plan")]) == 0.0,
        "{}",
        pleat.log()
    );
}

#[test]
fn drop_keeps_the_invariants() {
    APIS.into_iter().for_each(|api| check(api, "drop"));
}

#[test]
fn truncate_keeps_the_invariants() {
    APIS.into_iter().for_each(|api| check(api, "truncate"));
}

#[test]
fn mask_keeps_the_invariants() {
    APIS.into_iter().for_each(|api| check(api, "mask"));
}

#[test]
fn fold_keeps_the_invariants() {
    APIS.into_iter().for_each(|api| check(api, "fold"));
}
