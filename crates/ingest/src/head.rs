//! The start of a text file, from which its rows' shape is decided.

use crate::cells::{is_number, utf8};
use crate::columns::Header;
use crate::lines::{Lines, after_mark, first_line, is_blank};
use crate::records::{DIALECTS, Dialect, Splitter};
use crate::{Parsed, networkx};

/// The rows that decisions look at.
const SAMPLE_ROWS: usize = 20_000;
/// After so many marked lines that could be rows, the next is taken for one.
const MOST_DOUBTFUL: usize = 64;

/// An error with the number of its line.
pub(crate) type InLine<T> = Result<T, (u64, String)>;
pub(crate) type Fields = Vec<Vec<u8>>;

/// The comments before the first row or header.
#[derive(Default)]
pub(crate) struct Preamble {
    /// The first.
    pub(crate) banner: Option<Vec<u8>>,
    last: Option<(u64, Vec<u8>)>,
    /// Those without a space after their mark.
    doubtful: Vec<(u64, Vec<u8>)>,
}

impl Preamble {
    /// Takes blank lines and comments from the start of `text`, whose first line is `line`.
    pub(crate) fn take(&mut self, text: &mut &[u8], line: &mut u64) {
        while !text.is_empty() && self.doubtful.len() < MOST_DOUBTFUL {
            let first = first_line(text);
            if let Some(comment) = after_mark(first) {
                self.banner.get_or_insert_with(|| first.into());
                self.last = Some((*line, first.into()));
                if !comment.first().is_none_or(|next| b" \t\n#%-=*".contains(next)) {
                    self.doubtful.push((*line, first.into()));
                }
            } else if !is_blank(first) {
                return;
            }
            *text = &text[first.len()..];
            *line += 1;
        }
    }

    /// The first comment that could be a row, if there is any.
    pub(crate) fn first_doubtful(&self) -> Option<u64> {
        self.doubtful.first().map(|(line, _)| *line)
    }
}

pub struct Head<'a> {
    pub(crate) preamble: &'a Preamble,
    /// Some lines, from the first that is neither blank nor a comment.
    pub(crate) text: &'a [u8],
    /// The number of the first of them.
    pub(crate) line: u64,
    pub(crate) partitions: &'a [(String, String)],
}

/// One way to split a file's first rows.
pub(crate) struct Reading {
    pub(crate) lines: Lines,
    /// Not empty.
    pub(crate) rows: Vec<Fields>,
    /// The bytes of the first.
    pub(crate) first_bytes: usize,
}

pub(crate) const AMBIGUOUS: &str =
    "this could be a comment or a row; put a space after the mark, or quotes around the field";

