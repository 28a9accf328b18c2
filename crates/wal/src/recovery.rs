//! Replays a log, and tells a torn tail, which is dropped, from damage, which is an error.

use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::sync::mpsc::{SyncSender, sync_channel};

use shardwell_memory::Buffer;
use shardwell_model::{Error, ErrorKind};

use crate::folder::{make_folder, sync_folder};
use crate::frame::{ALIGNMENT, Entry, HEADER_BYTES, Header};
use crate::horizon;
use crate::segment::{Place, Point, Segment, shed_pages};

/// Entries are handed over about this much at a time, while the next are being read.
const BATCH_BYTES: u64 = 8 << 20;
const BATCH_ENTRIES: usize = 4096;
const READ_BYTES: usize = 256 << 10;

pub struct Recovered {
    /// The size of the torn tail that was dropped.
    pub torn_bytes: u64,
    /// Whether it may lack writes that were acknowledged, as after a power cut.
    pub may_be_behind: bool,
    pub(crate) place: Place,
    pub(crate) end: Point,
    pub(crate) segments: Vec<Segment>,
}

impl Recovered {
    pub fn is_empty(&self) -> bool {
        self.end.position == 0
    }
}

/// Hands every entry to `apply`, in order. Damage is an error of kind `Corrupt`. After any error
/// the files hold all that they did.
pub fn recover(
    place: Place,
    mut apply: impl FnMut(Vec<Entry>) -> Result<(), Error>,
) -> Result<Recovered, Error> {
    let failed = |error: io::Error| {
        let why = format!("cannot read the log in {:?}: {error}", place.folder);
        let is_bad_block = error.raw_os_error() == Some(rustix::io::Errno::IO.raw_os_error());
        Error::new(if is_bad_block { ErrorKind::Corrupt } else { ErrorKind::Unavailable }, why)
    };
    let reader = Reader::new(&place).map_err(failed)?;
    let (sender, batches) = sync_channel(1);
    let read = std::thread::scope(|scope| {
        let reading = scope.spawn(|| reader.read(sender));
        let applied = batches.into_iter().try_for_each(&mut apply);
        let read = reading.join().expect("reading does not panic");
        applied.and_then(|()| read.map_err(failed))
    })?;
    let end = read.end.position;
    if end < horizon::read(&place) || reader.is_damaged_at(end).map_err(failed)? {
        let why = match reader.files.iter().rfind(|file| (file.base..file.end).contains(&end)) {
            Some(file) => {
                format!("{:?} is damaged at byte {}", place.path(file.base), end - file.base)
            }
            None => format!("{:?} is missing, or the file before it is cut short", place.path(end)),
        };
        return Err(Error::new(ErrorKind::Corrupt, why));
    }
    let torn_bytes = reader.drop_tail(end).map_err(failed)?;
    // Those before the start stay until a frame that names it is known to be on the disk.
    let old = reader.files.iter().take_while(|file| file.base < reader.start);
    let old = old.map(|file| Segment { base: file.base, mark: Default::default() });
    Ok(Recovered {
        torn_bytes,
        may_be_behind: torn_bytes > 0 || read.boot != place.boot,
        end: read.end,
        segments: old.chain(read.segments).collect(),
        place,
    })
}

struct Listed {
    base: u64,
    end: u64,
}

struct Reader<'a> {
    place: &'a Place,
    files: Vec<Listed>,
    /// The latest that any segment's first frame names.
    start: u64,
}

#[derive(Default)]
struct Progress {
    end: Point,
    boot: u64,
    segments: Vec<Segment>,
}

impl<'a> Reader<'a> {
    fn new(place: &'a Place) -> io::Result<Self> {
        make_folder(&place.folder)?;
        let mut reader = Self { place, files: Vec::new(), start: 0 };
        for base in place.list()? {
            let file = File::open(place.path(base))?;
            let end = base.saturating_add(file.metadata()?.len());
            let mut bytes = Vec::new();
            file.take(HEADER_BYTES as u64).read_to_end(&mut bytes)?;
            let start = Header::read(&bytes, base, place.seed).map_or(0, |header| header.start);
            reader.start = reader.start.max(start);
            reader.files.push(Listed { base, end });
        }
        Ok(reader)
    }

