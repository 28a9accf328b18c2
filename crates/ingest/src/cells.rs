//! From one value of a file or a frame to an id, a weight or a time.

use std::ops::Range;

use chrono::{DateTime, NaiveDate, NaiveDateTime, NaiveTime};

use crate::Parsed;
use crate::array::{Array, Items};

/// From these on, a float32 and a float64 no longer hold every whole number.
const SINGLE_LIMIT: f64 = (1u64 << f32::MANTISSA_DIGITS) as f64;
const DOUBLE_LIMIT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;

#[derive(Clone)]
pub enum Cell<'a> {
    /// The row has no such column, and need not have it.
    Absent,
    /// It is empty or null.
    Empty,
    Integer(i128),
    Single(f32),
    Double(f64),
    /// Nanoseconds since 1970.
    Time(i64),
    Text(&'a [u8]),
    List(&'a Array, Range<usize>),
}

impl Array {
    #[inline]
    pub(crate) fn item(&self, at: usize) -> Cell<'_> {
        match &self.items {
            _ if self.nulls.get(at) == Some(&true) => Cell::Empty,
            Items::Signed(items) => Cell::Integer(items[at].into()),
            Items::Unsigned(items) => Cell::Integer(items[at].into()),
            Items::Single(items) => Cell::Single(items[at]),
            Items::Double(items) => Cell::Double(items[at]),
            Items::Times(items) => Cell::Time(items[at]),
            Items::Texts(starts, bytes) => Cell::Text(&bytes[starts[at]..starts[at + 1]]),
        }
    }
}

/// One row of a file or a frame.
pub trait Row {
    fn cell(&self, column: usize) -> Cell<'_>;
}

pub(crate) fn shown(text: &[u8]) -> String {
    format!("{:?}", String::from_utf8_lossy(text).chars().take(40).collect::<String>())
}

pub(crate) fn utf8(text: &[u8]) -> Parsed<&str> {
    std::str::from_utf8(text).map_err(|_| "it is not UTF-8 or UTF-16 text; save it as UTF-8".into())
}

pub(crate) fn is_number(text: &[u8]) -> bool {
    utf8(text).is_ok_and(|text| text.parse::<f64>().is_ok_and(f64::is_finite))
}

impl Cell<'_> {
    pub(crate) fn show(&self) -> String {
        match self {
            Self::Absent | Self::Empty => "nothing".into(),
            Self::Integer(number) => number.to_string(),
            Self::Single(number) => format!("{number:?}"),
            Self::Double(number) => format!("{number:?}"),
            Self::Time(nanos) => DateTime::from_timestamp_nanos(*nanos).naive_utc().to_string(),
            Self::Text(text) => shown(text),
            Self::List(..) => "a list".into(),
        }
    }

    /// The whole number that it is, however it is written. `None` if it is something else.
    pub(crate) fn whole(&self) -> Parsed<Option<i128>> {
        let (number, is_exact) = match *self {
            Self::Integer(number) => return Ok(Some(number)),
            Self::Single(number) => (number.into(), f64::from(number.abs()) < SINGLE_LIMIT),
            Self::Double(number) => (number, true),
            Self::Text(text) => {
                let text = utf8(text)?;
                if let Ok(number) = text.parse::<i64>() {
                    return Ok(Some(number.into()));
                }
                match (text.parse::<i128>(), text.parse::<f64>()) {
                    (Ok(number), _) => return Ok(Some(number)),
                    (_, Ok(number)) if could_be_thousands(text) && number.fract() == 0.0 => {
                        return Err(format!(
                            "the point in {} could mark thousands; write the number in plain digits",
                            self.show()
                        ));
                    }
                    (_, Ok(number)) => (number, has_every_digit(text, number)),
                    _ => return Ok(None),
                }
            }
            _ => return Ok(None),
        };
        if number.fract() != 0.0 {
            Ok(None)
        } else if is_exact && number.abs() < DOUBLE_LIMIT {
            Ok(Some(number as i128))
        } else {
            Err(format!(
                "{} is a floating-point number that may have lost digits; save the column as integers",
                self.show()
            ))
        }
    }

    /// With `names`, it is hashed.
    pub(crate) fn id(&self, names: bool) -> Parsed<i64> {
        let hash = |name: &str| xxhash_rust::xxh3::xxh3_64(name.as_bytes()) as i64;
        match *self {
            Self::Absent | Self::Empty => {
                Err("an id is empty; fill it in, or remove the row".into())
            }
            Self::Text(name) if names => utf8(name).map(hash),
            _ => match self.whole()? {
                Some(id) if names => Ok(hash(&id.to_string())),
                Some(id) if (i64::MIN.into()..=u64::MAX.into()).contains(&id) => Ok(id as i64),
                _ => Err(format!("the id {} is not a 64-bit integer", self.show())),
            },
        }
    }

    pub(crate) fn real(&self) -> Option<f64> {
        match *self {
            Self::Integer(number) => Some(number as f64),
            Self::Single(number) => Some(number.into()),
            Self::Double(number) => Some(number),
            Self::Text(text) => utf8(text).ok()?.parse().ok(),
            _ => None,
        }
    }

    /// `is_guessed` says that nothing but its position makes it a weight.
    pub(crate) fn weight(&self, is_guessed: bool) -> Parsed<f32> {
        let has_comma =
            |text| utf8(text).is_ok_and(|it| it.replace(',', ".").parse::<f64>().is_ok());
        match (self.real(), self) {
            (Some(weight), _) => checked_weight(weight, is_guessed),
            (_, Self::Absent) => Ok(1.0),
            (_, Self::Empty) => {
                Err("the weight is empty; fill it in, or leave weights out with columns".into())
            }
            (_, Self::Text(text)) if has_comma(text) => Err(format!(
                "the weight {} has a comma; write decimals with a point, and no thousands",
                self.show()
            )),
            _ => Err(format!(
                "the weight {} is not a number; if that column is no weight, pick the ends with columns",
                self.show()
            )),
        }
    }

    /// A whole number as it is, and a date as nanoseconds since 1970.
    pub(crate) fn time(&self) -> Parsed<i64> {
        let time = match (self.whole()?, self) {
            (Some(time), _) => time.try_into().ok(),
            (_, Self::Absent | Self::Empty) => {
                return Err("the time is empty; fill it in, or remove the row".into());
            }
            (_, Self::Time(nanos)) => Some(*nanos),
            (_, Self::Text(text)) => date(utf8(text)?),
            _ => None,
        };
        time.ok_or_else(|| {
            format!(
                "the time {} is neither an int64 nor a date like 2024-12-31T23:59:59 of the years 1678 to 2261",
                self.show()
            )
        })
    }
}

