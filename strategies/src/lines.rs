//! Recovers a file's lines from the various forms in which tools show them.

/// The shortest line that counts as a quote. A shorter one, such as a closing brace, can be rewritten without seeing
/// it.
pub(crate) const MIN_QUOTE: usize = 20;

pub(crate) fn quotable_lines(text: &str) -> impl Iterator<Item = &str> {
    text.lines().map(without_gutter).filter(|line| line.len() >= MIN_QUOTE)
}

/// The line as it is in its file, without the number, path or sign that a viewer, `grep` or `diff` puts before it.
pub(crate) fn without_gutter(line: &str) -> &str {
    fn after_number(text: &str) -> Option<&str> {
        let rest = text.trim_start_matches(|letter: char| letter.is_ascii_digit());
        rest.strip_prefix(['\t', '→', ':', '|', '-']).filter(|_| rest.len() < text.len())
    }
    let line = line.trim();
    let after_path =
        || line.split_once(':').filter(|(path, _)| !path.contains(' ')).and_then(|(_, rest)| after_number(rest));
    let after_sign = || {
        line.strip_prefix(['+', '-']).filter(|rest| rest.starts_with(['\t', ' ']) && rest[1..].starts_with(['\t', ' ']))
    };
    after_number(line).or_else(after_path).or_else(after_sign).unwrap_or(line).trim_start()
}
