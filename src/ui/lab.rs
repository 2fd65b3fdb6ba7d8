//! The page of `pleat compare --html`. Each conversation's charts and text are packed, and unpacked when it is chosen.

use std::io::Write;

use base64::Engine;
use minijinja::{Value, context};
use serde_json::json;
use strum::VariantArray;

use super::chart::{Bar, Chart, axis, trimmed};
use crate::lab::{Run, Score, Script, Setting};
use crate::spend::grouped;
use crate::tokens::Section;

const SCRIPT: &str = include_str!("assets/lab.js");

#[derive(serde::Serialize)]
pub struct LabConversation {
    name: String,
    cuts: usize,
    /// JSON, in gzip, in base64.
    packed: String,
}

pub struct LabReport<'a> {
    pub settings: &'a [Setting],
    pub totals: &'a [Score],
    pub conversations: Vec<LabConversation>,
}

impl LabConversation {
    pub fn new(script: &Script, settings: &[Setting], runs: &[Run]) -> anyhow::Result<Self> {
        let shown = settings.iter().zip(runs).map(|(setting, run)| {
            let bars = run.prompts.iter().enumerate().map(|(step, sections)| Bar {
                title: format!("#{}: {} tokens", step + 1, grouped(sections.total())),
                mark: run.cuts.iter().any(|cut| cut.step == step).then_some("cut"),
                ..Bar::of_sections(sections)
            });
            let chart =
                Chart::by_section("The prompt of each round-trip, by section", bars.collect(), 1, setting.window)
                    .render()?;
            Ok(json!({"chart": chart.to_string(), "cuts": run.cuts}))
        });
        let data =
            json!({"runs": shown.collect::<anyhow::Result<Vec<_>>>()?, "items": script.whole.conversation().items});
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
        gzip.write_all(data.to_string().as_bytes())?;
        let cuts = runs.iter().map(|run| run.cuts.len()).sum();
        Ok(Self { name: script.name.clone(), cuts, packed: base64::prelude::BASE64_STANDARD.encode(gzip.finish()?) })
    }
}

impl LabReport<'_> {
    pub fn render(self) -> anyhow::Result<String> {
        let figures: Vec<_> = self.totals.iter().map(Score::figures).collect();
        let (right, across) = axis(figures.iter().map(|it| it.cost * 1.05).fold(0.0, f64::max));
        let (top, up) = axis(figures.iter().map(|it| it.starved * 105.0).fold(1.0, f64::max));
        let ticks = |ticks: Vec<f64>, end: f64, unit: &str| -> Vec<Value> {
            ticks
                .into_iter()
                .map(|tick| context! { percent => tick / end * 100.0, text => trimmed(tick) + unit })
                .collect()
        };
        let rows = self.settings.iter().zip(&figures).map(|(setting, it)| {
            let colour = self.settings.iter().position(|other| other.label == setting.label).map(|first| {
                self.settings[..first].chunk_by(|a, b| a.label == b.label).count() % 6
            });
            context! { name => setting.name(), figures => it, colour, x => it.cost / right * 100.0, y => it.starved * 100.0 / top * 100.0 }
        });
        let values = context! {
            rows => rows.collect::<Vec<_>>(),
            across => ticks(across, right, ""),
            up => ticks(up, top, "%"),
            sections => Section::VARIANTS.iter().map(|section| section.name()).collect::<Vec<_>>(),
            first => self.conversations.iter().position(|it| it.cuts > 2 * self.settings.len()).unwrap_or(0),
            conversations => self.conversations,
            script => Value::from_safe_string(SCRIPT.to_owned()),
        };
        super::render("lab.html", values)
    }
}
