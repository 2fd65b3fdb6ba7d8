//! Invariants 2 to 5 and 10 over generated conversations, on the engine alone: the store is a map, and the clock a
//! number.
#![allow(clippy::unwrap_used)]

mod growing;
mod lineage;
mod replicas;
mod world;
