//! Produces the samples to which `scripts/fit_fold.py` fits `fold`'s weights. This is not part of the public API.

use super::index::Index;
use super::need::{SIGNS, all_signs};
use super::terms::Class;
use crate::{Budget, Conversation, Draft, Kind, Role};

/// A term counts as needed if one of this many later steps uses it. Each further step counts less by the factor
/// `DISCOUNT`.
const STEPS_AHEAD: usize = 35;
const DISCOUNT: f32 = 0.98;
/// One missing term starves a step as much as ten do, so the terms of one action share its weight. Each gets one over
/// their number, raised to this power.
const SHARING: f32 = 0.8;

/// One term at one point of a conversation.
pub struct Sample {
    pub is_line: bool,
    pub signs: Vec<f32>,
    /// How much later actions needed the term before anything showed it again.
    pub need: f32,
}

pub fn sign_names() -> impl Iterator<Item = &'static str> {
    SIGNS.iter().map(|(name, _)| *name)
}

/// Samples the terms that a cut for `budget` could lose if it came after the first `items` items.
pub fn samples(whole: &Conversation<'_>, items: usize, budget: Budget) -> Vec<Sample> {
    let (past, future) = whole.items.split_at(items.min(whole.items.len()));
    let past = Conversation::new(past.iter().copied());
    let draft = Draft::new(&past, budget);
    let index = Index::new(&draft);
    let mut is_shown = vec![false; index.terms.len()];
    for passage in &index.passages {
        let is_held = |hold: &crate::outline::Hold| hold.bytes.iter().any(|bytes| bytes.contains(&passage.bytes.start));
        if passage.step == Some(index.newest_step) || draft.outline.holds.get(&passage.at).is_some_and(is_held) {
            passage.terms.iter().for_each(|&term| is_shown[term as usize] = true);
        }
    }
    let is_safe = is_shown.clone();

    let mut needs = vec![0.0; index.terms.len()];
    let turns = future.chunk_by(|a, b| (a.role == Role::Assistant) == (b.role == Role::Assistant));
    for (number, turn) in turns.take(2 * STEPS_AHEAD).enumerate() {
        let terms_of = |is_meant: &dyn Fn(Kind) -> bool| {
            let parts = turn.iter().flat_map(|item| &item.parts).filter(|part| is_meant(part.kind));
            index.terms_in(&parts.flat_map(|part| [&*part.text, "\n"]).collect::<String>())
        };
        if turn[0].role == Role::Assistant {
            let acts = turn.iter().any(|item| item.has(Kind::Argument));
            let mut used = terms_of(&|kind| kind == if acts { Kind::Argument } else { Kind::Text });
            used.retain(|&term| !is_shown[term as usize] && index.terms[term as usize].is_needed_itself());
            let share = DISCOUNT.powi(number as i32 / 2) / (used.len() as f32).powf(SHARING);
            used.iter().for_each(|&term| needs[term as usize] = share);
        }
        terms_of(&|kind| kind != Kind::Opaque).into_iter().for_each(|term| is_shown[term as usize] = true);
    }

    let terms = all_signs(&index)
        .zip(needs)
        .zip(is_safe)
        .filter(|((signs, _), is_safe)| !is_safe && signs.usage.is_needed_itself());
    terms
        .map(|((signs, need), _)| Sample {
            is_line: signs.usage.term.class == Class::Line,
            signs: signs.values().collect(),
            need,
        })
        .collect()
}
