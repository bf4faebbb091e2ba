//! A point in time, as people type and paste it. Pure, but for the clock in [`FromStr`].
//!
//! A time without a zone is refused: in a container, local time is rarely the operator's.

use std::str::FromStr;

use jiff::civil::DateTime;
use jiff::tz::{Offset, TimeZone};
use jiff::{Span, SpanRelativeTo, Timestamp};
use keelson_core::units;

use crate::changes::Point;

const FORMS: &str =
    "give a time such as 2026-01-02T03:04:05Z, \"10 minutes ago\" or the output of `date`, or `end`";
/// What `date`, mail, HTTP, systemd and logs print, once the zone and the commas are taken out.
const DATES: [&str; 6] =
    ["%Y-%m-%d TIME", "%b %d TIME %Y", "%d %b TIME %Y", "%d %b %Y TIME", "%b %d %Y TIME", "%Y/%m/%d TIME"];
const TIMES: [&str; 4] = ["%H:%M:%S%.f", "%H:%M", "%I:%M:%S %p", "%I:%M %p"];
/// Those that the time zone database gives only one meaning, with their minutes east of Greenwich.
const ABBREVIATIONS: [(i32, &[&str]); 17] = [
    (-600, &["HST"]),
    (-540, &["AKST"]),
    (-480, &["AKDT"]),
    (-420, &["MST", "PDT"]),
    (-360, &["MDT"]),
    (-300, &["EST"]),
    (-240, &["EDT"]),
    (0, &["UTC", "GMT", "Z", "WET"]),
    (60, &["CET", "WEST", "BST", "WAT"]),
    (120, &["CEST", "EET", "SAST", "CAT"]),
    (180, &["EEST", "MSK", "EAT"]),
    (480, &["HKT", "AWST"]),
    (540, &["JST", "KST"]),
    (600, &["AEST"]),
    (660, &["AEDT"]),
    (720, &["NZST"]),
    (780, &["NZDT"]),
];

impl FromStr for Point {
    type Err = String;

    #[allow(clippy::disallowed_methods, reason = "a relative time on a command line counts from now")]
    fn from_str(text: &str) -> Result<Self, String> {
        parse(text, Timestamp::now())
    }
}

fn parse(text: &str, now: Timestamp) -> Result<Point, String> {
    let (text, lower) = (text.trim(), text.trim().to_lowercase());
    // Nothing is recorded of the present yet, so the nearest to it is the end.
    if lower == "end" || lower == "now" {
        return Ok(Point::End);
    }
    let time = match lower.strip_suffix("ago") {
        Some(span) if !lower.contains('/') => before(now, span.trim()),
        _ if text.starts_with('@') || text.chars().all(|c| c.is_ascii_digit() || c == '.') => {
            since_epoch(text)
        }
        _ => text.parse::<Timestamp>().or_else(|_| in_words(text)),
    };
    time.map(Point::Time)
}

fn before(now: Timestamp, span: &str) -> Result<Timestamp, String> {
    if let Some(duration) = units::parse_duration(span) {
        return now.checked_sub(duration).map_err(|error| error.to_string());
    }
    let one = span.strip_prefix("an ").or(span.strip_prefix("a ")).map(|unit| format!("1 {unit}"));
    let span = one.as_deref().unwrap_or(span).parse::<Span>().ok().filter(|span| !span.is_negative());
    let duration = span.ok_or(FORMS)?.to_duration(SpanRelativeTo::days_are_24_hours());
    let duration = duration.map_err(|_| "months and years differ in length: give days, or a date")?;
    now.checked_sub(duration).map_err(|error| error.to_string())
}

