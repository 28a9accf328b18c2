//! Weights as bytes: float32, float16, and FBGEMM's rows of 8 and 4 bits.
//!
//! Exports hold these bytes, so their layout must never change.

use std::fmt;
use std::str::FromStr;

use bytemuck::{cast_slice, cast_slice_mut};
use half::f16;
use half::slice::HalfFloatSliceExt;
use multiversion::multiversion;

const LARGEST_HALF: f32 = f16::MAX.to_f32_const();
/// Up to this size, the distance between two weights is finite.
const LARGEST_INT8: f32 = f32::MAX / 2.0;

/// How a row's weights are kept. The bytes need no alignment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RowFormat {
    #[default]
    Float32,
    Float16,
    /// A byte for each weight, then a float32 scale and bias. A weight is `byte * scale + bias`.
    Int8,
    /// Two weights to a byte, the first in its low half, then a float16 scale and bias.
    Int4,
}

impl RowFormat {
    pub const ALL: [Self; 4] = [Self::Float32, Self::Float16, Self::Int8, Self::Int4];

    pub fn name(self) -> &'static str {
        match self {
            Self::Float32 => "float32",
            Self::Float16 => "float16",
            Self::Int8 => "int8",
            Self::Int4 => "int4",
        }
    }

    pub fn row_bytes(self, dim: usize) -> usize {
        match self {
            Self::Float32 => 4 * dim,
            Self::Float16 => 2 * dim,
            Self::Int8 => dim + 8,
            Self::Int4 => dim.div_ceil(2) + 4,
        }
    }

    /// The size of the largest weight that it holds.
    pub fn largest(self) -> f32 {
        match self {
            Self::Float32 => f32::MAX,
            Self::Float16 | Self::Int4 => LARGEST_HALF,
            Self::Int8 => LARGEST_INT8,
        }
    }

    /// Encodes any number of rows. A weight beyond [`largest`](Self::largest) saturates.
    pub fn quantize(self, dim: usize, weights: &[f32], out: &mut [u8]) {
        assert_eq!(weights.len() * self.row_bytes(dim), out.len() * dim);
        match self {
            Self::Float32 => out.copy_from_slice(cast_slice(weights)),
            Self::Float16 => to_halves(weights, out),
            Self::Int8 => to_int8(dim, weights, out),
            Self::Int4 => to_int4(dim, weights, out),
        }
    }

    /// Decodes any number of rows.
    #[inline]
    pub fn dequantize(self, dim: usize, rows: &[u8], out: &mut [f32]) {
        assert_eq!(out.len() * self.row_bytes(dim), rows.len() * dim);
        match self {
            Self::Float32 => cast_slice_mut(out).copy_from_slice(rows),
            Self::Float16 => from_halves(rows, out),
            Self::Int8 => from_int8(dim, rows, out),
            Self::Int4 => from_int4(dim, rows, out),
        }
    }
}

impl fmt::Display for RowFormat {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

impl FromStr for RowFormat {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        Self::ALL.into_iter().find(|format| format.name() == name).ok_or_else(|| {
            format!("dtype must be \"float32\", \"float16\", \"int8\" or \"int4\", not {name:?}")
        })
    }
}

/// So many halves are converted at a time, in an aligned array.
const HALVES: usize = 128;

#[multiversion(targets = "simd")]
fn to_halves(weights: &[f32], out: &mut [u8]) {
    let mut bounded = [0.0; HALVES];
    let mut halves = [f16::ZERO; HALVES];
    for (weights, out) in weights.chunks(HALVES).zip(out.chunks_mut(2 * HALVES)) {
        for (bounded, weight) in bounded.iter_mut().zip(weights) {
            *bounded = weight.clamp(-LARGEST_HALF, LARGEST_HALF);
        }
        let halves = &mut halves[..weights.len()];
        halves.convert_from_f32_slice(&bounded[..weights.len()]);
        out.copy_from_slice(cast_slice(halves));
    }
}

fn from_halves(rows: &[u8], out: &mut [f32]) {
    if let Ok(halves) = bytemuck::try_cast_slice::<_, f16>(rows) {
        return halves.convert_to_f32_slice(out);
    }
    for (out, &bytes) in out.iter_mut().zip(rows.as_chunks().0) {
        *out = f16::from_le_bytes(bytes).to_f32();
    }
}

/// The least and the greatest weight, each at most `largest` in size.
#[inline(always)]
fn extremes(row: &[f32], largest: f32) -> (f32, f32) {
    // Compared as integers of the same order, which the compiler may do many at a time.
    let flip = |bits: i32| bits ^ ((bits >> 31) & i32::MAX);
    let keys = row.iter().map(|weight| flip(weight.to_bits() as i32));
    let (least, greatest) =
        keys.fold((i32::MAX, i32::MIN), |(low, high), key| (low.min(key), high.max(key)));
    let weight = |key| f32::from_bits(flip(key) as u32).clamp(-largest, largest);
    (weight(least), weight(greatest))
}

/// The nearest whole number in `0..=most`, and the even one of two.
#[inline(always)]
fn level(steps: f32, most: f32) -> u8 {
    // From 2²³ on, floats are whole, so the sum's low bits are the rounded number.
    (steps.clamp(0.0, most) + (1 << 23) as f32).to_bits() as u8
}

