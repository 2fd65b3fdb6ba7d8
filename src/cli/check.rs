//! `pleat check`: validates the settings without starting a server.

use std::sync::Arc;

use clap::ArgMatches;

use super::serve;
use crate::config::{Config, Roster};
use crate::proxy::Proxy;
use crate::registry::catalogue_file;
use crate::runtime::now;
use crate::spend::Spans;
use crate::store::{self, Opener, StoredKeys};
use crate::strategy::Strategies;

pub fn run(arguments: &serve::ServeArguments, matches: &ArgMatches, strategies: Strategies) -> anyhow::Result<()> {
    super::log_only_warnings();
    let config = &Proxy::check(serve::starting_config(&arguments.places, matches)?, strategies)?;
    serve::warn_of_exposed_secrets(matches);
    // This is called only for its warnings about OpenTelemetry variables that pleat does not support.
    drop(Spans::from_environment());
    if let Err(error) = crate::files::trial_file_in(&config.data_dir) {
        let folder = config.data_dir.display();
        eprintln!(
            "warning: pleat would start, but cannot write its records to {folder}: {error}; pass another --data-dir"
        );
    }
    for name in config.partly_priced_models(&catalogue_file::load(&config.data_dir)) {
        eprintln!(
            "warning: [models.\"{name}\"] needs both `input` and `output`; unless its upstream lists the missing price, the \
             model stays unpriced"
        );
    }
    let store = config.store(Opener::Command)?;
    let read_keys = async || match store.check_version().await? {
        true => StoredKeys::read(&mut store.connect().await?).await,
        false => Ok(StoredKeys::default()),
    };
    match super::block_on(async { Ok(read_keys().await) })? {
        Err(error @ store::Error::TooNew { .. }) => return Err(error.into()),
        Err(error) => eprintln!("warning: pleat would start, but cannot open the store {}: {error}", store.name()),
        Ok(keys) => {
            let mismatches = Roster::new(config.clone(), Arc::new(keys)).mismatches(now());
            mismatches.iter().for_each(|mismatch| eprintln!("warning: {mismatch}"));
        }
    }
    super::print(&summary(config))
}

fn summary(config: &Config) -> String {
    let source =
        config.origins.file.as_ref().map_or("the flags and variables".to_owned(), |path| path.display().to_string());
    let upstreams: Vec<String> = config.upstreams.iter().map(|it| format!("{} ({})", it.name, it.address)).collect();
    let at_root = match &config.default_upstream {
        _ if upstreams.len() < 2 => String::new(),
        Some(upstream) => format!(", each at /NAME/v1, and {} also at /v1", upstream.name),
        None => ", each at /NAME/v1; to have one at /v1 too, set `upstream`".to_owned(),
    };
    let clients = match config.needs_keys {
        true => format!("{} in the settings, plus any added with `pleat keys add`", config.clients.len()),
        false => "none are named, so no client key is required".to_owned(),
    };
    let teams: Vec<&str> = config.teams.keys().map(String::as_str).collect();
    let teams = if teams.is_empty() { String::new() } else { format!("  teams: {}\n", teams.join(", ")) };
    format!(
        "The settings from {source} are valid.\n  address: {}{}\n  upstreams: {}{at_root}\n{teams}  clients: {clients}\n",
        config.listen,
        if config.tls.is_some() { ", with TLS" } else { "" },
        upstreams.join(", ")
    )
}
