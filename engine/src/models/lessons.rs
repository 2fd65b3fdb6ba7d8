//! Lessons: limits of a model that pleat has inferred from the provider's replies. A lesson always applies to the
//! conversation that learned it. It applies to others only with enough evidence; see [`Lessons::reach`].

use std::collections::{BTreeMap, BTreeSet};

use pleat_strategies::Tokens;
use serde::{Deserialize, Serialize};

use pleat_wire::time::{DAY, Millis};

/// Providers change their limits, so a lesson expires. The way a model signs its reasoning rarely changes, so that
/// lesson lasts longer.
const LIFETIME: Millis = DAY;
const REASONING_LIFETIME: Millis = 42 * DAY;
const SEVERAL_CONVERSATIONS: usize = 3;
const MAX_LESSONS_PER_CLIENT: usize = 24;
/// There is one acceptance for each set of beta headers. Clients choose those, so the number needs a bound.
const MAX_ACCEPTANCES: usize = 64;
/// A generous estimate of the bytes on the wire for each token of history.
pub const WIRE_BYTES_PER_TOKEN: u64 = 6;

/// The thing in a request that a lesson limits. A feature that the provider refuses outright has the limit 0.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum, strum::IntoStaticStr,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Subject {
    /// The size of the context window
    Window,
    /// The largest request, in bytes
    Bytes,
    /// The most attachments in a request
    Images,
    /// That the model refuses reasoning which follows a cut
    BoundReasoning,
    /// That the provider refuses a request for usage in a stream
    UsageOption,
    /// That the provider refuses cache marks
    CacheMarks,
}

/// The behaviour of the upstream from which a lesson was inferred.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum LessonEvidence {
    Refusal,
    /// The refusal gave no limit, so the lesson's limit is a guess.
    VagueRefusal,
    FullWindow,
    FlatUsage,
    /// An earlier release stored the lesson and did not record its evidence.
    Unrecorded,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Lesson {
    pub subject: Subject,
    pub limit: u64,
    pub sign: LessonEvidence,
    /// The amount of the subject in the request, by pleat's own count.
    pub sent: u64,
    /// A retry within the limit was accepted, or the reply itself proved the limit.
    pub is_confirmed: bool,
    /// The lesson is disproved: a request beyond the limit has since been accepted.
    pub is_void: bool,
    /// The window according to the settings, the model list or the catalogue. If that changes, the server has changed
    /// and the lesson no longer applies.
    pub stated_window: Option<Tokens>,
    /// The hash of the request's beta headers, which can change a model's limits.
    pub betas: String,
    pub client: String,
    pub conversation: String,
    pub at: Millis,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum LessonScope {
    Conversation,
    Client,
    Everyone,
}

/// The request for which a model's limits are looked up.
#[derive(Clone, Copy, Default)]
pub struct Requester<'a> {
    pub client: &'a str,
    pub betas: &'a str,
    /// The window that the request itself asks for.
    pub window: Option<Tokens>,
    /// The lessons that the request's own conversation has learned.
    pub own_lessons: &'a [Lesson],
    pub now: Millis,
}

/// The largest amount of a subject that the upstream has recently accepted.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Acceptance {
    subject: Subject,
    betas: String,
    amount: u64,
    at: Millis,
}

/// The lessons of all conversations about one model. Only the evidence is stored; whom a lesson applies to is computed
/// on each lookup.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Lessons {
    seen: Vec<Lesson>,
    accepted: Vec<Acceptance>,
    /// When the operator last ran `pleat models forget` for each subject.
    forgotten: BTreeMap<Subject, Millis>,
}

impl Subject {
    /// Returns the beta headers that matter for this subject. They can change a model's window, but no other limit.
    fn scope(self, betas: &str) -> &str {
        if self == Self::Window { betas } else { "" }
    }
}

impl Lesson {
    /// Whether the request could really have exceeded the limit. Token counts are estimates, so they get a wide margin.
    fn agrees_with_request(&self) -> bool {
        match self.subject {
            Subject::Window => self.sent * 2 > self.limit,
            _ => self.sent > self.limit,
        }
    }

    fn is_about(&self, subject: Subject, betas: &str) -> bool {
        self.subject == subject && subject.scope(&self.betas) == subject.scope(betas)
    }

    pub fn is_disproved_by(&self, accepted: u64) -> bool {
        accepted > self.limit + self.limit / 50
    }

    fn is_same_as(&self, other: &Self) -> bool {
        self.is_about(other.subject, &other.betas) && self.conversation == other.conversation
    }

    fn has_expired(&self, now: Millis) -> bool {
        now - self.at >= if self.subject == Subject::BoundReasoning { REASONING_LIFETIME } else { LIFETIME }
    }
}

