//! The flags of `serve` that `pleat enable` keeps for the service.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Context;
use clap::{ArgMatches, Args};

use crate::config::{FileFlags, Flags, without_password};

/// The first two are saved elsewhere, and the service does not use TLS.
const NOT_SAVED: [&str; 4] = ["listen", "upstream", "tls_cert", "tls_key"];
const PATHS: [&str; 3] = ["config", "data_dir", "record"];

/// Returns each flag that was set on the command line or by a variable, under its key in `pleat.toml`.
pub(super) fn of(matches: &ArgMatches) -> anyhow::Result<BTreeMap<String, String>> {
    let known = Flags::augment_args(FileFlags::augment_args(clap::Command::new("pleat")));
    let keys = known.get_arguments().map(|flag| flag.get_id().as_str()).filter(|key| !NOT_SAVED.contains(key));
    let mut flags = BTreeMap::new();
    for key in keys {
        let Some(given) = matches.get_raw(key).and_then(Iterator::last) else { continue };
        // Make paths absolute, because the service starts in another folder.
        let is_path = PATHS.contains(&key) || (key == "tokenizer" && Path::new(given).is_dir());
        let value = if is_path { std::path::absolute(given)?.into_os_string() } else { given.to_owned() };
        let value = value.to_str().with_context(|| format!("the value of {} is not UTF-8", flag(key)))?;
        flags.insert(key.to_owned(), value.to_owned());
    }
    Ok(flags)
}

/// Formats the flags as they would be typed, with secrets hidden.
pub(super) fn text(flags: &BTreeMap<String, String>) -> String {
    let shown = |(key, value): (&String, &String)| match key.as_str() {
        "admin_token" | "notify" => format!("{} ***", flag(key)),
        "database" => format!("{} {}", flag(key), without_password(value)),
        _ => format!("{} {value}", flag(key)),
    };
    flags.iter().map(shown).collect::<Vec<_>>().join(" ")
}

fn flag(key: &str) -> String {
    format!("--{}", key.replace('_', "-"))
}
