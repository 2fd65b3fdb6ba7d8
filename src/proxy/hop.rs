//! Headers for a chain of two pleats. They let both record a call under the same id, so that the ledger merges the two
//! records if they reach the same store.

use http::{HeaderMap, HeaderValue};

use super::headers::text;
use crate::spend::RoundTrip;
use crate::store::Store;
use crate::upstream::{STORE_HEADER, Upstream};

/// This header's value is the record's id and its depth.
const RECORD_HEADER: &str = "x-pleat-record";

pub fn name_store(store: &Store, reply: &mut HeaderMap) {
    let id = store.id().and_then(|id| HeaderValue::try_from(id).ok());
    reply.insert(STORE_HEADER, id.unwrap_or(HeaderValue::from_static("unknown")));
}

pub fn name_record(record: &RoundTrip, reply: &mut HeaderMap) {
    if let Ok(value) = HeaderValue::try_from(format!("{} {}", record.id, record.depth)) {
        reply.insert(RECORD_HEADER, value);
    }
}

/// Gives `record` the id of the record that an upstream pleat has made. Returns false if the reply names none.
pub fn adopt_record(reply: &HeaderMap, record: &mut RoundTrip) -> bool {
    let is_id = |id: &str| (16..=40).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_hexdigit());
    let named = text(reply, RECORD_HEADER).split_once(' ').filter(|(id, _)| is_id(id));
    let Some((id, Some(depth))) = named.map(|(id, depth)| (id, depth.parse::<u8>().ok())) else { return false };
    (record.id, record.depth) = (id.to_owned(), depth.saturating_add(1));
    true
}

/// Whether the upstream is a pleat that books its calls in this same store.
pub fn shares_store(upstream: &Upstream, store: &Store) -> bool {
    upstream.is_pleat() && store.id().is_some_and(|id| upstream.is_pleat_on(&id))
}
