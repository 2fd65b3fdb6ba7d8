//! Reads the values of a client's headers.

use http::HeaderMap;

const MAX_LABEL_BYTES: usize = 100;

/// The value without surrounding spaces. It is empty if the header is missing or is not UTF-8.
pub fn text<'a>(headers: &'a HeaderMap, name: &str) -> &'a str {
    headers.get(name).and_then(|value| std::str::from_utf8(value.as_bytes()).ok()).unwrap_or_default().trim()
}

/// Truncates a client's text to a length that suits the ledger. Returns `None` if it is empty.
pub fn label(text: &str) -> Option<String> {
    (!text.is_empty()).then(|| text[..text.floor_char_boundary(MAX_LABEL_BYTES)].to_owned())
}