/// Describes the lesson for the log and for `pleat models`.
impl std::fmt::Display for Lesson {
    fn fmt(&self, text: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { limit, sent, .. } = self;
        match self.subject {
            Subject::Window => write!(text, "the window is {limit} tokens")?,
            Subject::Bytes => write!(text, "a request may have {limit} bytes")?,
            Subject::Images => write!(text, "a request may have {limit} attachments")?,
            Subject::BoundReasoning => {
                return text.write_str("the provider refuses old reasoning once the history before it is edited");
            }
            Subject::UsageOption => return text.write_str("the provider refuses a request for usage on a stream"),
            Subject::CacheMarks => return text.write_str("the provider refuses cache marks"),
        }
        match self.sign {
            LessonEvidence::Refusal => write!(text, ", as the provider said when it refused a request with {sent}"),
            LessonEvidence::VagueRefusal => {
                write!(text, ", which is a guess after the provider refused a request with {sent}")
            }
            LessonEvidence::FullWindow => text.write_str(", since a reply filled it"),
            LessonEvidence::FlatUsage => {
                write!(text, ", since the reported usage stopped there while the prompt grew to {sent}")
            }
            LessonEvidence::Unrecorded => text.write_str(", as an earlier release found"),
        }
    }
}

impl Lessons {
    /// Returns the tightest learned limit that applies to this requester.
    pub fn limit(&self, subject: Subject, requester: Requester<'_>, stated_window: Option<Tokens>) -> Option<u64> {
        let applies = |lesson: &&Lesson| {
            lesson.is_about(subject, requester.betas) && self.is_current(lesson, stated_window, requester.now)
        };
        let reaches = |lesson: &&Lesson| match self.reach(lesson, requester.now) {
            LessonScope::Conversation => false,
            LessonScope::Client => lesson.client == requester.client,
            LessonScope::Everyone => true,
        };
        let others = self.seen.iter().filter(applies).filter(reaches);
        requester.own_lessons.iter().filter(applies).chain(others).map(|lesson| lesson.limit).min()
    }

    /// Decides whom a lesson applies to. A lesson that is implausible for its own request applies only to that
    /// conversation. One that is confirmed, is not a guess and contradicts no better source applies to everyone. Any
    /// other needs several conversations to agree, and if they all belong to one client, it applies only to that
    /// client.
    pub fn reach(&self, lesson: &Lesson, now: Millis) -> LessonScope {
        let is_credible = |lesson: &Lesson| !lesson.is_void && lesson.agrees_with_request();
        if !is_credible(lesson) {
            return LessonScope::Conversation;
        }
        if lesson.is_confirmed && lesson.sign != LessonEvidence::VagueRefusal && !self.contradicts(lesson, now) {
            return LessonScope::Everyone;
        }
        let supports = |other: &&Lesson| {
            let is_alike = other.is_about(lesson.subject, &lesson.betas) && other.limit <= lesson.limit;
            is_alike && is_credible(other) && self.is_current(other, lesson.stated_window, now)
        };
        let witnesses: Vec<&Lesson> = self.seen.iter().filter(supports).collect();
        let clients: BTreeSet<&str> = witnesses.iter().map(|witness| witness.client.as_str()).collect();
        match clients.len() {
            _ if witnesses.len() < SEVERAL_CONVERSATIONS => LessonScope::Conversation,
            1 => LessonScope::Client,
            _ => LessonScope::Everyone,
        }
    }

    /// The lessons that have neither expired nor been forgotten, oldest first.
    pub fn current(&self, stated_window: Option<Tokens>, now: Millis) -> impl Iterator<Item = &Lesson> {
        self.seen.iter().filter(move |lesson| self.is_current(lesson, stated_window, now))
    }

    pub fn largest_accepted(&self, subject: Subject, betas: &str, now: Millis) -> u64 {
        let is_wanted =
            |it: &&Acceptance| it.subject == subject && it.betas == subject.scope(betas) && now - it.at < LIFETIME;
        self.accepted.iter().find(is_wanted).map_or(0, |acceptance| acceptance.amount)
    }

    /// Adds a lesson. It replaces the same conversation's earlier lesson on that subject, so a conversation counts
    /// once.
    pub fn add(&mut self, mut lesson: Lesson) {
        if let Some(known) = self.seen.iter().find(|known| known.is_same_as(&lesson)) {
            if known.at > lesson.at {
                return;
            }
            let is_copy = (known.at, known.limit) == (lesson.at, lesson.limit);
            lesson.is_void |= is_copy && known.is_void;
            lesson.is_confirmed |= is_copy && known.is_confirmed;
        }
        self.seen.retain(|known| !known.is_same_as(&lesson) && !known.has_expired(lesson.at));
        let is_same_client = |known: &Lesson| known.client == lesson.client;
        let is_full = self.seen.iter().filter(|known| is_same_client(known)).count() >= MAX_LESSONS_PER_CLIENT;
        if let Some(oldest) = self.seen.iter().position(is_same_client).filter(|_| is_full) {
            self.seen.remove(oldest);
        }
        self.seen.push(lesson);
        self.seen.sort_by(|a, b| (a.at, &a.conversation, a.subject).cmp(&(b.at, &b.conversation, b.subject)));
    }

