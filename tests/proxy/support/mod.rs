mod aws;
mod conversation;
mod enabled;
mod http;
mod pleat;
mod provider;
mod run;
mod session;
mod socket;
mod strict;
mod team;

use std::time::{Duration, Instant};

pub use aws::*;
pub use enabled::*;
pub use http::*;
pub use pleat::*;
pub use pleat_testkit::agent::*;
pub use pleat_testkit::moves::*;
pub use pleat_testkit::turns::{Turn, defect, said_by, size, turns};
pub use provider::*;
pub use run::Run;
pub use serde_json::{Value, json};
pub use session::*;
pub use socket::*;
pub use strict::*;
pub use team::*;

/// Waits for something that must happen, and fails if it never does.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < Duration::from_secs(60), "never happened: {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is missing from: {}", &text[..text.floor_char_boundary(3000)]);
    }
}

#[track_caller]
pub fn assert_dollars(booked: f64, right: f64) {
    assert!((booked - right).abs() < 1e-7, "${booked} is booked, and ${right} is right");
}

/// The key that the tests' settings give a client.
pub fn key_of(client: &str) -> String {
    format!("secret-key-{client}")
}
