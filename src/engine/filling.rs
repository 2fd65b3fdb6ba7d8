//! The part of a cut that gives text back.

use pleat_strategies::Tokens;

use super::Situation;
use super::cut::CutContent;
use super::cutting::{Proposal, content_in_force, next_cut};
use crate::recall::{self, Fill, Filler};
use crate::runtime::blocking;

/// The cut in force, with the new results filled that need it. They have not been sent yet, so the cache stays whole.
pub(super) fn for_new_results(situation: &Situation) -> Option<Proposal> {
    if !situation.may_edit() || (!situation.context.recalls && situation.cut.is_none()) {
        return None;
    }
    let filler = filler(situation);
    let first_new = situation.continued().map_or(0, |last| last.items);
    let candidates = filler.candidates(first_new, fills_in_force(situation));
    if candidates.is_empty() {
        return None;
    }
    let mut content = content_in_force(situation);
    blocking(|| filler.fill(&candidates, &mut content.plan, &mut content.fills));
    let has_filled = content.fills.len() > fills_in_force(situation).len();
    has_filled.then(|| Proposal { cut: next_cut(situation, content), reason: None, fallback: None })
}

/// Gives a strategy's new plan its handles, and the fills that outlast the cut in force.
pub(super) fn complete(situation: &Situation, content: &mut CutContent) {
    add_handles(situation, content);
    let uncut = CutContent::uncut();
    let old_plan = situation.plan().unwrap_or(&uncut.plan);
    content.fills = filler(situation).carry_over(old_plan, fills_in_force(situation), &mut content.plan);
}

pub(super) fn add_handles(situation: &Situation, content: &mut CutContent) {
    if situation.context.recalls {
        recall::add_handles(&situation.received, &mut content.plan, &content.fills);
    }
}

/// What a new plan has to leave room for.
pub(super) fn carried_tokens(situation: &Situation) -> Tokens {
    filler(situation).fresh(fills_in_force(situation)).iter().map(|fill| fill.tokens).sum()
}

fn fills_in_force(situation: &Situation) -> &[Fill] {
    situation.cut.as_ref().map_or(&[], |cut| &cut.fills)
}

fn filler(situation: &Situation) -> Filler<'_> {
    Filler {
        prompt: &situation.received,
        conventions: &situation.context.conventions,
        has_tool: situation.context.recalls,
        room: situation.room(|reserve| reserve).map(|room| situation.calibration.unscaled(room)),
    }
}
