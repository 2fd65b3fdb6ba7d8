//! Rewrites the JSON that earlier releases stored, once, so that the rest of pleat reads only today's formats.

use std::collections::BTreeMap;

use pleat_engine::Cut;
use pleat_engine::models::{Learned, Lesson, LessonEvidence, LessonScope, Subject};
use pleat_strategies::{Piece, Tokens};
use pleat_wire::time::Millis;
use serde::Deserialize;

use super::error::Result;
use super::session::Session;

/// The lessons of a model as schema 1 stored them, without their evidence.
#[derive(Deserialize)]
struct OldLessons {
    /// The windows that were learned, by set of beta headers.
    windows: BTreeMap<String, OldWindow>,
    #[serde(default)]
    reasoning_is_bound: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct OldWindow {
    window: Option<DatedLimit>,
    largest_accepted: Tokens,
}

#[derive(Deserialize)]
struct DatedLimit {
    value: Tokens,
    at: Millis,
}

/// Upgrades stored cuts and lessons. Rows that are up to date are left alone, so this can be repeated.
pub(super) async fn rewrite_old_rows(session: &mut Session, now: Millis) -> Result<()> {
    let old_cuts = r#"SELECT origin, generation, body FROM cuts
                      WHERE body LIKE '{"format":1,%' OR body LIKE '{"format":2,%'"#;
    for row in session.query(old_cuts, &[]).await? {
        let Some(body) = upgraded_cut(&row.get::<String>(2)?) else { continue };
        let values = [row.get::<String>(0)?.into(), row.get::<i64>(1)?.into(), body.into()];
        session.query("UPDATE cuts SET body = $3 WHERE origin = $1 AND generation = $2", &values).await?;
    }
    for row in session.query("SELECT model, body FROM facts", &[]).await? {
        let Some(body) = upgraded_lessons(&row.get::<String>(1)?, now) else { continue };
        let values = [row.get::<String>(0)?.into(), body.into()];
        session.query("UPDATE facts SET body = $2 WHERE model = $1", &values).await?;
    }
    Ok(())
}

/// Rewrites a cut in the current format. In format 1 a plan's notes were assistant messages, and format 2 stored their
/// side. Now they are always on the user's side.
fn upgraded_cut(body: &str) -> Option<String> {
    const USER_SIDE: &str = r#","notes":"user""#;
    const ASSISTANT_SIDE: &str = r#","notes":"assistant""#;
    // A JSON string cannot hold a bare quotation mark, so these match nothing but the field.
    let fields = body.split_once(',')?.1.replace(USER_SIDE, "").replace(ASSISTANT_SIDE, "");
    let mut cut = Cut::parse(&format!(r#"{{"format":3,{fields}"#))?;
    if !body.contains(USER_SIDE) {
        leave_summary_with_assistant(&mut cut);
    }
    serde_json::to_string(&cut).ok()
}

/// Keeps a summary on the assistant's side. It retells tool output, which must not gain the user's authority.
fn leave_summary_with_assistant(cut: &mut Cut) {
    let Some(summary) = &cut.summary else { return };
    for gap in &mut cut.plan.gaps {
        let holds_summary = |piece: &mut Piece| matches!(piece, Piece::Literal(text) if text.contains(&summary.text));
        if let Some(Piece::Literal(text)) = gap.note.extract_if(.., holds_summary).next() {
            let turn = serde_json::json!({"gap": gap.from, "text": text, "fence": ""});
            cut.plan.summary = serde_json::from_value(turn).ok();
        }
    }
}

/// Keeps the old lessons that contradict nothing, because stored cuts depend on them. Any other is learned again from
/// one refusal.
fn upgraded_lessons(body: &str, now: Millis) -> Option<String> {
    let old: OldLessons = serde_json::from_str(body).ok()?;
    let mut learned: Learned = serde_json::from_str(body).ok()?;
    let stated_window = learned.listed.window;
    let unrecorded = |subject, betas: &str, limit: u64, at| Lesson {
        subject,
        limit,
        sign: LessonEvidence::Unrecorded,
        sent: limit + 1,
        is_confirmed: true,
        is_void: false,
        stated_window,
        betas: betas.to_owned(),
        client: String::new(),
        conversation: String::new(),
        at,
    };
    for (betas, OldWindow { window, largest_accepted }) in &old.windows {
        let Some(window) = window else { continue };
        learned.lessons.accept(Subject::Window, betas, *largest_accepted, window.at);
        let lesson = unrecorded(Subject::Window, betas, window.value, window.at);
        if learned.lessons.reach(&lesson, now) == LessonScope::Everyone {
            learned.lessons.add(lesson);
        }
    }
    if old.reasoning_is_bound {
        learned.lessons.add(unrecorded(Subject::BoundReasoning, "", 0, now));
    }
    serde_json::to_string(&learned).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn old_cut(format: u32, side: &str) -> String {
        format!(
            r#"{{"format":{format},"conversation":"c","origin":{},"generation":1,"covers":6,"prefix":2,"ceiling":null,
            "plan":{{"gaps":[{{"from":1,"to":5,"note":["[pleat: summary]\nIt works.",",\"notes\":\"user\""]}}],"edits":[]{side}}},
            "unreasoned":[],"summary":{{"text":"It works.","covers":5}}}}"#,
            u128::MAX
        )
    }

    #[test]
    fn a_summary_that_the_assistant_said_does_not_move_to_the_user() {
        for body in [old_cut(1, ""), old_cut(2, r#","notes":"assistant""#)] {
            let plan = Cut::parse(&upgraded_cut(&body).unwrap()).unwrap().plan;
            assert_eq!(plan.summary.unwrap().text, "[pleat: summary]\nIt works.");
            assert_eq!(plan.gaps[0].note, [Piece::from(r#","notes":"user""#)]);
        }
    }

    #[test]
    fn a_cut_on_the_user_s_side_keeps_its_plan_and_its_keys() {
        let body = upgraded_cut(&old_cut(2, r#","notes":"user""#)).unwrap();
        let plan = Cut::parse(&body).unwrap().plan;
        assert!(plan.summary.is_none() && plan.gaps[0].note.len() == 2 && body.contains(&u128::MAX.to_string()));
    }
}
