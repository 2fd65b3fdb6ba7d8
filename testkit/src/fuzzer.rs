//! Fuzzes what pleat parses itself, by mutating valid input, on stable Rust.
//!
//! `cargo test` runs a few thousand seeded cases. `scripts/fuzz.sh` runs for as long as it is told, from a random seed.

use std::time::{Duration, Instant};

use pleat_wire::json::Json;
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

const FRAGMENTS: [&str; 22] = [
    "null",
    "true",
    "[]",
    "{}",
    "\"\"",
    "\" \"",
    "-1",
    "1e999",
    "18446744073709551615",
    "\"\\ud800\"",
    "\"日本🙂\"",
    "[[[[{}]]]]",
    "\"user\"",
    "\"assistant\"",
    "\"system\"",
    "\"tool\"",
    "\"tool_result\"",
    "\"thinking\"",
    "\"reasoning\"",
    "\"call_1\"",
    "3",
    "7",
];

pub struct Fuzzer(TestRng);

impl Fuzzer {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0.next_u64() as usize % bound.max(1)
    }

    /// A random value somewhere in a document.
    fn value<'a>(&mut self, mut value: Json<'a>) -> Json<'a> {
        loop {
            let members: Vec<Json<'a>> =
                value.object().fields.into_iter().map(|field| field.value).chain(value.elements()).collect();
            let Some(&member) = members.get(self.below(members.len())) else { return value };
            value = member;
            if self.below(4) == 0 {
                return value;
            }
        }
    }

    /// Most changes keep the JSON valid, so that they reach what lies behind the parser.
    pub fn mutate(&mut self, seed: &[u8]) -> Vec<u8> {
        let mut bytes = seed.to_vec();
        for _ in 0..self.below(5) {
            let at = self.below(bytes.len() + 1);
            let document = Json::new(&bytes);
            let (span, with) = match self.below(12) {
                0 => (at..bytes.len().min(at + self.below(20)), vec![self.below(256) as u8]),
                1 => (at..at, [&b"\r"[..], b"\n\n", b"\\", b"\"", b"data:", b","][self.below(6)].to_vec()),
                2..=5 => (self.value(document).span(), self.value(document).bytes.to_vec()),
                _ => (self.value(document).span(), FRAGMENTS[self.below(FRAGMENTS.len())].into()),
            };
            bytes.splice(span, with);
        }
        bytes
    }
}

/// Runs so many seeded cases, or as many as fit into `PLEAT_FUZZ_SECONDS`.
pub fn fuzz(quick_cases: usize, mut case: impl FnMut(&mut Fuzzer)) {
    let setting = |name| std::env::var(name).ok().map(|number| number.parse::<u64>().unwrap());
    let seconds = setting("PLEAT_FUZZ_SECONDS");
    let first = setting("PLEAT_FUZZ_SEED").unwrap_or(0);
    let started = Instant::now();
    let continues = |done: &u64| {
        seconds.map_or(*done < quick_cases as u64, |seconds| started.elapsed() < Duration::from_secs(seconds))
    };
    let cases = (0..).take_while(continues).map(|done| first + done).inspect(|seed| {
        let mut fuzzer = Fuzzer(TestRng::from_seed(RngAlgorithm::ChaCha, blake3::hash(&seed.to_le_bytes()).as_bytes()));
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| case(&mut fuzzer)));
        assert!(outcome.is_ok(), "run it again with PLEAT_FUZZ_SEED={seed}");
    });
    println!("{} cases from seed {first}", cases.count());
}
