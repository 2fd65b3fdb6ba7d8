//! Writes the list in a cut's record: the calls that may have changed something, with their outcomes, and the files
//! that were read.
//!
//! The list quotes the model's calls and the user's words, but never a tool's output.

use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::actions::{Action, CallOutcome, Effect};
use crate::outline::{Outline, RemarkRole};
use crate::quote::Quote;
use crate::{Piece, Tokens, task_list};

const REQUEST_BYTES: usize = 48;
const LATEST_CHECKS: usize = 4;
const MAX_SUBJECTS: usize = 8;
/// How many bytes of each command a condensed line shows.
const SHORT_COMMAND: usize = 48;
/// When the list is too long, this share of its tokens lists the latest calls in order, and the older ones are
/// condensed.
const IN_ORDER_PERCENT: Tokens = 50;

/// A line of the list, for one or more consecutive calls with the same tool, targets and outcome.
struct Line<'o, 'a> {
    /// The last of those calls.
    action: &'o Action<'a>,
    times: usize,
}

struct Writer<'o, 'a> {
    outline: &'o Outline<'a>,
    /// For each file name, the different paths that end in it.
    paths: FxHashMap<&'a str, FxHashSet<&'a str>>,
    named: FxHashSet<&'a str>,
}

/// Lists what these steps did, in at most about `allowance` tokens.
pub(crate) fn list(outline: &Outline<'_>, steps: Range<usize>, allowance: Tokens) -> Vec<Piece> {
    let actions: Vec<&Action<'_>> = outline.actions.iter().filter(|action| steps.contains(&action.step)).collect();
    let (reads, mut changes): (Vec<_>, Vec<_>) = actions.into_iter().partition(|action| action.effect == Effect::Reads);
    let tasks = task_list::state(outline, steps.end, allowance / 3);
    let allowance = allowance.saturating_sub(Piece::tokens(&tasks, outline.conversation));
    let all_changes = changes.len();
    let mut writer = Writer::new(outline);
    let mut lines = lines_for(&changes);
    let mut split = 0;
    if writer.latest_within(&lines, allowance) > 0 {
        keep_latest_checks(&mut changes);
        lines = lines_for(&changes);
    }
    if writer.latest_within(&lines, allowance) > 0 {
        split = writer.latest_within(&lines, allowance * IN_ORDER_PERCENT / 100);
    }
    let in_order = writer.in_order(&lines[split..]);
    let mut pieces = writer.condensed(&lines[..split], allowance.saturating_sub(writer.tokens(&in_order)));
    pieces.extend((changes.len() < all_changes).then(|| "\nOlder builds and tests are not listed.".into()));
    pieces.extend(in_order);
    let left = allowance.saturating_sub(writer.tokens(&pieces));
    pieces.extend(writer.files_read(&reads, left.min(allowance / 3)));
    pieces.extend(tasks);
    pieces
}

fn lines_for<'o, 'a>(actions: &[&'o Action<'a>]) -> Vec<Line<'o, 'a>> {
    let runs = actions.chunk_by(|a, b| a.aim() == b.aim() && a.outcome == b.outcome);
    runs.map(|run| Line { action: run[run.len() - 1], times: run.len() }).collect()
}

/// Removes all but the last few builds and tests, because older results are out of date.
fn keep_latest_checks(actions: &mut Vec<&Action<'_>>) {
    let mut checks = FxHashSet::default();
    actions.reverse();
    actions.retain(|action| {
        let is_routine = action.effect == Effect::Checks && action.outcome != CallOutcome::Refused;
        !is_routine || (checks.len() < LATEST_CHECKS && checks.insert(action.aim()))
    });
    actions.reverse();
}

impl<'o, 'a> Writer<'o, 'a> {
    fn new(outline: &'o Outline<'a>) -> Self {
        let mut paths: FxHashMap<&str, FxHashSet<&str>> = FxHashMap::default();
        let on_files = outline.actions.iter().filter(|action| matches!(action.effect, Effect::Reads | Effect::Writes));
        for path in on_files.flat_map(|action| &action.subjects) {
            paths.entry(file_name(*path).text).or_default().insert(path.text);
        }
        Self { outline, paths, named: FxHashSet::default() }
    }

