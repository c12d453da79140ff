//! Reads times and days as milliseconds since 1970. An error completes a sentence that starts with
//! the field's name.

use std::ops::RangeInclusive;

use anyhow::Context;
use itertools::Itertools;
use jiff::civil::DateTime;
use jiff::fmt::temporal::Pieces;
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};

use super::time_text::{self, EPOCH, TimeText};
use crate::text;

/// The years -9999 to 9999. A `Timestamp` ends a day earlier, and sites write `9999-12-31`.
const MILLIS: RangeInclusive<i64> = -377_705_116_800_000..=253_402_300_799_999;
/// Fewer digits may be a day in any order, such as `31122023`, which must not be read as 1970.
const MIN_EPOCH_TEXT_DIGITS: usize = 9;
pub const DAY_MILLIS: i64 = 24 * 60 * 60 * 1000;

/// What a time is for, which decides the range in which it is likely.
#[derive(Clone, Copy, PartialEq)]
pub enum Use {
    /// `observed_at`, which is recent and needs a zone.
    Stamp,
    /// A field of the type `date`. A day alone starts at midnight UTC if no zone is set.
    Date,
}

/// `record.timezone` and `record.date_formats`.
#[derive(Default)]
pub struct Calendar {
    zone: Option<TimeZone>,
    formats: Vec<String>,
    /// It reads only the day as it is written, as midnight UTC.
    pub is_of_days: bool,
}

impl Calendar {
    /// The name of its zone, and its formats.
    pub fn settings(&self) -> (Option<&str>, &[String]) {
        let Self { zone, formats, .. } = self;
        (zone.as_ref().and_then(TimeZone::iana_name), formats)
    }

    pub fn new(zone: Option<String>, formats: Vec<String>) -> anyhow::Result<Self> {
        let known = |name: String| {
            TimeZone::get(&name).with_context(|| {
                format!("record.timezone must be like Asia/Shanghai, not {name:?}")
            })
        };
        for format in &formats {
            time_text::validate_format(format)
                .with_context(|| format!("record.date_formats: {format:?}"))?;
        }
        let zone = zone.map(known).transpose()?;
        Ok(Self {
            zone,
            formats,
            is_of_days: false,
        })
    }

    pub fn of_days(&self) -> Self {
        Self {
            zone: None,
            formats: self.formats.clone(),
            is_of_days: true,
        }
    }

    /// A Unix time has no written day, so it gives its day in UTC.
    pub fn cut(&self, millis: i64) -> i64 {
        if self.is_of_days {
            millis - millis.rem_euclid(DAY_MILLIS)
        } else {
            millis
        }
    }

    pub fn has_formats(&self) -> bool {
        !self.formats.is_empty()
    }

    pub fn text(&self, time: &str, purpose: Use) -> Result<i64, String> {
        match self.by_formats(time, purpose)? {
            Some(millis) => Ok(millis),
            None => self.built_in(time, purpose),
        }
    }

    pub fn number(&self, number: f64, purpose: Use) -> Result<i64, String> {
        if self.has_formats()
            && let Some(millis) = self.by_formats(&number.to_string(), purpose)?
        {
            return Ok(millis);
        }
        epoch(number, purpose)
    }

    /// Reads only the built-in forms. `record.date_formats` describes sites, and not a `$date`.
    pub fn built_in(&self, time: &str, purpose: Use) -> Result<i64, String> {
        let whole = time.split('.').next().unwrap_or_default();
        let digits = whole.strip_prefix('-').unwrap_or(whole);
        if digits.len() >= MIN_EPOCH_TEXT_DIGITS && digits.bytes().all(|b| b.is_ascii_digit()) {
            return epoch(time.parse().map_err(|_| unknown_form(time))?, purpose);
        } else if self.is_of_days
            && let Ok(written) = Pieces::parse(time)
        {
            return Ok(time_text::midnight_utc(written.date()));
        } else if let Ok(exact) = time.parse::<Timestamp>() {
            return Ok(exact.as_nanosecond().div_euclid(1_000_000) as i64);
        }
        let written = time_text::built_in(time).ok_or_else(|| unknown_form(time))?;
        self.resolve(&written, time, purpose)
    }

    fn by_formats(&self, time: &str, purpose: Use) -> Result<Option<i64>, String> {
        let read = |format: &String| time_text::by_format(format, time);
        let readings = self.formats.iter().filter_map(read);
        let readings = readings.map(|written| self.resolve(&written, time, purpose));
        let one = readings.dedup().at_most_one().map_err(|_| {
            let time = text::excerpt(time, 60);
            format!("is {time}, which two of record.date_formats read differently")
        });
        one?.transpose()
    }

