//! Reads and edits message content, which OpenAI and Anthropic write as a string or a list of typed blocks.

use std::sync::Arc;

use bytes::Bytes;
use pleat_strategies::Role;

use crate::json::Json;
use crate::splice::{Splice, array, quoted, without_fields};
use crate::{Attachment, Dialect, Message};

pub const CACHE_MARK: &str = r#"{"type":"ephemeral"}"#;
/// How many blocks may lie between two cache marks. A provider looks for an earlier mark only within 20 blocks of a new
/// one.
pub const LOOK_BACK_BLOCKS: usize = 15;
pub(crate) const TEXT_BLOCK_START: &str = r#"{"type":"text","text":"#;
const REASONING_TYPES: [&str; 2] = ["thinking", "redacted_thinking"];

pub(crate) fn known_role(name: &str) -> Option<Role> {
    match name.trim().to_ascii_lowercase().as_str() {
        "system" | "developer" => Some(Role::System),
        "assistant" | "model" => Some(Role::Assistant),
        "tool" | "function" => Some(Role::Tool),
        "user" => Some(Role::User),
        _ => None,
    }
}

/// Parses a role. An unknown role counts as the user's, so that its words are protected.
pub(crate) fn role(name: &str) -> Role {
    known_role(name).unwrap_or(Role::User)
}

pub(crate) fn read(message: &mut Message, content: Json<'_>, call: Option<&Arc<str>>) {
    if content.is_array() {
        content.elements().into_iter().for_each(|block| read_block(message, block, call));
    } else if content.is_string() {
        message.push_text(content, call);
    } else if content.is_present() {
        message.push_opaque(content, call);
    }
}

/// Reads a list of tools, or else a system prompt.
pub(crate) fn read_preamble(name: &str, value: Json<'_>) -> Message {
    let mut message = Message::new(Role::System);
    match name {
        "tools" | "functions" => message.push_tools(value),
        _ => read(&mut message, value, None),
    }
    message
}

/// A turn whose content is one string.
pub(crate) fn plain_turn(role: &str, text: &str) -> Bytes {
    serde_json::json!({"role": role, "content": text}).to_string().into()
}

pub(crate) fn read_result(message: &mut Message, content: Json<'_>, id: Json<'_>) {
    let call: Arc<str> = id.text().into();
    let first_block = message.blocks.len();
    read(message, content, Some(&call));
    message.close_result(&call, first_block);
}

fn read_block(message: &mut Message, block: Json<'_>, call: Option<&Arc<str>>) {
    let fields = block.object();
    message.note_mark(fields.get("cache_control"));
    match &*fields.get("type").text() {
        _ if block.is_string() => message.push_text(block, call),
        "text" | "input_text" | "output_text" if fields.get("text").is_string() => {
            message.push_text(fields.get("text"), call);
            message.has_citations |= !fields.get("citations").elements().is_empty();
        }
        kind if REASONING_TYPES.contains(&kind) => {
            let thinking = fields.get("thinking");
            message.reasoning += &if thinking.is_string() { thinking.text() } else { thinking.raw() };
            message.encrypted_bytes += fields.get("signature").or(fields.get("data")).bytes.len().max(1);
        }
        "tool_use" if call.is_none() => message.push_call(fields.get("id"), fields.get("name"), fields.get("input")),
        "tool_result" if call.is_none() => {
            let first_block = message.blocks.len();
            read_result(message, fields.get("content"), fields.get("tool_use_id"));
            if fields.get("is_error").is_true() {
                message.mark_failed(first_block);
            }
            if fields.get("status").text() == "running" {
                message.mark_open(first_block);
            }
        }
        "document" if fields.get("source").get("type").text() == "text" => {
            message.push_text(fields.get("source").get("data"), call);
        }
        kind => match Attachment::read(kind, block, &fields) {
            Some(attachment) => message.push_attachment(block, attachment, call),
            None => {
                // The provider's own summary replaces everything before it, so it must be kept.
                message.pinned |= kind == "compaction";
                // A server tool's result can come in a later turn than its call.
                let link = fields.get("tool_use_id").or(fields.get("id"));
                let link: Option<Arc<str>> = (link.is_string() && kind.contains("tool")).then(|| link.text().into());
                message.push_opaque(block, call.or(link.as_ref()));
            }
        },
    }
}

