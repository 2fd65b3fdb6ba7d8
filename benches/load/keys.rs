//! Whether the number of keys in the store shows in a request's latency.

use std::process::Command;
use std::time::Instant;

use crate::conversation::{CHAT_DIALECT, Conversation};
use crate::rig::{Proxy, Rig, quantile};
use crate::scenarios::{CHAT, in_turns};

const MANY: usize = 10_000;
const TEAMS: usize = 100;
const STEPS: usize = 170;
const TIMED_STEPS: usize = 90;
/// Enough to last through several refreshes of all balances.
const ROUNDS: usize = 201;

pub fn run(rig: &Rig) {
    let limits = "daily_usd = 1e8\neach_daily_usd = 1e7\neach_monthly_usd = 1e8\n";
    for (kind, limits) in [("without limits", ""), ("with limits", limits)] {
        let config = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&config, (0..TEAMS).map(|team| format!("[teams.t{team}]\n{limits}")).collect::<String>())
            .unwrap();
        let servers = [1, MANY].map(|count| with_keys(rig, &config.path().display().to_string(), count));
        let [one, many] = in_turns(ROUNDS, |server, round| median(&servers[server], round));
        println!(
            "  about 250 KB, {kind}: {one:.3} ms with one key; {:.2}x with {MANY}, in {:.0} MB more",
            many / one,
            servers[1].0.megabytes() - servers[0].0.megabytes()
        );
    }
}

/// A server, and the last of its keys. The others are written straight to its store, which is quicker.
fn with_keys(rig: &Rig, config: &str, count: usize) -> (Proxy, String) {
    let pleat = rig.pleat(&format!("--config {config}"));
    // It answers once it has made its store.
    pleat.metric("pleat_store_failing");
    let others = (1..count).map(|number| {
        let hash = blake3::hash(&number.to_le_bytes());
        format!(
            "INSERT INTO clients VALUES ('c{number}', 't{}', 0);
             INSERT INTO client_keys (hash, client, made) VALUES ('{hash}', 'c{number}', 0);",
            number % TEAMS
        )
    });
    let store = rusqlite::Connection::open(pleat.folder.path().join("pleat.db")).unwrap();
    store.execute_batch(&format!("BEGIN IMMEDIATE; {} COMMIT", others.collect::<String>())).unwrap();
    let add = ["keys", "add", "last", "--team", "t0", "--config", config, "--data-dir"];
    let key = Command::new(env!("CARGO_BIN_EXE_pleat")).args(add).arg(pleat.folder.path()).output().unwrap().stdout;
    (pleat, String::from_utf8(key).unwrap().trim().to_owned())
}

fn median((pleat, key): &(Proxy, String), seed: usize) -> f64 {
    let (conversation, mut wire) = (Conversation::new(CHAT_DIALECT, seed, STEPS), pleat.connect());
    let timed = |step| {
        let (body, started) = (conversation.body(step), Instant::now());
        wire.request(CHAT, &[("x-pleat-key", key)], &body);
        assert_eq!(wire.read().unwrap().status(), 200);
        started.elapsed().as_secs_f64() * 1e3
    };
    quantile((STEPS - TIMED_STEPS..STEPS).map(timed).collect(), 0.5)
}
