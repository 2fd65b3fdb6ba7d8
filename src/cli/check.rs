//! `pleat check`

use clap::ArgMatches;

use super::serve;
use crate::config::Config;
use crate::proxy::Proxy;
use crate::spend::Spans;
use crate::store::{self, Opener};
use crate::strategy::Strategies;

pub fn run(arguments: &serve::ServeArguments, matches: &ArgMatches, strategies: Strategies) -> anyhow::Result<()> {
    super::start_warning();
    let config = &Proxy::check(serve::starting_config(&arguments.places, matches)?, strategies)?;
    serve::warn_of_exposed_secrets(matches);
    // This warns of variables that it cannot follow.
    drop(Spans::from_environment());
    if let Err(error) = crate::files::trial_file_in(&config.data_dir) {
        eprintln!("warning: pleat would start, but cannot write to {}: {error}", config.data_dir.display());
    }
    let store = config.store(Opener::Command)?;
    match super::block_on(async { Ok(store.check_version().await) })? {
        Err(error @ store::Error::TooNew { .. }) => return Err(error.into()),
        Err(error) => eprintln!("warning: pleat would start, but cannot open the store {}: {error}", store.name()),
        Ok(()) => {}
    }
    super::print(&summary(config))
}

fn summary(config: &Config) -> String {
    let source = config.file.as_ref().map_or("the flags and variables".to_owned(), |path| path.display().to_string());
    let upstreams: Vec<&str> = config.upstreams.iter().map(|upstream| &*upstream.name).collect();
    let clients = match config.needs_keys {
        true => format!("{} in the settings, and those of `pleat keys`", config.clients.len()),
        false => "anyone".to_owned(),
    };
    let teams: Vec<&str> = config.teams.keys().map(String::as_str).collect();
    let teams = if teams.is_empty() { String::new() } else { format!("  teams: {}\n", teams.join(", ")) };
    format!(
        "The settings from {source} are valid.\n  address: {}{}\n  upstreams: {}\n{teams}  clients: {clients}\n",
        config.listen,
        if config.tls.is_some() { ", with TLS" } else { "" },
        upstreams.join(", ")
    )
}
