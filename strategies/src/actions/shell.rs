//! Classifies a shell command from its text. When in doubt, the command is assumed to change something.

use super::kinds::{Effect, StatusScope};
use crate::conventions::{Convention, Conventions};
use crate::pattern::pattern;
use crate::quote::Quote;

/// How much the record shows of the first command that changes something. `LATER_BYTES` applies to each later one.
const FIRST_BYTES: usize = 90;
const LATER_BYTES: usize = 44;
const MAX_SHOWN: usize = 3;

/// One command of a list or pipeline.
struct SimpleCommand<'a> {
    text: Quote<'a>,
    /// The command's output goes to a file.
    redirects: bool,
    /// The operator that follows it, which is empty at the end.
    end: &'a str,
}

/// The effect of a script, and the excerpts that best show it. For a read, the excerpts are the files read.
pub(super) fn read<'a>(script: Quote<'a>, conventions: &Conventions) -> (Effect, Vec<Quote<'a>>) {
    let commands = commands(script);
    let changing: Vec<&SimpleCommand<'a>> =
        commands.iter().filter(|command| !only_reads(command, conventions)).collect();
    let Some(first) = changing.first() else {
        return (Effect::Reads, commands.iter().flat_map(files_of).take(MAX_SHOWN).collect());
    };
    let from_first = script.slice(first.text.start - script.start..script.text.len());
    let mut shown = vec![from_first.first_line(FIRST_BYTES)];
    for command in &changing[1..] {
        let opening = command.text.first_line(LATER_BYTES / 4);
        let is_shown = shown.last().is_some_and(|last| opening.end() <= last.end());
        if !is_shown {
            // If there are too many to show, the last is kept, because it best shows the state that the script left.
            shown.truncate(MAX_SHOWN - 1);
            shown.push(command.text.first_line(LATER_BYTES));
        }
    }
    let checks = pattern!(r"\A(\S+ ){0,3}(\S*pytest|test|check|lint|build|vet|tsc|clippy|mypy)(:\S+)?(\s|\z)");
    let is_check = |command: &&SimpleCommand<'_>| {
        let words = without_prefix(command.text.text);
        !command.redirects && checks.is_match(words) && !pattern!(r"\A(git|rm|mv|cp|mkdir|docker)\s").is_match(words)
    };
    (if changing.iter().all(is_check) { Effect::Checks } else { Effect::Runs }, shown)
}

/// The files that a script prints.
pub(super) fn files_shown(script: Quote<'_>) -> Vec<Quote<'_>> {
    commands(script).iter().filter(|command| !command.redirects).flat_map(files_of).collect()
}

/// How much of a script its exit status covers. An earlier failure reaches the status only through `&&`.
pub(super) fn status_scope(script: Quote<'_>, conventions: &Conventions) -> StatusScope {
    let mut commands = commands(script);
    // `||` is parsed as two pipes around an empty command. A line break after an operator also gives an empty command.
    let has_fallback = commands.iter().any(|command| command.text.text.is_empty() && command.end == "|");
    commands.retain(|command| !command.text.text.is_empty());
    let from_first = commands.iter().skip_while(|command| only_reads(command, conventions)).collect::<Vec<_>>();
    let passes_on =
        |command: &&SimpleCommand<'_>| command.end == "&&" || (command.end == "|" && only_reads(command, conventions));
    let is_whole = from_first.split_last().is_none_or(|(last, others)| last.end != "&" && others.iter().all(passes_on));
    // These programs run other commands or only start the work, so they can succeed when the work fails.
    let delegates = pattern!(
        r"\A(ssh|eval|find|xargs|tmux|screen|nohup|setsid|curl|for|while|until)\s|\b(ba|z|da)?sh -\w*c\s|\s(-d|--detach)(\s|\z)"
    );
    let hides_status = from_first.iter().any(|command| delegates.is_match(without_prefix(command.text.text)));
    if is_whole && !has_fallback && !hides_status { StatusScope::Whole } else { StatusScope::LastPart }
}

fn only_reads(command: &SimpleCommand<'_>, conventions: &Conventions) -> bool {
    let words = without_prefix(command.text.text);
    let writing_options = pattern!(
        r#"(?x) \A(sed|awk)\s(.*\s)?(-[a-zA-Z]*i|--in-place) | \Aawk\s.*(>\s*"|system\()
        | \Afind\s.*\s-delete | \Asort\s(.*\s)?-o"#
    );
    let mut run_by_find = pattern!(r"\s-(exec|execdir|ok) (?<program>\S+)").captures_iter(words);
    let changes_each = run_by_find.any(|it| !["grep", "cat", "wc", "ls", "head"].contains(&&it["program"]));
    let mut quoted_or_nested = pattern!(r"'[^']*'|\\.|(?<nested>\$\(|`)").captures_iter(words);
    let has_nested = quoted_or_nested.any(|it| it.name("nested").is_some());
    let may_write = command.redirects || has_nested || changes_each || writing_options.is_match(words);
    words.starts_with('#') || (!may_write && (words.is_empty() || conventions.matches(Convention::ReadCommands, words)))
}

/// The command without the assignments and keywords before its program name.
fn without_prefix(command: &str) -> &str {
    let prefix = pattern!(r"\A([({]\s*|(\w+=[^\s$]*|sudo|time|timeout \d+\w?|if|then|else|do|!)(\s+|\z))+");
    &command[prefix.find(command).map_or(0, |found| found.end())..]
}

fn files_of<'a>(command: &SimpleCommand<'a>) -> Vec<Quote<'a>> {
    let text = command.text;
    let shows = pattern!(r"\A(cat|head|tail|nl|bat|less|open|Get-Content)\s|\Ased\s(.*\s)?-n\b").is_match(text.text);
    let words =
        pattern!(r#"[\s"'](?<file>[\w./~@+\[\]-]+\.[[:alpha:]]\w*)"#).captures_iter(text.text).filter(|_| shows);
    words.filter_map(|groups| Some(text.slice(groups.name("file")?.range()))).collect()
}

/// Splits a script into commands at the operators outside quotes and here-documents.
fn commands(script: Quote<'_>) -> Vec<SimpleCommand<'_>> {
    let tokens = pattern!(
        r#"(?sx) '[^']*' | "(?:[^"\\]|\\.)*" | \\.
        | <<-?\s*['"]?(?<delimiter>\w+)['"]?
        | &?>>?\s*(?<target>&?[^\s;|&]+)
        | (?<end>&&|[;|&\n]|\z)"#
    );
    let mut commands = Vec::new();
    let mut start = 0;
    let mut position = 0;
    let mut redirects = false;
    let mut delimiter = None;
    while let Some(groups) = tokens.captures_at(script.text, position) {
        position = groups.get_match().end();
        delimiter = groups.name("delimiter").or(delimiter);
        redirects |=
            groups.name("target").is_some_and(|it| !it.as_str().starts_with('&') && it.as_str() != "/dev/null");
        let Some(end) = groups.name("end") else { continue };
        commands.push(SimpleCommand { text: script.slice(start..end.start()).trimmed(), redirects, end: end.as_str() });
        if end.is_empty() {
            break;
        }
        if let Some(delimiter) = delimiter.take_if(|_| end.as_str() == "\n") {
            position += document_length(&script.text[position..], delimiter.as_str());
        }
        start = position;
        redirects = false;
    }
    commands
}

/// The length of a here-document, up to the end of the line that closes it.
fn document_length(text: &str, delimiter: &str) -> usize {
    let mut length = 0;
    for line in text.split_inclusive('\n') {
        length += line.len();
        if line.trim() == delimiter {
            break;
        }
    }
    length
}
