//! The bytes in which a federation is saved. See docs/checkpoint-format.md.

use prost::Message;

const MAGIC: &[u8; 8] = b"SHWLFEDS";
const FORMAT: u32 = 2;

/// What comes before the arrays.
pub fn head(header: &impl Message) -> Vec<u8> {
    [&MAGIC[..], &FORMAT.to_le_bytes(), &header.encode_length_delimited_to_vec()].concat()
}

/// The header and the arrays, or else what the bytes are instead.
pub fn decode<M: Message + Default>(bytes: &[u8]) -> Result<(M, &[u8]), &'static str> {
    let parts = bytes.strip_prefix(MAGIC).and_then(<[u8]>::split_first_chunk);
    let (format, mut rest) = parts.ok_or("is not a federation's")?;
    if u32::from_le_bytes(*format) > FORMAT {
        return Err("is of a newer format; upgrade Shardwell");
    }
    let header = M::decode_length_delimited(&mut rest).map_err(|_| "is damaged")?;
    Ok((header, rest))
}