    /// Records that the upstream accepted `amount` in a request sent at the time `at`. Returns true if that disproved a
    /// lesson.
    pub fn accept(&mut self, subject: Subject, betas: &str, amount: u64, at: Millis) -> bool {
        if amount > 0 && amount >= self.largest_accepted(subject, betas, at) {
            self.keep(Acceptance { subject, betas: subject.scope(betas).to_owned(), amount, at });
        }
        let mut has_voided = false;
        for lesson in self.seen.iter_mut().filter(|lesson| !lesson.is_void && lesson.at <= at) {
            lesson.is_void = lesson.is_about(subject, betas) && lesson.is_disproved_by(amount);
            has_voided |= lesson.is_void;
        }
        has_voided
    }

    /// Forgets all lessons on a subject up to now, including the copies in conversations' states.
    pub fn forget(&mut self, subject: Subject, now: Millis) {
        let forgotten = self.forgotten.entry(subject).or_insert(now);
        *forgotten = now.max(*forgotten);
    }

    /// Merges in another process's lessons.
    pub fn merge(&mut self, theirs: Self, now: Millis) {
        theirs.forgotten.into_iter().for_each(|(subject, at)| self.forget(subject, at));
        theirs.seen.into_iter().for_each(|lesson| self.add(lesson));
        for Acceptance { subject, betas, amount, at } in theirs.accepted {
            if now - at < LIFETIME && amount > self.largest_accepted(subject, &betas, now) {
                self.accept(subject, &betas, amount, at);
            }
        }
    }

    /// Stores an acceptance. If there are too many, the one for the smallest window is dropped.
    fn keep(&mut self, newest: Acceptance) {
        let is_other = |it: &Acceptance| (it.subject, &it.betas) != (newest.subject, &newest.betas);
        self.accepted.retain(|it| is_other(it) && newest.at - it.at < LIFETIME);
        self.accepted.push(newest);
        self.accepted.sort_by_key(|it| std::cmp::Reverse((it.subject, it.amount)));
        self.accepted.truncate(MAX_ACCEPTANCES);
    }

    fn contradicts(&self, lesson: &Lesson, now: Millis) -> bool {
        let is_under_stated = lesson.stated_window.is_some_and(|window| match lesson.subject {
            Subject::Window => lesson.is_disproved_by(window),
            Subject::Bytes => lesson.is_disproved_by(window * WIRE_BYTES_PER_TOKEN),
            _ => false,
        });
        is_under_stated || lesson.is_disproved_by(self.largest_accepted(lesson.subject, &lesson.betas, now))
    }

    fn is_current(&self, lesson: &Lesson, stated_window: Option<Tokens>, now: Millis) -> bool {
        let is_forgotten = self.forgotten.get(&lesson.subject).is_some_and(|&at| lesson.at <= at);
        !is_forgotten && !lesson.has_expired(now) && lesson.stated_window == stated_window
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn confirmed(subject: Subject, limit: u64, betas: &str, at: Millis) -> Lesson {
        Lesson {
            subject,
            limit,
            sign: LessonEvidence::Refusal,
            sent: limit + 1,
            is_confirmed: true,
            is_void: false,
            stated_window: None,
            betas: betas.to_owned(),
            client: "anna".to_owned(),
            conversation: "one".to_owned(),
            at,
        }
    }

    #[test]
    fn a_lapsed_acceptance_in_the_store_does_not_replace_today_s() {
        let [mut stored, mut own] = [Lessons::default(), Lessons::default()];
        stored.accept(Subject::Window, "", 150_000, 0);
        own.accept(Subject::Window, "", 120_000, DAY + 1);
        own.merge(stored, DAY + 2);
        assert_eq!(own.reach(&confirmed(Subject::Window, 8000, "", DAY + 2), DAY + 2), LessonScope::Conversation);
    }

    #[test]
    fn beta_headers_get_round_no_acceptance() {
        let mut lessons = Lessons::default();
        lessons.accept(Subject::Images, "", 20, 0);
        lessons.accept(Subject::Window, "", 120_000, 0);
        (0..200).for_each(|set| _ = lessons.accept(Subject::Window, &set.to_string(), 100, 0));
        assert_eq!(lessons.reach(&confirmed(Subject::Images, 2, "own", 1), 1), LessonScope::Conversation);
        assert_eq!(lessons.reach(&confirmed(Subject::Window, 8000, "", 1), 1), LessonScope::Conversation);
        assert_eq!(lessons.reach(&confirmed(Subject::Images, 20, "own", 1), 1), LessonScope::Everyone);
    }

    #[test]
    fn a_lesson_lapses_after_a_day() {
        let mut lessons = Lessons::default();
        lessons.add(confirmed(Subject::Window, 8000, "", 0));
        let limit = |now| lessons.limit(Subject::Window, Requester { now, ..Requester::default() }, None);
        assert_eq!([limit(DAY - 1), limit(DAY)], [Some(8000), None]);
    }
}
