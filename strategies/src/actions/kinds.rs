//! The ways in which calls are classified.

/// What a call does, in increasing order of how much later steps need to know about it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Effect {
    /// The call changes nothing, like a read, a search or a question.
    Reads,
    /// The call builds or tests.
    Checks,
    /// The call changes the files that it names.
    Writes,
    /// The call may do anything.
    Runs,
}

/// How much of a call its exit status covers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum StatusScope {
    /// The call is not a shell command.
    NoCommand,
    /// The status is 0 only if every command that changes something succeeded.
    Whole,
    /// The status is only that of the last command, as after a pipe or a semicolon.
    LastPart,
}
