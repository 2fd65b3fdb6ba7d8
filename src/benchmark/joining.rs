//! Matches each trial to its round-trips in the ledger, and works out its arm from them.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use anyhow::bail;
use clap::ValueEnum;
use pleat_strategies::Tokens;
use pleat_wire::hints::RequestKind;
use pleat_wire::numbers::counted;
use pleat_wire::time::{HOUR, Millis};
use strum::VariantArray;

use super::trial::{Caveat, FILE_LABEL, LoggedCall, Trial, Unjoined};
use super::{Results, harbor};
use crate::spend::trips::TripCursor;
use crate::spend::{Dimension, Figure, Outcome, Purpose, RoundTrip, Selection, Totals};
use crate::store::Connection;

/// Joins the values in an arm's name if one trial ran under several, such as two strategies.
pub(super) const MIXED: &str = " + ";
/// Joins the parts of an arm's name if `--by` has several fields.
pub(super) const KEY_SEPARATOR: &str = " / ";
/// A value that accounts for less than this share of a trial's prompt tokens belongs to a side job, such as a title by
/// a small model, and does not name the arm.
const MIN_SHARE_OF_ARM: f64 = 0.1;

/// A field of `--by`, by which trials are grouped into arms.
pub enum ArmKey {
    Ledger(Dimension),
    Label(String),
}

pub struct Joined {
    pub(super) trials: Vec<JoinedTrial>,
    pub(super) unjoined: Vec<Unjoined>,
    pub(super) notes: Vec<String>,
}

pub(super) struct JoinedTrial {
    pub task: String,
    pub arm: String,
    pub model: String,
    pub file: String,
    pub is_solved: bool,
    pub steps: u64,
    pub totals: Totals,
}

/// The round-trips that may belong to a trial, and the trial to which each has been assigned.
struct Candidates {
    trips: Vec<RoundTrip>,
    owners: Vec<Option<usize>>,
    /// The totals of each `pleat run`, by its id.
    runs: HashMap<String, Totals>,
}

impl ArmKey {
    const DIMENSIONS: [Dimension; 8] = [
        Dimension::Strategy,
        Dimension::Model,
        Dimension::Tag,
        Dimension::Harness,
        Dimension::Upstream,
        Dimension::Client,
        Dimension::Team,
        Dimension::Project,
    ];

    /// Parses a field of `--by`. A column in the user's file overrides a ledger dimension of the same name.
    pub fn new(word: &str, results: &Results) -> anyhow::Result<Self> {
        let word = word.trim().to_lowercase();
        let labels = results.labels();
        match Dimension::from_str(&word, true).ok().filter(|it| Self::DIMENSIONS.contains(it)) {
            _ if labels.contains(word.as_str()) => Ok(Self::Label(word)),
            Some(dimension) => Ok(Self::Ledger(dimension)),
            None => {
                let known: Vec<&str> = Self::DIMENSIONS.into_iter().map(Dimension::name).collect();
                let own: Vec<&str> = labels.into_iter().filter(|it| !it.is_empty() && !known.contains(it)).collect();
                bail!("invalid value '{word}' for --by: use {}", [known, own].concat().join(", "))
            }
        }
    }

    fn name_for(&self, trial: &Trial, trips: &[&RoundTrip]) -> String {
        let dimension = match self {
            Self::Ledger(dimension) => *dimension,
            Self::Label(label) => {
                return Selection::shown(trial.labels.get(label).map_or("", String::as_str)).to_owned();
            }
        };
        let is_main =
            |trip: &RoundTrip| trip.purpose == Purpose::Call && trip.kind.is_none_or(|it| it == RequestKind::Main);
        let has_main = trips.iter().any(|trip| is_main(trip));
        let mut prompts: BTreeMap<&str, Tokens> = BTreeMap::new();
        for trip in trips.iter().filter(|trip| is_main(trip) || !has_main) {
            *prompts.entry(dimension.name_in(trip)).or_default() += trip.received.max(1);
        }
        let least = prompts.values().copied().max().unwrap_or(0) as f64 * MIN_SHARE_OF_ARM;
        let names = prompts.into_iter().filter(|(_, tokens)| *tokens as f64 >= least).map(|(name, _)| match name {
            "" if dimension == Dimension::Strategy => "off",
            name => Selection::shown(name),
        });
        names.collect::<Vec<_>>().join(MIXED)
    }
}

