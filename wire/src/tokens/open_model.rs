//! An open model's own tokenizer and chat template, which give exact counts.

use std::ops::Range;

use anyhow::{Context, anyhow};
use minijinja::{Environment, ErrorKind};
use pleat_strategies::{Kind, Tokens};
use serde_json::{Value, json};

use super::framing::Framing;
use super::schema::spaced;
use super::{Section, Sections};
use crate::Message;
use crate::template::TemplateInput;

/// The size of the chunks that are tokenised. The tokenizer needs many times a text's size in memory, and more than
/// linear time on one very long word.
const CHUNK_BYTES: usize = 32 * 1024;
/// A template comes from the network, so its running time is limited.
const TEMPLATE_STEPS: u64 = 50_000_000;
const PROBE: &str = "A first try: 1, 2.";

pub struct OpenModel {
    pub name: String,
    /// Whether the model's template reads reasoning from a field named `thinking`.
    pub reads_thinking: bool,
    tokenizer: tokenizers::Tokenizer,
    templates: Environment<'static>,
    bos: String,
    eos: String,
}

/// Turns a panic into an error. The tokenizer library panics on some damaged files, either on loading or on certain
/// text.
fn guarded<T>(work: impl FnOnce() -> tokenizers::Result<T>) -> anyhow::Result<T> {
    crate::panics::catch_panic(work).context("the tokenizer library crashed")?.map_err(|error| anyhow!(error))
}

/// The contents of an open model's tokenizer files, in Hugging Face's layout.
pub struct TokenizerFiles {
    /// `tokenizer.json`
    pub tokenizer: String,
    /// `tokenizer_config.json`
    pub config: Option<String>,
    /// `chat_template.jinja`, which overrides a template in the config.
    pub template: Option<String>,
}

impl OpenModel {
    pub fn new(name: &str, files: &TokenizerFiles) -> anyhow::Result<Self> {
        let parsed = guarded(|| files.tokenizer.parse::<tokenizers::Tokenizer>());
        let mut tokenizer = parsed.with_context(|| format!("the tokenizer.json of {name} is not a tokenizer"))?;
        tokenizer.with_padding(None).with_truncation(None).map_err(|error| anyhow!(error))?;
        guarded(|| tokenizer.encode(PROBE, true)).with_context(|| format!("the tokenizer of {name} is damaged"))?;
        let config: Value = serde_json::from_str(files.config.as_deref().unwrap_or("null"))
            .with_context(|| format!("the tokenizer_config.json of {name} is not JSON"))?;
        let mut templates = environment();
        // Like Jinja itself, this treats any line ending as a line feed.
        let mut add = |name: &str, source: &str| {
            let source =
                source.replace("\r\n", "\n").replace("endgeneration", "endif").replace("{% generation", "{% if true");
            let source = source.replace("{%- generation", "{%- if true");
            templates.add_template_owned(name.to_owned(), source).context("the chat template does not compile")
        };
        match (&files.template, &config["chat_template"]) {
            (Some(source), _) | (_, Value::String(source)) => add("default", source)?,
            (_, Value::Array(named)) => {
                named.iter().try_for_each(|it| add(text(&it["name"]), text(&it["template"])))?
            }
            _ => anyhow::bail!("{name} has no chat template, in chat_template.jinja or tokenizer_config.json"),
        }
        let token = |key: &str| text(config[key].get("content").unwrap_or(&config[key])).to_owned();
        let names_field =
            |source: &str| [".thinking", "'thinking'", "\"thinking\""].iter().any(|it| source.contains(it));
        let reads_thinking =
            templates.templates().any(|(_, it)| names_field(it.source()) && !it.source().contains("reasoning_content"));
        Ok(Self {
            name: name.to_owned(),
            reads_thinking,
            tokenizer,
            templates,
            bos: token("bos_token"),
            eos: token("eos_token"),
        })
    }

    pub(super) fn count(&self, text: &str) -> Tokens {
        let count = |chunk: Range<usize>| match guarded(|| self.tokenizer.encode_fast(&text[chunk.clone()], false)) {
            Ok(encoding) => encoding.len(),
            Err(_) => chunk.len() / 3,
        };
        chunks(text).map(count).sum::<usize>() as Tokens
    }

