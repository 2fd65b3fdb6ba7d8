//! Maps of bounded size, which evict the least recently used entry.
//!
//! `moka`'s default policy admits only keys that are more popular than those it holds. A new conversation never is, so
//! these all use plain LRU.

use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use moka::policy::EvictionPolicy;
pub use moka::sync::Cache;
use moka::sync::CacheBuilder;
use parking_lot::Mutex;

pub trait CacheKey: Hash + Eq + Send + Sync + 'static {}
impl<K: Hash + Eq + Send + Sync + 'static> CacheKey for K {}

pub trait CacheValue: Clone + Send + Sync + 'static {}
impl<V: Clone + Send + Sync + 'static> CacheValue for V {}

/// A cache that holds up to `count` values.
pub fn of_count<K: CacheKey, V: CacheValue>(count: u64) -> Cache<K, V> {
    by_recency(count).build()
}

/// A cache that holds values up to a total of `bytes`. A single value that is larger is not kept.
pub fn of_bytes<K: CacheKey, V: CacheValue>(bytes: u64, size_of: fn(&V) -> usize) -> Cache<K, V> {
    by_recency(bytes).weigher(move |_, value| weight(size_of(value))).build()
}

fn by_recency<K: CacheKey, V: CacheValue>(capacity: u64) -> CacheBuilder<K, V, Cache<K, V>> {
    Cache::builder().max_capacity(capacity).eviction_policy(EvictionPolicy::lru())
}

fn weight(bytes: usize) -> u32 {
    bytes.try_into().unwrap_or(u32::MAX)
}

/// A cache for large values that each request replaces. It frees the old value at once, so that the next request is
/// read into memory that is still warm. A plain [`Cache`] would keep dozens of them until its next maintenance.
#[derive(Clone)]
pub struct LargeValues<K, V>(Cache<K, Arc<Slot<V>>>);

struct Slot<V> {
    /// The size of the largest value that the slot may hold.
    bytes: usize,
    value: Mutex<Option<V>>,
}

impl<K: CacheKey, V: CacheValue> LargeValues<K, V> {
    /// Creates a cache of up to `bytes` in total, which evicts a value once it has been unused for `lifetime`.
    pub fn new(bytes: u64, lifetime: Duration) -> Self {
        let slots = by_recency(bytes).weigher(|_, slot: &Arc<Slot<V>>| weight(slot.bytes)).time_to_idle(lifetime);
        Self(slots.eviction_listener(|_, slot, _| drop(slot.value.lock().take())).build())
    }

    pub fn get(&self, key: &K) -> Option<V> {
        self.0.get(key)?.value.lock().clone()
    }

    pub fn insert(&self, key: K, value: V, bytes: usize) {
        match self.0.get(&key).filter(|slot| (slot.bytes / 2..=slot.bytes).contains(&bytes)) {
            Some(slot) => *slot.value.lock() = Some(value),
            None => {
                // The slot has room for the next few values, each of which is a little larger.
                self.0.insert(key, Arc::new(Slot { bytes: bytes + bytes / 8, value: Mutex::new(Some(value)) }));
                self.0.run_pending_tasks();
            }
        }
    }

    pub fn remove(&self, key: &K) {
        self.0.invalidate(key);
    }

    /// Removes the value if it satisfies `is_meant`, and keeps its slot for the next one.
    pub fn take_if(&self, key: &K, is_meant: impl FnOnce(&V) -> bool) -> Option<V> {
        self.0.get(key)?.value.lock().take_if(|value| is_meant(value))
    }

    pub fn iter(&self) -> impl Iterator<Item = (Arc<K>, V)> {
        self.0.iter().filter_map(|(key, slot)| Some((key, slot.value.lock().clone()?)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_value_is_freed_as_soon_as_it_is_replaced_removed_or_pushed_out() {
        let cache: LargeValues<char, Arc<()>> = LargeValues::new(1000, Duration::from_secs(3600));
        let [replaced, outgrown, pushed_out, removed, kept] = [(); 5].map(Arc::new);
        cache.insert('a', replaced.clone(), 100);
        cache.insert('a', outgrown.clone(), 105);
        cache.insert('a', pushed_out.clone(), 400);
        cache.insert('b', removed.clone(), 400);
        cache.insert('c', kept.clone(), 400);
        cache.remove(&'b');
        assert_eq!([&replaced, &outgrown, &pushed_out, &removed, &kept].map(Arc::strong_count), [1, 1, 1, 1, 2]);
        assert_eq!(cache.iter().map(|(key, _)| *key).collect::<String>(), "c");
    }
}
