//! The action that a model takes in one reply, and the test for whether two replies take the same action.

use std::collections::BTreeSet;

use pleat_strategies::{Kind, Role};

use pleat_wire::Message;

pub(super) struct NextAction {
    pub said: String,
    calls: Vec<ProposedCall>,
}

#[derive(PartialEq)]
struct ProposedCall {
    tool: String,
    /// The string arguments only. A different number, such as an offset into a file, does not make it a different call.
    arguments: BTreeSet<String>,
}

impl NextAction {
    pub fn of(message: &Message) -> Self {
        let mut action = Self { said: String::new(), calls: Vec::new() };
        for block in message.blocks.iter().filter(|_| message.role == Role::Assistant) {
            match (block.kind, action.calls.last_mut()) {
                (Kind::Text, _) => action.said += &block.text,
                (Kind::Call, _) => {
                    action.calls.push(ProposedCall { tool: block.text.to_string(), arguments: BTreeSet::new() })
                }
                (Kind::Argument, Some(call)) => drop(call.arguments.insert(block.text.to_string())),
                _ => {}
            }
        }
        action
    }

    pub fn is_blank(&self) -> bool {
        self.calls.is_empty() && self.said.trim().is_empty()
    }

    /// Whether both call the same tools, and share at least half of the words that [`Self::words`] gives.
    pub fn agrees_with(&self, other: &Self) -> bool {
        let (own, others) = (self.words(), other.words());
        self.tools() == other.tools() && 2 * own.intersection(&others).count() >= own.union(&others).count()
    }

    pub fn repeats_any(&self, earlier: &[Self]) -> bool {
        earlier.iter().flat_map(|action| &action.calls).any(|call| self.calls.contains(call))
    }

    /// Whether the reply imitates one of the markers that pleat put in place of omitted text.
    pub fn copies_any(&self, markers: &[String]) -> bool {
        let mut written = self.arguments().chain([&self.said]);
        written.any(|text| markers.iter().any(|marker| text.contains(marker)))
    }

    fn tools(&self) -> BTreeSet<&str> {
        self.calls.iter().map(|call| &*call.tool).collect()
    }

    fn arguments(&self) -> impl Iterator<Item = &String> {
        self.calls.iter().flat_map(|call| &call.arguments)
    }

    /// The words of the reply's calls or, if it has none, of its text.
    fn words(&self) -> BTreeSet<String> {
        let texts = self.arguments().chain(self.calls.is_empty().then_some(&self.said));
        let bare = |word: &str| word.trim_matches(|letter: char| !letter.is_alphanumeric()).to_lowercase();
        texts.flat_map(|text| text.split_whitespace()).map(bare).filter(|word| !word.is_empty()).collect()
    }
}
