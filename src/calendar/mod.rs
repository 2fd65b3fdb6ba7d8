//! Hours, days, weeks and months in a time zone, for reports, pages and budgets alike.

mod phrases;

use std::ops::Range;

use jiff::civil::{Date, DateTime};
use jiff::tz::{Offset, TimeZone};
use jiff::{ToSpan, ZonedDateTime};

pub use phrases::{TimePhrases, deadline};

use crate::runtime::timestamp;
use pleat_wire::time::{HOUR, MINUTE, Millis};

/// In every time zone, hours begin on a quarter of a UTC hour. So sums that are kept by quarter hour can be grouped for
/// any zone.
pub const QUARTER_HOUR: Millis = 15 * MINUTE;
pub const ALL_TIME: Range<Millis> = 0..Millis::MAX / 2;

#[derive(Debug, Clone)]
pub struct Zone(TimeZone);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Unit {
    QuarterHour,
    Hour,
    Day,
    /// A week starts on Monday.
    Week,
    Month,
}

impl Default for Zone {
    fn default() -> Self {
        Self(TimeZone::UTC)
    }
}

impl std::str::FromStr for Zone {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let name = text.trim().replace(' ', "_");
        let zone = match name.eq_ignore_ascii_case("local") {
            true => TimeZone::try_system(),
            false => TimeZone::get(&name),
        };
        zone.map(Self).map_err(|_| "use a name such as Europe/Berlin or America/Los_Angeles, UTC, or local")
    }
}

impl Zone {
    pub fn name(&self) -> &str {
        self.0.iana_name().unwrap_or("local time")
    }

    pub fn offset_secs(&self, at: Millis) -> i32 {
        self.0.to_offset(timestamp(at)).seconds()
    }

    /// The hour, day, week or month that contains `at`.
    pub fn stretch(&self, unit: Unit, at: Millis) -> Range<Millis> {
        let date = self.zoned(at).date();
        match unit {
            Unit::QuarterHour => on_the_clock(at, QUARTER_HOUR, 0),
            Unit::Hour => on_the_clock(at, HOUR, Millis::from(self.offset_secs(at)) * 1000),
            Unit::Day => self.days(date, date),
            Unit::Week => {
                let monday = date.saturating_sub(date.weekday().to_monday_zero_offset().days());
                self.days(monday, monday.saturating_add(6.days()))
            }
            Unit::Month => self.days(date.first_of_month(), date.last_of_month()),
        }
    }

    /// The ISO 8601 name of the period that contains `at`.
    pub fn label(&self, unit: Unit, at: Millis) -> String {
        let pattern = match unit {
            // The offset tells apart the two hours that share a name when summer time ends.
            Unit::QuarterHour | Unit::Hour => "%FT%R%:z",
            Unit::Day => "%F",
            Unit::Week => "%G-W%V",
            Unit::Month => "%Y-%m",
        };
        self.format(self.stretch(unit, at).start, pattern)
    }

    /// Formats a time in this zone, with a `strftime` pattern.
    pub fn format(&self, at: Millis, pattern: &str) -> String {
        self.zoned(at).strftime(pattern).to_string()
    }

    pub fn rfc_3339(&self, at: Millis) -> String {
        self.format(at, "%FT%T%:z").replace("+00:00", "Z")
    }

    /// The time from the start of the day `first` to the end of the day `last`.
    fn days(&self, first: Date, last: Date) -> Range<Millis> {
        // If a change of the clocks skips midnight, this gives the day's first moment.
        let start_of =
            |date: Date| self.0.to_timestamp(DateTime::from(date)).map_or(ALL_TIME.end, |at| at.as_millisecond());
        start_of(first)..start_of(last.saturating_add(1.day()))
    }

    fn zoned(&self, at: Millis) -> ZonedDateTime {
        timestamp(at).to_zoned_datetime(self.0.clone())
    }
}

/// The date at the time `at`, in a zone that is `offset_secs` ahead of UTC.
pub fn date_at(at: Millis, offset_secs: i32) -> Date {
    Offset::from_seconds(offset_secs).unwrap_or(Offset::UTC).to_datetime(timestamp(at)).date()
}

fn on_the_clock(at: Millis, length: Millis, offset: Millis) -> Range<Millis> {
    let start = at - (at + offset).rem_euclid(length);
    start..start + length
}
