//! A decoded item of a request, which remembers where each piece of text lies in the item's bytes.
//!
//! Stored plans address blocks by index and text by offset, and find their history by [`Message::meaning`]. The way in
//! which an item is split into blocks and hashed is therefore a stored format. It may be extended for new kinds of
//! block, but must never change.

use std::borrow::Cow;
use std::sync::Arc;

use bytes::Bytes;
use pleat_strategies::{AttachmentLoad, Kind, Role};

use crate::json::{Json, MAX_DEPTH, Span, hash_text};
use crate::splice::{Splice, quoted};
use crate::{Attachment, Media, Profile};

/// Past this many strings in one call's arguments, only the long ones get a block of their own.
const MANY_ARGUMENTS: usize = 64;
const LONG_ARGUMENT_BYTES: usize = 256;
const MIN_EMBEDDED_BYTES: usize = 4096;
/// The types of block through which the model learns of a deferred tool.
const TOOL_LOADERS: [&str; 3] = ["tool_reference", "tool_search_tool_result", "tool_search_output"];
/// A PNG of one grey pixel, in base64.
pub const BLANK_PNG: &str =
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNoAAAAggCBd81ytgAAAABJRU5ErkJggg==";

#[derive(Debug)]
pub struct Message {
    pub role: Role,
    pub blocks: Vec<Block>,
    /// The participant's name, which Chat allows.
    pub name: String,
    pub reasoning: String,
    /// The size of encrypted reasoning and signatures.
    pub encrypted_bytes: usize,
    pub pinned: bool,
    /// Whether the text cites sources earlier in the history.
    pub has_citations: bool,
    pub tools: Vec<Tool>,
    /// The value of each cache mark, as JSON.
    pub marks: Vec<String>,
    identity: Vec<u8>,
}

#[derive(Debug)]
pub struct Block {
    pub kind: Kind,
    pub text: Arc<str>,
    pub call: Option<Arc<str>>,
    pub detail: Detail,
    /// The name of an argument's field.
    pub field: Option<Arc<str>>,
    pub is_error: bool,
    pub loads_tools: bool,
    pub is_open: bool,
    /// The numbers and flags among a call's arguments.
    pub settings: Option<Arc<str>>,
    site: Site,
}

#[derive(Debug)]
pub enum Detail {
    None,
    /// A call's arguments as they were written, and how many fields they have.
    Arguments(String, usize),
    Attachment(Attachment),
    /// The size of encrypted content in bytes. It costs fewer tokens than text of that size.
    Encrypted(usize),
    /// The images and documents within an opaque block. They are billed as such, but cannot be removed.
    Embedded(Vec<Media>),
}

#[derive(Debug)]
enum Site {
    None,
    String(Span),
    /// A block in a list, to be replaced by a block of text.
    Element(Span),
    /// The output of a computer call, which must be an image and so can only be replaced by a blank one.
    Screenshot(Span),
    /// A call's arguments: an object, or a string that holds one.
    Arguments(Span),
    /// A result that must be an object.
    ResultObject(Span),
    /// A string within the decoded text of the arguments string at `outer`.
    Nested {
        outer: Span,
        inner: Span,
    },
}

#[derive(Debug, Clone)]
pub struct Tool {
    pub name: Arc<str>,
    pub description: String,
    /// The schema of the arguments, or `None` for a tool that the provider defines.
    pub schema: Option<serde_json::Value>,
    /// Whether the tool is left out of the prompt until the model searches for it.
    pub deferred: bool,
    pub json: String,
}

impl Message {
    pub(crate) fn new(role: Role) -> Self {
        let (name, reasoning) = Default::default();
        let (blocks, tools, marks, identity) = Default::default();
        Self {
            role,
            blocks,
            name,
            reasoning,
            encrypted_bytes: 0,
            pinned: false,
            has_citations: false,
            tools,
            marks,
            identity,
        }
    }

    /// A hash of the message's meaning, which ignores its JSON spelling, its reasoning and its cache marks.
    pub fn meaning(&self) -> blake3::Hash {
        let mut hasher = blake3::Hasher::new();
        hasher.update(match self.role {
            Role::System => b"s",
            Role::User => b"u",
            Role::Assistant => b"a",
            Role::Tool => b"t",
        });
        hash_text(&mut hasher, &self.name);
        for block in &self.blocks {
            hasher.update(match block.kind {
                Kind::Text => b"t",
                Kind::Call => b"c",
                Kind::Argument => b"a",
                Kind::Result => b"r",
                _ => b"o",
            });
            hash_text(&mut hasher, block.call.as_deref().unwrap_or_default());
            hash_text(&mut hasher, if block.kind == Kind::Opaque { "" } else { &block.text });
        }
        self.tools.iter().for_each(|tool| hash_text(&mut hasher, &tool.json));
        hasher.update(&self.identity).finalize()
    }

