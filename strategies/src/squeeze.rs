//! The last resort when a request would not fit at all: shortens protected content, one [`Rank`] at a time.

use std::ops::RangeInclusive;

use crate::excerpt::{MARKER_TOKENS, STUB_TOKENS};
use crate::outline::Rank;
use crate::{At, Draft, Tokens};

/// The protected ranks, in the order in which they are given up: the newest step, the model's own words, standing
/// context such as rules, the user's words, and finally the first and the latest thing that the user typed.
const PROTECTED: [Rank; 5] = [Rank::Current, Rank::Own, Rank::Standing, Rank::Instruction, Rank::Essential];

impl Draft<'_> {
    /// Shortens protected parts if they alone exceed the limit, and returns the size that a strategy should aim for.
    pub(crate) fn make_room(&mut self) -> Tokens {
        let crate::Budget { target, limit } = self.budget;
        // Even beside a huge result, the model needs some of what led up to it.
        let context = target / 4;
        let mut floor = self.floor();
        if floor > limit {
            let least = |draft: &Self, last: Rank| floor - slack(&draft.sizes(Rank::Current..=last), MARKER_TOKENS);
            let last = PROTECTED.into_iter().find(|&rank| least(self, rank) <= limit).unwrap_or(Rank::Essential);
            // Filling the limit would force another cut on the very next request, so aim halfway between the limit and
            // the target, or halfway between the limit and the least size that these ranks allow if that is larger.
            let aim = (target.midpoint(limit) - context).max(least(self, last).midpoint(limit));
            // Standing context is cut only as much as necessary. All ranks share the loss only if the task itself is
            // too long.
            if matches!(last, Rank::Standing | Rank::Instruction) {
                floor -= self.shed(Rank::Current..=Rank::Own, floor).min(floor);
            }
            floor -= self.shed(Rank::Current..=last, floor.saturating_sub(aim)).min(floor);
        }
        // The context takes at most half of the room that the protected parts leave under the limit.
        target.max((floor + context).min(floor.midpoint(limit.max(floor))))
    }

    /// Shortens the longest parts of these ranks until the draft is no larger than `size`.
    pub(crate) fn squeeze(&mut self, ranks: RangeInclusive<Rank>, size: Tokens) {
        if self.size() > size {
            self.shed(ranks, self.size() - size);
        }
    }

    /// Removes about `excess` tokens by capping all parts of these ranks at one size. Returns the tokens removed.
    fn shed(&mut self, ranks: RangeInclusive<Rank>, excess: Tokens) -> Tokens {
        let parts = self.sizes(ranks.clone());
        let mut cap = MARKER_TOKENS;
        let mut too_high = parts.iter().map(|(_, tokens)| tokens + 1).max().unwrap_or(0);
        while cap + 1 < too_high {
            let middle = cap.midpoint(too_high);
            if slack(&parts, middle) >= excess { cap = middle } else { too_high = middle }
        }
        let before = self.size();
        for (at, _) in parts {
            self.shorten_up_to(*ranks.end(), at, cap);
        }
        before.saturating_sub(self.size())
    }

    fn sizes(&self, ranks: RangeInclusive<Rank>) -> Vec<(At, Tokens)> {
        let ranks = [Rank::Ordinary].into_iter().chain(PROTECTED).filter(|rank| ranks.contains(rank));
        let parts = ranks.flat_map(|rank| self.ranked(0..self.conversation.items.len(), rank));
        parts.filter(|&(at, part)| self.is_sent(at, part)).map(|(at, _)| (at, self.tokens(at))).collect()
    }
}

/// What capping each part at `cap` tokens would save. A part that is only a little longer stays whole.
fn slack(parts: &[(At, Tokens)], cap: Tokens) -> Tokens {
    let savings = parts.iter().map(|(_, tokens)| tokens.saturating_sub(cap));
    savings.filter(|&saving| saving > STUB_TOKENS - MARKER_TOKENS).sum()
}
