//! How a call ended, as far as its result shows. Success needs evidence, so a wording that is not known, in whatever
//! language, leaves the outcome open.

use super::kinds::{Effect, StatusScope};
use super::output::{ending, exit_status, first_error, has_status_zero, may_be_unfinished, opening};
use crate::conventions::{Convention, Conventions};
use crate::pattern::pattern;
use crate::{At, Part};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum CallOutcome {
    /// The result shows that it worked.
    Done,
    /// The call was made, and nothing shows how it went.
    Unknown,
    /// The result came before its end.
    Running,
    /// Its output has an error message, but no status says that it failed.
    Doubtful,
    Failed,
    Refused,
}

impl CallOutcome {
    pub fn of(results: &[(At, &Part)], effect: Effect, scope: StatusScope, conventions: &Conventions) -> Self {
        let text = first_text(results);
        let says = |convention| conventions.matches(convention, opening(text));
        // What a read or an edit shows of a file can look like anything.
        let is_open_ended = matches!(effect, Effect::Checks | Effect::Runs);
        let status = exit_status(text);
        // Gemini CLI says at the end what a command has left running.
        let continues =
            || says(Convention::RunningPatterns) || pattern!(r"(?m)^Background PIDs: \d").is_match(ending(text));
        let has_worked = match scope {
            StatusScope::NoCommand => says(Convention::SuccessPatterns) || has_status_zero(text),
            StatusScope::Whole => has_status_zero(text),
            StatusScope::LastPart => false,
        };
        if says(Convention::RefusalPatterns) {
            Self::Refused
        } else if is_flagged(results) || says(Convention::FailurePatterns) {
            Self::Failed
        } else if results.iter().any(|(_, part)| part.is_open) || (is_open_ended && continues()) {
            Self::Running
        } else if effect != Effect::Writes && status.is_some_and(|status| status != 0) {
            Self::Failed
        } else if is_open_ended && results.iter().any(|(_, result)| first_error(&result.text).is_some()) {
            // Some programs exit with 0 after an error, and some tests print errors that they expect.
            if has_worked { Self::Unknown } else { Self::Doubtful }
        } else if has_worked && !(is_open_ended && may_be_unfinished(text)) {
            Self::Done
        } else {
            Self::Unknown
        }
    }

    pub fn is_error(self) -> bool {
        matches!(self, Self::Doubtful | Self::Failed)
    }

    /// Whether it has ended with no sign of a fault.
    pub fn seems_fine(self) -> bool {
        matches!(self, Self::Done | Self::Unknown)
    }

    /// What the record says of it.
    pub fn name(self) -> Option<&'static str> {
        match self {
            Self::Done => Some("done"),
            Self::Unknown => None,
            Self::Running => Some("started"),
            Self::Doubtful => Some("may have failed"),
            Self::Failed => Some("failed"),
            Self::Refused => Some("refused"),
        }
    }
}

/// Without tool calls, a label that names the command can come before the result, in its block or in its own.
pub(super) fn first_text<'a>(results: &[(At, &'a Part)]) -> &'a str {
    let label = pattern!(r"\A\s*(\[.{1,200}\] Result:\s*)?");
    let mut texts = results.iter().map(|(_, part)| &part.text[label.find(&part.text).map_or(0, |it| it.end())..]);
    texts.find(|text| !text.is_empty()).unwrap_or_default()
}

/// Whether the harness marks the result as an error. Mere wording can be the user's, or a file's.
pub(crate) fn is_flagged(results: &[(At, &Part)]) -> bool {
    results.iter().any(|(_, part)| part.is_error || part.text.starts_with("<tool_use_error>"))
}
