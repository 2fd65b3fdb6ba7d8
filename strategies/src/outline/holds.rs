//! Grants claims in order of rank, within a bounded share of the room. A granted claim is held, which means that no
//! strategy can remove it.

use std::ops::Range;

use super::claims::{Claim, whole};
use super::{Outline, Rank};
use crate::excerpt::{STUB_TOKENS, head_and_tail};
use crate::ranges::union;
use crate::{At, Budget, Kind, Role, Tokens};

/// A longer claim is mostly pasted material, so it is given up before older, shorter ones.
const LONG_CLAIM: Tokens = 1200;
/// The size to which a claim that does not fit whole is cut, and likewise each long argument of its step.
pub(crate) const ABRIDGED_TOKENS: Tokens = 160;
/// The tokens of a message's separator or framing.
const JOIN_TOKENS: Tokens = 4;
/// The tokens for the start of the reply that must follow a held step.
const BRIDGE_TOKENS: Tokens = 40;
const FAVOURED_PERCENT: Tokens = 14;
const MAX_FAVOURED_REPLIES: usize = 5;
/// How many reports count as standing context. Subagents are often started a few at a time.
const MAX_STANDING_REPORTS: usize = 3;

/// The bytes of one part that are held.
#[derive(Debug)]
pub(crate) struct Hold {
    pub rank: Rank,
    pub bytes: Vec<Range<usize>>,
}

