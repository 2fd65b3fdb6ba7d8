//! Standing context survives, under every strategy.

use insta::assert_snapshot;
use pleat_strategies::*;

use crate::support::*;

fn long_after(talk: Talk) -> Talk {
    talk.searches(120).go_on()
}

#[test]
fn answers_refusals_skills_and_the_plan_stay_in_their_places() {
    let talk = Talk::new("Add the export.")
        .call("todo_write", &[("todos", "1. Look around")], "Noted.")
        .call("skill", &[("name", "billing")], "Amounts are whole cents.")
        .searches(3)
        .say("I would write the serialiser first.")
        .user("Yes, do that.")
        .call("AskUserQuestion", &[("question", "Drop the old columns?")], "The user answered: keep them.")
        .call("todo_write", &[("todos", "1. Serialiser 2. Handler")], "Noted.")
        .searches(3)
        .run("git push --force", "The user doesn't want to proceed with this tool use. Open a pull request.");
    assert_snapshot!(talk.searches(3).go_on().cut(&DropOldest, 600));
}

#[test]
fn the_user_s_words_are_found_in_the_results_of_each_harness() {
    let said = format!("Keep the old columns.{}", " They are audited.".repeat(20));
    let results = [
        ("request_user_input", format!(r#"{{"answers":{{"q":{{"answers":["{said}"]}}}}}}"#)),
        ("mcp__desk__ask_human", said.clone()),
        ("question", format!("User has answered your questions: {said}")),
        ("ExitPlanMode", format!("User has approved your plan. {said}")),
        (
            "bash",
            format!("The user rejected permission to use this specific tool call with the following feedback: {said}"),
        ),
        ("shell", format!("exec command rejected by user: {said}")),
        ("replace", format!("[Operation Cancelled] Reason: {said}")),
        ("read", format!("{}<feedback>\n{said}\n</feedback>", listing("file", 300))),
        (
            "read",
            format!(
                "{}<system-reminder>\nThe user sent a new message:\n{said}\n</system-reminder>",
                listing("file", 300)
            ),
        ),
    ];
    for (tool, result) in results {
        long_after(Talk::new("Go.").call(tool, &[], &result)).assert_cuts(1500, &[&said], &["file line 150:"]);
    }
}

#[test]
fn rules_stay_however_they_were_loaded_and_only_in_their_newest_copy() {
    let rules = listing("rule", 30);
    let loads: [&dyn Fn(Talk) -> Talk; 6] = [
        &|talk| talk.call("activate_skill", &[("name", "billing")], &rules),
        &|talk| talk.call("Read", &[("file_path", "/app/docs/AGENTS.md")], &rules),
        &|talk| talk.run("pwd && sed -n '1,200p' .agents/skills/billing/SKILL.md", &rules),
        &|talk| talk.call("exec", &[("", r#"await tools.exec_command({cmd:"cat a/SKILL.md"})"#)], &rules),
        &|talk| talk.go_on().user(&format!("Base directory for this skill: /s\n\n{rules}")),
        &|talk| {
            talk.go_on().user(&format!("<system-reminder>\nContents of /app/CLAUDE.md:\n{rules}</system-reminder>"))
        },
    ];
    for load in loads {
        let talk = long_after(load(load(Talk::new("Go.")).searches(2)));
        talk.assert_cuts(1500, &[&rules], &[]);
        assert_eq!(talk.cut(&DropOldest, 1500).matches(&rules).count(), 1);
    }
    let searched = long_after(Talk::new("Go.").run("grep -n rule AGENTS.md", &rules));
    assert!(!searched.cut(&DropOldest, 1500).contains("rule line"));
}

#[test]
fn the_reference_that_loads_a_tool_stays() {
    let mut reference = part(Kind::Opaque, r#"{"type":"tool_reference","tool_name":"open_ticket"}"#);
    reference.loads_tools = true;
    long_after(Talk::new("Go.").call_with("ToolSearch", &[], reference)).assert_cuts(1000, &["open_ticket"], &[]);
}

#[test]
fn the_reply_that_the_user_last_answered_stays_whole() {
    let proposal = listing("plan", 70);
    let talk = Talk::new("Plan it.").searches(2).say(&proposal).user("Yes.").go_on().user("And be quick.");
    long_after(talk).assert_cuts(1500, &[&proposal], &[]);
}

#[test]
fn neither_many_messages_nor_many_skills_crowd_out_the_other() {
    let chat =
        |talk: Talk, n: usize| talk.say("Noted.").user(&format!("Wish {n}: {}", "keep it tidy. ".repeat(n % 5 + 3)));
    let skill =
        |talk: Talk, n: usize| talk.call("skill", &[("name", &n.to_string())], &listing(&format!("skill{n}"), 40));
    let talk = long_after((0..300).fold((0..20).fold(Talk::new("The task."), skill), chat));
    talk.assert_cuts(
        2000,
        &["The task.", "Wish 299:", "Wish 280:", &listing("skill19", 40), "messages of the user"],
        &[],
    );
}

#[test]
fn a_pasted_log_yields_before_older_words_and_keeps_both_ends() {
    let pasted = format!("Why does this fail?\n{}Do not restart it.", listing("log", 400));
    let talk = Talk::new("Go.").say("Ok.").user("Use tabs.").say("Ok.").user(&pasted).say("Ok.").user("Go on.");
    long_after(talk).assert_cuts(1500, &["Use tabs.", "Why does this fail?", "Do not restart it."], &["log line 200:"]);
}

#[test]
fn a_refusal_outlasts_a_call_that_is_too_long_to_keep() {
    let refusal = "The user doesn't want to proceed with this tool use. Write it in Rust.";
    let talk = Talk::new("Go.").call("write", &[("content", &listing("code", 900)), ("path", "a.go")], refusal);
    long_after(talk).assert_cuts(1500, &[refusal, "a.go", "the call was made in full"], &[]);
}

#[test]
fn conventions_can_be_added() {
    let (answer, rules) = (listing("answer", 20), listing("style", 20));
    let mut talk = long_after(Talk::new("Go.").call("page_oncall", &[], &answer).run("cat STYLE.txt", &rules));
    let before = talk.cut(&DropOldest, 1500);
    assert!(!before.contains(&answer) && !before.contains(&rules));
    talk.conventions.add("answer_tools", "Page_Oncall").unwrap();
    talk.conventions.add("rule_files", "STYLE.txt").unwrap();
    talk.assert_cuts(1500, &[&answer, &rules], &[]);
}

#[test]
fn words_and_rules_that_speak_of_a_failure_are_no_failure() {
    let said = ["Error: 500 on login too. Fix that first.", "It ended with\nexit code 1. Do not deploy."];
    let rules = format!("Error handling guide\n{}", listing("rule", 20));
    let talk = Talk::new("Go.").call("ask_user", &[], said[0]).call("ask_human", &[], said[1]);
    long_after(talk.call("skill", &[("name", "errors")], &rules)).assert_cuts(1500, &[said[0], said[1], &rules], &[]);
}

#[test]
fn already_loaded_does_not_replace_the_rules() {
    let rules = listing("rule", 30);
    let load = |talk: Talk, result: &str| talk.call("skill", &[("name", "pdf")], result).searches(2);
    long_after(load(load(Talk::new("Go."), &rules), "It is already loaded.")).assert_cuts(1500, &[&rules], &[]);
}

#[test]
fn a_person_s_lines_are_not_taken_for_output() {
    let wish = |n: usize| format!("Thanks.\n\nNext:\n- call it name_{n}\n- keep the rest");
    let code = |talk: Talk, n| talk.say(&format!("```python\n{}```", listing("code", 40))).user(&wish(n));
    (0..12).fold(Talk::new("Write it."), code).assert_cuts(1500, &[&wish(0), &wish(5)], &[]);

    let command = "```bash\nls\n```";
    let run = |talk: Talk, _| talk.say(command).user(&format!("<output>\n{}</output>", listing("entry", 30)));
    (0..20).fold(Talk::new("Go.").say(command).user(&wish(0)), run).assert_cuts(1500, &[&wish(0)], &[]);
}
