//! From a line to its fields, and from a field to an id or a weight.

use std::borrow::Cow;

use crate::Parsed;

/// The separators, in the order in which they are tried. A space stands for any run of spaces and tabs.
pub(crate) const SEPARATORS: [char; 5] = ['\t', ';', ',', '|', ' '];

/// The text of a line, unless it is blank or a comment.
pub(crate) fn content(line: &[u8], names: bool) -> Parsed<Option<&str>> {
    // Files that were joined have their byte order marks in the middle.
    let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line);
    match line.trim_ascii_start() {
        text if text.starts_with(b"%%MatrixMarket") => Err("a Matrix Market file's line of sizes would be taken for an edge; remove that and this one".into()),
        [b'#' | b'%', next, ..] if names && next.is_ascii_alphanumeric() => {
            Err("this could be a comment or a name; put a space after the mark, or quotes around the name".into())
        }
        [b'#' | b'%', ..] => Ok(None),
        text if text.iter().all(|byte| b" \t,;".contains(byte)) => Ok(None),
        _ => std::str::from_utf8(line).map(Some).map_err(|_| "it is not UTF-8 or UTF-16 text; save it as UTF-8".into()),
    }
}

/// Returns the line's fields, without their quotes and the spaces around them.
///
/// A CSV library would keep the quotes of `1, "a"` and accept an unclosed one. With names for ids,
/// either gives a wrong id in silence.
pub(crate) fn split(line: &str, separator: char) -> Parsed<Vec<Cow<'_, str>>> {
    let ends = |letter: char| letter == separator || separator == ' ' && letter == '\t';
    let blank = |letter: char| letter.is_whitespace() && (separator == ' ' || letter != separator);
    let mut fields = Vec::new();
    let mut rest = line.trim_end_matches(blank);
    loop {
        rest = rest.trim_start_matches(blank);
        if let Some(mut inner) = rest.strip_prefix('"') {
            let mut field = String::new();
            loop {
                let (text, after) = inner
                    .split_once('"')
                    .ok_or("a quote is not closed; a field cannot hold a line break")?;
                field += text;
                match after.strip_prefix('"') {
                    Some(more) => inner = more,
                    None => break rest = after,
                }
                field.push('"');
            }
            fields.push(field.into());
            if !rest[..rest.find(ends).unwrap_or(rest.len())].trim().is_empty() {
                return Err(
                    "something follows a closing quote; double any quote inside a field".into()
                );
            }
        } else {
            fields.push(rest[..rest.find(ends).unwrap_or(rest.len())].trim().into());
        }
        match rest.split_once(ends) {
            Some((_, more)) => rest = more,
            None => return Ok(fields),
        }
    }
}

/// The number of fields, not counting empty ones at the end.
pub(crate) fn used(fields: &[Cow<'_, str>]) -> usize {
    fields.iter().rposition(|field| !field.is_empty()).map_or(0, |last| last + 1)
}

/// A column's name, less case, spaces and punctuation.
pub(crate) fn plain(name: &str) -> String {
    name.chars().filter(|letter| letter.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

pub(crate) fn shown(field: &str) -> String {
    format!("{:?}", field.chars().take(40).collect::<String>())
}

pub(crate) fn id(field: &str, names: bool) -> Parsed<i64> {
    match field {
        "" => Err("an id is empty; fill it in, or remove the line".into()),
        name if names => Ok(xxhash_rust::xxh3::xxh3_64(name.as_bytes()) as i64),
        _ => field.parse().or_else(|_| field.parse::<u64>().map(|id| id as i64)).map_err(|_| {
            format!("the id {} is not a 64-bit integer; write it as one, or read names with ids=\"hash\"", shown(field))
        }),
    }
}

pub(crate) fn weight(field: &str) -> Parsed<f32> {
    match field.parse() {
        Ok(number) => checked(number),
        Err(_) if field.is_empty() => {
            Err("the weight is empty; fill it in, or leave weights out with columns".into())
        }
        Err(_) if field.replace(',', ".").parse::<f64>().is_ok() => Err(format!(
            "the weight {} has a comma; write decimals with a point, and no thousands",
            shown(field)
        )),
        Err(_) => Err(format!(
            "the weight {} is not a number; if that column is no weight, pick the ends with columns",
            shown(field)
        )),
    }
}

pub(crate) fn checked(weight: f64) -> Parsed<f32> {
    match weight as f32 {
        narrow
            if (0.0..=f32::MAX).contains(&narrow)
                && weight >= 0.0
                && (narrow > 0.0 || weight == 0.0) =>
        {
            Ok(narrow.abs())
        }
        _ => Err(format!(
            "the weight {weight:?} is negative, NaN or beyond float32; mend it, or leave weights out with columns"
        )),
    }
}
