//! How a call ended, as far as its result shows.

use super::Effect;
use crate::conventions::{Convention, Conventions};
use crate::pattern::pattern;
use crate::{At, Part};

/// Harnesses put a command's status this close to the start or the end of its output.
const STATUS_BYTES: usize = 240;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum CallOutcome {
    /// Nothing shows that it went wrong.
    Done,
    /// The result came before its end.
    Running,
    /// Its output has an error message, but no status says that it failed.
    Doubtful,
    Failed,
    Refused,
}

impl CallOutcome {
    pub fn of(results: &[(At, &Part)], effect: Effect, conventions: &Conventions) -> Self {
        // Without tool calls, a label that names the command can come before the result, in its block or in its own.
        let label = pattern!(r"\A\s*(\[.{1,200}\] Result:\s*)?");
        let mut texts = results.iter().map(|(_, part)| &part.text[label.find(&part.text).map_or(0, |it| it.end())..]);
        let text = texts.find(|text| !text.is_empty()).unwrap_or_default();
        let opening = &text[..text.floor_char_boundary(STATUS_BYTES)];
        let says_so = is_flagged(results) || conventions.matches(Convention::FailurePatterns, opening);
        let is_command = matches!(effect, Effect::Checks | Effect::Runs);
        if conventions.matches(Convention::RefusalPatterns, opening) {
            Self::Refused
        } else if says_so || (effect != Effect::Writes && has_failed(text)) {
            Self::Failed
        } else if is_command && pattern!(r"(?m)^(Process|Command) running (with|in background)").is_match(opening) {
            Self::Running
        } else if is_command && results.iter().any(|(_, result)| first_error(&result.text).is_some()) {
            Self::Doubtful
        } else {
            Self::Done
        }
    }

    pub fn is_error(self) -> bool {
        matches!(self, Self::Doubtful | Self::Failed)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Done => "done",
            Self::Running => "started",
            Self::Doubtful => "may have failed",
            Self::Failed => "failed",
            Self::Refused => "refused",
        }
    }
}

/// Whether the harness marks the result as an error. Mere wording can be the user's, or a file's.
pub(crate) fn is_flagged(results: &[(At, &Part)]) -> bool {
    results.iter().any(|(_, part)| part.is_error || part.text.starts_with("<tool_use_error>"))
}

/// Where the first line that reads like an error message starts.
pub(crate) fn first_error(output: &str) -> Option<usize> {
    let message = pattern!(
        r"(?mx) ^[^\w\n]{0,4} ( (error|ERROR|fatal|FATAL|panic|\w*Error|\w*Exception)[:\[] | (FAIL|FAILED|Traceback)\b )
        | :\ (fatal\ )?error\b[:\ ] | npm\ ERR! | :\ (command\ not\ found|Permission\ denied) | ^\w+:\ cannot\ \w
        | !\ \[(remote\ )?rejected\] | ^[=\ ]*[1-9]\d*\ failed\b"
    );
    // Gemini CLI and its forks end each command's output with "Error: (none)".
    let start = message.find_iter(output).find(|found| !output[found.end()..].starts_with(" (none)"))?.start();
    Some(output[..start].rfind('\n').map_or(0, |end| end + 1))
}

/// Whether the output gives an exit status other than 0.
fn has_failed(output: &str) -> bool {
    let status = pattern!(
        r#"(?imx) ( (^|\\n) [^\w\n]{0,3} (\w+[\ :]+){0,5} | ["<(] )
        (exit(ed)?[\ _]?(with\ )?(code|status) | return\ ?code) [^\w\n]{1,4} (?<code>\d+)"#
    );
    let head = &output[..output.floor_char_boundary(STATUS_BYTES)];
    let tail = &output[output.floor_char_boundary(output.len().saturating_sub(STATUS_BYTES))..];
    // This is far quicker to search for, and most output lacks it.
    if ![head, tail].iter().any(|end| pattern!(r"(?i)exit|return").is_match(end)) {
        return false;
    }
    let groups = status.captures(head).or_else(|| status.captures_iter(tail).last());
    groups.is_some_and(|groups| &groups["code"] != "0")
}
