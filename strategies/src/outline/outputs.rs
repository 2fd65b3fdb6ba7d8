//! Finds the user turns in which a harness reports a command's output, or shows a tool's image.

use rustc_hash::FxHashMap;

use crate::pattern::pattern;
use crate::{Item, Kind, Role};

/// How many turns must look like output. A single one could be a person pasting a log.
const MIN_HABIT: usize = 3;
const MAX_CAPTION: usize = 200;

/// For each item, whether it is output. Text counts as output only in a harness without tool calls, where most user
/// turns look like output.
pub(crate) fn outputs(items: &[&Item]) -> Vec<bool> {
    let mut marks = vec![false; items.len()];
    if items.iter().any(|item| item.has(Kind::Call)) {
        mark_images(items, &mut marks);
        return marks;
    }
    let is_answer = |&index: &usize| (items[index - 1].role, items[index].role) == (Role::Assistant, Role::User);
    let answers: Vec<usize> = (1..items.len()).filter(is_answer).collect();
    let with_text = answers.iter().filter_map(|&index| Some((index, items[index].texts().next()?.text.trim())));
    let outputs: Vec<(usize, &str)> =
        with_text.filter(|&(index, text)| looks_like_output(items[index - 1], text)).collect();
    if is_habit(outputs.len(), answers.len()) {
        // If the harness frames its output, a turn without the frame comes from a person.
        let framed = framed(&outputs);
        let is_framing = is_habit(framed.len(), outputs.len());
        let found = if is_framing { framed } else { outputs.iter().map(|(index, _)| *index).collect() };
        found.into_iter().for_each(|index| marks[index] = true);
    }
    marks
}

/// Marks the user turns that carry a tool's image. Where results cannot hold images, harnesses send them in a user turn
/// right after the results, with at most a caption. A person who sends an image at that point writes something of their
/// own.
fn mark_images(items: &[&Item], marks: &mut [bool]) {
    let caption = |index: usize| items[index].texts().map(|part| part.text.trim()).collect::<String>();
    let follows_result = |&index: &usize| {
        let item = items[index];
        items[index - 1].role == Role::Tool
            && item.role == Role::User
            && item.has(Kind::Attachment)
            && !item.has(Kind::Result)
    };
    let turns: Vec<(usize, String)> =
        (1..items.len()).filter(follows_result).map(|index| (index, caption(index))).collect();
    let mut times: FxHashMap<&str, usize> = FxHashMap::default();
    turns.iter().for_each(|(_, caption)| *times.entry(caption).or_default() += 1);
    for (index, caption) in turns.iter().filter(|(_, caption)| caption.len() <= MAX_CAPTION) {
        let results =
            items[..*index].iter().rev().take_while(|item| item.role == Role::Tool).flat_map(|item| &item.parts);
        let speaks_of_image = |text: &str| {
            text.len() <= 2 * MAX_CAPTION
                && pattern!(r"(?i)image|screenshot|attach|\.(png|jpe?g|webp|gif|pdf)\b").is_match(text)
        };
        let is_announced = results.into_iter().any(|part| part.text.is_empty() || speaks_of_image(&part.text));
        let names_tool = pattern!(r"(?i)\btool[ _-](result|call|output|response)|\bfrom (the )?(previous )?tool\b")
            .is_match(caption);
        marks[*index] = names_tool || times[caption.as_str()] >= MIN_HABIT || (caption.is_empty() && is_announced);
    }
}

fn is_habit(times: usize, chances: usize) -> bool {
    times >= MIN_HABIT && times * 3 >= chances * 2
}

fn looks_like_output(reply: &Item, text: &str) -> bool {
    // A person also answers code with a few lines, so plain lines count only after a command that ends the reply.
    let command = match is_marked_up(text) {
        true => pattern!(r"```|</|\A\{"),
        false => pattern!(r"(?s)```(\w*(sh|shell|command)|json)?[ \r]*\n(`?[^`])*```\s*\z|</\w+>\s*\z|\A\s*\{"),
    };
    (is_marked_up(text) || text.lines().nth(4).is_some()) && reply.texts().any(|part| command.is_match(&part.text))
}

fn is_marked_up(text: &str) -> bool {
    pattern!(r"(?i)\A([<\[{]|exit ?code)").is_match(text)
}

/// The outputs that are marked up, or that share their first or last line with others, as with a heading or a shell
/// prompt.
fn framed(outputs: &[(usize, &str)]) -> Vec<usize> {
    fn edges(text: &str) -> impl Iterator<Item = &str> {
        text.lines().next().into_iter().chain(text.lines().next_back())
    }
    let mut counts: FxHashMap<&str, usize> = FxHashMap::default();
    outputs.iter().flat_map(|(_, text)| edges(text)).for_each(|line| *counts.entry(line).or_default() += 1);
    let has_frame = |text: &str| is_marked_up(text) || edges(text).any(|line| counts[line] >= MIN_HABIT);
    outputs.iter().filter(|(_, text)| has_frame(text)).map(|(index, _)| *index).collect()
}
