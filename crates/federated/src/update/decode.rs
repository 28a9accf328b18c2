//! Reads and checks updates that are not masked.

use std::io;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut, pod_read_unaligned};
use half::f16;
use half::slice::HalfFloatSliceExt;
use multiversion::multiversion;
use shardwell_wire::federated::{Encoding, Section, Strategy, Tensor};

use super::{BLOCK, CHUNK, Format, Piece, Source};
use crate::Rules;
use crate::optimizer::step;

/// Reads updates as changes to one model.
pub(crate) struct Decoder<'a> {
    rules: &'a Rules,
    format: Format,
    wide: &'a [f64],
    singles: &'a [f32],
    shared: Vec<(&'a Tensor, Range<usize>)>,
    room: Vec<u64>,
    values: Vec<f64>,
}

impl<'a> Decoder<'a> {
    pub(crate) fn new(rules: &'a Rules, format: Format, state: &'a [f32]) -> Self {
        let most = CHUNK.min(format.layout.numbers());
        let (wide, singles) = format.layout.split(state);
        let shared = rules.settings.shared();
        Self { rules, format, wide, singles, shared, room: vec![0; most], values: vec![0.0; most] }
    }

    /// Under privacy, whole numbers do not change: a count of batches would use up the whole norm.
    pub(crate) fn decode(&mut self, update: &impl Source, piece: &Piece) -> io::Result<&[f64]> {
        self.read(update, piece)?;
        if piece.section == Section::Buffers && self.rules.is_private() {
            for (_, place) in within(&self.shared, piece).filter(|(it, _)| it.is_whole()) {
                self.values[place].fill(0.0);
            }
        }
        Ok(&self.values[..piece.numbers.len()])
    }

    fn read(&mut self, update: &impl Source, piece: &Piece) -> io::Result<()> {
        let Format { encoding, is_change, layout, .. } = self.format;
        let bytes = update.read(self.format.place(piece), cast_slice_mut(&mut self.room))?;
        let out = &mut self.values[..piece.numbers.len()];
        match (piece.section, encoding) {
            (Section::Buffers, _) => {
                subtract(cast_slice(bytes), Some(&self.wide[piece.numbers.clone()]), out);
            }
            (Section::Doubles, Encoding::Float32) => {
                let base = (!is_change).then(|| &self.wide[piece.numbers.clone()]);
                subtract(cast_slice(bytes), base, out);
            }
            (_, Encoding::Float32) => {
                let base = (!is_change).then(|| &self.singles[piece.from(layout.wide())]);
                subtract(cast_slice(bytes), base, out);
            }
            (section, _) => {
                let blocks = bytes.chunks(self.format.bytes_of(section, BLOCK));
                blocks.zip(out.chunks_mut(BLOCK)).for_each(|(it, out)| widen(encoding, it, out));
            }
        }
        Ok(())
    }

    /// The tensor that has a number.
    pub(crate) fn tensor_at(&self, number: usize) -> &'a Tensor {
        self.shared[self.shared.partition_point(|(_, place)| place.end <= number)].0
    }

    /// The norm that caps an update, or else what is wrong with it.
    pub(crate) fn inspect(&mut self, update: &impl Source) -> io::Result<Result<f64, String>> {
        let mut squares = 0.0;
        for piece in Piece::all(self.format.layout, CHUNK) {
            if piece.pick([self.rules.is_private(), true]) {
                squares += sum_of_squares(self.decode(update, &piece)?);
            } else {
                self.read(update, &piece)?;
            }
            if (piece.section != Section::Singles || !squares.is_finite())
                && let Err(why) = self.check(&piece)
            {
                return Ok(Err(why));
            }
        }
        Ok(Ok(squares.sqrt()))
    }

    /// Looks at each number of the piece that was read last.
    fn check(&self, piece: &Piece) -> Result<(), String> {
        within(&self.shared, piece).try_for_each(|(tensor, place)| {
            let changes = self.values[place.clone()].iter().copied();
            if piece.section == Section::Singles {
                return tensor.check_values(changes.filter(|change| !change.is_finite()));
            }
            let base = &self.wide[piece.numbers.clone()][place];
            let mut values = changes.zip(base).map(|(change, base)| base + change);
            tensor.check_values(values.clone())?;
            match tensor.is_variance().then(|| values.find(|&value| value < 0.0)).flatten() {
                Some(value) => {
                    Err(format!("{:?} holds {value:e}, a negative variance", tensor.name))
                }
                None => Ok(()),
            }
        })
    }
}

