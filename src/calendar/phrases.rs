//! Parses dates, ranges and ages as people type them.

use std::ops::Range;

use anyhow::{anyhow, bail, ensure};
use jiff::civil::{Date, DateTime, ISOWeekDate, Weekday};
use jiff::{Timestamp, ToSpan};

use super::{ALL_TIME, Unit, Zone};
use pleat_wire::time::{DAY, HOUR, MINUTE, Millis};

const FORMS: &str = "use a day (2026-12-01, today, yesterday), a week or month (2026-W49, 2026-11, last month), a time \
                     (2026-12-01T09:00) or an age (24h, 7d, 30 days)";
/// The formats of a date, once its commas are removed. Numeric dates that end with the year are parsed separately.
const DAY_PATTERNS: [&str; 8] =
    ["%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y%m%d", "%d %B %Y", "%d %b %Y", "%B %d %Y", "%b %d %Y"];

/// A time range as it was typed. Reports and pages both use it.
#[derive(Default, Clone, Copy)]
pub struct TimePhrases<'a> {
    pub during: Option<&'a str>,
    pub since: Option<&'a str>,
    pub until: Option<&'a str>,
}

enum Meaning {
    Stretch(Range<Millis>),
    Moment(Millis),
    /// A moment that was given as an age, such as `7d`.
    Age(Millis),
}

type Read<T> = Result<T, String>;

impl TimePhrases<'_> {
    /// Returns the range that the phrases describe, rounded to quarter hours. `names` are the three flags or fields,
    /// for use in errors.
    pub fn range(self, zone: &Zone, now: Millis, names: [&str; 3]) -> anyhow::Result<Range<Millis>> {
        let [during_name, since_name, until_name] = names;
        let read = |name: &str, text: Option<&str>| {
            let invalid = |fix| anyhow!("invalid value '{}' for {name}: {fix}", text.unwrap_or_default());
            text.map(|text| meaning(text, zone, now)).transpose().map_err(invalid)
        };
        if let Some(text) = self.during.filter(|text| text.contains("..") || text.contains(" to ")) {
            bail!("invalid value '{text}' for {during_name}: give a range's ends as {since_name} and {until_name}");
        }
        let during = match read(during_name, self.during)? {
            Some(Meaning::Stretch(range)) => range,
            Some(Meaning::Moment(at)) => zone.stretch(Unit::QuarterHour, at),
            Some(age) => age.start(zone)..ALL_TIME.end,
            None => ALL_TIME,
        };
        let since = read(since_name, self.since)?.map_or(ALL_TIME.start, |since| since.start(zone));
        let until = read(until_name, self.until)?.map_or(ALL_TIME.end, |until| until.end(zone));
        ensure!(since < until, "{since_name} must come before {until_name}");
        let range = during.start.max(since)..during.end.min(until);
        ensure!(!range.is_empty(), "{during_name} lies outside {since_name} and {until_name}; drop one of them");
        Ok(range)
    }
}

/// Parses a future time: a duration from now such as `90d`, an exact time, or the end of a day or a month.
pub fn deadline(text: &str, zone: &Zone, now: Millis) -> Result<Millis, String> {
    const FUTURE_FORMS: &str = "use a length of time (12h, 90d, 6 months), a last day with its year (2027-03-31) or a time \
                         (2027-03-31T18:00)";
    let after = |span: jiff::Span| Some(zone.zoned(now).checked_add(span).ok()?.timestamp().as_millisecond());
    let at = match (text.trim().to_lowercase().parse().ok(), meaning(text, zone, now)) {
        // Pass on a specific error, such as that `3m` is ambiguous.
        (_, Err(fault)) if fault != FORMS => return Err(fault),
        (Some(span), _) => after(span),
        (None, Ok(Meaning::Stretch(range))) => Some(range.end).filter(|end| *end < ALL_TIME.end),
        (None, Ok(Meaning::Moment(at))) => Some(at),
        (None, Ok(Meaning::Age(_)) | Err(_)) => None,
    };
    match at {
        Some(at) if at > now => Ok(at),
        Some(_) => Err(format!("that is in the past; {FUTURE_FORMS}")),
        None => Err(FUTURE_FORMS.to_owned()),
    }
}

