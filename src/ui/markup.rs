//! Marks up a history to show, in place, what a plan changed.

use pleat_strategies::{At, Conversation, Kind, Part, Piece, Plan, Role, Tokens};
use serde::Serialize;

use pleat_engine::recall::call_title;

/// How much of a long text the page shows at first. The reader can unfold the rest.
const OPENING_BYTES: usize = 600;

#[derive(Serialize)]
pub(super) struct MarkedHistory {
    passages: Vec<ShownTurn>,
    changes: usize,
}

/// Either one turn that is sent, or a run of removed turns with the note that replaces them.
#[derive(Default, Serialize)]
struct ShownTurn {
    /// The number of the change, counted from 1, if pleat has changed this turn.
    change: Option<usize>,
    removed: Vec<MarkedTurn>,
    removed_tokens: Tokens,
    removed_calls: Vec<String>,
    sent: Vec<MarkedTurn>,
}

#[derive(Serialize)]
struct MarkedTurn {
    role: Role,
    lines: Vec<ShownPart>,
}

/// A part of a turn.
#[derive(Serialize)]
struct ShownPart {
    kind: Kind,
    field: Option<String>,
    stretches: Vec<TextRun>,
}

#[derive(Serialize)]
struct TextRun {
    fate: TextStatus,
    opening: String,
    rest: String,
    line_count: usize,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum TextStatus {
    Kept,
    Removed,
    Added,
}

/// Marks up a history. `ratio` is the provider's count divided by pleat's, so that the sizes match the others on the
/// page.
pub(super) fn mark_up(conversation: &Conversation<'_>, plan: &Plan, ratio: f64) -> MarkedHistory {
    let mut passages = Vec::new();
    let mut open = ShownTurn::default();
    for (index, item) in conversation.items.iter().enumerate() {
        let (removed, kept): (Vec<_>, Vec<_>) =
            conversation.parts(index..index + 1).partition(|(at, _)| plan.removes(conversation, *at));
        if !removed.is_empty() {
            open.removed_tokens += removed.iter().map(|(_, part)| part.tokens).sum::<Tokens>();
            let calls = removed.iter().filter(|(_, part)| part.kind == Kind::Call);
            open.removed_calls.extend(calls.map(|(at, _)| Piece::join(&call_title(conversation, *at), conversation)));
            let lines =
                removed.iter().map(|(_, part)| ShownPart::new(part, vec![TextRun::new(TextStatus::Kept, &part.text)]));
            open.removed.push(MarkedTurn::new(item.role, lines.collect()));
        }
        if let Some(gap) = plan.gaps.iter().find(|gap| gap.to == index) {
            let summary = plan.summary.as_ref().filter(|summary| summary.gap == gap.from);
            open.sent.extend(MarkedTurn::added(Role::User, &Piece::join(&gap.note, conversation)));
            open.sent.extend(summary.and_then(|summary| MarkedTurn::added(Role::Assistant, &summary.text)));
        }
        if !kept.is_empty() {
            passages.extend((!open.removed.is_empty() || !open.sent.is_empty()).then(|| std::mem::take(&mut open)));
            let lines = kept.iter().map(|&(at, part)| ShownPart::new(part, stretches(conversation, plan, at, part)));
            passages
                .push(ShownTurn { sent: vec![MarkedTurn::new(item.role, lines.collect())], ..ShownTurn::default() });
        }
    }
    passages.extend((!open.removed.is_empty()).then_some(open));
    let mut changes = 0;
    for passage in passages.iter_mut().filter(|passage| passage.is_changed()) {
        changes += 1;
        passage.change = Some(changes);
        passage.removed_tokens = (passage.removed_tokens as f64 * ratio) as Tokens;
    }
    MarkedHistory { passages, changes }
}

/// Splits a part into the text that its edit keeps, removes and adds.
fn stretches(conversation: &Conversation<'_>, plan: &Plan, at: At, part: &Part) -> Vec<TextRun> {
    let Some(edit) = plan.edit(at) else { return vec![TextRun::new(TextStatus::Kept, &part.text)] };
    let own_bytes = |piece: &Piece| match *piece {
        Piece::Quote { item, part: number, start, end } if At { item, part: number } == at => Some(start..end),
        _ => None,
    };
    // An attachment's marker quotes its name, which does not count as kept text.
    let kept_bytes = |piece: &Piece| own_bytes(piece).filter(|_| part.kind != Kind::Attachment);
    let hole = |bytes| part.text.get(bytes).filter(|text: &&str| !text.trim().is_empty());
    let mut all = Vec::new();
    let mut position = 0;
    for pieces in edit.text.chunk_by(|one, next| kept_bytes(one).is_none() && kept_bytes(next).is_none()) {
        let kept = kept_bytes(&pieces[0]);
        if let Some(kept) = &kept {
            all.extend(hole(position..kept.start).map(|text| TextRun::new(TextStatus::Removed, text)));
            position = kept.end;
        }
        all.push(TextRun::new(
            if kept.is_some() { TextStatus::Kept } else { TextStatus::Added },
            &Piece::join(pieces, conversation),
        ));
    }
    all.extend(hole(position..part.text.len()).map(|text| TextRun::new(TextStatus::Removed, text)));
    all
}

impl ShownTurn {
    fn is_changed(&self) -> bool {
        let mut stretches = self.sent.iter().flat_map(|turn| &turn.lines).flat_map(|line| &line.stretches);
        !self.removed.is_empty() || stretches.any(|stretch| stretch.fate != TextStatus::Kept)
    }
}

impl MarkedTurn {
    /// Labels a user turn that holds only tool results as the tool's, because the user did not write it.
    fn new(role: Role, lines: Vec<ShownPart>) -> Self {
        let is_output = role == Role::User && lines.first().is_some_and(|line| line.kind == Kind::Result);
        Self {
            role: if is_output && lines.iter().all(|line| line.kind != Kind::Text) { Role::Tool } else { role },
            lines,
        }
    }

    fn added(role: Role, text: &str) -> Option<Self> {
        let line = ShownPart { kind: Kind::Text, field: None, stretches: vec![TextRun::new(TextStatus::Added, text)] };
        (!text.is_empty()).then(|| Self { role, lines: vec![line] })
    }
}

impl ShownPart {
    fn new(part: &Part, stretches: Vec<TextRun>) -> Self {
        Self { kind: part.kind, field: part.field.as_deref().map(str::to_owned), stretches }
    }
}

impl TextRun {
    fn new(fate: TextStatus, text: &str) -> Self {
        let text = text.trim_matches('\n');
        // pleat's own notes are shown whole unless they are very long, and nothing is folded to save only a few lines.
        let opens_whole =
            fate == TextStatus::Added && text.len() < 10 * OPENING_BYTES || text.len() < 2 * OPENING_BYTES;
        let reach = text.floor_char_boundary(OPENING_BYTES);
        let split = match fate {
            TextStatus::Removed => 0,
            _ if opens_whole => text.len(),
            _ => text[..reach].rfind('\n').unwrap_or(reach),
        };
        Self {
            fate,
            opening: text[..split].to_owned(),
            rest: text[split..].trim_start_matches('\n').to_owned(),
            line_count: text[split..].trim_start_matches('\n').lines().count(),
        }
    }
}
