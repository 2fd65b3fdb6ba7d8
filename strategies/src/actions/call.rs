//! Parses a tool call, in each of the forms that harnesses ask models to write one.

use regex::Regex;

use crate::pattern::pattern;
use crate::quote::Quote;
use crate::{At, Kind, Part};

/// Matches the fields that name a call's target, in arguments that are raw JSON or a script.
fn quoted_fields() -> &'static Regex {
    pattern!(r#"\b(?<field>cmd|commands?|keystrokes|path|query)"?\s*:\s*\[?\s*"(?<value>(?:[^"\\]|\\.)*)""#)
}

#[derive(Default)]
pub(crate) struct ToolCall<'a> {
    pub id: Option<&'a str>,
    /// The tool's name, or `None` for a command in a code fence.
    pub tool: Option<Quote<'a>>,
    /// The tools that the call's script calls in turn.
    pub inner_tools: Vec<&'a str>,
    /// The string arguments, each with the name of its field if it has one.
    pub arguments: Vec<(&'a str, Quote<'a>)>,
    /// The call's numbers and flags, as in [`Part::settings`].
    pub settings: &'a str,
}

impl<'a> ToolCall<'a> {
    /// The calls among the parts of a reply.
    pub fn all_in(parts: &[(At, &'a Part)]) -> Vec<Self> {
        let runs = parts.chunk_by(|_, (_, next)| next.kind == Kind::Argument);
        let read = |run: &[(At, &'a Part)]| match run {
            [(at, part), arguments @ ..] if part.kind == Kind::Call => Some(Self::of_tool(*at, part, arguments)),
            [(at, part), ..] if part.kind == Kind::Opaque && part.call.is_some() => Self::of_opaque(*at, part),
            _ => None,
        };
        runs.filter_map(read).collect()
    }

    /// Parses the command in a reply to a harness that has no tool calls. It may be in tags, in the last code fence or
    /// in JSON.
    pub fn in_prose(reply: Quote<'a>) -> Self {
        let tagged = pattern!(r"(?m)^<(?<tool>\w+)>\s*<\w+>").captures_iter(reply.text).last();
        if let Some(tool) = tagged.and_then(|groups| groups.name("tool")) {
            let fields = pattern!(r"(?s)<(?<field>path|command)>(?<value>.*?)</(path|command)>");
            let arguments = fields_in(reply.slice(tool.end()..reply.text.len()), fields);
            return Self { tool: Some(reply.slice(tool.range())), arguments, ..Self::default() };
        }
        let fenced = pattern!(r"(?s)```[^\n]*\n(?<command>.*?)```").captures_iter(reply.text).last();
        let mut arguments = match fenced.and_then(|groups| groups.name("command")) {
            Some(command) if !command.as_str().starts_with('{') => vec![("command", reply.slice(command.range()))],
            _ => fields_in(reply, quoted_fields()),
        };
        if arguments.is_empty() {
            arguments.push(("", reply));
        }
        Self { arguments, ..Self::default() }
    }

    /// The tools that do the work: those that the call's script calls, or else the call's own.
    pub fn tools(&self) -> impl Iterator<Item = &'a str> {
        let own = self.tool.filter(|_| self.inner_tools.is_empty());
        own.map(|tool| tool.text).into_iter().chain(self.inner_tools.iter().copied())
    }

    pub fn is_in_background(&self) -> bool {
        pattern!(r"(?i)(background|\basync|\bdetach(ed)?)=true").is_match(self.settings)
    }

    pub fn argument(&self, names: &'static Regex) -> Option<Quote<'a>> {
        self.fields(names).next()
    }

    pub fn paths(&self) -> impl Iterator<Item = Quote<'a>> {
        self.fields(pattern!(r"(?i)(path|file|file_?name)s?\z"))
    }

    pub fn commands(&self) -> impl Iterator<Item = Quote<'a>> {
        self.fields(pattern!(r"(?i)\A(cmd|commands?|keystrokes)\z"))
    }

    fn fields(&self, names: &'static Regex) -> impl Iterator<Item = Quote<'a>> {
        self.arguments.iter().filter(|(field, _)| names.is_match(field)).map(|(_, value)| *value)
    }

    fn of_tool(at: At, part: &'a Part, arguments: &[(At, &'a Part)]) -> Self {
        let named = |&(at, part): &(At, &'a Part)| (part.field.as_deref().unwrap_or_default(), Quote::whole(at, part));
        let mut call = Self {
            id: part.call.as_deref(),
            tool: Some(Quote::whole(at, part)),
            inner_tools: Vec::new(),
            arguments: arguments.iter().map(named).collect(),
            settings: part.settings.as_deref().unwrap_or_default(),
        };
        if let [("", script)] = call.arguments[..] {
            let inner = pattern!(r"\btools\.(?<tool>\w+)\(").captures_iter(script.text);
            call.inner_tools = inner.filter_map(|groups| Some(groups.name("tool")?.as_str())).collect();
            if !call.inner_tools.is_empty() {
                call.arguments.extend(fields_in(script, quoted_fields()));
            }
        }
        call
    }

    /// Parses a call of a provider-defined tool. Returns `None` for the block beside it that holds its result.
    fn of_opaque(at: At, part: &'a Part) -> Option<Self> {
        let block = Quote::whole(at, part);
        let kind = pattern!(r#""type"\s*:\s*"(?<value>\w+_(call|use))""#).captures(block.text)?;
        let name = pattern!(r#""name"\s*:\s*"(?<value>[\w.-]+)""#).captures(block.text).unwrap_or(kind);
        Some(Self {
            id: part.call.as_deref(),
            tool: Some(block.slice(name.name("value")?.range())),
            inner_tools: Vec::new(),
            arguments: fields_in(block, quoted_fields()),
            settings: "",
        })
    }
}

/// The names and values of the fields in a text. `fields` has the groups `field` and `value`.
fn fields_in<'a>(text: Quote<'a>, fields: &Regex) -> Vec<(&'a str, Quote<'a>)> {
    let field =
        |groups: regex::Captures<'a>| Some((groups.name("field")?.as_str(), text.slice(groups.name("value")?.range())));
    fields.captures_iter(text.text).filter_map(field).collect()
}