/// The tensors that a piece has a part of, with the places of those parts in it.
fn within<'a>(
    shared: &'a [(&'a Tensor, Range<usize>)],
    piece: &Piece,
) -> impl Iterator<Item = (&'a Tensor, Range<usize>)> + use<'a> {
    let Range { start, end } = piece.numbers;
    let onward = &shared[shared.partition_point(|(_, place)| place.end <= start)..];
    let met = onward.iter().take_while(move |(_, place)| place.start < end);
    met.map(move |(tensor, it)| (*tensor, it.start.max(start) - start..it.end.min(end) - start))
}

impl Rules {
    /// The norm that caps an update, or else what is wrong with it. A masked one shows neither.
    pub fn inspect(&self, state: &[f32], update: &impl Source) -> io::Result<Result<f64, String>> {
        match Format::of(self) {
            Format { is_masked: true, .. } => Ok(Ok(0.0)),
            format => Decoder::new(self, format, state).inspect(update),
        }
    }

    /// Turns `new`, which is a copy of the model `old`, into the client's, within `max_norm`.
    pub fn apply(&self, old: &[f32], update: &[u8], new: &mut [f32]) -> Result<(), String> {
        let caps = self.caps(self.inspect(old, &update).expect("it is in memory")?);
        let mut decoder = Decoder::new(self, Format::of(self), old);
        let (wide, singles, _) = self.layout.split_mut(new);
        let mut capped = Vec::new();
        for piece in Piece::all(self.layout, CHUNK) {
            let changes = decoder.decode(&update, &piece).expect("it is in memory");
            capped.clear();
            capped.extend(changes.iter().map(|change| change * piece.pick(caps)));
            let (plain, none) = (Strategy::default(), [&mut [][..], &mut []]);
            match piece.section {
                Section::Singles => {
                    step(plain, &capped, &mut singles[piece.from(wide.len())], none)
                }
                _ => step(plain, &capped, &mut wide[piece.numbers], none),
            }
        }
        Ok(())
    }
}

#[multiversion(targets = "simd")]
fn widen(encoding: Encoding, block: &[u8], out: &mut [f64]) {
    let scale = f64::from(pod_read_unaligned::<f32>(&block[..4]));
    let block = &block[4..];
    match encoding {
        Encoding::Float16 => cast_slice::<_, f16>(block).convert_to_f64_slice(out),
        _ => out.iter_mut().zip(block).for_each(|(out, &byte)| *out = (byte as i8).into()),
    }
    out.iter_mut().for_each(|it| *it *= scale);
}

#[multiversion(targets = "simd")]
fn subtract<T: Copy + Into<f64>>(values: &[T], base: Option<&[T]>, out: &mut [f64]) {
    let pairs = out.iter_mut().zip(values);
    match base {
        Some(base) => {
            pairs.zip(base).for_each(|((out, &new), &old)| *out = new.into() - old.into())
        }
        None => pairs.for_each(|(out, &change)| *out = change.into()),
    }
}

/// In lanes, so that it vectorizes and yet has the same bits everywhere.
#[multiversion(targets = "simd")]
fn sum_of_squares(values: &[f64]) -> f64 {
    let mut lanes = [0.0; 32];
    let (rows, rest) = values.as_chunks::<32>();
    for row in rows {
        lanes.iter_mut().zip(row).for_each(|(sum, it)| *sum += it * it);
    }
    lanes.into_iter().chain(rest.iter().map(|it| it * it)).sum()
}