/// A bare number of another length is more likely a revision or a date.
fn since_epoch(text: &str) -> Result<Timestamp, String> {
    let number = text.trim_start_matches('@');
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits = match whole.len() {
        13 if fraction.is_empty() => format!("{whole}000000"),
        length if length == 10 || (length > 0 && text.starts_with('@')) => format!("{whole}{fraction:0<9.9}"),
        _ => {
            return Err(format!(
                "{FORMS}. Seconds since 1970 have ten digits, and a revision goes with --revision"
            ));
        }
    };
    let time =
        digits.parse::<i128>().ok().and_then(|nanoseconds| Timestamp::from_nanosecond(nanoseconds).ok());
    time.ok_or_else(|| FORMS.to_owned())
}

fn in_words(text: &str) -> Result<Timestamp, String> {
    let spaced =
        text.replace([',', '[', ']', '(', ')'], " ").replace("UTC +", "UTC+").replace("UTC -", "UTC-");
    let words = spaced.split_whitespace().map(bare_offset).collect::<Result<Vec<_>, _>>()?;
    let (zones, rest): (Vec<&str>, Vec<&str>) = words.into_iter().partition(|word| names_zone(word));
    let local = local_time(&rest.join(" ")).ok_or(FORMS)?;
    // Go prints both an offset and an abbreviation.
    let Some(&name) = zones.iter().find(|word| word.starts_with(['+', '-'])).or(zones.first()) else {
        return Err(format!(
            "say which zone is meant: add Z for UTC, as in {local}Z, or an offset such as +01:00"
        ));
    };
    let in_zone = |zone: TimeZone| {
        zone.to_ambiguous_timestamp(local).unambiguous().map_err(|_| {
            format!("the clocks of {name} changed around {local}: give an offset such as +01:00 in place of the zone")
        })
    };
    let unclear = || format!("{name} does not tell the zone: give an offset such as +01:00 in its place");
    let time = in_zone(zone(name).ok_or_else(unclear)?)?;
    let mut meanings = zones.iter().filter_map(|word| zone(word)).filter_map(|zone| in_zone(zone).ok());
    let attached = rest.join(" ").parse::<Timestamp>().ok();
    match meanings.all(|other| other == time) && attached.is_none_or(|other| other == time) {
        true => Ok(time),
        false => Err("it names two zones that differ: give one".to_owned()),
    }
}

/// Takes the offset out of `UTC+01:00` and `GMT+0100`. In `TZ`, the short form `UTC+1` has the opposite sign.
fn bare_offset(word: &str) -> Result<&str, String> {
    let offset =
        word.strip_prefix("UTC").or(word.strip_prefix("GMT")).filter(|it| it.starts_with(['+', '-']));
    match offset.map(|offset| (offset, &offset[1..])) {
        Some((_, hours)) if (1..=2).contains(&hours.len()) => Err(format!(
            "{word} has two meanings: give +{hours:0>2}:00 for a clock that is ahead of UTC, or -{hours:0>2}:00 \
             for one that is behind"
        )),
        Some((offset, _)) => Ok(offset),
        None => Ok(word),
    }
}

fn names_zone(word: &str) -> bool {
    let is_capitals = word.chars().all(|c| c.is_ascii_uppercase()) && !["AM", "PM"].contains(&word);
    let is_place = word.starts_with(|c: char| c.is_ascii_alphabetic()) && word.contains('/');
    word.starts_with(['+', '-']) || is_capitals || is_place || word == "utc"
}

fn zone(word: &str) -> Option<TimeZone> {
    if word.contains('/') {
        return TimeZone::get(word).ok();
    }
    let known =
        ABBREVIATIONS.iter().find(|(_, names)| names.iter().any(|name| name.eq_ignore_ascii_case(word)));
    let seconds = match known {
        Some((minutes, _)) => minutes * 60,
        None => {
            let noon = |zone: &str| format!("2000-01-01T12:00:00{zone}").parse::<Timestamp>().ok();
            i32::try_from(noon("Z")?.as_second() - noon(word)?.as_second()).ok()?
        }
    };
    Offset::from_seconds(seconds).ok().map(TimeZone::fixed)
}

