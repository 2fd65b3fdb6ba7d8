//! Invariants 2 to 5, over generated conversations: valid, fitting, with the instructions, and holding still.

use proptest::prelude::*;

use crate::support::*;

const WINDOW: u64 = 5000;

/// `None` is a screenshot.
fn moves() -> impl Strategy<Value = Vec<Option<Move>>> {
    prop::collection::vec(prop::option::weighted(0.92, any_move(WINDOW as usize)), 8..24)
}

fn check(api: Api, strategy: &str) {
    let provider = Strict::new(WINDOW).start();
    let pleat = Pleat::new(&provider, &["--strategy", strategy]);
    let conversations = std::cell::Cell::new(0);
    let outcome = seeded_runner(6, api as u64 * 100 + strategy.len() as u64).run(&moves(), |moves| {
        conversations.set(conversations.get() + 1);
        let (mut agent, first, cuts) = (Agent::new(api), provider.posts().len(), pleat.cuts());
        let mut said = vec![TASK.to_owned(), format!("This is run {}.", conversations.get())];
        agent.say("Anything else?").user(&said[1]);
        for (step, next) in moves.iter().enumerate() {
            match next {
                Some(next) => next.play(step, &mut agent, &mut said),
                None => _ = agent.screenshot(100),
            }
            let reply = pleat.post(api, &agent.request());
            prop_assert_eq!(reply.status(), 200, "{}", reply.text());
            let sent = provider.last().json();
            prop_assert!(has_in_order(&said, &sent), "the user's words are not all there, in order");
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
