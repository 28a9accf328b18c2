//! An update's bytes: its buffers as float64, and then its weights.
//!
//! Narrow weights are changes, which lose far less to rounding than the weights would. They come in
//! blocks that each begin with a float32 scale.

use std::io;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut, pod_read_unaligned};
use half::f16;
use half::slice::HalfFloatSliceExt;
use multiversion::multiversion;
use shardwell_memory::first_beyond;
use shardwell_wire::federated::{Encoding, Layout, Settings};

const BLOCK: usize = 256;
/// The numbers that are worked on at once, so that they stay in the cache.
pub(super) const CHUNK: usize = 16 * BLOCK;

/// Where an update's bytes are.
pub trait Source {
    /// Some of them, aligned as they are in the whole. `room` is for those that must be copied.
    fn read<'a>(&'a self, bytes: Range<usize>, room: &'a mut [u8]) -> io::Result<&'a [u8]>;
}

/// Some of the buffers' numbers, or some of the weights.
#[derive(Clone)]
pub(super) struct Piece {
    pub(super) of_buffers: bool,
    pub(super) numbers: Range<usize>,
}

#[derive(Clone, Copy)]
pub struct Format {
    pub(super) layout: Layout,
    encoding: Encoding,
    /// A late update must be a change, since the model that it began from is gone.
    is_change: bool,
}

/// Names the first number that a model must not hold.
pub fn check_model(settings: &Settings, words: &[f32]) -> Result<(), String> {
    let (buffers, weights) = settings.layout().split(words);
    settings.places().try_for_each(|(tensor, place)| match tensor.is_buffer {
        true => tensor.check_values(buffers[place].iter().copied()),
        false => {
            let weights = &weights[place];
            tensor.check_values(first_beyond(weights, f32::MAX).map(|at| weights[at].into()))
        }
    })
}

impl Format {
    pub fn of(settings: &Settings) -> Self {
        let encoding = settings.upload();
        let is_change = settings.is_async() || encoding != Encoding::Float32;
        Self { layout: settings.layout(), encoding, is_change }
    }

    pub fn is_change(self) -> bool {
        self.is_change
    }

    pub fn bytes(self) -> usize {
        self.offset(self.layout.weights)
    }

    /// Where the weights before this one end.
    fn offset(self, weight: usize) -> usize {
        8 * self.layout.buffers
            + match self.encoding {
                Encoding::Float32 => 4 * weight,
                Encoding::Float16 => 2 * weight + 4 * weight.div_ceil(BLOCK),
                Encoding::Int8 => weight + 4 * weight.div_ceil(BLOCK),
            }
    }

    /// Writes finite changes where the weights go in `update`.
    pub fn encode(self, changes: &[f32], update: &mut [u8]) {
        for (start, block) in (0..).step_by(BLOCK).zip(changes.chunks(BLOCK)) {
            let out = &mut update[self.offset(start)..self.offset(start + block.len())];
            match self.encoding {
                Encoding::Float32 => out.copy_from_slice(cast_slice(block)),
                encoding => narrow(encoding, block, out),
            }
        }
    }

    /// `most` is a multiple of the block, up to `CHUNK`.
    pub(super) fn pieces(self, most: usize) -> impl Iterator<Item = Piece> {
        let most = most.clamp(1, CHUNK).next_multiple_of(BLOCK);
        [(true, self.layout.buffers), (false, self.layout.weights)].into_iter().flat_map(
            move |(of_buffers, size)| {
                let piece =
                    move |start| Piece { of_buffers, numbers: start..size.min(start + most) };
                (0..size).step_by(most).map(piece)
            },
        )
    }

    /// The norm of an update's change to the weights, or else what is wrong with it.
    pub fn inspect(
        self,
        settings: &Settings,
        state: &[f32],
        update: &impl Source,
    ) -> io::Result<Result<f64, String>> {
        let mut decoder = Decoder::new(self, state);
        let mut squares = 0.0;
        let mut places: Vec<_> = settings.places().collect();
        places.sort_by_key(|(tensor, _)| !tensor.is_buffer);
        for piece in self.pieces(CHUNK) {
            let values = decoder.decode(update, &piece)?;
            let Range { start, end } = piece.numbers;
            if !piece.of_buffers {
                squares += sum_of_squares(values);
                if squares.is_finite() {
                    continue;
                }
            }
            let first = places.partition_point(|(it, place)| {
                (!it.is_buffer, place.end) <= (!piece.of_buffers, start)
            });
            for (tensor, place) in places[first..]
                .iter()
                .take_while(|(it, place)| it.is_buffer == piece.of_buffers && place.start < end)
            {
                let values = &values[place.start.max(start) - start..place.end.min(end) - start];
                let suspects =
                    values.iter().copied().filter(|it| piece.of_buffers || !it.is_finite());
                if let Err(why) = tensor.check_values(suspects) {
                    return Ok(Err(why));
                }
            }
        }
        Ok(Ok(squares.sqrt()))
    }
}

/// Reads updates as buffers, and as changes to the weights of one model.
pub(super) struct Decoder<'a> {
    format: Format,
    weights: &'a [f32],
    room: Vec<u64>,
    values: Vec<f64>,
}

impl<'a> Decoder<'a> {
    pub(super) fn new(format: Format, state: &'a [f32]) -> Self {
        let most = CHUNK.min(format.layout.buffers + format.layout.weights);
        Self {
            format,
            weights: format.layout.split(state).1,
            room: vec![0; most],
            values: vec![0.0; most],
        }
    }

    pub(super) fn decode(&mut self, update: &impl Source, piece: &Piece) -> io::Result<&[f64]> {
        let format = self.format;
        let Range { start, end } = piece.numbers.clone();
        let place = if piece.of_buffers {
            8 * start..8 * end
        } else {
            format.offset(start)..format.offset(end)
        };
        let bytes = update.read(place, cast_slice_mut(&mut self.room))?;
        let out = &mut self.values[..end - start];
        match format.encoding {
            _ if piece.of_buffers => out.copy_from_slice(cast_slice(bytes)),
            Encoding::Float32 => subtract(
                cast_slice(bytes),
                (!format.is_change).then(|| &self.weights[start..end]),
                out,
            ),
            encoding => {
                let blocks = bytes.chunks(format.offset(BLOCK) - format.offset(0));
                blocks
                    .zip(out.chunks_mut(BLOCK))
                    .for_each(|(block, out)| widen(encoding, block, out));
            }
        }
        Ok(out)
    }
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
fn subtract(values: &[f32], base: Option<&[f32]>, out: &mut [f64]) {
    let pairs = out.iter_mut().zip(values);
    match base {
        Some(base) => {
            pairs.zip(base).for_each(|((out, &new), &old)| *out = f64::from(new) - f64::from(old))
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
