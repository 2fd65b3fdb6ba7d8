//! Replays the timings of real sessions with a simulated clock. `PLEAT_TIMINGS` names a gzip file with one session per
//! line: `{"calls": [[seconds, model, input, cache read, 5-minute write, 1-hour write, output, 1 if the user spoke],
//! ...]}`.

use serde::Deserialize;

use super::{Awaited, Pause, PauseHistory, PingValue};
use crate::models::{Catalogue, Model, ModelSettings, Requester};
use pleat_wire::prices::Prices;
use pleat_wire::time::{DAY, HOUR, MINUTE, Millis};
use pleat_wire::{Api, Usage};

type TimingRow = (f64, String, u64, u64, u64, u64, u64, u8);

#[derive(Deserialize)]
struct TimedSession {
    calls: Vec<TimingRow>,
}

struct TimedCall {
    at: Millis,
    model: String,
    usage: Usage,
    prices: Prices,
    follows_user: bool,
}

fn calls_of(session: TimedSession, catalogue: &Catalogue) -> Vec<TimedCall> {
    let call = |(seconds, model, input, cache_read, short, long, output, spoke): TimingRow| {
        let usage = Usage { input, cache_read, cache_write: short + long, cache_write_long: long, output };
        let known = Model::new(&model, "", ModelSettings::default(), catalogue.find(&model, ""));
        let prices = known.facts(Api::Messages, Requester::default()).prices("", usage.prompt())?;
        Some(TimedCall { at: (seconds * 1000.0) as Millis, model, usage, prices, follows_user: spoke > 0 })
    };
    session.calls.into_iter().filter_map(call).collect()
}

/// The tokens that `call` had cached and that `next` had to write again.
fn missed(call: &TimedCall, next: &TimedCall) -> u64 {
    // A prompt shrinks a little when old reasoning goes, and a lot when the harness compacts.
    let advances = next.model == call.model && next.usage.prompt() * 5 >= call.usage.prompt() * 4;
    let cached = call.usage.cache_read + call.usage.cache_write;
    if advances { cached.saturating_sub(next.usage.cache_read).min(next.usage.cache_write) } else { 0 }
}

/// The share of cached tokens that were missed although the user answered before the cache expired. No ping can help
/// there.
fn share_missed_anyway(sessions: &[&Vec<TimedCall>], lifetime: Millis) -> f64 {
    let pairs = sessions.iter().flat_map(|calls| calls.windows(2));
    let in_time = pairs.filter(|pair| pair[1].follows_user && pair[1].at - pair[0].at < lifetime);
    let sums =
        in_time.fold((0, 1), |sums, pair| (sums.0 + missed(&pair[0], &pair[1]), sums.1 + pair[0].usage.prompt()));
    sums.0 as f64 / sums.1 as f64
}

/// The net saving from pings, as a share of the bill. The proxy keeps running for `lingers` after a session's last
/// call.
fn net_saving(sessions: &[&Vec<TimedCall>], lifetime: Millis, lingers: Millis) -> f64 {
    let helped = 1.0 - share_missed_anyway(sessions, lifetime);
    let (mut bill, mut spent, mut gained, mut pings) = (0.0, 0.0, 0.0, 0);
    for calls in sessions {
        let mut history = PauseHistory::default();
        for (index, call) in calls.iter().enumerate() {
            bill += call.prices.cost(&call.usage).usd();
            let value = PingValue::new(&call.prices, call.usage, call.usage.prompt());
            let next = calls.get(index + 1);
            let awaited = if next.is_some_and(|next| !next.follows_user) { Awaited::Tool } else { Awaited::User };
            let Some(mut pause) = Pause::new(call.at, lifetime, awaited, value) else { continue };
            let end = next.map_or(call.at + lingers, |next| next.at);
            while pause.next_ping_at() < end && pause.take_ping(&history) {
                spent += value.price.usd();
                pings += 1;
            }
            if let Some(next) = next.filter(|_| call.at + lifetime < end && end <= pause.expires_at()) {
                let kept = Usage { cache_read: missed(call, next), ..Usage::default() };
                gained += PingValue::new(&next.prices, kept, kept.cache_read).gain.usd() * helped;
            }
            pause.end(end, &mut history);
        }
    }
    let net = (gained - spent) / bill;
    println!(
        "cache of {} minutes, lingering {}: {} sessions, ${bill:.0}: {pings} pings cost ${spent:.2} and save ${gained:.2}, {:.1}% net",
        lifetime / MINUTE,
        lingers / MINUTE,
        sessions.len(),
        net * 100.0
    );
    net
}

#[test]
#[ignore = "needs a file of timings"]
fn keeping_warm_pays_on_real_timings() {
    let path = std::env::var_os("PLEAT_TIMINGS").expect("PLEAT_TIMINGS names no file");
    let text = std::io::read_to_string(flate2::read::GzDecoder::new(std::fs::File::open(path).unwrap())).unwrap();
    let catalogue = Catalogue::bundled();
    let sessions: Vec<Vec<TimedCall>> =
        text.lines().map(|line| calls_of(serde_json::from_str(line).unwrap(), &catalogue)).collect();
    let written = |calls: &[TimedCall]| calls.iter().map(|call| call.usage).sum::<Usage>();
    let marked = sessions.iter().filter(|calls| written(calls).cache_write > 0);
    let (long, short): (Vec<_>, Vec<_>) =
        marked.partition(|calls| written(calls).cache_write_long * 2 > written(calls).cache_write);
    // `pleat run` ends with its harness, and `pleat serve` cannot tell that a session is over.
    assert!(net_saving(&short, 5 * MINUTE, 0) >= 0.05);
    assert!(net_saving(&short, 5 * MINUTE, DAY) >= 0.04);
    assert!(net_saving(&long, HOUR, DAY) >= 0.0);
}
