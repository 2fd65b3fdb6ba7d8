//! Reads the ids and names that providers send, for storing in records.

const MAX_LABEL: usize = 512;
/// The headers in which providers give their id for a request.
const REQUEST_ID_HEADERS: [&str; 4] = ["request-id", "x-request-id", "apim-request-id", "x-amzn-requestid"];

pub fn request_id(headers: &http::HeaderMap) -> Option<String> {
    REQUEST_ID_HEADERS.iter().find_map(|name| headers.get(*name)?.to_str().ok()).map(label)
}

/// Truncates a provider's id or name to a length that a record can hold.
pub(crate) fn label(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_LABEL)].to_owned()
}
