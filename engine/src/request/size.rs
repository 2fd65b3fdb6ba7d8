//! A request's size by the provider's count, the room that it has, and whether that makes a cut due.

use std::sync::Arc;

use pleat_strategies::{Budget, Pressure, Role, Tokens};

use super::RequestState;
use crate::memory::Predecessor;
use crate::models::WIRE_BYTES_PER_TOKEN;
use crate::state::{ConversationState, CutKey};

/// The tokens that are reserved for the reply when the request has no output cap.
const DEFAULT_REPLY_TOKENS: Tokens = 4096;
/// With less room than this, the system prompt and the tools alone fill the window.
const MIN_ROOM: Tokens = 64;
/// A harness's own compaction comes late and keeps little. A cut for cost may keep at most this share of the history at
/// which the harness would compact, or it would cost more than that compaction.
const SHARE_OF_HARNESS_ROOM_PERCENT: Tokens = 20;
/// In a shorter prompt, the provider's own formatting tokens distort the ratio of its count to pleat's.
const MIN_TOKENS_FOR_A_RATIO: Tokens = 5000;

impl RequestState {
    /// The smaller of the window and the prompt limit.
    pub fn ceiling(&self) -> Option<Tokens> {
        self.facts.window().into_iter().chain(self.context.prompt_limit()).min()
    }

    /// Whether the system prompt and the tools alone reach the ceiling.
    pub fn no_cut_can_fit(&self) -> bool {
        self.ceiling().is_some_and(|ceiling| self.fixed_size() >= ceiling)
    }

    /// The size of the prefix that this request shares with the previous one as received, by the provider's count.
    pub(crate) fn repeated_size(&self) -> Tokens {
        let Some(predecessor) = &self.predecessor else { return 0 };
        let new = || self.calibration.scaled(self.received.tokens_from(predecessor.shared));
        if predecessor.is_extended() {
            predecessor.state().received_tokens
        } else {
            self.received_size().saturating_sub(new())
        }
    }

    /// Whether counting the request, which the size methods below do on first use, is slow.
    pub fn is_slow_to_count(&self) -> bool {
        self.sent.is_slow_to_count() || self.received.is_slow_to_count()
    }

    /// Counts the request both as received and as sent, so that the size methods are quick afterwards.
    pub fn count(&self) {
        self.sent.sections();
        self.received.sections();
    }

    /// The size of what would be sent now, by the provider's count.
    pub fn size(&self) -> Tokens {
        self.calibration.estimate(self.sent.tokens())
    }

    /// The size of the request as it was received, by the provider's count. Where possible it builds on the previous
    /// request's figure, because the provider counted the omitted text exactly while it was still being sent.
    pub fn received_size(&self) -> Tokens {
        if Arc::ptr_eq(&self.received, &self.sent) {
            return self.size();
        }
        let is_extended = self.predecessor.as_ref().is_some_and(Predecessor::is_extended);
        let previous = self
            .previous_at_same_model()
            .filter(|previous| is_extended && !previous.was_not_taken && previous.anchor.is_some());
        let scaled = |tokens| self.calibration.scaled(tokens);
        match previous {
            Some(previous) if previous.is_extended_by(&self.sent) && previous.cut == self.cut_key() => {
                (previous.received_tokens + self.size()).saturating_sub(previous.sent_tokens)
            }
            Some(previous) if self.harness_change(previous).is_none() => {
                previous.received_tokens + scaled(self.received.tokens_from(previous.items))
            }
            // This model never saw the omitted text, so scale it by the ratio that the model showed for the rest.
            _ if self.previous_at_same_model().is_none() && self.sent.tokens() >= MIN_TOKENS_FOR_A_RATIO => {
                self.received.tokens().saturating_mul(self.size()) / self.sent.tokens()
            }
            _ => (self.size() + scaled(self.received.tokens())).saturating_sub(scaled(self.sent.tokens())),
        }
    }

    pub(crate) fn size_at_most(&self) -> Tokens {
        self.calibration.estimate(self.sent.tokens_at_most())
    }

    /// The size of the system prompt and the tools, by the provider's count.
    pub fn fixed_size(&self) -> Tokens {
        self.calibration.scaled(self.received.fixed_tokens())
    }