    /// The index of the earliest line from which the rest fit in `allowance`.
    fn latest_within(&mut self, lines: &[Line<'o, 'a>], allowance: Tokens) -> usize {
        let mut start = lines.len();
        let mut spent = 0;
        while let Some(line) = start.checked_sub(1).map(|before| &lines[before]) {
            let next = lines.get(start).and_then(|next| self.request_before(next));
            let heading = next.filter(|next| Some(next.at) != self.request_before(line).map(|own| own.at));
            let pieces = [heading.map(heading_for).unwrap_or_default(), self.line(line, usize::MAX)].concat();
            spent += self.tokens(&pieces);
            if spent > allowance {
                break;
            }
            start -= 1;
        }
        self.named.clear();
        start
    }

    fn in_order(&mut self, lines: &[Line<'o, 'a>]) -> Vec<Piece> {
        let mut pieces = Vec::new();
        pieces.extend(
            (!lines.is_empty())
                .then(|| "\nCalls that may have changed something, in order, with any outcome that was seen:".into()),
        );
        let mut request = lines.first().and_then(|line| self.request_before(line)).map(|request| request.at);
        for line in lines {
            if let Some(own) = self.request_before(line).filter(|own| Some(own.at) != request) {
                pieces.extend(heading_for(own));
                request = Some(own.at);
            }
            pieces.extend(self.line(line, usize::MAX));
        }
        pieces
    }

    /// Lists each file or command once, in the order of its last call. If that is still too long, the oldest are left
    /// out, with room reserved for both files and commands.
    fn condensed(&mut self, lines: &[Line<'o, 'a>], allowance: Tokens) -> Vec<Piece> {
        let mut places: FxHashMap<Vec<&str>, usize> = FxHashMap::default();
        let mut newest_first: Vec<Line<'o, 'a>> = Vec::new();
        for line in lines.iter().rev() {
            let mut aim = line.action.aim();
            // A file counts once, whichever tool changed it.
            aim.drain(..usize::from(line.action.effect == Effect::Writes));
            let place = *places.entry(aim).or_insert(newest_first.len());
            match newest_first.get_mut(place) {
                Some(known) => known.times += line.times,
                None => newest_first.push(Line { ..*line }),
            }
        }
        let mut written: Vec<Option<Vec<Piece>>> = vec![None; newest_first.len()];
        let mut spent = 0;
        let shares = [(Effect::Writes, 50), (Effect::Runs, 90), (Effect::Writes, 90), (Effect::Checks, 90)];
        for (effect, percent) in shares {
            for (line, slot) in newest_first.iter().zip(&mut written) {
                if slot.is_some() || line.action.effect != effect {
                    continue;
                }
                let pieces =
                    if effect == Effect::Writes { self.file_entry(line) } else { self.line(line, SHORT_COMMAND) };
                if spent + self.tokens(&pieces) > allowance * percent / 100 {
                    break;
                }
                spent += self.tokens(&pieces);
                *slot = Some(pieces);
            }
        }
        let mut files = Vec::new();
        let mut commands = Vec::new();
        let mut unlisted = 0;
        for (line, slot) in newest_first.iter().zip(written).rev() {
            match slot {
                Some(pieces) if line.action.effect == Effect::Writes => files.extend(pieces),
                Some(pieces) => commands.extend(pieces),
                None => unlisted += line.times,
            }
        }
        if let Some(first_comma) = files.first_mut() {
            *first_comma = "\nEarlier edits: ".into();
        }
        let mut pieces: Vec<Piece> = Vec::new();
        pieces.extend(
            (unlisted > 0)
                .then(|| format!("\nEarly calls that may have changed something, not listed: {unlisted}.").into()),
        );
        pieces.extend(files);
        pieces
            .extend((!commands.is_empty()).then(|| "\nOther earlier calls, with any outcome of the last try:".into()));
        pieces.extend(commands);
        pieces
    }

