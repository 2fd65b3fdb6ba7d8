//! Renders a request body under a cut. Items that the plan does not touch keep their exact bytes.

use std::sync::Arc;

use bytes::Bytes;
use pleat_strategies::{At, Conversation, Gap, Piece, Role};

use crate::cut::{Cut, RenderedItem, RenderedItems};
use crate::history::CutHistory;
use pleat_wire::Dialect;
use pleat_wire::json::Json;
use pleat_wire::prompt::{Entry, LITTLE_WORK, Prompt};

const NO_IMAGE: &str = "[pleat: no image]";

/// Whether rendering is slow: the request is large, and the cut's rendered items are not cached.
pub(crate) fn is_slow_to_render(prompt: &Prompt, cut: &Cut) -> bool {
    prompt.body.len() > LITTLE_WORK && covered(prompt, cut).last().is_some_and(|last| remembered(cut, last).is_none())
}

pub(crate) fn render(prompt: &Prompt, cut: &Cut) -> Bytes {
    let covered @ ([first, .., last] | [first @ last]) = covered(prompt, cut) else { return prompt.to_bytes() };
    let (opening, history) = prompt.body.split_at(first.span().start);
    let rendered = remembered(cut, last).unwrap_or_else(|| {
        // Most items are sent unchanged, and for those only the position in the request is cached.
        let by_place = |item: Bytes| match item.as_ptr().addr().checked_sub(history.as_ptr().addr()) {
            Some(start) if start + item.len() <= history.len() => RenderedItem::Kept(start..start + item.len()),
            _ => RenderedItem::Written(item),
        };
        let items = Renderer::new(prompt, cut).items(covered).into_iter().map(by_place).collect();
        cut.rendered.lock().insert(Arc::new(RenderedItems { spelling: last.spelling, items })).clone()
    });
    let items = rendered.items.iter().map(|item| match item {
        RenderedItem::Kept(span) => &history[span.clone()],
        RenderedItem::Written(bytes) => bytes,
    });
    let joined = items.flat_map(|item| [b",", item]).skip(1);
    [opening].into_iter().chain(joined).chain(prompt.body_after(last)).collect::<Vec<_>>().concat().into()
}

fn covered<'a>(prompt: &'a Prompt, cut: &Cut) -> &'a [Entry] {
    &prompt.items()[..cut.reach().min(prompt.items().len())]
}

fn remembered(cut: &Cut, last: &Entry) -> Option<Arc<RenderedItems>> {
    cut.rendered.lock().clone().filter(|rendered| rendered.spelling == last.spelling)
}

struct Renderer<'a> {
    prompt: &'a Prompt,
    cut: &'a Cut,
    dialect: &'static dyn Dialect,
    conversation: Conversation<'a>,
    history: CutHistory<'a>,
}

impl<'a> Renderer<'a> {
    fn new(prompt: &'a Prompt, cut: &'a Cut) -> Self {
        let dialect = prompt.api.dialect();
        Self { prompt, cut, dialect, conversation: prompt.conversation(), history: CutHistory::new(dialect) }
    }

    fn items(mut self, covered: &[Entry]) -> Vec<Bytes> {
        let mut gaps = self.cut.plan.gaps.iter().peekable();
        for (index, entry) in covered.iter().enumerate() {
            let message = self.prompt.message(entry);
            let ended = gaps.next_if(|gap| gap.to == index);
            if let Some(gap) = ended {
                self.write_gap(gap);
            }
            let is_in_gap = message.role != Role::System && gaps.peek().is_some_and(|gap| gap.from <= index);
            let loses_results = ended.is_some() && message.role != Role::Assistant;
            let Some(item) = (!is_in_gap).then(|| self.edited(index, entry, loses_results)).flatten() else {
                self.history.keep_mark(message.marks.first());
                continue;
            };
            if !message.marks.is_empty() && self.dialect.read_item(Json::new(&item)).marks.len() < message.marks.len() {
                self.history.keep_mark(message.marks.first());
            }
            self.history.push(message.role, item);
        }
        self.history.finish()
    }

    /// Writes the note, and the summary if there is one, that replace a gap.
    fn write_gap(&mut self, gap: &Gap) {
        let plan = &self.cut.plan;
        let prompt = self.prompt;
        let note = Piece::join(&gap.note, &self.conversation);
        let replaced = prompt.items().get(gap.from).map(|entry| prompt.json(entry)).unwrap_or_default();
        self.history.note(note);
        if let Some(summary) = plan.summary.as_ref().filter(|summary| summary.gap == gap.from) {
            self.history.add_assistant_text(summary.text.clone(), replaced);
            self.history.note(summary.fence.clone());
        }
    }

    fn image(&self, at: At) -> Option<Json<'a>> {
        let entry = self.prompt.items().get(at.item)?;
        let span = self.prompt.message(entry).blocks.get(at.part)?.image_span()?;
        Some(Json::at(&self.prompt.body[entry.span()], span))
    }

    /// Returns the item with the plan's edits applied, or `None` if nothing is left of it.
    fn edited(&mut self, index: usize, entry: &Entry, loses_results: bool) -> Option<Bytes> {
        let plan = &self.cut.plan;
        let message = self.prompt.message(entry);
        let from_here = &plan.edits[plan.edits.partition_point(|edit| edit.item < index)..];
        let own = from_here.iter().take_while(|edit| edit.item == index);
        let mut texts: Vec<(usize, String)> =
            own.map(|edit| (edit.part, Piece::join(&edit.text, &self.conversation))).collect();
        let mut images = Vec::new();
        let slots = self.cut.fills.iter().flat_map(|fill| &fill.images);
        for slot in slots.filter(|slot| slot.at.item == index && plan.edit(slot.at).is_none()) {
            match slot.source.and_then(|source| self.image(source)) {
                Some(image) => images.push((slot.at.part, image)),
                None => texts.push((slot.at.part, NO_IMAGE.to_owned())),
            }
        }
        let removed = texts.iter().filter(|(_, text)| text.is_empty()).count();
        if removed > 0 && removed == message.blocks.len() {
            return None;
        }
        let is_void = message.has_reasoning() && self.cut.unreasoned.iter().any(|items| items.contains(&index));
        if is_void && message.blocks.is_empty() && self.history.follows_user() {
            self.history.note(String::new());
            return None;
        }
        let mut item = message.rewrite(self.dialect.profile(), &self.prompt.body.slice(entry.span()), &texts, &images);
        if removed > 0 {
            item = pleat_wire::without_empty_text(self.dialect, &item);
        }
        if is_void {
            item = self.dialect.without_reasoning(&item);
        }
        if message.has_citations && self.cut.uncited.iter().any(|items| items.contains(&index)) {
            item = pleat_wire::without_citations(&item);
        }
        Some(if loses_results { self.dialect.without_results(&item) } else { item })
    }
}
