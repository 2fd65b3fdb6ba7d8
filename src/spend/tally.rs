//! What a run or a session has come to, for the status line and the summary.

use std::collections::HashMap;
use std::sync::Arc;

use pleat_strategies::Tokens;

use super::{JournalLine, Outcome, Purpose, RoundTrip, ToolUse, Totals};
use pleat_engine::{CutMade, MissReason};
use pleat_wire::PlanWindow;
use pleat_wire::hints::RequestKind;
use pleat_wire::prices::Money;
use pleat_wire::time::Millis;
use pleat_wire::tokens::{Section, Sections};

/// Clients name the tools and start the conversations, so the number of each is bounded.
const MAX_TOOLS: usize = 4096;
const MAX_CUTS: usize = 4096;

#[derive(Default)]
pub struct Tally {
    pub totals: Totals,
    pub sections: Sections,
    pub miss_costs: HashMap<MissReason, Money>,
    /// The round-trips that went wrong. One that the user has cancelled is not among them.
    pub failed: u64,
    /// The status of the latest of those, and how it ended.
    pub latest_failure: Option<(u16, Outcome)>,
    /// The requests that a spending limit turned away, which are no round-trips.
    pub denied: u64,
    /// What the latest of them was told.
    pub latest_denial: Option<String>,
    /// When the latest round-trip began.
    pub latest_at: Millis,
    /// The session and the prompt of the main agent's latest call. There is no prompt once the harness has compacted it.
    pub latest_session: Option<String>,
    pub latest_prompt: Option<LatestPrompt>,
    /// The windows of a subscription, by the latest reply that has named any.
    pub plan_windows: Vec<PlanWindow>,
    /// The latest cut of each conversation.
    cuts: HashMap<String, (Millis, CutMade)>,
    /// By name: what carrying it has cost, and how often it was called.
    tools: HashMap<Arc<str>, (Money, u64)>,
}

#[derive(Clone, Copy)]
pub struct LatestPrompt {
    pub tokens: Tokens,
    pub window: Option<Tokens>,
    /// The cut that was in force for it, and when that was made.
    pub cut: Option<(Millis, CutMade)>,
    has_tools: bool,
}

impl Tally {
    pub fn add(&mut self, line: &JournalLine) {
        self.add_trip(&line.trip);
        line.tools.iter().for_each(|tool| self.add_tool(tool));
    }

    pub(super) fn add_trip(&mut self, trip: &RoundTrip) {
        self.totals += Totals::of(trip);
        self.sections += trip.sections;
        self.latest_at = self.latest_at.max(trip.at);
        if let Some(miss) = trip.miss {
            self.miss_costs.entry(miss.reason).or_default().0 += miss.cost.0;
        }
        if !matches!(trip.outcome, Outcome::Completed | Outcome::Abandoned) {
            self.failed += 1;
            self.latest_failure = Some((trip.status, trip.outcome));
        }
        if let Some(cut) = trip.cut {
            if self.cuts.len() == MAX_CUTS {
                self.cuts.clear();
            }
            self.cuts.insert(trip.conversation.clone(), (trip.at, cut));
        }
        if let Some(reading) = &trip.plan_reading {
            self.plan_windows.clone_from(&reading.windows);
        }
        match trip.kind {
            Some(RequestKind::Compaction) if trip.outcome == Outcome::Completed => self.latest_prompt = None,
            Some(RequestKind::Main | RequestKind::Other) | None => self.follow_prompt(trip),
            Some(RequestKind::Compaction | RequestKind::Auxiliary | RequestKind::Subagent | RequestKind::Workflow) => {}
        }
    }

    fn follow_prompt(&mut self, trip: &RoundTrip) {
        let (tokens, has_tools) = (trip.sections.total(), trip.sections[Section::Tools] > 0);
        // Beside an agent's own calls, those without tools are side jobs, such as a title.
        let is_side_job = !has_tools && self.latest_prompt.is_some_and(|latest| latest.has_tools);
        // The provider has not counted a prompt that it refused.
        let is_guess = trip.usage.prompt() == 0 && self.latest_prompt.is_some();
        if trip.purpose == Purpose::Call && tokens > 0 && !is_side_job && !is_guess {
            let cut = self.cuts.get(&trip.conversation).copied().filter(|_| trip.received > tokens);
            self.latest_prompt = Some(LatestPrompt { tokens, window: trip.window, cut, has_tools });
            self.latest_session.clone_from(&trip.session);
        }
    }

    pub fn add_denial(&mut self, message: &str) {
        self.denied += 1;
        self.latest_denial = Some(message.to_owned());
    }

    fn add_tool(&mut self, ToolUse(name, _, cost, calls): &ToolUse) {
        if self.tools.len() < MAX_TOOLS || self.tools.contains_key(name) {
            let (all_cost, all_calls) = self.tools.entry(name.clone()).or_default();
            all_cost.0 += cost.0;
            *all_calls += calls;
        }
    }

    /// The tools that were never called, with what carrying them cost, dearest first.
    pub fn unused_tools(&self) -> Vec<(&str, Money)> {
        let unused = self.tools.iter().filter(|(_, (_, calls))| *calls == 0);
        let mut unused: Vec<_> = unused.map(|(name, (cost, _))| (&**name, *cost)).collect();
        unused.sort_by_key(|&(name, cost)| (std::cmp::Reverse(cost), name));
        unused
    }
}