    /// Renders the whole prompt as the server would, and assigns each token to the section whose text it lies in.
    /// `messages` are the request's, with the newest last.
    pub fn count_exactly(&self, input: &TemplateInput, messages: &[&Message]) -> anyhow::Result<Sections> {
        let prompt = self.render(&input.messages, &input.tools, &input.variables)?;
        let mut owners = vec![Section::Framing; prompt.len()];
        let tools = match input.tools.is_empty() {
            true => 0..0,
            false => added(&self.render(&input.messages, &[], &input.variables)?, &prompt),
        };
        owners[tools.clone()].fill(Section::Tools);
        let mut position = 0;
        for (index, message) in messages.iter().enumerate() {
            let reasoning = (Section::Reasoning, message.reasoning.as_str());
            let blocks = message.blocks.iter().filter(|block| block.kind != Kind::Attachment).map(|block| {
                let section = Section::of(message.role, block.kind, block.call.is_some());
                let is_newest = index + 1 == messages.len() && section.is_conversation();
                (if is_newest { Section::Newest } else { section }, &*block.text)
            });
            position = claim(&prompt, &mut owners, position, &tools, [reasoning].into_iter().chain(blocks));
        }
        let mut sections = Sections::default();
        for chunk in chunks(&prompt) {
            let encoding = guarded(|| self.tokenizer.encode(&prompt[chunk.clone()], false))?;
            for &(start, end) in encoding.get_offsets() {
                let owner = owners.get(chunk.start + start.midpoint(end));
                sections[owner.copied().unwrap_or(Section::Framing)] += 1;
            }
        }
        // A server adds the tokenizer's opening token unless the template has written it.
        if self.bos.is_empty() || !prompt.starts_with(&self.bos) {
            sections[Section::Framing] +=
                guarded(|| self.tokenizer.encode_fast("", true)).map_or(0, |special| special.len() as u64);
        }
        Ok(sections)
    }

    /// Measures the template on tiny conversations, so that the proxy can count one message at a time.
    pub(super) fn framing(&self) -> Framing {
        let say = |role: &str| json!({"role": role, "content": "x"});
        let size = |messages: &[Value], tools: &[Value]| {
            self.render(messages, tools, &serde_json::Map::new()).map_or(0, |prompt| self.count(&prompt))
        };
        let system = say("system");
        let user = say("user");
        let assistant = say("assistant");
        let one = size(std::slice::from_ref(&user), &[]);
        let message = size(&[user.clone(), assistant, user.clone()], &[]).saturating_sub(one + 2) / 2;
        let two = size(&[system.clone(), user.clone()], &[]);
        let reply = two.checked_sub(2 * (message + 1)).unwrap_or(one.saturating_sub(message + 1));
        let tool = json!({"type": "function", "function": {"name": "x", "description": "x", "parameters": {}}});
        let with_tool = size(&[system.clone(), user.clone()], std::slice::from_ref(&tool));
        let call = json!({"id": "abcdefghi", "type": "function", "function": {"name": "x", "arguments": {}}});
        let call = json!({"role": "assistant", "content": "", "tool_calls": [call]});
        let result = json!({"role": "tool", "tool_call_id": "abcdefghi", "content": "x"});
        let call = size(&[system, user, call, result], &[]).saturating_sub(two + 2 * message + 3);
        let framing = Framing { reply, message, system: message, call, ..Framing::default() };
        framing.with_tools(with_tool.saturating_sub(two + self.count(&tool.to_string())))
    }

    fn render(
        &self,
        messages: &[Value],
        tools: &[Value],
        variables: &serde_json::Map<String, Value>,
    ) -> anyhow::Result<String> {
        let mut context =
            json!({"messages": messages, "add_generation_prompt": true, "bos_token": self.bos, "eos_token": self.eos});
        if !tools.is_empty() {
            context["tools"] = tools.into();
        }
        variables.iter().for_each(|(name, value)| context[name] = value.clone());
        let for_tools = self.templates.get_template("tool_use").ok().filter(|_| !tools.is_empty());
        let template = for_tools.map_or_else(|| self.templates.get_template("default"), Ok)?;
        template.render(context).context("the chat template refuses this request")
    }
}