    /// Reads up to the first frame that is missing or not sound.
    fn read(&self, sender: SyncSender<Vec<Entry>>) -> io::Result<Progress> {
        let mut read = Progress::default();
        read.end.position = self.start;
        let mut batch = Vec::new();
        let mut batch_start = self.start;
        for listed in &self.files {
            if listed.base != read.end.position {
                continue;
            }
            let file = File::open(self.place.path(listed.base))?;
            // A process that was killed may have left it in the page cache alone.
            file.sync_data()?;
            let mut file = BufReader::with_capacity(READ_BYTES, file);
            while let Some((header, entries)) = self.frame(&mut file, read.end.position, listed)? {
                if header.position == listed.base {
                    read.segments.push(Segment { base: listed.base, mark: header.copied.begun });
                    read.end.start = header.start;
                }
                read.end.position = header.end();
                read.end.copied = header.copied;
                read.boot = header.boot;
                batch.extend(entries);
                if header.end() - batch_start >= BATCH_BYTES || batch.len() >= BATCH_ENTRIES {
                    batch_start = header.end();
                    sender.send(std::mem::take(&mut batch)).map_err(io::Error::other)?;
                }
            }
            shed_pages(file.get_ref());
        }
        sender.send(batch).map_err(io::Error::other)?;
        Ok(read)
    }

    fn frame(
        &self,
        file: &mut impl Read,
        position: u64,
        listed: &Listed,
    ) -> io::Result<Option<(Header, Vec<Entry>)>> {
        if position + HEADER_BYTES as u64 > listed.end {
            return Ok(None);
        }
        let mut bytes = [0; HEADER_BYTES];
        file.read_exact(&mut bytes)?;
        let header = Header::read(&bytes, position, self.place.seed);
        let Some(header) = header.filter(|header| header.end() <= listed.end) else {
            return Ok(None);
        };
        let mut body = Buffer::dirty(header.body_bytes as usize)
            .map_err(|_| io::Error::from(io::ErrorKind::OutOfMemory))?;
        file.read_exact(&mut body)?;
        Ok(Entry::all_in(&header, body).map(|entries| (header, entries)))
    }

    /// A crash can tear only what was not synced, and leaves no gap unless the machine went down.
    /// So a later frame proves damage if it vouches for `position`, or is of this boot.
    fn is_damaged_at(&self, position: u64) -> io::Result<bool> {
        let mut bytes = vec![0; READ_BYTES + HEADER_BYTES];
        for listed in &self.files {
            let file = File::open(self.place.path(listed.base))?;
            let first = listed.base.max(position + ALIGNMENT as u64);
            for start in (first..listed.end).step_by(READ_BYTES) {
                let length = bytes.len().min((listed.end - start) as usize);
                file.read_exact_at(&mut bytes[..length], start - listed.base)?;
                let header_at =
                    |at| Header::read(&bytes[at..length], start + at as u64, self.place.seed);
                let mut headers = (0..length).step_by(ALIGNMENT).filter_map(header_at);
                if headers.any(|later| later.synced > position || later.boot == self.place.boot) {
                    return Ok(true);
                }
            }
        }
        // Only the log's very first frame can be torn with nothing sound before it.
        let is_headless = self.files.first().is_some_and(|first| first.base > 0);
        Ok(position == self.start && (position > 0 || is_headless))
    }

    /// Returns the number of bytes that it removed.
    fn drop_tail(&self, end: u64) -> io::Result<u64> {
        let mut bytes = 0;
        for listed in self.files.iter().rev().filter(|it| it.end > end || it.base >= end) {
            bytes += listed.end - end.max(listed.base);
            let path = self.place.path(listed.base);
            if listed.base >= end {
                fs::remove_file(path)?;
            } else {
                let file = File::options().write(true).open(path)?;
                file.set_len(end - listed.base)?;
                file.sync_all()?;
            }
        }
        sync_folder(&self.place.folder).map(|()| bytes)
    }
}
