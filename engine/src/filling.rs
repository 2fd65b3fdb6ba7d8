//! Connects recall to cuts. A fill is an edit that replaces the recall tool's placeholder result with the omitted text.

use pleat_strategies::Plan;
use pleat_strategies::{At, Tokens};

use crate::RequestState;
use crate::cut::CutContent;
use crate::recall::{self, Fill, Filler};

/// Finds the new tool results that may need a fill. This does not count the history's tokens.
pub(crate) fn candidates(request: &RequestState) -> Vec<At> {
    if !request.context.recalls && request.cut.is_none() {
        return Vec::new();
    }
    filler(request).candidates(first_new_item(request), fills_in_force(request))
}

pub(crate) fn is_slow_to_search(request: &RequestState) -> bool {
    let received = &request.received;
    request.context.recalls
        && received.is_slow_to_decode(received.items().get(first_new_item(request)..).unwrap_or_default())
}

fn first_new_item(request: &RequestState) -> usize {
    request.previous_if_same_cut().and(request.predecessor.as_ref()).map_or(0, |predecessor| predecessor.shared)
}

/// Fills the candidates that need it. Returns true if any did.
pub(crate) fn fill(request: &RequestState, candidates: &[At], content: &mut CutContent) -> bool {
    filler(request).fill(candidates, &mut content.plan, &mut content.fills);
    content.fills.len() > fills_in_force(request).len()
}

/// Adds recall handles to a strategy's new plan, and carries over the fills of the current cut that are still needed.
pub(crate) fn complete(request: &RequestState, content: &mut CutContent) {
    add_handles(request, content);
    let uncut = Plan::default();
    let old_plan = request.plan().unwrap_or(&uncut);
    content.fills = filler(request).carry_over(old_plan, fills_in_force(request), &mut content.plan);
}

pub(crate) fn add_handles(request: &RequestState, content: &mut CutContent) {
    if request.context.recalls {
        recall::add_handles(&request.received, &mut content.plan, &content.fills);
    }
}

/// The tokens of the fills that a new plan must leave room for.
pub(crate) fn carried_tokens(request: &RequestState) -> Tokens {
    filler(request).fresh(fills_in_force(request)).iter().map(|fill| fill.tokens).sum()
}

fn fills_in_force(request: &RequestState) -> &[Fill] {
    request.cut.as_ref().map_or(&[], |cut| &cut.fills)
}

fn filler(request: &RequestState) -> Filler<'_> {
    Filler {
        prompt: &request.received,
        conventions: &request.context.conventions,
        has_tool: request.context.recalls,
        room: request.room(|reserve| reserve).map(|room| request.calibration.unscaled(room)),
    }
}
