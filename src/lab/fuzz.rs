//! Checks that no saved file, however damaged, makes the lab panic.

use std::sync::Arc;

use pleat_strategies::Trigger;
use pleat_testkit::fuzzer::fuzz;
use pleat_wire::prompt::Memo;
use serde_json::Value;

use crate::lab;
use crate::strategy::Strategies;

#[test]
fn fuzz_transcripts() {
    let files = [
        include_str!("../../tests/fixtures/atif.json"),
        include_str!("../../tests/fixtures/claude-code.jsonl"),
        include_str!("../../tests/fixtures/cline.json"),
        include_str!("../../tests/fixtures/codex.jsonl"),
        include_str!("../../tests/fixtures/gemini-cli.jsonl"),
        include_str!("../../tests/fixtures/opencode.json"),
        include_str!("../../tests/fixtures/pi.jsonl"),
        include_str!("../../tests/fixtures/qwen-code.jsonl"),
        include_str!("../../tests/fixtures/swe-agent.traj"),
    ];
    let unknown = |name: &str| pleat_engine::models::Model::new(name, "", Default::default(), None);
    let bench = lab::ReplayModels::new(None, Arc::default(), Box::new(unknown)).unwrap();
    let setting = lab::Setting {
        strategy: Strategies::default().get("fold").unwrap().clone(),
        trigger: Trigger::Window,
        thresholds: Default::default(),
        window: lab::Window { tokens: Some(256), prefers_recorded: false },
        budget: None,
    };
    fuzz(1500, |fuzzer| {
        let lines = files[fuzzer.below(files.len())]
            .lines()
            .map(|line| if fuzzer.below(4) == 0 { fuzzer.mutate(line.as_bytes()) } else { line.into() });
        let file = crate::files::LossyText::of_file(&lines.collect::<Vec<_>>().join(&b'\n'));
        let Ok(saved) = file.and_then(lab::sources::parse) else { return };
        lab::LastRequest::of(&saved.transcripts);
        for transcript in saved.transcripts {
            serde_json::from_slice::<Value>(&transcript.body).unwrap();
            if let Ok(Some(saved)) = lab::SavedConversation::new("fuzz".as_ref(), transcript, &Memo::new(0)) {
                lab::Script::new(&saved, &bench).unwrap().replay(&setting, &bench, None).unwrap();
            }
        }
    });
}
