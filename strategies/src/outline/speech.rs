//! Tells what a person typed from what a harness sends in the user's name.

use std::cmp::Reverse;

use super::Rank;
use crate::note::NOTE_TOKENS;
use crate::{Budget, Item, Kind, Role, Tokens};

/// A longer message is mostly pasted material, and yields before older, shorter ones.
const LONG_MESSAGE: Tokens = 1000;
/// Supplied files are looked for among this many final items.
const SUPPLY_REACH: usize = 6;
const SMALLEST_SUPPLY: Tokens = 200;
const LONGEST_ACKNOWLEDGEMENT: Tokens = 40;

/// Marks the user turns that report a command's output. One such turn could be a person pasting a log, so it takes
/// a habit: a harness with no tool calls, most of whose turns answer a command with something shaped like output.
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
    // Cline and its forks wrap what the person typed in these tags, inside an output message.
    let quotes_person = |text: &str| ["<feedback>", "<user_message>", "<answer>"].iter().any(|tag| text.contains(tag));
    let shaped = |text: &str| text.trim_start().starts_with(['<', '[', '{']) || text.lines().nth(4).is_some();
    message.texts().any(|part| shaped(&part.text)) && !message.texts().any(|part| quotes_person(&part.text))
}

pub(super) fn ranks(items: &[&Item], is_output: &[bool], budget: Budget) -> Vec<Rank> {
    let mut ranks = vec![Rank::Ordinary; items.len()];
    let has_words = |item: &Item| item.texts().any(|part| !part.text.trim().is_empty());
    let is_typed = |&i: &usize| items[i].role == Role::User && !is_output[i] && has_words(items[i]);
    let typed: Vec<usize> = (0..items.len()).filter(is_typed).collect();
    let (Some(&first), Some(&latest)) = (typed.first(), typed.last()) else { return ranks };

    let mut others: Vec<usize> = typed.iter().copied().filter(|&i| i != first && i != latest).collect();
    // Even "yes" costs the note that stands before it.
    let cost = |i: usize| items[i].text_tokens().max(NOTE_TOKENS);
    others.sort_by_key(|&i| (Reverse(cost(i).max(LONG_MESSAGE)), i));
    let mut allowance = budget.target / 2;
    for &i in others.iter().rev() {
        if let Some(left) = allowance.checked_sub(cost(i)) {
            (allowance, ranks[i]) = (left, Rank::Instruction);
        }
    }
    for i in supplied_files(items, &typed) {
        ranks[i] = ranks[i].max(Rank::Current);
    }
    (ranks[first], ranks[latest]) = (Rank::Essential, Rank::Essential);
    ranks
}

/// aider sends the files that it is about to rewrite as an unusually long user message, followed by a canned
/// acknowledgement. A shortened copy would make the model's edits miss. The message stands near the end, or else
/// before the questions that were asked since the last edit.
fn supplied_files(items: &[&Item], typed: &[usize]) -> Vec<usize> {
    let mut sizes: Vec<Tokens> = typed.iter().map(|&i| items[i].text_tokens()).collect();
    let latest = sizes.last().copied().unwrap_or(0);
    sizes.sort_unstable();
    let usual = sizes.get(sizes.len() / 2).copied().unwrap_or(0).min(latest);
    let acknowledges = |reply: &&Item| {
        reply.role == Role::Assistant && !reply.has(Kind::Call) && reply.text_tokens() <= LONGEST_ACKNOWLEDGEMENT
    };
    let stands_out = |&i: &usize| items[i].text_tokens() >= SMALLEST_SUPPLY.max(3 * usual);
    let mut supplied: Vec<usize> =
        typed.iter().copied().filter(stands_out).filter(|i| items.get(i + 1).is_some_and(acknowledges)).collect();
    let last = supplied.last().copied().filter(|_| !items.iter().any(|item| item.has(Kind::Call)));
    supplied.retain(|&i| i + SUPPLY_REACH >= items.len() || Some(i) == last);
    supplied
}
