//! One thread reads, several parse, and the caller takes what they make, in the files' order.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{RecvTimeoutError, sync_channel};
use std::thread::ScopedJoinHandle;
use std::time::Duration;

use shardwell_model::Error;

use crate::feed::{Feeder, Work};
use crate::files::expand;
use crate::{Format, Frame, Result};

/// Where rows come from.
pub enum Source<'a> {
    /// Files, folders or globs, of text, gzip or Parquet.
    Files(&'a [PathBuf]),
    /// It is read on the calling thread.
    Frame(&'a mut dyn Frame),
}

/// Gives `take` what `prepare` makes of each batch, with the bytes read and the bytes in all. While
/// there is nothing, it is called with `None` now and then. Returns how the columns were understood.
pub fn read<F: Format, T: Send, E: From<Error>>(
    source: Source<'_>,
    format: &F,
    prepare: impl Fn(F::Batch) -> T + Sync,
    mut take: impl FnMut(Option<T>, u64, u64) -> std::result::Result<(), E>,
) -> std::result::Result<String, E> {
    let paths = match source {
        Source::Files(paths) => paths,
        Source::Frame(frame) => {
            let mut failure = None;
            let mut feeder = Feeder::new(format, |work: Work<F>| {
                let batch = prepare(work.parse(format)?);
                failure = take(Some(batch), 0, 0).err();
                if failure.is_some() { Err(Error::cancelled()) } else { Ok(()) }
            });
            let fed = feeder.frame("the frame".into(), frame, &[]).map(|()| feeder.summary());
            return failure.map_or_else(|| Ok(fed?.check::<F>(true)?), Err);
        }
    };
    let files = expand(paths)?;
    let done = Arc::new(AtomicU64::new(0));
    let total = files.iter().filter_map(|file| file.metadata().ok()).map(|it| it.len()).sum();
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(16);
    std::thread::scope(|scope| {
        let (sender, receiver) = sync_channel(1);
        let counted = done.clone();
        let prepare = &prepare;
        let feeding = scope.spawn(move || {
            let mut feeder =
                Feeder::new(format, |work| sender.send(work).map_err(|_| Error::cancelled()));
            files.iter().try_for_each(|path| feeder.file(path, &counted)).map(|()| feeder.summary())
        });
        let mut parsing = VecDeque::<ScopedJoinHandle<'_, Result<T>>>::new();
        loop {
            let next = receiver.recv_timeout(Duration::from_millis(50));
            let keep = if next.is_ok() { threads } else { 0 };
            match next {
                Ok(work) => {
                    parsing.push_back(scope.spawn(move || Work::parse(work, format).map(prepare)))
                }
                Err(RecvTimeoutError::Disconnected) if parsing.is_empty() => {
                    return Ok(joined(feeding)?.check::<F>(false)?);
                }
                Err(_) => take(None, done.load(Relaxed), total)?,
            }
            while parsing.len() > keep {
                let parsed = joined(parsing.pop_front().expect("not empty"))?;
                take(Some(parsed), done.load(Relaxed), total)?;
            }
        }
    })
}

fn joined<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