/// Jinja as the `transformers` library sets it up.
fn environment() -> Environment<'static> {
    let mut templates = Environment::new();
    templates.set_trim_blocks(true);
    templates.set_lstrip_blocks(true);
    templates.set_fuel(Some(TEMPLATE_STEPS));
    templates.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    templates.add_function("raise_exception", |message: String| -> Result<String, minijinja::Error> {
        Err(minijinja::Error::new(ErrorKind::InvalidOperation, message))
    });
    templates.add_function("strftime_now", |format: String| {
        jiff::fmt::strtime::format(&format, &jiff::ZonedDateTime::now()).unwrap_or_default()
    });
    templates.add_filter("tojson", |value: minijinja::Value, options: minijinja::value::Kwargs| {
        let value = serde_json::to_value(value).unwrap_or_default();
        let Some(indent) = options.get::<Option<usize>>("indent").ok().flatten() else { return spaced(&value) };
        let indent = " ".repeat(indent.min(16));
        let mut written = Vec::new();
        let formatter = serde_json::ser::PrettyFormatter::with_indent(indent.as_bytes());
        let _ =
            serde::Serialize::serialize(&value, &mut serde_json::Serializer::with_formatter(&mut written, formatter));
        String::from_utf8_lossy(&written).into_owned()
    });
    templates
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// The part of `longer` that `shorter` lacks.
fn added(shorter: &str, longer: &str) -> Range<usize> {
    let start = shorter.bytes().zip(longer.bytes()).take_while(|(a, b)| a == b).count();
    let shared_end =
        shorter.bytes().skip(start).rev().zip(longer.bytes().skip(start).rev()).take_while(|(a, b)| a == b);
    start..longer.len() - shared_end.count()
}

/// Finds one message's texts in the prompt, from `from` on and outside the tools, and marks them in `owners`. Returns
/// where they end.
fn claim<'a>(
    prompt: &str,
    owners: &mut [Section],
    from: usize,
    tools: &Range<usize>,
    texts: impl Iterator<Item = (Section, &'a str)>,
) -> usize {
    /// The search is bounded, in case the template leaves a text out.
    const REACH: usize = 4096;
    let texts: Vec<_> =
        texts.map(|(section, text)| (section, text.trim())).filter(|(_, text)| !text.is_empty()).collect();
    let length: usize = texts.iter().map(|(_, text)| 2 * text.len() + 64).sum();
    let within = &prompt.as_bytes()[from..prompt.len().min(from + length + tools.len() + REACH)];
    let mut end = from;
    for (section, text) in texts {
        let escaped = Value::from(text).to_string();
        let found = [text, &escaped[1..escaped.len() - 1]].into_iter().find_map(|spelling| {
            let places = memchr::memmem::find_iter(within, spelling).map(|at| from + at..from + at + spelling.len());
            // A short text could also be part of a marker, such as "user".
            let is_word = |place: &Range<usize>| {
                let around = [place.start.wrapping_sub(1), place.end].map(|at| prompt.as_bytes().get(at));
                !around.into_iter().flatten().any(u8::is_ascii_alphanumeric)
            };
            let is_free = |place: &Range<usize>| match owners[place.start] {
                Section::Tools => section == Section::System,
                owner => owner == Section::Framing,
            };
            places.filter(is_free).find(|place| place.len() > 16 || is_word(place))
        });
        if let Some(place) = found {
            end = end.max(place.end);
            owners[place].fill(section);
        }
    }
    end
}

/// Splits a text into chunks before a space that starts a word, where no tokenizer merges tokens. Only a run longer
/// than a chunk is split elsewhere.
fn chunks(text: &str) -> impl Iterator<Item = Range<usize>> {
    let mut start = 0;
    std::iter::from_fn(move || {
        let mut end = text.floor_char_boundary(start + CHUNK_BYTES);
        if end < text.len() {
            let starts_word =
                |run: &[u8]| run[0].is_ascii_alphanumeric() && run[1] == b' ' && run[2].is_ascii_alphabetic();
            let bytes = &text.as_bytes()[start..end];
            let starts_line = |run: &[u8]| !run[0].is_ascii_whitespace() && run[1] == b'\n' && run[2] > b'/';
            let word = bytes.windows(3).rposition(starts_word).map(|at| at + 1);
            end = word.or_else(|| Some(bytes.windows(3).rposition(starts_line)? + 2)).map_or(end, |at| start + at);
        }
        Some(std::mem::replace(&mut start, end)..end).filter(|chunk| !chunk.is_empty())
    })
}
