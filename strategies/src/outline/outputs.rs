//! Finds the user turns in which a harness reports a command's output.

use crate::{Item, Kind, Role};

/// By item. One such turn could be a person pasting a log, so it takes a habit: a harness with no tool calls, most of
/// whose turns answer a command with something shaped like output.
pub(super) fn outputs(items: &[&Item]) -> Vec<bool> {
    let mut marks = vec![false; items.len()];
    if items.iter().any(|item| item.has(Kind::Call)) {
        return marks;
    }
    let (mut answers, mut outputs) = (0, 0);
    for (index, pair) in items.windows(2).enumerate() {
        if (pair[0].role, pair[1].role) == (Role::Assistant, Role::User) {
            marks[index + 1] = gives_command(pair[0]) && is_shaped_like_output(pair[1]);
            answers += 1;
            outputs += usize::from(marks[index + 1]);
        }
    }
    if outputs < 3 || outputs * 3 < answers * 2 {
        marks.fill(false);
    }
    marks
}

fn gives_command(reply: &Item) -> bool {
    reply.texts().any(|part| part.text.contains("```") || part.text.contains("</") || part.text.starts_with('{'))
}

fn is_shaped_like_output(message: &Item) -> bool {
    let shaped = |text: &str| text.trim_start().starts_with(['<', '[', '{']) || text.lines().nth(4).is_some();
    message.texts().next().is_some_and(|part| shaped(&part.text))
}