impl Meaning {
    fn start(&self, zone: &Zone) -> Millis {
        match *self {
            Self::Stretch(ref range) => range.start,
            Self::Moment(at) => zone.stretch(Unit::QuarterHour, at).start,
            Self::Age(at) => zone.stretch(Unit::Hour, at).start,
        }
    }

    fn end(&self, zone: &Zone) -> Millis {
        match *self {
            Self::Stretch(ref range) => range.end,
            Self::Moment(at) => zone.stretch(Unit::QuarterHour, at - 1).end,
            Self::Age(at) => zone.stretch(Unit::Hour, at - 1).end,
        }
    }
}

fn meaning(text: &str, zone: &Zone, now: Millis) -> Read<Meaning> {
    let text = text.to_lowercase().replace(',', " ").split_whitespace().collect::<Vec<_>>().join(" ");
    if let Some(range) = relative(&text, zone, now).or_else(|| named(&text, zone)) {
        return Ok(Meaning::Stretch(range));
    }
    if let Some(meaning) = with_month_name(&text, zone, now)? {
        return Ok(meaning);
    }
    if let Some(date) = numbers_before_year(&text)? {
        return Ok(Meaning::Stretch(zone.days(date, date)));
    }
    if let Some(at) = age(&text, zone, now)? {
        return Ok(Meaning::Age(at));
    }
    if text == "now" { Ok(Meaning::Moment(now)) } else { time(&text.to_uppercase(), zone).map(Meaning::Moment) }
}

fn relative(text: &str, zone: &Zone, now: Millis) -> Option<Range<Millis>> {
    let (unit, is_previous) = match text {
        "today" => (Unit::Day, false),
        "yesterday" => (Unit::Day, true),
        "this week" => (Unit::Week, false),
        "last week" => (Unit::Week, true),
        "this month" => (Unit::Month, false),
        "last month" => (Unit::Month, true),
        "this year" => return named(&zone.format(now, "%Y"), zone),
        "last year" => return named(&(zone.zoned(now).year() - 1).to_string(), zone),
        "all" => return Some(ALL_TIME),
        _ => return None,
    };
    let current = zone.stretch(unit, now);
    Some(if is_previous { zone.stretch(unit, current.start - 1) } else { current })
}

/// Parses a day, week, month, quarter or year, such as `2026-W49`.
fn named(text: &str, zone: &Zone) -> Option<Range<Millis>> {
    let is_number = text.bytes().all(|byte| byte.is_ascii_digit());
    let day = || named_day(text).filter(|_| !is_number || text.len() == 8).map(|day| (day, day));
    let week = || {
        let (year, number) = text.split_once("-w")?;
        let monday = ISOWeekDate::new(year.parse().ok()?, number.parse().ok()?, Weekday::Monday).ok()?.date();
        Some((monday, monday.saturating_add(6.days())))
    };
    let quarter = || {
        let (year, number) = text.split_once("-q")?;
        let first =
            Date::new(year.parse().ok()?, number.parse::<i8>().ok()?.checked_mul(3)?.checked_sub(2)?, 1).ok()?;
        Some((first, first.saturating_add(2.months()).last_of_month()))
    };
    let month = || {
        let first =
            [format!("{text}-1"), format!("{text}/1"), format!("1 {text}")].iter().find_map(|text| named_day(text))?;
        Some((first, first.last_of_month()))
    };
    let year = || named_day(&format!("{text}-1-1")).map(|first| (first, first.last_of_year()));
    day().or_else(week).or_else(quarter).or_else(month).or_else(year).map(|(first, last)| zone.days(first, last))
}

