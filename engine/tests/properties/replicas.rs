//! Replicas follow one conversation, however quickly its requests move between them.

use std::collections::HashSet;

use pleat_testkit::agent::{self, Agent};
use pleat_wire::Api;

use crate::world::World;

const WINDOW: u64 = 100_000;

/// Sends each history to a new replica, and returns the number of conversations.
fn conversations(histories: impl Iterator<Item = Agent>) -> usize {
    let mut world = World::new("fold", WINDOW);
    let send = |agent: Agent| {
        world.hurry_to_another_replica();
        world.send("", Api::Chat, &agent.request(), WINDOW).conversation
    };
    histories.map(send).collect::<HashSet<String>>().len()
}

#[test]
fn a_request_that_overtakes_its_predecessor_s_state_stays_in_its_conversation() {
    assert_eq!(conversations((0..6).map(|steps| Agent::after(agent::Api::Chat, steps, 100))), 1);
}

#[test]
fn a_sliding_history_without_a_session_stays_in_its_conversation() {
    let last_six_steps = |steps: usize| {
        let mut agent = Agent::after(agent::Api::Chat, steps, 100);
        agent.history.drain(2..agent.history.len() - 12);
        agent
    };
    assert_eq!(conversations((8..20).map(last_six_steps)), 1);
}
