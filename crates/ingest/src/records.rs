//! From text to one record's fields.

use std::ops::Range;

use csv_core::{ReadFieldResult, ReaderBuilder, Terminator};
use memchr::{memchr, memchr_iter, memmem};

use crate::Parsed;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Dialect {
    /// CSV with this separator. A space stands for any run of spaces and tabs.
    Csv(u8),
    /// A separator, and quotes mean nothing.
    Plain(&'static str),
}

/// In the order in which they are tried.
pub(crate) const DIALECTS: [Dialect; 6] = [
    Dialect::Csv(b'\t'),
    Dialect::Plain("::"),
    Dialect::Csv(b';'),
    Dialect::Csv(b','),
    Dialect::Csv(b'|'),
    Dialect::Csv(b' '),
];

pub(crate) const UNCLOSED: &str = "a quote is not closed";

/// Holds the fields of the last record that it read, without quotes or the spaces around them.
pub(crate) struct Splitter {
    dialect: Dialect,
    csv: csv_core::Reader,
    bytes: Vec<u8>,
    fields: Vec<Range<usize>>,
}

impl Splitter {
    pub(crate) fn new(dialect: Dialect) -> Self {
        let separator = if let Dialect::Csv(separator) = dialect { separator } else { b',' };
        let csv =
            ReaderBuilder::new().delimiter(separator).terminator(Terminator::Any(b'\n')).build();
        Self { dialect, csv, bytes: Vec::new(), fields: Vec::new() }
    }

    pub(crate) fn len(&self) -> usize {
        self.fields.len()
    }

    /// The number of fields, not counting empty ones at the end.
    pub(crate) fn used(&self) -> usize {
        self.fields.iter().rposition(|field| !field.is_empty()).map_or(0, |last| last + 1)
    }

    /// The fields at some positions, with a space between each two.
    pub(crate) fn span(&self, fields: Range<usize>) -> &[u8] {
        &self.bytes[self.fields[fields.start].start..self.fields[fields.end - 1].end]
    }

    #[inline]
    pub(crate) fn get(&self, at: usize) -> Option<&[u8]> {
        self.fields.get(at).map(|field| &self.bytes[field.clone()])
    }

    pub(crate) fn fields(&self) -> impl Iterator<Item = &[u8]> {
        self.fields.iter().map(|field| &self.bytes[field.clone()])
    }

    /// Reads the record at the start of `input`, which must end in a line feed and must not start
    /// with a blank line. Returns the bytes that it took.
    pub(crate) fn read(&mut self, input: &[u8]) -> Parsed<usize> {
        self.fields.clear();
        if self.bytes.len() < input.len() {
            self.bytes = vec![0; input.len()];
        }
        let separator = match self.dialect {
            Dialect::Csv(separator) => separator,
            Dialect::Plain(separator) => return Ok(self.split(input, separator)),
        };
        let read = self.read_csv(input, separator);
        read.inspect_err(|_| self.csv.reset())
    }

    fn split(&mut self, input: &[u8], separator: &str) -> usize {
        let line = &input[..memchr(b'\n', input).expect("it ends in a line feed")];
        self.bytes[..line.len()].copy_from_slice(line);
        let mut start = 0;
        for end in memmem::find_iter(line, separator).chain([line.len()]) {
            self.push_trimmed(start..end);
            start = end + separator.len();
        }
        line.len() + 1
    }

    fn push_trimmed(&mut self, place: Range<usize>) {
        let onward = self.bytes[place.clone()].trim_ascii_start();
        let start = place.end - onward.len();
        self.fields.push(start..start + onward.trim_ascii_end().len());
    }

    fn read_csv(&mut self, input: &[u8], separator: u8) -> Parsed<usize> {
        let is_spaced = separator == b' ';
        let is_blank = |byte: &&u8| **byte == b' ' || **byte == b'\t' && separator != b'\t';
        let mut taken = 0;
        let mut start = 0;
        loop {
            // A quote may follow spaces, as in `1, "a"`.
            taken += input[taken..].iter().take_while(is_blank).count();
            let (result, read, written) =
                self.csv.read_field(&input[taken..], &mut self.bytes[start..]);
            let ReadFieldResult::Field { record_end } = result else { return Err(UNCLOSED.into()) };
            let raw = &input[taken..taken + read - 1];
            let end = start + written;
            if raw.first() == Some(&b'"') {
                // The library takes a stray quote as text, which would join two rows in silence.
                let quoted = raw.trim_ascii_end();
                let quotes = |text: &[u8]| memchr_iter(b'"', text).count();
                if !quoted.ends_with(b"\"")
                    || quotes(raw) != 2 + 2 * quotes(&self.bytes[start..end])
                {
                    return Err("something follows a closing quote, or one is missing; double any quote inside a field".into());
                }
                self.fields.push(start..end - (raw.len() - quoted.len()));
            } else if is_spaced {
                let mut from = start;
                for to in memchr_iter(b'\t', raw).map(|at| start + at).chain([end]) {
                    self.fields.extend((from < to).then_some(from..to));
                    from = to + 1;
                }
            } else {
                self.push_trimmed(start..end);
            }
            self.bytes[end] = b' ';
            taken += read;
            start = end + 1;
            if record_end {
                return Ok(taken);
            }
        }
    }
}