/// A date alone is none: its start and its end are both likely meanings.
fn local_time(text: &str) -> Option<DateTime> {
    if !text.contains(':') {
        return None;
    }
    let formats = DATES.iter().flat_map(|date| TIMES.map(|time| date.replace("TIME", time)));
    let mut formats = formats.flat_map(|format| [format!("%a {format}"), format]);
    // "26" would be a year of antiquity.
    let read = |format: String| DateTime::strptime(format, text).ok().filter(|time| time.year() >= 1970);
    text.parse::<DateTime>().ok().or_else(|| formats.find_map(read))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Point, String> {
        parse(text, "2026-01-02T04:04:05Z".parse().unwrap())
    }

    #[test]
    fn one_time_is_read_in_every_usual_form() {
        let wanted = Point::Time("2026-01-02T03:04:05Z".parse().unwrap());
        for text in [
            "2026-01-02T03:04:05Z",
            "2026-01-02 04:04:05+01:00",
            "20260102T030405Z",
            "2026-01-02 03:04:05 UTC",
            "2026-01-02 03:04:05 +0000",
            "2026-01-02 08:34:05 +05:30",
            "2026-01-01 22:04:05.000 -0500 EST",
            "2026-01-02 04:04:05 UTC+01:00",
            "2026-01-02 04:04:05 UTC +01:00",
            "2026-01-01 22:04:05 (UTC-05:00)",
            "Fri Jan 02 2026 04:04:05 GMT+0100",
            "2026-01-02T04:04:05[Europe/Berlin]",
            "2026-01-01 21:04:05 America/Chicago",
            "Fri Jan  2 03:04:05 UTC 2026",
            "Fri Jan  2 04:04:05 AM CET 2026",
            "Fri Jan  2 06:04:05 +03 2026",
            "Thu 01 Jan 2026 10:04:05 PM EST",
            "Fri, 02 Jan 2026 03:04:05 GMT",
            "Fri 2026-01-02 03:04:05 UTC",
            "2026/01/02 03:04:05 UTC",
            "1767323045",
            "@1767323045.000",
            "1767323045000",
            "1h ago",
            "1 hour ago",
            "an hour ago",
            "59 minutes 60 seconds ago",
        ] {
            assert_eq!(read(text), Ok(wanted), "{text}");
        }
        assert_eq!(read("2 days ago"), read("48h ago"));
        assert_eq!([read("now"), read("end")], [Ok(Point::End), Ok(Point::End)]);
    }

    #[test]
    fn what_could_mean_two_times_is_refused() {
        for (text, hint) in [
            ("2026-01-02T03:04:05", "2026-01-02T03:04:05Z"),
            ("Fri Jan  2 03:04:05 IST 2026", "IST does not tell"),
            ("2026-10-25T02:30[Europe/Berlin]", "changed around"),
            ("2026-01-02T06:00[Europe/Nowhere]", "does not tell"),
            ("2026-01-02 03:04:05+01:00 UTC", "two zones"),
            ("2026-01-02 03:04:05 +0100 UTC", "two zones"),
            ("2026-01-02 03:04:05 UTC+2", "give +02:00 for a clock that is ahead of UTC"),
            ("2026-01-02 03:04:05 GMT-11", "or -11:00 for one that is behind"),
            ("2026-01-02 03:04:05 UTC+99:00", "does not tell"),
            ("2026-01-02 03:04:05 UTC+01:00 EST", "two zones"),
            ("Sat Jan  2 03:04:05 UTC 2026", "give a time"),
            ("01/02/2026 03:04:05 UTC", "give a time"),
            ("2026-01-02 UTC", "give a time"),
            ("1 month ago", "differ in length"),
            ("-5 minutes ago", "give a time"),
            ("48211", "--revision"),
            ("noon", "give a time"),
            ("", "give a time"),
        ] {
            assert!(read(text).is_err_and(|why| why.contains(hint)), "{text}: {:?}", read(text));
        }
    }
}