    /// What the trigger needs to know about a prompt of this size.
    pub(crate) fn pressure(&self, size: Tokens) -> Pressure {
        let mut pressure = Pressure::default();
        pressure.history = size.saturating_sub(self.fixed_size());
        pressure.thresholds = self.context.thresholds;
        if let Some((most, size)) = pressure.thresholds.most_kept.as_mut().zip(self.harness_compacts_at()) {
            let share = size.saturating_sub(self.fixed_size()) * SHARE_OF_HARNESS_ROOM_PERCENT / 100;
            *most = share.max(self.context.thresholds.keep).min(*most);
        }
        pressure.room = self.room(|reserve| reserve);
        pressure.stays = self.previous_state().map_or(0, |previous| previous.stays);
        pressure.carried = self.carried();
        pressure.cache = self.facts.prices("", size).and_then(|prices| prices.cache_terms()).unwrap_or_default();
        pressure.cache_expired = self.is_cache_cold();
        self.found_to_stay.map_or(pressure, |stays| pressure.knowing_what_stays(stays))
    }

    /// See [`Pressure::carried`]. The sum goes on across a change of model, because a harness may alternate between two.
    fn carried(&self) -> Tokens {
        let covers = |cut: Option<CutKey>| cut.map_or(0, |cut| cut.covers);
        let has_no_later_cut = |previous: &&ConversationState| covers(self.cut_key()) <= covers(previous.cut);
        let previous = match self.previous_at_same_model() {
            Some(_) => self.previous_if_same_cut(),
            None => self.predecessor.as_ref().filter(|it| it.advances).map(Predecessor::state).filter(has_no_later_cut),
        };
        previous.map_or(0, |previous| previous.carried)
    }

    /// The prompt size at which the harness would compact its history without pleat.
    pub(crate) fn harness_compacts_at(&self) -> Option<Tokens> {
        self.context.harness_compaction?.at.into_iter().chain(self.facts.window()).min()
    }

    /// The size of the last reply, which may be several items, and of everything after it. It is 0 before the first
    /// reply.
    pub(crate) fn newest_step_size(&self) -> Tokens {
        let items = self.received.items();
        let Some(last_reply) = items.iter().rposition(|entry| entry.role == Role::Assistant) else { return 0 };
        let before_reply = items[..last_reply].iter().rposition(|entry| entry.role != Role::Assistant);
        self.calibration.scaled(self.received.tokens_from(before_reply.map_or(0, |index| index + 1)))
    }

    /// Returns the budget of the cut that is due at this size, if any. A cut is due if the trigger says so, or if a
    /// rewrite has lost a cut that came from another model.
    pub(crate) fn due(&self, size: Tokens) -> Option<Budget> {
        let (trigger, pressure) = (self.context.trigger, self.pressure(size));
        let lost =
            self.size_under_lost_cut.filter(|&then| size > then).map(|then| then.saturating_sub(self.fixed_size()));
        let again = lost.map(|history| (history, trigger.budget(&pressure)));
        again.map(|(history, usual)| Budget::new(usual.target.min(history), usual.limit)).or(trigger.due(&pressure))
    }

    /// Returns the trigger's budget with the hard limit filled in. If the request has no output cap, the reserve for
    /// the reply is a guess, and only a quarter of it is enforced so that the user's words are not shortened for it. If
    /// nothing can fit, there is no limit, and the provider decides.
    pub(crate) fn with_limit(&self, budget: Budget) -> Budget {
        let has_cap = self.received.options.cap.is_some();
        match self.room(|reserve| if has_cap { reserve } else { reserve / 4 }) {
            Some(room) if room >= MIN_ROOM => Budget::new(budget.target, room - room / 100),
            _ => Budget::new(budget.target, Tokens::from(u32::MAX)),
        }
    }

    pub(crate) fn room(&self, reserved: impl Fn(Tokens) -> Tokens) -> Option<Tokens> {
        let fixed = self.fixed_size();
        let in_window = self.facts.window().map(|window| {
            let free = window.saturating_sub(fixed);
            let cap = self.received.options.cap.as_ref().map_or(DEFAULT_REPLY_TOKENS, |cap| cap.tokens);
            free - reserved(cap.saturating_sub(self.facts.room_for_reply()).min(window / 4).min(free / 2))
        });
        let others = [self.context.prompt_limit(), self.facts.max_bytes.map(|bytes| bytes / WIRE_BYTES_PER_TOKEN)];
        others.into_iter().flatten().map(|tokens| tokens.saturating_sub(fixed)).chain(in_window).min()
    }

    pub(crate) fn fits(&self, size: Tokens, budget: Budget) -> bool {
        size.saturating_sub(self.fixed_size()) <= budget.limit
    }
}
