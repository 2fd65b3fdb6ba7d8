use std::ops::Range;

use crate::{Budget, Conversation, Draft, Failure, Kind, Plan, Role, Strategy, Tokens, Truncate};

/// `summarize`: replaces old steps with a summary that a model writes.
#[derive(Debug, Clone, Copy)]
pub struct Summarize;

/// A request for a summary, which the proxy fulfils by calling a model.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct SummaryRequest {
    /// The number of items that the new summary will [cover](crate::Summary::covers).
    pub covers: usize,
    /// The summary to build on.
    pub previous: Option<String>,
    /// The history since the previous summary, as a transcript with one entry for each part.
    pub transcript: Vec<String>,
    pub tokens: Tokens,
}

impl Strategy for Summarize {
    fn plan(&self, conversation: &Conversation<'_>, budget: Budget) -> Result<Plan, Failure> {
        Truncate.plan(conversation, budget)
    }

    fn wants_summary(&self, conversation: &Conversation<'_>, budget: Budget) -> Option<SummaryRequest> {
        // The summary is requested early, so it covers extra steps to allow for the history's growth until the cut.
        let mut draft = Draft::new(conversation, Budget { target: budget.target / 2, ..budget });
        draft.drop_oldest();
        let last = draft.old_steps().rfind(|&step| draft.is_dropped(step))?;
        let covers = draft.outline.steps[last].items.end;
        let from = conversation.summary.map_or(0, |summary| summary.covers);
        (covers > from).then(|| SummaryRequest {
            covers,
            previous: conversation.summary.map(|summary| summary.text.clone()),
            transcript: transcript(conversation, from..covers),
            tokens: (budget.target / 5).min(conversation.tuning.summary),
        })
    }
}

fn transcript(conversation: &Conversation<'_>, items: Range<usize>) -> Vec<String> {
    let entries =
        conversation.parts(items).filter(|(_, part)| !part.text.trim().is_empty()).filter_map(|(at, part)| {
            let speaker = match (conversation.items[at.item].role, part.kind) {
                (Role::System, _) | (_, Kind::Opaque) => return None,
                (_, Kind::Call) => "Agent calls",
                (_, Kind::Argument) => "with",
                (_, Kind::Result) => "Result",
                (_, Kind::Attachment) => "Attached",
                (Role::Assistant, _) => "Agent",
                _ => "User",
            };
            Some(format!("{speaker}: {}\n", part.text.trim_end()))
        });
    entries.collect()
}
