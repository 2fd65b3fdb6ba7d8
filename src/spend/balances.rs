//! What this process knows about accounts with limits beyond what the store can tell it: its requests in flight, the
//! records that wait in the journal, and the balances that it last saw. These keep limits enforced while booking lags
//! or the store is down.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::accounts::{Balance, limited_accounts};
use super::{Finality, JournalLine};
use crate::config::Roster;
use crate::runtime::now;
use pleat_wire::prices::Money;
use pleat_wire::time::Millis;

/// Beyond this many accounts, the least recently used half is forgotten.
const MAX_KNOWN: usize = 50_000;
/// This many of the most recently used accounts are saved for the next process.
const MAX_SAVED: usize = 2000;

#[derive(Default)]
pub(super) struct Balances {
    known: HashMap<String, Known>,
    /// The amounts that wait to be booked, by the journal file that holds them.
    backlogs: HashMap<PathBuf, Backlog>,
    /// The reservations in each account, by the id of the round-trip.
    in_flight: HashMap<String, HashMap<String, Money>>,
    has_unsaved_changes: bool,
}

/// A lower bound on an account's spend: the store's last figure plus this process's records since then.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Known {
    pub spent: Money,
    used: Millis,
}

struct Backlog {
    since: Millis,
    /// This process wrote the records. Another process's records may already be partly booked.
    is_own: bool,
    sums: HashMap<String, Balance>,
}

/// One account's figures at one moment. A snapshot is taken before the store is queried. A record that is booked in
/// between is therefore counted twice for that moment, but is never missed.
#[derive(Clone, Copy)]
pub(super) struct Snapshot {
    known: Money,
    own_backlog: Balance,
    others_backlog: Balance,
    in_flight: Money,
}

impl Snapshot {
    /// An upper bound on what the store's figures are missing: the unbooked records and this process's reservations.
    pub fn not_in_store(self) -> Money {
        (self.own_backlog + self.others_backlog).committed() + self.in_flight
    }

    /// The best available balance while the store is down.
    pub fn without_store(self) -> Balance {
        Balance { spent: self.known, reserved: self.own_backlog.reserved + self.in_flight } + self.others_backlog
    }
}

impl Balances {
    pub fn starting_from(known: HashMap<String, Known>) -> Self {
        Self { known, ..Self::default() }
    }

    /// Takes a snapshot of an account, without the reservation of the round-trip `apart_from`.
    pub fn snapshot(&self, account: &str, apart_from: Option<&str>) -> Snapshot {
        let reservations = self.in_flight.get(account).into_iter().flatten();
        let others = reservations.filter(|(trip, _)| Some(trip.as_str()) != apart_from);
        Snapshot {
            known: self.spent(account),
            own_backlog: self.backlog(account, true),
            others_backlog: self.backlog(account, false),
            in_flight: others.fold(Money(0), |sum, (_, amount)| sum + *amount),
        }
    }

    /// A lower bound on what the account has spent.
    pub fn spent(&self, account: &str) -> Money {
        self.known.get(account).map_or(Money(0), |known| known.spent)
    }

    /// Updates the account with the figure that the store returned after `snapshot`. Returns the new lower bound on its
    /// spend.
    pub fn learn(&mut self, account: &str, snapshot: Snapshot, stored: Money) -> Money {
        self.update(account, |known| {
            let recorded_meanwhile = (known - snapshot.known).max(Money(0));
            // The figure may go down, because of a correction such as repricing.
            known.min(stored + snapshot.own_backlog.spent + recorded_meanwhile).max(stored)
        })
    }

    pub fn reserve(&mut self, trip: &str, account: &str, amount: Money) {
        self.in_flight.entry(account.to_owned()).or_default().insert(trip.to_owned(), amount);
    }

    pub fn release(&mut self, trip: &str, account: &str) {
        let Some(reservations) = self.in_flight.get_mut(account) else { return };
        reservations.remove(trip);
        if reservations.is_empty() {
            self.in_flight.remove(account);
        }
    }

    pub fn trips_in_flight(&self) -> Vec<String> {
        self.in_flight.values().flat_map(HashMap::keys).cloned().collect()
    }

    /// Counts a record that this process has just written to `file`.
    pub fn add_own(&mut self, file: &Path, line: &JournalLine, roster: &Roster) {
        shares(line, roster).for_each(|(account, share)| _ = self.update(&account, |known| known + share.spent));
        self.add_backlog(file, line, roster);
    }

