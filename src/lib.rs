//! pleat is a reverse proxy between an agent harness and its model. It keeps the history inside the window and the
//! provider's cache warm, and records what each round-trip cost.
//!
//! The library exists so that a program can run pleat with strategies of its own: see [`Program`].

#[cfg(feature = "bench")]
#[doc(hidden)]
pub mod bench;
mod cache;
mod calendar;
mod cli;
mod config;
mod engine;
mod files;
#[cfg(test)]
mod fuzz;
mod harness;
mod lab;
mod models;
mod notes;
mod prices;
mod prompt;
mod proxy;
mod recall;
mod registry;
mod runtime;
mod spend;
mod store;
mod strategy;
#[cfg(test)]
#[path = "../tests/proxy/support"]
#[allow(dead_code, clippy::unwrap_used)]
mod support {
    pub mod agent;
    pub mod moves;
    pub mod turns;
}
mod tokens;
mod ui;
mod upstream;
mod wire;

pub use cli::Program;
pub use pleat_strategies as strategies;
