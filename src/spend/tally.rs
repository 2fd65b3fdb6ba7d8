//! Running totals of a run or a session, for the status line and the exit summary.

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
    /// The number of round-trips that failed. One that the user cancelled does not count.
    pub failed: u64,
    /// The status and the outcome of the latest failure.
    pub latest_failure: Option<(u16, Outcome)>,
    /// The number of requests that a spending limit denied.
    pub denied: u64,
    /// The message of the latest denial.
    pub latest_denial: Option<String>,
    /// When the latest round-trip began.
    pub latest_at: Millis,
    /// The session and the prompt of the main agent's latest call. The prompt is `None` after the harness has compacted
    /// it.
    pub latest_session: Option<String>,
    pub latest_prompt: Option<LatestPrompt>,
    /// A subscription's windows, from the latest reply that reported any.
    pub plan_windows: Vec<PlanWindow>,
    /// The latest cut of each conversation.
    cuts: HashMap<String, (Millis, CutMade)>,
    /// For each tool: what sending its definition has cost, and how often it was called.
    tools: HashMap<Arc<str>, (Money, u64)>,
}

#[derive(Clone, Copy)]
pub struct LatestPrompt {
    pub tokens: Tokens,
    pub window: Option<Tokens>,
    /// The cut that was in force, and when it was made.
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
        // Once an agent has used tools, a call without them is a side job, such as writing a title.
        let is_side_job = !has_tools && self.latest_prompt.is_some_and(|latest| latest.has_tools);
        // The size of a refused prompt is only pleat's estimate.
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

    /// The tools that were never called, with what sending them cost, costliest first.
    pub fn unused_tools(&self) -> Vec<(&str, Money)> {
        let unused = self.tools.iter().filter(|(_, (_, calls))| *calls == 0);
        let mut unused: Vec<_> = unused.map(|(name, (cost, _))| (&**name, *cost)).collect();
        unused.sort_by_key(|&(name, cost)| (std::cmp::Reverse(cost), name));
        unused
    }
}