impl Head<'_> {
    pub(crate) fn here(&self) -> impl Fn(String) -> (u64, String) {
        let line = self.line;
        move |why| (line, why)
    }

    /// Splits up to `most` rows, as far as they can be split.
    pub(crate) fn read(&self, dialect: Dialect, most: usize) -> Parsed<Reading> {
        let mut lines = Lines::new(dialect, 0);
        lines.keys = networkx::split(first_line(self.text)).map(|_| vec!["weight".into()]);
        let mut splitter = Splitter::new(dialect);
        let first_bytes = lines.split(self.text, &mut splitter)?.0;
        lines.width = splitter.used();
        lines.least = lines.width;
        let mut rows = Vec::new();
        let mut rest = self.text;
        while !rest.is_empty() && rows.len() < most {
            let line = first_line(rest);
            if !rows.is_empty() && (is_blank(line) || after_mark(line).is_some()) {
                rest = &rest[line.len()..];
                continue;
            }
            let Ok((taken, dict)) = lines.split(rest, &mut splitter) else { break };
            rest = &rest[taken..];
            rows.push(splitter.fields().map(Vec::from).collect());
            for (key, _) in networkx::entries(dict).flatten() {
                let key = String::from_utf8_lossy(key).into();
                lines.keys.iter_mut().for_each(|keys| {
                    if keys.len() < 256 && !keys.contains(&key) {
                        keys.push(key.clone());
                    }
                });
            }
        }
        lines.partitions = self.partitions.into();
        Ok(Reading { lines, rows, first_bytes })
    }

    pub(crate) fn sample(&self, dialect: Dialect) -> Parsed<Reading> {
        self.read(dialect, SAMPLE_ROWS)
    }

    /// The readings of the first few rows in which the first has several fields.
    pub(crate) fn readings(&self) -> impl Iterator<Item = Reading> {
        let all = DIALECTS.into_iter().filter_map(|dialect| self.read(dialect, 50).ok());
        all.filter(|reading| reading.lines.width > 1)
    }

    /// The last comment with its line, split as if it named the columns of these rows, as in NumPy's
    /// and SNAP's files.
    pub(crate) fn commented_header(&self, reading: &Reading) -> Option<(u64, Header)> {
        let (line, comment) = self.preamble.last.as_ref()?;
        let text = after_mark(comment).filter(|text| !is_blank(text))?;
        [reading.lines.dialect, Dialect::Csv(b' '), Dialect::Csv(b',')].into_iter().find_map(
            |dialect| {
                let mut splitter = Splitter::new(dialect);
                splitter.read(text).ok().filter(|_| splitter.used() == reading.lines.width)?;
                let names = Vec::from_iter(splitter.fields().map(Vec::from));
                Some((*line, reading.header(&names, 0).ok()?))
            },
        )
    }

    /// Refuses a comment before headerless rows that could be one of them. `header` is the line of
    /// the comment that names the columns.
    pub(crate) fn check_comments(&self, lines: &Lines, header: Option<u64>) -> InLine<()> {
        let mut splitter = Splitter::new(lines.dialect);
        for (line, text) in self.preamble.doubtful.iter().filter(|it| Some(it.0) != header) {
            if !lines.is_comment(text, &mut splitter)
                && (!lines.starts_with_number || splitter.fields().skip(1).any(is_number))
            {
                return Err((*line, AMBIGUOUS.into()));
            }
        }
        Ok(())
    }
}

impl Reading {
    /// Whether the rows from `first` on have numbers in a column, and nothing else.
    pub(crate) fn is_numeric(&self, column: usize, first: usize) -> bool {
        let fields = self.rows[first..].iter().filter_map(|row| row.get(column));
        let mut filled = fields.filter(|field| !field.is_empty()).peekable();
        filled.peek().is_some() && filled.all(|field| is_number(field))
    }

    /// The columns under these names, for the rows from `first` on.
    pub(crate) fn header(&self, names: &[Vec<u8>], first: usize) -> Parsed<Header> {
        let mut header = Header::default();
        for at in 0..self.lines.width {
            let mut fields = self.rows[first..].iter().filter_map(|row| row.get(at));
            let has_number = |field: &Vec<u8>| {
                is_number(
                    &field.iter().map(|&it| if it == b',' { b'.' } else { it }).collect::<Vec<_>>(),
                )
            };
            header.push(utf8(names.get(at).map_or(&[], Vec::as_slice))?, fields.any(has_number));
        }
        self.lines.keys.iter().flatten().for_each(|key| header.push(key, true));
        Ok(header.with_partitions(&self.lines.partitions))
    }

    /// Takes the first row for the header.
    pub(crate) fn take_header(&mut self) {
        self.lines.header = self.rows[0][..self.lines.width].to_vec();
        // JODIE's files have one name for all of an edge's numbers.
        let is_list = self.lines.header.last().is_some_and(|name| name.ends_with(b"features"));
        let fields = self.rows.get(1).map_or(0, Vec::len);
        self.lines.runs_to = (is_list && fields > self.lines.width).then_some(fields);
    }
}

impl Lines {
    /// Lets a row end after the last of these columns. Without clear separators it may not, since
    /// any field could be the missing one.
    pub(crate) fn needs_only(&mut self, columns: &[usize]) {
        if self.dialect != Dialect::Csv(b' ') {
            let own = columns.iter().filter(|&&column| column < self.width);
            self.least = own.max().map_or(1, |last| last + 1);
        }
    }
}
