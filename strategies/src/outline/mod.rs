//! The outline of a conversation: where it may be cut, and which content is given up last.

mod authors;
mod claims;
mod files;
mod holds;
mod outputs;
mod steps;
mod task;

pub(crate) use outputs::outputs;

use std::collections::BTreeMap;
use std::ops::Range;

pub(crate) use authors::{Remark, RemarkRole};
pub(crate) use files::{FileUse, Files};
pub(crate) use holds::{ABRIDGED_TOKENS, Hold};
pub(crate) use steps::Step;

use crate::actions::Action;
use crate::ranges::complement;
use crate::{At, Budget, Conversation, Kind, Part, Reasoning, Role};

/// How strongly a part is protected. Lower ranks are given up first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Rank {
    /// Content that the strategy may keep or cut.
    Ordinary,
    /// Recent closing replies and open errors. They are held only where there is room to spare.
    Favoured,
    /// The newest step, and files that the harness has just supplied.
    Current,
    /// The model's own words and calls, in a step that cannot be dropped.
    Own,
    /// The context that the agent works under: rules, skills, its plan and the newest notes.
    Standing,
    /// Something that the user said.
    Instruction,
    /// The first and the latest thing that the user typed.
    Essential,
    /// Content that is never shortened: system text, opaque blocks, and the model's own words in a step that can be
    /// dropped instead.
    Fixed,
}

pub(crate) struct Outline<'a> {
    pub conversation: &'a Conversation<'a>,
    pub steps: Vec<Step>,
    /// For each item, whether it is a user turn in which the harness reports a command's output or shows a tool's
    /// image.
    pub is_output: Vec<bool>,
    pub actions: Vec<Action<'a>>,
    pub remarks: Vec<Remark>,
    pub holds: BTreeMap<At, Hold>,
    /// The bytes that remain of each part once its outdated notes are removed.
    pub without_old_notes: BTreeMap<At, Vec<Range<usize>>>,
    /// Held steps whose calls are too long to stay whole.
    pub abridged_steps: Vec<usize>,
    /// The newest system item that changes a setting.
    newest_setting: Option<usize>,
}

impl<'a> Outline<'a> {
    pub fn new(conversation: &'a Conversation<'a>, budget: Budget) -> Self {
        let mut outline = Self::with_nothing_held(conversation);
        outline.grant_claims(budget);
        outline.find_old_notes();
        for step in &mut outline.steps {
            step.is_needed |= step.gap_end < step.settled || step.gap_end == step.items.start;
        }
        if conversation.reasoning == Reasoning::LeadsOpenTurn {
            outline.keep_leading_reasoning();
        }
        outline
    }

    pub fn with_nothing_held(conversation: &'a Conversation<'a>) -> Self {
        let steps = steps::steps(conversation);
        let is_output = outputs(&conversation.items);
        let items: Vec<Range<usize>> = steps.iter().map(|step| step.items.clone()).collect();
        Self {
            conversation,
            actions: Action::all(conversation, &items, &is_output),
            remarks: authors::remarks(conversation, &steps, &is_output),
            holds: BTreeMap::new(),
            without_old_notes: BTreeMap::new(),
            abridged_steps: Vec::new(),
            newest_setting: conversation.items.iter().rposition(|item| item.role == Role::System && item.pinned),
            steps,
            is_output,
        }
    }

    /// Everything that the user said, in user turns and in results, in order.
    pub fn user_words(&self) -> Vec<(At, Range<usize>)> {
        let mut words: Vec<_> = self.typed().into_iter().chain(self.answers()).flat_map(|it| it.stretches).collect();
        words.sort_by_key(|(at, bytes)| (*at, bytes.start));
        words
    }

    pub fn step_of(&self, item: usize) -> Option<usize> {
        step_of(&self.steps, item)
    }

    pub fn actions_of(&self, step: usize) -> &[Action<'a>] {
        let from_there = &self.actions[self.actions.partition_point(|action| action.step < step)..];
        &from_there[..from_there.partition_point(|action| action.step == step)]
    }

    /// Whether this part is a tool's result, including one that the harness sends as a user turn.
    pub fn is_result(&self, at: At) -> bool {
        let is_answer = |part: &Part| part.call.is_some() && self.conversation.items[at.item].role != Role::Assistant;
        self.conversation.part(at).is_some_and(|part| is_answer(part) || self.is_output[at.item])
    }

    /// The lines of a result that are kept when the rest is cut.
    pub fn key_lines(&self, at: At) -> Vec<Range<usize>> {
        let actions = self.step_of(at.item).map_or(&[][..], |step| self.actions_of(step));
        let own = actions.iter().find(|action| action.results.iter().any(|(own, _)| *own == at));
        own.and_then(Action::key_lines).filter(|(own, _)| *own == at).map(|(_, lines)| lines).unwrap_or_default()
    }

    /// Whether the model ends its turn in this step, with no call or command.
    pub fn is_closing(&self, step: usize) -> bool {
        let items = self.steps[step].items.clone();
        let opens_with_reply = self.conversation.items[items.start].role == Role::Assistant;
        opens_with_reply && !self.steps[step].has_results && !self.is_output[items].contains(&true)
    }

