//! One thread reads, several parse, and the caller takes what they make, in the files' order.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{RecvTimeoutError, SyncSender, sync_channel};
use std::thread::ScopedJoinHandle;
use std::time::Duration;

use memchr::memchr;
use shardwell_model::Error;

use crate::columnar::Parquet;
use crate::files::{expand, unreadable};
use crate::text::Text;
use crate::{Parsed, Result, fields};

/// A kind of file.
pub trait Format: Sync {
    /// What a file's first lines say of the rest.
    type Layout: Send + Sync;
    type Batch: Default + Send;
    /// What a file should hold, for errors.
    const WHAT: &str;

    fn reads_names(&self) -> bool;
    /// Works out the layout from a file's first two lines, and says whether `first` is a header.
    fn detect(&self, first: &str, second: Option<&str>) -> Parsed<(Self::Layout, bool)>;
    /// Reads ordinary lines quickly, and says how many bytes and lines that took.
    fn skim(
        &self,
        _layout: &Self::Layout,
        _block: &[u8],
        _batch: &mut Self::Batch,
    ) -> (usize, u64) {
        (0, 0)
    }
    fn line(&self, layout: &Self::Layout, line: &str, batch: &mut Self::Batch) -> Parsed<()>;
    /// Gives `take` batches for as long as it wants more. An error comes with its row.
    fn parquet(
        &self,
        file: &Parquet,
        take: &mut dyn FnMut(Self::Batch) -> bool,
    ) -> std::result::Result<(), (u64, String)>;
}

enum Work<F: Format> {
    Lines(Arc<(PathBuf, F::Layout)>, u64, Vec<u8>),
    Ready(F::Batch),
}

/// Gives `take` what `prepare` makes of each batch, with the bytes read and the bytes in all. While
/// there is nothing, it is called with `None` now and then.
pub fn read<F: Format, T: Send, E: From<Error>>(
    paths: &[PathBuf],
    format: &F,
    prepare: impl Fn(F::Batch) -> T + Sync,
    mut take: impl FnMut(Option<T>, u64, u64) -> std::result::Result<(), E>,
) -> std::result::Result<(), E> {
    let files = expand(paths)?;
    let done = Arc::new(AtomicU64::new(0));
    let total = files.iter().filter_map(|file| file.metadata().ok()).map(|it| it.len()).sum();
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(16);
    std::thread::scope(|scope| {
        let (sender, receiver) = sync_channel(1);
        let counted = done.clone();
        let prepare = &prepare;
        scope.spawn(move || {
            if let Err(error) =
                files.iter().try_for_each(|path| feed(path, format, &counted, &sender))
            {
                let _ = sender.send(Err(error));
            }
        });
        let mut parsing = VecDeque::<ScopedJoinHandle<'_, Result<T>>>::new();
        loop {
            let next = receiver.recv_timeout(Duration::from_millis(50));
            let keep = if next.is_ok() { threads } else { 0 };
            match next {
                Ok(work) => parsing.push_back(
                    scope.spawn(move || work.and_then(|work| parse(format, work)).map(prepare)),
                ),
                Err(RecvTimeoutError::Disconnected) if parsing.is_empty() => return Ok(()),
                Err(_) => take(None, done.load(Relaxed), total)?,
            }
            while parsing.len() > keep {
                let parsed = parsing.pop_front().expect("not empty").join();
                take(
                    Some(parsed.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?),
                    done.load(Relaxed),
                    total,
                )?;
            }
        }
    })
}

fn at(path: &Path, line: u64) -> impl Fn(String) -> Error {
    move |why| Error::invalid(format!("{}:{line}: {why}", path.display()))
}

fn feed<F: Format>(
    path: &Path,
    format: &F,
    done: &Arc<AtomicU64>,
    sender: &SyncSender<Result<Work<F>>>,
) -> Result<()> {
    let send = |work| sender.send(Ok(work)).map_err(|_| Error::cancelled());
    let empty = || {
        Error::invalid(format!(
            "{} has no {}; leave it out if that is right",
            path.display(),
            F::WHAT
        ))
    };
    let mut source =
        BufReader::new(Counted(File::open(path).map_err(unreadable(path))?, done.clone()));
    if source.fill_buf().map_err(unreadable(path))?.starts_with(b"PAR1") {
        let in_file = |(row, why): (u64, String)| {
            let row = if row > 0 { format!(", row {row}") } else { String::new() };
            Error::invalid(format!("{}{row}: {why}", path.display()))
        };
        let file = Parquet::open(path).map_err(|why| in_file((0, why)))?;
        let mut batches = 0;
        let mut take = |batch| {
            batches += 1;
            send(Work::Ready(batch)).is_ok()
        };
        // The library panics on some damaged files.
        let read = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            format.parquet(&file, &mut take)
        }));
        read.unwrap_or_else(|_| Err((0, "it is damaged".into()))).map_err(in_file)?;
        done.fetch_add(path.metadata().map_or(0, |it| it.len()), Relaxed);
        return if batches == 0 { Err(empty()) } else { Ok(()) };
    }
    let mut text = Text::new(source).map_err(unreadable(path))?;
    let mut known = None;
    let mut has_records = false;
    loop {
        let block = text.next_block().map_err(|error| {
            at(path, text.line)(format!("the file is cut or damaged ({error})"))
        })?;
        let Some((mut line, mut block)) = block else {
            return if has_records { Ok(()) } else { Err(empty()) };
        };
        let mut skipped = 0;
        while !has_records && skipped < block.len() {
            let mut lines = block[skipped..].split_inclusive(|&byte| byte == b'\n');
            let first = lines.next().expect("not empty");
            let content = |line| fields::content(line, format.reads_names());
            if let Some(text) = content(&first[..first.len() - 1]).map_err(at(path, line))? {
                has_records = true;
                if known.is_none() {
                    let second = lines.find_map(|it| content(&it[..it.len() - 1]).ok().flatten());
                    let (layout, header) = format.detect(text, second).map_err(at(path, line))?;
                    known = Some(Arc::new((path.to_owned(), layout)));
                    has_records = !header;
                }
            }
            if !has_records {
                skipped += first.len();
                line += 1;
            }
        }
        block.drain(..skipped);
        if has_records && let Some(known) = &known {
            send(Work::Lines(known.clone(), line, block))?;
        }
    }
}

fn parse<F: Format>(format: &F, work: Work<F>) -> Result<F::Batch> {
    let (known, mut line, block) = match work {
        Work::Ready(batch) => return Ok(batch),
        Work::Lines(known, line, block) => (known, line, block),
    };
    let (path, layout) = &*known;
    let mut batch = F::Batch::default();
    let mut rest = &block[..];
    loop {
        let (bytes, lines) = format.skim(layout, rest, &mut batch);
        rest = &rest[bytes..];
        line += lines;
        let Some(end) = memchr(b'\n', rest) else { return Ok(batch) };
        let content = fields::content(&rest[..end], format.reads_names());
        content
            .and_then(|text| text.map_or(Ok(()), |text| format.line(layout, text, &mut batch)))
            .map_err(at(path, line))?;
        rest = &rest[end + 1..];
        line += 1;
    }
}

struct Counted(File, Arc<AtomicU64>);

impl Read for Counted {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.0.read(out).inspect(|&bytes| _ = self.1.fetch_add(bytes as u64, Relaxed))
    }
}
