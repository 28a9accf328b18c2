//! Cuts files and frames into work for the parsers.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use memchr::memchr_iter;
use shardwell_model::Error;

use crate::columns::Header;
use crate::files::{partitions, unreadable};
use crate::format::Start;
use crate::frame::Rows;
use crate::head::{AMBIGUOUS, Head, Preamble};
use crate::lines::Lines;
use crate::parquet::Parquet;
use crate::records::{Splitter, UNCLOSED};
use crate::text::{MOST_LINE_BYTES, Text};
use crate::{Format, Frame, Parsed, Result};

/// One file, or a frame.
pub(crate) struct Origin<L> {
    name: String,
    layout: L,
    /// If it is text.
    lines: Option<Lines>,
    /// Those that have been parsed.
    rows: AtomicU64,
}

/// Some of an origin's rows, and the number of their first line or row.
pub(crate) struct Work<F: Format>(Arc<Origin<F::Layout>>, u64, Content);

enum Content {
    Text(Vec<u8>),
    Rows(Rows),
}

fn in_line(name: &str, line: u64, why: impl std::fmt::Display) -> Error {
    Error::invalid(format!("{name}:{line}: {why}"))
}

impl<F: Format> Work<F> {
    pub(crate) fn parse(self, format: &F) -> Result<F::Batch> {
        let Self(origin, mut number, content) = self;
        let Origin { name, layout, lines, .. } = &*origin;
        let mut batch = F::Batch::default();
        let mut count = 0;
        match content {
            Content::Rows(rows) => {
                for row in 0..rows.count {
                    format.row(layout, &(&rows, row), &mut batch).map_err(|why| {
                        Error::invalid(format!("{name}, row {}: {why}", number + row as u64))
                    })?;
                }
                count = rows.count as u64;
            }
            Content::Text(text) => {
                let lines = lines.as_ref().expect("text has lines");
                let mut splitter = Splitter::new(lines.dialect);
                let mut rest = &text[..];
                // After lines that are not ordinary, it is tried less and less often.
                let mut unskimmed = 0u64;
                while !rest.is_empty() {
                    if unskimmed.is_power_of_two() || unskimmed == 0 {
                        let (bytes, skimmed) = format.skim(layout, lines, rest, &mut batch);
                        rest = &rest[bytes..];
                        number += skimmed;
                        count += skimmed;
                        unskimmed = if skimmed > 0 { 0 } else { unskimmed };
                    }
                    unskimmed += 1;
                    if !rest.is_empty() {
                        let failed = |why| in_line(name, number, why);
                        let (taken, record) =
                            lines.next(&mut rest, &mut splitter).map_err(failed)?;
                        if let Some(record) = record {
                            format.row(layout, &record, &mut batch).map_err(failed)?;
                            count += 1;
                        }
                        number += taken;
                    }
                }
            }
        }
        origin.rows.fetch_add(count, Relaxed);
        Ok(batch)
    }
}

/// All that a load has read from.
pub(crate) struct Summary<L> {
    origins: Vec<Arc<Origin<L>>>,
    /// The first file's.
    name: Option<String>,
}

impl<L> Summary<L> {
    /// To follow the parsing of all rows. Returns how the columns were understood.
    pub(crate) fn check<F: Format<Layout = L>>(self, may_be_empty: bool) -> Result<String> {
        for Origin { name, lines, rows, .. } in self.origins.iter().map(Arc::as_ref) {
            let rows = rows.load(Relaxed);
            if let Some(announced) =
                lines.as_ref().and_then(|it| it.announced).filter(|&it| it != rows)
            {
                return Err(Error::invalid(format!(
                    "{name} announces {announced} entries, and has {rows}"
                )));
            }
        }
        let has_rows = |origin: &&Arc<Origin<L>>| may_be_empty || origin.rows.load(Relaxed) > 0;
        match self.origins.iter().find(has_rows) {
            Some(origin) => Ok(format!("in {}, {}", origin.name, F::describe(&origin.layout))),
            None => {
                Err(Error::invalid(format!("{} has no {}", self.name.unwrap_or_default(), F::WHAT)))
            }
        }
    }
}

pub(crate) struct Feeder<'a, F: Format, S> {
    format: &'a F,
    send: S,
    summary: Summary<F::Layout>,
}

impl<'a, F: Format, S: FnMut(Work<F>) -> Result<()>> Feeder<'a, F, S> {
    pub(crate) fn new(format: &'a F, send: S) -> Self {
        Self { format, send, summary: Summary { origins: Vec::new(), name: None } }
    }

    pub(crate) fn summary(self) -> Summary<F::Layout> {
        self.summary
    }

