//! Finds the claims: content that should survive a cut, either as standing context or, if there is room, as favoured
//! content.

use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};

use super::authors::{Remark, RemarkRole, family_of};
use super::{Outline, Rank};
use crate::actions::{Action, CallOutcome, Effect, first_error, is_flagged};
use crate::conventions::Convention;
use crate::excerpt::lines_around;
use crate::pattern::pattern;
use crate::{At, Conventions, Kind, Part, Role, Tokens};

/// How many of the last items are searched for files that the harness supplied.
const SUPPLY_REACH: usize = 6;
const MIN_SUPPLY: Tokens = 200;
const MAX_ACKNOWLEDGEMENT: Tokens = 40;
const ERROR_TOKENS: Tokens = 250;
const MAX_ERRORS: usize = 2;

/// Text that is kept or given up as a unit.
#[derive(Debug, Clone)]
pub(super) struct Claim {
    pub rank: Rank,
    pub stretches: Vec<(At, Range<usize>)>,
    /// The step that must be kept with the text, because a result cannot be sent without its call.
    pub step: Option<usize>,
    /// Whether a newer claim says nearly the same.
    pub is_repeated: bool,
}

impl Claim {
    fn of_remarks<'r>(rank: Rank, remarks: impl IntoIterator<Item = &'r Remark>) -> Self {
        let stretches = remarks.into_iter().map(|remark| (remark.at, remark.bytes.clone())).collect();
        Self { rank, stretches, step: None, is_repeated: false }
    }

    pub fn of_step(rank: Rank, step: usize, stretches: Vec<(At, Range<usize>)>) -> Self {
        Self { rank, stretches, step: Some(step), is_repeated: false }
    }
}

pub(super) fn whole(parts: &[(At, &Part)]) -> Vec<(At, Range<usize>)> {
    parts.iter().map(|(at, part)| (*at, 0..part.text.len())).collect()
}

/// The parts of an action's results that a convention's patterns select.
fn found(action: &Action<'_>, patterns: Convention, conventions: &Conventions) -> Vec<(At, Range<usize>)> {
    let in_result = |&(at, part): &(At, &Part)| {
        conventions.find(patterns, &part.text).into_iter().map(move |found| (at, found.bytes)).collect::<Vec<_>>()
    };
    action.results.iter().filter(|(_, part)| part.kind != Kind::Opaque).flat_map(in_result).collect()
}

