//! Follows jobs, which are work that outlasts its call, such as a background command, a subagent or a terminal session.
//! The result that starts a job gives a handle, by which later calls and the harness's notices refer to it.

use std::ops::Range;

use super::Action;
use super::kinds::{Effect, StatusScope};
use super::outcome::{CallOutcome, first_text};
use super::output::{exit_status, has_status_zero, may_be_unfinished};
use crate::conventions::Convention;
use crate::pattern::pattern;
use crate::{Conversation, Kind, Role};

/// The most jobs that are followed at once. Older ones are given up, which bounds the search.
const MAX_OPEN: usize = 32;
const HANDLE_WITHIN_BYTES: usize = 600;

struct Job<'a> {
    /// The index of the action that started it.
    start: usize,
    handle: &'a str,
}

/// Sets the outcome of each action that started a job to the job's last known outcome. A call that only polls a job
/// becomes a read.
pub(super) fn follow(actions: &mut [Action<'_>], conversation: &Conversation<'_>, steps: &[Range<usize>]) {
    let mut open: Vec<Job<'_>> = Vec::new();
    let mut next = 0;
    for (step, items) in steps.iter().enumerate() {
        while let Some(action) = actions.get(next).filter(|action| action.step == step) {
            match open.iter().position(|job| refers_to(action, job.handle)) {
                Some(job) => {
                    let (text, start) = (first_text(&action.results), open[job].start);
                    let is_stop =
                        action.call.tools().any(|tool| pattern!(r"(?i)kill|stop|close|cancel").is_match(tool));
                    // A poll that fails without an exit status did not find the job.
                    let is_gone =
                        if is_stop { action.outcome.seems_fine() } else { action.outcome == CallOutcome::Failed };
                    let stopped = is_gone.then_some(CallOutcome::Unknown);
                    let only_polls = !is_stop
                        && action.call.arguments.iter().all(|(_, it)| [open[job].handle, ""].contains(&it.text));
                    if let Some(outcome) = end_in(text, actions[start].status_scope).or(stopped) {
                        actions[start].outcome = outcome;
                        open.remove(job);
                    }
                    actions[next].effect = if only_polls { Effect::Reads } else { actions[next].effect };
                    if actions[next].outcome == CallOutcome::Running {
                        actions[next].outcome = CallOutcome::Unknown;
                    }
                }
                None if action.outcome == CallOutcome::Running => {
                    open.extend(handle(first_text(&action.results)).map(|handle| Job { start: next, handle }));
                    open.drain(..open.len().saturating_sub(MAX_OPEN));
                }
                None => {}
            }
            next += 1;
        }
        if open.is_empty() {
            continue;
        }
        let is_from_harness = |item: usize| conversation.items[item].role != Role::Assistant;
        let texts =
            conversation.parts(items.clone()).filter(|(at, part)| is_from_harness(at.item) && part.kind == Kind::Text);
        for (_, notice) in
            texts.filter(|(_, part)| conversation.conventions.matches(Convention::OutputPatterns, &part.text))
        {
            for job in open.extract_if(.., |job| has_word(&notice.text, job.handle)) {
                actions[job.start].outcome =
                    end_in(&notice.text, actions[job.start].status_scope).unwrap_or(CallOutcome::Unknown);
            }
        }
    }
}

/// Finds the job's id in the result that started it.
fn handle(result: &str) -> Option<&str> {
    let named = pattern!(r#"(?i)(?<chunk>chunk )?(\b(id|pids?|job)|[a-z]_?id)\W{1,4}(?<id>[\w-]*\d[\w-]*|[a-f]{7,})"#);
    let mut found = named.captures_iter(&result[..result.floor_char_boundary(HANDLE_WITHIN_BYTES)]);
    Some(found.find(|groups| groups.name("chunk").is_none())?.name("id")?.as_str())
}

fn refers_to(action: &Action<'_>, handle: &str) -> bool {
    let settings = action.call.settings.split(' ').filter_map(|setting| setting.split_once('='));
    let arguments = action.call.arguments.iter().map(|(field, value)| (*field, value.text));
    let is_id = |field: &str| pattern!(r"(?i)ids?\z|\Atargets?\z").is_match(field);
    settings.chain(arguments).any(|(field, value)| value == handle && is_id(field))
}

fn has_word(text: &str, word: &str) -> bool {
    text.split(|letter: char| !letter.is_alphanumeric() && !"_-".contains(letter)).any(|own| own == word)
}

/// The job's outcome, if this text says that it has ended.
fn end_in(text: &str, scope: StatusScope) -> Option<CallOutcome> {
    // Only the first status counts. The harness states it before the job's output, which could contain anything.
    let states = pattern!(
        r"(?i)status\W{1,4}(?<state>running|completed|failed|killed|stopped)|(?m:^)(process|command|script) (?<open>running)"
    );
    let first = states.captures(&text[..text.floor_char_boundary(HANDLE_WITHIN_BYTES)]);
    let state =
        first.and_then(|groups| groups.name("state").or(groups.name("open"))).map(|it| it.as_str().to_lowercase());
    let has_worked = || has_status_zero(text) && scope != StatusScope::LastPart && !may_be_unfinished(text);
    match (state.as_deref(), exit_status(text)) {
        (Some("running"), _) | (None, None) => None,
        (Some("completed") | None, Some(0) | None) => {
            Some(if has_worked() { CallOutcome::Done } else { CallOutcome::Unknown })
        }
        _ => Some(CallOutcome::Failed),
    }
}
