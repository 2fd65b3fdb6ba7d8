//! Replaces the recall tool's placeholders in tool results with text that a cut has left out.
//!
//! The harness sends the original history with every request, so no text is stored. The replacement, a fill, is an edit
//! that quotes from that history, and it becomes part of the cut.

mod answer;
mod fill;
mod handle;
mod markers;
pub mod placeholder;
mod search;
mod sources;
mod unchanged;

use pleat_strategies::{At, Conventions, Edit, Kind, Piece, Plan, Role, Tokens};

pub use fill::{Fill, ImageSlot};
pub use handle::Handle;
pub use markers::add_handles;
pub use sources::call_title;

use answer::RecallAnswer;
use placeholder::Query;
use pleat_wire::prompt::Prompt;
use sources::{RecallSource, RecallSources};

/// A cut keeps recalled text that is at most this many steps old.
const FRESH_STEPS: usize = 5;
/// The fills of one request, and the fills that a cut keeps, may each use the room divided by this.
const ROOM_DIVISOR: Tokens = 4;
/// The upper limit on that share, in tokens. It also applies when the window is not known.
const MAX_SHARE_TOKENS: Tokens = 25_000;
const MAX_ANSWER_TOKENS: Tokens = 3000;
/// The number of queries is bounded, because each one reads all omitted text.
const MAX_QUERIES: usize = 32;
/// The tool answers a request for an image with a tiny blank one, which the real image then replaces.
const MAX_BLANK_IMAGE_BYTES: u64 = 400;
const OMITTED_AGAIN: &str = "[pleat: what was recalled here is omitted]";
const TOO_MANY: &str = "[pleat: that is too much to recall in one step]";

/// Fills the results of one request.
pub struct Filler<'a> {
    pub prompt: &'a Prompt,
    pub conventions: &'a Conventions,
    /// The recall tool is on (`--recall`). Without it, only results that say "unchanged" are filled.
    pub has_tool: bool,
    /// The tokens that the window leaves for the history.
    pub room: Option<Tokens>,
}

impl Filler<'_> {
    /// Returns the results, from the item `first` on, that may need a fill. This counts no tokens.
    pub fn candidates(&self, first: usize, filled: &[Fill]) -> Vec<At> {
        let newest_step = self.start_of_last(1);
        let first = if self.has_tool { first } else { first.max(newest_step) };
        let items = self.prompt.items().iter().enumerate().skip(first);
        let blocks = items.flat_map(|(item, entry)| {
            self.prompt.message(entry).blocks.iter().enumerate().map(move |(part, block)| (At { item, part }, block))
        });
        let may_need_filling = |at: At, text: &str| {
            (self.has_tool && placeholder::is_in(text))
                || (at.item >= newest_step && self.conventions.says_unchanged(text))
        };
        let results = blocks.filter(|(at, block)| block.kind == Kind::Result && may_need_filling(*at, &block.text));
        results.map(|(at, _)| at).filter(|at| filled.iter().all(|fill| fill.at != *at)).collect()
    }

    /// Adds an edit to `plan` and an entry to `fills` for each candidate that does need a fill.
    pub fn fill(&self, candidates: &[At], plan: &mut Plan, fills: &mut Vec<Fill>) {
        if candidates.is_empty() {
            return;
        }
        let conversation = self.prompt.conversation();
        let before = plan.clone();
        let sources = RecallSources::new(self.prompt, &conversation, &before);
        let results: Vec<&RecallSource<'_>> = candidates.iter().filter_map(|at| sources.at(*at)).collect();
        let first_fresh = self.start_of_last(FRESH_STEPS);
        let fresh = results.iter().filter(|result| result.at.item >= first_fresh);
        let requests: usize = fresh.map(|result| placeholder::all_in(&result.part.text).count().max(1)).sum();
        let mut round = Round {
            sources: &sources,
            share: self.share() / requests.clamp(1, MAX_QUERIES) as Tokens,
            queries: 0,
            slots: Vec::new(),
        };
        for result in results.into_iter().filter(|result| !before.removes(&conversation, result.at)) {
            let answer = if self.has_tool && sources.is_from_recall(result) {
                Some(round.answer_all(result, result.at.item >= first_fresh))
            } else {
                round.try_count_query().then(|| unchanged::answer(self, &sources, result, fills, round.share)).flatten()
            };
            if let Some(RecallAnswer { pieces, tokens, images }) = answer {
                set_edit(plan, result.at, pieces);
                fills.push(Fill { at: result.at, tokens, images });
            }
        }
    }

    /// Returns the fills that the next cut keeps unchanged, newest first.
    pub fn fresh<'f>(&self, fills: &'f [Fill]) -> Vec<&'f Fill> {
        let first_fresh = self.start_of_last(FRESH_STEPS);
        let mut fresh: Vec<&Fill> = fills.iter().filter(|fill| fill.at.item >= first_fresh).collect();
        fresh.sort_by_key(|fill| std::cmp::Reverse(fill.at));
        let sums = fresh.iter().scan(0, |sum, fill| {
            *sum += fill.tokens;
            Some(*sum)
        });
        // A quarter more is allowed for the words that pleat adds to each answer.
        let fitting = sums.take_while(|sum| *sum <= self.share() * 5 / 4).count();
        fresh.truncate(fitting);
        fresh
    }

    /// Copies the old plan's fills into a new plan. A new plan is made from the original history, and so starts with
    /// none.
    pub fn carry_over(&self, old_plan: &Plan, old_fills: &[Fill], plan: &mut Plan) -> Vec<Fill> {
        let conversation = self.prompt.conversation();
        let fresh = self.fresh(old_fills);
        let mut fills = Vec::new();
        for fill in old_fills {
            let Some(part) = conversation.part(fill.at).filter(|_| !plan.removes(&conversation, fill.at)) else {
                continue;
            };
            plan.edits.retain(|edit| fill.images.iter().all(|slot| slot.at != edit.at()));
            if let Some(edit) = old_plan.edit(fill.at).filter(|_| fresh.contains(&fill)) {
                set_edit(plan, fill.at, edit.text.clone());
                fills.push(fill.clone());
            } else if placeholder::is_in(&part.text) {
                set_edit(plan, fill.at, placeholder::replace(fill.at, &part.text, |_| vec![OMITTED_AGAIN.into()]));
                let images = fill.images.iter().map(|slot| ImageSlot { source: None, ..*slot }).collect();
                fills.push(Fill { at: fill.at, tokens: 0, images });
            }
        }
        // A result in the newest step may only say "unchanged", and the new plan may have removed the text that it refers to.
        let mut stubs = self.candidates(self.start_of_last(1), &fills);
        stubs.retain(|at| conversation.part(*at).is_some_and(|part| !placeholder::is_in(&part.text)));
        self.fill(&stubs, plan, &mut fills);
        fills
    }

    fn share(&self) -> Tokens {
        self.room.map_or(MAX_SHARE_TOKENS, |room| (room / ROOM_DIVISOR).min(MAX_SHARE_TOKENS))
    }

    /// Returns the index of the item that follows the reply of the `steps`-th step from the end.
    fn start_of_last(&self, steps: usize) -> usize {
        let items = self.prompt.items();
        let is_reply = |index: usize| items[index].role == Role::Assistant;
        let mut after_replies = (1..items.len()).rev().filter(|&index| is_reply(index - 1) && !is_reply(index));
        after_replies.nth(steps - 1).unwrap_or(0)
    }
}

