//! Counts a request's tokens. Only the items that no earlier request had are tokenised.

use std::sync::Arc;

use pleat_strategies::{Conversation, Role, Tokens};

use super::fingerprint::Entry;
use super::item::DecodedItem;
use super::view::{LITTLE_WORK, Prompt};
use crate::Message;
use crate::tokens::{CountedItem, Section, Sections};

/// Upper bounds on the tokens of one attachment and of one message's framing, at any provider.
const MAX_ATTACHMENT: Tokens = 50_000;
const MAX_FRAMING: Tokens = 64;

impl Prompt {
    /// One of this request's entries, with its counts.
    pub fn counted(&self, entry: &Entry) -> &CountedItem {
        self.decoded(entry).counted(&self.counter)
    }

    /// Whether [`Prompt::sections`] has a lot left to count, or has to use a slow tokenizer.
    pub fn is_slow_to_count(&self) -> bool {
        let is_counted = |entry: &&Entry| self.if_decoded(entry).and_then(DecodedItem::if_counted).is_some();
        let new_bytes =
            || self.uncounted().iter().filter(|it| !is_counted(it)).map(|it| it.span().len()).sum::<usize>();
        self.derived.sections.get().is_none() && self.is_slow_for(self.uncounted_fixed_bytes() + new_bytes())
    }

    /// Whether the system prompt and the tools alone, which [`Prompt::fixed_tokens`] counts, are slow to count.
    pub fn is_fixed_part_slow_to_count(&self) -> bool {
        self.is_slow_for(self.uncounted_fixed_bytes())
    }

    /// The tokens of each section.
    pub fn sections(&self) -> Sections {
        *self.derived.sections.get_or_init(|| {
            let mut sections = self.sum_of_first(self.items().len());
            self.fixed().for_each(|decoded| sections += decoded.counted(&self.counter).sections);
            sections += self.overhead();
            if self.counter.forgets_reasoning() {
                sections[Section::Reasoning] = self.open_reasoning();
            }
            if let Some(newest) = self.items().last() {
                sections.set_newest_apart(&self.counted(newest).sections);
            }
            sections
        })
    }

    /// The tokens of reasoning since the user's last message.
    pub fn open_reasoning(&self) -> Tokens {
        let reasoning = |items: usize| self.sum_of_first(items)[Section::Reasoning];
        let all = reasoning(self.items().len());
        if all == 0 {
            return 0;
        }
        let from_user = self.items().iter().rposition(|entry| entry.role == Role::User && !entry.has_call);
        all - reasoning(from_user.map_or(0, |index| index + 1))
    }

    pub fn tokens(&self) -> Tokens {
        self.sections().total()
    }

    /// The tokens of all items from index `item` onwards.
    pub fn tokens_from(&self, item: usize) -> Tokens {
        self.sum_of_first(self.items().len()).total() - self.sum_of_first(item.min(self.items().len())).total()
    }

    /// An upper bound on [`Prompt::tokens`] that needs no counting, because every token has at least one byte.
    pub fn tokens_at_most(&self) -> Tokens {
        let at_most = |decoded: &DecodedItem| match decoded.if_counted() {
            Some(counted) => counted.sections.total(),
            None => decoded.bytes as Tokens + MAX_FRAMING + MAX_ATTACHMENT * decoded.message.attachments().count,
        };
        let uncounted = self.uncounted();
        // An entry that has not been decoded is assumed to hold all the attachments up to that point.
        let of_entry = |entry: &Entry| {
            let attachments = MAX_ATTACHMENT * entry.totals().attachments.count;
            self.if_decoded(entry).map_or(entry.span().len() as Tokens + MAX_FRAMING + attachments, at_most)
        };
        let counted = self.counts().sum(self.items().len() - uncounted.len()).total();
        let overhead = if self.options.format.is_some() { self.body.len() as Tokens } else { self.overhead().total() };
        counted + uncounted.iter().map(of_entry).chain(self.fixed().map(at_most)).sum::<Tokens>() + overhead
    }

    /// The tokens that no cut can touch.
    pub fn fixed_tokens(&self) -> Tokens {
        let fixed: Tokens = self.fixed().map(|decoded| decoded.counted(&self.counter).sections.total()).sum();
        self.overhead().total() + fixed
    }

    /// Each tool that the request starts with, and its tokens.
    pub fn tools(&self) -> Vec<(Arc<str>, Tokens)> {
        self.fixed().flat_map(|decoded| decoded.counted(&self.counter).tools.iter().cloned()).collect()
    }

    /// The history as strategies see it. This decodes every item.
    pub fn conversation(&self) -> Conversation<'_> {
        self.conversation_of_first(self.items().len())
    }

    pub fn conversation_of_first(&self, items: usize) -> Conversation<'_> {
        Conversation::new(self.items().iter().take(items).map(|entry| &self.counted(entry).item))
    }

    /// Sums the first `items` items, counting any that are not counted yet. The lock is not held while counting,
    /// because the next request may be copying the counts.
    fn sum_of_first(&self, items: usize) -> Sections {
        let first = self.counts().len();
        for (index, entry) in self.items().iter().enumerate().take(items).skip(first) {
            let (sections, tokenised) = (self.counted(entry).sections, self.decoded(entry).tokenised(&self.counter));
            let mut counts = self.counts();
            if counts.len() == index {
                counts.push(sections, tokenised);
            }
        }
        self.counts().sum(items)
    }

    fn uncounted(&self) -> &[Entry] {
        self.items().get(self.counts().len()..).unwrap_or_default()
    }

    fn uncounted_fixed_bytes(&self) -> usize {
        self.fixed().filter(|decoded| decoded.if_counted().is_none()).map(|decoded| decoded.bytes).sum()
    }

    fn is_slow_for(&self, bytes: usize) -> bool {
        bytes > LITTLE_WORK || (bytes > 0 && !self.counter.is_quick())
    }

    fn overhead(&self) -> Sections {
        *self.derived.overhead.get_or_init(|| {
            let has = |what: fn(&Message) -> bool| self.fixed().any(|decoded| what(&decoded.message));
            self.counter.overhead(&self.options, has(|it| !it.tools.is_empty()), has(|it| !it.blocks.is_empty()))
        })
    }
}
