//! The rules that every plan must follow, whoever wrote it. A [`Draft`] follows further rules of its own.

use crate::outline::{Outline, Rank, RemarkRole};
use crate::{At, Budget, Conversation, Draft, Edit, Failure, Gap, Kind, Piece, Plan, Role};

/// The rule that a plan broke. The messages quote no part of the conversation, so they can be logged.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum InvalidPlan {
    #[error(
        "the gap {0}..{1} is empty, out of order, or directly after another gap; keep at least one item between gaps"
    )]
    GapOrder(usize, usize),
    #[error(
        "a gap starts at item {0}, inside a step; start it where a step starts, so that a call stays with its results"
    )]
    GapStart(usize),
    #[error(
        "a gap ends at item {0}, which is inside a step or past the last item; end it where a step or a user turn starts"
    )]
    GapEnd(usize),
    #[error("a gap removes the step at item {0}, which must stay because it is the newest or the provider needs it")]
    StepNeeded(usize),
    #[error("the user's instructions must stay word for word, but item {0} is removed or edited")]
    Instruction(usize),
    #[error("the edit of item {0} is out of order, or is a second edit of the same part")]
    EditOrder(usize),
    #[error("item {0} part {1} cannot be edited, because it is missing, system text, an opaque block, or inside a gap")]
    NotEditable(usize, usize),
    #[error("the note or edit at item {0} is blank; give it some text")]
    Blank(usize),
    #[error("a quote at item {0} reaches outside its part, or splits a UTF-8 character")]
    QuoteRange(usize),
    #[error(
        "a quote at item {0} has the wrong source: an edit may quote only its own part, and a note only the assistant or the user"
    )]
    QuoteSource(usize),
    #[error("`drop` names step {0}, which is not `droppable`")]
    NotDroppable(usize),
    #[error("an edit names item {0} part {1}, which is not `editable`")]
    NotOffered(usize, usize),
    #[error("a note may not contain the record's closing tag")]
    ClosesRecord,
}

pub fn validate(plan: &Plan, conversation: &Conversation<'_>, budget: Budget) -> Result<(), InvalidPlan> {
    check(plan, &Outline::new(conversation, budget), budget)
}

impl Draft<'_> {
    /// Finishes and validates the plan, reusing the outline that [`validate`] would have to build again.
    pub(crate) fn finish_valid(self) -> Result<Plan, Failure> {
        let (outline, budget) = (self.outline.clone(), self.budget);
        let plan = self.finish();
        check(&plan, &outline, budget)?;
        Ok(plan)
    }
}

fn check(plan: &Plan, outline: &Outline<'_>, budget: Budget) -> Result<(), InvalidPlan> {
    let mut kept_until = 0;
    for gap in &plan.gaps {
        if gap.from >= gap.to || (kept_until > 0 && gap.from <= kept_until) {
            return Err(InvalidPlan::GapOrder(gap.from, gap.to));
        }
        kept_until = gap.to;
        check_gap(gap, outline)?;
        check_note(gap, outline)?;
    }
    if let Some(pair) = plan.edits.windows(2).find(|pair| pair[0].at() >= pair[1].at()) {
        return Err(InvalidPlan::EditOrder(pair[1].item));
    }
    let must_yield = std::cell::LazyCell::new(|| Draft::whole(outline.conversation, budget).floor() > budget.limit);
    for edit in &plan.edits {
        check_edit(edit, plan, outline)?;
        if loses_instruction(edit, outline) && !*must_yield {
            return Err(InvalidPlan::Instruction(edit.item));
        }
    }
    Ok(())
}

fn check_gap(gap: &Gap, outline: &Outline<'_>) -> Result<(), InvalidPlan> {
    let first = outline.steps.binary_search_by_key(&gap.from, |step| step.items.start);
    let first = first.map_err(|_| InvalidPlan::GapStart(gap.from))?;
    let next = outline.conversation.items.get(gap.to).ok_or(InvalidPlan::GapEnd(gap.to))?;
    for step in outline.steps[first..].iter().take_while(|step| step.items.start < gap.to) {
        if gap.to < step.items.end && (gap.to < step.settled || next.role != Role::User) {
            return Err(InvalidPlan::GapEnd(gap.to));
        }
        if step.gap_end < gap.to.min(step.items.end) {
            return Err(InvalidPlan::Instruction(step.gap_end));
        }
        if step.is_needed {
            return Err(InvalidPlan::StepNeeded(step.items.start));
        }
    }
    Ok(())
}

fn check_note(gap: &Gap, outline: &Outline<'_>) -> Result<(), InvalidPlan> {
    if gap.note.is_empty() {
        return Ok(());
    }
    let is_typed = |source: At| {
        let from_there = &outline.remarks[outline.remarks.partition_point(|remark| remark.at < source)..];
        from_there.iter().take_while(|remark| remark.at == source).any(|remark| remark.content == RemarkRole::Typed)
    };
    let is_own = |source: At| outline.conversation.items[source.item].role == Role::Assistant;
    check_pieces(&gap.note, gap.from, outline.conversation, |it| is_own(it) || is_typed(it))
}

fn check_edit(edit: &Edit, plan: &Plan, outline: &Outline<'_>) -> Result<(), InvalidPlan> {
    let at = edit.at();
    let conversation = outline.conversation;
    let part = conversation.part(at).filter(|part| part.kind != Kind::Opaque && !plan.removes(conversation, at));
    let part = part.ok_or(InvalidPlan::NotEditable(at.item, at.part))?;
    let quotes_the_rest =
        |rest: &Vec<_>| edit.text.iter().cloned().eq(rest.iter().cloned().map(|it| Piece::quote(at, it)));
    let removes_old_notes = outline.without_old_notes.get(&at).is_some_and(quotes_the_rest);
    let is_in_dropped_step = outline.step_of(at.item).is_some_and(|step| {
        let start = outline.steps[step].items.start;
        plan.gaps.get(plan.gaps.partition_point(|gap| gap.to <= start)).is_some_and(|gap| gap.from <= start)
    });
    let goes_with_step = edit.text.is_empty() && is_in_dropped_step && !outline.outlasts_step(at, part);
    if removes_old_notes || goes_with_step {
        return Ok(());
    }
    if conversation.items[at.item].role == Role::System {
        return Err(InvalidPlan::NotEditable(at.item, at.part));
    }
    check_pieces(&edit.text, at.item, conversation, |source| source == at)
}

/// Whether the edit drops words that the user typed in a turn of their own.
fn loses_instruction(edit: &Edit, outline: &Outline<'_>) -> bool {
    let hold = outline.holds.get(&edit.at()).filter(|hold| hold.rank >= Rank::Instruction);
    let is_quoted = |held: &std::ops::Range<usize>| {
        let covers = |piece: &Piece| matches!(piece, Piece::Quote { start, end, .. } if *start <= held.start && held.end <= *end);
        edit.text.iter().any(covers)
    };
    hold.is_some_and(|hold| !outline.is_result(edit.at()) && !hold.bytes.iter().all(is_quoted))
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
