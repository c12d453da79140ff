//! The forms in which text gives a day or a time.

use anyhow::ensure;
use jiff::civil::{Date, DateTime, Time, date};
use jiff::fmt::strtime::{self, BrokenDownTime};
use jiff::fmt::temporal::Pieces;
use jiff::tz::{AmbiguousOffset, TimeZone};

use crate::text;

pub const EPOCH: DateTime = date(1970, 1, 1).at(0, 0, 0, 0);

// A built-in form is a weekday, a day, a clock and an offset from these lists, of which only the
// day is required. A space matches any white space or none. A month is a number only where the year
// comes first, because 01/02/2023 has two readings.
const WEEKDAYS: [&str; 2] = ["%A", "%a"];
const DAYS: [&str; 18] = [
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%Y.%m.%d.",
    "%Y.%m.%d",
    "%Y 年%m 月%d 日",
    "%Y 년%m 월%d 일",
    "%Y-%b-%d",
    "%d-%b-%Y",
    "%d-%B-%Y",
    "%d/%b/%Y",
    "%d %b %Y",
    "%d %B %Y",
    "%b %d, %Y",
    "%b. %d, %Y",
    "%B %d, %Y",
    "%b %d %Y",
    "%B %d %Y",
    "%b-%d-%Y",
];
const CLOCKS: [&str; 6] = [
    "%I:%M:%S %p",
    "%I:%M %p",
    "%H:%M:%S%.f",
    "%H:%M",
    "%H时%M分%S秒",
    "%H时%M分",
];
const OFFSETS: [&str; 2] = ["%z", "%:::z"];
/// C's `ctime`, in which the year follows the clock.
const CTIME: &str = "%a %b %e %H:%M:%S %Y";

/// As much of a time as the text gives.
pub struct TimeText {
    day: Date,
    pub clock: Option<Time>,
    pub zone: Option<TimeZone>,
}

impl TimeText {
    /// When the clocks change, the offset before the change applies.
    pub fn millis_in(&self, zone: &TimeZone) -> i64 {
        let local = self.day.to_datetime(self.clock.unwrap_or_default());
        let (AmbiguousOffset::Unambiguous { offset }
        | AmbiguousOffset::Gap { before: offset, .. }
        | AmbiguousOffset::Fold { before: offset, .. }) =
            zone.to_ambiguous_timestamp(local).offset();
        let millis = local.duration_since(EPOCH).as_nanos().div_euclid(1_000_000);
        millis as i64 - i64::from(offset.seconds()) * 1000
    }

    fn of(parts: &BrokenDownTime, time: &str) -> Option<Self> {
        let zone = match (parts.timestamp(), parts.offset(), parts.iana_time_zone()) {
            (Some(exact), ..) => {
                let utc = TimeZone::UTC.to_datetime(exact);
                let (day, clock, zone) = (utc.date(), Some(utc.time()), Some(TimeZone::UTC));
                return Some(Self { day, clock, zone });
            }
            (_, Some(offset), _) => Some(TimeZone::fixed(offset)),
            (_, _, Some(name)) => Some(TimeZone::get(name).ok()?),
            _ => None,
        };
        let day = parts.to_date().ok()?;
        let clock = parts.hour().map(|_| parts.to_time()).transpose().ok()?;
        // `%Y` also takes two digits, and would read 02/01/24 as the year 24.
        let has_whole_year =
            day.year() >= 1000 || time.contains(&format!("{:04}", day.year().abs()));
        (has_whole_year && day.year() >= 0).then_some(Self { day, clock, zone })
    }
}

/// Reads the whole text by a `strptime` format.
pub fn by_format(format: &str, time: &str) -> Option<TimeText> {
    let parts = strtime::parse(format, time).ok()?;
    let written = TimeText::of(&parts, time)?;
    // The parser takes one-digit parts and any year, so a Unix time could pass for a date. Text of
    // digits only must therefore have a likely year, and be exactly what the format would write.
    if parts.timestamp().is_none() && time.bytes().all(|b| b.is_ascii_digit()) {
        let is_likely = time.len() <= 8 || (1900..=2100).contains(&written.day.year());
        let local = written.day.to_datetime(written.clock.unwrap_or_default());
        let is_exact = strtime::format(format, local).is_ok_and(|again| again == time);
        return (is_likely && is_exact).then_some(written);
    }
    Some(written)
}

/// Writes a sample time in the format and reads it back. The day must survive, and any hour too.
pub fn validate_format(format: &str) -> anyhow::Result<()> {
    let sample = TimeZone::UTC.to_zoned_datetime(date(2023, 11, 25).at(21, 47, 38, 0))?;
    let time = strtime::format(format, &sample)?;
    let read = TimeText::of(&strtime::parse(format, &time)?, &time);
    ensure!(
        read.as_ref().is_some_and(|read| read.day == sample.date()),
        "it must give the year, the month and the day, and any time from the hour down, as \
         %d/%m/%Y does"
    );
    let clock = read.and_then(|read| read.clock);
    ensure!(
        clock.is_none_or(|clock| clock.hour() == sample.hour()),
        "a 12-hour clock needs %p"
    );
    Ok(())
}

/// ISO 8601, or another form that has only one meaning.
pub fn built_in(time: &str) -> Option<TimeText> {
    if let Ok(iso) = Pieces::parse(time) {
        let offset = iso.to_numeric_offset().map(TimeZone::fixed);
        return Some(TimeText {
            day: iso.date(),
            clock: iso.time(),
            zone: offset.or(iso.to_time_zone().ok()?),
        });
    }
    let time = &text::fold_width(time);
    let rest = prefixes(&WEEKDAYS, time)
        .next()
        .map_or(&**time, |(_, rest)| rest);
    let mut days = prefixes(&DAYS, rest.trim_start_matches([',', ' ']));
    days.find_map(|(day, rest)| with_clock(TimeText::of(&day, time)?.day, rest))
        .or_else(|| by_format(CTIME, time))
}

fn with_clock(day: Date, rest: &str) -> Option<TimeText> {
    let clock = prefixes(&CLOCKS, rest.trim_start_matches([',', ' ', 'T'])).next();
    let (clock, rest) = match clock {
        Some((clock, rest)) => (Some(clock.to_time().ok()?), rest.trim_start()),
        None => (None, rest.trim_start()),
    };
    let mut names = ["UTC", "GMT", "Z"].into_iter();
    let zone = match names
        .find_map(|name| rest.strip_prefix(name))
        .unwrap_or(rest)
    {
        _ if rest.is_empty() => None,
        "" => Some(TimeZone::UTC),
        offset => {
            // An offset counts only after a clock, since `-12` after a day alone could be anything.
            let whole = prefixes(&OFFSETS, offset).find(|(_, rest)| rest.is_empty());
            Some(TimeZone::fixed(clock.and(whole)?.0.offset()?))
        }
    };
    Some(TimeText { day, clock, zone })
}

/// What each of the formats reads at the start of the text, with the rest of the text.
fn prefixes<'a>(
    formats: &'static [&str],
    time: &'a str,
) -> impl Iterator<Item = (BrokenDownTime, &'a str)> {
    formats.iter().filter_map(move |format| {
        let (parts, length) = BrokenDownTime::parse_prefix(format, time).ok()?;
        Some((parts, time.get(length..)?))
    })
}
