//! pleat is a reverse proxy between an agent harness and its model. It keeps the history inside the window and the
//! provider's cache warm, and records what each round-trip cost.
//!
//! The library exists so that a program can run pleat with strategies of its own: see [`Program`].

mod benchmark;
mod calendar;
mod cli;
mod config;
mod enable;
mod files;
mod harness;
mod lab;
mod notes;
mod paired;
mod proxy;
mod registry;
mod runtime;
mod settings_file;
mod spend;
mod store;
mod strategy;
mod ui;
mod upstream;

pub use cli::Program;
pub use pleat_strategies as strategies;
