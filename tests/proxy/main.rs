//! Behaviour of the real binary, over real sockets, against scripted providers.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod support;

mod caching;
mod compaction;
mod count;
mod metering;
mod properties;
mod reasoning;
mod recovery;
#[cfg(unix)]
mod run;
mod settings;
mod summaries;
mod wire;
