//! The rules that every plan must keep, whoever wrote it.

use crate::outline::{Outline, Rank};
use crate::{At, Budget, Conversation, Draft, Edit, Gap, Kind, Piece, Plan, Role};

/// The rule that a plan broke. The messages quote no part of the conversation, so they can be logged.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum InvalidPlan {
    #[error("gaps must be in order, not empty, and have a kept item between them; {0}..{1} is not")]
    GapOrder(usize, usize),
    #[error("a call must stay with its results: a gap must start at a step, and {0} is not the start of one")]
    GapStart(usize),
    #[error(
        "a call must stay with its results: a gap must end at a step or a user turn after them, and {0} is neither"
    )]
    GapEnd(usize),
    #[error("the newest step and steps that the provider needs must stay, but the one at item {0} is in a gap")]
    StepNeeded(usize),
    #[error("the user's instructions must stay word for word, but item {0} is removed or edited")]
    Instruction(usize),
    #[error("edits must be in order, with at most one to a part; the one for item {0} is not")]
    EditOrder(usize),
    #[error("only text that is sent can be edited, not system text or opaque blocks; item {0} part {1} cannot")]
    NotEditable(usize, usize),
    #[error("nothing may become blank, but the note or edit at item {0} is")]
    Blank(usize),
    #[error("a quote must lie within its part, on UTF-8 character boundaries; one at item {0} does not")]
    QuoteRange(usize),
    #[error(
        "an edit may quote only its own part, and a note only the assistant; one at item {0} quotes something else"
    )]
    QuoteSource(usize),
}

/// By item: whether it holds words of the user that a plan for this budget must keep.
pub fn protected_items(conversation: &Conversation<'_>, budget: Budget) -> Vec<bool> {
    Outline::new(conversation, budget).speech.iter().map(|&rank| rank > Rank::Ordinary).collect()
}

/// A reply of the model and what answered it.
#[derive(Debug, Clone, Copy, serde::Serialize)]
#[non_exhaustive]
pub struct StepBounds {
    /// A gap can start here.
    pub from: usize,
    /// A gap can run to here: the end of the step, or the user's words in it.
    pub gap_to: usize,
    pub to: usize,
    pub droppable: bool,
}

/// The steps of a conversation, for a strategy that does not use a [`Draft`].
pub fn steps(conversation: &Conversation<'_>, budget: Budget) -> Vec<StepBounds> {
    let steps = Outline::new(conversation, budget).steps.into_iter();
    steps
        .map(|it| StepBounds { from: it.items.start, gap_to: it.gap_end, to: it.items.end, droppable: it.droppable })
        .collect()
}

pub fn validate(plan: &Plan, conversation: &Conversation<'_>, budget: Budget) -> Result<(), InvalidPlan> {
    let draft = Draft::whole(conversation, budget);
    let mut kept_until = 0;
    for gap in &plan.gaps {
        if gap.from >= gap.to || (kept_until > 0 && gap.from <= kept_until) {
            return Err(InvalidPlan::GapOrder(gap.from, gap.to));
        }
        kept_until = gap.to;
        check_gap(gap, conversation, &draft.outline)?;
    }
    if let Some(pair) = plan.edits.windows(2).find(|pair| pair[0].at() >= pair[1].at()) {
        return Err(InvalidPlan::EditOrder(pair[1].item));
    }
    let must_yield = std::cell::LazyCell::new(|| draft.floor() > budget.limit);
    for edit in &plan.edits {
        if check_edit(edit, plan, conversation, &draft.outline)? >= Rank::Instruction && !*must_yield {
            return Err(InvalidPlan::Instruction(edit.item));
        }
    }
    Ok(())
}

fn check_gap(gap: &Gap, conversation: &Conversation<'_>, outline: &Outline) -> Result<(), InvalidPlan> {
    let first = outline.steps.binary_search_by_key(&gap.from, |step| step.items.start);
    let first = first.map_err(|_| InvalidPlan::GapStart(gap.from))?;
    let next = conversation.items.get(gap.to).ok_or(InvalidPlan::GapEnd(gap.to))?;
    for step in outline.steps[first..].iter().take_while(|step| step.items.start < gap.to) {
        if gap.to < step.items.end && (gap.to < step.settled || next.role != Role::User) {
            return Err(InvalidPlan::GapEnd(gap.to));
        }
        if step.gap_end < gap.to.min(step.items.end) {
            return Err(InvalidPlan::Instruction(step.gap_end));
        }
        if !step.droppable {
            return Err(InvalidPlan::StepNeeded(step.items.start));
        }
    }
    check_pieces(&gap.note, gap.from, conversation, |source| conversation.items[source.item].role == Role::Assistant)
}

/// Returns the rank of the edited part.
fn check_edit(
    edit: &Edit,
    plan: &Plan,
    conversation: &Conversation<'_>,
    outline: &Outline,
) -> Result<Rank, InvalidPlan> {
    let at = edit.at();
    let part = conversation.part(at).filter(|part| part.kind != Kind::Opaque && !plan.removes(conversation, at));
    let rank = part.map(|part| outline.rank(conversation.items[at.item].role, at, part));
    let rank = rank.filter(|&rank| rank != Rank::Fixed).ok_or(InvalidPlan::NotEditable(at.item, at.part))?;
    check_pieces(&edit.text, at.item, conversation, |source| source == at)?;
    Ok(rank)
}

fn check_pieces(
    pieces: &[Piece],
    item: usize,
    conversation: &Conversation<'_>,
    may_quote: impl Fn(At) -> bool,
) -> Result<(), InvalidPlan> {
    let mut is_blank = true;
    for piece in pieces {
        is_blank &= piece.text(conversation).ok_or(InvalidPlan::QuoteRange(item))?.trim().is_empty();
        if piece.source().is_some_and(|source| !may_quote(source)) {
            return Err(InvalidPlan::QuoteSource(item));
        }
    }
    if is_blank { Err(InvalidPlan::Blank(item)) } else { Ok(()) }
}
