//! Finds the key parts of a command's output: its exit status, its first error and its verdict.

use std::ops::Range;

use crate::pattern::pattern;

/// Harnesses put a command's status this close to the start or the end of its output.
const STATUS_BYTES: usize = 240;
/// How many of the last lines are searched for a test run's verdict.
const VERDICT_LINES: usize = 100;
const FRAME_LINES: usize = 8;
const MAX_KEY_LINE: usize = 240;

pub(super) fn opening(output: &str) -> &str {
    &output[..output.floor_char_boundary(STATUS_BYTES)]
}

pub(super) fn ending(output: &str) -> &str {
    &output[output.floor_char_boundary(output.len().saturating_sub(STATUS_BYTES))..]
}

pub(super) fn exit_status(output: &str) -> Option<i64> {
    let status = pattern!(
        r#"(?imx) ( (^|\\n) [^\w\n]{0,3} (\w+[\ :]+){0,5} | ["<(] )
        (exit(ed)?[\ _]?(with\ )?(code|status) | return\ ?code) [^\w\n-]{1,4} (?<code>-?\d{1,9})"#
    );
    let head = opening(output);
    let tail = ending(output);
    // This quick search rules out most output before the slow pattern runs.
    if ![head, tail].iter().any(|end| pattern!(r"(?i)exit|return").is_match(end)) {
        return None;
    }
    let [first, last] = [status.captures(head), status.captures_iter(tail).last()];
    let [first, last] = [first, last].map(|groups| groups?["code"].parse::<i64>().ok());
    // A program may print a status of its own before the harness's.
    first.into_iter().chain(last).max_by_key(|&code| code != 0)
}

/// Whether the harness itself, rather than the program, reports status 0: on its own line in the frame around the
/// output, or in a JSON field.
pub(super) fn has_status_zero(output: &str) -> bool {
    let status = pattern!(
        r"(?ix) \A [\[<(\s]* ((the\ )?(process|command|script)\ (exited|finished|completed)(\ with)?(\ exit)?\ (code|status)
        | exit[\ _]?(code|status) | return\ ?code) \W{1,4} 0 (</\w+>|\W)* \z"
    );
    let is_frame =
        |line: &&str| pattern!(r"\A([A-Z][\w ]{2,24}: .{0,60}|</?[\w-]+>.{0,80}|\[.*\])?\s*\z").is_match(line);
    let in_frame = |lines: &mut dyn Iterator<Item = &str>| {
        lines
            .take(FRAME_LINES)
            .find(|line| status.is_match(line) || !is_frame(line))
            .is_some_and(|line| status.is_match(line))
    };
    let in_field =
        || output.starts_with('{') && pattern!(r#"[{,]\s*"(exit_?code|returncode)":\s*0\b"#).is_match(output);
    in_frame(&mut output.lines()) || in_frame(&mut output.lines().rev()) || in_field()
}

/// Whether the start or end of the output mentions work that was stopped or is still pending. This is only used to
/// withdraw a claim of success.
pub(super) fn may_be_unfinished(output: &str) -> bool {
    let sign =
        pattern!(r"(?i)\b(terminated|aborted|killed|interrupted|cancell?ed|timed out|no new output|queued|pending)\b");
    sign.is_match(opening(output)) || sign.is_match(ending(output))
}

/// The offset of the first line that looks like an error message.
pub(crate) fn first_error(output: &str) -> Option<usize> {
    error_lines(output).next()
}

/// The line that gives the cause of an error. Headings such as `Traceback` and `FAILED` are skipped, because they do
/// not give it.
pub(super) fn cause(output: &str) -> Option<Range<usize>> {
    let is_heading = |&start: &usize| pattern!(r"\A\W*(Traceback|FAIL(ED)?\b)").is_match(&output[start..]);
    let start = error_lines(output).find(|start| !is_heading(start)).or_else(|| first_error(output))?;
    Some(line_from(output, start))
}

/// The line that sums up a run of tests or a build.
pub(super) fn verdict(output: &str) -> Option<Range<usize>> {
    let counts = pattern!(r"(?i)\b\d+ (tests? )?(pass|fail)");
    let others = pattern!(
        r"(?i)\b\d+ (error|issue|problem|example)|\b(test result|tests run|build (success|fail))|\A\s*(ok|pass(ed)?|fail(ed)?)\b"
    );
    let last: Vec<Range<usize>> = last_lines(output).take(VERDICT_LINES).collect();
    [counts, others]
        .iter()
        .find_map(|sums_up| last.iter().find(|&line| sums_up.is_match(&output[line.clone()])))
        .cloned()
}

/// The output's lines from last to first, without the harness's frame. The last line usually says how a program ended,
/// whatever its language.
pub(super) fn last_lines(output: &str) -> impl Iterator<Item = Range<usize>> {
    let frame = pattern!(
        r"(?i)\A([[:punct:]\s]*\z|</?[\w-]+>\z|.{0,40}\b(exit(ed)? ?(with )?(code|status)|return ?code)|(error|signal|background pids|process group pgid): (\(none\)|\d+)\z)"
    );
    let starts = output.rmatch_indices('\n').map(|(end, _)| end + 1).chain([0]);
    starts.map(|start| line_from(output, start)).filter(|line| !frame.is_match(output[line.clone()].trim()))
}

fn error_lines(output: &str) -> impl Iterator<Item = usize> {
    let message = pattern!(
        r"(?mx) ^(E\ +|[^\w\n]{0,4}) ( (error|ERROR|fatal|FATAL|panic|[\w.]*Error|[\w.]*Exception)[:\[] | (FAIL|FAILED|Traceback)\b )
        | :\ (fatal\ )?error\b[:\ ] | npm\ ERR! | :\ (command\ not\ found|Permission\ denied) | ^\w+:\ cannot\ \w
        | !\ \[(remote\ )?rejected\] | ^[=\ ]*[1-9]\d*\ failed\b | \]\ (ERROR|FAIL)\b | \ panicked\ at\  | Segmentation\ fault
        | ^(FEHLER|Fehler|ERREUR|[Ee]rreur|ERRORE|[Ee]rrore|ERRO|[Ee]rro|ОШИБКА|[Оо]шибка|错误|エラー|오류)\ ?[:：]"
    );
    // Gemini CLI and its forks end each command's output with "Error: (none)".
    let found = message.find_iter(output).filter(|found| !output[found.end()..].starts_with(" (none)"));
    found.map(|found| output[..found.start()].rfind('\n').map_or(0, |end| end + 1))
}

/// The line that starts at `start`, with its line break. A very long line is truncated.
fn line_from(output: &str, start: usize) -> Range<usize> {
    let reach = &output[start..output.floor_char_boundary(start + MAX_KEY_LINE)];
    start..start + reach.find('\n').map_or(reach.len(), |end| end + 1)
}