/// Parses `dec 28`, `28 december` and `dec 28 2025`, each with or without a time of day. A date without a year means
/// its most recent occurrence.
fn with_month_name(text: &str, zone: &Zone, now: Millis) -> Read<Option<Meaning>> {
    /// The latest 29 February can be this many years back.
    const MAX_YEARS_BACK: i16 = 8;
    let (day, clock) = text.rsplit_once(' ').filter(|(_, clock)| clock.contains(':')).unwrap_or((text, ""));
    let today = zone.zoned(now).date();
    let in_year = |year| named_day(&format!("{day} {year}")).filter(|date| *date <= today);
    let dated = named_day(day).or_else(|| (today.year() - MAX_YEARS_BACK..=today.year()).rev().find_map(in_year));
    match dated.filter(|_| day.contains(char::is_alphabetic)) {
        Some(date) if clock.is_empty() => Ok(Some(Meaning::Stretch(zone.days(date, date)))),
        Some(date) => time(&format!("{date}T{clock:0>5}"), zone).map(|at| Some(Meaning::Moment(at))),
        None => Ok(None),
    }
}

fn named_day(text: &str) -> Option<Date> {
    DAY_PATTERNS.iter().filter_map(|pattern| Date::strptime(pattern, text).ok()).find(|date| date.year() >= 1970)
}

/// Parses a date that ends with its year. `24.12.2026` and `12/24/2026` are clear, but `12/01/2026` is ambiguous.
fn numbers_before_year(text: &str) -> Read<Option<Date>> {
    let numbers: Option<Vec<i16>> = text.split(['/', '.', '-']).map(|number| number.parse().ok()).collect();
    let Some(&[one, other, year]) = numbers.as_deref() else { return Ok(None) };
    if one > 31 {
        return Err("there is no such day".to_owned());
    } else if year < 1970 {
        return Err("that can be read several ways; write the whole year first, as in 2026-12-01".to_owned());
    }
    let date = |month: i16, day: i16| Date::new(year, month.try_into().ok()?, day.try_into().ok()?).ok();
    match (date(one, other), date(other, one)) {
        (Some(us), Some(european)) if us != european => Err(format!(
            "that is ambiguous; write {us} for {} or {european} for {}",
            us.strftime("%B %-d"),
            european.strftime("%-d %B")
        )),
        (None, None) => Err("there is no such day".to_owned()),
        (us, european) => Ok(us.or(european)),
    }
}

fn age(text: &str, zone: &Zone, now: Millis) -> Read<Option<Millis>> {
    let text = text.trim_start_matches("last ").trim_start_matches("past ").trim_end_matches(" ago");
    let unit = text.trim_start_matches(|letter: char| letter.is_ascii_digit());
    let Ok(count) = text[..text.len() - unit.len()].parse::<u16>() else { return Ok(None) };
    let ago = |length: Millis| now - Millis::from(count) * length;
    let months_ago = |months: i32| {
        let then = jiff::Span::new().try_months(months).and_then(|span| zone.zoned(now).checked_sub(span));
        then.map_or(0, |then| then.timestamp().as_millisecond())
    };
    let at = match unit.trim() {
        "m" => return Err(format!("that is ambiguous; write \"{count} minutes\" or \"{count} months\"")),
        "min" | "mins" | "minute" | "minutes" => ago(MINUTE),
        "h" | "hr" | "hrs" | "hour" | "hours" => ago(HOUR),
        "d" | "day" | "days" => ago(DAY),
        "w" | "week" | "weeks" => ago(7 * DAY),
        "mo" | "month" | "months" => months_ago(count.into()),
        "y" | "year" | "years" => months_ago(12 * i32::from(count)),
        _ => return Ok(None),
    };
    Ok(Some(at.max(0)))
}

