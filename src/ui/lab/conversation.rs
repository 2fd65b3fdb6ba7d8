//! One conversation on the lab's page. Its charts and text are compressed, and the browser unpacks them when it is
//! chosen.

use std::collections::HashMap;
use std::io::Write;
use std::ops::Range;

use base64::Engine;
use minijinja::{Value, context};
use pleat_engine::recall::call_title;
use pleat_strategies::{Conversation, Kind, Piece};
use pleat_wire::numbers::grouped;
use serde::Serialize;
use serde_json::json;
use strum::VariantArray;

use crate::lab::{CutAt, Run, Script, StepOutcome, StepStatus};
use crate::ui::chart::{Bar, Chart};
use crate::ui::{markup, render};
use pleat_wire::tokens::Section;

/// How many characters of a reply without tool calls are shown as its action.
const MAX_ACTION: usize = 200;
/// The markup is split at this string, so that each turn is stored once. Most turns look the same under every cut.
const TURN_START: &str = "<div class=\"turn ";

#[derive(Serialize)]
pub struct LabConversation {
    name: String,
    /// The number of cuts under each setting. `faults` holds a label for each setting that went wrong.
    pub(super) cuts: Vec<usize>,
    faults: Vec<&'static str>,
    /// The conversation's data, as gzipped JSON in base64.
    packed: String,
}

#[derive(Default)]
struct Fragments {
    all: Vec<String>,
    numbers: HashMap<String, usize>,
}

impl LabConversation {
    pub fn new(script: &Script, runs: &[Run]) -> anyhow::Result<Self> {
        let conversation = script.whole.conversation();
        let mut fragments = Fragments::default();
        let mut shown = Vec::new();
        for run in runs {
            let mut cuts = Vec::new();
            for cut in &run.cuts {
                cuts.push(json!({"name": name_of(cut), "history": fragments.add(&history(&conversation, cut)?)}));
            }
            shown.push(json!({"steps": steps(&conversation, run)?, "cuts": cuts}));
        }
        let data = json!({"runs": shown, "fragments": fragments.all, "separator": TURN_START});
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
        gzip.write_all(data.to_string().as_bytes())?;
        Ok(Self {
            name: script.name.clone(),
            cuts: runs.iter().map(|run| run.cuts.len()).collect(),
            faults: runs.iter().map(fault_of).collect(),
            packed: base64::prelude::BASE64_STANDARD.encode(gzip.finish()?),
        })
    }
}

fn fault_of(run: &Run) -> &'static str {
    let has = |fate: StepStatus| run.steps.iter().any(|step| step.fate == fate);
    match (has(StepStatus::Failed), has(StepStatus::Fallback)) {
        (true, _) => "failed",
        (false, true) => "under a fallback",
        (false, false) => "",
    }
}

/// Renders a run's chart and its list of starved steps.
fn steps(conversation: &Conversation<'_>, run: &Run) -> anyhow::Result<String> {
    let first = run.steps.first().map_or(1, |step| step.number);
    let cut_in_force = |step: &StepOutcome| run.cuts.iter().rposition(|cut| cut.step <= step.number);
    let bars = run.steps.iter().map(|step| bar(step, cut_in_force(step))).collect();
    let chart = Chart::by_section("The prompt of each round-trip, by section", bars, first, run.window);
    let starved = |step: &StepOutcome| {
        let actions = actions(conversation, step.reply.clone());
        context! { number => step.number, missing => step.missing, cut => cut_in_force(step), actions }
    };
    let values = context! {
        chart => chart.render()?,
        sections => Section::VARIANTS.iter().map(|section| section.name()).collect::<Vec<_>>(),
        figures => run.score.figures(),
        faults => run.score.figures().faults(),
        reasons => run.fault_reasons().collect::<Vec<_>>(),
        starved => run.steps.iter().filter(|step| is_starved(step)).map(starved).collect::<Vec<_>>(),
    };
    render("lab_run.html", values)
}

/// The titles of a reply's calls, or else the start of its text.
fn actions(conversation: &Conversation<'_>, reply: Range<usize>) -> Vec<String> {
    let of_kind = |kind: Kind| conversation.parts(reply.clone()).filter(move |(_, part)| part.kind == kind);
    let calls: Vec<String> =
        of_kind(Kind::Call).map(|(at, _)| Piece::join(&call_title(conversation, at), conversation)).collect();
    let start = |text: &str| text.trim().chars().take(MAX_ACTION).collect();
    if calls.is_empty() { of_kind(Kind::Text).take(1).map(|(_, part)| start(&part.text)).collect() } else { calls }
}

fn is_starved(step: &StepOutcome) -> bool {
    step.fate == StepStatus::Served && !step.missing.is_empty()
}

fn bar(step: &StepOutcome, cut_in_force: Option<usize>) -> Bar {
    let marks = [(step.makes_cut, "cut"), (is_starved(step), "starved"), (step.fate != StepStatus::Served, "failed")];
    let marks: Vec<&str> = marks.into_iter().filter_map(|(applies, mark)| applies.then_some(mark)).collect();
    let words = |mark: &&'static str| {
        if step.fate == StepStatus::Fallback && *mark == "failed" { "under a fallback" } else { *mark }
    };
    let remarks: String = marks.iter().map(|mark| format!(", {}", words(mark))).collect();
    let title = format!("#{}: {} tokens{remarks}", step.number, grouped(step.sections.total()));
    let place = if is_starved(step) { format!("step-{}", step.number) } else { "history".to_owned() };
    let link = cut_in_force.map(|cut| format!("#cut={cut}&at={place}"));
    Bar { title, marks, link, ..Bar::of_sections(&step.sections) }
}

fn name_of(cut: &CutAt) -> String {
    let maker = if cut.fallback.is_some() { ", by the fallback strategy" } else { "" };
    let fate = if cut.has_failed { ", which did not fit" } else { "" };
    format!("Step {}: cut to {} tokens{maker}{fate}", cut.step, grouped(cut.after))
}

fn history(whole: &Conversation<'_>, cut: &CutAt) -> anyhow::Result<String> {
    let then = Conversation::new(whole.items.iter().take(cut.items).copied());
    let marked = Value::from_serialize(markup::mark_up(&then, &cut.plan, 1.0));
    render(
        "lab_cut.html",
        context! { history => context! { received => cut.received, sent => cut.after, has_failed => cut.has_failed, ..marked } },
    )
}

impl Fragments {
    /// Stores the fragments of `markup`, and returns their numbers.
    fn add(&mut self, markup: &str) -> Vec<usize> {
        let number = |fragment: &str| {
            *self.numbers.entry(fragment.to_owned()).or_insert_with(|| {
                self.all.push(fragment.to_owned());
                self.all.len() - 1
            })
        };
        markup.split(TURN_START).map(number).collect()
    }
}
