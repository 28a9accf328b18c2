//! A text file as blocks of whole lines of UTF-8, whatever its compression and encoding.

use std::io::{self, BufRead, BufReader, Read};

use encoding_rs::{UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;
use memchr::{memchr_iter, memmem, memrchr2};

const BLOCK_BYTES: usize = 2 << 20;
pub(crate) const MOST_LINE_BYTES: usize = 64 << 20;

pub(crate) struct Text {
    source: Box<dyn Read + Send>,
    is_utf16: bool,
    /// The start of a line that has not ended yet.
    rest: Vec<u8>,
}

impl Text {
    pub(crate) fn new(mut source: impl BufRead + Send + 'static) -> io::Result<Self> {
        let mut source: Box<dyn BufRead + Send> = match source.fill_buf()? {
            [0x1f, 0x8b, ..] => Box::new(BufReader::new(MultiGzDecoder::new(source))),
            _ => Box::new(source),
        };
        let utf16 = match source.fill_buf()? {
            [0xff, 0xfe, ..] | [1..=255, 0, 1..=255, 0, ..] => Some(UTF_16LE),
            [0xfe, 0xff, ..] | [0, 1..=255, 0, 1..=255, ..] => Some(UTF_16BE),
            [b'P', b'K', 3, 4, ..] | [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => {
                return Err(io::Error::other(
                    "it is an archive, a workbook or NumPy's; unpack it, or read it with its library and give the frame",
                ));
            }
            [0x28, 0xb5, 0x2f, 0xfd, ..]
            | [0xfd, b'7', b'z', ..]
            | [b'B', b'Z', b'h', _, b'1', b'A', ..] => {
                return Err(io::Error::other(
                    "it is compressed, and not with gzip; unpack it first",
                ));
            }
            _ => None,
        };
        // UTF-8 passes unchecked: a comment may hold any bytes, and other lines are checked later.
        let source = DecodeReaderBytesBuilder::new()
            .encoding(utf16)
            .utf8_passthru(true)
            .strip_bom(true)
            .build(source);
        Ok(Self { source: Box::new(source), is_utf16: utf16.is_some(), rest: Vec::new() })
    }

    /// Returns lines that each end in one LF.
    pub(crate) fn next_block(&mut self) -> io::Result<Option<Vec<u8>>> {
        let mut block = std::mem::take(&mut self.rest);
        loop {
            block.reserve(BLOCK_BYTES + 1);
            if self.source.by_ref().take(BLOCK_BYTES as u64).read_to_end(&mut block)? == 0 {
                if block.last().is_some_and(|&last| last != b'\n') {
                    block.push(b'\n');
                }
                break;
            }
            // A CR at the very end may be the first half of a CRLF.
            let whole = block.strip_suffix(b"\r").unwrap_or(&block);
            if let Some(end) = memrchr2(b'\n', b'\r', whole) {
                self.rest = block.split_off(end + 1);
                break;
            }
            if block.len() > MOST_LINE_BYTES {
                return Err(io::Error::other("a line is longer than 64 MiB"));
            }
        }
        // The decoder puts this character for what it cannot read, which would change a name's id.
        if self.is_utf16 && memmem::find(&block, "\u{fffd}".as_bytes()).is_some() {
            return Err(io::Error::other("it is not valid UTF-16"));
        }
        Ok((!block.is_empty()).then(|| with_line_feeds(block)))
    }
}

/// Turns each CRLF, and each CR alone, into an LF.
fn with_line_feeds(block: Vec<u8>) -> Vec<u8> {
    let mut lines = Vec::new();
    let mut start = 0;
    for end in memchr_iter(b'\r', &block) {
        lines.reserve(block.len() - start);
        lines.extend_from_slice(&block[start..end]);
        if block.get(end + 1) != Some(&b'\n') {
            lines.push(b'\n');
        }
        start = end + 1;
    }
    if start == 0 {
        return block;
    }
    lines.extend_from_slice(&block[start..]);
    lines
}
