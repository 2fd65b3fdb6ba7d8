//! Regular expressions that are part of this crate's source.

use regex::Regex;

/// The compiled expression, built on first use.
macro_rules! pattern {
    ($source:expr) => {{
        static COMPILED: std::sync::LazyLock<regex::Regex> =
            std::sync::LazyLock::new(|| $crate::pattern::compile($source));
        &*COMPILED
    }};
}
pub(crate) use pattern;

/// Compiles a pattern with ASCII word classes. Unicode classes take ten times as long to compile, and their word
/// boundaries are as much slower to search for.
#[expect(clippy::expect_used, reason = "only constants come here, and the tests compile each")]
pub(crate) fn compile(source: &str) -> Regex {
    let ascii = source.replace(r"\b", r"(?-u:\b)").replace(r"\w", "[[:word:]]").replace(r"\d", "[0-9]");
    Regex::new(&ascii).expect("a constant pattern is valid")
}
