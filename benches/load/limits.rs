//! What spending limits cost a team whose database is on another machine.

use std::time::{Duration, Instant};

use crate::conversation::{CHAT_DIALECT, Conversation};
use crate::postgres::Postgres;
use crate::rig::{Proxy, Rig};
use crate::scenarios::{CHAT, in_turns};

const CLIENTS: usize = 32;
const STEPS: usize = 20;
const DELAY: Duration = Duration::from_millis(5);
const LENGTH: Duration = Duration::from_secs(10);

pub fn run(rig: &Rig) {
    let [free, limited] = in_turns(3, |has_limits, _| requests_a_second(rig, has_limits == 1));
    println!(
        "  {CLIENTS} clients, PostgreSQL {DELAY:?} away: {free:.0} requests/s; with limits {:.2}x",
        limited / free
    );
}

fn requests_a_second(rig: &Rig, has_limits: bool) -> f64 {
    let postgres = Postgres::start(DELAY);
    let limits = if has_limits { "daily_usd = 100000\nmonthly_usd = 900000\n" } else { "" };
    let clients: String =
        (0..CLIENTS).map(|it| format!("[clients.c{it}]\nkey = 'secret-key-{it}'\n{limits}")).collect();
    let config = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&config, clients).unwrap();
    let pleat = rig.pleat(&format!("--config {} --database {}", config.path().display(), postgres.distant_url()));
    let started = Instant::now();
    let requests: usize = std::thread::scope(|scope| {
        let pleat = &pleat;
        let clients: Vec<_> = (0..CLIENTS).map(|client| scope.spawn(move || work(pleat, client, started))).collect();
        clients.into_iter().map(|client| client.join().unwrap()).sum()
    });
    let rate = requests as f64 / started.elapsed().as_secs_f64();
    let ended = Instant::now();
    let unbooked = requests - postgres.count_rows("trips");
    while postgres.count_rows("trips") < requests {}
    println!(
        "    limits {}: {rate:.0} requests/s; of {requests}, {unbooked} were unbooked at the end, and booked {:.1} s later; \
         {} faults of the store",
        if has_limits { "on" } else { "off" },
        ended.elapsed().as_secs_f64(),
        pleat.log().matches(" failed: ").count()
    );
    rate
}

/// Holds one short conversation after another. Returns the number of its requests.
fn work(pleat: &Proxy, client: usize, started: Instant) -> usize {
    let mut wire = pleat.connect();
    let key = format!("secret-key-{client}");
    let conversations = (client..).step_by(CLIENTS).map(|seed| Conversation::new(CHAT_DIALECT, seed, STEPS));
    let bodies = conversations.flat_map(|conversation| (0..STEPS).map(move |step| conversation.body(step)));
    let send = |body: Vec<u8>| {
        wire.request(CHAT, &[("x-pleat-key", &key)], &body);
        assert_eq!(wire.read().unwrap().status(), 200);
    };
    bodies.take_while(|_| started.elapsed() < LENGTH).map(send).count()
}
