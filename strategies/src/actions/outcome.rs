//! Works out how a call ended from its result. Success needs evidence, so unfamiliar wording, in any language, leaves
//! the outcome unknown.

use super::kinds::{Effect, StatusScope};
use super::output::{ending, exit_status, first_error, has_status_zero, may_be_unfinished, opening};
use crate::conventions::{Convention, Conventions};
use crate::pattern::pattern;
use crate::{At, Part};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum CallOutcome {
    /// The result shows that the call succeeded.
    Done,
    /// The call was made, but nothing shows how it ended.
    Unknown,
    /// The result arrived while the work was still running.
    Running,
    /// The output has an error message, but no status says that the call failed.
    Doubtful,
    Failed,
    Refused,
}

impl CallOutcome {
    pub fn of(results: &[(At, &Part)], effect: Effect, scope: StatusScope, conventions: &Conventions) -> Self {
        let text = first_text(results);
        let says = |convention| conventions.matches(convention, opening(text));
        // The file contents that a read or an edit shows could look like any message, so they are not searched.
        let is_open_ended = matches!(effect, Effect::Checks | Effect::Runs);
        let status = exit_status(text);
        // Gemini CLI lists a command's background processes at the end of its output.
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

    /// Whether the call has ended without any sign of a fault.
    pub fn seems_fine(self) -> bool {
        matches!(self, Self::Done | Self::Unknown)
    }

    /// The word for this outcome in a cut's record.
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

/// The first text of the results, without the label that names the command in harnesses that have no tool calls.
pub(super) fn first_text<'a>(results: &[(At, &'a Part)]) -> &'a str {
    let label = pattern!(r"\A\s*(\[.{1,200}\] Result:\s*)?");
    let mut texts = results.iter().map(|(_, part)| &part.text[label.find(&part.text).map_or(0, |it| it.end())..]);
    texts.find(|text| !text.is_empty()).unwrap_or_default()
}

/// Whether the harness flags the result as an error. Wording alone does not count, because it could come from the user
/// or a file.
pub(crate) fn is_flagged(results: &[(At, &Part)]) -> bool {
    results.iter().any(|(_, part)| part.is_error || part.text.starts_with("<tool_use_error>"))
}