    fn file_entry(&mut self, line: &Line<'o, 'a>) -> Vec<Piece> {
        let files = line.action.subjects.iter().take(MAX_SUBJECTS);
        let mut pieces: Vec<Piece> = files.flat_map(|&file| [", ".into(), self.path(file).in_record()]).collect();
        let outcome = line.action.outcome;
        match (line.times, outcome.name().filter(|_| !outcome.seems_fine())) {
            (1, None) => {}
            (1, Some(fault)) => pieces.push(format!(" ({fault})").into()),
            (times, None) => pieces.push(format!(" ({times} times)").into()),
            (times, Some(fault)) => pieces.push(format!(" ({times} times, the last {fault})").into()),
        }
        pieces
    }

    fn files_read(&mut self, reads: &[&Action<'a>], allowance: Tokens) -> Vec<Piece> {
        let files = reads.iter().rev().filter(|read| read.outcome.seems_fine()).flat_map(|read| &read.subjects);
        let mut pieces: Vec<Piece> = Vec::new();
        let mut spent = 0;
        for &file in files.filter(|file| self.named.insert(file.text)) {
            let entry =
                [if pieces.is_empty() { "\nFiles only read, latest first: " } else { ", " }.into(), file.in_record()];
            spent += Piece::tokens(&entry, self.outline.conversation);
            if spent > allowance {
                break;
            }
            pieces.extend(entry);
        }
        pieces
    }

    /// Writes one line, showing up to `bytes` of each command.
    fn line(&mut self, line: &Line<'o, 'a>, bytes: usize) -> Vec<Piece> {
        let action = line.action;
        let mut pieces = vec!["\n-".into()];
        pieces
            .extend(action.call.tool.iter().flat_map(|tool| [" ".into(), tool.first_line(REQUEST_BYTES).in_record()]));
        for (number, &subject) in action.subjects.iter().take(MAX_SUBJECTS).enumerate() {
            if action.effect == Effect::Writes {
                pieces.extend([if number == 0 { " " } else { ", " }.into(), self.path(subject).in_record()]);
                continue;
            }
            let shown = subject.first_line(bytes);
            pieces.extend([" `".into(), shown.in_record(), if self.is_truncated(shown) { "…`" } else { "`" }.into()]);
        }
        pieces.extend((action.subjects.len() > MAX_SUBJECTS).then(|| " and more".into()));
        pieces.extend((line.times > 1).then(|| format!(" ({} times)", line.times).into()));
        pieces.extend(action.outcome.name().map(|outcome| format!(": {outcome}").into()));
        pieces
    }

    /// A path in full the first time, and afterwards only its file name, unless that would be ambiguous.
    fn path(&mut self, path: Quote<'a>) -> Quote<'a> {
        let is_unique = self.paths.get(file_name(path).text).is_some_and(|paths| paths.len() == 1);
        if self.named.insert(path.text) || !is_unique { path } else { file_name(path) }
    }

    fn is_truncated(&self, quote: Quote<'_>) -> bool {
        let rest = self.outline.conversation.part(quote.at).map_or("", |part| &part.text[quote.end()..]);
        let rest = rest.trim_start();
        !(rest.is_empty() || ["```", "</", "\"}", "\"]"].iter().any(|end| rest.starts_with(end)))
    }

    /// The user's last message before the line's call.
    fn request_before(&self, line: &Line<'_, '_>) -> Option<Quote<'a>> {
        let remarks = &self.outline.remarks;
        let start = self.outline.steps[line.action.step].items.start;
        let earlier = &remarks[..remarks.partition_point(|remark| remark.at.item < start)];
        let typed = earlier.iter().rfind(|remark| remark.content == RemarkRole::Typed)?;
        Some(Quote::whole(typed.at, self.outline.conversation.part(typed.at)?).slice(typed.bytes.clone()))
    }

    fn tokens(&self, pieces: &[Piece]) -> Tokens {
        Piece::tokens(pieces, self.outline.conversation)
    }
}

fn heading_for(request: Quote<'_>) -> Vec<Piece> {
    let start = request.first_line(REQUEST_BYTES);
    let end = if start.text.len() < request.trimmed().text.len() { "…\":" } else { "\":" };
    vec!["\nAfter the user's \"".into(), start.in_record(), end.into()]
}

fn file_name(path: Quote<'_>) -> Quote<'_> {
    path.slice(path.text.rfind(['/', '\\']).map_or(0, |slash| slash + 1)..path.text.len())
}
