//! Infers a lesson from a provider's refusal. `models/lessons.rs` decides which other conversations it applies to.

use pleat_strategies::Tokens;

use crate::calibration::{Anchor, Calibration};
use crate::models::{Lesson, LessonEvidence, Subject};
use crate::stall::MIN_WINDOW;
use crate::{OutgoingBody, RequestState};
use pleat_wire::{Overflow, Refusal};

/// A 413 for a body smaller than this is not about the body's size.
const MIN_BYTE_LIMIT: u64 = 32 * 1024;

pub(crate) struct Diagnosis {
    pub lesson: Option<Lesson>,
    /// A corrected calibration, if the refusal reveals the true size of the prompt.
    pub calibration: Option<Calibration>,
}

/// Works out what a refusal teaches. Returns `None` if pleat can do nothing about it.
pub(crate) fn diagnose(
    request: &RequestState,
    refusal: Refusal,
    outgoing: &OutgoingBody,
    is_first: bool,
) -> Option<Diagnosis> {
    let bytes = outgoing.bytes() as u64;
    let images = request.sent.load().attachments.count;
    let (subject, limit, sign, sent) = match refusal {
        Refusal::Overflow(overflow) if !request.received.options.server_holds_history() => {
            let cap = outgoing.cap.unwrap_or(0);
            // No tokenizer counts four times more than pleat's, so a limit that far above the request is about
            // something else.
            let is_far_off = |limit: Tokens| overflow.prompt.is_none() && request.sent.tokens() * 4 + cap < limit;
            return (!overflow.limit.is_some_and(is_far_off)).then(|| of_overflow(request, overflow, cap, is_first));
        }
        Refusal::TooManyBytes if bytes >= MIN_BYTE_LIMIT => {
            (Subject::Bytes, bytes / 10 * 9, LessonEvidence::VagueRefusal, bytes)
        }
        Refusal::TooManyImages(Some(limit)) if limit < images => {
            (Subject::Images, limit, LessonEvidence::Refusal, images)
        }
        Refusal::TooManyImages(_) => (Subject::Images, (images / 2).max(1), LessonEvidence::VagueRefusal, images),
        Refusal::StaleReasoning => (Subject::BoundReasoning, 0, LessonEvidence::Refusal, 1),
        Refusal::UsageOption if outgoing.hides_usage => (Subject::UsageOption, 0, LessonEvidence::Refusal, 1),
        Refusal::CacheMarks if outgoing.has_own_marks => (Subject::CacheMarks, 0, LessonEvidence::Refusal, 1),
        Refusal::Unknown if outgoing.has_own_marks => (Subject::CacheMarks, 0, LessonEvidence::VagueRefusal, 1),
        Refusal::Unknown if outgoing.hides_usage => (Subject::UsageOption, 0, LessonEvidence::VagueRefusal, 1),
        _ => return None,
    };
    Some(Diagnosis { lesson: Some(request.lesson(subject, limit, sign, sent)), calibration: None })
}

fn of_overflow(request: &RequestState, overflow: Overflow, cap: Tokens, is_first: bool) -> Diagnosis {
    let counted = request.sent.tokens();
    let guessed = request.size();
    let reported = overflow.prompt.or(overflow.total.map(|total| total.saturating_sub(cap)));
    let stated = request.facts.stated_window.filter(|&stated| request.facts.window() == Some(stated));
    // Near a stated window, a first refusal more likely means that pleat counted too low than that the window is wrong.
    let is_miscount = |&window: &Tokens| is_first && (guessed + cap) * 4 >= window * 3;
    let limit = overflow.limit.or(stated.filter(is_miscount));
    let at_least = limit.map_or(0, |limit| (limit + 1).saturating_sub(cap));
    // If the refusal gives no size and the estimate is within the limit, the estimate must be too low.
    let billed = reported.unwrap_or(if guessed >= at_least { guessed } else { at_least + at_least / 20 });
    let refused = if cap > billed { billed + cap } else { billed };
    let window = match limit {
        Some(window) if Some(window) != stated => Some((window, LessonEvidence::Refusal)),
        None if refused > MIN_WINDOW => Some((halved_window(request, refused), LessonEvidence::VagueRefusal)),
        _ => None,
    };
    // This request may use a more extreme ratio than usual, or else each retry would repeat the same mistake.
    let ratio = (billed as f64 / counted.max(1) as f64).clamp(request.calibration.ratio.min(1.0), 10.0);
    Diagnosis {
        lesson: window.map(|(window, sign)| request.lesson(Subject::Window, window, sign, guessed + cap)),
        calibration: Some(Calibration { ratio, anchor: Some(Anchor { billed, counted }) }),
    }
}

/// Guesses the window after a refusal without numbers: half of the refused size, but no less than a size that was
/// accepted before.
fn halved_window(request: &RequestState, refused: Tokens) -> Tokens {
    let too_large = request.facts.window().map_or(refused, |window| window.min(refused));
    let accepted = request.context.model.largest_accepted(Subject::Window, request.context.requester(&[]));
    (too_large / 2).max(if accepted < too_large { accepted } else { 0 }).max(MIN_WINDOW)
}
