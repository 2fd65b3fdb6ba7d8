//! Pages and reports over a month of a busy team: 40 clients, 50,000 conversations and a million round-trips.

use std::io::{BufRead, BufReader, BufWriter, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::rig::{Rig, resident_megabytes, timed};
use crate::scenarios::meanwhile;

const ROUND_TRIPS: i64 = 1_000_000;
const PAGES: [&str; 8] = [
    "/",
    "/?range=30d",
    "/?range=30d&client=client-7",
    "/?range=30d&tool=tool-3",
    "/ui/conversations?range=30d&sort=spend&page=20",
    "/ui/conversations?range=30d&search=project-3",
    "/ui/conversation?id=c777",
    "/ui/trip?id=0000000000000777",
];
const REPORTS: [&str; 6] = ["day", "model", "tool", "client,model", "day,client,project", "conversation"];

pub fn run(rig: &Rig) {
    let pleat = rig.pleat("");
    let folder = pleat.folder.path();
    fill(folder);
    let [median, most] = meanwhile(&pleat, || {
        for page in PAGES {
            println!("  {page}: {:.0} ms", timed(&mut pleat.connect(), &format!("GET {page}"), b""));
        }
        for by in REPORTS {
            let started = Instant::now();
            let printed = report(folder).args(["--by", by]).output().unwrap();
            let millis = started.elapsed().as_secs_f64() * 1e3;
            assert!(printed.status.success());
            println!("  a report by {by}, {} rows: {millis:.0} ms", printed.stdout.lines().count() - 1);
        }
    });
    println!("  a stream meanwhile: its events are {median:.2} ms late at the median, {most:.1} ms at most");
    list_each(folder);
}

fn fill(folder: &Path) {
    let now = jiff::Timestamp::now().as_millisecond();
    let mut journal = BufWriter::new(std::fs::File::create(folder.join("filling")).unwrap());
    for number in 0..ROUND_TRIPS {
        writeln!(journal, "{}", journal_line(number, now - (ROUND_TRIPS - number) * 2500)).unwrap();
    }
    drop(journal);
    let waiting = folder.join("journal/0.v1-jsonl");
    std::fs::create_dir_all(folder.join("journal")).unwrap();
    std::fs::rename(folder.join("filling"), &waiting).unwrap();
    while waiting.exists() {
        std::thread::sleep(Duration::from_millis(200));
    }
}

/// Ten conversations run at a time, for 20 round-trips each. About one in 13 misses the cache.
fn journal_line(number: i64, at: i64) -> Value {
    let conversation = number / 200 * 10 + number % 10;
    let name = |kind: &str, count: i64| format!("{kind}-{}", conversation % count);
    let miss = (number % 13 == 0).then(|| json!({"reason": "expired", "tokens": 30_000, "cost": 9_000_000}));
    let trip = json!({
        "id": format!("{number:016}"), "at": at, "conversation": format!("c{conversation}"), "model": name("model", 7),
        "client": name("client", 40), "harness": name("harness", 3), "project": name("project", 20), "outcome": "completed",
        "usage": {"input": 900, "cache_read": 30_000, "output": 200}, "cost": 14_700_000, "miss": miss,
    });
    let tools: Vec<_> =
        (0..12).map(|tool| json!([format!("tool-{tool}"), 400, 120_000, u8::from(tool == 0)])).collect();
    json!({"trip": trip, "tools": tools})
}

fn report(folder: &Path) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_pleat"));
    command.args(["report", "--since", "30d", "--csv", "--data-dir"]).arg(folder);
    command
}

fn list_each(folder: &Path) {
    let started = Instant::now();
    let mut child = report(folder).arg("--each").stdout(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(child.stdout.take().unwrap()).lines().zip(0..);
    let measured = lines.filter(|(_, number)| [10_000, 100_000, 990_000].contains(number));
    let sizes: Vec<String> =
        measured.map(|(_, number)| format!("{:.0} MB at line {number}", resident_megabytes(&child))).collect();
    assert!(child.wait().unwrap().success());
    println!("  --each: {:.1} s, {}", started.elapsed().as_secs_f64(), sizes.join(", "));
}
