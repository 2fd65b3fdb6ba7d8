//! Decides whether a ping is worth its price when a conversation pauses and its cached prompt is about to expire.

#[cfg(test)]
mod replay;

use pleat_strategies::Tokens;

use pleat_wire::Usage;
use pleat_wire::prices::{Money, Prices};
use pleat_wire::time::{HOUR, Millis, SECOND};

const MAX_PINGS: usize = 6;
/// A ping is sent this fraction of the cache's lifetime before expiry: 20 seconds for a cache of five minutes, and at
/// least `MIN_LEAD`.
const LEAD_DIVISOR: Millis = 15;
const MIN_LEAD: Millis = 3 * SECOND;
/// A discount on the expected gain. Not every conversation that resumes hits the cache, and the longest conversations
/// are the likeliest to be over.
const CAUTION: f64 = 0.8;
/// The prior, which is fitted to public sessions, weighs as much as this many of an agent's own pauses.
const PRIOR_WEIGHT: f64 = 20.0;
/// After this many pauses the counts are halved, so that recent pauses weigh more.
const MAX_COUNTED_PAUSES: f64 = 200.0;

/// The price of one ping, and what it saves if the conversation resumes before the cache expires again.
#[derive(Debug, Clone, Copy)]
pub struct PingValue {
    price: Money,
    gain: Money,
}

/// What a paused conversation is waiting for. A tool nearly always returns, but a user often does not.
#[derive(Debug, Clone, Copy)]
pub enum Awaited {
    Tool,
    User,
}

/// How one agent's pauses have ended, by what they waited for and by the number of the ping.
#[derive(Default)]
pub struct PauseHistory([[Outcomes; MAX_PINGS]; 2]);

/// `reached` counts the pauses that lasted until this ping was due. `bridged` counts those among them that ended while
/// this ping alone kept the cache.
#[derive(Default)]
struct Outcomes {
    reached: f64,
    bridged: f64,
}

/// The idle time after a request, during which its prompt expires from the cache unless something reads it.
#[derive(Debug, Clone, Copy)]
pub struct Pause {
    started: Millis,
    lifetime: Millis,
    awaited: Awaited,
    value: PingValue,
    pings: usize,
}

impl PingValue {
    /// Values a ping for a prompt with this `usage`. If the cache expires, the next request must write `rewritten`
    /// tokens, which is fewer than were cached if it makes a cut.
    pub fn new(prices: &Prices, usage: Usage, rewritten: Tokens) -> Self {
        let cached = usage.cache_read + usage.cache_write;
        let read = Usage { cache_read: cached, ..Usage::default() };
        let rewrite = Usage { cache_write: rewritten.min(cached), ..Usage::default() };
        Self {
            price: prices.cost(&Usage { input: usage.input, output: 1, ..read }),
            gain: Money(prices.cost(&rewrite).0 - prices.cost(&read).0),
        }
    }
}

impl Pause {
    /// Begins a pause. Returns `None` for a cache that lasts an hour or more, because few users who stay away that long
    /// return within the next hour.
    pub fn new(started: Millis, lifetime: Millis, awaited: Awaited, value: PingValue) -> Option<Self> {
        (2 * MIN_LEAD..HOUR).contains(&lifetime).then_some(Self { started, lifetime, awaited, value, pings: 0 })
    }

    pub fn next_ping_at(&self) -> Millis {
        self.started + self.due_after(self.pings)
    }

    pub fn expires_at(&self) -> Millis {
        self.started + self.expires_after(self.pings)
    }

    /// Whether the pause has lasted longer than the maximum number of pings could keep the cache.
    pub fn is_over_at(&self, now: Millis) -> bool {
        now - self.started > self.expires_after(MAX_PINGS)
    }

