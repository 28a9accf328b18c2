//! From a client's model to the changes that it sends.

use std::io;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use half::f16;
use half::slice::HalfFloatSliceExt;
use multiversion::multiversion;
use shardwell_memory::first_beyond;
use shardwell_wire::federated::{Encoding, Section};

use super::{BLOCK, CHUNK, Decoder, Format, Piece, Source};

/// Bytes that lie in several places, such as a model's tensors.
pub struct Parts<'a> {
    parts: Vec<&'a [u8]>,
    ends: Vec<usize>,
}

impl<'a> Parts<'a> {
    pub fn new(parts: Vec<&'a [u8]>) -> Self {
        let ends = parts.iter().scan(0, |end, part| {
            *end += part.len();
            Some(*end)
        });
        Self { ends: ends.collect(), parts }
    }

    pub fn bytes(&self) -> usize {
        self.ends.last().copied().unwrap_or(0)
    }

    /// These parts, and then another.
    pub fn and(mut self, part: &'a [u8]) -> Self {
        self.ends.push(self.bytes() + part.len());
        self.parts.push(part);
        self
    }

    /// As many of some bytes as there are.
    pub fn stretch(&self, bytes: Range<usize>) -> Vec<&'a [u8]> {
        let first = self.ends.partition_point(|&end| end <= bytes.start);
        let onward = self.parts[first..].iter().zip(&self.ends[first..]);
        let placed = onward.map(|(&part, end)| (part, end - part.len()));
        let cut = |(part, start): (&'a [u8], usize)| {
            &part[bytes.start.saturating_sub(start)..part.len().min(bytes.end - start)]
        };
        placed
            .take_while(|(_, start)| *start < bytes.end)
            .map(cut)
            .filter(|it| !it.is_empty())
            .collect()
    }
}

impl Source for Parts<'_> {
    fn read<'a>(&'a self, bytes: Range<usize>, room: &'a mut [u8]) -> io::Result<&'a [u8]> {
        let room = &mut room[..bytes.len()];
        match &self.stretch(bytes)[..] {
            [only] => return Ok(only),
            several => several.iter().fold(0, |start, part| {
                room[start..start + part.len()].copy_from_slice(part);
                start + part.len()
            }),
        };
        Ok(room)
    }
}

pub(crate) fn write_changes(
    format: Format,
    decoder: &mut Decoder<'_>,
    model: &Parts<'_>,
    update: &mut [u8],
) -> Result<(), String> {
    let mut singles = Vec::new();
    for piece in Piece::all(format.layout, CHUNK) {
        let place = format.place(&piece);
        let out = &mut update[place.clone()];
        if piece.section == Section::Buffers {
            out.copy_from_slice(&model.stretch(place).concat());
            continue;
        }
        let changes = decoder.decode(model, &piece).expect("it is in memory");
        if (piece.section, format.encoding) == (Section::Doubles, Encoding::Float32) {
            out.copy_from_slice(cast_slice(changes));
            continue;
        }
        singles.clear();
        singles.extend(changes.iter().map(|&change| change as f32));
        if let Some(at) = first_beyond(&singles, f32::MAX) {
            let name = &decoder.tensor_at(piece.numbers.start + at).name;
            return Err(format!("the change to {name:?} is beyond float32"));
        }
        match format.encoding {
            Encoding::Float32 => out.copy_from_slice(cast_slice(&singles)),
            encoding => {
                let blocks = out.chunks_mut(format.bytes_of(piece.section, BLOCK));
                singles.chunks(BLOCK).zip(blocks).for_each(|(it, out)| narrow(encoding, it, out));
            }
        }
    }
    Ok(())
}

#[multiversion(targets = "simd")]
fn narrow(encoding: Encoding, changes: &[f32], out: &mut [u8]) {
    let largest = f32::from_bits(changes.iter().fold(0, |most, it| most.max(it.abs().to_bits())));
    let scale = (largest / 127.0).max(f32::MIN_POSITIVE);
    let (head, out) = out.split_at_mut(4);
    head.copy_from_slice(&scale.to_le_bytes());
    let scaled = &mut [0.0; BLOCK][..changes.len()];
    scaled.iter_mut().zip(changes).for_each(|(scaled, change)| *scaled = change / scale);
    match encoding {
        Encoding::Float16 => cast_slice_mut::<_, f16>(out).convert_from_f32_slice(scaled),
        _ => {
            out.iter_mut().zip(scaled).for_each(|(out, it)| *out = it.round_ties_even() as i8 as u8)
        }
    }
}
