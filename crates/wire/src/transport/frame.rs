//! A frame is a 12-byte prefix, a protobuf header, and a payload of raw arrays.
//!
//! The prefix is `SHWL`, the header's length and the payload's length, each a little-endian `u32`.
//! Zeros after the header, and after a request's ids, keep the arrays on 64-byte boundaries in the
//! stream: the kernel copies them a quarter faster there.

use prost::Message;
use shardwell_model::limits::{
    MAX_HANDSHAKE_BYTES, MAX_HEADER_BYTES, MAX_PAYLOAD_BYTES, MAX_REPLICATION_BYTES,
};

const MAGIC: [u8; 4] = *b"SHWL";
pub const PREFIX_BYTES: usize = 12;
const ALIGNMENT: usize = 64;

/// The zeros that follow this many bytes.
pub fn padding(bytes: usize) -> &'static [u8] {
    &[0; ALIGNMENT][..bytes.wrapping_neg() % ALIGNMENT]
}

/// Why some bytes are no frame.
#[derive(Debug, thiserror::Error)]
pub enum FrameError {
    #[error("it does not speak Shardwell's protocol (it sent \"{}\")", .0.escape_ascii())]
    Foreign([u8; PREFIX_BYTES]),
    #[error("a frame's {what} of {bytes} bytes is over the limit of {limit}")]
    TooLarge { what: &'static str, bytes: usize, limit: usize },
    #[error("a frame's header is malformed: {0}")]
    Malformed(#[from] prost::DecodeError),
}

/// The lengths of a frame's two parts, or the limits on them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lengths {
    pub header_bytes: usize,
    pub payload_bytes: usize,
}

impl Lengths {
    /// The most that a stranger may send.
    pub const HANDSHAKE: Self = Self { header_bytes: MAX_HANDSHAKE_BYTES, payload_bytes: 0 };
    /// The most that a proven peer may send.
    pub const MOST: Self =
        Self { header_bytes: MAX_HEADER_BYTES, payload_bytes: MAX_PAYLOAD_BYTES };

    /// The bytes between the prefix and the payload.
    pub fn padded_header_bytes(self) -> usize {
        self.header_bytes + padding(PREFIX_BYTES + self.header_bytes).len()
    }

    /// Reads a prefix, and checks it before anything is allocated for the frame.
    pub fn parse(prefix: [u8; PREFIX_BYTES], limits: Self) -> Result<Self, FrameError> {
        let (words, _) = prefix.as_chunks::<4>();
        if words[0] != MAGIC {
            return Err(FrameError::Foreign(prefix));
        }
        let length = |word: [u8; 4], what, limit| match u32::from_le_bytes(word) as usize {
            bytes if bytes > limit => Err(FrameError::TooLarge { what, bytes, limit }),
            bytes => Ok(bytes),
        };
        Ok(Self {
            header_bytes: length(words[1], "header", limits.header_bytes)?,
            payload_bytes: length(words[2], "payload", limits.payload_bytes)?,
        })
    }
}

/// The prefix and header of a frame whose payload the caller writes next.
pub fn encode(header: &impl Message, payload_bytes: usize) -> Vec<u8> {
    assert!(payload_bytes <= MAX_REPLICATION_BYTES, "senders split what is larger");
    let header_bytes = header.encoded_len();
    let mut bytes = Vec::with_capacity(PREFIX_BYTES + header_bytes + ALIGNMENT);
    bytes.extend(MAGIC);
    bytes.extend((header_bytes as u32).to_le_bytes());
    bytes.extend((payload_bytes as u32).to_le_bytes());
    header.encode(&mut bytes).expect("a vector grows");
    bytes.extend(padding(bytes.len()));
    bytes
}

/// Reads a padded header.
pub fn decode<M: Message + Default>(header: &[u8], lengths: Lengths) -> Result<M, FrameError> {
    Ok(M::decode(&header[..lengths.header_bytes])?)
}

/// Reads frames up to their payloads, from bytes that the caller fetches in any way and in pieces
/// of any size. It never asks for a byte of a payload, so that can go straight to its place.
pub struct HeaderReader {
    limits: Lengths,
    prefix: [u8; PREFIX_BYTES],
    /// Known once the prefix is whole.
    lengths: Option<Lengths>,
    header: Vec<u8>,
    /// The bytes that have come of the prefix, or after that of the header.
    filled: usize,
}

impl HeaderReader {
    /// Refuses frames that are larger than `limits`.
    pub fn new(limits: Lengths) -> Self {
        Self { limits, prefix: [0; PREFIX_BYTES], lengths: None, header: Vec::new(), filled: 0 }
    }

