//! Finds which tools changed between two requests. A conversation's state holds only a hash of the tools, so only a
//! process that served both requests can tell.

use std::sync::Arc;

use pleat_strategies::Tokens;
use pleat_wire::prompt::Digest;
use serde::{Deserialize, Serialize};

use crate::RequestState;
use crate::memory::Memory;

/// Tool names come from clients and end up in records, so their number and length are bounded.
const MAX_NAMED: usize = 3;
const MAX_NAME_BYTES: usize = 100;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ToolChanges {
    pub added: Vec<String>,
    pub removed: Vec<String>,
    /// The tools whose definition has changed in length.
    pub rewritten: Vec<String>,
    /// The number of changed tools that are not listed above.
    pub unnamed: usize,
}

/// Remembers the request's `tools`, and returns how they differ from the previous request's.
pub(crate) fn observe(request: &RequestState, memory: &Memory, tools: &[(Arc<str>, Tokens)]) -> Option<ToolChanges> {
    let key = |digest: u64| request.client_scope ^ Digest::from(digest);
    let digest = request.sent.fixed_digest(true);
    if !memory.tool_sets.contains_key(&key(digest)) {
        memory.tool_sets.insert(key(digest), tools.into());
    }
    let before =
        memory.tool_sets.get(&key(request.previous_at_same_model().filter(|last| last.tools != digest)?.tools))?;
    let tokens_in =
        |set: &[(Arc<str>, Tokens)], name: &str| set.iter().find(|tool| &*tool.0 == name).map(|tool| tool.1);
    let mut unnamed = 0;
    let mut names = |set: &[(Arc<str>, Tokens)], has_changed: &dyn Fn(&str, Tokens) -> bool| {
        let changed: Vec<&str> = set.iter().filter(|tool| has_changed(&tool.0, tool.1)).map(|tool| &*tool.0).collect();
        unnamed += changed.len().saturating_sub(MAX_NAMED);
        changed.iter().take(MAX_NAMED).map(|name| name[..name.floor_char_boundary(MAX_NAME_BYTES)].to_owned()).collect()
    };
    let added = names(tools, &|name, _| tokens_in(&before, name).is_none());
    let removed = names(&before, &|name, _| tokens_in(tools, name).is_none());
    let rewritten = names(tools, &|name, tokens| tokens_in(&before, name).is_some_and(|then| then != tokens));
    Some(ToolChanges { added, removed, rewritten, unnamed })
}
