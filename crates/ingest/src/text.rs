//! A text file as blocks of whole lines of UTF-8, whatever its compression and encoding.

use std::io::{self, BufRead, BufReader, Read};

use flate2::bufread::MultiGzDecoder;

const BLOCK_BYTES: usize = 2 << 20;
const MOST_LINE_BYTES: usize = 64 << 20;

pub(crate) struct Text {
    source: Box<dyn Read + Send>,
    /// The start of a line that has not ended yet.
    rest: Vec<u8>,
    /// The number of the next line.
    pub(crate) line: u64,
}

impl Text {
    pub(crate) fn new(mut source: impl BufRead + Send + 'static) -> io::Result<Self> {
        let mut source: Box<dyn BufRead + Send> = match source.fill_buf()? {
            [0x1f, 0x8b, ..] => Box::new(BufReader::new(MultiGzDecoder::new(source))),
            _ => Box::new(source),
        };
        type ByteOrder = fn([u8; 2]) -> u16;
        let (mark, order): (_, Option<ByteOrder>) = match source.fill_buf()? {
            [0xef, 0xbb, 0xbf, ..] => (3, None),
            [0xff, 0xfe, ..] => (2, Some(u16::from_le_bytes)),
            [0xfe, 0xff, ..] => (2, Some(u16::from_be_bytes)),
            [1..=255, 0, 1..=255, 0, ..] => (0, Some(u16::from_le_bytes)),
            [0, 1..=255, 0, 1..=255, ..] => (0, Some(u16::from_be_bytes)),
            [b'P', b'K', 3, 4, ..]
            | [0x28, 0xb5, 0x2f, 0xfd, ..]
            | [0xfd, b'7', b'z', ..]
            | [b'B', b'Z', b'h', _, b'1', b'A', ..] => {
                return Err(io::Error::other(
                    "it is compressed, and not with gzip; unpack it first",
                ));
            }
            _ => (0, None),
        };
        source.consume(mark);
        let source: Box<dyn Read + Send> = match order {
            Some(order) => Box::new(Utf16 { source, order, ready: io::Cursor::default() }),
            None => Box::new(source),
        };
        Ok(Self { source, rest: Vec::new(), line: 1 })
    }

    /// The number of its first line, and lines that each end in one LF.
    pub(crate) fn next_block(&mut self) -> io::Result<Option<(u64, Vec<u8>)>> {
        let mut block = std::mem::take(&mut self.rest);
        loop {
            block.reserve(BLOCK_BYTES + 1);
            if self.source.by_ref().take(BLOCK_BYTES as u64).read_to_end(&mut block)? == 0 {
                block.extend(block.last().is_some_and(|&last| last != b'\n').then_some(b'\n'));
                break;
            }
            // A CR at the very end may be the first half of a CRLF.
            let whole = block.strip_suffix(b"\r").unwrap_or(&block);
            if let Some(end) = whole.iter().rposition(|&byte| byte == b'\n' || byte == b'\r') {
                self.rest = block.split_off(end + 1);
                break;
            }
            if block.len() > MOST_LINE_BYTES {
                return Err(io::Error::other("a line is longer than 64 MiB"));
            }
        }
        if block.contains(&b'\r') {
            let mut after_return = false;
            block.retain_mut(|byte| {
                let second_half =
                    std::mem::replace(&mut after_return, *byte == b'\r') && *byte == b'\n';
                *byte = if after_return { b'\n' } else { *byte };
                !second_half
            });
        }
        let first = self.line;
        // Narrow sums vectorize.
        self.line += block
            .chunks(255)
            .map(|it| u64::from(it.iter().map(|&byte| u8::from(byte == b'\n')).sum::<u8>()))
            .sum::<u64>();
        Ok((!block.is_empty()).then_some((first, block)))
    }
}

struct Utf16 {
    source: Box<dyn BufRead + Send>,
    order: fn([u8; 2]) -> u16,
    ready: io::Cursor<String>,
}

impl Read for Utf16 {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.ready.fill_buf()?.is_empty() {
            let mut bytes = Vec::new();
            self.source.by_ref().take(64 << 10).read_to_end(&mut bytes)?;
            if bytes
                .last_chunk()
                .is_some_and(|&last| (0xd800..0xdc00).contains(&(self.order)(last)))
            {
                self.source.by_ref().take(2).read_to_end(&mut bytes)?;
            }
            let (units, odd) = bytes.as_chunks();
            let text = char::decode_utf16(units.iter().map(|&unit| (self.order)(unit)))
                .collect::<Result<_, _>>();
            self.ready = io::Cursor::new(
                text.ok()
                    .filter(|_| odd.is_empty())
                    .ok_or_else(|| io::Error::other("it is not valid UTF-16"))?,
            );
        }
        self.ready.read(out)
    }
}
