//! Identifies a request's harness by its headers.

use http::HeaderMap;

use super::headers::{label, text};

/// Pairs of a word that appears in a harness's headers and the harness's name.
const SIGNS: [(&str, &str); 8] = [
    ("geminicli", "gemini-cli"),
    ("qwencode", "qwen-code"),
    ("claude-cli", "claude-code"),
    ("codex", "codex"),
    ("opencode", "opencode"),
    ("aider", "aider"),
    ("cline", "cline"),
    ("mini-swe", "mini-swe-agent"),
];

/// The harness's name. `launched` is the harness that `pleat run` has started, if any.
pub fn of(headers: &HeaderMap, launched: Option<&str>) -> String {
    let signs = ["user-agent", "originator", "x-title"].map(|name| text(headers, name)).join(" ").to_ascii_lowercase();
    let known = SIGNS.iter().find(|(sign, _)| signs.contains(sign)).map(|(_, name)| *name);
    label(known.or(launched).or(signs.split(['/', ' ']).next()).unwrap_or_default())
        .unwrap_or_else(|| "unknown".to_owned())
}
