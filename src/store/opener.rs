//! Tells a server's sessions from a command's, because only a server may migrate a store that is in use.

/// The kind of process that opens the store.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Opener {
    Server,
    /// Any other command, including `pleat run`.
    Command,
}

impl Opener {
    /// The name under which PostgreSQL lists this process's sessions. Earlier releases used the server's name for every
    /// session.
    pub(super) fn application_name(self) -> &'static str {
        match self {
            Self::Server => "pleat",
            Self::Command => "pleat command",
        }
    }
}
