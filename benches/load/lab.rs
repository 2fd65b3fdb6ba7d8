//! `pleat compare` on 100 MB of Claude Code's transcripts.

use std::path::Path;
use std::process::Command;

use serde_json::json;

use crate::rig::Rig;
use crate::session::Session;

const BYTES: usize = 100_000_000;
/// Sessions take these lengths in turn, so that most of the text is in the few long ones. The longest nearly fills a
/// window of a million tokens.
const STEPS: [usize; 6] = [10, 20, 40, 80, 300, 650];
const SETTINGS: [&str; 4] = [
    "--strategy fold --trigger window",
    "--strategy fold --trigger cost",
    "--strategy fold --window 32k",
    "--strategy truncate --trigger cost",
];

pub fn run(_: &Rig) {
    let folder = tempfile::tempdir().unwrap();
    let mut bytes = 0;
    for number in 0.. {
        let file = session(number).file();
        bytes += file.len();
        std::fs::write(folder.path().join(format!("{number}.jsonl")), file).unwrap();
        if bytes >= BYTES {
            break;
        }
    }
    for setting in SETTINGS {
        let seconds = cpu_seconds(folder.path(), setting);
        println!("  {setting}: {:.1} s of CPU for 100 MB", seconds * BYTES as f64 / bytes as f64);
    }
}

fn session(number: usize) -> Session {
    let mut session = Session::new(&format!("s{number}"), "claude-sonnet-4-5");
    for step in 0..STEPS[number % STEPS.len()] {
        let line = |n: usize| format!("    let value_{n} = self.read_field({number}, \"name_{}\")?;\n", step * 40 + n);
        let (path, content) = (format!("src/file_{step}.rs"), (0..64).map(line).collect::<String>());
        session.read(&path, &content, 1400);
        // Claude Code saves what a tool returned a second time, for its own display.
        session.records.last_mut().unwrap()["toolUseResult"] =
            json!({"type": "text", "file": {"filePath": path, "content": content}});
        session.pause(if step % 50 == 49 { 900 } else { 0 });
    }
    session
}

fn cpu_seconds(folder: &Path, setting: &str) -> f64 {
    // The second line of `times` has the children's user and system time, each as `0m1.5s`.
    let script = format!(r#""$0" compare "$1" --data-dir "$1/data" {setting} >/dev/null && times"#);
    let printed = Command::new("sh").args(["-c", &script, env!("CARGO_BIN_EXE_pleat")]).arg(folder).output().unwrap();
    let times = String::from_utf8(printed.stdout).unwrap();
    let seconds = |time: &str| {
        let (minutes, seconds) = time.trim_end_matches('s').split_once('m').unwrap();
        minutes.parse::<f64>().unwrap() * 60.0 + seconds.parse::<f64>().unwrap()
    };
    times.lines().nth(1).expect("the comparison failed").split(' ').map(seconds).sum()
}
