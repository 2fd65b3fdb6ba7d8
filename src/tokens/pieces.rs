//! Text is tokenised piece by piece (a word, a number, a run of punctuation), and nearly all pieces have come before.

use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bpe_openai::Tokenizer;
use rustc_hash::FxBuildHasher;

const SLOT_BITS: u32 = 16;
const VALUE_BITS: u32 = 16;
const VALUE_MASK: u64 = (1 << VALUE_BITS) - 1;

/// Remembers a number for each piece. A slot holds part of the piece's hash and the number; the newest piece wins it.
pub(super) struct PieceCounts([AtomicU64; 1 << SLOT_BITS]);

impl PieceCounts {
    pub const fn new() -> Self {
        Self([const { AtomicU64::new(0) }; 1 << SLOT_BITS])
    }

    /// The sum of `measure` over the pieces of a text. It must be the same function on every call.
    pub fn sum(&self, tokenizer: &Tokenizer, text: &str, measure: impl Fn(&[u8]) -> u64) -> u64 {
        let measured = |piece: &str| {
            let hash = FxBuildHasher.hash_one(piece);
            let slot = &self.0[(hash & ((1 << SLOT_BITS) - 1)) as usize];
            let tag = hash & !VALUE_MASK;
            let known = slot.load(Relaxed);
            if known & !VALUE_MASK == tag {
                return known & VALUE_MASK;
            }
            let value = measure(piece.as_bytes());
            if value <= VALUE_MASK {
                slot.store(tag | value, Relaxed);
            }
            value
        };
        tokenizer.split(text).map(measured).sum()
    }
}
