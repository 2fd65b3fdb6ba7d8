//! Writes the body that a cut makes of a request. What the plan does not touch keeps its bytes.

use bytes::Bytes;
use pleat_strategies::{Conversation, Gap, Piece, Role};

use super::cut::Cut;
use super::view::{Entry, LITTLE_WORK, View};
use crate::dialect::json::Json;
use crate::dialect::{Dialect, Splice};
use crate::runtime::blocking_if;

pub(super) fn render(view: &View, cut: &Cut) -> Bytes {
    let Some(covered @ ([first, .., last] | [first @ last])) = view.items().get(..cut.covers) else {
        return view.body.clone();
    };
    let remembered = cut.rendered.lock().clone().filter(|(spelling, _)| *spelling == last.spelling);
    let items = remembered.map(|(_, items)| items).unwrap_or_else(|| {
        let items = blocking_if(view.body.len() > LITTLE_WORK, || Renderer::new(view, cut).items(covered));
        *cut.rendered.lock() = Some((last.spelling, items.clone()));
        items
    });
    [&view.body[..view.span(first).start], &items, &view.body[view.span(last).end..]].concat().into()
}

struct Renderer<'a> {
    view: &'a View,
    cut: &'a Cut,
    dialect: &'static dyn Dialect,
    conversation: Conversation<'a>,
    written: Vec<Bytes>,
}

impl<'a> Renderer<'a> {
    fn new(view: &'a View, cut: &'a Cut) -> Self {
        Self { view, cut, dialect: view.api.dialect(), conversation: view.conversation(), written: Vec::new() }
    }

    fn items(mut self, covered: &[Entry]) -> Bytes {
        let mut gaps = self.cut.plan.gaps.iter().peekable();
        for (index, entry) in covered.iter().enumerate() {
            let message = &entry.known.message;
            if let Some(gap) = gaps.next_if(|gap| gap.to == index) {
                self.close_gap(gap, entry);
            } else if message.role != Role::System && gaps.peek().is_some_and(|gap| gap.from <= index) {
                self.keep_mark(message.marks.first());
            } else {
                self.written.push(self.edited(index, entry));
            }
        }
        self.written.join(&b',').into()
    }

    /// Writes the note and the item after the gap. Two assistant turns may not meet, so there they become one.
    fn close_gap(&mut self, gap: &Gap, next: &Entry) {
        let (note, item) = (Piece::join(&gap.note, &self.conversation), self.edited(gap.to, next));
        if next.known.message.role == Role::Assistant {
            return self.written.push(self.dialect.with_note(&item, &note));
        }
        let words = self.dialect.without_results(&item);
        let marks = &next.known.message.marks;
        if !marks.is_empty() && self.dialect.read_item(Json::new(&words)).marks.len() < marks.len() {
            self.keep_mark(marks.first());
        }
        let neighbour = self.view.items().get(gap.from).map(|entry| Json::at(&self.view.body, self.view.span(entry)));
        self.written.extend([self.dialect.note(&note, neighbour.unwrap_or_default()), words]);
    }

    fn edited(&self, index: usize, entry: &Entry) -> Bytes {
        let (edits, message) = (&self.cut.plan.edits, &entry.known.message);
        let own = edits[edits.partition_point(|edit| edit.item < index)..].iter().take_while(|edit| edit.item == index);
        let texts: Vec<(usize, String)> =
            own.map(|edit| (edit.part, Piece::join(&edit.text, &self.conversation))).collect();
        let item = message.rewrite(self.dialect, &self.view.body.slice(self.view.span(entry)), &texts);
        let is_void = message.has_reasoning() && self.cut.unreasoned.iter().any(|items| items.contains(&index));
        if is_void { self.dialect.without_reasoning(&item) } else { item }
    }

    /// Moves a client's cache mark from a removed item to the last one kept, which leaves the marks in their order.
    fn keep_mark(&mut self, mark: Option<&String>) {
        if let Some((mark, item)) = mark.zip(self.written.last_mut()) {
            *item = Splice::apply(item, self.dialect.mark_item(Json::new(item), mark).into_iter().collect());
        }
    }
}
