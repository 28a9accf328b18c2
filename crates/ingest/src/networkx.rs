//! The dicts of attributes that networkx writes after an edge's ends: `1 2 {'weight': 0.5}`.

use memchr::memchr;

/// A line's part before its dict, and what is between the dict's braces.
pub(crate) fn split(line: &[u8]) -> Option<(&[u8], &[u8])> {
    let line = line.trim_ascii_end().strip_suffix(b"}")?;
    let (ends, dict) = line.split_at(memchr(b'{', line)?);
    let is_dict = matches!(dict, [_] | [_, b'\'', ..]) && b" \t,;|".contains(ends.last()?);
    is_dict.then(|| (&ends[..ends.len() - 1], &dict[1..]))
}

/// Each key with its value, without quotes or NumPy's wrapping. `None` for an entry that is neither.
pub(crate) fn entries(mut dict: &[u8]) -> impl Iterator<Item = Option<(&[u8], &[u8])>> {
    std::iter::from_fn(move || {
        if dict.trim_ascii().is_empty() {
            return None;
        }
        let entry = take_until(b',', &mut dict);
        let mut value = entry;
        let key = take_until(b':', &mut value);
        Some((key.len() < entry.len()).then(|| (unwrapped(key), unwrapped(value))))
    })
}

/// Takes all up to a mark that is outside quotes and brackets, and drops the mark.
fn take_until<'a>(mark: u8, text: &mut &'a [u8]) -> &'a [u8] {
    let mut depth = 0;
    let mut quote = None;
    let mut is_escaped = false;
    let end = text.iter().position(|&byte| {
        match (quote, byte) {
            _ if std::mem::take(&mut is_escaped) => {}
            (Some(_), b'\\') => is_escaped = true,
            (Some(open), _) => quote = Some(open).filter(|&open| open != byte),
            (None, b'\'' | b'"') => quote = Some(byte),
            (None, b'(' | b'[' | b'{') => depth += 1,
            (None, b')' | b']' | b'}') => depth -= 1,
            (None, _) => return depth == 0 && byte == mark,
        }
        false
    });
    let (taken, rest) = text.split_at(end.unwrap_or(text.len()));
    *text = rest.get(1..).unwrap_or_default();
    taken
}

fn unwrapped(text: &[u8]) -> &[u8] {
    match text.trim_ascii() {
        [b'\'', inner @ .., b'\''] | [b'"', inner @ .., b'"'] => inner,
        [b'n', b'p', b'.', call @ .., b')'] => {
            memchr(b'(', call).map_or(text, |open| &call[open + 1..])
        }
        b"None" => b"",
        text => text,
    }
}
