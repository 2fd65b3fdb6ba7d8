//! Counts tokens the way that each family of models frames a prompt.

mod attachments;
mod claude_text;
mod framing;
mod open_model;
mod schema;
mod sections;
mod vocabulary;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use pleat_strategies::{Item, Kind, Part, Role, Tokens};

use crate::{Api, Block, Detail, Message, Options, Thinking, Tool, ToolChoice};
use framing::{Family, Framing};
pub use open_model::{OpenModel, TokenizerFiles};
pub(crate) use sections::{PackedSections, narrow};
pub use sections::{Section, Sections};
use vocabulary::{CL100K, O200K};

/// An estimate for encrypted reasoning, which is base64 of text and a signature.
const ENCRYPTED_BYTES_PER_TOKEN: usize = 6;

static VOCABULARY_LOADED: AtomicBool = AtomicBool::new(false);

#[derive(Clone)]
pub struct Counter {
    family: Family,
    framing: Framing,
    open_model: Option<Arc<OpenModel>>,
    id: u64,
    /// The size of the system prompt and the tools, where a transcript leaves them out.
    unrecorded: Tokens,
}

/// A message with its counts.
pub struct CountedItem {
    pub item: Item,
    pub sections: Sections,
    pub tools: Vec<(Arc<str>, Tokens)>,
}

/// The result of tokenising a message: the token counts of its reasoning, of each tool and of each block, in that
/// order. It holds no text, so it is cheap to keep longer than the message.
pub type Tokenised = Box<[u32]>;

/// Unpacks the vocabulary that most models are counted with, and weighs its tokens for Claude.
pub fn load_vocabulary() {
    LazyLock::force(&O200K);
    claude_text::load();
    VOCABULARY_LOADED.store(true, Ordering::Relaxed);
}

impl Counter {
    pub fn for_model(api: Api, model: &str) -> Self {
        let (family, framing) = framing::of(api, model);
        Self::new(family, framing, None)
    }

    pub fn for_open_model(model: Arc<OpenModel>) -> Self {
        Self::new(Family::Other, model.framing(), Some(model))
    }

    fn new(family: Family, framing: Framing, open_model: Option<Arc<OpenModel>>) -> Self {
        use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
        let hasher = BuildHasherDefault::<DefaultHasher>::default();
        let id = hasher.hash_one((family, framing, open_model.as_ref().map(|model| &model.name)));
        Self { family, framing, open_model, id, unrecorded: 0 }
    }

    pub fn with_unrecorded(&self, unrecorded: Tokens) -> Self {
        Self { unrecorded, ..self.clone() }
    }

    /// An id that is equal for counters that give every message the same counts.
    pub fn id(&self) -> u64 {
        self.id
    }

    pub fn open_model(&self) -> Option<&OpenModel> {
        self.open_model.as_deref()
    }

    /// Whether nothing is known of the model's own tokenizer.
    pub fn is_stand_in(&self) -> bool {
        self.family == Family::Other && self.open_model.is_none()
    }

    /// Whether the provider leaves out the reasoning from before the user's last message.
    pub fn forgets_reasoning(&self) -> bool {
        self.framing.forgets_reasoning
    }

    /// Whether a few kilobytes are counted in well under a millisecond.
    pub fn is_quick(&self) -> bool {
        self.open_model.is_none() && self.family != Family::OldOpenAi && VOCABULARY_LOADED.load(Ordering::Relaxed)
    }

    /// Describes the counting method for the user.
    pub fn method(&self) -> String {
        match (&self.open_model, self.family) {
            (Some(model), _) => format!("the tokenizer and chat template of {}", model.name),
            (_, Family::OldOpenAi) => {
                "OpenAI's cl100k_base tokenizer, plus an estimate of each message's overhead".to_owned()
            }
            (_, Family::OpenAi { .. }) => {
                "OpenAI's o200k_base tokenizer, plus an estimate of each message's overhead".to_owned()
            }
            (_, Family::Claude { .. }) => {
                "a fitted model of Claude's tokenizer, since the real one is not public".to_owned()
            }
            _ => "OpenAI's o200k_base tokenizer, standing in for this model's own".to_owned(),
        }
    }

    pub fn text(&self, text: &str) -> Tokens {
        match (&self.open_model, self.family) {
            _ if text.is_empty() => 0,
            (Some(model), _) => model.count(text),
            (_, Family::OldOpenAi) => CL100K.count(text),
            (_, Family::Claude { dense }) => claude_text::estimate(text, dense),
            _ => O200K.count(text),
        }
    }

    pub fn tokenise(&self, message: &Message) -> Tokenised {
        let runs = message.blocks.chunk_by(|_, next| next.kind == Kind::Argument);
        let sealed = message.encrypted_bytes.div_ceil(ENCRYPTED_BYTES_PER_TOKEN) as Tokens;
        let reasoning = self.text(&message.reasoning).max(sealed);
        let tools = message.tools.iter().map(|tool| self.tool(tool));
        [reasoning].into_iter().chain(tools).chain(runs.flat_map(|run| self.count_run(run))).map(narrow).collect()
    }