    pub fn has_reasoning(&self) -> bool {
        self.encrypted_bytes > 0 || !self.reasoning.is_empty()
    }

    /// About how many content blocks the provider sees.
    pub fn wire_blocks(&self) -> usize {
        usize::from(self.has_reasoning()) + self.blocks.iter().filter(|block| block.kind != Kind::Argument).count()
    }

    pub fn attachments(&self) -> AttachmentLoad {
        let loads = self.blocks.iter().filter_map(|block| match &block.detail {
            Detail::Attachment(attachment) => Some(AttachmentLoad { count: 1, bytes: attachment.bytes }),
            _ => None,
        });
        loads.fold(AttachmentLoad::default(), std::ops::Add::add)
    }

    /// The longest lifetime that a cache mark asks for.
    pub fn cache_lifetime_secs(&self) -> Option<u64> {
        self.marks.iter().filter_map(|mark| crate::lifetime_secs(Json::new(mark.as_bytes()).get("ttl"))).max()
    }

    /// Rewrites `item`, which this message was read from, replacing the text of some blocks and the images of others.
    pub fn rewrite(
        &self,
        profile: &Profile,
        item: &Bytes,
        texts: &[(usize, String)],
        images: &[(usize, Json<'_>)],
    ) -> Bytes {
        let mut splices = Vec::new();
        for (span, image) in
            images.iter().filter_map(|(index, image)| Some((self.blocks.get(*index)?.image_span()?, image)))
        {
            splices.push(replace_block(item, span, crate::splice::without_fields(*image, &["cache_control"]).into()));
        }
        let mut nested: Vec<(&Span, Splice)> = Vec::new();
        for (block, text) in texts.iter().filter_map(|(index, text)| Some((self.blocks.get(*index)?, text))) {
            match &block.site {
                Site::None => {}
                Site::String(span) => splices.push(Splice::string(span.clone(), text)),
                Site::Nested { outer, inner } => nested.push((outer, Splice::string(inner.clone(), text))),
                Site::Element(span) => {
                    let block = format!("{}{}}}", profile.text_block_start, quoted(text));
                    splices.push(replace_block(item, span.clone(), block.into()));
                }
                Site::ResultObject(span) => {
                    splices.push(Splice::new(span.clone(), format!("{{\"output\":{}}}", quoted(text))))
                }
                Site::Screenshot(span) => {
                    let blank =
                        format!(r#"{{"type":"computer_screenshot","image_url":"data:image/png;base64,{BLANK_PNG}"}}"#);
                    splices.push(Splice::new(span.clone(), blank));
                }
                Site::Arguments(span) => {
                    let object = format!("{{\"omitted\":{}}}", quoted(text));
                    let is_encoded = Json::at(item, span.clone()).is_string();
                    splices.push(Splice::new(span.clone(), if is_encoded { quoted(&object) } else { object }));
                }
            }
        }
        for call in nested.chunk_by(|a, b| a.0 == b.0) {
            let decoded = Bytes::from(Json::at(item, call[0].0.clone()).text().into_owned());
            let edited = Splice::apply(&decoded, call.iter().map(|(_, splice)| splice.clone()).collect());
            splices.push(Splice::string(call[0].0.clone(), &String::from_utf8_lossy(&edited)));
        }
        Splice::apply(item, splices)
    }

    /// Adds a block of prose, or a result of `call`. Empty text adds nothing.
    pub(crate) fn push_text(&mut self, value: Json<'_>, call: Option<&Arc<str>>) {
        let text = value.text();
        let kind = if call.is_some() { Kind::Result } else { Kind::Text };
        if !text.is_empty() {
            self.push(kind, &text, call, Detail::None, Site::String(value.span()));
        }
    }

    /// Adds a result that is an object, as text with sorted keys, because a harness may reorder them.
    pub(crate) fn push_result_object(&mut self, value: Json<'_>, call: &Arc<str>) {
        if let Some(mut parsed) = value.to_value().filter(serde_json::Value::is_object) {
            parsed.sort_all_objects();
            self.push(Kind::Result, &parsed.to_string(), Some(call), Detail::None, Site::ResultObject(value.span()));
        }
    }

    /// Adds a result block that holds any JSON `value`. If it is shortened, it becomes a text block.
    pub(crate) fn push_json_block(&mut self, block: Json<'_>, value: Json<'_>, call: &Arc<str>) {
        let Some(mut parsed) = value.to_value() else { return self.push_opaque(block, Some(call)) };
        parsed.sort_all_objects();
        self.push(Kind::Result, &parsed.to_string(), Some(call), Detail::None, Site::Element(block.span()));
    }

    /// Makes sure that even an empty result answers its call.
    pub(crate) fn close_result(&mut self, call: &Arc<str>, first_block: usize) {
        if !self.blocks[first_block..].iter().any(|block| block.kind == Kind::Result) {
            self.push(Kind::Result, "", Some(call), Detail::None, Site::None);
        }
    }

    pub(crate) fn mark_failed(&mut self, first_block: usize) {
        self.blocks[first_block..].iter_mut().for_each(|block| block.is_error = true);
    }

    pub(crate) fn mark_open(&mut self, first_block: usize) {
        self.blocks[first_block..].iter_mut().for_each(|block| block.is_open = true);
    }

    pub(crate) fn push_call(&mut self, id: Json<'_>, name: Json<'_>, arguments: Json<'_>) {
        self.push_call_as(&id.or(name).text().into(), name, arguments);
    }

    pub(crate) fn push_call_as(&mut self, id: &Arc<str>, name: Json<'_>, arguments: Json<'_>) {
        let decoded = if arguments.is_string() { arguments.text() } else { arguments.raw() };
        let parsed = if arguments.is_string() { Json::new(decoded.as_bytes()) } else { arguments };
        let is_structured = (parsed.is_object() || parsed.is_array()) && parsed.is_valid();
        let fields = parsed.object().fields;
        let detail = Detail::Arguments(decoded.to_string(), fields.len());
        let settings = fields
            .iter()
            .filter(|field| field.value.is_true() || field.value.bytes.first().is_some_and(u8::is_ascii_digit));
        let settings: Vec<String> =
            settings.take(MANY_ARGUMENTS).map(|field| format!("{}={}", field.name, field.value.raw())).collect();
        let site = if is_structured { Site::Arguments(arguments.span()) } else { Site::None };
        self.push(Kind::Call, &name.text(), Some(id), detail, site).settings =
            (!settings.is_empty()).then(|| settings.join(" ").into());
        if !is_structured {
            let site = if arguments.is_string() { Site::String(arguments.span()) } else { Site::None };
            self.push(Kind::Argument, &decoded, Some(id), Detail::None, site);
            return;
        }
        self.identify(parsed);
        let mut strings = Vec::new();
        collect_strings(parsed, Cow::default(), 0, &mut strings);
        for (index, (field, string)) in strings.into_iter().enumerate() {
            let text = string.text();
            if index < MANY_ARGUMENTS || text.len() >= LONG_ARGUMENT_BYTES {
                let site = match arguments.is_string() {
                    true => Site::Nested { outer: arguments.span(), inner: string.span() },
                    false => Site::String(string.span()),
                };
                self.push(Kind::Argument, &text, Some(id), Detail::None, site).field = Some(field.into());
            }
        }
    }

    pub(crate) fn push_attachment(&mut self, block: Json<'_>, attachment: Attachment, call: Option<&Arc<str>>) {
        self.identify(block);
        let label = attachment.label();
        self.push(Kind::Attachment, &label, call, Detail::Attachment(attachment), Site::Element(block.span()));
    }

    pub(crate) fn push_screenshot(&mut self, output: Json<'_>, screenshot: Attachment, call: &Arc<str>) {
        self.identify(output);
        let label = screenshot.label();
        self.push(
            Kind::Attachment,
            &label,
            Some(call),
            Detail::Attachment(screenshot),
            Site::Screenshot(output.span()),
        );
    }

    pub(crate) fn push_opaque(&mut self, block: Json<'_>, call: Option<&Arc<str>>) {
        self.identify(block);
        if memchr::memmem::find(block.bytes, b"\"encrypted_").is_some() {
            self.push(Kind::Opaque, "", call, Detail::Encrypted(block.bytes.len()), Site::None);
        } else if let Some(media) = embedded_media(block) {
            self.push(Kind::Opaque, "", call, Detail::Embedded(media), Site::None);
        } else {
            let loads_tools = TOOL_LOADERS.contains(&&*block.get("type").text());
            self.push(Kind::Opaque, &block.raw(), call, Detail::None, Site::None).loads_tools = loads_tools;
        }
    }

    /// Links this message to an earlier call, without adding any text.
    pub(crate) fn push_link(&mut self, call: &Arc<str>) {
        self.push(Kind::Opaque, "", Some(call), Detail::None, Site::None);
    }

    pub(crate) fn push_tools(&mut self, tools: Json<'_>) {
        for tool in tools.elements() {
            let outer = tool.object();
            let fields = outer.get("function").or(outer.get("custom")).or(tool).object();
            self.note_mark(outer.get("cache_control"));
            // Codex groups tools in namespaces.
            let members = fields.get("tools").elements();
            if !members.is_empty() && members.iter().all(|member| !member.get("tools").is_present()) {
                self.push_tools(fields.get("tools"));
                continue;
            }
            let schema = serde_json::from_slice(fields.get("parameters").or(fields.get("input_schema")).bytes).ok();
            let is_function = matches!(&*outer.get("type").text(), "function" | "");
            self.tools.push(Tool {
                name: fields.get("name").or(outer.get("type")).text().into(),
                description: fields.get("description").text().into_owned(),
                schema: schema.or(is_function.then_some(serde_json::Value::Null)),
                deferred: fields.get("defer_loading").is_true(),
                json: String::from_utf8_lossy(&crate::splice::without_fields(tool, &["cache_control"])).into_owned(),
            });
        }
    }

    pub(crate) fn note_mark(&mut self, mark: Json<'_>) {
        self.marks.extend(mark.is_present().then(|| mark.raw().into_owned()));
    }

    fn identify(&mut self, value: Json<'_>) {
        let mut hasher = blake3::Hasher::new();
        value.hash_meaning(&mut hasher, 0);
        self.identity.extend(hasher.finalize().as_bytes());
    }

    fn push(&mut self, kind: Kind, text: &str, call: Option<&Arc<str>>, detail: Detail, site: Site) -> &mut Block {
        let text = text.into();
        let call = call.cloned();
        self.blocks.push_mut(Block {
            kind,
            text,
            call,
            detail,
            field: None,
            is_error: false,
            loads_tools: false,
            is_open: false,
            settings: None,
            site,
        })
    }
}

impl Block {
    /// The block's span in its item, if it is an image that could replace another.
    pub fn image_span(&self) -> Option<Span> {
        match (&self.detail, &self.site) {
            (Detail::Attachment(Attachment { media: Media::Image { .. }, .. }), Site::Element(span)) => {
                Some(span.clone())
            }
            _ => None,
        }
    }
}

/// Replaces a block, keeping any cache mark that it had.
fn replace_block(item: &Bytes, span: Span, block: Bytes) -> Splice {
    let mark = Json::at(item, span.clone()).get("cache_control");
    let marking = mark.is_present().then(|| Splice::append(0..block.len(), false, "cache_control", &mark.raw()));
    Splice::new(span, Splice::apply(&block, marking.into_iter().collect()))
}

/// The media in a block that is mostly base64.
fn embedded_media(block: Json<'_>) -> Option<Vec<Media>> {
    let mut strings = Vec::new();
    if block.bytes.len() > MIN_EMBEDDED_BYTES {
        collect_strings(block, Cow::default(), 0, &mut strings);
    }
    let encoded = |(_, string): (_, Json<'_>)| Some((Media::of_base64(string)?, string.bytes.len()));
    let (media, sizes): (Vec<Media>, Vec<usize>) = strings.into_iter().filter_map(encoded).unzip();
    (sizes.iter().sum::<usize>() * 2 > block.bytes.len()).then_some(media)
}

/// Collects a value's strings, each with the name of its nearest enclosing field. They are sorted by field name, so
/// that a harness which reorders fields does not renumber the blocks.
fn collect_strings<'a>(
    value: Json<'a>,
    field: Cow<'a, str>,
    depth: usize,
    strings: &mut Vec<(Cow<'a, str>, Json<'a>)>,
) {
    if value.is_string() {
        strings.push((field, value));
    } else if depth < MAX_DEPTH {
        value.object().sorted().iter().for_each(|it| collect_strings(it.value, it.name.clone(), depth + 1, strings));
        value.elements().into_iter().for_each(|element| collect_strings(element, field.clone(), depth + 1, strings));
    }
}
