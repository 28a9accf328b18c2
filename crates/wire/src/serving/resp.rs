//! Commands and replies in the Redis protocol.
//!
//! The library decodes one argument at a time. Given a whole command, it would recurse into nested
//! arrays without a limit, and start again whenever more bytes come.

use std::io::Write;
use std::ops::Range;

use redis_protocol::resp2::decode::decode_range;
use redis_protocol::resp2::encode::encode_borrowed;
pub use redis_protocol::resp2::types::BorrowedFrame as Frame;
use redis_protocol::resp2::types::RangeFrame;

/// A key is a table's name and an id, and a token is at most this long.
pub const MAX_ARGUMENT_BYTES: usize = 4096;
pub const MAX_ARGUMENTS: usize = 1 << 17;
/// A sign, the digits of a length, and the line's end.
const MAX_LENGTH_LINE_BYTES: usize = 24;

/// Reads commands from bytes that come in pieces of any size.
#[derive(Default)]
pub struct Parser {
    /// The command's arguments so far, as stretches of its bytes.
    arguments: Vec<Range<usize>>,
    /// How many it has, once that is known.
    count: Option<usize>,
    /// The bytes that have been read of it.
    read: usize,
}

impl Parser {
    /// `bytes` begin with the command. Once it is whole, this returns its length, and the next call
    /// must begin after it. After an error the stream is of no more use.
    pub fn parse(&mut self, bytes: &[u8]) -> Result<Option<usize>, String> {
        if self.count.is_none() {
            self.arguments.clear();
            match bytes.first() {
                None => return Ok(None),
                Some(b'*') => {}
                Some(_) => return self.parse_inline(bytes),
            }
            let Some((count, line)) = length(bytes, "arguments", MAX_ARGUMENTS)? else {
                return Ok(None);
            };
            self.count = Some(count);
            self.read = line;
        }
        while Some(self.arguments.len()) < self.count {
            let rest = &bytes[self.read..];
            match rest.first() {
                None => return Ok(None),
                Some(b'$') => {}
                Some(other) => return Err(format!("expected '$', not '{}'", other.escape_ascii())),
            }
            if length(rest, "bytes in an argument", MAX_ARGUMENT_BYTES)?.is_none() {
                return Ok(None);
            }
            match decode_range(rest) {
                Ok(None) => return Ok(None),
                Ok(Some((RangeFrame::BulkString((start, end)), size)))
                    if &rest[end..size] == b"\r\n" =>
                {
                    self.arguments.push(self.read + start..self.read + end);
                    self.read += size;
                }
                _ => return Err("an argument is not as long as it says".into()),
            }
        }
        self.count = None;
        Ok(Some(self.read))
    }

    /// A line of words, as people and health checks type it.
    fn parse_inline(&mut self, bytes: &[u8]) -> Result<Option<usize>, String> {
        let start = &bytes[..bytes.len().min(MAX_ARGUMENT_BYTES)];
        let Some(end) = start.iter().position(|&byte| byte == b'\n') else {
            if start.len() == MAX_ARGUMENT_BYTES {
                return Err(format!("a line has at most {MAX_ARGUMENT_BYTES} bytes"));
            }
            return Ok(None);
        };
        let mut at = 0;
        for word in start[..end].split(u8::is_ascii_whitespace) {
            if !word.is_empty() {
                self.arguments.push(at..at + word.len());
            }
            at += word.len() + 1;
        }
        Ok(Some(end + 1))
    }

    /// The arguments of the command that was just completed, whose bytes these are.
    pub fn arguments<'a>(&self, bytes: &'a [u8]) -> Vec<&'a [u8]> {
        self.arguments.iter().map(|range| &bytes[range.clone()]).collect()
    }
}

/// The number after the sign that begins `bytes`, and the size of its line.
fn length(bytes: &[u8], of: &str, most: usize) -> Result<Option<(usize, usize)>, String> {
    let start = &bytes[..bytes.len().min(MAX_LENGTH_LINE_BYTES)];
    let digits = start[1..].iter().take_while(|byte| byte.is_ascii_digit()).count();
    match &start[1 + digits..] {
        [] | [b'\r'] if start.len() < MAX_LENGTH_LINE_BYTES => Ok(None),
        [b'\r', b'\n', ..] if digits > 0 => {
            let append = |number: usize, digit: &u8| {
                number.saturating_mul(10).saturating_add(usize::from(digit - b'0'))
            };
            match start[1..=digits].iter().fold(0, append) {
                number if number <= most => Ok(Some((number, digits + 3))),
                _ => Err(format!("the limit is {most} {of}")),
            }
        }
        _ => Err(format!("expected the number of {of}")),
    }
}

