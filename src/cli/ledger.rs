//! Shared by the subcommands that read the ledger: the flags for a time range, and opening the store.

use std::sync::Arc;

use anyhow::ensure;
use clap::Args;

use crate::calendar::{TimePhrases, Zone};
use crate::config::Config;
use crate::runtime::now;
use crate::spend::{Ledger, LedgerRole, Selection};
use crate::store::{self, Opener, Store};

#[derive(Args)]
#[command(next_help_heading = "Filters")]
pub struct TimeFlags {
    /// A day, week, month or year (today, 2026-12-01, 2026-W49, 2026-11, last month), or an age (24h, 30 days)
    #[arg(long, value_name = "WHEN")]
    during: Option<String>,
    /// From this time (2026-12-01T09:00), or from the start of a period as for --during
    #[arg(long, value_name = "WHEN")]
    since: Option<String>,
    /// Up to this time, or to the end of a period as for --during
    #[arg(long, value_name = "WHEN")]
    until: Option<String>,
    /// The time zone for days and months, such as Europe/Berlin, or local [default: the one in the settings, or UTC]
    #[arg(long, env = "PLEAT_TIME_ZONE", value_name = "ZONE")]
    time_zone: Option<Zone>,
}

impl TimeFlags {
    pub fn zone<'a>(&'a self, config: &'a Config) -> &'a Zone {
        self.time_zone.as_ref().unwrap_or(&config.zone)
    }

    pub fn selection(&self, config: &Config) -> anyhow::Result<Selection> {
        let phrases =
            TimePhrases { during: self.during.as_deref(), since: self.since.as_deref(), until: self.until.as_deref() };
        Ok(Selection::of(phrases.range(self.zone(config), now(), ["--during", "--since", "--until"])?))
    }
}

/// Opens the store, books the records that wait in the journal, and runs `answer` on the store.
pub fn read<T>(
    config: &Arc<Config>,
    mut answer: impl AsyncFnMut(&Arc<Store>) -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    let store = Arc::new(config.store(Opener::Command)?);
    // Fail on a mistyped folder, which would look like one in which nothing was spent.
    ensure!(
        store.is_shared() || config.data_dir.is_dir(),
        "there is no ledger in {}; use `pleat run` or `pleat serve` first, or name another folder with --data-dir",
        config.data_dir.display()
    );
    let ledger = Ledger::new(store.clone(), config.clone(), LedgerRole::Reader);
    let mut attempt = async || {
        ledger.flush_all().await?;
        answer(&store).await
    };
    super::block_on(async {
        match attempt().await {
            // The damaged store has been set aside, and the second try salvages it.
            Err(error) if matches!(error.downcast_ref(), Some(store::Error::Corrupt(_))) => attempt().await,
            outcome => outcome,
        }
    })
}
