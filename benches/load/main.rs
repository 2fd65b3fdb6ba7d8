//! pleat beside nginx, in one run, on loopback: `cargo bench --bench load [-- SCENARIO... NAME=COMMAND...]`
//!
//! `NAME=COMMAND` adds another proxy to the latency scenario. The command may use `{port}`, `{upstream}` and `{dir}`.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod conversation;
mod endurance;
#[path = "../../tests/proxy/support/http.rs"]
#[allow(dead_code)]
mod http;
mod keys;
mod lab;
mod ledger;
mod limits;
mod postgres;
mod rig;
mod scenarios;
#[path = "../../tests/proxy/support/session.rs"]
#[allow(dead_code)]
mod session;
#[path = "../../tests/proxy/support/socket.rs"]
#[allow(dead_code)]
mod socket;
mod sockets;

type Scenario = fn(&rig::Rig);

const SCENARIOS: [(&str, Scenario); 12] = [
    ("latency", scenarios::latency),
    ("throughput", scenarios::throughput),
    ("scaling", scenarios::scaling),
    ("events", scenarios::events),
    ("sockets", sockets::run),
    ("memory", scenarios::memory),
    ("marathon", endurance::marathon),
    ("crowd", endurance::crowd),
    ("limits", limits::run),
    ("keys", keys::run),
    ("ledger", ledger::run),
    ("lab", lab::run),
];

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    // `cargo test --benches` runs this too, without the flag.
    if !arguments.iter().any(|argument| argument == "--bench") {
        return;
    }
    let peers = arguments.iter().filter_map(|argument| argument.split_once('='));
    let rig = rig::Rig::new(peers.map(|(name, command)| (name.to_owned(), command.to_owned())).collect());
    let is_named = |name: &str| arguments.iter().any(|argument| argument == name);
    let runs_all = !SCENARIOS.iter().any(|(name, _)| is_named(name));
    for (name, scenario) in SCENARIOS.into_iter().filter(|(name, _)| runs_all || is_named(name)) {
        println!("{name}");
        scenario(&rig);
    }
}