    /// Returns true if the next ping is expected to save more than it costs, and then counts it as sent.
    pub fn take_ping(&mut self, history: &PauseHistory) -> bool {
        let ping = self.pings;
        let Some(Outcomes { reached, bridged }) = history.0[self.awaited as usize].get(ping) else { return false };
        let still_pausing = |length| self.awaited.still_pausing(length);
        let ended_in_time = still_pausing(self.expires_after(ping)) - still_pausing(self.expires_after(ping + 1));
        let prior = ended_in_time / still_pausing(self.due_after(ping));
        let chance = (prior * PRIOR_WEIGHT + bridged) / (PRIOR_WEIGHT + reached);
        let pays = self.value.gain.times(chance * CAUTION) > self.value.price;
        self.pings += usize::from(pays);
        pays
    }

    /// Records the pause's length in `history`, whether or not any ping was sent.
    pub fn end(&self, now: Millis, history: &mut PauseHistory) {
        let length = now - self.started;
        let by_ping = history.0[self.awaited as usize].iter_mut().enumerate();
        for (ping, Outcomes { reached, bridged }) in by_ping.take_while(|(ping, _)| length > self.due_after(*ping)) {
            *reached += 1.0;
            *bridged += f64::from(self.expires_after(ping) < length && length <= self.expires_after(ping + 1));
            if *reached > MAX_COUNTED_PAUSES {
                *reached /= 2.0;
                *bridged /= 2.0;
            }
        }
    }

    /// The time from the pause's start until the next ping is due, after this many pings.
    fn due_after(&self, pings: usize) -> Millis {
        let lead = (self.lifetime / LEAD_DIVISOR).max(MIN_LEAD);
        (self.lifetime - lead) * (pings as Millis + 1)
    }

    /// The time from the pause's start until the cache expires, after this many pings.
    fn expires_after(&self, pings: usize) -> Millis {
        self.lifetime + pings.checked_sub(1).map_or(0, |last| self.due_after(last))
    }
}

impl Awaited {
    /// A value proportional to the share of pauses that last at least `length`. Some of the pauses that reach 280
    /// seconds never end. The curve is fitted to Claude Code sessions with a one-hour cache, whose users had no reason
    /// to hurry.
    fn still_pausing(self, length: Millis) -> f64 {
        let endless = match self {
            Self::Tool => 0.05,
            Self::User => 0.4,
        };
        endless + (1.0 - endless) * ((280 * SECOND) as f64 / length as f64).powf(0.85)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use pleat_wire::prices::Rate;
    use pleat_wire::time::{DAY, MINUTE};

    fn pause(read_price: f64, rewritten: Tokens) -> Pause {
        let rates = [3.0, 15.0, read_price, 3.75, 6.0].map(|usd| Some(Rate::per_million(usd)));
        let usage = Usage { cache_read: 100_000, ..Usage::default() };
        Pause::new(0, 5 * MINUTE, Awaited::User, PingValue::new(&Prices::from_parts(rates).unwrap(), usage, rewritten))
            .unwrap()
    }

    fn pings(mut pause: Pause, history: &PauseHistory) -> usize {
        (0..20).take_while(|_| pause.take_ping(history)).count()
    }

    #[test]
    fn the_number_of_pings_follows_what_they_can_save() {
        let history = PauseHistory::default();
        assert_eq!(pings(pause(0.3, 100_000), &history), 2);
        assert_eq!(pings(pause(0.15, 100_000), &history), 4);
        assert_eq!(pings(Pause { awaited: Awaited::Tool, ..pause(0.3, 100_000) }, &history), 5);
        assert_eq!(pings(pause(1.5, 100_000), &history), 0);
        assert_eq!(pings(pause(0.3, 20_000), &history), 0, "a cut makes the rewrite cheap");
    }

    #[test]
    fn an_agent_s_pauses_are_learned_and_unlearned() {
        let mut history = PauseHistory::default();
        (0..40).for_each(|_| pause(0.3, 100_000).end(DAY, &mut history));
        assert_eq!(pings(pause(0.3, 100_000), &history), 0);
        (0..10).for_each(|_| pause(0.3, 100_000).end(7 * MINUTE, &mut history));
        assert_eq!(pings(pause(0.3, 100_000), &history), 1);
    }
}