/// Splits `table:id`. An id above the signed range stands for the same 64 bits.
pub fn parse_key(key: &[u8]) -> Result<(&str, i64), String> {
    let parse = || {
        let (table, id) = str::from_utf8(key).ok()?.rsplit_once(':')?;
        let id = id.parse().or_else(|_| id.parse().map(u64::cast_signed));
        Some((table, id.ok()?))
    };
    parse().ok_or_else(|| {
        format!("a key is a table's name, a colon and a 64-bit id, not \"{}\"", key.escape_ascii())
    })
}

/// Replies on their way to one client.
#[derive(Default)]
pub struct Replies {
    pub bytes: Vec<u8>,
    /// The client has asked for version 3, which writes nil and maps in its own way.
    pub is_resp3: bool,
}

impl Replies {
    pub fn push(&mut self, frame: &Frame<'_>) {
        if self.is_resp3 && matches!(frame, Frame::Null) {
            return self.bytes.extend(b"_\r\n");
        }
        let start = self.bytes.len();
        self.bytes.resize(start + frame.encode_len(false), 0);
        encode_borrowed(&mut self.bytes[start..], frame, false).expect("it has the room");
    }

    /// A line break in the text would end the reply early, so none is kept.
    pub fn push_error(&mut self, code: &str, text: &str) {
        self.push(&Frame::Error(&format!("{code} {}", text.replace(char::is_control, " "))));
    }

    /// The items must follow.
    pub fn begin_array(&mut self, items: usize) {
        write!(self.bytes, "*{items}\r\n").expect("a vector grows");
    }

    /// Each key and its value must follow.
    pub fn begin_map(&mut self, pairs: usize) {
        if self.is_resp3 {
            write!(self.bytes, "%{pairs}\r\n").expect("a vector grows");
        } else {
            self.begin_array(2 * pairs);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn commands(stream: &[u8], piece: usize) -> Result<Vec<Vec<Vec<u8>>>, String> {
        let mut parser = Parser::default();
        let mut found = Vec::new();
        let mut start = 0;
        for end in (piece..stream.len()).step_by(piece).chain([stream.len()]) {
            while let Some(size) = parser.parse(&stream[start..end])? {
                found.push(parser.arguments(&stream[start..]).into_iter().map(Vec::from).collect());
                start += size;
            }
        }
        Ok(found)
    }

    #[test]
    fn commands_are_read_from_pieces_of_any_size() {
        let stream = b"*2\r\n$3\r\nGET\r\n$4\r\na\r\nb\r\n*0\r\n get  t:1\r\n*1\r\n$0\r\n\r\n";
        let expected: [&[&[u8]]; 4] = [&[b"GET", b"a\r\nb"], &[], &[b"get", b"t:1"], &[b""]];
        for piece in 1..=stream.len() {
            assert_eq!(commands(stream, piece).unwrap(), expected);
        }
    }

    #[test]
    fn each_malformed_command_is_named() {
        let cases: [(&[u8], &str); 7] = [
            (b"*1\r\n*1\r\n", "expected '$'"),
            (b"*-1\r\n", "number of arguments"),
            (b"*99999999999999999999\r\n", "limit is 131072"),
            (b"*1\r\n$5000\r\n", "limit is 4096"),
            (b"*1\r\n$1\r\nabc\r\n", "not as long"),
            (b"*1\r\n$000000000000000000000000000", "number of bytes"),
            (&[b'a'; 5000], "at most 4096"),
        ];
        for (stream, why) in cases {
            assert!(commands(stream, 3).unwrap_err().contains(why), "{why}");
        }
    }

    #[test]
    fn a_key_ends_with_its_id() {
        assert_eq!(parse_key(b"a:b:-007"), Ok(("a:b", -7)));
        assert_eq!(parse_key(b"t:18446744073709551615"), Ok(("t", -1)));
        for key in [&b"t"[..], b"t:", b"t:1.0", b"t:18446744073709551616", b"\xff:1"] {
            assert!(parse_key(key).is_err());
        }
    }
}
