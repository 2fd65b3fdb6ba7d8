//! The requests that the engine makes of its caller, and their answers.

use std::time::Duration;

use pleat_strategies::{Plan, Tokens};

use crate::cut::{Cut, CutRow};
use crate::cutting::{PlanFault, PlanJob};
use crate::state::ConversationState;
use crate::{Fallback, Opening, SummaryNeed};
use pleat_wire::prompt::Digest;

pub enum Need {
    /// Answered by [`Answer::Stored`].
    Lookup(Lookup),
    /// Asks for the conversations that opened with the request that has this key. Answered by [`Answer::Openings`].
    Openings(Digest),
    /// Answered by [`Answer::Saved`].
    Save(CutRow),
    /// Asks the caller to run a strategy, which may be an external program. Answered by [`Answer::Plan`].
    Plan(PlanJob),
    /// Asks for a summary. The result goes to the [`PendingSummary`](crate::PendingSummary) and not into an answer,
    /// because it can arrive after the request has ended.
    Summary(SummaryNeed),
}

pub enum Answer {
    /// Nothing was asked, or the need could not be met. The engine continues without it.
    Nothing,
    Stored(Box<Stored>),
    Openings(Vec<Opening>),
    /// The JSON of the cut that is now stored under the row's key. It is another cut if that one was stored first.
    Saved(String),
    Plan(Result<Plan, PlanFault>),
}

/// A query for stored cuts and states. In each list of keys, the last keys have priority.
#[derive(Default)]
pub struct Lookup {
    /// Among cuts with the same key, the highest generation comes first, and then the oldest.
    pub cut_keys: Vec<Digest>,
    pub state_keys: [Vec<Digest>; 2],
    /// Cuts that were made for a window smaller than this are skipped.
    pub ceiling: Tokens,
    /// How long to wait first, so that another replica can finish saving its state.
    pub delay: Duration,
}

#[derive(Default)]
pub struct Stored {
    pub cuts: Vec<Cut>,
    pub states: Vec<ConversationState>,
}

impl Lookup {
    /// The most cuts in an answer, and the most states for each list of keys.
    pub const MAX_CUTS: usize = 4;
    pub const MAX_STATES: [usize; 2] = [4, 6];
}

impl Need {
    /// Answers the need without a store or a model, as the lab and the tests do.
    pub fn meet_offline(self) -> Answer {
        match self {
            Self::Lookup(_) | Self::Openings(_) | Self::Save(_) => Answer::Nothing,
            Self::Plan(job) => Answer::Plan(job.run()),
            Self::Summary(need) => {
                need.pending.finish(Err(Fallback::SummaryFailed));
                Answer::Nothing
            }
        }
    }
}
