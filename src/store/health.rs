//! Counts and logs the store's faults, and decides whether requests should wait for the store.

use std::fmt::Display;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering::Relaxed};

use pleat_wire::time::{Millis, SECOND};

use crate::runtime::now;

/// After a fault, requests do not wait for the store again for this long.
const BACKOFF: Millis = 5 * SECOND;

#[derive(Default)]
pub(super) struct Health {
    faults: AtomicU64,
    is_failing: AtomicBool,
    backoff_until: AtomicI64,
}

impl Health {
    pub fn faults(&self) -> u64 {
        self.faults.load(Relaxed)
    }

    pub fn is_failing(&self) -> bool {
        self.is_failing.load(Relaxed)
    }

    pub fn is_backing_off(&self) -> bool {
        now() < self.backoff_until.load(Relaxed)
    }

    /// Counts every fault, and logs the first of each burst.
    pub fn note_fault(&self, store: &str, error: &dyn Display) {
        self.faults.fetch_add(1, Relaxed);
        self.is_failing.store(true, Relaxed);
        if !self.is_backing_off() {
            self.backoff_until.store(now() + BACKOFF, Relaxed);
            tracing::error!("the store {store} failed: {error}");
        }
    }

    /// Records a success. Returns whether it ends an outage.
    pub fn note_success(&self) -> bool {
        let was_failing = self.is_failing.swap(false, Relaxed);
        if was_failing {
            self.backoff_until.store(0, Relaxed);
        }
        was_failing
    }
}
