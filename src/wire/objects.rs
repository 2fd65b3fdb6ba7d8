//! What a provider stores between calls, such as responses and files. Each object is known by its path below `/v1`.

use std::sync::LazyLock;

use regex::bytes::Regex;

use super::json::{Cursor, Json};
use super::{Api, label};

const MOST_NAMED_FILES: usize = 2000;

/// The object that holds a request's earlier turns.
#[derive(Debug, Clone)]
pub struct HeldHistory {
    pub path: String,
    /// Each turn is added to this same object. Otherwise the next request names this one's reply.
    pub grows: bool,
}

impl HeldHistory {
    pub(super) fn reply(api: Api, id: &str) -> Self {
        Self { path: path_of(api.dialect().path(), id), grows: false }
    }

    pub(super) fn conversation(id: &str) -> Self {
        Self { path: path_of("/conversations", id), grows: true }
    }
}

pub fn path_of(collection: &str, id: &str) -> String {
    format!("{collection}/{}", label(id))
}

/// The objects that a path may lie in: `/files/ID` for `/files/ID/content`. A collection has one or two segments.
pub fn holders(path: &str) -> Vec<String> {
    let ends = path.match_indices('/').map(|(at, _)| at).chain([path.len()]);
    ends.skip(2).take(2).map(|end| path[..end].to_owned()).collect()
}

/// The stored response that a `GET` or a cancellation of this path returns.
pub fn response_at(path: &str) -> Option<&str> {
    let response = path.strip_suffix("/cancel").unwrap_or(path);
    let id = response.strip_prefix(Api::Responses.dialect().path())?.strip_prefix('/')?;
    (!id.contains('/')).then_some(response)
}

/// The stored files that a body names, at any depth.
pub fn files_named_in(body: &[u8]) -> Vec<String> {
    static FIELD: LazyLock<Option<Regex>> = LazyLock::new(|| Regex::new(r#"(?-u)"file_ids?"\s*:"#).ok());
    let fields = FIELD.iter().flat_map(|pattern| pattern.find_iter(body)).take(MOST_NAMED_FILES);
    let values = fields.filter_map(|field| Cursor::new(body, field.end()).value().ok());
    let ids = values.flat_map(|value| if value.is_array() { value.elements() } else { vec![value] });
    ids.filter(|id| id.is_string()).map(|id| path_of("/files", &id.text())).take(MOST_NAMED_FILES).collect()
}

/// The id of the object that a reply describes.
pub fn id_in(document: &[u8]) -> String {
    label(&Json::new(document).get("id").text())
}
