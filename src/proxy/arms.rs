//! Assigns a conversation to an arm of the A/B test in `[split]`, and keeps it there when the weights change.

use std::sync::Arc;

use pleat_strategies::Trigger;

use crate::store::Store;
use crate::strategy::{Arm, Split};
use pleat_engine::{Context, arm_key, lookup_in_arm};
use pleat_wire::cache::{self, Cache};
use pleat_wire::prompt::{Digest, Prompt};

const MAX_REMEMBERED: u64 = 100_000;
/// Stands for the arm of a conversation that began before the split, and so takes no part in it.
const NO_ARM: &str = "";

/// The name of each recent conversation's arm.
pub struct Arms(Cache<Digest, Arc<str>>);

impl Default for Arms {
    fn default() -> Self {
        Self(cache::of_count(MAX_REMEMBERED))
    }
}

impl Arms {
    pub async fn assign(&self, store: &Store, split: &Split, request: &Prompt, context: &mut Context) {
        let key = arm_key(context, request);
        let known = match self.0.get(&key) {
            None => stored_arm(store, split, request, context).await,
            remembered => remembered,
        };
        if known.as_deref() == Some(NO_ARM) {
            return self.0.insert(key, NO_ARM.into());
        }
        let kept = split.arms.iter().find(|arm| Some(&arm.name) == known.as_ref());
        let Some(Arm { name, strategy, .. }) = kept.or_else(|| split.draw(key)) else { return };
        self.0.insert(key, name.clone());
        context.experiment = Some(name.clone());
        match strategy {
            Some(strategy) => context.strategy = strategy.clone(),
            None => context.trigger = Trigger::Off,
        }
    }
}

/// Finds the arm that a conversation was in before a restart. Each arm stores its states under its own keys, so the
/// store is asked once for each arm.
async fn stored_arm(store: &Store, split: &Split, request: &Prompt, context: &Context) -> Option<Arc<str>> {
    for name in split.arms.iter().map(|arm| arm.name.clone()).chain([NO_ARM.into()]) {
        let stored = store.find(&lookup_in_arm(context, request, &name)?).await.ok()?;
        if stored.states.iter().any(|state| state.is_of_session(context.session.as_deref())) {
            return Some(name);
        }
    }
    None
}
