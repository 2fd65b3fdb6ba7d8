//! Estimates what a round-trip would have used without pleat, and under the cost trigger. The savings in reports come
//! from these estimates, which use only the sizes of requests and the pauses between them.

mod cost_trigger;
mod harness_alone;
mod resizing;

pub use cost_trigger::rereading;

use pleat_strategies::Tokens;
use pleat_wire::{Reply, Usage};

use crate::memory::Memory;
use crate::state::CostSimulation;
use crate::{OutgoingBody, RequestState};
use cost_trigger::UnderCostTrigger;
use harness_alone::HarnessAlone;

#[derive(Debug, Clone, Copy, Default)]
pub struct Alternatives {
    /// The usage that the request would have had without pleat, where that differs.
    pub without_pleat: Option<Usage>,
    /// The usage of the summary that the harness, without pleat, would have asked for before this request.
    pub spared_summary: Option<Usage>,
    /// Without pleat, the request would have overflowed the window, and this harness cannot compact by itself.
    pub is_beyond_window: bool,
    /// The usage that the request would have had under the cost trigger, where that differs.
    pub under_cost_trigger: Option<Usage>,
    /// Set if the harness has just compacted but would not have needed to under the cost trigger. It holds the
    /// simulated usage of the request for that summary, which is then taken back.
    pub needless_summary: Option<Usage>,
}

/// The two simulations of one request: without pleat, and under the cost trigger.
pub(crate) struct Simulations {
    alone: HarnessAlone,
    for_cost: Option<UnderCostTrigger>,
}

impl Simulations {
    pub fn of(request: &RequestState, memory: &Memory) -> Self {
        Self { alone: HarnessAlone::of(request), for_cost: UnderCostTrigger::of(request, memory) }
    }

    pub fn alternatives(&self, request: &RequestState, outgoing: &OutgoingBody, reply: &Reply) -> Alternatives {
        let is_beyond_window = HarnessAlone::is_beyond_window(request);
        let Some(usage) = reply.usage else { return Alternatives { is_beyond_window, ..Alternatives::default() } };
        Alternatives {
            without_pleat: self.alone.usage(request, outgoing, usage).filter(|_| !is_beyond_window),
            spared_summary: self.alone.summary_usage(request, outgoing, usage),
            is_beyond_window,
            under_cost_trigger: self.for_cost.as_ref().and_then(|it| it.usage(request, usage)),
            needless_summary: self.for_cost.as_ref().and_then(|it| it.needless_summary),
        }
    }

    /// Remembers a reply that may be the harness's own summary. Only the next request can show whether it was one.
    pub fn watch_for_compaction(&self, request: &RequestState, memory: &Memory, reply: &Reply) {
        self.for_cost.iter().for_each(|simulation| simulation.watch_for_compaction(request, memory, reply));
    }

    /// This method and the next return the state that the simulations need for the conversation's next request.
    pub fn compacted(&self) -> Tokens {
        self.alone.compacted
    }

    pub fn under_cost_trigger(&self) -> CostSimulation {
        self.for_cost.as_ref().map(|simulation| simulation.next).unwrap_or_default()
    }
}