/// The state for answering all placeholders of one request.
struct Round<'a> {
    sources: &'a RecallSources<'a>,
    /// The tokens that each answer may use.
    share: Tokens,
    queries: usize,
    /// The blank images that an answer has already claimed.
    slots: Vec<At>,
}

impl Round<'_> {
    /// Answers each placeholder in one result of the tool. A script may have called the tool more than once.
    fn answer_all(&mut self, result: &RecallSource<'_>, is_fresh: bool) -> RecallAnswer {
        let mut all = RecallAnswer::default();
        let pieces = placeholder::replace(result.at, &result.part.text, |query| {
            let slot = query.is_for_image().then(|| self.take_slot(result.at)).flatten();
            let mut answer = if is_fresh { self.answer(&query, slot) } else { RecallAnswer::plain(OMITTED_AGAIN) };
            if answer.images.is_empty() {
                answer.images.extend(slot.map(|at| ImageSlot { at, source: None }));
            }
            all.tokens += answer.tokens;
            all.images.append(&mut answer.images);
            answer.pieces
        });
        RecallAnswer { pieces, ..all }
    }

    fn try_count_query(&mut self) -> bool {
        self.queries += 1;
        self.queries <= MAX_QUERIES
    }

    fn answer(&mut self, query: &Query, slot: Option<At>) -> RecallAnswer {
        if !self.try_count_query() {
            return RecallAnswer::plain(TOO_MANY);
        }
        let allowance = self.share.min(MAX_ANSWER_TOKENS);
        match query {
            Query::Words(words) => search::answer(self.sources, words, allowance),
            Query::Handle(handle) => match Handle::parse(handle) {
                Some(Handle::Text { name, offset }) => answer::text(self.sources, name, offset, allowance),
                Some(Handle::Image { name }) => answer::image(self.sources, name, slot, self.share),
                Some(Handle::Steps { skipped }) => answer::steps(self.sources, skipped, allowance),
                None => RecallAnswer::unknown_handle(),
            },
        }
    }

    /// Claims the next blank image in the result's step. Where results cannot hold images, harnesses put them in the
    /// user turn that follows.
    fn take_slot(&mut self, result: At) -> Option<At> {
        let conversation = self.sources.conversation;
        let rest = conversation.parts(result.item..conversation.items.len()).filter(|(at, _)| *at > result);
        let mut in_step = rest.take_while(|(at, _)| conversation.items[at.item].role != Role::Assistant);
        let (at, _) = in_step.find(|(at, part)| {
            sources::is_image(self.sources.prompt, *at)
                && part.bytes <= MAX_BLANK_IMAGE_BYTES
                && !self.slots.contains(at)
        })?;
        self.slots.push(at);
        Some(at)
    }
}

fn set_edit(plan: &mut Plan, at: At, text: Vec<Piece>) {
    let edit = Edit { item: at.item, part: at.part, text };
    match plan.edits.binary_search_by_key(&at, Edit::at) {
        Ok(index) => plan.edits[index] = edit,
        Err(index) => plan.edits.insert(index, edit),
    }
}
