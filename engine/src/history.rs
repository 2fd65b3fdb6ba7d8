//! Writes the items of a cut history, keeping the order of roles valid around the plan's gaps.

use bytes::Bytes;
use pleat_strategies::Role;

use pleat_wire::json::Json;
use pleat_wire::turns::{self, Addition};
use pleat_wire::{Dialect, Splice};

pub(crate) struct CutHistory<'a> {
    dialect: &'static dyn Dialect,
    written: Vec<Bytes>,
    /// The last user turn or tool result, which stays open so that notes and later turns can be joined to it.
    open: Option<OpenTurn>,
    /// System turns that are held back until the next reply, because they are valid only directly before one.
    system_turns: Vec<Bytes>,
    /// Text that goes into the next assistant turn, and an item to copy the shape of if it needs a turn of its own.
    assistant_text: Option<(String, Json<'a>)>,
    /// A gap has occurred since the last reply, so consecutive user turns are joined.
    is_after_gap: bool,
}

struct OpenTurn {
    role: Role,
    item: Bytes,
    additions: Vec<Addition>,
}

impl<'a> CutHistory<'a> {
    pub fn new(dialect: &'static dyn Dialect) -> Self {
        Self {
            dialect,
            written: Vec::new(),
            open: None,
            system_turns: Vec::new(),
            assistant_text: None,
            is_after_gap: false,
        }
    }

    pub fn push(&mut self, role: Role, item: Bytes) {
        match role {
            Role::Assistant => {
                self.end_user_side();
                // Two assistant turns may not follow each other, so the pending text is prepended to this one.
                let assistant_text = self.assistant_text.take();
                self.written
                    .push(assistant_text.map_or(item.clone(), |(text, _)| self.dialect.with_opening(&item, &text)));
                self.is_after_gap = false;
            }
            Role::System if self.dialect.profile().has_turns && self.assistant_text.is_none() => {
                self.system_turns.push(item)
            }
            Role::System => {
                self.flush_assistant_text();
                self.end_user_side();
                self.written.push(item);
            }
            Role::User | Role::Tool => {
                self.flush_assistant_text();
                match &mut self.open {
                    Some(open)
                        if self.is_after_gap
                            && turns::is_user_turn(self.dialect, &open.item)
                            && turns::is_user_turn(self.dialect, &item) =>
                    {
                        open.additions.push(Addition::Turn(item));
                    }
                    _ => self.start(role, item),
                }
            }
        }
    }

    /// Records a gap. A `note` that is not empty is appended to the preceding tool result or user turn.
    pub fn note(&mut self, note: String) {
        self.is_after_gap = true;
        if note.is_empty() {
            return;
        }
        self.flush_assistant_text();
        if let Some(open) = &mut self.open {
            let is_result = open.role == Role::Tool && open.additions.is_empty();
            if let Some(splice) = is_result.then(|| self.dialect.note_in_result(Json::new(&open.item), &note)).flatten()
            {
                open.item = Splice::apply(&open.item, vec![splice]);
                return;
            } else if turns::is_user_turn(self.dialect, &open.item) {
                return open.additions.push(Addition::Note(note));
            }
        }
        self.start(Role::User, self.dialect.user_turn(&note));
    }

    /// Inserts `text` on the assistant's side.
    pub fn add_assistant_text(&mut self, text: String, template: Json<'a>) {
        self.flush_assistant_text();
        self.end_user_side();
        self.assistant_text = Some((text, template));
    }

    pub fn follows_user(&self) -> bool {
        self.open.is_some()
    }

    /// Moves a client's cache mark from a removed item to the last item that is kept, so that the marks stay in order.
    pub fn keep_mark(&mut self, mark: Option<&String>) {
        let last = match &mut self.open {
            Some(open) => {
                let joined = open.additions.iter_mut().rev().find_map(|addition| match addition {
                    Addition::Turn(item) => Some(item),
                    Addition::Note(_) => None,
                });
                Some(joined.unwrap_or(&mut open.item))
            }
            None => self.written.last_mut(),
        };
        if let Some((mark, item)) = mark.zip(last) {
            *item = Splice::apply(item, self.dialect.mark_item(Json::new(item), mark).into_iter().collect());
        }
    }

    pub fn finish(mut self) -> Vec<Bytes> {
        self.flush_assistant_text();
        self.end_user_side();
        self.written
    }

    fn start(&mut self, role: Role, item: Bytes) {
        self.close_turn();
        if !self.is_after_gap {
            self.written.append(&mut self.system_turns);
        }
        self.open = Some(OpenTurn { role, item, additions: Vec::new() });
    }

    fn flush_assistant_text(&mut self) {
        self.written.extend(self.assistant_text.take().map(|(text, template)| self.dialect.reply(&text, template)));
    }

    /// Writes everything that must come before the next reply: the open turn, then the held-back system turns.
    fn end_user_side(&mut self) {
        self.close_turn();
        self.written.append(&mut self.system_turns);
    }

    /// Writes the open turn, with its additions merged in.
    fn close_turn(&mut self) {
        self.written.extend(self.open.take().map(|OpenTurn { item, additions, .. }| match additions.is_empty() {
            true => item,
            false => turns::join(self.dialect, &item, &additions),
        }));
    }
}