fn could_be_thousands(text: &str) -> bool {
    matches!(text.as_bytes(), [b'1'..=b'9', .., b'.', _, _, b'0'..=b'9'])
        && text.len() <= 7
        && !text.contains(['e', 'E'])
}

/// R writes round numbers as `1.2e+07`, but Excel and C round others to look like that.
fn has_every_digit(text: &str, number: f64) -> bool {
    let Some((mantissa, _)) = text.split_once(['e', 'E']) else { return true };
    let digits = mantissa.bytes().filter(u8::is_ascii_digit).count() as i32;
    number.abs() < 10f64.powi(digits) || digits == 1 || digits <= 3 && number.abs() < 1e11
}

/// Without a zone it is UTC.
fn date(text: &str) -> Option<i64> {
    let zoned = text.parse::<DateTime<chrono::FixedOffset>>();
    // DuckDB and PostgreSQL write only the hours of a zone.
    let hours = |_| DateTime::parse_from_str(&text.replacen('T', " ", 1), "%F %T%.f%#z");
    let plain = zoned
        .or_else(hours)
        .map(|it| it.naive_utc())
        .or_else(|_| text.replacen(' ', "T", 1).parse::<NaiveDateTime>());
    let date = plain.or_else(|_| text.parse::<NaiveDate>().map(|day| day.and_time(NaiveTime::MIN)));
    date.ok()?.and_utc().timestamp_nanos_opt()
}

#[inline]
pub(crate) fn checked_weight(weight: f64, is_guessed: bool) -> Parsed<f32> {
    let narrow = weight as f32;
    if !((0.0..=f32::MAX).contains(&narrow) && weight >= 0.0 && (narrow > 0.0 || weight == 0.0)) {
        return Err(format!(
            "the weight {weight:?} is negative, NaN or beyond float32; mend it, or leave weights out with columns"
        ));
    }
    let is_large_and_whole =
        (SINGLE_LIMIT..u64::MAX as f64).contains(&weight) && weight.fract() == 0.0;
    if is_large_and_whole && (is_guessed || f64::from(narrow) != weight) {
        return Err(format!(
            "{weight} may be a time or an id, and a weight keeps only 7 digits; say what its column is with columns"
        ));
    }
    Ok(narrow.abs())
}
