//! Computes the features of each passage: how relevant it is to the latest steps, and which file it shows.

use rustc_hash::FxHashMap;

use super::index::{Index, Origin, Passage, Seen, TermUse};
use super::terms::Class;
use crate::actions::Effect;
use crate::outline::{FileUse, RemarkRole};
use crate::pattern::pattern;

/// The agent's attention fades by this factor with each step.
const FADING: f32 = 0.9;
const ERROR_WORDS: &str = "error Error ERROR failed FAILED Traceback panic Exception warning";
/// How many passages on each side count as nearby.
const NEAR: usize = 3;

#[derive(Clone, Copy, Default)]
pub(super) struct Place {
    /// The relevance to the latest steps of the passage, of its neighbourhood and of its whole part.
    pub relevance: [f32; 3],
    /// The share of nearby lines that tool calls have also quoted.
    pub quoted_nearby: f32,
    pub has_error: bool,
    pub part_bytes: usize,
    pub is_at_top: bool,
    pub is_in_open_request: bool,
    pub is_from_command: bool,
    /// Whether this is the old text of an edit. `is_written` marks the new text.
    pub is_replaced: bool,
    pub is_written: bool,
    pub is_of_file: bool,
    pub file: FileSigns,
}

/// How actively a file is being worked on. Each share is a recency, from 1 for now to 0 for never.
#[derive(Clone, Copy, Default)]
pub(super) struct FileSigns {
    pub touched: f32,
    pub edited: f32,
    /// How recently the user or the model's prose mentioned the file.
    pub spoken_of: f32,
    /// How recently any call or result named the file.
    pub named: f32,
    pub reads: u32,
    pub writes: u32,
    /// Whether the file has been read since it was last changed.
    pub awaits_edit: bool,
}

pub(super) fn places(index: &Index<'_>) -> Vec<Place> {
    let (outline, files) = (&*index.outline, &index.files);
    let file_signs: Vec<FileSigns> = files.all.iter().map(|file| FileSigns::of(file, index)).collect();
    let errors = index.terms_in(ERROR_WORDS);
    let attention: Vec<f32> = index.terms.iter().map(|usage| attention(usage, index.newest_step)).collect();
    let last_typed = outline.remarks.iter().rfind(|remark| remark.content == RemarkRole::Typed).map(|it| it.at.item);
    let actions: FxHashMap<_, usize> = outline
        .actions
        .iter()
        .enumerate()
        .flat_map(|(number, action)| {
            let arguments = action.call.arguments.iter().map(|(_, argument)| argument.at);
            arguments.chain(action.results.iter().map(|(at, _)| *at)).map(move |at| (at, number))
        })
        .collect();

    let mut places = Vec::with_capacity(index.passages.len());
    for part in index.passages.chunk_by(|a, b| a.at == b.at) {
        let Passage { at, source, part_bytes, .. } = part[0];
        let action = actions.get(&at).copied();
        let effect = action.map(|action| outline.actions[action].effect);
        let field = outline.conversation.part(at).and_then(|part| part.field.as_deref()).unwrap_or_default();
        let is_edit = source == Origin::Action && effect == Some(Effect::Writes);
        let is_replaced = is_edit && pattern!(r"(?i)\Aold|\Asearch").is_match(field);
        let own_files = action.iter().flat_map(|&action| &files.of_action[action]).map(|&file| file_signs[file]);
        let file =
            own_files.max_by(|a, b| a.touched.total_cmp(&b.touched)).filter(|_| is_edit || source == Origin::Output);

        let relevance: Vec<f32> =
            part.iter().map(|it| it.terms.iter().map(|&term| attention[term as usize]).sum()).collect();
        let quoted: Vec<f32> = part.iter().map(|passage| quoted_share(passage, index)).collect();
        let mean = |values: &[f32]| values.iter().sum::<f32>() / values.len() as f32;
        let log_mean = |values: &[f32]| (mean(values) + 0.02).ln();
        let whole = log_mean(&relevance);
        places.extend(part.iter().enumerate().map(|(own, passage)| {
            let near = own.saturating_sub(NEAR)..part.len().min(own + NEAR + 1);
            Place {
                relevance: [log_mean(&relevance[own..=own]), log_mean(&relevance[near.clone()]), whole],
                quoted_nearby: if source == Origin::Output { mean(&quoted[near]).sqrt() } else { 0.0 },
                has_error: errors.iter().any(|error| passage.terms.contains(error)),
                part_bytes,
                is_at_top: own < NEAR,
                is_in_open_request: Some(at.item) >= last_typed,
                is_from_command: source == Origin::Output && matches!(effect, Some(Effect::Checks | Effect::Runs)),
                is_replaced,
                is_written: is_edit && !is_replaced,
                is_of_file: file.is_some() && !is_replaced,
                file: file.unwrap_or_default(),
            }
        }));
    }
    places
}

impl FileSigns {
    fn of(file: &FileUse<'_>, index: &Index<'_>) -> Self {
        let recency = |steps: &[usize]| {
            Seen { times: steps.len() as u32, last: steps.last().copied().unwrap_or(0) }.recency(index.newest_step)
        };
        let name = index.name(file.name());
        let named_by = |sources: [Origin; 2]| {
            sources
                .map(|source| name.map_or(0.0, |name| name.by(source).recency(index.newest_step)))
                .into_iter()
                .fold(0.0, f32::max)
        };
        Self {
            touched: recency(&file.reads).max(recency(&file.writes)),
            edited: recency(&file.writes),
            spoken_of: named_by([Origin::User, Origin::Prose]),
            named: named_by([Origin::Action, Origin::Output]),
            reads: file.reads.len() as u32,
            writes: file.writes.len() as u32,
            awaits_edit: file.reads.last() > file.writes.last(),
        }
    }
}

/// How relevant a term is to what the agent and the user wrote recently. Rare terms count most.
fn attention(usage: &TermUse<'_>, newest_step: usize) -> f32 {
    let written = [Origin::Action, Origin::Prose, Origin::User].map(|source| usage.by(source));
    let age = written.iter().filter(|seen| seen.times > 0).map(|seen| newest_step - seen.last).min();
    let weight = if usage.term.class == Class::Word { 0.3 } else { 1.0 };
    age.map_or(0.0, |age| weight * FADING.powi(age.min(200) as i32) / (usage.passages as f32).sqrt())
}

fn quoted_share(passage: &Passage, index: &Index<'_>) -> f32 {
    let lines = passage.terms.iter().map(|&term| &index.terms[term as usize]).filter(|it| it.term.class == Class::Line);
    lines.clone().filter(|line| line.by(Origin::Action).times > 0).count() as f32 / lines.count().max(1) as f32
}
