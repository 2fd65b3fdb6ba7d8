//! The parts of a history that can be recalled, and how much of each a plan leaves out.

use std::collections::VecDeque;
use std::ops::Range;

use pleat_strategies::{At, Conversation, Kind, Part, Piece, Plan, Role, Tokens, command_of};

use super::handle::{Handle, Name};
use super::placeholder;
use pleat_wire::prompt::Prompt;
use pleat_wire::{Block, Detail};

const MAX_TITLE_BYTES: usize = 80;
/// A stretch of text can have more tokens than its part's average suggests, so estimates assume at most this many bytes
/// per token.
const MAX_BYTES_PER_TOKEN: u64 = 5;

pub(super) struct RecallSources<'a> {
    pub prompt: &'a Prompt,
    pub conversation: &'a Conversation<'a>,
    pub plan: &'a Plan,
    /// Every part that can be recalled, oldest first.
    pub all: Vec<RecallSource<'a>>,
}

pub(super) struct RecallSource<'a> {
    pub at: At,
    pub part: &'a Part,
    /// The tool call that this part answers or belongs to.
    pub call: Option<At>,
}

/// Pairs each part with its tool call, walking the history in order. Calls that share an id are answered in order.
#[derive(Default)]
struct Pairing<'a> {
    unanswered: VecDeque<(&'a str, At)>,
    /// If the previous part belonged to a result: its item, its call id and its call.
    answering: Option<(usize, &'a str, At)>,
}

impl<'a> Pairing<'a> {
    fn call_of(&mut self, at: At, kind: Kind, id: &'a str) -> Option<At> {
        match (kind, self.answering) {
            (Kind::Call, answering) => {
                if answering.is_some() {
                    *self = Self::default();
                }
                self.unanswered.push_back((id, at));
                Some(at)
            }
            (Kind::Argument, _) => self.unanswered.back().map(|(_, call)| *call),
            (_, Some((item, same_id, call))) if item == at.item && same_id == id => Some(call),
            _ => {
                let place = self.unanswered.iter().position(|(own, _)| *own == id)?;
                let (_, call) = self.unanswered.remove(place)?;
                self.answering = Some((at.item, id, call));
                Some(call)
            }
        }
    }
}

impl<'a> RecallSources<'a> {
    pub fn new(prompt: &'a Prompt, conversation: &'a Conversation<'a>, plan: &'a Plan) -> Self {
        let mut pairing = Pairing::default();
        let mut all = Vec::new();
        for (at, part) in conversation.parts(0..conversation.items.len()) {
            let call = part.call.as_deref().and_then(|id| pairing.call_of(at, part.kind, id));
            let is_text = matches!(part.kind, Kind::Text | Kind::Argument | Kind::Result);
            if is_text || is_image(prompt, at) {
                all.push(RecallSource { at, part, call });
            }
        }
        Self { prompt, conversation, plan, all }
    }

    pub fn at(&self, at: At) -> Option<&RecallSource<'a>> {
        self.all.binary_search_by_key(&at, |source| source.at).ok().map(|index| &self.all[index])
    }

    pub fn named(&self, name: Name) -> Option<&RecallSource<'a>> {
        self.all.iter().rfind(|source| Name::of(source.at, source.part) == name)
    }

    /// Returns the tool's name and its arguments as the model wrote them.
    pub fn call_of(&self, source: &RecallSource<'_>) -> Option<(&'a str, &'a str)> {
        let call = block(self.prompt, source.call?)?;
        if let Detail::Arguments(written, _) = &call.detail { Some((&call.text, written)) } else { None }
    }

    /// Whether the part is a result of the recall tool. A file or a page that merely contains a placeholder is not.
    pub fn is_from_recall(&self, source: &RecallSource<'_>) -> bool {
        // Some harnesses call an MCP server's tools from a script, or through one generic tool that takes the tool's
        // name.
        let names_tool = |(tool, arguments): (&str, &str)| {
            tool.ends_with("recall") || arguments.contains("recall(") || arguments.contains("recall\"")
        };
        self.call_of(source).is_some_and(names_tool) && placeholder::is_in(&source.part.text)
    }

    /// The byte ranges of the part that the model is not sent, in order.
    pub fn omitted(&self, source: &RecallSource<'_>) -> Vec<Range<usize>> {
        let kept = match self.plan.edit(source.at) {
            _ if self.plan.removes(self.conversation, source.at) => &[][..],
            Some(edit) if source.part.kind != Kind::Attachment => &edit.text,
            Some(_) => &[],
            None => return Vec::new(),
        };
        let length = source.part.text.len();
        let own_quotes = kept.iter().filter_map(|piece| match *piece {
            Piece::Quote { item, part, start, end } if (At { item, part }) == source.at => Some(start..end),
            _ => None,
        });
        let mut holes = Vec::new();
        let mut position = 0;
        for quote in own_quotes.chain(std::iter::once(length..length)) {
            holes.push(position..quote.start);
            position = position.max(quote.end);
        }
        holes.retain(|hole| source.part.text.get(hole.clone()).is_some_and(|text| !text.trim().is_empty()));
        holes
    }

    /// Describes the part, for example as "the result of read `src/main.rs`".
    pub fn title(&self, source: &RecallSource<'_>) -> Vec<Piece> {
        let Some(call) = source.call else {
            let title = match self.conversation.items[source.at.item].role {
                _ if source.part.kind == Kind::Attachment => "an image",
                Role::Assistant => "your reply",
                _ => "a message",
            };
            return vec![title.into()];
        };
        let what = match source.part.kind {
            Kind::Argument => "an argument of ",
            Kind::Attachment => "an image from ",
            _ => "the result of ",
        };
        [what.into()].into_iter().chain(call_title(self.conversation, call)).collect()
    }
}

