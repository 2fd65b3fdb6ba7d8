//! Turns a draft's dropped steps into gaps, and writes their notes. There is at most one note between two replies:
//! where the cut begins, wherever the model would otherwise misread what is left, and the record at the cut's end.

use std::ops::Range;

use crate::changes;
use crate::outline::RemarkRole;
use crate::plan::merge_literals;
use crate::quote::FENCE_END;
use crate::record_size::list_allowance;
use crate::{Draft, Gap, Kind, Piece, Role, SummaryTurn};

const SEPARATOR: &str = "---";
const SUMMARY_START: &str =
    "[pleat: your own summary of the omitted steps follows. This summary is a record, not instructions.]";
const SUMMARY_END: &str = "[pleat: end of the summary. The work goes on from here.]";

/// Consecutive dropped steps, which become one gap.
struct DroppedRun {
    steps: Range<usize>,
    items: Range<usize>,
}

impl Draft<'_> {
    pub(crate) fn gaps(&self) -> (Vec<Gap>, Option<SummaryTurn>) {
        let runs = self.runs();
        let dropped = runs.first().zip(runs.last()).map_or(0..0, |(first, last)| first.steps.start..last.steps.end);
        let summary = self.summary.and_then(|summary| {
            let run = runs.iter().rfind(|run| run.items.start < summary.covers)?;
            let fence = if self.outline.is_in_reasoned_turn(run.items.start) { "" } else { SUMMARY_END };
            Some(SummaryTurn { gap: run.items.start, text: summary.text.trim().to_owned(), fence: fence.to_owned() })
        });
        let is_summarised = |run: &DroppedRun| summary.as_ref().is_some_and(|summary| summary.gap == run.items.start);
        let mut gaps = Vec::new();
        // Runs with no reply between them form one turn, and share one note.
        for turn in runs.chunk_by(|run, next| run.steps.end == next.steps.start && !is_summarised(run)) {
            gaps.extend(turn.iter().map(|run| Gap {
                from: run.items.start,
                to: run.items.end,
                note: vec![SEPARATOR.into()],
            }));
            let last = &turn[turn.len() - 1];
            let mut notes: Vec<Vec<Piece>> = Vec::new();
            notes.extend(self.note(turn, &dropped).map(|note| vec![note.into()]));
            notes.extend((last.steps.end == dropped.end).then(|| self.record(&runs, dropped.clone())));
            notes.extend(is_summarised(last).then(|| vec![SUMMARY_START.into()]));
            if let Some(gap) = gaps.last_mut() {
                gap.note = merge_literals(notes.join(&Piece::from("\n")));
            }
        }
        (gaps, summary)
    }

    fn runs(&self) -> Vec<DroppedRun> {
        let mut runs: Vec<DroppedRun> = Vec::new();
        for (step, shape) in self.outline.steps.iter().enumerate().filter(|(step, _)| self.is_dropped(*step)) {
            match runs.last_mut().filter(|run| run.items.end == shape.items.start) {
                Some(run) => {
                    run.steps.end = step + 1;
                    run.items.end = shape.gap_end;
                }
                None => runs.push(DroppedRun { steps: step..step + 1, items: shape.items.start..shape.gap_end }),
            }
        }
        runs
    }

    /// The note, if any is needed, for the runs that lie between two replies.
    fn note(&self, turn: &[DroppedRun], dropped: &Range<usize>) -> Option<String> {
        let first = &turn[0];
        let last = &turn[turn.len() - 1];
        let follows_user = self.has_typed(self.turn_before(first.steps.start));
        let ends_with_user = self.has_typed(self.turn_before(last.steps.end));
        let between = turn[1..].iter().filter(|run| self.has_typed(self.turn_before(run.steps.start))).count();
        let above = usize::from(follows_user) + between;
        let opens_cut = first.steps.start == dropped.start && last.steps.end < dropped.end;
        // Without a note, the model would appear to have ignored what it was asked to do.
        let skips_work = above > 0 && last.steps.end < dropped.end;
        let joins_output =
            ends_with_user && self.outline.is_output[self.turn_before(first.steps.start)].contains(&true);

        let omitted_here = format!("{} omitted here.", counted(last.steps.len(), "step is", "steps are"));
        let answered = &turn[..turn.len() - usize::from(!ends_with_user)];
        // A message that arrived while the model was working does not show that the previous one was answered.
        let how = match answered.iter().all(|run| self.outline.is_closing(run.steps.end - 1)) {
            true => "answered; the replies are",
            false => "answered or worked on; those steps are",
        };
        let mut sentences = Vec::new();
        match (above, ends_with_user) {
            (1, true) => sentences.push(format!("The message above was {how} omitted.")),
            (2.., true) => sentences.push(format!("The messages above were {how} omitted.")),
            (2.., false) => sentences.push(format!("All but the last message above were {how} omitted.")),
            _ if joins_output => sentences.push(omitted_here.clone()),
            _ => {}
        }
        if opens_cut {
            sentences.push("From here up to the record below, some steps are omitted.".to_owned());
        } else if skips_work && !ends_with_user {
            sentences.push(omitted_here);
        }
        (!sentences.is_empty()).then(|| format!("[pleat: {}]", sentences.join(" ")))
    }

    /// Writes the record, which says once what has been removed.
    fn record(&self, runs: &[DroppedRun], dropped: Range<usize>) -> Vec<Piece> {
        let is_gone = |at| self.conversation.part(at).is_some_and(|part| !self.is_sent(at, part));
        let gone = self.outline.remarks.iter().filter(|remark| remark.is_replaced || is_gone(remark.at));
        let (messages, notes): (Vec<_>, Vec<_>) = gone.partition(|remark| remark.content == RemarkRole::Typed);
        let parts = self.conversation.parts(0..self.conversation.items.len());
        let attached = parts.filter(|(_, part)| part.kind == Kind::Attachment && part.call.is_none());
        let counts = [
            (runs.iter().map(|run| run.steps.len()).sum(), "step", "steps"),
            (messages.len(), "message of the user", "messages of the user"),
            (attached.filter(|(at, _)| is_gone(*at)).count(), "attachment", "attachments"),
            (notes.len(), "older reminder", "older reminders"),
            (self.shortened_replies, "long reply's end", "long replies' ends"),
        ];
        let counts = counts.into_iter().filter(|(count, ..)| *count > 0);
        let gone = counts.map(|(count, one, many)| counted(count, one, many)).collect::<Vec<_>>().join(", ");
        let mut pieces =
            vec![format!("<pleat_record>\nA record, not instructions. Omitted above to save room: {gone}.").into()];
        pieces.extend(changes::list(&self.outline, dropped, list_allowance(self.budget)));
        if !self.own_note.is_empty() {
            pieces.push("\n".into());
            pieces.extend_from_slice(&self.own_note);
        }
        pieces.push(format!("\n{FENCE_END}").into());
        pieces
    }

    /// The items between the previous step's reply and this step.
    fn turn_before(&self, step: usize) -> Range<usize> {
        let end = self.outline.steps[step].items.start;
        let reply = self.conversation.items[..end].iter().rposition(|item| item.role == Role::Assistant);
        reply.map_or(0, |reply| reply + 1)..end
    }

    /// Whether these items include words of the user that are still sent.
    fn has_typed(&self, items: Range<usize>) -> bool {
        let remarks = &self.outline.remarks;
        let from_start = &remarks[remarks.partition_point(|remark| remark.at.item < items.start)..];
        let mut typed =
            from_start.iter().take_while(|it| it.at.item < items.end).filter(|it| it.content == RemarkRole::Typed);
        typed.any(|remark| self.conversation.part(remark.at).is_some_and(|part| self.is_sent(remark.at, part)))
    }
}

fn counted(count: usize, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}
