//! Finds the objects that a provider stores between calls, such as responses and files. Each object is identified by
//! its path below `/v1`.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use regex::bytes::Regex;

use crate::json::{Field, Json, MAX_DEPTH};
use crate::label;

/// The fields in which a body names stored objects, each with the collection of those objects.
const NAMING_FIELDS: [(&str, &str); 12] = [
    ("file_id", "/files"),
    ("file_ids", "/files"),
    ("input_file_id", "/files"),
    ("training_file", "/files"),
    ("validation_file", "/files"),
    ("fileUri", "/files"),
    ("file_uri", "/files"),
    ("vector_store_id", "/vector_stores"),
    ("vector_store_ids", "/vector_stores"),
    ("container", "/containers"),
    ("cachedContent", "/cachedContents"),
    ("cached_content", "/cachedContents"),
];
/// The fields that are not searched for object names. They hold schemas or the data of the user's tools, whose field
/// names mean nothing to the provider, or the sources of an earlier reply, which it does not open again.
const INERT_FIELDS: [&str; 11] = [
    "args",
    "arguments",
    "response",
    "parameters",
    "input_schema",
    "input_examples",
    "schema",
    "metadata",
    "annotations",
    "citations",
    "results",
];
pub(crate) const RESPONSES: &str = "/responses";
pub(crate) const MESSAGES: &str = "/messages";
const CONVERSATIONS: &str = "/conversations";
/// The items of stored responses have no route, so pleat invents this path for them.
const ITEMS: &str = "/responses/items";

/// The object that holds a request's earlier turns.
#[derive(Debug, Clone)]
pub struct StoredHistory {
    pub path: String,
    /// The request's field that names it.
    pub field: &'static str,
    /// Whether each turn is added to this same object. Otherwise, the next request names this request's reply.
    pub grows: bool,
}

impl StoredHistory {
    pub(crate) fn reply(collection: &str, field: &'static str, id: &str) -> Self {
        Self { path: path_of(collection, id), field, grows: false }
    }

    pub(crate) fn conversation(id: &str) -> Self {
        Self { path: path_of(CONVERSATIONS, id), field: "conversation", grows: true }
    }
}

/// Whether `path` lies below `root`, or is `root` itself.
pub fn is_below(path: &str, root: &str) -> bool {
    path.strip_prefix(root).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

pub fn path_of(collection: &str, id: &str) -> String {
    format!("{collection}/{}", label(id))
}

/// The objects that a path may belong to, such as `/files/ID` for `/files/ID/content`. A collection's name has one or
/// two segments.
pub fn holders(path: &str) -> Vec<String> {
    let ends = path.match_indices('/').map(|(at, _)| at).chain([path.len()]);
    ends.skip(2).take(2).map(|end| path[..end].to_owned()).collect()
}

/// The stored response that a `GET` or a cancellation of this path returns.
pub fn response_at(path: &str) -> Option<&str> {
    let response = path.strip_suffix("/cancel").unwrap_or(path);
    let id = response.strip_prefix(RESPONSES)?.strip_prefix('/')?;
    (!id.contains('/')).then_some(response)
}

pub(crate) fn item_path(id: &str) -> String {
    path_of(ITEMS, id)
}

/// Whether the object at this path holds turns of a conversation.
pub fn is_history(path: &str) -> bool {
    [RESPONSES, MESSAGES, CONVERSATIONS].iter().any(|root| is_below(path, root))
}

/// The stored objects that a body names, apart from its held history.
pub fn named_in(body: &[u8]) -> BTreeSet<String> {
    /// The body is walked only if it has a naming field, a list of items, or an escaped letter that could hide either.
    static SIGNS: LazyLock<Option<Regex>> = LazyLock::new(|| {
        let fields = NAMING_FIELDS.map(|(field, _)| field).join("|");
        Regex::new(&format!(r#""({fields})"\s*:|"(input|items)"\s*:\s*\[|\\u00[4-7]"#)).ok()
    });
    let mut paths = BTreeSet::new();
    if SIGNS.as_ref().is_none_or(|signs| signs.is_match(body)) {
        gather(Json::new(body), 0, &mut paths);
    }
    paths
}

/// The stored object that one field of a form names. The field's name may be nested, as in `images[][file_id]`.
pub fn named_by_form_field(name: &str, value: &str) -> Option<String> {
    let keys = name.rsplit(['[', ']', '.']);
    let (_, collection) = keys.filter_map(|key| NAMING_FIELDS.iter().find(|(field, _)| *field == key)).next()?;
    path_in(collection, value.trim())
}

fn gather(value: Json<'_>, depth: usize, paths: &mut BTreeSet<String>) {
    if depth > MAX_DEPTH {
        return;
    }
    value.elements().into_iter().for_each(|element| gather(element, depth + 1, paths));
    let object = value.object();
    for Field { name, value, .. } in &object.fields {
        if let Some((_, collection)) = NAMING_FIELDS.iter().find(|(field, _)| field == name) {
            let ids = if value.is_array() { value.elements() } else { vec![value.get("id").or(*value)] };
            paths.extend(ids.into_iter().filter_map(|id| path_in(collection, &id.text())));
        }
        if depth == 0 && (name == "input" || name == "items") {
            paths.extend(value.elements().into_iter().filter_map(referenced_item));
        }
        let is_call_input = name == "input" && depth > 0;
        if !is_call_input && !INERT_FIELDS.contains(&&**name) {
            gather(*value, depth + 1, paths);
        }
    }
}

/// The path of the object with this name. Google names an object by its path or URL, and any other URL is not a stored
/// object.
fn path_in(collection: &str, name: &str) -> Option<String> {
    let id = match name.rsplit_once('/') {
        None => name,
        Some((parent, id)) => Some(id).filter(|_| format!("/{parent}").ends_with(collection))?,
    };
    (!id.is_empty()).then(|| path_of(collection, id))
}

/// The stored item that an input item refers to. A reference may omit its type, and reasoning without encrypted content
/// is also a reference.
fn referenced_item(item: Json<'_>) -> Option<String> {
    let item = item.object();
    let is_reference = match &*item.get("type").text() {
        "" => !item.get("role").is_present(),
        "reasoning" => !item.get("encrypted_content").is_present(),
        kind => kind == "item_reference",
    };
    (is_reference && item.get("id").is_string()).then(|| item_path(&item.get("id").text()))
}

/// The id of the object that a reply describes. Google gives its path instead.
pub fn id_in(document: &[u8]) -> String {
    let document = Json::new(document).object();
    let name = document.get("id").or(document.get("file").get("name")).or(document.get("name")).text();
    label(name.rsplit('/').next().unwrap_or_default())
}