impl RecallSource<'_> {
    pub fn handle(&self, offset: usize) -> Handle {
        let name = Name::of(self.at, self.part);
        if self.part.kind == Kind::Attachment { Handle::Image { name } } else { Handle::Text { name, offset } }
    }

    pub fn tokens_in(&self, bytes: &Range<usize>) -> Tokens {
        let by_average = (self.part.tokens * bytes.len() as u64).div_ceil(self.part.text.len().max(1) as u64);
        by_average.max(bytes.len() as u64 / MAX_BYTES_PER_TOKEN)
    }

    /// Returns the longest start of `bytes` that has at most about `tokens` tokens.
    pub fn start_of(&self, bytes: Range<usize>, tokens: Tokens) -> Range<usize> {
        let most = bytes.len() as u64 * tokens / self.tokens_in(&bytes).max(1);
        whole_lines(&self.part.text, bytes, most as usize)
    }
}

/// Returns about the first `most` bytes of the range. It ends at a line break or else between words, unless that would
/// lose over half of them.
pub(super) fn whole_lines(text: &str, bytes: Range<usize>, most: usize) -> Range<usize> {
    if bytes.len() <= most {
        return bytes;
    }
    let reach = text.ceil_char_boundary(bytes.start + most.max(1));
    let last = |ends: &[char]| text[bytes.start..reach].rfind(ends).filter(|end| *end >= most / 2);
    bytes.start..last(&['\n']).or(last(&[' ', ',', ';'])).map_or(reach, |end| bytes.start + end + 1)
}

/// Describes a call by the tool's name and its most informative argument, such as "read `src/main.rs`".
pub fn call_title(conversation: &Conversation<'_>, call: At) -> Vec<Piece> {
    let mut parts = conversation.parts(call.item..call.item + 1).skip(call.part);
    let tool = parts.next().map(|(at, part)| opening(at, part));
    let arguments: Vec<_> = parts.take_while(|(_, part)| part.kind == Kind::Argument).collect();
    // A path or a command says more than a file's content does.
    let telling = arguments.iter().find(|(_, part)| !part.text.contains('\n')).or(arguments.first());
    let telling = command_of(conversation, call, MAX_TITLE_BYTES).or(telling.map(|(at, part)| opening(*at, part)));
    tool.into_iter().chain(telling.into_iter().flat_map(|piece| [" `".into(), piece, "`".into()])).collect()
}

/// Quotes the start of the part's first line.
pub(super) fn opening(at: At, part: &Part) -> Piece {
    let start = part.text.len() - part.text.trim_start().len();
    let line = part.text[start..].lines().next().unwrap_or_default();
    Piece::quote(at, start..start + line.floor_char_boundary(MAX_TITLE_BYTES))
}

pub(super) fn is_image(prompt: &Prompt, at: At) -> bool {
    block(prompt, at).is_some_and(|block| block.image_span().is_some())
}

fn block(prompt: &Prompt, at: At) -> Option<&Block> {
    prompt.message(prompt.items().get(at.item)?).blocks.get(at.part)
}
