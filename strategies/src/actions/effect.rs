//! Classifies what a call may have changed, and finds the files or commands that it targets.

use super::call::ToolCall;
use super::kinds::Effect;
use super::shell;
use crate::conventions::{Convention, Conventions};
use crate::pattern::pattern;
use crate::quote::Quote;

const MAX_PATH: usize = 200;
const MAX_DETAIL: usize = 60;
const MAX_DETAILS: usize = 3;

/// The shell scripts in a call. If the command is given as a list of arguments, this is only the program's name.
pub(super) fn scripts<'a>(call: &ToolCall<'a>) -> Vec<Quote<'a>> {
    let mut commands: Vec<Quote<'a>> = call.commands().filter(|command| command.text != "view").collect();
    if has_shell_option(&commands) {
        commands.drain(..2);
    } else if is_argument_list(call) && call.inner_tools.is_empty() {
        commands.truncate(1);
    }
    commands
}

/// Whether the list has the form `["bash", "-lc", SCRIPT]`, which is a single command.
fn has_shell_option(commands: &[Quote<'_>]) -> bool {
    commands.get(1).is_some_and(|option| pattern!(r"\A-(l?c|Command)\z").is_match(option.text))
}

fn is_argument_list(call: &ToolCall<'_>) -> bool {
    call.arguments.iter().filter(|(field, _)| matches!(*field, "cmd" | "command")).count() > 1
}

pub(super) fn effect<'a>(call: &ToolCall<'a>, conventions: &Conventions) -> (Effect, Vec<Quote<'a>>) {
    let paths = call.paths().map(|path| path.first_line(MAX_PATH));
    let paths: Vec<Quote<'a>> = paths.filter(|path| !path.text.is_empty()).collect();
    let mut commands: Vec<Quote<'a>> = call.commands().collect();
    let is_view = commands.iter().any(|command| command.text == "view");
    if is_view || (call.tool.is_some() && call.tools().all(|tool| changes_nothing(tool, conventions))) {
        let is_search = call.tools().any(|tool| pattern!(r"(?i)grep|glob|search|find|list|\Als\z").is_match(tool));
        return (Effect::Reads, if is_search { Vec::new() } else { paths });
    }
    // The path of an HTTP request is not a file.
    if call.arguments.iter().any(|(field, _)| *field == "method") {
        return (Effect::Runs, details(call));
    }
    let patched = patched_files(call);
    // A path beside a shell command is its working folder, while a path beside an editor command is the file that it
    // changes.
    let has_script = commands.iter().any(|command| command.text.contains(' '));
    if !patched.is_empty() || (!paths.is_empty() && !has_script) {
        return (Effect::Writes, if patched.is_empty() { paths } else { patched });
    }
    if has_shell_option(&commands) {
        commands.drain(..2);
    } else if is_argument_list(call) {
        let script = commands.iter().map(|word| word.text).collect::<Vec<_>>().join(" ");
        let (effect, _) = shell::read(Quote { text: &script, ..commands[0] }, conventions);
        return (effect, if effect == Effect::Reads { Vec::new() } else { commands });
    }
    let read: Vec<_> = commands.into_iter().map(|command| shell::read(command, conventions)).collect();
    match read.iter().map(|(effect, _)| *effect).max() {
        Some(strongest) => {
            (strongest, read.into_iter().filter(|(effect, _)| *effect == strongest).flat_map(|(_, it)| it).collect())
        }
        None => (Effect::Runs, details(call)),
    }
}

/// Whether a tool changes nothing outside the conversation. That includes questions, skills and task lists, which are
/// standing context.
fn changes_nothing(tool: &str, conventions: &Conventions) -> bool {
    use Convention::{AnswerTools, PlanTools, ReadTools, RuleTools, TaskTools};
    let also_changes = pattern!(r"(?i)replace|_(and|or|for)_|_(delete|remove|create|cancel)(_|\z)").is_match(tool);
    conventions.matches(TaskTools, tool)
        || !also_changes
            && [ReadTools, AnswerTools, RuleTools, PlanTools].iter().any(|&it| conventions.matches(it, tool))
}

/// The files that a patch names in its headers. Inside a script, the patch's line breaks are still escaped.
fn patched_files<'a>(call: &ToolCall<'a>) -> Vec<Quote<'a>> {
    let header = pattern!(r"\*\*\* (Add|Update|Delete) File: (?<file>[^\r\n\\]+)");
    let in_argument = |&(_, patch): &(&str, Quote<'a>)| {
        header.captures_iter(patch.text).filter_map(move |groups| Some(patch.slice(groups.name("file")?.range())))
    };
    call.arguments.iter().flat_map(in_argument).map(|file| file.first_line(MAX_PATH)).collect()
}

/// The arguments that best identify a call of an unknown tool, with ids and titles first.
fn details<'a>(call: &ToolCall<'a>) -> Vec<Quote<'a>> {
    let mut arguments: Vec<_> = call.arguments.iter().filter(|(_, value)| !value.text.trim().is_empty()).collect();
    arguments.sort_by_key(|(field, value)| {
        let is_name = pattern!(r"(?i)id\z|\A(title|subject|name|description|key|method)\z").is_match(field);
        let is_origin = pattern!(r"(?i)\A(source|src|from|old)").is_match(field);
        (!is_name, !is_origin, value.text.len() > MAX_DETAIL)
    });
    arguments.into_iter().take(MAX_DETAILS).map(|(_, value)| value.first_line(MAX_DETAIL)).collect()
}