    /// Counts one of this process's records as waiting in `file`, to which it may have moved from memory.
    pub fn add_backlog(&mut self, file: &Path, line: &JournalLine, roster: &Roster) {
        shares(line, roster).for_each(|(account, share)| self.backlog_of(file, true).add(account, share));
    }

    /// Counts the records that another process has left in `file`.
    pub fn add_others(&mut self, file: &Path, lines: &[JournalLine], roster: &Roster) {
        let backlog = self.backlog_of(file, false);
        lines.iter().flat_map(|line| shares(line, roster)).for_each(|(account, share)| backlog.add(account, share));
    }

    pub fn has_counted(&self, file: &Path) -> bool {
        self.backlogs.contains_key(file)
    }

    /// Stops counting the files whose records have been booked.
    pub fn forget_backlogs(&mut self, is_booked: impl Fn(&Path) -> bool) {
        let booked: Vec<Backlog> = self.backlogs.extract_if(|file, _| is_booked(file)).map(|(_, it)| it).collect();
        self.has_unsaved_changes |= booked.iter().any(|backlog| !backlog.sums.is_empty());
        for (account, sum) in booked.into_iter().filter(|backlog| !backlog.is_own).flat_map(|backlog| backlog.sums) {
            self.update(&account, |known| known + sum.spent);
        }
    }

    /// The time of this process's oldest record that is still unbooked.
    pub fn lagging_since(&self) -> Option<Millis> {
        self.backlogs.values().filter(|backlog| backlog.is_own).map(|backlog| backlog.since).min()
    }

    /// The balances without this process's unbooked records. The next process adds those when it finds them in the
    /// journal.
    pub fn booked(&self) -> HashMap<String, Known> {
        let booked = |(account, known): (&String, &Known)| {
            (account.clone(), Known { spent: known.spent - self.backlog(account, true).spent, ..*known })
        };
        self.latest(MAX_SAVED).into_iter().map(booked).collect()
    }

    /// Whether a balance has changed since the last call.
    pub fn take_unsaved_flag(&mut self) -> bool {
        std::mem::take(&mut self.has_unsaved_changes)
    }

    fn latest(&self, count: usize) -> Vec<(&String, &Known)> {
        let mut all: Vec<_> = self.known.iter().collect();
        all.sort_unstable_by_key(|(_, known)| std::cmp::Reverse(known.used));
        all.truncate(count);
        all
    }

    fn update(&mut self, account: &str, change: impl FnOnce(Money) -> Money) -> Money {
        if self.known.len() > MAX_KNOWN {
            self.known = self.latest(MAX_KNOWN / 2).into_iter().map(|(key, known)| (key.clone(), *known)).collect();
        }
        let known = self.known.entry(account.to_owned()).or_default();
        let spent = change(known.spent);
        self.has_unsaved_changes |= spent != known.spent;
        *known = Known { spent, used: now() };
        spent
    }

    fn backlog(&self, account: &str, is_own: bool) -> Balance {
        let backlogs = self.backlogs.values().filter(|backlog| backlog.is_own == is_own);
        backlogs.filter_map(|backlog| backlog.sums.get(account)).fold(Balance::default(), |sum, share| sum + *share)
    }

    fn backlog_of(&mut self, file: &Path, is_own: bool) -> &mut Backlog {
        self.backlogs.entry(file.to_owned()).or_insert_with(|| Backlog { since: now(), is_own, sums: HashMap::new() })
    }
}

impl Backlog {
    fn add(&mut self, account: String, share: Balance) {
        let sum = self.sums.entry(account).or_default();
        *sum = *sum + share;
    }
}

/// The amounts that a record adds to each account with a limit.
fn shares(line: &JournalLine, roster: &Roster) -> impl Iterator<Item = (String, Balance)> + use<> {
    let share = match line.trip.finality {
        // A dead process's estimate only counts as reserved, because the same call's real record may be counted too.
        Finality::InFlight | Finality::Pending => Balance { reserved: line.hold(), ..Balance::default() },
        Finality::Assumed | Finality::Final => {
            Balance { spent: line.trip.cost.unwrap_or_default(), ..Balance::default() }
        }
    };
    let (client, team) = (roster.client(&line.trip.client), line.trip.team.as_ref().and_then(|team| roster.team(team)));
    let accounts = limited_accounts(client.map(|it| &**it), team.map(|it| &**it), &line.trip, &roster.config.zone);
    accounts.into_iter().map(move |account| (account.key, share))
}
