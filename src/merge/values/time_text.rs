//! The forms in which text gives a day or a time.

use anyhow::ensure;
use itertools::Itertools;
use jiff::civil::{Date, DateTime, Time, date};
use jiff::fmt::strtime::{self, BrokenDownTime};
use jiff::fmt::temporal::Pieces;
use jiff::tz::{AmbiguousOffset, Offset, TimeZone};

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
    pub day: Date,
    pub clock: Option<Time>,
    pub zone: Option<TimeZone>,
}

pub fn midnight_utc(day: Date) -> i64 {
    day.duration_since(EPOCH.date()).as_secs() * 1000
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

    fn of(parts: &BrokenDownTime) -> Option<Self> {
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
        (day.year() >= 0).then_some(Self { day, clock, zone })
    }
}

/// What the format reads at the start of the text, with the rest of the text.
fn prefix<'a>(format: &str, time: &'a str) -> Option<(BrokenDownTime, &'a str)> {
    let (parts, length) = BrokenDownTime::parse_prefix(format, time).ok()?;
    // `%Y` also takes two digits, and would read 02/01/24 as the year 24. Four digits are the year
    // only if changing them changes it, since the same ones may be in a fraction or an offset.
    if let Some(year @ 0..1000) = parts.year() {
        let is_the_year = |(at, _)| {
            let later = format!("{}2{}", &time[..at], &time[at + 1..]);
            let read = BrokenDownTime::parse_prefix(format, later);
            read.is_ok_and(|(parts, _)| parts.year() == Some(year + 2000))
        };
        time[..time.floor_char_boundary(length)]
            .match_indices(&format!("{year:04}"))
            .find(|found| is_the_year(*found))?;
    }
    Some((parts, time.get(length..)?))
}

/// The letter of each directive in a format, with the literal text that follows it.
fn directives(format: &str) -> impl Iterator<Item = (char, &str)> {
    format.split('%').skip(1).filter_map(|piece| {
        let piece = piece.trim_start_matches(|c: char| c.is_ascii_digit() || "-_^#.:".contains(c));
        let letter = piece.chars().next()?;
        Some((letter, &piece[letter.len_utf8()..]))
    })
}

/// The zone that a format spells out: `Z`, `GMT`, `UTC`, or an offset after those or the clock.
fn literal_zone(format: &str) -> Option<TimeZone> {
    let start = format.split('%').next().map(|literal| (' ', literal));
    for (letter, literal) in start.into_iter().chain(directives(format)) {
        let mut words = literal.split(|c: char| !c.is_ascii_alphabetic());
        let is_utc = words.any(|word| {
            ["Z", "GMT", "UTC"]
                .iter()
                .any(|z| z.eq_ignore_ascii_case(word))
        });
        let follows_clock = "MSTRfNpP".contains(letter);
        if let Some(offset) = literal_offset(literal).filter(|_| is_utc || follows_clock) {
            return Some(TimeZone::fixed(offset));
        } else if is_utc {
            return Some(TimeZone::UTC);
        }
    }
    None
}

/// As in `+8`, `+0800` or `-03:30`.
fn literal_offset(literal: &str) -> Option<Offset> {
    let (before, after) = literal.split_at(literal.find(['+', '-'])? + 1);
    let digits = after.chars().filter(|c| *c != ':');
    let digits: String = digits.take_while(char::is_ascii_digit).collect();
    let number = i32::from(digits.parse::<u16>().ok()?);
    let minutes = match digits.len() {
        1 | 2 => number * 60,
        _ => number / 100 * 60 + number % 100,
    };
    let sign = if before.ends_with('-') { -1 } else { 1 };
    Offset::from_seconds(sign * minutes * 60).ok()
}

/// Reads the whole text by a `strptime` format.
pub fn by_format(format: &str, time: &str) -> Option<TimeText> {
    let (parts, _) = prefix(format, time).filter(|(_, rest)| rest.is_empty())?;
    let mut written = TimeText::of(&parts)?;
    written.zone = written.zone.or_else(|| literal_zone(format));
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

/// Finds a directive that is typed for another, such as `%m` for `%M`, which parses and misreads.
fn validate_parts(format: &str) -> anyhow::Result<()> {
    const HINT: &str = "%m is the month, %M the minute, %S the second and %s a Unix time";
    let parts_of = |(letter, _)| match letter {
        'Y' | 'y' | 'G' | 'g' => &["year"][..],
        'm' | 'b' | 'B' | 'h' => &["month"],
        'd' | 'e' => &["day"],
        'j' => &["month", "day"],
        'F' | 'D' => &["year", "month", "day"],
        'H' | 'I' | 'k' | 'l' => &["hour"],
        'M' => &["minute"],
        'S' => &["second"],
        'R' => &["hour", "minute"],
        'T' => &["hour", "minute", "second"],
        's' => &["year", "month", "day", "hour", "minute", "second"],
        _ => &[],
    };
    let parts = directives(format).flat_map(parts_of).copied().collect_vec();
    for (index, part) in parts.iter().enumerate() {
        let earlier = &parts[..index];
        ensure!(!earlier.contains(part), "it gives the {part} twice; {HINT}");
        let larger = match *part {
            "minute" => "hour",
            "second" => "minute",
            _ => continue,
        };
        ensure!(
            earlier.last() == Some(&larger),
            "the {part} must follow the {larger}; {HINT}"
        );
    }
    Ok(())
}

/// Writes a sample time in the format and reads it back. The day must survive, and any hour too.
pub fn validate_format(format: &str) -> anyhow::Result<()> {
    validate_parts(format)?;
    let sample = TimeZone::UTC.to_zoned_datetime(date(2023, 11, 25).at(21, 47, 38, 0))?;
    let time = strtime::format(format, &sample)?;
    let read = TimeText::of(&strtime::parse(format, &time)?);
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
    days.find_map(|(day, rest)| with_clock(TimeText::of(&day)?.day, rest))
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
    formats
        .iter()
        .filter_map(move |format| prefix(format, time))
}
