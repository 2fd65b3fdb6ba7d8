//! `pleat keys`: manages the keys of a server's clients.

mod changes;
mod list;

use std::sync::Arc;

use anyhow::ensure;
use clap::{Args, Subcommand};

use crate::config::{Config, FileFlags, values};
use crate::spend::{Ledger, LedgerRole};
use crate::store::Opener;

pub const EXAMPLES: &str = "\
Examples:
  pleat keys add anna --team web --expires 90d    Create a key, and print it once
  pleat keys revoke anna --older                  After a second `add`, revoke the first key
  pleat keys grant anna 10                        Let her spend $10 more today

Pass the same --config, --data-dir and --database as the server. It applies changes within seconds.";

#[derive(Args)]
#[command(mut_args = |flag| flag.global(true))]
pub struct KeysArguments {
    #[command(subcommand)]
    action: KeysAction,
    #[command(flatten)]
    places: FileFlags,
}

#[derive(Subcommand)]
enum KeysAction {
    /// Create a key for a client, and print it once
    Add {
        /// The client, such as a person's login
        name: String,
        /// The client's team, from [teams] in the settings [default: the client's current team]
        #[arg(long)]
        team: Option<String>,
        /// A duration (90d), a last day (2027-03-31), a time (2027-03-31T18:00) or never [default: the expiry of the
        /// client's newest key]
        #[arg(long, value_name = "WHEN")]
        expires: Option<String>,
    },
    /// List the keys, with the last use of each
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Revoke all of a client's keys, or one of them
    Revoke {
        /// The client, or the key itself
        name: String,
        /// Keep the newest key
        #[arg(long, conflicts_with = "id")]
        older: bool,
        /// Revoke only the key with this id, from `pleat keys list`
        #[arg(long)]
        id: Option<String>,
    },
    /// Move a client to another team, with its keys
    Move {
        /// The client
        name: String,
        /// The team, from [teams] in the settings
        team: String,
    },
    /// Raise a client's daily and monthly limits until the end of today
    Grant {
        /// The client or, with --team, the team
        name: String,
        /// The extra amount in dollars. Grants on the same day add up, and 0 takes them back
        #[arg(value_parser = values::dollars)]
        usd: f64,
        /// Raise the limits that a team's members share
        #[arg(long)]
        team: bool,
    },
}

pub fn run(arguments: KeysArguments) -> anyhow::Result<()> {
    super::log_only_warnings();
    let config = Arc::new(Config::for_managing_keys(arguments.places)?);
    let store = Arc::new(config.store(Opener::Command)?);
    // Fail on a mistyped folder, which would look like one without keys. Only `add` may create the store, because the
    // first key can come before the server's first start.
    let (folder, fix) = (config.data_dir.display(), "pass the server's --config, --data-dir or --database");
    if let KeysAction::Add { name, .. } = &arguments.action {
        changes::check_form_of_name(&config, name.trim())?;
    }
    if matches!(arguments.action, KeysAction::Add { .. }) && store.is_missing() {
        eprintln!("warning: this creates a new store in {folder}. If your server has started before, {fix}.");
    } else {
        ensure!(
            store.is_shared() || config.data_dir.is_dir(),
            "there are no keys in {folder}, because that folder does not exist; {fix}"
        );
    }
    super::block_on(async {
        // This salvages a damaged store, whose keys would otherwise be missing.
        Ledger::new(store.clone(), config.clone(), LedgerRole::Reader).flush_all().await?;
        let keys = changes::KeyManager { config: &config, store: &store };
        match arguments.action {
            KeysAction::Add { name, team, expires } => keys.add(name.trim(), team.as_deref(), expires.as_deref()).await,
            KeysAction::List { json } => list::print(&config, &store, json).await,
            KeysAction::Revoke { name, older, id } => keys.revoke(name.trim(), older, id.as_deref()).await,
            KeysAction::Move { name, team } => keys.move_to(name.trim(), &team).await,
            KeysAction::Grant { name, usd, team } => keys.grant(name.trim(), usd, team).await,
        }
    })
}
