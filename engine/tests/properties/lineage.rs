//! Harnesses that rewrite the end of their history, fork it, rewind it and change its model.

use std::collections::HashSet;

use pleat_strategies::Tokens;
use pleat_testkit::agent::{APIS, Agent, TASK, words};
use pleat_testkit::moves::{has_in_order, seeded_runner};
use pleat_testkit::turns::{defect, size, turns};
use pleat_wire::Api;
use pleat_wire::json::Json;
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::world::World;

const WINDOW: Tokens = 4000;
const STEP_TOKENS: usize = 150;
/// A cut leaves room for about ten steps.
const MIN_STEPS_PER_CUT: usize = 5;
const CASES: u32 = 24;

#[derive(Debug, Clone, Copy)]
enum Habit {
    OnlyAppends,
    /// It ends each request with a note, which the next request lacks.
    MovingNote,
    /// Only so many of the newest results are whole.
    KeepsLastResults(usize),
}

#[derive(Debug, Clone, Copy)]
enum Happening {
    Step,
    Restart,
    ChangeOfModel,
    /// It goes back by so many steps, and goes on in another way.
    Rewind(usize),
    /// It goes on from here in two ways, which take turns.
    Fork,
}

#[derive(Clone, Default)]
struct Branch {
    /// What sets each step apart from all others.
    steps: Vec<usize>,
    /// The size of what was last sent, unless the history has been rewound since.
    last_size: Option<Tokens>,
}

fn request(api: usize, habit: Habit, model: usize, steps: &[usize]) -> Value {
    let mut agent = Agent::new(APIS[api]);
    for (index, &seed) in steps.iter().enumerate() {
        let is_whole = !matches!(habit, Habit::KeepsLastResults(kept) if index + kept < steps.len());
        let result = words(seed, STEP_TOKENS) + if is_whole { "A screenshot." } else { "[removed]" };
        agent.calls(&[(json!({"path": format!("page_{seed}")}), result.into())]);
    }
    if matches!(habit, Habit::MovingNote) && !steps.is_empty() {
        agent.user(&format!("The time is {}:00.", steps.len()));
    }
    agent.frame["model"] = format!("model-{}", model % 3).into();
    agent.request()
}

/// Returns how many cuts were made.
fn play(world: &mut World, api: usize, habit: Habit, happenings: &[Happening]) -> Result<usize, TestCaseError> {
    let opening = request(api, habit, 0, &[]);
    let wire_api = Api::detect(Json::new(request(api, habit, 0, &[0]).to_string().as_bytes())).unwrap();
    let mut conversations = HashSet::from([world.send("anna", wire_api, &opening, WINDOW).conversation]);
    let mut branches = vec![Branch::default()];
    let (mut model, mut cuts, mut detours) = (0, 0, 0);
    // The harness has shown its habit by the time that anything else happens.
    for (turn, happening) in [Happening::Step; 12].iter().chain(happenings).enumerate() {
        let own = turn % branches.len();
        match *happening {
            Happening::Step => {}
            Happening::Restart => world.restart(),
            Happening::ChangeOfModel => model += 1,
            Happening::Rewind(steps) => {
                let kept = branches[own].steps.len().saturating_sub(steps).max(8);
                branches[own].steps.truncate(kept);
                branches[own].last_size = None;
            }
            Happening::Fork => branches.push(branches[own].clone()),
        }
        detours += usize::from(matches!(happening, Happening::Rewind(_) | Happening::Fork));
        let branch = &mut branches[own];
        branch.steps.push(turn);
        let sent = world.send("anna", wire_api, &request(api, habit, model, &branch.steps), WINDOW);
        prop_assert_eq!((defect(&sent.body, &turns(&sent.body)), sent.refusals), (None, 0));
        prop_assert!(has_in_order(&[TASK.to_owned()], &sent.body));
        let has_jumped = branch.last_size.is_some_and(|last| size(&sent.body) > last + 2 * STEP_TOKENS as Tokens);
        prop_assert!(!has_jumped || sent.has_cut, "a cut has lapsed in turn {turn}");
        branch.last_size = Some(size(&sent.body));
        cuts += usize::from(sent.has_cut);
        conversations.insert(sent.conversation);
    }
    prop_assert_eq!(conversations.len(), 1);
    prop_assert!(cuts <= happenings.len() / MIN_STEPS_PER_CUT + detours, "{cuts} cuts");
    Ok(cuts)
}

fn check(seed: u64, habit: impl Strategy<Value = Habit>) {
    let happening = prop_oneof![
        40 => Just(Happening::Step),
        3 => Just(Happening::Restart),
        3 => Just(Happening::ChangeOfModel),
        1 => (1..10usize).prop_map(Happening::Rewind),
        1 => Just(Happening::Fork),
    ];
    let strategy = prop::sample::select(vec!["fold", "truncate", "mask", "drop"]);
    let cases = (0..APIS.len(), strategy, any::<bool>(), habit, prop::collection::vec(happening, 30..45));
    let cuts = std::cell::Cell::new(0);
    let outcome = seeded_runner(CASES, seed).run(&cases, |(api, strategy, has_session, habit, happenings)| {
        let mut world = World::new(strategy, WINDOW);
        world.session = has_session.then(|| "one".to_owned());
        cuts.set(cuts.get() + play(&mut world, api, habit, &happenings)?);
        Ok(())
    });
    outcome.unwrap();
    assert!(cuts.get() >= 2 * CASES as usize, "only {} cuts", cuts.get());
}

#[test]
fn cuts_hold_through_forks_rewinds_and_changes_of_model() {
    check(1, Just(Habit::OnlyAppends));
}

#[test]
fn cuts_keep_clear_of_a_moving_note() {
    check(2, Just(Habit::MovingNote));
}

#[test]
fn cuts_keep_clear_of_the_results_that_a_harness_will_shorten() {
    check(3, (1..4usize).prop_map(Habit::KeepsLastResults));
}

#[test]
fn cuts_keep_clear_of_rewritten_results_that_take_over_half_of_the_window() {
    const STEPS: usize = 60;
    let (mut world, habit) = (World::new("fold", WINDOW), Habit::KeepsLastResults(12));
    let wire_api = Api::detect(Json::new(request(0, habit, 0, &[0]).to_string().as_bytes())).unwrap();
    let steps: Vec<usize> = (0..STEPS).collect();
    let sent = (0..STEPS).map(|count| world.send("anna", wire_api, &request(0, habit, 0, &steps[..count]), WINDOW));
    let cuts = sent.filter(|sent| sent.has_cut).count();
    assert!((1..=STEPS / 3).contains(&cuts), "{cuts} cuts");
}