#[multiversion(targets = "simd")]
fn to_int8(dim: usize, weights: &[f32], out: &mut [u8]) {
    for (row, out) in weights.chunks_exact(dim).zip(out.chunks_exact_mut(dim + 8)) {
        let (bias, greatest) = extremes(row, LARGEST_INT8);
        let range = greatest - bias;
        let inverse = 255.0 / (range + 1e-8);
        let (levels, tail) = out.split_at_mut(dim);
        for (out, weight) in levels.iter_mut().zip(row) {
            *out = level((weight - bias) * inverse, 255.0);
        }
        tail[..4].copy_from_slice(&(range / 255.0).to_le_bytes());
        tail[4..].copy_from_slice(&bias.to_le_bytes());
    }
}

#[multiversion(targets = "simd")]
fn from_int8(dim: usize, rows: &[u8], out: &mut [f32]) {
    for (row, out) in rows.chunks_exact(dim + 8).zip(out.chunks_exact_mut(dim)) {
        let (levels, tail) = row.split_at(dim);
        let [scale, bias]: [f32; 2] = bytemuck::pod_read_unaligned(tail);
        for (out, &level) in out.iter_mut().zip(levels) {
            // Rounded once, as FBGEMM does it. That too gives the same bits on every processor.
            *out = f32::from(level).mul_add(scale, bias);
        }
    }
}

#[multiversion(targets = "simd")]
fn to_int4(dim: usize, weights: &[f32], out: &mut [u8]) {
    let packed = dim.div_ceil(2);
    for (row, out) in weights.chunks_exact(dim).zip(out.chunks_exact_mut(packed + 4)) {
        let (least, greatest) = extremes(row, LARGEST_HALF);
        let bias = f16::from_f32(least);
        let least = bias.to_f32();
        let scale = f16::from_f32((greatest - least) / 15.0);
        let scale = if scale == f16::ZERO { f16::ONE } else { scale };
        let inverse = 1.0 / scale.to_f32();
        let nibble = |weight: f32| level((weight - least) * inverse, 15.0);
        let (levels, tail) = out.split_at_mut(packed);
        let (pairs, odd) = row.as_chunks();
        for (out, &[low, high]) in levels.iter_mut().zip(pairs) {
            *out = nibble(low) | nibble(high) << 4;
        }
        if let [last] = *odd {
            levels[packed - 1] = nibble(last);
        }
        tail.copy_from_slice(cast_slice(&[scale, bias]));
    }
}

#[multiversion(targets = "simd")]
fn from_int4(dim: usize, rows: &[u8], out: &mut [f32]) {
    let packed = dim.div_ceil(2);
    for (row, out) in rows.chunks_exact(packed + 4).zip(out.chunks_exact_mut(dim)) {
        let (levels, tail) = row.split_at(packed);
        let [scale, bias] = bytemuck::pod_read_unaligned::<[f16; 2]>(tail).map(f16::to_f32);
        // The product has at most 15 bits, so only the sum is rounded.
        let weight = |level: u8| f32::from(level) * scale + bias;
        let (pairs, odd) = out.as_chunks_mut();
        for (pair, byte) in pairs.iter_mut().zip(levels) {
            *pair = [weight(byte & 15), weight(byte >> 4)];
        }
        if let [last] = odd {
            *last = weight(levels[packed - 1] & 15);
        }
    }
}

#[cfg(test)]
mod tests {
    use shardwell_model::mix;

    use super::*;

    fn stored(format: RowFormat, dim: usize, weights: &[f32]) -> Vec<f32> {
        // One byte in, so that nothing is aligned.
        let mut bytes = vec![0; 1 + weights.len() / dim * format.row_bytes(dim)];
        format.quantize(dim, weights, &mut bytes[1..]);
        let mut out = vec![0.0; weights.len()];
        format.dequantize(dim, &bytes[1..], &mut out);
        out
    }

    #[test]
    fn a_weight_is_within_half_a_step() {
        for (format, steps) in RowFormat::ALL.into_iter().zip([1e9, 2048.0, 255.0, 15.0]) {
            for dim in [1, 2, 3, 16, 65, 300] {
                let weight = |at| (mix(at as u64) % 2001) as f32 / 1000.0 - 1.0;
                let weights: Vec<f32> = (0..5 * dim).map(weight).collect();
                for (got, exact) in stored(format, dim, &weights).iter().zip(&weights) {
                    assert!((got - exact).abs() <= 1.01 / steps, "{format} {dim}: {got} {exact}");
                }
            }
        }
    }

    #[test]
    fn what_is_too_large_saturates() {
        for format in RowFormat::ALL {
            let got = stored(format, 2, &[f32::MIN, f32::MAX]);
            assert_eq!(got[0], -format.largest());
            assert!((got[1] / format.largest() - 1.0).abs() < 1e-3, "{format}: {got:?}");
        }
    }

    #[test]
    fn the_layout_is_fbgemms() {
        let mut row = [0; 11];
        RowFormat::Int8.quantize(3, &[1.0, 511.0, 5.0], &mut row);
        assert_eq!(row, [0, 255, 2, 0, 0, 0, 0x40, 0, 0, 0x80, 0x3f]);
        RowFormat::Int4.quantize(3, &[1.0, 31.0, 5.0], &mut row[..6]);
        assert_eq!(row[..6], [0xf0, 2, 0, 0x40, 0, 0x3c]);
    }
}
