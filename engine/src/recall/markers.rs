//! Writes handles into the markers of a plan.

use pleat_strategies::{Edit, Kind, Piece, Plan};
use pleat_wire::prompt::Prompt;

use super::fill::Fill;
use super::handle::{Handle, IN_MARKER, Name};
use super::sources::is_image;

const HINT: &str = "[pleat: the recall tool gives back omitted text, by words or by handle. The handle `steps` lists omitted steps.]\n";

/// Adds a handle to each marker that has none, and a hint about the recall tool to the last gap's note.
pub fn add_handles(prompt: &Prompt, plan: &mut Plan, fills: &[Fill]) {
    let conversation = prompt.conversation();
    for edit in plan.edits.iter_mut().filter(|edit| fills.iter().all(|fill| fill.at != edit.at())) {
        let at = edit.at();
        let Some(part) = conversation.part(at) else { continue };
        let name = Name::of(at, part);
        match part.kind {
            Kind::Text | Kind::Argument | Kind::Result => label(edit, |offset| Handle::Text { name, offset }),
            Kind::Attachment if is_image(prompt, at) => label(edit, |_| Handle::Image { name }),
            _ => {}
        }
    }
    let hint = Piece::from(HINT);
    if let Some(gap) = plan.gaps.last_mut().filter(|gap| gap.note.first() != Some(&hint)) {
        gap.note.insert(0, hint);
    }
}

/// Adds handles to the markers of one edit. The omitted text of a marker starts where the quote before it ends.
fn label(edit: &mut Edit, handle_at: impl Fn(usize) -> Handle) {
    let own = edit.at();
    let mut offset = 0;
    for piece in &mut edit.text {
        match piece {
            Piece::Quote { item, part, end, .. } if (*item, *part) == (own.item, own.part) => offset = *end,
            Piece::Literal(marker) if marker.contains("omitted") && !marker.contains(IN_MARKER) => {
                let end = marker.rfind(']').unwrap_or(marker.trim_end().len());
                marker.insert_str(end, &handle_at(offset).in_marker());
            }
            _ => {}
        }
    }
}