    fn begin(
        &mut self,
        name: &str,
        layout: F::Layout,
        lines: Option<Lines>,
    ) -> Parsed<Arc<Origin<F::Layout>>> {
        if let Some(first) =
            self.summary.origins.first().filter(|it| !F::agree(&it.layout, &layout))
        {
            return Err(format!(
                "here {}, but in {} {}; give all files the same header, or load them apart",
                F::describe(&layout),
                first.name,
                F::describe(&first.layout)
            ));
        }
        let origin = Arc::new(Origin { name: name.into(), layout, lines, rows: 0.into() });
        self.summary.origins.push(origin.clone());
        Ok(origin)
    }

    /// `done` counts the bytes that have been read.
    pub(crate) fn file(&mut self, path: &Path, done: &Arc<AtomicU64>) -> Result<()> {
        let name = path.display().to_string();
        self.summary.name.get_or_insert_with(|| name.clone());
        let partitions = partitions(path);
        let mut source =
            BufReader::new(Counted(File::open(path).map_err(unreadable(path))?, done.clone()));
        if !source.fill_buf().map_err(unreadable(path))?.starts_with(b"PAR1") {
            return self.text(&name, Text::new(source).map_err(unreadable(path))?, &partitions);
        }
        let mut file =
            Parquet::open(path).map_err(|why| Error::invalid(format!("{name}: {why}")))?;
        self.frame(name, &mut file, &partitions)?;
        done.fetch_add(path.metadata().map_or(0, |it| it.len()), Relaxed);
        Ok(())
    }

    pub(crate) fn frame(
        &mut self,
        name: String,
        frame: &mut dyn Frame,
        partitions: &[(String, String)],
    ) -> Result<()> {
        let failed = |why: String| Error::invalid(format!("{name}: {why}"));
        let (names, numeric): (Vec<_>, _) = frame.columns().into_iter().unzip();
        let width = names.len();
        let header = Header { names, numeric }.with_partitions(partitions);
        let layout = self.format.of_header(&header).map_err(failed)?;
        let mut wanted = F::columns(&layout);
        wanted.retain(|&column| column < width);
        wanted.sort_unstable();
        wanted.dedup();
        // Some column must say how many rows there are.
        wanted.extend((wanted.is_empty() && width > 0).then_some(0));
        let origin = self.begin(&name, layout, None).map_err(failed)?;
        let mut first = 1;
        while let Some(read) = frame.next(&wanted).map_err(failed)? {
            let count = read.first().map_or(0, |array| array.len());
            if read.len() != wanted.len() || read.iter().any(|array| array.len() != count) {
                return Err(failed("its columns differ in length".into()));
            }
            let mut arrays = Vec::from_iter((0..width).map(|_| None));
            wanted.iter().zip(read).for_each(|(&column, array)| arrays[column] = Some(array));
            let rows = Rows { arrays, partitions: partitions.into(), count };
            (self.send)(Work(origin.clone(), first, Content::Rows(rows)))?;
            first += count as u64;
        }
        Ok(())
    }

    fn text(&mut self, name: &str, mut text: Text, partitions: &[(String, String)]) -> Result<()> {
        let mut next_block = |line| {
            text.next_block().map_err(|error| {
                in_line(name, line, format!("the file is cut or damaged ({error})"))
            })
        };
        let mut line = 1;
        let mut preamble = Preamble::default();
        let mut block = loop {
            let Some(block) = next_block(line)? else {
                // A file of nothing but marked lines may be one of rows that start with the mark.
                return preamble
                    .first_doubtful()
                    .map_or(Ok(()), |line| Err(in_line(name, line, AMBIGUOUS)));
            };
            let mut rest = &block[..];
            preamble.take(&mut rest, &mut line);
            if !rest.is_empty() {
                break rest.to_vec();
            }
        };
        let head = Head { preamble: &preamble, text: &block, line, partitions };
        let start = self.format.of_text(&head, self.summary.origins.is_empty());
        let Start { lines, layout, skipped } =
            start.map_err(|(line, why)| in_line(name, line, why))?;
        let origin =
            self.begin(name, layout, Some(lines)).map_err(|why| in_line(name, line, why))?;
        let lines = origin.lines.as_ref().expect("it was given them");
        let count_lines = |text: &[u8]| memchr_iter(b'\n', text).count() as u64;
        line += count_lines(&block[..skipped]);
        block.drain(..skipped);
        loop {
            let open = block.split_off(lines.end_of_rows(&block));
            let first = line;
            line += count_lines(&block);
            (self.send)(Work(origin.clone(), first, Content::Text(block)))?;
            block = match next_block(line)? {
                None if open.is_empty() => return Ok(()),
                Some(next) if open.is_empty() => next,
                Some(next) if open.len() < MOST_LINE_BYTES => [open, next].concat(),
                _ => return Err(in_line(name, line, UNCLOSED)),
            };
        }
    }
}

struct Counted(File, Arc<AtomicU64>);

impl Read for Counted {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.0.read(out).inspect(|&bytes| _ = self.1.fetch_add(bytes as u64, Relaxed))
    }
}