/// Assigns the selection's round-trips to trials: by the ids of their replies or, failing that, by their sessions.
pub async fn join(
    connection: &mut Connection<'_>,
    selection: &Selection,
    results: &Results,
    by: &[ArmKey],
) -> anyhow::Result<Joined> {
    let (trials, mut unjoined, mut notes) = (&results.trials, results.unjoined.clone(), results.notes.clone());
    let mut candidates = Candidates::read(connection, selection, trials).await?;
    let found_calls = candidates.assign_by_response_id(trials);
    candidates.assign_by_conversation();
    let rivals = candidates.assign_by_session(trials, &found_calls);

    let mut trips_of: Vec<Vec<&RoundTrip>> = vec![Vec::new(); trials.len()];
    for (trip, owner) in candidates.trips.iter().zip(&candidates.owners) {
        owner.inspect(|&owner| trips_of[owner].push(trip));
    }
    let (mut joined, mut counted_trips, mut caveats) = (Vec::new(), Vec::new(), Vec::new());
    for (index, (trial, trips)) in trials.iter().zip(trips_of).enumerate() {
        let missing_calls = trial.calls.len() - found_calls[index];
        if let Some(rival) = rivals.get(&index) {
            let place = &trials[*rival].place;
            unjoined.push(trial.left_out(format!("it has the same session as {place}; give each trial its own")));
        } else if trips.is_empty() {
            unjoined.push(trial.left_out(match (trial.calls.is_empty(), trial.sessions.first()) {
                (false, _) => "the ledger has none of its replies".to_owned(),
                (true, Some(session)) => format!("the ledger has no round-trip of the session {session}"),
                (true, None) if trial.has_error => "it ended in an error before the model's first reply".to_owned(),
                (true, None) => {
                    "it has no session and no reply id; replies from Inspect's cache never reach the ledger".to_owned()
                }
            }));
        } else {
            if found_calls[index] > 0 && missing_calls > 0 {
                let (place, all) = (&trial.place, trial.calls.len());
                notes.push(format!(
                    "The ledger lacks {missing_calls} of the {all} replies of {place}, so its cost is too low."
                ));
            }
            let is_step = |trip: &&&RoundTrip| trip.purpose == Purpose::Call && trip.outcome == Outcome::Completed;
            joined.push(JoinedTrial {
                task: trial.task.clone(),
                arm: by.iter().map(|key| key.name_for(trial, &trips)).collect::<Vec<_>>().join(KEY_SEPARATOR),
                model: ArmKey::Ledger(Dimension::Model).name_for(trial, &trips),
                file: ArmKey::Label(FILE_LABEL.to_owned()).name_for(trial, &trips),
                is_solved: trial.is_solved,
                steps: trips.iter().filter(is_step).count() as u64,
                totals: trips.iter().copied().map(Totals::of).sum(),
            });
            counted_trips.extend(trips);
            caveats.push(&trial.caveats);
        }
    }
    for caveat in Caveat::VARIANTS {
        let count = caveats.iter().filter(|all| all.contains(caveat)).count();
        notes.extend((count > 0).then(|| caveat.note(count)));
    }
    notes.extend(candidates.note_on_rest_of_runs(&counted_trips));
    Ok(Joined { trials: joined, unjoined, notes })
}

/// The round-trip's session and, if that is a part of a Harbor trial, the trial's session too.
fn sessions_of(trip: &RoundTrip) -> impl Iterator<Item = &str> {
    trip.session.iter().flat_map(|session| [Some(session.as_str()), harbor::whole_session(session)]).flatten()
}

/// Whether a benchmark would not have logged this round-trip, because it is pleat's own or got no complete reply.
fn is_unlogged(trip: &RoundTrip) -> bool {
    trip.purpose != Purpose::Call || trip.outcome != Outcome::Completed
}

impl Candidates {
    async fn read(connection: &mut Connection<'_>, selection: &Selection, trials: &[Trial]) -> anyhow::Result<Self> {
        let sessions: HashSet<&str> = trials.iter().flat_map(|it| &it.sessions).map(String::as_str).collect();
        let ids: HashSet<&str> = trials.iter().flat_map(|it| &it.calls).map(|it| it.response_id.as_str()).collect();
        let is_candidate = |trip: &RoundTrip| {
            sessions_of(trip).any(|session| sessions.contains(session))
                || trip.response_id.as_deref().is_some_and(|id| ids.contains(id))
                || (!ids.is_empty() && is_unlogged(trip))
        };
        let (mut cursor, mut trips) = (TripCursor::new(selection), Vec::new());
        let mut runs: HashMap<String, Totals> = HashMap::new();
        while let Some(batch) = cursor.next(connection).await? {
            for (run, trip) in batch.iter().filter_map(|trip| Some((trip.run.clone()?, trip))) {
                *runs.entry(run).or_default() += Totals::of(trip);
            }
            trips.extend(batch.into_iter().filter(is_candidate));
        }
        Ok(Self { owners: vec![None; trips.len()], trips, runs })
    }

