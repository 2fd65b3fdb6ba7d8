//! Behaviour of the real binary, over real sockets, against scripted providers.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod support;

mod access;
mod bills;
mod books;
mod caching;
#[cfg(unix)]
mod chaos;
mod clouds;
mod compact;
mod compaction;
mod converse;
mod count;
mod denials;
#[cfg(unix)]
mod doctor;
mod durability;
#[cfg(unix)]
mod enable;
mod faults;
mod gemini;
mod history;
#[cfg(unix)]
mod hops;
mod inherited_cuts;
mod keys;
mod lab;
mod lessons;
mod limits;
mod lineage;
mod live;
mod marks;
mod me;
mod metering;
mod objects;
mod ollama;
mod outcomes;
mod pages;
mod plans;
mod prices;
mod properties;
mod reading;
mod reasoning;
mod recall;
mod recovery;
#[cfg(unix)]
mod reload;
mod reports;
#[cfg(unix)]
mod run;
mod runs;
mod savings;
mod settings;
mod side_jobs;
mod sockets;
mod spend;
mod split;
#[cfg(unix)]
mod status;
mod summaries;
mod teams;
#[cfg(unix)]
mod tls;
mod transcripts;
mod upgrades;
mod validity;
mod warming;
mod warnings;
mod wire;
