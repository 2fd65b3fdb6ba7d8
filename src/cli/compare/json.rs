//! The output of `--json` and `--steps`.

use serde::Serialize;
use serde_json::{Value, json};

use super::{Comparison, Findings, Replayed};
use crate::lab::{Run, SavedConversation, Setting, StepOutcome};
use crate::runtime::timestamp;
use pleat_wire::prices::Money;

pub(super) fn results(findings: &Findings<'_>) -> String {
    let Findings { comparison: Comparison { corpus, settings, bench, .. }, replayed, totals, live } = findings;
    let result = |(index, setting): (usize, &Setting)| {
        let conversations = replayed.iter().map(|it| {
            let head = json!({"name": it.saved.name, "path": it.saved.path.display().to_string(), "faults": it.fault_reasons[index]});
            joined(head, it.scores[index].figures())
        });
        let rest = json!({
            "on_frontier": totals[index].is_on_frontier(totals),
            "live": live.as_ref().map(|live| &live.figures[index]),
            "conversations": conversations.collect::<Value>(),
        });
        joined(joined(setting.to_json(), &totals[index]), rest)
    };
    let live = live.as_ref().map(|live| {
        json!({
            "address": live.address,
            "calls": live.account.calls,
            "cached": live.account.cached,
            "refused": live.account.refusals,
            "usd": live.account.cost.usd(),
            "stopped_at_max_usd": live.account.is_out_of_money,
        })
    });
    let behind_pleat = |it: &Replayed<'_>| {
        Some(
            json!({"name": it.saved.name, "path": it.saved.path.display().to_string(), "steps_left_out": it.steps_owed_to_pleat?}),
        )
    };
    let all = json!({
        "results": settings.iter().enumerate().map(result).collect::<Value>(),
        "skipped": corpus.skipped,
        "torn": corpus.torn,
        "recorded_behind_pleat": replayed.iter().filter_map(behind_pleat).collect::<Value>(),
        "repeated_steps": corpus.repeated_steps,
        "unpriced_models": bench.unpriced_models(),
        "uses_default_prices": bench.has_priced_unnamed_model() || !bench.unpriced_models().is_empty(),
        "live": live,
    });
    format!("{all:#}\n")
}

pub(super) fn step_lines(saved: &SavedConversation, setting: &Setting, run: &Run) -> String {
    let line = |step: &StepOutcome| {
        let own = json!({
            "window": run.window,
            "conversation": saved.name,
            "path": saved.path.display().to_string(),
            "step": step.number,
            "at": step.at.map(|at| timestamp(at).to_string()),
            "model": Some(&step.model).filter(|name| !name.is_empty()),
            "outcome": step.fate,
            "cut": step.makes_cut,
            "received": step.received,
            "sent": step.usage.prompt(),
            "cached": step.usage.cache_read,
            "output": step.usage.output,
            "usd": step.cost.usd(),
            "uncut_usd": step.uncut_cost.usd(),
            "recorded_usd": step.recorded_cost.map(Money::usd),
            "starved": !step.missing.is_empty(),
            "missing": step.missing,
            "lost_instructions": step.lost_instructions,
        });
        format!("{}\n", joined(setting.to_json(), own))
    };
    run.steps.iter().map(line).collect()
}

/// Merges two JSON objects. A field of `more` replaces one of the same name in `head`.
fn joined(mut head: Value, more: impl Serialize) -> Value {
    if let (Some(head), Value::Object(more)) = (head.as_object_mut(), json!(more)) {
        head.extend(more);
    }
    head
}
