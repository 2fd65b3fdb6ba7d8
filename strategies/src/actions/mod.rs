//! Reconstructs the agent's actions from a history: each call, what it may have changed, and its outcome.

mod call;
mod effect;
mod jobs;
mod kinds;
mod outcome;
mod output;
mod shell;

use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};

pub(crate) use call::ToolCall;
use effect::{effect, scripts};
pub(crate) use kinds::Effect;
use kinds::StatusScope;
pub(crate) use outcome::{CallOutcome, is_flagged};
pub(crate) use output::first_error;

use crate::conventions::{Convention, Conventions};
use crate::quote::Quote;
use crate::{At, Conversation, Kind, Part, Piece, Role};

pub(crate) struct Action<'a> {
    pub step: usize,
    pub call: ToolCall<'a>,
    /// The call's targets: files, commands, or else the arguments that distinguish it from other calls.
    pub subjects: Vec<Quote<'a>>,
    pub effect: Effect,
    /// The files whose text the call's result shows.
    pub shown: Vec<Quote<'a>>,
    status_scope: StatusScope,
    pub outcome: CallOutcome,
    pub results: Vec<(At, &'a Part)>,
}

impl<'a> Action<'a> {
    /// Collects the actions of all steps. `steps` gives each step's items, and `is_output` says for each item whether
    /// it is a tool's output.
    pub fn all(conversation: &Conversation<'a>, steps: &[Range<usize>], is_output: &[bool]) -> Vec<Self> {
        let in_step =
            |(step, items): (usize, &Range<usize>)| Self::all_in(conversation, step, items.clone(), is_output);
        let mut actions: Vec<Self> = steps.iter().enumerate().flat_map(in_step).collect();
        trust_flags(&mut actions);
        jobs::follow(&mut actions, conversation, steps);
        actions
    }

    /// The lines of the result that give the cause of an error and the verdict of a run. They are kept when the rest is
    /// cut.
    pub fn key_lines(&self) -> Option<(At, Vec<Range<usize>>)> {
        let (at, part) = self.results.iter().rfind(|(_, part)| matches!(part.kind, Kind::Result | Kind::Text))?;
        let cause = self.outcome.is_error().then(|| output::cause(&part.text)).flatten();
        let needs_end = self.outcome.is_error() || self.effect == Effect::Checks;
        let verdict = (needs_end || self.effect == Effect::Runs).then(|| output::verdict(&part.text)).flatten();
        let end = verdict.or_else(|| output::last_lines(&part.text).next().filter(|_| needs_end));
        Some((*at, cause.into_iter().chain(end).collect()))
    }

    fn all_in(conversation: &Conversation<'a>, step: usize, items: Range<usize>, is_output: &[bool]) -> Vec<Self> {
        let is_own = |(at, _): &(At, &Part)| conversation.items[at.item].role == Role::Assistant;
        let (reply, others): (Vec<_>, Vec<_>) = conversation.parts(items).partition(is_own);
        let mut calls = ToolCall::all_in(&reply);
        let mut results: FxHashMap<Option<&str>, Vec<(At, &Part)>> = FxHashMap::default();
        for (at, part) in others.into_iter().filter(|(at, part)| part.call.is_some() || is_output[at.item]) {
            results.entry(part.call.as_deref()).or_default().push((at, part));
        }
        if calls.is_empty() && results.contains_key(&None) {
            let prose = reply.iter().rfind(|(_, part)| part.kind == Kind::Text);
            calls.extend(prose.map(|&(at, part)| ToolCall::in_prose(Quote::whole(at, part))));
        }
        let mut unanswered: FxHashMap<Option<&str>, usize> = FxHashMap::default();
        calls.iter().for_each(|call| *unanswered.entry(call.id).or_default() += 1);
        let action = |call: ToolCall<'a>| {
            // Calls that share an id are answered in order, with an item each.
            let sharing = unanswered.entry(call.id).and_modify(|calls| *calls -= 1).or_default();
            let waiting = results.entry(call.id).or_default();
            let first_item = waiting.chunk_by(|(one, _), (next, _)| one.item == next.item).next().map_or(0, <[_]>::len);
            let results: Vec<_> =
                if *sharing > 0 { waiting.drain(..first_item).collect() } else { std::mem::take(waiting) };
            let (effect, subjects) = effect(&call, conversation.conventions);
            let (shown, status_scope) = match scripts(&call)[..] {
                _ if effect == Effect::Writes => (Vec::new(), StatusScope::NoCommand),
                [] => (if effect == Effect::Reads { subjects.clone() } else { Vec::new() }, StatusScope::NoCommand),
                [script] => (shell::files_shown(script), shell::status_scope(script, conversation.conventions)),
                ref all => (all.iter().flat_map(|&script| shell::files_shown(script)).collect(), StatusScope::LastPart),
            };
            let outcome = match CallOutcome::of(&results, effect, status_scope, conversation.conventions) {
                CallOutcome::Done | CallOutcome::Unknown
                    if call.is_in_background() && effect != Effect::Reads && !results.is_empty() =>
                {
                    CallOutcome::Running
                }
                outcome => outcome,
            };
            Self { step, call, subjects, effect, shown, status_scope, outcome, results }
        };
        calls.into_iter().map(action).collect()
    }

    /// A key that is equal for two actions that use the same tool on the same targets.
    pub fn aim(&self) -> Vec<&'a str> {
        self.call.tool.iter().chain(&self.subjects).map(|quote| quote.text).collect()
    }

    pub fn uses(&self, tools: Convention, conventions: &Conventions) -> bool {
        self.call.tools().any(|tool| conventions.matches(tools, tool))
    }
}

/// The first line of the shell command that a call runs, even if a script or a list of arguments wraps it.
pub fn command_of(conversation: &Conversation<'_>, call: At, max_bytes: usize) -> Option<Piece> {
    let parts: Vec<_> = conversation.parts(call.item..call.item + 1).skip(call.part).collect();
    let call = ToolCall::all_in(&parts).into_iter().next()?;
    // An editor's command, such as `create`, is less informative than its file, so it is skipped.
    let script = scripts(&call)
        .into_iter()
        .next()
        .filter(|script| script.text.contains(' ') || call.paths().next().is_none())?;
    Some(script.first_line(max_bytes).piece())
}

/// Some harnesses give no status for a successful command, but flag each one that fails. Once a tool has been seen to
/// do that, an unflagged result of it counts as a status of 0.
fn trust_flags(actions: &mut [Action<'_>]) {
    let has_flagged_status = |action: &&Action<'_>| {
        is_flagged(&action.results)
            && output::exit_status(outcome::first_text(&action.results)).is_some_and(|it| it != 0)
    };
    let flagging: FxHashSet<&str> =
        actions.iter().filter(has_flagged_status).filter_map(|it| Some(it.call.tool?.text)).collect();
    for action in actions.iter_mut().filter(|it| it.status_scope == StatusScope::Whole && !it.results.is_empty()) {
        let is_clean = |text: &str| !output::may_be_unfinished(text) && first_error(text).is_none();
        if action.outcome == CallOutcome::Unknown
            && is_clean(outcome::first_text(&action.results))
            && action.call.tool.is_some_and(|tool| flagging.contains(tool.text))
        {
            action.outcome = CallOutcome::Done;
        }
    }
}
