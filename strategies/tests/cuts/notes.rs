//! A harness's notes yield: the newest of each kind stays.

use insta::assert_snapshot;
use pleat_strategies::*;

use crate::support::*;

#[test]
fn the_newest_of_each_kind_stays() {
    let step = |talk: Talk, n: usize| {
        let talk = talk.searches(1).user(&format!("<environment_details>\nOpen: tab_{n}.ts\n</environment_details>"));
        if n < 3 { talk.system(&format!("The task list has had no change for {n} steps.")) } else { talk }
    };
    let talk = Talk::new("Go.").go_on().system("Answer in French from now on.");
    assert_snapshot!((0..6).fold(talk, step).go_on().cut(&DropOldest, 500));
}

#[test]
fn the_floor_does_not_grow_with_age() {
    let notes: [&dyn Fn(Talk, usize) -> Talk; 7] = [
        &|talk, n| talk.user(&format!("Checkpoint {:x} saved.", (n + 9).pow(5) * 7919)),
        &|talk, n| talk.system(&format!("提醒:当前文件是{}模块。", char::from_u32(0x4e00 + n as u32).unwrap())),
        &|talk, n| talk.system(&format!("<system-reminder>Tokens used so far: {n}.</system-reminder>")),
        &|talk, n| talk.user(&format!("<system-reminder>\nThe date is now day {n}.\n</system-reminder>")),
        &|talk, n| talk.user(&format!("<editor_state>cursor in file_{} of many</editor_state>", "x".repeat(n % 9))),
        &|talk, n| talk.user(&format!("You have {n} steps left, so plan with care.")),
        &|talk, n| talk.system(&format!("Note: {}.rs was changed by a linter.", "y".repeat(n))),
    ];
    for note in notes {
        let talk = Talk::new("Export CSV.").say("Drafted.").user("Make it PDF.");
        let talk = (0..400).fold(talk, |talk, n| note(talk.go_on(), n)).go_on();
        let conversation = talk.conversation();
        let mut draft = Draft::new(&conversation, Budget::new(4000, 10_000));
        draft.old_steps().for_each(|step| draft.drop_step(step));
        assert!(draft.size() < 800, "{}", draft.size());
        talk.assert_cuts(1000, &["Export CSV.", "Drafted.", "Make it PDF."], &[]);
    }
}

#[test]
fn a_note_inside_the_user_s_message_goes_and_the_words_stay() {
    let message = |n: usize| {
        format!("Wish number {n}.\n<environment_details>\n{}</environment_details>", listing(&format!("tab{n}"), 30))
    };
    let talk = (0..20).fold(Talk::new("Go."), |talk, n| talk.searches(1).say("Ok.").user(&message(n))).go_on();
    talk.assert_cuts(1500, &["Wish number 0.", "Wish number 18.", "Wish number 19."], &["tab0 ", "tab18 "]);
}

#[test]
fn a_note_that_alone_parts_two_replies_stays_or_goes_with_its_step() {
    let talk =
        (0..6).fold(Talk::new("Go.").searches(9), |talk, _| talk.say("Done.").user("[SYSTEM] Call a tool to go on."));
    for (_, strategy) in STRATEGIES {
        assert!(talk.turns(strategy, 1000).windows(2).all(|pair| pair[0].0 != pair[1].0));
    }
}

#[test]
fn a_subagent_s_report_is_output_and_no_newer_one_replaces_it() {
    let report =
        |name: &str| format!("<task-notification>\n<result>{name} found the cause.</result>\n</task-notification>");
    let talk = Talk::new("Go.").searches(9).go_on().system(&report("Ada")).go_on().system(&report("Bo")).go_on();
    assert!(["Ada found", "Bo found"].iter().all(|text| talk.cut(&DropOldest, 1000).contains(text)));
    assert!(!talk.searches(9).cut(&DropOldest, 1000).contains("found the cause"));
}

#[test]
fn instructions_that_look_alike_are_no_reminders() {
    let tagged = ["Never touch prod.", "Use tabs.", "Name it export."].map(|it| format!("<steer>{it}</steer>"));
    let said: Vec<String> = tagged.into_iter().chain((0..12).map(|n| format!("Also fix ticket 41{n:02}"))).collect();
    let set = ["no sudo", "answer in French"]
        .map(|it| format!("The user has changed a setting for this whole session: {it}"));
    let talk = said.iter().fold(Talk::new("Go."), |talk, words| talk.go_on().user(words));
    let talk = set.iter().fold(talk, |talk, setting| talk.go_on().system(setting)).searches(60).go_on();
    talk.assert_cuts(2000, &said.iter().chain(&set).map(String::as_str).collect::<Vec<_>>(), &[]);
}
