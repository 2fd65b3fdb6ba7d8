//! What this process knows of the limited accounts, beyond what the store can tell it: its requests in flight, the
//! records that wait in the journal, and the balances that it last saw. With these a limit holds while booking lags or
//! the store is down.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::accounts::{Balance, limited_accounts};
use super::{Finality, JournalLine};
use crate::config::Roster;
use crate::runtime::now;
use pleat_wire::prices::Money;
use pleat_wire::time::Millis;

/// Past this many accounts, the half that was used longest ago is forgotten.
const MOST_KNOWN: usize = 50_000;
/// This many of the latest are kept for the next process.
const MOST_SAVED: usize = 2000;

#[derive(Default)]
pub(super) struct Balances {
    known: HashMap<String, Known>,
    /// What waits to be booked, by the journal file that holds it.
    backlogs: HashMap<PathBuf, Backlog>,
    /// What is reserved in each account, by the id of the round-trip.
    in_flight: HashMap<String, HashMap<String, Money>>,
    has_news_to_save: bool,
}

/// What an account has spent at least: the store's last word, and this process's records since.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Known {
    pub spent: Money,
    used: Millis,
}

struct Backlog {
    since: Millis,
    /// This process has made the records. Those of another may be partly booked already.
    is_own: bool,
    sums: HashMap<String, Balance>,
}

/// One account at one moment. It is taken before the store is asked, so a record that is booked meanwhile counts twice
/// for that moment, and is never missed.
#[derive(Clone, Copy)]
pub(super) struct Snapshot {
    known: Money,
    own_backlog: Balance,
    others_backlog: Balance,
    in_flight: Money,
}

impl Snapshot {
    /// The most that has to be added to the store's figures, which leave out this process's reservations.
    pub fn not_in_store(self) -> Money {
        (self.own_backlog + self.others_backlog).committed() + self.in_flight
    }

    /// The best figures that can be had while the store is down.
    pub fn without_store(self) -> Balance {
        Balance { spent: self.known, reserved: self.own_backlog.reserved + self.in_flight } + self.others_backlog
    }
}

impl Balances {
    pub fn starting_from(known: HashMap<String, Known>) -> Self {
        Self { known, ..Self::default() }
    }

    /// The reservation of the round-trip `apart_from` is left out.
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

    /// What the account has spent at least.
    pub fn spent(&self, account: &str) -> Money {
        self.known.get(account).map_or(Money(0), |known| known.spent)
    }

    /// Takes in what the store has answered after `snapshot`. Returns what the account has spent at least.
    pub fn learn(&mut self, account: &str, snapshot: Snapshot, stored: Money) -> Money {
        self.update(account, |known| {
            let recorded_meanwhile = (known - snapshot.known).max(Money(0));
            // Less than was known is right after a correction, such as a repricing.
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

    /// Counts a record of this process as waiting in `file`, to which it may have moved from memory.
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

    /// Stops counting the files whose records the store has.
    pub fn forget_backlogs(&mut self, is_booked: impl Fn(&Path) -> bool) {
        let booked: Vec<Backlog> = self.backlogs.extract_if(|file, _| is_booked(file)).map(|(_, it)| it).collect();
        self.has_news_to_save |= booked.iter().any(|backlog| !backlog.sums.is_empty());
        for (account, sum) in booked.into_iter().filter(|backlog| !backlog.is_own).flat_map(|backlog| backlog.sums) {
            self.update(&account, |known| known + sum.spent);
        }
    }

    /// When the oldest of this process's records that still wait was made.
    pub fn lagging_since(&self) -> Option<Millis> {
        self.backlogs.values().filter(|backlog| backlog.is_own).map(|backlog| backlog.since).min()
    }

    /// What the store holds, as far as is known. The next process adds what it finds in the journal.
    pub fn booked(&self) -> HashMap<String, Known> {
        let booked = |(account, known): (&String, &Known)| {
            (account.clone(), Known { spent: known.spent - self.backlog(account, true).spent, ..*known })
        };
        self.latest(MOST_SAVED).into_iter().map(booked).collect()
    }

    /// Whether a balance has changed since the last call.
    pub fn take_news(&mut self) -> bool {
        std::mem::take(&mut self.has_news_to_save)
    }

    fn latest(&self, count: usize) -> Vec<(&String, &Known)> {
        let mut all: Vec<_> = self.known.iter().collect();
        all.sort_unstable_by_key(|(_, known)| std::cmp::Reverse(known.used));
        all.truncate(count);
        all
    }

    fn update(&mut self, account: &str, change: impl FnOnce(Money) -> Money) -> Money {
        if self.known.len() > MOST_KNOWN {
            self.known = self.latest(MOST_KNOWN / 2).into_iter().map(|(key, known)| (key.clone(), *known)).collect();
        }
        let known = self.known.entry(account.to_owned()).or_default();
        let spent = change(known.spent);
        self.has_news_to_save |= spent != known.spent;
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

/// What a record means for each limited account.
fn shares(line: &JournalLine, roster: &Roster) -> impl Iterator<Item = (String, Balance)> + use<> {
    let share = match line.trip.finality {
        // A dead process's estimate may be that of a call whose record is counted too.
        Finality::InFlight | Finality::Pending => Balance { reserved: line.hold(), ..Balance::default() },
        Finality::Assumed | Finality::Final => {
            Balance { spent: line.trip.cost.unwrap_or_default(), ..Balance::default() }
        }
    };
    let (client, team) = (roster.client(&line.trip.client), line.trip.team.as_ref().and_then(|team| roster.team(team)));
    let accounts = limited_accounts(client.map(|it| &**it), team.map(|it| &**it), &line.trip, &roster.config.zone);
    accounts.into_iter().map(move |account| (account.key, share))
}
