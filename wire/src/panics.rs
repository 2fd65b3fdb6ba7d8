//! Contains panics. A bug or a damaged tokenizer file may lose a saving or a count, but must not fail the request.

/// Runs `work`, and returns `None` if it panics.
pub fn catch_panic<T>(work: impl FnOnce() -> T) -> Option<T> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).ok()
}