fn time(text: &str, zone: &Zone) -> Read<Millis> {
    if let Ok(at) = text.parse::<Timestamp>() {
        return Ok(at.as_millisecond());
    }
    let on_the_clock: DateTime = text.parse().map_err(|_| FORMS)?;
    let at = zone.0.to_ambiguous_timestamp(on_the_clock).unambiguous().map_err(|_| {
        format!(
            "that time is skipped or repeated in {}, because the clocks change; add an offset such as +01:00",
            zone.name()
        )
    })?;
    Ok(at.as_millisecond())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn during(text: &str, zone: &str) -> String {
        let zone: Zone = zone.parse().unwrap();
        let now = "2026-12-27T23:40:00Z".parse::<Timestamp>().unwrap().as_millisecond();
        let shown = |at| if at == ALL_TIME.end { String::new() } else { Zone::default().format(at, "%F %R") };
        let range = TimePhrases { during: Some(text), ..TimePhrases::default() }.range(
            &zone,
            now,
            ["--during", "--since", "--until"],
        );
        range.map_or_else(|error| error.to_string(), |range| format!("{}..{}", shown(range.start), shown(range.end)))
    }

    #[test]
    fn each_way_to_write_a_range_gives_it() {
        let ranges: [(&str, &[&str]); 13] = [
            (
                "2026-12-27 23:00..2026-12-28 23:00",
                &["today", " Today ", "28.12.2026", "12/28/2026", "Dec 28, 2026", "Dec 28", "28 December"],
            ),
            ("2025-12-28 23:00..2025-12-29 23:00", &["Dec 29", "Dec 29 2025"]),
            ("2024-02-28 23:00..2024-02-29 23:00", &["Feb 29"]),
            (
                "2026-12-26 23:00..2026-12-27 23:00",
                &["yesterday", "2026-12-27", "2026/12/27", "27 December 2026", "20261227"],
            ),
            ("2026-10-31 23:00..2026-11-30 23:00", &["2026-11", "2026/11", "last month", "nov 2026", "November 2026"]),
            ("2026-09-30 22:00..2026-12-31 23:00", &["2026-Q4"]),
            ("2026-09-30 22:00..2026-10-31 23:00", &["2026-10"]),
            ("2026-12-27 23:00..2027-01-03 23:00", &["this week", "2026-W53"]),
            ("2025-12-31 23:00..2026-12-31 23:00", &["2026", "this year"]),
            ("2026-11-27 23:00..", &["30d", "30 days", "last 30 days", "30 Days ago", "720h", "1 month"]),
            (
                "2026-12-01 08:00..2026-12-01 08:15",
                &["2026-12-01T09:10", "2026-12-01 09:00", "2026-12-01T08:00Z", "Dec 1, 9:00", "Dec 1 2026, 09:10"],
            ),
            ("2026-10-25 01:30..2026-10-25 01:45", &["2026-10-25T02:30+01:00"]),
            ("2026-03-02 23:00..2026-03-03 23:00", &["3/3/2026", "2026-3-3"]),
        ];
        for (range, phrases) in ranges {
            phrases.iter().for_each(|phrase| assert_eq!(during(phrase, "europe/berlin"), range, "{phrase}"));
        }
        assert_eq!(during("24h", "Asia/Kolkata"), "2026-12-26 23:30..");
        // That day has no midnight.
        assert_eq!(during("2026-09-06", "America/Santiago"), "2026-09-06 04:00..2026-09-07 03:00");
    }

    #[test]
    fn what_has_two_readings_or_none_is_refused_by_name() {
        let refusals = [
            ("12/01/2026", "2026-12-01 for December 1 or 2026-01-12 for 12 January"),
            ("01-02-03", "whole year"),
            ("1m", "\"1 minutes\" or \"1 months\""),
            ("2026-10-25 02:30", "the clocks change"),
            ("2026-02-30", "no such day"),
            ("2026-01-01..2026-02-01", "--since and --until"),
            ("202611", "use a day"),
            ("30", "use a day"),
            ("2026-13", "use a day"),
        ];
        for (phrase, fix) in refusals {
            let error = during(phrase, "Europe/Berlin");
            assert!(error.contains(&format!("'{phrase}' for --during")) && error.contains(fix), "{phrase}: {error}");
        }
    }
}