    /// The rank of the part as a whole. A span within it can be held at a higher rank.
    pub fn rank(&self, at: At, part: &Part) -> Rank {
        let role = self.conversation.items[at.item].role;
        let step = self.step_of(at.item);
        if role == Role::System || part.kind == Kind::Opaque {
            return Rank::Fixed;
        }
        if role == Role::Assistant && part.kind != Kind::Attachment {
            return if step.is_some_and(|step| self.steps[step].is_droppable()) { Rank::Fixed } else { Rank::Own };
        }
        let is_newest = step.is_some_and(|step| step + 1 == self.steps.len());
        let by_age = if is_newest { Rank::Current } else { Rank::Ordinary };
        // An old screenshot ranks below the words beside it, unless those words are the task.
        if part.kind == Kind::Attachment && part.call.is_none() && self.item_rank(at.item) == Rank::Essential {
            return Rank::Essential;
        }
        self.holds.get(&at).filter(|hold| self.is_all_of(at, part, hold)).map_or(by_age, |hold| hold.rank.max(by_age))
    }

    /// The highest rank that is held in an item.
    pub fn item_rank(&self, item: usize) -> Rank {
        let holds = self.holds.range(At { item, part: 0 }..At { item: item + 1, part: 0 });
        holds.map(|(_, hold)| hold.rank).max().unwrap_or(Rank::Ordinary)
    }

    /// Whether the part is still sent when its step is dropped.
    pub fn outlasts_step(&self, at: At, part: &Part) -> bool {
        let Some(step) = self.step_of(at.item).map(|step| &self.steps[step]) else { return true };
        if self.conversation.items[at.item].role == Role::System {
            return self.is_fixed(at.item) || self.holds.contains_key(&at);
        }
        at.item >= step.gap_end && part.call.is_none() && (part.kind != Kind::Text || self.holds.contains_key(&at))
    }

    /// Whether a system item carries more than words, such as tools or a setting.
    pub fn is_fixed(&self, item: usize) -> bool {
        let parts = &self.conversation.items[item].parts;
        parts.is_empty() || parts.iter().any(|part| part.kind != Kind::Text) || self.newest_setting == Some(item)
    }

    /// Whether the hold covers the whole part, ignoring white space and outdated notes.
    fn is_all_of(&self, at: At, part: &Part, hold: &Hold) -> bool {
        let is_gone = |bytes: &Range<usize>| {
            let left = self.without_old_notes.get(&at);
            left.is_some_and(|left| left.iter().all(|it| it.end <= bytes.start || bytes.end <= it.start))
        };
        let others = complement(&hold.bytes, part.text.len());
        others.iter().all(|bytes| part.text[bytes.clone()].trim().is_empty() || is_gone(bytes))
    }

    fn find_old_notes(&mut self) {
        let old_steps = self.steps.first().zip(self.steps.last()).map_or(0..0, |(a, b)| a.items.start..b.items.start);
        let is_old = |remark: &&Remark| {
            let is_fixed =
                self.conversation.items[remark.at.item].role == Role::System && self.is_fixed(remark.at.item);
            remark.is_replaced && old_steps.contains(&remark.at.item) && !is_fixed
        };
        let old: Vec<&Remark> = self.remarks.iter().filter(is_old).collect();
        let mut left = BTreeMap::new();
        for notes in old.chunk_by(|a, b| a.at == b.at) {
            let text = self.conversation.part(notes[0].at).map_or("", |part| &part.text);
            let noted: Vec<Range<usize>> = notes.iter().map(|note| note.bytes.clone()).collect();
            let mut rest = complement(&noted, text.len());
            rest.retain(|bytes| !text[bytes.clone()].trim().is_empty());
            left.insert(notes[0].at, rest);
        }
        // Two replies must not be adjacent, so a note is kept if it is all that separates them.
        for step in self.steps.iter().filter(|step| !step.has_results) {
            let is_users = |(at, _): &(At, &Part)| self.conversation.items[at.item].role == Role::User;
            let parts: Vec<At> =
                self.conversation.parts(step.items.clone()).filter(is_users).map(|(at, _)| at).collect();
            if parts.iter().all(|at| left.get(at).is_some_and(Vec::is_empty)) {
                parts.iter().for_each(|at| drop(left.remove(at)));
            }
        }
        self.without_old_notes = left;
    }

    /// Marks the steps that are needed for the open turn to start with reasoning. Dropping a step strips the results
    /// from the user turn that ends it, which would make the open turn start there.
    fn keep_leading_reasoning(&mut self) {
        let Some(lead) = steps::leading_reasoning(self.conversation, &self.steps) else { return };
        for (index, step) in self.steps[lead..].iter_mut().enumerate() {
            step.is_needed |= index == 0 || step.keeps_user_turn();
        }
    }

    /// Whether a new user turn before this item would leave the open turn without its leading reasoning.
    pub fn is_in_reasoned_turn(&self, item: usize) -> bool {
        let lead = steps::leading_reasoning(self.conversation, &self.steps);
        self.conversation.reasoning == Reasoning::LeadsOpenTurn
            && lead.is_some_and(|lead| self.steps[lead].items.start < item)
    }
}

fn step_of(steps: &[Step], item: usize) -> Option<usize> {
    steps.partition_point(|step| step.items.start <= item).checked_sub(1)
}
