//! The store's errors.

use std::time::Duration;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{store} has schema version {found}, but this pleat knows only up to {known}; upgrade pleat")]
    TooNew { store: String, found: i64, known: i64 },
    #[error(
        "{store} has schema version {found}, and this pleat needs {known}. An older pleat is running on it, and could not \
         use it after a migration; upgrade the servers first, or use the older pleat for this command"
    )]
    InUseByOlder { store: String, found: i64, known: i64 },
    #[error("{0}")]
    Corrupt(String),
    #[error("{0}")]
    Failed(String),
}

/// Fails if the work takes longer than `limit`.
pub(super) async fn within<T>(limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    let late = |_| Error::Failed(format!("no answer within {} s", limit.as_secs()));
    tokio::time::timeout(limit, work).await.map_err(late)?
}
