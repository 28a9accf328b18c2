//! The rows of a text file, once its start has said what they look like.

use memchr::{memchr, memchr_iter, memrchr};

use crate::cells::{Cell, Row, shown};
use crate::frame::partition;
use crate::records::{Dialect, Splitter, UNCLOSED};
use crate::{Parsed, networkx};

/// What the rows of one file look like.
pub struct Lines {
    pub(crate) dialect: Dialect,
    /// The fields in a row.
    pub(crate) width: usize,
    /// A row may end after this many, as those of Paddle and of some spreadsheets do.
    pub(crate) least: usize,
    /// The last column has the rest of the row, of this many fields in all.
    pub(crate) runs_to: Option<usize>,
    /// The header's fields, or none.
    pub(crate) header: Vec<Vec<u8>>,
    /// The first field is a number, so no row starts with a mark and a space.
    pub(crate) starts_with_number: bool,
    /// If rows end in networkx's dicts, the keys that are the columns after the fields.
    pub(crate) keys: Option<Vec<String>>,
    /// The columns after those.
    pub(crate) partitions: Vec<(String, String)>,
    /// How many rows the file says that it has.
    pub(crate) announced: Option<u64>,
}

pub(crate) struct Record<'a> {
    lines: &'a Lines,
    pub(crate) fields: &'a Splitter,
    dict: &'a [u8],
}

impl Row for Record<'_> {
    #[inline]
    fn cell(&self, column: usize) -> Cell<'_> {
        let Lines { width, runs_to, keys, partitions, .. } = self.lines;
        let keys = keys.as_deref().unwrap_or_default();
        let text = match (column.checked_sub(*width), runs_to) {
            (None, Some(end)) if column + 1 == *width => Some(self.fields.span(column..*end)),
            (None, _) => self.fields.get(column),
            (Some(at), _) if at < keys.len() => {
                let mut entries = networkx::entries(self.dict).flatten();
                entries.find(|(key, _)| *key == keys[at].as_bytes()).map(|(_, value)| value)
            }
            (Some(at), _) => return partition(partitions, at - keys.len()),
        };
        match text {
            None => Cell::Absent,
            Some([]) => Cell::Empty,
            Some(text) => Cell::Text(text),
        }
    }
}

/// The line at the start of `text`, with its line feed.
pub(crate) fn first_line(text: &[u8]) -> &[u8] {
    &text[..memchr(b'\n', text).map_or(text.len(), |end| end + 1)]
}

pub(crate) fn is_blank(line: &[u8]) -> bool {
    line.iter().all(|byte| b" \t,;\n".contains(byte))
}

/// What follows a line's `#` or `%`, if it starts with one.
pub(crate) fn after_mark(line: &[u8]) -> Option<&[u8]> {
    let (mark, rest) = line.trim_ascii_start().split_first()?;
    b"#%".contains(mark).then_some(rest)
}

impl Lines {
    pub(crate) fn new(dialect: Dialect, width: usize) -> Self {
        Self {
            dialect,
            width,
            least: width,
            runs_to: None,
            header: Vec::new(),
            starts_with_number: false,
            keys: None,
            partitions: Vec::new(),
            announced: None,
        }
    }

    /// Whether a line is one that starts with a mark, and could not be a row.
    pub(crate) fn is_comment(&self, line: &[u8], splitter: &mut Splitter) -> bool {
        let Some(text) = after_mark(line) else { return false };
        let is_spaced = text.first().is_none_or(u8::is_ascii_whitespace);
        if is_spaced && self.starts_with_number {
            return true;
        }
        match self.split(line, splitter) {
            // A row may go on over several lines, and one with a field too many is a fault.
            Err(_) => is_spaced,
            Ok(_) if splitter.len() < self.least => true,
            Ok(_) => {
                splitter.used() > self.width && (is_spaced || self.dialect == Dialect::Csv(b' '))
            }
        }
    }

    /// Returns the bytes that the record took, and its dict.
    pub(crate) fn split<'a>(
        &self,
        text: &'a [u8],
        splitter: &mut Splitter,
    ) -> Parsed<(usize, &'a [u8])> {
        if self.keys.is_none() {
            return Ok((splitter.read(text)?, &[]));
        }
        let line = first_line(text);
        let (ends, dict) = networkx::split(line)
            .filter(|(ends, dict)| {
                !is_blank(ends) && networkx::entries(dict).all(|it| it.is_some())
            })
            .ok_or("it does not end in a dict of attributes, as the first line does")?;
        splitter.read(&[ends, b"\n"].concat())?;
        Ok((line.len(), dict))
    }

    /// Takes a row, a blank line or a comment from the start of `text`, and counts its lines.
    pub(crate) fn next<'a, 'text: 'a>(
        &'a self,
        text: &mut &'text [u8],
        splitter: &'a mut Splitter,
    ) -> Parsed<(u64, Option<Record<'a>>)> {
        // Files that were joined have their byte order marks in the middle.
        *text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
        let line = first_line(text);
        if is_blank(line) || self.is_comment(line, splitter) {
            *text = &text[line.len()..];
            return Ok((1, None));
        }
        let (taken, dict) = self.split(text, splitter)?;
        let lines =
            if taken == line.len() { 1 } else { memchr_iter(b'\n', &text[..taken]).count() };
        *text = &text[taken..];
        let most = self.runs_to.unwrap_or(self.width);
        if splitter.len() < self.runs_to.unwrap_or(self.least) || splitter.used() > most {
            return Err(format!(
                "it has {} fields where the first line has {most}; look for an empty weight, a decimal comma or a missing quote",
                splitter.used()
            ));
        }
        let header = self.header.iter().map(Vec::as_slice);
        if !self.header.is_empty() && splitter.fields().take(self.width).eq(header) {
            return Err(format!("it repeats the header, {}; remove it", shown(line.trim_ascii())));
        }
        Ok((lines as u64, Some(Record { lines: self, fields: splitter, dict })))
    }

    /// Where the last row that ends within `text` ends. A quoted field may hold line breaks.
    pub(crate) fn end_of_rows(&self, text: &[u8]) -> usize {
        let mut splitter = Splitter::new(self.dialect);
        let mut done = 0;
        while let Some(quote) = memchr(b'"', &text[done..]) {
            let start =
                memrchr(b'\n', &text[done..done + quote]).map_or(done, |end| done + end + 1);
            let mut rest = &text[start..];
            match self.next(&mut rest, &mut splitter) {
                Ok(_) => done = text.len() - rest.len(),
                Err(why) if why == UNCLOSED => return start,
                // Whoever parses the rows reports it.
                Err(_) => break,
            }
        }
        text.len()
    }
}
