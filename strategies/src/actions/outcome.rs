//! How a call ended, as far as its result shows.

use super::Effect;
use crate::conventions::{Convention, Conventions};
use crate::pattern::pattern;
use crate::{At, Part};

/// Harnesses put a command's status this close to the start or the end of its output.
const STATUS_BYTES: usize = 240;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Outcome {
    Done,
    /// Its output has an error message, but no status says that it failed.
    Doubtful,
    Failed,
    Refused,
}

impl Outcome {
    pub fn of(results: &[(At, &Part)], effect: Effect, conventions: &Conventions) -> Self {
        let Some((_, first)) = results.first() else { return Self::Done };
        let text = first.text.trim_start();
        // Without tool calls, a line that names the command can come before the result.
        let text = &text[pattern!(r"\A\[.{1,200}\] Result:\s*").find(text).map_or(0, |label| label.end())..];
        let opening = &text[..text.floor_char_boundary(STATUS_BYTES)];
        let says_so = first.is_error || conventions.matches(Convention::FailurePatterns, opening);
        let is_command = matches!(effect, Effect::Checks | Effect::Runs);
        if conventions.matches(Convention::RefusalPatterns, opening) {
            Self::Refused
        } else if says_so || (effect != Effect::Writes && has_failed(text)) {
            Self::Failed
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
            Self::Doubtful => "may have failed",
            Self::Failed => "failed",
            Self::Refused => "refused",
        }
    }
}

/// Where the first line that reads like an error message starts.
pub(crate) fn first_error(output: &str) -> Option<usize> {
    let message = pattern!(
        r"(?mx) ^[^\w\n]{0,4} ( (error|ERROR|fatal|FATAL|panic|\w*Error|\w*Exception)[:\[] | (FAIL|FAILED|Traceback)\b )
        | :\ (fatal\ )?error\b[:\ ] | npm\ ERR! | :\ command\ not\ found"
    );
    let start = message.find(output)?.start();
    Some(output[..start].rfind('\n').map_or(0, |end| end + 1))
}

/// Whether the output gives an exit status other than 0.
fn has_failed(output: &str) -> bool {
    let status = pattern!(r"(?i)\b(exit(ed)?[ _](with )?(code|status)|return ?code)[^\w\n]{1,4}(?<code>\d+)");
    let head = &output[..output.floor_char_boundary(STATUS_BYTES)];
    let tail = &output[output.floor_char_boundary(output.len().saturating_sub(STATUS_BYTES))..];
    let groups = status.captures(head).or_else(|| status.captures_iter(tail).last());
    groups.is_some_and(|groups| &groups["code"] != "0")
}