/// Each of these methods lists its claims newest first.
impl Outline<'_> {
    /// One claim for each message that the user typed.
    pub(super) fn typed(&self) -> Vec<Claim> {
        let typed: Vec<&Remark> = self.remarks.iter().filter(|remark| remark.content == RemarkRole::Typed).collect();
        let mut kinds = FxHashSet::default();
        let claim = |message: &[&'_ Remark]| {
            let kind: String = message.iter().map(|remark| family_of(&remark.kind)).collect();
            Claim { is_repeated: !kinds.insert(kind), ..Claim::of_remarks(Rank::Instruction, message.iter().copied()) }
        };
        typed.chunk_by(|a, b| a.at.item == b.at.item).rev().map(claim).collect()
    }

    /// The user's answers, refusals and approvals in results.
    pub(super) fn answers(&self) -> Vec<Claim> {
        let conventions = self.conversation.conventions;
        let claim = |action: &Action<'_>| {
            let is_answer = !is_flagged(&action.results) && action.uses(Convention::AnswerTools, conventions);
            let stretches = match is_answer || action.outcome == CallOutcome::Refused {
                true => whole(&action.results),
                false => found(action, Convention::AnswerPatterns, conventions),
            };
            (!stretches.is_empty()).then(|| Claim::of_step(Rank::Instruction, action.step, stretches))
        };
        self.actions.iter().rev().filter_map(claim).collect()
    }

    /// The steps in which the model ended its turn and the user then wrote.
    pub(super) fn closing_replies(&self, rank: Rank) -> Vec<Claim> {
        let answered = self.remarks.iter().rev().filter(|remark| remark.content == RemarkRole::Typed);
        let mut steps: Vec<usize> = answered.filter_map(|remark| self.step_of(remark.at.item)).collect();
        steps.dedup();
        steps.retain(|&step| self.is_closing(step));
        steps.into_iter().map(|step| Claim::of_step(rank, step, Vec::new())).collect()
    }

    /// The references that load deferred tools, each once.
    pub(super) fn loaded_tools(&self) -> Vec<Claim> {
        let mut seen = FxHashSet::default();
        let mut claims = Vec::new();
        for (step, shape) in self.steps.iter().enumerate().rev() {
            let mut references: Vec<_> = self.conversation.parts(shape.items.clone()).collect();
            references.retain(|(_, part)| part.loads_tools && seen.insert(&*part.text));
            claims.extend((!references.is_empty()).then(|| Claim::of_step(Rank::Standing, step, whole(&references))));
        }
        claims
    }

    /// The newest call of each tool that keeps a plan or a task list.
    pub(super) fn plans(&self) -> Vec<Claim> {
        let conventions = self.conversation.conventions;
        let mut seen = FxHashSet::default();
        let mut claims = Vec::new();
        for action in self.actions.iter().rev().filter(|action| action.outcome.seems_fine()) {
            let tool = action.call.tools().find(|tool| conventions.matches(Convention::PlanTools, tool));
            let is_newest = tool.is_some_and(|tool| seen.insert(tool));
            if is_newest {
                claims.push(Claim::of_step(Rank::Standing, action.step, whole(&action.results)));
            }
        }
        claims
    }

    /// The newest copy of each skill and rule file, and the system messages that the operator sent only once.
    pub(super) fn rules(&self) -> Vec<Claim> {
        let mut copies: FxHashMap<&str, usize> = FxHashMap::default();
        self.remarks.iter().for_each(|remark| *copies.entry(&remark.kind).or_default() += 1);
        let is_rule = |remark: &&Remark| {
            let is_system = self.conversation.items[remark.at.item].role == Role::System;
            remark.content == RemarkRole::Rules || (is_system && copies[&*remark.kind] == 1)
        };
        let in_turns = self.newest_remarks().filter(is_rule).map(|remark| {
            // Rules that arrive with a result were loaded by that step's call.
            let is_loaded = |&step: &usize| remark.content == RemarkRole::Rules && self.steps[step].has_results;
            Claim {
                step: self.step_of(remark.at.item).filter(is_loaded),
                ..Claim::of_remarks(Rank::Standing, [remark])
            }
        });
        let mut newer_sizes: FxHashMap<Vec<&str>, usize> = FxHashMap::default();
        let in_results = self.actions.iter().rev().filter_map(|action| {
            let stretches = self.rules_in(action);
            let size: usize = stretches.iter().map(|(_, bytes)| bytes.len()).sum();
            let newer = newer_sizes.entry(action.call.arguments.iter().map(|(_, it)| it.text).collect()).or_default();
            // A much shorter result of the same call is not a copy. It says "already loaded", or is an error.
            let is_newest_copy = size > 2 * *newer;
            *newer = size.max(*newer);
            is_newest_copy.then(|| Claim::of_step(Rank::Standing, action.step, stretches))
        });
        let mut claims: Vec<Claim> = in_turns.chain(in_results).collect();
        claims.sort_by_key(|claim| std::cmp::Reverse(claim.stretches.first().map(|(at, _)| *at)));
        claims
    }

    fn rules_in(&self, action: &Action<'_>) -> Vec<(At, Range<usize>)> {
        let conventions = self.conversation.conventions;
        let names_rules = |text: &str| conventions.matches(Convention::RuleFiles, text);
        let shows_rules = |script: &str| {
            let shown = pattern!(r"\b(cat|sed -n|head|nl|bat|less|type|Get-Content)\s[^;|&>\n]*").find_iter(script);
            shown.map(|command| command.as_str()).any(names_rules)
        };
        let reads_file = action.effect == Effect::Reads && action.subjects.iter().any(|file| names_rules(file.text));
        let prints_file = action.effect != Effect::Writes && action.call.commands().any(|it| shows_rules(it.text));
        // A command that prints several files fails if one is missing, but has still shown the others.
        let has_loaded = !is_flagged(&action.results) || prints_file;
        match has_loaded && (reads_file || prints_file || action.uses(Convention::RuleTools, conventions)) {
            true => whole(&action.results),
            false => found(action, Convention::RulePatterns, conventions),
        }
    }

    /// The newest note of each kind.
    pub(super) fn notes(&self) -> Vec<Claim> {
        let notes = self.newest_remarks().filter(|remark| remark.content == RemarkRole::Note);
        notes.map(|note| Claim::of_remarks(Rank::Standing, [note])).collect()
    }

    /// Everything that the harness sent before the model's first reply.
    pub(super) fn opening(&self) -> Claim {
        let is_opening =
            |remark: &&Remark| remark.content != RemarkRole::Typed && self.step_of(remark.at.item).is_none();
        Claim::of_remarks(Rank::Standing, self.remarks.iter().filter(is_opening))
    }

    /// The latest errors that no later call has fixed or retried.
    pub(super) fn open_errors(&self) -> Vec<Claim> {
        let mut tried_later = FxHashSet::default();
        let mut passes_later = false;
        let mut claims = Vec::new();
        for action in self.actions.iter().rev().filter(|action| action.effect != Effect::Reads) {
            let is_last_try = tried_later.insert(action.aim());
            let is_check = action.effect == Effect::Checks;
            if action.outcome.is_error() && is_last_try && !(is_check && passes_later) {
                let around_error = |&(at, part): &(At, &Part)| {
                    (at, lines_around(part, first_error(&part.text).unwrap_or(0), ERROR_TOKENS))
                };
                let texts = action.results.iter().filter(|(_, part)| matches!(part.kind, Kind::Result | Kind::Text));
                claims.push(Claim::of_step(Rank::Favoured, action.step, texts.take(1).map(around_error).collect()));
            }
            passes_later |= is_check && action.outcome.seems_fine();
            if claims.len() == MAX_ERRORS {
                break;
            }
        }
        claims
    }

    /// The files that aider supplies for editing. It sends them as an unusually long user message, followed by a canned
    /// acknowledgement, and a shortened copy would make the model's edits fail. The message is near the end, or else
    /// before the questions asked since the last edit.
    pub(super) fn supplied_files(&self, typed: &[Claim]) -> Vec<Claim> {
        let items = &self.conversation.items;
        let item = |claim: &Claim| claim.stretches.first().map_or(0, |(at, _)| at.item);
        let mut sizes: Vec<Tokens> = typed.iter().map(|claim| items[item(claim)].text_tokens()).collect();
        let latest = sizes.first().copied().unwrap_or(0);
        sizes.sort_unstable();
        let usual = sizes.get(sizes.len() / 2).copied().unwrap_or(0).min(latest);
        let is_supply = |claim: &&Claim| {
            let is_acknowledged = items.get(item(claim) + 1).is_some_and(|reply| {
                reply.role == Role::Assistant && !reply.has(Kind::Call) && reply.text_tokens() <= MAX_ACKNOWLEDGEMENT
            });
            is_acknowledged && items[item(claim)].text_tokens() >= MIN_SUPPLY.max(3 * usual)
        };
        let has_calls = items.iter().any(|item| item.has(Kind::Call));
        let is_current =
            |(newer, claim): &(usize, &Claim)| item(claim) + SUPPLY_REACH >= items.len() || (*newer == 0 && !has_calls);
        let supplies = typed.iter().filter(is_supply).enumerate().filter(is_current);
        supplies.map(|(_, claim)| Claim { rank: Rank::Current, ..claim.clone() }).collect()
    }

    fn newest_remarks(&self) -> impl Iterator<Item = &Remark> {
        self.remarks.iter().rev().filter(|remark| remark.content != RemarkRole::Typed && !remark.is_replaced)
    }
}