    /// Where the next bytes of the stream go. It is never empty.
    pub fn unfilled(&mut self) -> &mut [u8] {
        match self.lengths {
            None => &mut self.prefix[self.filled..],
            Some(_) => &mut self.header[self.filled..],
        }
    }

    /// Counts `bytes` of [`unfilled`](Self::unfilled) as read. If they end a header, returns it
    /// with the length of its payload, which the caller must take before it reads the next frame.
    /// After an error the stream is of no more use.
    pub fn advance<M: Message + Default>(
        &mut self,
        bytes: usize,
    ) -> Result<Option<(M, usize)>, FrameError> {
        if bytes < self.unfilled().len() {
            self.filled += bytes;
            return Ok(None);
        }
        self.filled = 0;
        let Some(lengths) = self.lengths.take() else {
            let lengths = Lengths::parse(self.prefix, self.limits)?;
            self.header = vec![0; lengths.padded_header_bytes()];
            self.lengths = Some(lengths);
            return Ok(None);
        };
        let header = std::mem::take(&mut self.header);
        Ok(Some((decode(&header, lengths)?, lengths.payload_bytes)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::messages::request::Call;
    use crate::messages::{Part, Request, Write};

    #[test]
    fn a_push_has_these_bytes() {
        let part = Part { table: "t".into(), dim: 2, count: 1, ..Part::default() };
        let write = Write { parts: vec![part], session: 9, sequence: 3, ..Write::default() };
        let request = Request::new(5, Call::Write(write));
        let golden = b"SHWL\x19\0\0\0\x10\0\0\0\x08\x05\xb2\x01\x14\
            \x12\x07\x0a\x01t\x10\x02\x18\x01\x21\x09\0\0\0\0\0\0\0\x28\x03";
        assert_eq!(encode(&request, 16), [&golden[..], &[0; 27]].concat());
        let lengths = Lengths::parse(*golden.first_chunk().unwrap(), Lengths::MOST).unwrap();
        assert_eq!(lengths, Lengths { header_bytes: 25, payload_bytes: 16 });
        assert_eq!(decode::<Request>(&golden[PREFIX_BYTES..], lengths).unwrap(), request);
    }

    #[test]
    fn headers_are_read_from_pieces_of_any_size() {
        let requests = [Request::default(), Request { state_version: 5, ..Request::default() }];
        let frames = requests.iter().flat_map(|request| [encode(request, 3), vec![7; 3]]);
        let stream: Vec<u8> = frames.flatten().collect();
        for piece in 1..=ALIGNMENT {
            let mut reader = HeaderReader::new(Lengths::MOST);
            let mut rest = &stream[..];
            let mut read = Vec::new();
            while !rest.is_empty() {
                let bytes = piece.min(reader.unfilled().len());
                reader.unfilled()[..bytes].copy_from_slice(rest.split_off(..bytes).unwrap());
                if let Some((request, payload_bytes)) = reader.advance::<Request>(bytes).unwrap() {
                    assert_eq!(rest.split_off(..payload_bytes).unwrap(), [7; 3]);
                    read.push(request);
                }
            }
            assert_eq!(read, requests);
        }
    }

    #[test]
    fn each_bad_prefix_is_named() {
        let error = |prefix, limits| Lengths::parse(prefix, limits).unwrap_err().to_string();
        assert!(error(*b"GET / HTTP/1", Lengths::MOST).contains("GET / HTTP/1"));
        assert!(error(*b"SHWL\xff\xff\xff\xff\0\0\0\0", Lengths::MOST).contains("header"));
        assert!(error(*b"SHWL\0\0\0\0\xff\xff\xff\xff", Lengths::MOST).contains("payload"));
        assert!(error(*b"SHWL\0\0\0\0\x01\0\0\0", Lengths::HANDSHAKE).contains("limit of 0"));
    }
}
