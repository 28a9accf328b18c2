//! Reads many rows at once, neighbours together.

use std::ops::Range;
use std::sync::Arc;

use crate::direct::{BLOCK_BYTES, Blocks, DirectFile, Reader};
use crate::extent::{EXTENT_BYTES, Extent};
use crate::record::Layout;

/// Reading over a gap of this size is cheaper than another read.
const MOST_GAP_BYTES: u64 = BLOCK_BYTES as u64;
/// A longer read would hold up the short ones behind it.
const MOST_JOINED_BYTES: u64 = 128 << 10;

/// A cold row that somebody needs.
pub struct Miss {
    pub id: i64,
    /// The caller's position for it.
    pub at: usize,
    pub extent: Arc<Extent>,
    /// Its position in the extent.
    pub record: usize,
}

/// Rows of one table as they were when they were missed, however much later they are read.
#[derive(Default)]
#[must_use = "the cold rows have yet to be read"]
pub struct Misses {
    pub layout: Layout,
    pub list: Vec<Miss>,
    /// Each one's, once they have been read.
    pub words: Vec<f32>,
}

impl Misses {
    pub fn new(layout: Layout) -> Self {
        Self { layout, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    /// They must have been read.
    pub fn rows(&self) -> impl Iterator<Item = (&Miss, &[f32])> {
        assert_eq!(self.words.len(), self.list.len() * self.layout.width, "the rows are unread");
        self.list.iter().zip(self.words.chunks_exact(self.layout.width.max(1)))
    }

    pub fn row_mut(&mut self, position: usize) -> &mut [f32] {
        &mut self.words[position * self.layout.width..][..self.layout.width]
    }
}

/// A row that could not be read.
#[derive(Debug)]
pub struct Damage {
    /// The position of its [`Misses`] in the call, and its own in those.
    pub batch: usize,
    pub position: usize,
    /// In the file.
    pub offset: u64,
    /// What its record has. That may be the part that is damaged.
    pub checksum: [u8; 4],
    pub why: String,
}

#[derive(Clone, Copy)]
struct Wanted {
    offset: u64,
    bytes: u32,
    batch: u32,
    position: u32,
}

/// One read: a stretch of the file, and of the sorted rows.
struct Span {
    bytes: Range<u64>,
    rows: Range<usize>,
}

/// One thread's means of reading rows.
pub(crate) struct RowReader {
    reader: Reader,
    buffer: Blocks,
}

impl RowReader {
    pub(crate) fn new() -> Self {
        Self { reader: Reader::new(), buffer: Blocks::zeroed(EXTENT_BYTES) }
    }

    /// Returns the number of reads, too.
    pub(crate) fn read(
        &mut self,
        file: &DirectFile,
        all: &mut [&mut Misses],
    ) -> (Vec<Damage>, usize) {
        let mut wanted = Vec::new();
        for (batch, misses) in all.iter_mut().enumerate() {
            misses.words = vec![0.0; misses.list.len() * misses.layout.width];
            let bytes = misses.layout.record_bytes();
            wanted.extend(misses.list.iter().enumerate().map(|(position, miss)| Wanted {
                offset: miss.extent.start() + (miss.record * bytes) as u64,
                bytes: bytes as u32,
                batch: batch as u32,
                position: position as u32,
            }));
        }
        wanted.sort_unstable_by_key(|it| it.offset);
        let spans = spans(&wanted, file.sector_bytes as u64);
        let mut damage = Vec::new();
        let mut rest = &spans[..];
        while !rest.is_empty() {
            let mut room = &mut self.buffer[..];
            let mut take =
                |it: &Span| room.split_off_mut(..(it.bytes.end - it.bytes.start) as usize);
            let mut reads =
                Vec::from_iter(rest.iter().map_while(|it| Some((it.bytes.start, take(it)?))));
            let wave = rest.split_off(..reads.len()).expect("each read has a span");
            let outcomes = self.reader.read(&file.file, &mut reads);
            for ((span, (start, bytes)), outcome) in wave.iter().zip(&reads).zip(outcomes) {
                for row in &wanted[span.rows.clone()] {
                    let (batch, position) = (row.batch as usize, row.position as usize);
                    let misses = &mut *all[batch];
                    let record = &bytes[(row.offset - start) as usize..][..row.bytes as usize];
                    let why =
                        match (misses.layout.words(misses.list[position].id, record), &outcome) {
                            (Some(words), Ok(())) => {
                                bytemuck::cast_slice_mut(misses.row_mut(position))
                                    .copy_from_slice(words);
                                continue;
                            }
                            (_, Err(error)) => error.to_string(),
                            (None, Ok(())) => "its checksum is wrong".into(),
                        };
                    let checksum = Layout::stored_checksum(record);
                    damage.push(Damage { batch, position, offset: row.offset, checksum, why });
                }
            }
        }
        file.shed_pages();
        (damage, spans.len())
    }
}

/// None is longer than an extent.
fn spans(sorted: &[Wanted], sector: u64) -> Vec<Span> {
    let mut spans = Vec::<Span>::new();
    for (at, row) in sorted.iter().enumerate() {
        let start = row.offset / sector * sector;
        let end = (row.offset + u64::from(row.bytes)).next_multiple_of(sector);
        match spans.last_mut() {
            Some(last)
                if start < last.bytes.end + MOST_GAP_BYTES
                    && end - last.bytes.start <= MOST_JOINED_BYTES =>
            {
                last.bytes.end = last.bytes.end.max(end);
                last.rows.end = at + 1;
            }
            _ => spans.push(Span { bytes: start..end, rows: at..at + 1 }),
        }
    }
    spans
}
