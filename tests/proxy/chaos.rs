//! Two processes on one store, under a seeded mix of kills, outages and lag.
//!
//! Under `PLEAT_TEST_POSTGRES` they are replicas, each with a data folder of its own.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use proptest::prelude::*;
use proptest::strategy::ValueTree;
use rustix::process::Signal;

use crate::support::*;

/// What each call costs, which is its output cap.
const CALL_USD: f64 = 0.03;
/// An estimate also counts the prompt.
const MAX_USD: f64 = 0.031;
const LIMIT_USD: f64 = 3.0;
/// How often each kind of fault happens.
const ROUNDS: usize = 4;
const BACKLOG: usize = 700;

#[derive(Debug, Clone, Copy, strum::VariantArray)]
enum Fault {
    Kill,
    /// The process stands still, perhaps in the middle of a transaction.
    Freeze,
    /// Nothing can be reserved or booked.
    Outage,
    /// Old records have to be booked before the new ones.
    Backlog,
}

struct Traffic {
    ports: [AtomicU16; 2],
    sent: AtomicU64,
    is_over: AtomicBool,
}

impl Traffic {
    /// Returns the reply's status and id, if it arrived whole.
    fn call(&self, client: &str) -> Option<(u16, String)> {
        let number = self.sent.fetch_add(1, SeqCst);
        let id = format!("resp_{number}");
        let reply = json!({"id": id, "status": "completed", "usage": {"input_tokens": 0, "output_tokens": 2000}});
        let mut request = asking(Api::Responses, "m", reply);
        request["max_output_tokens"] = 2000.into();
        let mut wire = Wire::connect(self.ports[number as usize % 2].load(SeqCst)).ok()?;
        wire.request(Api::Responses.target(), &[("authorization", &key_of(client))], request.to_string().as_bytes());
        Some((wire.read().ok()?.status(), id))
    }

    /// Returns the ids of the whole replies.
    fn work(&self, client: &str) -> Vec<String> {
        let mut whole = Vec::new();
        while !self.is_over.load(SeqCst) {
            whole.extend(self.call(client).filter(|(status, _)| *status == 200).map(|(_, id)| id));
            std::thread::sleep(Duration::from_millis(20));
        }
        whole
    }
}

fn inflict(fault: Fault, number: usize, pleat: &mut Pleat, length: Duration) {
    match fault {
        Fault::Kill => pleat.restart(),
        Fault::Freeze => {
            signal(&pleat.child, Signal::STOP);
            std::thread::sleep(length);
            signal(&pleat.child, Signal::CONT);
        }
        Fault::Outage => {
            eventually("the outage", || pleat.home.try_sql("ALTER TABLE accounts RENAME TO away").is_ok());
            std::thread::sleep(length);
            eventually("its end", || pleat.home.try_sql("ALTER TABLE away RENAME TO accounts").is_ok());
        }
        Fault::Backlog => {
            let line = |line| json!({"trip": {"id": format!("old-{number}-{line}"), "at": 1_600_000_000_000_i64}});
            pleat.leave_in_journal(&(0..BACKLOG).map(|number| format!("{}\n", line(number))).collect::<String>());
        }
    }
}

/// Returns what the limited client has spent.
fn spend_under_faults(store_outage: &str, seed: u64) -> f64 {
    let provider = Provider::new(None, |request, wire| {
        std::thread::sleep(Duration::from_millis(30));
        wire.json(200, &request.json()["reply"]);
    });
    let config = format!(
        "upstream = 'URL'\nstore_outage = '{store_outage}'\n\
         [clients.free]\nkey = 'secret-key-free'\n[clients.limited]\nkey = 'secret-key-limited'\ndaily_usd = {LIMIT_USD}"
    );
    let mut pleats = Pleat::configured(&provider, &config).with_replicas();
    pleats.truncate(2);
    if pleats.len() == 1 {
        pleats.push(pleats[0].beside(&[]));
    }
    let ports = [0, 1].map(|index| AtomicU16::new(pleats[index].port));
    let traffic = Traffic { ports, sent: AtomicU64::new(0), is_over: AtomicBool::new(false) };
    // Each gets the folder of its journal.
    let mut whole: Vec<String> = (0..2).map(|_| traffic.call("free").unwrap().1).collect();

    let order = Just(<Fault as strum::VariantArray>::VARIANTS.repeat(ROUNDS)).prop_shuffle();
    let places = prop::collection::vec((0..2_usize, 50..600_u64), 4 * ROUNDS);
    let (order, places) = (order, places).new_tree(&mut seeded_runner(1, seed)).unwrap().current();
    let faults: Vec<_> = order.into_iter().zip(places).collect();
    std::thread::scope(|scope| {
        let workers = ["free", "limited", "limited", "limited"].map(|client| scope.spawn(|| traffic.work(client)));
        for (number, &(fault, (index, millis))) in faults.iter().enumerate() {
            inflict(fault, number, &mut pleats[index], Duration::from_millis(millis));
            traffic.ports[index].store(pleats[index].port, SeqCst);
            std::thread::sleep(Duration::from_millis(millis));
        }
        eventually("the limit", || {
            let (status, id) = traffic.call("limited").unwrap();
            whole.extend((status == 200).then_some(id));
            status == 402
        });
        traffic.is_over.store(true, SeqCst);
        whole.extend(workers.into_iter().flat_map(|worker| worker.join().unwrap()));
    });

    // A report books what is left in its own data folder.
    pleats.iter().for_each(|pleat| _ = pleat.total());
    let listed = pleats[0].home.run(&["report", "--each", "--json", "--since", "2021"]).out;
    let records: Vec<Value> = listed.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let mut costs: HashMap<&str, Vec<f64>> = HashMap::new();
    for record in &records {
        let id = record["response_id"].as_str().unwrap_or("none");
        costs.entry(id).or_default().push(record["cost_usd"].as_f64().unwrap());
    }
    whole.iter().for_each(|id| assert_eq!(costs.get(id.as_str()), Some(&vec![CALL_USD]), "{id} under {faults:?}"));
    let sums = pleats[0].report(&["--since", "2021"])["total"].take();
    assert_eq!(sums["round_trips"], records.len());
    assert_dollars(sums["cost_usd"].as_f64().unwrap(), costs.values().flatten().sum());
    let spent = pleats[0].report(&["--client", "limited"])["total"]["cost_usd"].as_f64().unwrap();
    assert_dollars(pleats[1].metric("pleat_budget_spent_usd", &[]), spent);
    println!(
        "{store_outage}: {} whole replies, {} records, ${spent} spent, under {faults:?}",
        whole.len(),
        records.len()
    );
    spent
}

#[test]
fn where_an_outage_refuses_a_limit_is_passed_by_one_call_at_most() {
    let spent = spend_under_faults("refuse", 1);
    assert!((LIMIT_USD..=LIMIT_USD + MAX_USD).contains(&spent), "${spent}");
}

#[test]
fn where_an_outage_admits_each_process_keeps_to_the_limit() {
    let spent = spend_under_faults("admit", 2);
    assert!((LIMIT_USD..=2.0 * (LIMIT_USD + MAX_USD)).contains(&spent), "${spent}");
}
