//! Where an update waits until it is whole: in one of a few buffers, or else in a file.
//!
//! Clients queue for a buffer while those turn over quickly. Behind slow clients they take files,
//! so memory does not grow with their number and nobody waits for another's network.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use shardwell_federated::{Format, Rules, Source};
use shardwell_memory::Buffer;
use shardwell_model::Error;
use shardwell_model::limits::{MAX_CLIENTS, MAX_PAYLOAD_BYTES};
use shardwell_wire::federated::{Fetch, Settings, Terms};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout_at};

use crate::memory::no_buffer;
use crate::sync::{blocking, lock};
use crate::transport::framed::Framed;

const BUFFERS_BYTES: usize = 16 << 20;
/// A robust strategy keeps its updates until the round ends.
const ROBUST_BUFFERS_BYTES: usize = 256 << 20;
/// When no buffer has changed hands for this long, their holders count as slow.
const SLOW: Duration = Duration::from_millis(500);
const PIECE_BYTES: usize = 64 << 10;

pub(super) struct Spools {
    /// Of an update.
    pub(super) bytes: usize,
    pub(super) buffers: usize,
    free: Arc<Semaphore>,
    /// When a buffer was last taken, unless there is no point in waiting for one.
    taken: Option<Mutex<Instant>>,
}

pub(super) enum Spool {
    Memory { bytes: Buffer<u8>, _permit: Option<OwnedSemaphorePermit> },
    File { file: Arc<File>, bytes: usize },
}

pub(super) fn no_room(error: io::Error) -> Error {
    let folder = std::env::temp_dir();
    Error::unavailable(format!("cannot keep an update in the coordinator's {folder:?}: {error}"))
}

impl Spools {
    pub(super) fn new(settings: &Settings) -> Self {
        let bytes = Format::of(&Rules::new(settings.clone().into(), Terms::default())).bytes();
        let is_robust = settings.rule().keeps_updates();
        let buffers = match is_robust {
            true => (ROBUST_BUFFERS_BYTES / bytes).min(settings.clients_per_round as usize),
            false => (BUFFERS_BYTES / bytes).clamp(2, MAX_CLIENTS),
        };
        let taken = (!is_robust).then(|| Instant::now().into());
        Self { bytes, buffers, free: Semaphore::new(buffers).into(), taken }
    }

    pub(super) async fn take(&self, bytes: usize, deadline: Duration) -> Result<Spool, Error> {
        let in_file = || {
            blocking(move || {
                Ok(Spool::File { file: tempfile::tempfile().map_err(no_room)?.into(), bytes })
            })
        };
        // Extra arrays make it larger than a buffer, and an evaluation needs none.
        if bytes > self.bytes {
            return in_file().await;
        } else if bytes == 0 {
            return Ok(Spool::Memory { bytes: Buffer::default(), _permit: None });
        }
        let mut queueing = std::pin::pin!(self.free.clone().acquire_owned());
        let start = Instant::now();
        let until =
            || self.taken.as_ref().map_or(start, |it| (*lock(it) + SLOW).min(start + deadline));
        loop {
            if let Ok(Ok(permit)) = timeout_at(until(), &mut queueing).await {
                self.taken.iter().for_each(|taken| *lock(taken) = Instant::now());
                let bytes = Buffer::dirty(bytes).map_err(no_buffer)?;
                return Ok(Spool::Memory { bytes, _permit: Some(permit) });
            }
            if until() <= Instant::now() {
                return in_file().await;
            }
        }
    }
}

/// Reads past a payload that nobody wants.
pub(super) async fn discard(stream: &mut Framed, bytes: usize) -> io::Result<()> {
    let mut room = vec![0; bytes.min(PIECE_BYTES)];
    for start in (0..bytes).step_by(PIECE_BYTES) {
        stream.read_exact(&mut room[..PIECE_BYTES.min(bytes - start)]).await?;
    }
    Ok(())
}

impl Spool {
    pub(super) fn bytes(&self) -> usize {
        match self {
            Self::Memory { bytes, .. } => bytes.len(),
            Self::File { bytes, .. } => *bytes,
        }
    }

    /// The bytes that are asked for, if it has them.
    pub(super) fn place_of(&self, fetch: &Fetch) -> Option<Range<usize>> {
        let place =
            fetch.offset as usize..(fetch.offset as usize).checked_add(fetch.bytes as usize)?;
        (place.end <= self.bytes() && place.len() <= MAX_PAYLOAD_BYTES).then_some(place)
    }

    /// The outer error is the connection's. After the inner one, the payload has still been read.
    pub(super) async fn receive(
        &mut self,
        stream: &mut Framed,
        place: Range<usize>,
    ) -> io::Result<Result<(), Error>> {
        let file = match self {
            Self::Memory { bytes, .. } => {
                return stream.read_exact(&mut bytes[place]).await.map(Ok);
            }
            Self::File { file, .. } => file,
        };
        let mut written = Ok(());
        for start in place.clone().step_by(PIECE_BYTES) {
            let file = file.clone();
            let mut piece = vec![0; PIECE_BYTES.min(place.end - start)];
            stream.read_exact(&mut piece).await?;
            written = written.and(
                blocking(move || file.write_all_at(&piece, start as u64).map_err(no_room)).await,
            );
        }
        Ok(written)
    }
}

impl Source for Spool {
    fn read<'a>(&'a self, place: Range<usize>, room: &'a mut [u8]) -> io::Result<&'a [u8]> {
        match self {
            Self::Memory { bytes, .. } => Ok(&bytes[place]),
            Self::File { file, .. } => {
                let room = &mut room[..place.len()];
                file.read_exact_at(room, place.start as u64).map(|()| &*room)
            }
        }
    }
}
