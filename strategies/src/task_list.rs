//! Reconstructs a task list that the agent maintains with one call for each change. The list goes into the record,
//! which is the text that stands in for the steps that a cut has removed.

use crate::conventions::Convention;
use crate::outline::Outline;
use crate::pattern::pattern;
use crate::quote::Quote;
use crate::{Piece, Tokens};

const MAX_SUBJECT: usize = 90;

struct Task<'a> {
    id: String,
    subject: Quote<'a>,
    status: Option<Quote<'a>>,
}

/// The list as it was before the step `end`, in at most about `allowance` tokens. Completed tasks are left out first.
pub(crate) fn state(outline: &Outline<'_>, end: usize, allowance: Tokens) -> Vec<Piece> {
    let tasks = tasks(outline, end);
    let is_completed = |task: &Task<'_>| task.status.is_some_and(|status| status.text == "completed");
    let mut by_priority: Vec<usize> = (0..tasks.len()).collect();
    by_priority.sort_by_key(|&task| is_completed(&tasks[task]).then_some(std::cmp::Reverse(task)));
    let mut spent = 0;
    let fits = |&task: &usize| {
        spent += Piece::tokens(&line(&tasks[task]), outline.conversation);
        spent <= allowance
    };
    let mut shown: Vec<usize> = by_priority.into_iter().take_while(fits).collect();
    shown.sort_unstable();
    let heading = match tasks.len() - shown.len() {
        _ if shown.is_empty() => return Vec::new(),
        0 => "\nThe task list at this point:".to_owned(),
        _ => format!("\nThe task list at this point, {} of {} tasks:", shown.len(), tasks.len()),
    };
    [heading.into()].into_iter().chain(shown.into_iter().flat_map(|task| line(&tasks[task]))).collect()
}

fn line(task: &Task<'_>) -> Vec<Piece> {
    let status = task.status.map_or("pending".into(), |status| status.first_line(MAX_SUBJECT).in_record());
    vec![format!("\n- #{} (", task.id).into(), status, ") ".into(), task.subject.first_line(MAX_SUBJECT).in_record()]
}

fn tasks<'a>(outline: &Outline<'a>, end: usize) -> Vec<Task<'a>> {
    let mut tasks: Vec<Task<'a>> = Vec::new();
    let changes = outline.actions.iter().take_while(|action| action.step < end).filter(|action| {
        action.outcome.seems_fine() && action.uses(Convention::TaskTools, outline.conversation.conventions)
    });
    for action in changes {
        let subject = action.call.argument(pattern!(r"\A(subject|title|name)\z"));
        let status = action.call.argument(pattern!(r"\Astatus\z"));
        if let Some(id) = action.call.argument(pattern!(r"(?i)\A(task_?)?id\z")) {
            // A harness may reject a change without flagging an error, so only a confirmed change counts.
            let is_made = action
                .results
                .iter()
                .any(|(_, it)| pattern!(r"(?i)\A\W*(task \S+ )?(updated|success|ok\b)").is_match(&it.text));
            for task in tasks.iter_mut().filter(|task| is_made && task.id == id.text) {
                task.subject = subject.unwrap_or(task.subject);
                task.status = status.or(task.status);
            }
        } else if let Some(subject) = subject {
            // Only digits are taken from the result, so that tool output cannot put words into the record.
            let given = action.results.iter().find_map(|(_, result)| pattern!(r"\d{1,9}").find(&result.text));
            let id = given.map_or_else(|| (tasks.len() + 1).to_string(), |id| id.as_str().to_owned());
            tasks.retain(|task| task.id != id);
            tasks.push(Task { id, subject, status });
        }
    }
    tasks.retain(|task| task.status.is_none_or(|status| status.text != "deleted"));
    tasks
}
