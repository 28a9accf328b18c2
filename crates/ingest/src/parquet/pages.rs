//! A column's pages, whose sizes are checked before the library allocates by them.

use std::fs::File;
use std::io::BufReader;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use parquet::basic::{Compression, Encoding};
use parquet::column::page::{Page, PageMetadata, PageReader};
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::reader::{ChunkReader, Length};
use parquet::file::serialized_reader::SerializedPageReader;
use prost::encoding::decode_varint;

const MOST_PAGE_BYTES: u64 = 1 << 30;
const MOST_PAGE_VALUES: u32 = 1 << 27;
/// What Thrift writes before the next field of a struct, if that is an int32.
const NEXT_INT32: u8 = 0x15;

fn implausible(what: &str) -> ParquetError {
    ParquetError::General(format!("{what} cannot be right"))
}

pub(super) fn open(
    file: &File,
    column: &ColumnChunkMetaData,
    rows: i64,
) -> Result<Box<dyn PageReader>> {
    let start = column.dictionary_page_offset().unwrap_or(column.data_page_offset());
    let end = start.checked_add(column.compressed_size());
    let is_inside = start >= 0 && end.is_some_and(|end| (start..=file.len() as i64).contains(&end));
    if !is_inside || rows < 0 {
        return Err(implausible("a column's place"));
    }
    let most_growth = match column.compression() {
        Compression::SNAPPY => 32,
        Compression::LZ4 | Compression::LZ4_RAW => 256,
        Compression::GZIP(_) => 1032,
        _ => 1 << 20,
    };
    let most_bytes = (column.uncompressed_size() as u64).min(MOST_PAGE_BYTES);
    let chunk =
        Chunk { file: file.try_clone()?, header: (start as u64).into(), most_bytes, most_growth };
    let pages = SerializedPageReader::new(Arc::new(chunk), column, rows as usize, None)?;
    let descriptor = column.column_descr();
    let levels = [descriptor.max_rep_level(), descriptor.max_def_level()];
    let levels = levels.into_iter().filter(|&most| most > 0).count();
    Ok(Box::new(Pages { pages, values_left: column.num_values(), levels }))
}

struct Chunk {
    file: File,
    /// Where the next page's header starts.
    header: AtomicU64,
    /// Of one page, and how many times its compressed size that may be.
    most_bytes: u64,
    most_growth: u64,
}

impl Length for Chunk {
    fn len(&self) -> u64 {
        self.file.len()
    }
}

impl ChunkReader for Chunk {
    type T = BufReader<File>;

    fn get_read(&self, start: u64) -> Result<Self::T> {
        if start == self.header.load(Relaxed) {
            let mut header = [0; 18];
            self.file.read_at(&mut header, start)?;
            let mut rest = &header[..];
            // A header starts with the page's type, its size and its compressed size.
            let mut field = || {
                rest.split_off_first().filter(|&&mark| mark == NEXT_INT32)?;
                Some(decode_varint(&mut rest).ok()? / 2)
            };
            let [_, Some(bytes), Some(compressed)] = [field(), field(), field()] else {
                return Err(implausible("a page's header"));
            };
            if bytes > self.most_bytes.min(compressed.saturating_mul(self.most_growth)) {
                return Err(implausible("a page's size"));
            }
        }
        self.file.get_read(start)
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes> {
        self.header.store(start + length as u64, Relaxed);
        self.file.get_bytes(start, length)
    }
}

struct Pages {
    pages: SerializedPageReader<Chunk>,
    /// Of those that the footer announces.
    values_left: i64,
    /// How many kinds of levels come before a page's values.
    levels: usize,
}

impl Pages {
    fn is_plausible(&mut self, page: &Page) -> bool {
        let count = page.num_values();
        if page.is_dictionary_page() {
            return count as usize <= page.buffer().len().max(2);
        }
        self.values_left -= i64::from(count);
        let runs = match page.encoding() {
            Encoding::DELTA_LENGTH_BYTE_ARRAY => 1,
            Encoding::DELTA_BYTE_ARRAY => 2,
            _ => 0,
        };
        self.values_left >= 0
            && count <= MOST_PAGE_VALUES
            && (runs == 0 || self.check_lengths(page, runs).is_some())
    }

    /// A page of delta-coded bytes starts with runs of lengths, each of which says how many it has.
    fn check_lengths(&self, page: &Page, runs: usize) -> Option<()> {
        let mut rest = &page.buffer()[..];
        if let Page::DataPageV2 { def_levels_byte_len, rep_levels_byte_len, .. } = page {
            rest = rest.get(*def_levels_byte_len as usize + *rep_levels_byte_len as usize..)?;
        } else {
            for _ in 0..self.levels {
                let (length, onward) = rest.split_first_chunk()?;
                rest = onward.get(u32::from_le_bytes(*length) as usize..)?;
            }
        }
        if rest.is_empty() {
            return Some(());
        }
        (0..runs).try_for_each(|_| skip_deltas(&mut rest, page.num_values().into()))
    }
}

/// Passes over a run of delta-coded integers, if it has at most `most`.
fn skip_deltas(rest: &mut &[u8], most: u64) -> Option<()> {
    let [block, miniblocks, count, _first] = [(); 4].map(|()| decode_varint(rest).ok());
    let each = block?.checked_div(miniblocks?).filter(|&each| each > 0)?;
    let mut left = count.filter(|&count| count <= most)?.saturating_sub(1);
    while left > 0 {
        decode_varint(rest).ok()?;
        for &bits in rest.split_off(..miniblocks? as usize)? {
            if left > 0 {
                *rest =
                    rest.get((each.checked_mul(bits.into())? / 8) as usize..).unwrap_or_default();
                left = left.saturating_sub(each);
            }
        }
    }
    Some(())
}

impl Iterator for Pages {
    type Item = Result<Page>;

    fn next(&mut self) -> Option<Self::Item> {
        self.get_next_page().transpose()
    }
}

impl PageReader for Pages {
    fn get_next_page(&mut self) -> Result<Option<Page>> {
        match self.pages.get_next_page()? {
            Some(page) if !self.is_plausible(&page) => {
                Err(implausible("a page's number of values"))
            }
            page => Ok(page),
        }
    }

    fn peek_next_page(&mut self) -> Result<Option<PageMetadata>> {
        self.pages.peek_next_page()
    }

    fn skip_next_page(&mut self) -> Result<()> {
        self.get_next_page().map(drop)
    }
}
