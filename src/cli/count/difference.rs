//! Compares two requests: what the second one added, and where a provider's cache would stop matching.

use pleat_strategies::Tokens;
use serde::Serialize;

use pleat_wire::prompt::{DecodedItem, Prompt};
use pleat_wire::tokens::{Section, Sections};

const EXCERPT_CHARACTERS: usize = 50;

#[derive(Serialize)]
pub struct RequestDifference {
    pub added: i64,
    #[serde(serialize_with = "by_name")]
    pub added_by_section: Vec<(Section, i64)>,
    /// The tokens before the first difference.
    pub shared_prefix: Tokens,
    /// `None` if the second request begins with all of the first.
    pub first_difference: Option<Divergence>,
}

#[derive(Serialize)]
pub struct Divergence {
    pub at: String,
    pub first: String,
    pub second: String,
    #[serde(skip)]
    pub kind: DivergenceKind,
}

pub enum DivergenceKind {
    OtherModel,
    MissingInSecond,
    OtherContent,
}

/// One of the two requests.
pub struct CountedRequest<'a> {
    pub model: &'a str,
    pub sections: Sections,
    pub prompt: &'a Prompt,
}

impl RequestDifference {
    pub fn between(before: &CountedRequest<'_>, after: &CountedRequest<'_>) -> Self {
        let (old, new) = (before.prompt, after.prompt);
        let change = |(section, tokens): (Section, Tokens)| (section, tokens as i64 - before.sections[section] as i64);
        let is_same = |(a, b): &(&DecodedItem, &DecodedItem)| {
            a.message.meaning() == b.message.meaning() && a.message.reasoning == b.message.reasoning
        };
        let shared = if before.model == after.model { old.all().zip(new.all()).take_while(is_same).count() } else { 0 };
        let first_difference = match old.all().nth(shared) {
            _ if before.model != after.model => Some(Divergence {
                at: "model".to_owned(),
                first: before.model.to_owned(),
                second: after.model.to_owned(),
                kind: DivergenceKind::OtherModel,
            }),
            Some(ours) => Some(place(old, shared, ours, new.all().nth(shared))),
            None => None,
        };
        let sections = || new.all().map(|decoded| decoded.counted(&new.counter).sections);
        let mut matched: Tokens = sections().take(shared).map(|sections| sections.total()).sum();
        // The provider's own text around the tools is cached with them.
        if sections().skip(shared).all(|sections| sections[Section::Tools] == 0) {
            let of_definitions: Tokens = sections().map(|sections| sections[Section::Tools]).sum();
            matched += after.sections[Section::Tools].saturating_sub(of_definitions);
        }
        Self {
            added: after.sections.total() as i64 - before.sections.total() as i64,
            added_by_section: after.sections.iter().map(change).collect(),
            shared_prefix: if first_difference.is_none() { before.sections.total() } else { matched },
            first_difference,
        }
    }
}

fn by_name<S: serde::Serializer>(changes: &[(Section, i64)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(changes.iter().map(|(section, added)| (section.name(), added)))
}

fn place(view: &Prompt, position: usize, ours: &DecodedItem, theirs: Option<&DecodedItem>) -> Divergence {
    let has_tools = |decoded: &DecodedItem| !decoded.message.tools.is_empty();
    let at = match position.checked_sub(view.preamble.len()) {
        _ if has_tools(ours) || theirs.is_some_and(has_tools) => "tools".to_owned(),
        Some(index) => format!("{}[{index}]", view.api.profile().history_field),
        None => "system".to_owned(),
    };
    let first = characters(Some(ours));
    let second = characters(theirs);
    let start = first.iter().zip(&second).take_while(|(a, b)| a == b).count().saturating_sub(EXCERPT_CHARACTERS / 2);
    let excerpt = |text: &[char]| text.iter().skip(start).take(EXCERPT_CHARACTERS).collect();
    let kind = if theirs.is_some() { DivergenceKind::OtherContent } else { DivergenceKind::MissingInSecond };
    Divergence { at, first: excerpt(&first), second: excerpt(&second), kind }
}

fn characters(decoded: Option<&DecodedItem>) -> Vec<char> {
    let Some(DecodedItem { message, .. }) = decoded else { return Vec::new() };
    let texts = message.tools.iter().map(|tool| tool.json.as_str()).chain([message.reasoning.as_str()]);
    texts.chain(message.blocks.iter().map(|block| &*block.text)).flat_map(str::chars).collect()
}