impl Outline<'_> {
    pub(super) fn grant_claims(&mut self, budget: Budget) {
        let mut words = self.typed();
        let mut always = self.supplied_files(&words);
        let ends = words.first().into_iter().chain(words.last());
        always.extend(ends.map(|claim| Claim { rank: Rank::Essential, ..claim.clone() }).chain([self.opening()]));
        let mut certain = 0;
        for claim in &always {
            certain += self.cost(claim);
            self.grant(claim);
        }
        let free = budget.limit.saturating_sub(certain);
        let allowance = (free * 2 / 5).min(2 * budget.target);

        words.extend(self.answers());
        words.sort_by_key(|claim| std::cmp::Reverse(claim.stretches.first().map(|(at, _)| *at)));
        words.sort_by_cached_key(|claim| (self.cost(claim).max(LONG_CLAIM), claim.is_repeated));
        let proposal = self.closing_replies(Rank::Standing).into_iter().take(1).collect();
        let attachments = whole(&self.newest_attachments());
        let attached = Claim { rank: Rank::Standing, stretches: attachments, step: None, is_repeated: false };
        let task = [self.running_jobs(), self.named_files(), vec![attached]].concat();
        let mut context = [self.loaded_tools(), proposal, self.plans(), task, self.rules()].concat();
        // Neither a flood of messages nor a long list of skills may crowd the other out.
        let mut spent = self.grant_within(&mut words, allowance / 2);
        spent += self.grant_within(&mut context, allowance - spent);
        spent += self.grant_within(&mut self.notes(), (allowance - spent).min(allowance / 8));
        spent += self.grant_within(&mut words, allowance - spent);
        for claim in words.iter().chain(&context).filter(|claim| !claim.stretches.is_empty()) {
            spent += self.grant_in_part(claim, allowance - spent);
        }
        let mut reports = self.reports(Rank::Standing);
        reports.truncate(MAX_STANDING_REPORTS);
        spent += self.grant_within(&mut reports, (allowance - spent).min(budget.target / 2));

        let newest = self.steps.last().map_or(0..0, |step| step.items.clone());
        let newest: Tokens = self.conversation.items[newest].iter().map(|item| item.tokens()).sum();
        let spare = free.saturating_sub(spent + newest) / 3;
        self.favour(&mut context, spare.min(budget.target * FAVOURED_PERCENT / 100));
    }

    /// Grants favoured claims. `left_over` is standing context that did not fit its own share, which still ranks above
    /// old replies.
    fn favour(&mut self, left_over: &mut Vec<Claim>, allowance: Tokens) {
        let mut spent = self.grant_within(&mut self.open_errors(), allowance * 2 / 3);
        spent += self.grant_within(left_over, allowance - spent);
        let mut replies = self.closing_replies(Rank::Favoured);
        replies.truncate(1 + MAX_FAVOURED_REPLIES);
        replies.extend(self.reports(Rank::Favoured).into_iter().take(MAX_STANDING_REPORTS + MAX_FAVOURED_REPLIES));
        let place = |claim: &Claim| claim.step.or_else(|| self.step_of(claim.stretches.first()?.0.item));
        replies.sort_by_key(|claim| std::cmp::Reverse(place(claim)));
        self.grant_within(&mut replies, allowance - spent);
    }

    /// Grants each claim that still fits, in order, and leaves the others in the list. Returns the tokens spent.
    fn grant_within(&mut self, claims: &mut Vec<Claim>, allowance: Tokens) -> Tokens {
        let mut spent = 0;
        claims.retain(|claim| {
            let cost = self.cost(claim);
            let fits = spent + cost <= allowance;
            if fits {
                spent += cost;
                self.grant(claim);
            }
            !fits
        });
        spent
    }

    /// Holds the start and end of a claim that is too long to hold whole. The user's words in a result need their call,
    /// so if that call is too long as well, it is shortened.
    fn grant_in_part(&mut self, claim: &Claim, allowance: Tokens) -> Tokens {
        let abridge = |(at, bytes): &(At, Range<usize>)| {
            let part = self.conversation.part(*at).filter(|part| !matches!(part.kind, Kind::Opaque | Kind::Attachment));
            let kept = part.map_or(vec![bytes.clone()], |part| head_and_tail(part, bytes.clone(), ABRIDGED_TOKENS));
            kept.into_iter().map(|bytes| (*at, bytes)).collect::<Vec<_>>()
        };
        let abridged = Claim { stretches: claim.stretches.iter().flat_map(abridge).collect(), ..claim.clone() };
        let with_whole_step = self.cost(&abridged) + STUB_TOKENS;
        if with_whole_step <= allowance {
            self.grant(&abridged);
            return with_whole_step;
        }
        let Some(step) = claim.step.filter(|&step| claim.rank == Rank::Instruction && self.steps[step].is_droppable())
        else {
            return 0;
        };
        let cost = with_whole_step - self.step_cost(step, Tokens::MAX) + self.step_cost(step, ABRIDGED_TOKENS);
        if cost > allowance {
            return 0;
        }
        self.grant(&abridged);
        self.abridged_steps.push(step);
        cost
    }

    /// The tokens that granting the claim would add to the smallest possible cut.
    fn cost(&self, claim: &Claim) -> Tokens {
        let newest = self.steps.last().map_or(usize::MAX, |step| step.items.start);
        let stretch = |(at, bytes): &(At, Range<usize>)| {
            let is_held = |hold: &Hold| hold.bytes.iter().any(|it| it.start <= bytes.start && bytes.end <= it.end);
            let is_free =
                self.holds.get(at).is_some_and(is_held) || (at.item >= newest && claim.rank < Rank::Essential);
            let part = self.conversation.part(*at).filter(|_| !is_free);
            part.map_or(0, |part| part.tokens_in(bytes.len()) + JOIN_TOKENS)
        };
        let step = claim.step.filter(|&step| self.steps[step].is_droppable());
        claim.stretches.iter().map(stretch).sum::<Tokens>() + step.map_or(0, |step| self.step_cost(step, Tokens::MAX))
    }

    /// The size of a step with stubs for its results, and at most `cap` for each part of its reply.
    fn step_cost(&self, step: usize, cap: Tokens) -> Tokens {
        let shape = &self.steps[step];
        let items = self.conversation.items[shape.items.clone()].iter().filter(|item| item.role != Role::System);
        let sizes = items.map(|item| {
            let cap = if item.role == Role::Assistant { cap } else { STUB_TOKENS };
            item.framing + item.reasoning + item.parts.iter().map(|part| part.tokens.min(cap)).sum::<Tokens>()
        });
        sizes.sum::<Tokens>() + if shape.has_results { BRIDGE_TOKENS } else { 0 }
    }

    fn grant(&mut self, claim: &Claim) {
        for (at, bytes) in &claim.stretches {
            let hold = self.holds.entry(*at).or_insert(Hold { rank: claim.rank, bytes: Vec::new() });
            hold.rank = hold.rank.max(claim.rank);
            hold.bytes = union(hold.bytes.iter().chain([bytes]).cloned());
            let is_user_turn = self.conversation.items[at.item].role == Role::User && !self.is_result(*at);
            if let Some(step) = self.step_of(at.item).filter(|_| is_user_turn) {
                self.steps[step].gap_end = self.steps[step].gap_end.min(at.item);
            }
        }
        if let Some(step) = claim.step {
            self.steps[step].is_held = true;
        }
    }
}
