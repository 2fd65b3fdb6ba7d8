//! The trusted time, which decides what is old enough to delete. One start with a wrong clock must not empty the store,
//! so a clock that has jumped ahead is trusted only once it has stayed there for days.

use super::{Connection, Lock, Result};
use crate::runtime::timestamp;
use pleat_wire::time::{DAY, HOUR, Millis};

/// The largest step that is trusted at once. A machine that is used every day never takes a larger one.
const MAX_STEP: Millis = 25 * HOUR;
/// A jump is trusted when it was first seen this long ago. A clock that is further on than that has jumped again.
const CONFIRMATION: std::ops::Range<Millis> = 3 * DAY..60 * DAY;

#[derive(Debug, Clone, Copy, PartialEq)]
struct Clock {
    trusted: Millis,
    leap_seen: Option<Millis>,
}

impl Clock {
    fn after_reading(self, now: Millis) -> Self {
        let since_leap = self.leap_seen.map(|seen| now - seen);
        if now - self.trusted <= MAX_STEP || since_leap.is_some_and(|since| CONFIRMATION.contains(&since)) {
            return Self { trusted: now, leap_seen: None };
        }
        let is_same_leap = since_leap.is_some_and(|since| (0..CONFIRMATION.start).contains(&since));
        if is_same_leap { self } else { Self { leap_seen: Some(now), ..self } }
    }
}

/// Returns `now` if it can be trusted, and otherwise the last time that could be.
pub async fn trusted_time(connection: &mut Connection<'_>, now: Millis) -> Result<Millis> {
    connection.begin(Lock::Clock);
    let read =
        |row: &super::Row| Ok(Clock { trusted: row.get(0)?, leap_seen: Some(row.get(1)?).filter(|at| *at != 0) });
    let stored = connection.query("SELECT trusted, leap_seen FROM clock", &[], read).await?.pop();
    let before = stored.unwrap_or(Clock { trusted: 0, leap_seen: None });
    let clock = before.after_reading(now);
    connection.queue("DELETE FROM clock", []);
    connection.queue("INSERT INTO clock VALUES ($1, $2)", [clock.trusted.into(), clock.leap_seen.unwrap_or(0).into()]);
    connection.commit().await?;
    if clock.leap_seen.is_some() && clock != before {
        tracing::info!(
            "the clock has jumped far ahead since {:.0}. In case the clock is wrong, \
             pleat deletes nothing more for {} days",
            timestamp(clock.trusted),
            CONFIRMATION.start / DAY
        );
    }
    Ok(clock.trusted)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The trusted day after each reading, for a store that was last used on day 100.
    fn trusted_days<const N: usize>(readings: [Millis; N]) -> [Millis; N] {
        let mut clock = Clock { trusted: 100 * DAY, leap_seen: None };
        readings.map(|day| {
            clock = clock.after_reading(day * DAY);
            clock.trusted / DAY
        })
    }

    #[test]
    fn a_leap_is_believed_only_after_it_has_lasted() {
        assert_eq!(trusted_days([101, 102, 103]), [101, 102, 103]);
        assert_eq!(trusted_days([466, 467, 468, 469, 470]), [100, 100, 100, 469, 470]);
        assert_eq!(trusted_days([466, 101, 470]), [100, 101, 101], "a right clock in between ends the leap");
        assert_eq!(trusted_days([466, 900, 466]), [100, 100, 100], "two wrong clocks do not confirm each other");
        assert_eq!(trusted_days([107, 114, 121, 128]), [100, 114, 114, 128], "a machine that runs once a week");
        assert_eq!(trusted_days([1, 101, 104]), [1, 1, 104], "a clock that fell back only delays");
    }
}
