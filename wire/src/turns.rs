//! Adds pleat's notes to user turns, and merges user turns that a gap leaves adjacent.
//!
//! Harnesses write the same text sometimes as a string and sometimes as a block, as their cache marks move. Both must
//! give the same prompt here, or the provider's cache and signatures would break.

use bytes::Bytes;

use crate::Dialect;
use crate::content::text_block;
use crate::json::Json;
use crate::splice::{Splice, array, quoted};

/// Something to append to a user turn.
pub enum Addition {
    Note(String),
    Turn(Bytes),
}

/// Whether the item is one message in the user's role, whatever it holds.
pub fn is_user_turn(dialect: &dyn Dialect, item: &Bytes) -> bool {
    let fields = Json::new(item).object();
    let content = fields.get(dialect.profile().content_field);
    fields.get("role").text() == "user" && (content.is_string() || content.is_array()) && dialect.can_be_joined(&fields)
}

/// Joins the additions to `first`, as one turn that keeps the fields of `first`.
pub fn join(dialect: &dyn Dialect, first: &Bytes, additions: &[Addition]) -> Bytes {
    let fields = Json::new(first).object();
    let own = fields.get(dialect.profile().content_field);
    let mut name = fields.get("name").text();
    let mut contents: Vec<Bytes> = vec![first.slice(own.span())];
    for addition in additions {
        match addition {
            Addition::Note(text) => contents.push(quoted(text).into()),
            Addition::Turn(item) => {
                let fields = Json::new(item).object();
                let speaker = fields.get("name").text();
                if speaker != name {
                    contents.push(quoted(&format!("{}:", if speaker.is_empty() { "user" } else { &speaker })).into());
                    name = speaker;
                }
                contents.push(item.slice(fields.get(dialect.profile().content_field).span()));
            }
        }
    }
    let contents: Vec<Json<'_>> = contents.iter().map(|content| Json::new(content)).collect();
    let joined = dialect.profile().prefers_plain_text.then(|| as_one_text(&contents)).flatten().unwrap_or_else(|| {
        let blocks: Vec<Vec<u8>> =
            contents.iter().flat_map(|content| blocks(*content, dialect.profile().text_block_start)).collect();
        array(blocks.iter().map(Vec::as_slice))
    });
    Splice::apply(first, vec![Splice::new(own.span(), joined)])
}

/// Joins the contents as one string. `None` unless each content is one text with nothing but a cache mark beside it.
fn as_one_text(contents: &[Json<'_>]) -> Option<Vec<u8>> {
    let mut texts = Vec::new();
    let mut mark = Json::default();
    for &content in contents {
        let text = match content.elements()[..] {
            [block] => {
                let fields = block.object();
                let is_plain = fields.fields.iter().all(|it| matches!(&*it.name, "type" | "text" | "cache_control"));
                mark = fields.get("cache_control").or(mark);
                Some(fields.get("text")).filter(|_| is_plain)?
            }
            _ => content,
        };
        texts.push(text.bytes.strip_prefix(b"\"")?.strip_suffix(b"\"")?);
    }
    let text = [b"\"", texts.join(&br"\n\n"[..]).as_slice(), b"\""].concat();
    Some(match mark.is_present() {
        true => [br#"[{"type":"text","text":"#, &text[..], br#","cache_control":"#, mark.bytes, b"}]"].concat(),
        false => text,
    })
}

fn blocks(content: Json<'_>, block_start: &str) -> Vec<Vec<u8>> {
    if content.is_array() {
        return content.elements().into_iter().map(|block| block.bytes.to_vec()).collect();
    }
    let block = [block_start.as_bytes(), content.bytes, b"}"].concat();
    if content.text().trim().is_empty() { Vec::new() } else { vec![block] }
}

/// Adds a note to the field of `result` that holds its content. Returns `None` if that content cannot be combined with
/// text.
pub(crate) fn note_in_result(result: Json<'_>, field: &str, note: &str, block_start: &str) -> Option<Splice> {
    let content = result.get(field);
    let blocks = content.elements();
    let last_text = blocks.last().map_or(content, |block| block.get("text"));
    let is_plain =
        |block: &Json<'_>| ["text", "image", "image_url"].iter().any(|it| block.get("type").text().ends_with(it));
    if !blocks.iter().all(is_plain) || content.is_object() {
        None
    } else if last_text.is_string() {
        Some(append(last_text, note))
    } else if let Some(image) = blocks.last() {
        Some(Splice::insert(image.span().end, format!(",{}", text_block(block_start, note))))
    } else {
        Some(Splice::set(result, field, &quoted(note)))
    }
}

/// Adds a paragraph to a string.
pub(crate) fn append(string: Json<'_>, note: &str) -> Splice {
    let end = string.span().end;
    let space = if string.bytes == b"\"\"" { "" } else { "\n\n" };
    Splice::new(end - 1..end, quoted(&format!("{space}{note}")).split_off(1))
}
