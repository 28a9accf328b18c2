//! Rows and gradients in 16 bits, for networks that are the limit.

use bytemuck::{cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use multiversion::multiversion;
use shardwell_memory::largest_magnitude;

use crate::messages::Precision;

/// Gradients that are all smaller than this would lose their precision in float16.
const SMALL_GRADIENT: f32 = 1.0 / 1024.0;
/// Numbers are scaled this many at a time, on the stack.
const BLOCK: usize = 1024;

impl Precision {
    /// The bytes of one number.
    pub fn bytes(self) -> usize {
        if self == Self::Float32 { size_of::<f32>() } else { size_of::<u16>() }
    }

    /// The largest number that it holds.
    pub fn largest(self) -> f32 {
        match self {
            Self::Float32 => f32::MAX,
            Self::Float16 => f16::MAX.to_f32(),
            Self::Bfloat16 => bf16::MAX.to_f32(),
        }
    }

    /// The power of two to divide gradients by, so that none overflows and not all vanish.
    pub fn exponent_for(self, gradients: &[f32]) -> i32 {
        let largest = largest_magnitude(gradients);
        let is_small = self == Self::Float16 && largest < SMALL_GRADIENT;
        match self {
            _ if !largest.is_normal() || !(is_small || largest > self.largest()) => 0,
            Self::Float16 => (largest.log2() as i32 - 14).max(-126),
            _ => 1,
        }
    }

    /// Divides by 2 to the power of `exponent`, and rounds to the nearest.
    pub fn narrow(self, values: &[f32], exponent: i32, out: &mut [u16]) {
        if exponent != 0 {
            let factor = 2f32.powi(-exponent);
            let mut scaled = [0.0; BLOCK];
            for (values, out) in values.chunks(BLOCK).zip(out.chunks_mut(BLOCK)) {
                scaled.iter_mut().zip(values).for_each(|(scaled, value)| *scaled = value * factor);
                self.narrow(&scaled[..values.len()], 0, out);
            }
            return;
        }
        match self {
            Self::Float16 => cast_slice_mut::<_, f16>(out).convert_from_f32_slice(values),
            Self::Bfloat16 => narrow_to_bfloat16(values, out),
            Self::Float32 => unreachable!("float32 travels as it is"),
        }
    }

    /// Undoes [`narrow`](Self::narrow). A finite number stays finite.
    pub fn widen(self, bytes: &[u8], exponent: i32, out: &mut [f32]) {
        match self {
            Self::Float32 => cast_slice_mut(out).copy_from_slice(bytes),
            Self::Float16 => cast_slice::<_, f16>(bytes).convert_to_f32_slice(out),
            Self::Bfloat16 => widen_bfloat16(cast_slice(bytes), out),
        }
        if exponent != 0 {
            let factor = 2f32.powi(exponent.clamp(-126, 127));
            for value in out.iter_mut().filter(|value| value.is_finite()) {
                *value = (*value * factor).clamp(f32::MIN, f32::MAX);
            }
        }
    }

    /// Rounds in place those numbers that it can hold, as their travelling would.
    pub fn round(self, values: &mut [f32]) {
        for value in values.iter_mut().filter(|value| value.abs() <= self.largest()) {
            let mut bits = [0];
            self.narrow(&[*value], 0, &mut bits);
            self.widen(cast_slice(&bits), 0, std::slice::from_mut(value));
        }
    }
}

#[multiversion(targets = "simd")]
fn narrow_to_bfloat16(values: &[f32], out: &mut [u16]) {
    assert_eq!(values.len(), out.len());
    out.iter_mut().zip(values).for_each(|(out, &value)| *out = bf16::from_f32(value).to_bits());
}

#[multiversion(targets = "simd")]
fn widen_bfloat16(bits: &[u16], out: &mut [f32]) {
    assert_eq!(bits.len(), out.len());
    out.iter_mut().zip(bits).for_each(|(out, &bits)| *out = f32::from_bits(u32::from(bits) << 16));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn travelled(precision: Precision, values: &[f32]) -> Vec<f32> {
        let exponent = precision.exponent_for(values);
        let mut bits = vec![0; values.len()];
        precision.narrow(values, exponent, &mut bits);
        let mut out = vec![0.0; values.len()];
        precision.widen(cast_slice(&bits), exponent, &mut out);
        out
    }

    #[test]
    fn gradients_of_any_size_keep_their_leading_bits() {
        for precision in [Precision::Float16, Precision::Bfloat16] {
            for size in [1e-35, 1e-9, 1e-4, 1.0, 65_505.0, 1e20, f32::MAX] {
                let values = [size, -size / 3.0, 0.0].repeat(700);
                for (got, sent) in travelled(precision, &values).into_iter().zip(values) {
                    assert!((got - sent).abs() <= sent.abs() / 256.0, "{sent} became {got}");
                }
            }
        }
    }

    #[test]
    fn what_is_not_finite_stays_so() {
        for precision in [Precision::Float16, Precision::Bfloat16] {
            for bad in [f32::NAN, f32::INFINITY] {
                assert!(!travelled(precision, &[1.0, bad])[1].is_finite());
            }
        }
    }
}