    /// Reports what the same runs spent outside these round-trips, so that no cost disappears silently.
    fn note_on_rest_of_runs(&self, trips: &[&RoundTrip]) -> Option<String> {
        let runs: HashSet<&String> = trips.iter().flat_map(|trip| &trip.run).collect();
        let in_trials = trips.iter().filter(|trip| trip.run.is_some()).map(|trip| -Totals::of(trip));
        let rest: Totals = runs.into_iter().filter_map(|run| self.runs.get(run).copied()).chain(in_trials).sum();
        (rest[Figure::RoundTrips] > 0).then(|| {
            format!(
                "The same runs also made {} costing {}, which no arm counts. They come from graders, retries or trials \
                 that were left out.",
                counted(rest.count(Figure::RoundTrips), "round-trip"),
                rest.cost_text()
            )
        })
    }

    /// Assigns round-trips by the ids of their replies. Returns the number of calls found for each trial.
    fn assign_by_response_id(&mut self, trials: &[Trial]) -> Vec<usize> {
        let mut with_id: HashMap<&str, Vec<usize>> = HashMap::new();
        for (index, trip) in self.trips.iter().enumerate().filter(|(_, trip)| trip.purpose == Purpose::Call) {
            with_id.entry(trip.response_id.as_deref().unwrap_or_default()).or_default().push(index);
        }
        let mut found = vec![0; trials.len()];
        let calls = trials.iter().enumerate().flat_map(|(owner, it)| it.calls.iter().map(move |call| (owner, call)));
        for (owner, call) in calls {
            let Some(free) = with_id.get_mut(call.response_id.as_str()) else { continue };
            let nearest = (0..free.len()).min_by_key(|&place| distance(call, &self.trips[free[place]]));
            if let Some(place) = nearest {
                self.owners[free.swap_remove(place)] = Some(owner);
                found[owner] += 1;
            }
        }
        found
    }

    /// Assigns each summary, ping or failed call to the trial of the nearest logged call in its conversation.
    fn assign_by_conversation(&mut self) {
        let mut logged: HashMap<&str, Vec<(Millis, usize)>> = HashMap::new();
        for (trip, owner) in self.trips.iter().zip(&self.owners).filter(|(trip, _)| !trip.conversation.is_empty()) {
            logged.entry(&trip.conversation).or_default().extend(owner.map(|owner| (trip.at, owner)));
        }
        for (trip, owner) in
            self.trips.iter().zip(&mut self.owners).filter(|(trip, it)| it.is_none() && is_unlogged(trip))
        {
            let calls = logged.get(trip.conversation.as_str()).into_iter().flatten();
            let nearest = calls.map(|(at, owner)| (at.abs_diff(trip.at), *owner)).min();
            *owner = nearest.filter(|(apart, _)| *apart <= HOUR as u64).map(|(_, owner)| owner);
        }
    }

    /// Assigns round-trips by session, for the trials with no matching reply. Returns, for each trial that shares a
    /// session, another trial that has it too.
    fn assign_by_session(&mut self, trials: &[Trial], found_calls: &[usize]) -> HashMap<usize, usize> {
        let mut claims: HashMap<&str, BTreeSet<usize>> = HashMap::new();
        for (index, trial) in trials.iter().enumerate().filter(|(index, _)| found_calls[*index] == 0) {
            trial.sessions.iter().for_each(|session| _ = claims.entry(session).or_default().insert(index));
        }
        let mut rivals = HashMap::new();
        for (trip, owner) in self.trips.iter().zip(&mut self.owners).filter(|(_, owner)| owner.is_none()) {
            let Some(claimants) = sessions_of(trip).find_map(|session| claims.get(session)) else { continue };
            *owner = claimants.first().copied();
            for &claimant in claimants {
                rivals.extend(claimants.iter().find(|&&other| other != claimant).map(|&other| (claimant, other)));
            }
        }
        rivals
    }
}

/// How badly a round-trip matches a logged call. Token counts weigh more than times.
fn distance(call: &LoggedCall, trip: &RoundTrip) -> (bool, u64) {
    let tokens_differ = call.total_tokens.is_some_and(|tokens| tokens != trip.usage.prompt() + trip.usage.output);
    (tokens_differ, call.at.map_or(0, |at| at.abs_diff(trip.at)))
}