fn is_reasoning(block: Json<'_>) -> bool {
    REASONING_TYPES.contains(&&*block.get("type").text())
}

pub(crate) fn text_block(start: &str, text: &str) -> String {
    format!("{start}{}}}", quoted(text))
}

/// Prepends text to an item. It goes after any leading reasoning, which must stay first.
pub(crate) fn with_opening(item: &Bytes, text: &str) -> Bytes {
    let content = Json::new(item).get("content");
    let splice = if content.is_array() {
        let blocks = content.elements();
        let opening = text_block(TEXT_BLOCK_START, text);
        let place = blocks.iter().take_while(|&&block| is_reasoning(block)).count();
        let mut blocks: Vec<&[u8]> = blocks.iter().map(|block| block.bytes).collect();
        blocks.insert(place, opening.as_bytes());
        Splice::new(content.span(), array(blocks))
    } else if content.text().is_empty() {
        Splice::set(Json::new(item), "content", &quoted(text))
    } else {
        let opening = quoted(&format!("{text}\n\n"));
        Splice::new(content.span().start..content.span().start + 1, opening[..opening.len() - 1].to_owned())
    };
    Splice::apply(item, vec![splice])
}

pub(crate) fn without_reasoning(dialect: &dyn Dialect, item: &Bytes) -> Bytes {
    without_blocks(dialect, item, is_reasoning)
}

pub fn without_citations(item: &Bytes) -> Bytes {
    let uncited = |block: Json<'_>| {
        let fields = block.object();
        // Converse wraps text that has citations in another block.
        let wrapped = fields.get("citationsContent").get("content").elements();
        let texts = wrapped.iter().map(|text| text.bytes).collect::<Vec<_>>().join(&b',');
        let plain = fields.get("citations").is_array().then(|| without_fields(block, &["citations"]));
        Some(Splice::new(block.span(), plain.or((!texts.is_empty()).then_some(texts))?))
    };
    Splice::apply(item, Json::new(item).get("content").elements().into_iter().filter_map(uncited).collect())
}

pub fn without_empty_text(dialect: &dyn Dialect, item: &Bytes) -> Bytes {
    let is_empty =
        |block: Json<'_>| block.get("guardContent").get("text").or(block).get("text").or(block).bytes == b"\"\"";
    without_blocks(dialect, item, is_empty)
}

pub(crate) fn without_blocks(dialect: &dyn Dialect, item: &Bytes, goes: impl Fn(Json<'_>) -> bool) -> Bytes {
    let content = Json::new(item).get(dialect.profile().content_field);
    let blocks = content.elements();
    if !blocks.iter().any(|&block| goes(block)) {
        return item.clone();
    }
    let stand_in = text_block(dialect.profile().text_block_start, "[pleat: reasoning omitted]");
    // A Converse cache point may not come first.
    let kept = blocks.iter().filter(|&&block| !goes(block)).skip_while(|block| block.get("cachePoint").is_present());
    let mut kept: Vec<&[u8]> = kept.map(|block| block.bytes).collect();
    kept.extend(kept.is_empty().then_some(stand_in.as_bytes()));
    Splice::apply(item, vec![Splice::new(content.span(), array(kept))])
}

/// Puts a cache mark on the last block that can carry one. Reasoning and empty text cannot.
pub(crate) fn mark(content: Json<'_>, mark: &str) -> Option<Splice> {
    if content.is_string() {
        let block = [b"[{\"type\":\"text\",\"text\":", content.bytes, b",\"cache_control\":", mark.as_bytes(), b"}]"];
        return (content.bytes.len() > 2).then(|| Splice::new(content.span(), block.concat()));
    }
    let can_carry = |block: &Json<'_>| block.is_object() && !is_reasoning(*block) && block.get("text").bytes != b"\"\"";
    let block = content.elements().into_iter().rfind(can_carry)?;
    (!block.get("cache_control").is_present()).then(|| Splice::set(block, "cache_control", mark))
}
