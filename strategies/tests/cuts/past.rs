//! The model's past is true.

use insta::assert_snapshot;
use pleat_strategies::*;

use crate::support::*;

#[test]
fn calls_are_whole_or_gone() {
    let write =
        |talk: Talk, name: &str| talk.call("write", &[("content", &listing(name, 12)), ("path", name)], "Written.");
    let talk = ["a.txt", "b.txt", "c.txt", "d.txt"].into_iter().fold(Talk::new("Write the files."), write);
    assert_snapshot!(talk.go_on().cut(&Truncate, 330));
}

#[test]
fn messages_that_lose_their_replies_are_joined_and_said_to_be_answered() {
    let ask = |talk: Talk, topic: &str| talk.say(&listing("reply", 30)).user(&format!("And {topic}?"));
    let talk = ["bees", "owls", "tea"].into_iter().fold(Talk::new("Tell me of rivers."), ask);
    assert_snapshot!(talk.say("It is a drink.").user("Thanks.").cut(&DropOldest, 200));
}

#[test]
fn a_user_turn_never_comes_to_follow_a_result() {
    let report = format!("I kept the old columns.\n\n{}", listing("detail", 90));
    let talk = Talk::new("Migrate.").call("ask_user", &[("question", "Drop them?")], "No.").searches(2);
    let talk = talk.say(&report).user("Now the index.").searches(2).say("Indexed.").user("Good.").go_on();
    assert_snapshot!(talk.cut(&DropOldest, 300));
}

#[test]
fn a_summary_is_the_assistant_s_and_its_fence_is_not() {
    let mut talk = Talk::new("Find the leak.").searches(4).go_on();
    talk.summary = Some(Summary { covers: 9, text: "The leak is not in the pool.".to_owned() });
    assert_snapshot!(talk.cut(&Summarize, 300));
}

#[test]
fn shortened_results_keep_whole_lines_and_short_ones_stay_whole() {
    let talk = Talk::new("Look.").run("ls", "Cargo.toml\nREADME.md\nsrc\ntests\n").run("cat log", &listing("log", 200));
    assert_snapshot!(talk.go_on().cut(&Truncate, 900));
}

#[test]
fn only_a_step_that_can_neither_go_nor_fit_is_shown_otherwise_than_it_was_made() {
    let write = |lines| Talk::new("Write it.").searches(2).call("write", &[("content", &listing("new", lines))], "ok");
    write(60).assert_cuts(400, &[&listing("new", 60)], &[]);
    write(600).assert_cuts(400, &["new line 1:", "the call was made in full"], &["new line 300:"]);
}

#[test]
fn fold_keeps_a_run_of_lines_under_its_call_with_one_marker() {
    let source = [listing("head", 60), "const RETRY_LIMIT_MS: u64 = 2500;\n".to_owned(), listing("tail", 60)].concat();
    let talk = Talk::new("Tune the client.").call("read", &[("path", "src/net.rs")], &source).searches(6);
    let talk = talk.say("It is slow.").user("Raise RETRY_LIMIT_MS.").go_on();
    assert_snapshot!(talk.cut(&Fold, 400));
}

#[test]
fn fold_rations_its_markers() {
    let read = |talk: Talk, file: usize| {
        let lines = (0..150).map(|line| format!("let value_{file}_{line} = load_{}(input);\n", line * file % 97));
        talk.call("read", &[("path", &format!("src/f{file}.rs"))], &lines.collect::<String>())
    };
    let talk = (0..80).fold(Talk::new("Read it all."), read);
    let plan = Fold.plan(&talk.conversation(), Budget::new(19_000, 100_000)).unwrap();
    assert!((1..=25).contains(&plan.markers()), "{}", plan.markers());
}