    fn resolve(&self, written: &TimeText, time: &str, purpose: Use) -> Result<i64, String> {
        if self.is_of_days {
            return Ok(time_text::midnight_utc(written.day));
        }
        let utc = TimeZone::UTC;
        let for_a_day = Some(&utc).filter(|_| purpose == Use::Date && written.clock.is_none());
        let Some(zone) = written.zone.as_ref().or(self.zone.as_ref()).or(for_a_day) else {
            let time = text::excerpt(time, 60);
            return Err(format!(
                "has no offset: {time}; add one, or set record.timezone"
            ));
        };
        // The last hours of 9999 are in the year 10000 in UTC, which RFC 3339 cannot write.
        Ok((written.millis_in(zone)).clamp(*MILLIS.start(), *MILLIS.end()))
    }
}

/// Whether a time is too far ahead of the worker's clock to be believed.
pub fn is_ahead(time: mongodb::bson::DateTime, now: mongodb::bson::DateTime) -> bool {
    const FIVE_MINUTES: i64 = 5 * 60 * 1000;
    time.timestamp_millis() > now.timestamp_millis() + FIVE_MINUTES
}

/// A Unix time, whose size tells its unit.
fn epoch(number: f64, purpose: Use) -> Result<i64, String> {
    let (size, is_date) = (number.abs(), purpose == Use::Date);
    let is_seconds = if is_date { size <= 1e10 } else { number < 1e11 };
    let millis = if is_seconds {
        // Rounded first, because the float nearest to x.123 may lie just below it.
        ((number * 1e6).round() as i64).div_euclid(1000)
    } else {
        number as i64
    };
    let why = match spelled_format(number) {
        Some(format) => &format!(
            "may be a date or a Unix time; if it is a date, add \"{format}\" to record.date_formats"
        ),
        _ if nearly_spells_a_date(number as i64) => {
            "looks like the digits of a date, and not like a Unix time; send a day such as 2023-05-01"
        }
        _ if is_date && size < 1e6 => {
            "is too small for a Unix time; send a year, or a spreadsheet's day number, as a day such as 2023-05-01"
        }
        _ if MILLIS.contains(&millis) && (!is_seconds || size < 1e12) => return Ok(millis),
        _ if (1e14..1e17).contains(&size) => {
            "looks like microseconds; send seconds or milliseconds"
        }
        _ if (1e17..1e20).contains(&size) => "looks like nanoseconds; send seconds or milliseconds",
        _ => "is out of range; send seconds, milliseconds or an RFC 3339 time",
    };
    Err(format!(
        "is {}, which {why}",
        text::excerpt(&number.to_string(), 30)
    ))
}

/// The format in which the number's digits spell a date, as 20230501 does, if there is one.
fn spelled_format(number: f64) -> Option<&'static str> {
    let whole = number as i64;
    let format = match whole {
        1800_0101..2200_0101 => "%Y%m%d",
        1900_0101_0000..2101_0101_0000 => "%Y%m%d%H%M",
        19_000_101_000_000..21_010_101_000_000 => "%Y%m%d%H%M%S",
        _ => return None,
    };
    time_text::by_format(format, &whole.to_string()).map(|_| format)
}

/// Whether the digits are likelier a date than a Unix time, though they are not a valid one with
/// the year first: 19980000, 20230230, 99999999 or 31122023.
fn nearly_spells_a_date(whole: i64) -> bool {
    // The two digits that have this many pairs to their right.
    let pair = |power: u32| whole / 100_i64.pow(power) % 100;
    match whole {
        1800_0000..2200_0000 | 9999_0000..=9999_9999 => true,
        100_0000..3200_0000 => (1800..2200).contains(&(whole % 1_0000)) && pair(2) <= 31,
        // As milliseconds these are in 1976, so each part must be in its range.
        1900_0000_0000..2101_0000_0000 => {
            pair(3) <= 12 && pair(2) <= 31 && pair(1) <= 24 && pair(0) < 60
        }
        19_000_000_000_000..21_010_000_000_000 => true,
        _ => false,
    }
}

fn unknown_form(time: &str) -> String {
    format!(
        "must be a day such as 2023-05-01, an RFC 3339 time or a Unix time, not {:?}; {}",
        text::excerpt(time, 60),
        text::absent_advice(time).unwrap_or("record.date_formats can name other forms")
    )
}

/// The time in UTC, or `None` outside the years that are read.
pub fn rfc_3339(millis: i64) -> Option<String> {
    let time: DateTime = (EPOCH.checked_add(SignedDuration::from_millis(millis))).ok()?;
    Some(format!("{time}Z"))
}

pub fn is_in_range(millis: i64) -> bool {
    MILLIS.contains(&millis)
}