    pub fn count(&self, message: &Message, tokenised: &[u32]) -> CountedItem {
        let mut tokenised = tokenised.iter().map(|&tokens| Tokens::from(tokens));
        let reasoning = tokenised.next().unwrap_or(0);
        let tools: Vec<_> = message.tools.iter().map(|tool| tool.name.clone()).zip(&mut tokenised).collect();
        let mut sections = Sections::default();
        let mut item = Item::new(message.role, Vec::with_capacity(message.blocks.len()));
        for (block, tokens) in message.blocks.iter().zip(tokenised) {
            sections[Section::of(message.role, block.kind, block.call.is_some())] += tokens;
            let mut part = Part::new(block.kind, block.text.clone(), tokens);
            part.call.clone_from(&block.call);
            part.field.clone_from(&block.field);
            part.is_error = block.is_error;
            part.loads_tools = block.loads_tools;
            part.is_open = block.is_open;
            part.settings.clone_from(&block.settings);
            if let Detail::Attachment(attachment) = &block.detail {
                part.bytes = attachment.bytes;
            }
            item.parts.push(part);
        }
        item.pinned = message.pinned;
        item.reasoning = reasoning;
        sections[Section::Reasoning] = item.reasoning;
        sections[Section::Framing] = self.message_framing(message);
        sections[Section::Tools] = tools.iter().map(|(_, tokens)| tokens).sum();
        item.framing = sections[Section::Framing] + sections[Section::Tools];
        CountedItem { item, sections, tools }
    }

    /// The tokens that the provider adds to a request as a whole.
    pub fn overhead(&self, options: &Options, has_tools: bool, has_system: bool) -> Sections {
        let framing = &self.framing;
        let mut sections = Sections::default();
        sections[Section::Framing] = framing.reply;
        if options.thinking == Thinking::Budgeted {
            sections[Section::Framing] += framing.thinking;
        }
        if has_tools {
            sections[Section::Tools] = match options.tool_choice {
                ToolChoice::Auto if options.single_tool_call => framing.tools_single,
                ToolChoice::Auto => framing.tools,
                ToolChoice::Any => framing.tools_required,
                ToolChoice::Named => framing.tools_named,
            };
        }
        if let Some(format) = &options.format {
            sections[Section::System] = framing.format + self.text(&schema::format(format, self.family));
        }
        if has_tools || options.format.is_some() {
            sections[Section::Framing] += if has_system { framing.system_and_tools } else { framing.implied_system };
        }
        sections[Section::System] += self.unrecorded;
        sections
    }

    /// Counts a block, or a call with its arguments. The arguments are tokenised once, as written, and the count is
    /// shared among them by length.
    fn count_run(&self, run: &[Block]) -> Vec<Tokens> {
        match &run[0].detail {
            Detail::None => vec![self.text(&run[0].text)],
            Detail::Encrypted(bytes) => vec![bytes.div_ceil(ENCRYPTED_BYTES_PER_TOKEN) as Tokens],
            Detail::Embedded(media) => vec![media.iter().map(|&it| attachments::tokens(it, self.family)).sum()],
            Detail::Attachment(attachment) => vec![attachments::tokens(attachment.media, self.family)],
            Detail::Arguments(written, fields) => {
                let arguments = self.text(written);
                let strings: usize = run[1..].iter().map(|string| string.text.len()).sum();
                let share =
                    |string: &Block| arguments * string.text.len() as u64 / strings.max(written.len()).max(1) as u64;
                let mut tokens: Vec<Tokens> = run[1..].iter().map(share).collect();
                let framing = self.framing.call + self.framing.argument * *fields as u64;
                tokens.insert(0, self.text(&run[0].text) + framing + arguments - tokens.iter().sum::<Tokens>());
                tokens
            }
        }
    }

    fn message_framing(&self, message: &Message) -> Tokens {
        let framing = &self.framing;
        let calls = message.blocks.iter().filter(|block| block.kind == Kind::Call).count();
        let results = message.blocks.chunk_by(|a, b| a.call == b.call);
        let results = results.filter(|run| run.iter().any(|block| block.kind == Kind::Result)).count() as u64;
        let own = match message.role {
            Role::System if message.blocks.is_empty() => 0,
            Role::System => framing.system,
            _ => framing.message,
        };
        let name = if message.name.is_empty() { 0 } else { 1 + self.text(&message.name) };
        own + name + results * framing.result + if calls > 1 { framing.parallel_calls } else { 0 }
    }

    fn tool(&self, tool: &Tool) -> Tokens {
        if tool.deferred {
            return 0;
        }
        (self.text(&schema::tool(tool, self.family, self.framing.annotates)) + self.framing.tool)
            .saturating_sub(self.framing.joint)
    }
}
